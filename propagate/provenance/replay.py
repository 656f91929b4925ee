"""Make again the tree of stages that a stored recipe describes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from propagate.errors import PropagateError
from propagate.models.apply import apply_model
from propagate.models.area import within_polygons
from propagate.models.catalog import MODELS
from propagate.models.dates import dates_of_record, matched
from propagate.models.derivatives import sigma_name
from propagate.models.joining import joined
from propagate.models.keys import decode_model
from propagate.models.masks import Mask, masked
from propagate.models.operands import Opening
from propagate.models.reduction import Reduction, reduced
from propagate.models.regridding import regridded
from propagate.models.sensitivity import gradient_of, uncertainty_of
from propagate.models.user_formula import calc_model
from propagate.paths import locate
from propagate.provenance.format1 import OTHER_READING, upgraded, what_changed_since_format1
from propagate.provenance.format1_warp import as_format1_warped
from propagate.provenance.recipe import Recipe, as_damage, count_keys, damaged
from propagate.provenance.values import small_array_from, with_labels
from propagate.raster.grid import Grid
from propagate.raster.packing import CODES, Packing
from propagate.raster.picks import Picks
from propagate.sources.file_set import FileSet, open_file_set
from propagate.sources.files import open_file
from propagate.sources.identity import Identity, can_compare_files, what_changed
from propagate.sources.landsat import is_level_2_band
from propagate.sources.polygons import from_geojson, open_polygons
from propagate.sources.spec import FileSpec, file_spec
from propagate.stages.constant import Constant, parse_constant
from propagate.stages.regrid.target import Resampling, TargetGrid
from propagate.stages.selection import View, select
from propagate.stages.stage import Entry, Input, Stage
from propagate.stages.stored import Stored

AnyStage = TypeVar("AnyStage", bound=Stage)

_LATER_OPTIONS = {"air_mass"}
"""A recipe without one of these was made with its default."""


class Replayed(NamedTuple):
    """An output's result as a tree of stages, and how it was stored."""

    result: Stage
    file_format: str
    dtype: str
    packing: Packing | None
    backend: str
    """The back end that made the file."""
    knows_labels: bool
    """False for format 1, which does not say if units or dates were changed before saving."""
    has_mean_overviews: bool
    may_lack_labels: bool
    """Up to release 0.2.0, some dates and a swath's positions were not read, and so not saved."""


def replay(recipe: Recipe, folder: str, name: str) -> Replayed:
    """Rebuild the result of the output `name` in `folder`, from its recipe.

    Raises if the recipe is damaged, or an input is no longer what the output was made from.
    """
    with as_damage(name):
        is_format_1 = recipe["format"] == 1
        if is_format_1:
            recipe = upgraded(recipe)
        elif count_keys(recipe) != recipe["key_count"]:
            raise damaged(name)
        if reason := why_only_python(recipe, name):
            raise PropagateError(
                f"only Python can rebuild {name}: {reason}. Check the result there, with "
                "propagate.verify."
            )
        result = _Replay(recipe, folder, name).stage(recipe)
        output = recipe["output"]
        dtype = output["dtype"]
        packing = Packing(dtype, *output["range"]) if dtype in CODES else None
        has_own_method = any(re.search("RESAMPLING|OVERVIEW", one) for one in output["co"])
        has_means = output["format"] == "COG" and not (
            has_own_method or result.label.is_categorical
        )
        return Replayed(
            result,
            output["format"],
            dtype,
            packing,
            recipe["backend"],
            not is_format_1,
            has_means,
            recipe["propagate"] in ("0.1.0", "0.2.0"),
        )


def _entries(entry: Entry, name: str = "the result") -> Iterator[tuple[str, Entry]]:
    """An entry and all those nested in it, each with the name of the operand that it is part of."""
    yield name, entry
    for own, operand in entry.get("operands", {}).items():
        yield from _entries(operand, own)
    for key in ("from", "regrid", "masked", "mask", "matched", "reduced", "stage"):
        if key in entry:
            yield from _entries(entry[key], name)
    for mask in entry.get("masks", ()):
        yield from _entries(mask, name)
    for model in entry.get("made_from", ()):
        yield from _entries(model, name)


def why_only_python(recipe: Recipe, output_name: str) -> str | None:
    """Why the recipe cannot be replayed from files alone. None if it can."""
    with as_damage(output_name):
        for name, entry in _entries(recipe):
            if "array" in entry and ("kept" not in entry or entry is recipe):
                return f"{name} was an array"
            if entry.get("model") == "fuse":
                return "its formula is a Python function"
            if entry.get("relabelled"):
                return "its grid or labels were changed in Python"
    return None


class _Replay:
    """Makes a stage of each entry of one recipe. A method's `name` is the operand's, for errors."""

    def __init__(self, recipe: Recipe, folder: str, name: str) -> None:
        self._name, self._opening = name, Opening(folder, backend="reference")
        self._entries_by_id = {entry["id"]: entry for _, entry in _entries(recipe) if "id" in entry}
        # By the id() of an entry, so that what the tree used twice is one stage again.
        self._rebuilt: dict[int, Input] = {}
        self._labelled: dict[int, Input] = {}

    def stage(self, entry: Entry, name: str = "") -> Stage:
        stage = self.operand(entry, name)
        if not isinstance(stage, Stage):
            raise TypeError("a number has no pixels")
        return stage

    def operand(self, entry: Entry, name: str = "") -> Input:
        """An entry's stage or number, with the units and labels that it had when it was used."""
        if "same_as" in entry:
            return self.operand(self._entries_by_id[entry["same_as"]], name)
        if id(entry) not in self._labelled:
            own = self._entries_by_id[entry["copy_of"]] if "copy_of" in entry else entry
            if id(own) not in self._rebuilt:
                self._rebuilt[id(own)] = self._rebuild(own, name)
            self._labelled[id(entry)] = _with_labels(self._rebuilt[id(own)], entry)
        return self._labelled[id(entry)]

    def _rebuild(self, entry: Entry, name: str) -> Input:
        """The stage or number that an entry describes. Its keys tell which kind it is."""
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
            return select(self.stage(entry["from"], name), view)
        if "regrid" in entry:
            backend = "reference" if entry.get("in_float64") else "cpu"
            source = _as_amounts(self.stage(entry["regrid"], name))
            return regridded(source, Resampling.of_entry(entry), backend)
        if "gridded" in entry:
            return self._gridded(entry)
        if "joined" in entry:
            return self._joined(entry, name)
        if "masked" in entry:
            return self._masked(entry, name)
        if "matched" in entry:
            source, dates = self.stage(entry["matched"], name), dates_of_record(entry["dates"])
            dates = dates._replace(dim=dates.dim or dates.name)  # any single date is selected next
            return matched(_as_amounts(source), dates, entry["match"], entry["max_gap"], name)
        if "reduced" in entry:
            reduction = Reduction(*(entry[key] for key in Reduction._fields))
            return reduced(self.stage(entry["reduced"], name), reduction)
        return self._formula(entry)

    def _gridded(self, entry: Entry) -> Stage:
        from propagate.models.point_grid import cloud_of, files_of, on_grid  # slow to import
        from propagate.sources.clouds.cloud import identity_of

        clouds, options = entry["gridded"], entry["options"]
        spec = self.spec_of(clouds)
        with self._needing("clouds"):
            files = files_of(spec, options)
        now = identity_of(spec, files).record()
        self._require_unchanged(spec.name, what_changed(clouds["identity"], now))
        target = TargetGrid(Grid.from_dict(entry["onto"]), tuple(entry["dims"]))
        return on_grid(cloud_of(spec, files), options, target, self._opening.backend)

    def _joined(self, entry: Entry, name: str) -> Stage:
        masks = [self._mask(one, name) for one in entry["masks"]]
        onto = entry["onto"] and Resampling.of_entry(entry["onto"])
        return joined(
            self._file_set(entry["joined"], name), masks, onto, "cpu", is_own_method=False
        )

    def _mask(self, entry: Entry, name: str) -> Mask:
        mask_name = entry["name"]
        source: FileSet | Stage
        if "files" in entry:
            source = self._file_set(entry["files"], name)
        else:
            source = self.stage(entry["stage"], name)
        return Mask(mask_name, source, file_spec("the mask", entry["keys"]))

    def _masked(self, entry: Entry, name: str) -> Stage:
        source, mask = self.stage(entry["masked"], name), entry["mask"]
        if "inside" not in mask:
            own = self.stage(mask, entry["mask_name"])
            return masked(source, own, entry["mask_name"], is_condition=entry["is_condition"])
        area = mask["inside"]
        if "geometry" in area:
            return within_polygons(source, from_geojson(area["geometry"], "the area", area["crs"]))
        with self._needing("aoi"):
            polygons = open_polygons(area["file"], self._opening.base)
        assert polygons.identity is not None
        self._require_unchanged(
            polygons.name, what_changed(area["identity"], polygons.identity.record())
        )
        return within_polygons(source, polygons)

    def _file_set(self, entry: Entry, name: str) -> FileSet:
        with self._needing(name):
            files = open_file_set(spec := self.spec_of(entry), direct=False)
            if _was_read_without_mtl(entry, files.origin.identity):
                files = open_file_set(_without_mtl(spec), direct=False)
        self._require_unchanged(
            files.name, what_changed(entry["identity"], files.origin.identity.record())
        )
        return files

    def spec_of(self, entry: Entry) -> FileSpec:
        first, *others = (
            locate(one, self._opening.base)
            for one in (entry["path"], *entry.get("other_paths", ()))
        )
        return replace(file_spec(first, entry["keys"]), other_paths=tuple(others))

    @contextmanager
    def _needing(self, name: str) -> Iterator[None]:
        """Say which input of the output it is that cannot be opened."""
        try:
            yield
        except PropagateError as error:
            raise PropagateError(
                f"cannot verify {self._name} without its input {name}. {error}"
            ) from error

    def _require_unchanged(self, name: str, changed: str | None) -> None:
        if changed:
            raise PropagateError(
                f"{name} has changed since {self._name} was made from it, in {changed}, so "
                "the two cannot be compared. Make the output again."
            )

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
            elif kind == "decode":
                model = decode_model(entry["keys"])
            else:
                model = MODELS[kind]
            _, checked = model.bind(inputs | options)
            if checked.keys() - _LATER_OPTIONS != options.keys() - _LATER_OPTIONS:
                raise KeyError("an option is missing")
            (stage,) = apply_model(model, inputs, checked, self._opening)
            if kind == "decode" and any(key.startswith("keep=") for key in entry["keys"]):
                stage = replace(stage, label=stage.label._replace(masks_by="keep"))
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
        return _with_warning(stage, remark)

    def _file(self, entry: Entry, name: str) -> Stored:
        spec = self.spec_of(entry)
        with self._needing(name):
            stage = Stored.of(open_file(spec, direct=False))
            if _was_read_without_mtl(entry, stage.identities()[0]):
                stage = Stored.of(open_file(_without_mtl(spec), direct=False))
        (identity,) = stage.identities()
        if "identity" in entry:
            changed = what_changed(entry["identity"], identity.record())
            is_known = can_compare_files(entry["identity"], identity.record())
        else:
            changed = what_changed_since_format1(entry, identity)
            is_known = entry["fingerprint"] is not None
            if changed == OTHER_READING:
                remark = (
                    f"{spec.name} is not read as it was for {self._name}, in {changed}. Where that "
                    "changes a value, it shows as wrong pixels."
                )
                return _with_warning(stage, remark)
        self._require_unchanged(spec.name, changed)
        if is_known:
            return stage
        remark = (
            f"no version of {spec.name} can be compared with the recipe's, so a change to it would "
            "show as wrong pixels."
        )
        return _with_warning(stage, remark)


def _was_read_without_mtl(entry: Entry, now: Identity) -> bool:
    """Up to release 0.2.0, and wherever its MTL was not there, a Landsat band gave its codes."""
    if not any(map(is_level_2_band, (*now.files.paths, *now.files.addresses))):
        return False
    if "identity" not in entry:
        return what_changed_since_format1(entry, now) == OTHER_READING
    return bool(entry["identity"]["encoding"] != now.record()["encoding"])


def _without_mtl(spec: FileSpec) -> FileSpec:
    return replace(spec, scale=spec.scale or 1.0, offset=spec.offset or 0.0)


def _with_warning(stage: AnyStage, warning: str) -> AnyStage:
    return replace(stage, warnings=(*stage.warnings, warning))


def _as_amounts(stage: Stage) -> Stage:
    """The stage as no map of classes, so that a method which was once accepted is not refused."""
    return replace(stage, label=stage.label._replace(is_categorical=False))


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
