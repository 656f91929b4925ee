"""Tables and other text files, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from propagate.errors import PropagateError

MOST_ROWS = 1_000_000
MISSING = ("", "n/a", "#n/a", "n.a.", "<na>", "#value!", "#ref!", "#div/0!", "#name?")
"""What spreadsheets write for a gap."""
MAY_BE_MISSING = ("na", "nan", "nat", "null", "none", "-", "–", "?")
"""What may be a gap, or else a name."""

_MOST_TITLES = 100
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_PLAIN_NUMBERS = re.compile(r"(-?\d++(\.\d++)?(\n|\Z))++")
_WITH_A_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_IN_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-./:])\s?(\d\d?)\2\s?(\d{4}|\d\d)\b")


def read_text(path: str) -> str:
    from charset_normalizer import from_bytes

    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise PropagateError(f"cannot read {path}: {error.strerror}.") from None
    readings = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"])
    text = max(readings, key=lambda reading: reading.encoding == "utf_8", default=None)
    if text is None:
        raise PropagateError(f"{path} is not text. Save it as UTF-8, in Excel as 'CSV UTF-8'.")
    return re.sub("\r\n?", "\n", str(text))


def key_of(heading: str) -> str:
    """A column's name in any letter case and spacing."""
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def is_a_gap(cell: str) -> bool:
    return cell.lower() in MISSING or cell.lower() in MAY_BE_MISSING


@dataclass(frozen=True, eq=False)
class Column:
    """The cells under one heading."""

    heading: str
    cells: list[str]
    table: str
    lines: list[int] | range
    separator: str = ","
    is_beside_commas: bool = False
    """Whether its table has a decimal comma anywhere."""

    def refusal(self, row: int, problem: str) -> PropagateError:
        place = "row" if isinstance(self.lines, range) else "line"
        cell = f"{self.heading} is {self.cells[row] or 'empty'}"
        return PropagateError(f"{self.table}, {place} {self.lines[row]}: {cell}, {problem}")

    def with_points(self) -> list[str]:
        """The cells, with each number spelt as Python does."""
        cells = [cell.replace("−", "-") for cell in self.cells]
        spelt = [row for row, cell in enumerate(cells) if _is_spelt_otherwise(cell)]
        decimal_commas = [cells[row] for row in spelt if re.search(r",\d+$", cells[row])]
        has_commas = any(
            self.separator == ";" or not re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+", cell)
            for cell in decimal_commas
        )
        is_unclear = self.is_beside_commas and not has_commas
        dotted = [row for row, cell in enumerate(cells) if "." in cell] if is_unclear else []
        if dotted and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", cells[row]) for row in dotted):
            raise self.refusal(
                dotted[0],
                "which beside decimal commas may be in thousands. Take out the point, "
                "or make it a comma.",
            )
        for row in spelt:
            cell = re.sub(r"['’\s]", "", cells[row])
            if re.fullmatch(r"[+-]?\d+,\d{3}", cell) and not has_commas:
                raise self.refusal(
                    row, "which may have a decimal comma or be in thousands. Write it with a point."
                )
            is_comma = cell.count(",") == 1 and cell.rfind(",") > cell.rfind(".")
            if is_comma or cell.count(".") > 1 or (has_commas and "," not in cell):
                cells[row] = cell.replace(".", "").replace(",", ".")
            else:
                cells[row] = cell.replace(",", "")
        return cells

    def first_that_is_no_number(self) -> int | None:
        for row, cell in enumerate(self.cells):
            cell = cell.replace("−", "-")
            if not (_NUMBER.fullmatch(cell) or is_a_gap(cell) or _is_spelt_otherwise(cell)):
                return row
        return None

    def numbers(self) -> list[float]:
        """With NaN for a gap."""
        are_plain = all(self.cells) and _PLAIN_NUMBERS.fullmatch("\n".join(self.cells))
        if are_plain and not self.is_beside_commas:
            return list(map(float, self.cells))
        if (row := self.first_that_is_no_number()) is not None:
            raise self.refusal(row, "which is no number.")
        return [math.nan if is_a_gap(cell) else float(cell) for cell in self.with_points()]

    def dates(self) -> list[datetime.datetime | None]:
        """In UTC, with None for a gap."""
        is_day_first, parsed = self._is_day_first(), {}
        for row, cell in enumerate(self.cells):
            try:
                if cell not in parsed:
                    parsed[cell] = None if is_a_gap(cell) else _date(cell, is_day_first)
            except (ValueError, OverflowError):
                raise self.refusal(
                    row, "which is no date. Write 2021-06-15 or 2021-06-15T12:00."
                ) from None
        return [parsed[cell] for cell in self.cells]

    def _is_day_first(self) -> bool:
        """With dots it always is. Otherwise some date of the column must show the order."""
        orders, doubtful = set(), None
        for row, cell in enumerate(self.cells):
            if date := _DAY_AND_MONTH.match(cell):
                first, second = int(date[1]), int(date[3])
                if first > 12 or second > 12 or date[2] == ".":
                    orders.add(second <= 12)
                elif first != second and doubtful is None:
                    doubtful = row
        if doubtful is not None and len(orders) != 1:
            raise self.refusal(
                doubtful, "where day and month may be in either order. Write dates as 2021-06-15."
            )
        return False not in orders


def _is_spelt_otherwise(cell: str) -> bool:
    return bool(_WITH_A_COMMA.fullmatch(cell) or _IN_THOUSANDS.fullmatch(cell))


def _date(text: str, is_day_first: bool) -> datetime.datetime:
    text = re.sub(r"(?i)(UTC|GMT)\s*(?=[+-])", "", text)  # dateutil takes UTC+2 for the west
    text = re.sub(r"^(\d{8})(\d{4}|\d{6})$", r"\1T\2", text)  # as flux towers write it
    text, days = re.subn(r"(?<=[T ])24:00(?![:.\d]*[1-9])", "00:00", text)  # a day's end
    try:
        date = datetime.datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        if numbers := _DAY_AND_MONTH.match(text):
            text = "/".join(numbers.group(1, 3, 4)) + text[numbers.end() :]
        unstated = datetime.datetime(1, 1, 1)
        date = parser.parse(
            text, default=unstated, dayfirst=is_day_first and bool(numbers), tzinfos=_zone
        )
        if date.year == unstated.year or _NUMBER.fullmatch(text):
            raise ValueError(text) from None
    date += datetime.timedelta(days)
    return date.astimezone(datetime.UTC).replace(tzinfo=None) if date.tzinfo else date


def _zone(name: str | None, seconds: int | None) -> int | None:
    """A name alone, such as CST, may stand for several zones."""
    if name and seconds is None:
        raise ValueError(name)
    return seconds


def parse_table(text: str, name: str, is_header: Callable[[list[str]], bool]) -> list[Column]:
    """The columns under the first row for whose keys `is_header` holds, or else under the first."""
    if text.count("\n") > MOST_ROWS + _MOST_TITLES:
        raise PropagateError(f"{name} has more than {MOST_ROWS:,} rows. Split it.")
    stated = re.match(r"\s*sep=(.)\n", text, re.IGNORECASE)
    text = "\n" * stated[0].count("\n") + text[stated.end() :] if stated else text
    candidates = []
    for separator in stated[1] if stated else ",;\t":
        first_rows = list(itertools.islice(_rows(text, name, separator), _MOST_TITLES))
        headers = [(line, row) for line, row in first_rows if is_header(list(map(key_of, row)))]
        line, row = (headers or first_rows or [(0, [])])[0]
        candidates.append(((bool(headers), len(row)), separator, line, row))
    _, separator, start, header = max(candidates, key=lambda candidate: candidate[0])
    below = [(line, row) for line, row in _rows(text, name, separator) if line > start]
    if not below:
        raise PropagateError(f"{name} has no rows. It needs a header, and then a line for each.")
    for line, row in below if is_header(list(map(key_of, header))) else ():
        if any(row[len(header) :]):
            raise PropagateError(
                f"{name}, line {line}: there are more values than columns. "
                f"Quote a value that has {separator!r} in it, and write decimals with a point."
            )
    lines = [line for line, _ in below]
    has_commas = separator != "," and any(
        _WITH_A_COMMA.fullmatch(cell) for _, row in below for cell in row
    )

    def column(k: int, heading: str) -> Column:
        cells = [row[k] if k < len(row) else "" for _, row in below]
        return Column(heading, cells, name, lines, separator, has_commas)

    return [
        column(k, heading)
        for k, heading in enumerate(header)
        if heading  # one with none holds the numbers of the rows, if anything
    ]


def _rows(text: str, name: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not blank, up to its last value."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if "".join(cells).strip(",;"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise PropagateError(f"cannot read {name} as a table: {error}.") from None
