"""Lay rasters out as a mosaic: side by side by their place, and stacked by their dates."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.engine.stage import Stage
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.formats.file_set import FileSet, Member
from propagate.numerics.arrays import Array
from propagate.ops.mosaic.stage import Mosaic, Sheet
from propagate.raster.dates import Fields, date_keys, fields_of, intervals_of, is_dates, of_one_type
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame, first_difference
from propagate.raster.grid import Grid, corner_on_lattice, require_supported


class DatedRaster(NamedTuple):
    """What becomes one sheet: a file, or a mosaic of files that may have been resampled."""

    name: str
    stage: Stage
    time_dim: str | None
    """None if it has one date, or none."""
    entries: tuple[int, ...]
    """The positions along that dimension that are wanted."""
    dates: Array | None
    """The dates of those entries, or its one date."""
    intervals: Array | None = None


def rasters_of(files: FileSet) -> list[DatedRaster]:
    return [
        DatedRaster(
            member.field.name,
            stage_of(member),
            member.time_dim,
            member.entries,
            member.dates,
            member.intervals,
        )
        for member in files.members
    ]


def stage_of(member: Member) -> Stage:
    """Without its warnings, which a set of files gives together."""
    return replace(Stored.of(member.field), warnings=())


def as_raster(name: str, stage: Stage) -> DatedRaster:
    dim = stage.frame.dims[0]
    coord = stage.frame.coords.get(dim)
    if coord is None or not is_dates(coord.values):
        return DatedRaster(name, stage, None, (), None)
    return DatedRaster(
        name, stage, dim, tuple(range(len(coord.values))), coord.values, intervals_of(coord)
    )


def by_lattice(rasters: Sequence[DatedRaster]) -> list[list[DatedRaster]]:
    """The rasters in groups that each lie on one lattice.

    Where rasters overlap, the first one wins. To keep that order, a raster never joins a group
    before that of an earlier raster with one of its dates.
    """
    groups: list[list[DatedRaster]] = []
    last_group: dict[Fields, int] = defaultdict(int)
    for raster in rasters:
        dates = date_keys(raster.dates)
        candidates = range(max(last_group[date] for date in dates), len(groups))
        number = next(
            (k for k in candidates if _corner(raster, groups[k][0]) is not None), len(groups)
        )
        if number == len(groups):
            groups.append([])
        groups[number].append(raster)
        last_group |= dict.fromkeys(dates, number)
    return groups


def _corner(raster: DatedRaster, first: DatedRaster) -> tuple[int, int] | None:
    """The row and column where a raster begins, in the pixels of `first`. None off its lattice."""
    grid, lattice = raster.stage.frame.grid, first.stage.frame.grid
    if grid is None or lattice is None:
        return (0, 0) if grid is lattice else None
    return corner_on_lattice(grid, lattice)


def _dims_besides_time(raster: DatedRaster) -> list[str]:
    """Its other dimensions, with any rows and columns last."""
    return [dim for dim in raster.stage.frame.spatial_last().dims if dim != raster.time_dim]


def mosaic_of(
    group: Sequence[DatedRaster], name: str, dated_as: Sequence[DatedRaster] = ()
) -> Mosaic:
    """One stage of rasters that share a lattice.

    The time axis has the dates of `dated_as`, if that is given. So a date is kept even if all of
    its files lie outside the target grid.
    """
    first = group[0]
    dims, first_frame = _dims_besides_time(first), first.stage.frame
    for other in group[1:]:
        _require_same_layout(first, other)
    corners = np.array([_corner(raster, first) for raster in group])
    corners -= corners.min(axis=0)
    grid = first_frame.grid and _grid_around(group, corners, name)
    sizes = {dim: first_frame.sizes[dim] for dim in dims}
    coords = {
        key: coord
        for key, coord in first_frame.coords.items()
        if _is_shared(key, coord, group, grid)
    }
    if grid is not None:
        sizes |= dict(zip(first_frame.spatial, (grid.height, grid.width), strict=True))

    step_of: dict[Fields, int] = {}
    if first.dates is not None:
        time, step_of = _time_axis(first, dated_as or group)
        (time_dim,) = time.dims
        if time_dim in sizes:
            raise PropagateError(f"{first.name} has a dimension {time_dim!r} that holds no dates.")
        coords[time_dim] = time
        sizes = {time_dim: len(step_of), **sizes}

    sheets = []
    for raster, corner in zip(group, corners.tolist(), strict=True):
        start = [0] * len(sizes) if grid is None else [0] * (len(sizes) - 2) + corner
        sheets.append(_sheet(raster, tuple(start), step_of))
    return Mosaic(
        frame=Frame(sizes, coords, grid, first_frame.spatial),
        label=first.stage.label._replace(
            is_categorical=any(raster.stage.label.is_categorical for raster in group)
        ),
        key=uuid.uuid4().hex,
        sheets=tuple(sheets),
        summary=name,
        make_node=None,
        masks={},
    )


def _time_axis(
    first: DatedRaster, group: Sequence[DatedRaster]
) -> tuple[Coordinate, dict[Fields, int]]:
    """Every date of the group, once and in order, and the step along time that each date is.

    The axis takes its name and attributes from that of `first`, if that has one.
    """
    first_time = first.stage.frame.coords.get(first.time_dim or "")
    dim, attrs = (
        (first_time.dims[0], first_time.attrs)
        if first_time and is_dates(first_time.values)
        else ("time", {})
    )
    all_dates = np.concatenate(of_one_type([r.dates for r in group if r.dates is not None]))
    place_of = {date: place for place, date in enumerate(fields_of(all_dates))}
    step_of = {date: step for step, date in enumerate(sorted(place_of))}
    order, bounds = [place_of[date] for date in step_of], _time_bounds(group)
    bounds = None if bounds is None else bounds[order]
    return Coordinate((dim,), all_dates[order], attrs, bounds=bounds), step_of


def _sheet(raster: DatedRaster, start: tuple[int, ...], step_of: Mapping[Fields, int]) -> Sheet:
    dims = raster.stage.frame.dims
    axes = tuple(dims.index(dim) for dim in _dims_besides_time(raster))
    if not step_of:
        return Sheet(raster.stage, axes, start, None)
    time_axis = dims.index(raster.time_dim) if raster.time_dim else None
    steps = [step_of[date] for date in date_keys(raster.dates)]
    entry_at = dict(zip(steps, raster.entries or (0,), strict=True))
    return Sheet(raster.stage, (time_axis, *axes), start, entry_at)


def _time_bounds(group: Sequence[DatedRaster]) -> Array | None:
    """Where each date begins and ends, raster after raster. None unless all of them say."""
    intervals = []
    for raster in group:
        coord = raster.stage.frame.coords.get(raster.time_dim or "")
        if coord is not None and coord.bounds is not None:
            intervals.append(coord.bounds[list(raster.entries)])
        elif raster.intervals is not None:
            intervals.append(raster.intervals)
        else:
            return None
    return np.concatenate(of_one_type(intervals))


def _is_shared(
    key: str, coord: Coordinate, group: Sequence[DatedRaster], grid: Grid | None
) -> bool:
    """Whether a coordinate of the first raster holds for the whole mosaic."""
    first = group[0]
    if first.time_dim in coord.dims or (first.dates is not None and is_dates(coord.values)):
        return False
    if grid != first.stage.frame.grid and not set(coord.dims).isdisjoint(first.stage.frame.spatial):
        return False
    if coord.dims and coord.binding:
        return True  # `_require_same_layout` has compared it
    others = [raster.stage.frame.coords.get(key) for raster in group[1:]]
    return all(theirs is not None and str(theirs.values) == str(coord.values) for theirs in others)


def _require_same_layout(first: DatedRaster, other: DatedRaster) -> None:
    mine, theirs = first.stage.frame, other.stage.frame
    stacks = [
        {
            dim: raster.stage.frame.sizes[dim]
            for dim in _dims_besides_time(raster)
            if dim not in raster.stage.frame.spatial
        }
        for raster in (first, other)
    ]
    if list(stacks[0].items()) != list(stacks[1].items()):
        shown = [
            ", ".join(f"{dim} {size}" for dim, size in stack.items()) or "one map"
            for stack in stacks
        ]
        raise PropagateError(f"{first.name} has {shown[0]}, and {other.name} has {shown[1]}.")
    for key, coord in mine.coords.items():
        counterpart = theirs.coords.get(key)
        if counterpart is None or not (coord.dims and set(coord.dims) <= stacks[0].keys()):
            continue
        is_another_order = key == DESCRIPTION and sorted(coord.values) == sorted(counterpart.values)
        if (coord.binding or is_another_order) and (
            difference := first_difference(coord, counterpart)
        ):
            raise PropagateError(
                f"{first.name} and {other.name} differ in {key!r}: entry {difference[0] + 1} is "
                f"{difference[1]} in one and {difference[2]} in the other."
            )


def _grid_around(group: Sequence[DatedRaster], corners: Array, name: str) -> Grid:
    grids = [raster.stage.frame.grid for raster in group if raster.stage.frame.grid]
    height, width = (corners + [(grid.height, grid.width) for grid in grids]).max(axis=0).tolist()
    top, left = corners[0].tolist()
    grid = grids[0].window(range(-top, height - top), range(-left, width - left))
    require_supported(name, 1, grid)
    return grid
