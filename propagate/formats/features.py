"""Rows with attributes and perhaps a shape each: from a vector file, a CSV file or a DataFrame."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from propagate.errors import PropagateError, optional_module, unknown
from propagate.formats.identity import Identity
from propagate.formats.polygons import (
    crs_of_geojson,
    is_geojson,
    on_this_disk,
    read_json,
    read_layer,
)
from propagate.numerics.arrays import Array
from propagate.paths import display_name, locate, split_query
from propagate.raster.crs import parse_crs
from propagate.tables import MOST_ROWS, Column, key_of, parse_table, read_text

MOST_VERTICES = 10_000_000
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_KEY = re.compile(r",\s*(\w+)\s*=")


@dataclass(frozen=True, eq=False)
class Features:
    name: str
    columns: Mapping[str, Array | Column]
    """By their headings. Those of a CSV file are still text."""
    shapes: Array | None = None
    """Of shapely's kind, with None for a row that has none."""
    crs: str | None = None
    keys: Mapping[str, str] = field(default_factory=dict)
    """What the user wrote after its path."""
    identity: Identity | None = None

    def __post_init__(self) -> None:
        if self.shapes is None:
            return
        import shapely

        if len(self.shapes) > MOST_ROWS:
            raise PropagateError(f"{self.name} has more than {MOST_ROWS:,} features. Split it.")
        if shapely.get_num_coordinates(self.shapes).sum() > MOST_VERTICES:
            raise PropagateError(
                f"{self.name} has more than {MOST_VERTICES:,} vertices. Simplify it or split it."
            )

    def heading_for(self, key: str, usual: Sequence[str] = ()) -> str | None:
        """The heading of the column that the user's key names, or else the first `usual` one."""
        if (asked := self.keys.get(key)) in self.columns:
            return asked
        for name in [key_of(asked)] if asked else usual:
            for heading in self.columns:
                if name in (key_of(heading), without_unit(key_of(heading))):
                    return heading
        if asked:
            raise PropagateError(f"{self.name}: {unknown('column', asked, self.columns)}")
        return None


def without_unit(key: str) -> str:
    """A column's key without the unit and prefix of "site_latitude(degrees)" and the like."""
    return re.sub(r"^(site|station)_|_*[(\[](deg|°|utc|m\b|dd|hh|yy).*", "", key)


def path_and_keys(text: str | os.PathLike[str], base: str) -> tuple[str, dict[str, str]]:
    """The parts of `fields.gpkg,id=name`."""
    path, *parts = _KEY.split(os.fsdecode(text))
    keys = zip(parts[::2], parts[1::2], strict=True)
    return locate(path.strip(), base), {key.lower(): value.strip() for key, value in keys}


def open_features(
    table: Any,
    base: str,
    option: str,
    known_keys: Sequence[str],
    is_header: Callable[[Mapping[str, str], list[str]], bool] | None = None,
) -> Features:
    """A file with its keys, GeoJSON as a dict, or a DataFrame or GeoDataFrame.

    `is_header` tells by the keys whether a CSV row is the header. Without it, rows need shapes.
    """
    if not isinstance(table, str | os.PathLike):
        return _in_memory(table, f"`{option}`", needs_ids=is_header is None)
    path, keys = path_and_keys(table, base)
    name = display_name(path)
    if unknown_keys := keys.keys() - set(known_keys):
        raise PropagateError(f"{name}: {unknown('key', min(unknown_keys), known_keys)}")
    with on_this_disk(path, with_attributes=True) as (local, files):
        if is_header and split_query(path)[0].lower().endswith(_TEXT_SUFFIXES):
            columns = parse_table(read_text(local), name, lambda row: is_header(keys, row))
            features = Features(name, _by_heading(columns))
        elif is_geojson(path) and "layer" not in keys:
            features = _of_geojson(read_json(local, name), name)
        else:
            shapes, attributes, crs = read_layer(local, name, keys.get("layer"), True)
            typed = {heading: _typed(values) for heading, values in attributes.items()}
            features = Features(name, typed, shapes, parse_crs(crs))
    return replace(features, keys=keys, identity=Identity(path, files, (), None, None))


def _by_heading(columns: Sequence[Column]) -> dict[str, Column]:
    by_heading: dict[str, Column] = {}
    for column in columns:
        if by_heading.setdefault(column.heading, column) is not column:
            raise PropagateError(f"{column.table} has two columns {column.heading}. Rename one.")
    return by_heading


def _in_memory(table: Any, name: str, needs_ids: bool) -> Features:
    """The features of a DataFrame, a GeoSeries or a dict of GeoJSON.

    An index becomes the ids, unless it only counts the rows, or holds the times of points.
    """
    if hasattr(table, "to_frame"):
        table = table.to_frame("geometry")
    if not hasattr(table, "columns"):
        return _of_geojson(getattr(table, "__geo_interface__", table), name)
    keys, geometry = {}, getattr(table, "active_geometry_name", None)
    if table.index.nlevels > 1:
        ids = [" ".join(map(str, levels)) for levels in table.index]
        table = table.reset_index().set_axis(ids) if needs_ids else table.reset_index()
    index = table.index
    if index.name or not np.array_equal(index, range(len(index))):
        is_dated = index.dtype.kind == "M" and not needs_ids
        usual = "time" if is_dated else "id"
        heading = str(index.name or ("index" if usual in table.columns else usual))
        keys = {} if is_dated else {"id": heading}
        table = table.rename_axis(heading).reset_index(drop=heading in table.columns)
    columns = {
        str(heading): _typed(
            (column.dt.tz_convert(None) if getattr(column.dtype, "tz", None) else column).to_numpy()
        )
        for heading, column in table.items()
        if heading != geometry
    }
    if geometry is None:
        return Features(name, columns, keys=keys)
    if table.crs is None:
        raise PropagateError(f"{name} has no CRS. Give it one with set_crs.")
    return Features(name, columns, np.array(table.geometry.array), parse_crs(table.crs), keys)


def _of_geojson(document: Any, name: str) -> Features:
    shapely = optional_module("shapely", "vector", f"reading {name}")
    try:
        items = document["features"] if document["type"] == "FeatureCollection" else [document]
        geometries = [item["geometry"] if item["type"] == "Feature" else item for item in items]
        rows = [
            ({"id": item["id"]} if "id" in item else {}) | (item.get("properties") or {})
            for item in items
        ]
        shapes = np.array([x and shapely.geometry.shape(x) for x in geometries], object)
        crs = crs_of_geojson(document, name, shapely.get_coordinates(shapes))
    except (LookupError, TypeError, ValueError, AttributeError, shapely.errors.ShapelyError):
        raise PropagateError(f"{name} is not valid GeoJSON.") from None
    headings = dict.fromkeys(heading for row in rows for heading in row)
    columns = {
        heading: _typed(np.fromiter((row.get(heading) for row in rows), object))
        for heading in headings
    }
    return Features(name, columns, shapes, crs)


def _typed(values: Array) -> Array:
    """Python's objects as integers, as floats with NaN for a gap, or else as texts.

    Integers that floats would round, such as the ids of S2 cells, become texts.
    """
    if values.dtype.kind != "O":
        return values
    items = [None if str(item) in ("nan", "<NA>", "NaT") else item for item in values.tolist()]
    kinds = set(map(type, items))
    if kinds == {int} and max(map(abs, values)) < 2**63:
        return values.astype(np.int64)
    fits_floats = all(abs(item) <= 2**53 for item in items if isinstance(item, int))
    if kinds <= {int, float, type(None)} and fits_floats:
        return np.array(items, float)
    texts = [json.dumps(x) if isinstance(x, list | dict) else x for x in items]
    return np.array(["" if text is None else str(text) for text in texts], str)
