"""The record, kept in an output's tags, of how it was made: its nodes, as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from propagate.conventions.spec import Constant
from propagate.engine.stage import Input, Stage, stages_of
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.formats.field import Field, Origin
from propagate.formats.identity import IdentityRecord, what_changed
from propagate.node import MAX_NESTING, Json, Node
from propagate.numerics.arrays import Array, is_lazy, on_host
from propagate.numerics.encoding import decode
from propagate.paths import is_local, relative_path
from propagate.raster.frame import Coordinate, Frame, changed_labels
from propagate.raster.grid import Grid
from propagate.redaction import redact
from propagate.version import __version__

if TYPE_CHECKING:
    from propagate.formats.features import Features
    from propagate.formats.polygons import Polygons

MOST_VALUES = 1024
"""The largest array that a recipe keeps. A coordinate may have four times as many labels."""
_MOST_OF_SHAPES = 2**20
"""The most characters of a GeoDataFrame's shapes that a recipe keeps, at 32 to a vertex."""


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
    for name, label in labels.items():
        if label is not None:
            coords[name] = Coordinate(
                tuple(label["dims"]), array_from(label), label["attrs"], label["binding"]
            )
    return replace(frame, coords=coords)


def small_array_from(record: Mapping[str, Any]) -> Stored:
    from propagate.ops.arrays import bare_stage

    stage = bare_stage(array_from(record["kept"]))
    if record["dims"] is None:
        return replace(stage, is_list=record["is_list"])
    grid = Grid.from_dict(record["grid"]) if record["grid"] else None
    sizes = dict(zip(record["dims"], stage.frame.shape, strict=True))
    frame = with_labels(Frame(sizes, {}, grid, tuple(record["spatial"])), record["coords"])
    return Stored.of(replace(stage.field, frame=frame))


FORMAT = 3

Recipe = dict[str, Any]
"""Parsed JSON, with the keys that docs/formats.md lists."""

_INCIDENTAL = ("propagate", "job", "backend", "key_count", "stored_format")
"""The keys of a recipe that change no pixel."""


def make_recipe(
    result: Stage, backend: str, folder: str, output: Mapping[str, object], job: str | None
) -> Recipe | None:
    """The recipe of a result, or None for an array that no model or resampling has a part in.

    Paths are relative to `folder`, so that outputs can move together with their inputs.
    """
    meaning, stages = result.label.meaning, stages_of([result])
    if not (meaning or any(stage.is_computed or stage.not_covered for _, stage in stages)):
        return None
    recipe: Recipe = {
        "format": FORMAT,
        "propagate": __version__,
        "nodes": _Writer(folder).node(result).to_json(),
    }
    recipe |= {"meaning": meaning and meaning._asdict(), "output": dict(output), "backend": backend}
    if job is not None:
        recipe["job"] = relative_path(job, folder)
    as_stored: Recipe = json.loads(json.dumps(recipe))
    return as_stored | {"key_count": count_keys(as_stored) + 1}


def count_keys(value: object) -> int:
    """The number of keys at any depth. A recipe stores it, so that a lost key is noticed."""
    if isinstance(value, dict):
        return len(value) + sum(map(count_keys, value.values()))
    return sum(map(count_keys, value)) if isinstance(value, list) else 0


class _Writer:
    """What stages ask of a recipe; see `RecipeWriter`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._written: dict[object, tuple[Input, Node]] = {}
        self._features: dict[Features, Node] = {}

    def node(self, operand: Input) -> Node:
        """An operand's node. A second use gets the same one, or a copy if it has other labels."""
        is_file = isinstance(operand, Stored) and operand.field.origin is not None
        key = id(operand) if is_file else operand.key  # a file is known again by its path
        if key not in self._written:
            if isinstance(operand, Constant):
                node = Node("number", {"value": str(operand)})
            else:
                node = operand.node(self)
            self._written[key] = operand, node.with_settings(self._labels(operand))
        first, node = self._written[key]
        if operand is first:
            return node
        units = operand.units if isinstance(operand, Constant) else operand.label.units
        return Node("copy", {"units": units, **self._labels(operand)}, {"values": node})

    def _labels(self, operand: Input) -> Json:
        """The units, the precision, and any coordinates that the user has changed."""
        if isinstance(operand, Constant):
            return {}
        entry: Json = {"units": operand.label.units}
        if operand.is_computed and operand.precision == "float64":
            entry["precision"] = operand.precision
        natural = operand.natural_frame
        if natural is not None:
            labels = None
            if operand.frame.places_like(natural):
                labels = labels_record(changed_labels(natural, operand.frame))
            entry |= {"relabelled": True} if labels is None else {"labels": labels}
        return entry

    def files(self, kind: str, origin: Origin) -> Node:
        spec = origin.spec
        entry: Json = {
            "path": self._path(spec.path),
            "keys": spec.keys(),
            "identity": origin.identity.record(),
        }
        if spec.other_paths:
            entry["other_paths"] = list(map(self._path, spec.other_paths))
        return Node(kind, entry | ({"by_intervals": True} if origin.is_by_intervals else {}))

    def _path(self, path: str) -> str:
        return relative_path(path, self._folder) if is_local(path) else redact(path)

    def polygons(self, area: Polygons) -> Node:
        if area.identity is not None:
            file = self._path(area.identity.path) + (f",layer={area.layer}" if area.layer else "")
            return Node("polygons", {"file": file, "identity": area.identity.record()})
        shapes = [[ring.tolist() for ring in rings] for rings in area.shapes]
        geometry = {"type": "MultiPolygon", "coordinates": shapes}
        return Node("polygons", {"geometry": geometry, "crs": area.crs})

    def features(self, kind: str, features: Features) -> Node:
        if features not in self._features:
            self._features[features] = self._features_node(kind, features)
        return self._features[features]

    def _features_node(self, kind: str, features: Features) -> Node:
        if (identity := features.identity) is not None:
            file = ",".join([self._path(identity.path), *map("=".join, features.keys.items())])
            return Node(kind, {"file": file, "identity": identity.record()})
        columns = {name: array_record(np.asarray(x)) for name, x in features.columns.items()}
        if kind == "zones":
            columns = {name: x for name, x in columns.items() if name == features.keys.get("id")}
        shapes = (
            None if features.shapes is None else [x.wkb_hex if x else None for x in features.shapes]
        )
        if None in columns.values() or sum(len(x or "") for x in shapes or ()) > _MOST_OF_SHAPES:
            return Node("array", {"array": features.name})
        settings = {"columns": columns, "shapes": shapes, "crs": features.crs}
        return Node(kind, {**settings, "given": dict(features.keys)})

    def small_array(self, stage: Stage, field: Field) -> Json:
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


def damaged(name: str) -> PropagateError:
    return PropagateError(f"the recipe of {name} is damaged.")


@contextmanager
def as_damage(name: str) -> Iterator[None]:
    """A key that is missing, or a value of the wrong kind, means that the recipe is damaged."""
    try:
        yield
    except RecursionError:
        raise PropagateError(
            f"the recipe of {name} is damaged: it nests over {MAX_NESTING} deep."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise damaged(name) from error


def parse_recipe(text: str | None, name: str) -> Recipe:
    """A tag's recipe in the present format. Its `stored_format` is the one that the tag has."""
    if text is None:
        raise PropagateError(
            f"{name} has no recipe. Only a model's own result gets one when it is saved."
        )
    with as_damage(name):
        recipe = json.loads(text)
        if (stored_format := recipe["format"]) > FORMAT:
            raise PropagateError(
                f"the recipe of {name} has format {stored_format}, and propagate {__version__} "
                f"reads up to {FORMAT}. Upgrade propagate."
            )
        if stored_format == 1:
            from propagate.job.migrations import from_format_1

            recipe = from_format_1(recipe)
        elif count_keys(recipe) != recipe["key_count"]:
            raise damaged(name)
        if stored_format < FORMAT:
            from propagate.job.migrations import from_format_2

            recipe = from_format_2(recipe)
        Node.from_json(recipe["nodes"])
        if not {"propagate", "backend", "output"} <= recipe.keys():
            raise damaged(name)
        return dict(recipe, stored_format=stored_format)


def gives_same_pixels(old: Recipe, new: Recipe) -> bool:
    """Whether an output with the `old` recipe is what the `new` one would make.

    Never true where an identity says too little to be sure, as those of format 1 do.
    """
    if (old["backend"] == "reference") != (new["backend"] == "reference"):
        return False  # the other back ends give the same bits
    old, new = (
        {k: v for k, v in document.items() if k not in _INCIDENTAL} for document in (old, new)
    )
    return _is_same(old, new)


def _is_same(old: Any, new: Any) -> bool:
    """Equality of JSON, but for the identities of inputs, which have a comparison of their own."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    if new.keys() == IdentityRecord.__required_keys__ and not isinstance(new["files"], dict):
        is_known = new["files"] is not None and old.get("files") == new["files"]
        return is_known and what_changed(old, new) is None  # type: ignore[arg-type]
    return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in new)
