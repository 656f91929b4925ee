"""Cut a raster into chunks that suit its files, its output's tiles and the memory."""

import math

from propagate.engine.plan import Plan
from propagate.raster.array import Array, is_lazy
from propagate.raster.window import Shape, grow

TILE = 512
CHUNK_PIXELS = 2**22
"""Across bands. Smaller chunks spend more of their time in Python, and larger ones more memory."""

_MOST_READ = 2**25
"""Values that one chunk may grow to, so as not to split what a file stores as one piece."""
_MOST_LAYERED = 2**24


def tile_side(plan: Plan) -> int:
    """512, or less where a tile through all the layers would take too much memory."""
    depth = plan.frame.sizes[plan.axis] if plan.axis else 1
    sides = [plan.frame.shape[axis] for axis in _plane(plan) if plan.frame.dims[axis] != plan.axis]
    tile = TILE
    while tile > 16 and depth * math.prod(min(tile, side) for side in sides) > _MOST_LAYERED:
        tile //= 2
    return tile


def part_shape(plan: Plan, side: int | None = None) -> Shape:
    """What one kernel launch covers: whole tiles, or squares of the side that the user chose."""
    unit = _smallest(plan, side or tile_side(plan))
    return unit if side else grow(unit, plan.frame.shape, _plane(plan), CHUNK_PIXELS)


def chunk_shape(plan: Plan, side: int | None = None) -> Shape:
    """What one task reads: whole tiles, and as far as may be whole blocks of the inputs."""
    tile, plane, shape = tile_side(plan), _plane(plan), plan.frame.shape
    least = _smallest(plan, tile)
    unit = list(_smallest(plan, -(-side // tile) * tile) if side else least)
    for axis, dim in enumerate(plan.frame.dims):
        if not (side and axis in plane):
            block = max((field.blocks.get(dim, 1) for field in plan.fields.values()), default=1)
            unit[axis] = min(-(-block // least[axis]) * least[axis], max(shape[axis], 1))
    if side:
        return tuple(unit)
    for axis in sorted(range(len(unit)), key=lambda axis: axis in plane):
        while math.prod(unit) > _MOST_READ and unit[axis] > least[axis]:
            unit[axis] = -(-unit[axis] // (2 * least[axis])) * least[axis]
    return grow(tuple(unit), shape, plane, CHUNK_PIXELS)


def _plane(plan: Plan) -> list[int]:
    """The axes of the result's rows and columns."""
    dims = plan.frame.dims
    return [dims.index(dim) for dim in plan.frame.spatial or plan.kept(dims)[-2:]]


def _smallest(plan: Plan, side: int) -> Shape:
    plane = _plane(plan)
    return tuple(
        max(1, size if dim == plan.axis else min(side, size) if axis in plane else 1)
        for axis, (dim, size) in enumerate(plan.frame.sizes.items())
    )


Chunks = tuple[tuple[int, ...], ...]


def regular(shape: Shape, chunk: Shape) -> Chunks:
    return tuple(
        tuple(min(step, size - start) for start in range(0, size, step)) or (0,)
        for size, step in zip(shape, chunk, strict=True)
    )


def rechunked(array: Array, sizes: Chunks) -> Array:
    """As a Dask array with these chunks, except along the axes where it is broadcast."""
    import dask.array

    own = tuple((1,) if n == 1 else along for n, along in zip(array.shape, sizes, strict=True))
    if is_lazy(array):
        return array.rechunk(own)
    return dask.array.from_array(array, own, name=False, asarray=False)
