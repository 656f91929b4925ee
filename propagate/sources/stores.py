"""Open a variable of a NetCDF file or a Zarr store, with its time axis and other labels."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyproj
import xarray as xr

from propagate.errors import PropagateError, optional_module, unknown
from propagate.raster.array import Array
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.window import Window
from propagate.sources.coordinates import frame_of
from propagate.sources.field import Field, Origin
from propagate.sources.identity import Stamp
from propagate.sources.metadata import Declared, decoding, require_real, tagged_units
from propagate.sources.spec import FileSpec

_SAMPLE_SIDE = 256


@dataclass(frozen=True)
class StoreSource:
    variable: xr.Variable = field(repr=False)
    name: str
    stamp: Stamp

    def read(self, window: Window) -> tuple[Array, None]:
        # Zarr takes a store that is out of sight for one whose chunks are all empty.
        self.stamp.require_unchanged()
        with _reading(self.name):
            return self.variable[window].values, None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except PropagateError:
        raise
    except Exception as error:  # each codec and storage library has errors of its own
        raise PropagateError(
            f"cannot read {name}: {error}. It may be truncated, damaged or of another format."
        ) from error


def open_dataset(path: str, name: str) -> xr.Dataset:
    """Lazily, and with the codes as stored."""
    options: dict[str, Any] = {"engine": "netcdf4"}
    if os.path.isdir(path):
        optional_module("zarr", "zarr", f"reading {name}")
        options = {"engine": "zarr", "consolidated": False}
    else:
        optional_module("netCDF4", "netcdf", f"reading {name}")
    with _reading(name):
        dataset = xr.open_dataset(path, decode_cf=False, cache=False, **options)
        if os.path.isfile(path):
            _require_whole(path)
        raw = {key: False for key in dataset.data_vars if dataset[key].ndim >= 2}
        return xr.decode_cf(dataset, mask_and_scale=raw, decode_timedelta=False)  # type: ignore[arg-type]


def _require_whole(path: str) -> None:
    """netCDF reads the missing end of a classic file as zeros, unless it is opened from memory."""
    import netCDF4

    with open(path, "rb") as file:
        if file.read(3) != b"CDF":
            return
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    store = xr.backends.NetCDF4DataStore.open(path)  # type: ignore[no-untyped-call]
    with store, store.lock:  # the library is not thread-safe
        try:
            with netCDF4.Dataset("in memory", memory=memoryview(content)) as dataset:
                dataset.set_auto_maskandscale(False)
                for variable in dataset.variables.values():
                    if variable.ndim and variable.size:
                        variable[(-1,) * variable.ndim]
        except (OSError, RuntimeError):
            raise OSError("it is shorter than its header says") from None


def open_store(spec: FileSpec) -> Field:
    stamp = Stamp.of(spec.path)
    dataset = open_dataset(spec.path, spec.name)
    array = _select_bands(_choose_variable(dataset, spec), spec)
    require_real(array.dtype, spec.name)
    sides = (1, 1, *array.shape)[-2:]
    require_supported(spec.name, int(np.prod(array.shape[:-2])), Grid(sides[0], sides[1]))
    for key in (array.attrs.get("grid_mapping"), "crs", "spatial_ref"):
        if key in dataset.variables:
            array = array.assign_coords({key: xr.Variable((), 0, dataset[key].attrs)})
            break
    with _reading(spec.name):
        frame, remarks = _with_crs(frame_of(array), spec.name)
    source = StoreSource(array.variable, spec.name, stamp)
    middle = tuple(slice(max(0, n - _SAMPLE_SIDE) // 2, (n + _SAMPLE_SIDE) // 2) for n in sides)
    sample = ((slice(0, 1),) * array.ndim + middle)[-array.ndim :] if array.ndim else ()

    declared = Declared(array.dtype, _default_fill(array, spec) | array.attrs, cf=True)
    found = decoding(declared, spec, spec.name, lambda: source.read(sample)[0])
    return Field(
        spec.name,
        frame,
        declared.code_dtype,
        source,
        encodings=(found.encoding,),
        units=spec.units or tagged_units(array.attrs),
        long_name=array.attrs.get("long_name"),
        blocks=array.encoding.get("preferred_chunks", {}),
        origin=Origin(spec, (spec.path,)),
        notes=(f"variable {array.name}", *found.notes),
        warnings=(*found.warnings, *remarks),
    )


def _default_fill(array: xr.DataArray, spec: FileSpec) -> dict[str, Any]:
    """What netCDF leaves in cells that were never written. It does not count for bytes."""
    if os.path.isdir(spec.path) or array.dtype.itemsize == 1 or "_Unsigned" in array.attrs:
        return {}
    import netCDF4

    return {"_FillValue": netCDF4.default_fillvals[array.dtype.str[1:]]}


def _raster_names(dataset: xr.Dataset) -> list[str]:
    bounds = {variable.attrs.get("bounds") for variable in dataset.variables.values()}
    return [str(k) for k, array in dataset.data_vars.items() if array.ndim >= 2 and k not in bounds]


def _choose_variable(dataset: xr.Dataset, spec: FileSpec) -> xr.DataArray:
    names = _raster_names(dataset)
    if spec.var is not None and spec.var not in dataset.data_vars:
        raise PropagateError(f"{spec.name}: {unknown('variable', spec.var, names)}")
    if spec.var is None and len(names) != 1:
        listed = f"Choose one with var=: {', '.join(names)}." if names else ""
        raise PropagateError(f"{spec.name} holds {len(names)} rasters. {listed}")
    return dataset[spec.var or names[0]]


def _select_bands(array: xr.DataArray, spec: FileSpec) -> xr.DataArray:
    """`band=` counts along the one axis, besides rows and columns, that has several entries."""
    if spec.band is None:
        return array
    spatial = frame_of(array).spatial or array.dims[-2:]
    others = [dim for dim in array.dims if dim not in spatial]
    stacks = [dim for dim in others if array.sizes[dim] > 1] or others[:1]
    if len(stacks) > 1:
        raise PropagateError(
            f"{spec.name}: band= could count along any of {stacks}. Select in Python, with .isel()."
        )
    (first, last), count = spec.band, array.sizes[stacks[0]] if stacks else 1
    if last > count:
        raise PropagateError(f"{spec.name} has no band {last}; it has {count}.")
    return array.isel(
        {dim: slice(first - 1, last) if last > first else first - 1 for dim in stacks}
    )


def _with_crs(frame: Frame, name: str) -> tuple[Frame, list[str]]:
    """CF lets longitude and latitude go without a datum."""
    if frame.grid is None or frame.grid.crs or frame.spatial[1] not in frame.coords:
        return frame, []
    units = str(frame.coords[frame.spatial[1]].attrs.get("units", "")).lower()
    if not (units.startswith("degree") and units.endswith(("east", "_e", "ee", "se"))):
        return frame, []
    grid = replace(frame.grid, crs=pyproj.CRS("EPSG:4326").to_wkt())
    return replace(frame, grid=grid), [f"{name} has longitudes but no datum. WGS 84 is assumed."]
