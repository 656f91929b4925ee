"""What a formula is called with: float64 arrays, or one of the types that stand in for them.

NumPy is not imported here, so that models can be declared without it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol


class Condition(Protocol):
    """True or false at each pixel."""

    def __and__(self, other: Any, /) -> Condition: ...
    def __or__(self, other: Any, /) -> Condition: ...
    def __invert__(self) -> Any: ...


class Value(Protocol):
    """A number at each pixel, with NaN for nodata. A plain number is one too."""

    def __add__(self, other: Any, /) -> Value: ...
    def __radd__(self, other: Any, /) -> Value: ...
    def __sub__(self, other: Any, /) -> Value: ...
    def __rsub__(self, other: Any, /) -> Value: ...
    def __mul__(self, other: Any, /) -> Value: ...
    def __rmul__(self, other: Any, /) -> Value: ...
    def __truediv__(self, other: Any, /) -> Value: ...
    def __rtruediv__(self, other: Any, /) -> Value: ...
    def __pow__(self, other: Any, /) -> Value: ...
    def __neg__(self) -> Value: ...
    def __abs__(self) -> Value: ...
    def __lt__(self, other: Any, /) -> Condition: ...
    def __le__(self, other: Any, /) -> Condition: ...
    def __gt__(self, other: Any, /) -> Condition: ...
    def __ge__(self, other: Any, /) -> Condition: ...


UnaryFunction = Callable[[Value], Value]


def multiply_all(*factors: Value) -> Value:
    """The product, with plain numbers multiplied first, in float64, to cost one rounding in all."""
    coefficient: Value = math.prod(filter(_is_plain_number, factors), start=1.0)
    rasters = [factor for factor in factors if not _is_plain_number(factor)]
    if coefficient != 1 or not rasters:
        rasters.insert(0, coefficient)
    return functools.reduce(operator.mul, rasters)


def _is_plain_number(value: Value) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def with_slope(slope: UnaryFunction) -> Callable[[UnaryFunction], UnaryFunction]:
    """Give a function its own derivative, where differentiating its steps would lose digits."""

    def decorate(function: UnaryFunction) -> UnaryFunction:
        @functools.wraps(function)
        def differentiable(x: Value) -> Value:
            chain_rule = getattr(type(x), "chain_rule", None)
            return function(x) if chain_rule is None else chain_rule(x, function, slope)

        return differentiable

    return decorate
