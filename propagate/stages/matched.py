"""A stack on other dates: the nearest, the previous, or a line between the two around each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from propagate.node import Json, Node
from propagate.numerics.functions import isnan, logical_not, where
from propagate.numerics.values import Value
from propagate.raster.array import Array, DType
from propagate.raster.dates import show_duration
from propagate.raster.picks import as_picks, as_positions
from propagate.raster.window import Shape
from propagate.stages.placement import Placement
from propagate.stages.spots import Spots
from propagate.stages.stage import (
    Evaluated,
    Form,
    KernelSide,
    Placed,
    RecipeWriter,
    ReferenceSide,
    Stage,
    merged_cases,
)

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
    """Match dates for the kernel's side. Times are in seconds. `exact` takes only the same date."""
    order = np.argsort(known)
    times = np.array([-np.inf, *known[order], np.inf])
    before, after = np.searchsorted(times, wanted, "right") - 1, np.searchsorted(times, wanted)
    since, until = wanted - times[before], times[after] - wanted
    if method == "nearest":
        before = np.where(until < since, after, before)
    if method != "linear":
        after = before
    gap = np.maximum(abs(wanted - times[before]), abs(times[after] - wanted))
    is_matched = np.isfinite(gap) & (gap <= (0 if method == "exact" else max_gap))
    with np.errstate(invalid="ignore"):
        share = np.where(before == after, 0.0, since / (since + until))
    earlier, later = (order[np.clip(one - 1, 0, len(known) - 1)] for one in (before, after))
    return Pairing(
        earlier, np.where(is_matched, later, earlier), np.where(is_matched, share, np.nan)
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Matched(Stage):
    source: Stage
    axis: int
    """The dimension of time, here and in the source."""
    known: Array
    wanted: Array
    """The source's dates and its own, in seconds."""
    method: str
    max_gap: float = math.inf
    dates_record: Json
    """The wanted dates, as a recipe has them."""

    @cached_property
    def paired(self) -> Pairing:
        return pairing(self.known, self.wanted, self.method, self.max_gap)

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source} | ({_LATER: self.source} if self.method == "linear" else {})

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        along, placements = placement.dims[self.axis], {}
        for name in self.inputs:
            entries = self.paired.later if name == _LATER else self.paired.earlier
            picks = as_picks(entries[as_positions(along.picks)].tolist())
            dims = list(placement.dims)
            dims[self.axis] = along._replace(picks=picks)
            placements[name] = placement._replace(dims=tuple(dims))
        return placements

    def for_kernel(self, kernel: KernelSide, placed: Placed, form: Form) -> Evaluated:
        earlier = kernel.evaluate(placed.inputs[""], form)
        if form == "integer":
            return earlier
        dims = placed.placement.dims
        share = self.paired.share[as_positions(dims[self.axis].within(kernel.window))]
        share = share.reshape([-1 if axis == self.axis else 1 for axis in range(len(dims))])

        def per_date(numbers: Array) -> Value:
            return kernel.as_value(placed.placement.arranged(numbers), form)

        value, cases = earlier.value * per_date(1 - share), earlier.cases
        if self.method == "linear":
            later = kernel.evaluate(placed.inputs[_LATER], form)
            value = where(per_date(share) > 0, value + later.value * per_date(share), value)
            cases = merged_cases(cases, later.cases)
        is_matched: Any = logical_not(isnan(per_date(share)))
        return Evaluated(value, {key: is_matched & case for key, case in cases.items()})

    def in_float64(self, reference: ReferenceSide, spots: Spots, form: Form) -> Evaluated:
        steps, step_of = np.unique(spots.positions[self.axis], return_inverse=True)
        found = np.array([self._dates_for(time) for time in self.wanted[steps].tolist()])
        earlier_entries, later_entries, share = found.reshape(-1, 3)[step_of].T
        share = share.reshape(spots.along(self.axis).shape)

        def at(entries: Array) -> Evaluated:
            positions = list(spots.positions)
            positions[self.axis] = entries.astype(np.intp)
            return reference.evaluate(self.source, spots._replace(positions=tuple(positions)), form)

        earlier = at(earlier_entries)
        if form == "integer":
            return earlier
        value, cases = earlier.value * reference.numbers(1 - share, form), earlier.cases
        if (share > 0).any():
            later = at(later_entries)
            weight = reference.numbers(share, form)
            value = where(weight > 0, value + later.value * weight, value)
            cases = merged_cases(cases, later.cases)
        return Evaluated(value, {key: case & ~np.isnan(share) for key, case in cases.items()})

    def _dates_for(self, time: float) -> tuple[int, int, float]:
        """The reference's own `pairing` for one date, by looking at every date of the source."""
        ages = time - self.known
        past, coming = np.where(ages >= 0, ages, np.inf), np.where(ages <= 0, -ages, np.inf)
        first, second = int(past.argmin()), int(coming.argmin())
        since, until = past[first], coming[second]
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
        settings = {"match": self.method, "max_gap": max_gap, "dates": self.dates_record}
        return Node("match", settings, {"values": recipe.node(self.source)})

    def describe(self) -> str:
        gap = f", within {show_duration(self.max_gap)}" if self.max_gap < math.inf else ""
        count = int(np.count_nonzero(~np.isnan(self.paired.share)))
        dates = f"{count:,} of {len(self.wanted):,} dates"
        return f"{self.source.describe()}; matched ({self.method}{gap}) to {dates}"

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source))

    @property
    def is_computed(self) -> bool:
        return True

    @property
    def tile_shape(self) -> Shape:
        return self.source.tile_shape

    @property
    def integer_dtype(self) -> DType | None:
        return None if self.method == "linear" else self.source.integer_dtype
