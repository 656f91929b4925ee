"""`propagate.reduce`."""

from __future__ import annotations

from typing import Any

from propagate.api.call import warn_of_what_is_new
from propagate.api.results import result_of
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage
from propagate.errors import PropagateError
from propagate.ops.declaration import Operand
from propagate.ops.opening import Opening
from propagate.ops.preparation import resolve
from propagate.ops.reduce.stage import Reduction, reduced


def reduce(
    result: Operand,
    statistic: str,
    *,
    over: str | int | None = None,
    by: str | None = None,
    min_count: int = 1,
) -> Any:
    """A statistic along a dimension, which streams, and stays in the verified chain.

    Sums are kept in float64, in a fixed order. Nodata is skipped.

    Parameters
    ----------
    result
        A model's result, or any operand with pixels.
    statistic
        mean, sum, min, max, count, or std, which is the population's.
    over
        A dimension, or the number of an axis. By default it is time, or else the bands.
    by
        year, month or day, for one map each. It is dated by where its period begins. A period
        with no date in it gets none.
    min_count
        Fewer values than this give nodata.
    """
    stage = resolve(result, Opening())
    if not isinstance(stage, Stage):
        raise PropagateError(f"reduce takes an array or a file, not {result!r:.60}.")
    plan = Plan.of([reduced(stage, Reduction(statistic, over, by, min_count))])
    warn_of_what_is_new(plan, [result])
    return result_of(plan)
