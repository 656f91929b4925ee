"""Forward-mode differentiation of a formula.

A `Dual` wraps whatever the formula is being evaluated on, so the derivative joins the kernel's
graph, the float64 reference and the error bound alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate.errors import PropagateError
from propagate.numerics.functions import BY_ANY_NAME, UnaryFunction, Value, isnan, log, where
from propagate.numerics.layers import FoldKind, fold


def _flat(*_: Value) -> Value:
    """The slope of a staircase, between its steps."""
    return np.float64(0)


def _power_by_base(f: Value, d: Value, x: Value, y: Value) -> Value:
    return d * where(y == 0, 0.0, y * x ** (y - 1))


def _power_by_exponent(f: Value, d: Value, x: Value, y: Value) -> Value:
    return d * where(x == 0, 0.0, f * log(x))


# One rule for each argument of a function: that argument's share of the derivative, from the
# function's result f, the argument's own derivative d, and the arguments x and y.
_RULES: dict[str, tuple[Callable[..., Value], ...]] = {
    "add": (lambda f, d, x, y: d, lambda f, d, x, y: d),
    "subtract": (lambda f, d, x, y: d, lambda f, d, x, y: -d),
    "multiply": (lambda f, d, x, y: d * y, lambda f, d, x, y: x * d),
    "divide": (lambda f, d, x, y: d / y, lambda f, d, x, y: -(f / y) * d),
    "power": (_power_by_base, _power_by_exponent),
    "minimum": (
        lambda f, d, x, y: np.where(x <= y, d, 0.0),
        lambda f, d, x, y: np.where(x <= y, 0.0, d),
    ),
    "maximum": (
        lambda f, d, x, y: np.where(x >= y, d, 0.0),
        lambda f, d, x, y: np.where(x >= y, 0.0, d),
    ),
    "negative": (lambda f, d, x: -d,),
    "positive": (lambda f, d, x: d,),
    "absolute": (lambda f, d, x: np.where(x < 0, -d, d),),
    "square": (lambda f, d, x: 2 * x * d,),
    "sqrt": (lambda f, d, x: d / (2 * f),),
    "exp": (lambda f, d, x: f * d,),
    "expm1": (lambda f, d, x: np.exp(x) * d,),
    "log": (lambda f, d, x: d / x,),
    "log10": (lambda f, d, x: d / (x * math.log(10)),),
    "sin": (lambda f, d, x: np.cos(x) * d,),
    "cos": (lambda f, d, x: -np.sin(x) * d,),
    "tan": (lambda f, d, x: (1 + f * f) * d,),
    "arcsin": (lambda f, d, x: d / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda f, d, x: -d / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda f, d, x: d / (1 + x * x),),
    "arctan2": (
        lambda f, d, y, x: d * x / (x * x + y * y),
        lambda f, d, y, x: -d * y / (x * x + y * y),
    ),
    "floor": (_flat,),
    "floor_divide": (_flat, _flat),
    "remainder": (lambda f, d, x, y: d, lambda f, d, x, y: -(x // y) * d),
    "radians": (lambda f, d, x: np.radians(d),),
    "degrees": (lambda f, d, x: np.degrees(d),),
}


class Dual(NDArrayOperatorsMixin):
    """A value and its derivative by one operand."""

    wraps_formula_values = True

    def __init__(self, value: Value, derivative: Value) -> None:
        self.value, self.derivative = value, derivative

    def chain_rule(self, function: UnaryFunction, slope: UnaryFunction) -> Dual:
        """Apply a function whose derivative is known; see `with_slope`."""
        return Dual(function(self.value), slope(self.value) * self.derivative)

    def fold(self, kind: FoldKind, axis: int, reverse: bool) -> Value:
        """A maximum counts as a constant. Formulas use one only as a shift that cancels."""
        value = fold(self.value, kind, axis, reverse)
        if kind == "maximum":
            return value
        in_every_layer = where(isnan(self.value), math.nan, self.derivative)
        return Dual(value, fold(in_every_layer, kind, axis, reverse))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = BY_ANY_NAME.get(ufunc.__name__)
        values = [value_of(arg) for arg in args]
        if function is not None and function.gives_condition:
            return ufunc(*values)
        if function is None or method != "__call__" or kwargs:
            raise PropagateError(
                f"{ufunc.__name__} cannot be differentiated as it is used in this formula."
            )
        result = ufunc(*values)
        shares = [
            rule(result, arg.derivative, *values)
            for rule, arg in zip(_RULES[function.name], args, strict=True)
            if isinstance(arg, Dual)
        ]
        return Dual(result, sum(shares[1:], shares[0]))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where and len(args) == 3:
            condition, *branches = args
            return Dual(
                np.where(value_of(condition), *map(value_of, branches)),
                np.where(value_of(condition), *map(derivative_of, branches)),
            )
        raise PropagateError(f"{function.__name__} cannot be differentiated.")


def value_of(number: Value) -> Value:
    return number.value if isinstance(number, Dual) else number


def derivative_of(number: Value) -> Value:
    return number.derivative if isinstance(number, Dual) else np.float64(0)
