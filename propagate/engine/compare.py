"""A plan in float64: as a back end, and to compare a result with, within a tolerance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.plan import Computed, Plan
from propagate.engine.positions import Held, Indices, Tallies
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Stage
from propagate.numerics.arrays import Array, indexed, on_host
from propagate.numerics.bits import ExactInteger
from propagate.numerics.encoding import INFINITE, SATURATED, Packing
from propagate.numerics.functions import Value
from propagate.numerics.interval import Interval, as_interval
from propagate.parameters import Precision
from propagate.raster.indexing import Shape, Window, ceil_div, extent, grow, shifted, windows

_STRIP_PIXELS = 2**17
_MOST_DEPTH = 4
"""Strips shrink no further than for this many values to a pixel. A deeper stage has batches."""
_SAMPLE_EVERY = 64
_FEWEST_ROWS = 4


def _row_axis(ndim: int) -> int:
    return max(ndim - 2, 0)


def places_to_check(window: Window, sampled: bool) -> list[Array]:
    """The places to compare along each axis of a window, as far as they are known beforehand."""
    places = list(map(np.arange, extent(window)))
    if sampled and window and all(place.size for place in places):
        axis = _row_axis(len(window))
        places[axis] = _spread_rows(window, axis)
    return places


def _spread_rows(window: Window, axis: int) -> Array:
    length = window[axis].stop - window[axis].start
    # The phase differs from chunk to chunk, so that no fixed set of rows is always left out.
    chunk_number = sum([part.start // max(1, part.stop - part.start) for part in window])
    step = min(_SAMPLE_EVERY, ceil_div(length, _FEWEST_ROWS))
    # It moves within a chunk too, or a fault in every other row could lie between the samples.
    spread = [
        start + (chunk_number * 23 + number) % step
        for number, start in enumerate(range(0, length, step))
    ]
    return np.array(sorted({0, length - 1, *[row for row in spread if row < length]}))


def has_value(array: Array, packing: Packing | None) -> Array:
    """Where a result is finite or, if it is packed, has another code than that of nodata."""
    return np.isfinite(array) if packing is None else array != packing.nodata


def _sample_rows(
    actual: Array, axis: int, packing: Packing | None, window: Window
) -> tuple[Array, Array]:
    """Evenly spread rows with the first and the last, and one with a value if they have none.

    Gives their numbers, and their pixels on the host. From a GPU, usually only those are fetched.
    """
    rows = _spread_rows(window, axis)
    sample = on_host(actual.take(rows, axis))
    if has_value(sample, packing).any():
        return rows, sample
    actual = on_host(actual)
    other_axes = tuple(k for k in range(actual.ndim) if k != axis)
    fullest = int(has_value(actual, packing).sum(other_axes).argmax())
    rows = np.array(sorted({*rows.tolist(), fullest}))
    return rows, actual.take(rows, axis)


class Bounds(NamedTuple):
    """What a correct kernel could give, with an entry for each pixel that was asked for."""

    low: Array
    high: Array
    maybe_nan: Array
    never_finite: Array


class _Tolerance(Reference):
    """The reference, on intervals."""

    gives_bounds = True

    def evaluate(self, stage: Any, indices: Indices, form: Form) -> Evaluated:
        value, cases = super().evaluate(stage, indices, form)
        if form == "float64":
            value = as_interval(value).held_in_float64()
        elif stage.precision == "float64" and isinstance(value, Interval):
            value = value.rounded()
        return Evaluated(value, cases)

    def numbers(self, exact: Array, form: Form, is_open: Array | bool = False) -> Value:
        low, high = (np.where(is_open, end, exact) for end in (-np.inf, np.inf))
        interval = Interval(low, high, in_float64=True)
        return interval if form == "float64" else interval.rounded()

    def to_compute_with(self, operand: Any, precision: Precision) -> Any:
        if precision == "float32":
            return operand
        if isinstance(operand, ExactInteger):
            return replace(operand, lift=self._precise_numbers)
        return as_interval(operand).held_in_float64(is_all_float64=True)

    def _precise_numbers(self, exact: Array, is_open: Array) -> Value:
        return as_interval(self.numbers(exact, "float64", is_open)).held_in_float64(True)

    def round_result(self, value: Value, precision: Precision = "float32") -> Value:
        bounds = as_interval(value)
        return bounds.held_in_float64() if precision == "float64" else bounds.rounded()


_CLOSE_ENOUGH = {"float32": 1e-6, "float64": 1e-14}
"""A relative error that needs no bound. Nearly all pixels are within it, which saves the time."""
_TOO_WIDE = 1e-3
"""A bound wider than this share of the value vouches for nothing."""

_CODES_OFF = 1.5
"""How far a packed value may lie from float64's: half a code by rounding, and one more."""


@dataclass
class Comparison:
    """Numbers of pixels, as in the report's `Verification`."""

    checked: int = 0
    inconclusive: int = 0
    failed: int = 0
    error: float = 0.0
    """The largest finite relative error among checked and failed pixels."""
    worst: str = ""
    """Describes the worst pixel that failed."""
    worst_error: float = -1.0
    off: int = 0
    """Inconclusive pixels whose error is large, against both their value and the spread."""

    def add(self, other: Comparison) -> None:
        self.checked += other.checked
        self.inconclusive += other.inconclusive
        self.failed += other.failed
        self.off += other.off
        self.error = max(self.error, other.error)
        if other.worst_error > self.worst_error:
            self.worst, self.worst_error = other.worst, other.worst_error


def compare(
    plan: Plan,
    result: Stage,
    held: Sequence[Held],
    window: Window,
    actual: Array,
    packing: Packing | None,
    sampled: bool,
) -> Comparison:
    """Compare a window of a result with float64. `actual` may be on the host or on a GPU."""
    positions = [np.arange(part.start, part.stop) for part in window]
    if not actual.size:
        return Comparison()
    if sampled and actual.ndim:
        axis = _row_axis(actual.ndim)
        rows, actual = _sample_rows(actual, axis, packing, window)
        positions[axis] = positions[axis][rows]
    return compare_at(plan, result, held, positions, on_host(actual), packing)


def compare_at(
    plan: Plan,
    result: Stage,
    held: Sequence[Held],
    positions: Sequence[Array],
    actual: Array,
    packing: Packing | None,
) -> Comparison:
    """Compare with float64 the pixels at every combination of the positions."""
    total = Comparison()
    with np.errstate(all="ignore"):
        for strip in _strips(plan, actual.shape):
            where = [along[part] for along, part in zip(positions, strip, strict=True)]
            total.add(Strip(plan, result, held, where, packing).compare(indexed(actual, *strip)))
    return total


def _all_close(actual: Array, expected: Array, enough: float) -> Comparison | None:
    """A quick comparison, for when all pixels are close. None if any needs a closer look."""
    error = np.array(actual, np.float64)
    error -= expected
    error /= expected
    largest = np.fmax.reduce(np.abs(error, out=error), None, initial=0.0)
    # The error is NaN wherever either side is, so three equal counts mean equal masks.
    counts = {int(np.count_nonzero(np.isnan(array))) for array in (error, actual, expected)}
    if largest > enough or len(counts) > 1:
        return None
    return Comparison(error.size - counts.pop(), error=float(largest))


@dataclass
class Strip:
    """A few rows of a result, and the codes that they are made from."""

    plan: Plan
    result: Stage
    held: Sequence[Held]
    positions: list[Array]
    """Where these pixels lie in the whole raster, along each axis."""
    packing: Packing | None
    _expected: Array | None = None
    _bounds: tuple[Array, Bounds] | None = None

    @property
    def indices(self) -> Indices:
        return self.plan.indices_of(self.result, self.positions)

    @property
    def expected(self) -> Array:
        if self._expected is None:
            shape = tuple(map(len, self.positions))
            self._expected, _ = Reference(self.held).values(self.result, self.indices, shape)
        return self._expected

    def _bounds_at(self, doubtful: Array) -> Bounds:
        """The doubtful pixels' bounds. They are kept, since a sweep mostly asks for the same."""
        if self._bounds is not None and np.array_equal(self._bounds[0], doubtful):
            return self._bounds[1]
        # Under a sum along an axis, a pixel depends on the others, and so all are computed.
        is_pointwise = not any(leaf.placement.is_summed for leaf in self.plan.leaves)
        indices = self.indices.one_by_one(doubtful) if is_pointwise else self.indices
        form = self.plan.precision_of(self.result)
        interval = as_interval(_Tolerance(self.held).evaluate(self.result, indices, form).value)
        ends = interval.low, interval.high, interval.maybe_nan, interval.never_finite
        if is_pointwise:
            bounds = Bounds(*(np.broadcast_to(end, int(doubtful.sum())) for end in ends))
        else:
            bounds = Bounds(*(np.broadcast_to(end, doubtful.shape)[doubtful] for end in ends))
        self._bounds = doubtful, bounds
        return bounds

    def compare(self, output: Array) -> Comparison:
        """Judge what the kernel gave for these pixels: values, or the codes of a packed result."""
        expected, packing, floor = self.expected, self.packing, self.result.label.error_floor
        precision = self.plan.precision_of(self.result)
        enough = _CLOSE_ENOUGH[precision]
        if packing is None and not floor and (comparison := _all_close(output, expected, enough)):
            return comparison
        if packing is None:
            actual = output
            size = np.maximum(abs(expected), max(floor, float(np.finfo(precision).smallest_normal)))
        else:  # errors are shares of the packed range
            actual = packing.unpack(output)
            expected = np.clip(expected, packing.low, packing.high)
            size = np.broadcast_to(packing.high - packing.low, expected.shape)
            enough = _CODES_OFF * packing.scale / (packing.high - packing.low)
        error = np.asarray(abs(actual - expected) / size)
        close = error <= enough
        comparison = Comparison(int(np.count_nonzero(close)))
        comparison.error = float(np.max(error, where=close, initial=0.0))
        doubtful = ~(close | (np.isnan(actual) & np.isnan(expected)))
        if doubtful.any() and packing is None:
            doubtful &= ~(np.isinf(actual) & (actual == expected.astype(actual.dtype)))
        if doubtful.any():
            self._judge(comparison, doubtful, actual, expected, error, size)
        return comparison

    def _judge(
        self,
        comparison: Comparison,
        doubtful: Array,
        actual: Array,
        expected: Array,
        error: Array,
        size: Array,
    ) -> None:
        """Hold the doubtful pixels to what a correct kernel could have given."""
        low, high, maybe_nan, never_finite = self._bounds_at(doubtful)
        got, error, size = actual[doubtful], error[doubtful], size[doubtful]
        slack = 0.0
        if self.packing is not None:
            low, high = (np.clip(end, self.packing.low, self.packing.high) for end in (low, high))
            slack = _CODES_OFF * self.packing.scale
        is_within = (got >= low - slack) & (got <= high + slack)
        if self.packing is None:
            is_within &= ~(never_finite & np.isfinite(got))
        else:  # an infinity is stored as an end of the range
            is_within &= ~never_finite | (got <= low + slack) | (got >= high - slack)
        allowed = np.where(np.isnan(got), maybe_nan, is_within)
        conclusive = allowed & (high - low <= _TOO_WIDE * size) & np.isfinite(error)
        comparison.checked += int(np.count_nonzero(conclusive))
        if (is_open := allowed & ~conclusive).any():
            comparison.inconclusive += int(np.count_nonzero(is_open))
            is_slight = error * size <= _TOO_WIDE * np.maximum(size, _spread_of(expected))
            comparison.off += int(np.count_nonzero(is_open & ~is_slight))
        comparison.failed += int(np.count_nonzero(~allowed))
        counted = (conclusive | ~allowed) & np.isfinite(error)
        comparison.error = max(comparison.error, float(np.max(error, where=counted, initial=0.0)))
        if comparison.failed:
            ranking = np.where(allowed, -1.0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
            k = int(ranking.argmax())
            at = tuple(np.argwhere(doubtful)[k])
            comparison.worst_error = float(ranking[k])
            comparison.worst = self._describe(at, got[k], expected[at], (low[k], high[k]))

    def _describe(
        self, at: tuple[int, ...], got: float, expected: float, span: tuple[float, float]
    ) -> str:
        """The message about a pixel that failed, with the operands of each formula there."""
        pixel = [along[k : k + 1] for along, k in zip(self.positions, at, strict=True)]
        reference = Reference(self.held)
        reference.evaluate(self.result, self.plan.indices_of(self.result, pixel), "float32")
        inputs: list[str] = []
        for operands in reversed(reference.operands):
            for name, value in operands.items():
                numbers = np.asarray(value).ravel()
                listed = ", ".join(map(_shown, numbers[:4])) + (", …" if numbers.size > 4 else "")
                inputs.append(f"{name} = {listed}")
        index = [f"{dim}={k}" for dim, (k,) in zip(self.plan.frame.dims, pixel, strict=True)]
        digits = 17 if self.plan.precision_of(self.result) == "float64" else 9
        shown, exact, low, high = (_shown(x, digits) for x in (got, expected, *span))
        allowed = "" if np.isnan(span[0]) else f" (allowed: {low} to {high})"
        return (
            f"The worst is at {', '.join(index) or 'the only pixel'} (from 0): "
            f"{shown}, where float64 gives {exact}{allowed}."
        ) + (f" Its inputs: {'; '.join(dict.fromkeys(inputs))}." if inputs else "")


def _spread_of(values: Array) -> float:
    """The range without the outer tenths, since a formula that cancels gives outliers."""
    finite = values[np.isfinite(values)]
    return float(np.ptp(np.percentile(finite, (10, 90)))) if finite.size else 0.0


def _shown(value: float, digits: int = 9) -> str:
    return "nodata" if np.isnan(value) else f"{value:.{digits}g}"


def _strips(plan: Plan, shape: Shape) -> Iterator[Window]:
    """Parts of a window that are small enough to keep float64 temporaries in the cache."""
    summed = plan.summed_axes
    unit = tuple([max(1, size) if axis in summed else 1 for axis, size in enumerate(shape)])
    pixels = _STRIP_PIXELS // (plan.hidden_layers * min(plan.values_per_pixel, _MOST_DEPTH))
    return windows(shape, grow(unit, shape, (), pixels))


def compute_in_float64(
    plan: Plan,
    held: Sequence[Held],
    window: Window,
    packings: Sequence[Packing | None],
    tallies: Tallies,
) -> Computed:
    """The reference back end."""
    shape = extent(window)
    arrays = [np.empty(shape, packing.dtype if packing else float) for packing in packings]
    counts: list[Counter[str]] = [Counter() for _ in packings]
    for strip in _strips(plan, shape):
        reference = Reference(held, tallies)
        positions = [np.arange(part.start, part.stop) for part in shifted(strip, window)]
        for index, (result, packing) in enumerate(zip(plan.results, packings, strict=True)):
            indices = plan.indices_of(result, positions)
            values, cases = reference.values(result, indices, extent(strip))
            for key, case in cases.items():
                holds = np.broadcast_to(np.asarray(case), values.shape)
                counts[index][plan.cases[index][key].name] += int(np.count_nonzero(holds))
            if packing is not None:
                infinite = int(np.count_nonzero(np.isinf(values)))
                values, saturated = _packed(values, packing)
                counts[index].update({SATURATED: saturated - infinite, INFINITE: infinite})
            arrays[index][strip] = values
    return Computed(arrays, [dict(count) for count in counts], "reference")


def _packed(values: Array, packing: Packing) -> tuple[Array, int]:
    """The codes, and how many of them saturated."""
    with np.errstate(all="ignore"):
        nearest = np.rint(packing.position(values))
    limited = np.clip(nearest, *packing.codes)
    saturated = int(np.count_nonzero((nearest > limited) | (nearest < limited)))
    return np.where(np.isnan(values), packing.nodata, limited), saturated
