"""The stages that put another on other dates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.positions import Indices, Placement
from propagate.engine.program import Loaded, plain
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import (
    Derived,
    Loader,
    Operands,
    Placed,
    RecipeWriter,
    Stage,
    merged_cases,
)
from propagate.node import Json, Node
from propagate.numerics.arrays import Array, DType
from propagate.numerics.functions import isnan, logical_not, logical_or, where
from propagate.raster.dates import show_duration
from propagate.raster.indexing import as_picks, as_positions

_LATER = "#later"
"""The input for the date after each wanted one, where a line is drawn between two."""


class Pairing(NamedTuple):
    """Which of the source's dates each wanted date is made from."""

    earlier: Array
    later: Array
    """Entries of the source. Both are the same where no line is drawn."""
    share: Array
    """The weight of the later one. NaN where there is no match."""


def pairing(known: Array, wanted: Array, method: str, max_gap: float) -> Pairing:
    """Match dates for the kernel's side. `exact` takes only the same date.

    Times are in seconds. Each that is `known` has a start and an end, which may be the same.
    """
    order = np.argsort(known[:, 0])
    starts, ends = (np.array([-np.inf, *times, np.inf]) for times in known[order].T)
    before = np.searchsorted(starts[:-1], wanted, "right") - 1
    since = np.maximum(wanted - ends[before], 0)
    after = np.where(since > 0, before + 1, before)
    until = np.maximum(starts[after] - wanted, 0)
    gap = {"nearest": np.minimum(since, until), "linear": np.maximum(since, until)}.get(
        method, since
    )
    if method == "nearest":
        before = np.where(until < since, after, before)
    if method != "linear":
        after = before
    is_matched = np.isfinite(gap) & (gap <= (0 if method == "exact" else max_gap))
    with np.errstate(invalid="ignore"):
        share = np.where(before == after, 0.0, since / (since + until))
    earlier, later = (order[np.clip(place - 1, 0, len(known) - 1)] for place in (before, after))
    return Pairing(
        earlier, np.where(is_matched, later, earlier), np.where(is_matched, share, np.nan)
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Matched(Derived):
    axis: int
    """The dimension of time, here and in the source."""
    known: Array
    wanted: Array
    """In seconds: where each of the source's steps starts and ends, and the wanted times or NaN."""
    method: str
    max_gap: float = math.inf
    dates_record: Json
    """The wanted dates, as a recipe has them."""
    is_by_intervals: bool = False
    is_costly = True

    @cached_property
    def paired(self) -> Pairing:
        return pairing(self.known, self.wanted, self.method, self.max_gap)

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source} | ({_LATER: self.source} if self.method == "linear" else {})

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        along, placements = placement.dims[self.axis], {}
        for name in self.inputs:
            entries = as_positions(along.picks)
            steps, is_used = (numbers[entries] for numbers in self._entries_of(name))
            picks = as_picks(self.in_source(steps, entries, is_used).tolist())
            dims = list(placement.dims)
            dims[self.axis] = along._replace(picks=picks)
            placements[name] = placement.with_dims(dims)
        return placements

    def in_source(self, steps: Array, entries: Array, is_used: Array) -> Array:
        """The source's positions of these steps, one for each entry. Unused ones do not matter."""
        return steps

    def _entries_of(self, name: str) -> tuple[Array, Array]:
        """For each wanted date, the source's that this input is, and whether that is used."""
        earlier, later, share = self.paired
        return (later, share > 0) if name == _LATER else (earlier, share >= 0)

    def load(self, loader: Loader, placed: Placed, form: Form) -> tuple[Loaded, ...]:
        """The weights of the earlier date, and of the later."""
        if form == "integer":
            return ()
        share = self.paired.share
        return tuple(self._along_time(loader, placed, form, side) for side in (1 - share, share))

    def _along_time(self, loader: Loader, placed: Placed, form: Form, numbers: Array) -> Loaded:
        picks = placed.placement.within(loader.region)
        shape = [-1 if axis == self.axis else 1 for axis in range(len(picks))]
        wanted = numbers[as_positions(picks[self.axis])].reshape(shape)
        return Loaded(plain(placed.placement.arranged(wanted), form))

    def trace(self, loaded: tuple[Loaded, ...], operands: Operands, form: Form) -> Evaluated:
        earlier = operands["", form]
        if form == "integer":
            return earlier
        rest, share = (weight.evaluated().value for weight in loaded)
        value, cases = earlier.value * rest, earlier.cases
        if self.method == "linear":
            later = operands[_LATER, form]
            value = where(share > 0, value + later.value * share, value)
            cases = merged_cases(cases, later.cases)
        is_matched: Any = logical_not(isnan(share))
        return Evaluated(value, {key: is_matched & case for key, case in cases.items()})

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        times, step_of = np.unique(self.wanted[indices.positions[self.axis]], return_inverse=True)
        pairs = np.array([self._dates_for(time) for time in times.tolist()])
        earlier_entries, later_entries, share = pairs.reshape(-1, 3)[step_of].T
        share = share.reshape(indices.along(self.axis).shape)

        earlier = self._at(reference, indices, form, earlier_entries, share >= 0)
        if form == "integer":
            return earlier
        value, cases = earlier.value * reference.numbers(1 - share, form), earlier.cases
        if (share > 0).any():
            later = self._at(reference, indices, form, later_entries, share > 0)
            weight = reference.numbers(share, form)
            value = where(weight > 0, value + later.value * weight, value)
            cases = merged_cases(cases, later.cases)
        return Evaluated(value, {key: case & ~np.isnan(share) for key, case in cases.items()})

    def _at(
        self, reference: Reference, indices: Indices, form: Form, steps: Array, is_used: Array
    ) -> Evaluated:
        positions, entries = list(indices.positions), indices.positions[self.axis]
        positions[self.axis] = self.in_source(steps.astype(np.intp), entries, is_used.ravel())
        return reference.evaluate(self.source, indices._replace(positions=tuple(positions)), form)

    def _dates_for(self, time: float) -> tuple[int, int, float]:
        """The reference's own `pairing` for one date, by looking at every date of the source."""
        if math.isnan(time):
            return 0, 0, math.nan
        starts, ends = self.known.T
        has_begun = starts <= time
        first = int(np.where(has_begun, starts, -np.inf).argmax())
        second = int(np.where(has_begun, np.inf, starts).argmin())
        since = max(0.0, time - ends[first]) if has_begun.any() else math.inf
        until = math.inf if has_begun.all() else starts[second] - time
        gap = 0 if self.method == "exact" else min(self.max_gap, np.finfo(float).max)
        if self.method == "nearest" and until < since:
            return second, second, 0.0 if until <= gap else math.nan
        if self.method != "linear" or since == 0:
            return first, first, 0.0 if since <= gap else math.nan
        if max(since, until) > gap:
            return first, first, math.nan
        return first, second, since / (since + until)

    def node(self, recipe: RecipeWriter) -> Node:
        max_gap = self.max_gap if self.max_gap < math.inf else None
        settings: Json = {"match": self.method, "max_gap": max_gap, "dates": self.dates_record}
        settings |= {"by_intervals": True} if self.is_by_intervals else {}
        return Node("match", settings, {"values": recipe.node(self.source)})

    def describe(self) -> str:
        gap = f", within {show_duration(self.max_gap)}" if self.max_gap < math.inf else ""
        count = int(np.count_nonzero(~np.isnan(self.paired.share)))
        dates = f"{count:,} of {len(self.wanted):,} dates"
        return f"{self.source.describe()}; matched ({self.method}{gap}) to {dates}"

    @property
    def integer_dtype(self) -> DType | None:
        return None if self.method == "linear" else self.source.integer_dtype


MOST_CANDIDATES = 64
_DAY = 86_400


class _Candidates(NamedTuple):
    """For each wanted date, some of the source's, the nearest first."""

    entries: Array
    gaps: Array
    """In days. NaN where there are no more."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MatchedByPixel(Matched):
    """Each pixel uses its own nearest dates that have a value. Its cases are the nearest date's."""

    @cached_property
    def sides(self) -> list[_Candidates]:
        """Those to take the value from; and for `linear`, those for the other end of the line."""
        order = np.argsort(self.known[:, 0])
        starts, ends = self.known[order].T
        first = np.searchsorted(ends, self.wanted - self.max_gap)
        stop = np.searchsorted(starts, self.wanted + self.max_gap, "right")
        next_one = np.searchsorted(starts, self.wanted, "right")

        def within(places: Array) -> _Candidates:
            is_there = (places >= first[:, None]) & (places < stop[:, None])
            places, wanted = places.clip(0, len(order) - 1), self.wanted[:, None]
            gaps = np.maximum(starts[places] - wanted, wanted - ends[places]).clip(0) / _DAY
            return _Candidates(order[places], np.where(is_there, gaps, np.nan))

        earlier = within(next_one[:, None] - 1 - np.arange(max(1, (next_one - first).max())))
        later = within(next_one[:, None] + np.arange(max(1, (stop - next_one).max())))
        if self.method != "nearest":
            return [earlier, later] if self.method == "linear" else [earlier]
        entries, gaps = np.hstack([earlier[0], later[0]]), np.hstack([earlier[1], later[1]])
        by_gap = np.argsort(gaps, kind="stable")[:, : max(1, np.isfinite(gaps).sum(1).max())]
        return [_Candidates(*(np.take_along_axis(table, by_gap, 1) for table in (entries, gaps)))]

    @cached_property
    def _names(self) -> dict[str, tuple[int, int]]:
        """Each input's side, and its rank there."""
        return {
            f"#{side} {rank}" if side or rank else "": (side, rank)
            for side, candidates in enumerate(self.sides)
            for rank in range(candidates.entries.shape[1])
        }

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return dict.fromkeys(self._names, self.source)

    @property
    def values_per_pixel(self) -> int:
        return len(self._names) * self.source.values_per_pixel

    def _entries_of(self, name: str) -> tuple[Array, Array]:
        side, rank = self._names[name]
        return self.sides[side].entries[:, rank], self.sides[side].gaps[:, rank] >= 0

    def load(self, loader: Loader, placed: Placed, form: Form) -> tuple[Loaded, ...]:
        gaps = (self.sides[side].gaps[:, rank] for side, rank in self._names.values())
        return tuple(self._along_time(loader, placed, form, gap) for gap in gaps)

    def trace(self, loaded: tuple[Loaded, ...], operands: Operands, form: Form) -> Evaluated:
        chosen: dict[int, tuple[Any, Any]] = {}
        for (name, (side, _)), days in reversed(
            list(zip(self._names.items(), loaded, strict=True))
        ):
            value, gap = operands[name, form].value, days.evaluated().value
            is_usable = logical_not(logical_or(isnan(value), isnan(gap)))
            farther, its_gap = chosen.get(side, (value * math.nan, gap * math.nan))
            chosen[side] = where(is_usable, value, farther), where(is_usable, gap, its_gap)
        value, since = chosen[0]
        if self.method == "linear":
            later, until = chosen[1]
            line = value * (until / (since + until)) + later * (since / (since + until))
            value = where(since > 0, line, value)
        return Evaluated(value, operands["", form].cases)

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        times = self.wanted[indices.positions[self.axis]]
        steps, step_of = np.unique(times, return_inverse=True)
        lists = [self._within_reach(time) for time in steps.tolist()]

        def nearest(side: int) -> tuple[Any, Any, Mapping[Any, Any]]:
            value: Any = math.nan
            gap: Any = math.nan
            cases: Mapping[Any, Any] = {}
            for rank in reversed(range(max([1, *(len(both[side]) for both in lists)]))):
                ranked = [(both[side][rank:] or [(math.nan, 0)])[0] for both in lists]
                days, entries = np.reshape(ranked, (-1, 2))[step_of].T
                its_value, cases = self._at(reference, indices, form, entries, days >= 0)
                its_gap = reference.numbers(days.reshape(indices.along(self.axis).shape), form)
                is_missing = logical_or(isnan(its_value), isnan(its_gap))
                value, gap = where(is_missing, value, its_value), where(is_missing, gap, its_gap)
            return value, gap, cases

        value, since, cases = nearest(0)
        if self.method == "linear":
            later, until, _ = nearest(1)
            total = since + until
            value = where(since > 0, value * (until / total) + later * (since / total), value)
        return Evaluated(value, cases)

    def _within_reach(self, time: float) -> tuple[list[tuple[float, int]], ...]:
        """The reference's own `sides` for one date, as gaps and entries."""
        starts, ends = self.known.T
        gaps = np.where(starts <= time, np.maximum(time - ends, 0), starts - time)
        is_later = starts > time
        order = np.lexsort((np.where(is_later, starts, -starts), is_later, gaps))
        near = order[gaps[order] <= self.max_gap]
        first = near if self.method == "nearest" else near[~is_later[near]]
        return tuple([(gaps[k] / _DAY, k) for k in side] for side in (first, near[is_later[near]]))

    def node(self, recipe: RecipeWriter) -> Node:
        return super().node(recipe).with_settings({"skip": "nodata"})

    def describe(self) -> str:
        return f"{super().describe()}, each pixel skipping its nodata"

    @property
    def integer_dtype(self) -> None:
        return None
