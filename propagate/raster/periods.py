"""Group the steps of a time axis by year, season and so on. A step counts where its middle lies."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from propagate.numerics.arrays import Array
from propagate.raster.dates import (
    ONLY_SPANS_DATES,
    Fields,
    TimeAxis,
    dates_from,
    fields_of,
    seconds_since,
    show_date,
)
from propagate.raster.frame import Coordinate

_DAY = 86_400
_SEASONS = ("DJF", "MAM", "JJA", "SON")
_MOST_NAMED = 6


def _later(dates: Array, seconds: Any) -> Array:
    if dates.dtype.kind == "M":
        return np.asarray(dates + np.rint(np.multiply(seconds, 1e3)).astype("m8[ms]"))
    steps = np.broadcast_to(seconds, dates.shape).tolist()
    return np.asarray(dates + np.array([datetime.timedelta(seconds=step) for step in steps]))


def _listed(dates: Array) -> list[Any]:
    return list(dates.astype("M8[s]").tolist() if dates.dtype.kind == "M" else dates)


def _season(date: Any) -> Fields:
    year, month = divmod(12 * date.year + date.month // 3 * 3 - 1, 12)
    return year, month + 1


def _week(date: Any) -> Fields:
    monday = date - datetime.timedelta(date.timetuple().tm_wday)
    return monday.year, monday.month, monday.day


class _CalendarUnit(NamedTuple):
    start: Callable[[Any], Fields]
    """Gives the start of the period that holds a date."""
    longest: int
    """In days."""


_PERIODS = {
    "year": _CalendarUnit(lambda date: (date.year,), 366),
    "season": _CalendarUnit(_season, 92),
    "month": _CalendarUnit(lambda date: (date.year, date.month), 31),
    "dekad": _CalendarUnit(
        lambda date: (date.year, date.month, min(date.day - 1, 20) // 10 * 10 + 1), 11
    ),
    "week": _CalendarUnit(_week, 7),
    "day": _CalendarUnit(lambda date: (date.year, date.month, date.day), 1),
}
_CLIMATOLOGIES: dict[str, Callable[[Any], int | str]] = {
    "time.season": lambda date: _SEASONS[date.month % 12 // 3],
    "time.month": lambda date: date.month,
    "time.dayofyear": lambda date: date.timetuple().tm_yday,
    "time.hour": lambda date: date.hour,
}


def starts_of(dates: Array, by: str) -> list[Fields]:
    """Where the period that holds each date begins. A climatology has none, and keeps the date."""
    return list(map(_PERIODS[by].start, _listed(dates))) if by in _PERIODS else fields_of(dates)


class Groups(NamedTuple):
    group_of: Array
    """For each step, the number of its group."""
    name: str
    coordinate: Coordinate
    """The groups' labels. It has no dimension if all steps are one group."""
    warnings: tuple[str, ...] = ()


def grouped(axis: TimeAxis, by: str | None, name: str) -> Groups:
    """Group the steps `by` a period, or all into one. `name` is for the groups' dates."""
    attrs = {"standard_name": "time"}
    if by is None:
        spans = axis.dates if axis.intervals is None else axis.intervals
        bounds = np.array([spans.min(), spans.max()])
        coordinate = Coordinate((), bounds[:1].reshape(()), attrs, bounds=bounds)
        return Groups(np.zeros(len(axis.dates), np.intp), name, coordinate)
    middles = axis.middles
    if by in _CLIMATOLOGIES:
        name = by.removeprefix("time.")
        labels = list(map(_CLIMATOLOGIES[by], _listed(middles)))
        values, group_of = np.unique(labels, return_inverse=True)
        return Groups(group_of, name, Coordinate((name,), values), axis.warnings)
    periods = starts_of(middles, by)
    number_of = {period: number for number, period in enumerate(sorted(set(periods)))}
    group_of, starts = np.array([number_of[k] for k in periods]), dates_from([*number_of], middles)
    bounds, is_partial = _coverage(axis, group_of, starts, _periods_around(starts, by)[:, 1])
    if axis.intervals is None and is_partial is None:
        attrs[ONLY_SPANS_DATES] = "true"
    partial = [] if is_partial is None else [*np.array(list(map(show_date, number_of)))[is_partial]]
    coordinate = Coordinate((name,), starts, attrs, bounds=bounds)
    return Groups(group_of, name, coordinate, _warnings(by, partial) + axis.warnings)


def _coverage(
    axis: TimeAxis, group_of: Array, starts: Array, ends: Array
) -> tuple[Array, Array | None]:
    """The bounds of the data in each period, and whether a step is missing there, if that is known.

    Evenly spaced dates each last until the next. Any others only give the first and the last.
    """
    middles, intervals, step = seconds_since(axis.middles, starts), axis.intervals, usual_step(axis)
    start, end = seconds_since(starts, starts), seconds_since(ends, starts)
    order = np.lexsort((middles, group_of))
    firsts = np.searchsorted(group_of[order], np.arange(len(starts)))
    first, last = (extreme.reduceat(middles[order], firsts) for extreme in (np.minimum, np.maximum))
    origin = np.repeat(starts[:1], len(starts))
    if intervals is not None:
        low, high = (
            extreme.reduceat(intervals[order, k], firsts) for k, extreme in enumerate(_ENDS)
        )
    elif step is None:
        low, high = (extreme.reduceat(axis.dates[order], firsts) for extreme in _ENDS)
    else:
        low = _later(origin, np.where(first - start < step.least, start, first))
        high = _later(origin, np.minimum(last + step.most, end))
    if step is None:
        return np.stack([low, high], -1), None
    gaps = np.diff(middles[order], prepend=0)
    gaps[firsts] = 0
    has_gap = np.maximum.reduceat(gaps, firsts) > 1.5 * step.most
    is_partial = has_gap | (first - start >= step.least) | (end - last > step.most)
    return np.stack([low, high], -1), is_partial


_ENDS = np.minimum, np.maximum


class Spacing(NamedTuple):
    """The shortest and the longest step, in seconds. They differ for months."""

    least: float
    most: float


def usual_step(axis: TimeAxis) -> Spacing | None:
    """The steps' length, or else their distance. None unless three quarters are about alike."""
    lengths = axis.durations
    if lengths is None or axis.has_overlaps:
        lengths = np.diff(np.unique(seconds_since(axis.dates, axis.dates)))
    usual = lengths[abs(lengths / np.median(lengths) - 1) <= 0.11] if lengths.size else lengths
    if not usual.size or usual.size < 0.75 * lengths.size:
        return None
    return Spacing(usual.min(), 31 * _DAY if _are_months(usual) else usual.max())


def _are_months(seconds: Array) -> bool:
    return bool(28 * _DAY <= seconds.min() <= seconds.max() <= 31 * _DAY)


def _warnings(by: str, partial: list[str]) -> tuple[str, ...]:
    if not partial:
        return ()
    more = f" and {len(partial) - _MOST_NAMED:,} more" if len(partial) > _MOST_NAMED else ""
    names = ", ".join(partial[:_MOST_NAMED]) + more
    which = f"{by}s that begin" if partial[1:] else f"{by} that begins"
    return (f"the data fill only part of the {which} in {names}.",)


def lengths_of(axis: TimeAxis, by: str | None) -> Array | None:
    """The seconds that each step stands for: by its bounds, its month or year, or an even spacing.

    A spacing of over a day counts only with three or more dates, and with no `by`, since such
    steps would straddle its periods.
    """
    if (durations := axis.durations) is not None:
        return durations
    gaps = np.diff(np.sort(seconds_since(axis.dates, axis.dates)))
    if not (gaps.size and gaps.all()):
        return None
    if (period := _period_of(gaps)) and len(set(starts_of(axis.dates, period))) > gaps.size:
        return axis._replace(intervals=_periods_around(axis.dates, period)).durations
    is_even = np.ptp(gaps) <= gaps[0] / 1e3 and (gaps[0] <= _DAY or (gaps.size > 1 and not by))
    return np.full(len(axis.dates), gaps.mean()) if is_even else None


def _period_of(seconds: Array) -> str | None:
    """Whether steps of these lengths are each a "month" or a "year". None if neither."""
    if _are_months(seconds):
        return "month"
    return "year" if 360 * _DAY <= seconds.min() <= seconds.max() <= 366 * _DAY else None


def _periods_around(dates: Array, by: str) -> Array:
    """The start and the end of the period that holds each date."""
    starts = dates_from(starts_of(dates, by), dates)
    ends = dates_from(starts_of(_later(starts, _PERIODS[by].longest * _DAY), by), starts)
    return np.stack([starts, ends], -1)


def bounds_like(dates: Array, known: TimeAxis | None) -> Array | None:
    """Guess lost bounds: each date gets those of the `known` steps, if they are all alike.

    With no known steps, monthly dates in the middles of their months get those months.
    """
    if known is None or known.cells is None or known.durations is None:
        are_middles = all(14 <= date[2] <= 17 for date in fields_of(dates))
        is_monthly = len(set(starts_of(dates, "month"))) == len(dates) > 1
        return _periods_around(dates, "month") if are_middles and is_monthly else None
    starts, lengths = known.cells[:, 0], known.durations
    leads = seconds_since(known.dates, starts) - seconds_since(starts, starts)
    period, is_at_the_end = _period_of(lengths), bool((leads == lengths).all())
    if period and np.array_equal(
        fields_of(_periods_around(starts, period)), fields_of(known.cells)
    ):
        return _periods_around(_later(dates, -1) if is_at_the_end else dates, period)
    if np.ptp(leads) or np.ptp(lengths):
        return None
    return np.stack([_later(dates, -leads[0]), _later(dates, lengths[0] - leads[0])], -1)
