"""Make again the tree of stages that a stored recipe describes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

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
from propagate.node import REVISIONS, Node
from propagate.paths import display_name, locate
from propagate.provenance.fingerprint import fingerprint
from propagate.provenance.recipe import FORMAT, Recipe, as_damage
from propagate.provenance.values import small_array_from, with_labels
from propagate.raster.grid import Grid
from propagate.raster.packing import CODES, Packing
from propagate.raster.picks import Picks
from propagate.sources.file_set import FileSet, open_file_set
from propagate.sources.files import open_file
from propagate.sources.identity import ITS_FILES, Identity, can_compare_files, what_changed
from propagate.sources.polygons import Polygons, from_geojson, open_polygons
from propagate.sources.spec import FileSpec, file_spec
from propagate.stages.constant import Constant, parse_constant
from propagate.stages.regrid.target import Resampling, TargetGrid
from propagate.stages.selection import View, select
from propagate.stages.stage import Stage
from propagate.stages.stored import Stored

_LATER_OPTIONS = {"air_mass"}
"""A recipe without one of these was made with its default."""


class Outdated(PropagateError):
    """An output was made in a way that has since changed, and cannot be compared."""


class Replayed(NamedTuple):
    """An output's result as a tree of stages, and how it was stored."""

    result: Stage
    file_format: str
    dtype: str
    packing: Packing | None
    has_mean_overviews: bool


def replay(recipe: Recipe, folder: str, name: str) -> Replayed:
    """Rebuild the result of the output `name` in `folder`, from its recipe.

    Raises if the recipe is damaged, or an input is no longer what the output was made from.
    """
    with as_damage(name):
        if reason := why_only_python(recipe):
            raise PropagateError(
                f"only Python can rebuild {name}: {reason}. Check the result there, with "
                "propagate.verify."
            )
        builder = _Builder(folder, name, is_migrated=recipe["stored_format"] < FORMAT)
        result = builder.stage(Node.from_json(recipe["nodes"]), "")
        output = recipe["output"]
        dtype = output["dtype"]
        packing = Packing(dtype, *output["range"]) if dtype in CODES else None
        has_own_method = any(re.search("RESAMPLING|OVERVIEW", option) for option in output["co"])
        has_means = output["format"] == "COG" and not (
            has_own_method or result.label.is_categorical
        )
        return Replayed(result, output["format"], dtype, packing, has_means)


def why_only_python(recipe: Recipe) -> str | None:
    """Why the recipe cannot be replayed from files alone. None if it can."""
    result = Node.from_json(recipe["nodes"])
    for name, node in reversed(list(result.walk())):
        if node.kind == "array" and ("kept" not in node.settings or node is result):
            return f"{name} was an array"
        if node.settings.get("model") == "fuse":
            return "its formula is a Python function"
        if node.settings.get("relabelled"):
            return "its grid or labels were changed in Python"
    return None


class _Builder:
    """Builds each node once, by the method that is named for its kind.

    Such a method takes the node and the name of the operand that it is a part of, for messages.
    """

    def __init__(self, folder: str, output: str, is_migrated: bool) -> None:
        self._output, self._is_migrated = output, is_migrated
        self._opening = Opening(folder, backend="reference")
        self._built: dict[Node, Any] = {}
        self._labelled: dict[Node, Any] = {}

    def build(self, node: Node, name: str) -> Any:
        """What a node stands for, with the units and labels that it had when it was used."""
        if node not in self._labelled:
            if node.kind != "model":
                self._require_revision(node, node.kind, REVISIONS[node.kind])
            self._built[node] = getattr(self, f"_{node.kind}")(node, name)
            self._labelled[node] = _with_labels(self._built[node], node.settings)
        return self._labelled[node]

    def stage(self, node: Node, name: str) -> Stage:
        if not isinstance(stage := self.build(node, name), Stage):
            raise TypeError("it has no pixels")
        return stage

    def _values(self, node: Node, name: str) -> Stage:
        return self.stage(node.inputs["values"], name)

    def _require_revision(self, node: Node, what: str, revision: int) -> None:
        if node.revision != revision:
            raise Outdated(
                f"it was made with revision {node.revision} of {what}, which is now {revision}"
            )

    # What a job starts from

    def _number(self, node: Node, name: str) -> Constant:
        if (constant := parse_constant(node.settings["value"])) is None:
            raise ValueError("not a number")
        return constant

    def _array(self, node: Node, name: str) -> Stage:
        is_from_model = node.settings.get("is_from_model", False)
        return replace(small_array_from(node.settings), is_from_model=is_from_model)

    def _file(self, node: Node, name: str) -> Stage:
        with self._needing(name):
            stage = Stored.of(open_file(self._spec(node), direct=False))
        return replace(stage, warnings=(*stage.warnings, *self._compare(node, *stage.identities())))

    def _files(self, node: Node, name: str) -> FileSet:
        with self._needing(name):
            files = open_file_set(self._spec(node), direct=False)
        self._compare(node, files.origin.identity)
        return files

    def _clouds(self, node: Node, name: str) -> FileSpec:
        return self._spec(node)

    def _polygons(self, node: Node, name: str) -> Polygons:
        if "geometry" in node.settings:
            return from_geojson(node.settings["geometry"], "the area", node.settings["crs"])
        with self._needing("aoi"):
            polygons = open_polygons(node.settings["file"], self._opening.base)
        assert polygons.identity is not None
        self._compare(node, polygons.identity)
        return polygons

    def _spec(self, node: Node) -> FileSpec:
        paths = node.settings["path"], *node.settings.get("other_paths", ())
        first, *others = (locate(path, self._opening.base) for path in paths)
        return replace(file_spec(first, node.settings["keys"]), other_paths=tuple(others))

    @contextmanager
    def _needing(self, name: str) -> Iterator[None]:
        """Say which input of the output it is that cannot be opened."""
        try:
            yield
        except PropagateError as error:
            raise PropagateError(
                f"cannot verify {self._output} without its input {name}. {error}"
            ) from error

    def _compare(self, node: Node, identity: Identity) -> list[str]:
        """Raise if an input is not what the node recorded. Gives a warning if that is unknown."""
        then, now, name = node.settings["identity"], identity.record(), display_name(identity.path)
        if "fingerprint" in then:  # of format 1, which recorded nothing else but the encoding
            is_same = then["fingerprint"] == fingerprint(identity.path)
            changed, is_known = None if is_same else ITS_FILES, then["fingerprint"] is not None
            if is_same and then["encoding"] != now["encoding"]:
                return [
                    f"{name} is not read as it was for {self._output}, in its scale, offset, masks "
                    "or units. Where that changes a value, it shows as wrong pixels."
                ]
        else:
            changed, is_known = what_changed(then, now), can_compare_files(then, now)
        if changed and changed != ITS_FILES and self._is_migrated:
            raise Outdated(
                f"this release, or a sidecar that was edited, changes {name} in {changed}"
            )
        if changed:
            raise PropagateError(
                f"{name} has changed since {self._output} was made from it, in {changed}, so "
                "the two cannot be compared. Make the output again."
            )
        unknown = (
            f"no version of {name} can be compared with the recipe's, so a change to it would "
            "show as wrong pixels."
        )
        return [] if is_known else [unknown]

    # What is done to that

    def _copy(self, node: Node, name: str) -> Any:
        self.build(node.inputs["values"], name)
        return self._built[node.inputs["values"]]

    def _select(self, node: Node, name: str) -> Stage:
        view = View(tuple(map(_picks, node.settings["select"])), tuple(node.settings["order"]))
        return select(self._values(node, name), view)

    def _regrid(self, node: Node, name: str) -> Stage:
        backend = "reference" if node.settings.get("in_float64") else "cpu"
        return regridded(
            _as_amounts(self._values(node, name)), Resampling.from_json(node.settings), backend
        )

    def _match(self, node: Node, name: str) -> Stage:
        dates = dates_of_record(node.settings["dates"])
        dates = dates._replace(dim=dates.dim or dates.name)  # any single date is selected next
        method, max_gap = node.settings["match"], node.settings["max_gap"]
        return matched(_as_amounts(self._values(node, name)), dates, method, max_gap, name)

    def _reduce(self, node: Node, name: str) -> Stage:
        reduction = Reduction(*(node.settings[key] for key in Reduction._fields))
        return reduced(self._values(node, name), reduction)

    def _grid(self, node: Node, name: str) -> Stage:
        from propagate.models.point_grid import cloud_of, files_of, on_grid  # slow to import
        from propagate.sources.clouds.cloud import identity_of

        spec, options = self.build(node.inputs["clouds"], name), node.settings["options"]
        with self._needing("clouds"):
            files = files_of(spec, options)
        self._compare(node.inputs["clouds"], identity_of(spec, files))
        target = TargetGrid(Grid.from_dict(node.settings["onto"]), tuple(node.settings["dims"]))
        return on_grid(cloud_of(spec, files), options, target, self._opening.backend)

    def _join(self, node: Node, name: str) -> Stage:
        masks = [
            Mask(
                mask["name"],
                self.build(node.inputs[f"mask {place}"], name),
                file_spec("the mask", mask["keys"]),
                "is_other_band" in mask,
            )
            for place, mask in enumerate(node.settings["masks"])
        ]
        onto = node.settings["onto"] and Resampling.from_json(node.settings["onto"])
        return joined(
            self.build(node.inputs["files"], name), masks, onto, "cpu", is_own_method=False
        )

    def _mask(self, node: Node, name: str) -> Stage:
        source, mask_name = self._values(node, name), node.settings["mask_name"]
        if isinstance(mask := self.build(node.inputs["mask"], mask_name), Polygons):
            return within_polygons(source, mask, mask_name)
        return masked(source, mask, mask_name, is_condition=node.settings["is_condition"])

    def _model(self, node: Node, name: str) -> Stage:
        inputs = {key: self.build(source, key) for key, source in node.inputs.items()}
        settings = node.settings
        kind, options = settings["model"], settings["options"]
        if kind == "gradient":
            return gradient_of(inputs["of"], options["by"])
        if kind == "uncertainty":
            return uncertainty_of(
                inputs["of"], {key: inputs[sigma_name(key)] for key in options["of"]}
            )
        try:
            if kind == "calc":
                model = calc_model(settings["formula"], inputs, settings.get("as_operand", False))
            else:
                model = decode_model(settings["keys"]) if kind == "decode" else MODELS[kind]
            self._require_revision(node, kind, model.revision)
            _, checked = model.bind(inputs | options)
            if checked.keys() - _LATER_OPTIONS != options.keys() - _LATER_OPTIONS:
                raise KeyError("an option is missing")
            (stage,) = apply_model(model, inputs, checked, self._opening)
        except Outdated:
            raise
        except PropagateError as error:
            raise PropagateError(
                f"the recipe of {self._output} is damaged, or asks for what is now refused: {error}"
            ) from error
        if kind == "decode" and any(key.startswith("keep=") for key in settings["keys"]):
            return replace(stage, label=stage.label._replace(masks_by="keep"))
        return stage


def _as_amounts(stage: Stage) -> Stage:
    """The stage as no map of classes, so that a method which was once accepted is not refused."""
    return replace(stage, label=stage.label._replace(is_categorical=False))


def _picks(stored: Any) -> int | Picks:
    if isinstance(stored, dict):
        return range(stored["start"], stored["stop"], stored["step"])
    return stored if isinstance(stored, int) else tuple(stored)


def _with_labels(operand: Any, entry: Mapping[str, Any]) -> Any:
    if isinstance(operand, Constant):
        return replace(operand, units=entry["units"]) if "units" in entry else operand
    if not isinstance(operand, Stage):
        return operand
    label = operand.label
    if "units" in entry and entry["units"] != label.units:
        label = label._replace(units=entry["units"], units_by_user=False)
    label = label._replace(meaning=None)  # whatever it is, it was accepted when it was used
    return replace(operand, label=label, frame=with_labels(operand.frame, entry.get("labels", {})))
