"""Make again the plan that a stored recipe describes."""

from __future__ import annotations

from dataclasses import replace

from propagate.engine.plan import Plan
from propagate.errors import PropagateError
from propagate.models.catalog import MODELS
from propagate.models.lookup import find_model
from propagate.models.operands import Opening
from propagate.models.planner import make_plan
from propagate.models.sensitivity import sigma_name
from propagate.paths import locate
from propagate.provenance.format1 import what_changed_since_format1
from propagate.provenance.recipe import OperandEntry, Recipe
from propagate.raster.grid import Grid
from propagate.sources.field import Field
from propagate.sources.identity import what_changed
from propagate.sources.spec import file_spec
from propagate.stages.constant import Constant, parse_constant


def replay(recipe: Recipe, folder: str, name: str) -> Plan:
    """Raises if an input is no longer what the output was made from."""
    if reason := _why_only_python(recipe):
        raise PropagateError(
            f"only Python can rebuild {name}: {reason}. Check the result there, with "
            "propagate.verify."
        )
    operands = {
        key: _operand(key, entry, folder, name) for key, entry in recipe["operands"].items()
    }
    sigmas = {key: operands.pop(sigma_name(key)) for key in recipe.get("sigma", ())} or None
    model = MODELS.get(recipe["model"]) or find_model(
        recipe["model"], recipe.get("formula"), operands
    )
    arguments = operands | recipe["options"]
    plan = make_plan(model, arguments, "reference", gradient=recipe.get("gradient"), sigmas=sigmas)
    return replace(plan, products=plan.products[-1:])


def _why_only_python(recipe: Recipe) -> str | None:
    for name, entry in recipe["operands"].items():
        if "array" in entry:
            return f"{name} was an array"
    if recipe["model"] == "fuse":
        return "its formula is a Python function"
    return "its grid or labels were changed in Python" if recipe.get("relabelled") else None


def _operand(key: str, entry: OperandEntry, folder: str, name: str) -> Constant | Field | None:
    if "value" in entry:
        return parse_constant(entry["value"])
    spec = file_spec(locate(entry["path"], folder), entry["keys"])
    like = Grid.from_dict(entry["like"]) if "like" in entry else None
    try:
        field = Opening(folder, like, entry.get("resampling", "nearest")).open(spec, direct=False)
    except PropagateError as error:
        raise PropagateError(f"cannot verify {name} without its input {key}. {error}") from error
    (identity,) = field.identities()
    if "identity" in entry:
        changed = what_changed(entry["identity"], identity.record())
        is_known = entry["identity"]["files"] is not None
    else:
        changed = what_changed_since_format1(entry, identity)
        is_known = entry["fingerprint"] is not None
    if changed:
        raise PropagateError(
            f"{spec.name} has changed since {name} was made from it, in {changed}, so the two "
            "cannot be compared. Make the output again."
        )
    if not is_known:
        remark = f"{spec.name} is not a local file, so a change to it would show as wrong pixels."
        field = replace(field, warnings=(*field.warnings, remark))
    return field
