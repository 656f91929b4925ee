"""Write NetCDF-4. xarray writes the coordinates, and the result follows chunk by chunk."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import xarray as xr

from propagate.errors import optional_module
from propagate.output.cf import CfLayout, require_complete, with_window
from propagate.output.variable import Variable
from propagate.raster.array import Array
from propagate.raster.window import Window
from propagate.sources.netcdf import exclusive


class NetcdfWriter:
    """Holds the file itself: in xarray's cache, the user's other files would push it out."""

    encoder = staticmethod(with_window)

    def __init__(self, path: str, variable: Variable) -> None:
        netcdf4 = optional_module("netCDF4", "netcdf", "writing NetCDF")
        layout = CfLayout.of(variable)
        coordinates = layout.coordinates.compute()  # lazy ones may need the lock to be read
        self._missing_pixels = math.prod(variable.frame.shape)
        with _library():
            self._dataset = netcdf4.Dataset(path, "w", format="NETCDF4")
            try:
                store = xr.backends.NetCDF4DataStore(self._dataset, mode="w", lock=False)  # type: ignore[no-untyped-call]
                coordinates.dump_to_store(store, encoding=layout.coordinate_encodings)
                self._create_variable(variable, layout)
            except BaseException:
                self._close_quietly()
                raise

    def _create_variable(self, variable: Variable, layout: CfLayout) -> None:
        for dim, size in variable.frame.sizes.items():
            if dim not in self._dataset.dimensions:
                self._dataset.createDimension(dim, size)
        self._values = self._dataset.createVariable(
            layout.name,
            variable.dtype,
            variable.frame.dims,
            compression="zlib",
            complevel=1,
            chunksizes=layout.chunks or None,
            fill_value=variable.nodata,
        )
        self._values.setncatts(layout.attrs)
        self._values.set_auto_maskandscale(False)

    def write(self, payload: tuple[Array, Window]) -> None:
        array, window = payload
        with _library():
            self._values[window] = array
        self._missing_pixels -= array.size

    def finish(self, tags: Mapping[str, str]) -> None:
        require_complete(self._missing_pixels)
        with _library():
            self._dataset.setncatts(tags)
            self._dataset.close()

    def close(self) -> None:
        with exclusive():
            self._close_quietly()

    def _close_quietly(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # flushing fails again on a full disk
            if self._dataset.isopen():
                self._dataset.close()


@contextlib.contextmanager
def _library() -> Iterator[None]:
    """Around every call into netCDF-C."""
    try:
        with exclusive():
            yield
    except RuntimeError as error:
        raise OSError(f"{error}; the disk may be full") from error
