"""Floor, floor division and the remainder, as NumPy has them. Each rounds at most once."""

import math

from propagate_kernels.graph import F32, F64, Expr, constant

_LARGEST_QUOTIENT = 2.0**28
"""Up to this, a quotient times a float32 is exact in float64."""


def floor(x: Expr) -> Expr:
    all_whole_from = 2.0**23 if x.dtype == F32 else 2.0**52
    size = (abs(x) + all_whole_from) - all_whole_from
    nearest = size.replace(x < 0.0, -size)
    below = nearest.replace(nearest > x, nearest - 1.0)
    return below.replace((abs(x) >= all_whole_from) | x.equals(0.0), x)


def _quotient(x: Expr, y: Expr) -> Expr:
    """In float64, whose division of two float32s never rounds up to a whole number below 2²⁹."""
    quotient = floor(x / y)
    have_other_signs = ((x < 0.0) & (y > 0.0)) | ((x > 0.0) & (y < 0.0))
    quotient = quotient.replace(abs(y).equals(math.inf) & have_other_signs, -1.0)
    return quotient.replace(abs(x).equals(math.inf) & ~y.equals(0.0), math.nan)


def floor_divide(x: Expr, y: Expr) -> Expr:
    return _quotient(x.to(F64), y.to(F64)).to(x.dtype)


def remainder(dividend: Expr, divisor: Expr) -> Expr:
    """It has the divisor's sign. NaN where the quotient is too large to give it exactly."""
    x, y = dividend.to(F64), divisor.to(F64)
    quotient = _quotient(x, y)
    rest = (x - quotient * y).replace(quotient.equals(0.0), x)
    rest = rest.replace(rest.equals(0.0), constant(0.0, F64).replace(y < 0.0, -0.0))
    return rest.replace(~(abs(quotient) <= _LARGEST_QUOTIENT), math.nan).to(dividend.dtype)
