"""A plan's results as the kind of array that was given, and such arrays as stages again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from propagate.engine.arrays import computed, deferred, task_for
from propagate.engine.carried import mark_result
from propagate.engine.plan import Plan
from propagate.engine.stage import Input, Stage, rewritten
from propagate.engine.stored import Stored
from propagate.numerics.arrays import Array, is_labelled, is_lazy, on_host
from propagate.ops.arrays import labelled_tree
from propagate.ops.declaration import Operand
from propagate.ops.opening import Opening
from propagate.ops.preparation import resolve
from propagate.parameters import VerifyMode

if TYPE_CHECKING:
    import xarray as xr


def result_of(plan: Plan, verify: VerifyMode = "sample") -> Any:
    """Lazy if any operand is. DataArrays if any is one or is a file, and else bare arrays."""
    if plan.is_deferred:
        stages = rewritten(plan.results, _with_own_copy)
        arrays = [deferred(Plan.of([stage], plan.backend), verify=verify) for stage in stages]
    else:
        arrays = computed(task_for(plan), plan.user_arrays())
        stages = rewritten(plan.results, _as_claimed)
    results = tuple(
        array if stage.is_bare else as_dataarray(stage, array)
        for stage, array in zip(stages, arrays, strict=True)
    )
    return results[0] if len(results) == 1 else results


def _with_own_copy(stage: Stage) -> Stage:
    return stage.with_own_copy() if isinstance(stage, Stored) else stage


def _as_claimed(stage: Stage) -> Stage:
    if not (isinstance(stage, Stored) and stage.claimed and stage.is_as_returned):
        return stage
    has_lost_digits = (stage.precision, stage.claimed.precision) == ("float64", "float32")
    return stage if has_lost_digits else stage.claimed


def as_dataarray(stage: Stage, data: Array) -> xr.DataArray:
    array = unmarked_dataarray(stage, data)
    if stage.backend is not None or stage.label.meaning:
        mark_result(array, stage)
    return array


def unmarked_dataarray(stage: Stage, data: Array) -> xr.DataArray:
    from propagate.raster.dataarray import to_xarray

    label = stage.label
    texts = {"long_name": label.long_name, "units": label.units, "cell_methods": label.cell_methods}
    attrs = {key: text for key, text in texts.items() if text}
    return to_xarray(stage.frame, data, attrs, label.name)


def stage_of(result: Operand) -> Input:
    """What an array is, for saving or checking it: its tree if that still holds, or its values."""
    tree = labelled_tree(result) if is_labelled(result) else None
    stage = tree or resolve(result, Opening(backend="reference"))
    if not (isinstance(stage, Stored) and stage.claimed and stage.field.array is not None):
        return stage
    plan = Plan.of([stage.claimed])
    (again,) = computed(task_for(plan), plan.user_arrays(), warns=False)
    now, then = on_host(stage.field.array), on_host(again)
    is_unchanged = (now == then).all() or np.array_equal(now, then, equal_nan=True)  # quick first
    return stage.claimed if is_unchanged else stage


def model_result(result: Operand) -> Stage | None:
    """The tree of what a model or a resampling returned. None for any other array."""
    stage = stage_of(result) if is_labelled(result) or is_lazy(result) else None
    return stage if isinstance(stage, Stage) and stage.is_computed else None
