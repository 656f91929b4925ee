"""The reference's test of a fit: is it stationary, with this count, RMSE and errors?

It does not search. What passes is given back as it is, and what fails as the reference finds it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from propagate.numerics.arrays import Array

_STATIONARY = 0.05
"""In standard errors, the longest Gauss-Newton step that may be left."""
_NUDGE = 1e-6
"""The share of a coefficient by which it is moved, to take differences."""
_NOTHING = 1e-8
"""The share of its start that a coefficient counts for in rounding, in a fit to zeros."""
_ON_A_BOUND, _NOT_CONVERGED, _TOO_FEW = 1, 3, 4


class Equations(NamedTuple):
    """Each has the pixels along its first axis."""

    values: Array
    squares: Array
    size: Array
    gradient: Array
    curvature: Array


def _slopes(function: Any, data: Sequence[Array], at: Array, scales: Array) -> list[Array]:
    """The function's own derivatives, held between the differences on either side of each value."""
    _, middle, claimed = function(data, list(at))
    slopes = []
    for moved, (slope, scale) in enumerate(zip(claimed, scales, strict=True)):
        slope = np.where(np.isnan(slope), 0, slope)
        # A date or a position is large, and yet a little of it changes the whole model.
        reach = np.sqrt(np.nansum(middle**2, 0) / np.nansum(slope**2 + 0 * middle, 0))
        scale = np.fmax(np.fmin(scale, 10 * reach), 1e-6 * scale)
        nudge, sides = _NUDGE * np.where(scale > 0, scale, 1e-3), []
        for sign in (-1, 1):
            beside = list(at)
            beside[moved] = at[moved] + sign * nudge
            sides.append((function.modelled(data, beside) - middle) / (beside[moved] - at[moved]))
        low, high = np.minimum(*sides), np.maximum(*sides)
        slack = 1e-12 * abs(middle) / nudge + 1e-6 * abs(high)
        is_at_an_edge = np.isnan(low)  # of where the model has a value
        held = np.clip(slope, low - slack, high + slack)
        slopes.append(np.where(is_at_an_edge, slope, held))
    return slopes


def equations(
    function: Any, loss: str, data: Sequence[Array], at: Array, start: Sequence[float]
) -> Equations:
    """`at` has a row for each coefficient."""
    observed, modelled = function.observed(data), function.modelled(data, list(at))
    counts, weight = np.isfinite(observed) & ~np.isnan(modelled), np.ones(())
    residual = observed - modelled
    if loss != "linear":
        counts = counts & (observed > 0) & (modelled > 0)
        weight = 1 / modelled * (10 / np.log(10) if loss == "db" else 1)
        residual = 10 * np.log10(observed / modelled) if loss == "db" else residual / modelled
    scales = np.maximum(abs(at), 1e-3 * np.abs(start)[:, None])
    slopes = [slope * weight for slope in _slopes(function, data, at, scales)]
    counts = np.broadcast_to(counts, (len(counts), max(x.shape[1] for x in (at, *data))))
    residual, size, *slopes = (
        np.where(counts, x, 0) for x in (residual, modelled * weight, *slopes)
    )
    jacobian = np.array(slopes)
    at_zero = np.einsum("j,jnp->p", np.square(_NOTHING * np.array(start)), jacobian**2)
    return Equations(
        counts.sum(0),
        (residual**2).sum(0),
        (size**2).sum(0) + np.where((counts & (observed != 0)).any(0), 0, at_zero),
        np.einsum("jnp,np->pj", jacobian, residual),
        np.einsum("jnp,knp->pjk", jacobian, jacobian),
    )


def inverse(curvature: Array) -> Array:
    """Of matrices whose rows may be in any units. A row of zeros stays so."""
    diagonal = np.diagonal(curvature, axis1=-2, axis2=-1)
    scales = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    outer = scales[..., None] * scales[..., None, :]
    identity = np.eye(curvature.shape[-1])
    scaled = np.where(identity > 0, 1 + 1e-14, np.nan_to_num(curvature * outer))
    return np.asarray(np.linalg.inv(scaled) * outer)


def judged(
    claimed: Array,
    sums: Equations,
    bounds: Sequence[tuple[float, float]],
    spare: int,
    rounding: float,
    covariance: Callable[[Array], Array] = lambda usual: usual,
) -> Array:
    """`claimed` has a row for each quantity. `sums` are at its coefficients, or else at the start.

    Data and model may be off by the share `rounding` of themselves.
    """
    m, (lows, highs) = len(bounds), np.transpose(bounds)
    at, errors, (rmse, count, status) = claimed[:m].T, claimed[m : 2 * m].T, claimed[2 * m :]
    is_free = ~(((at <= lows) & (sums.gradient <= 0)) | ((at >= highs) & (sums.gradient >= 0)))
    of_free = inverse(sums.curvature * is_free[:, None] * is_free[..., None])
    step, of_all = np.einsum("pjk,pk->pj", of_free, sums.gradient), inverse(sums.curvature)
    variance = np.where(sums.values > m, sums.squares / (sums.values - m), np.nan)
    usual = variance[:, None, None] * of_all
    exact_errors, usual_errors = (
        np.sqrt(np.einsum("pjj->pj", x)) for x in (covariance(usual), usual)
    )
    noise = rounding * np.sqrt(sums.size + np.einsum("pj,pjj->p", at**2, sums.curvature))
    floor = noise[:, None] * np.sqrt(np.einsum("pjj->pj", of_all))

    is_still = abs(step) <= _STATIONARY * np.nan_to_num(usual_errors) + floor
    is_alike = abs(errors - exact_errors) <= 0.01 * exact_errors + floor
    exact_rmse = np.sqrt(sums.squares / sums.values)
    is_close = abs(rmse - exact_rmse) <= 1e-6 * exact_rmse + noise / np.sqrt(sums.values)
    judged_rows = [
        *np.where(is_still & (at >= lows) & (at <= highs), at, np.clip(at + step, lows, highs)).T,
        *np.where(is_alike, errors, exact_errors).T,
        np.where(is_close, rmse, exact_rmse),
        sums.values,
        ((at <= lows) | (at >= highs)).any(1),
    ]
    # Of a search that was given up, only whether it had enough values can be known.
    is_refuted = (status == _TOO_FEW) & (sums.values >= m + spare)
    nothing = [np.full(len(at), np.nan)] * (2 * m + 1)
    given_up = [*nothing, count, np.where(is_refuted, _NOT_CONVERGED, status)]
    return np.where(status <= _ON_A_BOUND, judged_rows, given_up)
