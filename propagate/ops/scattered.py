"""Read a raster only where something lies on it: in windows of whole tiles, a few layers deep."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propagate.engine.stage import Stage
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Picks, Shape, as_positions, ceil_div, grow, round_up

_LARGEST = 2**24
"""A tile that takes more values than this to compute is split."""
_LEAST_BLOCK = 2**16


def within_memory(tile: Sequence[int], depth: int) -> Shape:
    """`depth` is the values that each pixel takes to compute."""
    unit = list(tile)
    while math.prod(unit) * depth > _LARGEST and max(unit) > 1:
        longest = unit.index(max(unit))
        unit[longest] = ceil_div(unit[longest], 2)
    return tuple(unit)


def unit_of(stage: Stage) -> Shape:
    """What is read as one: a file's tile, or a chunk of the user's Dask array."""
    lengths = enumerate(stage.tile_shape)
    return tuple(max(length, *stage.chunks.get(k, (1,))) for k, length in lengths)


def runs_of(picks: Picks, length: int) -> list[slice]:
    """Places among the picks, cut wherever those pass a multiple of a length."""
    places = as_positions(picks)
    cuts = [0, *(np.flatnonzero(np.diff(places // length)) + 1).tolist(), len(places)]
    return [slice(*ends) for ends in itertools.pairwise(cuts)]


class Blocks(NamedTuple):
    """A stage's maps as blocks of whole tiles. Only its files decide those, and no setting."""

    side: Shape
    """A block's rows and columns."""
    span: Shape
    """The most blocks in a window, down and across."""
    stack: Shape
    """The entries of each other dimension that are read with a window."""
    tile: Shape
    shape: Shape
    """The rows and columns of a tile, and of a map."""

    @classmethod
    def of(cls, stage: Stage, dims: Sequence[int], values: int) -> Blocks:
        """`dims` ends with the rows and columns. A window is to have about so many values."""
        shape, depth = [stage.frame.shape[dim] for dim in dims], stage.values_per_pixel
        tile, unit = (
            within_memory([min(lengths[dim], stage.frame.shape[dim]) for dim in dims], depth)
            for lengths in (stage.tile_shape, unit_of(stage))
        )
        side = grow(tile[-2:], tuple(shape[-2:]), (0, 1), _LEAST_BLOCK // math.prod(tile[:-2]))
        down, across = map(ceil_div, unit[-2:], side)
        room = values // (depth * math.prod(unit[:-2]) * down * math.prod(side))
        across = min(max(across, room), ceil_div(shape[-1], side[1]))
        room = values // (depth * down * across * math.prod(side))
        return cls(
            side,
            (down, across),
            grow(unit[:-2], tuple(shape[:-2]), (), room),
            tile[-2:],
            tuple(shape[-2:]),
        )

    def window_around(self, starts: Sequence[int], stops: Sequence[int]) -> tuple[range, ...]:
        """Rows and columns, widened to whole tiles if that adds little, since those read faster."""
        ends = zip(starts, stops, self.tile, self.shape, strict=True)
        wide = tuple(range(a - a % n, min(round_up(b, n), size)) for a, b, n, size in ends)
        narrow = tuple(map(range, starts, stops))
        return wide if math.prod(map(len, wide)) < 2 * math.prod(map(len, narrow)) else narrow

    def windows(self, rows: Array, columns: Array, layers: Array | int = 0) -> list[Array]:
        """Part things by their windows, given the block that each lies in. They keep their order.

        No two windows have a block in common, and an empty block lies in one only for a reason.
        """
        keys = np.broadcast_arrays(columns // self.span[1], rows // self.span[0], layers)
        order = np.lexsort((columns, *keys))
        is_new = np.diff(np.array(keys)[:, order]).any(axis=0)
        if self.span[0] == 1:
            is_new |= np.diff(columns[order]) > 1
        return list(map(np.sort, np.split(order, np.flatnonzero(is_new) + 1))) if len(rows) else []
