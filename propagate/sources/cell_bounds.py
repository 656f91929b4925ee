"""Where each date or level begins and ends. CF keeps that in a variable beside the coordinate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xarray as xr

from propagate.raster.axes import horizontal_kind
from propagate.raster.dates import is_dates
from propagate.raster.frame import Frame


def name_of_bounds(coord: xr.DataArray | xr.Variable) -> str | None:
    """`decode_coords="all"` moves it to the encoding."""
    name = coord.attrs.get("bounds", coord.encoding.get("bounds"))
    return name if isinstance(name, str) else None


def bounds_in(dataset: xr.Dataset) -> xr.Dataset:
    """Under the names of their coordinates, with `_bounds`. A grid says its own."""
    found = {}
    for name, coord in dataset.variables.items():
        bounds = dataset.variables.get(name_of_bounds(coord))
        if bounds is None or coord.ndim > 1 or horizontal_kind(str(name), coord.attrs):
            continue
        if bounds.dims[:-1] == coord.dims and bounds.shape[-1:] == (2,):
            found[f"{name}_bounds"] = xr.Variable((*coord.dims, "two ends"), bounds.values)
    return xr.Dataset(found)


def with_bounds(frame: Frame, bounds: xr.Dataset) -> Frame:
    """`bounds` are from `bounds_in`. Those that miss their coordinate are stale, and left out."""
    coords = dict(frame.coords)
    for name, coord in frame.coords.items():
        if (found := bounds.variables.get(f"{name}_bounds")) is None:
            continue
        ends, values = found.values, np.asarray(coord.values)
        is_alike = is_dates(ends) == is_dates(values) and ends.shape[:-1] == values.shape
        if is_alike and ((ends.min(-1) <= values) & (values <= ends.max(-1))).all():
            coords[name] = coord._replace(bounds=ends)
    return replace(frame, coords=coords)
