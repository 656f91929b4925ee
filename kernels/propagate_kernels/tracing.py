"""Turn ordinary NumPy code into a graph, by calling it with stand-ins for its arrays.

Arithmetic is float32, or float64 where an operand is. Plain numbers are combined by NumPy itself,
in float64, and become run-time arguments of the kernel when they meet a stand-in. Elementary
functions give float32, unless a stand-in has the precision float64, which makes every step float64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate_kernels import elementary, elementary_64
from propagate_kernels.device import KernelError, UnsupportedError
from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.graph import BOOL, F32, F64, I64, U64, Expr, argument, constant
from propagate_kernels.layers import LayerFold, LayerIndex, on_layers

_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "fabs": abs,
    "sqrt": Expr.sqrt,
    "floor": elementary.floor,
    "floor_divide": elementary.floor_divide,
    "remainder": elementary.remainder,
    "square": lambda x: x * x,
    "radians": lambda x: x * (math.pi / 180),
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "rad2deg": lambda x: x * (180 / math.pi),
}
_ARITHMETIC_64: dict[str, Callable[..., Expr]] = _ARITHMETIC | {
    "floor_divide": elementary_64.floor_divide,
    "remainder": elementary_64.remainder,
}
_SELECTING: dict[str, Callable[..., Expr]] = {
    "minimum": lambda x, y: y.replace((x < y) | x.isnan(), x),
    "maximum": lambda x, y: y.replace((x > y) | x.isnan(), x),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Expr.equals,
    "not_equal": lambda x, y: ~x.equals(y),
    "isnan": Expr.isnan,
}
_LOGICAL: dict[str, Callable[..., Expr]] = {
    "bitwise_and": operator.and_,
    "logical_and": operator.and_,
    "bitwise_or": operator.or_,
    "logical_or": operator.or_,
    "invert": operator.invert,
    "logical_not": operator.invert,
}


def _unsupported(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} is not supported in a formula.")


class Traced(NDArrayOperatorsMixin):
    """Stands in for an array, and records what NumPy is asked to do with it.

    A type that wraps stand-ins has `wraps_formula_values`, and gets the first turn at an operation.
    """

    def __init__(self, node: Expr, precision: str = F32) -> None:
        self.node, self.precision = node, precision

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        if method != "__call__" or kwargs:
            _unsupported(f"this use of {ufunc.__name__}")
        return Traced(_apply(ufunc.__name__, args), _precision_of(args))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        if function is np.where and len(args) == 3:
            chosen, otherwise = _numbers(args[1:], _precision_of(args))
            return Traced(otherwise.replace(as_condition(args[0]), chosen), _precision_of(args))
        _unsupported(function.__name__)

    def fold(self, kind: str, axis: int, reverse: bool) -> Traced:
        """Accumulate along an axis; see `LayerFold`."""
        folded = LayerFold(kind, self.node, axis, reverse)
        return Traced(Expr("argument", F64, payload=folded), self.precision)

    def __bool__(self) -> NoReturn:
        _unsupported("a pixel's value in `if` (use np.where)")


@dataclass(frozen=True)
class TracedInteger:
    """Stored integers as they are, for operations on their bits. All are held in 64 bits."""

    node: Expr
    precision: str = F32
    """The precision of the floats that are made of it."""

    @property
    def is_signed(self) -> bool:
        return self.node.dtype == I64

    def constant(self, number: int) -> TracedInteger:
        return TracedInteger(
            argument(np.asarray(number, I64 if number < 0 else U64)), self.precision
        )

    def with_sign(self, is_signed: bool) -> TracedInteger:
        return TracedInteger(self.node.to(I64 if is_signed else U64), self.precision)

    def bitwise(self, name: str, other: TracedInteger) -> TracedInteger:
        x, y = self.node, other.node
        if name in ("bitwise_and", "bitwise_or"):
            return TracedInteger(x & y if name == "bitwise_and" else x | y, self.precision)
        # A processor shifts by the low bits of the distance alone.
        is_too_far = y.to(U64) > 63
        distance = y.replace(is_too_far, 63)
        shifted = x << distance if name == "left_shift" else x >> distance
        if name == "right_shift" and self.is_signed:
            return TracedInteger(shifted, self.precision)
        return TracedInteger(shifted.replace(is_too_far, constant(0, x.dtype)), self.precision)

    def compare(self, name: str, other: TracedInteger) -> Traced:
        return Traced(_SELECTING[name](self.node, other.node), self.precision)

    def as_value(self) -> Traced:
        return Traced(self.node.to(self.precision), self.precision)


def take(values: Sequence[Any], axis: int, layers: LayerIndex) -> list[Any]:
    """Some layers of each stand-in. A plain number holds for all layers."""
    taken = iter(
        on_layers([value.node for value in values if isinstance(value, Traced)], axis, layers)
    )
    return [Traced(next(taken), x.precision) if isinstance(x, Traced) else x for x in values]


def as_number(value: Any, dtype: str) -> Expr:
    """The node for a stand-in or a plain number, as `dtype`."""
    if isinstance(value, Traced):
        node = value.node
        return constant(0, dtype).replace(node, 1) if node.dtype == BOOL else node.to(dtype)
    with np.errstate(over="ignore"):
        return argument(np.asarray(value, dtype))


def as_condition(value: Any) -> Expr:
    """The node that is true where a stand-in or a plain number is."""
    if _is_condition(value) and isinstance(value, Traced):
        return value.node
    return ~as_number(value, _precision_of((value,))).equals(0)


def _is_condition(value: Any) -> bool:
    if isinstance(value, Traced):
        return value.node.dtype == BOOL
    return np.asarray(value).dtype == bool


def _precision_of(values: tuple[Any, ...]) -> str:
    return F64 if any(getattr(value, "precision", F32) == F64 for value in values) else F32


def _numbers(values: tuple[Any, ...], precision: str) -> list[Expr]:
    has_float64 = any(isinstance(value, Traced) and value.node.dtype == F64 for value in values)
    return [as_number(value, F64 if has_float64 else precision) for value in values]


def _apply(name: str, args: tuple[Any, ...]) -> Expr:
    precision = _precision_of(args)
    if name in _LOGICAL:
        if not name.startswith("logical") and not all(map(_is_condition, args)):
            _unsupported("&, | or ~ on computed numbers (put each comparison in parentheses)")
        return _LOGICAL[name](*map(as_condition, args))
    if name in _SELECTING:
        return _SELECTING[name](*_numbers(args, precision))
    if name not in _ARITHMETIC and name not in FUNCTIONS:
        _unsupported(name)
    if name != "multiply" and all(map(_is_condition, args)):
        # NumPy would add booleans as `or`, and take their exp in float16.
        _unsupported(f"{name} of comparisons alone (use np.where to make numbers of them)")

    nodes = _numbers(args, precision)
    for value, node in zip(args, nodes, strict=True):
        if not isinstance(value, Traced) and np.isinf(node.payload) and math.isfinite(value):
            raise KernelError(
                f"the constant {value:g} is too large for float32. "
                'Rescale it, or compute in float64 with `dtype="float64"`.'
            )
    if name in _ARITHMETIC:
        return (_ARITHMETIC_64 if precision == F64 else _ARITHMETIC)[name](*nodes)
    if name == "power" and not isinstance(args[1], Traced) and args[1] == 2:
        return nodes[0] * nodes[0]
    return Expr(name, precision, tuple(nodes))
