"""`propagate.open`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from propagate.api.call import as_dataarray, warn_of_what_is_new
from propagate.engine.arrays import decoded, deferred
from propagate.engine.plan import Plan
from propagate.errors import PropagateError
from propagate.models.keys import with_keys
from propagate.models.operands import Opening, as_stored, labelled_tree
from propagate.models.target_grid import Resolution, target_around, target_like
from propagate.paths import PathLike, locate
from propagate.raster.frame import Frame
from propagate.sources.arrays import is_labelled
from propagate.sources.files import open_for_grid
from propagate.sources.spec import FileSpec, file_spec, file_spec_from_keywords, split_keys
from propagate.stages.regrid.target import Resampled, TargetGrid
from propagate.stages.stage import Input, Stage
from propagate.stages.stored import Stored

if TYPE_CHECKING:
    import xarray as xr

Limits = tuple[float | None, float | None]


def open(
    path: PathLike | xr.DataArray,
    *,
    band: int | tuple[int, int] | None = None,
    var: str | None = None,
    scale: float | None = None,
    offset: float | None = None,
    nodata: float | Limits | str | list[float | Limits | str] | None = None,
    valid: Limits | None = None,
    recode: Mapping[float, float] | None = None,
    clip: Limits | None = None,
    units: str | None = None,
    like: PathLike | xr.DataArray | None = None,
    resampling: str = "nearest",
    crs: object = None,
    res: Resolution | None = None,
    chunks: int | tuple[int, ...] | Mapping[str, int] | None = None,
) -> xr.DataArray:
    """Open a raster lazily, as physical values with NaN for nodata.

    Passed to a model as it is, or selected, transposed or rechunked, it reaches the kernel as
    stored codes. Once changed in any other way, its changed values are used.

    Parameters
    ----------
    path
        Whatever GDAL reads, a NetCDF file or a Zarr store. Or a DataArray or a lazy result, which
        is decoded, masked and regridded as a file would be.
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
    crs, res
        A grid with no file: whatever pyproj takes for a CRS, and a pixel size such as 30 or "30 m".
        It covers this raster, or else `like`.
    chunks
        The side of a Dask chunk in pixels, or sizes by dimension. The default suits the file.
    """
    keys = {
        "band": band,
        "var": var,
        "scale": scale,
        "offset": offset,
        "nodata": nodata,
        "valid": valid,
        "recode": recode,
        "clip": clip,
        "units": units,
    }
    opening = Opening()
    if is_labelled(path):
        spec = file_spec_from_keywords("the array", keys)
        stage, name = _of_array(path, spec, opening), path.name
    else:
        spec = _spec(path, keys)
        stage = opening.open(replace(spec, resampling=None))
        name = var or os.path.splitext(spec.name.rpartition("/")[2])[0]
    if spec.resampling and resampling not in ("nearest", spec.resampling):
        raise PropagateError(f"{spec.name}: resampling= is given twice.")
    target = _target_grid(like, crs, res, (spec.name, stage.frame))
    method = spec.resampling or (resampling if target else None)
    stage = Opening(like=target).on_target(stage, method)
    label = stage.label._replace(name=str(name or "values"))
    stage = replace(stage, label=label, chunks=_chunks(stage, chunks))
    plan = Plan.of([stage])
    warn_of_what_is_new(plan, [path])
    is_read = isinstance(stage, Stored | Resampled) or not plan.is_of_a_model
    return as_dataarray(stage, decoded(stage) if is_read else deferred(plan))


def _of_array(array: xr.DataArray, keys: FileSpec, opening: Opening) -> Stage:
    from propagate.sources.stores import select_bands

    if keys.var:
        raise PropagateError("var= chooses from a store. Choose the variable with xarray.")
    array, keys = select_bands(array, keys), replace(keys, band=None)
    tree = labelled_tree(array)
    stage: Input
    if tree is not None and opening.can_fuse(tree) and (tree.backend or not keys.changes_values):
        stage = with_keys(tree, keys, opening)
    else:
        stage = as_stored(array, opening, keys).with_own_copy()
    assert isinstance(stage, Stage)  # only a number stays one
    return stage


def _spec(path: object, keys: Mapping[str, object]) -> FileSpec:
    """A string may carry keys as it does on the command line."""
    if not isinstance(path, str | os.PathLike):
        raise PropagateError(
            f"expected the path of a file or a DataArray, not {type(path).__name__}."
        )
    name, items = split_keys(path) if isinstance(path, str) else (os.fsdecode(path), [])
    return file_spec(locate(name), items + file_spec_from_keywords(name, keys).keys())


def _target_grid(
    like: PathLike | xr.DataArray | None, crs: object, res: object, own: tuple[str, Frame]
) -> TargetGrid | None:
    name, frame = own if like is None else _named_frame(like)
    if crs is None and res is None:
        return None if like is None else target_like(frame, name)
    return target_around([(name, frame)], crs, res)


def _named_frame(like: PathLike | xr.DataArray) -> tuple[str, Frame]:
    if isinstance(like, str | os.PathLike):
        field = open_for_grid(_spec(like, {}))
        return field.name, field.frame
    from propagate.sources.coordinates import frame_of

    if not is_labelled(like) or (frame := frame_of(like)).grid is None:
        raise PropagateError(
            "like must be a file, or a DataArray with regular x and y coordinates."
        )
    return "`like`", frame


def _chunks(
    stage: Stage, chosen: int | tuple[int, ...] | Mapping[str, int] | None
) -> Mapping[int, tuple[int, ...]]:
    if chosen is None:
        return stage.chunks
    from dask.array.core import normalize_chunks

    dims = stage.frame.dims
    if isinstance(chosen, int):
        chosen = dict.fromkeys(stage.frame.spatial or dims[-2:], chosen)
    try:
        if isinstance(chosen, Mapping):
            sizes = [chosen.get(dim, 1 if dim not in dims[-2:] else -1) for dim in dims]
            chosen = tuple(sizes) if chosen.keys() <= set(dims) else ()
        return dict(enumerate(normalize_chunks(chosen, stage.frame.shape, dtype="f8")))
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise PropagateError(f"chunks do not fit the dimensions {dims}: {error}") from None
