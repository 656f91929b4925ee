"""Stored codes to values and back, as nodes of the formula's own graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

import numpy as np

from propagate_kernels.calls import Fixed, KernelInput
from propagate_kernels.device import KernelError
from propagate_kernels.elementary import ROUNDER_64
from propagate_kernels.graph import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Array,
    Expr,
    Shift,
    Table,
    argument,
    constant,
    gather,
)

INTEGER = "integer"
"""In place of a dtype: the stored integers, in 64 bits."""


class Quantization(Protocol):
    """How codes become values. A number may be an array that broadcasts against the codes."""

    @property
    def scale(self) -> Any: ...
    @property
    def offset(self) -> Any: ...
    @property
    def masked(self) -> tuple[tuple[Any, Any], ...]: ...
    @property
    def clip(self) -> tuple[float, float] | None: ...
    @property
    def recode(self) -> tuple[tuple[float, float], ...]: ...
    @property
    def bits(self) -> tuple[int, int] | None: ...
    @property
    def keep(self) -> tuple[tuple[float, float], ...] | None: ...
    @property
    def for_kernels(self) -> dict[Any, Any]: ...


Span = tuple[KernelInput, ...]
"""One code, or the two ends of an inclusive range."""


class DecodingRules(NamedTuple):
    """All the numbers that decode some codes, as a kernel's arguments."""

    is_half: bool = False
    scaling: tuple[KernelInput, ...] = ()
    """A scale and an offset in float64, or a scale in two parts of float32."""
    clip: tuple[KernelInput, ...] = ()
    masked: tuple[Span, ...] = ()
    keep: tuple[Span, ...] | None = None
    recode: tuple[tuple[KernelInput | None, KernelInput], ...] = ()
    """Each code, or None for NaN, and its value."""
    bits: tuple[int, int] | None = None

    @classmethod
    def of(cls, rules: Quantization, source: np.dtype[Any], dtype: str) -> DecodingRules:
        """The rules for codes of the type `source`. NumPy warns of a number that overflows it."""
        stored = _with_portable_type(np.empty(0, source)).dtype
        is_half = source.kind == "f" and source.itemsize == 2
        exact = F32 if is_half else I32 if stored.itemsize < 4 else stored.str[1:]
        field = exact if rules.bits is None else f"u{exact[1]}"
        recoded = [
            (None if math.isnan(code) else np.asarray(code, exact), np.asarray(value, dtype))
            for code, value in rules.recode
        ]
        return cls(
            is_half,
            _scaling(rules, source, dtype),
            tuple([np.asarray(limit, dtype) for limit in rules.clip]) if rules.clip else (),
            _spans(rules.masked, exact),
            None if rules.keep is None else _spans(rules.keep, field),
            tuple(recoded),
            rules.bits,
        )


class Coded(NamedTuple):
    """Codes, with what decodes them."""

    codes: KernelInput
    dtype: str
    """The type of the values: float32, float64 or `INTEGER`."""
    mask: KernelInput | None = None
    rules: Any = DecodingRules()
    """`DecodingRules`, which may be wrapped in `Fixed` except while they are traced."""

    @classmethod
    def of(cls, codes: Array, mask: Array | None, rules: Quantization, dtype: str) -> Coded:
        """`mask` is true at nodata."""
        source, codes = codes.dtype, _with_portable_type(codes)
        if dtype == INTEGER:
            return cls(codes, dtype)
        if (fixed := rules.for_kernels.get((source, dtype))) is None:
            fixed = rules.for_kernels[source, dtype] = Fixed(DecodingRules.of(rules, source, dtype))
        return cls(codes, dtype, None if mask is None else mask.view("u1"), fixed)

    def as_tables(self) -> Coded:
        """For a kernel that gathers from all the codes, in C order."""
        mask = None if self.mask is None else np.broadcast_to(self.mask, self.codes.shape)
        return self._replace(
            codes=Table.of(self.codes), mask=mask if mask is None else Table.of(mask)
        )

    def traced(self, index: Expr | None = None, shift: Shift | None = None) -> Expr:
        """The value, with NaN for nodata. Tables need an `index`, as for `gather`."""
        codes: Expr = self.codes if index is None else gather(self.codes, index, shift)
        if self.dtype == INTEGER:
            return codes.to(I64 if codes.dtype[0] == "i" else U64)
        is_half, _, clip, masked, keep, recode, bits = self.rules
        # In a type that holds the codes exactly, and that every back end can compare.
        stored = codes.to(I32) if codes.dtype[1] < "4" else codes
        stored = _from_half(codes) if is_half else stored
        number = stored if bits is None else _bits_of(stored, *bits)
        value = self._scaled(number)
        value = value.clamp(*clip) if clip else value

        conditions = [_within(stored, span) for span in masked]
        if keep is not None:
            kept = [_within(number, span) for span in keep]
            conditions.append(~reduce(or_, kept, constant(False, BOOL)))
        if stored.dtype[0] == "f":
            conditions.append(stored.isnan())
        if self.mask is not None:
            mask = self.mask if index is None else gather(self.mask, index, shift)
            conditions.append(~mask.equals(0))
        nodata = reduce(or_, conditions) if conditions else constant(False, BOOL)

        for code, replacement in recode:
            is_code = stored.isnan() if code is None else stored.equals(code)
            value, nodata = value.replace(is_code, replacement), nodata & ~is_code
        # NaN carries nodata through sums, and keeps junk codes off the slow path of subnormals.
        return value.replace(nodata, math.nan)

    def _scaled(self, stored: Expr) -> Expr:
        """stored·scale + offset, with the error of a single rounding."""
        if not self.rules.scaling:
            return stored.to(self.dtype)
        if self.rules.scaling[0].dtype == F32:
            (head, tail), code = self.rules.scaling, stored.to(F32)
            return code.fma(head, code * tail)
        # An offset can cancel the product: 1000 × 1e-4 - 0.1 is -4e-9 in float32.
        scale, offset = self.rules.scaling
        value: Expr = stored.to(F64) * scale + offset
        return value.to(self.dtype)


def _with_portable_type(codes: Array) -> Array:
    kind, size = codes.dtype.kind, codes.dtype.itemsize
    if kind not in "biuf":
        raise KernelError(f"cannot compute with {codes.dtype} values; they must be real numbers")
    if kind == "b":
        return codes.view("u1")
    if kind == "f" and size == 2:
        return codes.view(f"{codes.dtype.byteorder}u2")
    return codes.astype(F64) if size > 8 else codes  # longdouble has no portable layout


def _scaling(rules: Quantization, source: np.dtype[Any], dtype: str) -> tuple[Array, ...]:
    scale, offset = np.asarray(rules.scale, F64), np.asarray(rules.offset, F64)
    sizes, has_offset = abs(scale).ravel().tolist(), any(offset.flat)
    if not has_offset and set(scale.flat) == {1}:
        return ()
    is_moderate = min(sizes) > 1e-25 and max(sizes) < 1e25
    is_small_integer = source.itemsize <= 2 and source.kind != "f"
    if dtype == F32 and is_small_integer and is_moderate and not has_offset:
        # The usual packed raster stays off float64, which most GPUs run slowly.
        head = scale.astype(F32)
        return head, np.asarray(scale - head, F32)
    return scale, offset


def _spans(ranges: Sequence[tuple[Any, Any]], dtype: str) -> tuple[Span, ...]:
    spans = []
    for low, high in ranges:
        ends = np.asarray(low, dtype), np.asarray(high, dtype)
        spans.append(ends[:1] if ends[0].tolist() == ends[1].tolist() else ends)
    return tuple(spans)


def _within(stored: Expr, span: Span) -> Expr:
    return stored.equals(span[0]) if len(span) == 1 else (stored >= span[0]) & (stored <= span[1])


def quantize(
    value: Expr, dtype: str, scale: float, offset: float, codes: tuple[int, int], nodata: int
) -> tuple[Expr, Expr]:
    """The nearest of `codes` (inclusive), or `nodata` for NaN; and whether the value saturated."""
    exact = (value.to(F64) - argument(np.asarray(offset, F64))) * argument(np.asarray(1 / scale))
    saturated = (exact < codes[0] - 0.5) | (exact > codes[1] + 0.5)
    limited = exact.clamp(*codes).replace(exact.isnan(), nodata)
    return (limited + ROUNDER_64).view(I64).to(dtype), saturated


def _bits_of(stored: Expr, first: int, last: int) -> Expr:
    return (stored.to(f"u{stored.dtype[1]}") >> first) & ((1 << (last + 1 - first)) - 1)


def _from_half(half: Expr) -> Expr:
    """Widen float16 by its bits: LLVM's own conversion needs F16C or an outside helper."""
    bits = half.to(U32)
    shifted = (bits & 0x7FFF) << 13
    size = (shifted.view(F32) * 2.0**112).view(U32)
    size = size.replace((bits & 0x7C00).equals(0x7C00), shifted | 0x7F800000)
    return (size | ((bits & 0x8000) << 16)).view(F32)
