"""`average`, `sum`, and `bilinear` that shrinks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.positions import Indices
from propagate.numerics.arrays import Array
from propagate.numerics.functions import Value
from propagate.numerics.interval import Interval, as_interval
from propagate.ops.regrid.exact.points import SourcePixels, with_plane
from propagate.ops.regrid.geometry import INSET, MOST_BEND, SLIVER


class Pairs(NamedTuple):
    """Along one axis: each cell with each pixel that it takes from, in the order of the cells."""

    cell: Array
    pixel: Array
    weight: Array


class Overlaps(NamedTuple):
    """Cells, each with a pixel of the source that it overlaps and the area that they share."""

    cell: Array
    row: Array
    column: Array
    weight: Array
    moment: Array
    """The first moment of the shared area, about the middle of the pixel's row."""


def by_length(source: SourcePixels, axis: int, cells: Array, is_sum: bool) -> Pairs:
    """Weigh each pixel by the true size of what it shares with a cell."""
    low, high = np.sort([source.along(axis, cells + side, of_areas=True) for side in (0.0, 1.0)], 0)
    cell, pixel, turn = _pixels_between(source, axis, low, high)
    end = np.minimum(pixel + 1, source.geometry.extent[axis])
    first, last = (np.clip(side[cell] - turn, pixel, end) for side in (low, high))
    kept = last - first >= SLIVER * np.minimum(high - low, 1)[cell]
    weight = source.geometry.true_size(axis, first, last)
    if is_sum:
        weight = weight / source.geometry.true_size(axis, pixel, pixel + 1.0)
    return Pairs(cell[kept], pixel[kept], weight[kept])


def by_distance(
    source: SourcePixels, axis: int, cells: Array, factors: tuple[float, float]
) -> Pairs:
    """Weigh each pixel by a tent around a cell's centre, over a pixel of the coarser grid."""
    centre, radius = source.along(axis, cells + 0.5), max(factors[axis], 1.0)
    cell, pixel, turn = _pixels_between(source, axis, centre - radius, centre + radius)
    weight = 1 - abs(pixel + turn + 0.5 - centre[cell]) / radius
    kept = weight >= SLIVER
    return Pairs(cell[kept], pixel[kept], weight[kept])


def _pixels_between(
    source: SourcePixels, axis: int, low: Array, high: Array
) -> tuple[Array, Array, Array]:
    """Each cell with each pixel between its ends, and the columns that the globe has turned."""
    period, size = source.geometry.period if axis else None, source.geometry.extent[axis]
    turns = np.zeros(1)
    if period:
        turns = period * np.arange(low.min() // period - 1, high.max() // period + 1)
    first = np.clip(np.floor(low[:, None] - turns), 0, math.ceil(size)).astype(np.intp).ravel()
    stop = np.clip(np.ceil(high[:, None] - turns), 0, math.ceil(size)).astype(np.intp).ravel()
    run, step = _runs_and_places(stop - first)
    return run // len(turns), first[run] + step, turns[run % len(turns)]


def _runs_and_places(lengths: Array) -> tuple[Array, Array]:
    """For runs of these lengths, one after another: each entry's run, and its place in that."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


def by_area(source: SourcePixels, rows: Array, columns: Array) -> Iterator[Overlaps]:
    """The overlaps of the cells at these pairs of a row and a column, a few at a time."""
    y, x, is_whole = _corners(source, rows, columns, 0.0)
    if (torn := ~is_whole).any():
        y[:, torn], x[:, torn], is_whole[torn] = _corners(source, rows[torn], columns[torn], INSET)
    is_whole &= source.geometry.is_on_earth(rows + 0.5, columns + 0.5)
    cells, y, x = np.flatnonzero(is_whole), y[:, is_whole], x[:, is_whole]
    if not cells.size:
        return
    twice_area = ((x - x[0]) * (np.roll(y, -1, 0) - np.roll(y, 1, 0))).sum(0)
    smallest = SLIVER * np.minimum(abs(twice_area) / 2, 1)

    of_strip, strip_column, strip_turn = _pixels_between(source, 1, x.min(0), x.max(0))
    height = source.geometry.source.height
    top = np.clip(np.floor(y.min(0)), 0, height).astype(np.intp)[of_strip]
    lengths = np.clip(np.ceil(y.max(0)), 0, height).astype(np.intp)[of_strip] - top
    batch = np.cumsum(lengths) // (math.prod(source.piece) // 8 + 1)
    for strips in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(batch)) + 1):
        strip, step = _runs_and_places(lengths[strips])
        strip = strips[strip]
        cell, row, column = of_strip[strip], top[strip] + step, strip_column[strip]
        weight, moment = _area_in_unit_square(
            y[:, cell] - row, x[:, cell] - strip_turn[strip] - column
        )
        kept = weight >= smallest[cell]
        if kept.any():
            yield Overlaps(cells[cell[kept]], row[kept], column[kept], weight[kept], moment[kept])


def _corners(
    source: SourcePixels, rows: Array, columns: Array, inset: float
) -> tuple[Array, Array, Array]:
    """The source's rows and columns of each cell's corners, and whether they outline the cell."""
    first, last = inset, 1 - inset
    down, across = np.array([[first, last, last, first, 0.5], [first, first, last, last, 0.5]])
    y, x = source.position(rows + down[:, None], columns + across[:, None], of_areas=True)
    if period := source.geometry.period:
        x = x[4] + (x - x[4] + period / 2) % period - period / 2
    size = np.hypot(np.ptp(y[:4], axis=0), np.ptp(x[:4], axis=0))
    return y[:4], x[:4], np.hypot(y[:4].mean(0) - y[4], x[:4].mean(0) - x[4]) <= MOST_BEND * size


def _area_in_unit_square(y: Array, x: Array) -> tuple[Array, Array]:
    """The area that each outline shares with the unit square, and its moment.

    The outline is clamped to the square, and so bends only where it crosses the square's lines.
    """
    area, moment = np.zeros((2, y.shape[1]))
    for start in range(4):
        y0, x0 = y[start], x[start]
        rise, run = y[(start + 1) % 4] - y0, x[(start + 1) % 4] - x0
        crossings = [(line - at) / step for at, step in ((y0, rise), (x0, run)) for line in (0, 1)]
        along = np.sort(np.clip(np.nan_to_num([0 * y0, *crossings, 0 * y0 + 1]), 0, 1), axis=0)
        ys, xs = np.clip(y0 + along * rise, 0, 1), np.clip(x0 + along * run, 0, 1)
        middles, runs = (ys[1:] + ys[:-1]) / 2, np.diff(xs, axis=0)
        area += (middles * runs).sum(0)
        moment += ((middles * (middles - 1) + np.diff(ys, axis=0) ** 2 / 12) * runs).sum(0) / 2
    return abs(area), moment * np.sign(area)


_WEIGHT_ERROR = 1e-7
"""Map coordinates in float64 place the edge of a small pixel no better than this."""

Weigh = Callable[[SourcePixels, int, Array], Pairs]
"""Gives the pairs for some cells along an axis."""


def weighted(
    source: SourcePixels, indices: Indices, weigh: Weigh | None, is_sum: bool, as_bounds: bool
) -> Array | Interval:
    """The weighted sum or mean under each pixel. With no `weigh`, by the area of its outline."""
    summands = _summands_of_bounds if as_bounds else _summands
    dims = tuple(range(-len(indices.axes), 0))
    entries, places = zip(
        *(np.unique(indices.along(dim), return_inverse=True) for dim in dims), strict=True
    )
    distinct = Indices(entries, dims, len(dims))

    if weigh is None:
        rows, columns = np.broadcast_arrays(*places[-2:])
        cells, cell = np.unique(rows * len(entries[-1]) + columns, return_inverse=True)
        rows, columns = np.divmod(cells, len(entries[-1]))
        sums = _of_outlines(
            source, distinct, entries[-2][rows], entries[-1][columns], summands, is_sum
        )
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
"""Gives the arrays to add up for some values. The first is 1 where there is a value."""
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
    source: SourcePixels, indices: Indices, down: Pairs, across: Pairs, summands: Summands
) -> Array:
    sums = _zeros(summands, indices.shape)
    pieces = itertools.product(_by_piece(down, source.piece[0]), _by_piece(across, source.piece[1]))
    for rows, columns in pieces:
        part = with_plane(indices, rows.pixels, columns.pixels)
        for number, summand in enumerate(summands(source.evaluate(part))):
            terms = np.broadcast_to(summand, part.shape)
            totals = rows.summed(columns.summed(terms, -1), -2)
            if number == _SIZE:
                most = rows.summed(columns.summed(terms, -1, _WEIGHT_ERROR), -2, _WEIGHT_ERROR)
                totals = most - totals
            sums[number][..., rows.cells[:, None], columns.cells] += totals
    return sums


class _Piece(NamedTuple):
    """The pairs along one axis whose pixels lie in one piece of the source."""

    pixels: Array
    cells: Array
    """The pixels and the cells of the pairs, each once."""
    pixel_of_pair: Array
    first_pair_of_cell: Array
    weight: Array

    def summed(self, terms: Array, axis: int, extra_weight: float = 0.0) -> Array:
        weight = (self.weight + extra_weight).reshape(-1, *(1,) * (-1 - axis))
        weighted = terms.take(self.pixel_of_pair, axis) * weight
        return np.asarray(np.add.reduceat(weighted, self.first_pair_of_cell, axis))


def _by_piece(pairs: Pairs, length: int) -> list[_Piece]:
    pieces, numbers = [], pairs.pixel // length
    for number in np.unique(numbers):
        cell, pixel, weight = (column[numbers == number] for column in pairs)
        pixels, pixel_of_pair = np.unique(pixel, return_inverse=True)
        cells, first_pair_of_cell = np.unique(cell, return_index=True)
        pieces.append(_Piece(pixels, cells, pixel_of_pair, first_pair_of_cell, weight))
    return pieces


def _of_outlines(
    source: SourcePixels,
    indices: Indices,
    rows: Array,
    columns: Array,
    summands: Summands,
    is_sum: bool,
) -> Array:
    sums = _zeros(summands, (*indices.shape[:-2], len(rows)))
    # The source's rows and columns come in pairs, on one last axis.
    paired = Indices(indices.positions, (*range(1 - indices.ndim, 0), -1), indices.ndim - 1)
    for overlaps in by_area(source, rows, columns):
        part, areas = with_plane(paired, overlaps.row, overlaps.column), overlaps.weight
        if source.geometry.has_latitudes:
            tops, places = np.unique(overlaps.row, return_inverse=True)
            sizes, changes = source.geometry.sizes_of_rows(tops, is_sum)
            areas = areas * sizes[places] + overlaps.moment * changes[places]
        for number, summand in enumerate(summands(source.evaluate(part))):
            weight = _WEIGHT_ERROR if number == _SIZE else areas
            terms = np.broadcast_to(summand, part.shape) * weight
            np.add.at(np.moveaxis(sums[number], -1, 0), overlaps.cell, np.moveaxis(terms, -1, 0))
    return sums
