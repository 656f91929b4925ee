"""Call a model from Python, and return the kind of array that it was given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from propagate.api.arrays import computed, deferred, is_deferred
from propagate.engine.plan import Plan
from propagate.errors import PropagateError, warn
from propagate.models.declaration import Model, Operand
from propagate.models.planner import make_plan
from propagate.models.user_formula import inside_formula
from propagate.raster.array import Array, is_lazy
from propagate.sources.attachment import attach, carried, is_labelled
from propagate.sources.field import Field

if TYPE_CHECKING:
    import xarray as xr


def plan_call(
    model: Model,
    arguments: Mapping[str, Operand],
    gradient: str | None = None,
    sigmas: Mapping[str, Operand] | None = None,
) -> Plan:
    """`arguments` may hold `backend`."""
    if inside_formula.get():
        raise PropagateError(
            f"{model.name} cannot be called inside a formula. Write it out in NumPy, or pass its "
            "result as an operand."
        )
    rest = {name: value for name, value in arguments.items() if name != "backend"}
    plan = make_plan(
        model, rest, arguments.get("backend", "auto"), gradient=gradient, sigmas=sigmas
    )
    already_shown = {
        text for value in rest.values() for text in getattr(carried(value), "warnings", ())
    }
    warn(text for text in plan.warnings if text not in already_shown)
    return plan


def call(model: Model, arguments: Mapping[str, Operand]) -> Any:
    return result_of(plan_call(model, arguments), arguments.values())


def result_of(plan: Plan, passed: Iterable[Operand]) -> Any:
    """DataArrays if any of what was passed is one or is a file, and else bare arrays."""
    operands = [value[0] if isinstance(value, tuple) and value else value for value in passed]
    labelled = any(map(is_labelled, operands)) or any(f.source for f in plan.fields.values())
    lazy = is_deferred(plan)
    if lazy:
        plan = replace(
            plan, fields={name: _with_own_copy(one) for name, one in plan.fields.items()}
        )
    singles = [replace(plan, products=(product,)) for product in plan.products]
    arrays = [deferred(single) for single in singles] if lazy else computed(plan)
    results = tuple(
        _label(single, array, lazy) if labelled else array
        for single, array in zip(singles, arrays, strict=True)
    )
    return results[0] if len(results) == 1 else results


def _with_own_copy(field: Field) -> Field:
    """The caller may change an array before a lazy result is computed."""
    if field.array is None or is_lazy(field.array):
        return field
    return replace(field, array=field.array.copy())


def _label(plan: Plan, data: Array, lazy: bool) -> xr.DataArray:
    from propagate.output.dataarray import to_xarray

    (product,) = plan.products
    attrs = {"long_name": product.long_name} | ({"units": product.units} if product.units else {})
    array = to_xarray(plan.result, data, attrs, product.name)
    if lazy:
        attach(array, plan)
    return array
