"""Running statistics in float64, of values that arrive a few layers at a time. NaN is skipped."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from propagate_kernels.calls import Graph, call_for
from propagate_kernels.device import Device
from propagate_kernels.evaluation import arguments_on, launch_on
from propagate_kernels.graph import F64, DeviceArray, Expr, constant
from propagate_kernels.quantization import Coded


class Accumulator(NamedTuple):
    """What a pixel keeps besides its count."""

    starts: tuple[float, ...]
    update: Callable[..., Sequence[Expr]]
    """From a value, its weight, the count with it and the running values, to the new ones."""
    merge: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
    """From two counts, each followed by its running values, to the running values of both."""
    finish: Callable[..., Expr]
    """From the count and the running values."""
    fewest: int = 1
    """With fewer values than this, the statistic is nodata."""


def _added(first: Sequence[Expr], second: Sequence[Expr]) -> list[Expr]:
    return [a + b for a, b in zip(first[1:], second[1:], strict=True)]


def _lesser(first: Expr, second: Expr) -> list[Expr]:
    return [first.replace(second < first, second)]


def _greater(first: Expr, second: Expr) -> list[Expr]:
    return [first.replace(second > first, second)]


def _welford(value: Expr, weight: Expr, total: Expr, mean: Expr, squares: Expr) -> list[Expr]:
    """Welford's update, as plain sums of squares would cancel. `total` includes this weight."""
    moved = (mean + (value - mean) * weight / total).replace(total.equals(weight), value)
    return [moved, squares + (value - mean) * weight * (value - moved)]


def _pooled(first: Sequence[Expr], second: Sequence[Expr]) -> list[Expr]:
    """The mean and the squares of two states, which end with their weight, mean and squares."""
    (weight, mean, squares), (weight_2, mean_2, squares_2) = first[-3:], second[-3:]
    return _welford(mean_2, weight_2, weight + weight_2, mean, squares + squares_2)


STATISTICS = {
    "count": Accumulator((), lambda x, w, n: [], _added, lambda n: n, fewest=0),
    "sum": Accumulator((0.0,), lambda x, w, n, s: [s + x], _added, lambda n, s: s, fewest=0),
    "mean": Accumulator((0.0,), lambda x, w, n, s: [s + x], _added, lambda n, s: s / n),
    "min": Accumulator(
        (math.inf,),
        lambda x, w, n, s: _lesser(s, x),
        lambda a, b: _lesser(a[1], b[1]),
        lambda n, s: s,
    ),
    "max": Accumulator(
        (-math.inf,),
        lambda x, w, n, s: _greater(s, x),
        lambda a, b: _greater(a[1], b[1]),
        lambda n, s: s,
    ),
    "std": Accumulator(
        (0.0, 0.0), _welford, _pooled, lambda n, mean, squares: (squares / n).sqrt()
    ),
    "weighted sum": Accumulator(
        (0.0,), lambda x, w, n, s: [s + x * w], _added, lambda n, s: s, fewest=0
    ),
    "weighted mean": Accumulator(
        (0.0, 0.0),
        lambda x, w, n, total, s: [total + w, s + x * w],
        _added,
        lambda n, total, s: s / total,
    ),
    "weighted std": Accumulator(
        (0.0, 0.0, 0.0),
        lambda x, w, n, total, *rest: [total + w, *_welford(x, w, total + w, *rest)],
        lambda a, b: [a[1] + b[1], *_pooled(a, b)],
        lambda n, total, mean, squares: (squares / total).sqrt(),
    ),
}

State = Sequence[DeviceArray]
"""Each pixel's count, and then its running values."""


def begin(device: Device, statistic: str, shape: tuple[int, ...]) -> State:
    return launch_on(device, call_for(_begun, (statistic,)), shape)[0]


def _begun(statistic: str) -> Graph:
    return Graph([constant(start, F64) for start in (0.0, *STATISTICS[statistic].starts)])


def include(device: Device, statistic: str, state: State, layers: Coded, *weights: Coded) -> None:
    """Update the state in place, by layers along the last axis but one, where it has the length 1.

    They go in order. A value's weight is the product of the `weights`, and must be above 0.
    """
    call = call_for(_updated, (tuple(state), statistic, layers, weights))
    device.update(call.listing, arguments_on(device, call), state, layers.codes.shape[-2])


def _updated(
    state: Sequence[Expr], statistic: str, layers: Coded, weights: Sequence[Coded]
) -> Graph:
    value, count = layers.traced().to(F64), state[0] + 1.0
    weight = reduce(mul, [factor.traced().to(F64) for factor in weights] or [constant(1, F64)])
    new = [count, *STATISTICS[statistic].update(value, weight, count, *state[1:])]
    return _where(value.equals(value) & (weight > 0.0), new, state)


def merge(device: Device, statistic: str, state: State, others: State) -> None:
    """As `include`, for layers that are states themselves."""
    call = call_for(_merged, (tuple(state), statistic, tuple(others)))
    device.update(call.listing, arguments_on(device, call), state, others[0].shape[-2])


def _merged(state: Sequence[Expr], statistic: str, other: Sequence[Expr]) -> Graph:
    new = [state[0] + other[0], *STATISTICS[statistic].merge(state, other)]
    return _where(other[0] > 0.0, new, state)


def _where(condition: Expr, new: Sequence[Expr], state: Sequence[Expr]) -> Graph:
    return Graph([old.replace(condition, updated) for old, updated in zip(state, new, strict=True)])


def finish(device: Device, statistic: str, state: State, min_count: int, dtype: str) -> DeviceArray:
    """The statistic of each pixel, or NaN where it has had too few values."""
    fewest = np.float64(max(min_count, STATISTICS[statistic].fewest))
    call = call_for(_finished, (tuple(state), statistic, fewest, dtype))
    return launch_on(device, call, state[0].shape)[0][0]


def _finished(state: Sequence[Expr], statistic: str, fewest: Expr, dtype: str) -> Graph:
    value = STATISTICS[statistic].finish(*state).to(dtype)
    return Graph([value.replace(state[0] < fewest, math.nan)])
