"""Find the grid to put operands on: that of a raster, or one from a CRS and a resolution."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from propagate.conventions.spec import NUMBER, FileSpec, file_spec, split_keys
from propagate.errors import PropagateError
from propagate.formats.file_set import ignoring_values, open_file_set, open_for_grid
from propagate.formats.identity import Identity
from propagate.numerics.arrays import Array, is_labelled
from propagate.ops.area.cut import Area, cropped_target, extent_in
from propagate.ops.mosaic.joining import frames_of
from propagate.ops.opening import TargetGrid
from propagate.ops.regrid.survey import Georeference, coordinates_in, georeference_of
from propagate.paths import locate
from propagate.raster.crs import crs_name, full_turn, parse_crs, same_crs, transformer
from propagate.raster.frame import Frame
from propagate.raster.grid import MAX_SIDE, TOLERANCE, Grid, require_supported
from propagate.raster.longitudes import without_jump
from propagate.raster.pairing import factor_to_crs
from propagate.units import kinds_of

_SAMPLES = 101
"""Points along each side of a raster."""
_BEYOND_ANY_MAP = 1e8
"""In map units. A projection gives more only where it has no bound, as Mercator at a pole."""
_EQUATOR_METRES = 4e7


def _sample_points(source: Georeference, wkt: str | None) -> tuple[Array, Array]:
    """The x and y, in the CRS `wkt`, of points all over a raster and out to its corners."""
    grid, shares = source.grid, np.linspace(0, 1, _SAMPLES)
    x, y = coordinates_in(
        source, *np.meshgrid(shares * grid.height, shares * grid.width, indexing="ij")
    )
    if source_turn := full_turn(grid.crs):
        y = np.clip(y, -source_turn / 4, source_turn / 4)
    if not (wkt and grid.crs) or same_crs(wkt, grid.crs):
        return x, y
    project = transformer(grid.crs, wkt).transform
    if source_turn and not (abs(np.array(project(x, y))) < _BEYOND_ANY_MAP).all():
        y = np.clip(y, *_usable_latitudes(wkt))  # as a global source has, in Mercator
    from_x, from_y = x, y
    x, y = np.array(project(x, y))
    x, y = (np.where(np.isfinite(x + y), along, np.nan) for along in (x, y))
    if np.isnan(x).all():
        return x, y
    if not (turn := full_turn(wkt)):
        _move_onto_cuts(project, from_x, from_y, x)
    else:
        x = without_jump(x, turn)
        for pole in (-turn / 4, turn / 4):
            if _holds_pole(source, wkt, pole):
                y[_SAMPLES // 2, _SAMPLES // 2] = pole
                x[0, :2] = -turn / 2, turn / 2
    return x, y


def _usable_latitudes(wkt: str) -> tuple[float, float]:
    import pyproj

    usable = pyproj.CRS(wkt).area_of_use
    return (usable.south, usable.north) if usable else (-math.inf, math.inf)


def _move_onto_cuts(project: Callable[..., Any], from_x: Array, from_y: Array, x: Array) -> None:
    """Where the map's cut runs between two samples, move their `x` onto its two sides.

    The cut is found by bisection, and `x` is changed in place.
    """
    rows, columns = np.nonzero(abs(np.diff(x)) > (np.nanmax(x) - np.nanmin(x)) / 2)
    before, after = (
        np.array([along[rows, k] for along in (from_x, from_y)]) for k in (columns, columns + 1)
    )
    if not rows.size:
        return
    for _ in range(40):
        middle = (before + after) / 2
        projected = project(*middle)[0]
        is_before = abs(projected - x[rows, columns]) < abs(projected - x[rows, columns + 1])
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
        x[rows, np.where(is_before, columns, columns + 1)] = projected


def _holds_pole(source: Georeference, wkt: str, latitude: float) -> bool:
    if full_turn(source.grid.crs) or source.uneven:
        return False
    x, y = transformer(wkt, source.grid.crs or "").transform(0.0, latitude)
    row, column = source.grid.to_pixels(x, y)
    return bool(0 < column < source.grid.width and 0 < row < source.grid.height)


def _ground_area(source: Georeference) -> float:
    """Roughly how much ground a raster covers [m²]."""
    grid = source.grid
    x, y = coordinates_in(source, np.array([0, 0, grid.height]), np.array([0, grid.width, 0]))
    area = abs(float((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])))
    if turn := full_turn(grid.crs):
        latitude = math.tau / turn * (y[0] + y[2]) / 2
        return area * (_EQUATOR_METRES / turn) ** 2 * abs(math.cos(latitude))
    return area / (factor_to_crs({"units": "m"}, grid.crs) or 1) ** 2


def _resolution_of(
    source: Georeference, wkt: str | None, x: Array, y: Array
) -> tuple[float, float]:
    """A raster's pixel size; in another CRS, square pixels of the same area, to three digits.

    `x` and `y` are its `_sample_points` in that CRS.
    """
    grid = source.grid
    if grid.is_rectilinear and (wkt == grid.crs or same_crs(wkt or "", grid.crs or "")):
        return abs(grid.affine.a), abs(grid.affine.e)
    (x_down, x_across), (y_down, y_across) = np.gradient(x), np.gradient(y)
    area = float(np.nanmedian(abs(x_down * y_across - x_across * y_down)))
    side = float(f"{math.sqrt(area / (grid.height * grid.width)) * (_SAMPLES - 1):.3g}")
    return side, side


MAX_PIXELS_FROM_RES, MAX_ENLARGEMENT = 2**33, 100
"""A grid from `res` may have so many pixels, or else so many times those of an input."""

Resolution = float | str | Sequence[float | str]

NamedFrames = tuple[str, Sequence[Frame]]
"""A raster's name, and a frame for each lattice that its files lie on."""


def target_around(
    rasters: Sequence[NamedFrames], crs: object, res: object, area: Area | None = None
) -> TargetGrid:
    """A north-up grid from a CRS and a resolution, with its origin on a multiple of that.

    It takes the extent, and whichever of `crs` and `res` is None, from the raster that covers the
    least ground: beyond that one, the result would be nodata. An area gives the extent instead.
    """
    if not rasters:
        raise PropagateError("`crs` and `res` need a raster among the operands, for the extent.")
    georeferences = [
        (name, [georeference_of(frame, name) for frame in frames]) for name, frames in rasters
    ]
    for name, parts in georeferences:
        if (crs is not None or len(georeferences) > 1) and not parts[0].grid.crs:
            raise PropagateError(f"{name} has no CRS, so it is not known where it lies.")
    name, parts = min(georeferences, key=lambda operand: sum(map(_ground_area, operand[1])))
    source = parts[0]
    wkt = source.grid.crs if crs is None else parse_crs(crs)
    samples = [_sample_points(part, wkt) for part in parts]
    x, y = np.concatenate(samples, axis=1)
    if not np.isfinite(x + y).any():
        raise PropagateError(f"{name} lies outside the domain of {crs_name(wkt or '')}.")
    spans = [(float(np.nanmin(along)), float(np.nanmax(along))) for along in (x, y)]
    spans = spans if area is None else extent_in(area, wkt)
    steps = (
        _resolution_of(source, wkt, *samples[0]) if res is None else resolution_in(res, wkt, spans)
    )
    grid = north_up_around(spans, steps, wkt)
    if (turn := full_turn(wkt)) and abs(turn / steps[0] - round(turn / steps[0])) < TOLERANCE:
        once_round = max(1, round(turn / steps[0]))
        grid = replace(grid, width=min(grid.width, once_round))
    pixels = (
        sum(part.grid.height * part.grid.width for part in parts) for _, parts in georeferences
    )
    require_plausible_size(grid, max(pixels))
    is_lonlat = full_turn(wkt) and source.dims[1].lower().startswith("lon")
    return TargetGrid(grid, source.dims if wkt == source.grid.crs or is_lonlat else ("y", "x"))


def north_up_around(
    spans: Sequence[tuple[float, float]],
    steps: Sequence[float],
    crs: str | None,
    slack: float = TOLERANCE,
) -> Grid:
    """The grid over a span of x and one of y, with its origin on a multiple of the steps."""
    (left, right), (bottom, top) = (
        (math.floor(low / step + slack), math.ceil(high / step - slack))
        for (low, high), step in zip(spans, steps, strict=True)
    )
    right, top = max(right, left + 1), max(top, bottom + 1)
    transform = steps[0], 0.0, left * steps[0], 0.0, -steps[1], top * steps[1]
    return Grid(top - bottom, right - left, transform, crs)


def require_plausible_size(grid: Grid, input_values: int) -> None:
    """Refuse a grid from `res` that is far larger than its inputs, as a slip of the unit makes."""
    most = max(MAX_PIXELS_FROM_RES, MAX_ENLARGEMENT * input_values)
    if max(grid.height, grid.width) > MAX_SIDE or grid.height * grid.width > most:
        raise PropagateError(
            f"the grid from `crs` and `res` would have {grid.width:,} × {grid.height:,} pixels, "
            f"and the limit is {MAX_SIDE:,} a side and here {most:,} in all. Check `res`, or give "
            "the extent with `bounds`."
        )
    require_supported("the grid from `crs` and `res`", 1, grid)


def find_target(
    like: NamedFrames | None,
    operands: Callable[[], Sequence[NamedFrames]],
    crs: object,
    res: object,
    area: Area | None,
) -> TargetGrid | None:
    """The grid that `like`, `crs` and `res` ask for, cut to the area. None if none is given.

    `operands` opens files, so it is called only where the extent has to come from them.
    """
    if crs is not None or res is not None:
        return target_around([like] if like else operands(), crs, res, area)
    if like is None:
        return None
    name, (frame, *others) = like
    if frame.grid is None or others:
        raise PropagateError(f"{name} has no regular grid to put other rasters on.")
    coords = {dim: frame.coords[dim] for dim in frame.spatial if dim in frame.coords}
    target = TargetGrid(frame.grid, frame.spatial, coords)
    return target if area is None else cropped_target(target, area)


def frames_of_like(like: Any, base: str = "") -> tuple[tuple[str, list[Frame]], list[Identity]]:
    """The name and frames of `like`, a path with any keys or a DataArray; and the files read."""
    if isinstance(like, str | os.PathLike):
        path, keys = split_keys(like, base) if isinstance(like, str) else (os.fsdecode(like), [])
        spec = file_spec(locate(path, base), keys)
        if spec.resampling:
            raise PropagateError("`like` only gives the grid. Give the method with `resampling`.")
        return frames_of_file(spec)
    from propagate.formats.cf.dataarrays import frame_of

    if not is_labelled(like) or (frame := frame_of(like)).grid is None:
        raise PropagateError(
            "like must be a file, or a DataArray with regular x and y coordinates."
        )
    return ("`like`", [frame]), []


def frames_of_file(spec: FileSpec) -> tuple[tuple[str, list[Frame]], list[Identity]]:
    """The name and frames of a file or a pattern; and the files that were read for them.

    Only the grid matters here, so nothing that is wrong with the values is an error.
    """
    if spec.is_many:
        files = open_file_set(ignoring_values(spec))
        return (spec.name, frames_of(files)), [files.origin.identity]
    field = open_for_grid(spec)
    return (spec.name, [field.frame]), field.identities()


def resolution_in(
    res: object, wkt: str | None, spans: Sequence[tuple[float, float]]
) -> tuple[float, float]:
    """A pixel's size along x and y, in the units of the CRS. `spans` are the grid's extent."""
    parts = re.split(r"(?<=[^\se])\s*[x:]\s*", res) if isinstance(res, str) else res
    parts = parts if isinstance(parts, list | tuple) else [parts]
    if len(parts) not in (1, 2):
        raise _not_a_resolution(res)
    steps = [_step(part, wkt, res) for part in parts]
    is_bare = all(not isinstance(part, str) or re.fullmatch(NUMBER, part.strip()) for part in parts)
    if is_bare and full_turn(wkt) and steps[0] > 4 * max(high - low for low, high in spans):
        raise PropagateError(
            f"`res` is in the degrees of the CRS, and {steps[0]:g} is far more than the extent. "
            f"If that is meant, write {steps[0]:g}deg; for metres, give a projected `crs`."
        )
    return steps[0], steps[-1]


def _step(part: object, wkt: str | None, res: object) -> float:
    if isinstance(part, numbers.Real) and not isinstance(part, bool):
        step = float(part)
    elif isinstance(part, str) and (match := re.fullmatch(rf"\s*({NUMBER})\s*([^\d,.]*)", part)):
        step, unit = float(match[1]), match[2].strip()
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
