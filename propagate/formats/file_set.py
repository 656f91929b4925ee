"""Open a file with the reader that suits it, or the files of a pattern or a list."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.field import Field, Origin
from propagate.formats.identity import Files, Identity, digest
from propagate.formats.signatures import is_store
from propagate.memory import remembered
from propagate.numerics.arrays import Array
from propagate.paths import is_address, is_local, relative_path, split_folder
from propagate.patterns import Match, is_pattern, matches
from propagate.raster.dates import (
    Fields,
    Period,
    TimeAxis,
    calendar_of,
    date_keys,
    dates_from,
    fields_of,
    of_one_type,
    require_each_date_once,
    show_date,
    time_axis,
)
from propagate.raster.frame import DESCRIPTION, Frame
from propagate.raster.pairing import kind_of
from propagate.storage.service import StorageError
from propagate.storage.waiting import Interrupted, concurrently
from propagate.units import is_same


def open_file(spec: FileSpec, direct: bool = True) -> Field:
    """Read the metadata, and no pixels. `direct=False` leaves all tiles to their library."""
    if is_local(spec.path) and not os.path.exists(spec.path):
        raise PropagateError(f"{spec.name}: no such file. Check the path and the working folder.")
    if spec.name.lower().endswith((".las", ".laz")):
        raise PropagateError(
            f"{spec.name} is a point cloud. `propagate grid` makes a raster of it."
        )
    if is_store(spec.path):
        from propagate.formats.cf.reader import open_store

        return open_store(spec, direct)
    from propagate.formats.gdal.reader import open_gdal

    return open_gdal(spec, direct)


def open_for_grid(spec: FileSpec) -> Field:
    """Open a file for its grid or its files alone, whatever may be wrong with its values."""
    return open_file(ignoring_values(spec).for_reading)


def ignoring_values(spec: FileSpec) -> FileSpec:
    """A spec whose keys replace all that the file says of its values, so that none is refused."""
    return replace(spec, scale=1.0, offset=0.0, nodata=(None,), valid=(0, 1), units="1", bits=None)


class Member(NamedTuple):
    """One file of a set, with its dates."""

    field: Field
    time_dim: str | None = None
    """None if the file has one date, or none."""
    entries: tuple[int, ...] = ()
    """Those along that dimension that are wanted."""
    dates: Array | None = None
    """Of those entries, or the one."""
    named_span: Fields | None = None
    """The month or the year, if its name gives no more than that."""
    has_two_dates: bool = False
    """Whether its name and its content disagree. Which one counted is a part of its identity."""
    intervals: Array | None = None
    """Of its dates, if its content gives them."""


def axis_of(members: Sequence[Member]) -> TimeAxis | None:
    """The dates of all the files, one after the other."""
    if not (dates := [member.dates for member in members if member.dates is not None]):
        return None
    spans = [member.intervals for member in members if member.intervals is not None]
    intervals = np.concatenate(of_one_type(spans)) if len(spans) == len(members) else None
    return TimeAxis("time", np.concatenate(of_one_type(dates)), "time", intervals)


@dataclass(frozen=True)
class FileSet:
    """The opened files of a pattern or a list."""

    members: tuple[Member, ...]
    """In order of name."""
    origin: Origin

    @property
    def name(self) -> str:
        return self.origin.spec.name

    @property
    def frames(self) -> list[Frame]:
        return [member.field.frame for member in self.members]


def paths_of(spec: FileSpec) -> list[Match]:
    """The files that a spec's paths and patterns stand for, in order of name."""
    paths = spec.path, *spec.other_paths
    return remembered(paths, lambda: _matching(paths), lambda _: spec.is_many)


def _matching(paths: Sequence[str]) -> list[Match]:
    by_path: dict[str, Match] = {}
    for path in paths:
        for match in matches(path) if is_pattern(path) else [Match(path, None)]:
            by_path[match.path] = match
    return [by_path[path] for path in sorted(by_path)]


def open_file_set(spec: FileSpec, direct: bool = True) -> FileSet:
    member_spec, paths = replace(spec.for_reading, other_paths=()), paths_of(spec)

    @functools.cache
    def opened(match: Match) -> Member:
        return _opened_member(member_spec, match, direct)

    wanted = _worth_opening(paths, spec, opened)
    members = concurrently(opened, wanted) if is_address(spec.path) else list(map(opened, wanted))
    members = _without_dummy_dates(members, wanted)
    _require_alike(members)
    if spec.time is not None:
        members = _within_period(members, spec)
    as_recorded = replace(spec.for_reading, time=spec.time)
    is_by_intervals = spec.time is not None and members[0].intervals is not None
    return FileSet(tuple(members), Origin(as_recorded, _identity(members, spec), is_by_intervals))


def _opened_member(keys: FileSpec, match: Match, direct: bool) -> Member:
    spec = replace(keys, path=match.path)
    return remembered(
        (spec, match.date, direct),
        lambda: _member(open_file(spec, direct), match),
        lambda member: member.field.frame.grid is not None,  # a swath's positions are large
    )


def narrowed(spec: FileSpec, axis: TimeAxis) -> FileSpec:
    """A pattern with its `time` cut to the dates that its `match` needs for those of an axis.

    A result then depends on no other file. With no `match`, it needs those very dates.
    """
    wanted = axis.middles if spec.match else axis.dates
    if not spec.is_many or calendar_of(wanted) != "standard":
        return spec
    on_offer, are_middles = _dates_on_offer(spec)
    known = [date for date in on_offer if spec.time is None or spec.time.holds(date)]
    if not known:
        return spec
    times, ends = dates_from(known), np.array([wanted.min(), wanted.max()], "M8[s]")
    if spec.skip and spec.max_gap is not None:
        ends += np.array([-1, 1]) * np.timedelta64(math.ceil(spec.max_gap), "s")
    before = np.maximum(np.searchsorted(times, ends, "right") - 1, 0)
    after = np.minimum(np.searchsorted(times, ends, "left"), len(known) - 1)
    first, last = before[0], after[1]
    if are_middles:  # the interval that holds a date is one of the two around it
        return replace(spec, time=Period(known[first], known[last]))
    if spec.skip:
        first, last = min(after[0], before[1]), max(after[0], before[1])
    elif spec.match == "previous":
        last = before[1]
    elif spec.match == "nearest":  # a tie keeps both
        back, ahead = ends - times[before], times[after] - ends
        first = after[0] if ahead[0] < back[0] else first
        last = before[1] if back[1] < ahead[1] else last
    return replace(spec, time=Period(known[first], known[last]))


def _dates_on_offer(spec: FileSpec) -> tuple[list[Fields], bool]:
    """In order, and whether they are the middles of intervals.

    Empty if the files have no dates, or another calendar than ours.
    """
    keys, files = replace(spec.for_reading, other_paths=()), paths_of(spec)

    def find() -> tuple[list[Fields], bool]:
        first = _opened_member(keys, files[0], True)
        if first.dates is None or calendar_of(first.dates) != "standard":
            return [], False
        if first.time_dim or first.field.has_valid_times or not files[0].date:
            members = open_file_set(replace(spec, time=None)).members
            if (axis := axis_of(members)) is not None and axis.intervals is not None:
                return ([] if axis.has_overlaps else sorted(set(fields_of(axis.middles)))), True
            return sorted({date for member in members for date in _spans_of(member)} - {()}), False
        return sorted({file.date for file in files if file.date}), False

    return remembered((keys, spec.other_paths, "dates"), find)


def _worth_opening(
    matched: list[Match], spec: FileSpec, opened: Callable[[Match], Member]
) -> list[Match]:
    """Leave out the files whose names put them outside `time=`, unless they have time axes."""
    if (period := spec.time) is None:
        return matched
    outside = [match for match in matched if match.date and not period.holds(match.date)]
    wanted = [match for match in matched if not match.date or period.holds(match.date)]
    earlier = [match for match in outside if match.date and match.date < period.first]
    samples = [*wanted, *sorted(earlier, key=lambda match: match.date or ())[-1:]] or outside[:1]
    for sample in samples:
        try:
            if opened(sample).time_dim or opened(sample).field.has_valid_times:
                return matched
        except (StorageError, Interrupted):
            raise
        except PropagateError:
            continue  # if it is wanted, that is said later
    if not wanted:
        raise _none_in_period(spec, [match.date for match in matched if match.date])
    return wanted


def _member(field: Field, match: Match) -> Member:
    axis = time_axis(field.frame)
    if axis is not None and axis.dim is not None:
        require_each_date_once(axis.dates, field.name)
        if len(set(fields_of(axis.dates))) < len(axis.dates):
            raise PropagateError(
                f"{field.name} has steps within one second, and files are joined by whole seconds."
            )
        return Member(
            field, axis.dim, tuple(range(len(axis.dates))), axis.dates, intervals=axis.intervals
        )
    if match.date is not None and not (axis and field.has_valid_times):
        return _dated_by_name(field, match.date)
    dates = None if axis is None else axis.dates.reshape(1)
    disagrees = match.date is not None and date_keys(dates) != date_keys(dates_from([match.date]))
    return Member(field, dates=dates, has_two_dates=disagrees, intervals=axis and axis.intervals)


def _dated_by_name(field: Field, date: Fields) -> Member:
    frame = field.frame
    single = (dim for dim, size in frame.sizes.items() if size == 1)
    dim = next((dim for dim in single if kind_of(frame, dim) == "time"), None)
    span = date if len(date) < 3 else None
    return Member(
        field, dim, (0,) if dim else (), dates_from([date]), span, has_two_dates=dim is not None
    )


def _without_dummy_dates(members: list[Member], matched: list[Match]) -> list[Member]:
    """Files of one place that all have the same single date get those in their names instead."""
    inner_dates = {tuple(date_keys(member.dates)) for member in members}
    named = [match.date for match in matched if match.date]
    if len(inner_dates) > 1 or len(inner_dates.pop()) > 1 or members[0].field.has_valid_times:
        return members
    places = {member.field.frame.grid for member in members}
    if len(named) < len(members) or len(set(named)) == 1 or len(places) == len(members):
        return members
    return [_dated_by_name(member.field, date) for member, date in zip(members, named, strict=True)]


def _require_alike(members: Sequence[Member]) -> None:
    first = members[0]
    for other in members[1:]:
        names = first.field.name, other.field.name
        units = first.field.units, other.field.units
        if not is_same(*units):
            mine, theirs = (unit or "no unit" for unit in units)
            raise PropagateError(
                f"{names[0]} is in {mine} and {names[1]} in {theirs}. "
                "Files that are joined need one unit; if they do have the same, add units=."
            )
        if first.dates is None or other.dates is None:
            if first.dates is not other.dates:
                dated, undated = names if other.dates is None else names[::-1]
                raise PropagateError(f"{dated} has dates and {undated} has none.")
            continue
        calendars = calendar_of(first.dates), calendar_of(other.dates)
        if calendars[0] != calendars[1]:
            raise PropagateError(
                f"{names[0]} has the calendar {calendars[0]}, and {names[1]} {calendars[1]}."
            )


def warnings_about_quantities(files: FileSet) -> list[str]:
    """Warn if files with one unit are, by their names and labels, still different things."""
    first, *others = (member.field for member in files.members)
    of_first = _labels_of(first)
    for other in others:
        theirs = _labels_of(other)
        for key in sorted(of_first.keys() & theirs.keys()):
            if of_first[key].compared != theirs[key].compared:
                return [
                    f"{first.name} has the {key} {of_first[key].shown}, and {other.name} has "
                    f"{theirs[key].shown}. They were joined as one quantity."
                ]
    return []


class _Label(NamedTuple):
    shown: str
    compared: str


def _labels_of(field: Field) -> dict[str, _Label]:
    """What says which quantity a file holds. A long number in a name is a date, and may differ."""
    names = {"variable": field.variable} if field.variable else {}
    if DESCRIPTION in field.frame.coords and time_axis(field.frame) is None:
        names["bands"] = ", ".join(map(str, np.ravel(field.frame.coords[DESCRIPTION].values)))
    labels = {key: _Label(text, re.sub(r"\d{4}[\d:T_-]*", "", text)) for key, text in names.items()}
    for key, coord in field.frame.coords.items():
        if not coord.dims and coord.binding and coord.values.dtype.kind in "iufU":
            labels[key] = _Label(str(coord.values), str(coord.values))
    return labels


def _spans_of(member: Member) -> list[Fields]:
    return [member.named_span] if member.named_span else date_keys(member.dates)


def _within_period(members: Sequence[Member], spec: FileSpec) -> list[Member]:
    period, axis = spec.time, axis_of(members)
    if axis is None or period is None:
        raise PropagateError(
            f"time= needs dates, and {members[0].field.name} has none. Take them from its name, "
            "with a pattern such as 'lai_{date:%Y%m%d}.tif'."
        )
    spans = list(map(_spans_of, members))
    all_dates, kept = [date for dates in spans for date in dates], []
    is_wanted = np.array(list(map(period.holds, all_dates)))
    if axis.cells is not None:
        is_wanted = np.isin(np.arange(len(all_dates)), period.choose(axis))
    by_member = np.split(is_wanted, np.cumsum(list(map(len, spans)))[:-1])
    for member, wanted in zip(members, map(np.flatnonzero, by_member), strict=True):
        if wanted.size and member.dates is not None:
            entries = tuple(wanted.tolist()) if member.time_dim else ()
            intervals = None if member.intervals is None else member.intervals[wanted]
            kept.append(
                member._replace(entries=entries, dates=member.dates[wanted], intervals=intervals)
            )
    if not kept:
        raise _none_in_period(spec, all_dates)
    return kept


def _none_in_period(spec: FileSpec, dates: Sequence[Fields]) -> PropagateError:
    return PropagateError(
        f"{spec.name} has no date within time={spec.time}. Its dates are from "
        f"{show_date(min(dates))} to {show_date(max(dates))}."
    )


def _identity(members: Sequence[Member], spec: FileSpec) -> Identity:
    """One identity for all the files, so that a recipe stays short however many there are."""
    parts = [identity for member in members for identity in member.field.identities()]
    folder = split_folder(parts[0].path)[0]
    labels = [
        digest([relative_path(part.path, folder), part.labels, part.grid and part.grid.transform])
        for part in parts
    ]
    labels += [digest(date_keys(member.dates)) for member in members if member.has_two_dates]
    return Identity(
        spec.path,
        Files.together([part.files for part in parts]),
        tuple(encoding for part in parts for encoding in part.encodings),
        parts[0].units,
        parts[0].grid,
        tuple(labels),
        members=tuple(parts),
        patterns=tuple(filter(is_pattern, (spec.path, *spec.other_paths))),
    )
