"""The formulas of a derivative and of a standard deviation, on dual numbers.

A slope here is a derivative, and not that of the ground.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import reduce

import numpy as np

from propagate.engine.product import Formula, Outcome, Values
from propagate.numerics.dual import Dual, derivative_of, value_of
from propagate.numerics.functions import Value, isnan, maximum, sqrt, square, where
from propagate.numerics.layers import Layers


def sigma_name(operand: str) -> str:
    """The name under which an operand's sigma is an operand too. Its space keeps it unique."""
    return f"sigma {operand}"


def slope_name(operand: str) -> str:
    return f"slope of {operand}"


def unchanged(values: Values, layers: object) -> Outcome:
    """The formula of a stage that only gives its one operand a new label."""
    return Outcome(values[""])


def _derivative(
    formula: Formula, values: Values, slopes: Mapping[str, Value], layers: Layers
) -> Value:
    duals = {name: Dual(values[name], slope) for name, slope in slopes.items()}
    result = formula({**values, **duals}, layers).value
    return where(isnan(value_of(result)), math.nan, derivative_of(result))


def slope_formula(
    formula: Formula,
    moved: tuple[str, ...],
    dependent: tuple[str, ...],
    sigma: tuple[str, float] | None,
    reduces: bool,
    values: Values,
    layers: Layers,
) -> Outcome:
    """How far a formula's result moves as one quantity does.

    The `moved` operands are that quantity, and move by 1 or by its sigma. The `dependent` ones were
    computed from it, and move by their slopes. `sigma` is the user's name for the quantity, and the
    factor that converts the sigma to its unit. `reduces` is true if the result has no layers.
    """
    step: Value = np.float64(1)
    cases = {}
    if sigma is not None:
        of, factor = sigma
        step = values[sigma_name(of)] * factor
        cases[f"negative_sigma_{of}"] = layers.maximum(-step) > 0 if reduces else step < 0
    slopes = dict.fromkeys(moved, step) | {name: values[slope_name(name)] for name in dependent}
    return Outcome(_derivative(formula, values, slopes, layers), cases)


def pointwise_sigma(
    formula: Formula, sigmas: Mapping[str, tuple[str, float]], values: Values, layers: Layers
) -> Outcome:
    """The standard deviation of one formula. `sigmas` has a name and a factor for each operand."""
    terms, cases = {}, {}
    for name, (of, factor) in sigmas.items():
        slope = _derivative(formula, values, {name: np.float64(1)}, layers)
        terms[name] = slope * (values[sigma_name(of)] * factor)
        cases[f"negative_sigma_{of}"] = values[sigma_name(of)] < 0
    return Outcome(in_quadrature(terms, layers).value, cases)


def in_quadrature(terms: Values, layers: object) -> Outcome:
    """sqrt(Σ term²)."""
    sizes = [abs(term) for term in terms.values()]
    if len(sizes) == 1:
        return Outcome(sizes[0])
    # Squares of the terms themselves would underflow from 1e-19 on.
    largest = reduce(lambda a, b: maximum(a, b), sizes)
    total = largest * sqrt(reduce(operator.add, [square(size / largest) for size in sizes]))
    return Outcome(where((largest == 0) | (largest == math.inf), largest, total))
