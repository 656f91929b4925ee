"""Parts of an array: windows of consecutive entries, and picks of any."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from propagate.numerics.arrays import Array, Index, indexed

Window: TypeAlias = tuple[slice, ...]
"""A range along each axis."""
Shape = tuple[int, ...]


def windows(shape: Shape, chunk: Shape) -> Iterator[Window]:
    along = []
    for size, step in zip(shape, chunk, strict=True):
        along.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*along)


def window_count(shape: Shape, chunk: Shape) -> int:
    return math.prod(ceil_div(size, step) for size, step in zip(shape, chunk, strict=True))


def extent(window: Window) -> Shape:
    return tuple([part.stop - part.start for part in window])


def shifted(part: Window, window: Window) -> Window:
    """Where `part`, which counts from the corner of `window`, lies in the whole raster."""
    pairs = zip(part, window, strict=True)
    return tuple(slice(w.start + p.start, w.start + p.stop) for p, w in pairs)


def grow(unit: Shape, shape: Shape, squared: Sequence[int], limit: int) -> Shape:
    """A chunk's shape: multiples of `unit` within `shape`, with up to `limit` values.

    The `squared` axes grow first, and evenly. Then each axis takes the room left, from the last.
    """
    chunk = list(unit)
    while growing := [axis for axis in squared if chunk[axis] < shape[axis]]:
        axis = min(reversed(growing), key=chunk.__getitem__)
        doubled = min(2 * chunk[axis], shape[axis])
        if math.prod(chunk) // chunk[axis] * doubled > limit:
            break
        chunk[axis] = doubled
    for axis in reversed(range(len(chunk))):
        room = max(1, limit // math.prod(chunk))
        chunk[axis] = max(1, min(chunk[axis] * room, shape[axis]))
    return tuple(chunk)


def overlap(wanted: slice, start: int, length: int) -> tuple[slice, slice]:
    """What a range shares with a tile that begins at `start`: within the range, and the tile."""
    first, last = max(wanted.start, start), min(wanted.stop, start + length)
    return slice(first - wanted.start, last - wanted.start), slice(first - start, last - start)


def ceil_div(length: int, step: int) -> int:
    """How many steps cover a length."""
    return -(-length // step)


def round_up(length: int, step: int) -> int:
    return ceil_div(length, step) * step


Picks: TypeAlias = range | tuple[int, ...]
"""Some entries of one axis, in any order. They may repeat."""
Region: TypeAlias = tuple[Picks, ...]
"""Picks along each axis."""


def region_of(window: Window) -> Region:
    return tuple([range(part.start, part.stop) for part in window])


def pick(picks: Picks, positions: Picks) -> Picks:
    """Those of the picks that are at these positions."""
    if isinstance(positions, range):
        is_a_run = positions.step == 1 and positions
        return picks[positions.start : positions.stop] if is_a_run else picks[as_slice(positions)]
    return as_picks([picks[position] for position in positions])


def as_picks(entries: list[int]) -> Picks:
    """Entries as a range if they are evenly spaced, since that is read and indexed faster."""
    if not entries:
        return range(0)
    step = entries[1] - entries[0] if len(entries) > 1 else 1
    even = range(entries[0], entries[-1] + step, step) if step else range(0)
    return even if len(even) == len(entries) and list(even) == entries else tuple(entries)


def picks_of(entries: Array) -> Picks:
    """As `as_picks`, for an array."""
    if len(entries) > 1 and (entries[1:] - entries[:-1] == 1).all():
        return range(entries[0], entries[-1] + 1)
    return as_picks(entries.tolist())


def as_slice(picks: range) -> slice:
    if not picks:
        return slice(0, 0)
    stop = picks[-1] + (1 if picks.step > 0 else -1)
    return slice(picks[0], stop if stop >= 0 else None, picks.step)


def as_positions(picks: Picks) -> Array:
    if isinstance(picks, range):
        return np.arange(picks.start, picks.stop, picks.step)
    return np.array(picks, np.intp)


def outer_index(array: Array, picks: tuple[Picks, ...]) -> Array:
    """The picks along every axis. Ranges alone give a view."""
    if all(pick == range(size) for pick, size in zip(picks, array.shape, strict=True)):
        return array
    array = array[
        tuple(as_slice(pick) if isinstance(pick, range) else slice(None) for pick in picks)
    ]
    for axis, pick in enumerate(picks):
        if not isinstance(pick, range):
            array = indexed(array, *(slice(None) for _ in range(axis)), list(pick))
    return array


def as_index(places: Array | range) -> slice | Array:
    """Rising places as a slice if they are consecutive, since that indexes without a copy."""
    is_a_run = places[-1] - places[0] < len(places)
    return slice(places[0], places[-1] + 1) if is_a_run else np.asarray(places)


def as_outer_index(rows: Array, columns: Array) -> Index:
    """An index of the last two axes, for each of these rising rows with each rising column."""
    down, across = as_index(rows), as_index(columns)
    are_lists = not (isinstance(down, slice) or isinstance(across, slice))
    return ..., rows[:, None] if are_lists else down, across
