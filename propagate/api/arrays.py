"""A plan's products as arrays: lazy if any operand is, and otherwise computed at once."""

from __future__ import annotations

import itertools
import uuid
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from propagate.engine import chunks
from propagate.engine.chunks import Chunks
from propagate.engine.plan import ArrayChunks, Plan
from propagate.engine.task import ChunkTask, Delivery
from propagate.errors import warn
from propagate.models.planner import copying_plan
from propagate.raster.array import Array, DType, is_lazy
from propagate.raster.window import Window, extent
from propagate.sources.field import Field
from propagate_kernels.device import is_on_gpu


def is_deferred(plan: Plan) -> bool:
    return any(field.source is not None or is_lazy(field.array) for field in plan.fields.values())


def computed(plan: Plan) -> list[Array]:
    """Every product of in-memory operands, from one launch."""
    whole = tuple(slice(0, size) for size in plan.frame.shape)
    return [array[()] for array in _run(_task_for(plan), whole, plan.arrays)]


def deferred(plan: Plan, dtype: npt.DTypeLike | None = None) -> Array:
    """A plan's only product as a Dask array, in the back end's own type unless one is given."""
    import dask.array

    dtype = dtype or (np.float64 if plan.backend == "reference" else np.float32)
    sizes, arrays = _dask_chunks(plan), plan.arrays
    prototypes = [getattr(array, "_meta", array) for array in arrays.values()]
    like = next(filter(is_on_gpu, prototypes), np.empty(0))
    meta = np.empty_like(like, dtype, shape=(0,) * len(sizes))
    result = dask.array.map_blocks(
        _DaskBlock(_task_for(plan.for_tasks()), sizes, tuple(arrays), meta.dtype),
        *(chunks.rechunked(array, sizes) for array in arrays.values()),
        chunks=tuple(
            (1,) if plan.reduces and axis == plan.layers.axis else along
            for axis, along in enumerate(sizes)
        ),
        dtype=meta.dtype,
        meta=meta,
        # A name from the path would let Dask take a replaced file for the old one.
        name=f"{plan.products[0].name}-{uuid.uuid4().hex}",
    )
    lazy: Array = result.squeeze(plan.layers.axis) if plan.reduces else result
    return lazy


def decoded(field: Field) -> Array:
    """A file's values as a Dask array: float32 where that is exact, and else float64."""
    plan = replace(copying_plan(field, "open"), backend="reference")
    return deferred(plan, np.float32 if _fits_float32(field) else np.float64)


def _fits_float32(field: Field) -> bool:
    if any((encoding.scale, encoding.offset) != (1, 0) for encoding in field.encodings):
        return False
    limits = [limit for encoding in field.encodings for limit in encoding.clip or ()]
    recoded = [value for encoding in field.encodings for _, value in encoding.recode]
    with np.errstate(over="ignore"):
        are_exact = all(float(np.float32(number)) == number for number in (*limits, *recoded))
    return are_exact and np.can_cast(field.dtype, np.float32)


def _dask_chunks(plan: Plan) -> Chunks:
    """Along each dimension, those of the first operand that the user has chunked there."""
    chosen: dict[str, tuple[int, ...]] = {}
    for field in plan.fields.values():
        chosen = dict(zip(field.frame.dims, field.chunks or (), strict=False)) | chosen
    default = chunks.regular(plan.frame.shape, chunks.chunk_shape(plan))
    if plan.axis in chosen and len(chosen[plan.axis]) > 1:
        return default  # merging the layers would multiply the size of the user's chunks
    return tuple(chosen.get(dim, own) for dim, own in zip(plan.frame.dims, default, strict=True))


def _task_for(plan: Plan) -> ChunkTask:
    deliveries = tuple(Delivery(encoder=_as_it_is) for _ in plan.products)
    return ChunkTask(plan, deliveries, for_report=False)


def _as_it_is(array: Array, window: Window) -> Array:
    return array


def _run(task: ChunkTask, window: Window, arrays: ArrayChunks) -> list[Array]:
    """The products, on the GPU if an operand is there. With no report, cases become warnings."""
    result = task(window, arrays)
    for product, summary in zip(task.plan.products, result.summaries, strict=True):
        warn(product.warnings[case].format("some") for case, n in summary.counts.items() if n)
    products = [array for (array,) in result.payloads]
    on_gpu = next(filter(is_on_gpu, arrays.values()), None)
    return products if on_gpu is None else [np.asarray(array, like=on_gpu) for array in products]


class _DaskBlock:
    """Runs the chunk task for one block of a Dask array."""

    def __init__(
        self, task: ChunkTask, sizes: Chunks, names: tuple[str, ...], dtype: DType
    ) -> None:
        self._task, self._names, self._dtype = task, names, dtype
        self._edges = [[0, *itertools.accumulate(along)] for along in sizes]
        self._token = uuid.uuid4().hex

    def __call__(self, *arrays: Array, block_id: tuple[int, ...] = ()) -> Array:
        window = tuple(
            slice(edges[k], edges[k + 1]) for edges, k in zip(self._edges, block_id, strict=True)
        )
        (values,) = _run(self._task, window, dict(zip(self._names, arrays, strict=True)))
        shape = self._task.plan.computed_shape(extent(window))
        return values.reshape(shape).astype(self._dtype, copy=False)

    def __dask_tokenize__(self) -> str:
        return self._token
