"""Ranges of numbers in terms of the codes that a type can store."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from propagate.raster.array import DType

Range = tuple[float, float]
"""Inclusive, with ±inf for an open end. Whole numbers stay ints: a float cannot hold 2⁶³ - 1."""
_FLOAT32_END = float(np.float32(3.4e38))


def codes_within(span: Range, dtype: DType) -> Range | None:
    """The range in terms of a dtype's own codes; None if it has none there."""
    low, high = span
    if math.isnan(low):
        return None
    if dtype.kind == "f":
        ends = _nearest(low, dtype), _nearest(high, dtype)
        lost = low == high and (math.isinf(ends[0]) != math.isinf(low) or (low and not ends[0]))
        return None if lost else ends
    limits = np.iinfo(dtype)
    if low > limits.max or high < limits.min:
        return None
    low, high = math.ceil(max(low, limits.min)), math.floor(min(high, limits.max))
    return (low, high) if low <= high else None


def nodata_codes(span: Range, dtype: DType) -> Range | None:
    """Like `codes_within`, for nodata.

    A type's extreme is often typed short, as -3.4e38, or rounded past the end. Either stands for
    everything out there.
    """
    size, reach = abs(span[0]), None
    if dtype.kind == "f" and span[0] == span[1]:
        if _FLOAT32_END <= size <= 3.41e38 and dtype.itemsize >= 4:
            reach = _FLOAT32_END, math.inf if dtype.itemsize == 4 else 3.41e38
        elif size >= 1.7e308 and dtype.itemsize >= 8:
            reach = 1.7e308, math.inf
    if reach is not None:
        return reach if span[0] > 0 else (-reach[1], -reach[0])
    return codes_within(span, dtype)


def codes_outside(span: Range, dtype: DType) -> list[Range]:
    inside = codes_within(span, dtype)
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        if inside is None:
            return [(limits.min, limits.max)]
        sides = [(limits.min, inside[0] - 1), (inside[1] + 1, limits.max)]
        return [(low, high) for low, high in sides if low <= high]
    if inside is None:
        return [(-math.inf, math.inf)]
    kind = _scalar_type(dtype)
    with np.errstate(over="ignore"):
        below = float(np.nextafter(kind(inside[0]), kind(-math.inf)))
        above = float(np.nextafter(kind(inside[1]), kind(math.inf)))
    outside: list[Range] = []
    if inside[0] > -math.inf:
        outside.append((-math.inf, below))
    if inside[1] < math.inf:
        outside.append((above, math.inf))
    return outside


def _scalar_type(dtype: DType) -> Callable[[float], float]:
    """A long double is read as float64."""
    return np.float64 if dtype.itemsize > 8 else dtype.type


def _nearest(value: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(_scalar_type(dtype)(value))
