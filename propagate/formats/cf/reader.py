"""Open a variable of a NetCDF file or a Zarr store, with its time axis and other labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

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
from propagate.formats.cf.chunks import ChunkedVariable, DirectReader, Selection, in_whole
from propagate.formats.cf.containers import container_at, reading_store
from propagate.formats.cf.coordinates import locate_grid
from propagate.formats.cf.grid_mapping import mapping_names
from propagate.formats.cf.group import CfVariable
from propagate.formats.cf.variables import choose_variable
from propagate.formats.field import Field, Origin
from propagate.formats.identity import Files, Identity
from propagate.formats.netcdf.chunks import Hdf5Variable
from propagate.formats.zarr.store import FilesByWindow, ZarrStore
from propagate.numerics.arrays import Array, indexed
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.indexing import Window

_SAMPLE_SIDE = 256


@dataclass(frozen=True)
class StoreSource:
    """Reads a variable's codes: straight from its chunks if it can, and else by its library."""

    variable: CfVariable = field(repr=False)
    selection: Selection
    name: str
    files: Files
    access: Callable[[], AbstractContextManager[None]]
    """Gives the context within which the store's library may be called."""
    direct: DirectReader | None
    files_by_window: FilesByWindow | None
    """None for a store that is one file, or remote."""

    def read(self, window: Window) -> tuple[Array, None]:
        whole = in_whole(window, self.selection, self.variable.shape)
        # Zarr takes a store that is out of sight for one whose chunks are all empty.
        paths = self.files_by_window(whole) if self.files_by_window else None
        with self.files.watched(paths), reading_store(self.name):
            if (codes := self.direct.read(whole) if self.direct else None) is None:
                with self.access():
                    codes = np.asarray(self.variable.data[whole or ...], self.variable.dtype)
        kept = (slice(None) if isinstance(part, slice) else 0 for part in self.selection)
        return indexed(codes, *kept), None


def open_store(spec: FileSpec, direct: bool = True) -> Field:
    """Read a variable's metadata. `direct=False` leaves all its chunks to the store's library."""
    file_before = Files.before_opening(spec.path)
    container, wanted = container_at(spec.path, spec.name), spec
    with file_before.watched(), reading_store(spec.name), container.access():
        if isinstance(container, ZarrStore) and (parent := container.in_its_group()):
            container, wanted = parent[0], replace(spec, var=parent[1])
        chosen = choose_variable(container, wanted)
        variable, path, attrs = chosen.variable, chosen.path, chosen.variable.attrs
        require_real(variable.dtype, spec.name)
        named_mappings = mapping_names(attrs.get("grid_mapping"), variable.dims)
        bands = band_index(chosen.labelled, attrs, spec)
        selection = tuple(bands.get(dim, slice(None)) for dim in variable.dims)
        labelled = chosen.labelled.selected(bands)
        *_, height, width = (1, 1, *labelled.shape)
        require_supported(spec.name, labelled.bands, Grid(height, width))
        located = locate_grid(labelled, attrs, named_mappings)
        declared = BandMetadata(
            variable.dtype, dict(attrs), outer_tags=chosen.group_attrs, is_of_a_file=True, cf=True
        )
        chunked: ChunkedVariable | None
        if isinstance(container, ZarrStore):
            by_window, chunked = container.files_by_window(path), container.chunks_of(path)
            files, chunk_warnings = container.files_of(chosen.paths)
            declared = container.with_fill_value(declared, path, spec)
            chosen.warnings.extend(chunk_warnings)
        else:
            by_window, chunked = None, Hdf5Variable(container, path) if variable.tile else None
            files = file_before if file_before.paths else Files.of_one(container.file)
            declared = replace(declared, default_fill=_default_fill(variable))

    reader = DirectReader(chunked, variable.shape, variable.dtype) if chunked and direct else None
    source = StoreSource(variable, selection, spec.name, files, container.access, reader, by_window)
    decoded = decoding(
        declared, spec, spec.name, lambda: source.read(_sample_window(labelled.shape))[0]
    )
    units = spec.units or tagged_units(attrs)
    identity = Identity(spec.path, files, (decoded.as_stated,), units, located.frame.grid)
    warnings = [f"{spec.name} {text}" for text in (*chosen.warnings, *located.warnings)]
    return Field(
        spec.name,
        located.frame,
        declared.code_dtype,
        source,
        encodings=(decoded.encoding,),
        screen=decoded.screen,
        units=units,
        long_name=attrs.get("long_name"),
        tile_shape=dict(zip(variable.dims, variable.tile, strict=False)),
        meaning=meaning_of_file({**chosen.global_attrs, **attrs}, spec),
        variable=path,
        history=history_in(chosen.global_attrs),
        is_categorical=holds_classes(attrs, spec),
        counts_downwards=counts_downwards(attrs),
        origin=Origin(spec, identity),
        notes=(f"variable {path}", *decoded.notes, *located.notes, *files.notes),
        warnings=(*decoded.warnings, *warnings),
    )


def _sample_window(shape: tuple[int, ...]) -> Window:
    """The middle of the first map."""
    first_map = [slice(0, 1) for _ in shape[:-2]]
    middle = [slice(max(0, n - _SAMPLE_SIDE) // 2, (n + _SAMPLE_SIDE) // 2) for n in shape[-2:]]
    return (*first_map, *middle)


def _default_fill(variable: CfVariable) -> float | None:
    """What netCDF leaves in cells that were never written. It does not count for bytes."""
    if variable.dtype.itemsize == 1 or variable.attrs.keys() & {"_Unsigned", "_FillValue"}:
        return None
    import netCDF4

    return cast(float, netCDF4.default_fillvals[variable.dtype.str[1:]])


def band_index(labelled: Frame, attrs: Mapping[str, Any], spec: FileSpec) -> dict[str, int | slice]:
    """The index for `band=`, along the one axis besides rows and columns with several entries."""
    if spec.band is None:
        return {}
    named = mapping_names(attrs.get("grid_mapping"), labelled.dims)
    spatial = locate_grid(labelled, attrs, named).frame.spatial or labelled.dims[-2:]
    others = [dim for dim in labelled.dims if dim not in spatial]
    stacks = [dim for dim in others if labelled.sizes[dim] > 1] or others[:1]
    if len(stacks) > 1:
        raise PropagateError(
            f"{spec.name}: band= could count along any of {stacks}. Select in Python, with .isel()."
        )
    count = labelled.sizes[stacks[0]] if stacks else 1
    first, last = spec.band_range(_band_names(labelled, attrs, stacks))
    if last > count:
        raise PropagateError(f"{spec.name} has no band {last}; it has {count}.")
    return {dim: slice(first - 1, last) if last > first else first - 1 for dim in stacks}


def _band_names(labelled: Frame, attrs: Mapping[str, Any], stacks: list[str]) -> list[str]:
    """The texts that label the entries of a stack. rioxarray has them in `long_name`."""
    for coord in labelled.coords.values():
        if list(coord.dims) == stacks and coord.values.dtype.kind in "OUT":
            return list(map(str, np.ravel(coord.values)))
    names = attrs.get("long_name")
    is_per_band = isinstance(names, tuple) and stacks and len(names) == labelled.sizes[stacks[0]]
    return list(map(str, names or ())) if is_per_band else []
