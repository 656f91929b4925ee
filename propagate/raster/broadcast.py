"""The frame that several operands share."""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from propagate.errors import GridError, PropagateError
from propagate.numerics.arrays import Array
from propagate.raster.crs import crs_difference
from propagate.raster.dates import time_axis, without_period
from propagate.raster.frame import (
    AXIS_NAMES,
    DESCRIPTION,
    Coordinate,
    Frame,
    first_difference,
    is_same,
)
from propagate.raster.grid import Grid
from propagate.raster.pairing import lonlat_tables_of, paired, require_one_raster
from propagate.units import find, ratio

_DATE = re.compile(r"\d{4}-\d\d-\d\d[T0-9:]*")


class Broadcast(NamedTuple):
    frame: Frame
    """What the operands broadcast to."""
    frames: dict[str, Frame]
    """Each operand's frame, with its dimensions under the shared names."""
    warnings: list[str]


def broadcast(frames: Mapping[str, Frame]) -> Broadcast:
    """The frame of a result, from its operands' frames by their names.

    Nothing is aligned: whatever two operands share must already agree.
    """
    grids = {name: frame.grid for name, frame in frames.items() if frame.grid}
    grid, warnings = _common_grid(grids)
    first_gridded = next(iter(grids), "")
    spatial = frames[first_gridded].spatial if grids else ()
    renamed = paired(_with_dates_before_periods(frames))
    require_one_raster(renamed)
    for name, frame in renamed.items():
        if grid is not None and frame.grid is None:
            _require_on_grid(name, frame, first_gridded, renamed[first_gridded])
    sizes, coords = _merge_dimensions(renamed, spatial)
    _require_one_stack(renamed, spatial)
    _require_one_crs(renamed)
    warnings += _warnings_about_bands(renamed)
    return Broadcast(Frame(sizes, coords, grid, spatial), renamed, warnings)


def _with_dates_before_periods(frames: Mapping[str, Frame]) -> Mapping[str, Frame]:
    """Drop a reduction's period if another operand has dates, as in scenes minus their mean."""
    plain = {name: without_period(frame) for name, frame in frames.items()}
    has_period = any(len(plain[name].coords) < len(frame.coords) for name, frame in frames.items())
    return plain if has_period and any(map(time_axis, plain.values())) else frames


def _merge_dimensions(
    frames: Mapping[str, Frame], spatial: tuple[str, ...]
) -> tuple[dict[str, int], dict[str, Coordinate]]:
    """The sizes and the coordinates of all the operands together.

    The operand with the most dimensions sets their order, and any others come before those.
    """
    sizes: dict[str, int] = {}
    coords: dict[str, Coordinate] = {}
    owners: dict[str, str] = {}
    for name, frame in sorted(frames.items(), key=lambda item: -len(item[1].dims)):
        for dim, size in frame.sizes.items():
            if sizes.get(dim, size) != size:
                raise PropagateError(
                    f"{owners[dim]} has {sizes[dim]} entries along {dim!r} but {name} has {size}. "
                    "Select matching ones, for a file with band=; for dates, with match=, or one "
                    "by time=. An array with a single one goes with any stack after .squeeze()."
                )
            owners.setdefault(dim, name)
        sizes = {dim: size for dim, size in frame.sizes.items() if dim not in sizes} | sizes
        for key, coord in frame.coords.items():
            on_grid = not set(coord.dims).isdisjoint(spatial)
            if key in coords and not on_grid and (key in frame.sizes or len(coord.dims) > 1):
                _require_same_labels(key, coords[key], coord, owners[coord.dims[0]], name)
            if key not in coords or (coord.dims and not coords[key].dims):
                coords[key] = coord
    return sizes, {
        key: coord._replace(bounds=_agreed_bounds(key, coord, frames))
        for key, coord in coords.items()
        if coord.dims or _is_unanimous(key, frames, sizes)
    }


def _agreed_bounds(key: str, coord: Coordinate, frames: Mapping[str, Frame]) -> Array | None:
    """A coordinate's bounds, or None if two operands mean different spans by one date."""
    namesakes = [frame.coords[key] for frame in frames.values() if key in frame.coords]
    stated = [c.bounds for c in namesakes if c.bounds is not None and c.dims == coord.dims]
    agree = all(bounds is stated[0] or np.array_equal(bounds, stated[0]) for bounds in stated)
    return stated[0] if stated and agree else None


def _common_grid(grids: Mapping[str, Grid]) -> tuple[Grid | None, list[str]]:
    if not grids:
        return None, []
    # Those with a CRS come first, so that all are compared with one that has it.
    (first, grid), *others = sorted(grids.items(), key=lambda item: item[1].crs is None)
    warnings = []
    for name, other in others:
        if difference := grid.difference(other):
            raise GridError(
                f"{first} and {name} are on different grids: {difference}.\n"
                f"  {first}: {grid}\n  {name}: {other}"
            )
        if grid.crs and not other.crs:
            warnings.append(
                f"{name} has no CRS. It has the coordinates of {first}, whose CRS is used."
            )
    return grid, warnings


def _require_on_grid(name: str, frame: Frame, owner: str, gridded: Frame) -> None:
    """Refuse an operand with no grid whose coordinates place it off the grid of `owner`."""
    tables = [id(coord) for coord in lonlat_tables_of(frame).values()]
    for key, coord in frame.coords.items():
        is_an_axis = key in gridded.spatial or any(key.lower() in names for names in AXIS_NAMES)
        if not (coord.dims and (is_an_axis or id(coord) in tables)):
            continue
        if key in gridded.coords and is_same(gridded.coords[key], coord):
            continue
        if not gridded.is_labelled_by_centres(key, coord.values):
            raise PropagateError(
                f"{name} has {key} coordinates that are not those of {owner}'s grid "
                f"({gridded.grid}). Resample it first; `like` does that for a regular grid."
            )


def _require_same_labels(key: str, a: Coordinate, b: Coordinate, first: str, second: str) -> None:
    if not (a.binding and b.binding and a.dims and sorted(a.dims) == sorted(b.dims)):
        return
    units = [str(coord.attrs.get("units", "")) for coord in (a, b)]
    if all(units) and _units_differ(*units):
        raise PropagateError(f"{first} counts {key!r} in {units[0]}, and {second} in {units[1]}.")
    if difference := first_difference(a, b):
        position, mine, theirs = difference
        raise PropagateError(
            f"{first} and {second} differ in {key!r}: entry {position + 1} is {mine} in one and "
            f"{theirs} in the other. "
            "Select matching entries, or drop that coordinate to pair them by position."
        )


def _units_differ(first: str, second: str) -> bool:
    """Whether two units certainly differ. Unknown ones, such as hPa and millibar, may be one."""
    if " since " in first and " since " in second:
        mine, theirs = (re.findall(r"^\w+|[1-9]\d*", text) for text in (first, second))
        return mine != theirs
    return bool(find(first, "length") or find(second, "length")) and ratio(first, second) != 1


def _is_unanimous(key: str, frames: Mapping[str, Frame], sizes: Mapping[str, int]) -> bool:
    """Whether all operands agree on a scalar label, such as a date, and it is no dimension."""
    labels = {str(frame.coords[key].values) for frame in frames.values() if key in frame.coords}
    return len(labels) == 1 and key not in sizes


def _require_one_crs(frames: Mapping[str, Frame]) -> None:
    """Compare the CRSs of operands that have no grid to compare, such as transects."""
    systems = {name: frame.crs for name, frame in frames.items() if frame.crs}
    for (first, mine), (second, theirs) in itertools.pairwise(systems.items()):
        are_compared = frames[first].grid and frames[second].grid
        if not are_compared and (problem := crs_difference(mine, theirs, ((), ()), 0)):
            raise PropagateError(
                f"{first} and {second} are in different coordinate systems: {problem}."
            )


def _warnings_about_bands(frames: Mapping[str, Frame]) -> list[str]:
    """Warn if bands, which pair by position, are labelled with other dates or in another order."""
    warnings = []
    for key in ("band", DESCRIPTION):
        labels = {
            name: list(map(str, np.asarray(frame.coords[key].values)))
            for name, frame in frames.items()
            if key in frame.coords and frame.coords[key].dims == ("band",)
            if sum(key in other.coords for other in frames.values()) > 1
        }
        for (first, mine), (second, theirs) in itertools.combinations(labels.items(), 2):
            dated = all(_DATE.search(text) for text in (*mine, *theirs))
            dates = [[_DATE.findall(text) for text in texts] for texts in (mine, theirs)]
            if mine != theirs and (
                sorted(mine) == sorted(theirs) or (dated and dates[0] != dates[1])
            ):
                a, b = next(pair for pair in zip(mine, theirs, strict=True) if pair[0] != pair[1])
                warnings.append(
                    f"the bands of {first} and {second} were paired by position, which puts "
                    f"{a!r} with {b!r}."
                )
    return warnings[:1]


def _require_one_stack(frames: Mapping[str, Frame], spatial: tuple[str, ...]) -> None:
    """Refuse to cross a file's bands with another operand's stack, since bands are often dates."""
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
