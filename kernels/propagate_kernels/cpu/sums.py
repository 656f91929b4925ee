"""Running sums in float64, in a fixed order, with no array of the terms."""

from collections.abc import Sequence

from propagate_kernels.cpu.launch import loops_over, run_loops
from propagate_kernels.graph import F64, Array, Node, argument, constant, flatten


def add_in_order(totals: Sequence[Array], terms: Sequence[Node], count: int) -> None:
    """Add `count` terms to each entry of the totals, one after another.

    The terms broadcast to the totals' shape with that count inserted before the last axis.
    """
    running = [total[..., None, :] for total in totals]
    *outer, _, last = running[0].shape
    if not running[0].size or not count:
        return
    sums = [argument(so_far) + term.to(F64) for so_far, term in zip(running, terms, strict=True)]
    program, arguments = flatten(sums)
    operands = [*(node.payload for node in arguments), *running]
    run_loops(program, operands, loops_over(operands, (*outer, count, last)))


def weighted_terms(value: Node, weight: Node) -> list[Node]:
    """Weight times value, and weight. Both are 0 where the value is NaN or the weight is 0."""
    counts, zero = value.equals(value) & (weight > 0.0), constant(0, F64)
    return [zero.replace(counts, value * weight), zero.replace(counts, weight)]
