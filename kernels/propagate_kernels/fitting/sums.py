"""The normal equations of a fit, summed over a series in float64 and in its order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.calls import Graph
from propagate_kernels.graph import F64, Expr, constant
from propagate_kernels.tracing import Traced, as_number

Lanes = Any
"""A number for each problem: a stand-in, or an array."""

Model = Callable[[Sequence[Lanes], Sequence[Lanes]], tuple[Lanes, Lanes, Sequence[Lanes]]]
"""From data and coefficients to the observed value, the modelled one, and its derivatives."""

_DB_PER_NEPER = 10 / np.log(10)


class Sums(NamedTuple):
    """Residuals and derivatives are in the loss's own terms: as they are, in dB, or relative."""

    values: Lanes
    """How many count."""
    cost: Lanes
    squares: Lanes
    """Of the residuals. They are the cost, unless the loss is `gamma`."""
    size: Lanes
    """The squares of the model's values."""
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


def with_one_more(
    model: Model, loss: str, sums: Sequence[Expr], trial: Sequence[Expr], data: Sequence[Expr]
) -> Graph:
    """The sums with the next value of the series, unless that is nodata on either side."""
    observed, modelled, slopes = model(precise(data), precise(trial))
    residual, size = observed - modelled, modelled
    if loss != "linear":
        size, inverse = _DB_PER_NEPER if loss == "db" else 1.0, 1 / modelled
        ratio = np.where((observed > 0) & (modelled > 0), observed * inverse, np.nan)
        residual = size * np.log(ratio) if loss == "db" else ratio - 1
        slopes = [slope * (size * inverse) for slope in slopes]
    cost = square = residual * residual
    if loss == "gamma":  # its deviance, by a series where the logarithm would cancel
        series = square * (1 - residual * (2 / 3 - residual / 2))
        cost = np.where(abs(residual) < 1e-3, series, 2 * (residual - np.log(ratio)))
    terms = Sums(
        1.0,
        cost,
        square,
        size * size,
        [slope * residual for slope in slopes],
        [slopes[j] * slopes[k] for j, k in pairs(len(slopes))],
    )
    counts = (residual == residual) & (abs(observed) < np.inf)
    totals = zip(precise(sums), terms.rows, strict=True)
    return as_graph([np.where(counts, total + term, total) for total, term in totals])


def precise(nodes: Sequence[Expr]) -> list[Lanes]:
    return [Traced(node, F64) for node in nodes]


def as_graph(values: Sequence[Lanes]) -> Graph:
    """With plain numbers compiled in, so that a model and its derivatives share their steps."""
    done: dict[Expr, Expr] = {}
    outputs = [as_number(value, F64) for value in values]
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if waiting := [arg for arg in node.args if arg not in done]:
            pending += [node, *waiting]
        elif node not in done:
            done[node] = _simplified(node, tuple(done[arg] for arg in node.args))
    return Graph([done[node] for node in outputs])


_ONE = constant(1, F64).payload


def _simplified(node: Expr, args: tuple[Expr, ...]) -> Expr:
    if isinstance(node.payload, np.ndarray):
        return constant(node.payload.item(), node.dtype)
    for one, other in (args, args[::-1]) if node.op == "mul" else ():
        if one.op == "constant" and one.payload == _ONE:
            return other
    return Expr(node.op, node.dtype, args) if args else node
