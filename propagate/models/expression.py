"""Formulas given as text. They are parsed against an allow-list and never executed as Python."""

from __future__ import annotations

import ast
import itertools
import unicodedata
import warnings
from collections.abc import Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError, unknown
from propagate.numerics.functions import (
    CONSTANTS,
    FUNCTIONS,
    Function,
    logical_and,
    logical_not,
    logical_or,
    where,
)
from propagate.numerics.values import Value

MAX_LENGTH, MAX_DEPTH = 2000, 100

_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"},
    **{ast.UAdd: "+", ast.USub: "-"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.BitAnd: "&", ast.And: "&", ast.BitOr: "|", ast.Or: "|", ast.Invert: "~", ast.Not: "~"},
}
"""Python's operators, as the table of functions writes them."""
_AS_WRITTEN = {(row.written, row.arity): row for row in FUNCTIONS.values()}
_BY_NAME = {text: row for (text, _), row in _AS_WRITTEN.items() if text and text.isidentifier()}
_LOGIC = (logical_and, logical_or, logical_not)
_HINTS: dict[type, str] = {
    ast.BitXor: " A power is written **.",
    ast.IfExp: " Use where(condition, a, b).",
    ast.Attribute: " Write exp(x), not np.exp(x).",
    ast.Tuple: " A decimal point is written as in 0.5.",
}


class _Call(NamedTuple):
    function: Function
    args: tuple[_Term, ...]


_Term = _Call | str | float
"""A text is the name of an operand or of a constant."""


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
                tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = getattr(error, "msg", None) or "it is nested too deeply"
            raise PropagateError(f"cannot read the formula {self.text!r}: {reason}.") from None
        used: set[str] = set()
        self._root = self._term(tree, used, depth=1)
        if unused := [name for key, name in self.names.items() if key not in used]:
            raise PropagateError(
                f"the formula does not use {', '.join(unused)}. Use it or leave it out."
            )

    def _term(self, node: ast.expr, used: set[str], depth: int) -> _Term:
        """The node in terms of the table of functions. The names in it are added to `used`."""
        if depth > MAX_DEPTH:
            raise PropagateError(f"the formula is nested more than {MAX_DEPTH} levels deep.")

        def terms(*children: ast.expr) -> tuple[_Term, ...]:
            return tuple(self._term(child, used, depth + 1) for child in children)

        match node:
            case ast.Constant(int() | float() as value) if _is_number(value):
                return float(value)
            case ast.Name(name):
                if name not in self.names and name not in CONSTANTS:
                    problem = unknown("name", name, [*self.names, *CONSTANTS])
                    raise PropagateError(f"{problem} Give it a value, as in {name}=FILE.")
                used.add(name)
                return name
            case ast.UnaryOp(operator, operand):
                return self._operation(node, operator, terms(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return self._operation(node, operator, terms(left, right))
            case ast.BoolOp(operator, operands):
                return reduce(lambda *pair: self._operation(node, operator, pair), terms(*operands))
            case ast.Compare(left, operators, others) if {*map(type, operators)} <= {*_OPERATORS}:
                pairs = itertools.pairwise(terms(left, *others))
                links = map(partial(self._operation, node), operators, pairs)
                return reduce(lambda *pair: _Call(logical_and, pair), links)
            case ast.Call(ast.Name(name), args, []):
                if name not in _BY_NAME:
                    raise unknown("function", name, _BY_NAME)
                function = _BY_NAME[name]
                if len(args) != function.arity:
                    raise PropagateError(
                        f"{name} takes {function.arity} arguments, not {len(args)}."
                    )
                return _Call(function, terms(*args))
        culprit = getattr(node, "op", None) or getattr(node, "func", node)
        hint = _HINTS.get(type(culprit), "")
        raise PropagateError(f"{self._source(node)!r} is not supported in a formula.{hint}")

    def _operation(self, node: ast.expr, operator: ast.AST, args: tuple[_Term, ...]) -> _Call:
        function = _AS_WRITTEN[_OPERATORS[type(operator)], len(args)]
        if function in _LOGIC and not all(map(_is_condition, args)):
            raise PropagateError(
                f"{self._source(node)!r} combines numbers, not comparisons. "
                "Put each comparison in parentheses: (a > 0) & (b < 1)."
            )
        return _Call(function, args)

    def _source(self, node: ast.expr) -> str | None:
        return ast.get_source_segment(self.text, node)

    def __call__(self, /, **operands: Value) -> Value:
        values = CONSTANTS | {key: operands[name] for key, name in self.names.items()}
        return _as_number(self._root, values)


def _is_number(value: float) -> bool:
    return not isinstance(value, bool) and abs(value) < 1e308


def _is_condition(term: _Term) -> bool:
    return isinstance(term, _Call) and term.function.gives_condition


def _as_number(term: _Term, values: Mapping[str, Value]) -> Value:
    """A comparison counts as 1 or 0."""
    value = _evaluate(term, values)
    return where(value, 1.0, 0.0) if _is_condition(term) else value


def _evaluate(term: _Term, values: Mapping[str, Value]) -> Value:
    if isinstance(term, str):
        return values[term]
    if isinstance(term, float):
        return np.float64(term)
    function, args = term
    if function in _LOGIC:
        return function(*(_evaluate(arg, values) for arg in args))
    if function is where:
        return where(_evaluate(args[0], values), *(_as_number(arg, values) for arg in args[1:]))
    return function(*(_as_number(arg, values) for arg in args))
