"""Find a model by name, and make the plan that a stored recipe describes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from propagate.engine.plan import Plan
from propagate.errors import PropagateError, unknown
from propagate.models.catalog import MODELS, scaled_prod_exp
from propagate.models.declaration import Model, model_of
from propagate.models.expression import calc_model
from propagate.models.operands import Opening
from propagate.models.planner import make_plan
from propagate.models.sensitivity import sigma_name
from propagate.provenance.format1 import what_changed_since_format1
from propagate.provenance.recipe import Recipe
from propagate.raster.grid import Grid
from propagate.sources.identity import what_changed
from propagate.sources.paths import locate
from propagate.sources.spec import file_spec
from propagate.stages.constant import parse_constant


def find_model(name: str, formula: str | None = None, operands: Iterable[str] = ()) -> Model:
    if name == "calc":
        if not isinstance(formula, str):
            raise PropagateError('calc needs a formula, such as "exp(-2*b*lai)".')
        return calc_model(formula, operands)
    if name not in MODELS:
        raise unknown("model", name, [*MODELS, "calc"])
    return MODELS[name]


def rebuild(recipe: Recipe, folder: str, name: str) -> Plan:
    """Raises if an input is no longer what the output was made from."""
    in_python = [
        f"{key} was an array" for key, entry in recipe["operands"].items() if "array" in entry
    ]
    in_python += ["its formula is a Python function"] * (recipe["model"] == "fuse")
    in_python += ["its grid or labels were changed in Python"] * bool(recipe.get("relabelled"))
    if in_python:
        raise PropagateError(
            f"only Python can rebuild {name}: {in_python[0]}. Check the result there, with "
            "propagate.verify."
        )
    operands = {
        key: _operand(key, entry, folder, name) for key, entry in recipe["operands"].items()
    }
    sigmas = {key: operands.pop(sigma_name(key)) for key in recipe.get("sigma", ())} or None
    if recipe["model"] == scaled_prod_exp.__name__:
        model = model_of(scaled_prod_exp)
    else:
        model = find_model(recipe["model"], recipe.get("formula"), operands)
    arguments = operands | recipe["options"]
    plan = make_plan(model, arguments, "reference", gradient=recipe.get("gradient"), sigmas=sigmas)
    return replace(plan, products=plan.products[-1:])


def _operand(key: str, entry: dict[str, Any], folder: str, name: str) -> Any:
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
