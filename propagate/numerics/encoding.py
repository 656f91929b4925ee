"""Stored codes: their ranges, what they mean, blocks of them, and packing values into them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from propagate.numerics.arrays import Array, DType, on_host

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


_EMPTY_RANGE = (1, 0)


PerBand: TypeAlias = Any
"""A number. In a `Block`, it may be an array with one entry per band."""


@dataclass(frozen=True)
class Encoding:
    """value = clip(code·scale + offset), unless the code is masked or recoded. NaN is nodata."""

    scale: PerBand = 1.0
    offset: PerBand = 0.0
    masked: tuple[tuple[PerBand, PerBand], ...] = ()
    """Inclusive ranges whose ends the codes' dtype holds exactly."""
    clip: Range | None = None
    recode: tuple[tuple[float, float], ...] = ()
    bits: tuple[int, int] | None = None
    """The first and last bit of a field that stands for the code, once that has been masked."""
    keep: tuple[Range, ...] | None = None
    """Inclusive ranges of codes, or of numbers in those bits. All others are nodata."""

    @cached_property
    def for_kernels(self) -> dict[Any, Any]:
        """The kernels' cache of this encoding's numbers, by the types of the codes and values."""
        return {}

    def map_bands(self, change: Callable[[Array], Array]) -> Encoding:
        if not isinstance(self.scale, np.ndarray):  # `stack` makes arrays of all, or of none
            return self
        masked = tuple((change(low), change(high)) for low, high in self.masked)
        return replace(self, scale=change(self.scale), offset=change(self.offset), masked=masked)


def stack(encodings: Sequence[Encoding], dtype: DType, shape: tuple[int, ...]) -> Encoding:
    """One encoding for all the bands, whose arrays take this shape."""
    if len(set(encodings)) == 1:
        return encodings[0]

    def column(values: Iterable[float], kind: DType | type) -> Array:
        return np.array(list(values), kind).reshape(shape)

    count = max(len(encoding.masked) for encoding in encodings)
    padded = [(*e.masked, *[_EMPTY_RANGE] * (count - len(e.masked))) for e in encodings]
    return replace(
        encodings[0],
        scale=column((encoding.scale for encoding in encodings), float),
        offset=column((encoding.offset for encoding in encodings), float),
        masked=tuple(
            (column((r[0] for r in ranges), dtype), column((r[1] for r in ranges), dtype))
            for ranges in zip(*padded, strict=True)
        ),
    )


@dataclass(frozen=True)
class Block:
    """Part of an operand, as stored. `mask` is true at nodata, besides the encoding's own."""

    codes: Array
    mask: Array | None
    encoding: Encoding

    def map(self, change: Callable[[Array], Array]) -> Block:
        """Apply the same cut or transposition to all that varies by pixel or band."""
        mask = None if self.mask is None else change(self.mask)
        return Block(change(self.codes), mask, self.encoding.map_bands(change))


SATURATED, INFINITE = "saturated", "infinite"

CODES = {
    "uint8": ((0, 254), 255),
    "uint16": ((0, 65534), 65535),
    "int16": ((-32767, 32767), -32768),
}
"""The codes that span the range, and the one for nodata."""


@dataclass(frozen=True)
class Packing:
    dtype: str
    low: float
    high: float

    @property
    def codes(self) -> tuple[int, int]:
        return CODES[self.dtype][0]

    @property
    def nodata(self) -> int:
        return CODES[self.dtype][1]

    @property
    def scale(self) -> float:
        return (self.high - self.low) / (self.codes[1] - self.codes[0])

    @property
    def offset(self) -> float:
        return self.low - self.codes[0] * self.scale

    def position(self, values: Array) -> Array:
        """Where values fall among the codes, unrounded and unlimited."""
        return (values - self.offset) / self.scale

    def unpack(self, codes: Array) -> Array:
        return np.where(codes == self.nodata, np.nan, codes * self.scale + self.offset)


# Decode stored codes in float64, with NumPy alone.
# The kernels have a decoder of their own. If it were shared, both would agree on its bugs.


def decode(block: Block) -> Array:
    """Physical values, with NaN for nodata."""
    block = block if isinstance(block.codes, np.ndarray) else block.map(on_host)
    codes, encoding = block.codes, block.encoding
    numbers, is_per_band = codes, isinstance(encoding.scale, np.ndarray)
    if encoding.bits is not None:
        first, last = encoding.bits
        all_ones = np.uint64(2 ** (last + 1 - first) - 1)
        numbers = (codes.astype(np.uint64) // np.uint64(2**first)) & all_ones
    with np.errstate(all="ignore"):
        values = np.array(numbers, np.float64)
        if is_per_band or encoding.scale != 1:
            values *= encoding.scale
        if is_per_band or encoding.offset:
            values += encoding.offset
    if encoding.clip is not None:
        np.clip(values, *encoding.clip, out=values)
    for low, high in encoding.masked:
        single = not is_per_band and low == high
        np.copyto(
            values, np.nan, where=codes == low if single else (codes >= low) & (codes <= high)
        )
    if encoding.keep is not None:
        is_kept = np.zeros(values.shape, bool)
        for low, high in encoding.keep:
            is_kept |= (numbers >= low) & (numbers <= high)
        np.copyto(values, np.nan, where=~is_kept)
    if block.mask is not None:
        np.copyto(values, np.nan, where=block.mask)
    for code, value in encoding.recode:
        np.copyto(values, value, where=np.isnan(codes) if math.isnan(code) else codes == code)
    return values
