"""The user's own formula as a model: a text for `calc`, or a function for `fuse`."""

from __future__ import annotations

import contextvars
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from propagate.errors import PropagateError
from propagate.numerics.tape import Recorder, Symbol, Tape
from propagate.ops.declaration import (
    ENGINE_KEYWORDS,
    InnerCall,
    InnerOperand,
    Model,
    Options,
    Outcome,
    Product,
    Setup,
    Units,
    Values,
    without_keywords,
)
from propagate.ops.formula.expression import Expression
from propagate.parameters import Parameter
from propagate.units import Stated, find, is_decibel, is_same, ratio

REVISION = 1
"""Raised when the meaning of any user's formula changes; see `Model.revision`."""
_ANGLE_UNITS = {
    **dict.fromkeys(("sin", "cos", "tan", "degrees", "rad2deg"), "rad"),
    **dict.fromkeys(("radians", "deg2rad"), "deg"),
}
"""The unit that each of these functions takes."""


class Recording:
    """The steps and the calls of models in a user's function, while it is run on stand-ins."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.calls: list[InnerCall] = []

    def call(self, model: Model, arguments: Mapping[str, object]) -> Symbol:
        """A model that the function calls becomes a stage of its own, and so keeps its bits."""
        name = f"{model.name} {len(self.calls) + 1}"
        taped = {key: self._taped(value) for key, value in without_keywords(arguments).items()}
        self.calls.append(InnerCall(name, model, taped))
        return self.recorder.operand(name)

    def _taped(self, argument: object) -> object:
        match argument:
            case Symbol():
                return InnerOperand(self.recorder.tape_to(argument), None)
            case tuple((Symbol() as value, str() as units)):
                return InnerOperand(self.recorder.tape_to(value), units)
        return argument


current_recording: contextvars.ContextVar[Recording | None]
current_recording = contextvars.ContextVar("current_recording", default=None)


def calc_model(
    formula: str, names: Iterable[str], as_operand: bool = False, units: str | None = None
) -> Model:
    """The model of a formula in text.

    `as_operand` is for one that is another model's operand. It may use that model's other operands,
    so a number with a unit is left to `require_numbers_in_unit`.
    """
    return _calc_model(formula, tuple(names), as_operand, units)


@lru_cache(maxsize=64)
def _calc_model(formula: str, names: tuple[str, ...], as_operand: bool, units: str | None) -> Model:
    expression = Expression(formula, list(names))
    parameters = tuple(Parameter(name) for name in expression.names.values())
    set_up = partial(_set_up, expression, "result", expression.text, units, as_operand)
    recipe: dict[str, object] = {"formula": expression.text}
    if as_operand:
        recipe["as_operand"] = True
    return Model("calc", parameters, set_up, revision=REVISION, recipe=recipe)


def fused_model(function: Callable[..., object], unit: str | None, long_name: str | None) -> Model:
    """The model of a Python function, whose parameters are its operands."""
    name = function.__name__.strip("<>")
    parameters = []
    for declared in inspect.signature(function).parameters.values():
        has_keyword = declared.kind in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY)
        if declared.name in ENGINE_KEYWORDS or not has_keyword:
            raise PropagateError(
                f"{name} cannot take {declared}: each operand needs a keyword of its own, "
                "other than backend and dtype."
            )
        parameters.append(Parameter(declared.name, default=declared.default))
    set_up = partial(_set_up, function, name, long_name or name, unit, False)
    return Model("fuse", tuple(parameters), set_up, revision=REVISION, recipe={"function": name})


def _require_no_units(operand: Stated) -> None:
    if operand.form == "number" and not operand.is_plain:
        raise PropagateError(
            f"{operand.name} has the unit {operand.text!r}, but a formula converts no units. "
            "Give the plain number that the formula expects."
        )


def require_numbers_in_unit(formula: str, operands: Sequence[Stated], result: str | None) -> None:
    """Refuse a number with a unit in an operand's formula, unless the formula is in that unit.

    That is so if the result or a raster has the unit, and nothing has another unit of its kind.
    """
    for number in operands:
        if number.form != "number" or number.text is None or number.is_plain:
            continue
        texts = [result, *(operand.text for operand in operands if operand.form != "number")]
        peers = [text for text in texts if text and ratio(number.text, text) is not None]
        is_checked_angle = find(number.text, "angle") and _ANGLE_UNITS.keys() & set(
            re.findall(r"\w+", formula)
        )
        if (peers or is_checked_angle) and all(is_same(number.text, text) for text in peers):
            continue
        rival = next((text for text in peers if not is_same(number.text, text)), None)
        fix = f"Give it in {rival}, or as" if rival else "Give it as"
        raise PropagateError(
            f"{number.name} has the unit {number.text!r}, but a formula converts no units. "
            f"{fix} the plain number that the formula expects."
        )


def _require_angles_converted(tape: Tape, operand: Stated) -> None:
    """Refuse an angle that reaches a function in the wrong unit, as degrees do in sin(x)."""
    if not (unit := find(operand.text or operand.angle_unit or "", "angle")):
        return
    for function, factor in tape.factors_at(operand.name):
        expected = _ANGLE_UNITS.get(function)
        # A factor such as pi/180 or its inverse converts the unit, and one such as 2 does not.
        is_converted = factor < 0.1 if unit.symbol == "deg" else not 0.1 <= factor <= 10
        if expected not in (None, unit.symbol) and not is_converted:
            fix = "A formula gets it as it was given."
            if unit.symbol == "deg" and function in ("sin", "cos", "tan"):
                fix = f"Write {function}(radians({operand.name}))."
            raise PropagateError(
                f"{operand.name} is in {operand.text or unit.symbol}, but {function} takes "
                f"{expected}. {fix}"
            )


def _angle_unit_kept(tape: Tape, units: Units) -> str | None:
    """The result's unit, if it is still an angle, as `90 - elevation` is.

    The next formula of a chain can then be checked too.
    """
    for name, operand in units.items():
        unit = find(operand.text or operand.angle_unit or "", "angle")
        if unit and unit.symbol != "cos" and 0.1 <= dict(tape.factors_at(name)).get("", 0) <= 10:
            return unit.symbol
    return None


def _keeps_decibels(tape: Tape, units: Units) -> bool:
    levels = [name for name, operand in units.items() if is_decibel(operand.text)]
    return any("" in dict(tape.factors_at(name)) for name in levels)


def _set_up(
    function: Callable[..., object],
    name: str,
    long_name: str,
    unit: str | None,
    as_operand: bool,
    units: Units,
    options: Options,
) -> Setup:
    recording = Recording()
    token = current_recording.set(recording)
    try:
        tapes = recording.recorder.record(function, units)
    finally:
        current_recording.reset(token)

    passed = [
        argument.tape
        for call in recording.calls
        for argument in call.arguments.values()
        if isinstance(argument, InnerOperand)
    ]
    in_results = dict.fromkeys(operand for tape in tapes for operand in tape.operands)
    in_calls = {operand for tape in passed for operand in tape.operands}
    in_arithmetic = {
        *in_results,
        *(operand for tape in passed if tape.steps for operand in tape.operands),
    }
    for operand, stated in units.items():
        if not as_operand and (operand in in_arithmetic or operand not in in_calls):
            _require_no_units(stated)  # else a model sees its unit
        for tape in (*tapes, *passed):
            _require_angles_converted(tape, stated)
    # An operand that nothing uses still lends the result its dimensions and its nodata.
    needed = [operand for operand in units if operand in in_results or operand not in in_calls]
    operands = tuple(dict.fromkeys((*needed, *in_results)))

    names = [name] if len(tapes) == 1 else [f"{name}_{index}" for index in range(len(tapes))]
    products = (
        product_of(tape, operands, product_name, long_name, unit)._replace(
            angle_unit=_angle_unit_kept(tape, units),
            holds_decibels=unit is None and _keeps_decibels(tape, units),
        )
        for tape, product_name in zip(tapes, names, strict=True)
    )
    return Setup(tuple(products), inner_calls=tuple(recording.calls))


def product_of(
    tape: Tape, operands: tuple[str, ...], name: str, long_name: str, unit: str | None
) -> Product:
    formula = partial(_played, tape)
    return Product(
        formula,
        operands,
        name,
        long_name,
        unit,
        integer_operands=tape.integer_operands,
        compared_operands=tape.operands_of(np.equal, np.not_equal),
        nodata_tests=tape.operands_of(np.isnan),
        is_condition=tape.gives_condition,
        numbers=tape.numbers,
    )


def _played(tape: Tape, values: Values, layers: object) -> Outcome:
    return Outcome(tape.play(values))
