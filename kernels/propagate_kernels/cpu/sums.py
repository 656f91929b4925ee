"""Running sums and other statistics in float64, in a fixed order, with no array of the terms."""

from collections.abc import Callable, Sequence

from propagate_kernels.cpu.launch import loops_over, run_loops
from propagate_kernels.graph import F64, Array, Node, argument, constant, flatten


def update_in_order(
    states: Sequence[Array], update: Callable[[list[Node]], Sequence[Node]], count: int
) -> None:
    """Replace each entry of the states `count` times, by what `update` makes of them.

    Its other arguments broadcast to the states' shape, with that count before the last axis.
    """
    running = [state[..., None, :] for state in states]
    *outer, _, last = running[0].shape
    if not running[0].size or not count:
        return
    program, arguments = flatten(update(list(map(argument, running))))
    operands = [*(node.payload for node in arguments), *running]
    run_loops(program, operands, loops_over(operands, (*outer, count, last)))


def add_in_order(totals: Sequence[Array], terms: Sequence[Node], count: int) -> None:
    """Add `count` terms to each entry of the totals, one after another."""

    def added(so_far: list[Node]) -> list[Node]:
        return [total + term.to(F64) for total, term in zip(so_far, terms, strict=True)]

    update_in_order(totals, added, count)


def weighted_terms(value: Node, weight: Node) -> list[Node]:
    """Weight times value, and weight. Both are 0 where the value is NaN or the weight is 0."""
    is_counted, zero = value.equals(value) & (weight > 0.0), constant(0, F64)
    return [zero.replace(is_counted, value * weight), zero.replace(is_counted, weight)]
