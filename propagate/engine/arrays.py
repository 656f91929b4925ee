"""A plan's results as arrays: computed at once, or as a Dask array whose tasks check themselves."""

from __future__ import annotations

import copy
import math
import uuid
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from propagate.conventions.screening import warnings_of
from propagate.engine import chunks
from propagate.engine.carried import MODEL_PREFIX, note_in_graph
from propagate.engine.chunks import Chunks
from propagate.engine.plan import Plan
from propagate.engine.reporting import Summary, advice_on_digits, report_of, verification_of
from propagate.engine.selection import View
from propagate.engine.stage import Stage
from propagate.engine.task import ChunkTask, Delivery, gpu_for, using_gpu
from propagate.errors import VerificationError, warn
from propagate.executors.threads import Execution, in_order, is_within_dask
from propagate.formats.field import Field
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, ArrayChunks, DType, indexed, is_lazy, on_host
from propagate.parameters import VerifyMode
from propagate.raster.indexing import Window, ceil_div, windows
from propagate_kernels.device import is_on_gpu


def computed(task: ChunkTask, arrays: ArrayChunks, warns: bool = True) -> list[Array]:
    """Compute the results at once. Large ones take all cores, unless Dask is using those."""
    plan = task.plan
    operands = *arrays.values(), *plan.arrays
    size = max([math.prod(plan.frame.shape), *(operand.size for operand in operands)])
    if size > 2 * LIMITS.get().chunk and not task.resident(arrays):
        threads = 1 if is_within_dask() else Execution().as_dask_is_set_up().thread_count
        results = _compute_on_threads(task, arrays, threads, warns)
    else:
        results = _compute_window(task, plan.whole, arrays, warns)
    return [array[()] for array in results]


def _compute_on_threads(
    task: ChunkTask, arrays: ArrayChunks, threads: int, warns: bool
) -> list[Array]:
    plan = task.plan
    parts = list(windows(plan.frame.shape, chunks.launch_shape(plan)))
    task = copy.copy(task)
    task.threads, task.gpu = ceil_div(threads, max(1, len(parts))), gpu_for(plan)
    results: list[Array] = [np.empty(plan.frame.shape, _dtype_of(plan)) for _ in plan.results]

    def fill(window: Window) -> list[Summary]:
        into = [indexed(result, *window) for result in results]
        summaries, payloads = task(window, plan.chunks_of(arrays, window), into)
        for (values,), target in zip(payloads, into, strict=True):
            if values is not target:
                target[...] = values
        return summaries

    totals = [Summary() for _ in results]
    for summaries in in_order(fill, parts, min(threads, len(parts))):
        for total, summary in zip(totals, summaries, strict=True):
            total.add(summary)
    _raise_or_warn(task, totals, warns)
    return results


def _dtype_of(plan: Plan) -> type:
    return np.float64 if plan.backend == "reference" or plan.form == "float64" else np.float32


def deferred(
    plan: Plan, dtype: npt.DTypeLike | None = None, verify: VerifyMode = "sample"
) -> Array:
    """A plan's only result as a Dask array, in the back end's own type unless one is given."""
    import dask.array

    from propagate.engine.tree_array import with_tree

    (result,) = plan.results
    sizes, arrays, ndim = _dask_chunks(plan), plan.user_arrays(), len(plan.frame.dims)
    reads = [read for read in plan.reads if read.name in arrays]
    dtype = dtype or _dtype_of(plan)
    meta = np.empty_like(
        next(filter(is_on_gpu, plan.arrays), np.empty(0)), dtype, shape=(0,) * ndim
    )

    # Dask pairs blocks by the labels of their axes. A task learns its window from the positions.
    paired: list[Any] = []
    for axis, (size, along) in enumerate(zip(plan.frame.shape, sizes, strict=True)):
        paired += [dask.array.arange(size, chunks=(along,)), (f"{axis - ndim}",)]
    for read in reads:
        labels = [
            f"{read.name} {dim}" if axis is None else f"{axis}"
            for dim, axis in enumerate(read.placement.cutting_axes)
        ]
        paired += [chunks.rechunked(arrays[read.name], read, sizes), tuple(labels)]
    task = task_for(plan, verify if _can_be_verified(plan) else "off")
    task = replace(task, gpu=gpu_for(plan))
    prefix = MODEL_PREFIX if plan.is_of_a_model else "propagate-"
    lazy = dask.array.blockwise(
        _DaskBlock(task, tuple(read.name for read in reads), meta.dtype),
        tuple(f"{axis}" for axis in range(-ndim, 0)),
        *paired,
        # A name from the path would let Dask take a replaced file for the old one.
        name=f"{prefix}{result.label.name}-{uuid.uuid4().hex}",
        align_arrays=False,
        concatenate=True,
        meta=meta,
    )
    note_in_graph(lazy, result)
    return cast(Array, with_tree(lazy, result, View.whole(result.frame.shape)))


def decoded(stage: Stage) -> Array:
    """Stored codes as a Dask array of values: float32 where that is exact, and else float64."""
    plan = Plan.of([stage], "reference")
    if plan.is_of_a_model:  # it has the digits of that model
        return deferred(Plan.of([stage]))
    if plan.is_computed:  # the reference would be slow, and could not be checked
        return deferred(replace(plan, backend="auto", form="float64"), np.float64)
    is_exact = all(fits_float32(read.field) for read in plan.reads)
    return deferred(plan, np.float32 if is_exact else np.float64)


def fits_float32(field: Field) -> bool:
    """Whether float32 holds each of the field's values exactly."""
    if any((encoding.scale, encoding.offset) != (1, 0) for encoding in field.encodings):
        return False
    limits = [limit for encoding in field.encodings for limit in encoding.clip or ()]
    recoded = [value for encoding in field.encodings for _, value in encoding.recode]
    with np.errstate(over="ignore"):
        are_exact = all(float(np.float32(number)) == number for number in (*limits, *recoded))
    return are_exact and np.can_cast(field.dtype, np.float32)


def _dask_chunks(plan: Plan) -> Chunks:
    """The result's Dask chunks: along each axis an operand's, or else the usual ones."""
    (result,) = plan.results
    default = chunks.regular(plan.frame.shape, chunks.chunk_shape(plan))
    return tuple(result.chunks.get(axis, along) for axis, along in enumerate(default))


def _can_be_verified(plan: Plan) -> bool:
    return plan.is_computed and plan.backend != "reference"


def task_for(plan: Plan, verify: VerifyMode = "off") -> ChunkTask:
    """The task that hands back a plan's arrays, when it is given its `user_arrays`."""
    deliveries = tuple(Delivery(encoder=_unencoded) for _ in plan.results)
    return ChunkTask(plan.for_tasks(), deliveries, verify, for_report=False)


def _unencoded(array: Array, window: Window) -> Array:
    return array


def _compute_window(
    task: ChunkTask, window: Window, arrays: ArrayChunks, warns: bool = True
) -> list[Array]:
    """The results in one window. They are on the GPU if an operand is."""
    result = task(window, arrays)
    _raise_or_warn(task, result.summaries, warns)
    results = [array for (array,) in result.payloads]
    on_gpu = next(iter(task.resident(arrays)), None)
    if on_gpu is None:  # a GPU's results lie in pinned memory, which is needed again
        return [array if array.flags.owndata else np.array(array) for array in results]
    with using_gpu(task.gpu, [on_gpu]):
        return [x if is_on_gpu(x) else np.asarray(x, like=on_gpu) for x in results]


def _raise_or_warn(task: ChunkTask, summaries: list[Summary], warns: bool) -> None:
    """Raise if a result failed its check. Warn of the rest, since no report is returned."""
    plan = task.plan
    for index, summary in enumerate(summaries):
        comparison = summary.comparison
        if comparison.failed:
            verification = verification_of(plan.results[index], summary, task.verify, None)
            report = report_of(plan, index, summary, verification, None, 0.0)
            raise VerificationError(report, "The chunk was not handed out.")
        texts = dict(plan.cases[index].values())
        messages = [
            texts[case].format("some")
            for case, count in summary.counts.items()
            if count and texts[case]
        ]
        messages += warnings_of(summary.findings.values(), with_counts=False)
        if comparison.off and comparison.inconclusive > comparison.checked:
            messages.append(
                "a chunk is unverified: at most of its pixels the formula cancels, overflows or "
                f"sits on a threshold.{advice_on_digits(plan.precision_of(plan.results[index]))}"
            )
        warn([*(messages if warns else ()), *sorted(summary.fallbacks)])


class _DaskBlock:
    """Runs the chunk task for one block of a Dask array."""

    def __init__(self, task: ChunkTask, names: tuple[str, ...], dtype: DType) -> None:
        self._task, self._names, self._dtype = task, names, dtype
        self._token = uuid.uuid4().hex

    def __call__(self, *blocks: Array) -> Array:
        ndim = len(self._task.plan.frame.dims)
        positions, arrays = blocks[:ndim], dict(zip(self._names, blocks[ndim:], strict=True))
        window = tuple(
            slice(int(along[0]), int(along[-1]) + 1) if len(along) else slice(0, 0)
            for along in positions
        )
        (values,) = _compute_window(self._task, window, arrays)
        return values.astype(self._dtype, copy=False)

    def __dask_tokenize__(self) -> str:
        return self._token


@dataclass(frozen=True)
class ResultSource:
    """A `Source` for a model's result. Each window that is read is computed and fully checked."""

    task: ChunkTask
    arrays: ArrayChunks

    @classmethod
    def of(cls, plan: Plan) -> ResultSource:
        verify: VerifyMode = "full" if _can_be_verified(plan) else "off"
        return cls(task_for(plan, verify), plan.user_arrays())

    def read(self, window: Window) -> tuple[Array, None]:
        parts: dict[str, Any] = self.task.plan.chunks_of(self.arrays, window)
        arrays = {
            name: part.compute(scheduler="synchronous") if is_lazy(part) else part
            for name, part in parts.items()
        }
        return on_host(_compute_window(self.task, window, arrays)[0]), None
