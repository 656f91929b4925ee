"""The record, kept in an output's tags, of how it was made: its tree of stages, as nested JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from propagate.errors import PropagateError
from propagate.paths import is_local, relative_path
from propagate.provenance.values import labels_record, small_array_record
from propagate.raster.labels import changed_labels
from propagate.redaction import redact
from propagate.sources.field import Field, Origin
from propagate.sources.identity import IdentityRecord, what_changed
from propagate.sources.polygons import Polygons
from propagate.stages.constant import Constant
from propagate.stages.stage import Entry, Input, Stage
from propagate.stages.stored import Stored
from propagate.stages.tree import stages_of
from propagate.version import __version__

FORMAT = 2

Recipe = dict[str, Any]
"""Parsed JSON, with the keys that docs/outputs.md lists."""

_INCIDENTAL = ("propagate", "job", "backend", "key_count")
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
    recipe = {"format": FORMAT, "propagate": __version__, **_Writer(folder).entry(result)}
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
        self._written: dict[object, tuple[Input, Entry]] = {}
        self._shared_count = 0

    def entry(self, operand: Input) -> Entry:
        """An operand's entry. One that is used twice is written once, with an `id` to refer to."""
        is_file = isinstance(operand, Stored) and operand.field.origin is not None
        key = id(operand) if is_file else operand.key  # a file is known again by its path
        if key not in self._written:
            entry: Entry = (
                {"value": str(operand)} if isinstance(operand, Constant) else operand.entry(self)
            )
            self._written[key] = operand, entry
            entry |= self._labels(operand)
            return entry
        first, entry = self._written[key]
        if "id" not in entry:
            self._shared_count += 1
            entry["id"] = self._shared_count
        if operand is first:
            return {"same_as": entry["id"]}
        return {"copy_of": entry["id"], "units": _units(operand), **self._labels(operand)}

    def _labels(self, operand: Input) -> Entry:
        """The units, and any coordinates that the user has changed."""
        if isinstance(operand, Constant):
            return {}
        entry: Entry = {"units": operand.label.units}
        natural = operand.natural_frame
        if natural is not None:
            labels = None
            if operand.frame.places_like(natural):
                labels = labels_record(changed_labels(natural, operand.frame))
            entry |= {"relabelled": True} if labels is None else {"labels": labels}
        return entry

    def file(self, origin: Origin) -> Entry:
        spec = origin.spec
        entry: Entry = {
            "path": self._path(spec.path),
            "keys": spec.keys(),
            "identity": origin.identity.record(),
        }
        if spec.other_paths:
            entry["other_paths"] = list(map(self._path, spec.other_paths))
        return entry

    def _path(self, path: str) -> str:
        return relative_path(path, self._folder) if is_local(path) else redact(path)

    def polygons(self, area: Polygons) -> Entry:
        if area.identity is not None:
            file = self._path(area.identity.path) + (f",layer={area.layer}" if area.layer else "")
            return {"file": file, "identity": area.identity.record()}
        shapes = [[ring.tolist() for ring in rings] for rings in area.shapes]
        return {"geometry": {"type": "MultiPolygon", "coordinates": shapes}, "crs": area.crs}

    def small_array(self, stage: Stage, field: Field) -> Entry:
        return small_array_record(stage, field)


def _units(operand: Input) -> str | None:
    return operand.units if isinstance(operand, Constant) else operand.label.units


def damaged(name: str) -> PropagateError:
    return PropagateError(f"the recipe of {name} is damaged.")


@contextmanager
def as_damage(name: str) -> Iterator[None]:
    """A key that is missing, or a value of the wrong kind, means that the recipe is damaged."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise damaged(name) from error


def parse_recipe(text: str | None, name: str) -> Recipe:
    """A tag's recipe, in the format that it was stored in. Only a replay finds if it is whole."""
    if text is None:
        raise PropagateError(
            f"{name} has no recipe. Only a model's own result gets one when it is saved."
        )
    try:
        recipe = json.loads(text)
        is_newer = recipe["format"] > FORMAT
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged(name) from None
    if is_newer:
        raise PropagateError(
            f"the recipe of {name} has format {recipe['format']}, and propagate {__version__} "
            f"reads up to {FORMAT}. Upgrade propagate."
        )
    return dict(recipe)


def gives_same_pixels(old: Recipe, new: Recipe) -> bool:
    """Whether an output with the `old` recipe is what the `new` one would make.

    Never true where an identity says too little to be sure, as those of format 1 do.
    """
    if (old["backend"] == "reference") != (new["backend"] == "reference"):
        return False  # the other back ends give the same bits
    old, new = ({k: v for k, v in one.items() if k not in _INCIDENTAL} for one in (old, new))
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
