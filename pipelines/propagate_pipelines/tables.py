"""Text files as editors and spreadsheets save them."""

import csv
import io
import itertools
import re

from charset_normalizer import from_bytes

from propagate.errors import PropagateError
from propagate.paths import is_address

_MISSING = ("n/a", "#n/a", "n.a.", "<na>", "#value!", "#ref!", "#div/0!", "#name?")
"""What spreadsheets write for a gap."""
MAY_BE_MISSING = ("na", "nan", "null", "none", "-", "–", "?")
"""What may be a gap, or else part of a file's name."""


def read_text(path: str) -> str:
    if is_address(path):
        raise PropagateError(f"{path} is remote. A job file and its table must be local files.")
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise PropagateError(f"cannot read {path}: {error.strerror}.") from None
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise PropagateError(f"{path} is not text. Save it as UTF-8, in Excel as 'CSV UTF-8'.")
    return re.sub("\r\n?", "\n", str(text))


def read_table(path: str, columns: set[str]) -> list[dict[str, str]]:
    """These columns of each row of a CSV file. Their names are matched in lower case."""
    rows, separator = _read_rows(path)
    if len(rows) < 2:
        raise PropagateError(f"{path} has no scenes. It needs a header, and then a row for each.")

    header = [re.sub(r"[\s-]+", "_", name.lower()) for name in rows[0][1]]
    for name in sorted(columns):
        if header.count(name) != 1:
            raise PropagateError(
                f"{path} needs exactly one column {name!r}, for the placeholder {{{name}}}. "
                f"Its first row, which must be the header, has: {', '.join(filter(None, header))}."
            )
    scenes = []
    for line, row in rows[1:]:
        if any(cell and not name for name, cell in itertools.zip_longest(header, row)):
            raise PropagateError(
                f"{path}, line {line}: there are more values than columns. "
                f"Quote a value that has {separator!r} in it, and write decimals with a point."
            )
        cells = dict(zip(header, row, strict=False))
        _require_values(cells, columns, f"{path}, line {line}")
        scenes.append({name: cells[name] for name in header if name in columns})
    return scenes


def _read_rows(path: str) -> tuple[list[tuple[int, list[str]]], str]:
    """The line number and the cells of each row that is not blank, and the separator."""
    whole = read_text(path)
    text = re.sub(r"\A(?:[\s,;]*\n)+", "", whole)
    if stated := re.match(r"sep=(.)\n", text, re.IGNORECASE):
        separator, text = stated[1], text[stated.end() :]
    else:
        first_line = re.sub('"[^"]*"', "", text.partition("\n")[0])
        separator = max(",;\t", key=first_line.count)
    skipped = whole.count("\n") - text.count("\n")
    try:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise PropagateError(f"cannot read {path} as a table: {error}.") from None
    return [(line, row) for line, row in rows if any(row)], separator


def _require_values(cells: dict[str, str], columns: set[str], where: str) -> None:
    if empty := sorted(name for name in columns if not cells.get(name)):
        raise PropagateError(f"{where}: {empty[0]} is empty.")
    if gaps := sorted(name for name in columns if cells[name].lower() in _MISSING):
        raise PropagateError(f"{where}: {gaps[0]} is {cells[gaps[0]]}, and so has no value.")
    for name in columns:
        if re.fullmatch(r"[+-]?\d+,\d+", cells[name]):
            raise PropagateError(
                f"{where}: {cells[name]} seems to have a decimal comma. Write it with a point."
            )
