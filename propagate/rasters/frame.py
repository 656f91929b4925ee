"""Dimensions, their labels and the grid: all that says which pixel is which."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.rasters.encoding import Array
from propagate.rasters.grid import Grid

DESCRIPTION = "description"
"""The coordinate that holds the bands' descriptions."""

AXIS_NAMES = (("y", "lat", "latitude", "northing"), ("x", "lon", "longitude", "easting"))


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: Array
    attrs: Mapping[str, Any] = {}
    binding: bool = True
    """False for a file's band numbers, which pair by position."""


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
        """All but the last two dimensions, which a GeoTIFF stores as one run of bands."""
        return math.prod(self.shape[:-2])

    def places_like(self, other: Frame) -> bool:
        """Whether the two have the same dimensions and grid."""
        if self.dims != other.dims or self.grid is None or other.grid is None:
            return self.dims == other.dims and self.grid is other.grid
        return bool(self.grid.crs) == bool(other.grid.crs) and not self.grid.difference(other.grid)

    def without(self, dim: str) -> Frame:
        sizes = {name: size for name, size in self.sizes.items() if name != dim}
        coords = {name: coord for name, coord in self.coords.items() if dim not in coord.dims}
        if dim in self.spatial:
            return Frame(sizes, coords)
        return replace(self, sizes=sizes, coords=coords)

    def renamed(self, names: Mapping[str, str]) -> Frame:
        def rename(dims: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(dim, dim) for dim in dims)

        return Frame(
            dict(zip(rename(self.dims), self.shape, strict=True)),
            {names.get(k, k): c._replace(dims=rename(c.dims)) for k, c in self.coords.items()},
            self.grid,
            rename(self.spatial),
        )

    def spatial_last(self) -> Frame:
        order = [dim for dim in self.dims if dim not in self.spatial] + list(self.spatial)
        return replace(self, sizes={dim: self.sizes[dim] for dim in order})

    def band_descriptions(self) -> list[str]:
        """One text per band, from the descriptions, dates and other labels. Empty where none."""
        leading = self.dims[:-2]
        labels = []
        for index in np.ndindex(self.shape[:-2]):
            at = dict(zip(leading, index, strict=True))
            words = [
                ("" if name == DESCRIPTION else f"{name}=") + label_text(value)
                for name, coord in self.coords.items()
                if (name == DESCRIPTION or coord.binding) and set(coord.dims) <= set(leading)
                if (value := coord.values[tuple(at[dim] for dim in coord.dims)]) != ""
                if not (name == "band" and coord.values.dtype.kind in "iu")
            ]
            labels.append(", ".join(words))
        return labels


def label_text(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    return str(value)


def join(frames: Mapping[str, Frame]) -> tuple[Frame, dict[str, Frame], list[str]]:
    """The frame that these broadcast to, each one with its dimensions named alike, and warnings.

    Nothing is aligned: whatever two operands share must already agree.
    """
    gridded = {name: frame for name, frame in frames.items() if frame.grid}
    grid, warnings = _common_grid(
        {name: frame.grid for name, frame in gridded.items() if frame.grid}
    )
    spatial = next((frame.spatial for frame in gridded.values()), ())
    frames = {
        name: frame.renamed(dict(zip(frame.spatial, spatial, strict=False)))
        for name, frame in frames.items()
    }
    for name, frame in frames.items():
        if grid is not None and frame.grid is None:
            _require_on_grid(name, frame, next(iter(gridded)), grid, spatial)
    sizes: dict[str, int] = {}
    coords: dict[str, Coordinate] = {}
    owners: dict[str, str] = {}
    for name, frame in sorted(frames.items(), key=lambda item: -len(item[1].dims)):
        for dim, size in frame.sizes.items():
            if sizes.get(dim, size) != size:
                raise PropagateError(
                    f"{owners[dim]} has {sizes[dim]} entries along {dim!r} but {name} has {size}. "
                    "Select matching ones, for a file with band=."
                )
            owners.setdefault(dim, name)
        sizes = {dim: size for dim, size in frame.sizes.items() if dim not in sizes} | sizes
        for key, coord in frame.coords.items():
            on_grid = not set(coord.dims).isdisjoint(spatial)
            if key in coords and not on_grid and (key in frame.sizes or len(coord.dims) > 1):
                _require_same_labels(key, coords[key], coord, owners[coord.dims[0]], name)
            if key not in coords or (coord.dims and not coords[key].dims):
                coords[key] = coord
    coords = {k: c for k, c in coords.items() if c.dims or _is_unanimous(k, frames, sizes)}
    _require_one_stack(frames, spatial)
    return Frame(sizes, coords, grid, spatial), frames, warnings


def _common_grid(grids: Mapping[str, Grid]) -> tuple[Grid | None, list[str]]:
    if not grids:
        return None, []
    # Those with a CRS come first, so that all are compared with one that has it.
    (first, grid), *others = sorted(grids.items(), key=lambda item: item[1].crs is None)
    warnings = []
    for name, other in others:
        if difference := grid.difference(other):
            raise PropagateError(
                f"{first} and {name} are on different grids: {difference}.\n"
                f"  {first}: {grid}\n  {name}: {other}\n"
                "Put them on one with --like FILE (in Python, open(path, like=...))."
            )
        if grid.crs and not other.crs:
            warnings.append(
                f"{name} has no CRS. It has the coordinates of {first}, whose CRS is used."
            )
    return grid, warnings


def _require_on_grid(
    name: str, frame: Frame, owner: str, grid: Grid, spatial: tuple[str, ...]
) -> None:
    """An operand with no grid of its own may still have coordinates that place it elsewhere."""
    placed = [
        key
        for key, coord in frame.coords.items()
        if coord.dims and (key in spatial or any(key.lower() in names for names in AXIS_NAMES))
    ]
    for key in placed:
        values = frame.coords[key].values
        if key in spatial and values.dtype.kind in "iuf":
            centres, step = grid.centres(spatial.index(key))
            if (
                values.shape == centres.shape
                and abs(values - centres).max() <= grid.precision * step
            ):
                continue
        raise PropagateError(
            f"{name} has {key} coordinates that are not those of {owner}'s grid ({grid}). "
            "Resample it first; --like does that for a file with a regular grid."
        )


def _require_same_labels(key: str, a: Coordinate, b: Coordinate, first: str, second: str) -> None:
    if not (a.binding and b.binding and a.dims and sorted(a.dims) == sorted(b.dims)):
        return
    mine, theirs = a.values, b.values.transpose([b.dims.index(dim) for dim in a.dims])
    kinds = {mine.dtype.kind, theirs.dtype.kind}
    if kinds == {"f"}:  # the same labels may have been stored in float32 once
        narrow = np.float32 if mine.dtype != theirs.dtype else np.float64
        differs = ~np.isclose(mine.astype(narrow), theirs.astype(narrow), 1e-14, 0, equal_nan=True)
    elif len(kinds) == 1 or kinds <= set("iuf") or kinds == {"O", "U"}:
        differs = np.asarray(mine != theirs)
    else:
        differs = np.ones(mine.shape, bool)
    if differs.any():
        at = int(differs.argmax())
        raise PropagateError(
            f"{first} and {second} differ in {key!r}: entry {at + 1} is "
            f"{label_text(mine.flat[at])} in one and {label_text(theirs.flat[at])} in the other. "
            "Select matching entries, or drop that coordinate to pair them by position."
        )


def _is_unanimous(key: str, frames: Mapping[str, Frame], sizes: Mapping[str, int]) -> bool:
    """A scalar label, such as a date, describes the result only if nothing disputes it."""
    labels = {str(frame.coords[key].values) for frame in frames.values() if key in frame.coords}
    return len(labels) == 1 and key not in sizes


def _require_one_stack(frames: Mapping[str, Frame], spatial: tuple[str, ...]) -> None:
    """A file's bands are often dates. Crossing them with another's time axis is never meant."""
    stacks = {name: set(f.dims) - set(spatial) for name, f in frames.items() if f.grid}
    for name, frame in frames.items():
        if "band" not in frame.coords or frame.coords["band"].binding or "band" not in frame.dims:
            continue
        for other, dims in stacks.items():
            crossed = [dim for dim in dims if frames[other].sizes[dim] > 1]
            if crossed and "band" not in dims:
                raise PropagateError(
                    f"{name} is a stack along 'band' and {other} along {crossed[0]!r}, so it is "
                    "not clear which layers go together. Select one with band=, or in Python "
                    "give both the same dimension."
                )
