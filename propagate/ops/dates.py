"""Select a stage's dates, or match it to other dates."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions.spec import FileSpec
from propagate.engine.positions import Indices, Placement
from propagate.engine.program import Loaded, plain
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.selection import View, select
from propagate.engine.stage import (
    Builder,
    Derived,
    Loader,
    Operands,
    Placed,
    RecipeWriter,
    Stage,
    merged_cases,
)
from propagate.errors import PropagateError
from propagate.node import Json, Node
from propagate.numerics.arrays import Array, DType
from propagate.numerics.functions import isnan, logical_not, where
from propagate.raster.dates import (
    Period,
    TimeAxis,
    calendar_of,
    dates_from,
    fields_of,
    fits_nanoseconds,
    require_each_date_once,
    require_time_axis,
    seconds_since,
    show_date,
    show_duration,
    show_span,
    time_axis,
)
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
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
            placements[name] = placement.with_dims(dims)
        return placements

    def load(self, loader: Loader, placed: Placed, form: Form) -> tuple[Loaded, ...]:
        """The weights of the earlier date, and of the later."""
        if form == "integer":
            return ()
        picks = placed.placement.within(loader.region)
        share = self.paired.share[as_positions(picks[self.axis])]
        share = share.reshape([-1 if axis == self.axis else 1 for axis in range(len(picks))])
        return tuple(
            Loaded(plain(placed.placement.arranged(weight), form)) for weight in (1 - share, share)
        )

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
        steps, step_of = np.unique(indices.positions[self.axis], return_inverse=True)
        pairs = np.array([self._dates_for(time) for time in self.wanted[steps].tolist()])
        earlier_entries, later_entries, share = pairs.reshape(-1, 3)[step_of].T
        share = share.reshape(indices.along(self.axis).shape)

        def at(entries: Array) -> Evaluated:
            positions = list(indices.positions)
            positions[self.axis] = entries.astype(np.intp)
            return reference.evaluate(
                self.source, indices._replace(positions=tuple(positions)), form
            )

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

    @property
    def integer_dtype(self) -> DType | None:
        return None if self.method == "linear" else self.source.integer_dtype


_MOST_SHOWN = 40


def within_period(stage: Stage, period: Period | None, name: str) -> Stage:
    if period is None:
        return stage
    axis = require_time_axis(stage.frame, name, "time=")
    wanted = np.flatnonzero(list(map(period.holds, fields_of(axis.dates))))
    if not wanted.size:
        raise PropagateError(
            f"{name} has no date within time={period}. Its dates are {show_span(axis.dates)}."
        )
    if axis.dim is None:
        return stage
    index = [
        as_picks(wanted.tolist()) if dim == axis.dim else range(n)
        for dim, n in stage.frame.sizes.items()
    ]
    return select(stage, View.whole(stage.frame.shape).indexed(index))


def on_dates_of(stage: Stage, other: Frame, keys: FileSpec, name: str) -> Stage:
    """A mask on the dates of what it masks, by its `match`.

    With no `match`, a mask that has a dimension of dates must have each of those dates.
    """
    of_stage, wanted = time_axis(stage.frame), time_axis(other)
    if keys.match is not None:
        wanted = require_time_axis(other, "what it masks", f"match= of {name}")
        return matched(stage, wanted, keys.match, keys.max_gap, name)
    if of_stage is None or wanted is None or of_stage.dim is None:
        return stage
    if of_stage.dates.shape == wanted.dates.shape and fields_of(of_stage.dates) == fields_of(
        wanted.dates
    ):
        return stage
    return matched(stage, wanted, "exact", None, name)


def matched(stage: Stage, wanted: TimeAxis, method: str, max_gap: float | None, name: str) -> Stage:
    """The stage on the `wanted` dates. `max_gap` is in seconds."""
    of_stage = require_time_axis(stage.frame, name, "match=")
    if of_stage.dim is None:
        raise PropagateError(f"match= needs a dimension of dates, and {name} has a single date.")
    require_each_date_once(of_stage.dates, name)
    if method == "linear" and stage.label.is_categorical:
        raise PropagateError(
            f"{name} holds classes or flags, and match=linear would make up new ones. Use nearest "
            "or previous."
        )
    record = dates_record(wanted)
    on_dates = Matched(
        frame=_frame_with(stage.frame, of_stage.dim, wanted),
        label=stage.label,
        key=hashlib.sha256(repr((stage.key, record, method, max_gap)).encode()).hexdigest(),
        source=stage,
        axis=stage.frame.dims.index(of_stage.dim),
        known=seconds_since(of_stage.dates, of_stage.dates),
        wanted=seconds_since(wanted.dates, of_stage.dates),
        method=method,
        max_gap=math.inf if max_gap is None else max_gap,
        dates_record=record,
    )
    on_dates = replace(
        on_dates,
        warnings=_warnings(name, of_stage, wanted, np.isnan(on_dates.paired.share), method),
    )
    if wanted.dim is not None:
        return on_dates
    index = [
        0 if axis == on_dates.axis else range(n) for axis, n in enumerate(on_dates.frame.shape)
    ]
    return select(on_dates, View.whole(on_dates.frame.shape).indexed(index))


def _frame_with(frame: Frame, dim: str, wanted: TimeAxis) -> Frame:
    """The frame with the wanted dates in place of its own, which are along `dim`."""
    name = wanted.name if wanted.dim is None else wanted.dim
    name = "time" if name == DESCRIPTION else name
    dates = wanted.dates.reshape(-1)
    coords = {
        key: coord for key, coord in frame.coords.items() if dim not in coord.dims and key != name
    }
    if wanted.dim in (None, wanted.name):  # else they are beside a dimension, which pairs by place
        coords[dim] = Coordinate((dim,), dates)
    sizes = {**frame.sizes, dim: len(dates)}
    return replace(frame, sizes=sizes, coords=coords).renamed({dim: name})


def _warnings(
    name: str, of_operand: TimeAxis, wanted: TimeAxis, is_unmatched: Array, method: str
) -> tuple[str, ...]:
    missing = _listed(wanted.dates, is_unmatched)
    if method == "exact" and missing:
        raise PropagateError(f"{name} lacks the dates {missing}. Add match=nearest to it, for one.")
    if is_unmatched.all():
        raise PropagateError(
            f"{name} has no match ({method}) for any of the dates {missing}. Its own are "
            f"{show_span(of_operand.dates)}."
        )
    warnings = []
    if missing:
        warnings.append(f"{name} has no match ({method}) for {missing}, and so no values then.")
    calendars = calendar_of(of_operand.dates), calendar_of(wanted.dates)
    if calendars[0] != calendars[1]:
        warnings.append(
            f"{name} has the calendar {calendars[0]}, and was matched to dates of the calendar "
            f"{calendars[1]} by their year, month and day."
        )
    return tuple(warnings)


def _listed(dates: Array, is_wanted: Array) -> str:
    """The dates where `is_wanted`, as text: one by one, or as runs if they are many."""
    texts, places = list(map(show_date, fields_of(dates))), np.flatnonzero(is_wanted)
    if len(places) <= _MOST_SHOWN:
        return ", ".join(texts[place] for place in places)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return ", ".join(" to ".join(dict.fromkeys((texts[run[0]], texts[run[-1]]))) for run in runs)


def dates_record(axis: TimeAxis) -> Json:
    """A time axis as a recipe keeps it."""
    dates = axis.dates
    if dates.dtype.kind == "M":
        texts, calendar = np.datetime_as_string(dates.ravel(), "auto").tolist(), None
    else:
        texts, calendar = list(map(list, fields_of(dates))), dates.flat[0].calendar
    return {"dim": axis.dim, "name": axis.name, "calendar": calendar, "values": texts}


def dates_of_record(record: Json) -> TimeAxis:
    if record["calendar"] is None:
        dates = np.array(record["values"], "M8")
        fits = fits_nanoseconds(fields_of(dates))
        dates = dates.astype("M8[ns]" if fits else "M8[s]")
    else:
        import cftime

        example = cftime.num2date([0], "days since 2000-01-01", record["calendar"])
        dates = dates_from(list(map(tuple, record["values"])), example)
    return TimeAxis(record["dim"], dates, record["name"])


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    dates = dates_of_record(node.settings["dates"])
    dates = dates._replace(dim=dates.dim or dates.name)  # any single date is selected next
    source = builder.values(node, name, as_amounts=True)
    return matched(source, dates, node.settings["match"], node.settings["max_gap"], name)
