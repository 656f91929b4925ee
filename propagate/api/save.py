"""`propagate.save`."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy.typing as npt

from propagate.engine.choices import VerifyMode
from propagate.engine.executors import active_client
from propagate.engine.plan import Plan
from propagate.errors import PropagateError, warn
from propagate.models.declaration import Operand
from propagate.models.operands import Bare, Opening, resolve
from propagate.models.planner import copying_plan
from propagate.paths import PathLike
from propagate.report import Report
from propagate.sources.arrays import from_bare
from propagate.sources.attachment import carried, is_labelled
from propagate.sources.field import Field
from propagate.workflows.options import RUN_OPTIONS, RunOptions
from propagate.workflows.save import prepare_save

if TYPE_CHECKING:
    import xarray as xr


def save(
    result: Operand,
    path: PathLike,
    *,
    overwrite: bool = RunOptions.overwrite,
    format: str | None = RunOptions.format,
    co: Mapping[str, object] | Iterable[str] | None = RunOptions.co,
    dtype: npt.DTypeLike = RunOptions.dtype,
    output_range: tuple[float, float] | str | None = RunOptions.output_range,
    verify: VerifyMode = RunOptions.verify,
    report: PathLike | None = RunOptions.report,
    quicklook: PathLike | None = RunOptions.quicklook,
    chunks: int | None = RunOptions.chunks,
    num_threads: int | None = RunOptions.num_threads,
    progress: bool | None = None,
) -> Report:
    """Compute, verify and write a result. The file appears only if all of that succeeds.

    The work goes to the active Dask client if there is one. A failed check raises
    `VerificationError`. Any array but a lazy result as its model returned it is saved as
    unverified, with no recipe.

    Parameters
    ----------
    path
        Ends in .tif, .nc or .zarr, unless `format` is given.
    progress
        By default shown on a terminal and in a notebook.
    """
    options = RunOptions(
        path,
        overwrite,
        format,
        co,
        dtype,
        output_range,
        verify=verify,
        report=report,
        quicklook=quicklook,
        chunks=chunks,
        num_threads=num_threads,
    )
    plan = _plan_of(result)
    done = prepare_save(plan, options).run(options.execution(active_client(), progress))
    warn(text for text in done.warnings if text not in plan.warnings)
    return done


save.__doc__ = inspect.cleandoc(save.__doc__ or "") + "".join(
    f"\n{name}\n    {RUN_OPTIONS[name].help}"
    for name in inspect.signature(save).parameters
    if name in RUN_OPTIONS
)


def _plan_of(result: Operand) -> Plan:
    plan = carried(result)
    if isinstance(plan, Plan):
        return _labelled_like(plan, result)
    is_path = isinstance(result, str | os.PathLike)
    found = None if is_path else resolve("result", result, Opening())[0]
    if isinstance(found, Bare):
        dims = (*(f"axis_{k}" for k in range(found.array.ndim - 3)), "band", "y", "x")
        found = from_bare(found.array, "result", dims[len(dims) - found.array.ndim :], found.units)
    if not isinstance(found, Field):
        raise PropagateError(f"save takes an array and then a path, not {result!r:.60} first.")
    return copying_plan(found, _variable_name(result.name if is_labelled(result) else None))


def _labelled_like(plan: Plan, result: xr.DataArray) -> Plan:
    """The plan under the names, units and coordinates that its result has now."""
    from propagate.sources.coordinates import frame_of

    frame, (product,) = frame_of(result), plan.products
    if not frame.places_like(plan.result):
        product = product._replace(call={**(product.call or {}), "relabelled": True})
    product = product._replace(
        name=_variable_name(result.name),
        long_name=result.attrs.get("long_name", product.long_name),
        units=result.attrs.get("units"),
    )
    return replace(plan, products=(product,), result=frame)


def _variable_name(name: object) -> str:
    return re.sub(r"\W", "_", str(name or "values"))
