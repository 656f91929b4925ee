"""The kernel's side of a percentile. Its values come from a kernel, and are sorted on the host."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.stage import Loader
from propagate.numerics.arrays import Array
from propagate.ops.reduce.series import Piece, Series
from propagate.ops.reduce.terms import Terms
from propagate.ops.reduce.totals import GroupSlots
from propagate.raster.indexing import Region


class Ranks(Fold[Portion, Loader]):
    def __init__(self, terms: Terms, picks: Region) -> None:
        self._terms, self._slots = terms, GroupSlots(terms, picks)
        shape = self._slots.count, *map(len, picks[len(picks) - len(terms.kept) :])
        self._series = Series(shape, terms.form, partial(percentiles, terms))

    def add(self, piece: Portion, side: Loader) -> list[Piece]:
        terms, (part,) = self._terms, piece.parts
        block, counts = side.block_of(part, terms.form, decoded=True)
        side.tally(counts)
        self._series.threads, window = side.threads, tuple(piece.window[k] for k in terms.kept)
        if terms.grouped is None:
            return [Piece(0, window, _by_pixel(block.codes, terms.kept))]
        before = (slice(None),) * terms.grouped
        return [
            Piece(slot, window, _by_pixel(block.codes[(*before, steps)], terms.kept))
            for slot, steps in self._slots.among(part.picks)
        ]

    def merge(self, piece: Portion, share: list[Piece]) -> None:
        for of_a_group in share:
            self._series.add(of_a_group)

    def finish(self) -> Array:
        values = self._series.finish()
        return values[0, ...] if self._terms.grouped is None else values[self._slots.asked]


def _by_pixel(values: Array, kept: tuple[int, ...]) -> Array:
    """A row for each combination of the kept axes."""
    rows = np.moveaxis(values, kept, range(len(kept)))
    return rows.reshape(math.prod(rows.shape[: len(kept)]), -1)


def percentiles(terms: Terms, rows: Array) -> Array:
    """Each row's percentile, between its two nearest ranks as in NumPy. Sorts the rows in place."""
    rows.sort()  # NaN goes last
    counts = np.full(len(rows), rows.shape[1])
    has_gaps = np.isnan(rows[:, -1])
    counts[has_gaps] -= np.count_nonzero(np.isnan(rows[has_gaps]), axis=1)
    rank = np.maximum(counts - 1, 0) * terms.statistic.percent / 100
    starts = np.arange(0, rows.size, rows.shape[1])
    low, high = (
        rows.take(starts + rounding(rank).astype(np.intp)).astype(float) + 0.0  # no negative zero
        for rounding in (np.floor, np.ceil)
    )
    with np.errstate(invalid="ignore"):
        values = np.where(low == high, low, low * (1 - rank % 1) + high * (rank % 1))
    return np.where(counts >= terms.min_count, values, np.nan).astype(terms.dtype)
