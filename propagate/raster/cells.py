"""The true areas of a raster's cells.

They lie on the ellipsoid of its CRS. With no datum, they lie on a sphere, as a climate model's do.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple, Protocol

import numpy as np

from propagate.numerics.arrays import Array
from propagate.raster.crs import NO_DATUM, horizontal_part, transformer
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.grid import Grid
from propagate.raster.pairing import (
    first_map,
    is_in_degrees,
    kind_of,
    lonlat_tables_of,
    map_dims,
    metres_per_unit,
)

_MOST_KNOTS = 257
_BETWEEN_KNOTS = 1500
"""In metres. Over this far, a line follows the areas to about 1e-7."""
_GAP = 1.9
"""A neighbour that is this many times as far off as the other one lies beyond a gap."""


class Ellipsoid(NamedTuple):
    radius: float = 6_371_000.0
    """At the equator, in metres."""
    squared_eccentricity: float = 0.0

    def band_areas(self, first: Array, second: Array) -> Array:
        """The area between two latitudes [rad], for one radian of longitude [m²].

        It is integrated numerically, since the closed form loses its digits in thin bands.
        """
        first, second = (np.clip(end, -math.pi / 2, math.pi / 2) for end in (first, second))
        middle, half, total = (first + second) / 2, abs(second - first) / 2, np.zeros(())
        for node, weight in zip(*_gauss_points(), strict=True):
            latitude = middle + half * node
            bulge = 1 - self.squared_eccentricity * np.sin(latitude) ** 2
            total = total + weight * np.cos(latitude) / bulge**2
        return np.asarray(total * half * self.radius**2 * (1 - self.squared_eccentricity))

    def points(self, latitudes: Array, longitudes: Array) -> Array:
        """x, y and z from the Earth's centre, on a new last axis. Angles are in radians."""
        sine, cosine = np.sin(latitudes), np.cos(latitudes)
        up = (1 - self.squared_eccentricity) * sine
        normal = self.radius / np.sqrt(1 - self.squared_eccentricity * sine**2)
        along_axes = cosine * np.cos(longitudes), cosine * np.sin(longitudes), up
        return np.stack([normal * along for along in along_axes], -1)


@functools.cache
def _gauss_points() -> tuple[Array, Array]:
    from numpy.polynomial.legendre import leggauss

    return leggauss(10)


@functools.lru_cache(maxsize=32)
def ellipsoid_of(wkt: str | None) -> Ellipsoid:
    import pyproj

    crs = None if wkt is None or NO_DATUM in wkt else pyproj.CRS(wkt)
    if crs is None or (shape := crs.ellipsoid) is None:
        return Ellipsoid()
    if crs.is_geographic and crs.is_derived:  # a rotated pole's latitudes are a sphere's
        return Ellipsoid(shape.semi_major_metre) if not shape.inverse_flattening else Ellipsoid()
    return Ellipsoid(
        shape.semi_major_metre, 1 - (shape.semi_minor_metre / shape.semi_major_metre) ** 2
    )


class Sizes(Protocol):
    """A factor of the cells' sizes, which varies along some dimensions."""

    @property
    def dims(self) -> tuple[str, ...]: ...
    @property
    def is_even(self) -> bool: ...
    def at(self, *positions: Array) -> Array:
        """The sizes at these positions: one array for each dimension, which broadcast."""


class Listed(NamedTuple):
    """Sizes that are held for every cell."""

    dims: tuple[str, ...]
    values: Array

    @property
    def is_even(self) -> bool:
        return bool(np.ptp(self.values) <= 1e-7 * self.values.max())

    def at(self, *positions: Array) -> Array:
        return np.asarray(self.values[positions])


class _Interpolated(NamedTuple):
    """Areas that change slowly, and so are interpolated between knots `steps` pixels apart."""

    knots: Listed
    steps: tuple[float, float]

    @property
    def dims(self) -> tuple[str, ...]:
        return self.knots.dims

    @property
    def is_even(self) -> bool:
        return self.knots.is_even

    def at(self, *positions: Array) -> Array:
        table = self.knots.values
        (top, down), (left, across) = (
            _between(at / step, count)
            for at, step, count in zip(positions, self.steps, table.shape, strict=True)
        )
        if top.shape == left.shape:  # in pairs
            first, second = (
                table[top, at] + down * (table[top + 1, at] - table[top, at])
                for at in (left, left + 1)
            )
            return np.asarray(first + across * (second - first))
        rows = table[top.ravel()] + down.reshape(-1, 1) * np.diff(table, axis=0)[top.ravel()]
        if left.shape[-1] == left.size and top.shape[-1] == 1:  # rows, and then columns
            left, across = left.ravel(), across.ravel()
            areas = np.diff(rows).take(left, 1)
            areas *= across
            areas += rows.take(left, 1)
            return np.asarray(areas.reshape(*top.shape[:-1], -1))
        place = np.arange(top.size).reshape(top.shape) * table.shape[1] + left
        return np.asarray(rows.take(place) + across * np.diff(rows, append=0).take(place))


def _between(positions: Array, count: int) -> tuple[Array, Array]:
    before = np.minimum(positions.astype(np.intp), count - 2)
    return before, positions - before


class Areas(NamedTuple):
    factors: tuple[Sizes, ...]
    """Their product is in m², if they have both the rows and the columns among them."""
    remark: str = ""
    """What a report adds about how they were found."""


def areas_of(frame: Frame) -> Areas:
    """The areas of a frame's cells. They have no factors if nothing says how large cells are."""
    grid = frame.grid
    if grid and grid.crs and grid.transform:
        if grid.turn and grid.is_rectilinear:
            return _of_lonlat_grid(frame, grid, math.tau / grid.turn)
        return Areas((_of_map_grid(grid, frame.spatial),))
    if len(positions := lonlat_tables_of(frame)) == 2:
        return _of_positions(first_map(positions["y"]), first_map(positions["x"]))
    factors = (_of_axis(frame, dim) for dim in frame.dims if dim in frame.coords)
    return Areas(tuple(factor for factor in factors if factor is not None))


def _of_lonlat_grid(frame: Frame, grid: Grid, radians: float) -> Areas:
    (top, height), (_, width) = grid.spacing(0), grid.spacing(1)
    edges = top + height * np.arange(grid.height + 1)
    stated = stated_ends(frame.coords.get(frame.spatial[0]))
    ends = (edges[:-1], edges[1:]) if stated is None else stated.T
    bands = ellipsoid_of(grid.crs).band_areas(ends[0] * radians, ends[1] * radians)
    # A column that goes round the globe a second time has no area of its own.
    shares = np.clip((grid.period or math.inf) - np.arange(grid.width), 0, 1)
    widths = shares * abs(width) * radians
    return Areas((Listed(frame.spatial[:1], bands), Listed(frame.spatial[1:], widths)))


def _of_map_grid(grid: Grid, dims: tuple[str, ...]) -> Sizes:
    """The areas on a projected or rotated grid, measured between the middles of a cell's sides."""
    import pyproj

    crs, shape = horizontal_part(pyproj.CRS(grid.crs)), (grid.height, grid.width)
    metres = crs.axis_info[0].unit_conversion_factor * (Ellipsoid().radius if grid.turn else 1)
    pixel = metres * max(map(abs, grid.matrix[:2, :2].flat))
    counts = [
        max(2, min(size, _MOST_KNOTS, math.ceil(size * pixel / _BETWEEN_KNOTS))) for size in shape
    ]
    steps = [max(size - 1, 1) / (count - 1) for size, count in zip(shape, counts, strict=True)]
    rows, columns = np.meshgrid(
        *(np.arange(n) * step + 0.5 for n, step in zip(counts, steps, strict=True)), indexing="ij"
    )
    if crs.geodetic_crs is None:  # a site's own system
        nominal = abs(grid.affine.determinant) * crs.axis_info[0].unit_conversion_factor ** 2
        return _Interpolated(Listed(dims, np.full(counts, nominal)), (steps[0], steps[1]))
    to_lonlat = transformer(crs.to_wkt(), crs.geodetic_crs.to_wkt())
    radians = crs.geodetic_crs.axis_info[0].unit_conversion_factor

    def point(down: float, across: float) -> Array:
        longitudes, latitudes = to_lonlat.transform(*grid.to_world(rows + down, columns + across))
        return ellipsoid_of(grid.crs).points(latitudes * radians, longitudes * radians)

    with np.errstate(invalid="ignore"):
        areas = _parallelogram_areas(point(0.5, 0) - point(-0.5, 0), point(0, 0.5) - point(0, -0.5))
    for _ in range(2):  # pixels at the Earth's limb lie beside knots that are in space
        around = np.lib.stride_tricks.sliding_window_view(np.pad(areas, 1, "edge"), (3, 3))
        areas = np.where(np.isnan(areas), np.fmax.reduce(around, (2, 3)), areas)
    return _Interpolated(Listed(dims, areas), (steps[0], steps[1]))


def _parallelogram_areas(first: Array, second: Array) -> Array:
    return np.asarray(np.linalg.norm(np.cross(first, second), axis=-1))


def _of_positions(latitudes: Coordinate, longitudes: Coordinate) -> Areas:
    """The areas of a curvilinear grid or a swath, on the sphere."""
    if metres_per_unit(latitudes.attrs) or latitudes.dims != longitudes.dims:
        return Areas(())
    if latitudes.bounds is None or longitudes.bounds is None:
        if min(latitudes.values.shape) < 2:
            return Areas(())
        centres = (np.radians(np.asarray(along.values, float)) for along in (latitudes, longitudes))
        points = Ellipsoid().points(*centres)
        areas = _parallelogram_areas(half_spans(points, 0), half_spans(points, 1))
        return Areas((Listed(latitudes.dims, areas),), ", as far as their centres tell")
    corners = np.radians(np.array([latitudes.bounds, longitudes.bounds], float))
    first, *others = np.moveaxis(Ellipsoid(1.0).points(*corners), -2, 0)
    solid_angle = np.zeros(())
    for second, third in itertools.pairwise(others):  # Van Oosterom and Strackee's
        volume = np.vecdot(first, np.cross(second - first, third - first))
        cosines = np.vecdot(first, second) + np.vecdot(second, third) + np.vecdot(third, first)
        solid_angle = solid_angle + 2 * np.arctan2(volume, 1 + cosines)
    return Areas((Listed(latitudes.dims, abs(solid_angle) * Ellipsoid().radius ** 2),))


def half_spans(points: Array, axis: int) -> Array:
    """The vector across each cell, between the midpoints to its neighbours. One may be missing."""
    steps = np.diff(points, axis=axis, prepend=np.nan, append=np.nan)
    before, after = np.delete(steps, -1, axis), np.delete(steps, 0, axis)
    return np.asarray(
        (np.where(np.isnan(before), after, before) + np.where(np.isnan(after), before, after)) / 2
    )


def _of_axis(frame: Frame, dim: str) -> Listed | None:
    """The cells' sizes along an axis of latitudes, longitudes or lengths. None for any other."""
    coord, kind = frame.coords[dim], kind_of(frame, dim)
    if kind not in ("y", "x") or coord.values.dtype.kind not in "iuf":
        return None
    names = {dim.lower(), str(coord.attrs.get("standard_name")).removeprefix("grid_")}
    is_named = not names.isdisjoint(("lat", "latitude") if kind == "y" else ("lon", "longitude"))
    is_an_angle = is_in_degrees(coord.attrs, kind) or (
        is_named
        and str(coord.attrs.get("units", "deg")).lower().startswith("deg")
        and abs(coord.values).max() <= (90 if kind == "y" else 360)
    )
    metres = metres_per_unit(coord.attrs) if map_dims(frame) else None
    if not (is_an_angle or metres):
        return None
    ends = stated_ends(coord)
    if ends is None and (ends := _halfway(coord.values, kind if is_an_angle else None)) is None:
        return None
    if not is_an_angle:
        return Listed((dim,), abs(ends[:, 1] - ends[:, 0]) * (metres or 1))
    if kind == "y":
        return Listed((dim,), ellipsoid_of(frame.crs).band_areas(*np.radians(ends).T))
    widths = abs(ends[:, 1] - ends[:, 0])
    widths = np.where(widths > 180, 360 - widths, widths) if len(widths) > 2 else widths
    _, firsts = np.unique(np.round(coord.values.astype(float), 6) % 360, return_index=True)
    return Listed((dim,), np.radians(widths) * np.isin(np.arange(len(widths)), firsts))


def stated_ends(coord: Coordinate | None) -> Array | None:
    """An axis's bounds. None if its labels lie outside them, as after a shift of the labels."""
    if coord is None or coord.bounds is None or coord.bounds.shape != (len(coord.values), 2):
        return None
    ends = coord.bounds.astype(float)
    is_within = abs(ends.mean(1) - coord.values) <= 0.51 * abs(ends[:, 1] - ends[:, 0])
    return ends if is_within.all() else None


def _halfway(labels: Array, angle: str | None) -> Array | None:
    """Both ends of each cell: halfway to its neighbours, but not stretched over a gap."""
    centres, places = np.unique(labels.astype(float), return_inverse=True)
    if len(centres) < 2:
        return None
    gaps = np.diff(centres, prepend=-math.inf, append=math.inf)
    below, above = gaps[:-1], gaps[1:]
    low = centres - np.where(below > _GAP * above, above, below) / 2
    high = centres + np.where(above > _GAP * below, below, above) / 2
    if angle == "y":  # Gaussian latitudes stop short of the poles, and their cells do not
        low[0] = -90 if centres[0] - above[0] < -90 else low[0]
        high[-1] = 90 if centres[-1] + below[-1] > 90 else high[-1]
    return np.stack([low, high], -1)[places]
