"""Compute one block of a plan, on the back end that it names."""

from collections.abc import Mapping, Sequence

from propagate.engine import kernel, reference
from propagate.engine.plan import Computed, Plan
from propagate.raster.block import Block
from propagate.raster.packing import Packing


def compute_block(
    plan: Plan,
    blocks: Mapping[str, Block],
    shape: tuple[int, ...],
    packings: Sequence[Packing | None] | None = None,
) -> Computed:
    """For blocks that broadcast to `shape`. An axis that is summed over is kept, with length 1."""
    compute = reference.compute if plan.backend == "reference" else kernel.compute
    packings = packings or [None] * len(plan.products)
    return compute(plan, blocks, plan.with_unit_axis(shape), packings)
