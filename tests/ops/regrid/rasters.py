"""Pairs of grids, and what each method should give between them, by the plainest means."""

import itertools
from typing import NamedTuple

import numpy as np
import pyproj
import rasterio
import shapely
from affine import Affine
from rasterio.enums import Resampling
from rasterio.warp import reproject

import propagate
from tests.support import read, write


class Place(NamedTuple):
    crs: str
    transform: Affine
    shape: tuple[int, int]

    @classmethod
    def of(cls, path):
        with rasterio.open(path) as file:
            return cls(file.crs.to_string(), file.transform, file.shape)

    def write(self, name, values=None, **options):
        values = np.zeros(self.shape, "u1") if values is None else values
        return write(name, values, crs=self.crs, transform=self.transform, **options)

    def moved(self, change, shape=None):
        return Place(self.crs, product(self.transform, change), shape or self.shape)

    @property
    def cycle(self):
        is_global = self.crs == "EPSG:4326" and abs(self.transform.a) * self.shape[1] >= 359.999
        return round(360 / abs(self.transform.a)) if is_global else 0


def product(first, second):
    matrices = [np.reshape(tuple(one), (3, 3)) for one in (first, second)]
    return Affine(*(matrices[0] @ matrices[1])[:2].ravel())


def degrees(west, north, step, shape):
    return Place("EPSG:4326", Affine(step, 0, west, 0, -step, north), shape)


def metres(crs, west, north, step, shape):
    return Place(crs, Affine(step, 0, west, 0, -step, north), shape)


UTM = metres("EPSG:32633", 500_000, 5_000_000, 30, (40, 50))
GLOBE, PACIFIC = degrees(-180, 90, 4, (45, 90)), degrees(-2, 90, 4, (45, 90))
ARCTIC = metres("EPSG:3413", -1.5e6, 1.4e6, 4e4, (70, 75))
GEOSTATIONARY = "+proj=geos +h=35786023 +lon_0=-75 +sweep=x +datum=WGS84"
SINUSOIDAL = "+proj=sinu +R=6371007.181"
FLIP = Affine(1, 0, 0, 0, -1, 40)

PAIRS = {
    "finer": (UTM, UTM.moved(Affine(0.37, 0, -2.3, 0, 0.41, 3.1), (99, 150))),
    "south-up source": (UTM.moved(FLIP), UTM.moved(Affine(0.6, 0, 1.2, 0, 0.7, -1.4), (60, 70))),
    "south-up target": (UTM, UTM.moved(Affine(0.6, 0, 1.2, 0, -0.7, 41.4), (60, 70))),
    "rotated target": (UTM, UTM.moved(Affine(0.5, -0.3, 9.1, 0.3, 0.5, -3.2), (70, 80))),
    "rotated source": (
        UTM.moved(Affine(1.2, -0.9, 20, 0.9, 1.2, -9)),
        UTM.moved(Affine.scale(0.83), (60, 70)),
    ),
    "degrees to UTM": (
        degrees(14.99, 45.16, 6e-4, (30, 60)),
        UTM.moved(Affine.scale(0.6), (90, 150)),
    ),
    "UTM to degrees": (UTM, degrees(14.997, 45.155, 2e-4, (70, 120))),
    "next zone": (UTM, metres("EPSG:32634", 28_200, 5_017_700, 17, (90, 110))),
    "sinusoidal": (
        metres(SINUSOIDAL, 1_170_000, 5_028_000, 463.3, (30, 40)),
        UTM.moved(Affine.scale(4), (50, 60)),
    ),
    "over the pole": (degrees(-180, 90, 4, (45, 90)), ARCTIC),
    "from the pole": (ARCTIC, degrees(-180, 90, 0.3, (60, 1200))),
    "antimeridian": (GLOBE, metres("EPSG:32660", 3e5, 5.5e6, 2e4, (50, 70))),
    "Greenwich": (PACIFIC, metres("EPSG:32631", -4e5, 6e6, 2e4, (50, 70))),
    "seam in degrees": (PACIFIC, degrees(-21.1, 50.3, 0.7, (40, 70))),
    "source past 180": (degrees(170, 10, 0.5, (40, 50)), degrees(-185.3, 8.1, 0.33, (40, 90))),
    "projected past 180": (
        metres("EPSG:32660", 3e5, 5.5e6, 2e4, (50, 70)),
        degrees(172, 50, 0.11, (90, 200)),
    ),
    "disc": (
        metres(GEOSTATIONARY, -5.5e6, 5.5e6, 2.5e5, (44, 44)),
        degrees(-180, 90, 1, (180, 360)),
    ),
    "onto a disc": (GLOBE, metres(GEOSTATIONARY, -5.5e6, 5.5e6, 4e4, (275, 275))),
}


def write_pair(source, target, seed=0, bands=(), **options):
    """a.tif, packed and with nodata, and like.tif. Gives the values of a.tif."""
    random = np.random.default_rng(seed)
    codes = random.integers(100, 1000, (*bands, *source.shape), "u2")
    codes[random.random(codes.shape) < 0.08] = 65535
    scales = [0.01 * (band + 1) for band in range(int(np.prod(bands)))]
    source.write("a.tif", codes, nodata=65535, edit={"scales": scales}, **options)
    target.write("like.tif")
    return read("a.tif")


def verified(method, name="a.tif", **options):
    """What a model's kernel makes of the operand, once every pixel has been checked."""
    operand = propagate.open(name, like="like.tif", resampling=method)
    backend = options.pop("backend", "cpu")
    result = propagate.calc("a", a=operand, backend=backend)
    report = propagate.save(result, "o.tif", overwrite=True, verify="full", **options)
    assert (report.verification.status, report.verification.detail) == ("passed", "")
    assert report.verification.inconclusive <= report.verification.checked / 1000
    return read("o.tif")


def positions(source, target, rows=None, columns=None):
    if rows is None:
        rows, columns = np.mgrid[: target.shape[0], : target.shape[1]] + 0.5
    a, b, c, d, e, f = tuple(target.transform)[:6]
    x, y = a * columns + b * rows + c, d * columns + e * rows + f
    x, y = pyproj.Transformer.from_crs(target.crs, source.crs, always_xy=True).transform(x, y)
    x, y = (np.where(np.isfinite(x + y), one, np.nan) for one in (x, y))
    if source.crs == "EPSG:4326":
        middle = source.transform.c + source.transform.a * source.shape[1] / 2
        x = (x - middle + 180) % 360 + middle - 180
    a, b, c, d, e, f = tuple(~source.transform)[:6]
    return d * x + e * y + f, a * x + b * y + c


def pixels(values, source, rows, columns):
    columns = columns % source.cycle if source.cycle else columns
    height, width = source.shape
    is_there = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    rows, columns = (np.where(is_there, one, 0).astype(int) for one in (rows, columns))
    return np.where(is_there, values[..., rows, columns], np.nan)


def nearest(values, source, target):
    rows, columns = positions(source, target)
    return pixels(values, source, np.floor(rows + 1e-6), np.floor(columns + 1e-6))


def bilinear(values, source, target):
    rows, columns = (one - 0.5 for one in positions(source, target))
    total = weights = 0
    for i, j in itertools.product((0, 1), repeat=2):
        row, column = np.floor(rows) + i, np.floor(columns) + j
        value = pixels(values, source, row, column)
        weight = np.isfinite(value) * (1 - abs(rows - row)) * (1 - abs(columns - column))
        total, weights = total + np.nan_to_num(value) * weight, weights + weight
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(nearest(values, source, target)), np.nan, total / weights)


def _cut(polygon, axis, limit, sign):
    kept = []
    for start, end in zip(polygon, polygon[1:] + polygon[:1], strict=True):
        first, last = sign * (start[axis] - limit), sign * (end[axis] - limit)
        if first >= 0:
            kept.append(start)
        if first * last < 0:
            kept.append(start + (end - start) * first / (first - last))
    return kept


_EQUAL_AREA = pyproj.Transformer.from_crs("EPSG:4326", "EPSG:6933", always_xy=True)


def by_area(values, source, target, is_sum):
    """Each cell is cut, as a polygon, by the four sides of each pixel."""
    found = np.full(target.shape, np.nan)
    corners = np.array(
        positions(source, target, *np.mgrid[: target.shape[0] + 1, : target.shape[1] + 1])
    )
    for i, j in np.ndindex(target.shape):
        cell = corners[:, [i, i, i + 1, i + 1], [j, j + 1, j + 1, j]].T
        if source.crs == "EPSG:4326":
            period = 360 / source.transform.a
            cell[:, 1] -= np.rint((cell[:, 1] - cell[0, 1]) / period) * period
        low, high = np.floor(cell.min(0)).astype(int), np.ceil(cell.max(0)).astype(int)
        total = weights = 0
        for row, column in itertools.product(*map(range, low, high)):
            value, part = pixels(values, source, np.array(row), np.array(column)), list(cell)
            for side in ((0, row, 1), (0, row + 1, -1), (1, column, 1), (1, column + 1, -1)):
                part = _cut(part, *side)
            if len(part) > 2 and np.isfinite(value):
                y, x = (np.array(part) - part[0]).T
                area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
                area *= area > 1e-7
                if source.crs == "EPSG:4326" and area:
                    area = _true_share(part, source, row, is_sum, source.crs != target.crs)
                total, weights = total + area * value, weights + area
        if weights:
            found[i, j] = total if is_sum else total / weights
    return found


def _true_share(part, source, row, is_sum, is_an_outline):
    """A polygon's area in a map that keeps areas. For a sum, as a share of its pixel's."""

    def northing(rows):
        latitudes = (source.transform.f + source.transform.e * np.array(rows)).clip(-90, 90)
        return _EQUAL_AREA.transform(0 * latitudes, latitudes)[1]

    top, middle, bottom = northing([row, row + 0.5, row + 1])
    polygon, unit = shapely.Polygon(part), bottom - top if is_sum else -1
    if is_an_outline:
        change = 4 * (bottom - 2 * middle + top) * (polygon.centroid.x - row - 0.5)
        return polygon.area * (bottom - top + change) / unit
    first, left, last, right = polygon.bounds
    return (right - left) * (northing([last]) - northing([first]))[0] / unit


def by_gdal(values, source, target, method, **options):
    found = np.full(target.shape, np.nan)
    reproject(
        values,
        found,
        src_transform=source.transform,
        src_crs=source.crs,
        src_nodata=np.nan,
        dst_transform=target.transform,
        dst_crs=target.crs,
        dst_nodata=np.nan,
        resampling=Resampling[method],
        **options,
    )
    return found
