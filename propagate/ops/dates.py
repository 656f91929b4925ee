"""Select a stage's dates, or match it to other dates."""

from __future__ import annotations

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from propagate.conventions.spec import FileSpec
from propagate.engine.selection import View, select
from propagate.engine.stage import (
    Builder,
    Stage,
)
from propagate.errors import PropagateError
from propagate.node import Json, Node
from propagate.numerics.arrays import Array
from propagate.ops.matching import MOST_CANDIDATES, Matched, MatchedByPixel
from propagate.raster.dates import (
    Period,
    TimeAxis,
    calendar_of,
    dates_from,
    fields_of,
    fits_nanoseconds,
    of_one_type,
    require_each_date_once,
    require_time_axis,
    seconds_since,
    show_date,
    show_span,
    time_axis,
)
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.raster.indexing import as_picks

_MOST_SHOWN = 40


def within_period(stage: Stage, period: Period | None, name: str) -> Stage:
    if period is None:
        return stage
    axis = require_time_axis(stage.frame, name, "time=")
    wanted = period.choose(axis)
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
    chosen = select(stage, View.whole(stage.frame.shape).indexed(index))
    return replace(chosen, warnings=(*chosen.warnings, *axis.warnings)) if axis.warnings else chosen


def on_dates_of(stage: Stage, other: Frame, keys: FileSpec, name: str) -> Stage:
    """A mask on the dates of what it masks, by its `match`.

    With no `match`, a mask that has a dimension of dates must have each of those dates.
    """
    of_stage, wanted = time_axis(stage.frame), time_axis(other)
    if keys.match is not None:
        wanted = require_time_axis(other, "what it masks", f"match= of {name}")
        return matched(stage, wanted, keys.match, keys.max_gap, name, bool(keys.skip))
    if of_stage is None or wanted is None or of_stage.dim is None:
        return stage
    if of_stage.dates.shape == wanted.dates.shape and fields_of(of_stage.dates) == fields_of(
        wanted.dates
    ):
        return stage
    return matched(stage, wanted, "exact", None, name)


def matched(
    stage: Stage,
    wanted: TimeAxis,
    method: str,
    max_gap: float | None,
    name: str,
    skips_nodata: bool = False,
) -> Stage:
    """The stage on the `wanted` dates. `max_gap` is in seconds."""
    of_stage = require_time_axis(stage.frame, name, "match=")
    if (dim := of_stage.dim) is None:
        raise PropagateError(f"match= needs a dimension of dates, and {name} has a single date.")
    require_matchable(stage, of_stage, method, name)
    if method == "exact":
        of_stage, wanted = of_stage._replace(intervals=None), wanted._replace(intervals=None)
    record, kind = dates_record(wanted), MatchedByPixel if skips_nodata else Matched
    known = reaches_of(of_stage, method)  # a stage keeps its key when its dates are changed
    named_by = stage.key, known.tobytes(), fields_of(of_stage.dates), record, method, max_gap, kind
    on_dates = kind(
        frame=_frame_with(stage.frame, dim, wanted),
        label=stage.label,
        key=hashlib.sha256(repr(named_by).encode()).hexdigest(),
        source=stage,
        axis=stage.frame.dims.index(dim),
        known=known,
        wanted=seconds_since(wanted.middles, of_stage.dates),
        is_by_intervals=of_stage.cells is not None,
        method=method,
        max_gap=math.inf if max_gap is None else max_gap,
        dates_record=record,
    )
    require_few_candidates(on_dates, name)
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


def require_matchable(stage: Stage, dates: TimeAxis, method: str, name: str) -> None:
    require_each_date_once(dates.dates, name)
    if method == "linear" and stage.label.is_categorical:
        raise PropagateError(
            f"{name} holds classes or flags, and match=linear would make up new ones. Use nearest "
            "or previous."
        )


def require_few_candidates(stage: Matched, name: str) -> None:
    if len(stage.inputs) > MOST_CANDIDATES:
        raise PropagateError(
            f"{name} has {len(stage.inputs):,} dates within max_gap= of one, and skip= can look "
            f"through {MOST_CANDIDATES}. Shorten max_gap=."
        )


def reaches_of(axis: TimeAxis, method: str) -> Array:
    """In seconds, from when to when each step is taken as it is.

    Lines are drawn between the middles of intervals, and the outer halves keep their values.
    """
    middles = seconds_since(axis.middles, axis.dates)
    points = np.stack([middles, middles], -1)
    if (cells := axis.cells) is None:
        return points
    reaches = seconds_since(cells, axis.dates).reshape(-1, 2)
    if method != "linear":
        return reaches
    points[middles.argmin(), 0], points[middles.argmax(), 1] = reaches.min(), reaches.max()
    return points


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
        raise PropagateError(
            f"{name} lacks the dates {missing}. Add match=nearest to it, for example."
        )
    if is_unmatched.all():
        raise PropagateError(
            f"{name} has no match ({method}) for any of the dates {missing}. Its own are "
            f"{show_span(of_operand.dates)}."
        )
    warnings = list(of_operand.warnings)
    if missing:
        warnings.append(f"{name} has no match ({method}) for {missing}, and so no values then.")
    return *warnings, *warnings_about_calendars(name, of_operand.dates, wanted.dates)


def warnings_about_calendars(name: str, known: Array, wanted: Array) -> list[str]:
    if calendar_of(known) == calendar_of(wanted):
        return []
    return [
        f"{name} has the calendar {calendar_of(known)}, and was matched to dates of the calendar "
        f"{calendar_of(wanted)} by their year, month and day."
    ]


def _listed(dates: Array, is_wanted: Array) -> str:
    """The dates where `is_wanted`, as text: one by one, or as runs if they are many."""
    texts, places = list(map(show_date, fields_of(dates))), np.flatnonzero(is_wanted)
    if len(places) <= _MOST_SHOWN:
        return ", ".join(texts[place] for place in places)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return ", ".join(" to ".join(dict.fromkeys((texts[run[0]], texts[run[-1]]))) for run in runs)


def dates_record(axis: TimeAxis) -> Json:
    """A time axis as a recipe keeps it."""
    calendar = None if axis.dates.dtype.kind == "M" else axis.dates.flat[0].calendar
    record = {"dim": axis.dim, "name": axis.name, "calendar": calendar}
    if (cells := axis.cells) is not None:
        record["bounds"] = _as_texts(of_one_type([cells, axis.dates])[0])
    return record | {"values": _as_texts(axis.dates)}


def _as_texts(dates: Array) -> list[Any]:
    if dates.dtype.kind == "M":
        return list(np.datetime_as_string(dates.ravel(), "auto").tolist())
    return list(map(list, fields_of(dates)))


def dates_of_record(record: Json) -> TimeAxis:
    def as_dates(texts: list[Any]) -> Array:
        if not isinstance(texts[0], list):
            dates = np.array(texts, "M8")
            return dates.astype("M8[ns]" if fits_nanoseconds(fields_of(dates)) else "M8[s]")
        import cftime

        example = cftime.num2date([0], "days since 2000-01-01", record["calendar"] or "standard")
        return dates_from(list(map(tuple, texts)), example)

    intervals = as_dates(record["bounds"]).reshape(-1, 2) if "bounds" in record else None
    return TimeAxis(record["dim"], as_dates(record["values"]), record["name"], intervals)


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    settings, dates = node.settings, dates_of_record(node.settings["dates"])
    dates = dates._replace(dim=dates.dim or dates.name)  # any single date is selected next
    source = builder.values(node, name, as_amounts=True)
    stage = matched(source, dates, settings["match"], settings["max_gap"], name, "skip" in settings)
    if isinstance(stage, Matched) and stage.is_by_intervals:
        builder.require_revision(1 + ("by_intervals" in settings), "match= to bounds", 2)
    return stage
