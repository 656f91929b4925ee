"""`propagate.save`."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy.typing as npt

from propagate.api.call import stage_of
from propagate.engine.choices import VerifyMode
from propagate.engine.executors import active_client
from propagate.engine.plan import Plan
from propagate.errors import PropagateError, warn
from propagate.models.declaration import Operand
from propagate.paths import PathLike
from propagate.raster.frame import Frame, raster_dims
from propagate.report import Report
from propagate.sources.arrays import is_labelled
from propagate.stages.carried import labelled_like
from propagate.stages.stage import Stage
from propagate.workflows.options import RUN_OPTIONS, RunOptions
from propagate.workflows.save import prepare_save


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
    `VerificationError`. A model's result, or a selection of it, is verified through its whole
    chain. Any other array is saved as unverified.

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
    try:
        stage = None if isinstance(result, str | os.PathLike) else stage_of(result)
    except PropagateError as error:
        raise PropagateError(f"result: {error}") from error
    if not isinstance(stage, Stage):
        raise PropagateError(f"save takes an array and then a path, not {result!r:.60} first.")
    label = stage.label._replace(name="values")
    if is_labelled(result):
        long_name = result.attrs.get("long_name")
        label = label._replace(
            name=_variable_name(result.name),
            long_name=str(long_name) if isinstance(long_name, str) else label.long_name,
        )
    if stage.is_bare:
        shape = stage.frame.shape
        frame = Frame(dict(zip(raster_dims(len(shape)), shape, strict=True)))
        stage = labelled_like(stage, frame, label.units)
    return Plan.of([replace(stage, label=label)])


def _variable_name(name: object) -> str:
    return re.sub(r"\W", "_", str(name or "values"))
