"""The reference's own statistics, in NumPy, of values or of their bounds."""

from __future__ import annotations

import numpy as np

from propagate.numerics.arrays import Array, Index
from propagate.numerics.functions import Value
from propagate.numerics.interval import Interval, as_interval
from propagate.raster.indexing import Shape


class Running:
    """A statistic so far. It adds one step at a time, so batches do not change its sums' order."""

    def __init__(self, statistic: str, shape: Shape) -> None:
        self._statistic, self.count = statistic, np.zeros(shape)
        self._total = np.zeros(shape)
        self._extreme = np.full(shape if statistic in ("min", "max") else (), np.nan)
        self._first = np.full(shape if statistic == "std" else (), np.nan)
        """The other values are measured from it, so that their squares do not cancel."""
        self._squares = np.zeros(self._first.shape)

    def include(self, layers: Array, at: Index = (...,)) -> None:
        for values in layers:
            has_value = ~np.isnan(values)
            self.count[at] += has_value
            if self._statistic in ("min", "max"):
                choose = np.fmin if self._statistic == "min" else np.fmax
                self._extreme[at] = choose(self._extreme[at], values)
                continue
            if self._statistic == "std":
                self._first[at] = np.where(np.isnan(self._first[at]), values, self._first[at])
                values = values - self._first[at]
                self._squares[at] += np.where(has_value, values * values, 0)
            self._total[at] += np.where(has_value, values, 0)

    def result(self, min_count: int) -> Array:
        mean = self._total / self.count
        if self._statistic in ("min", "max"):
            statistic = self._extreme
        elif self._statistic == "std":
            statistic = np.sqrt(np.maximum(self._squares / self.count - mean * mean, 0))
        else:
            statistic = {"count": self.count, "sum": self._total, "mean": mean}[self._statistic]
        return np.where(self.count >= min_count, statistic, np.nan)


class RunningBounds:
    """All that the statistic could be, if each value is anywhere within its interval."""

    def __init__(self, statistic: str, shape: Shape) -> None:
        self._statistic = statistic
        self._low, self._high = Running(statistic, shape), Running(statistic, shape)
        self._size, self._width = Running("mean", shape), Running("mean", shape)
        self._unsure = np.zeros(shape)
        """How many values may or may not be nodata."""

    def include(self, layers: Value) -> None:
        bounds = as_interval(layers)
        self._low.include(bounds.low)
        self._high.include(bounds.high)
        self._size.include(np.maximum(abs(bounds.low), abs(bounds.high)))
        self._width.include((bounds.high - bounds.low) ** 2)
        self._unsure += (bounds.maybe_nan & ~np.isnan(bounds.low)).sum(axis=0)

    def result(self, min_count: int) -> Interval:
        count, is_unsure = self._low.count, self._unsure > 0
        low, high = self._low.result(min_count), self._high.result(min_count)
        if self._statistic == "count":
            return Interval(low - self._unsure, high, count - self._unsure < min_count)
        size = np.nan_to_num(self._size.result(0), nan=0.0, posinf=np.inf)
        slack = size * count * 2.0**-50 * (count if self._statistic == "sum" else 1)
        if self._statistic == "std":  # it moves by no more than the root mean square of the moves
            high, slack = low, slack + np.sqrt(self._width.result(0)) + 1e-9 * low
        is_open = (is_unsure | np.isinf(size)) & (count >= min_count)
        return Interval(
            np.where(is_open, -np.inf, low - slack),
            np.where(is_open, np.inf, high + slack),
            is_open,
        )
