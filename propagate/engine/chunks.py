"""Cut a raster into chunks that suit its files, its output's tiles and the memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from propagate.engine.plan import Plan, Read
from propagate.engine.stage import Placed
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Shape, ceil_div, grow, round_up

if TYPE_CHECKING:
    import dask.array

TILE = 512

_WHOLE_MAP = 2**20
"""The pixels of the largest map that a store compresses as one."""
_MOST_VALUES_READ = 2**25
"""Values that one chunk may grow to, so as not to split what a file compresses as one."""
_MOST_LAYERED = 2**24
"""Values in one tile through all the layers."""


def tile_side(plan: Plan) -> int:
    """512, or less where a tile through all the layers would take too much memory."""
    shape, summed = plan.frame.shape, plan.summed_axes
    depth = plan.hidden_layers * math.prod(shape[axis] for axis in summed)
    sides = [shape[axis] for axis in _plane(plan) if axis not in summed]
    tile = TILE
    while tile > 16 and depth * math.prod(min(tile, side) for side in sides) > _MOST_LAYERED:
        tile //= 2
    # A resampled file that stores its bands together is read once only if a chunk has them all.
    bands = math.prod(_unfused_length(plan, k) for k in range(len(shape)) if k not in _plane(plan))
    depth = bands * plan.values_per_pixel
    while bands > 1 and tile > 64 and depth * tile**2 > _MOST_LAYERED:
        tile //= 2
    return tile


def _pixels_within(plan: Plan, values: int) -> int:
    """How many pixels of the result take this many values to compute."""
    return max(1, values // plan.hidden_layers)


def _usual_pixels(plan: Plan) -> int:
    return max(1, _pixels_within(plan, LIMITS.get().chunk) // plan.values_per_pixel)


def store_tile(plan: Plan) -> Shape:
    """A store's chunk: a whole map of up to 2²⁰ pixels, or else a tile; or several small ones."""
    shape, plane, side = plan.frame.shape, _plane(plan), tile_side(plan)
    map_pixels = math.prod(shape[axis] for axis in plane)
    if side == TILE and map_pixels <= min(_WHOLE_MAP, _usual_pixels(plan)):
        side = _WHOLE_MAP
    tile = tuple(min(side, size) if axis in plane else 1 for axis, size in enumerate(shape))
    return grow(tile, shape, (), min(TILE**2, side**2, _usual_pixels(plan)))


def launch_shape(plan: Plan, side: int | None = None, tile: Shape | None = None) -> Shape:
    """What one kernel launch covers: whole tiles, or squares of the side that the user chose."""
    if side:
        return _square(plan, side)
    unit, shape = list(_one_tile(plan, tile)), plan.frame.shape
    for axis, step in enumerate(unit):  # an unfused stage may read anew for each launch
        room = max(1, _pixels_within(plan, LIMITS.get().chunk) // math.prod(unit))
        unit[axis] = min(
            round_up(_unfused_length(plan, axis), step), room * step, max(shape[axis], 1)
        )
    return grow(tuple(unit), shape, _plane(plan), _usual_pixels(plan))


def chunk_shape(plan: Plan, side: int | None = None, tile: Shape | None = None) -> Shape:
    """What one task reads: whole tiles of the output, and if it can, whole ones of the inputs."""
    one_tile, plane, shape = _one_tile(plan, tile), _plane(plan), plan.frame.shape
    chunk = [
        min(round_up(_stored_length(plan, plan.leaves, axis), step), max(size, 1))
        for axis, (step, size) in enumerate(zip(one_tile, shape, strict=True))
    ]
    if side:
        asked = _square(plan, side)
        for axis in plane:
            chunk[axis] = min(round_up(asked[axis], one_tile[axis]), shape[axis])
        return tuple(chunk)
    bands_first = sorted(range(len(chunk)), key=lambda axis: axis in plane)
    for axis in bands_first:
        while (
            math.prod(chunk) > _pixels_within(plan, _MOST_VALUES_READ)
            and chunk[axis] > one_tile[axis]
        ):
            chunk[axis] = round_up(chunk[axis], 2 * one_tile[axis]) // 2
    return grow(tuple(chunk), shape, plane, _usual_pixels(plan))


def _stored_length(plan: Plan, leaves: Iterable[Placed], axis: int) -> int:
    """The longest extent along an axis of the result that any of these compresses as one."""
    lengths = [
        ceil_div(length, abs(getattr(along.picks, "step", 1)))
        for leaf in leaves
        for length, along in zip(leaf.stage.tile_shape, leaf.placement.dims, strict=True)
        if along.axis == axis - len(plan.frame.dims)
    ]
    return max(lengths, default=1)


def _unfused_length(plan: Plan, axis: int) -> int:
    return min(_stored_length(plan, plan.unfused, axis), max(1, plan.frame.shape[axis]))


def _plane(plan: Plan) -> list[int]:
    """The axes of the result's rows and columns."""
    dims = plan.frame.dims
    return [dims.index(dim) for dim in plan.frame.spatial or dims[-2:]]


def _one_tile(plan: Plan, tile: Shape | None) -> Shape:
    """The output's tile, cut to the result, and through all the layers that a formula sums over."""
    if tile is None:
        return _square(plan, tile_side(plan))
    lengths = zip(tile, plan.frame.shape, _square(plan, 1), strict=False)
    return tuple(max(min(length, size), least) for length, size, least in lengths)


def _square(plan: Plan, side: int) -> Shape:
    """A square of one band, or of all the layers where a formula sums over them."""
    shape, lengths = plan.frame.shape, [1 for _ in plan.frame.dims]
    for axis in _plane(plan):
        lengths[axis] = min(side, shape[axis])
    for axis in plan.summed_axes:
        lengths[axis] = shape[axis]
    return tuple(max(1, length) for length in lengths)


Chunks = tuple[tuple[int, ...], ...]
"""As Dask gives them: along each axis, the length of every chunk."""


def regular(shape: Shape, chunk: Shape) -> Chunks:
    return tuple(
        tuple(min(step, size - start) for start in range(0, size, step)) or (0,)
        for size, step in zip(shape, chunk, strict=True)
    )


def rechunked(array: Array, read: Read, sizes: Chunks) -> dask.array.Array:
    """One of the user's arrays as a Dask array, with a block for each of the result's chunks."""
    import dask.array

    of_read = tuple(
        (length,) if axis is None else sizes[axis]
        for axis, length in zip(read.placement.cutting_axes, array.shape, strict=True)
    )
    if isinstance(array, dask.array.Array):
        return array.rechunk(of_read)
    lazy: dask.array.Array = dask.array.from_array(array, of_read, name=False, asarray=False)
    return lazy
