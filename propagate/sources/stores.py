"""Open a variable of a NetCDF file or a Zarr store, with its time axis and other labels."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyproj
import xarray as xr

from propagate.errors import PropagateError, optional_module, unknown
from propagate.raster.array import Array
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.window import Window
from propagate.sources.coordinates import frame_of
from propagate.sources.field import Field, Origin
from propagate.sources.identity import Files, Identity
from propagate.sources.metadata import BandMetadata, decoding, require_real
from propagate.sources.netcdf import NetcdfFile
from propagate.sources.spec import FileSpec
from propagate.sources.tag_values import meaning_of_file, tagged_units

_SAMPLE_SIDE = 256


Access = Callable[[], AbstractContextManager[None]]
"""Gives the context within which a store's arrays may be read."""


@dataclass(frozen=True)
class StoreSource:
    variable: xr.Variable = field(repr=False)
    name: str
    files: Files
    access: Access

    def read(self, window: Window) -> tuple[Array, None]:
        # Zarr takes a store that is out of sight for one whose chunks are all empty.
        with self.files.watched(), _reading(self.name), self.access():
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


def read_attributes(path: str) -> dict[str, str]:
    """The global ones, as text."""
    with _opened(path, path) as (dataset, _):
        return {str(name): str(value) for name, value in dataset.attrs.items()}


@contextmanager
def _opened(path: str, name: str) -> Iterator[tuple[xr.Dataset, Access]]:
    """Lazily, and with the rasters' codes as stored. After this block, reading needs the access."""
    access: Access = nullcontext
    if os.path.isdir(path):
        optional_module("zarr", "zarr", f"reading {name}")
        open_raw = partial(_open_zarr, path)
    else:
        optional_module("netCDF4", "netcdf", f"reading {name}")
        file = NetcdfFile(path)
        access, open_raw = file.access, partial(file.open_raw)
    with _reading(name), access():
        dataset = open_raw()
        rasters = {key: False for key in dataset.data_vars if dataset[key].ndim >= 2}
        yield xr.decode_cf(dataset, mask_and_scale=rasters, decode_timedelta=False), access  # type: ignore[arg-type]


def _open_zarr(path: str) -> xr.Dataset:
    return xr.open_dataset(path, engine="zarr", consolidated=False, decode_cf=False, cache=False)


def open_store(spec: FileSpec) -> Field:
    # A file that is replaced while it is being opened would get its successor's identity.
    named = Files.of([spec.path] if os.path.isfile(spec.path) else [])
    with named.watched(), _opened(spec.path, spec.name) as (dataset, access):
        array = select_bands(_choose_variable(dataset, spec), spec)
        require_real(array.dtype, spec.name)
        *_, height, width = (1, 1, *array.shape)
        require_supported(spec.name, math.prod(array.shape[:-2]), Grid(height, width))
        for key in (array.attrs.get("grid_mapping"), "crs", "spatial_ref"):
            if key in dataset.variables:
                array = array.assign_coords({key: xr.Variable((), 0, dataset[key].attrs)})
                break
        frame, remarks = _with_crs(frame_of(array), spec.name)
    files = named if named.paths else _zarr_files(spec.path, array)
    source = StoreSource(array.variable, spec.name, files.for_reader(), access)

    declared = BandMetadata(array.dtype, _default_fill(array, spec) | array.attrs, cf=True)
    found = decoding(declared, spec, spec.name, lambda: source.read(_sample_window(array.shape))[0])
    encodings, units = (found.encoding,), spec.units or tagged_units(array.attrs)
    return Field(
        spec.name,
        frame,
        declared.code_dtype,
        source,
        encodings=encodings,
        units=units,
        long_name=array.attrs.get("long_name"),
        tile_shape=array.encoding.get("preferred_chunks", {}),
        meaning=meaning_of_file(dataset.attrs, spec),
        origin=Origin(spec, Identity(spec.path, files, encodings, units, frame.grid)),
        notes=(f"variable {array.name}", *found.notes),
        warnings=(*found.warnings, *remarks),
    )


def _zarr_files(store: str, array: xr.DataArray) -> Files:
    """Those of the variable and of its coordinates. The store's other variables may be huge."""
    names = [array.name, *sorted(map(str, array.coords))]
    return Files.of(os.path.join(store, str(name)) for name in names)


def _sample_window(shape: tuple[int, ...]) -> Window:
    """The middle of the first map."""
    first_map = [slice(0, 1) for _ in shape[:-2]]
    middle = [slice(max(0, n - _SAMPLE_SIDE) // 2, (n + _SAMPLE_SIDE) // 2) for n in shape[-2:]]
    return (*first_map, *middle)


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


def select_bands(array: xr.DataArray, spec: FileSpec) -> xr.DataArray:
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
