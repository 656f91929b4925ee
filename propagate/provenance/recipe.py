"""The record, kept in an output's tags, of how it was made."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from propagate.engine.formula import Product
from propagate.engine.plan import Plan
from propagate.errors import PropagateError, redact
from propagate.paths import is_local, relative_path
from propagate.sources.field import Field
from propagate.sources.identity import what_changed
from propagate.version import __version__

FORMAT = 2

Recipe = dict[str, Any]
"""Parsed JSON, with the keys that docs/outputs.md lists."""
OperandEntry = dict[str, Any]

_REQUIRED = {"model": str, "options": dict, "operands": dict, "output": dict, "backend": str}


def make_recipe(
    plan: Plan, product: Product, folder: str, output: Mapping[str, object], job: str | None
) -> Recipe | None:
    """Paths are relative to `folder`, so that outputs can move together with their inputs."""
    if product.call is None:
        return None
    operands = {
        name: {"value": str(plan.constants[name])}
        if name in plan.constants
        else _operand(plan.fields[name], folder)
        for name in product.operands
    }
    recipe = {"format": FORMAT, "propagate": __version__, **product.call}
    recipe |= {"operands": operands, "output": dict(output), "backend": plan.backend}
    if job is not None:
        recipe["job"] = relative_path(job, folder)
    return dict(json.loads(json.dumps(recipe)))


def _operand(field: Field, folder: str) -> OperandEntry:
    if field.origin is None or field.origin.relabelled:
        return {"array": str(field)}
    origin, path = field.origin, field.origin.spec.path
    entry: OperandEntry = {
        "path": relative_path(path, folder) if is_local(path) else redact(path),
        "keys": origin.spec.keys(),
        "identity": origin.identity.record(),
    }
    if origin.like is not None:
        entry |= {"like": origin.like.to_dict(), "resampling": origin.resampling}
    return entry


def parse_recipe(text: str | None, name: str) -> Recipe:
    if text is None:
        raise PropagateError(
            f"{name} has no recipe. Only a model's own result gets one when it is saved."
        )
    try:
        recipe = json.loads(text)
        is_newer = recipe["format"] > FORMAT
        is_whole = is_newer or all(isinstance(recipe[key], kind) for key, kind in _REQUIRED.items())
    except (ValueError, TypeError, KeyError):
        is_whole = False
    if not is_whole:
        raise PropagateError(f"the recipe of {name} is damaged.")
    if is_newer:
        raise PropagateError(
            f"the recipe of {name} has format {recipe['format']}, and propagate {__version__} "
            f"reads up to {FORMAT}. Upgrade propagate."
        )
    return dict(recipe)


def gives_same_pixels(old: Recipe, new: Recipe) -> bool:
    """Never true of remote inputs, or of format 1, whose identities say too little to be sure."""
    if _without_inputs(old) != _without_inputs(new):
        return False
    for name, entry in new["operands"].items():
        if "value" in entry:
            continue
        if "identity" not in entry or entry["identity"]["files"] is None:
            return False
        if what_changed(old["operands"][name]["identity"], entry["identity"]):
            return False
    return True


def _without_inputs(recipe: Recipe) -> Recipe:
    """All that decides the pixels, apart from the identities of the inputs."""
    essence = {key: value for key, value in recipe.items() if key not in ("propagate", "job")}
    essence["backend"] = recipe["backend"] == "reference"  # the others give the same bits
    essence["operands"] = {
        name: {key: value for key, value in entry.items() if key != "identity"}
        for name, entry in recipe["operands"].items()
    }
    return essence
