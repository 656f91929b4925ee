"""Check a call of a model, and make its plan."""

from __future__ import annotations

import math
from collections.abc import Mapping

from propagate.engine.choices import BACKENDS
from propagate.engine.formula import Outcome, Product, Values
from propagate.engine.kernel import require_traceable
from propagate.engine.plan import Plan
from propagate.errors import PropagateError, unknown
from propagate.models import sensitivity
from propagate.models.declaration import Model
from propagate.models.dimensions import lay_out
from propagate.models.operands import Opening, resolve
from propagate.sources.field import Field
from propagate.stages.constant import Constant


def make_plan(
    model: Model,
    arguments: Mapping[str, object],
    backend: str = "auto",
    opening: Opening | None = None,
    *,
    gradient: str | None = None,
    sigmas: Mapping[str, object] | None = None,
) -> Plan:
    """Files are opened, but no pixel is read.

    With `gradient` the product is that derivative. With `sigmas` the standard deviation follows
    the model's own result.
    """
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    if not isinstance(sigmas or {}, Mapping):
        raise PropagateError(
            f'give the sigmas by operand, as in {{"path": "2 m"}}, not {sigmas!r}.'
        )
    operands, options = model.bind(arguments)
    everything = operands | {sensitivity.sigma_name(k): v for k, v in (sigmas or {}).items()}
    resolved = {
        name: resolve(name, value, opening or Opening()) for name, value in everything.items()
    }
    inputs = {name: found for name, (found, _) in resolved.items()}
    given = {name: stated for name, (_, stated) in resolved.items()}
    constants = {name: one for name, one in inputs.items() if isinstance(one, Constant)}

    setup = model.set_up({name: given[name] for name in operands}, options)
    call = {"model": model.name, **model.recipe, "options": options}
    setup = setup._replace(products=tuple(one._replace(call=call) for one in setup.products))
    products = setup.products
    if gradient is not None:
        products = (sensitivity.gradient(setup, given, gradient),)
    if sigmas is not None:
        products += (sensitivity.uncertainty(setup, given, list(sigmas)),)
    for name, constant in constants.items():
        if setup.folds_numbers and isinstance(constant.value, float) and math.isnan(constant.value):
            raise PropagateError(f"{name} is NaN, so every pixel would be nodata.")

    fields, frame, axis, warnings = lay_out(inputs, setup)
    reduces = setup.layering is not None and setup.layering.reduces
    result = frame.without(axis) if axis and reduces else frame
    warnings = [text for field in fields.values() for text in field.warnings] + warnings
    plan = Plan(
        products,
        fields,
        constants,
        frame,
        result,
        backend,
        axis,
        setup.in_float64,
        tuple(dict.fromkeys(warnings)),
    )
    if backend != "reference":
        require_traceable(plan)
    return plan


def copying_plan(field: Field, name: str = "values") -> Plan:
    """Gives a field's own values. It has no recipe, and nothing to verify."""
    product = Product(_copy, ("values",), name, field.long_name or name, field.units)
    return Plan(
        (product,), {"values": field}, {}, field.frame, field.frame, "cpu", warnings=field.warnings
    )


def _copy(values: Values, layers: object) -> Outcome:
    return Outcome(values["values"])
