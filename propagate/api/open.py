"""`propagate.open`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from propagate.api.call import warn_of_what_is_new
from propagate.api.results import as_dataarray
from propagate.conventions.spec import (
    NO_KEYS,
    FileSpec,
    file_spec,
    file_spec_from_keywords,
    split_keys,
)
from propagate.engine.arrays import decoded, deferred
from propagate.engine.plan import Plan
from propagate.engine.stage import Input, Stage, stages_of
from propagate.engine.stored import Stored
from propagate.errors import PropagateError, warn
from propagate.formats.file_set import FileSet
from propagate.formats.points import Points
from propagate.numerics.arrays import is_labelled
from propagate.ops.area.cut import Area, within_area
from propagate.ops.arrays import as_stored, labelled_tree
from propagate.ops.dates import within_period
from propagate.ops.formula.keys import with_keys
from propagate.ops.mask import Mask, mask_name
from propagate.ops.mosaic.joining import frames_of
from propagate.ops.opening import Opening, Resampled, TargetGrid
from propagate.ops.operands import as_written
from propagate.ops.preparation import as_mask, opened, prepared, resolve
from propagate.ops.regrid.target_grid import Resolution, find_target, frames_of_like
from propagate.paths import PathLike, locate
from propagate.raster.dates import (
    TimeAxis,
    dates_from,
    fields_of,
    is_dates,
    parse_date,
    show_date,
    time_axis,
)
from propagate.raster.frame import Frame
from propagate.storage.settings import StorageOptions, using_storage_options

if TYPE_CHECKING:
    import xarray as xr

Limits = tuple[float | None, float | None]


def open(
    path: PathLike | list[PathLike] | xr.DataArray,
    *,
    band: int | tuple[int, int] | str | None = None,
    var: str | None = None,
    scale: float | None = None,
    offset: float | None = None,
    nodata: float | Limits | str | list[float | Limits | str] | None = None,
    valid: Limits | None = None,
    recode: Mapping[float, float] | None = None,
    clip: Limits | None = None,
    units: str | None = None,
    bits: int | tuple[int, int] | None = None,
    keep: float | Limits | list[float | Limits] | None = None,
    mask: object = None,
    time: object = None,
    match: str | None = None,
    max_gap: object = None,
    skip: str | None = None,
    times: object = None,
    fill: float | None = None,
    bounds: Sequence[float] | None = None,
    bounds_crs: object = None,
    aoi: object = None,
    like: PathLike | xr.DataArray | None = None,
    resampling: str = "nearest",
    crs: object = None,
    res: Resolution | None = None,
    chunks: int | tuple[int, ...] | Mapping[str, int] | None = None,
    storage_options: StorageOptions | None = None,
    at: object = None,
) -> xr.DataArray:
    """Open a raster lazily, as physical values with NaN for nodata.

    Passed to a model as it is, or selected, transposed or rechunked, it reaches the kernel as
    stored codes. Once changed in any other way, its changed values are used.

    Parameters
    ----------
    path
        Whatever GDAL reads, a NetCDF file or a Zarr store. A pattern with `*`, `**`, `?` or
        `{date:FORMAT}`, or a list, stacks and mosaics many. Or a DataArray or a lazy result, which
        is decoded, masked and regridded as a file would be.
    band
        One band or an inclusive range, from 1, or a band's description.
    var
        The variable of a store that has several.
    scale
        Replaces the file's own: value = stored·scale + offset.
    offset
        Replaces the file's own.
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
    bits
        One bit of the stored integer or an inclusive range, from 0, as the value.
    keep
        A stored value, a range, or a list of them, after `bits`. All others are nodata.
    mask
        What to keep, before any resampling: a raster that has `keep`, a boolean array, a `calc`
        that is a condition, or a list of those.
    time
        Only these dates: a pair, or a text such as "2020-06/2020-08". Both ends are included.
    match
        How to put it on other dates: "nearest", "previous" or "linear".
    skip
        "nodata", for each pixel to use its own nearest dates that have a value, within `max_gap`.
    max_gap
        It is nodata where a date that it needs is further off than this, such as "16d".
    times
        The dates to match: a list, or an array that has them.
    fill
        A value for every pixel that would be nodata in the end.
    bounds
        Only this part of the grid: west, south, east and north.
    bounds_crs
        The CRS of the bounds, if not the grid's.
    aoi
        Only the pixels within some polygons: a file, with any `layer=`, GeoJSON, or a GeoDataFrame.
    like
        A file or array on whose grid to put this one.
    resampling
        GDAL's name for the method, such as "bilinear" or "average".
    crs
        Put it on a grid in this CRS, which covers `like`, or else this raster. Whatever pyproj
        takes will do. It does not say what CRS the raster is in.
    res
        The size of that grid's pixels, such as 30 or "30 m".
    chunks
        The side of a Dask chunk in pixels, or sizes by dimension. The default suits the file.
    storage_options
        For an address such as s3://bucket/a.tif, as fsspec takes them.
    at
        Only its values at some points, along a dimension `point`: a CSV or vector file with its
        keys, a DataFrame or a GeoDataFrame. If they have times, each takes the step of its own.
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
        "bits": bits,
        "keep": keep,
        "time": time,
        "match": match,
        "max_gap": max_gap,
        "skip": skip,
        "fill": fill,
    }
    with using_storage_options(storage_options, path):
        source: Stage | FileSet
        if is_labelled(path):
            spec, name = file_spec_from_keywords("the array", keys), path.name
            source = within_period(_of_array(path, spec, Opening()), spec.time, spec.name)
        else:
            spec = _spec(path, keys)
            source = opened(spec)
            name = var or _name_of(source, spec)
        if spec.resampling and resampling not in ("nearest", spec.resampling):
            raise PropagateError(f"{spec.name}: resampling= is given twice.")
        if times is not None and spec.match is None:
            raise PropagateError("`times` needs `match`, to say how: nearest, previous or linear.")

        def source_frames() -> list[tuple[str, list[Frame]]]:
            return [
                (spec.name, frames_of(source) if isinstance(source, FileSet) else [source.frame])
            ]

        area = Area.of(bounds, bounds_crs, aoi)
        target = find_target(
            None if like is None else frames_of_like(like)[0], source_frames, crs, res, area
        )
        if at is not None:
            if target or area:
                raise PropagateError("`at` says where to compute, so it takes no grid and no area.")
            target = TargetGrid.of(Points.open(at))
            if times is not None and target.dates:
                raise PropagateError("the points have times of their own, so leave out `times`.")
        if target is None and resampling != "nearest":
            warn(["`resampling` does nothing without `like`, `crs` or `res`."])
        spec = replace(spec, resampling=spec.resampling or (resampling if target else None))
        masks = [] if mask is None else mask if isinstance(mask, list) else [mask]
        as_masks = [_mask(mask_name(number), condition) for number, condition in enumerate(masks)]
        stage = prepared(source, spec, Opening(like=target), as_masks, partial(_dates, times))
        if area is not None:
            stage = within_area(stage, area, is_cut_already=target is not None)
    label = stage.label._replace(name=str(name or "values"))
    stage = replace(stage, label=label, chunks=_chunks(stage, chunks))
    plan = Plan.of([stage])
    warn_of_what_is_new(plan, [path, *masks])
    is_read = isinstance(stage, Stored | Resampled) or not plan.is_of_a_model
    return as_dataarray(stage, decoded(stage) if is_read else deferred(plan))


def _name_of(source: Stage | FileSet, spec: FileSpec) -> str | None:
    """That of a store's variable, or else of a single file."""
    if isinstance(source, FileSet):
        variable = source.members[0].field.variable
    else:
        (variable,) = (
            stored.field.variable for _, stored in stages_of([source]) if isinstance(stored, Stored)
        )
    if variable:
        return variable.rpartition("/")[2]
    return None if spec.is_many else os.path.splitext(spec.name.rpartition("/")[2])[0]


def _of_array(array: xr.DataArray, keys: FileSpec, opening: Opening) -> Stage:
    from propagate.formats.cf.dataarrays import labels_as_given
    from propagate.formats.cf.reader import band_index

    if keys.var:
        raise PropagateError("var= chooses from a store. Choose the variable with xarray.")
    if keys.band is not None:
        array = array.isel(band_index(labels_as_given(array), array.attrs, keys))
        keys = replace(keys, band=None)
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
    listed = as_written(list(path), "") if isinstance(path, list | tuple) else None
    if isinstance(listed, FileSpec):
        return replace(file_spec_from_keywords(listed.path, keys), other_paths=listed.other_paths)
    if not isinstance(path, str | os.PathLike):
        raise PropagateError(
            f"expected the path of a file or a DataArray, not {type(path).__name__}."
        )
    name, items = split_keys(path) if isinstance(path, str) else (os.fsdecode(path), [])
    return file_spec(locate(name), items + file_spec_from_keywords(name, keys).keys())


def _mask(name: str, value: object) -> Mask:
    if isinstance(spec := as_written(value, ""), FileSpec):
        return as_mask(name, opened(spec), spec)
    if not isinstance(stage := resolve(value, Opening()), Stage):
        raise PropagateError(f"{name} is a number, and must be a raster or a condition.")
    return as_mask(name, stage.with_own_copy() if isinstance(stage, Stored) else stage, NO_KEYS)


def _dates(times: object) -> TimeAxis | None:
    """Of an array that has dates, or from one or several dates."""
    if times is None:
        return None
    from propagate.formats.cf.dataarrays import frame_of, with_bounds_from_its_store

    if is_labelled(times):
        frame = frame_of(times)
        tree = labelled_tree(times)  # only that, or the array's file, has the dates' bounds
        axis = time_axis(tree.frame if tree else with_bounds_from_its_store(frame, times))
        if axis is not None:
            return axis
    given = np.asarray(times)
    if not is_dates(given):
        fields = [parse_date(date) for date in given.flat]
        given = dates_from(fields).reshape(given.shape)
        for asked, made in zip(fields, fields_of(given), strict=True):
            if made[: len(asked)] != asked:
                raise PropagateError(f"`times`: {show_date(asked)} is no date.")
    if given.dtype.kind == "M" and np.isnat(given).any():
        raise PropagateError("`times` has an entry with no date.")
    if given.ndim > 1 or not given.size:
        raise PropagateError("`times` is a date, a list of them, or an array that has dates.")
    return TimeAxis("time" if given.ndim else None, given, "time")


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
