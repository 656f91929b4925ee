"""The normal equations of a fit, summed over a series in float64 and in its order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.calls import Graph
from propagate_kernels.fitting import graphs
from propagate_kernels.graph import F64, Expr, rebuilt
from propagate_kernels.tracing import Traced, as_number

Lanes = Any
"""A number for each problem: a stand-in, or an array."""

Model = Callable[[Sequence[Lanes], Sequence[Lanes]], tuple[Lanes, Lanes, Sequence[Lanes]]]
"""From data and coefficients to the observed value, the modelled one, and its derivatives."""

_DB_PER_NEPER = 10 / np.log(10)


class Sums(NamedTuple):
    """Residuals and derivatives are in the loss's own terms: as they are, in dB, or relative."""

    values: Lanes
    """How many values are in the sums."""
    cost: Lanes
    squares: Lanes
    """The sum of the squared residuals. It is the cost, unless the loss is `gamma`."""
    size: Lanes
    """The sum of the squares of the model's values."""
    gradient: Sequence[Lanes]
    """For each coefficient, its derivatives times the residuals."""
    curvature: Sequence[Lanes]
    """The products of each two derivatives, in the order of `pairs`."""

    @classmethod
    def of(cls, rows: Sequence[Lanes], unknowns: int) -> Sums:
        values, cost, squares, size = rows[:4]
        return cls(values, cost, squares, size, rows[4 : 4 + unknowns], rows[4 + unknowns :])

    @property
    def rows(self) -> list[Lanes]:
        return [*self[:4], *self.gradient, *self.curvature]


def pairs(unknowns: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(unknowns), 2))


def count_sums(unknowns: int) -> int:
    return 4 + unknowns + len(pairs(unknowns))


def ahead(
    model: Model, loss: str, sums: Sequence[Expr], trial: Sequence[Expr], data: Sequence[Expr]
) -> Graph:
    """What is worth computing of the data once, for all trials."""
    outputs = _added(model, loss, sums, trial, data).outputs
    return Graph(graphs.invariants(outputs, [*sums, *trial]))


def with_one_more(
    model: Model,
    loss: str,
    sums: Sequence[Expr],
    trial: Sequence[Expr],
    data: Sequence[Expr],
    made_ahead: Sequence[Expr] = (),
) -> Graph:
    """The sums with the next value of the series, unless that is nodata on either side."""
    outputs = _added(model, loss, sums, trial, data).outputs
    known = dict(zip(graphs.invariants(outputs, [*sums, *trial]), made_ahead, strict=False))
    return Graph(rebuilt(outputs, known.get))


def _added(
    model: Model, loss: str, sums: Sequence[Expr], trial: Sequence[Expr], data: Sequence[Expr]
) -> Graph:
    observed, modelled, slopes = model(precise(data), precise(trial))
    if graphs.has_roots(as_number(modelled, F64)):  # sqrt(a·x) at x = 0 has the slope 0·∞, or 0
        slopes = [np.where(slope == slope, slope, 0.0) for slope in slopes]
    residual, size = observed - modelled, modelled
    if loss != "linear":
        size, inverse = _DB_PER_NEPER if loss == "db" else 1.0, 1 / modelled
        ratio = np.where((observed > 0) & (modelled > 0), observed * inverse, np.nan)
        residual = size * np.log(ratio) if loss == "db" else ratio - 1
        slopes = [slope * (size * inverse) for slope in slopes]
    is_counted = (residual == residual) & (abs(observed) < np.inf)
    count, residual, size, *slopes = (
        np.where(is_counted, x, 0.0) for x in (1.0, residual, size, *slopes)
    )
    cost: Lanes = residual, residual
    if loss == "gamma":  # its deviance, by a series where the logarithm would cancel
        series = residual * residual * (1 - residual * (2 / 3 - residual / 2))
        cost = np.where(abs(residual) < 1e-3, series, 2 * (residual - np.log(ratio))), 1.0
    products = Sums(
        (count, 1.0),
        cost,
        (residual, residual),
        (size, size),
        [(slope, residual) for slope in slopes],
        [(slopes[j], slopes[k]) for j, k in pairs(len(slopes))],
    )
    totals = zip(products.rows, sums, strict=True)
    return as_graph(precise([as_number(x, F64).fma(as_number(y, F64), s) for (x, y), s in totals]))


def precise(nodes: Sequence[Expr]) -> list[Lanes]:
    return [Traced(node.to(F64), F64) for node in nodes]


def as_graph(values: Sequence[Lanes]) -> Graph:
    return Graph(graphs.merged([as_number(value, F64) for value in values]))
