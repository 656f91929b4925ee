"""For the kernel's side: where points of the target lie in the source, and what a window needs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import NUDGE, Geometry, UnevenAxis
from propagate.raster.indexing import Picks, as_picks
from propagate.raster.longitudes import shortest_arc


def in_source(
    geometry: Geometry, rows: Array, columns: Array, of_areas: bool = False
) -> tuple[Array, Array]:
    """The source's row and column for positions in the target, whose arrays broadcast.

    NaN where there is no such place. A longitude may be a turn of the globe away.
    """
    x, y = geometry.target.to_world(rows, columns)
    if not geometry.is_one_system:
        x, y = (np.asarray(along) for along in geometry.to_source.transform(x, y))
        is_nowhere = ~(np.isfinite(x) & np.isfinite(y))
        x, y = np.where(is_nowhere, np.nan, x), np.where(is_nowhere, np.nan, y)
    if geometry.uneven:
        down, across = geometry.uneven
        row = _on_uneven_axis(down, y, None, of_areas)
        return row, _on_uneven_axis(across, x, geometry.turn, of_areas)
    source = geometry.source
    if geometry.turn and geometry.period is None:  # rotated, so a turn is no number of columns
        middle, _ = source.to_world(source.height / 2, source.width / 2)
        x = x - geometry.turn * np.rint((x - middle) / geometry.turn)
    return source.to_pixels(x, y)


def _on_uneven_axis(
    axis: UnevenAxis, coordinates: Array, turn: float | None, of_areas: bool
) -> Array:
    known, positions = axis.knots(turn, of_areas)
    rising = coordinates * axis.sign
    if turn is None:
        return np.asarray(np.interp(rising, known, positions))
    turns, within = np.divmod(rising - known[0], turn)
    return np.asarray(np.interp(within + known[0], known, positions) + turns * positions[-1])


def along_axis(geometry: Geometry, axis: int, positions: Array, of_areas: bool = False) -> Array:
    """As `in_source` for rows (0) or columns (1) alone, where the geometry is separable."""
    rows, columns = (positions, np.zeros(1)) if axis == 0 else (np.zeros(1), positions)
    return in_source(geometry, rows, columns, of_areas)[axis]


def turns_of(geometry: Geometry, columns: Array) -> Array:
    """The columns to take off each position, to bring it as near to the source as it can be."""
    if geometry.period is None:
        return np.zeros(())
    west = (geometry.extent[1] - geometry.period) / 2
    return np.asarray(np.floor((columns + NUDGE - west) / geometry.period) * geometry.period)


def near(geometry: Geometry, columns: Array, anchor: Array | float) -> Array:
    """Each column in the turn of the globe that is nearest to an anchor."""
    if geometry.period is None:
        return columns
    return np.asarray(columns - np.rint((columns - anchor) / geometry.period) * geometry.period)


def turns_between(geometry: Geometry, left: float, right: float) -> list[float]:
    """Each number of columns that, taken off this span, makes it overlap the source."""
    width, period = geometry.extent[1], geometry.period
    if period is None:
        return [0.0] if right > 0 and left < width else []
    first, last = math.floor((left - width) / period) + 1, math.ceil(right / period)
    return [turn * period for turn in range(first, last)]


def steps_in_source(geometry: Geometry, rows: Array, columns: Array) -> tuple[Array, Array]:
    """At these points, how many of the source's rows and columns one target pixel spans."""
    row, column = in_source(geometry, rows, columns)
    below = in_source(geometry, rows + 0.01, columns)
    beside = in_source(geometry, rows, columns + 0.01)
    across = [near(geometry, moved[1], column) - column for moved in (below, beside)]
    return 100 * np.hypot(below[0] - row, beside[0] - row), 100 * np.hypot(*across)


class Box(NamedTuple):
    """A rectangle of the source's positions. It may reach past the source, and round the globe."""

    top: float
    bottom: float
    left: float
    right: float
    is_torn: bool = False
    """Whether the positions in it jump, as they do across the cut of a map."""

    def grown(self, down: float, across: float) -> Box:
        top, bottom, left, right, is_torn = self
        return Box(top - down, bottom + down, left - across, right + across, is_torn)


def box_under(geometry: Geometry, rows: Picks, columns: Picks, samples: int = 65) -> Box | None:
    """A box around the part of the target that these span. None if that is nowhere on the Earth."""
    is_linear = geometry.is_one_system and not geometry.turn and not geometry.uneven
    samples = 3 if is_linear else samples
    ends = [(pick[0], pick[-1]) if isinstance(pick, range) else pick for pick in (rows, columns)]
    down, across = (np.linspace(min(end), max(end) + 1, samples) for end in ends)
    row, column = in_source(geometry, down[:, None], across[None, :])
    if np.isnan(row).all():
        return None
    left, right = float(np.nanmin(column)), float(np.nanmax(column))
    margins = margin(row, None), margin(column, geometry.period)
    if geometry.period and not geometry.is_one_system:
        left, right = shortest_arc(column[np.isfinite(column)], geometry.period)
    top, bottom = float(np.nanmin(row)), float(np.nanmax(row))
    is_torn = max(margins) > 0.2 * max(bottom - top, right - left)
    return Box(top, bottom, left, right, is_torn).grown(*margins)


def margin(positions: Array, period: float | None) -> float:
    """How far the points between these may stray: by their bend, or beside a gap by a step."""
    largest = 0.0
    for axis in (0, 1):
        steps = np.diff(positions, axis=axis)
        if period:
            steps = steps - np.rint(steps / period) * period
        errors = 2 * steps if np.isnan(positions).any() else np.diff(steps, axis=axis)
        largest = max(largest, float(np.fmax.reduce(abs(errors), None, initial=0.0)))
    return largest


def picks_in(geometry: Geometry, box: Box) -> tuple[range, Picks]:
    """The source's rows and columns that a box touches, each of them once."""
    rows = clipped(box.top, box.bottom, geometry.source.height)
    spans = [
        clipped(box.left - turn, box.right - turn, math.ceil(geometry.extent[1]))
        for turn in turns_between(geometry, box.left, box.right)
    ]
    if len(spans) == 1:
        return rows, spans[0]
    return rows, as_picks(sorted({column for span in spans for column in span}))


def clipped(low: float, high: float, size: int) -> range:
    """The pixels from 0 to `size` that a span of positions touches."""
    return range(min(max(0, math.floor(low)), size), max(min(size, math.ceil(high)), 0))
