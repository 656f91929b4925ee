"""Put the coefficients of an earlier fit into a job. Each must stand for one quantity of it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from propagate.errors import PropagateError
from propagate.job.names import Step, as_formula
from propagate.workflows.declarations import parameters_of


class WithCoefficients(NamedTuple):
    steps: dict[str, Step]
    """The main one is called ""."""
    lets: dict[str, object]
    used: dict[str, str]
    """For each coefficient that the job has, its name there, as `sigma` would take it."""


def with_coefficients(
    values: Mapping[str, str], steps: Mapping[str, Step], lets: Mapping[str, object], others: object
) -> WithCoefficients:
    """`others` is any further operand, whose formula may use them too."""
    job = WithCoefficients(dict(steps), dict(lets), {})
    names = {*lets, *_undefined_in_formulas(steps, [*lets.values(), others])}
    for name, value in values.items():
        if name in names:
            job.lets[name], job.used[name] = value, name
        elif places := _operands_meant_by(name, steps):
            for step, operand in places:
                arguments = {**job.steps[step].arguments, operand: value}
                job.steps[step] = job.steps[step]._replace(arguments=arguments)
                job.used[name] = name if name == operand else f"{step}.{operand}"
        else:
            _refuse_if_nested(
                name, {*names, *steps, *(x for y in steps.values() for x in _given(y))}
            )
    if not job.used:
        raise PropagateError(f"the job uses none of the `coefficients`: {', '.join(values)}.")
    return job


def _given(step: Step) -> dict[str, object]:
    return {name: value for name, value in step.arguments.items() if value is not None}


def _undefined_in_formulas(steps: Mapping[str, Step], others: list[object]) -> set[str]:
    """The words that are no step, and no operand of the main step or of the formula's own."""
    words = set[str]()
    for step in steps.values():
        values = [*_given(step).values(), *(others if step is steps[""] else ())]
        formulas = [written.formula for value in values if (written := as_formula(value))]
        words |= set(re.findall(r"\w+", " ".join([step.formula or "", *formulas]))) - {
            *_given(step)
        }
    return words - steps.keys() - _given(steps[""]).keys()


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
    """A coefficient that the job does not have is passed over, and this one may be none such."""
    if any(name == f"{outer}_{inner}" for outer in known for inner in known):
        raise PropagateError(
            f"nothing says which number of this job the coefficient {name} is. Write it as "
            f"'={name}', or as {name} within a formula."
        )
