"""Dates as CF stores them: numbers of a unit since a date.

They get the bits that xarray gives, except that a time zone may lack its sign, as in CF.
"""

from __future__ import annotations

import datetime
import re

import numpy as np

from propagate.numerics.arrays import Array
from propagate.raster.dates import fields_of, fits_nanoseconds, of_one_type, show_date

_UNITS = {
    "days": "D",
    "hours": "h",
    "minutes": "m",
    "seconds": "s",
    "milliseconds": "ms",
    "microseconds": "us",
    "nanoseconds": "ns",
}
"""With NumPy's names for them."""
_GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")
_NO_TIME = np.iinfo(np.int64).min


def as_dates(numbers: Array, is_missing: Array, units: str, calendar: str) -> Array | None:
    """NumPy's dates if it can hold them, and else cftime's. None for the likes of months since."""
    unit, _, since = (part.strip() for part in units.partition(" since "))
    since = re.sub(r"^\d{1,3}(?=-\d\d?-\d\d?\b)", lambda year: year[0].zfill(4), since)
    since = re.sub(r"(:[\d.]+) (\d\d?:\d\d)$", r"\1 +\2", since)  # a time zone with no sign
    is_missing = is_missing | (numbers != numbers) | (numbers == _NO_TIME)
    numbers = np.where(is_missing, 0, numbers).astype("f8" if numbers.dtype.kind == "f" else "i8")
    is_gregorian = calendar.lower() in _GREGORIAN
    code = _UNITS.get(unit.lower().rstrip("s") + "s")
    if is_gregorian and code and (origin := _nanoseconds_at(since)) is not None:
        step = np.array(1, f"m8[{code}]").astype("m8[ns]").item()
        spans = [float(end) * step for end in (numbers.min(initial=0), numbers.max(initial=0))]
        if all(max(abs(span), abs(origin + span)) < 2**63 for span in spans):
            counts = (numbers * np.int64(step)).astype("i8") + origin
            return np.where(is_missing, _NO_TIME, counts).view("M8[ns]")

    import cftime

    try:
        dates = np.asarray(cftime.num2date(numbers, f"{unit} since {since}", calendar))
    except (ValueError, OverflowError, TypeError, KeyError):
        return None
    if not (is_gregorian and fits_nanoseconds(fields_of(dates[~is_missing]))):
        return None if is_missing.any() else dates
    texts = np.reshape([date.isoformat() for date in dates.flat], dates.shape)
    return np.where(is_missing, "NaT", texts).astype("M8[ns]")


def _nanoseconds_at(text: str) -> int | None:
    """A date as nanoseconds since 1970, in UTC. None if the text is no date."""
    from dateutil.parser import parse

    try:
        moment: datetime.datetime = parse(text, default=datetime.datetime(1, 1, 1))
    except (ValueError, OverflowError):
        return None
    since = moment.replace(tzinfo=None) - datetime.datetime(1970, 1, 1)
    since -= moment.utcoffset() or datetime.timedelta()
    finest = re.search(r":\d\d\.\d{6}(\d{1,3})", text)
    nanoseconds = int(finest[1].ljust(3, "0")) if finest else 0
    return since // datetime.timedelta(microseconds=1) * 1000 + nanoseconds


def as_numbers(*arrays: Array) -> tuple[list[Array], dict[str, str]]:
    """Dates or durations as whole numbers of one unit, the largest that fits, and their attributes.

    Dates count from the first of their days, or in nanoseconds from 1970.
    """
    arrays = of_one_type(arrays)
    every = np.concatenate([array.ravel() for array in arrays])
    if every.dtype.kind == "m":
        unit = _largest_unit(every)
        attrs = {"units": unit, "dtype": str(every.dtype)}  # by which xarray knows a duration
        return [array.astype(f"m8[{_UNITS[unit]}]").astype("i8") for array in arrays], attrs
    if every.dtype.kind == "M":
        unit, known = _largest_unit(every), every[~np.isnat(every)]
        # A difference in nanoseconds overflows beyond 292 years.
        first = known.min() if known.size and unit != "nanoseconds" else np.datetime64(0, "D")
        day = first.astype("M8[D]")
        steps = [array.astype(f"M8[{_UNITS[unit]}]") - day for array in arrays]
        attrs = {"units": f"{unit} since {day}", "calendar": "proleptic_gregorian"}
        return [np.asarray(part).astype("i8") for part in steps], attrs
    first = min(every).replace(hour=0, minute=0, second=0, microsecond=0)
    numbers, attrs = as_numbers(*(np.array(array - first, "m8[us]") for array in arrays))
    since = show_date(fields_of(np.array([first]))[0])
    return numbers, {"units": f"{attrs['units']} since {since}", "calendar": first.calendar}


def _largest_unit(times: Array) -> str:
    """The largest unit in which all these dates or durations are whole numbers."""
    known, kind = times[~np.isnat(times)], times.dtype.kind
    return next(
        unit for unit, code in _UNITS.items() if (known.astype(f"{kind}8[{code}]") == known).all()
    )
