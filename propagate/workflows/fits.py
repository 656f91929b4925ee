"""What a command or a job does for a fit, and with the coefficients of an earlier one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from propagate.engine.plan import Plan
from propagate.engine.stage import Stage
from propagate.errors import PropagateError
from propagate.formats.cf.group import Group
from propagate.formats.identity import Identity
from propagate.formats.variable import Contents
from propagate.job.names import Step, as_formula
from propagate.ops.fit.covariance import Covariance
from propagate.ops.fit.fitting import quantities
from propagate.ops.fit.overall import FittedOverall
from propagate.ops.fit.stage import Fitted
from propagate.parameters import STORES, TABLES
from propagate.workflows.declarations import parameters_of
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places
from propagate.workflows.save import NumericVariable, Save, prepare_dataset, prepare_save

_MOST_DOTS = 5_000


def prepare_fit(
    plan: Plan, options: RunOptions, base: str, job: str | None, also_read: Sequence[Identity]
) -> Save:
    """The quantities become bands, variables or columns."""
    (fit,), file_format = plan.results, Places.of(options, base).targets[0].format
    assert isinstance(fit, Fitted)
    if file_format in (*STORES, *TABLES):
        stages: list[Stage] = quantities(fit)
        if isinstance(fit, FittedOverall) and file_format in (*STORES, "JSON"):
            stages.append(Covariance.of(fit))
        members = {x.label.name: NumericVariable(x, {}, np.dtype(x.precision)) for x in stages}
        save = prepare_dataset(members, Group({}, {}), options, base, job, also_read)
    elif isinstance(fit, FittedOverall):
        raise PropagateError("one set of coefficients is no map. Write .json, .csv or .nc.")
    else:
        save = prepare_save(plan, options, base, job, also_read)
    return replace(save, draw=partial(_draw, fit))


def _draw(fit: Fitted, output: str, contents: Contents) -> bytes:
    from propagate.formats import quicklook

    if isinstance(fit, FittedOverall):
        return quicklook.draw_agreement(
            *fit.sample(_MOST_DOTS), fit.observed.label.units, fit.summary
        )
    return quicklook.draw(output, contents, len(fit.coefficients))


def with_coefficients(
    values: Mapping[str, str], steps: Mapping[str, Step], lets: Mapping[str, object], others: object
) -> tuple[dict[str, Step], dict[str, object], list[str]]:
    """The steps and names with these values in place of their own, and which values they use.

    A name that is used in a formula, or is in `others`' formulas, need not have been given a value.
    """
    given = [
        *lets.values(),
        *(x for step in steps.values() for x in step.arguments.values()),
        others,
    ]
    formulas = [written.formula for value in given if (written := as_formula(value))]
    words = re.findall(r"\w+", " ".join([*formulas, *(x.formula or "" for x in steps.values())]))
    changed, used = {}, set[str]()
    for name, step in steps.items():
        operands = {x.name for x in parameters_of(step.model) if x.kind == "operand"}
        stated = {key for key, x in step.arguments.items() if x is not None}
        fixed = {key for key in stated if not as_formula(step.arguments[key])}
        own = values.keys() & (fixed | (operands - stated - {*lets, *words}))
        changed[name] = step._replace(arguments={**step.arguments, **{x: values[x] for x in own}})
        used |= own
    of_main = {key for key, x in steps[""].arguments.items() if x is not None}
    named = values.keys() & ({*lets} | ({*words} - of_main - used - steps.keys()))
    if not (used | named):
        raise PropagateError(f"the job uses none of the `coefficients`: {', '.join(values)}.")
    return (
        changed,
        {**lets, **{x: values[x] for x in named}},
        [x for x in values if x in used | named],
    )
