"""The table of all that a formula may do. The parser, the help and the tolerances come from it.

A new row needs a kernel (`propagate_kernels/tracing.py`), an interval rule (`interval.py`) and a
derivative (`dual.py`); a test holds every row to that. The rows are callable, and import NumPy only
then, so that a model can be written with them and still be declared quickly.

A formula is called with float64 arrays, or with one of the types that stand in for them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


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


LARGEST_ANGLE = {"float32": 2.0**20, "float64": 2.0**40}
"""In radians. Beyond this, sin, cos and tan give nodata."""
LARGEST_QUOTIENT = {"float32": 2.0**28, "float64": 2.0**50}
"""Where x // y is beyond this, x % y gives nodata."""


class Function(NamedTuple):
    name: str
    """As NumPy calls it."""
    arity: int
    written: str | None
    """Its name or its operator in a formula that is text; None if only Python can call it."""
    ulps: float = 0
    """The bound on its error, in units in the last place of float32.

    0 if it is exact, or made of correctly rounded steps that the interval rule follows.
    """
    gives_condition: bool = False
    aliases: tuple[str, ...] = ()
    """NumPy's other names for it."""

    @property
    def ulps_64(self) -> float:
        """The bound on its error in float64, in units in the last place."""
        return self.ulps and max(self.ulps, 2)

    def __call__(self, *args: Value | Condition) -> Value:
        import numpy

        result: Value = getattr(numpy, self.name)(*args)
        return result


FUNCTIONS: dict[str, Function] = {}
"""Every row, under the name that NumPy has for its function."""


def _row(
    name: str,
    arity: int,
    written: str | None,
    ulps: float = 0,
    gives_condition: bool = False,
    aliases: tuple[str, ...] = (),
) -> Function:
    FUNCTIONS[name] = Function(name, arity, written, ulps, gives_condition, aliases)
    return FUNCTIONS[name]


add = _row("add", 2, "+")
subtract = _row("subtract", 2, "-")
multiply = _row("multiply", 2, "*")
divide = _row("divide", 2, "/")
power = _row("power", 2, "**", ulps=2)
floor_divide = _row("floor_divide", 2, "//")
remainder = _row("remainder", 2, "%")
positive = _row("positive", 1, "+")
negative = _row("negative", 1, "-")
square = _row("square", 1, None)

less = _row("less", 2, "<", gives_condition=True)
less_equal = _row("less_equal", 2, "<=", gives_condition=True)
greater = _row("greater", 2, ">", gives_condition=True)
greater_equal = _row("greater_equal", 2, ">=", gives_condition=True)
equal = _row("equal", 2, "==", gives_condition=True)
not_equal = _row("not_equal", 2, "!=", gives_condition=True)
isnan = _row("isnan", 1, None, gives_condition=True)
logical_and = _row("logical_and", 2, "&", gives_condition=True, aliases=("bitwise_and",))
logical_or = _row("logical_or", 2, "|", gives_condition=True, aliases=("bitwise_or",))
logical_not = _row("logical_not", 1, "~", gives_condition=True, aliases=("invert",))

where = _row("where", 3, "where")
minimum = _row("minimum", 2, "minimum")
maximum = _row("maximum", 2, "maximum")
clip = _row("clip", 3, "clip")
absolute = _row("absolute", 1, "abs", aliases=("fabs",))
floor = _row("floor", 1, "floor")
sqrt = _row("sqrt", 1, "sqrt")
exp = _row("exp", 1, "exp", ulps=1)
expm1 = _row("expm1", 1, "expm1", ulps=2)
log = _row("log", 1, "log", ulps=1)
log10 = _row("log10", 1, "log10", ulps=1)
sin = _row("sin", 1, "sin", ulps=2)
cos = _row("cos", 1, "cos", ulps=2)
tan = _row("tan", 1, "tan", ulps=4)
arcsin = _row("arcsin", 1, "arcsin", ulps=1)
arccos = _row("arccos", 1, "arccos", ulps=1)
arctan = _row("arctan", 1, "arctan", ulps=1)
arctan2 = _row("arctan2", 2, "arctan2", ulps=1)
radians = _row("radians", 1, "radians", aliases=("deg2rad",))
degrees = _row("degrees", 1, "degrees", aliases=("rad2deg",))

BIT_OPERATIONS = {
    row.name: row
    for row in (
        Function("bitwise_and", 2, "&"),
        Function("bitwise_or", 2, "|"),
        Function("left_shift", 2, "<<"),
        Function("right_shift", 2, ">>"),
    )
}
"""These work on stored integers, exactly, and so need no interval rule; see `bits.py`."""

BY_ANY_NAME = {name: row for row in FUNCTIONS.values() for name in (row.name, *row.aliases)}


CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
"""The names that a formula in text knows without being given them."""


def summary(with_constants: bool = False) -> str:
    """For help and errors: the operators, and then the functions by name."""
    written = dict.fromkeys(
        row.written for row in (*FUNCTIONS.values(), *BIT_OPERATIONS.values()) if row.written
    )
    operators = " ".join(text for text in written if not text.isidentifier())
    *names, last = (text for text in written if text.isidentifier())
    text = f"{operators}, {', '.join(names)} and {last}"
    return f"{text}, and the constants {', '.join(CONSTANTS)}" if with_constants else text
