"""exp((c·x)·y), the bare kernel under the other models.

All three are plain numbers [1]. Each step is rounded to float32 in that order, so the result has
the bits of three separate float32 operations.
"""

from typing import Annotated

from propagate.numerics.functions import exp
from propagate.ops.declaration import (
    Help,
    Operand,
    Options,
    Outcome,
    Product,
    Setup,
    Units,
    Values,
    declares_model,
)
from propagate.parameters import Backend


def _formula(values: Values, layers: object) -> Outcome:
    return Outcome(exp((values["c"] * values["x"]) * values["y"]))


def _set_up(units: Units, options: Options) -> Setup:
    for unit in units.values():
        if unit.form == "number":
            unit.require_plain()
    result = Product(_formula, tuple(units), "scaled_prod_exp", "exp((c·x)·y)", "1")
    return Setup((result,), folds_numbers=False, precision="float32")


@declares_model(_set_up)
def scaled_prod_exp(
    x: Annotated[Operand, Help("The first factor.")],
    y: Annotated[Operand, Help("The second factor.")],
    c: Annotated[Operand, Help("The coefficient.")],
    *,
    backend: Backend = "auto",
) -> None:
    """exp((c·x)·y), with each step rounded to float32 in that order."""
