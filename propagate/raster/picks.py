"""Entries along one dimension, in any order."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from propagate.raster.array import Array, Index, indexed

Picks: TypeAlias = range | tuple[int, ...]


def pick(picks: Picks, positions: Picks) -> Picks:
    """Those of the picks that are at these positions."""
    if isinstance(positions, range):
        return picks[as_slice(positions)]
    return as_picks([picks[position] for position in positions])


def as_picks(entries: list[int]) -> Picks:
    """Entries as a range if they are evenly spaced, since that is read and indexed faster."""
    if not entries:
        return range(0)
    step = entries[1] - entries[0] if len(entries) > 1 else 1
    even = range(entries[0], entries[-1] + step, step) if step else range(0)
    return even if len(even) == len(entries) and list(even) == entries else tuple(entries)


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
    if all(one == range(size) for one, size in zip(picks, array.shape, strict=True)):
        return array
    array = array[tuple(as_slice(one) if isinstance(one, range) else slice(None) for one in picks)]
    for axis, one in enumerate(picks):
        if not isinstance(one, range):
            array = indexed(array, *(slice(None) for _ in range(axis)), list(one))
    return array


def as_index(places: Array) -> slice | Array:
    """Rising places as a slice if they are consecutive, since that indexes without a copy."""
    is_a_run = places[-1] - places[0] < len(places)
    return slice(places[0], places[-1] + 1) if is_a_run else places


def as_outer_index(rows: Array, columns: Array) -> Index:
    """An index of the last two axes, for each of these rising rows with each rising column."""
    down, across = as_index(rows), as_index(columns)
    are_lists = not (isinstance(down, slice) or isinstance(across, slice))
    return ..., rows[:, None] if are_lists else down, across
