"""Formulas given as text. They are parsed against an allow-list and never executed as Python."""

from __future__ import annotations

import ast
import itertools
import operator
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError, unknown
from propagate.numerics import bits
from propagate.numerics.functions import (
    BIT_OPERATIONS,
    CONSTANTS,
    FUNCTIONS,
    Function,
    Value,
    logical_and,
    logical_not,
    logical_or,
    summary,
    where,
)
from propagate.numerics.tape import Symbol

MAX_LENGTH, MAX_NESTING = 2000, 100

_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"},
    **{ast.FloorDiv: "//", ast.Mod: "%", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.UAdd: "+", ast.USub: "-"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.BitAnd: "&", ast.And: "&", ast.BitOr: "|", ast.Or: "|", ast.Invert: "~", ast.Not: "~"},
}
"""Python's operators, as the table of functions writes them."""
_AS_WRITTEN = {(row.written, row.arity): row for row in FUNCTIONS.values()}
_BY_NAME = {text: row for (text, _), row in _AS_WRITTEN.items() if text and text.isidentifier()}
_ON_BITS = {row.written: row for row in BIT_OPERATIONS.values()}
_LOGIC = (logical_and, logical_or, logical_not)
_WHOLE_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "power": operator.pow,
    "negative": operator.neg,
}
_HINTS: dict[type, str] = {
    ast.BitXor: " A power is written **.",
    ast.IfExp: " Use where(condition, a, b).",
    ast.Attribute: " Write exp(x), not np.exp(x).",
    ast.Tuple: " A decimal point is written as in 0.5.",
}


class _Call(NamedTuple):
    function: Function
    args: tuple[_Term, ...]


_Term = _Call | str | int | float
"""A part of a parsed formula. A str is the name of an operand or of a constant."""


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise PropagateError(
            f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}."
        )
    text = " ".join(text.split())
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = getattr(error, "msg", None) or "it is nested too deeply"
        raise PropagateError(f"cannot read the formula {text!r}: {reason}.") from None


def names_used(text: str, known: Iterable[str]) -> list[str]:
    """The names in a formula, spelt as they are known. Functions and constants are left out."""
    nodes = list(ast.walk(_parse(text)))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in functions]
    spelling = {unicodedata.normalize("NFKC", name): name for name in known}
    used = dict.fromkeys(node.id for node in sorted(names, key=lambda node: node.col_offset))
    return [spelling.get(name, name) for name in used if name in spelling or name not in CONSTANTS]


class Expression:
    """A checked formula, to be called with its operands by keyword."""

    def __init__(self, text: str, names: list[str]) -> None:
        self.text = " ".join(text.split())
        # Python's parser gives names in this normal form, in which ℓ is l.
        self.names = {unicodedata.normalize("NFKC", name): name for name in names}
        if len(self.names) < len(names):
            raise PropagateError(f"two of the operands' names count as one: {', '.join(names)}.")
        used: set[str] = set()
        self._root = self._term(_parse(text), used, depth=1)
        if unused := [name for key, name in self.names.items() if key not in used]:
            raise PropagateError(
                f"the formula does not use {', '.join(unused)}. Use it or leave it out."
            )

    def _term(self, node: ast.expr, used: set[str], depth: int) -> _Term:
        """The node in terms of the table of functions. The names in it are added to `used`."""
        if depth > MAX_NESTING:
            raise PropagateError(f"the formula is nested more than {MAX_NESTING} levels deep.")

        def terms(*children: ast.expr) -> tuple[_Term, ...]:
            return tuple(self._term(child, used, depth + 1) for child in children)

        match node:
            case ast.Constant(int() | float() as value) if _is_number(value):
                return value
            case ast.Name(name):
                if name not in self.names and name not in CONSTANTS:
                    problem = unknown("name", name, [*self.names, *CONSTANTS])
                    raise PropagateError(f"{problem} Give it a value, as in {name}=FILE.")
                used.add(name)
                return name
            case ast.UnaryOp(ast.Invert(), ast.Constant(int() as value)) if _is_number(value):
                return ~value
            case ast.UnaryOp(op, operand):
                return self._operation(node, op, terms(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._operation(node, op, terms(left, right))
            case ast.BoolOp(op, operands):
                return reduce(lambda *pair: self._operation(node, op, pair), terms(*operands))
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = terms(left, *others)
                # Python reads `a > 0 & b` as `a > (0 & b)`. Only `flags & 8 == 0` is as it looks.
                tests_bits = isinstance(left, ast.BinOp) and not _has_names(left.right)
                suspects = others if tests_bits else [left, *others]
                if any(map(self._joins_without_parentheses, suspects)):
                    raise self._needs_parentheses(node)
                pairs = itertools.pairwise(sides)
                links = map(partial(self._operation, node), ops, pairs)
                return reduce(lambda *pair: _Call(logical_and, pair), links)
            case ast.Call(ast.Name(name), args, []):
                if name == "isnan":
                    raise PropagateError(
                        "nodata in an operand is nodata in the result, so there is no isnan. To "
                        "give those pixels a value, add fill= to the operand."
                    )
                if name not in _BY_NAME:
                    raise _unknown_function(name)
                function = _BY_NAME[name]
                if len(args) != function.arity:
                    raise PropagateError(
                        f"{name} takes {function.arity} arguments, not {len(args)}."
                    )
                return _Call(function, terms(*args))
        culprit = getattr(node, "op", None) or getattr(node, "func", node)
        hint = _HINTS.get(type(culprit), "")
        raise PropagateError(f"{self._source(node)!r} is not supported in a formula.{hint}")

    def _operation(self, node: ast.expr, op: ast.AST, args: tuple[_Term, ...]) -> _Call:
        written = _OPERATORS[type(op)]
        if (
            isinstance(node, ast.BinOp)
            and written in _ON_BITS
            and not any(map(_is_condition, args))
        ):
            return _Call(_ON_BITS[written], args)
        function = _AS_WRITTEN.get((written, len(args)))
        if function is None or (function in _LOGIC and not all(map(_is_condition, args))):
            raise self._needs_parentheses(node)
        return _Call(function, args)

    def _joins_without_parentheses(self, node: ast.expr) -> bool:
        """Whether a node is an `a & b` or an `a | b` that the text has no parentheses around."""
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)):
            return False
        text = self.text.encode()
        before, after = text[: node.col_offset].rstrip(), text[node.end_col_offset :].lstrip()
        return not (before.endswith(b"(") and after.startswith(b")"))

    def _needs_parentheses(self, node: ast.expr) -> PropagateError:
        return PropagateError(
            f"{self._source(node)!r} combines numbers, not comparisons. "
            "Put each comparison in parentheses: (a > 0) & (b < 1). Compare bits too, as in "
            "((flags & 8) != 0) & (b < 1)."
        )

    def _source(self, node: ast.expr) -> str | None:
        return ast.get_source_segment(self.text, node)

    def __call__(self, /, **operands: Value) -> Value:
        values = CONSTANTS | {key: operands[name] for key, name in self.names.items()}
        return _as_number(self._root, values)


def _has_names(node: ast.expr) -> bool:
    return any(isinstance(part, ast.Name) for part in ast.walk(node))


def _is_number(value: float) -> bool:
    return not isinstance(value, bool) and abs(value) < 1e308


def _is_condition(term: _Term) -> bool:
    return isinstance(term, _Call) and term.function.gives_condition


def _as_number(term: _Term, values: Mapping[str, Value]) -> Value:
    """The value of a term, where a condition counts as 1 or 0."""
    value = _evaluate(term, values)
    return where(value, 1.0, 0.0) if _is_condition(term) else value


def _evaluate(term: _Term, values: Mapping[str, Value]) -> Value:
    if isinstance(term, str):
        return values[term]
    if isinstance(term, int | float):
        return np.float64(term)
    function, args = term
    if _is_bit_operation(term) and (number := _exact_integer(term)) is not None:
        return np.float64(number)
    if _is_bit_operation(term) or function.name in bits.COMPARISONS:
        return _apply_exactly(function, args, values)
    if function in _LOGIC:
        return function(*(_evaluate(arg, values) for arg in args))
    if function is where:
        return where(_evaluate(args[0], values), *(_as_number(arg, values) for arg in args[1:]))
    return function(*(_as_number(arg, values) for arg in args))


def _is_bit_operation(term: _Term) -> bool:
    return isinstance(term, _Call) and term.function in BIT_OPERATIONS.values()


def _apply_exactly(
    function: Function, args: tuple[_Term, ...], values: Mapping[str, Value]
) -> Value:
    """Apply a bit operation or a comparison, with whole numbers as Python's ints.

    float64 would round one such as 2**63 + 1.
    """
    sides = [_as_number(arg, values) for arg in args]
    if not any(isinstance(side, Symbol) for side in sides):
        if function in BIT_OPERATIONS.values():
            raise PropagateError(f"{function.written} takes whole numbers of up to 64 bits.")
        return function(*sides)
    exact = [_exact_integer(arg) for arg in args]
    return function(*(side if n is None else n for side, n in zip(sides, exact, strict=True)))


def _exact_integer(term: _Term) -> int | None:
    """The value of a term that is made of whole numbers alone, if it is of a moderate size."""
    if not isinstance(term, _Call):
        return term if isinstance(term, int) and abs(term) <= 2**64 else None
    name = term.function.name
    if name not in _WHOLE_ARITHMETIC and not _is_bit_operation(term):
        return None
    numbers = [number for arg in term.args if (number := _exact_integer(arg)) is not None]
    if len(numbers) < len(term.args) or (name == "power" and not 0 <= numbers[1] <= 64):
        return None
    if _is_bit_operation(term):
        return bits.bitwise_of_numbers(name, *numbers)
    return _exact_integer(_WHOLE_ARITHMETIC[name](*numbers))


def _unknown_function(name: str) -> PropagateError:
    """One of NumPy's gets no guess at what was meant, since tanh is no misspelt tan."""
    if name in np.__all__:
        return PropagateError(f"unknown function {name!r}. There are {summary()}.")
    return unknown("function", name, _BY_NAME)
