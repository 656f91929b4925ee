"""Operations on the bits of stored integers, exact at every width.

An integer is widened to 64 bits first, so that `255 << 4` is 4080 whatever its type. What a left
shift moves past those is lost. A distance that is negative, or 64 and more, shifts everything out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
import numpy.typing as npt

from propagate.errors import PropagateError
from propagate.numerics.functions import Value, not_equal

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


class Integer(Protocol):
    """A signed or unsigned 64-bit integer at each pixel. The kernels have one of their own."""

    @property
    def is_signed(self) -> bool: ...
    def constant(self, number: int) -> Self: ...
    def with_sign(self, is_signed: bool) -> Self:
        """The same bits."""

    def bitwise(self, name: str, other: Self) -> Self: ...
    def compare(self, name: str, other: Self) -> Value: ...
    def as_value(self) -> Value: ...


def integer_name(operand: str) -> str:
    """The name under which a formula gets an operand's stored integers, beside its values."""
    return f"{operand} as stored"


def bitwise(name: str, x: Integer | int, y: Integer | int) -> Integer | int:
    if isinstance(x, int) and isinstance(y, int):
        return bitwise_of_numbers(name, x, y)
    left, right = _as_integers(x, y)
    if name == "bitwise_and":
        is_signed = left.is_signed and right.is_signed
    elif name == "bitwise_or":
        is_signed = left.is_signed or right.is_signed
        if is_signed and any(isinstance(side, int) and side >= 2**63 for side in (x, y)):
            raise PropagateError("| cannot join a signed integer with a number of 2**63 or more.")
    else:
        is_signed = left.is_signed
    return left.with_sign(is_signed).bitwise(name, right.with_sign(is_signed))


def bitwise_of_numbers(name: str, x: int, y: int) -> int:
    if name in ("bitwise_and", "bitwise_or"):
        return x & y if name == "bitwise_and" else x | y
    distance = y if 0 <= y < 64 else 64
    if name == "right_shift":
        return x >> distance
    lowest = -(2**63) if x < 0 else 0
    return ((x << distance) - lowest) % 2**64 + lowest


def compare(name: str, x: Integer | int, y: Integer | int) -> Value:
    """Compare integers: exactly if one 64-bit type holds both sides, and else as floats."""
    numbers = [side for side in (x, y) if isinstance(side, int)]
    signs = {side.is_signed for side in (x, y) if not isinstance(side, int)}
    if len(signs) == 1:
        (is_signed,) = signs
        lowest = -(2**63) if is_signed else 0
        if all(lowest <= number < lowest + 2**64 for number in numbers):
            left, right = _as_integers(x, y)
            return left.with_sign(is_signed).compare(name, right.with_sign(is_signed))
    result: Value = getattr(np, name)(as_value(x), as_value(y))
    return result


def as_value(x: Integer | int) -> Value:
    return np.float64(x) if isinstance(x, int) else x.as_value()


def _as_integers(x: Integer | int, y: Integer | int) -> tuple[Integer, Integer]:
    """Both sides as `Integer`. At least one must be that already."""
    (raster, *_) = [side for side in (x, y) if not isinstance(side, int)]
    for side in (x, y):
        if isinstance(side, int) and not -(2**63) <= side < 2**64:
            raise PropagateError(f"{side} does not fit the 64 bits that bit operations work on.")
    left, right = (raster.constant(side) if isinstance(side, int) else side for side in (x, y))
    return left, right


@dataclass(frozen=True)
class ExactInteger:
    """The reference's `Integer`, in NumPy."""

    codes: npt.NDArray[Any]
    """As int64 or uint64."""
    lift: Callable[[npt.NDArray[np.float64], npt.NDArray[np.bool_]], Value]
    """Makes the kind of value that the rest of the formula is computed on, given `is_open`."""
    is_open: npt.NDArray[np.bool_] = field(default_factory=lambda: np.asarray(False))
    """Where a correct kernel may have another integer: on the edge between two pixels."""

    def map(self, change: Callable[[npt.NDArray[Any]], npt.NDArray[Any]]) -> ExactInteger:
        return ExactInteger(change(self.codes), self.lift, change(self.is_open))

    @property
    def is_signed(self) -> bool:
        return self.codes.dtype.kind == "i"

    def constant(self, number: int) -> ExactInteger:
        return ExactInteger(np.array(number, np.int64 if number < 0 else np.uint64), self.lift)

    def with_sign(self, is_signed: bool) -> ExactInteger:
        return replace(self, codes=self.codes.astype(np.int64 if is_signed else np.uint64))

    def bitwise(self, name: str, other: ExactInteger) -> ExactInteger:
        codes = np.asarray(getattr(np, name)(self.codes, other.codes))
        return ExactInteger(codes, self.lift, self.is_open | other.is_open)

    def compare(self, name: str, other: ExactInteger) -> Value:
        holds = np.asarray(getattr(np, name)(self.codes, other.codes), np.float64)
        return not_equal(self.lift(holds, self.is_open | other.is_open), 0.0)

    def as_value(self) -> Value:
        return self.lift(self.codes.astype(np.float64), self.is_open)
