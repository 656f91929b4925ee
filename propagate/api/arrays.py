"""A plan's products as arrays: lazy if any operand is, and otherwise computed at once."""

from __future__ import annotations

import itertools
import uuid
from typing import Any

import numpy as np

from propagate.engine import chunks
from propagate.engine.blockwise import compute_block
from propagate.engine.chunks import Chunks, rechunked, regular
from propagate.engine.plan import Plan
from propagate.errors import warn
from propagate.raster.array import Array, is_lazy
from propagate.raster.decode import decode
from propagate.raster.window import Window, extent
from propagate.sources.field import Field
from propagate_kernels.device import is_on_gpu


def is_deferred(plan: Plan) -> bool:
    return any(field.source is not None or is_lazy(field.array) for field in plan.fields.values())


def computed(plan: Plan) -> list[Array]:
    """Every product of in-memory operands, from one launch."""
    whole = tuple(slice(0, size) for size in plan.frame.shape)
    return [array.reshape(plan.result.shape)[()] for array in _compute(plan, whole, plan.arrays)]


def deferred(plan: Plan) -> Array:
    """A plan's only product as a Dask array."""
    sizes, arrays = dask_chunks(plan), plan.arrays
    dtype = np.float64 if plan.backend == "reference" else np.float32
    prototypes = [array._meta if is_lazy(array) else array for array in arrays.values()]
    like = next(filter(is_on_gpu, prototypes), np.empty(0))
    meta = np.empty_like(like, dtype, shape=(0,) * len(sizes))
    task = _ProductTask(plan.for_tasks(), sizes, tuple(arrays))
    if plan.reduces:
        sizes = tuple((1,) if k == plan.layers.axis else s for k, s in enumerate(sizes))
    inputs = [rechunked(array, task.sizes) for array in arrays.values()]
    result = _mapped(task, inputs, sizes, meta, plan.products[0].name)
    return result.squeeze(plan.layers.axis) if plan.reduces else result


def decoded(plan: Plan) -> Array:
    """A plan's only field as a Dask array of values: float32 where that is exact, else float64."""
    (field,) = plan.for_tasks().fields.values()
    encodings = field.encodings
    stated = [x for e in encodings for x in (*(e.clip or ()), *(value for _, value in e.recode))]
    with np.errstate(over="ignore"):
        exact = all(float(np.float32(x)) == x for x in stated)
    exact &= np.can_cast(field.dtype, np.float32)
    exact &= all((encoding.scale, encoding.offset) == (1, 0) for encoding in encodings)
    sizes = dask_chunks(plan)
    meta = np.empty((0,) * len(sizes), np.float32 if exact else np.float64)
    return _mapped(_DecodeTask(field, sizes, meta.dtype), [], sizes, meta, "open")


def dask_chunks(plan: Plan) -> Chunks:
    """Along each dimension, those of the first operand that the user has chunked there."""
    chosen: dict[str, tuple[int, ...]] = {}
    for field in plan.fields.values():
        chosen = dict(zip(field.frame.dims, field.chunks or (), strict=False)) | chosen
    default = regular(plan.frame.shape, chunks.chunk_shape(plan))
    if plan.axis in chosen and len(chosen[plan.axis]) > 1:
        return default  # merging the layers would multiply the size of the user's chunks
    return tuple(chosen.get(dim, own) for dim, own in zip(plan.frame.dims, default, strict=True))


def _mapped(task: Any, inputs: list[Array], sizes: Chunks, meta: Array, name: str) -> Array:
    import dask.array

    # A name from the path would let Dask take a replaced file for the old one.
    key = f"{name}-{uuid.uuid4().hex}"
    return dask.array.map_blocks(task, *inputs, chunks=sizes, dtype=meta.dtype, meta=meta, name=key)


def _compute(plan: Plan, window: Window, pieces: dict[str, Array]) -> list[Array]:
    result = compute_block(plan, plan.read(window, pieces), extent(window))
    for product, counts in zip(plan.products, result.counts, strict=True):
        warn(product.warnings[case].format("some") for case, count in counts.items() if count)
    on_gpu = next(filter(is_on_gpu, pieces.values()), None)
    return [array if on_gpu is None else np.asarray(array, like=on_gpu) for array in result.arrays]


class _Task:
    def __init__(self, sizes: Chunks) -> None:
        self.sizes = sizes
        self._edges = [[0, *itertools.accumulate(along)] for along in sizes]
        self._token = uuid.uuid4().hex

    def window(self, block_id: tuple[int, ...]) -> Window:
        return tuple(
            slice(*edges[k : k + 2]) for edges, k in zip(self._edges, block_id, strict=True)
        )

    def __dask_tokenize__(self) -> str:
        return self._token


class _ProductTask(_Task):
    def __init__(self, plan: Plan, sizes: Chunks, names: tuple[str, ...]) -> None:
        super().__init__(sizes)
        self.plan, self.names = plan, names

    def __call__(self, *pieces: Array, block_id: tuple[int, ...] = ()) -> Array:
        named = dict(zip(self.names, pieces, strict=True))
        return _compute(self.plan, self.window(block_id), named)[0]


class _DecodeTask(_Task):
    def __init__(self, field: Field, sizes: Chunks, dtype: Any) -> None:
        super().__init__(sizes)
        self.field, self.dtype = field, dtype

    def __call__(self, block_id: tuple[int, ...] = ()) -> Array:
        return decode(self.field.block(self.window(block_id))).astype(self.dtype, copy=False)
