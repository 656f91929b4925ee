"""`propagate.save`."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from propagate.api.results import stage_of
from propagate.engine.carried import labelled_like
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage
from propagate.errors import PropagateError, warn
from propagate.executors.threads import Execution
from propagate.formats.variable import without_stale_attrs
from propagate.numerics.arrays import is_dataset, is_labelled
from propagate.ops.declaration import Operand
from propagate.parameters import VerifyMode
from propagate.paths import PathLike
from propagate.raster.frame import Frame, raster_dims
from propagate.report import DatasetReport
from propagate.storage.settings import StorageOptions, using_storage_options
from propagate.workflows.options import RUN_OPTIONS, RunOptions
from propagate.workflows.save import NumericVariable, prepare_dataset, prepare_save
from propagate.workflows.variables import as_variable_name

if TYPE_CHECKING:
    import xarray as xr

    from propagate.formats.cf.group import Group


def save(
    result: Operand,
    path: PathLike,
    *,
    overwrite: bool = RunOptions.overwrite,
    format: str | None = RunOptions.format,
    co: Mapping[str, object] | Iterable[str] | None = RunOptions.co,
    dtype: npt.DTypeLike = RunOptions.dtype,
    output_range: tuple[float, float] | str | None = RunOptions.output_range,
    name: str | None = RunOptions.name,
    attr: Mapping[str, object] | Iterable[str] | None = RunOptions.attr,
    output_chunks: Mapping[str, int] | Iterable[str] | None = None,
    verify: VerifyMode = RunOptions.verify,
    report: PathLike | None = RunOptions.report,
    quicklook: PathLike | None = RunOptions.quicklook,
    chunks: int | None = RunOptions.chunks,
    num_threads: int | None = RunOptions.num_threads,
    progress: bool | None = None,
    storage_options: StorageOptions | None = None,
) -> Any:
    """Compute, verify and write a result. The file appears only if all of that succeeds.

    The work goes to the active Dask client if there is one. A failed check raises
    `VerificationError`. A model's result, or a selection of it, is verified through its whole
    chain. Any other array is saved as unverified. Its attributes are kept, but for those that tell
    how it was stored.

    Returns a `Report`, or for a Dataset a `DatasetReport`.

    Parameters
    ----------
    result
        An array, or a Dataset of them.
    path
        Ends in .tif, .nc, .zarr, .csv or .parquet, unless `format` is given. It may be an address
        that fsspec writes, such as s3://bucket/name.tif.
    storage_options
        For that address, as fsspec takes them.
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
        name=name,
        attr=attr,
        output_chunks=output_chunks,
        verify=verify,
        report=report,
        quicklook=quicklook,
        chunks=chunks,
        num_threads=num_threads,
    )
    with using_storage_options(storage_options, path):
        return _save(result, options, options.execution(None, progress).as_dask_is_set_up())


def _save(result: Operand, options: RunOptions, execution: Execution) -> Any:
    if is_dataset(result):
        members, companions = _members_of(result)
        reports = prepare_dataset(members, companions, options).run(execution)
        _warn_of_findings(members, reports)
        return reports
    plan = Plan.of([_stage_of(result)])
    attrs = _attrs_of(result) if is_labelled(result) else {}
    done = prepare_save(plan, options, own_attrs=attrs).run(execution)
    warn(text for text in done.warnings if text not in plan.warnings)
    return done


def _choices_of(option: str) -> str:
    choices = RUN_OPTIONS[option].choices
    return f" : {' or '.join(map(repr, choices))}" if choices else ""


save.__doc__ = inspect.cleandoc(save.__doc__ or "") + "".join(
    f"\n{name}{_choices_of(name)}\n    {RUN_OPTIONS[name].help}"
    for name in inspect.signature(save).parameters
    if name in RUN_OPTIONS
)


def _stage_of(result: Operand) -> Stage:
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
            name=as_variable_name(result.name),
            long_name=str(long_name) if isinstance(long_name, str) else label.long_name,
        )
    if stage.is_bare:
        shape = stage.frame.shape
        frame = Frame(dict(zip(raster_dims(len(shape)), shape, strict=True)))
        stage = labelled_like(stage, frame, label.units)
    return replace(stage, label=label)


def _attrs_of(array: xr.DataArray) -> dict[str, Any]:
    """All that are kept but `long_name`, which `_stage_of` takes."""
    return without_stale_attrs(
        {key: value for key, value in array.attrs.items() if key != "long_name"}
    )


def _references_within(dataset: xr.Dataset, array: xr.DataArray) -> dict[str, str]:
    """The attributes that name other variables, if those are all there."""
    texts = {key: str(array.attrs.get(key, "")) for key in ("ancillary_variables", "cell_measures")}
    named = {key: set(re.sub(r"\S+:", "", text).split()) for key, text in texts.items() if text}
    return {key: texts[key] for key, names in named.items() if names <= set(dataset.variables)}


def _members_of(dataset: xr.Dataset) -> tuple[dict[str, NumericVariable], Group]:
    """Split a Dataset into rasters and other variables."""
    from propagate.formats.cf.dataarrays import as_group, split_dataset, with_bounds_from

    arrays, companions = split_dataset(dataset)
    whole, members = as_group(dataset), {}
    for name, array in arrays.items():
        try:
            stage = _stage_of(array)
        except PropagateError as error:
            raise PropagateError(f"{name}: {str(error).removeprefix('result: ')}") from error
        stage = replace(stage, frame=with_bounds_from(whole, stage.frame))
        attrs = _attrs_of(array) | _references_within(dataset, array)
        members[name] = NumericVariable(stage, attrs, array.dtype)
    return members, companions


def _warn_of_findings(members: Mapping[str, NumericVariable], reports: DatasetReport) -> None:
    for name, report in reports.items():
        already_shown = Plan.of([members[name].stage]).warnings
        warn(f"{name}: {text}" for text in report.warnings if text not in already_shown)
