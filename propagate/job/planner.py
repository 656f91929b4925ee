"""Check a call of a model, and make its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from propagate.conventions.spec import NO_KEYS
from propagate.engine.plan import Plan
from propagate.engine.stage import MAX_DEPTH, Input, Stage, stages_of, with_precision
from propagate.errors import GridError, PropagateError, unknown
from propagate.job.names import NO_NAMES, Names
from propagate.job.scope import Scope
from propagate.ops.dates import on_dates_of
from propagate.ops.declaration import Model
from propagate.ops.formula.apply import apply_model
from propagate.ops.formula.stage import FormulaStage
from propagate.ops.mask import mask_name, masked
from propagate.ops.opening import Opening, TargetGrid
from propagate.parameters import BACKENDS, Precision
from propagate.raster.dates import time_axis
from propagate.raster.pairing import map_dims

if TYPE_CHECKING:
    from propagate.ops.area.cut import Area
    from propagate.ops.fit.fitting import Fit
    from propagate.ops.reduce.reduction import Reduction


class Extras(NamedTuple):
    """What a command or a job asks for around its model."""

    operand_masks: Mapping[str, Sequence[object]] = {}
    result_masks: Sequence[object] = ()
    area: Area | None = None
    """If there is a target grid, that has been cut to the area already."""
    reduction: Reduction | None = None
    fit: Fit | None = None
    correlations: Mapping[tuple[str, str], float] = {}
    """The correlation between the errors of each pair of operands that have sigmas."""


NO_EXTRAS = Extras()


def make_plan(
    model: Model,
    arguments: Mapping[str, object],
    backend: str = "auto",
    opening: Opening | None = None,
    *,
    names: Names = NO_NAMES,
    sigmas: Mapping[str, object] | None = None,
    extras: Extras = NO_EXTRAS,
) -> Plan:
    """The plan of one call. Files are opened, but no pixel is read.

    With `sigmas`, the standard deviation is one more result.
    """
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    opening = replace(opening or Opening(), backend=backend)
    try:
        return _plan(model, arguments, opening, names, sigmas, extras)
    except GridError:
        if opening.like or not opening.narrows_patterns:
            raise
    # The files of the dates that are needed may cover less ground than all of a pattern's.
    return _plan(model, arguments, replace(opening, narrows_patterns=False), names, sigmas, extras)


def _plan(
    model: Model,
    arguments: Mapping[str, object],
    opening: Opening,
    names: Names,
    sigmas: Mapping[str, object] | None,
    extras: Extras,
) -> Plan:
    operands, options = model.bind(arguments)
    observed = {"observed": extras.fit.observed} if extras.fit else {}  # others match its dates
    scope = Scope(observed | operands, names, opening, masks=extras.operand_masks)
    results = apply_model(model, {name: scope.operand(name) for name in operands}, options, opening)
    if extras.fit is not None:
        fit = _fit(only_result(results), extras.fit, scope, names, extras, opening)
        scope.require_all_used()
        return checked_plan([fit], opening.dtype)
    if not operands and (grid := results[0].frame.grid):
        # A model with no operands has made a grid of its own, which its masks must go on.
        like = TargetGrid(grid, results[0].frame.spatial)
        scope = Scope({}, names, replace(opening, like=like), masks=extras.operand_masks)
    reduction = extras.reduction
    if sigmas is not None and reduction is None:
        results += (_uncertainty(only_result(results), sigmas, scope, names, extras),)
    results = _masked_and_cut(results, scope, extras, opening)
    if reduction is not None:
        from propagate.ops.reduce.reduction import reduced

        if reduction.has_user_weights:
            weights = scope.resolve(reduction.weights)
            if isinstance(weights, Stage) and map_dims(weights.frame):
                weights = _within_area(weights, extras, opening)
            reduction = reduction._replace(weights=weights)
        (result,) = results
        results = statistics = reduced(result, reduction)
        linear = [result for result in statistics if result.terms.statistic.is_linear]
        for result in (linear or statistics) if sigmas is not None else ():
            results += (_uncertainty(result, sigmas or {}, scope, names, extras),)
    scope.require_all_used()
    return checked_plan(results, opening.dtype)


def _masked_and_cut(
    results: tuple[Stage, ...], scope: Scope, extras: Extras, opening: Opening
) -> tuple[Stage, ...]:
    for number, value in enumerate(extras.result_masks):
        name = mask_name(number)
        mask = scope.result_mask(value, name, time_axis(results[0].frame))
        if isinstance(mask, Stage):
            mask = on_dates_of(mask, results[0].frame, NO_KEYS, name)
        results = tuple(masked(result, mask, name) for result in results)
    return tuple(_within_area(result, extras, opening) for result in results)


def _fit(
    result: Stage, fit: Fit, scope: Scope, names: Names, extras: Extras, opening: Opening
) -> Stage:
    """Fit the result to the observations. Its masks go on those, since a pair needs both."""
    from propagate.ops.fit.fitting import fitted, require_kernel
    from propagate.ops.sensitivity.varied import full_name_of

    require_kernel(opening.backend)
    if isinstance(observed := scope.operand("observed"), Stage):
        (observed,) = _masked_and_cut((observed,), scope, extras, opening)
    free_names = [name for name in fit.free if name in names.defined]
    operands = {name: full_name_of(scope.named(name, name), name, result) for name in free_names}
    result = _within_area(result, extras, opening) if map_dims(result.frame) else result
    return fitted(result, observed, fit._replace(operands=operands))


def _uncertainty(
    result: Stage, sigmas: Mapping[str, object], scope: Scope, names: Names, extras: Extras
) -> Stage:
    """The result's standard deviation. A sigma may be for an operand, or for one of the `names`."""
    from propagate.ops.sensitivity.stages import uncertainty_of
    from propagate.ops.sensitivity.varied import full_name_of

    resolved = resolve_sigmas(sigmas, scope)
    # A name that only stands for an operand, as in `path = "=height"`, is that operand.
    typed_as: dict[str, str] = {}
    for name in resolved:
        full = (
            full_name_of(scope.named(name, name), name, result) if name in names.defined else name
        )
        if typed_as.setdefault(full, name) != name:
            raise PropagateError(
                f"{typed_as[full]} and {name} are one quantity. Give it one sigma."
            )
    by_full_name = {full: resolved[name] for full, name in typed_as.items()}
    return uncertainty_of(
        result, by_full_name, correlation_matrix(extras.correlations, list(resolved))
    )


def correlation_matrix(
    correlations: Mapping[tuple[str, str], float], names: Sequence[str]
) -> list[list[float]]:
    """The matrix of the correlations between these operands. Empty if there are none."""
    rows = [[correlations.get((a, b), float(a == b)) for b in names] for a in names]
    return rows if correlations else []


def _within_area(stage: Stage, extras: Extras, opening: Opening) -> Stage:
    if extras.area is None:
        return stage
    from propagate.ops.area.cut import within_area

    return within_area(stage, extras.area, is_cut_already=opening.like is not None)


def resolve_sigmas(sigmas: Mapping[str, object], scope: Scope) -> dict[str, Input]:
    from propagate.ops.sensitivity.stages import sigma_name

    if not isinstance(sigmas, Mapping):
        raise PropagateError(
            f'give the sigmas by operand, as in {{"path": "2 m"}}, not {sigmas!r}.'
        )
    resolved = {}
    for name, value in sigmas.items():
        try:
            resolved[name] = scope.resolve(value)
        except PropagateError as error:
            raise PropagateError(f"{sigma_name(name)}: {error}") from error
    return resolved


def only_result(results: Sequence[Stage]) -> Stage:
    if len(results) > 1:
        raise PropagateError("gradients and uncertainties are for formulas with one result.")
    return results[0]


def checked_plan(results: Sequence[Stage], dtype: Precision | None = None) -> Plan:
    if results[-1].depth > 2 * MAX_DEPTH:
        raise PropagateError("the chain is too long. Save a step of it, and go on from there.")
    plan = Plan.of(with_precision(results, dtype))
    if plan.backend != "reference" and plan.is_deferred:  # any other is traced at once
        for _, stage in stages_of(plan.results, computed_only=True):
            if isinstance(stage, FormulaStage):
                stage.require_traceable()
    return plan
