"""Rectangular parts of a raster."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Window: TypeAlias = tuple[slice, ...]
"""A range along each axis."""
Shape = tuple[int, ...]


def windows(shape: Shape, chunk: Shape) -> Iterator[Window]:
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, chunk, strict=True)
        )
    )


def window_count(shape: Shape, chunk: Shape) -> int:
    return math.prod(ceil_div(size, step) for size, step in zip(shape, chunk, strict=True))


def extent(window: Window) -> Shape:
    return tuple(part.stop - part.start for part in window)


def shifted(part: Window, window: Window) -> Window:
    """A window within another, in terms of the whole raster."""
    pairs = zip(part, window, strict=True)
    return tuple(slice(w.start + p.start, w.start + p.stop) for p, w in pairs)


def grow(unit: Shape, shape: Shape, squared: Sequence[int], limit: int) -> Shape:
    """A chunk's shape: multiples of `unit` within `shape`, with up to `limit` values.

    The `squared` axes grow first, and evenly. Then each axis takes the room left, from the last.
    """
    chunk = list(unit)
    while growing := [axis for axis in squared if chunk[axis] < shape[axis]]:
        axis = min(reversed(growing), key=lambda axis: chunk[axis])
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
