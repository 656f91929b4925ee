"""`propagate.gradient` and `propagate.uncertainty`."""

from collections.abc import Mapping
from typing import Any

from propagate.api.call import plan_call
from propagate.api.results import model_result, result_of
from propagate.conventions.spec import Constant
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage
from propagate.errors import PropagateError, warn
from propagate.job.names import NO_NAMES
from propagate.job.planner import checked_plan, correlation_matrix, only_result, resolve_sigmas
from propagate.job.scope import Scope
from propagate.numerics.arrays import is_dataset
from propagate.ops.declaration import Operand, model_of
from propagate.ops.opening import Opening
from propagate.ops.sensitivity.stages import gradient_of, uncertainty_of
from propagate.ops.sensitivity.varied import find_varied, operands_in
from propagate.units import is_same


def gradient(model: Operand, operand: str, /, **arguments: Operand) -> Any:
    """The derivative by one operand, per unit of that operand as it was given.

    As in `gradient(t, "path")`, or `gradient(transmittance, "path", kappa=0.05, path=height)`.

    Parameters
    ----------
    model
        A lazy result, or a model.
    operand
        The name of an operand anywhere in the chain. One that has layers moves in all together.
    **arguments
        For a model: its operands and options.
    """
    result = _subject(model, arguments)
    return _result_with_new_warnings(gradient_of(result, operand), result)


def uncertainty(model: Operand, sigmas: Mapping[str, Operand], /, **arguments: Operand) -> Any:
    """The first-order standard deviation, for independent errors in some operands.

    As in `uncertainty(t, {"path": "2 m"})`. An operand's error is shared by all its layers, and by
    all the steps and cells of a mean, a sum or an integral: they are too high or too low together.

    Parameters
    ----------
    model
        A lazy result, or a model.
    sigmas
        By operand, its standard deviation: a number, a file or an array. With no unit that is in
        its operand's, and in °C it takes no offset. Or the Dataset of a fit over all values,
        for the covariance of its coefficients, whose fitted values the chain must have.
    **arguments
        For a model: its operands and options.
    """
    if callable(model) and not is_dataset(sigmas):
        plan = plan_call(model_of(model), arguments, sigmas=sigmas or {})
        return result_of(Plan.of(plan.results[-1:]))
    result = _subject(model, arguments)
    operands = {use.short_name: use.operand for use in reversed(list(operands_in(result)))}
    scope = Scope(operands, NO_NAMES, Opening(backend=result.backend or "auto"))
    correlations: list[list[float]] = []
    if is_dataset(sigmas):
        sigmas, correlations = _errors_of_a_fit(sigmas, result)
    sigma = uncertainty_of(result, resolve_sigmas(sigmas or {}, scope), correlations)
    return _result_with_new_warnings(sigma, result)


def _errors_of_a_fit(fit: Any, result: Stage) -> tuple[dict[str, float], list[list[float]]]:
    """Of the coefficients that the result has, which must be the fitted ones; and their matrix."""
    from propagate.formats.table.coefficients import Coefficients

    if "covariance" not in fit:
        raise PropagateError('a Dataset of sigmas must be that of a fit with over="all".')
    fit, paths = fit.compute(), [use.name.split(".") for use in operands_in(result)]
    endings = {"_".join(x[k:]): ".".join(x[k:]) for x in paths for k in range(len(x))}
    _, errors, correlations, _ = Coefficients.of({}, fit["covariance"].to_pandas().to_dict())
    used = [name for name in errors if name in endings]
    for name in used:
        given = find_varied(result, endings[name]).operand
        value, unit = float(fit[name]), fit[name].attrs.get("units")
        room = max(errors[name], 1e-3 * abs(value))  # it may have been typed with fewer digits
        if not (
            isinstance(given, Constant)
            and given.is_scalar
            and abs(given.number - value) <= room
            and (None in (given.units, unit) or is_same(given.units or "", unit))
        ):
            fitted = Constant(value, unit)
            raise PropagateError(
                f"the errors are those of {name} = {fitted}, and the result has another. Call the "
                f'model again, with {name}="{fitted}".'
            )
    return {endings[name]: errors[name] for name in used}, correlation_matrix(correlations, used)


def _result_with_new_warnings(derived: Stage, subject: Stage) -> Any:
    plan, already_shown = checked_plan([derived]), Plan.of([subject]).warnings
    warn(text for text in plan.warnings if text not in already_shown)
    return result_of(plan)


def _subject(model: Operand, arguments: Mapping[str, Operand]) -> Stage:
    if callable(model):
        return only_result(plan_call(model_of(model), arguments).results)
    result = model_result(model)
    if result is None:
        raise PropagateError(
            "expected a model with its operands, or a model's result that has not been changed "
            f"since, not this {type(model).__name__}."
        )
    if arguments:
        raise PropagateError(f"a result has its operands already, and takes no {min(arguments)}.")
    return result
