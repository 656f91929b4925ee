"""What a NetCDF or Zarr output holds besides its values, by the CF conventions."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from propagate.output.variable import Variable
from propagate.raster.array import Array
from propagate.raster.dataarray import to_xarray
from propagate.raster.frame import GRID_MAPPING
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
        if packing := variable.packing:
            attrs |= {"scale_factor": packing.scale, "add_offset": packing.offset}
        return cls(coordinates, name, (*one_map, *one_tile), attrs)

    @property
    def coordinate_encodings(self) -> dict[Hashable, dict[str, None]]:
        """CF allows no missing values in coordinates, where xarray would declare NaN."""
        return {name: {"_FillValue": None} for name in self.coordinates.variables}


def with_window(array: Array, window: Window) -> tuple[Array, Window]:
    """The encoder of both formats, whose libraries compress for themselves."""
    return array, window


def require_complete(missing_pixels: int) -> None:
    if missing_pixels:
        raise OSError(f"{missing_pixels} of its pixels never arrived")
