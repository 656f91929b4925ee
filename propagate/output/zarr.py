"""Write Zarr's format 2, which GDAL and older readers understand too."""

from __future__ import annotations

import math
from collections.abc import Mapping

from propagate.errors import optional_module
from propagate.output.cf import CfLayout, require_complete, with_window
from propagate.output.variable import Variable
from propagate.raster.array import Array
from propagate.raster.window import Window


class ZarrWriter:
    encoder = staticmethod(with_window)

    def __init__(self, path: str, variable: Variable) -> None:
        self._zarr = optional_module("zarr", "zarr", "writing Zarr")
        self._path = path
        frame, layout = variable.frame, CfLayout.of(variable)
        self._missing_pixels = math.prod(frame.shape)
        layout.coordinates.to_zarr(
            path, zarr_format=2, consolidated=False, encoding=layout.coordinate_encodings
        )
        attributes: dict[str, object] = {**layout.attrs, "_ARRAY_DIMENSIONS": list(frame.dims)}
        if frame.grid and frame.grid.crs:
            attributes["_CRS"] = {"wkt": frame.grid.crs}  # where GDAL looks
        self._group = self._zarr.open_group(path, mode="r+", zarr_format=2)
        self._values = self._group.create_array(
            layout.name,
            shape=frame.shape,
            dtype=variable.dtype,
            chunks=layout.chunks,
            fill_value=variable.nodata,
            attributes=attributes,
        )

    def write(self, payload: tuple[Array, Window]) -> None:
        array, window = payload
        self._values[window] = array
        self._missing_pixels -= array.size

    def finish(self, tags: Mapping[str, str]) -> None:
        require_complete(self._missing_pixels)
        self._group.attrs.update(tags)
        self._zarr.consolidate_metadata(self._path, zarr_format=2)

    def close(self) -> None:
        """Zarr keeps nothing open."""
