"""Make again the tree of stages that a stored recipe describes."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from propagate.conventions.spec import Constant
from propagate.engine.stage import Stage, with_precision
from propagate.errors import PropagateError
from propagate.formats.identity import ITS_FILES, Identity, can_compare_files, what_changed
from propagate.job.migrations import fingerprint
from propagate.job.recipe import FORMAT, Recipe, as_damage, with_labels
from propagate.node import KINDS, Node
from propagate.numerics.encoding import CODES, Packing
from propagate.paths import display_name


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
        is_averaged = not (has_own_method or result.label.is_categorical)
        has_means = output["format"] == "COG" and is_averaged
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
    """Builds each node once, by the function that `KINDS` names; see `Builder`."""

    def __init__(self, folder: str, output: str, is_migrated: bool) -> None:
        self.folder, self.output, self._is_migrated = folder, output, is_migrated
        self._built: dict[Node, tuple[Any, Any]] = {}

    def build(self, node: Node, name: str, with_labels: bool = True) -> Any:
        if node not in self._built:
            built_by, revision = KINDS[node.kind]
            if revision is not None:
                self.require_revision(node.revision, node.kind, revision)
            built = pkgutil.resolve_name(f"propagate.{built_by}")(node, self, name)
            self._built[node] = built, _as_used(built, node.settings)
        plain, labelled = self._built[node]
        return labelled if with_labels else plain

    def stage(self, node: Node, name: str) -> Stage:
        if not isinstance(stage := self.build(node, name), Stage):
            raise TypeError("it has no pixels")
        return stage

    def values(self, node: Node, name: str, as_amounts: bool = False) -> Stage:
        stage = self.stage(node.inputs["values"], name)
        if as_amounts:
            return replace(stage, label=stage.label._replace(is_categorical=False))
        return stage

    def require_revision(self, made_with: int | None, what: str, revision: int) -> None:
        if made_with != revision:
            raise Outdated(
                f"it was made with revision {made_with} of {what}, which is now {revision}"
            )

    @contextmanager
    def needing(self, name: str) -> Iterator[None]:
        try:
            yield
        except PropagateError as error:
            raise PropagateError(
                f"cannot verify {self.output} without its input {name}. {error}"
            ) from error

    def require_unchanged(self, node: Node, identity: Identity) -> list[str]:
        recorded, current = node.settings["identity"], identity.record()
        name = display_name(identity.path)
        if "fingerprint" in recorded:  # of format 1, which recorded nothing else but the encoding
            is_same = recorded["fingerprint"] == fingerprint(identity.path)
            changed, is_known = None if is_same else ITS_FILES, recorded["fingerprint"] is not None
            if is_same and recorded["encoding"] != current["encoding"]:
                return [
                    f"{name} is not read as it was for {self.output}, in its scale, offset, masks "
                    "or units. Where that changes a value, it shows as wrong pixels."
                ]
        else:
            changed = what_changed(recorded, current)
            is_known = can_compare_files(recorded, current)
        if changed and changed != ITS_FILES and self._is_migrated:
            raise Outdated(
                f"this release, or a sidecar that was edited, changes {name} in {changed}"
            )
        if changed:
            raise PropagateError(
                f"{name} has changed since {self.output} was made from it, in {changed}, so "
                "the two cannot be compared. Make the output again."
            )
        unknown = (
            f"no version of {name} can be compared with the recipe's, so a change to it would "
            "show as wrong pixels."
        )
        return [] if is_known else [unknown]


def _as_used(operand: Any, entry: Mapping[str, Any]) -> Any:
    """An operand with the units, precision and coordinates that its node recorded."""
    if isinstance(operand, Constant):
        return replace(operand, units=entry["units"]) if "units" in entry else operand
    if not isinstance(operand, Stage):
        return operand
    (operand,) = with_precision([operand], entry.get("precision", "float32"))
    label = operand.label
    if "units" in entry and entry["units"] != label.units:
        label = label._replace(units=entry["units"], units_by_user=False)
    label = label._replace(meaning=None)  # whatever it is, it was accepted when it was used
    return replace(operand, label=label, frame=with_labels(operand.frame, entry.get("labels", {})))
