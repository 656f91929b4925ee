"""Everything that a correct float32 evaluation of a formula could give, pixel by pixel.

Each step rounds its bounds outwards, so a value that float32 holds exactly keeps a width of zero.
Where the two sides of a comparison overlap, either answer is allowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate.numerics.layers import fold

ULP_BOUNDS = {
    "exp": 1.0,
    "expm1": 2.0,
    "log": 1.0,
    "log10": 1.0,
    "power": 2.0,
    "sin": 2.0,
    "cos": 2.0,
    "tan": 4.0,
}
"""What the kernels' functions are held to, in units in the last place of float32."""

LARGEST_ANGLE = 2.0**20
"""Beyond this, sin, cos and tan give nodata."""


class Interval(NDArrayOperatorsMixin):
    """Bounds in float64, which are NaN where the value is certain to be.

    A comparison gives an interval too: [0, 0], [1, 1], or [0, 1] where it could go either way.
    """

    def __init__(self, low: Any, high: Any, maybe_nan: Any = False, wide: bool = False) -> None:
        self.low, self.high = low, high
        self.maybe_nan = maybe_nan | np.isnan(low)
        self.wide = wide
        """Held in float64 by the kernel, whose steps then round as NumPy's do."""

    def rounded(self) -> Interval:
        """As float32 may hold it."""
        return Interval(-_round_up(-self.low), _round_up(self.high), self.maybe_nan)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        name = _ALIASES.get(ufunc.__name__, ufunc.__name__)
        if name == "power" and not isinstance(args[1], Interval) and args[1] == 2:
            name, args = "square", args[:1]
        operands, wide = _operands(args)
        if name in _CONDITIONS:
            certain, possible = _CONDITIONS[name](*operands)
            return Interval(certain * 1.0, possible * 1.0)
        if name in ULP_BOUNDS:
            return _elementary(name, operands)
        bounds = _ARITHMETIC[name](*operands)
        maybe_nan = reduce(np.logical_or, [x.maybe_nan for x in operands], bounds.invalid)
        result = Interval(bounds.low, bounds.high, maybe_nan, wide)
        return result if wide else result.rounded()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(arg, "wraps_formula_values", False) for arg in args):
            return NotImplemented
        if function is not np.where:
            return NotImplemented
        certain, possible = _truth(as_interval(args[0]))
        (x, y), wide = _operands(args[1:])
        return Interval(
            np.fmin(np.where(possible, x.low, np.nan), np.where(certain, np.nan, y.low)),
            np.fmax(np.where(possible, x.high, np.nan), np.where(certain, np.nan, y.high)),
            (possible & x.maybe_nan) | (~certain & y.maybe_nan),
            wide,
        )

    def fold(self, kind: str, axis: int, reverse: bool) -> Interval:
        """Sums and maxima along an axis rise with each term, and are kept in float64."""
        low, high = (fold(end, kind, axis, reverse) for end in (self.low, self.high))
        doubt = fold(np.where(self.maybe_nan, np.nan, 0.0), kind, axis, reverse)
        return Interval(low, high, np.isnan(doubt), wide=True)


def as_interval(value: Any) -> Interval:
    """An exact number as an interval."""
    if isinstance(value, Interval):
        return value
    exact = np.asarray(value, np.float64)
    return Interval(exact, exact)


class _Bounds(NamedTuple):
    low: Any
    high: Any
    invalid: Any = False
    """Where some of the operands' possible values give NaN."""


def _round_up(x: Any) -> Any:
    nearest = np.asarray(x).astype(np.float32)
    return np.where(nearest < x, np.nextafter(nearest, np.float32(np.inf)), nearest).astype(float)


def _operands(args: tuple[Any, ...]) -> tuple[list[Interval], bool]:
    wide = any(isinstance(arg, Interval) and arg.wide for arg in args)
    return [
        as_interval(arg) if wide or isinstance(arg, Interval) else as_interval(arg).rounded()
        for arg in args
    ], wide


def _spans_zero(x: Interval) -> Any:
    return (x.low <= 0) & (x.high >= 0)


def _corners(operation: Callable[[Any, Any], Any], x: Interval, y: Interval) -> _Bounds:
    values = [operation(a, b) for a in (x.low, x.high) for b in (y.low, y.high)]
    invalid = reduce(np.logical_or, map(np.isnan, values))
    return _Bounds(reduce(np.fmin, values), reduce(np.fmax, values), invalid)


def _unbounded(bounds: _Bounds, where: Any) -> _Bounds:
    low, high = np.where(where, -np.inf, bounds.low), np.where(where, np.inf, bounds.high)
    return _Bounds(low, high, bounds.invalid | where)


def _multiply(x: Interval, y: Interval) -> _Bounds:
    def meets_infinity(a: Interval, b: Interval) -> Any:
        return _spans_zero(a) & (np.isinf(b.low) | np.isinf(b.high))

    bounds = _corners(np.multiply, x, y)
    return bounds._replace(invalid=bounds.invalid | meets_infinity(x, y) | meets_infinity(y, x))


def _divide(x: Interval, y: Interval) -> _Bounds:
    return _unbounded(_corners(np.divide, x, y), _spans_zero(y) & ~np.isnan(x.low))


def _absolute(x: Interval) -> _Bounds:
    return _Bounds(np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(x.high, -x.low))


def _of_positive(function: Callable[[Any], Any], x: Interval) -> _Bounds:
    low = np.where(x.high < 0, np.nan, np.maximum(x.low, 0))
    return _Bounds(function(low), function(x.high), x.low < 0)


def _radians(x: Interval) -> _Bounds:
    return _multiply(x, _operands((x, math.pi / 180))[0][1])


_ARITHMETIC: dict[str, Callable[..., _Bounds]] = {
    "add": lambda x, y: _corners(np.add, x, y),
    "subtract": lambda x, y: _corners(np.subtract, x, y),
    "multiply": _multiply,
    "divide": _divide,
    "negative": lambda x: _Bounds(-x.high, -x.low),
    "positive": lambda x: _Bounds(x.low, x.high),
    "absolute": _absolute,
    "square": lambda x: _Bounds(*(end * end for end in _absolute(x)[:2])),
    "sqrt": lambda x: _of_positive(np.sqrt, x),
    "radians": _radians,
    "minimum": lambda x, y: _Bounds(np.minimum(x.low, y.low), np.minimum(x.high, y.high)),
    "maximum": lambda x, y: _Bounds(np.maximum(x.low, y.low), np.maximum(x.high, y.high)),
}
_ALIASES = {
    "fabs": "absolute",
    "deg2rad": "radians",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "invert": "logical_not",
}


def _contains(x: Interval, phase: float, period: float) -> Any:
    """Whether phase + k·period lies within the interval for some whole k."""
    return np.floor((x.high - phase) / period) >= np.ceil((x.low - phase) / period)


def _wave(function: Callable[[Any], Any], crest: float, x: Interval) -> _Bounds:
    ends = function(x.low), function(x.high)
    return _Bounds(
        np.where(_contains(x, crest + math.pi, math.tau), -1.0, np.fmin(*ends)),
        np.where(_contains(x, crest, math.tau), 1.0, np.fmax(*ends)),
        _absolute(x).high > LARGEST_ANGLE,
    )


def _tan(x: Interval) -> _Bounds:
    bounds = _Bounds(np.tan(x.low), np.tan(x.high), _absolute(x).high > LARGEST_ANGLE)
    return _unbounded(bounds, _contains(x, math.pi / 2, math.pi))


def _power(x: Interval, y: Interval) -> _Bounds:
    bounds = _corners(np.power, x, y)
    bounds = bounds._replace(low=np.where(_spans_zero(x), np.fmin(bounds.low, 0), bounds.low))
    pole = _spans_zero(x) & (y.low < 0)
    # A negative base has a power only at whole exponents, which rounding may hit or miss.
    return _unbounded(bounds, pole | ((x.low < 0) & (y.low < y.high) & _contains(y, 0, 1)))


_FUNCTIONS: dict[str, Callable[..., _Bounds]] = {
    "exp": lambda x: _Bounds(np.exp(x.low), np.exp(x.high)),
    "expm1": lambda x: _Bounds(np.expm1(x.low), np.expm1(x.high)),
    "log": lambda x: _of_positive(np.log, x),
    "log10": lambda x: _of_positive(np.log10, x),
    "power": _power,
    "sin": lambda x: _wave(np.sin, math.pi / 2, x),
    "cos": lambda x: _wave(np.cos, 0, x),
    "tan": _tan,
}


def _elementary(name: str, operands: list[Interval]) -> Interval:
    if name in ("log", "log10", "power"):  # these narrow a float64 argument first
        operands = [x.rounded() for x in operands]
    low, high, invalid = _FUNCTIONS[name](*operands)
    ulps = ULP_BOUNDS[name] + operands[0].wide  # a reduced float64 argument is rounded once more

    def loosened(end: Any, direction: int) -> Any:
        moved = (
            end * (1 + np.sign(end) * direction * ulps * 2.0**-23) + direction * ulps * 2.0**-149
        )
        return np.where(np.sign(moved) == np.sign(end), moved, 0 * np.sign(end))

    maybe_nan = reduce(np.logical_or, [x.maybe_nan for x in operands], invalid)
    return Interval(loosened(low, -1), loosened(high, 1), maybe_nan).rounded()


Truth = tuple[Any, Any]
"""Where a condition is certain to hold, and where it may."""


def _ordered(compare: Callable[[Any, Any], Any], x: Interval, y: Interval) -> Truth:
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
