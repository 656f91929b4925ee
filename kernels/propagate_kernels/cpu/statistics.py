"""Running statistics in float64, of values that arrive a few layers at a time. NaN is skipped."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from propagate_kernels.calls import Graph, call_for
from propagate_kernels.cpu.launch import compute_into, step_of, update_in_order
from propagate_kernels.graph import F32, F64, I32, Array, Expr, constant
from propagate_kernels.quantization import Coded

_COLUMNS = 1024
"""So many running extremes stay in the first cache."""


class Statistic(NamedTuple):
    """What a pixel keeps besides its count."""

    starts: tuple[float, ...]
    update: Callable[..., Sequence[Expr]]
    """From a value, the count with it and the running values, to the new running values."""
    finish: Callable[..., Array]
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
    "std": Statistic((0.0, 0.0), _welford, lambda n, mean, squares: np.sqrt(squares / n)),
}


def begin(statistic: str, shape: tuple[int, ...]) -> Array:
    """The state before any value: the count and the running values, along a new first axis."""
    starts = np.array([0.0, *STATISTICS[statistic].starts])
    return np.broadcast_to(starts.reshape(-1, *(1,) * len(shape)), (len(starts), *shape)).copy()


def include(statistic: str, state: Array, layers: Coded) -> None:
    """Update the state in place. The layers are along the last axis but one, and go in order."""
    update_in_order(list(state), layers.codes.shape[-2], _updated, statistic, layers)


def _updated(state: Sequence[Expr], statistic: str, layers: Coded) -> Graph:
    value, count = layers.traced().to(F64), state[0] + 1.0
    new = [count, *STATISTICS[statistic].update(value, count, *state[1:])]
    has_value = value.equals(value)
    return Graph([old.replace(has_value, updated) for old, updated in zip(state, new, strict=True)])


def finish(statistic: str, state: Array, min_count: int) -> Array:
    """The statistic of each pixel, or NaN where it has had too few values."""
    row = STATISTICS[statistic]
    with np.errstate(all="ignore"):
        return np.where(state[0] >= max(min_count, row.fewest), row.finish(*state), np.nan)


def weighted_sums(sums: Sequence[Expr], value: Expr, weight: Expr) -> Graph:
    """Add to the sums of weight times value and of weight, where there are both."""
    is_counted, zero = value.equals(value) & (weight > 0.0), constant(0, F64)
    terms = zip(sums, (value * weight, weight), strict=True)
    return Graph([total + zero.replace(is_counted, term) for total, term in terms])


Extremes = tuple[float, float, int, int]
"""The least and the greatest finite value, how many there are, and how many are infinite."""


class RunningExtremes:
    """Of all the values that these `rows` have held whenever the step was run."""

    def __init__(self, rows: Array, nodata: int | None) -> None:
        self._ends = np.empty((2, 1, rows.shape[1]), F64 if rows.dtype == F64 else F32)
        self._ends[0], self._ends[1] = math.inf, -math.inf
        code, ends = None if nodata is None else self._ends.dtype.type(nodata), tuple(self._ends)
        self.step = step_of(call_for(_widened, (ends, rows, code)), ends, rows.shape)

    def take(self) -> Extremes:
        """Since they were last taken."""
        (valid, infinite), (lows, highs) = self.step.take_counts(), self._ends
        low, high = float(lows.min()), float(highs.max())
        lows[:], highs[:] = math.inf, -math.inf
        return low, high, valid, infinite


def extremes(values: Array, nodata: int | None) -> Iterator[Extremes]:
    """Of some parts that make up the values."""
    flat, whole = values.reshape(-1), values.size - values.size % _COLUMNS
    for rows in (flat[:whole].reshape(-1, _COLUMNS), flat[None, whole:]):
        if rows.size:
            (running := RunningExtremes(rows, nodata)).step.run()
            yield running.take()


def _widened(ends: Sequence[Expr], values: Expr, nodata: Expr | None) -> Graph:
    low, high = ends
    value = (values if values.dtype in (F32, F64) else values.to(I32)).to(low.dtype)
    is_valid = abs(value) < math.inf if nodata is None else ~value.equals(nodata)
    widened = [
        low.replace(is_valid & (value < low), value),
        high.replace(is_valid & (value > high), value),
    ]
    return Graph(widened, {"valid": is_valid, "infinite": abs(value).equals(math.inf)})


Term = tuple[Array, Array, Array]
"""Values, and two factors that make their weights. All three broadcast together."""


def mean_of(terms: Sequence[Term], nodata: float) -> Array:
    """The weighted mean, rounded to the values' own type. It is nodata where they all are."""
    dtype = terms[0][0].dtype
    out = np.empty(terms[0][0].shape, dtype if dtype.kind == "f" else F64)
    compute_into([out], _mean, tuple(terms), np.float64(nodata), out.dtype.type(nodata))
    return out if dtype.kind == "f" else np.rint(out).astype(dtype)


def _mean(terms: Sequence[tuple[Expr, Expr, Expr]], nodata: Expr, stored_nodata: Expr) -> Graph:
    zero, totals, weights = constant(0, F64), [], []
    for values, down, across in terms:
        value, weight = values.to(F64), down * across
        is_missing = value.isnan() | value.equals(nodata)
        totals.append((value * weight).replace(is_missing, zero))
        weights.append(weight.replace(is_missing, zero))
    mean = reduce(add, totals) / reduce(add, weights)
    return Graph([mean.to(stored_nodata.dtype).replace(mean.isnan(), stored_nodata)])
