"""`propagate.fit`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from propagate.api.call import warn_of_what_is_new
from propagate.api.results import as_dataarray, model_result, result_of
from propagate.engine.arrays import deferred
from propagate.engine.plan import Plan
from propagate.errors import PropagateError
from propagate.ops.declaration import Operand
from propagate.ops.fit.covariance import Covariance
from propagate.ops.fit.fitting import Fit, fitted, parse_free, quantities, require_kernel
from propagate.ops.fit.overall import FittedOverall
from propagate.ops.opening import Opening
from propagate.ops.preparation import resolve

if TYPE_CHECKING:
    import xarray as xr


def fit(
    result: Operand,
    observed: Operand,
    free: str | Sequence[str] | Mapping[str, tuple[float | None, float | None] | str | None],
    *,
    over: str | int | Sequence[str | int] | None = None,
    loss: str = "linear",
    starts: int = 1,
) -> xr.Dataset:
    """The numbers in a chain with which its result comes closest to some observations.

    The Dataset has `NAME` and `NAME_se` for each, `rmse`, `count` and `status`, and over all values
    also `covariance`. The status is 0 converged, 1 on a bound, 2 not identifiable, 3 not converged
    or 4 too few values. From 2 on, the coefficients are nodata.

    Parameters
    ----------
    result
        A model's result, as a DataArray or a lazy array. Its free numbers are the start.
    observed
        What it should equal. Nodata is skipped.
    free
        The names of up to 8 numbers anywhere in the chain, or a dict of their bounds, in which None
        is no bound.
    over
        A dimension, for a fit at each pixel; by default time, or else the bands. "all" gives one
        set of coefficients, and "none" solves for one unknown at each value.
    loss
        linear or db, for the squares of differences in those terms; or gamma, for speckle.
    starts
        From how many places to search. The best is kept.
    """
    from propagate.api.fit_table import FitDataset  # it imports xarray

    if (model := model_result(result)) is None:
        raise PropagateError(
            "fit takes a model's result that has not been changed since. If its operands are NumPy "
            "arrays, make one of them a DataArray."
        )
    require_kernel(model.backend)
    stage = fitted(model, resolve(observed, Opening()), Fit(parse_free(free), over, loss, starts))
    plan = Plan.of([stage])
    warn_of_what_is_new(plan, [result, observed])
    has_rows = len(stage.frame.dims) > 2  # else a sample would leave out some of the quantities
    stack = result_of(plan, "sample" if has_rows else "full").data
    arrays = {x.label.name: as_dataarray(x, stack[k, ...]) for k, x in enumerate(quantities(stage))}
    if isinstance(stage, FittedOverall):
        matrix, side = Covariance.of(stage), len(stage.coefficients)
        values = deferred(Plan.of([matrix])) if plan.is_deferred else stack[-side * side :]
        arrays["covariance"] = as_dataarray(matrix, values.reshape(side, side))
    return FitDataset(arrays)
