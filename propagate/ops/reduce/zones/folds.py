"""The kernel's side of a statistic by zones. Its values come from a kernel, and are added here.

Arrays have the dimensions that are kept, then the steps that are reduced or their groups, and last
the pixels or the pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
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
from propagate.ops.reduce.totals import GroupSlots
from propagate.ops.reduce.zones.pieces import ZoneWindow
from propagate.raster.indexing import Region, Window, as_positions
from propagate_kernels import statistics
from propagate_kernels.cpu.coverage import Weights, states_within
from propagate_kernels.cpu.launch import CpuDevice

_MERGED_AS = {"mean": "weighted mean", "std": "weighted std", "count": "sum"}


class ZonePortion(NamedTuple):
    """The `detail` of a portion of a statistic by zones."""

    zone_window: ZoneWindow
    owners: Array
    """For every piece of every window, its zone's place."""
    is_last: bool
    """Whether no later portion has this window."""


class _ByZones(Fold[Portion, Loader]):
    def __init__(self, terms: Terms, picks: Region) -> None:
        self.terms, self._slots = terms, GroupSlots(terms, picks[1:])
        kept = map(len, picks[len(picks) - len(terms.kept) :])
        self.shape, self.zones = (*kept, self._slots.count), len(picks[0])

    def read(self, part: Part, side: Loader, form: Form) -> Array:
        """A part's values, along the kept dimensions, the steps, the rows and the columns."""
        block, counts = side.block_of(part, form, decoded=True)
        side.tally(counts)
        array = block.codes.transpose(*self.terms.kept, *self.terms.over)
        return array if len(self.terms.over) > 2 else array[..., None, :, :]

    def groups_in(self, piece: Portion) -> Iterator[tuple[Window, slice | Array]]:
        """Each group's window among the results, and its places among the portion's steps."""
        window = tuple(piece.window[dim] for dim in self.terms.kept)
        for slot, steps in self._slots.among(piece.parts[0].picks):
            yield (*window, slice(slot, slot + 1)), steps

    def as_asked(self, values: Array) -> Array:
        """Results that have the zones first and the groups last, on the stage's dimensions."""
        if self.terms.grouped is None:
            return values[..., 0]
        return np.moveaxis(values[..., self._slots.asked], -1, 1)


class ZoneTotals(_ByZones):
    def __init__(self, terms: Terms, picks: Region) -> None:
        super().__init__(terms, picks)
        self._name = _MERGED_AS.get(terms.statistic.running, terms.statistic.running)
        self._owners, self._state = np.zeros(0, int), self._begin(0)

    def _begin(self, count: int) -> statistics.State:
        """Running values for so many pieces, after an axis of 1 along which steps are merged."""
        shape = (*self.shape, 1, count)
        return [np.full(shape, start) for start in (0.0, *statistics.STATISTICS[self._name].starts)]

    def add(self, piece: Portion, side: Loader) -> list[Array]:
        terms, (part, *of_weights) = self.terms, piece.parts
        values = self.read(part, side, terms.form)
        (runs, areas), layers = piece.detail.zone_window.cover(terms), values.shape[:-2]
        weights = Weights(of_pixels=areas)
        for (dim, *_), sizes in terms.sizes:
            if dim not in terms.over[-2:]:
                durations = np.broadcast_to(sizes.at(as_positions(part.picks[dim])), layers)
                weights = weights._replace(of_layers=durations.astype(float).ravel())
        for weights_part in of_weights:
            spread = np.broadcast_to(self.read(weights_part, side, "float64"), values.shape)
            weights = weights._replace(of_values=spread.reshape(-1, *values.shape[-2:]))
        values = values.reshape(-1, *values.shape[-2:])
        states = states_within(runs, values, weights, terms.statistic.running)
        return [array.reshape(*layers, -1) for array in states]

    def merge(self, piece: Portion, share: list[Array]) -> None:
        zone_window, owners, is_last = piece.detail
        if len(self._owners) != len(owners):
            self._owners, self._state = owners, self._begin(len(owners))
        for window, steps in self.groups_in(piece):
            views = [array[window][..., 0, :, :] for array in self._state]
            state = [view[..., zone_window.numbers] for view in views]
            layers = [array[..., steps, :] for array in share]
            statistics.merge(CpuDevice(), self._name, state, layers)
            for view, array in zip(views, state, strict=True):
                view[..., zone_window.numbers] = array
        if is_last:
            zone_window.forget()

    def finish(self) -> Array:
        totals, counts = (self._begin(self.zones), np.bincount(self._owners, minlength=self.zones))
        for count in np.unique(counts[counts > 0]).tolist():  # zones with as many pieces together
            zones = np.flatnonzero(counts == count)
            pieces = np.searchsorted(self._owners, zones) + np.arange(count)[:, None]
            state, layers = self._begin(len(zones)), [x[..., 0, pieces] for x in self._state]
            statistics.merge(CpuDevice(), self._name, state, layers)
            for total, array in zip(totals, state, strict=True):
                total[..., zones] = array
        values = statistics.finish(
            CpuDevice(), self._name, totals, self.terms.min_count, self.terms.dtype
        )
        return self.as_asked(np.moveaxis(values[..., 0, :], -1, 0))


class ZoneRanks(_ByZones):
    """A percentile of all the pixels that each zone touches.

    A zone that lies in one portion is done at once. The values of any other are kept to the end.
    """

    def __init__(self, terms: Terms, picks: Region) -> None:
        super().__init__(terms, picks)
        self._summarise = partial(percentiles, terms)
        self._series = Series(
            (self.zones, *self.shape), terms.form, self._summarise, is_in_order=False
        )

    def add(self, piece: Portion, side: Loader) -> list[Piece]:
        zone_window, owners, _ = piece.detail
        values = self.read(piece.parts[0], side, self.terms.form)
        rows, columns, ends = zone_window.cover(self.terms).runs.pixels()
        values = values[..., rows, columns]
        zones, sizes = owners[zone_window.numbers], np.diff(ends)
        is_whole = (np.bincount(owners)[zones] == 1) & (len(self.terms.over) == 2) & (sizes > 0)
        pieces = []
        for window, steps in self.groups_in(piece):
            for k in np.flatnonzero(~is_whole & (sizes > 0)):
                series = values[..., steps, ends[k] : ends[k + 1]]
                series = series.reshape(math.prod(series.shape[:-2]), -1)
                pieces.append(Piece(zones[k], window, series))
            classes = np.ceil(2 * np.log2(np.maximum(sizes, 1)))
            for alike in np.unique(classes[is_whole]):  # of about one size, and so sorted together
                at = np.flatnonzero(is_whole & (classes == alike))
                places = np.arange(sizes[at].max())
                series = values.take(ends[at, None] + places, -1, mode="clip")
                series[..., places >= sizes[at, None]] = np.nan
                results = self._summarise(series.reshape(-1, len(places)))
                results = results.reshape(series.shape[:-1])
                self._series.results[(zones[at], *window)] = np.moveaxis(results, -1, 0)
        return pieces

    def merge(self, piece: Portion, share: list[Piece]) -> None:
        for zone_piece in share:
            self._series.add(zone_piece)
        if piece.detail.is_last:
            piece.detail.zone_window.forget()

    def finish(self) -> Array:
        return self.as_asked(self._series.finish())
