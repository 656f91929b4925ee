"""Write results as the columns of a CSV or a Parquet file."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from propagate.errors import PropagateError, optional_module
from propagate.formats.table import coefficients
from propagate.formats.table.layout import Rows, as_text, as_texts, unused
from propagate.formats.table.reader import FORMAT, METADATA_KEY, sidecar_of
from propagate.formats.variable import Contents, Tags, as_builtin
from propagate.numerics.arrays import Array
from propagate.raster.dates import is_dates
from propagate.raster.indexing import Window

_ROWS_AT_A_TIME = 2**15
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')


def rows_of(contents: Contents, file_format: str) -> Rows:
    """Raises if these results cannot be a table."""
    if file_format == "Parquet":
        optional_module("pyarrow.parquet", "parquet", "writing Parquet")
    first, *others = contents.variables
    if file_format == "JSON":
        coefficients.names_of(contents.variables)
        return Rows.of(first.frame)
    for other in others:
        if other.frame.dims != first.frame.dims:
            raise PropagateError(
                f"{first.name} and {other.name} have other dimensions, and so cannot be columns of "
                "one table. Save them apart."
            )
    return Rows.of(first.frame, contents.companions and contents.companions.variables)


class TableWriter:
    """A `Writer`. It holds all the values, since they come in any order."""

    def __init__(self, path: str, contents: Contents, file_format: str) -> None:
        self._path, self._contents, self._format = path, contents, file_format
        self._rows = rows_of(contents, file_format)
        self._arrays = [np.empty(x.frame.shape, x.dtype) for x in contents.variables]
        self._missing = sum(array.size for array in self._arrays)
        self.encoders = [partial(_copied, number) for number in range(len(self._arrays))]

    def write(self, payload: tuple[int, Window, Array]) -> None:
        number, window, values = payload
        self._arrays[number][window] = values
        self._missing -= values.size

    def finish(self, tags: Sequence[Tags]) -> None:
        if self._missing:
            raise OSError(f"{self._missing} of its values never arrived")
        columns, described = dict[str, Array](), {}
        for variable, array, its_tags in zip(
            self._contents.variables, self._arrays, tags, strict=True
        ):
            heading = unused(variable.name, {**self._rows.labels, **columns})
            columns[heading] = array if self._format == "JSON" else self._rows.as_column(array)
            texts = {key: getattr(variable, key) for key in ("long_name", "units", "cell_methods")}
            attrs = {key: as_builtin(value) for key, value in variable.attrs.items()}
            described[heading] = (
                texts | attrs | {key: json.loads(text) for key, text in its_tags.items()}
            )
        attrs = {key: as_builtin(value) for key, value in self._contents.attrs.items()}
        document = {"format": FORMAT, "attrs": attrs, "columns": described}
        if self._format == "JSON":
            of_fit = coefficients.as_document(self._contents.variables, self._arrays)
            with open(self._path, "w", encoding="utf-8") as file:
                json.dump(of_fit | document | of_fit, file, indent=1)
            return
        metadata = json.dumps(document, indent=1)
        (self._write_csv if self._format == "CSV" else self._write_parquet)(columns, metadata)

    def _write_csv(self, columns: Mapping[str, Array], metadata: str) -> None:
        rows = self._rows
        labels = []
        for dim, alike in itertools.groupby(rows.labels.values(), lambda label: label.dim):
            cells = zip(*(map(_quoted, as_texts(label.values)) for label in alike), strict=True)
            labels.append((dim, np.array(list(map(",".join, cells)), object)))
        with open(self._path, "w", encoding="utf-8", newline="") as file:
            file.write(",".join(_quoted(as_text(name)) for name in (*rows.labels, *columns)) + "\n")
            for start in range(0, math.prod(rows.frame.shape), _ROWS_AT_A_TIME):
                entries = rows.entries(start, stop := start + _ROWS_AT_A_TIME)
                parts: list[Any] = [texts[entries[dim]].tolist() for dim, texts in labels]
                parts += [as_texts(values[start:stop]) for values in columns.values()]
                file.write(
                    "\n".join(x or '""' for x in map(",".join, zip(*parts, strict=True))) + "\n"
                )
        with open(sidecar_of(self._path), "w", encoding="utf-8") as file:
            file.write(metadata + "\n")

    def _write_parquet(self, columns: Mapping[str, Array], metadata: str) -> None:
        import pyarrow.parquet

        rows, arrays = self._rows, {}
        entries = rows.entries(0, math.prod(rows.frame.shape))
        for heading, (dim, values) in rows.labels.items():
            if values.dtype.kind == "O" and is_dates(values):  # Parquet has only our calendar
                values = np.array(as_texts(values))
            arrays[heading] = _as_arrow(values).take(entries[dim])
        arrays |= {heading: _as_arrow(values) for heading, values in columns.items()}
        table = pyarrow.table(arrays, metadata={METADATA_KEY: metadata})
        with open(self._path, "wb") as file:
            pyarrow.parquet.write_table(table, file)

    def close(self) -> None:
        pass


def _quoted(text: str) -> str:
    """Also for a semicolon or a tab, at which some spreadsheets would begin a new cell."""
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _as_arrow(values: Array) -> Any:
    """With null for NaN."""
    import pyarrow

    return pyarrow.array(values, mask=values != values)


def _copied(number: int, array: Array, window: Window) -> tuple[int, Window, Array]:
    return number, window, np.array(array)
