"""Select a stage's dates, or match it to other dates."""

from __future__ import annotations

import hashlib
import math
from dataclasses import replace

import numpy as np

from propagate.errors import PropagateError
from propagate.node import Json
from propagate.raster.array import Array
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
    show_span,
    time_axis,
)
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.raster.picks import as_picks
from propagate.sources.spec import FileSpec
from propagate.stages.matched import Matched
from propagate.stages.selection import View, select
from propagate.stages.stage import Stage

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
    own, wanted = time_axis(stage.frame), time_axis(other)
    if keys.match is not None:
        wanted = require_time_axis(other, "what it masks", f"match= of {name}")
        return matched(stage, wanted, keys.match, keys.max_gap, name)
    if own is None or wanted is None or own.dim is None:
        return stage
    if own.dates.shape == wanted.dates.shape and fields_of(own.dates) == fields_of(wanted.dates):
        return stage
    return matched(stage, wanted, "exact", None, name)


def matched(stage: Stage, wanted: TimeAxis, method: str, max_gap: float | None, name: str) -> Stage:
    """The stage on the `wanted` dates. `max_gap` is in seconds."""
    own = require_time_axis(stage.frame, name, "match=")
    if own.dim is None:
        raise PropagateError(f"match= needs a dimension of dates, and {name} has a single date.")
    require_each_date_once(own.dates, name)
    if method == "linear" and stage.label.is_categorical:
        raise PropagateError(
            f"{name} holds classes or flags, and match=linear would make up new ones. Use nearest "
            "or previous."
        )
    record = dates_record(wanted)
    found = Matched(
        frame=_frame_with(stage.frame, own.dim, wanted),
        label=stage.label,
        key=hashlib.sha256(repr((stage.key, record, method, max_gap)).encode()).hexdigest(),
        source=stage,
        axis=stage.frame.dims.index(own.dim),
        known=seconds_since(own.dates, own.dates),
        wanted=seconds_since(wanted.dates, own.dates),
        method=method,
        max_gap=math.inf if max_gap is None else max_gap,
        dates_record=record,
    )
    found = replace(
        found, warnings=_doubts(name, own, wanted, np.isnan(found.paired.share), method)
    )
    if wanted.dim is not None:
        return found
    index = [0 if axis == found.axis else range(n) for axis, n in enumerate(found.frame.shape)]
    return select(found, View.whole(found.frame.shape).indexed(index))


def _frame_with(frame: Frame, dim: str, wanted: TimeAxis) -> Frame:
    """The frame with the wanted dates in place of its own, which are along `dim`."""
    name = wanted.name if wanted.dim is None else wanted.dim
    name = "time" if name == DESCRIPTION else name
    dates = wanted.dates.reshape(-1)
    coords = {key: one for key, one in frame.coords.items() if dim not in one.dims and key != name}
    if wanted.dim in (None, wanted.name):  # else they are beside a dimension, which pairs by place
        coords[dim] = Coordinate((dim,), dates)
    sizes = {**frame.sizes, dim: len(dates)}
    return replace(frame, sizes=sizes, coords=coords).renamed({dim: name})


def _doubts(
    name: str, own: TimeAxis, wanted: TimeAxis, is_unmatched: Array, method: str
) -> tuple[str, ...]:
    missing = _listed(wanted.dates, is_unmatched)
    if method == "exact" and missing:
        raise PropagateError(f"{name} lacks the dates {missing}. Add match=nearest to it, for one.")
    if is_unmatched.all():
        raise PropagateError(
            f"{name} has no match ({method}) for any of the dates {missing}. Its own are "
            f"{show_span(own.dates)}."
        )
    doubts = []
    if missing:
        doubts.append(f"{name} has no match ({method}) for {missing}, and so no values then.")
    calendars = calendar_of(own.dates), calendar_of(wanted.dates)
    if calendars[0] != calendars[1]:
        doubts.append(
            f"{name} has the calendar {calendars[0]}, and was matched to dates of the calendar "
            f"{calendars[1]} by their year, month and day."
        )
    return tuple(doubts)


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
