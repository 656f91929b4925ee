"""`average`, `sum`, and `bilinear` that shrinks, between grids whose axes run the same way.

Sums in float64 go down each of the source's columns and then across them, always in that order. The
source is read piece by piece, so memory does not grow with the number of pixels under a cell.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from propagate.numerics.arrays import Array, Index
from propagate.ops.regrid.geometry import SLIVER, Geometry
from propagate.ops.regrid.positions import along_axis, clipped, turns_between
from propagate.ops.regrid.request import Gatherer, Request, pieces
from propagate.raster.indexing import Picks, as_index, as_positions
from propagate_kernels.cpu.sums import add_in_order, weighted_terms
from propagate_kernels.graph import F64, Node, argument, constant, gather, table


class _Taps(NamedTuple):
    """What some cells of the target take from a piece of one axis of the source."""

    cells: Array
    pixels: Array
    """The source's pixel within the piece, for each cell and each of its taps."""
    weight: Array


@dataclass(frozen=True)
class _Reach:
    """Along one axis: the positions between which each cell of the target takes from the source."""

    low: Array
    high: Array
    size: float
    weigh: Callable[[Array, Array, Array], Array]
    """Gives the weights, from a cell's two ends and the source's pixels."""

    @property
    def span(self) -> range:
        return clipped(self.low.min(), self.high.max(), math.ceil(self.size))

    def less(self, turn: float) -> _Reach:
        return _Reach(self.low - turn, self.high - turn, self.size, self.weigh)

    def taps(self, piece: range) -> _Taps | None:
        cells = np.flatnonzero((self.high > piece.start) & (self.low < piece.stop))
        if not cells.size:
            return None
        low, high = self.low[cells, None], self.high[cells, None]
        first = np.maximum(np.floor(low), piece.start).astype(np.int32)
        count = int((np.minimum(np.ceil(high), piece.stop) - first).max())
        pixels = first + np.arange(count, dtype=np.int32)
        is_there, pixels = pixels < piece.stop, np.minimum(pixels, piece.stop - 1)
        weight = np.where(is_there, self.weigh(low, high, pixels), 0.0)
        return _Taps(cells, (pixels - piece.start).astype(np.int32), weight)


def area_weighted(request: Request, is_sum: bool) -> Node:
    down, across = (
        _area_reach(request.geometry, axis, picks, is_sum)
        for axis, picks in enumerate((request.rows, request.columns))
    )
    return finished(request, *_sums(request, down, across), is_sum)


def tent_weighted(request: Request, factors: tuple[float, float]) -> Node:
    """Each weight falls linearly to 0, over one pixel of whichever grid is coarser."""
    reaches = []
    for axis, picks in enumerate((request.rows, request.columns)):
        centres = along_axis(request.geometry, axis, as_positions(picks) + 0.5)
        radius, size = max(1.0, factors[axis]), request.geometry.extent[axis]
        reaches.append(_Reach(centres - radius, centres + radius, size, _tent))
    return finished(request, *_sums(request, *reaches), is_sum=False)


def finished(request: Request, totals: Array, weights: Array, is_sum: bool) -> Node:
    """The sum or the mean as an operand, with nodata where no pixel had a value."""
    with np.errstate(all="ignore"):
        values = np.where(weights > 0, totals if is_sum else totals / weights, np.nan)
        return request.argument(values.astype(request.dtype))


def _area_reach(geometry: Geometry, axis: int, picks: Picks, is_sum: bool) -> _Reach:
    pixels = as_positions(picks).astype(float)
    ends = [along_axis(geometry, axis, pixels + side, of_areas=True) for side in (0, 1)]
    widths = np.diff(geometry.uneven[axis].edges) if geometry.uneven and not is_sum else None
    size = geometry.extent[axis]
    return _Reach(np.minimum(*ends), np.maximum(*ends), size, partial(_overlap, size, widths))


def _overlap(size: float, widths: Array | None, low: Array, high: Array, pixels: Array) -> Array:
    shares = np.minimum(np.minimum(high, size), pixels + 1) - np.maximum(low, pixels)
    shares[shares < SLIVER * np.minimum(1, high - low)] = 0
    return np.asarray(shares if widths is None else shares * widths[pixels])


def _tent(low: Array, high: Array, pixels: Array) -> Array:
    weights = 1 - abs(2 * pixels + 1 - (low + high)) / (high - low)
    return np.where(weights < SLIVER, 0.0, weights)


def _sums(request: Request, down: _Reach, across: _Reach) -> tuple[Array, Array]:
    """The sums of weight times value, and of weight, over the pixels that have a value."""
    sums = np.zeros((2, *request.stack, len(request.rows), len(request.columns)))
    work = []
    for turn in turns_between(request.geometry, across.low.min(), across.high.max()):
        turned = across.less(turn)
        for columns in pieces(turned.span, request.piece[1]):
            if taps := turned.taps(columns):
                work.append((columns, taps))
    down_each = request.in_parallel(partial(_down, request, down), [one for one, _ in work])
    for (_, taps), of_columns in zip(work, down_each, strict=True):
        _add_across(sums, of_columns, taps)
    return sums[0], sums[1]


def _down(request: Request, down: _Reach, columns: range) -> Array:
    """Both sums, for each row of the target and each of these columns of the source."""
    sums = np.zeros((2, *request.stack, len(request.rows), len(columns)))
    across = argument(np.arange(len(columns), dtype=np.int32))
    for rows in pieces(down.span, request.piece[0]):
        if (taps := down.taps(rows)) is None:
            continue
        source = Gatherer(request.read(rows, columns), F64, lambda array: array[..., None])
        values = source.at(argument(taps.pixels[..., None] * np.int32(len(columns))) + across)
        terms = weighted_terms(values, argument(taps.weight[..., None]))
        _add_at(sums, (..., as_index(taps.cells), slice(None)), terms, taps.pixels.shape[1])
    return sums


def _add_across(sums: Array, of_columns: Array, taps: _Taps) -> None:
    """Add the sums down some of the source's columns to the cells that take from those."""
    *outer, width = of_columns.shape[1:]
    starts = (np.arange(math.prod(outer), dtype=np.int32) * np.int32(width)).reshape(*outer, 1, 1)
    index = argument(starts) + argument(np.ascontiguousarray(taps.pixels.T))
    weight = argument(np.ascontiguousarray(taps.weight.T))
    terms = [
        constant(0, F64).replace(weight > 0.0, gather(table(one), index) * weight)
        for one in of_columns
    ]
    _add_at(sums, (..., as_index(taps.cells)), terms, taps.pixels.shape[1])


def _add_at(sums: Array, index: Index, terms: list[Node], count: int) -> None:
    part = sums[index]
    add_in_order(list(part), terms, count)
    if not np.may_share_memory(part, sums):
        sums[index] = part
