"""The elementary functions in float64, written once on the IEEE primitives.

There is no wider type to work in. So where a rounding would show, a number is kept as a head, and a
tail that holds what the head has lost. `benchmarks/accuracy_64.py` measures them.
"""

import math
from collections.abc import Callable, Sequence

from propagate_kernels.elementary import (
    ROUNDER_64,
    floored_quotient,
    tangent,
    turned_sine,
    with_cases_of_pow,
)
from propagate_kernels.graph import F64, I64, U64, Expr, constant

Split = tuple[Expr, Expr]
"""A head and its tail."""

_LN2, _LN2_TAIL = math.log(2), 2.3190468138462996e-17
_LOG10_E, _LOG10_E_TAIL = 0.4342944819032518, 1.098319650216765e-17
_TWO_THIRDS_TAIL = 2.0**-53 / 3
_HALF_PI = math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33
_LARGEST_ANGLE = 2.0**40
_LARGEST_QUOTIENT = 2.0**50


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = constant(coefficients[-1], F64)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _sum(larger: Expr, smaller: Expr) -> Split:
    """The rounded sum and its error. Exact if `larger` is the larger in size, or is 0."""
    head = larger + smaller
    return head, (larger - head) + smaller


def _product(x: Expr, y: Expr | float) -> Split:
    head = x * y
    return head, x.fma(y, -head)


def _power_of_two(biased_exponent: Expr) -> Expr:
    return (biased_exponent << 52).view(F64)


def _reduced(x: Expr, tail: Expr | float = 0.0) -> tuple[Expr, Expr, Expr]:
    """k, r and rest, with exp(x + tail) = 2**k·(1 + r + rest). Only k's low bits mean anything."""
    rounded = x.fma(1 / _LN2, ROUNDER_64)
    k = rounded - ROUNDER_64
    r, r_tail = k.fma(-_LN2, x), k.fma(-_LN2_TAIL, tail)
    curved = r * r * _polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])
    return rounded.view(U64), r, r_tail.fma(r + 1.0 + curved, curved)


def exp(x: Expr, tail: Expr | float = 0.0) -> Expr:
    k, r, rest = _reduced(x.clamp(-746.0, 710.0), tail)
    head, lost = _sum(constant(1, F64), r)
    # 2**k is applied in halves, each a normal number, since it may be none itself.
    both = k + 2046
    half = both >> 1
    return (head + (lost + rest)) * _power_of_two(half) * _power_of_two(both - half)


def expm1(x: Expr) -> Expr:
    k, r, rest = _reduced(x.clamp(-746.0, 710.0))  # as in `exp`, so that the two share it
    half_scale = _power_of_two(k + 1022)  # 2**k itself overflows just before the result does
    scaled = half_scale.fma(rest, half_scale.fma(r, half_scale - 0.5)) * 2.0
    return scaled.replace(abs(x) < 2.0**-54, x).replace(x < -40.0, -1.0)


def _from_one(x: Expr) -> Split:
    """(x - 1)/(x + 1), for x from 1/2 to 2."""
    above, (below, below_tail) = x - 1.0, _sum(constant(1, F64), x)
    inverse = constant(1, F64) / below
    ratio = above * inverse
    return ratio, (-ratio).fma(below_tail, (-ratio).fma(below, above)) * inverse


def _split_log(x: Expr) -> Split:
    """To about 64 bits, of which a power loses ten. The head alone is the rounded logarithm."""
    subnormal = x < 2.0**-1022
    bits = x.replace(subnormal, x * 2.0**54).view(U64)
    biased = (bits + 0x95F619980C433) >> 52  # it steps at sqrt(2): the mantissa comes out near 1
    mantissa = (bits - ((biased - 1023) << 52)).view(F64)
    k = (biased | constant(2.0**52, F64).view(U64)).view(F64) - (2.0**52 + 1023)
    k = k.replace(subnormal, k - 54.0)

    # log(mantissa) = 2s + (2/3)s³ + (2/5)s⁵ + …
    s, s_tail = _from_one(mantissa)
    square, square_tail = _product(s, s)
    cube, cube_tail = _product(square, s)
    second, second_tail = _product(cube, 2 / 3)
    later = square.fma(_polynomial(square, [2 / n for n in range(5, 27, 2)]), _TWO_THIRDS_TAIL)
    tail = cube.fma(later, square_tail.fma(s, cube_tail).fma(2 / 3, second_tail))
    tail = s_tail.fma(_polynomial(square, [2.0, 2.0, 2.0]), tail)
    series, series_tail = _sum(s + s, second)
    whole, whole_tail = _product(k, _LN2)
    head, lost = _sum(whole, series)
    head, tail = _sum(head, k.fma(_LN2_TAIL, whole_tail + lost + series_tail) + tail)
    head = head.replace(x.equals(math.inf), math.inf).replace(x.equals(0.0), -math.inf)
    return head.replace(~(x >= 0.0), math.nan), tail


def log(x: Expr) -> Expr:
    return _split_log(x)[0]


def log10(x: Expr) -> Expr:
    head, tail = _split_log(x)
    return head.fma(_LOG10_E, head.fma(_LOG10_E_TAIL, tail * _LOG10_E))


def power(base: Expr, exponent: Expr) -> Expr:
    logarithm, log_tail = _split_log(abs(base))
    head, tail = _product(logarithm, exponent)
    tail = constant(0, F64).replace(abs(head) < 746.0, log_tail.fma(exponent, tail))
    return with_cases_of_pow(exp(head, tail), base, exponent)


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """k, sin r and cos r with x = k·π/2 + r; NaN for an angle past the limit."""
    rounded = x.fma(2 / math.pi, ROUNDER_64)
    k = rounded - ROUNDER_64
    first, (second, second_tail) = k.fma(-_HALF_PI[0], x), _product(k, -_HALF_PI[1])
    r, lost = _sum(first, second)  # where the first is the smaller, it has few enough bits
    r = r.replace(abs(x) > _LARGEST_ANGLE, math.nan)
    r_tail, square = k.fma(-_HALF_PI[2], lost + second_tail), r * r
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in range(18)]
    sine = r + (r * square).fma(_polynomial(square, taylor[3::2]), r_tail)
    cosine = square.fma(_polynomial(square, taylor[2::2]), -r * r_tail) + 1.0
    return rounded.view(I64), sine, cosine


def sin(x: Expr) -> Expr:
    return turned_sine(*_quadrant(x), 0)


def cos(x: Expr) -> Expr:
    return turned_sine(*_quadrant(x), 1)


def tan(x: Expr) -> Expr:
    return tangent(*_quadrant(x))


def _angle_of(y: Expr, x: Expr, correction: Expr | float = 0.0) -> Expr:
    """As C's `atan2`. The `correction` is added to the angle's size before that is rounded."""
    height, width, zero = abs(y), abs(x), constant(0, F64)
    is_steep, is_left = height > width, x.view(I64) < 0
    short, long = height.replace(is_steep, width), width.replace(is_steep, height)
    slope = (short / long).replace(short.equals(long), 1.0)
    slope = slope.replace(height.equals(0.0) & width.equals(0.0), 0.0)
    lost = (-slope).fma(long, short) / (long * slope.fma(slope, 1.0))
    # Turning by π/4 brings the slope within ±1/2.
    is_turned, (turned, turned_tail) = slope > 0.5, _from_one(slope)
    slope = slope.replace(is_turned, turned)
    tail = lost.replace(lost.isnan(), 0.0) + zero.replace(is_turned, turned_tail)
    square = slope * slope
    series = _polynomial(square, [(-1) ** n / (2 * n + 1) for n in range(1, 26)])
    tail = (slope * square).fma(series, tail)

    eighths = zero.replace(is_turned, 1.0)
    eighths = eighths.replace(is_steep, -eighths + 2.0)
    eighths = eighths.replace(is_left, -eighths + 4.0)
    sign = constant(1, F64).replace(is_steep ^ is_left, -1.0)
    head, lost = _sum(eighths * (_HALF_PI[0] / 2), slope * sign)
    angle = head + (eighths.fma(_HALF_PI[1] / 2, tail.fma(sign, lost)) + correction)
    return angle.replace(y.view(I64) < 0, -angle)


def arctan2(y: Expr, x: Expr) -> Expr:
    return _angle_of(y, x)


def arctan(x: Expr) -> Expr:
    return _angle_of(x, constant(1, F64))


def _other_leg(leg: Expr) -> Split:
    """sqrt(1 - leg²)."""
    square = (-leg).fma(leg, 1.0)
    root = square.sqrt()
    return root, ((-root).fma(root, square) / (root + root)).replace(root.equals(0.0), 0.0)


def arcsin(x: Expr) -> Expr:
    leg, tail = _other_leg(x)
    return _angle_of(x, leg, -abs(x) * tail)


def arccos(x: Expr) -> Expr:
    leg, tail = _other_leg(x)
    return _angle_of(leg, x, x * tail)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (exp, expm1, log, log10, power, sin, cos, tan, arcsin, arccos, arctan, arctan2)
}


def floor_divide(x: Expr, y: Expr) -> Expr:
    """x // y, corrected where the division rounds up to a whole number, as 1 / 0.1 does."""
    quotient = floored_quotient(x, y)
    rest = (-quotient).fma(y, x)
    is_over = ((rest < 0.0) & (y > 0.0)) | ((rest > 0.0) & (y < 0.0))
    return quotient.replace(is_over & (abs(quotient) <= _LARGEST_QUOTIENT), quotient - 1.0)


def remainder(x: Expr, y: Expr) -> Expr:
    """x % y, with the divisor's sign. NaN where the quotient is too large to give it exactly."""
    quotient = floor_divide(x, y)
    rest = (-quotient).fma(y, x).replace(quotient.equals(0.0), x)
    rest = rest.replace(rest.equals(0.0), constant(0.0, F64).replace(y < 0.0, -0.0))
    return rest.replace(~(abs(quotient) <= _LARGEST_QUOTIENT), math.nan)
