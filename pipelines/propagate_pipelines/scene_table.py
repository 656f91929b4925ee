"""The table that gives a job's placeholders their values, with a row for each scene."""

import re

from propagate.errors import PropagateError
from propagate.paths import is_address
from propagate.tables import MISSING, Column, key_of, parse_table, read_text
from propagate_pipelines.placeholders import Fills, names_in

_TIME_KEY = re.compile(r",\s*time\s*=[^,]*")


def read_local_text(path: str) -> str:
    if is_address(path):
        raise PropagateError(f"{path} is remote. A job file and its table must be local files.")
    return read_text(path)


def read_scenes(path: str, texts: list[str]) -> list[Fills]:
    """For each row, the values of the placeholders in a job's texts."""
    wanted = names_in(texts)
    columns = parse_table(read_local_text(path), path, wanted.issubset)
    keys = [key_of(column.heading) for column in columns]
    for name in sorted(wanted):
        if keys.count(name) != 1:
            raise PropagateError(
                f"{path} needs exactly one column {name!r}, for the placeholder {{{name}}}. "
                f"Its header has: {', '.join(keys)}."
            )
    dates = names_in([key for text in texts for key in _TIME_KEY.findall(text)])
    values = {
        key: _values_of(column, key in dates)
        for key, column in zip(keys, columns, strict=True)
        if key in wanted
    }
    rows = range(len(columns[0].cells))
    return [{key: cells[row] for key, cells in values.items()} for row in rows]


def _values_of(column: Column, is_a_date: bool) -> list[str]:
    """A column's cells, with decimal points, and with dates in a form that `time=` takes."""
    for row, cell in enumerate(column.cells):
        if cell.lower() in MISSING:
            raise column.refusal(row, "and so has no value.")
    if is_a_date and not all(
        re.fullmatch(r"(\d{4}(-[-\dT :]+Z?)?/?){1,2}|\d\d?", cell) for cell in column.cells
    ):
        return [
            date.isoformat().removesuffix("T00:00:00") if date else "" for date in column.dates()
        ]
    is_numeric = column.first_that_is_no_number() is None
    return column.with_points() if is_numeric else column.cells
