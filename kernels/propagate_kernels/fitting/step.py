"""One turn of the solver: judge the trial, test for convergence, and propose the next trial.

All is scaled so that the curvature has ones on its diagonal, which makes it the same in any units.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import numpy as np

from propagate_kernels.calls import Graph
from propagate_kernels.fitting.sums import Lanes, Sums, as_graph, count_sums, pairs, precise
from propagate_kernels.graph import Expr

SEARCHING = -1
CONVERGED, ON_A_BOUND, NOT_IDENTIFIABLE, NOT_CONVERGED, TOO_FEW = range(5)

_ROUNDING = 1e-10
"""Once progress slows, a step that moves the model by less than this share counts as rounding."""
_NOTHING = 1e-8
"""In a fit to zeros, a coefficient counts as at least this share of its start, so that it ends."""
_RIDGE = 1e-14
_MOST_INFLATED = 1e11
"""A variance that the other coefficients inflate more than this is no longer known."""
_FLAT = 1e-8
"""A coefficient has no effect if all of it moves the model by less than this share."""
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-3, 1e-13, 1e12
_TOWARDS_A_BOUND = 0.9
"""The share of the way that one step may go. On a bound, other coefficients may lose all effect."""

Matrix = dict[tuple[int, int], Lanes]
"""Symmetric or triangular, by its entries on and above the diagonal."""


class Rules(NamedTuple):
    bounds: tuple[tuple[float, float], ...]
    start: tuple[float, ...]
    """The user's starting values, which say what size to expect of each coefficient."""
    loss: str
    spare: int
    """How many more values than coefficients it needs."""
    tolerance: float
    """In standard errors: it has converged once the next step would be shorter."""
    most_turns: int


class State(NamedTuple):
    status: Lanes
    turns: Lanes
    damping: Lanes
    best: Sequence[Lanes]
    at_best: Sums
    trial: Sequence[Lanes]
    at_trial: Sums

    @classmethod
    def of(cls, rows: Sequence[Lanes], unknowns: int) -> State:
        half = unknowns + count_sums(unknowns)
        status, turns, damping = rows[:3]
        (best, at_best), (trial, at_trial) = (
            (part[:unknowns], Sums.of(part[unknowns:], unknowns))
            for part in (rows[3 : 3 + half], rows[3 + half :])
        )
        return cls(status, turns, damping, best, at_best, trial, at_trial)

    @property
    def rows(self) -> list[Lanes]:
        return [*self[:3], *self.best, *self.at_best.rows, *self.trial, *self.at_trial.rows]


def next_state(rules: Rules, rows: Sequence[Expr]) -> Graph:
    """A problem that has ended stays as it is. The trial's sums start again from 0."""
    unknowns = len(rules.bounds)
    old = State.of(precise(rows), unknowns)
    is_first, is_searching = old.turns == 0, old.status == SEARCHING
    is_taken = is_searching & (is_first | _is_better(old.at_trial, old.at_best))
    best = _chosen(is_taken, old.trial, old.best)
    sums = Sums.of(_chosen(is_taken, old.at_trial.rows, old.at_best.rows), unknowns)
    damping = np.maximum(old.damping * np.where(is_taken, 0.2, 5.0), _LEAST_DAMPING)
    damping = np.where(is_first, _FIRST_DAMPING, damping)

    is_held = [
        ((value <= low) & (slope <= 0)) | ((value >= high) & (slope >= 0))
        for value, slope, (low, high) in zip(best, sums.gradient, rules.bounds, strict=True)
    ]
    _, gain = _solved(sums, is_held, _RIDGE)
    is_lost = (old.turns >= rules.most_turns) | (damping > _MOST_DAMPING) | ~(gain < math.inf)
    status = np.where(is_lost, NOT_CONVERGED, SEARCHING)
    is_falling = is_taken & (sums.cost < 0.5 * old.at_best.cost)
    status = np.where(gain <= _least_gain(rules, best, sums, is_falling), CONVERGED, status)
    status = np.where(sums.values < unknowns + rules.spare, TOO_FEW, status)
    trial = _proposed(rules, best, sums, is_held, damping, is_first)
    new = State(
        np.where(is_searching, status, old.status),
        old.turns + 1,
        damping,
        best,
        sums,
        trial,
        Sums.of([0.0] * count_sums(unknowns), unknowns),
    )
    return as_graph(new.rows)


def _is_better(new: Sums, old: Sums) -> Lanes:
    """Whether a trial fits more values, or as many at no higher cost. Losing values is no gain."""
    is_usable = reduce(and_, [abs(total) < math.inf for total in (new.cost, *new.curvature)])
    is_lower = (new.values == old.values) & (new.cost <= old.cost * (1 + 1e-14))
    return is_usable & (is_lower | (new.values > old.values))


def _chosen(condition: Lanes, these: Sequence[Lanes], others: Sequence[Lanes]) -> list[Lanes]:
    return [np.where(condition, *pair) for pair in zip(these, others, strict=True)]


def _diagonal(sums: Sums) -> list[Lanes]:
    entries = zip(pairs(len(sums.gradient)), sums.curvature, strict=True)
    return [entry for (j, k), entry in entries if j == k]


def _variance(sums: Sums) -> Lanes:
    """The residuals' variance. With no value to spare it is 0, so only an exact fit converges."""
    spare = sums.values - len(sums.gradient)
    return np.where(spare > 0, sums.squares / spare, 0.0)


def _effects(best: Sequence[Lanes], sums: Sums) -> list[Lanes]:
    """For each coefficient, the squares of how far all of it moves the model."""
    return [value * value * entry for value, entry in zip(best, _diagonal(sums), strict=True)]


def _reaches(rules: Rules, best: Sequence[Lanes], share: Lanes) -> list[Lanes]:
    return [np.maximum(abs(x), share * abs(y)) for x, y in zip(best, rules.start, strict=True)]


def _least_gain(rules: Rules, best: Sequence[Lanes], sums: Sums, is_falling: Lanes) -> Lanes:
    """A step that would lower the cost by less moves no coefficient by more than the tolerance."""
    rounding = np.where(is_falling, 2.0**-52, _ROUNDING)
    share = np.where(sums.squares == sums.size, _NOTHING, 0.0)  # where only zeros are observed
    floor = rounding * rounding * sum(_effects(_reaches(rules, best, share), sums), sums.size)
    return rules.tolerance**2 * _variance(sums) + floor


def _factored(sums: Sums, is_held: Sequence[Lanes], ridge: Lanes) -> tuple[list[Lanes], Matrix]:
    """The scales, and R with RᵀR = the scaled curvature, but for the inverses on its diagonal."""
    scales = [
        np.where(held | (entry == 0), 0.0, 1 / np.sqrt(entry))
        for entry, held in zip(_diagonal(sums), is_held, strict=True)
    ]
    factor: Matrix = {}
    for (j, k), entry in zip(pairs(len(scales)), sums.curvature, strict=True):
        rest = 1 + ridge if j == k else entry * scales[j] * scales[k]
        for i in range(j):
            rest = rest - factor[i, j] * factor[i, k]
        factor[j, k] = 1 / np.sqrt(np.maximum(rest, _RIDGE)) if j == k else rest * factor[j, j]
    return scales, factor


def _forwards(factor: Matrix, right_side: Sequence[Lanes]) -> list[Lanes]:
    """Solve Rᵀx = `right_side` by forward substitution."""
    x: list[Lanes] = []
    for k, value in enumerate(right_side):
        x.append((value - sum(factor[j, k] * x[j] for j in range(k))) * factor[k, k])
    return x


def _solved(sums: Sums, is_held: Sequence[Lanes], ridge: Lanes) -> tuple[list[Lanes], Lanes]:
    """The Gauss-Newton step of the coefficients that are not held, and the cost that it gains."""
    scales, factor = _factored(sums, is_held, ridge)
    halfway = _forwards(factor, [x * y for x, y in zip(sums.gradient, scales, strict=True)])
    steps = list(halfway)
    for j in reversed(range(len(steps))):
        later = sum(factor[j, k] * steps[k] for k in range(j + 1, len(steps)))
        steps[j] = (steps[j] - later) * factor[j, j]
    return [x * y for x, y in zip(steps, scales, strict=True)], sum(x * x for x in halfway)


def _with_the_factor_solved(
    loss: str,
    best: Sequence[Lanes],
    sums: Sums,
    are_factors: Sequence[Lanes],
    steps: Sequence[Lanes],
) -> list[Lanes]:
    """The first steps, if one coefficient is a factor of the whole model and is solved for.

    The others' derivatives grow with the factor, so their steps shrink by that growth. They wait
    for a turn if they would change the growth by half, or if the factor nearly vanishes.
    """
    alone = [slope / entry for slope, entry in zip(sums.gradient, _diagonal(sums), strict=True)]

    def growth_by(moves: Sequence[Lanes]) -> Lanes:
        shares = [x / value for x, value in zip(moves, best, strict=True)]
        return 1 + sum(np.where(*pair, 0.0) for pair in zip(are_factors, shares, strict=True))

    growth_alone, growth = growth_by(alone), growth_by(steps)
    goes_together = (abs(growth / growth_alone - 1) < 0.5) & (loss != "db") & (abs(growth) > 0.1)
    together = [
        np.where(is_factor, x, x / growth) for is_factor, x in zip(are_factors, steps, strict=True)
    ]
    apart = [np.where(is_factor, x, 0.0) for is_factor, x in zip(are_factors, alone, strict=True)]
    return _chosen(goes_together, together, apart)


def _proposed(
    rules: Rules,
    best: Sequence[Lanes],
    sums: Sums,
    is_held: Sequence[Lanes],
    damping: Lanes,
    is_first: Lanes,
) -> list[Lanes]:
    """A factor of the whole model is solved for at first, and then moves by its logarithm."""
    are_factors = [
        (abs(effect - sums.size) < 1e-9 * sums.size) & ~held
        for effect, held in zip(_effects(best, sums), is_held, strict=True)
    ]
    steps, _ = _solved(sums, is_held, damping)
    scaling = _with_the_factor_solved(rules.loss, best, sums, are_factors, steps)
    steps = _chosen(is_first & reduce(or_, are_factors), scaling, steps)
    near = 1e-4 * sums.squares / sums.values
    trial = []
    for value, step, is_factor, entry, (low, high) in zip(
        best, steps, are_factors, _diagonal(sums), rules.bounds, strict=True
    ):
        by_logarithm = is_factor if rules.loss == "db" else is_factor & ~is_first
        moved = np.where(by_logarithm, value * np.exp(step / value), value + step)
        # A factor that is far too large would cancel to nothing.
        moved = np.where(is_factor & (abs(moved) < 1e-12 * abs(value)), 1e-12 * value, moved)
        for bound, limit in ((low, np.maximum), (high, np.minimum)):
            if math.isfinite(bound):
                room = bound - value
                is_near = room * room * entry <= near
                moved = limit(moved, np.where(is_near, bound, value + _TOWARDS_A_BOUND * room))
        trial.append(moved)
    return trial


def outcome(rules: Rules, rows: Sequence[Expr]) -> Graph:
    """The coefficients, their standard errors, the RMSE, the count, the status and the cost."""
    unknowns = len(rules.bounds)
    status, _, _, best, sums, _, _ = State.of(precise(rows), unknowns)
    scales, factor = _factored(sums, [np.False_] * unknowns, _RIDGE)
    inflations = [sum(x * x for x in _forwards(factor, unit)) for unit in np.eye(unknowns).tolist()]
    reaches = _reaches(rules, best, 1)
    is_unknown = [
        (entry == 0)
        | (inflation > _MOST_INFLATED)
        | ((reach > 0) & (effect < _FLAT**2 * sums.size))
        for entry, inflation, reach, effect in zip(
            _diagonal(sums), inflations, reaches, _effects(reaches, sums), strict=True
        )
    ]
    on_a_bound = [
        (x <= low) | (x >= high) for x, (low, high) in zip(best, rules.bounds, strict=True)
    ]
    ending = np.where(reduce(or_, on_a_bound), ON_A_BOUND, CONVERGED)
    ending = np.where(reduce(or_, is_unknown), NOT_IDENTIFIABLE, ending)
    status = np.where(status == CONVERGED, ending, status)
    variance = np.where(sums.values > unknowns, _variance(sums), math.nan)
    errors = [np.sqrt(variance * x) * scale for x, scale in zip(inflations, scales, strict=True)]
    numbers = *best, *errors, np.sqrt(sums.squares / sums.values), sums.cost
    *shown, cost = (np.where(status <= ON_A_BOUND, x, math.nan) for x in numbers)
    return as_graph([*shown, sums.values, status, cost])
