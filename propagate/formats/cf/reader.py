"""Open a variable of a NetCDF file or a Zarr store, with its time axis and other labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import xarray as xr

from propagate.conventions.band_metadata import (
    BandMetadata,
    counts_downwards,
    history_in,
    holds_classes,
    meaning_of_file,
    tagged_units,
)
from propagate.conventions.decoding import decoding, require_real
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.cf.chunks import ChunkedVariable, DirectReader, Selection
from propagate.formats.cf.containers import Container, container_at, reading_store, with_bounds
from propagate.formats.cf.coordinates import frame_of, locate_array
from propagate.formats.cf.variables import choose_variable
from propagate.formats.field import Field, Origin
from propagate.formats.identity import Files, Identity
from propagate.formats.netcdf.chunks import Hdf5Variable
from propagate.formats.zarr.store import FilesByWindow, ZarrStore
from propagate.numerics.arrays import Array
from propagate.raster.grid import Grid, require_supported
from propagate.raster.indexing import Window

_SAMPLE_SIDE = 256


Access = Callable[[], AbstractContextManager[None]]
"""Gives the context within which a store's arrays may be read."""


@dataclass(frozen=True)
class StoreSource:
    """Reads a variable's codes: straight from its chunks if it can, and else through xarray."""

    variable: xr.Variable = field(repr=False)
    name: str
    files: Files
    access: Access
    direct: DirectReader | None
    files_by_window: FilesByWindow | None
    """None for a store that is one file, or remote."""

    def read(self, window: Window) -> tuple[Array, None]:
        # Zarr takes a store that is out of sight for one whose chunks are all empty.
        paths = self.files_by_window(window) if self.files_by_window else None
        with self.files.watched(paths), reading_store(self.name):
            if self.direct and (codes := self.direct.read(window)) is not None:
                return codes, None
            with self.access():
                return self.variable[window].values, None


def open_store(spec: FileSpec, direct: bool = True) -> Field:
    """Read a variable's metadata. `direct=False` leaves all its chunks to the store's library."""
    named = Files.before_opening(spec.path)
    container, wanted = container_at(spec.path, spec.name), spec
    with named.watched(), reading_store(spec.name), container.access():
        if isinstance(container, ZarrStore) and (parent := container.in_its_group()):
            container, variable = parent
            wanted = replace(spec, var=variable)
        chosen = choose_variable(container, wanted)
        bands = _band_index(chosen.array, spec)
        array = chosen.array.isel(bands)
        require_real(array.dtype, spec.name)
        *_, height, width = (1, 1, *array.shape)
        require_supported(spec.name, math.prod(array.shape[:-2]), Grid(height, width))
        located = locate_array(array.drop_encoding())
        frame = with_bounds(located.frame, chosen.bounds.isel(bands, missing_dims="ignore"))
        path = chosen.paths[str(array.name)]
        selection, by_window = tuple(bands.get(dim, slice(None)) for dim in chosen.array.dims), None
        declared = BandMetadata(
            array.dtype,
            dict(array.attrs),
            outer_tags=chosen.group_attrs,
            is_of_a_file=True,
            cf=True,
        )
        if isinstance(container, ZarrStore):
            by_window = container.files_by_window(path, selection)
            names = [str(array.name), *sorted(map(str, array.coords))]
            files = container.files_of([chosen.paths.get(name, name) for name in names])
            declared = container.with_fill_value(declared, path, spec)
            chosen.warnings.extend(container.warnings)
        else:
            files = named if named.paths else Files.of_one(container.file)
            declared = replace(declared, default_fill=_default_fill(array))
        reader = _direct_reader(container, path, chosen.array, selection) if direct else None
    source = StoreSource(array.variable, spec.name, files, container.access, reader, by_window)
    decoded = decoding(
        declared, spec, spec.name, lambda: source.read(_sample_window(array.shape))[0]
    )
    units = spec.units or tagged_units(array.attrs)
    warnings = [f"{spec.name} {text}" for text in (*chosen.warnings, *located.warnings)]
    return Field(
        spec.name,
        frame,
        declared.code_dtype,
        source,
        encodings=(decoded.encoding,),
        screen=decoded.screen,
        units=units,
        long_name=array.attrs.get("long_name"),
        tile_shape=array.encoding.get("preferred_chunks", {}),
        meaning=meaning_of_file(chosen.global_attrs | array.attrs, spec),
        variable=path,
        history=history_in(chosen.global_attrs),
        is_categorical=holds_classes(array.attrs, spec),
        counts_downwards=counts_downwards(array.attrs),
        origin=Origin(
            spec, Identity(spec.path, files, (decoded.as_stated,), units, located.frame.grid)
        ),
        notes=(f"variable {path}", *decoded.notes, *located.notes, *files.notes),
        warnings=(*decoded.warnings, *warnings),
    )


def _direct_reader(
    container: Container, path: str, whole: xr.DataArray, selection: Selection
) -> DirectReader | None:
    variable: ChunkedVariable | None
    if isinstance(container, ZarrStore):
        variable = container.chunks_of(path)
    else:
        variable = Hdf5Variable(container, path) if whole.encoding.get("zlib") else None
    dtype = whole.dtype.newbyteorder("=")
    return None if variable is None else DirectReader(variable, whole.shape, dtype, selection)


def _sample_window(shape: tuple[int, ...]) -> Window:
    """The middle of the first map."""
    first_map = [slice(0, 1) for _ in shape[:-2]]
    middle = [slice(max(0, n - _SAMPLE_SIDE) // 2, (n + _SAMPLE_SIDE) // 2) for n in shape[-2:]]
    return (*first_map, *middle)


def _default_fill(array: xr.DataArray) -> float | None:
    """What netCDF leaves in cells that were never written. It does not count for bytes."""
    if array.dtype.itemsize == 1 or not array.attrs.keys().isdisjoint(("_Unsigned", "_FillValue")):
        return None
    import netCDF4

    return cast(float, netCDF4.default_fillvals[array.dtype.str[1:]])


def select_bands(array: xr.DataArray, spec: FileSpec) -> xr.DataArray:
    return array if spec.band is None else array.isel(_band_index(array, spec))


def _band_index(array: xr.DataArray, spec: FileSpec) -> dict[Hashable, int | slice]:
    """The index for `band=`, along the one axis besides rows and columns with several entries."""
    if spec.band is None:
        return {}
    spatial = frame_of(array.drop_encoding()).spatial or array.dims[-2:]
    others = [dim for dim in array.dims if dim not in spatial]
    stacks = [dim for dim in others if array.sizes[dim] > 1] or others[:1]
    if len(stacks) > 1:
        raise PropagateError(
            f"{spec.name}: band= could count along any of {stacks}. Select in Python, with .isel()."
        )
    count = array.sizes[stacks[0]] if stacks else 1
    first, last = spec.band_range(_band_names(array, stacks))
    if last > count:
        raise PropagateError(f"{spec.name} has no band {last}; it has {count}.")
    return {dim: slice(first - 1, last) if last > first else first - 1 for dim in stacks}


def _band_names(array: xr.DataArray, stacks: list[Hashable]) -> list[str]:
    """The texts that label the entries of a stack. rioxarray has them in `long_name`."""
    for coord in array.coords.values():
        if list(coord.dims) == stacks and coord.dtype.kind in "OUT":
            return list(map(str, np.ravel(coord.values)))
    names = array.attrs.get("long_name")
    is_per_band = isinstance(names, tuple) and stacks and len(names) == array.sizes[stacks[0]]
    return list(map(str, names or ())) if is_per_band else []
