"""Find the grid to put operands on: that of a raster, or one from a CRS and a resolution."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Sequence

import numpy as np

from propagate.errors import PropagateError
from propagate.raster.array import Array
from propagate.raster.axes import factor_to_crs
from propagate.raster.crs import crs_name, same_crs
from propagate.raster.frame import Frame
from propagate.raster.grid import TOLERANCE, Grid, require_supported
from propagate.sources.number_text import NUMBER
from propagate.stages.regrid.geometry import Geometry, transformer
from propagate.stages.regrid.survey import Placing, coordinates_in, placing_of
from propagate.stages.regrid.target import TargetGrid
from propagate.units import kinds_of

Resolution = float | str | Sequence[float | str]

_SAMPLES = 101


def target_like(frame: Frame, name: str) -> TargetGrid:
    if frame.grid is None:
        raise PropagateError(f"{name} has no regular grid to put other rasters on.")
    return TargetGrid(frame.grid, frame.spatial)


def target_around(rasters: Sequence[tuple[str, Frame]], crs: object, res: object) -> TargetGrid:
    """North up, with its origin on a multiple of the resolution.

    It takes the extent, and whichever of the two is None, from the raster that covers the least
    ground. Beyond that one, the result would be nodata.
    """
    if not rasters:
        raise PropagateError("`crs` and `res` need a raster among the operands, for the extent.")
    placings = [(name, placing_of(frame, name)) for name, frame in rasters]
    for name, placing in placings:
        if (crs is not None or len(placings) > 1) and not placing.grid.crs:
            raise PropagateError(f"{name} has no CRS, so it is not known where it lies.")
    name, source = min(placings, key=lambda one: _ground(one[1]))
    wkt = source.grid.crs if crs is None else parse_crs(crs)
    x, y = _sample_in(source, wkt)
    if not np.isfinite(x + y).any():
        raise PropagateError(f"{name} lies outside the domain of {crs_name(wkt or '')}.")
    spans = [(float(np.nanmin(one)), float(np.nanmax(one))) for one in (x, y)]
    steps = _own_resolution(source, wkt, x, y) if res is None else _resolution(res, wkt, spans)
    (left, right), (bottom, top) = (
        (math.floor(low / step + TOLERANCE), math.ceil(high / step - TOLERANCE))
        for (low, high), step in zip(spans, steps, strict=True)
    )
    transform = steps[0], 0.0, left * steps[0], 0.0, -steps[1], top * steps[1]
    grid = Grid(max(1, top - bottom), max(1, right - left), transform, wkt)
    require_supported("the grid from `crs` and `res`", 1, grid)
    keeps_axes = wkt == source.grid.crs or (
        _turn_of(wkt) and source.dims[1].lower().startswith("lon")
    )
    return TargetGrid(grid, source.dims if keeps_axes else ("y", "x"))


def parse_crs(crs: object) -> str:
    """As WKT."""
    import pyproj

    try:
        parsed = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        raise PropagateError(
            f"`crs` is no coordinate system that PROJ knows: {crs!r}. Give one such as EPSG:32633."
        ) from None
    if not (parsed.is_geographic or parsed.is_projected):
        raise PropagateError(
            f"`crs` must be geographic or projected, and {parsed.name} is neither."
        )
    return parsed.to_wkt()


def _turn_of(wkt: str | None) -> float | None:
    grid = Grid(1, 1, crs=wkt)
    return Geometry(grid, grid, True).turn


def _sample_in(source: Placing, wkt: str | None) -> tuple[Array, Array]:
    """The coordinates of points all over a raster, out to its corners."""
    grid, shares = source.grid, np.linspace(0, 1, _SAMPLES)
    x, y = coordinates_in(
        source, *np.meshgrid(shares * grid.height, shares * grid.width, indexing="ij")
    )
    if own_turn := _turn_of(grid.crs):
        y = np.clip(y, -own_turn / 4, own_turn / 4)
    if not (wkt and grid.crs) or same_crs(wkt, grid.crs):
        return x, y
    x, y = np.array(transformer(grid.crs, wkt).transform(x, y))
    x, y = (np.where(np.isfinite(x + y), one, np.nan) for one in (x, y))
    if (turn := _turn_of(wkt)) and np.isfinite(x).any():
        x = _without_jump(x, turn)
        for pole in (-turn / 4, turn / 4):
            if _holds(source, wkt, pole):
                y[_SAMPLES // 2, _SAMPLES // 2] = pole
                x[0, :2] = -turn / 2, turn / 2
    return x, y


def _without_jump(longitudes: Array, turn: float) -> Array:
    """A raster across the antimeridian goes on past it, and not the long way round."""
    eastward = longitudes % turn
    spans = [np.nanmax(one) - np.nanmin(one) for one in (longitudes, eastward)]
    return eastward if spans[1] < min(spans[0], 0.9 * turn) - 1e-6 else longitudes


def _holds(source: Placing, wkt: str, latitude: float) -> bool:
    if _turn_of(source.grid.crs) or source.uneven:
        return False
    x, y = transformer(wkt, source.grid.crs or "").transform(0.0, latitude)
    a, b, c, d, e, f = tuple(~source.grid.affine)[:6]
    return bool(
        0 < a * x + b * y + c < source.grid.width and 0 < d * x + e * y + f < source.grid.height
    )


def _ground(source: Placing) -> float:
    """Roughly, in square metres."""
    grid = source.grid
    x, y = coordinates_in(source, np.array([0, 0, grid.height]), np.array([0, grid.width, 0]))
    area = abs(float((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])))
    if turn := _turn_of(grid.crs):
        return area * (4e7 / turn) ** 2 * abs(math.cos(math.tau / turn * (y[0] + y[2]) / 2))
    return area / (factor_to_crs({"units": "m"}, grid.crs) or 1) ** 2


def _own_resolution(source: Placing, wkt: str | None, x: Array, y: Array) -> tuple[float, float]:
    """The raster's own; in another system, square pixels of the same area, to three digits."""
    grid = source.grid
    if grid.is_rectilinear and (wkt == grid.crs or same_crs(wkt or "", grid.crs or "")):
        return abs(grid.affine.a), abs(grid.affine.e)
    (x_down, x_across), (y_down, y_across) = np.gradient(x), np.gradient(y)
    area = float(np.nanmedian(abs(x_down * y_across - x_across * y_down)))
    side = float(f"{math.sqrt(area / (grid.height * grid.width)) * (_SAMPLES - 1):.3g}")
    return side, side


def _resolution(
    res: object, wkt: str | None, spans: Sequence[tuple[float, float]]
) -> tuple[float, float]:
    """Along x and y, in the units of the CRS."""
    parts = re.split(r"(?<=[^\se])\s*[x:]\s*", res) if isinstance(res, str) else res
    parts = parts if isinstance(parts, list | tuple) else [parts]
    if len(parts) not in (1, 2):
        raise _not_a_resolution(res)
    steps = [_step(part, wkt, res) for part in parts]
    is_bare = all(not isinstance(one, str) or re.fullmatch(NUMBER, one.strip()) for one in parts)
    if is_bare and _turn_of(wkt) and steps[0] > 4 * max(high - low for low, high in spans):
        raise PropagateError(
            f"`res` is in the degrees of the CRS, and {steps[0]:g} is far more than the extent. "
            f"If that is meant, write {steps[0]:g}deg; for metres, give a projected `crs`."
        )
    return steps[0], steps[-1]


def _step(part: object, wkt: str | None, res: object) -> float:
    if isinstance(part, numbers.Real) and not isinstance(part, bool):
        step = float(part)
    elif isinstance(part, str) and (found := re.fullmatch(rf"\s*({NUMBER})\s*([^\d,.]*)", part)):
        step, unit = float(found[1]), found[2].strip()
        if unit:
            is_known = wkt and {"length", "angle"} & set(kinds_of(unit))
            factor = factor_to_crs({"units": unit}, wkt) if is_known else None
            if factor is None:
                system = crs_name(wkt) if wkt else "a raster with no CRS"
                raise PropagateError(f"`res` is in {unit}, which is no unit of {system}.")
            step *= factor
    else:
        raise _not_a_resolution(res)
    if not 0 < step < math.inf:
        raise _not_a_resolution(res)
    return step


def _not_a_resolution(res: object) -> PropagateError:
    return PropagateError(
        f"`res` is the size of a pixel, such as 30, 30m, 0.25deg or 10x20, not {res!r}."
    )
