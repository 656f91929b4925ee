"""The reference's own statistics, in NumPy, of values or of their bounds."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from propagate.numerics.arrays import Array, Index
from propagate.numerics.functions import Value
from propagate.numerics.interval import Interval, as_interval
from propagate.raster.indexing import Shape

_EXTREMES = {"min": np.fmin, "max": np.fmax}


class Running:
    """A statistic so far. It adds one layer at a time, so batches do not change its sums' order.

    The first `inner` axes of its shape are reduced too, at the end.
    """

    def __init__(self, statistic: str, shape: Shape, inner: int = 0) -> None:
        self._statistic, self._inner = statistic, inner
        self._choose = _EXTREMES.get(statistic)
        self._count, self._weight, self._total = (np.zeros(shape) for _ in range(3))
        self._extreme = np.full(shape if self._choose else (), np.nan)
        self._first = np.full(shape if statistic == "std" else (), np.nan)
        """Each pixel's first value. The rest are measured from it, so squares do not cancel."""
        self._squares = np.zeros(self._first.shape)

    def include(self, layers: Array, weights: Array | None = None, at: Index = (...,)) -> None:
        has_value = ~np.isnan(layers)
        if weights is not None:
            has_value = has_value & (weights > 0)
        counts = has_value.sum(axis=0)
        self._count[at] += counts
        if choose := self._choose:
            self._extreme[at] = choose(self._extreme[at], choose.reduce(layers, axis=0))
            return
        if self._statistic == "std":
            firsts = np.take_along_axis(layers, has_value.argmax(axis=0)[None], 0)[0]
            is_new = np.isnan(self._first[at]) & (counts > 0)
            self._first[at] = np.where(is_new, firsts, self._first[at])
            layers = layers - self._first[at]
        terms = np.where(has_value, layers if weights is None else layers * weights, 0)
        self._total[at] = _added_in_order(self._total[at], terms)
        if self._statistic == "std":
            squares = np.where(has_value, terms * layers, 0)
            self._squares[at] = _added_in_order(self._squares[at], squares)
        if weights is None:
            self._weight[at] += counts
        else:
            self._weight[at] = _added_in_order(self._weight[at], np.where(has_value, weights, 0))

    def _over_inner(self, array: Array, ufunc: np.ufunc = np.add) -> Array:
        for _ in range(self._inner):
            array = ufunc.accumulate(array, axis=0)[-1]
        return array

    @property
    def count(self) -> Array:
        return self._over_inner(self._count)

    def result(self, min_count: int) -> Array:
        results: dict[str, Callable[[], Array]] = {
            "count": lambda: self.count,
            "sum": lambda: self._over_inner(self._total),
            "mean": lambda: self._over_inner(self._total) / self._over_inner(self._weight),
            "min": lambda: self._over_inner(self._extreme, np.fmin),
            "max": lambda: self._over_inner(self._extreme, np.fmax),
            "std": self._deviation,
        }
        return np.where(self.count >= min_count, results[self._statistic](), np.nan)

    def _deviation(self) -> Array:
        has_values, weight = self._count > 0, self._over_inner(self._weight)
        moved = self._total / self._weight
        squares = np.maximum(self._squares - self._total * moved, 0)
        if self._inner:  # add how far each part's mean lies from the mean of all
            means = self._first + moved
            mean = self._over_inner(np.where(has_values, means * self._weight, 0)) / weight
            squares = squares + self._weight * (means - mean) ** 2
        return np.sqrt(self._over_inner(np.where(has_values, squares, 0)) / weight)


def _added_in_order(total: Array, layers: Array) -> Array:
    if len(layers) > total.size:
        return np.asarray(np.add.accumulate(np.concatenate([total[None], layers]))[-1])
    for layer in layers:
        total += layer
    return total


class RunningBounds:
    """All that the statistic could be, if each value and weight is anywhere within its interval."""

    def __init__(self, statistic: str, shape: Shape, inner: int = 0) -> None:
        self._statistic = statistic
        self._low, self._high = (Running(statistic, shape, inner) for _ in range(2))
        self._size = Running("sum" if statistic == "sum" else "mean", shape, inner)
        self._width = Running("mean", shape, inner)
        self._weight_error = Running("max", shape, inner)
        """The share of itself by which a weight may be off."""
        self._unsure = Running("sum", shape, inner)
        """How many values may or may not be nodata."""

    def include(self, layers: Value, weights: Value | None = None) -> None:
        bounds, most = as_interval(layers), None
        is_unsure, error = bounds.maybe_nan, np.zeros(())
        if weights is not None:
            spread = as_interval(weights)
            most, error = (spread.high, np.where(spread.low > 0, spread.high / spread.low - 1, 0))
            is_unsure = (is_unsure | spread.maybe_nan | (spread.low <= 0)) & (most > 0)
        self._low.include(bounds.low, most)
        self._high.include(bounds.high, most)
        self._size.include(np.maximum(abs(bounds.low), abs(bounds.high)), most)
        self._width.include((bounds.high - bounds.low) ** 2, most)
        self._weight_error.include(np.broadcast_to(error, bounds.low.shape))
        self._unsure.include((is_unsure & ~np.isnan(bounds.low)).astype(float))

    def result(self, min_count: int) -> Interval:
        count, unsure, error = (
            self._low.count,
            self._unsure.result(0),
            self._weight_error.result(0),
        )
        low, high = self._low.result(min_count), self._high.result(min_count)
        if self._statistic == "count":
            return Interval(low - unsure, high, count - unsure < min_count)
        size = np.nan_to_num(self._size.result(0), nan=0.0, posinf=np.inf)
        slack = size * count * 2.0**-50
        if self._statistic == "std":  # it moves by no more than the root mean square of the moves
            high, slack = low, slack + np.sqrt(self._width.result(0)) + (1e-9 + error) * low
        else:
            slack = slack + 2 * error * size
        is_open = np.asarray(((unsure > 0) | np.isinf(size)) & (count >= min_count))
        return Interval(
            np.where(is_open, -np.inf, low - slack),
            np.where(is_open, np.inf, high + slack),
            is_open,
        )


def percentile(rows: Array, percent: float, min_count: int) -> Array:
    """The percentile of each row, without its NaNs."""
    counts = (~np.isnan(rows)).sum(axis=1, keepdims=True)
    below, share = np.divmod((counts - 1) * percent, 100)
    ordered, below = np.sort(rows, axis=1), below.astype(np.intp)
    first, second = (np.take_along_axis(ordered, at, 1) for at in (below, below + (share > 0)))
    between = (first * (100 - share) + second * share) / 100
    values = np.where(first == second, first, between)
    return np.where(counts >= max(min_count, 1), values, np.nan)[:, 0]


def percentile_bounds(rows: Interval, percent: float, min_count: int) -> Interval:
    """A percentile rises with each value, so it lies between those of the lows and the highs."""
    low, high = (percentile(ends, percent, min_count) for ends in (rows.low, rows.high))
    slack = 2.0**-50 * np.fmax.reduce(np.where(np.isinf(rows.low), 0, abs(rows.low)), axis=1)
    is_open = np.asarray((rows.maybe_nan & ~np.isnan(rows.low)).any(axis=1))
    return Interval(
        np.where(is_open, -np.inf, low - slack), np.where(is_open, np.inf, high + slack), is_open
    )
