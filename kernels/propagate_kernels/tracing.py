"""Turn ordinary NumPy code into a graph, by calling it with stand-ins for its arrays.

Arithmetic is float32, or float64 where an operand is. Plain numbers are combined by NumPy itself,
in float64, and become run-time arguments of the kernel when they meet a stand-in.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate_kernels import rounding
from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.errors import KernelError, UnsupportedError
from propagate_kernels.folds import Fold
from propagate_kernels.graph import BOOL, F32, F64, Node, argument, constant

_ARITHMETIC: dict[str, Callable[..., Node]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "fabs": abs,
    "sqrt": Node.sqrt,
    "floor": rounding.floor,
    "floor_divide": rounding.floor_divide,
    "remainder": rounding.remainder,
    "square": lambda x: x * x,
    "radians": lambda x: x * (math.pi / 180),
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "rad2deg": lambda x: x * (180 / math.pi),
}
_SELECTING: dict[str, Callable[..., Node]] = {
    "minimum": lambda x, y: y.replace((x < y) | x.isnan(), x),
    "maximum": lambda x, y: y.replace((x > y) | x.isnan(), x),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Node.equals,
    "not_equal": lambda x, y: ~x.equals(y),
    "isnan": Node.isnan,
}
_LOGICAL: dict[str, Callable[..., Node]] = {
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

    def __init__(self, node: Node) -> None:
        self.node = node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        if method != "__call__" or kwargs:
            _unsupported(f"this use of {ufunc.__name__}")
        return Traced(_apply(ufunc.__name__, args))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        if function is np.where and len(args) == 3:
            chosen, otherwise = _numbers(args[1:])
            return Traced(otherwise.replace(as_condition(args[0]), chosen))
        _unsupported(function.__name__)

    def fold(self, kind: str, axis: int, reverse: bool) -> Traced:
        """Accumulate along an axis; see `Fold`."""
        return Traced(Node("argument", F64, payload=Fold(kind, self.node, axis, reverse)))

    def __bool__(self) -> NoReturn:
        _unsupported("a pixel's value in `if` (use np.where)")


def as_number(value: Any, dtype: str) -> Node:
    """The node for a stand-in or a plain number, as `dtype`."""
    if isinstance(value, Traced):
        node = value.node
        return constant(0, dtype).replace(node, 1) if node.dtype == BOOL else node.to(dtype)
    with np.errstate(over="ignore"):
        return argument(np.asarray(value, dtype))


def as_condition(value: Any) -> Node:
    """The node that is true where a stand-in or a plain number is."""
    if _is_condition(value) and isinstance(value, Traced):
        return value.node
    return ~as_number(value, F32).equals(0)


def comparison(name: str, x: Node, y: Node) -> Node:
    """Compare two nodes by the comparison that NumPy has under this name, such as `less`."""
    return _SELECTING[name](x, y)


def _is_condition(value: Any) -> bool:
    if isinstance(value, Traced):
        return value.node.dtype == BOOL
    return np.asarray(value).dtype == bool


def _has_float64(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Traced) and value.node.dtype == F64 for value in values)


def _numbers(values: tuple[Any, ...]) -> list[Node]:
    return [as_number(value, F64 if _has_float64(values) else F32) for value in values]


def _apply(name: str, args: tuple[Any, ...]) -> Node:
    if name in _LOGICAL:
        if not name.startswith("logical") and not all(map(_is_condition, args)):
            _unsupported("&, | or ~ on computed numbers (put each comparison in parentheses)")
        return _LOGICAL[name](*map(as_condition, args))
    if name in _SELECTING:
        return _SELECTING[name](*_numbers(args))
    if name not in _ARITHMETIC and name not in FUNCTIONS:
        _unsupported(name)
    if name != "multiply" and all(map(_is_condition, args)):
        # NumPy would add booleans as `or`, and take their exp in float16.
        _unsupported(f"{name} of comparisons alone (use np.where to make numbers of them)")

    nodes = _numbers(args)
    for value, node in zip(args, nodes, strict=True):
        if not isinstance(value, Traced) and np.isinf(node.payload) and math.isfinite(value):
            raise KernelError(
                f"the constant {value:g} is too large for float32. "
                "Rescale it, or use the reference back end."
            )
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*nodes)
    if name == "power" and not isinstance(args[1], Traced) and args[1] == 2:
        return nodes[0] * nodes[0]
    return Node(name, F32, tuple(nodes))
