"""Elementary functions, written once on the IEEE primitives. All return float32.

`benchmarks/accuracy.py` measures their error.
"""

import math
from collections.abc import Callable, Sequence

from propagate_kernels.graph import F32, F64, I32, I64, U32, Expr, constant

# Adding these rounds to an integer, which is then found in the low bits of the sum.
ROUNDER_32 = 1.5 * 2.0**23
ROUNDER_64 = 1.5 * 2.0**52

_LN2 = math.log(2)
_LN2_HEAD = 0.693145751953125  # few enough bits that its multiples are exact in float32
_HALF_PI_HEAD = float.fromhex("0x1.921fb544p+0")  # 33 bits: exact multiples up to 2**20
_HALF_PI_TAIL = 6.077100506506192e-11
_LARGEST_ANGLE = 2.0**20

# A minimax fit of exp on ±ln(2)/2, from the constant term up.
_EXP = (
    1.0,
    1.0,
    4.999999404e-01,
    1.666652113e-01,
    4.166838899e-02,
    8.368735202e-03,
    1.381455921e-03,
)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient) if x.dtype == F32 else total * x + coefficient
    return total


def _reduce_by_ln2(x: Expr) -> tuple[Expr, Expr]:
    """k and r with x = k·ln 2 + r. Only the low bits of k mean anything."""
    rounded = x.to(F32).fma(1 / _LN2, ROUNDER_32)
    k = rounded - ROUNDER_32
    if x.dtype == F64:
        return rounded.view(U32), (x - k.to(F64) * _LN2).to(F32)
    return rounded.view(U32), k.fma(_LN2_HEAD - _LN2, k.fma(-_LN2_HEAD, x))


def _power_of_two(biased_exponent: Expr) -> Expr:
    return (biased_exponent << 23).view(F32)


def exp(x: Expr) -> Expr:
    """A float64 argument is reduced before it is rounded, so a large one loses nothing."""
    k, r = _reduce_by_ln2(x.clamp(-104.0, 89.0))
    # 2**k is applied in halves, each a normal number, so that subnormal results round once.
    both = k + 254
    half = both >> 1
    return _polynomial(r, _EXP) * _power_of_two(half) * _power_of_two(both - half)


def expm1(x: Expr) -> Expr:
    k, r = _reduce_by_ln2(x.clamp(-18.0, 89.0))
    small = (r * r).fma(_polynomial(r, [1 / math.factorial(n) for n in range(2, 9)]), r)
    half_scale = _power_of_two(k + 126)  # 2**k itself overflows just before the result does
    scaled = half_scale.fma(small, half_scale - 0.5) * 2.0
    return scaled.replace(half_scale.equals(0.5), small)


def _float64_log(x: Expr) -> Expr:
    """The logarithm of a float32 to about 1e-12, as float64."""
    subnormal = x < 2.0**-126
    bits = x.replace(subnormal, x * 2.0**24).view(I32)
    k = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2): the mantissa comes out near 1
    mantissa = (bits - (k << 23)).view(F32).to(F64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    twice_atanh = s * _polynomial(s * s, [2 / n for n in range(1, 15, 2)])
    result = k.replace(subnormal, k - 24).to(F64) * _LN2 + twice_atanh
    result = result.replace(x.equals(math.inf), math.inf).replace(x.equals(0.0), -math.inf)
    return result.replace(~(x >= 0.0), math.nan)


def log(x: Expr) -> Expr:
    return _float64_log(x.to(F32)).to(F32)


def log10(x: Expr) -> Expr:
    return (_float64_log(x.to(F32)) * (1 / math.log(10))).to(F32)


def power(base: Expr, exponent: Expr) -> Expr:
    x, y = base.to(F32), exponent.to(F32)
    return with_cases_of_pow(exp(_float64_log(abs(x)) * y.to(F64)), x, y)


def with_cases_of_pow(size: Expr, x: Expr, y: Expr) -> Expr:
    """From exp(y·log|x|) to C's `pow`, also for negative bases, zeros and infinities."""
    size = size.replace(abs(x).equals(1.0) & abs(y).equals(math.inf), 1.0)
    whole, half = floor(y).equals(y), y * 0.5
    odd = whole & ~floor(half).equals(half)
    result = size.replace(odd & (x.view(f"i{x.dtype[1]}") < 0), -size)
    result = result.replace((x < 0.0) & (x > -math.inf) & ~whole, math.nan)
    return result.replace(y.equals(0.0) | x.equals(1.0), 1.0)


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """k, sin r and cos r with x = k·π/2 + r; NaN where float32 no longer resolves an angle."""
    angle = x.to(F64)
    rounded = angle * (2 / math.pi) + ROUNDER_64
    k = rounded - ROUNDER_64
    r = ((angle - k * _HALF_PI_HEAD) - k * _HALF_PI_TAIL).to(F32)
    r = r.replace(abs(x) > _LARGEST_ANGLE, math.nan)
    square = r * r
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    sine = (r * square).fma(_polynomial(square, taylor[3::2]), r)
    return rounded.view(I64).to(I32), sine, _polynomial(square, taylor[0::2])


def turned_sine(k: Expr, sine: Expr, cosine: Expr, quarter_turns: int) -> Expr:
    k = k + quarter_turns
    value = sine.replace((k & 1).equals(1), cosine)
    return value.replace((k & 2).equals(2), -value)


def sin(x: Expr) -> Expr:
    return turned_sine(*_quadrant(x), 0)


def cos(x: Expr) -> Expr:
    return turned_sine(*_quadrant(x), 1)


def tan(x: Expr) -> Expr:
    return tangent(*_quadrant(x))


def tangent(k: Expr, sine: Expr, cosine: Expr) -> Expr:
    odd = (k & 1).equals(1)
    return sine.replace(odd, -cosine) / cosine.replace(odd, sine)


def _angle_of(y: Expr, x: Expr) -> Expr:
    """The angle of the point (x, y) to about 1e-9, from float64 and following C's `atan2`."""
    height, width = abs(y), abs(x)
    is_steep = height > width
    slope = height.replace(is_steep, width) / width.replace(is_steep, height)
    slope = slope.replace(height.equals(width), 1.0).replace(
        height.equals(0.0) & width.equals(0.0), 0.0
    )
    # Turning by π/4 brings the slope within ±tan(π/8), where the series is short.
    is_turned = slope > math.tan(math.pi / 8)
    slope = slope.replace(is_turned, (slope - 1.0) / (slope + 1.0))
    angle = slope * _polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(11)])
    angle = angle.replace(is_turned, angle + math.pi / 4)
    angle = angle.replace(is_steep, -angle + math.pi / 2)
    angle = angle.replace(x.view(I64) < 0, -angle + math.pi)
    return angle.replace(y.view(I64) < 0, -angle).to(F32)


def arctan2(y: Expr, x: Expr) -> Expr:
    return _angle_of(y.to(F64), x.to(F64))


def arctan(x: Expr) -> Expr:
    return _angle_of(x.to(F64), constant(1, F64))


def _other_leg(leg: Expr) -> Expr:
    """sqrt(1 - leg²), without the cancellation near ±1."""
    return ((leg + 1.0) * (-leg + 1.0)).sqrt()


def arcsin(x: Expr) -> Expr:
    return _angle_of(x.to(F64), _other_leg(x.to(F64)))


def arccos(x: Expr) -> Expr:
    return _angle_of(_other_leg(x.to(F64)), x.to(F64))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (exp, expm1, log, log10, power, sin, cos, tan, arcsin, arccos, arctan, arctan2)
}


_LARGEST_QUOTIENT = 2.0**28
"""Up to this, a quotient times a float32 is exact in float64."""


def floor(x: Expr) -> Expr:
    all_whole_from = 2.0**23 if x.dtype == F32 else 2.0**52
    size = (abs(x) + all_whole_from) - all_whole_from
    nearest = size.replace(x < 0.0, -size)
    below = nearest.replace(nearest > x, nearest - 1.0)
    return below.replace((abs(x) >= all_whole_from) | x.equals(0.0), x)


def floored_quotient(x: Expr, y: Expr) -> Expr:
    """floor(x / y) in float64, where no quotient of float32s below 2²⁹ rounds up to a whole."""
    quotient = floor(x / y)
    have_other_signs = ((x < 0.0) & (y > 0.0)) | ((x > 0.0) & (y < 0.0))
    quotient = quotient.replace(abs(y).equals(math.inf) & have_other_signs, -1.0)
    return quotient.replace(abs(x).equals(math.inf) & ~y.equals(0.0), math.nan)


def floor_divide(x: Expr, y: Expr) -> Expr:
    return floored_quotient(x.to(F64), y.to(F64)).to(x.dtype)


def remainder(dividend: Expr, divisor: Expr) -> Expr:
    """x % y, with the divisor's sign. NaN where the quotient is too large to give it exactly."""
    x, y = dividend.to(F64), divisor.to(F64)
    quotient = floored_quotient(x, y)
    rest = (x - quotient * y).replace(quotient.equals(0.0), x)
    rest = rest.replace(rest.equals(0.0), constant(0.0, F64).replace(y < 0.0, -0.0))
    return rest.replace(~(abs(quotient) <= _LARGEST_QUOTIENT), math.nan).to(dividend.dtype)
