"""Resample as the outputs with recipes of format 1 were, so that they can still be compared.

That warp placed pixels only to an eighth of a source pixel, and was wrong at some edges. Nothing
new is made with it.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from affine import Affine
from rasterio import enums

from propagate.raster.array import Array
from propagate.raster.crs import same_crs
from propagate.raster.decode import decode
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid, compose
from propagate.raster.window import Window, extent, shifted
from propagate.sources.field import Field
from propagate.sources.gdal_errors import reading
from propagate.stages.regrid.target import INTERPOLATING, Resampling, TargetGrid
from propagate.stages.regrid.warp import PLANE, Warped, tiles, transform_at
from propagate.stages.stage import Stage
from propagate.stages.stored import Stored

_TILE = 512
_REACH = 4
"""The pixels that are read around a window, for the widest of GDAL's filters."""


def as_format1_warped(stored: Stored, target: Grid, method: str, output_name: str) -> Stage:
    field, frame, grid = stored.field, stored.frame, stored.frame.grid
    if grid is None:
        raise ValueError("a file with no grid was never resampled")
    coords = {k: c for k, c in frame.coords.items() if set(c.dims).isdisjoint(frame.spatial)}
    if grid.is_same(target):
        return replace(stored, frame=replace(frame, coords=coords, grid=target))
    source = _Warp(field, grid, target, method, _pixel_ratios(grid, target))
    sizes = {dim: size for dim, size in frame.sizes.items() if dim not in frame.spatial}
    sizes |= dict(zip(frame.spatial, (target.height, target.width), strict=True))
    frame = Frame(sizes, coords, target, frame.spatial)
    tile_shape = dict.fromkeys(frame.spatial, _TILE)
    doubt = (
        f"{output_name} was resampled ({method}) by version 0.1.0, whose sums were off, as were "
        "its values where a cell overhangs the source or meets a global one's seam. Make it again."
    )
    has_seam = _is_geographic(grid) and abs(grid.affine.a) * grid.width > 359
    may_be_wrong = method in ("average", "sum", "rms") or (has_seam and method != "nearest")
    return Warped(
        frame=frame,
        label=stored.label,
        key=f"{stored.key} {target} {method}",
        warnings=(doubt,) if may_be_wrong else (),
        field=Field(field.name, frame, np.dtype(float), source, tile_shape=tile_shape),
        source=stored,
        resampling=Resampling(TargetGrid(target, frame.spatial), method),
        factors=(1.0, 1.0),  # only slopes ask for them, and format 1 has none
        is_checked=False,
    )


@dataclass(frozen=True)
class _Warp:
    """GDAL's results depend on the windows that it is given, so these must stay as they are."""

    field: Field
    grid: Grid
    target: Grid
    resampling: str
    factors: tuple[float, float]
    """Source pixels per target pixel, down and across."""

    def read(self, window: Window) -> tuple[Array, None]:
        *stack, rows, columns = window
        out = np.full(extent(window), np.nan)
        pairs = itertools.product(
            tiles(rows, _TILE, self.target.height), tiles(columns, _TILE, self.target.width)
        )
        for (down, out_rows, tile_rows), (across, out_columns, tile_columns) in pairs:
            with reading("", self.field.name):
                area = self.footprint(down, across)
                if area is None:
                    continue
                for index in np.ndindex(out.shape[:-2]):
                    band = shifted(tuple(slice(k, k + 1) for k in index), tuple(stack))
                    tile = self._warp_tile(band, area, down, across)
                    out[(*index, out_rows, out_columns)] = tile[tile_rows, tile_columns]
        return out, None

    @property
    def _may_wrap(self) -> bool:
        if not (_is_geographic(self.grid) and _is_geographic(self.target)):
            return False
        boxes = [
            _bounding_box(g.affine, (0, g.width), (0, g.height)) for g in (self.grid, self.target)
        ]
        return any(box[0] < -180 or box[2] > 180 for box in boxes)

    def footprint(self, rows: slice, columns: slice) -> Window | None:
        """The source's rows and columns that a window of the target draws on."""
        box = _source_box(self.grid, self.target, rows, columns)
        window = []
        for (low, high), size, factor in zip(
            box, (self.grid.height, self.grid.width), self.factors, strict=True
        ):
            margin = _REACH * max(1.0, factor) + 0.02 * (high - low)
            window.append(
                slice(max(0, math.floor(low - margin)), min(size, math.ceil(high + margin)))
            )
        return tuple(window) if all(part.start < part.stop for part in window) else None

    def _warp_tile(self, band: Window, area: Window, rows: slice, columns: slice) -> Array:
        from rasterio import warp  # it is slow to import

        frame = self.field.frame
        parts = dict(zip(frame.spatial_last().dims, (*band, *area), strict=True))
        values = decode(self.field.block(tuple(parts[dim] for dim in frame.dims)))
        values = np.moveaxis(values, [frame.dims.index(dim) for dim in frame.spatial], (-2, -1))
        out = np.full((rows.stop - rows.start, columns.stop - columns.start), np.nan)
        scales = {}
        if self.resampling in INTERPOLATING:
            scales = {"YSCALE": min(1, 1 / self.factors[0]), "XSCALE": min(1, 1 / self.factors[1])}
        source = np.ascontiguousarray(values.reshape(values.shape[-2:]))
        # GDAL's own wrapping of longitudes misses some, and averages the globe at the seam.
        systems = self.grid.crs, self.target.crs
        if not (systems[0] and systems[1]) or same_crs(systems[0], systems[1]):
            systems = PLANE, PLANE
        corner = transform_at(self.grid, area[0].start, area[1].start)
        for turn in (0, -360, 360) if self._may_wrap else (0,):
            part = np.full(out.shape, np.nan)
            warp.reproject(
                source,
                part,
                src_transform=Affine(*compose((1, 0, turn, 0, 1, 0), tuple(corner))),
                src_crs=systems[0],
                src_nodata=np.nan,
                dst_transform=transform_at(self.target, rows.start, columns.start),
                dst_crs=systems[1],
                dst_nodata=np.nan,
                resampling=enums.Resampling[self.resampling],
                **scales,
            )
            np.copyto(out, part, where=np.isnan(out))
        return out


def _bounding_box(
    transform: Affine, xs: tuple[float, float], ys: tuple[float, float]
) -> list[float]:
    a, b, c, d, e, f = tuple(transform)[:6]
    x, y = np.array(list(itertools.product(xs, ys))).T
    x, y = a * x + b * y + c, d * x + e * y + f
    return [x.min(), y.min(), x.max(), y.max()]


def _source_box(grid: Grid, target: Grid, rows: slice, columns: slice) -> list[tuple[float, float]]:
    """The span of source rows and of source columns under a window of the target."""
    whole = [(0.0, float(grid.height)), (0.0, float(grid.width))]
    bounds = _bounding_box(target.affine, (columns.start, columns.stop), (rows.start, rows.stop))
    if grid.crs and target.crs and not same_crs(grid.crs, target.crs):
        from rasterio.warp import transform_bounds

        bounds = transform_bounds(target.crs, grid.crs, *bounds, densify_pts=64)
    if not np.isfinite(bounds).all():
        return whole
    left, top, right, bottom = _bounding_box(
        ~grid.affine, (bounds[0], bounds[2]), (bounds[1], bounds[3])
    )
    west, _, east, _ = _bounding_box(grid.affine, (0, grid.width), (0, grid.height))
    # A window that reaches the source only by going round the globe may draw on any column.
    turns = [turn for turn in (-360, 360) if bounds[0] + turn < east and bounds[2] + turn > west]
    wraps = _is_geographic(grid) and bool(turns)
    return [(top, bottom), whole[1] if bounds[0] > bounds[2] or wraps else (left, right)]


def _is_geographic(grid: Grid) -> bool:
    return bool(grid.crs and grid.crs.startswith("GEOG"))


def _pixel_ratios(grid: Grid, target: Grid) -> tuple[float, float]:
    """Source pixels per target pixel, at the target's centre."""
    row, column = target.height // 2, target.width // 2
    with reading("", "the `like` raster"):
        box = _source_box(grid, target, slice(row, row + 1), slice(column, column + 1))
    down, across = (round(high - low, 6) or 1e-6 for low, high in box)
    return down, down if across == grid.width else across
