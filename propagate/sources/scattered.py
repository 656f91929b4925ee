"""Read entries that are spread out, reversed or repeated, from a source of whole windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from propagate.raster.array import Array, DType, Index
from propagate.raster.block import Block
from propagate.raster.picks import Picks, as_positions
from propagate.raster.window import Shape, Window

ReadWindow = Callable[[Window], tuple[Array, "Array | None"]]

_LONGEST_RUN = 2048
"""Along rows or columns. With gaps, a window is larger than what is wanted of it."""
_WIDEST_GAP = 512
"""Along rows or columns. A smaller one is mostly within tiles that are read anyway."""


def read_picks(
    read: ReadWindow, picks: tuple[Picks, ...], dtype: DType
) -> tuple[Array, Array | None]:
    """The codes and any mask at the picks along every axis. `dtype` is for when there are none."""
    shape = tuple(map(len, picks))
    if not math.prod(shape):
        return np.empty(shape, dtype), None
    if all(len(one) == 1 or (isinstance(one, range) and abs(one.step) == 1) for one in picks):
        ends = [sorted((one[0], one[-1])) for one in picks]
        codes, mask = read(tuple(slice(first, last + 1) for first, last in ends))
        flips: Index = (*(slice(None, None, -1 if one[0] > one[-1] else 1) for one in picks), ...)
        return codes[flips], None if mask is None else mask[flips]

    runs = [_runs(as_positions(one), axis >= len(picks) - 2) for axis, one in enumerate(picks)]
    all_codes = all_masks = None
    for run in itertools.product(*runs):
        codes, mask = read(tuple(span for span, _, _ in run))
        wanted = np.ix_(*(within for _, within, _ in run))
        places = np.ix_(*(place for _, _, place in run))
        if all_codes is None:
            all_codes = np.empty(shape, codes.dtype)
        all_codes[places] = codes[wanted]
        if mask is not None:
            all_masks = np.zeros(shape, bool) if all_masks is None else all_masks
            all_masks[places] = np.broadcast_to(mask, codes.shape)[wanted]
    assert all_codes is not None  # there is at least one run
    return all_codes, all_masks


def _runs(positions: Array, is_in_plane: bool) -> list[tuple[slice, Array, Array]]:
    """For each stretch to read: its span, the wanted entries within it, and their places."""
    order = np.argsort(positions, kind="stable")
    ascending = positions[order]
    breaks = np.diff(ascending) > (_WIDEST_GAP if is_in_plane else 1)
    if is_in_plane:
        breaks |= np.diff(ascending // _LONGEST_RUN) > 0
    runs = []
    for places in np.split(order, np.flatnonzero(breaks) + 1):
        entries = positions[places]
        runs.append((slice(int(entries[0]), int(entries[-1]) + 1), entries - entries[0], places))
    return runs


def read_points(
    read: Callable[[Picks, Picks], Block], rows: Array, columns: Array, piece: Shape
) -> Block:
    """The pixels at pairs of a row and a column, as one row. There must be at least one.

    `read` gives blocks that end in rows and columns, and is asked for at most a piece at a time.
    """
    numbers = rows // piece[0] * (columns.max() // piece[1] + 1) + columns // piece[1]
    order = np.argsort(numbers, kind="stable")
    codes, masks = [], []
    for group in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        down, across = rows[group], columns[group]
        top, left = down.min(), across.min()
        block = read(range(top, down.max() + 1), range(left, across.max() + 1))
        index = ..., down - top, across - left
        codes.append(block.codes[index])
        mask = False if block.mask is None else block.mask
        masks.append(np.broadcast_to(mask, block.codes.shape)[index])
    as_asked = ..., None, np.argsort(order)
    all_codes, all_masks = (np.concatenate(parts, -1)[as_asked] for parts in (codes, masks))
    return Block(all_codes, all_masks if all_masks.any() else None, block.encoding)
