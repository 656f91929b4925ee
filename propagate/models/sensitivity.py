"""Derivatives of a model, and the first-order uncertainty that follows from them."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import partial, reduce

import numpy as np

from propagate import units
from propagate.engine.formula import Formula, Outcome, Product, Values
from propagate.errors import PropagateError, unknown
from propagate.models.setup import Setup, Units
from propagate.numerics.dual import Dual, derivative_of, value_of
from propagate.numerics.functions import isnan, maximum, sqrt, square, where
from propagate.numerics.layers import Layers
from propagate.units import Stated


def sigma_name(operand: str) -> str:
    """The name under which an operand's sigma is an operand too. Its space keeps it unique."""
    return f"sigma {operand}"


def gradient(setup: Setup, given: Units, by: str) -> Product:
    product = _differentiable(setup, [by])
    unit = product.units
    if unit and not given[by].is_plain:
        unit = f"{unit}/({given[by].text})"
    return _without_checks(product)._replace(
        formula=partial(_gradient, product.formula, by),
        name=f"d_{product.name}_d_{by}",
        long_name=f"derivative of {product.long_name} by {by}",
        units=unit,
        call={**(product.call or {}), "gradient": by},
    )


def uncertainty(setup: Setup, given: Units, uncertain: list[str]) -> Product:
    product = _differentiable(setup, uncertain)
    factors = {name: _sigma_factor(given[name], given[sigma_name(name)]) for name in uncertain}
    return _without_checks(product)._replace(
        formula=partial(_uncertainty, product.formula, factors),
        operands=(*product.operands, *map(sigma_name, uncertain)),
        name=f"{product.name}_sigma",
        long_name=f"standard deviation of {product.long_name}",
        warnings={
            f"negative_sigma_{name}": f"the sigma of {name} is negative at {{}} pixels."
            for name in uncertain
        },
        call={**(product.call or {}), "sigma": uncertain},
    )


def _without_checks(product: Product) -> Product:
    """What is expected of a model's result does not hold for its derivatives."""
    return product._replace(warnings={}, is_fraction=False, error_floor=0.0)


def _differentiable(setup: Setup, names: list[str]) -> Product:
    if setup.layering is not None:
        raise PropagateError(
            "gradients and uncertainties are for models that work pixel by pixel, "
            "so not for column or normalize."
        )
    if len(setup.products) > 1:
        raise PropagateError("gradients and uncertainties are for formulas with one result.")
    if not names:
        raise PropagateError("give the standard deviation of at least one operand.")
    for name in names:
        if name not in setup.products[0].operands:
            raise unknown("operand of this call", name, setup.products[0].operands)
    return setup.products[0]


def _sigma_factor(operand: Stated, sigma: Stated) -> float:
    """A sigma is a difference, so it takes no offset. With no unit it is in the operand's."""
    if sigma.text is None or (sigma.is_plain and operand.is_plain):
        return 1.0
    factor = units.ratio(sigma.text, operand.text) if operand.text else None
    if factor is None:
        raise PropagateError(
            f"the sigma of {operand.name} is in {sigma.text}, which does not convert to the units "
            f"of {operand.name} ({operand.text or 'none'}). Give both in the same kind of unit."
        )
    return factor


def _gradient(formula: Formula, by: str, values: Values, layers: Layers) -> Outcome:
    result = formula({**values, by: Dual(values[by], np.float64(1))}, layers).value
    return Outcome(where(isnan(value_of(result)), math.nan, derivative_of(result)))


def _uncertainty(
    formula: Formula, factors: Mapping[str, float], values: Values, layers: Layers
) -> Outcome:
    terms = [
        abs(_gradient(formula, name, values, layers).value * (values[sigma_name(name)] * factor))
        for name, factor in factors.items()
    ]
    cases = {f"negative_sigma_{name}": values[sigma_name(name)] < 0 for name in factors}
    if len(terms) == 1:
        return Outcome(terms[0], cases)
    # Squares of the terms themselves would underflow from 1e-19 on.
    largest = reduce(lambda a, b: maximum(a, b), terms)
    total = largest * sqrt(reduce(operator.add, [square(term / largest) for term in terms]))
    return Outcome(where((largest == 0) | (largest == math.inf), largest, total), cases)
