"""`propagate.open`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from propagate.api.arrays import decoded
from propagate.engine.chunks import Chunks
from propagate.errors import PropagateError, warn
from propagate.models.operands import Opening
from propagate.paths import PathLike, locate
from propagate.raster.grid import Grid
from propagate.sources.attachment import attach, is_labelled
from propagate.sources.field import Field
from propagate.sources.files import open_grid
from propagate.sources.spec import FileSpec, file_spec, file_spec_from_keywords, split_keys

if TYPE_CHECKING:
    import xarray as xr

Limits = tuple[float | None, float | None]


def open(
    path: PathLike,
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
    spec = _spec(path, keys)
    field = Opening(like=None if like is None else _grid(like), resampling=resampling).open(spec)
    warn(field.warnings)
    data = decoded(replace(field, chunks=_chunks(field, chunks)))
    attrs = {"long_name": field.long_name, "units": field.units}
    stem = os.path.splitext(field.name.rpartition("/")[2])[0]
    array = to_xarray(field.frame, data, {k: v for k, v in attrs.items() if v}, var or stem)
    attach(array, field)
    return array


def _spec(path: PathLike, keys: Mapping[str, object]) -> FileSpec:
    """A string may carry keys as it does on the command line."""
    if not isinstance(path, str | os.PathLike):
        raise PropagateError(f"expected the path of a file, not {type(path).__name__}.")
    name, items = split_keys(path) if isinstance(path, str) else (os.fsdecode(path), [])
    return file_spec(locate(name), items + file_spec_from_keywords(name, keys).keys())


def _grid(like: PathLike | xr.DataArray) -> Grid:
    if isinstance(like, str | os.PathLike):
        return open_grid(_spec(like, {}))[0]
    from propagate.sources.coordinates import frame_of

    if not is_labelled(like) or (grid := frame_of(like).grid) is None:
        raise PropagateError(
            "like must be a file, or a DataArray with regular x and y coordinates."
        )
    return grid


def _chunks(
    field: Field, chosen: int | tuple[int, ...] | Mapping[str, int] | None
) -> Chunks | None:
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
