"""What a NetCDF or Zarr output holds besides its values, by the CF conventions."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from propagate.output.variable import Variable
from propagate.raster.array import Array
from propagate.raster.dataarray import to_xarray
from propagate.raster.dates import fields_of, is_dates, show_date
from propagate.raster.frame import GRID_MAPPING, Frame
from propagate.raster.window import Window


@dataclass(frozen=True)
class CfLayout:
    coordinates: xr.Dataset
    """All but the result itself, for xarray to write."""
    name: str
    chunks: tuple[int, ...]
    attrs: dict[str, str | float]

    @classmethod
    def of(cls, variable: Variable) -> CfLayout:
        frame = variable.frame.with_centres()
        empty = to_xarray(frame, np.broadcast_to(np.float32(0), frame.shape), {}, variable.name)
        coordinates = xr.Dataset(coords=empty.coords, attrs={"Conventions": "CF-1.10"})
        coordinates = coordinates.reset_coords()
        is_taken = variable.name in coordinates.variables or variable.name in frame.dims
        name = f"{variable.name}_values" if is_taken else variable.name
        one_map = [1 for _ in frame.shape[:-2]]
        one_tile = [min(variable.tile, side) for side in frame.shape[-2:]]

        attrs: dict[str, str | float] = {"long_name": variable.long_name}
        if variable.units:
            attrs["units"] = variable.units
        if GRID_MAPPING in coordinates:
            attrs["grid_mapping"] = GRID_MAPPING
        if coordinates.data_vars:
            attrs["coordinates"] = " ".join(map(str, coordinates.data_vars))
        if variable.cell_methods:
            attrs["cell_methods"] = variable.cell_methods
        if packing := variable.packing:
            attrs |= {"scale_factor": packing.scale, "add_offset": packing.offset}
        return cls(_with_bounds(coordinates, frame), name, (*one_map, *one_tile), attrs)

    @property
    def coordinate_encodings(self) -> dict[Hashable, dict[str, object]]:
        """CF allows no missing values in coordinates, where xarray would declare NaN."""
        variables = self.coordinates.variables
        kept = ("units", "dtype")
        return {
            name: {key: one.encoding[key] for key in kept if key in one.encoding}
            | {"_FillValue": None}
            for name, one in variables.items()
        }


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


def with_window(array: Array, window: Window) -> tuple[Array, Window]:
    """The encoder of both formats, whose libraries compress for themselves."""
    return array, window


def require_complete(missing_pixels: int) -> None:
    if missing_pixels:
        raise OSError(f"{missing_pixels} of its pixels never arrived")
