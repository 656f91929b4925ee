"""Running statistics in float64, of values that arrive a few layers at a time. NaN is skipped."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from propagate_kernels.calls import Graph, call_for
from propagate_kernels.device import Device
from propagate_kernels.evaluation import arguments_on, launch_on
from propagate_kernels.graph import F32, F64, DeviceArray, Expr, constant
from propagate_kernels.quantization import Coded


class Statistic(NamedTuple):
    """What a pixel keeps besides its count."""

    starts: tuple[float, ...]
    update: Callable[..., Sequence[Expr]]
    """From a value, the count with it and the running values, to the new running values."""
    finish: Callable[..., Expr]
    """From the count and the running values."""
    fewest: int = 1
    """With fewer values than this it has none."""


def _welford(value: Expr, count: Expr, mean: Expr, squares: Expr) -> list[Expr]:
    """Sums of the values' own squares would cancel."""
    moved = mean + (value - mean) / count
    return [moved, squares + (value - mean) * (value - moved)]


STATISTICS = {
    "count": Statistic((), lambda x, n: [], lambda n: n, fewest=0),
    "sum": Statistic((0.0,), lambda x, n, total: [total + x], lambda n, total: total, fewest=0),
    "mean": Statistic((0.0,), lambda x, n, total: [total + x], lambda n, total: total / n),
    "min": Statistic((math.inf,), lambda x, n, low: [low.replace(x < low, x)], lambda n, low: low),
    "max": Statistic((-math.inf,), lambda x, n, top: [top.replace(x > top, x)], lambda n, top: top),
    "std": Statistic((0.0, 0.0), _welford, lambda n, mean, squares: (squares / n).sqrt()),
}

State = Sequence[DeviceArray]
"""Each pixel's count, and then its running values."""


def begin(device: Device, statistic: str, shape: tuple[int, ...]) -> State:
    return launch_on(device, call_for(_begun, (statistic,)), shape)[0]


def _begun(statistic: str) -> Graph:
    return Graph([constant(start, F64) for start in (0.0, *STATISTICS[statistic].starts)])


def include(device: Device, statistic: str, state: State, layers: Coded) -> None:
    """Update the state in place. The layers are along the last axis but one, and go in order."""
    running = tuple([array[..., None, :] for array in state])
    call = call_for(_updated, (running, statistic, layers))
    device.update(call.listing, arguments_on(device, call), running, layers.codes.shape[-2])


def _updated(state: Sequence[Expr], statistic: str, layers: Coded) -> Graph:
    value, count = layers.traced().to(F64), state[0] + 1.0
    new = [count, *STATISTICS[statistic].update(value, count, *state[1:])]
    has_value = value.equals(value)
    return Graph([old.replace(has_value, updated) for old, updated in zip(state, new, strict=True)])


def finish(device: Device, statistic: str, state: State, min_count: int) -> DeviceArray:
    """The statistic of each pixel in float32, or NaN where it has had too few values."""
    fewest = np.float64(max(min_count, STATISTICS[statistic].fewest))
    call = call_for(_finished, (tuple(state), statistic, fewest))
    return launch_on(device, call, state[0].shape)[0][0]


def _finished(state: Sequence[Expr], statistic: str, fewest: Expr) -> Graph:
    value = STATISTICS[statistic].finish(*state).to(F32)
    return Graph([value.replace(state[0] < fewest, math.nan)])
