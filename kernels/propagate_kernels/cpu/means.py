"""The weighted mean of a few arrays, pixel by pixel, without their nodata."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from propagate_kernels.calls import Graph
from propagate_kernels.cpu.launch import compute_into
from propagate_kernels.graph import F64, Array, Expr, constant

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
