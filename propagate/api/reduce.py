"""`propagate.reduce`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from propagate.api.call import warn_of_what_is_new
from propagate.api.results import result_of
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage, with_precision
from propagate.errors import PropagateError
from propagate.formats.zones import Zones
from propagate.numerics.arrays import is_labelled, precision_named
from propagate.ops.declaration import Operand
from propagate.ops.opening import Opening
from propagate.ops.preparation import resolve
from propagate.ops.reduce.reduction import Reduction, reduced
from propagate.parameters import Precision


def reduce(
    result: Operand,
    statistic: str | Sequence[str],
    *,
    over: str | int | Sequence[str | int] | None = None,
    by: str | None = None,
    min_count: int = 1,
    weights: Operand = None,
    per: str | None = None,
    zones: object = None,
    dtype: Precision | None = None,
) -> Any:
    """A statistic along some dimensions, which streams, and stays in the verified chain.

    Sums are kept in float64, in a fixed order. Nodata is skipped.

    Parameters
    ----------
    result
        A model's result, or any operand with pixels.
    statistic
        mean, sum, min, max, count, std, which is the population's, integral, median, or a
        percentile such as p95. Several, as a list or as "mean,std", give a Dataset.
    over
        A dimension, the number of an axis, "space", or a tuple of those. By default it is time, or
        else the bands.
    by
        year, season, month, dekad, week or day, for one map each. It is dated by where its period
        begins, and a period with no date in it gets none. Or a climatology: time.season,
        time.month, time.dayofyear or time.hour.
    min_count
        Fewer values than this give nodata.
    weights
        Of mean and std: "none", or any operand. By default a step weighs as much as it lasts, if
        it has bounds, and a cell as much as its area.
    per
        An integral's unit of time: s, which is the default, hour, day or year.
    zones
        Polygons to reduce within, along a new dimension `zone`: a file with any `id=` and `layer=`,
        or a GeoDataFrame, whose index gives the ids. A pixel counts by its share within each.
    dtype
        float32 or float64. By default float64 if `result` is a float64 array, and no opened file.
    """
    opening = Opening(dtype=precision_named(dtype))
    stage = resolve(result, opening)
    if not isinstance(stage, Stage):
        raise PropagateError(f"reduce takes an array or a file, not {result!r:.60}.")
    names = ",".join(statistic) if isinstance(statistic, list | tuple) else str(statistic)
    reduction = Reduction(names, over, by, min_count, weights, per)
    if zones is not None:
        reduction = reduction._replace(zones=Zones.open(zones))
    if reduction.has_user_weights:
        reduction = reduction._replace(weights=resolve(weights, Opening()))
    plan = Plan.of(with_precision(reduced(stage, reduction), opening.dtype))
    warn_of_what_is_new(plan, [result, weights])
    if len(plan.results) == 1 and isinstance(statistic, str):
        return result_of(plan)
    import xarray as xr

    arrays = result_of(plan) if len(plan.results) > 1 else [result_of(plan)]
    return xr.Dataset(
        {
            name: x if is_labelled(x) else xr.DataArray(x)
            for name, x in zip(reduction.statistics, arrays, strict=True)
        }
    )
