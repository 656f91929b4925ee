"""Call a model from Python, and return the kind of array that it was given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from propagate.conventions.spec import FileSpec
from propagate.engine.arrays import computed, deferred
from propagate.engine.carried import mark_result, stages_in_graph
from propagate.engine.plan import Plan
from propagate.engine.stage import Input, Stage
from propagate.engine.stored import Stored
from propagate.engine.tree import rewritten, stages_of
from propagate.errors import PropagateError, warn
from propagate.formats.arrays import is_labelled
from propagate.job.names import NO_NAMES, Names
from propagate.job.planner import make_plan
from propagate.numerics.arrays import Array, is_lazy, on_host
from propagate.ops.declaration import Model, Operand
from propagate.ops.formula.user import current_recording
from propagate.ops.opening import Opening
from propagate.ops.operands import as_written, labelled_tree
from propagate.ops.preparation import resolve

if TYPE_CHECKING:
    import xarray as xr


def call(model: Model, arguments: Mapping[str, Operand], names: Names = NO_NAMES) -> Any:
    if (recording := current_recording.get()) is not None:
        return recording.call(model, {**arguments, **_opened_files(model, arguments)})
    return result_of(plan_call(model, arguments, names))


def _opened_files(model: Model, arguments: Mapping[str, Operand]) -> dict[str, Input]:
    """The files that a user's function gives to a model."""
    operands, _ = model.bind({key: value for key, value in arguments.items() if key != "backend"})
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
    """`arguments` may hold `backend`."""
    if current_recording.get() is not None:
        raise PropagateError(
            "verify, gradient and uncertainty cannot be called inside a formula. Pass their "
            "result to it as an operand."
        )
    rest = {name: value for name, value in arguments.items() if name != "backend"}
    plan = make_plan(model, rest, arguments.get("backend", "auto"), names=names, sigmas=sigmas)
    warn_of_what_is_new(plan, rest.values())
    return plan


def warn_of_what_is_new(plan: Plan, passed: Iterable[Operand]) -> None:
    """What an operand warned of when it was made is not said again."""
    arrays = [one[0] if isinstance(one, tuple) and one else one for one in passed]
    lazy = [one.data if is_labelled(one) else one for one in arrays if is_lazy(one)]
    stages = [stage for array in lazy for stage in stages_in_graph(array)[0]]
    already_shown = {text for _, stage in stages_of(stages) for text in stage.warnings}
    warn(text for text in plan.warnings if text not in already_shown)


def result_of(plan: Plan) -> Any:
    """Lazy if any operand is. DataArrays if any is one or is a file, and else bare arrays."""
    if plan.is_deferred:
        stages = rewritten(plan.results, _with_own_copy)
        arrays = [deferred(Plan.of([stage], plan.backend)) for stage in stages]
    else:
        arrays = computed(plan)
        stages = rewritten(plan.results, _as_claimed)
    results = tuple(
        array if stage.is_bare else as_dataarray(stage, array)
        for stage, array in zip(stages, arrays, strict=True)
    )
    return results[0] if len(results) == 1 else results


def _with_own_copy(stage: Stage) -> Stage:
    return stage.with_own_copy() if isinstance(stage, Stored) else stage


def _as_claimed(stage: Stage) -> Stage:
    if isinstance(stage, Stored) and stage.claimed and stage.is_as_returned:
        return stage.claimed
    return stage


def as_dataarray(stage: Stage, data: Array) -> xr.DataArray:
    from propagate.raster.dataarray import to_xarray

    label = stage.label
    texts = {"long_name": label.long_name, "units": label.units, "cell_methods": label.cell_methods}
    attrs = {key: text for key, text in texts.items() if text}
    array = to_xarray(stage.frame, data, attrs, label.name)
    if stage.backend is not None or label.meaning:
        mark_result(array, stage)
    return array


def stage_of(result: Operand) -> Input:
    """What an array is, for saving or checking it: its tree if that still holds, or its values."""
    tree = labelled_tree(result) if is_labelled(result) else None
    stage = tree or resolve(result, Opening(backend="reference"))
    if not (isinstance(stage, Stored) and stage.claimed and stage.field.array is not None):
        return stage
    (again,) = computed(Plan.of([stage.claimed]), warns=False)
    is_unchanged = np.array_equal(on_host(again), on_host(stage.field.array), equal_nan=True)
    return stage.claimed if is_unchanged else stage


def model_result(result: Operand) -> Stage | None:
    """The tree of what a model or a resampling returned. None for any other array."""
    stage = stage_of(result) if is_labelled(result) or is_lazy(result) else None
    return stage if isinstance(stage, Stage) and stage.is_computed else None
