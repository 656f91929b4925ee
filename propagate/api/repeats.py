"""A call that is like an earlier one reuses its work, as in a loop or under an optimiser.

Calls are alike if all but the values of their arrays is the same, down to the bytes of every
attribute and coordinate. If only plain numbers differ, the model checks those again, and the
arrays' labels are not read again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from propagate.api.results import result_of, unmarked_dataarray
from propagate.conventions.spec import Constant
from propagate.engine.arrays import computed, task_for
from propagate.engine.carried import is_marked, mark_result
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage
from propagate.engine.stored import Stored
from propagate.engine.task import ChunkTask
from propagate.errors import PropagateError, warn
from propagate.formats.arrays import labels_of
from propagate.job.planner import make_plan
from propagate.meaning import Label
from propagate.numerics.arrays import Array, is_labelled, precision_named
from propagate.ops.declaration import Model, Operand, without_keywords
from propagate.ops.opening import Opening
from propagate.ops.operands import as_written
from propagate.parameters import Precision
from propagate_kernels.device import is_on_gpu

if TYPE_CHECKING:
    import xarray as xr

MOST_KEPT = 32
"""Kinds of call, and as many programs. Neither holds any of the user's values."""


class _Described(NamedTuple):
    kind: tuple[Any, ...]
    array: Array | None = None
    number: Constant | None = None


@dataclass(eq=False)
class _Kind:
    """What is known of calls with the same labels."""

    was_seen: bool = False
    stages: Mapping[str, Any] | None = None
    """The arrays' stages, without the arrays."""
    blank: tuple[Label, xr.DataArray] | None = None
    """A result with no values."""


class _Ready(NamedTuple):
    task: ChunkTask
    warnings: tuple[str, ...]
    operands: Mapping[str, str]
    constants: Mapping[str, Array]
    """Each of the plan's reads is in one of those two, under its name."""


@lru_cache(MOST_KEPT)
def _kind_for(key: Hashable) -> _Kind:
    return _Kind()


@lru_cache(MOST_KEPT)
def _ready_for(kind: _Kind, numbers: Hashable) -> list[_Ready]:
    """Empty until such a call has been planned."""
    return []


def repeated(model: Model, arguments: Mapping[str, Operand]) -> Any:
    """The result of a call on arrays in memory and numbers. None if it is any other, or is new."""
    if model.name == "fuse":  # a user's function may depend on anything
        return None
    given, backend = without_keywords(arguments), arguments.get("backend", "auto")
    dtype = precision_named(arguments.get("dtype"))
    values, options = model.bind(given)
    operands = {
        name: description for name, value in values.items() if (description := _described(value))
    }
    arrays = {
        name: operand.array for name, operand in operands.items() if operand.array is not None
    }
    if len(operands) < len(values) or not arrays:
        return None
    places = list(map(id, arrays.values()))  # an array that is given twice is read once
    kinds = tuple((name, operand.kind) for name, operand in operands.items())
    key = model.set_up, repr((backend, dtype, options)), kinds, tuple(map(places.index, places))
    kind = _kind_for(key)
    if not kind.was_seen:
        kind.was_seen = True
        return None

    numbers = {name: operand.number for name, operand in operands.items() if operand.number}
    plan = cache(partial(_plan, model, given | numbers, backend, dtype, kind.stages or {}, arrays))
    known = _ready_for(kind, repr(numbers))
    if not known:
        if (ready := _prepared(plan(), kind, arrays)) is None:
            warn(plan().warnings)
            return result_of(plan())
        known.append(ready)
    task, warnings, names, constants = known[0]
    warn(warnings)
    (result,) = computed(
        task, {**constants, **{read: arrays[name] for read, name in names.items()}}
    )
    return _labelled(result, task.plan.results[0], kind, plan)


def _described(value: Operand) -> _Described | None:
    """None for an operand whose stage may depend on more than can be compared quickly."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str):
        inner = None if isinstance(value[0], str) else _described(value[0])
        number = inner and inner.number and Constant(inner.number.value, value[1])
        return inner and _Described((inner.kind, value[1]), inner.array, number)
    if isinstance(value, str | float | int) and not isinstance(value, bool):
        try:
            number = as_written(value, "")
        except PropagateError:  # the call itself will say so
            return None
        number = number if isinstance(value, str) else Constant(float(value))
        if not isinstance(number, Constant):
            return None
        return _Described((number.units, number.is_scalar or number.value), None, number)
    labels = None
    if is_labelled(value):
        is_in_its_file = not value.variable._in_memory  # it would be read here, and then again
        if is_in_its_file or is_marked(value) or (labels := labels_of(value)) is None:
            return None
        value = value.data
    if type(value) is not np.ndarray and not is_on_gpu(value):
        return None
    return _Described((labels, type(value), value.shape, value.dtype), value)


def _plan(
    model: Model,
    given: Mapping[str, Operand],
    backend: str,
    dtype: Precision | None,
    stages: Mapping[str, Any],
    arrays: Mapping[str, Array],
) -> Plan:
    known = {name: stage.for_array(arrays[name]) for name, stage in stages.items()}
    return make_plan(model, {**given, **known}, backend, Opening(dtype=dtype))


def _prepared(plan: Plan, kind: _Kind, arrays: Mapping[str, Array]) -> _Ready | None:
    """None unless the plan reads just numbers and these very arrays, which others can replace."""
    names = {id(array): name for name, array in arrays.items()}
    reads = plan.user_arrays()
    operands = {read: names[id(array)] for read, array in reads.items() if id(array) in names}
    constants = {
        leaf.name: reads[leaf.name]
        for leaf in plan.leaves
        if isinstance(leaf.stage, Stored) and leaf.stage.is_constant
    }
    if len(operands) + len(constants) != len(plan.leaves):
        return None
    if kind.stages is None:  # copied, since the user may change a coordinate in place
        stages: Mapping[str, Any] = plan.results[0].operands
        kind.stages = copy.deepcopy({name: stages[name].with_array(None) for name in arrays})
    return _Ready(task_for(plan), plan.warnings, operands, constants)


def _labelled(values: Array, like: Stage, kind: _Kind, plan: Callable[[], Plan]) -> Any:
    if like.is_bare:
        return values
    if (blank := kind.blank) is None or blank[0] != like.label:
        nothing = np.broadcast_to(np.float32(0), like.frame.shape)
        array = unmarked_dataarray(plan().results[0], nothing)
        blank = kind.blank = like.label, array.copy(data=nothing)
    result = blank[1].copy(data=values)
    mark_result(result, like, lambda: plan().results[0])
    return result
