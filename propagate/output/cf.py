"""What a NetCDF or Zarr output holds besides its values, by the CF conventions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from propagate.output.attributes import plain
from propagate.output.variable import Attributes, Contents, Tags, Variable
from propagate.raster.dataarray import to_xarray
from propagate.raster.dates import fields_of, is_dates, show_date
from propagate.raster.frame import GRID_MAPPING, Frame
from propagate.raster.grid import Grid

_IN_DEGREES = {
    ("lat", "latitude"): ("latitude", "degrees_north", 90),
    ("lon", "longitude"): ("longitude", "degrees_east", 360),
}


@dataclass(frozen=True)
class CfLayout:
    coordinates: xr.Dataset
    """All but the results themselves, for xarray to write."""
    variables: tuple[Variable, ...]
    """With the names and all the attributes that they have in the store."""
    is_dataset: bool

    @classmethod
    def of(cls, contents: Contents) -> CfLayout:
        own = [_coordinates_of(one.frame.with_centres()) for one in contents.variables]
        companions = [] if contents.companions is None else [contents.companions]
        fullest_first = sorted(own, key=lambda one: "bounds" not in one.dims)
        coordinates = xr.merge([*fullest_first, *companions], compat="override", join="override")
        packs_unsigned = any(one.dtype.startswith("uint") for one in contents.variables)
        version = "1.11" if packs_unsigned else "1.10"  # the first to allow that
        coordinates.attrs = {"Conventions": f"CF-{version}", **contents.attrs}
        variables = []
        for variable, its_own in zip(contents.variables, own, strict=True):
            is_taken = variable.name in (*coordinates.variables, *variable.frame.dims)
            name = f"{variable.name}_values" if is_taken else variable.name
            variables.append(replace(variable, name=name, attrs=_attrs(variable, its_own)))
        return cls(coordinates, tuple(variables), contents.companions is not None)

    @property
    def coordinate_encodings(self) -> dict[Hashable, dict[str, object]]:
        """CF allows no missing values in coordinates, where xarray would declare NaN."""
        kept = ("units", "dtype")
        return {
            name: {key: one.encoding[key] for key in kept if key in one.encoding}
            | {"_FillValue": None}
            for name, one in self.coordinates.variables.items()
        }

    def holders_of(self, tags: Sequence[Tags]) -> dict[str, Tags]:
        """By the name of their variable. Those of a single result are global, under ""."""
        names = [one.name for one in self.variables] if self.is_dataset else [""]
        return dict(zip(names, tags, strict=True))


def _coordinates_of(frame: Frame) -> xr.Dataset:
    empty = to_xarray(frame, np.broadcast_to(np.float32(0), frame.shape), {}, "values")
    coordinates = xr.Dataset(coords=empty.coords).reset_coords().copy()
    grid = frame.grid
    if grid and _is_given_by_its_axes(grid):
        coordinates = coordinates.drop_vars(GRID_MAPPING)
    for name, coord in coordinates.variables.items():
        coord.attrs = _described(str(name), coord, frame)
    return _with_bounds(coordinates, frame)


def _is_given_by_its_axes(grid: Grid) -> bool:
    has_steps = grid.transform and grid.is_rectilinear and min(grid.height, grid.width) > 1
    return bool(has_steps) and not (grid.crs or grid.point)


def _described(name: str, coord: xr.Variable, frame: Frame) -> dict[Any, Any]:
    """CF knows an axis by its attributes, where xarray's users go by its name."""
    attrs = dict(coord.attrs)
    if name == GRID_MAPPING:
        return {"long_name": "coordinate reference system"} | attrs
    if "standard_name" in attrs:
        return attrs
    if name == "time" and is_dates(coord.data):
        return attrs | {"standard_name": "time"}
    for names, (standard_name, units, limit) in _IN_DEGREES.items():
        if name.lower() in names and coord.dims == (name,) and coord.dtype.kind in "iuf":
            has_degrees = attrs.get("units", units) == units and abs(coord.values).max() <= limit
            if has_degrees and (frame.crs is None or frame.crs.startswith("GEOG")):
                return attrs | {"standard_name": standard_name, "units": units}
    return {"long_name": name} | attrs


def _with_bounds(coordinates: xr.Dataset, frame: Frame) -> xr.Dataset:
    """Dates and their bounds must be counted in one way."""
    for name, coord in frame.coords.items():
        if coord.bounds is None:
            continue
        bounds = xr.Variable((*coord.dims, "bounds"), coord.bounds)
        own = coordinates[name].variable.copy(deep=False)
        own.attrs["bounds"] = f"{name}_bounds"
        if is_dates(coord.values):
            since = f"seconds since {show_date(min(fields_of(coord.bounds))[:3])}"
            own.encoding = bounds.encoding = {"units": since, "dtype": "f8"}
        coordinates = coordinates.assign({name: own, f"{name}_bounds": bounds})
    return coordinates


def _attrs(variable: Variable, coordinates: xr.Dataset) -> Attributes:
    attrs: dict[str, Any] = {"long_name": variable.long_name}
    if variable.units:
        attrs["units"] = variable.units
    bounds = {one.attrs.get("bounds") for one in coordinates.variables.values()}
    auxiliary = [str(name) for name in coordinates.data_vars if name not in bounds]
    if GRID_MAPPING in coordinates and variable.frame.crs:
        attrs["grid_mapping"] = GRID_MAPPING
    if auxiliary:
        attrs["coordinates"] = " ".join(auxiliary)
    if variable.cell_methods:
        attrs["cell_methods"] = variable.cell_methods
    if packing := variable.packing:
        attrs |= {"scale_factor": packing.scale, "add_offset": packing.offset}
    return attrs | dict(variable.attrs)


def for_json(attrs: Attributes) -> dict[str, Any]:
    return {name: plain(value) for name, value in attrs.items()}
