"""`average`, `sum`, and `bilinear` that shrinks."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.positions import Spots
from propagate.numerics.arrays import Array
from propagate.numerics.functions import Value
from propagate.numerics.interval import Interval, as_interval
from propagate.ops.regrid.exact.overlaps import Pairs, by_area
from propagate.ops.regrid.exact.source import Source, with_plane

_WEIGHT_ERROR = 1e-7
"""Map coordinates in float64 place the edge of a small pixel no better than this."""

Weigh = Callable[[Source, int, Array], Pairs]
"""Gives the pairs for some cells along an axis."""


def weighted(
    source: Source, spots: Spots, weigh: Weigh | None, is_sum: bool, as_bounds: bool
) -> Array | Interval:
    """The weighted sum or mean under each spot. With no `weigh`, by the area of its outline."""
    summands = _summands_of_bounds if as_bounds else _summands
    dims = tuple(range(-len(spots.axes), 0))
    entries, places = zip(
        *(np.unique(spots.along(dim), return_inverse=True) for dim in dims), strict=True
    )
    distinct = Spots(entries, dims, len(dims))

    if weigh is None:
        rows, columns = np.broadcast_arrays(*places[-2:])
        cells, cell = np.unique(rows * len(entries[-1]) + columns, return_inverse=True)
        rows, columns = np.divmod(cells, len(entries[-1]))
        sums = _of_outlines(source, distinct, entries[-2][rows], entries[-1][columns], summands)
        weight, *rest = sums[(slice(None), *places[:-2], cell)]
    else:
        down, across = weigh(source, 0, entries[-2]), weigh(source, 1, entries[-1])
        sums = _of_rectangles(source, distinct, down, across, summands)
        weight, *rest = sums[(slice(None), *places)]

    divisor = np.where(weight > 0, 1.0 if is_sum else weight, np.nan)
    if not as_bounds:
        return np.asarray(rest[0] / divisor)
    low, high, unsure, slack = rest
    is_open = (unsure > 0) | ((weight > 0) & ~np.isfinite(slack))
    slack = slack if is_sum else 2 * slack
    low, high = (low - slack) / divisor, (high + slack) / divisor
    return Interval(np.where(is_open, -np.inf, low), np.where(is_open, np.inf, high), is_open)


Summands = Callable[[Any], list[Array]]
"""What to add up for each pixel: first 1 where it has a value."""
_SIZE = 4
"""The summand of bounds that is not weighted, but multiplied by the error of the weights."""


def _summands(values: Array) -> list[Array]:
    is_valid = ~np.isnan(values)
    return [is_valid, np.where(is_valid, values, 0)]


def _summands_of_bounds(values: Value) -> list[Array]:
    bounds = as_interval(values)
    is_valid = ~np.isnan(bounds.low)
    low, high = (np.where(is_valid, end, 0) for end in (bounds.low, bounds.high))
    return [is_valid, low, high, is_valid & bounds.maybe_nan, np.maximum(abs(low), abs(high))]


def _zeros(summands: Summands, shape: tuple[int, ...]) -> Array:
    return np.zeros((len(summands(np.zeros(()))), *shape))


def _of_rectangles(
    source: Source, spots: Spots, down: Pairs, across: Pairs, summands: Summands
) -> Array:
    sums = _zeros(summands, spots.shape)
    pieces = itertools.product(_by_piece(down, source.piece[0]), _by_piece(across, source.piece[1]))
    for rows, columns in pieces:
        part = with_plane(spots, rows.pixels, columns.pixels)
        for number, summand in enumerate(summands(source.evaluate(part))):
            terms = np.broadcast_to(summand, part.shape)
            found = rows.summed(columns.summed(terms, -1), -2)
            if number == _SIZE:
                most = rows.summed(columns.summed(terms, -1, _WEIGHT_ERROR), -2, _WEIGHT_ERROR)
                found = most - found
            sums[number][..., rows.cells[:, None], columns.cells] += found
    return sums


class _Piece(NamedTuple):
    """The pairs along one axis whose pixels lie in one piece of the source."""

    pixels: Array
    cells: Array
    """Each of those once."""
    pixel_of_pair: Array
    first_pair_of_cell: Array
    weight: Array

    def summed(self, terms: Array, axis: int, extra_weight: float = 0.0) -> Array:
        weight = (self.weight + extra_weight).reshape(-1, *(1,) * (-1 - axis))
        weighted = terms.take(self.pixel_of_pair, axis) * weight
        return np.asarray(np.add.reduceat(weighted, self.first_pair_of_cell, axis))


def _by_piece(pairs: Pairs, length: int) -> list[_Piece]:
    found, numbers = [], pairs.pixel // length
    for number in np.unique(numbers):
        cell, pixel, weight = (one[numbers == number] for one in pairs)
        pixels, pixel_of_pair = np.unique(pixel, return_inverse=True)
        cells, first_pair_of_cell = np.unique(cell, return_index=True)
        found.append(_Piece(pixels, cells, pixel_of_pair, first_pair_of_cell, weight))
    return found


def _of_outlines(
    source: Source, spots: Spots, rows: Array, columns: Array, summands: Summands
) -> Array:
    sums = _zeros(summands, (*spots.shape[:-2], len(rows)))
    # The source's rows and columns come in pairs, on one last axis.
    paired = Spots(spots.positions, (*range(1 - spots.ndim, 0), -1), spots.ndim - 1)
    for overlaps in by_area(source, rows, columns):
        part = with_plane(paired, overlaps.row, overlaps.column)
        for number, summand in enumerate(summands(source.evaluate(part))):
            weight = _WEIGHT_ERROR if number == _SIZE else overlaps.weight
            terms = np.broadcast_to(summand, part.shape) * weight
            np.add.at(np.moveaxis(sums[number], -1, 0), overlaps.cell, np.moveaxis(terms, -1, 0))
    return sums
