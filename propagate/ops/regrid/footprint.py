"""Where a raster lies in another CRS, how much ground it covers, and its pixels' size there."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from propagate.numerics.arrays import Array
from propagate.ops.regrid.survey import Georeference, coordinates_in
from propagate.raster.axes import factor_to_crs
from propagate.raster.crs import full_turn, same_crs, transformer

_SAMPLES = 101
"""Points along each side of a raster."""
_BEYOND_ANY_MAP = 1e8
"""In map units. A projection gives more only where it has no bound, as Mercator at a pole."""
_EQUATOR_METRES = 4e7


def sample_points(source: Georeference, wkt: str | None) -> tuple[Array, Array]:
    """The x and y, in the CRS `wkt`, of points all over a raster and out to its corners."""
    grid, shares = source.grid, np.linspace(0, 1, _SAMPLES)
    x, y = coordinates_in(
        source, *np.meshgrid(shares * grid.height, shares * grid.width, indexing="ij")
    )
    if own_turn := full_turn(grid.crs):
        y = np.clip(y, -own_turn / 4, own_turn / 4)
    if not (wkt and grid.crs) or same_crs(wkt, grid.crs):
        return x, y
    project = transformer(grid.crs, wkt).transform
    if own_turn and not (abs(np.array(project(x, y))) < _BEYOND_ANY_MAP).all():
        y = np.clip(y, *_usable_latitudes(wkt))  # as a global source has, in Mercator
    own_x, own_y = x, y
    x, y = np.array(project(x, y))
    x, y = (np.where(np.isfinite(x + y), one, np.nan) for one in (x, y))
    if not full_turn(wkt):
        _move_onto_cuts(project, own_x, own_y, x)
    if (turn := full_turn(wkt)) and np.isfinite(x).any():
        x = _without_jump(x, turn)
        for pole in (-turn / 4, turn / 4):
            if _holds_pole(source, wkt, pole):
                y[_SAMPLES // 2, _SAMPLES // 2] = pole
                x[0, :2] = -turn / 2, turn / 2
    return x, y


def _usable_latitudes(wkt: str) -> tuple[float, float]:
    import pyproj

    usable = pyproj.CRS(wkt).area_of_use
    return (usable.south, usable.north) if usable else (-math.inf, math.inf)


def _move_onto_cuts(project: Callable[..., Any], own_x: Array, own_y: Array, x: Array) -> None:
    """Where the map's cut runs between two samples, move their `x` onto its two sides.

    The cut is found by bisection, and `x` is changed in place.
    """
    if np.isnan(x).all():
        return
    rows, columns = np.nonzero(abs(np.diff(x)) > (np.nanmax(x) - np.nanmin(x)) / 2)
    before, after = (
        np.array([one[rows, k] for one in (own_x, own_y)]) for k in (columns, columns + 1)
    )
    if not rows.size:
        return
    for _ in range(40):
        middle = (before + after) / 2
        found = project(*middle)[0]
        is_before = abs(found - x[rows, columns]) < abs(found - x[rows, columns + 1])
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
        x[rows, np.where(is_before, columns, columns + 1)] = found


def _without_jump(longitudes: Array, turn: float) -> Array:
    """A raster across the antimeridian goes on past it, and not the long way round."""
    eastward = longitudes % turn
    spans = [np.nanmax(one) - np.nanmin(one) for one in (longitudes, eastward)]
    return eastward if spans[1] < min(spans[0], 0.9 * turn) - 1e-6 else longitudes


def _holds_pole(source: Georeference, wkt: str, latitude: float) -> bool:
    if full_turn(source.grid.crs) or source.uneven:
        return False
    x, y = transformer(wkt, source.grid.crs or "").transform(0.0, latitude)
    row, column = source.grid.to_pixels(x, y)
    return bool(0 < column < source.grid.width and 0 < row < source.grid.height)


def ground_area(source: Georeference) -> float:
    """Roughly how much ground a raster covers [m²]."""
    grid = source.grid
    x, y = coordinates_in(source, np.array([0, 0, grid.height]), np.array([0, grid.width, 0]))
    area = abs(float((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])))
    if turn := full_turn(grid.crs):
        return (
            area
            * (_EQUATOR_METRES / turn) ** 2
            * abs(math.cos(math.tau / turn * (y[0] + y[2]) / 2))
        )
    return area / (factor_to_crs({"units": "m"}, grid.crs) or 1) ** 2


def own_resolution(
    source: Georeference, wkt: str | None, x: Array, y: Array
) -> tuple[float, float]:
    """A raster's pixel size; in another CRS, square pixels of the same area, to three digits.

    `x` and `y` are its `sample_points` in that CRS.
    """
    grid = source.grid
    if grid.is_rectilinear and (wkt == grid.crs or same_crs(wkt or "", grid.crs or "")):
        return abs(grid.affine.a), abs(grid.affine.e)
    (x_down, x_across), (y_down, y_across) = np.gradient(x), np.gradient(y)
    area = float(np.nanmedian(abs(x_down * y_across - x_across * y_down)))
    side = float(f"{math.sqrt(area / (grid.height * grid.width)) * (_SAMPLES - 1):.3g}")
    return side, side
