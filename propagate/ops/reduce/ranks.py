"""The kernel's side of a percentile. Its values come from a kernel, and are sorted on the host."""

from __future__ import annotations

from functools import partial

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.stage import Loader
from propagate.numerics.arrays import Array
from propagate.ops.reduce.series import Piece, Series, by_pixel
from propagate.ops.reduce.terms import Terms
from propagate.raster.indexing import Region, as_positions


class Ranks(Fold[Portion, Loader]):
    def __init__(self, terms: Terms, picks: Region) -> None:
        self._terms, self._asked = terms, list(terms.groups_in(picks))
        self._place_of = {group: k for k, group in enumerate(dict.fromkeys(self._asked))}
        shape = len(self._place_of), *map(len, picks[len(picks) - len(terms.kept) :])
        self._series = Series(shape, terms.form, partial(percentiles, terms))

    def add(self, piece: Portion, side: Loader) -> list[Piece]:
        terms, (part,) = self._terms, piece.parts
        block, counts = side.block_of(part, terms.form, decoded=True)
        side.tally(counts)
        self._series.threads, window = side.threads, tuple(piece.window[k] for k in terms.kept)
        if terms.grouped is None:
            return [Piece(0, window, by_pixel(block.codes, terms.kept))]
        groups = terms.group_of[as_positions(part.picks[terms.grouped])]
        return [
            Piece(
                self._place_of[group],
                window,
                by_pixel(block.codes.compress(groups == group, terms.grouped), terms.kept),
            )
            for group in np.unique(groups).tolist()
        ]

    def merge(self, piece: Portion, share: list[Piece]) -> None:
        for of_a_group in share:
            self._series.add(of_a_group)

    def finish(self) -> Array:
        values = self._series.finish()
        if self._terms.grouped is None:
            return values[0, ...]
        return values[[self._place_of[group] for group in self._asked]]


def percentiles(terms: Terms, rows: Array) -> Array:
    """On the line between the two nearest ranks, as NumPy's default has it."""
    rows.sort()  # NaN goes last
    counts = np.full(len(rows), rows.shape[1])
    has_gaps = np.isnan(rows[:, -1])
    counts[has_gaps] -= np.count_nonzero(np.isnan(rows[has_gaps]), axis=1)
    rank = np.maximum(counts - 1, 0) * (terms.statistic.percent or 0) / 100
    starts = np.arange(0, rows.size, rows.shape[1])
    low, high = (
        rows.take(starts + way(rank).astype(np.intp)).astype(float) + 0.0  # no negative zero
        for way in (np.floor, np.ceil)
    )
    with np.errstate(invalid="ignore"):
        values = np.where(low == high, low, low * (1 - rank % 1) + high * (rank % 1))
    return np.where(counts >= terms.min_count, values, np.nan).astype(terms.dtype)
