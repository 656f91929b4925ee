"""The weighted mean of a few arrays, pixel by pixel, without their nodata."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from propagate_kernels.cpu.launch import compute_into
from propagate_kernels.graph import F64, Array, argument, constant

Term = tuple[Array, Array, Array]
"""Values, and two factors that make their weights. All three broadcast together."""


def mean_of(terms: Sequence[Term], nodata: float) -> Array:
    """The weighted mean, rounded to the values' own type. It is nodata where they all are."""
    dtype, zero = terms[0][0].dtype, constant(0, F64)
    totals, weights = [], []
    for values, down, across in terms:
        value, weight = argument(values).to(F64), argument(down) * argument(across)
        is_missing = value.isnan() | value.equals(argument(np.asarray(float(nodata))))
        totals.append((value * weight).replace(is_missing, zero))
        weights.append(weight.replace(is_missing, zero))
    mean = reduce(add, totals) / reduce(add, weights)
    out = np.empty(terms[0][0].shape, dtype if dtype.kind == "f" else F64)
    compute_into([out], [mean.to(out.dtype.str[1:]).replace(mean.isnan(), nodata)])
    return out if dtype.kind == "f" else np.rint(out).astype(dtype)
