"""Weighted sums and means, for resampling and for overviews. NaN is skipped."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from propagate_kernels.calls import Graph
from propagate_kernels.cpu.launch import compute_into
from propagate_kernels.graph import F64, Array, Expr, constant


def weighted_sums(sums: Sequence[Expr], value: Expr, weight: Expr) -> Graph:
    """Add to the sums of weight times value and of weight, where there are both."""
    is_counted, zero = value.equals(value) & (weight > 0.0), constant(0, F64)
    terms = zip(sums, (value * weight, weight), strict=True)
    return Graph([total + zero.replace(is_counted, term) for total, term in terms])


Term = tuple[Array, Array, Array]
"""Values, and two factors that make their weights. All three broadcast together."""


def mean_of(terms: Sequence[Term], nodata: float) -> Array:
    """The weighted mean, rounded to the values' own type. It is nodata where they all are."""
    dtype = terms[0][0].dtype
    out = np.empty(terms[0][0].shape, dtype if dtype.kind == "f" else F64)
    compute_into([out], _mean, tuple(terms), np.float64(nodata), out.dtype.type(nodata))
    return out if dtype.kind == "f" else np.rint(out).astype(dtype)


def _mean(terms: Sequence[tuple[Expr, Expr, Expr]], nodata: Expr, stored_nodata: Expr) -> Graph:
    zero, totals, weights = constant(0, F64), [], []
    for values, down, across in terms:
        value, weight = values.to(F64), down * across
        is_missing = value.isnan() | value.equals(nodata)
        totals.append((value * weight).replace(is_missing, zero))
        weights.append(weight.replace(is_missing, zero))
    mean = reduce(add, totals) / reduce(add, weights)
    return Graph([mean.to(stored_nodata.dtype).replace(mean.isnan(), stored_nodata)])
