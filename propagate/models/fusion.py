"""The user's own formula as a model."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, overload

from propagate.engine.plan import Outcome, Product
from propagate.errors import PropagateError
from propagate.models.declaration import Model, Parameter
from propagate.models.setups import Setup
from propagate.numerics.layers import Layers
from propagate.numerics.tape import Tape, record
from propagate.units import Stated

Function = Callable[..., Any]

inside_formula = contextvars.ContextVar("inside_formula", default=False)


@overload
def fuse(function: Function, /) -> Function: ...
@overload
def fuse(
    *, units: str | None = None, long_name: str | None = None
) -> Callable[[Function], Function]: ...


def fuse(
    function: Function | None = None, /, *, units: str | None = None, long_name: str | None = None
) -> Any:
    """Make a model of a function that is written in NumPy.

    It gets the decoding, the single kernel, the GPU and the verification of the built-in models,
    and their `backend` keyword. Nodata in any operand is nodata in the result. Units are not
    converted; `units` and `long_name` label the result. It may return a tuple of results.
    """
    if function is None:
        return lambda later: _fused(later, units, long_name)
    return _fused(function, units, long_name)


def _fused(function: Function, units: str | None, long_name: str | None) -> Function:
    signature = inspect.signature(function)
    name = function.__name__.strip("<>")
    for parameter in signature.parameters.values():
        if parameter.name == "backend" or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise PropagateError(
                f"{name} cannot take {parameter}: each operand needs a keyword of its own, "
                "other than backend."
            )
    parameters = [Parameter(p.name, default=p.default) for p in signature.parameters.values()]
    setup = functools.partial(formula_setup, function, name, long_name or name, units)
    model = Model("fuse", tuple(parameters), setup, recipe={"function": name})

    @functools.wraps(function)
    def fused(*args: Any, backend: str = "auto", **kwargs: Any) -> Any:
        if inside_formula.get():
            return function(*args, **kwargs)
        from propagate.api.call import call

        try:
            operands = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise PropagateError(f"{name}{signature}: {error}.") from None
        return call(model, {**operands, "backend": backend})

    fused.model = model  # type: ignore[attr-defined]
    return fused


def formula_setup(
    function: Function,
    name: str,
    long_name: str,
    units: str | None,
    given: Mapping[str, Stated],
    options: Mapping[str, Any],
) -> Setup:
    for one in given.values():
        if one.form == "number" and not one.is_plain:
            raise PropagateError(
                f"{one.name} has the unit {one.text!r}, but a formula converts no units. "
                "Give the plain number that the formula expects."
            )
    token = inside_formula.set(True)
    try:
        tape = record(function, tuple(given))
    finally:
        inside_formula.reset(token)
    count = len(tape.results)
    names = [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
    formulas = [functools.partial(_played, tape, index) for index in range(count)]
    return Setup(
        tuple(
            Product(formula, tape.names, own, long_name, units)
            for formula, own in zip(formulas, names, strict=True)
        )
    )


def _played(tape: Tape, index: int, values: Mapping[str, Any], layers: Layers) -> Outcome:
    return Outcome(tape.play(values, index))
