"""The kernel's side of a statistic by zones. Its values come from a kernel, and are added here.

Arrays have the dimensions that are kept, then the steps that are reduced or their groups, and last
the pixels or the pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.reference import Form
from propagate.engine.stage import Loader, Part
from propagate.numerics.arrays import Array
from propagate.ops.reduce.ranks import percentiles
from propagate.ops.reduce.series import Piece, Series
from propagate.ops.reduce.terms import Terms
from propagate.ops.reduce.zones.pieces import ZoneWindow
from propagate.raster.indexing import Region, Window, as_index, as_positions
from propagate_kernels import statistics
from propagate_kernels.cpu.coverage import Weights, states_within
from propagate_kernels.cpu.launch import CpuDevice

_MERGED_AS = {"mean": "weighted mean", "std": "weighted std", "count": "sum"}


class ZonePortion(NamedTuple):
    """What a portion is to a fold by zones."""

    patch: ZoneWindow
    owners: Array
    """For every piece of every patch, its zone's place."""
    is_last: bool
    """Whether no later portion has this patch."""


class _ByZones(Fold[Portion, Loader]):
    def __init__(self, terms: Terms, picks: Region) -> None:
        self.terms, self._asked = terms, list(terms.groups_in(picks[1:]))
        self._place_of = {group: k for k, group in enumerate(dict.fromkeys(self._asked))}
        kept = map(len, picks[len(picks) - len(terms.kept) :])
        self.shape, self.zones = (*kept, len(self._place_of)), len(picks[0])

    def read(self, part: Part, side: Loader, form: Form) -> Array:
        block, counts = side.block_of(part, form, decoded=True)
        side.tally(counts)
        return self.arranged(block.codes)

    def arranged(self, array: Array) -> Array:
        """From the source's axes."""
        array = array.transpose(*self.terms.kept, *self.terms.over)
        return array if len(self.terms.over) > 2 else array[..., None, :, :]

    def groups_in(self, piece: Portion) -> Iterator[tuple[Window, slice | Array]]:
        """Each group's window among the results, and its places among the portion's steps."""
        terms = self.terms
        window = tuple(piece.window[dim] for dim in terms.kept)
        if terms.grouped is None:
            yield (*window, slice(0, 1)), slice(None)
            return
        groups = terms.group_of[as_positions(piece.parts[0].picks[terms.grouped])]
        for group in np.unique(groups).tolist():
            place = self._place_of[group]
            yield (*window, slice(place, place + 1)), as_index(np.flatnonzero(groups == group))

    def as_asked(self, values: Array) -> Array:
        """`values` has the zones first."""
        if self.terms.grouped is None:
            return values[..., 0]
        return np.moveaxis(values[..., [self._place_of[group] for group in self._asked]], -1, 1)


class ZoneTotals(_ByZones):
    def __init__(self, terms: Terms, picks: Region) -> None:
        super().__init__(terms, picks)
        self._name = _MERGED_AS.get(terms.statistic.running, terms.statistic.running)
        self._owners, self._state = np.zeros(0, int), self._begun(0)

    def _begun(self, count: int) -> statistics.State:
        """With an axis for the steps, which are taken in one by one."""
        shape = (*self.shape, 1, count)
        return [np.full(shape, start) for start in (0.0, *statistics.STATISTICS[self._name].starts)]

    def add(self, piece: Portion, side: Loader) -> list[Array]:
        terms, (part, *of_weights) = self.terms, piece.parts
        values = self.read(part, side, terms.form)
        (runs, areas), layers = piece.detail.patch.cover(terms), values.shape[:-2]
        weights = Weights(of_pixels=areas)
        for (dim, *_), sizes in terms.sizes:
            if dim not in terms.over[-2:]:
                durations = np.broadcast_to(sizes.at(as_positions(part.picks[dim])), layers)
                weights = weights._replace(of_layers=durations.astype(float).ravel())
        for given in of_weights:
            spread = np.broadcast_to(self.read(given, side, "float64"), values.shape)
            weights = weights._replace(of_values=spread.reshape(-1, *values.shape[-2:]))
        values = values.reshape(-1, *values.shape[-2:])
        states = states_within(runs, values, weights, terms.statistic.running)
        return [array.reshape(*layers, -1) for array in states]

    def merge(self, piece: Portion, share: list[Array]) -> None:
        patch, owners, is_last = piece.detail
        if len(self._owners) != len(owners):
            self._owners, self._state = owners, self._begun(len(owners))
        for window, steps in self.groups_in(piece):
            views = [array[window][..., 0, :, :] for array in self._state]
            state = [view[..., patch.numbers] for view in views]
            self._merge(state, [array[..., steps, :] for array in share])
            for view, array in zip(views, state, strict=True):
                view[..., patch.numbers] = array
        if is_last:
            patch.forget()

    def _merge(self, state: Sequence[Array], layers: Sequence[Array]) -> None:
        statistics.merge(CpuDevice(), self._name, state, layers)

    def finish(self) -> Array:
        totals, counts = self._begun(self.zones), np.bincount(self._owners, minlength=self.zones)
        for count in np.unique(counts[counts > 0]).tolist():  # zones with as many pieces together
            zones = np.flatnonzero(counts == count)
            pieces = np.searchsorted(self._owners, zones) + np.arange(count)[:, None]
            state = self._begun(len(zones))
            self._merge(state, [array[..., 0, pieces] for array in self._state])
            for total, array in zip(totals, state, strict=True):
                total[..., zones] = array
        values = statistics.finish(
            CpuDevice(), self._name, totals, self.terms.min_count, self.terms.dtype
        )
        return self.as_asked(np.moveaxis(values[..., 0, :], -1, 0))


class ZoneRanks(_ByZones):
    """Of all the pixels that a zone touches. Those of a zone in several portions are kept."""

    def __init__(self, terms: Terms, picks: Region) -> None:
        super().__init__(terms, picks)
        self._summarise = partial(percentiles, terms)
        self._series = Series(
            (self.zones, *self.shape), terms.form, self._summarise, is_in_order=False
        )

    def add(self, piece: Portion, side: Loader) -> list[Piece]:
        patch, owners, _ = piece.detail
        values = self.read(piece.parts[0], side, self.terms.form)
        rows, columns, ends = patch.cover(self.terms).runs.pixels()
        values, zones, sizes = values[..., rows, columns], owners[patch.numbers], np.diff(ends)
        is_whole = (np.bincount(owners)[zones] == 1) & (len(self.terms.over) == 2) & (sizes > 0)
        pieces = []
        for window, steps in self.groups_in(piece):
            for k in np.flatnonzero(~is_whole & (sizes > 0)):
                series = values[..., steps, ends[k] : ends[k + 1]]
                pieces.append(
                    Piece(zones[k], window, series.reshape(math.prod(series.shape[:-2]), -1))
                )
            classes = np.ceil(2 * np.log2(np.maximum(sizes, 1)))
            for alike in np.unique(classes[is_whole]):  # of about one size, and so sorted together
                at = np.flatnonzero(is_whole & (classes == alike))
                places = np.arange(sizes[at].max())
                series = values.take(ends[at, None] + places, -1, mode="clip")
                series[..., places >= sizes[at, None]] = np.nan
                found = self._summarise(series.reshape(-1, len(places))).reshape(series.shape[:-1])
                self._series.results[(zones[at], *window)] = np.moveaxis(found, -1, 0)
        return pieces

    def merge(self, piece: Portion, share: list[Piece]) -> None:
        for of_a_zone in share:
            self._series.add(of_a_zone)
        if piece.detail.is_last:
            piece.detail.patch.forget()

    def finish(self) -> Array:
        return self.as_asked(self._series.finish())
