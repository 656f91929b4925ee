"""Open the files of a pattern or a list, and check that they belong together."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.paths import relative_path
from propagate.patterns import Match, is_pattern, matches
from propagate.raster.array import Array
from propagate.raster.dates import (
    Fields,
    calendar_of,
    dates_from,
    fields_of,
    require_each_date_once,
    show_date,
    time_axis,
)
from propagate.sources.field import Field, Origin
from propagate.sources.files import open_file
from propagate.sources.identity import Files, Identity, digest
from propagate.sources.signatures import is_store
from propagate.sources.spec import FileSpec
from propagate.units import find, normal_form, ratio


class Member(NamedTuple):
    field: Field
    time_dim: str | None = None
    """None if the file has one date, or none."""
    entries: tuple[int, ...] = ()
    """Those along that dimension that are wanted."""
    dates: Array | None = None
    """Of those entries, or the one."""


@dataclass(frozen=True)
class FileSet:
    members: tuple[Member, ...]
    """In order of name."""
    origin: Origin

    @property
    def name(self) -> str:
        return self.origin.spec.name


def paths_of(spec: FileSpec) -> list[Match]:
    """Without the files whose names put them outside `time`. A store may hold other dates too."""
    found: dict[str, Match] = {}
    for path in (spec.path, *spec.other_paths):
        found |= {
            one.path: one for one in (matches(path) if is_pattern(path) else [Match(path, None)])
        }
    period = spec.time
    wanted = [
        one
        for _, one in sorted(found.items())
        if not (period and one.date) or period.holds(one.date) or is_store(one.path)
    ]
    if not wanted:
        raise _none_in_period(spec, [one.date for one in found.values() if one.date])
    return wanted


def open_file_set(spec: FileSpec, direct: bool = True) -> FileSet:
    own = replace(spec.for_reading, other_paths=())
    members = [
        _member(open_file(replace(own, path=one.path), direct), one) for one in paths_of(spec)
    ]
    _require_alike(members)
    if spec.time is not None:
        members = _within_period(members, spec)
    as_recorded = replace(spec.for_reading, time=spec.time)
    return FileSet(tuple(members), Origin(as_recorded, _identity(members, spec)))


def _member(field: Field, match: Match) -> Member:
    axis = time_axis(field.frame)
    if axis is not None and axis.dim is not None:
        require_each_date_once(axis.dates, field.name)
        return Member(field, axis.dim, tuple(range(len(axis.dates))), axis.dates)
    if match.date is not None:
        return Member(field, dates=dates_from([match.date]))
    return Member(field, dates=None if axis is None else axis.dates.reshape(1))


def _require_alike(members: Sequence[Member]) -> None:
    first = members[0]
    for other in members[1:]:
        names = first.field.name, other.field.name
        units = first.field.units, other.field.units
        if not _is_one_unit(*units):
            mine, theirs = (one or "no unit" for one in units)
            raise PropagateError(
                f"{names[0]} is in {mine} and {names[1]} in {theirs}. "
                "Files that are joined need one unit; if they do have the same, add units=."
            )
        if first.dates is None or other.dates is None:
            if first.dates is not other.dates:
                dated, undated = names if other.dates is None else names[::-1]
                raise PropagateError(f"{dated} has dates and {undated} has none.")
        elif (calendars := tuple(map(calendar_of, (first.dates, other.dates))))[0] != calendars[1]:
            raise PropagateError(
                f"{names[0]} has the calendar {calendars[0]}, and {names[1]} {calendars[1]}."
            )


def _is_one_unit(first: str | None, second: str | None) -> bool:
    if first is None or second is None or first == second:
        return first == second
    is_a_temperature = ratio(first, "K") is not None  # whose scales differ by an offset too
    if is_a_temperature:
        return find(first, "temperature") == find(second, "temperature")
    return normal_form(first) == normal_form(second) or ratio(first, second) == 1


def _within_period(members: Sequence[Member], spec: FileSpec) -> list[Member]:
    kept, all_dates = [], []
    for member in members:
        if member.dates is None or spec.time is None:
            raise PropagateError(
                f"time= needs dates, and {member.field.name} has none. Take them from its name, "
                "with a pattern such as 'lai_{date:%Y%m%d}.tif'."
            )
        fields = fields_of(member.dates)
        all_dates += fields
        wanted = np.flatnonzero(list(map(spec.time.holds, fields)))
        if wanted.size:
            entries = tuple(wanted.tolist()) if member.time_dim else ()
            kept.append(member._replace(entries=entries, dates=member.dates[wanted]))
    if not kept:
        raise _none_in_period(spec, all_dates)
    return kept


def _none_in_period(spec: FileSpec, dates: Sequence[Fields]) -> PropagateError:
    return PropagateError(
        f"{spec.name} has no date within time={spec.time}. Its dates are from "
        f"{show_date(min(dates))} to {show_date(max(dates))}."
    )


def _identity(members: Sequence[Member], spec: FileSpec) -> Identity:
    """One for all, so that a recipe stays short however many files there are."""
    parts = [one for member in members for one in member.field.identities()]
    folder = os.path.dirname(parts[0].path)
    labels = [
        digest([relative_path(one.path, folder), one.labels, one.grid and one.grid.transform])
        for one in parts
    ]
    return Identity(
        spec.path,
        Files.together([one.files for one in parts]),
        tuple(encoding for one in parts for encoding in one.encodings),
        parts[0].units,
        parts[0].grid,
        tuple(labels),
        members=tuple(parts),
        patterns=tuple(filter(is_pattern, (spec.path, *spec.other_paths))),
    )
