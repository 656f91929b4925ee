"""Dates on any calendar, and periods between them."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.numerics.arrays import Array
from propagate.raster.frame import COLUMN, DESCRIPTION, Coordinate, Frame

Fields = tuple[int, ...]
"""Year, month, day, hour, minute and second, or the first few of those."""

VALID_TIME = "valid_time"
"""ERA5's and cfgrib's name for the dates that values hold at. A forecast's `time` is its start."""

ONLY_SPANS_DATES = "bounds_are_first_and_last_date"
"""The attribute of a time axis whose bounds say nothing of how long its values hold."""
LOST_BOUNDS = "bounds_were_lost"
"""The attribute of a time axis that named bounds which could not be found."""

_START_OF_YEAR = (0, 1, 1, 0, 0, 0)
_FIELD_SECONDS = (365 * 86_400, 30 * 86_400, 86_400, 3600, 60, 1)
_LARGEST = (9999, 12, 31, 23, 59, 59)
_ISO = re.compile(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d))?)?Z?)?)?)?")
PERIOD_WORD = re.compile(r"\w*time=\d[^,/]*/\d[^,]*")
"""Finds the period that was reduced in a band's description, as time=2020-06/2020-08."""
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "day": 86_400, "days": 86_400, "w": 604_800}


def is_dates(values: Array) -> bool:
    """Whether these are dates: NumPy's, or cftime's on another calendar."""
    firsts = values.flat[:1] if isinstance(values, np.ndarray) else ()  # lazy labels stay lazy
    return values.dtype.kind == "M" or any(hasattr(value, "calendar") for value in firsts)


def calendar_of(dates: Array) -> str:
    calendar = "standard" if dates.dtype.kind == "M" else str(dates.flat[0].calendar)
    return "standard" if "gregorian" in calendar else calendar


def fields_of(dates: Array) -> list[Fields]:
    listed = dates.astype("M8[s]").ravel().tolist() if dates.dtype.kind == "M" else dates.ravel()
    return [(d.year, d.month, d.day, d.hour, d.minute, d.second) for d in listed]


def date_keys(dates: Array | None) -> list[Fields]:
    """Keys to group rasters by date. All rasters with no dates share the empty key."""
    return [()] if dates is None else fields_of(dates)


def fits_nanoseconds(dates: list[Fields]) -> bool:
    """Whether datetime64[ns], which is xarray's usual type, can hold all of these."""
    return all(1678 <= date[0] <= 2261 for date in dates)


def dates_from(fields: list[Fields], like: Array | None = None) -> Array:
    """Dates on the calendar of `like`. A day that a month lacks there becomes its last."""
    whole = [(*field, *_START_OF_YEAR[len(field) :]) for field in fields]
    if like is None or like.dtype.kind == "M":
        dates = np.array([_nearest_date(datetime.datetime, number) for number in whole], "M8[s]")
        return dates.astype("M8[ns]") if fits_nanoseconds(whole) else dates
    example = like.flat[0]
    names = "year", "month", "day", "hour", "minute", "second"

    def replaced(*numbers: int) -> object:
        return example.replace(**dict(zip(names, numbers, strict=True)), microsecond=0)

    return np.array([_nearest_date(replaced, number) for number in whole], object)


def of_one_type(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Convert all arrays to cftime's dates if any has those, as xarray gives them after 2262."""
    like = next((dates for dates in arrays if dates.dtype.kind == "O" and dates.size), None)
    return tuple(
        dates_from(fields_of(dates), like).reshape(dates.shape)
        if like is not None and dates.dtype.kind == "M"
        else dates
        for dates in arrays
    )


def _nearest_date(make: Callable[..., object], fields: Fields) -> object:
    year, month, day, *time = fields
    try:
        return make(*fields)
    except ValueError:
        if day <= 28:
            raise
        return _nearest_date(make, (year, month, day - 1, *time))


def seconds_since(dates: Array, origin: Array) -> Array:
    """Seconds from the first date of `origin` to each of the dates, on the calendar of `origin`."""
    if dates.dtype.kind != origin.dtype.kind or calendar_of(dates) != calendar_of(origin):
        dates = dates_from(fields_of(dates), origin)
    if dates.dtype.kind == "M":
        steps = dates.astype("M8[ms]") - origin.astype("M8[ms]").flat[0]
        return np.asarray(steps / np.timedelta64(1, "s")).ravel()
    return np.array([(date - origin.flat[0]).total_seconds() for date in dates.flat])


def show_date(fields: Fields) -> str:
    """A date as ISO text, with no time of day if that is midnight."""
    fields = fields[:3] if not any(fields[3:]) and len(fields) == 6 else fields
    return _iso(fields)


def _iso(fields: Fields) -> str:
    rest = (f"{mark}{number:02}" for mark, number in zip("--T::", fields[1:], strict=False))
    return f"{fields[0]:04}{''.join(rest)}"


def show_span(dates: Array) -> str:
    fields = fields_of(dates)
    return " to ".join(dict.fromkeys(map(show_date, (min(fields), max(fields)))))


class TimeAxis(NamedTuple):
    dim: str | None
    """None for a single date, which has no dimension."""
    dates: Array
    name: str
    """The name of the coordinate that has the dates."""
    intervals: Array | None = None
    """Where each step begins and ends, if it is more than an instant."""
    has_lost_bounds: bool = False

    @property
    def warnings(self) -> tuple[str, ...]:
        """A warning if lost bounds could put its steps into the wrong periods."""
        if not self.has_lost_bounds or any(any(date[3:]) for date in fields_of(self.dates)):
            return ()
        return (
            f"{self.name} had bounds, which have been lost, so each step counts at its stamp. If "
            "that is its end, it falls into the next period. Open the files with propagate.open.",
        )

    @property
    def _seconds(self) -> Array:
        assert self.intervals is not None
        return seconds_since(self.intervals, self.dates).reshape(-1, 2)

    @property
    def durations(self) -> Array | None:
        """Each step's length in seconds, if it has intervals."""
        return None if self.intervals is None else np.diff(self._seconds)[:, 0]

    @property
    def has_overlaps(self) -> bool:
        """Whether its steps overlap, as a forecast's accumulations and running means do."""
        if self.intervals is None:
            return False
        starts, ends = np.unique(self._seconds, axis=0).T
        return bool((ends[:-1] - starts[1:] > 1e-3 * (ends - starts)[:-1]).any())

    @property
    def cells(self) -> Array | None:
        """The intervals, unless they overlap. Steps that do are told apart by their dates."""
        return None if self.has_overlaps else self.intervals

    @property
    def middles(self) -> Array:
        """The middles of its cells, or its dates if it has no cells."""
        if (cells := self.cells) is None:
            return self.dates
        return np.asarray(cells[:, 0] + (cells[:, 1] - cells[:, 0]) / 2).reshape(self.dates.shape)


def intervals_of(coord: Coordinate) -> Array | None:
    """A row for each date, of the earlier of its bounds and the later."""
    bounds = coord.bounds
    if bounds is None or not bounds.size or ONLY_SPANS_DATES in coord.attrs:
        return None
    if bounds.dtype.kind == "M" and np.isnat(bounds).any():
        return None
    intervals = np.sort(bounds.reshape(-1, 2), axis=1)
    return intervals if (intervals[:, 0] != intervals[:, 1]).any() else None


def time_axis(frame: Frame) -> TimeAxis | None:
    """A frame's dates, if it has any.

    Of several coordinates of dates, one along a dimension comes before a single date. Among those,
    `valid_time` comes first, and then a dimension's own. The bands' descriptions come last.
    """
    axes = [
        TimeAxis(
            coord.dims[0] if coord.dims else None,
            np.asarray(coord.values),
            name,
            intervals_of(coord),
            coord.bounds is None and LOST_BOUNDS in coord.attrs,
        )
        for name, coord in frame.coords.items()
        if len(coord.dims) <= 1 and is_dates(coord.values) and COLUMN not in coord.attrs
    ]
    ranked = sorted(
        axes, key=lambda axis: (axis.dim is None, axis.name != VALID_TIME, axis.name != axis.dim)
    )
    axis = next(iter(ranked), None) or _dated_bands(frame)
    if axis and axis.dates.dtype.kind == "M" and np.isnat(axis.dates).any():
        raise PropagateError(f"{axis.name} has an entry with no date.")
    return axis


def _dated_bands(frame: Frame) -> TimeAxis | None:
    """Dates as a GeoTIFF output keeps them: `time=2020-06-01` in each band's description."""
    coord = frame.coords.get(DESCRIPTION)
    texts = [] if coord is None else list(map(str, np.ravel(coord.values)))
    band_dates = list(map(date_in_description, texts))
    if coord is None or None in band_dates:
        return None
    dates = dates_from(list(filter(None, band_dates))).reshape(coord.values.shape)
    if len(set(band_dates)) == 1 and len(set(texts)) > 1:  # several quantities of one date
        return TimeAxis(None, dates[:1].reshape(()), DESCRIPTION)
    if len(set(band_dates)) < len(set(texts)):
        return None
    return TimeAxis(coord.dims[0] if coord.dims else None, dates, DESCRIPTION)


def date_in_description(text: str) -> Fields | None:
    """The date in a band's description, if there is exactly one. Periods do not count."""
    words = [
        re.sub(r"^\w*time=", "", word)
        for word in text.split(", ")
        if "time=" in word or word == text
    ]
    dates = {_numbers(match) for match in map(_ISO.fullmatch, words) if match and match[3]}
    return dates.pop() if len(dates) == 1 else None


def without_period(frame: Frame) -> Frame:
    """The frame without the label that says which period was reduced to its one map.

    If the frame has other dates too, that label is a forecast's start or the like, and is kept.
    """

    def is_period(name: str, coord: Coordinate) -> bool:
        if name == DESCRIPTION:
            return PERIOD_WORD.search(str(coord.values)) is not None and not _dated_bands(frame)
        return coord.is_a_period and is_dates(coord.values)

    coords = {
        name: coord
        for name, coord in frame.coords.items()
        if coord.dims or not is_period(name, coord)
    }
    plain = replace(frame, coords=coords)
    return frame if len(coords) == len(frame.coords) or time_axis(plain) else plain


def require_time_axis(frame: Frame, name: str, purpose: str) -> TimeAxis:
    axis = time_axis(frame)
    if axis is None:
        raise PropagateError(
            f"{purpose} needs dates, and {name} has none. Take them from the names of files, with "
            "a pattern such as 'lai_{date:%Y%m%d}.tif'."
        )
    return axis


def require_each_date_once(dates: Array, name: str) -> None:
    seconds = seconds_since(dates, dates)
    values, first, counts = np.unique(seconds, return_index=True, return_counts=True)
    if len(values) < len(seconds):
        twice = show_date(fields_of(dates)[first[counts.argmax()]])
        raise PropagateError(f"{name} has the date {twice} more than once.")


def _numbers(match: re.Match[str]) -> Fields:
    return tuple(int(part) for part in match.groups() if part is not None)


def parse_date(value: object) -> Fields:
    """The fields of a date, as far as it is written: (2020, 6) for 2020-06."""
    text = value.isoformat() if hasattr(value, "isoformat") else str(value).strip()
    match = _ISO.fullmatch(re.sub(r"(\.\d+)?(\+00:00)?$", "", text))
    fields = _numbers(match) if match else ()
    limits = zip(fields, _START_OF_YEAR, _LARGEST, strict=False)
    if not fields or not all(low <= number <= high for number, low, high in limits):
        raise PropagateError(
            f"{text!r} is no date. Write 2020, 2020-06, 2020-06-15 or 2020-06-15T12:00."
        )
    return fields


@dataclass(frozen=True)
class Period:
    """A span of dates. Each end includes all of its year, month or day, or is empty and open."""

    first: Fields
    last: Fields

    @classmethod
    def parse(cls, value: object) -> Period:
        ends = value.split("/") if isinstance(value, str) else value
        ends = (ends.start, ends.stop) if isinstance(ends, slice) else ends
        ends = ends if isinstance(ends, list | tuple) else [ends]
        if len(ends) not in (1, 2):
            raise PropagateError(f"expected FIRST/LAST, such as 2020-06/2020-08, not {value!r}.")
        first, last = (
            () if end is None or str(end) == "" else parse_date(end) for end in (ends[0], ends[-1])
        )
        if first[: len(last)] > last:
            raise PropagateError(f"the period {value!r} is empty; put the earlier date first.")
        return cls(first, last)

    def holds(self, date: Fields) -> bool:
        """Whether a date lies within it. A whole month or day does if any part of it does."""
        return date >= self.first[: len(date)] and date[: len(self.last)] <= self.last

    def choose(self, axis: TimeAxis) -> Array:
        """The positions of the steps whose middles lie within this period.

        A period that is far shorter than the steps chooses the step that it lies in. But a single
        day chooses the steps that are dated on it, if there are any.
        """
        cells, by_date = axis.cells, np.flatnonzero(list(map(self.holds, fields_of(axis.dates))))
        if cells is None:
            return by_date
        if self.first and self.last:
            ends = dates_from([self.first, self.last], cells)
            length = seconds_since(ends, ends)[1] + _FIELD_SECONDS[len(self.last) - 1]
            starts, stops = seconds_since(cells, ends).reshape(-1, 2).T
            if 1.5 * length <= np.median(stops - starts):
                if by_date.size and length <= _FIELD_SECONDS[2]:
                    return by_date
                return np.flatnonzero((starts <= length / 2) & (stops > length / 2))
        return np.flatnonzero(list(map(self.holds, fields_of(axis.middles))))

    def __str__(self) -> str:
        return "/".join(_iso(end) if end else "" for end in (self.first, self.last))


def parse_duration(value: object) -> float:
    """A length of time, such as 16d, in seconds."""
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, np.timedelta64):
        seconds = float(value / np.timedelta64(1, "s"))
    else:
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", str(value).lower())
        seconds = float(match[1]) * _SECONDS.get(match[2], np.nan) if match else np.nan
    if not seconds >= 0:
        raise PropagateError(
            f"expected a time with a unit (s, min, h, d or w), such as 16d, not {value!r}."
        )
    return seconds


def show_duration(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.15g}{unit}"
