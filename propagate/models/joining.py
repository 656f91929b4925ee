"""Join the files of a pattern or a list: by date into a stack, and by place into a mosaic."""

from __future__ import annotations

import hashlib
import uuid
from collections import Counter, defaultdict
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
from propagate.sources.file_set import FileSet, Member, doubts_about_quantities
from propagate.stages.mosaic import Mosaic, Sheet
from propagate.stages.regrid.target import ON_THE_LATTICE, Resampled, Resampling
from propagate.stages.stage import Entry, RecipeWriter, Stage
from propagate.stages.stored import Stored

_MOST_WARNINGS = 5


class _Raster(NamedTuple):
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
    rasters = _rasters_of(files)
    warnings = _doubts(files, rasters)
    of_wholes = []
    for mask in masks:
        if (counterparts := _counterparts(files, mask)) is None:
            of_wholes.append(mask)
            continue
        count = uuid.uuid4().hex
        rasters = [
            one._replace(stage=_masked_file(one, mask, counterpart, count))
            for one, counterpart in zip(rasters, counterparts, strict=True)
        ]

    groups = _by_lattice(rasters)
    if len(groups) > 1 and resampling is None:
        first, second = (group[0] for group in groups[:2])
        raise PropagateError(
            f"the files of {files.name} are not on one lattice, so they need a grid to be put on: "
            f"`like`, or `crs` and `res`.\n  {first.name}: {first.stage.frame.grid}\n"
            f"  {second.name}: {second.stage.frame.grid}"
        )
    stages, counts = [], [uuid.uuid4().hex for _ in of_wholes]
    for group in groups:
        stage: Stage = _mosaic(group, files.name)
        for mask, count in zip(of_wholes, counts, strict=True):
            stage = masked_where_it_lies(stage, mask, _whole(mask), count)
        stages.append(stage)
    wholes = [_as_raster(files.name, stage) for stage in stages]
    how = ""
    if resampling is not None:
        from propagate.models.regridding import regridded_together

        stages = regridded_together(stages, resampling, backend, is_own_method, files.name)
        is_resampled = any(isinstance(one, Resampled) and not one.only_moves for one in stages)
        how = f"; {resampling.describe() if is_resampled else ON_THE_LATTICE}"

    # One stage stands for all of this in a recipe and a report.
    parts = [_as_raster(files.name, stage) for stage in stages]
    whole = _mosaic(parts, files.name, dated_as=wholes)
    mask_sets = [one.source for one in masks if isinstance(one.source, FileSet)]
    states = files.origin.identity.files.versions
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
    rasters = _rasters_of(files)
    return [_mosaic(group, files.name).frame for group in _by_lattice(rasters)]


def _rasters_of(files: FileSet) -> list[_Raster]:
    return [
        _Raster(one.field.name, _stage_of(one), one.time_dim, one.entries, one.dates)
        for one in files.members
    ]


def _stage_of(member: Member) -> Stage:
    return replace(Stored.of(member.field), warnings=())  # those are gathered for all the files


def _as_raster(name: str, stage: Stage) -> _Raster:
    dim = stage.frame.dims[0]
    coord = stage.frame.coords.get(dim)
    if coord is None or not is_dates(coord.values):
        return _Raster(name, stage, None, (), None)
    return _Raster(name, stage, dim, tuple(range(len(coord.values))), coord.values)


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


def _doubts(files: FileSet, rasters: Sequence[_Raster]) -> list[str]:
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
    doubts += doubts_about_quantities(files)
    seen: dict[object, str] = {}
    for one in rasters:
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
    """For each file, the mask's file with its dates and place. None if any has none.

    Only so can one file's masked pixel be filled from the next, and never be judged by its flags.
    """
    if not isinstance(mask.source, FileSet) or mask.keys.match:
        return None
    by_date = defaultdict(list)
    for number, member in enumerate(mask.source.members):
        for date in _dates_of(member):
            by_date[date].append(number)
    found, uses = [], Counter[tuple[int, Fields]]()
    for member in files.members:
        dates, grid = _dates_of(member), member.field.frame.grid
        fitting = [
            number
            for number in by_date[dates[0]] or by_date[()]
            if covers_the_same(grid, (one := mask.source.members[number]).field.frame.grid)
            and (one.dates is None or set(dates) <= set(_dates_of(one)))
        ]
        if not fitting:
            return None
        # Several files of one place and date take their masks in order of name.
        chosen = min(fitting, key=lambda number: uses[number, dates[0]])
        if uses[chosen, dates[0]] and len(fitting) > 1:
            return None
        uses[chosen, dates[0]] += 1
        found.append(mask.source.members[chosen])
    return found


def _dates_of(member: Member) -> list[Fields]:
    return [()] if member.dates is None else fields_of(member.dates)


def _masked_file(file: _Raster, mask: Mask, counterpart: Member, counted_as: str) -> Stage:
    try:
        return masked_where_it_lies(file.stage, mask, _stage_of(counterpart), counted_as)
    except PropagateError as error:
        raise PropagateError(f"{file.name} under {counterpart.field.name}: {error}") from error


def _whole(mask: Mask) -> Stage:
    if isinstance(mask.source, Stage):
        return mask.source
    if len(_by_lattice(_rasters_of(mask.source))) > 1:
        raise PropagateError(
            f"the files of {mask.source.name} are not on one lattice, so each file that is masked "
            "needs one of its own place and dates among them, and no match=. Some have none."
        )
    return joined(mask.source)


def _for_report(mask: Mask) -> Stage:
    if isinstance(mask.source, Stage):
        return mask.source
    files = mask.source
    rasters = _rasters_of(files)
    stage = _mosaic(_by_lattice(rasters)[0], files.name)
    return replace(
        stage, summary=_summary(files, stage.frame), warnings=tuple(_doubts(files, rasters))
    )


# Places and dates


def _by_lattice(rasters: Sequence[_Raster]) -> list[list[_Raster]]:
    """Groups that are each on one lattice. On any date, an earlier name is in no later group."""
    groups: list[list[_Raster]] = []
    reached: dict[Fields, int] = defaultdict(int)
    for one in rasters:
        dates = one.date_keys
        candidates = range(max(reached[date] for date in dates), len(groups))
        number = next(
            (k for k in candidates if _corner(one, groups[k][0]) is not None), len(groups)
        )
        if number == len(groups):
            groups.append([])
        groups[number].append(one)
        reached |= dict.fromkeys(dates, number)
    return groups


def _corner(one: _Raster, first: _Raster) -> tuple[int, int] | None:
    grid, lattice = one.stage.frame.grid, first.stage.frame.grid
    if grid is None or lattice is None:
        return (0, 0) if grid is lattice else None
    return corner_on_lattice(grid, lattice)


def _other_dims(one: _Raster) -> list[str]:
    """Besides time, with any rows and columns last."""
    return [dim for dim in one.stage.frame.spatial_last().dims if dim != one.time_dim]


def _mosaic(group: Sequence[_Raster], name: str, dated_as: Sequence[_Raster] = ()) -> Mosaic:
    """`dated_as` also has what lies outside the target grid, whose dates still count."""
    first = group[0]
    dims, own = _other_dims(first), first.stage.frame
    for other in group[1:]:
        _require_same_layout(first, other)
    corners = np.array([_corner(one, first) for one in group])
    corners -= corners.min(axis=0)
    grid = own.grid and _grid_around(group, corners, name)
    sizes = {dim: own.sizes[dim] for dim in dims}
    coords = {key: one for key, one in own.coords.items() if _is_shared(key, one, group, grid)}
    if grid is not None:
        sizes |= dict(zip(own.spatial, (grid.height, grid.width), strict=True))

    step_of: dict[Fields, int] = {}
    if first.dates is not None:
        dated, axis = dated_as or group, own.coords.get(first.time_dim or "")
        axis = axis if axis is not None and is_dates(axis.values) else None
        time = axis.dims[0] if axis else "time"
        all_dates = np.concatenate([one.dates for one in dated if one.dates is not None])
        if time in sizes:
            raise PropagateError(f"{first.name} has a dimension {time!r} that holds no dates.")
        place_of = {date: place for place, date in enumerate(fields_of(all_dates))}
        step_of = {date: step for step, date in enumerate(sorted(place_of))}
        attrs = axis.attrs if axis else {}
        order, bounds = [place_of[date] for date in step_of], _time_bounds(dated)
        coords[time] = Coordinate(
            (time,), all_dates[order], attrs, bounds=None if bounds is None else bounds[order]
        )
        sizes = {time: len(step_of), **sizes}

    sheets = []
    for one, corner in zip(group, corners.tolist(), strict=True):
        frame = one.stage.frame
        own_dims: list[int | None] = [frame.dims.index(dim) for dim in _other_dims(one)]
        steps = None
        if step_of:
            own_dims.insert(0, frame.dims.index(one.time_dim) if one.time_dim else None)
            steps = dict(
                zip(map(step_of.__getitem__, one.date_keys), one.entries or (0,), strict=True)
            )
        start = [0] * len(sizes) if grid is None else [0] * (len(sizes) - 2) + corner
        sheets.append(Sheet(one.stage, tuple(own_dims), tuple(start), steps))
    return Mosaic(
        frame=Frame(sizes, coords, grid, own.spatial),
        label=first.stage.label._replace(
            is_categorical=any(one.stage.label.is_categorical for one in group)
        ),
        key=uuid.uuid4().hex,
        sheets=tuple(sheets),
        summary=name,
        make_entry=None,
        origins=(),
        masks={},
    )


def _time_bounds(group: Sequence[_Raster]) -> Array | None:
    """File after file, if all have them."""
    found = []
    for one in group:
        coord = one.stage.frame.coords.get(one.time_dim or "")
        if coord is None or coord.bounds is None:
            return None
        found.append(coord.bounds[list(one.entries)])
    return np.concatenate(found)


def _is_shared(key: str, coord: Coordinate, group: Sequence[_Raster], grid: Grid | None) -> bool:
    """Whether a label of the first file is one of them all."""
    first = group[0]
    if first.time_dim in coord.dims or (first.dates is not None and is_dates(coord.values)):
        return False
    if grid != first.stage.frame.grid and not set(coord.dims).isdisjoint(first.stage.frame.spatial):
        return False
    if coord.dims and coord.binding:
        return True  # that has been checked
    others = [one.stage.frame.coords.get(key) for one in group[1:]]
    return all(one is not None and str(one.values) == str(coord.values) for one in others)


def _require_same_layout(first: _Raster, other: _Raster) -> None:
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


def _grid_around(group: Sequence[_Raster], corners: Array, name: str) -> Grid:
    grids = [one.stage.frame.grid for one in group if one.stage.frame.grid]
    height, width = (corners + [(one.height, one.width) for one in grids]).max(axis=0).tolist()
    top, left = corners[0].tolist()
    grid = grids[0].window(range(-top, height - top), range(-left, width - left))
    require_supported(name, 1, grid)
    return grid
