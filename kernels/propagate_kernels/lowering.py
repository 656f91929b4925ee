"""From a listing as it was traced to one that has only the IEEE primitives."""

from propagate_kernels import elementary, elementary_64
from propagate_kernels.graph import F64, INPUT_OPS, Expr, Listing, flatten


def lower(listing: Listing) -> Listing:
    """Expand the elementary functions. Tracing leaves them whole, to keep signatures short."""
    nodes: list[Expr] = []
    for step in listing.steps:
        args = tuple(nodes[position] for position in step.args)
        if step.op in elementary.FUNCTIONS:
            functions = elementary_64.FUNCTIONS if step.dtype == F64 else elementary.FUNCTIONS
            nodes.append(functions[step.op](*args))
        else:
            nodes.append(Expr(step.op, step.dtype, args, step.literal))
    lowered, arguments = flatten(
        [nodes[position] for position in listing.outputs],
        [nodes[position] for position in listing.counters],
    )
    # Expansion may meet the arguments in another order; callers know them by the first.
    steps = tuple(
        step._replace(literal=arguments[step.literal].payload) if step.op in INPUT_OPS else step
        for step in lowered.steps
    )
    return lowered._replace(steps=steps)
