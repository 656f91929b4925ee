"""Statistics of values that arrive a few layers at a time. NaN is skipped."""

import math
from functools import partial

import numpy as np

from propagate_kernels.cpu.sums import update_in_order
from propagate_kernels.graph import F64, Array, Node, argument

_STARTS = {
    "count": (),
    "sum": (0.0,),
    "mean": (0.0,),
    "min": (math.inf,),
    "max": (-math.inf,),
    "std": (0.0, 0.0),
}
"""The running values that each statistic keeps for a pixel besides its count, as they begin."""


def begin(statistic: str, shape: tuple[int, ...]) -> Array:
    """The state before any value: the count and the running values, along a new first axis."""
    starts = np.array([0.0, *_STARTS[statistic]])
    return np.broadcast_to(starts.reshape(-1, *(1,) * len(shape)), (len(starts), *shape)).copy()


def include(statistic: str, state: Array, layers: Array) -> None:
    """Update the state in place. The layers are along the first axis, and are taken in order."""
    if layers.ndim == 1:
        state, layers = state[:, None], layers[:, None]
    value = argument(np.moveaxis(layers, 0, -2)).to(F64)
    update_in_order(list(state), partial(_updated, statistic, value), len(layers))


def _updated(statistic: str, value: Node, state: list[Node]) -> list[Node]:
    count, *rest = state
    counted = count + 1.0
    if statistic in ("sum", "mean"):
        new = [rest[0] + value]
    elif statistic == "min":
        new = [rest[0].replace(value < rest[0], value)]
    elif statistic == "max":
        new = [rest[0].replace(value > rest[0], value)]
    elif statistic == "std":  # Welford's: sums of squares would cancel
        mean, squares = rest
        moved = mean + (value - mean) / counted
        new = [moved, squares + (value - mean) * (value - moved)]
    else:
        new = []
    has_value = value.equals(value)
    return [old.replace(has_value, one) for old, one in zip(state, [counted, *new], strict=True)]


def finish(statistic: str, state: Array, min_count: int) -> Array:
    """The statistic of each pixel, or NaN where it has had too few values."""
    count, last = state[0], state[-1]
    with np.errstate(all="ignore"):
        values = last / count if statistic in ("mean", "std") else last
        values = np.sqrt(values) if statistic == "std" else values
    fewest = min_count if statistic in ("count", "sum") else max(min_count, 1)
    return np.where(count >= fewest, values, np.nan)
