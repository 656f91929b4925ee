"""Write NetCDF and Zarr with CF metadata. xarray writes the coordinates, and chunks follow."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from propagate.errors import optional_module
from propagate.output.dataarray import to_xarray
from propagate.output.variable import Layer
from propagate.raster.array import Array
from propagate.raster.frame import GRID_MAPPING
from propagate.raster.window import Window


def _as_is(array: Array, window: Window) -> tuple[Array, Window]:
    return array, window


class _StoreWriter:
    encoder = staticmethod(_as_is)

    def __init__(self, layer: Layer) -> None:
        frame = layer.frame
        empty = to_xarray(frame, np.broadcast_to(np.float32(0), frame.shape), {}, layer.name)
        self.skeleton = xr.Dataset(
            coords=empty.coords, attrs={"Conventions": "CF-1.10"}
        ).reset_coords()
        self.encoding = {name: {"_FillValue": None} for name in self.skeleton.variables}
        self.name = (
            layer.name
            if layer.name not in {*self.encoding, *frame.dims}
            else f"{layer.name}_values"
        )
        sides = [min(layer.tile, side) for side in frame.shape[-2:]]
        self.chunks = (*[1] * (len(frame.dims) - len(sides)), *sides)
        self.attrs: dict[str, Any] = {"long_name": layer.long_name}
        if layer.units:
            self.attrs["units"] = layer.units
        if GRID_MAPPING in self.skeleton:
            self.attrs["grid_mapping"] = GRID_MAPPING
        if self.skeleton.data_vars:
            self.attrs["coordinates"] = " ".join(map(str, self.skeleton.data_vars))
        if layer.packing:
            self.attrs |= {"scale_factor": layer.packing.scale, "add_offset": layer.packing.offset}
        self.missing = math.prod(frame.shape)

    def require_complete(self) -> None:
        if self.missing:
            raise OSError(f"{self.missing} of its pixels never arrived")


class NetcdfWriter(_StoreWriter):
    def __init__(self, path: str, layer: Layer) -> None:
        optional_module("netCDF4", "netcdf", "writing NetCDF")
        super().__init__(layer)
        with _netcdf_errors():
            self.skeleton.to_netcdf(path, engine="netcdf4", encoding=self.encoding)
            self._store = xr.backends.NetCDF4DataStore.open(path, "a")  # type: ignore[no-untyped-call]
            self._dataset = dataset = self._store.ds
        # The library is not thread-safe, and inputs are read under the same lock.
        with _netcdf_errors(), self._store.lock:
            for dim, size in layer.frame.sizes.items():
                if dim not in dataset.dimensions:
                    dataset.createDimension(dim, size)
            self._variable = dataset.createVariable(
                self.name,
                layer.dtype,
                layer.frame.dims,
                compression="zlib",
                complevel=1,
                chunksizes=self.chunks or None,
                fill_value=layer.nodata,
            )
            self._variable.setncatts(self.attrs)
            self._variable.set_auto_maskandscale(False)

    def write(self, payload: tuple[Array, Window]) -> None:
        array, window = payload
        with _netcdf_errors(), self._store.lock:
            self._variable[window] = array
        self.missing -= array.size

    def finish(self, tags: Mapping[str, str]) -> None:
        self.require_complete()
        with _netcdf_errors():
            with self._store.lock:
                self._dataset.setncatts(tags)
            self._store.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._store.close()


@contextlib.contextmanager
def _netcdf_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(f"{error}; the disk may be full") from error


class ZarrWriter(_StoreWriter):
    """Zarr's format 2, which GDAL and older readers understand too."""

    def __init__(self, path: str, layer: Layer) -> None:
        self._zarr = optional_module("zarr", "zarr", "writing Zarr")
        super().__init__(layer)
        self._path = path
        self.skeleton.to_zarr(path, zarr_format=2, consolidated=False, encoding=self.encoding)
        self._group = self._zarr.open_group(path, mode="r+", zarr_format=2)
        crs = layer.frame.grid and layer.frame.grid.crs
        self._array = self._group.create_array(
            self.name,
            shape=layer.frame.shape,
            dtype=layer.dtype,
            chunks=self.chunks,
            fill_value=layer.nodata,
            attributes=self.attrs
            | {"_ARRAY_DIMENSIONS": list(layer.frame.dims)}
            | ({"_CRS": {"wkt": crs}} if crs else {}),
        )

    def write(self, payload: tuple[Array, Window]) -> None:
        array, window = payload
        self._array[window] = array
        self.missing -= array.size

    def finish(self, tags: Mapping[str, str]) -> None:
        self.require_complete()
        self._group.attrs.update(tags)
        self._zarr.consolidate_metadata(self._path, zarr_format=2)

    def close(self) -> None:
        """Zarr keeps nothing open."""
