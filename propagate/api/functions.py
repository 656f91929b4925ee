"""The functions around the models: open, verify, save, and a model's sensitivity."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from propagate.api import arrays as results
from propagate.api.call import plan_call, result_of
from propagate.engine.executors import Execution, active_client
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.errors import PropagateError, warn
from propagate.models.declaration import model_of
from propagate.models.operands import Bare, Opening, resolve
from propagate.models.planner import copying_plan
from propagate.output import side_files as companions
from propagate.output.target import Target
from propagate.raster.grid import Grid
from propagate.report import Report
from propagate.sources.arrays import from_bare
from propagate.sources.attachment import attach, carried, is_labelled
from propagate.sources.field import Field
from propagate.sources.files import grid_of
from propagate.sources.paths import locate
from propagate.sources.spec import FileSpec, file_spec, file_spec_from_keywords, split_keys
from propagate.workflows.save import input_files, save_plan
from propagate.workflows.verify import verify_file

if TYPE_CHECKING:
    import xarray as xr

PathLike = str | os.PathLike[str]
Limits = tuple[float | None, float | None]


def open(
    path: PathLike,
    *,
    band: int | tuple[int, int] | None = None,
    var: str | None = None,
    scale: float | None = None,
    offset: float | None = None,
    nodata: float | Limits | str | list[Any] | None = None,
    valid: Limits | None = None,
    recode: Mapping[float, float] | None = None,
    clip: Limits | None = None,
    units: str | None = None,
    like: PathLike | xr.DataArray | None = None,
    resampling: str = "nearest",
    chunks: int | tuple[int, ...] | Mapping[str, int] | None = None,
) -> xr.DataArray:
    """Open a raster lazily, as physical values with NaN for nodata.

    Passed to a model unchanged, it reaches the kernel as stored codes. Once changed, its changed
    values are used.

    Parameters
    ----------
    path
        Whatever GDAL reads, a NetCDF file or a Zarr store.
    band
        One band or an inclusive range, from 1.
    var
        The variable of a store that has several.
    scale, offset
        Each replaces the file's own: value = stored·scale + offset.
    nodata
        A stored code, a range, or a list of them, masked besides the file's. "none" drops those.
    valid
        The stored range to keep, with None for an open end.
    recode
        Values for stored codes, even if those are masked otherwise.
    clip
        Limits on the decoded value.
    units
        Replaces the file's.
    like, resampling
        A file or array on whose grid to put this one, and GDAL's name for the method.
    chunks
        The side of a Dask chunk in pixels, or sizes by dimension. The default suits the file.
    """
    from propagate.output.dataarray import to_xarray

    keys = {"band": band, "var": var, "scale": scale, "offset": offset, "nodata": nodata}
    keys |= {"valid": valid, "recode": recode, "clip": clip, "units": units}  # type: ignore[dict-item]
    spec = _spec(path, keys)
    field = Opening(like=None if like is None else _grid(like), resampling=resampling).open(spec)
    warn(field.warnings)
    data = results.decoded(copying_plan(replace(field, chunks=_chunks(field, chunks))))
    attrs = {"long_name": field.long_name, "units": field.units}
    stem = os.path.splitext(field.name.rpartition("/")[2])[0]
    array = to_xarray(field.frame, data, {k: v for k, v in attrs.items() if v}, var or stem)
    attach(array, field)
    return array


def _spec(path: PathLike, keys: Mapping[str, Any]) -> FileSpec:
    """A string may carry keys as it does on the command line."""
    if not isinstance(path, str | os.PathLike):
        raise PropagateError(f"expected the path of a file, not {type(path).__name__}.")
    name, items = split_keys(path) if isinstance(path, str) else (os.fsdecode(path), [])
    return file_spec(locate(name), items + file_spec_from_keywords(name, keys).keys())


def _grid(like: PathLike | xr.DataArray) -> Grid:
    if isinstance(like, str | os.PathLike):
        return grid_of(_spec(like, {}))
    from propagate.sources.coordinates import frame_of

    if not is_labelled(like) or (grid := frame_of(like).grid) is None:
        raise PropagateError(
            "like must be a file, or a DataArray with regular x and y coordinates."
        )
    return grid


def _chunks(field: Field, chosen: Any) -> results.Chunks | None:
    if chosen is None:
        return None
    from dask.array.core import normalize_chunks

    dims = field.frame.dims
    if isinstance(chosen, int):
        chosen = dict.fromkeys(field.frame.spatial or dims[-2:], chosen)
    try:
        if isinstance(chosen, Mapping):
            sizes = [chosen.get(dim, 1 if dim not in dims[-2:] else -1) for dim in dims]
            chosen = tuple(sizes) if chosen.keys() <= set(dims) else ()
        return tuple(normalize_chunks(chosen, field.frame.shape, dtype="f8"))
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise PropagateError(f"chunks do not fit the dimensions {dims}: {error}") from None


def verify(subject: Any, /, **arguments: Any) -> Report:
    """Check every pixel against float64. The report's `passed` says whether all agree.

    `subject` is a lazy result as its model returned it, the path of a saved one, or a model, which
    is then run on `arguments`.
    """
    execution = Execution(client=active_client(), progress=None)
    if callable(subject):
        plan = plan_call(model_of(subject), arguments)
    elif arguments:
        raise PropagateError(
            f"verify takes operands only after a model, not {', '.join(arguments)}."
        )
    elif isinstance(subject, str | os.PathLike):
        return verify_file(os.fspath(subject), execution)
    elif not isinstance(plan := carried(subject), Plan):
        raise PropagateError(
            "this array is not a lazy result as its model returned it, so there is nothing to "
            "recompute it from. Use verify(model, **operands), which takes any operands."
        )
    reports = run(plan, "full", execution)
    return min(
        reports, key=lambda r: ("failed", "unverified", "passed").index(r.verification.status)
    )


def save(
    result: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    format: str | None = None,
    co: Mapping[str, Any] | Iterable[str] | None = None,
    dtype: Any = "float32",
    output_range: tuple[float, float] | None = None,
    verify: Literal["sample", "full", "off"] = "sample",
    report: PathLike | None = None,
    quicklook: PathLike | None = None,
    chunks: int | None = None,
    num_threads: int | None = None,
    progress: bool | None = None,
) -> Report:
    """Compute, verify and write a result. The file appears only if all of that succeeds.

    The work goes to the active Dask client if there is one. Any array but a lazy result as its
    model returned it is saved as unverified, with no recipe.

    Parameters
    ----------
    path
        Ends in .tif, .nc or .zarr, unless `format` is given.
    format, co
        A GDAL driver, such as "COG", and its creation options.
    dtype, output_range
        float32, float64, or uint8, uint16 or int16 packed over the range.
    verify
        Some rows of every chunk, all pixels, or none. A failure raises `VerificationError`.
    report, quicklook
        Files for the report as JSON, and for a picture as PNG.
    chunks, num_threads
        The side of a chunk in pixels, and the number of threads.
    progress
        By default shown on a terminal and in a notebook.
    """
    target = Target.of(path, format, dtype, output_range, co, overwrite)
    execution = Execution(num_threads, active_client(), chunks, progress)
    plan = _plan_of(result)
    extras = companions.Companions.of(report, quicklook)
    extras.require_free([*input_files(plan), target.path], overwrite)
    done = extras.after(lambda: save_plan(plan, [target], verify, execution), target.path)
    warn(text for text in done.warnings if text not in plan.warnings)
    return done


def _plan_of(result: Any) -> Plan:
    plan = carried(result)
    if isinstance(plan, Plan):
        from propagate.sources.coordinates import frame_of

        frame, (product,), attrs = frame_of(result), plan.products, result.attrs
        call = (
            product.call
            if frame.places_like(plan.result)
            else {**(product.call or {}), "relabelled": True}
        )
        labels = (
            _variable_name(result.name),
            attrs.get("long_name", product.long_name),
            attrs.get("units"),
        )
        product = replace(product, name=labels[0], long_name=labels[1], units=labels[2], call=call)
        return replace(plan, products=(product,), result=frame)
    found = (
        None if isinstance(result, str | os.PathLike) else resolve("result", result, Opening())[0]
    )
    if isinstance(found, Bare):
        dims = (*(f"axis_{k}" for k in range(found.array.ndim - 3)), "band", "y", "x")
        found = from_bare(found.array, "result", dims[len(dims) - found.array.ndim :], found.units)
    if not isinstance(found, Field):
        raise PropagateError(f"save takes an array and then a path, not {result!r:.60} first.")
    return copying_plan(found, _variable_name(result.name if is_labelled(result) else None))


def _variable_name(name: object) -> str:
    return re.sub(r"\W", "_", str(name or "values"))


def gradient(model: Callable[..., Any], operand: str, /, **arguments: Any) -> Any:
    """The derivative of a model by one operand, per unit of that operand as it was given.

    For one, `gradient(transmittance, "path", kappa=0.05, path=height)`.
    """
    return result_of(plan_call(model_of(model), arguments, gradient=operand), arguments.values())


def uncertainty(model: Callable[..., Any], sigmas: Mapping[str, Any], /, **arguments: Any) -> Any:
    """The first-order standard deviation of a model, for independent errors in its operands.

    For one, `uncertainty(transmittance, {"path": "2 m"}, kappa="0.3 dB/m", path=height)`. A sigma
    is any operand. With no unit it is in its operand's, and in °C it takes no offset.
    """
    plan = plan_call(model_of(model), arguments, sigmas=sigmas or {})
    return result_of(
        replace(plan, products=plan.products[1:]), [*arguments.values(), *sigmas.values()]
    )
