"""Find a variable among the groups of a NetCDF file or a Zarr store, with all that it refers to."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from propagate.errors import PropagateError, optional_module, unknown
from propagate.paths import display_name, is_address
from propagate.raster.axes import horizontal_kind, is_in_degrees
from propagate.sources.cell_bounds import bounds_in
from propagate.sources.grid_mapping import CRS_KEYS, mapping_names
from propagate.sources.netcdf import NetcdfFile, groups_in
from propagate.sources.netcdf_remote import RemoteNetcdf
from propagate.sources.signatures import is_remote_zarr
from propagate.sources.spec import FileSpec
from propagate.sources.zarr_store import ZarrStore
from propagate.storage.snapshot import Snapshot

Container = NetcdfFile | ZarrStore


class Chosen(NamedTuple):
    array: xr.DataArray
    """With its codes as they are stored, and its coordinates decoded."""
    paths: dict[str, str]
    """Within the container, of the variable and of what it has from other groups."""
    global_attrs: dict[str, Any]
    warnings: list[str]
    bounds: xr.Dataset


@contextmanager
def reading_store(name: str) -> Iterator[None]:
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
    if is_remote_zarr(path) if is_address(path) else os.path.isdir(path):
        optional_module("zarr", "zarr", f"reading {name}")
        return ZarrStore.at(path)
    optional_module("netCDF4", "netcdf", f"reading {name}")
    return _netcdf_at(path)


def _netcdf_at(path: str) -> NetcdfFile:
    return RemoteNetcdf(Snapshot().require(path)) if is_address(path) else NetcdfFile(path)


def has_cf_positions(path: str) -> bool:
    """Whether an HDF5 file places its variables as CF does. False without the netCDF library."""
    file = _netcdf_at(path)
    try:
        with file.access():
            return any(
                "grid_mapping" in _attributes_of(one)
                or (one.dimensions == (name,) and is_in_degrees(_attributes_of(one), "x"))
                for group in groups_in(file.acquire())
                for name, one in group.variables.items()
            )
    except (ImportError, OSError, RuntimeError, AttributeError, ValueError):
        return False


def _attributes_of(variable: Any) -> dict[str, Any]:
    if not hasattr(variable, "ncattrs"):  # it is h5netcdf's
        return dict(variable.attrs)
    return {name: variable.getncattr(name) for name in variable.ncattrs()}


def read_attributes(path: str) -> dict[str, str]:
    """The global ones, as text."""
    container = container_at(path, display_name(path))
    with reading_store(path), container.access():
        return {str(name): str(value) for name, value in container.open_raw("").attrs.items()}


def mapping_left_in(path: str, array: xr.DataArray, name: str) -> dict[str, Any]:
    """The attributes of a grid mapping, if it is sure to be the one that this array had."""
    container = container_at(path, display_name(path))
    with reading_store(path), container.access():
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
    container = container_at(path, display_name(path))
    with reading_store(path), container.access():
        dataset = _decoded(container.open_raw(""), str(array.name))
        bounds, found = bounds_in(dataset), {}
    for name in array.coords.keys() & dataset.indexes.keys():
        if (key := f"{name}_bounds") in bounds and dataset.indexes[name].is_unique:
            places = dataset.indexes[name].get_indexer(np.ravel(array[name].values))
            if (places >= 0).all():
                found[key] = bounds.variables[key][places if array[name].ndim else places[0]]
    return xr.Dataset(found)


def read_variable_attributes(path: str) -> dict[str, dict[str, str]]:
    """Of each variable outside any group, as text."""
    container = container_at(path, display_name(path))
    with reading_store(path), container.access():
        return {
            str(name): {str(key): str(value) for key, value in variable.attrs.items()}
            for name, variable in container.open_raw("").variables.items()
        }


def choose(container: Container, spec: FileSpec) -> Chosen:
    """To be called within the container's `access`."""
    groups = _Groups(container)
    path, warnings = _chosen_path(groups, spec)
    group, name = posixpath.split(path)
    dataset, paths = _with_what_it_refers_to(groups, group, name)
    dataset = _decoded(dataset, name)
    array = dataset[name]
    for key in (
        *mapping_names(array.attrs.get("grid_mapping"), array.dims)[:1],
        "crs",
        "spatial_ref",
    ):
        if key in dataset.variables:
            array = array.assign_coords({key: xr.Variable((), 0, dataset[key].attrs)})
            break
    global_attrs = {**groups.raw("").attrs, **dataset.attrs}
    stated = {key: global_attrs[key] for key in CRS_KEYS if key in global_attrs}
    array = array.assign_attrs(stated | array.attrs)
    array, paths = _moved_to_centres(array, dataset), {name: path, **paths}
    return Chosen(array, paths, global_attrs, warnings, bounds_in(dataset))


class _Groups:
    def __init__(self, container: Container) -> None:
        self.raw, self.names = cache(container.open_raw), cache(container.groups)

    def variable(self, path: str) -> xr.Variable | None:
        group, name = posixpath.split(path)
        return self.raw(group).variables.get(name) if not group or group in self.names() else None

    def find(self, reference: str, group: str) -> str | None:
        """By CF's rules: a path, or else the nearest of that name in this group or above it."""
        if "/" in reference:
            places = [posixpath.normpath(posixpath.join("/", group, reference)).strip("/")]
        else:
            parts = group.split("/") if group else []
            places = ["/".join([*parts[:count], reference]) for count in range(len(parts), -1, -1)]
        return next((path for path in places if self.variable(path) is not None), None)

    def rasters(self, least_dims: int) -> list[str]:
        variables = {
            posixpath.join(group, str(name)): one
            for group in self.names()
            for name, one in self.raw(group).data_vars.variables.items()
        }
        holders: list[xr.Dataset | xr.Variable] = [
            *map(self.raw, self.names()),
            *(one for group in self.names() for one in self.raw(group).variables.values()),
        ]
        texts = [
            str(one.attrs.get(key, "")) for one in holders for key in ("coordinates", "bounds")
        ]
        auxiliary = {posixpath.basename(word) for text in texts for word in text.split()}
        return [
            path
            for path, one in variables.items()
            if one.ndim >= least_dims and one.dtype.kind != "S"
            if posixpath.basename(path) not in auxiliary
        ]


def _chosen_path(groups: _Groups, spec: FileSpec) -> tuple[str, list[str]]:
    wanted = spec.var and spec.var.strip("/")
    if wanted and groups.variable(wanted) is not None:
        return wanted, []
    rasters = groups.rasters(2) or groups.rasters(1) or groups.rasters(0)
    fitting = [path for path in rasters if not wanted or path.endswith(f"/{wanted}")]
    if len(fitting) == 1:
        return fitting[0], []
    if wanted and not fitting:
        raise PropagateError(f"{spec.name}: {unknown('variable', wanted, rasters)}")
    listed = f"Choose one with var=: {', '.join(fitting)}." if fitting else ""
    at_root = [path for path in fitting if "/" not in path]
    if len(at_root) == 1:
        return at_root[0], [f"has rasters in groups too, and {at_root[0]} was read. {listed}"]
    raise PropagateError(f"{spec.name} holds {len(fitting)} rasters. {listed}")


def _with_what_it_refers_to(
    groups: _Groups, group: str, name: str
) -> tuple[xr.Dataset, dict[str, str]]:
    """The variable's group, with the coordinates and the grid mapping that lie in other groups."""
    dataset = groups.raw(group).copy()
    own = dataset[name].variable
    mappings = mapping_names(own.attrs.get("grid_mapping"), own.dims)
    coordinates = str(own.attrs.get("coordinates", "")).split()
    references, paths = [*map(str, own.dims), *coordinates, *mappings], {}
    for reference in references:  # which grows meanwhile
        path, key = groups.find(reference, group), posixpath.basename(reference)
        found = None if path is None else groups.variable(path)
        if path is None or found is None or key in paths:
            continue
        paths[key] = path
        if key not in dataset.variables and all(
            dataset.sizes.get(d, n) == n for d, n in found.sizes.items()
        ):
            dataset[key] = found
            references += str(found.attrs.get("bounds", "")).split()
    attrs = dataset[name].attrs
    if coordinates:
        attrs["coordinates"] = " ".join(
            key for key in map(posixpath.basename, coordinates) if key in dataset.variables
        )
    if mappings:
        attrs["grid_mapping"] = posixpath.basename(mappings[0])
    return dataset, {str(key): posixpath.join(group, str(key)) for key in dataset.variables} | paths


def _decoded(dataset: xr.Dataset, name: str) -> xr.Dataset:
    """Times that have no dates, such as "months since", stay numbers with their units."""
    options: dict[str, Any] = {"mask_and_scale": {name: False}, "decode_timedelta": False}
    try:
        return xr.decode_cf(dataset, **options)
    except (ValueError, OverflowError):
        has_dates = {key: _decodes(one) for key, one in dataset.variables.items()}
        bounds = {
            dataset[key].attrs.get("bounds"): False for key in has_dates if not has_dates[key]
        }
        options["decode_times"] = has_dates | bounds
        return xr.decode_cf(dataset, **options)


def _decodes(variable: xr.Variable) -> bool:
    try:
        xr.decode_cf(xr.Dataset({"one": variable.to_base_variable()}), decode_timedelta=False)
    except (ValueError, OverflowError):
        return False
    return True


def _moved_to_centres(array: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """CF lets a coordinate lie anywhere within its bounds. Bounds that miss it are stale."""
    for dim in array.dims:
        axis = array[dim].variable
        bounds = dataset.variables.get(str(axis.attrs.get("bounds")))
        if bounds is None or bounds.shape != (axis.size, 2) or not axis.size:
            continue
        if not horizontal_kind(str(dim), axis.attrs):
            continue
        edges = bounds.values.astype(float)
        offsets, widths = edges.mean(axis=1) - axis.values, abs(edges[:, 1] - edges[:, 0])
        is_even = np.ptp(offsets) < 0.01 * widths.min()
        if is_even and (abs(offsets) < 0.51 * widths).all() and abs(offsets[0]) > 0.05 * widths[0]:
            centres = xr.Variable(dim, axis.values + offsets.mean(), axis.attrs)
            array = array.assign_coords({dim: centres})
    return array
