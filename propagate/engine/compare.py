"""Compare a block of results with the float64 reference, to a tolerance that each pixel derives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from propagate.engine import reference
from propagate.engine.formula import Product
from propagate.engine.plan import Plan
from propagate.engine.sample import sample_rows
from propagate.numerics.interval import Interval, as_interval
from propagate.numerics.values import Value
from propagate.raster.array import Array, cut
from propagate.raster.block import Block, cut_blocks
from propagate.raster.packing import Packing
from propagate.raster.window import Window, grow, windows

CLOSE_ENOUGH = 1e-6
"""A relative error that needs no bound. Nearly all pixels are within it, which saves the time."""
TOO_WIDE = 1e-3
"""A bound wider than this share of the value vouches for nothing."""

_STRIP_PIXELS = 2**16  # keeps the float64 temporaries in the cache
_SMALLEST_NORMAL = 2.0**-126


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

    def add(self, other: Comparison) -> None:
        self.checked += other.checked
        self.inconclusive += other.inconclusive
        self.failed += other.failed
        self.error = max(self.error, other.error)
        if other.worst_error > self.worst_error:
            self.worst, self.worst_error = other.worst, other.worst_error


def compare(
    plan: Plan,
    product: Product,
    blocks: Mapping[str, Block],
    window: Window,
    actual: Array,
    packing: Packing | None,
    sampled: bool,
) -> Comparison:
    """`actual` is what the kernel made of these blocks, which lie at `window`."""
    places = [np.arange(part.start, part.stop) for part in window]
    free = [axis for axis, dim in enumerate(plan.frame.dims) if dim != plan.axis]
    if sampled and free:
        axis = free[-2] if len(free) > 1 else free[0]  # that of the rows
        rows = sample_rows(actual, axis, packing, window)
        index = tuple(rows if k == axis else slice(None) for k in range(len(window)))
        blocks, actual = cut_blocks(blocks, index), cut(actual, index)
        places[axis] = places[axis][rows]

    total = Comparison()
    with np.errstate(all="ignore"):
        for strip in _strips(tuple(map(len, places)), free):
            values = reference.decoded_operands(plan, cut_blocks(blocks, strip))
            where = [along[part] for along, part in zip(places, strip, strict=True)]
            total.add(_Strip(plan, product, values, cut(actual, strip), packing, where).compare())
    return total


def _strips(shape: tuple[int, ...], free: list[int]) -> Iterator[Window]:
    unit = tuple(1 if axis in free else size for axis, size in enumerate(shape))
    return windows(shape, grow(unit, shape, (), _STRIP_PIXELS))


def _all_close(actual: Array, expected: Array) -> Comparison | None:
    """The usual case in few passes. None if any pixel needs a closer look."""
    error = np.array(actual, np.float64)
    error -= expected
    error /= expected
    largest = np.fmax.reduce(np.abs(error, out=error), None, initial=0.0)
    # The error is NaN wherever either side is, so three equal counts mean equal masks.
    counts = {int(np.count_nonzero(np.isnan(array))) for array in (error, actual, expected)}
    if largest > CLOSE_ENOUGH or len(counts) > 1:
        return None
    return Comparison(error.size - counts.pop(), error=float(largest))


@dataclass
class _Strip:
    """A few rows of a result, and its operands there in float64."""

    plan: Plan
    product: Product
    values: dict[str, Array]
    actual: Array
    """As the kernel gave it: values, or the codes of a packed result."""
    packing: Packing | None
    places: list[Array]
    """Along each axis, the positions of these pixels in the whole raster."""

    def compare(self) -> Comparison:
        expected = reference.evaluate(self.plan, self.product, self.values, self.actual.shape)[0]
        packing = self.packing
        if (
            packing is None
            and not self.product.error_floor
            and (found := _all_close(self.actual, expected))
        ):
            return found
        actual = self.actual if packing is None else packing.unpack(self.actual)
        if packing is None:
            size = np.maximum(abs(expected), max(self.product.error_floor, _SMALLEST_NORMAL))
            enough = CLOSE_ENOUGH
        else:  # errors are shares of the packed range, and a code may be one off
            expected = np.clip(expected, packing.low, packing.high)
            size = np.broadcast_to(packing.high - packing.low, expected.shape)
            enough = 1.5 * packing.scale / (packing.high - packing.low)
        error = np.asarray(abs(actual - expected) / size)
        close = error <= enough
        found = Comparison(int(np.count_nonzero(close)))
        found.error = float(np.max(error, where=close, initial=0.0))
        doubtful = ~(close | (np.isnan(actual) & np.isnan(expected)))
        if doubtful.any() and packing is None:
            doubtful &= ~(np.isinf(actual) & (actual == expected.astype(actual.dtype)))
        if doubtful.any():
            self._judge(found, doubtful, actual, expected, error, size)
        return found

    def _judge(
        self,
        found: Comparison,
        doubtful: Array,
        actual: Array,
        expected: Array,
        error: Array,
        size: Array,
    ) -> None:
        """Hold the doubtful pixels to what a correct float32 evaluation could have given."""
        low, high, maybe_nan = self._bounds(doubtful)
        got, error, size = actual[doubtful], error[doubtful], size[doubtful]
        slack = 0.0
        if self.packing is not None:
            low, high = (np.clip(end, self.packing.low, self.packing.high) for end in (low, high))
            slack = 1.5 * self.packing.scale
        allowed = np.where(np.isnan(got), maybe_nan, (got >= low - slack) & (got <= high + slack))
        conclusive = allowed & (high - low <= TOO_WIDE * size) & np.isfinite(error)
        found.checked += int(np.count_nonzero(conclusive))
        found.inconclusive += int(np.count_nonzero(allowed & ~conclusive))
        found.failed += int(np.count_nonzero(~allowed))
        counted = (conclusive | ~allowed) & np.isfinite(error)
        found.error = max(found.error, float(np.max(error, where=counted, initial=0.0)))
        if found.failed:
            ranking = np.where(allowed, -1.0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
            k = int(ranking.argmax())
            at = tuple(np.argwhere(doubtful)[k])
            found.worst_error = float(ranking[k])
            found.worst = self._describe(at, got[k], expected[at], (low[k], high[k]))

    def _bounds(self, doubtful: Array) -> tuple[Array, Array, Array]:
        """At the doubtful pixels. Along an axis those depend on the others, so all are computed."""
        plan = self.plan

        def picked(array: Array) -> Array:
            return np.broadcast_to(array, doubtful.shape)[doubtful]

        def bounded(exact: Array) -> Interval:
            interval = Interval(exact, exact, in_float64=True)
            return interval if plan.in_float64 else interval.rounded()

        operands: dict[str, Value] = dict(plan.scalars)
        operands |= {
            name: bounded(self.values[name] if plan.axis else picked(self.values[name]))
            for name in plan.fields
        }
        result = as_interval(self.product.formula(operands, plan.layers).value).rounded()
        ends = [result.low, result.high, result.maybe_nan]
        low, high, maybe_nan = map(picked, ends) if plan.axis else ends
        missing = picked(reference.nodata(plan, self.product, self.values))
        return np.where(missing, np.nan, low), np.where(missing, np.nan, high), maybe_nan | missing

    def _describe(
        self, at: tuple[int, ...], got: float, expected: float, span: tuple[float, float]
    ) -> str:
        plan = self.plan
        index = [
            f"{dim}={along[k]}"
            for dim, along, k in zip(plan.frame.dims, self.places, at, strict=True)
        ]
        pixel = tuple(
            slice(None) if dim == plan.axis else slice(k, k + 1)
            for dim, k in zip(plan.frame.dims, at, strict=True)
        )
        inputs = []
        for name in self.product.operands:
            value = np.ravel(
                cut(self.values[name], pixel) if name in plan.fields else self.values[name]
            )
            shown = ", ".join(map(_shown, value[:4])) + (", …" if value.size > 4 else "")
            inputs.append(f"{name} = {shown}")
        allowed = "" if np.isnan(span[0]) else f" (allowed: {span[0]:.9g} to {span[1]:.9g})"
        place = ", ".join(plan.of_result(tuple(index))) or "the only pixel"
        return (
            f"The worst is at {place} (from 0): "
            f"{_shown(got)}, where float64 gives {_shown(expected)}{allowed}. "
            f"Its inputs: {'; '.join(inputs)}."
        )


def _shown(value: float) -> str:
    return "nodata" if np.isnan(value) else f"{value:.9g}"
