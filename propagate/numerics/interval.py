"""Everything that a correct evaluation of a formula could give, pixel by pixel.

Each step rounds its bounds outwards, so a value that float32 holds exactly keeps a width of zero.
Where the two sides of a comparison overlap, either answer is allowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate.numerics.functions import BY_ANY_NAME, FUNCTIONS, LARGEST_ANGLE, LARGEST_QUOTIENT
from propagate.numerics.layers import FoldKind, fold_array

Ends = npt.NDArray[np.float64]
Flags = npt.NDArray[np.bool_]
_NOWHERE: Flags = np.asarray(False)
_NUMPYS_ULPS = 4
"""The most that NumPy's own functions may be off in float64, with their fastest vector code."""


class Interval(NDArrayOperatorsMixin):
    """Bounds in float64, which are NaN where the value is certain to be.

    A comparison gives an interval too: [0, 0], [1, 1], or [0, 1] where it could go either way.
    """

    def __init__(
        self,
        low: Ends,
        high: Ends,
        maybe_nan: Flags = _NOWHERE,
        in_float64: bool = False,
        never_finite: Flags = _NOWHERE,
        is_all_float64: bool = False,
    ) -> None:
        self.low, self.high = low, high
        self.maybe_nan = maybe_nan | np.isnan(low)
        self.in_float64 = in_float64
        """Held in float64 by the kernel, whose steps then round as NumPy's do."""
        self.never_finite = never_finite
        """Where the value is infinite or NaN, though its sign is open: a division by exactly 0."""
        self.is_all_float64 = is_all_float64
        """Whether the whole formula is float64, so that its elementary functions are too."""

    def rounded(self) -> Interval:
        """The interval widened to the nearest float32 on each side."""
        return Interval(
            -_round_up(-self.low), _round_up(self.high), self.maybe_nan, False, self.never_finite
        )

    def held_in_float64(self, is_all_float64: bool = False) -> Interval:
        return Interval(
            self.low, self.high, self.maybe_nan, True, self.never_finite, is_all_float64
        )

    def widened(self, slack: Ends) -> Interval:
        """With slack on both sides, for float64 sums that the kernel may take in another order."""
        slack = np.nan_to_num(slack, nan=0.0, posinf=0.0)
        low, high = self.low - slack, self.high + slack
        return Interval(low, high, self.maybe_nan, True, self.never_finite, self.is_all_float64)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        result = self._step(BY_ANY_NAME[ufunc.__name__].name, args)
        return result.held_in_float64(is_all_float64=True) if _are_precise(args) else result

    @staticmethod
    def _step(name: str, args: tuple[Any, ...]) -> Interval:
        if name == "power" and not isinstance(args[1], Interval) and args[1] == 2:
            name, args = "square", args[:1]
        operands, in_float64 = _operands(args)
        if name in _CONDITIONS:
            certain, possible = _CONDITIONS[name](*operands)
            return Interval(np.asarray(certain, np.float64), np.asarray(possible, np.float64))
        if FUNCTIONS[name].ulps:
            result = _elementary(name, operands)
            result.never_finite = _never_finite(name, operands)
            return result
        bounds = _ARITHMETIC[name](*operands)
        maybe_nan = reduce(np.logical_or, [x.maybe_nan for x in operands], bounds.invalid)
        result = Interval(
            bounds.low, bounds.high, maybe_nan, in_float64, _never_finite(name, operands)
        )
        return result if in_float64 else result.rounded()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        if function is not np.where:
            return NotImplemented
        certain, possible = _truth(as_interval(args[0]))
        is_all_float64 = _are_precise(args)
        (x, y), in_float64 = _operands(args[1:], is_all_float64)
        return Interval(
            np.fmin(np.where(possible, x.low, np.nan), np.where(certain, np.nan, y.low)),
            np.fmax(np.where(possible, x.high, np.nan), np.where(certain, np.nan, y.high)),
            (possible & x.maybe_nan) | (~certain & y.maybe_nan),
            in_float64,
            (~possible | x.never_finite) & (certain | y.never_finite),
            is_all_float64,
        )

    def map(self, change: Callable[[npt.NDArray[Any]], npt.NDArray[Any]]) -> Interval:
        """Apply the same cut to the bounds and to the flags."""
        low, high, maybe_nan, never_finite = (
            change(array)
            for array in np.broadcast_arrays(self.low, self.high, self.maybe_nan, self.never_finite)
        )
        return Interval(low, high, maybe_nan, self.in_float64, never_finite, self.is_all_float64)

    def fold(self, kind: FoldKind, axis: int, reverse: bool) -> Interval:
        """Sums and maxima along an axis rise with each term, and are kept in float64."""
        low, high = (fold_array(end, kind, axis, reverse) for end in (self.low, self.high))
        doubt = fold_array(np.where(self.maybe_nan, np.nan, 0.0), kind, axis, reverse)
        folded = Interval(low, high, np.isnan(doubt), True, is_all_float64=self.is_all_float64)
        if kind != "total" or not self.is_all_float64:
            return folded
        sizes = _absolute(self).high
        return folded.widened(sizes.shape[axis] * 2.0**-52 * sizes.sum(axis, keepdims=True))


def as_interval(value: object) -> Interval:
    """An exact number as an interval."""
    if isinstance(value, Interval):
        return value
    exact = np.asarray(value, np.float64)
    return Interval(exact, exact)


class _Bounds(NamedTuple):
    low: Ends
    high: Ends
    invalid: Flags = _NOWHERE
    """Where some of the operands' possible values give NaN."""


def _round_up(x: Ends) -> Ends:
    nearest = np.asarray(x).astype(np.float32)
    return np.where(nearest < x, np.nextafter(nearest, np.float32(np.inf)), nearest).astype(float)


def _are_precise(args: Iterable[object]) -> bool:
    return any(isinstance(arg, Interval) and arg.is_all_float64 for arg in args)


def _operands(args: tuple[object, ...], in_float64: bool = False) -> tuple[list[Interval], bool]:
    """A step's arguments as intervals, and whether it is float64. If not, numbers are rounded."""
    in_float64 |= any(isinstance(arg, Interval) and arg.in_float64 for arg in args)
    return [
        as_interval(arg) if in_float64 or isinstance(arg, Interval) else as_interval(arg).rounded()
        for arg in args
    ], in_float64


def _spans_zero(x: Interval) -> Flags:
    return (x.low <= 0) & (x.high >= 0)


def _corners(operation: Callable[[Ends, Ends], Ends], x: Interval, y: Interval) -> _Bounds:
    """The bounds of an operation that is monotonic in each argument, from its four corners."""
    values = [operation(a, b) for a in (x.low, x.high) for b in (y.low, y.high)]
    invalid = reduce(np.logical_or, map(np.isnan, values))
    return _Bounds(reduce(np.fmin, values), reduce(np.fmax, values), invalid)


def _unbounded(bounds: _Bounds, where: Flags) -> _Bounds:
    low, high = np.where(where, -np.inf, bounds.low), np.where(where, np.inf, bounds.high)
    return _Bounds(low, high, bounds.invalid | where)


def _multiply(x: Interval, y: Interval) -> _Bounds:
    def meets_infinity(a: Interval, b: Interval) -> Flags:
        return _spans_zero(a) & (np.isinf(b.low) | np.isinf(b.high))

    bounds = _corners(np.multiply, x, y)
    return bounds._replace(invalid=bounds.invalid | meets_infinity(x, y) | meets_infinity(y, x))


def _divide(x: Interval, y: Interval) -> _Bounds:
    is_nan = np.isnan(x.low) | (_is_zero(x) & _is_zero(y))
    return _unbounded(_corners(np.divide, x, y), _spans_zero(y) & ~is_nan)


def _is_zero(x: Interval) -> Flags:
    return (x.low >= 0) & (x.high <= 0)


def _never_finite(name: str, operands: list[Interval]) -> Flags:
    first, last = operands[0], operands[-1]
    if name in ("divide", "floor_divide"):
        return first.never_finite | _is_zero(last)
    if name == "power":
        return (_is_zero(first) & (last.high < 0)) | (first.never_finite & (last.low > 0))
    if name in _KEEP_INFINITY:
        return first.never_finite | last.never_finite
    return _NOWHERE


_KEEP_INFINITY = {
    *("add", "subtract", "multiply", "negative", "positive", "absolute"),
    *("square", "sqrt", "log", "log10", "radians", "degrees", "floor"),
}


def _floor_divide(x: Interval, y: Interval) -> _Bounds:
    # NumPy has NaN for an infinite dividend, where large finite ones have a quotient.
    exact, near = _corners(np.floor_divide, x, y), _divide(x, y)
    low, high = np.fmin(exact.low, np.floor(near.low)), np.fmax(exact.high, np.floor(near.high))
    return _Bounds(low, high, exact.invalid | near.invalid)


def _remainder(x: Interval, y: Interval) -> _Bounds:
    """x % y follows its operands within one period. Across a step it may be anywhere up to y."""
    quotient, within = _floor_divide(x, y), _corners(np.remainder, x, y)
    largest = LARGEST_QUOTIENT["float64" if _are_precise((x, y)) else "float32"]
    steps = (quotient.low < quotient.high) & ~_is_zero(y)
    return _Bounds(
        np.where(steps, np.minimum(y.low, 0), within.low),
        np.where(steps, np.maximum(y.high, 0), within.high),
        quotient.invalid | (np.maximum(-quotient.low, quotient.high) > largest),
    )


def _absolute(x: Interval) -> _Bounds:
    return _Bounds(np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(x.high, -x.low))


def _square(x: Interval) -> _Bounds:
    size = _absolute(x)
    return _Bounds(size.low * size.low, size.high * size.high)


def _of_positive(function: np.ufunc, x: Interval) -> _Bounds:
    low = np.where(x.high < 0, np.nan, np.maximum(x.low, 0))
    return _Bounds(function(low), function(x.high), x.low < 0)


def _times(x: Interval, constant: float) -> _Bounds:
    (_, rounded), _ = _operands((x, constant))
    return _multiply(x, rounded)


_ARITHMETIC: dict[str, Callable[..., _Bounds]] = {
    "add": lambda x, y: _corners(np.add, x, y),
    "subtract": lambda x, y: _corners(np.subtract, x, y),
    "multiply": _multiply,
    "divide": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "floor": lambda x: _Bounds(np.floor(x.low), np.floor(x.high)),
    "negative": lambda x: _Bounds(-x.high, -x.low),
    "positive": lambda x: _Bounds(x.low, x.high),
    "absolute": _absolute,
    "square": _square,
    "sqrt": lambda x: _of_positive(np.sqrt, x),
    "radians": lambda x: _times(x, math.pi / 180),
    "degrees": lambda x: _times(x, 180 / math.pi),
    "minimum": lambda x, y: _Bounds(np.minimum(x.low, y.low), np.minimum(x.high, y.high)),
    "maximum": lambda x, y: _Bounds(np.maximum(x.low, y.low), np.maximum(x.high, y.high)),
}


def _contains(x: Interval, phase: float, period: float) -> Flags:
    """Whether phase + k·period lies within the interval for some whole k."""
    return np.floor((x.high - phase) / period) >= np.ceil((x.low - phase) / period)


def _is_past_the_limit(angle: Interval) -> Flags:
    return _absolute(angle).high > LARGEST_ANGLE["float64" if angle.is_all_float64 else "float32"]


def _wave(function: np.ufunc, crest: float, x: Interval) -> _Bounds:
    """The bounds of sin or cos, which is 1 at `crest`."""
    ends = function(x.low), function(x.high)
    return _Bounds(
        np.where(_contains(x, crest + math.pi, math.tau), -1.0, np.fmin(*ends)),
        np.where(_contains(x, crest, math.tau), 1.0, np.fmax(*ends)),
        _is_past_the_limit(x),
    )


def _tan(x: Interval) -> _Bounds:
    bounds = _Bounds(np.tan(x.low), np.tan(x.high), _is_past_the_limit(x))
    return _unbounded(bounds, _contains(x, math.pi / 2, math.pi))


def _pow(x: Ends, y: Ends) -> Ends:
    """pow as C has it. NumPy takes a square root for a single exponent of 0.5, with NaN at -inf."""
    return np.where((x == -np.inf) & (y == 0.5), np.inf, np.power(x, y))


def _of_a_ratio(function: np.ufunc, x: Interval) -> _Bounds:
    """arcsin or arccos, which are monotonic from -1 to 1."""
    is_outside = (x.low > 1) | (x.high < -1)
    ends = [function(np.where(is_outside, np.nan, np.clip(end, -1, 1))) for end in (x.low, x.high)]
    return _Bounds(np.minimum(*ends), np.maximum(*ends), (x.low < -1) | (x.high > 1))


def _arctan2(y: Interval, x: Interval) -> _Bounds:
    """arctan2 jumps across the negative x axis, and there the sign of a zero decides."""
    corners, jumps = _corners(np.arctan2, y, x), _spans_zero(y) & (x.low <= 0)
    return _Bounds(np.where(jumps, -math.pi, corners.low), np.where(jumps, math.pi, corners.high))


def _power(x: Interval, y: Interval) -> _Bounds:
    bounds = _corners(_pow, x, y)
    bounds = bounds._replace(low=np.where(_spans_zero(x), np.fmin(bounds.low, 0), bounds.low))
    pole = _spans_zero(x) & (y.low < 0)
    # A negative base has a power only at whole exponents, which rounding may hit or miss.
    return _unbounded(bounds, pole | ((x.low < 0) & (y.low < y.high) & _contains(y, 0, 1)))


_ELEMENTARY: dict[str, Callable[..., _Bounds]] = {
    "exp": lambda x: _Bounds(np.exp(x.low), np.exp(x.high)),
    "expm1": lambda x: _Bounds(np.expm1(x.low), np.expm1(x.high)),
    "log": lambda x: _of_positive(np.log, x),
    "log10": lambda x: _of_positive(np.log10, x),
    "power": _power,
    "sin": lambda x: _wave(np.sin, math.pi / 2, x),
    "cos": lambda x: _wave(np.cos, 0, x),
    "tan": _tan,
    "arcsin": lambda x: _of_a_ratio(np.arcsin, x),
    "arccos": lambda x: _of_a_ratio(np.arccos, x),
    "arctan": lambda x: _Bounds(np.arctan(x.low), np.arctan(x.high)),
    "arctan2": _arctan2,
}


def _elementary(name: str, operands: list[Interval]) -> Interval:
    """The bounds of a function that is not exactly rounded, widened by its error in ulps."""
    is_all_float64 = _are_precise(operands)
    if (
        name in ("log", "log10", "power") and not is_all_float64
    ):  # these narrow their arguments first
        operands = [x.rounded() for x in operands]
    low, high, invalid = _ELEMENTARY[name](*operands)
    if is_all_float64:
        ulps, spacing, smallest = FUNCTIONS[name].ulps_64 + _NUMPYS_ULPS, 2.0**-52, 2.0**-1074
    else:  # a float64 argument is rounded once more, after its reduction
        ulps, spacing, smallest = FUNCTIONS[name].ulps + operands[0].in_float64, 2.0**-23, 2.0**-149

    def loosened(end: Ends, direction: int) -> Ends:
        moved = end * (1 + np.sign(end) * direction * ulps * spacing) + direction * ulps * smallest
        return np.where(np.sign(moved) == np.sign(end), moved, 0 * np.sign(end))

    maybe_nan = reduce(np.logical_or, [x.maybe_nan for x in operands], invalid)
    bounds = Interval(loosened(low, -1), loosened(high, 1), maybe_nan)
    return bounds if is_all_float64 else bounds.rounded()


Truth = tuple[Flags, Flags]
"""Where a condition is certain to hold, and where it may."""


def _ordered(compare: np.ufunc, x: Interval, y: Interval) -> Truth:
    return compare(x.high, y.low) & ~(x.maybe_nan | y.maybe_nan), compare(x.low, y.high)


def _both(first: Truth, second: Truth) -> Truth:
    return first[0] & second[0], first[1] & second[1]


def _not(truth: Truth) -> Truth:
    return ~truth[1], ~truth[0]


def _equal(x: Interval, y: Interval) -> Truth:
    return _both(_ordered(np.less_equal, x, y), _ordered(np.less_equal, y, x))


def _truth(x: Interval) -> Truth:
    return _not(_equal(x, as_interval(0)))


_CONDITIONS: dict[str, Callable[..., Truth]] = {
    "less": lambda x, y: _ordered(np.less, x, y),
    "less_equal": lambda x, y: _ordered(np.less_equal, x, y),
    "greater": lambda x, y: _ordered(np.less, y, x),
    "greater_equal": lambda x, y: _ordered(np.less_equal, y, x),
    "equal": _equal,
    "not_equal": lambda x, y: _not(_equal(x, y)),
    "isnan": lambda x: (np.isnan(x.low), x.maybe_nan),
    "logical_and": lambda x, y: _both(_truth(x), _truth(y)),
    "logical_or": lambda x, y: _not(_both(_not(_truth(x)), _not(_truth(y)))),
    "logical_not": lambda x: _not(_truth(x)),
}
