"""`average`, `sum`, and `bilinear` that shrinks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from propagate.numerics.interval import Interval, as_interval
from propagate.raster.array import Array
from propagate.stages.regrid.exact.overlaps import Pairs, by_area
from propagate.stages.regrid.exact.source import Source, with_plane
from propagate.stages.stage import Spots

_WEIGHT_ERROR = 1e-7
"""Map coordinates in float64 place the edge of a small pixel no better than this."""

Weigh = Callable[[Source, int, Array], Pairs]
"""Gives the pairs for some cells along an axis."""


def weighted(
    source: Source, spots: Spots, weigh: Weigh | None, is_sum: bool, as_bounds: bool
) -> Array | Interval:
    """With no `weigh`, the cells are outlines."""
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
        weight, *rest = _of_rectangles(source, distinct, down, across, summands)[
            (slice(None), *places)
        ]

    divisor = np.where(weight > 0, 1.0 if is_sum else weight, np.nan)
    if not as_bounds:
        return np.asarray(rest[0] / divisor)
    low, high, unsure, slack = rest
    is_open = (unsure > 0) | ((weight > 0) & ~np.isfinite(slack))
    slack = slack if is_sum else 2 * slack
    low, high = (low - slack) / divisor, (high + slack) / divisor
    return Interval(np.where(is_open, -np.inf, low), np.where(is_open, np.inf, high), is_open)


Summands = Callable[[Any], list[Array]]
"""What to add up for each pixel: first 1 where it has a value. A fifth is a size, for the slack."""


def _summands(values: Array) -> list[Array]:
    is_valid = ~np.isnan(values)
    return [is_valid, np.where(is_valid, values, 0)]


def _summands_of_bounds(values: Any) -> list[Array]:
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
    if not (down.cell.size and across.cell.size):
        return sums
    columns, column_of = np.unique(across.pixel, return_inverse=True)
    cells, starts = np.unique(across.cell, return_index=True)
    maps = sums[0].size // (spots.shape[-2] * spots.shape[-1])
    step = max(1, source.most_pixels // (maps * len(across.pixel)))
    for first in range(0, len(down.cell), step):
        cell, pixel, weight = (one[first : first + step] for one in down)
        rows, row_of = np.unique(pixel, return_inverse=True)
        part = with_plane(spots, rows, columns)
        for number, summand in enumerate(summands(source.evaluate(part))):
            extra = _WEIGHT_ERROR if number == 4 else 0.0
            terms = np.broadcast_to(summand, part.shape)[..., column_of]
            of_rows = np.add.reduceat(terms * (across.weight + extra), starts, -1)[..., row_of, :]
            if extra:  # only what the weights' error adds
                exact = np.add.reduceat(terms * across.weight, starts, -1)[..., row_of, :]
                of_rows = of_rows * (weight + extra)[:, None] - exact * weight[:, None]
            else:
                of_rows *= weight[:, None]
            for place, row in enumerate(cell):
                sums[number][..., row, cells] += of_rows[..., place, :]
    return sums


def _of_outlines(
    source: Source, spots: Spots, rows: Array, columns: Array, summands: Summands
) -> Array:
    sums = _zeros(summands, (*spots.shape[:-2], len(rows)))
    # The source's rows and columns come in pairs, on one last axis.
    paired = Spots(spots.positions, (*range(1 - spots.ndim, 0), -1), spots.ndim - 1)
    for overlaps in by_area(source, rows, columns):
        part = with_plane(paired, overlaps.row, overlaps.column)
        for number, summand in enumerate(summands(source.evaluate(part))):
            weight = _WEIGHT_ERROR if number == 4 else overlaps.weight
            terms = np.broadcast_to(summand, part.shape) * weight
            np.add.at(np.moveaxis(sums[number], -1, 0), overlaps.cell, np.moveaxis(terms, -1, 0))
    return sums
