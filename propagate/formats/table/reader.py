"""Read back a table of ours: the metadata of its results, and its columns."""

from __future__ import annotations

import csv
import json
import math
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from propagate.errors import PropagateError, optional_module
from propagate.formats.polygons import on_this_disk
from propagate.formats.table.coefficients import read_quantity
from propagate.formats.table.layout import Rows, as_text, as_texts
from propagate.numerics.arrays import Array
from propagate.paths import display_name, with_suffix
from propagate.raster.frame import Frame
from propagate.storage import lookup

FORMAT = 1
METADATA_KEY = b"propagate"


def sidecar_of(path: str) -> str:
    """Where a CSV file's metadata is."""
    return with_suffix(path, ".json")


@contextmanager
def _reading(path: str) -> Iterator[str]:
    try:
        with on_this_disk(path) as (local, _):
            yield local
    except (OSError, ValueError, LookupError, TypeError, StopIteration, csv.Error) as error:
        raise PropagateError(
            f"{display_name(path)} is not as propagate wrote it: {error}"
        ) from None


def read_metadata(path: str, file_format: str) -> dict[str, dict[str, Any]]:
    """For each column of results, its attributes. Empty if the table is not ours."""
    source = sidecar_of(path) if file_format == "CSV" else path
    if source != path and lookup.exists(path) and not lookup.exists(source):
        return {}
    with _reading(source if lookup.exists(path) else path) as local, open(local, "rb") as file:
        if file_format != "Parquet":
            document = json.load(file)
            if file_format == "JSON" and "standard_errors" not in document:
                return {}
        elif text := (_parquet().read_schema(file).metadata or {}).get(METADATA_KEY):
            document = json.loads(text)
        else:
            return {}
        if document["format"] > FORMAT:
            raise PropagateError(f"{display_name(path)} has a later format. Upgrade propagate.")
        return {heading: dict(attrs) for heading, attrs in document["columns"].items()}


def read_result(path: str, file_format: str, heading: str, frame: Frame) -> Array:
    """One column of results, on the frame's dimensions. Raises if its rows are other ones."""
    rows, name = Rows.of(frame), display_name(path)
    with _reading(path) as local:
        if file_format == "JSON":
            return read_quantity(local, heading).reshape(frame.shape)
        values, columns = (_read_csv if file_format == "CSV" else _read_parquet)(local, heading)
    if len(values) != (count := math.prod(frame.shape)):
        raise PropagateError(f"{name} has {len(values):,} rows, and its recipe gives {count:,}.")
    entries = rows.entries(0, count)
    for label, (dim, labels) in rows.labels.items():
        expected = np.array(as_texts(labels), object)[entries[dim]]
        if not np.array_equal(columns.get(as_text(label), ()), expected):
            raise PropagateError(
                f"{name} is not labelled as it was saved: its column {label} is not that of its "
                "inputs."
            )
    return rows.as_array(values)


def _read_parquet(path: str, heading: str) -> tuple[Array, dict[str, Array]]:
    with open(path, "rb") as file:
        table = _parquet().read_table(file)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    values = columns.pop(heading).astype(float)
    return values, {as_text(name): np.array(as_texts(x), object) for name, x in columns.items()}


def _read_csv(path: str, heading: str) -> tuple[Array, dict[str, Array]]:
    """One column as numbers, and all as texts."""
    with open(path, encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        header, distinct = next(rows), dict[str, str]()
        place, values = header.index(as_text(heading)), array("d")
        columns = [list[str]() for _ in header]
        for row in rows:
            values.append(float(row[place] or "nan"))
            for cells, cell in zip(columns, row, strict=True):
                cells.append(distinct.setdefault(cell, cell))
    return np.array(values), {k: np.array(x, object) for k, x in zip(header, columns, strict=True)}


def _parquet() -> Any:
    return optional_module("pyarrow.parquet", "parquet", "reading Parquet")
