"""Formulas given as text. They are parsed against an allow-list and never executed as Python."""

from __future__ import annotations

import ast
import math
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from propagate.errors import PropagateError, unknown
from propagate.models.declaration import Model, Parameter
from propagate.models.fusion import formula_setup

MAX_LENGTH, MAX_DEPTH = 2000, 100

_UNARY = ("abs", "sqrt", "exp", "expm1", "log", "log10", "sin", "cos", "tan", "radians")
_FUNCTIONS = dict.fromkeys(_UNARY, 1) | {"minimum": 2, "maximum": 2, "clip": 3, "where": 3}
_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_LOGIC: dict[type, Any] = {
    ast.BitAnd: np.logical_and,
    ast.And: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Or: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Not: np.logical_not,
}
_COMPARISONS: dict[type, Any] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_HINTS: dict[type, str] = {
    ast.BitXor: " A power is written **.",
    ast.IfExp: " Use where(condition, a, b).",
    ast.Attribute: " Write exp(x), not np.exp(x).",
    ast.Tuple: " A decimal point is written as in 0.5.",
}


def calc(formula: str, /, *, backend: str = "auto", **operands: Any) -> Any:
    """Compute a formula that is given as text, such as `calc("exp(-2*b*lai)", b=0.15, lai=lai)`.

    It may use arithmetic, `**`, comparisons, `&`, `|`, `~`, `where`, `minimum`, `maximum`, `clip`,
    `abs`, `sqrt`, `exp`, `expm1`, `log`, `log10`, `sin`, `cos`, `tan`, `radians`, `pi` and `nan`.
    """
    from propagate.api.call import call

    return call(calc_model(formula, operands), {**operands, "backend": backend})


def calc_model(formula: str, names: Iterable[str]) -> Model:
    expression = Expression(formula, list(names))
    setup = partial(formula_setup, expression, "result", expression.text, None)
    parameters = tuple(Parameter(name) for name in expression.names.values())
    return Model("calc", parameters, setup, recipe={"formula": expression.text})


class Expression:
    """A checked formula, to be called with its operands by keyword."""

    def __init__(self, text: str, names: list[str]) -> None:
        if len(text) > MAX_LENGTH:
            raise PropagateError(
                f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}."
            )
        self.text = " ".join(text.split())
        # Python's parser gives names in this normal form, in which ℓ is l.
        self.names = {unicodedata.normalize("NFKC", name): name for name in names}
        if len(self.names) < len(names):
            raise PropagateError(f"two of the operands' names count as one: {', '.join(names)}.")
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = getattr(error, "msg", None) or "it is nested too deeply"
            raise PropagateError(f"cannot read the formula {self.text!r}: {reason}.") from None
        used: set[str] = set()
        self._check(self._tree, used, 1)
        if unused := [name for key, name in self.names.items() if key not in used]:
            raise PropagateError(
                f"the formula does not use {', '.join(unused)}. Use it or leave it out."
            )

    def _check(self, node: ast.expr, used: set[str], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise PropagateError(f"the formula is nested more than {MAX_DEPTH} levels deep.")
        children: list[ast.expr] = []
        match node:
            case ast.Constant(value) if type(value) in (int, float) and abs(value) < 1e308:  # type: ignore[arg-type]
                pass
            case ast.Name(name):
                if name not in self.names and name not in _CONSTANTS:
                    problem = unknown("name", name, [*self.names, *_CONSTANTS])
                    raise PropagateError(f"{problem} Give it a value, as in {name}=FILE.")
                used.add(name)
            case ast.UnaryOp(_, operand):
                children = [operand]
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC or type(op) in _LOGIC:
                children = [left, right]
            case ast.BoolOp(_, values):
                children = values
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                children = [left, *others]
            case ast.Call(ast.Name(name), args, []):
                if name not in _FUNCTIONS:
                    raise unknown("function", name, _FUNCTIONS)
                if len(args) != _FUNCTIONS[name]:
                    raise PropagateError(
                        f"{name} takes {_FUNCTIONS[name]} arguments, not {len(args)}."
                    )
                children = args
            case _:
                culprit = getattr(node, "op", None) or getattr(node, "func", node)
                hint = _HINTS.get(type(culprit), "")
                raise PropagateError(f"{self._source(node)!r} is not supported in a formula.{hint}")
        if type(getattr(node, "op", None)) in _LOGIC and not all(map(_is_condition, children)):
            raise PropagateError(
                f"{self._source(node)!r} combines numbers, not comparisons. "
                "Put each comparison in parentheses: (a > 0) & (b < 1)."
            )
        for child in children:
            self._check(child, used, depth + 1)

    def _source(self, node: ast.expr) -> str | None:
        return ast.get_source_segment(self.text, node)

    def __call__(self, /, **operands: Any) -> Any:
        return _number(
            self._tree, _CONSTANTS | {key: operands[name] for key, name in self.names.items()}
        )


def _is_condition(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or type(getattr(node, "op", None)) in _LOGIC


def _number(node: ast.expr, values: Mapping[str, Any]) -> Any:
    value = _value(node, values)
    return np.where(value, 1.0, 0.0) if _is_condition(node) else value


def _value(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(int() | float() as value):
            return np.float64(value)
        case ast.Name(name):
            return values[name]
        case ast.Compare(left, ops, others):
            sides = [_number(side, values) for side in (left, *others)]
            pairs = zip(ops, sides, sides[1:], strict=False)
            return reduce(np.logical_and, [_COMPARISONS[type(op)](a, b) for op, a, b in pairs])
        case ast.Call(ast.Name("where"), [condition, *branches]):
            return np.where(_value(condition, values), *(_number(x, values) for x in branches))
        case ast.Call(ast.Name(name), args):
            return getattr(np, name)(*(_number(arg, values) for arg in args))
    operator = type(getattr(node, "op", None))
    children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    if operator in _ARITHMETIC:
        return _ARITHMETIC[operator](*(_number(child, values) for child in children))
    truths = [_value(child, values) for child in children]
    return _LOGIC[operator](*truths) if len(truths) == 1 else reduce(_LOGIC[operator], truths)
