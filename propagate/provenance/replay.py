"""Make again the tree of stages that a stored recipe describes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from propagate.errors import PropagateError
from propagate.models.apply import apply_model
from propagate.models.catalog import MODELS
from propagate.models.keys import decode_model
from propagate.models.operands import Opening
from propagate.models.regridding import regridded
from propagate.models.sensitivity import gradient_of, uncertainty_of
from propagate.models.slope_formulas import sigma_name
from propagate.models.user_formula import calc_model
from propagate.paths import locate
from propagate.provenance.format1 import OTHER_READING, upgraded, what_changed_since_format1
from propagate.provenance.format1_warp import as_format1_warped
from propagate.provenance.recipe import Recipe, count_keys, damaged
from propagate.provenance.values import small_array_from, with_labels
from propagate.raster.grid import Grid
from propagate.raster.packing import CODES, Packing
from propagate.raster.picks import Picks
from propagate.sources.files import open_file
from propagate.sources.identity import what_changed
from propagate.sources.spec import file_spec
from propagate.stages.constant import Constant, parse_constant
from propagate.stages.regrid.target import Resampling
from propagate.stages.selection import View, select
from propagate.stages.stage import Entry, Input, Stage
from propagate.stages.stored import Stored


class Replayed(NamedTuple):
    result: Stage
    file_format: str
    dtype: str
    packing: Packing | None
    backend: str
    """That which made the file."""
    knows_labels: bool
    """Format 1 does not say if the units or dates were changed in Python before saving."""


def replay(recipe: Recipe, folder: str, name: str) -> Replayed:
    """Raises if an input is no longer what the output was made from."""
    try:
        is_format_1 = recipe["format"] == 1
        if is_format_1:
            recipe = upgraded(recipe)
        elif count_keys(recipe) != recipe["key_count"]:
            raise damaged(name)
        if reason := _why_only_python(recipe):
            raise PropagateError(
                f"only Python can rebuild {name}: {reason}. Check the result there, with "
                "propagate.verify."
            )
        result = _Replay(recipe, folder, name).stage(recipe)
        output = recipe["output"]
        dtype = output["dtype"]
        packing = Packing(dtype, *output["range"]) if dtype in CODES else None
        return Replayed(
            result, output["format"], dtype, packing, recipe["backend"], not is_format_1
        )
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise damaged(name) from error


def _entries(entry: Entry, name: str = "the result") -> Iterator[tuple[str, Entry]]:
    yield name, entry
    for own, operand in entry.get("operands", {}).items():
        yield from _entries(operand, own)
    for key in ("from", "regrid"):
        if key in entry:
            yield from _entries(entry[key], name)
    for model in entry.get("made_from", ()):
        yield from _entries(model, name)


def _why_only_python(recipe: Recipe) -> str | None:
    for name, entry in _entries(recipe):
        if "array" in entry and ("kept" not in entry or entry is recipe):
            return f"{name} was an array"
        if entry.get("model") == "fuse":
            return "its formula is a Python function"
        if entry.get("relabelled"):
            return "its grid or labels were changed in Python"
    return None


class _Replay:
    def __init__(self, recipe: Recipe, folder: str, name: str) -> None:
        self._name, self._opening = name, Opening(folder, backend="reference")
        self._shared = {entry["id"]: entry for _, entry in _entries(recipe) if "id" in entry}
        self._natural: dict[int, Input] = {}
        self._labelled: dict[int, Input] = {}

    def stage(self, entry: Entry) -> Stage:
        stage = self.operand(entry)
        if not isinstance(stage, Stage):
            raise TypeError("a number has no pixels")
        return stage

    def operand(self, entry: Entry, name: str = "") -> Input:
        if "same_as" in entry:
            return self.operand(self._shared[entry["same_as"]], name)
        if id(entry) not in self._labelled:
            own = self._shared[entry["copy_of"]] if "copy_of" in entry else entry
            if id(own) not in self._natural:
                self._natural[id(own)] = self._made(own, name)
            self._labelled[id(entry)] = _with_labels(self._natural[id(own)], entry)
        return self._labelled[id(entry)]

    def _made(self, entry: Entry, name: str) -> Input:
        if "value" in entry:
            if (constant := parse_constant(entry["value"])) is None:
                raise ValueError("not a number")
            return constant
        if "path" in entry and "like" in entry:
            like = Grid.from_dict(entry["like"])
            return as_format1_warped(self._file(entry, name), like, entry["resampling"], self._name)
        if "path" in entry:
            return self._file(entry, name)
        if "array" in entry:
            return replace(small_array_from(entry), is_from_model=entry.get("is_from_model", False))
        if "select" in entry:
            view = View(tuple(map(_picks, entry["select"])), tuple(entry["order"]))
            return select(self.stage(entry["from"]), view)
        if "regrid" in entry:
            backend = "reference" if entry.get("in_float64") else "cpu"
            source = self.operand(entry["regrid"], name)
            if not isinstance(source, Stage):
                raise TypeError("a number has no grid")
            # Whether its numbers are classes was settled when it was made.
            source = replace(source, label=source.label._replace(is_categorical=False))
            return regridded(source, Resampling.of_entry(entry), backend)
        return self._formula(entry)

    def _formula(self, entry: Entry) -> Stage:
        inputs = {name: self.operand(one, name) for name, one in entry["operands"].items()}
        kind, options = entry["model"], entry["options"]
        if kind == "gradient":
            return gradient_of(self.stage(entry["operands"]["of"]), options["by"])
        if kind == "uncertainty":
            sigmas = {name: inputs[sigma_name(name)] for name in options["of"]}
            return uncertainty_of(self.stage(entry["operands"]["of"]), sigmas)
        try:
            if kind == "calc":
                model = calc_model(entry["formula"], inputs, entry.get("as_operand", False))
            else:
                model = decode_model(entry["keys"]) if kind == "decode" else MODELS[kind]
            _, checked = model.bind(inputs | options)
            if checked.keys() != options.keys():
                raise KeyError("an option is missing")
            (stage,) = apply_model(model, inputs, checked, self._opening)
        except PropagateError as error:
            raise PropagateError(
                f"the recipe of {self._name} is damaged, or asks for what is now refused: {error}"
            ) from error
        if entry["revision"] == model.revision:
            return stage
        remark = (
            f"{self._name} was made with revision {entry['revision']} of {kind}, and is compared "
            f"with revision {model.revision}."
        )
        return replace(stage, warnings=(*stage.warnings, remark))

    def _file(self, entry: Entry, name: str) -> Stored:
        folder = self._opening.base
        spec = file_spec(locate(entry["path"], folder), entry["keys"])
        try:
            stage = Stored.of(open_file(spec, direct=False))
        except PropagateError as error:
            raise PropagateError(
                f"cannot verify {self._name} without its input {name}. {error}"
            ) from error
        (identity,) = stage.identities()
        if "identity" in entry:
            changed = what_changed(entry["identity"], identity.record())
            is_known = entry["identity"]["files"] is not None
        else:
            changed = what_changed_since_format1(entry, identity)
            is_known = entry["fingerprint"] is not None
            if changed == OTHER_READING:
                remark = (
                    f"{spec.name} is not read as it was for {self._name}, in {changed}. Where that "
                    "changes a value, it shows as wrong pixels."
                )
                return replace(stage, warnings=(*stage.warnings, remark))
        if changed:
            raise PropagateError(
                f"{spec.name} has changed since {self._name} was made from it, in {changed}, so "
                "the two cannot be compared. Make the output again."
            )
        if is_known:
            return stage
        remark = f"{spec.name} is not a local file, so a change to it would show as wrong pixels."
        return replace(stage, warnings=(*stage.warnings, remark))


def _picks(stored: Any) -> int | Picks:
    if isinstance(stored, dict):
        return range(stored["start"], stored["stop"], stored["step"])
    return stored if isinstance(stored, int) else tuple(stored)


def _with_labels(operand: Input, entry: Entry) -> Input:
    if isinstance(operand, Constant):
        return replace(operand, units=entry["units"]) if "units" in entry else operand
    label = operand.label
    if "units" in entry and entry["units"] != label.units:
        label = label._replace(units=entry["units"], units_by_user=False)
    label = label._replace(meaning=None)  # whatever it is, it was accepted when it was used
    return replace(operand, label=label, frame=with_labels(operand.frame, entry.get("labels", {})))
