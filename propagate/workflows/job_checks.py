"""What a job asks of the library about its files, before any of its scenes runs.

The pipelines may import only the workflows, so the storage settings are passed on from here.
"""

from __future__ import annotations

import datetime
import math
import os
from collections.abc import Callable, Iterable, Sequence

from propagate.conventions.spec import FileSpec, file_spec, split_keys
from propagate.errors import PropagateError
from propagate.formats.file_set import axis_of, open_file_set, open_for_grid, paths_of
from propagate.formats.target import output_path
from propagate.job.names import as_formula
from propagate.ops.formula.expression import names_used
from propagate.ops.operands import parse_operand
from propagate.paths import PathLike, is_local, locate, real_path
from propagate.raster.dates import Period, dates_from, fields_of
from propagate.storage import lookup
from propagate.storage.settings import StorageOptions, using_storage_options
from propagate.storage.side_files import (
    is_report,
    require_apart,
    require_side_file_replaceable,
    write_side_file,
)
from propagate.workflows.request import Request, input_paths

__all__ = [
    "StorageOptions",
    "dates_in_names",
    "has_all_inputs",
    "narrowed_period",
    "require_operand",
    "reserve_report",
    "using_storage_options",
    "vrt_sources",
]


_FIELDS_OF_A_PERIOD = {"season": 2, "month": 2, "dekad": 3, "week": 3, "day": 3}


def has_all_inputs(request: Request) -> bool:
    return all(map(lookup.exists, input_paths([request])))


def require_operand(text: str, base: str) -> None:
    """Raise if this is not the way to write an operand. Its file need not exist."""
    if (written := as_formula(text, base)) is None:
        parse_operand(text, base)
    else:
        names_used(written.formula, ())
        file_spec(f"={written.formula}", written.keys)


def vrt_sources(path: str) -> list[str]:
    """The files that a VRT draws on, at any depth and with links resolved.

    No other kind of file is opened for this. Each scene guards all the parts of its own inputs.
    """
    return _parts_of(path) if path.lower().endswith(".vrt") else []


def _parts_of(path: str) -> list[str]:
    try:
        identities = open_for_grid(FileSpec(path)).identities() if os.path.exists(path) else []
    except PropagateError:  # the scene itself will say so
        return []
    return [real_path(part) for identity in identities for part in identity.paths]


def reserve_report(
    place: PathLike, job_files: Sequence[str], requests: Iterable[Request], overwrite: bool
) -> Callable[[str], None]:
    """Make sure that a batch's report can go there, and give the function that writes it."""
    path = os.fspath(place) if is_local(os.fspath(place)) else output_path(place)
    require_apart(path, job_files)
    require_side_file_replaceable(path, overwrite)
    if lookup.is_file(path) and not is_report(path):  # rare, and so worth opening every input for
        for file in input_paths(requests):
            require_apart(path, _parts_of(file))
    return lambda text: write_side_file(path, text.encode())


def dates_in_names(operand: str, base: str, by: str | None) -> dict[str, datetime.datetime]:
    """The dates in the names of a pattern's files, as far as its `time` allows.

    Each is under the text that selects it, as in time=2024-05. With `by`, it is moved to where
    its period begins.
    """
    path, keys = split_keys(operand, base)
    spec = file_spec(locate(path, base), keys)
    dates = sorted({match.date for match in paths_of(spec) if match.date})
    if by is not None and dates and len(dates[0]) < _FIELDS_OF_A_PERIOD.get(by, 0):
        axis = axis_of(open_file_set(spec).members)  # a file holds several periods
        dates = sorted({date[:3] for date in fields_of(axis.middles)}) if axis else dates
    wanted = [date for date in dates if spec.time is None or spec.time.holds(date)]
    if not wanted:
        raise PropagateError(f"{spec.name} has no file within time={spec.time}.")
    starts = dates_from(wanted)
    if by is not None:
        from propagate.raster.periods import starts_of

        starts = dates_from(starts_of(starts, by))
    moments = starts.astype("M8[s]").tolist()
    return {
        str(Period(date, ())).rstrip("/"): moment
        for date, moment in zip(wanted, moments, strict=True)
    }


def narrowed_period(period: str, others: Iterable[str]) -> str:
    """The part of a period that lies within all the others."""
    periods = list(map(Period.parse, (period, *others)))
    first = max(each.first for each in periods)
    last = min((each.last for each in periods), key=lambda end: (*end, math.inf))
    return period if len(periods) == 1 or first[: len(last)] > last else str(Period(first, last))
