"""Read what one chunk needs of each stored stage. Kernel and reference share these codes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from propagate.engine.plan import ArrayChunks, Plan, Read
from propagate.raster.array import Array, cut, indexed, where_it_is
from propagate.raster.block import Block
from propagate.raster.picks import Picks, outer_index
from propagate.raster.window import Window
from propagate.stages.stage import Part


class Held(NamedTuple):
    """Codes that were read, in their field's own order of axes, and the entries that they are."""

    key: str
    picks: tuple[Picks, ...]
    block: Block


def user_arrays(plan: Plan) -> dict[str, Array]:
    """For each read of the user's own array, all that the plan needs of it."""
    arrays = {}
    for read in plan.reads:
        if (array := read.field.array) is not None:
            with where_it_is(array):
                picks = tuple(one.picks for one in read.placement.dims)
                arrays[read.name] = outer_index(array, picks)
    return arrays


def chunk_of(array: Array, read: Read, window: Window) -> Array:
    """The part of one of `user_arrays` that a window of the result needs."""
    index = (slice(None) if axis is None else window[axis] for axis in chunked_axes(read))
    return indexed(array, *index)


def chunked_axes(read: Read) -> list[int | None]:
    """For each dimension, the result's axis that cuts it into chunks. None if none does."""
    return [None if along.is_whole else along.axis for along in read.placement.dims]


def read_chunk(plan: Plan, window: Window, arrays: ArrayChunks) -> list[Held]:
    """The codes of each of the plan's reads that a window of the result needs."""
    held = []
    for read in plan.reads:
        picks = read.placement.within(window)
        held.append(Held(read.key, picks, read.field.block_at(picks, arrays.get(read.name))))
    return held


def read_ahead(plan: Plan, window: Window) -> list[Held]:
    """What the unfused stages are likely to ask for in a chunk, on both sides."""
    held = []
    for leaf in plan.unfused:
        for part in leaf.stage.likely_needs(leaf.placement.within(window)):
            held += read_part(part)
    return held


def read_part(part: Part) -> list[Held]:
    """The codes under some entries of a stage."""
    plan = Plan.of_part(part)
    return [*read_chunk(plan, plan.whole, {}), *read_ahead(plan, plan.whole)]


def kernel_blocks(plan: Plan, held: list[Held], part: Window) -> Mapping[str, Block]:
    """Each read's block within a part of its chunk, with the kernel's axes."""
    pairs = zip(plan.reads, held, strict=True)
    return {read.name: one.block.map(partial(_for_kernel, read, part)) for read, one in pairs}


def _for_kernel(read: Read, part: Window, array: Array) -> Array:
    cuts = tuple(slice(None) if axis is None else part[axis] for axis in chunked_axes(read))
    return read.placement.arranged(cut(array, cuts))
