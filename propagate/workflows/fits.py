"""How a command or a job saves a fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from propagate.engine.plan import Plan
from propagate.errors import PropagateError
from propagate.formats.cf.group import Group
from propagate.formats.identity import Identity
from propagate.formats.variable import Contents
from propagate.ops.fit.covariance import Covariance
from propagate.ops.fit.fitting import quantities
from propagate.ops.fit.overall import FittedOverall
from propagate.ops.fit.stage import Fitted
from propagate.parameters import STORES, TABLES
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places
from propagate.workflows.save import NumericVariable, Save, prepare_dataset, prepare_save

_MOST_DOTS = 5_000


def prepare_fit(
    plan: Plan, options: RunOptions, base: str, job: str | None, also_read: Sequence[Identity]
) -> Save:
    """The quantities become bands, variables or columns."""
    (fit,), target = plan.results, Places.of(options, base).targets[0]
    assert isinstance(fit, Fitted)
    file_format, stages = target.format, quantities(fit)
    if options.name or not target.dtype.startswith("float"):
        raise PropagateError(
            "each quantity of a fit has its own name and range, so it takes no `name`, and as "
            "`dtype` only float32 or float64."
        )
    if file_format in (*STORES, *TABLES):
        if isinstance(fit, FittedOverall) and file_format in (*STORES, "JSON"):
            stages.append(Covariance.of(fit))
        members = {x.label.name: NumericVariable(x, {}, np.dtype(x.precision)) for x in stages}
        save = prepare_dataset(members, Group({}, {}), options, base, job, also_read)
    elif isinstance(fit, FittedOverall):
        raise PropagateError("one set of coefficients is no map. Write .json, .csv or .nc.")
    else:
        save = prepare_save(plan, options, base, job, also_read)
        (contents,), units = save.contents, tuple(stage.label.units for stage in stages)
        bands = replace(contents.variables[0], band_units=units)
        save = replace(save, contents=(replace(contents, variables=(bands,)),))
    return replace(save, draw=partial(_draw, fit))


def _draw(fit: Fitted, output: str, contents: Contents) -> bytes:
    from propagate.formats import quicklook

    if isinstance(fit, FittedOverall):
        return quicklook.draw_agreement(
            *fit.sample(_MOST_DOTS), fit.observed.label.units, fit.summary
        )
    return quicklook.draw(output, contents, len(fit.coefficients))
