"""Put the coefficients of an earlier fit into a job. Each must stand for one quantity of it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from propagate.conventions.spec import parse_constant
from propagate.errors import PropagateError
from propagate.formats.table.coefficients import Coefficients
from propagate.job.names import Step, as_formula
from propagate.units import find
from propagate.workflows.declarations import parameters_of


class WithCoefficients(NamedTuple):
    steps: dict[str, Step]
    """The main one is called ""."""
    lets: dict[str, object]
    used: dict[str, str]
    """For each coefficient that the job has, its name there, as `sigma` would take it."""


def with_coefficients(
    fit: Coefficients, steps: Mapping[str, Step], lets: Mapping[str, object], others: object
) -> WithCoefficients:
    """`others` is any further operand, whose formula may use them too."""
    job, values = WithCoefficients(dict(steps), dict(lets), {}), fit.values
    names = {*lets, *_undefined_in_formulas(steps, [*lets.values(), others])}
    for name, value in values.items():
        if name in names:
            job.lets[name], job.used[name] = value, name
        elif places := _operands_meant_by(name, steps):
            for label, operand in places:
                job.steps[label] = _with_value(job.steps[label], operand, value)
                job.used[name] = name if name == operand else f"{label}.{operand}"
        else:
            _refuse_if_nested(
                name, {*names, *steps, *(x for y in steps.values() for x in _given(y))}
            )
    for name, fitted_at in fit.reference_temperatures.items():
        for label, step in job.steps.items():
            formula = as_formula(step.arguments.get("prefactor"))
            is_replaced = job.used.get(name) in ("prefactor", f"{label}.prefactor")
            is_named = formula and name in re.findall(r"\w+", formula.formula)
            if step.model == "boltzmann" and (is_replaced or is_named):
                job.steps[label] = _at_reference(step, fitted_at)
    if not job.used:
        raise PropagateError(f"the job uses none of the `coefficients`: {', '.join(values)}.")
    return job


def _with_value(step: Step, operand: str, value: str) -> Step:
    """`calc` takes no units. Whoever gave it a plain number there has allowed for the unit."""
    value = value.split()[0] if step.formula else value
    return step._replace(arguments={**step.arguments, operand: value})


def _at_reference(step: Step, fitted_at: str) -> Step:
    """A prefactor is the rate at its reference temperature, and so holds only with that."""
    given = str(_given(step).get("reference_temperature", fitted_at))
    if given != fitted_at and not math.isclose(_kelvins(given), _kelvins(fitted_at)):
        how = "with no reference" if fitted_at == "none" else f"as the rate at {fitted_at}"
        raise PropagateError(
            f"the prefactor was fitted {how}, and not at {given}. Leave out "
            "`reference_temperature`, and that of the fit is used."
        )
    return step if fitted_at == "none" else _with_value(step, "reference_temperature", fitted_at)


def _kelvins(text: str) -> float:
    """NaN if it is not one temperature."""
    constant = parse_constant(text)
    unit = constant and constant.is_scalar and find(constant.units or "", "temperature")
    return constant.number * unit.factor + unit.offset if constant and unit else math.nan


def _given(step: Step) -> dict[str, object]:
    return {name: value for name, value in step.arguments.items() if value is not None}


def _undefined_in_formulas(steps: Mapping[str, Step], others: list[object]) -> set[str]:
    """The words that are no step and no other operand. In `kappa = "=kappa"`, kappa is one."""

    def words_in(formula: str | None) -> set[str]:
        return set(re.findall(r"\w+", formula or ""))

    of_main = {name for name, x in _given(steps[""]).items() if as_formula(x) != (name, [])}
    formulas = (written.formula for value in others if (written := as_formula(value)))
    words = words_in(" ".join(formulas))
    for step in steps.values():
        given = _given(step)
        words |= words_in(step.formula) - given.keys()
        for name, value in given.items():
            if written := as_formula(value):
                words |= words_in(written.formula) - (given.keys() - {name})
    return words - steps.keys() - of_main


def _operands_meant_by(name: str, steps: Mapping[str, Step]) -> list[tuple[str, str]]:
    """By step and keyword. A fit gives what was freed as `canopy.kappa` the name `canopy_kappa`."""
    numbers, left_out = {}, []
    for label, step in steps.items():
        given = _given(step)
        operands = {x.name for x in parameters_of(step.model) if x.kind == "operand"} | {*given}
        for operand in (x for x in operands if name in (x, f"{label}_{x}")):
            if operand not in given:
                left_out.append((label, operand))
            elif not as_formula(given[operand]):
                numbers[label, operand] = str(given[operand])
    if len(set(numbers.values())) > 1:
        raise PropagateError(
            f"the coefficient {name} could replace several numbers of this job: "
            f"{', '.join(numbers.values())}. Write the one that it is as '={name}'."
        )
    return list(numbers) or left_out


def _refuse_if_nested(name: str, known: set[str]) -> None:
    """Refuse to pass over a name like `soil_kappa`, whose two parts the job does have."""
    if any(name == f"{outer}_{inner}" for outer in known for inner in known):
        raise PropagateError(
            f"nothing says which number of this job the coefficient {name} is. Write it as "
            f"'={name}', or as {name} within a formula."
        )
