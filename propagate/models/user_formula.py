"""The user's own formula as a model: a text for `calc`, or a function for `fuse`."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Iterable
from functools import partial

from propagate.engine.formula import Outcome, Product, Values
from propagate.errors import PropagateError
from propagate.models.declaration import Model, Parameter
from propagate.models.expression import Expression
from propagate.models.setup import Options, Setup, Units
from propagate.numerics.tape import Tape, record

inside_formula = contextvars.ContextVar("inside_formula", default=False)
"""True while a user's function is being run on stand-ins."""


def calc_model(formula: str, names: Iterable[str]) -> Model:
    expression = Expression(formula, list(names))
    parameters = tuple(Parameter(name) for name in expression.names.values())
    set_up = partial(_set_up, expression, "result", expression.text, None)
    return Model("calc", parameters, set_up, recipe={"formula": expression.text})


def fused_model(function: Callable[..., object], unit: str | None, long_name: str | None) -> Model:
    name = function.__name__.strip("<>")
    parameters = []
    for declared in inspect.signature(function).parameters.values():
        has_keyword = declared.kind in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY)
        if declared.name == "backend" or not has_keyword:
            raise PropagateError(
                f"{name} cannot take {declared}: each operand needs a keyword of its own, "
                "other than backend."
            )
        parameters.append(Parameter(declared.name, default=declared.default))
    set_up = partial(_set_up, function, name, long_name or name, unit)
    return Model("fuse", tuple(parameters), set_up, recipe={"function": name})


def _set_up(
    function: Callable[..., object],
    name: str,
    long_name: str,
    unit: str | None,
    units: Units,
    options: Options,
) -> Setup:
    for one in units.values():
        if one.form == "number" and not one.is_plain:
            raise PropagateError(
                f"{one.name} has the unit {one.text!r}, but a formula converts no units. "
                "Give the plain number that the formula expects."
            )
    token = inside_formula.set(True)
    try:
        tape = record(function, tuple(units))
    finally:
        inside_formula.reset(token)
    count = len(tape.results)
    names = [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
    return Setup(
        tuple(
            Product(partial(_played, tape, index), tape.names, own_name, long_name, unit)
            for index, own_name in enumerate(names)
        )
    )


def _played(tape: Tape, index: int, values: Values, layers: object) -> Outcome:
    return Outcome(tape.play(values, index))
