"""Stored codes to values and back, as nodes of the formula's own graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from propagate_kernels.elementary import ROUNDER_64
from propagate_kernels.errors import KernelError
from propagate_kernels.graph import BOOL, F32, F64, I32, I64, U32, Array, Node, argument, constant

Numbers = Array | float
"""One number, or an array that broadcasts against the codes."""

Load = Callable[[Array], Node]
"""How each pixel gets its entry of an array: as an argument, or by a gather."""


@dataclass(frozen=True)
class Quantization:
    """How codes become values."""

    scale: Numbers = 1.0
    offset: Numbers = 0.0
    masked: tuple[tuple[Numbers, Numbers], ...] = ()
    """Inclusive ranges of codes that are nodata. Each end must fit the codes' dtype."""
    clip: tuple[float, float] | None = None
    recode: tuple[tuple[float, float], ...] = ()
    """Codes, and the values that they stand for whether masked or not."""
    bits: tuple[int, int] | None = None
    """The first and the last of the code's bits that hold the value."""
    keep: tuple[tuple[float, float], ...] | None = None
    """Inclusive ranges of codes, or of those bits, outside which all is nodata."""


def dequantize(
    codes: Array,
    mask: Array | None,
    quantization: Quantization,
    dtype: str = F32,
    load: Load = argument,
) -> tuple[Node, Node]:
    """The value, as `dtype`, and whether it is nodata. `mask` is true or non-zero at nodata."""
    stored = _exact(codes, load)
    number = stored if quantization.bits is None else _bits_of(stored, *quantization.bits)
    value = _scaled(number, codes.dtype, quantization, dtype)
    if quantization.clip is not None:
        value = value.clamp(*(_parameter(limit, dtype) for limit in quantization.clip))

    conditions = [_within(stored, low, high) for low, high in quantization.masked]
    if quantization.keep is not None:
        kept = [_within(number, low, high) for low, high in quantization.keep]
        conditions.append(~reduce(or_, kept, constant(False, BOOL)))
    if codes.dtype.kind == "f":
        conditions.append(stored.isnan())
    if mask is not None:
        conditions.append(~load(mask.view("u1")).equals(0))
    nodata = reduce(or_, conditions) if conditions else constant(False, BOOL)

    for code, replacement in quantization.recode:
        found = stored.isnan() if math.isnan(code) else _within(stored, code, code)
        value = value.replace(found, _parameter(replacement, dtype))
        nodata = nodata & ~found
    # NaN carries nodata through sums, and keeps junk codes off the slow path of subnormals.
    return value.replace(nodata, math.nan), nodata


def quantize(
    value: Node, dtype: str, scale: float, offset: float, codes: tuple[int, int], nodata: int
) -> tuple[Node, Node]:
    """The nearest of `codes` (inclusive), or `nodata` for NaN; and whether the value saturated."""
    exact = (value.to(F64) - _parameter(offset, F64)) * _parameter(1 / scale, F64)
    saturated = (exact < codes[0] - 0.5) | (exact > codes[1] + 0.5)
    limited = exact.clamp(*codes).replace(exact.isnan(), nodata)
    return (limited + ROUNDER_64).view(I64).to(dtype), saturated


def _parameter(value: Numbers, dtype: str) -> Node:
    with np.errstate(over="ignore"):
        return argument(np.asarray(value, dtype))


def _exact(codes: Array, load: Load) -> Node:
    """The codes in a type that holds them exactly and that every back end can compare."""
    kind, size = codes.dtype.kind, codes.dtype.itemsize
    if kind not in "biuf":
        raise KernelError(f"cannot compute with {codes.dtype} values; they must be real numbers")
    if kind == "b":
        return load(codes.view("u1")).to(I32)
    if kind == "f" and size == 2:
        return _from_half(load(codes.view(f"{codes.dtype.byteorder}u2")))
    if size > 8:  # longdouble has no portable layout
        with np.errstate(over="ignore"):
            return load(codes.astype(F64))
    return load(codes).to(I32) if size < 4 else load(codes)


def _bits_of(stored: Node, first: int, last: int) -> Node:
    return (stored.to(f"u{stored.dtype[1]}") >> first) & ((1 << (last + 1 - first)) - 1)


def _from_half(half: Node) -> Node:
    """Widen float16 by its bits: LLVM's own conversion needs F16C or an outside helper."""
    bits = half.to(U32)
    shifted = (bits & 0x7FFF) << 13
    size = (shifted.view(F32) * 2.0**112).view(U32)
    size = size.replace((bits & 0x7C00).equals(0x7C00), shifted | 0x7F800000)
    return (size | ((bits & 0x8000) << 16)).view(F32)


def _within(stored: Node, low: Numbers, high: Numbers) -> Node:
    if np.array_equal(low, high):
        return stored.equals(_parameter(low, stored.dtype))
    return (stored >= _parameter(low, stored.dtype)) & (stored <= _parameter(high, stored.dtype))


def _scaled(
    stored: Node, source: np.dtype[np.generic], quantization: Quantization, dtype: str
) -> Node:
    """stored·scale + offset, with the error of a single rounding to `dtype`."""
    scale = np.asarray(quantization.scale, F64)
    has_offset = np.any(quantization.offset)
    if not has_offset and (scale == 1).all():
        return stored.to(dtype)
    is_moderate = ((abs(scale) > 1e-25) & (abs(scale) < 1e25)).all()
    is_small_integer = source.itemsize <= 2 and source.kind != "f"
    if dtype == F32 and is_small_integer and is_moderate and not has_offset:
        # The usual packed raster stays off float64, which most GPUs run slowly.
        head, code = scale.astype(F32), stored.to(F32)
        return code.fma(_parameter(head, F32), code * _parameter(scale - head, F32))
    # An offset can cancel the product: 1000 × 1e-4 - 0.1 is -4e-9 in float32.
    product = stored.to(F64) * _parameter(scale, F64)
    return (product + _parameter(quantization.offset, F64)).to(dtype)
