"""Cut a raster into chunks that suit its files, its output's tiles and the memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from propagate.engine.plan import Plan
from propagate.raster.array import Array
from propagate.raster.window import Shape, grow, round_up

if TYPE_CHECKING:
    import dask.array

TILE = 512
CHUNK_PIXELS = 2**22
"""Across bands. Smaller chunks spend more of their time in Python, and larger ones more memory."""


_MOST_READ = 2**25
"""Values that one chunk may grow to, so as not to split what a file compresses as one."""
_MOST_LAYERED = 2**24
"""Values in one tile through all the layers."""


def tile_side(plan: Plan) -> int:
    """512, or less where a tile through all the layers would take too much memory."""
    depth = plan.frame.sizes[plan.axis] if plan.axis else 1
    sides = [plan.frame.shape[axis] for axis in _plane(plan) if plan.frame.dims[axis] != plan.axis]
    tile = TILE
    while tile > 16 and depth * math.prod(min(tile, side) for side in sides) > _MOST_LAYERED:
        tile //= 2
    return tile


def launch_shape(plan: Plan, side: int | None = None) -> Shape:
    """What one kernel launch covers: whole tiles, or squares of the side that the user chose."""
    unit = _smallest(plan, side or tile_side(plan))
    return unit if side else grow(unit, plan.frame.shape, _plane(plan), CHUNK_PIXELS)


def chunk_shape(plan: Plan, side: int | None = None) -> Shape:
    """What one task reads: whole tiles of the output, and if it can, whole ones of the inputs."""
    tile, plane, shape = tile_side(plan), _plane(plan), plan.frame.shape
    one_tile = _smallest(plan, tile)
    chunk = [
        min(round_up(_stored_length(plan, dim), step), max(size, 1))
        for dim, step, size in zip(plan.frame.dims, one_tile, shape, strict=True)
    ]
    if side:
        asked = _smallest(plan, round_up(side, tile))
        return tuple(asked[axis] if axis in plane else chunk[axis] for axis in range(len(shape)))
    bands_first = sorted(range(len(chunk)), key=lambda axis: axis in plane)
    for axis in bands_first:
        while math.prod(chunk) > _MOST_READ and chunk[axis] > one_tile[axis]:
            chunk[axis] = round_up(chunk[axis], 2 * one_tile[axis]) // 2
    return grow(tuple(chunk), shape, plane, CHUNK_PIXELS)


def _stored_length(plan: Plan, dim: str) -> int:
    """The longest extent along a dimension that any input compresses as one."""
    return max((field.tile_shape.get(dim, 1) for field in plan.fields.values()), default=1)


def _plane(plan: Plan) -> list[int]:
    """The axes of the result's rows and columns."""
    dims = plan.frame.dims
    return [dims.index(dim) for dim in plan.frame.spatial or plan.of_result(dims)[-2:]]


def _smallest(plan: Plan, side: int) -> Shape:
    """A square of one band, or of all the layers where the formula sums over them."""
    lengths = dict.fromkeys(plan.frame.dims, 1)
    for axis in _plane(plan):
        lengths[plan.frame.dims[axis]] = min(side, plan.frame.shape[axis])
    if plan.axis:
        lengths[plan.axis] = plan.frame.sizes[plan.axis]
    return tuple(max(1, length) for length in lengths.values())


Chunks = tuple[tuple[int, ...], ...]
"""As Dask gives them: along each axis, the length of every chunk."""


def regular(shape: Shape, chunk: Shape) -> Chunks:
    return tuple(
        tuple(min(step, size - start) for start in range(0, size, step)) or (0,)
        for size, step in zip(shape, chunk, strict=True)
    )


def rechunked(array: Array, sizes: Chunks) -> dask.array.Array:
    """As a Dask array with these chunks, except along the axes where it is broadcast."""
    import dask.array

    own = tuple((1,) if n == 1 else along for n, along in zip(array.shape, sizes, strict=True))
    if isinstance(array, dask.array.Array):
        return array.rechunk(own)
    lazy: dask.array.Array = dask.array.from_array(array, own, name=False, asarray=False)
    return lazy
