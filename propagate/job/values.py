"""Small arrays and their labels as JSON, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from propagate.engine.stage import Stage
from propagate.engine.stored import Stored
from propagate.formats.field import Field
from propagate.node import Json
from propagate.numerics.arrays import Array, is_lazy, on_host
from propagate.numerics.decode import decode
from propagate.ops.operands import bare_stage
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.grid import Grid

MOST_VALUES = 1024
"""The largest array that a recipe keeps. A coordinate may have four times as many labels."""


def array_record(array: Array) -> Json | None:
    """An array as JSON. None for one that JSON cannot hold, or only at length."""
    if is_lazy(array) or array.size > 4 * MOST_VALUES:
        return None
    items = np.asarray(array).ravel()
    if items.dtype.kind == "M":
        listed: list[object] = list(map(str, items))
    elif items.dtype.kind == "f":
        listed = [x if math.isfinite(x) else str(x) for x in items.astype(float).tolist()]
    elif items.dtype.kind in "biuU" or all(isinstance(item, str) for item in items):
        listed = items.tolist()
    else:
        return None
    dtype = items.dtype.name if items.dtype.kind in "Mfbiu" else "str"
    return {"dtype": dtype, "shape": array.shape, "values": listed}


def array_from(record: Json) -> Array:
    values = record["values"]
    if record["dtype"].startswith("float"):
        values = list(map(float, values))
    return np.array(values, record["dtype"]).reshape(record["shape"])


def labels_record(coords: Mapping[str, Coordinate | None]) -> dict[str, Json | None] | None:
    """Coordinates as JSON, or None if any cannot be kept. One that was dropped stays None."""
    labels: dict[str, Json | None] = dict.fromkeys(coords)
    for name, coord in coords.items():
        if coord is not None:
            if (values := array_record(coord.values)) is None:
                return None
            attrs = {key: text for key, text in coord.attrs.items() if isinstance(text, str)}
            labels[name] = {"dims": coord.dims, "binding": coord.binding, "attrs": attrs, **values}
    return labels


def with_labels(frame: Frame, labels: Mapping[str, Json | None]) -> Frame:
    """The frame with the coordinates of a `labels_record` added, replaced or dropped."""
    coords = {name: coord for name, coord in frame.coords.items() if name not in labels}
    for name, one in labels.items():
        if one is not None:
            coords[name] = Coordinate(
                tuple(one["dims"]), array_from(one), one["attrs"], one["binding"]
            )
    return replace(frame, coords=coords)


def small_array_record(stage: Stage, field: Field) -> Json:
    """The decoded values of the user's array and its frame. Nothing if that is too much."""
    frame, array = stage.frame, field.array
    if array is None or is_lazy(array) or array.size > MOST_VALUES:
        return {}
    block = field.block_at(tuple(map(range, array.shape)), array)
    values = decode(block)
    if field.is_plain_integer and not np.isnan(values).any():  # its bits may be needed
        values = on_host(block.codes)
    labels = labels_record(frame.coords)
    if labels is None:
        return {}
    return {
        "kept": array_record(values),
        "dims": None if stage.is_bare else frame.dims,
        "is_list": stage.is_list,
        "coords": labels,
        "grid": frame.grid.to_dict() if frame.grid else None,
        "spatial": frame.spatial,
    }


def small_array_from(record: Mapping[str, Any]) -> Stored:
    stage = bare_stage(array_from(record["kept"]))
    if record["dims"] is None:
        return replace(stage, is_list=record["is_list"])
    grid = Grid.from_dict(record["grid"]) if record["grid"] else None
    sizes = dict(zip(record["dims"], stage.frame.shape, strict=True))
    frame = with_labels(Frame(sizes, {}, grid, tuple(record["spatial"])), record["coords"])
    return Stored.of(replace(stage.field, frame=frame))
