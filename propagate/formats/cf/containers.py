"""Open a NetCDF file or a Zarr store as one kind of thing, and look up metadata in it."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from propagate.errors import PropagateError, optional_module
from propagate.formats.netcdf.file import NetcdfFile, netcdf_at
from propagate.formats.signatures import is_remote_zarr
from propagate.formats.zarr.store import ZarrStore
from propagate.paths import display_name, is_address
from propagate.raster.dates import is_dates
from propagate.raster.frame import Frame
from propagate.raster.pairing import horizontal_kind


def name_of_bounds(coord: xr.DataArray | xr.Variable) -> str | None:
    """The name that a coordinate gives its bounds. `decode_coords="all"` moves it to `encoding`."""
    name = coord.attrs.get("bounds", coord.encoding.get("bounds"))
    return name if isinstance(name, str) else None


def bounds_variable(dataset: xr.Dataset, coord: Hashable) -> str | None:
    """The name of a coordinate's bounds: those that it names, or usual ones that enclose it.

    Assigning an array to a Dataset drops the attribute that names them.
    """
    variable = dataset.variables[coord]
    for name in filter(None, (name_of_bounds(variable), f"{coord}_bnds", f"{coord}_bounds")):
        bounds = dataset.variables.get(name)
        if bounds is None or bounds.dims[:-1] != variable.dims or bounds.shape[-1:] != (2,):
            continue
        ends, values = bounds.values, variable.values
        if is_dates(ends) != is_dates(values) or not (is_dates(ends) or ends.dtype.kind in "iuf"):
            continue
        if (
            name == name_of_bounds(variable)
            or ((ends.min(-1) <= values) & (values <= ends.max(-1))).all()
        ):
            return name
    return None


def bounds_in(dataset: xr.Dataset, of_maps_too: bool = False) -> xr.Dataset:
    """Each coordinate's bounds, as `NAME_bounds`. Those of x and y only with `of_maps_too`."""
    by_coord = {}
    for name, coord in dataset.variables.items():
        is_wanted = coord.ndim < 2 and (of_maps_too or not horizontal_kind(str(name), coord.attrs))
        if is_wanted and (variable := bounds_variable(dataset, name)):
            by_coord[f"{name}_bounds"] = xr.Variable(
                (*coord.dims, "two ends"), dataset[variable].values
            )
    return xr.Dataset(by_coord)


def with_bounds(frame: Frame, bounds: xr.Dataset) -> Frame:
    """A frame whose coordinates have the bounds that `bounds_in` has found."""
    coords = dict(frame.coords)
    for name, coord in frame.coords.items():
        variable = bounds.variables.get(f"{name}_bounds")
        if variable is not None and variable.shape[:-1] == coord.values.shape:
            coords[name] = coord._replace(bounds=variable.values)
    return replace(frame, coords=coords)


Container = NetcdfFile | ZarrStore


@contextmanager
def reading_store(name: str) -> Iterator[None]:
    """Report any library's error within the block as one of ours, which names the store."""
    try:
        yield
    except PropagateError:
        raise
    except (KeyError, TypeError, NotImplementedError) as error:  # of metadata that has been read
        raise PropagateError(f"cannot make sense of {name}: {error}") from error
    except Exception as error:  # each codec and storage library has errors of its own
        raise PropagateError(
            f"cannot read {name}: {error}. It may be truncated or damaged."
        ) from error


def container_at(path: str, name: str) -> Container:
    is_zarr = is_remote_zarr(path) if is_address(path) else os.path.isdir(path)
    if is_zarr:
        optional_module("zarr", "zarr", f"reading {name}")
        return ZarrStore.at(path)
    optional_module("netCDF4", "netcdf", f"reading {name}")
    with reading_store(name):
        return netcdf_at(path)


@contextmanager
def _opened(path: str) -> Iterator[Container]:
    container = container_at(path, display_name(path))
    with reading_store(path), container.access():
        yield container


def read_attributes(path: str) -> dict[str, str]:
    """A store's global attributes, as text."""
    with _opened(path) as container:
        return {str(name): str(value) for name, value in container.open_raw("").attrs.items()}


def mapping_left_in(path: str, array: xr.DataArray, name: str) -> dict[str, Any]:
    """The attributes of a store's grid mapping, if it is sure to be the one that an array had."""
    with _opened(path) as container:
        groups = [container.open_raw(group) for group in container.groups()]
        holders = [dataset for dataset in groups if name in dataset.variables]
        if len(holders) != 1:
            return {}
        axes = [dim for dim in array.indexes if horizontal_kind(str(dim), array[dim].attrs)]
        if not set(axes) <= set(holders[0].coords):
            return {}
        stored = xr.decode_cf(holders[0][axes])
        is_there = all(np.isin(array[dim], stored[dim]).all() for dim in axes)
        return dict(holders[0][name].attrs) if is_there else {}


def bounds_left_in(path: str, array: xr.DataArray) -> xr.Dataset:
    """As `bounds_in`, for the entries that an array from this store still has."""
    with _opened(path) as container:
        dataset = with_decoded_coordinates(container.open_raw(""), str(array.name))
        bounds, left = bounds_in(dataset), {}
    for name in array.coords.keys() & dataset.indexes.keys():
        if (key := f"{name}_bounds") in bounds and dataset.indexes[name].is_unique:
            places = dataset.indexes[name].get_indexer(np.ravel(array[name].values))
            if (places >= 0).all():
                left[key] = bounds.variables[key][places if array[name].ndim else places[0]]
    return xr.Dataset(left)


def read_variable_attributes(path: str) -> dict[str, dict[str, str]]:
    """The attributes of each variable outside any group, as text."""
    with _opened(path) as container:
        return {
            str(name): {str(key): str(value) for key, value in variable.attrs.items()}
            for name, variable in container.open_raw("").variables.items()
        }


def with_decoded_coordinates(dataset: xr.Dataset, name: str) -> xr.Dataset:
    """Decode a dataset as CF does, but leave the variable `name` as its stored codes.

    Times that have no dates, such as "months since", stay numbers with their units.
    """
    options: dict[str, Any] = {"mask_and_scale": {name: False}, "decode_timedelta": False}
    try:
        return xr.decode_cf(dataset, **options)
    except (ValueError, OverflowError):
        has_dates = {key: _can_be_decoded(variable) for key, variable in dataset.variables.items()}
        bounds = {
            dataset[key].attrs.get("bounds"): False for key in has_dates if not has_dates[key]
        }
        options["decode_times"] = has_dates | bounds
        return xr.decode_cf(dataset, **options)


def _can_be_decoded(variable: xr.Variable) -> bool:
    try:
        xr.decode_cf(xr.Dataset({"one": variable.to_base_variable()}), decode_timedelta=False)
    except (ValueError, OverflowError):
        return False
    return True
