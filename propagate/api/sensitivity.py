"""`propagate.gradient` and `propagate.uncertainty`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from propagate.api.call import plan_call, result_of
from propagate.models.declaration import Operand, model_of


def gradient(model: Callable[..., object], operand: str, /, **arguments: Operand) -> Any:
    """The derivative of a model by one operand, per unit of that operand as it was given.

    For one, `gradient(transmittance, "path", kappa=0.05, path=height)`.
    """
    return result_of(plan_call(model_of(model), arguments, gradient=operand), arguments.values())


def uncertainty(
    model: Callable[..., object], sigmas: Mapping[str, Operand], /, **arguments: Operand
) -> Any:
    """The first-order standard deviation of a model, for independent errors in its operands.

    For one, `uncertainty(transmittance, {"path": "2 m"}, kappa="0.3 dB/m", path=height)`. A sigma
    is any operand. With no unit it is in its operand's, and in °C it takes no offset.
    """
    plan = plan_call(model_of(model), arguments, sigmas=sigmas or {})
    return result_of(
        replace(plan, products=plan.products[1:]), [*arguments.values(), *sigmas.values()]
    )
