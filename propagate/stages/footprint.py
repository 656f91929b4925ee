"""Which of a source's pixels lie under a window of another grid."""

from __future__ import annotations

import itertools

import numpy as np
from affine import Affine
from rasterio.warp import transform_bounds

from propagate.raster.crs import same_crs
from propagate.raster.grid import Grid
from propagate.sources.gdal_errors import reading


def bounding_box(
    transform: Affine, xs: tuple[float, float], ys: tuple[float, float]
) -> list[float]:
    a, b, c, d, e, f = tuple(transform)[:6]
    x, y = np.array(list(itertools.product(xs, ys))).T
    x, y = a * x + b * y + c, d * x + e * y + f
    return [x.min(), y.min(), x.max(), y.max()]


def source_box(grid: Grid, target: Grid, rows: slice, columns: slice) -> list[tuple[float, float]]:
    """The span of source rows and of source columns under a window of the target."""
    whole = [(0.0, float(grid.height)), (0.0, float(grid.width))]
    bounds = bounding_box(target.affine, (columns.start, columns.stop), (rows.start, rows.stop))
    if grid.crs and target.crs and not same_crs(grid.crs, target.crs):
        bounds = transform_bounds(target.crs, grid.crs, *bounds, densify_pts=64)
    if not np.isfinite(bounds).all():
        return whole
    left, top, right, bottom = bounding_box(
        ~grid.affine, (bounds[0], bounds[2]), (bounds[1], bounds[3])
    )
    west, _, east, _ = bounding_box(grid.affine, (0, grid.width), (0, grid.height))
    # A window that reaches the source only by going round the globe may draw on any column.
    turns = [turn for turn in (-360, 360) if bounds[0] + turn < east and bounds[2] + turn > west]
    wraps = is_geographic(grid) and bool(turns)
    return [(top, bottom), whole[1] if bounds[0] > bounds[2] or wraps else (left, right)]


def is_geographic(grid: Grid) -> bool:
    return bool(grid.crs and grid.crs.startswith("GEOG"))


def pixel_ratios(grid: Grid, target: Grid) -> tuple[float, float]:
    """Source pixels per target pixel, at the target's centre."""
    row, column = target.height // 2, target.width // 2
    with reading("", "the `like` raster"):
        box = source_box(grid, target, slice(row, row + 1), slice(column, column + 1))
    down, across = (round(high - low, 6) or 1e-6 for low, high in box)
    return down, down if across == grid.width else across
