"""Dimensions, their labels and the grid: all that says which pixel is which."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from propagate.numerics.arrays import Array, Index
from propagate.raster.grid import Grid
from propagate.raster.indexing import Shape

DESCRIPTION = "description"
"""The coordinate that holds the bands' descriptions."""
GRID_MAPPING = "spatial_ref"
"""The coordinate that holds the CRS. Only a frame with no grid has it among its own."""

COLUMN = "column"
"""The attribute of a coordinate that came from the user's table: its heading there."""
IS_ID = "is_id"
"""The attribute of the table's column that names its rows."""
INDEX_LEVELS = "levels of the index"
"""The attribute under which a coordinate lists the levels of a stacked (multi-)index."""
PIXEL_UNITS = "pixel"
"""The units of coordinates that count rows or columns."""
BAND_NUMBER = "band number in the file"
"""The long name of a coordinate that only counts a file's bands."""

AXIS_NAMES = (("y", "lat", "latitude", "northing"), ("x", "lon", "longitude", "easting"))


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: Array
    attrs: Mapping[str, Any] = {}
    binding: bool = True
    """False for a file's band numbers, which pair by position."""
    bounds: Array | None = None
    """Where each entry begins and ends, or has its corners, on one more axis."""

    @property
    def is_a_period(self) -> bool:
        """Whether it is the period that was reduced to one map.

        A single date at the end of its bounds is an accumulation's instead.
        """
        if self.bounds is None or self.dims:
            return False
        return bool(self.values != self.bounds[1] or self.values == self.bounds[0])


@dataclass(frozen=True)
class Frame:
    sizes: Mapping[str, int]
    coords: Mapping[str, Coordinate] = field(default_factory=dict)
    grid: Grid | None = None
    spatial: tuple[str, ...] = ()
    """The dimensions of the grid's rows and columns."""

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def bands(self) -> int:
        """How many bands a GeoTIFF would have: the product of all sizes but the last two."""
        return math.prod(self.shape[:-2])

    @property
    def crs(self) -> str | None:
        if self.grid is None and GRID_MAPPING in self.coords:
            return str(self.coords[GRID_MAPPING].attrs["crs_wkt"])
        return self.grid.crs if self.grid else None

    def places_like(self, other: Frame) -> bool:
        """Whether the two have the same dimensions and grid."""
        if self.dims != other.dims or self.grid is None or other.grid is None:
            return self.dims == other.dims and self.grid is other.grid
        return self.grid.is_same(other.grid)

    def without(self, dim: str) -> Frame:
        sizes = {name: size for name, size in self.sizes.items() if name != dim}
        coords = {name: coord for name, coord in self.coords.items() if dim not in coord.dims}
        if dim in self.spatial:
            return Frame(sizes, coords)
        return replace(self, sizes=sizes, coords=coords)

    def selected(self, index: Mapping[str, int | slice | Array]) -> Frame:
        """The labels of some entries, by dimension, with no grid. A number drops its dimension."""
        sizes, coords = dict(self.sizes), dict(self.coords)
        for dim, entries in index.items():
            if isinstance(entries, int):
                del sizes[dim]
            else:
                sizes[dim] = len(np.arange(sizes[dim])[entries])
            for name, coord in coords.items():
                if dim in coord.dims:
                    at: Index = (*[slice(None)] * coord.dims.index(dim), entries, ...)
                    coords[name] = coord._replace(
                        dims=tuple(other for other in coord.dims if other in sizes),
                        values=coord.values[at],
                        bounds=None if coord.bounds is None else coord.bounds[at],
                    )
        return Frame(sizes, coords)

    def renamed(self, names: Mapping[str, str]) -> Frame:
        def rename(dims: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(dim, dim) for dim in dims)

        return Frame(
            dict(zip(rename(self.dims), self.shape, strict=True)),
            {names.get(k, k): c._replace(dims=rename(c.dims)) for k, c in self.coords.items()},
            self.grid,
            rename(self.spatial),
        )

    def is_labelled_by_centres(self, dim: str, labels: Array) -> bool:
        """Whether these are the map coordinates of the grid's rows or columns."""
        if self.grid is None or dim not in self.spatial or labels.dtype.kind not in "iuf":
            return False
        centres, step = self.grid.centres(self.spatial.index(dim))
        if labels.shape != centres.shape:
            return False
        return bool(abs(labels - centres).max() <= self.grid.precision * step)

    def with_centres(self) -> Frame:
        """The frame without labels of rows and columns that are not map coordinates of centres.

        Those may be kilometres, angles or edges. The grid has the centres.
        """
        coords = {
            name: coord
            for name, coord in self.coords.items()
            if name not in self.spatial or self.is_labelled_by_centres(name, coord.values)
        }
        return replace(self, coords=coords)

    def spatial_last(self) -> Frame:
        order = [dim for dim in self.dims if dim not in self.spatial] + list(self.spatial)
        return replace(self, sizes={dim: self.sizes[dim] for dim in order})

    def band_descriptions(self) -> list[str]:
        """One text per band, from the descriptions, dates and other labels. Empty where none."""
        band_dims = self.dims[:-2]
        labels = {
            name: coord._replace(values=np.asarray(coord.values))
            for name, coord in self.coords.items()
            if set(coord.dims) <= set(band_dims) and _describes_a_band(name, coord)
        }
        descriptions = []
        for index in np.ndindex(self.shape[:-2]):
            position, words = dict(zip(band_dims, index, strict=True)), []
            for name, coord in labels.items():
                text = label_text(coord.values[tuple(position[dim] for dim in coord.dims)])
                if coord.bounds is not None and coord.is_a_period:
                    text = "/".join(map(label_text, coord.bounds))
                if text:
                    words.append(text if name == DESCRIPTION else f"{name}={text}")
            descriptions.append(", ".join(words))
        return descriptions


def raster_dims(count: int) -> tuple[str, ...]:
    """Names for the axes of an array that has none, and is to be a raster."""
    names = (*(f"axis_{k}" for k in range(count - 3)), "band", "y", "x")
    return names[len(names) - count :]


def _describes_a_band(name: str, coord: Coordinate) -> bool:
    is_band_number = name == "band" and coord.values.dtype.kind in "iu"
    return name == DESCRIPTION or (coord.binding and not is_band_number)


def label_text(value: object) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    return str(value)


def first_difference(a: Coordinate, b: Coordinate) -> tuple[int, str, str] | None:
    """The first entry at which two coordinates differ, and its text in each. None if none does.

    The two must have the same dimensions, in any order.
    """
    dask_name = getattr(a.values, "name", None)
    if a.values is b.values or (dask_name and dask_name == getattr(b.values, "name", None)):
        return None
    mine = np.asarray(a.values)
    theirs = np.asarray(b.values).transpose([b.dims.index(dim) for dim in a.dims])
    kinds = {mine.dtype.kind, theirs.dtype.kind}
    if kinds == {"f"}:  # the same labels may have been stored in float32 once
        narrow = np.float32 if mine.dtype != theirs.dtype else np.float64
        differs = ~np.isclose(mine.astype(narrow), theirs.astype(narrow), 1e-14, 0, equal_nan=True)
    elif kinds in ({"M"}, {"m"}):
        differs = (mine != theirs) & ~(np.isnat(mine) & np.isnat(theirs))
    elif len(kinds) == 1 or kinds <= set("iuf") or kinds <= set("OUT"):
        differs = np.asarray(mine != theirs)
    else:
        differs = np.ones(mine.shape, bool)
    if not differs.any():
        return None
    at = int(np.argmax(differs))
    return at, label_text(mine.flat[at]), label_text(theirs.flat[at])


def changed_labels(before: Frame, after: Frame) -> dict[str, Coordinate | None]:
    """The coordinates that differ, as they are afterwards, with None for one that has gone.

    The grid's own rows and columns are left out.
    """
    changed: dict[str, Coordinate | None] = {}
    for name in sorted(
        {*before.coords, *after.coords} - {*before.spatial, *after.spatial, GRID_MAPPING}
    ):
        old, new = before.coords.get(name), after.coords.get(name)
        if old is None or new is None or _sizes(old) != _sizes(new) or first_difference(old, new):
            changed[name] = new
    return changed


def is_same(a: Coordinate, b: Coordinate) -> bool:
    """Whether two coordinates have the same labels in the same order."""
    return a.dims == b.dims and a.values.shape == b.values.shape and not first_difference(a, b)


def _sizes(coord: Coordinate) -> dict[str, int]:
    return dict(zip(coord.dims, coord.values.shape, strict=True))


def unnamed_frame(shape: Shape) -> Frame:
    return Frame({f"axis_{axis}": size for axis, size in enumerate(shape)})
