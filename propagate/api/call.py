"""Call a model from Python, and return the kind of array that it was given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from propagate.api.repeats import repeated
from propagate.api.results import result_of
from propagate.conventions.spec import FileSpec
from propagate.engine.carried import stages_in_graph
from propagate.engine.plan import Plan
from propagate.engine.stage import Input, stages_of
from propagate.errors import PropagateError, warn
from propagate.job.names import NO_NAMES, Names
from propagate.job.planner import make_plan
from propagate.numerics.arrays import is_labelled, is_lazy, precision_named
from propagate.ops.declaration import Model, Operand, without_keywords
from propagate.ops.formula.user import current_recording
from propagate.ops.opening import Opening
from propagate.ops.operands import as_written
from propagate.ops.preparation import resolve


def call(model: Model, arguments: Mapping[str, Operand], names: Names = NO_NAMES) -> Any:
    if (recording := current_recording.get()) is not None:
        return recording.call(model, {**arguments, **_opened_files(model, arguments)})
    if not names.defined and (result := repeated(model, arguments)) is not None:
        return result
    return result_of(plan_call(model, arguments, names))


def _opened_files(model: Model, arguments: Mapping[str, Operand]) -> dict[str, Input]:
    """The files that a user's function gives to a model."""
    operands, _ = model.bind(without_keywords(arguments))
    written = {name: as_written(value, "") for name, value in operands.items()}
    return {
        name: resolve(spec, Opening())
        for name, spec in written.items()
        if isinstance(spec, FileSpec)
    }


def plan_call(
    model: Model,
    arguments: Mapping[str, Operand],
    names: Names = NO_NAMES,
    sigmas: Mapping[str, Operand] | None = None,
) -> Plan:
    """`arguments` may hold `backend` and `dtype`."""
    if current_recording.get() is not None:
        raise PropagateError(
            "verify, gradient and uncertainty cannot be called inside a formula. Pass their "
            "result to it as an operand."
        )
    rest, backend = without_keywords(arguments), arguments.get("backend", "auto")
    opening = Opening(dtype=precision_named(arguments.get("dtype")))
    plan = make_plan(model, rest, backend, opening, names=names, sigmas=sigmas)
    warn_of_what_is_new(plan, rest.values())
    return plan


def warn_of_what_is_new(plan: Plan, passed: Iterable[Operand]) -> None:
    """What an operand warned of when it was made is not said again."""
    arrays = [
        argument[0] if isinstance(argument, tuple) and argument else argument for argument in passed
    ]
    lazy = [array.data if is_labelled(array) else array for array in arrays if is_lazy(array)]
    stages = [stage for array in lazy for stage in stages_in_graph(array)[0]]
    already_shown = {text for _, stage in stages_of(stages) for text in stage.warnings}
    warn(text for text in plan.warnings if text not in already_shown)
