"""Where each date or level begins and ends. CF keeps that in a variable beside the coordinate."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import xarray as xr

from propagate.raster.axes import horizontal_kind
from propagate.raster.dates import is_dates
from propagate.raster.frame import Frame


def name_of_bounds(coord: xr.DataArray | xr.Variable) -> str | None:
    """The name that a coordinate gives its bounds. `decode_coords="all"` moves it to `encoding`."""
    name = coord.attrs.get("bounds", coord.encoding.get("bounds"))
    return name if isinstance(name, str) else None


def bounds_variable(dataset: xr.Dataset, coord: Hashable) -> str | None:
    """The name of a coordinate's bounds: those that it names, or usual ones that enclose it.

    Assigning an array to a Dataset drops the attribute that names them.
    """
    own = dataset.variables[coord]
    for name in filter(None, (name_of_bounds(own), f"{coord}_bnds", f"{coord}_bounds")):
        bounds = dataset.variables.get(name)
        if bounds is None or bounds.dims[:-1] != own.dims or bounds.shape[-1:] != (2,):
            continue
        ends, values = bounds.values, own.values
        if is_dates(ends) != is_dates(values) or not (is_dates(ends) or ends.dtype.kind in "iuf"):
            continue
        if (
            name == name_of_bounds(own)
            or ((ends.min(-1) <= values) & (values <= ends.max(-1))).all()
        ):
            return name
    return None


def bounds_in(dataset: xr.Dataset, of_maps_too: bool = False) -> xr.Dataset:
    """Each coordinate's bounds, as `NAME_bounds`. Those of x and y only with `of_maps_too`."""
    found = {}
    for name, coord in dataset.variables.items():
        is_wanted = coord.ndim < 2 and (of_maps_too or not horizontal_kind(str(name), coord.attrs))
        if is_wanted and (own := bounds_variable(dataset, name)):
            found[f"{name}_bounds"] = xr.Variable((*coord.dims, "two ends"), dataset[own].values)
    return xr.Dataset(found)


def with_bounds(frame: Frame, bounds: xr.Dataset) -> Frame:
    """A frame whose coordinates have the bounds that `bounds_in` has found."""
    coords = dict(frame.coords)
    for name, coord in frame.coords.items():
        found = bounds.variables.get(f"{name}_bounds")
        if found is not None and found.shape[:-1] == coord.values.shape:
            coords[name] = coord._replace(bounds=found.values)
    return replace(frame, coords=coords)
