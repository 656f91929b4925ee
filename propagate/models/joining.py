"""Join the files of a pattern or a list: by date into a stack, and by place into a mosaic."""

from __future__ import annotations

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.models.masks import Mask, masked_where_it_lies
from propagate.raster.array import Array
from propagate.raster.dates import Fields, fields_of, is_dates, show_date, show_span
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.labels import first_difference
from propagate.raster.lattice import corner_on_lattice, covers_the_same
from propagate.sources.file_set import FileSet, Member
from propagate.stages.mosaic import Mosaic, Tile
from propagate.stages.regrid.target import Resampling
from propagate.stages.stage import Entry, RecipeWriter, Stage
from propagate.stages.stored import Stored

_MOST_WARNINGS = 5


class _Placed(NamedTuple):
    """A file, or a whole lattice of them that has been resampled."""

    name: str
    stage: Stage
    time_dim: str | None
    entries: tuple[int, ...]
    dates: Array | None

    @property
    def date_keys(self) -> list[Fields]:
        return [()] if self.dates is None else fields_of(self.dates)


def joined(
    files: FileSet,
    masks: Sequence[Mask] = (),
    resampling: Resampling | None = None,
    backend: str = "auto",
    is_own_method: bool = True,
) -> Stage:
    """Masked, and then on the target grid if there is one."""
    placed = [_Placed(one.field.name, _stage_of(one), *one[1:]) for one in files.members]
    warnings = _doubts(files, placed)
    of_wholes = []
    for mask in masks:
        if (counterparts := _counterparts(files, mask)) is None:
            of_wholes.append(mask)
            continue
        count = uuid.uuid4().hex
        placed = [
            one._replace(stage=_masked_file(one, mask, counterpart, count))
            for one, counterpart in zip(placed, counterparts, strict=True)
        ]

    layers = _by_lattice(placed)
    if len(layers) > 1 and resampling is None:
        first, second = (layer[0] for layer in layers[:2])
        raise PropagateError(
            f"the files of {files.name} are not on one lattice, so they need a grid to be put on: "
            f"`like`, or `crs` and `res`.\n  {first.name}: {first.stage.frame.grid}\n"
            f"  {second.name}: {second.stage.frame.grid}"
        )
    stages, counts = [], [uuid.uuid4().hex for _ in of_wholes]
    for layer in layers:
        stage: Stage = _mosaic(layer, files.name)
        for mask, count in zip(of_wholes, counts, strict=True):
            stage = masked_where_it_lies(stage, mask, _whole(mask), count)
        stages.append(stage)
    if resampling is not None:
        from propagate.models.regridding import regridded_together

        stages = regridded_together(stages, resampling, backend, is_own_method, files.name)

    # One stage stands for all of this in a recipe and a report.
    whole = _mosaic([_as_placed(files.name, stage) for stage in stages], files.name)
    how = f"; {resampling.describe()}" if resampling else ""
    mask_sets = [one.source for one in masks if isinstance(one.source, FileSet)]
    states = files.origin.identity.files.states
    key = repr(
        (files.origin.spec, files.origin.spec.path, states, resampling and resampling.entry())
    )
    return replace(
        whole,
        key=uuid.uuid4().hex if masks else hashlib.sha256(key.encode(errors="replace")).hexdigest(),
        warnings=tuple(warnings),
        summary=_summary(files, whole.frame) + how,
        make_entry=partial(_entry, files, tuple(masks), resampling),
        origins=(files.origin, *(one.origin for one in mask_sets)),
        masks={one.name: _for_report(one) for one in masks},
    )


def frames_of(files: FileSet) -> list[Frame]:
    """One for each lattice."""
    placed = [_Placed(one.field.name, Stored.of(one.field), *one[1:]) for one in files.members]
    return [_mosaic(layer, files.name).frame for layer in _by_lattice(placed)]


def _stage_of(member: Member) -> Stage:
    return replace(Stored.of(member.field), warnings=())  # those are gathered for all the files


def _as_placed(name: str, stage: Stage) -> _Placed:
    dim = stage.frame.dims[0]
    coord = stage.frame.coords.get(dim)
    if coord is None or not is_dates(coord.values):
        return _Placed(name, stage, None, (), None)
    return _Placed(name, stage, dim, tuple(range(len(coord.values))), coord.values)


def _entry(
    files: FileSet, masks: Sequence[Mask], resampling: Resampling | None, recipe: RecipeWriter
) -> Entry:
    def of_mask(mask: Mask) -> Entry:
        source = mask.source
        if isinstance(source, FileSet):
            return {
                "name": mask.name,
                "keys": mask.keys.keys(),
                "files": recipe.file(source.origin),
            }
        return {"name": mask.name, "keys": mask.keys.keys(), "stage": recipe.entry(source)}

    return {
        "joined": recipe.file(files.origin),
        "masks": list(map(of_mask, masks)),
        "onto": resampling and resampling.entry(),
    }


def _summary(files: FileSet, frame: Frame) -> str:
    count, first = len(files.members), files.members[0]
    parts = [f"{files.name}: {count:,} file{'s' if count > 1 else ''}"]
    if first.dates is not None:
        dates = frame.coords[frame.dims[0]].values
        parts.append(f"{len(dates):,} date{'s' if len(dates) > 1 else ''} ({show_span(dates)})")
    readings = {(one.field.dtype, one.field.encodings) for one in files.members}
    remark = " in the first, and each has its own" if len(readings) > 1 else ""
    return f"{', '.join(parts)}, {str(first.field).removeprefix(first.field.name + ': ')}{remark}"


def _doubts(files: FileSet, placed: Sequence[_Placed]) -> list[str]:
    by_kind = defaultdict(list)
    for member in files.members:
        for text in member.field.warnings:
            by_kind[text.replace(member.field.name, "")].append(text)
    doubts = [
        texts[0] + (f" The same goes for {len(texts) - 1:,} more files." if len(texts) > 1 else "")
        for texts in by_kind.values()
    ]
    if len(doubts) > _MOST_WARNINGS:
        doubts[_MOST_WARNINGS:] = [
            f"{files.name} has {len(doubts) - _MOST_WARNINGS:,} more warnings."
        ]
    seen: dict[object, str] = {}
    for one in placed:
        for date in one.date_keys:
            first = seen.setdefault((date, one.stage.frame.grid), one.name)
            if first != one.name:
                when = f"the date {show_date(date)}" if date else "no date"
                advice = "" if date else " To stack them, put {date:FORMAT} in the pattern."
                return [
                    *doubts,
                    f"{first} and {one.name} have the same grid and {when}, so the second only "
                    f"fills gaps in the first.{advice}",
                ]
    return doubts


# Masks


def _counterparts(files: FileSet, mask: Mask) -> list[Member] | None:
    """For each file, the mask's file with the same dates and place. None if any has none.

    Only so can a tile's masked pixel be filled from the next, and never be judged by its flags.
    """
    if not isinstance(mask.source, FileSet) or mask.keys.match:
        return None
    waiting = defaultdict(list)
    for member in mask.source.members:
        waiting[_first_date(member)].append(member)
    found = []
    for member in files.members:
        candidates = waiting[_first_date(member)]
        grid = member.field.frame.grid
        fitting = [
            k for k, one in enumerate(candidates) if covers_the_same(grid, one.field.frame.grid)
        ]
        if not fitting:
            return None
        found.append(candidates.pop(fitting[0]))
    return found


def _first_date(member: Member) -> Fields:
    return () if member.dates is None else fields_of(member.dates[:1])[0]


def _masked_file(file: _Placed, mask: Mask, counterpart: Member, counted_as: str) -> Stage:
    try:
        return masked_where_it_lies(file.stage, mask, _stage_of(counterpart), counted_as)
    except PropagateError as error:
        raise PropagateError(f"{file.name} under {counterpart.field.name}: {error}") from error


def _whole(mask: Mask) -> Stage:
    if isinstance(mask.source, Stage):
        return mask.source
    return joined(mask.source)


def _for_report(mask: Mask) -> Stage:
    if isinstance(mask.source, Stage):
        return mask.source
    files = mask.source
    placed = [_Placed(one.field.name, _stage_of(one), *one[1:]) for one in files.members]
    stage = _mosaic(_by_lattice(placed)[0], files.name)
    return replace(
        stage, summary=_summary(files, stage.frame), warnings=tuple(_doubts(files, placed))
    )


# Places and dates


def _by_lattice(placed: Sequence[_Placed]) -> list[list[_Placed]]:
    """Layers that are each on one lattice. On any date, an earlier name is in no later layer."""
    layers: list[list[_Placed]] = []
    reached: dict[Fields, int] = defaultdict(int)
    for one in placed:
        dates = one.date_keys
        candidates = range(max(reached[date] for date in dates), len(layers))
        number = next(
            (k for k in candidates if _corner(one, layers[k][0]) is not None), len(layers)
        )
        if number == len(layers):
            layers.append([])
        layers[number].append(one)
        reached |= dict.fromkeys(dates, number)
    return layers


def _corner(one: _Placed, first: _Placed) -> tuple[int, int] | None:
    grid, lattice = one.stage.frame.grid, first.stage.frame.grid
    if grid is None or lattice is None:
        return (0, 0) if grid is lattice else None
    return corner_on_lattice(grid, lattice)


def _other_dims(one: _Placed) -> list[str]:
    """Besides time, with any rows and columns last."""
    return [dim for dim in one.stage.frame.spatial_last().dims if dim != one.time_dim]


def _mosaic(layer: Sequence[_Placed], name: str) -> Mosaic:
    first = layer[0]
    dims, own = _other_dims(first), first.stage.frame
    for other in layer[1:]:
        _require_same_layout(first, other)
    corners = np.array([_corner(one, first) for one in layer])
    corners -= corners.min(axis=0)
    grid = own.grid and _grid_around(layer, corners, name)
    sizes = {dim: own.sizes[dim] for dim in dims}
    coords = {key: one for key, one in own.coords.items() if _is_shared(key, one, layer, grid)}
    if grid is not None:
        sizes |= dict(zip(own.spatial, (grid.height, grid.width), strict=True))

    step_of: dict[Fields, int] = {}
    if first.dates is not None:
        time, all_dates = (
            first.time_dim or "time",
            np.concatenate([one.dates for one in layer if one.dates is not None]),
        )
        if time in sizes:
            raise PropagateError(f"{first.name} has a dimension {time!r} that holds no dates.")
        place_of = {date: place for place, date in enumerate(fields_of(all_dates))}
        step_of = {date: step for step, date in enumerate(sorted(place_of))}
        attrs = own.coords[time].attrs if time in own.coords and first.time_dim else {}
        order, bounds = [place_of[date] for date in step_of], _time_bounds(layer)
        coords[time] = Coordinate(
            (time,), all_dates[order], attrs, bounds=None if bounds is None else bounds[order]
        )
        sizes = {time: len(step_of), **sizes}

    tiles = []
    for one, corner in zip(layer, corners.tolist(), strict=True):
        frame = one.stage.frame
        own_dims: list[int | None] = [frame.dims.index(dim) for dim in _other_dims(one)]
        steps = None
        if step_of:
            own_dims.insert(0, frame.dims.index(one.time_dim) if one.time_dim else None)
            steps = dict(
                zip(map(step_of.__getitem__, one.date_keys), one.entries or (0,), strict=True)
            )
        start = [0] * len(sizes) if grid is None else [0] * (len(sizes) - 2) + corner
        tiles.append(Tile(one.stage, tuple(own_dims), tuple(start), steps))
    return Mosaic(
        frame=Frame(sizes, coords, grid, own.spatial),
        label=first.stage.label._replace(
            is_categorical=any(one.stage.label.is_categorical for one in layer)
        ),
        key=uuid.uuid4().hex,
        tiles=tuple(tiles),
        summary=name,
        make_entry=None,
        origins=(),
        masks={},
    )


def _time_bounds(layer: Sequence[_Placed]) -> Array | None:
    """File after file, if all have them."""
    found = []
    for one in layer:
        coord = one.stage.frame.coords.get(one.time_dim or "")
        if coord is None or coord.bounds is None:
            return None
        found.append(coord.bounds[list(one.entries)])
    return np.concatenate(found)


def _is_shared(key: str, coord: Coordinate, layer: Sequence[_Placed], grid: Grid | None) -> bool:
    """Whether a label of the first file is one of them all."""
    first = layer[0]
    if first.time_dim in coord.dims or (first.dates is not None and is_dates(coord.values)):
        return False
    if grid != first.stage.frame.grid and not set(coord.dims).isdisjoint(first.stage.frame.spatial):
        return False
    if coord.dims and coord.binding:
        return True  # that has been checked
    others = [one.stage.frame.coords.get(key) for one in layer[1:]]
    return all(one is not None and str(one.values) == str(coord.values) for one in others)


def _require_same_layout(first: _Placed, other: _Placed) -> None:
    mine, theirs = first.stage.frame, other.stage.frame
    stacks = [
        {
            dim: one.stage.frame.sizes[dim]
            for dim in _other_dims(one)
            if dim not in one.stage.frame.spatial
        }
        for one in (first, other)
    ]
    if list(stacks[0].items()) != list(stacks[1].items()):
        shown = [
            ", ".join(f"{dim} {size}" for dim, size in one.items()) or "one map" for one in stacks
        ]
        raise PropagateError(f"{first.name} has {shown[0]}, and {other.name} has {shown[1]}.")
    for key, coord in mine.coords.items():
        own = theirs.coords.get(key)
        if own is None or not (coord.dims and set(coord.dims) <= stacks[0].keys()):
            continue
        is_another_order = key == DESCRIPTION and sorted(coord.values) == sorted(own.values)
        if (coord.binding or is_another_order) and (found := first_difference(coord, own)):
            raise PropagateError(
                f"{first.name} and {other.name} differ in {key!r}: entry {found[0] + 1} is "
                f"{found[1]} in one and {found[2]} in the other."
            )


def _grid_around(layer: Sequence[_Placed], corners: Array, name: str) -> Grid:
    grids = [one.stage.frame.grid for one in layer if one.stage.frame.grid]
    height, width = (corners + [(one.height, one.width) for one in grids]).max(axis=0).tolist()
    top, left = corners[0].tolist()
    grid = grids[0].window(range(-top, height - top), range(-left, width - left))
    require_supported(name, 1, grid)
    return grid
