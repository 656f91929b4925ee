"""What the NetCDF and Zarr writers share: CF's metadata, and the encoding of chunks."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.formats.cf.group import CfVariable, Group
from propagate.formats.cf.times import as_numbers
from propagate.formats.variable import (
    Attributes,
    Contents,
    Tags,
    Variable,
    as_builtin,
    pixel_checksum,
    storable,
    tiles_in,
)
from propagate.numerics.arrays import Array, indexed
from propagate.raster.crs import same_crs
from propagate.raster.dataarray import with_cf_coordinates
from propagate.raster.dates import is_dates
from propagate.raster.frame import GRID_MAPPING, Coordinate, Frame
from propagate.raster.grid import Grid
from propagate.raster.indexing import Shape, Window

_STALE_ON_AN_AXIS = ("actual_range", "climatology")
_IN_DEGREES = {
    ("lat", "latitude"): ("latitude", "degrees_north", 90),
    ("lon", "longitude"): ("longitude", "degrees_east", 360),
}
"""By an axis's usual names: its standard name, its units, and the largest size of its values."""


Variables = dict[str, CfVariable]


@dataclass(frozen=True)
class CfLayout:
    """The coordinates, variables and attributes of a store, as either writer lays them out."""

    coordinates: Group
    """All but the results themselves, as numbers and texts in memory."""
    variables: tuple[Variable, ...]
    """With the names and all the attributes that they have in the store."""
    is_dataset: bool

    @classmethod
    def of(cls, contents: Contents) -> CfLayout:
        frames = {variable.name: variable.frame.with_centres() for variable in contents.variables}
        _require_one_grid(frames)
        by_variable = {name: _coordinates_of(frame) for name, frame in frames.items()}
        on_the_grid_first = sorted(frames, key=lambda name: frames[name].grid is None)
        coordinates = _merged({name: by_variable[name] for name in on_the_grid_first})
        if contents.companions is not None:
            frame = frames[on_the_grid_first[0]]
            coordinates = _with_companions(coordinates, contents.companions, frame)
        variables = []
        for variable in contents.variables:
            is_taken = variable.name in (*coordinates, *variable.frame.dims)
            name = f"{variable.name}_values" if is_taken else variable.name
            attrs = _variable_attrs(variable, by_variable[variable.name], coordinates)
            variables.append(replace(variable, name=name, attrs=attrs))
        with storing_coordinates():
            stored = _as_stored(coordinates)
        attrs = {**contents.attrs, "Conventions": _conventions(contents)}
        return cls(Group(stored, attrs), tuple(variables), contents.companions is not None)

    def tags_by_variable(self, tags: Sequence[Tags]) -> dict[str, Tags]:
        """Each variable's tags under its name. A single result's are global, under the name ""."""
        names = [variable.name for variable in self.variables] if self.is_dataset else [""]
        return dict(zip(names, tags, strict=True))


def _conventions(contents: Contents) -> str:
    """The attribute `Conventions`: our version of CF, and then any others that the user names."""
    packs_unsigned = any(variable.dtype.startswith("uint") for variable in contents.variables)
    version = "1.11" if packs_unsigned else "1.10"  # the first to allow that
    stated = re.findall(r"[^\s,]+", str(contents.attrs.get("Conventions", "")))
    others = [name for name in stated if not name.upper().startswith("CF")]
    return " ".join([f"CF-{version}", *others])


def _require_one_grid(frames: Mapping[str, Frame]) -> None:
    for (first, a), (second, b) in itertools.combinations(frames.items(), 2):
        are_apart = a.grid and b.grid and not a.grid.is_same(b.grid)
        if are_apart or (a.crs and b.crs and not same_crs(a.crs, b.crs)):
            raise PropagateError(
                f"{first} and {second} are on different grids, and a store gets only one. Save "
                "them apart, or put them on one with propagate.open(..., like=)."
            )


def _merged(of_variables: Mapping[str, Variables]) -> Variables:
    """The coordinates of all variables, each from the first to have it.

    A later variable may add a coordinate's bounds.
    """
    merged: Variables = {}
    for owner, coords in of_variables.items():
        bounds_names = {coord.attrs.get("bounds") for coord in coords.values()}
        for name, coord in coords.items():
            if name in bounds_names or not _are_equal(merged.setdefault(name, coord), coord):
                continue
            if bounds_name := coord.attrs.get("bounds"):
                bounds, merged[name] = coords[bounds_name], coord
                if not _are_equal(merged.setdefault(bounds_name, bounds), bounds):
                    raise PropagateError(
                        f"{owner} has other bounds of {name} than the variables before it. Save "
                        "them apart."
                    )
    return merged


def _are_equal(first: CfVariable, second: CfVariable) -> bool:
    has_nan = first.dtype.kind in "fmM" and first.dtype.kind == second.dtype.kind
    return first.dims == second.dims and np.array_equal(first.values, second.values, has_nan)


def _with_companions(coordinates: Variables, companions: Group, frame: Frame) -> Variables:
    added = {}
    for name, variable in companions.variables.items():
        attrs = storable(variable.attrs)
        attrs.pop("grid_mapping", None)
        if frame.grid and frame.crs and set(frame.spatial) <= set(variable.dims):
            attrs["grid_mapping"] = GRID_MAPPING
        added[name] = replace(variable, attrs=attrs)
    return added | coordinates


def _as_stored(variables: Variables) -> Variables:
    """Dates become numbers, in the same unit as their bounds."""
    stored: Variables = {}
    for name, variable in variables.items():
        if name in stored:  # as another's bounds
            continue
        values, attrs = variable.values, dict(variable.attrs)
        if is_dates(values) or values.dtype.kind == "m":
            bounds = [key for key in variable.names_in("bounds") if key in variables]
            (values, *ends), counting = as_numbers(values, *(variables[k].values for k in bounds))
            attrs |= counting
            stored |= {
                k: replace(variables[k], data=end) for k, end in zip(bounds, ends, strict=True)
            }
        elif values.dtype.kind == "b":
            values, attrs["dtype"] = values.astype("i1"), "bool"  # by which xarray knows them
        elif values.dtype.kind in "OT":
            texts = ["" if text is None or text != text else text for text in values.flat]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError(f"{name} holds objects that are not all texts")
            values = np.reshape(texts, values.shape)
        stored[name] = CfVariable(variable.dims, values, attrs)
    return {name: stored[name] for name in variables}


@contextmanager
def storing_coordinates() -> Iterator[None]:
    """Report it as the user's error if a coordinate or a companion cannot be written."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError, AttributeError) as error:
        raise PropagateError(f"a coordinate or a variable cannot be stored: {error}") from error


def _coordinates_of(frame: Frame) -> Variables:
    """A frame's coordinates as variables, and one more for the bounds of each that has some."""
    coordinates = {}
    for name, coord in with_cf_coordinates(frame).coords.items():
        if name == GRID_MAPPING and frame.grid and _is_given_by_its_axes(frame.grid):
            continue
        attrs = _coordinate_attrs(name, coord, frame)
        coordinates[name] = CfVariable(coord.dims, np.asarray(coord.values), attrs)
        if coord.bounds is not None:
            attrs["bounds"] = f"{name}_bounds"
            last = "bounds" if coord.bounds.shape[-1] == 2 else "vertices"
            coordinates[attrs["bounds"]] = CfVariable((*coord.dims, last), coord.bounds)
    return coordinates


def _is_given_by_its_axes(grid: Grid) -> bool:
    """Whether the x and y coordinates say all about the grid, so that it needs no mapping."""
    has_steps = grid.transform and grid.is_rectilinear and min(grid.height, grid.width) > 1
    return bool(has_steps) and not (grid.crs or grid.point)


def _coordinate_attrs(name: str, coord: Coordinate, frame: Frame) -> dict[Any, Any]:
    """A coordinate's attributes. CF knows an axis by those, where xarray's users go by its name."""
    attrs = storable({k: v for k, v in coord.attrs.items() if k not in _STALE_ON_AN_AXIS})
    if name == GRID_MAPPING:
        return {"long_name": "coordinate reference system"} | attrs
    if "standard_name" in attrs:
        return attrs
    if name == "time" and is_dates(coord.values):
        return attrs | {"standard_name": "time"}
    for names, (standard_name, units, limit) in _IN_DEGREES.items():
        if name.lower() in names and coord.dims == (name,) and coord.values.dtype.kind in "iuf":
            has_degrees = attrs.get("units", units) == units and abs(coord.values).max() <= limit
            if has_degrees and (frame.crs is None or frame.crs.startswith("GEOG")):
                return attrs | {"standard_name": standard_name, "units": units}
    return {"long_name": name} | attrs


def _variable_attrs(variable: Variable, coordinates: Variables, stored: Variables) -> Attributes:
    attrs: dict[str, Any] = {"long_name": variable.long_name}
    if variable.units:
        attrs["units"] = variable.units
    bounds = {coord.attrs.get("bounds") for coord in coordinates.values()}
    auxiliary = [
        name
        for name, coord in coordinates.items()
        if name in stored.keys() - bounds and coord.dims != (name,)
    ]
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
    return {name: as_builtin(value) for name, value in attrs.items()}


class CompressedChunks(NamedTuple):
    """The payload of a store's writer: the chunks of one part of one variable."""

    variable_number: int
    data: dict[Shape, bytes]
    """By their index, which counts chunks along each axis."""
    checksum: int
    """The CRC of the first chunk's pixels, for `Arrivals.read_back`."""


@dataclass(frozen=True)
class ChunkEncoder:
    variable_number: int
    tile: Shape
    nodata: float
    compress: Callable[[Array], bytes]

    def __call__(self, array: Array, window: Window) -> CompressedChunks:
        first = indexed(array, *map(slice, self.tile))
        tiles = tiles_in(array, window, self.tile, self.nodata)
        data = {index: self.compress(tile) for index, tile in tiles.items()}
        return CompressedChunks(self.variable_number, data, pixel_checksum(first))


def encoders_for(
    variables: Sequence[Variable], compress: Callable[[Array], bytes]
) -> list[ChunkEncoder]:
    return [
        ChunkEncoder(number, variable.tile, variable.nodata, compress)
        for number, variable in enumerate(variables)
    ]


class Arrivals:
    """Which chunks of a store have been written."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = variables
        self._has_come = [np.zeros(variable.tile_counts, bool) for variable in variables]
        self._checksums: list[dict[Shape, int]] = [{} for _ in variables]

    def note(self, chunks: CompressedChunks) -> None:
        for index in chunks.data:
            self._has_come[chunks.variable_number][index] = True
        self._checksums[chunks.variable_number][next(iter(chunks.data))] = chunks.checksum

    def require_all(self) -> None:
        if missing := sum(int(np.count_nonzero(~has_come)) for has_come in self._has_come):
            total = sum(math.prod(variable.tile_counts) for variable in self._variables)
            raise OSError(f"{missing} of its {total} chunks never arrived")

    def read_back(self, read: Callable[[str, Window], Array]) -> None:
        """Check the first, middle and last payload through the library, which wrote none."""
        for variable, checksums in zip(self._variables, self._checksums, strict=True):
            known = sorted(checksums)
            for index in {known[0], known[len(known) // 2], known[-1]}:
                pairs = zip(index, variable.tile, strict=True)
                window = tuple(slice(k * step, (k + 1) * step) for k, step in pairs)
                if pixel_checksum(read(variable.name, window)) != checksums[index]:
                    raise OSError(f"chunk {index} does not read back as it was written")
