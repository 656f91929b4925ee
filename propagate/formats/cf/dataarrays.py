"""xarray's arrays and Datasets in the terms in which a store is read."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import rasterio

from propagate.conventions.decoding import PACKING_ATTRIBUTES
from propagate.errors import PropagateError
from propagate.formats.cf.containers import opened_store
from propagate.formats.cf.coordinates import Located, as_coordinate, locate_grid
from propagate.formats.cf.grid_mapping import is_grid_mapping, mapping_names
from propagate.formats.cf.group import CfVariable, Group
from propagate.formats.signatures import is_local_store
from propagate.numerics.arrays import Array
from propagate.raster.dates import LOST_BOUNDS, is_dates, time_axis
from propagate.raster.frame import INDEX_LEVELS, Coordinate, Frame
from propagate.raster.pairing import horizontal_kind
from propagate.raster.periods import bounds_like

if TYPE_CHECKING:
    import xarray as xr

_MOST_AS_THEY_ARE = 2**22
"""The most entries of an integer variable that is stored without going through the engine."""


def frame_of(array: xr.DataArray) -> Frame:
    return locate_array(array).frame


def locate_array(array: xr.DataArray) -> Located:
    """Lazy labels stay lazy."""
    labelled, named = labels_as_given(array), _mapping_names(array)
    has_mapping = any(is_grid_mapping(*item, named) for item in labelled.coords.items())
    if named and "grid_mapping" in array.attrs and not has_mapping and (path := _store_of(array)):
        mapping = Coordinate((), np.array(0), _mapping_left_in(path, labelled, named[0]))
        labelled = replace(labelled, coords={**labelled.coords, named[0]: mapping})
    located = locate_grid(labelled, array.attrs, named)
    if located.frame.grid and labelled.coords.keys().isdisjoint((*located.frame.spatial, "xc")):
        _require_unsliced(array, located.frame)
    return located


def labels_as_given(array: xr.DataArray) -> Frame:
    """With no grid yet, and any grid mapping among the coordinates."""
    coords = {}
    for name, coord in array.coords.variables.items():
        attrs = dict(coord.attrs)
        if coord.dims == (name,) and len(levels := coord.to_index().names) > 1:
            attrs[INDEX_LEVELS] = list(levels)
        values = coord.data if coord.chunks else coord.values
        coords[str(name)] = as_coordinate(str(name), tuple(map(str, coord.dims)), values, attrs)
    return Frame({str(dim): size for dim, size in array.sizes.items()}, coords)


def _mapping_names(array: xr.DataArray) -> list[str]:
    text = array.encoding.get("grid_mapping") or array.attrs.get("grid_mapping")
    return mapping_names(text, array.dims)


def _store_of(array: xr.DataArray) -> str | None:
    source = array.encoding.get("source")
    return source if isinstance(source, str) and is_local_store(source) else None


def _mapping_left_in(path: str, labelled: Frame, name: str) -> dict[str, Any]:
    """The grid mapping that `xr.open_dataset(...).v` names and lacks, if it is sure to be that."""
    axes = {
        dim: coord.values
        for dim, coord in labelled.coords.items()
        if coord.dims == (dim,) and horizontal_kind(dim, coord.attrs)
    }
    with opened_store(path) as container:
        groups = map(container.open_group, container.groups())
        holders = [group for group in groups if name in group.variables]
        is_there = len(holders) == 1 and all(
            dim in holders[0].variables and np.isin(labels, holders[0].decoded(dim).values).all()
            for dim, labels in axes.items()
        )
        return dict(holders[0].variables[name].attrs) if is_there else {}


def _require_unsliced(array: xr.DataArray, frame: Frame) -> None:
    """Refuse a slice with no coordinates, which still has the whole file's georeferencing."""
    source = array.encoding.get("source", "")
    if "rasterio_dtype" in array.encoding and os.path.isfile(source):
        with rasterio.open(source) as dataset:
            if dataset.shape != tuple(frame.sizes[dim] for dim in frame.spatial):
                raise PropagateError(
                    f"this is a slice of {source} with no coordinates to say where it lies. "
                    "Open the file with propagate.open, whose slices keep their place."
                )


def _as_variable(variable: xr.Variable) -> CfVariable:
    """`decode_coords="all"` has moved the name of its bounds to `encoding`."""
    moved = {"bounds": variable.encoding["bounds"]} if "bounds" in variable.encoding else {}
    attrs = moved | {str(key): value for key, value in variable.attrs.items()}
    is_numpys = isinstance(variable.dtype, np.dtype)
    return CfVariable(
        tuple(map(str, variable.dims)), variable if is_numpys else variable.values, attrs
    )


def as_group(dataset: xr.Dataset) -> Group:
    variables = {str(name): _as_variable(variable) for name, variable in dataset.variables.items()}
    return Group(variables, dataset.attrs, is_decoded=True)


def with_bounds_from_its_store(frame: Frame, array: xr.DataArray) -> Frame:
    """Add the coordinates' bounds from the array's file. A DataArray keeps only their name."""
    bounded = {
        str(name)
        for name, coord in array.coords.variables.items()
        if name in frame.coords and "bounds" in coord.attrs | coord.encoding
    }
    if not bounded:
        return frame
    coords, axes = dict(frame.coords), {}
    with opened_store(path) if (path := _store_of(array)) else nullcontext() as container:
        group = container.open_group("") if container else Group({}, {})
        for name in bounded & group.variables.keys():
            stored, labels = group.decoded(name).values, np.asarray(coords[name].values)
            if (bounds := group.bounds_of(name)) is not None:
                coords[name] = coords[name]._replace(bounds=_bounds_at(labels, stored, bounds))
                axes[name] = time_axis(
                    Frame({}, {name: Coordinate((name,), stored, bounds=bounds)})
                )
    for name in bounded:  # open_mfdataset names only its first file, and arithmetic none
        coord = coords[name]
        if coord.bounds is None and len(coord.dims) == 1 and is_dates(coord.values):
            bounds = bounds_like(np.asarray(coord.values), axes.get(name))
            lost = {LOST_BOUNDS: "true"} if bounds is None else {}
            coords[name] = coord._replace(bounds=bounds, attrs={**coord.attrs, **lost})
    return replace(frame, coords=coords)


def _bounds_at(labels: Array, stored: Array, bounds: Array) -> Array | None:
    """Those of some of a file's labels. A table of positions must be the whole."""
    if stored.ndim != 1:
        return bounds if np.array_equal(labels, stored, stored.dtype.kind == "f") else None
    places = {label: place for place, label in enumerate(stored)}
    if len(places) < stored.size or not all(label in places for label in labels.flat):
        return None
    return np.asarray(bounds[[places[label] for label in labels.flat]].reshape(*labels.shape, -1))


def with_bounds_from(group: Group, frame: Frame) -> Frame:
    coords = dict(frame.coords)
    for name in coords.keys() & group.variables.keys():
        bounds = group.bounds_of(name)
        if bounds is not None and bounds.shape[:-1] == coords[name].values.shape:
            coords[name] = coords[name]._replace(bounds=bounds)
    return replace(frame, coords=coords)


def split_dataset(dataset: xr.Dataset) -> tuple[dict[str, xr.DataArray], Group]:
    """The variables that go through the engine, and those that are stored as they are.

    The coordinates, bounds and grid mappings of the first are in neither: their frames have those.
    """
    group = as_group(dataset)
    named = [name for array in dataset.data_vars.values() for name in _mapping_names(array)]
    mappings = [
        name
        for name, variable in group.variables.items()
        if not variable.dims
        and is_grid_mapping(name, Coordinate((), variable.values, variable.attrs), named)
    ]
    dataset = dataset.set_coords(mappings)
    bounds = {name: group.name_of_bounds(name) for name in map(str, dataset.coords)}
    arrays = {
        str(name): array
        for name, array in dataset.data_vars.items()
        if name not in bounds.values() and not _is_stored_as_it_is(array)
    }
    if not arrays:
        raise PropagateError("the Dataset has no variable of floats. Save it with xarray.")
    for name, array in arrays.items():
        if not name or "/" in name or name != name.strip() or name.startswith("."):
            raise PropagateError(f"a store cannot have a variable named {name!r}. Rename it.")
        if not array.size or len(set(array.dims)) < array.ndim:
            raise PropagateError(f"{name} is empty, or has a dimension twice: {array.sizes}.")
    used = {str(name) for array in arrays.values() for name in (array.name, *array.coords)}
    used |= set(filter(None, map(bounds.get, used)))
    rest = {name: variable for name, variable in group.variables.items() if name not in used}
    return arrays, group._replace(variables=rest)


def _is_stored_as_it_is(array: xr.DataArray) -> bool:
    """Texts and dates are, and so are flags and counts that need no decoding and fit in memory."""
    kind = getattr(array.dtype, "kind", "O")
    is_plain = array.attrs.keys().isdisjoint(PACKING_ATTRIBUTES) and array.size <= _MOST_AS_THEY_ARE
    return is_plain if kind in "biu" else kind not in "fc"
