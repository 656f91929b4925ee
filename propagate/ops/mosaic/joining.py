"""Join the files of a pattern or a list into one operand: mask, lay out and resample them.

`layout.py` decides where each file lies, by place and by date.
"""

from __future__ import annotations

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from propagate.conventions.spec import file_spec
from propagate.engine.stage import Builder, RecipeWriter, Stage
from propagate.errors import PropagateError
from propagate.formats.file_set import FileSet, Member, axis_of, warnings_about_quantities
from propagate.node import Node
from propagate.ops.mask import Mask, counterparts_in, masked_where_it_lies
from propagate.ops.mosaic.layout import (
    DatedRaster,
    as_raster,
    by_lattice,
    mosaic_of,
    rasters_of,
    stage_of,
)
from propagate.ops.mosaic.stage import Mosaic
from propagate.ops.opening import ON_THE_LATTICE, Resampled, Resampling
from propagate.raster.dates import date_keys, show_date, show_span, time_axis
from propagate.raster.frame import Frame

_MOST_WARNINGS = 5


def joined(
    files: FileSet,
    masks: Sequence[Mask] = (),
    resampling: Resampling | None = None,
    backend: str = "auto",
    is_operands_method: bool = True,
) -> Stage:
    """All the files as one stage: masked, and then on the target grid if there is one.

    `is_operands_method` is false if the resampling method was given for all of a job's operands.
    """
    rasters = rasters_of(files)
    warnings = _warnings(files, rasters)
    rasters, other_masks = _masked_file_by_file(files, rasters, masks)
    groups = by_lattice(rasters)
    if resampling is not None and resampling.target.points and len(groups) == 1:
        from propagate.ops.regrid.regridding import regridded_together

        # A mosaic above it would keep the two sides from sharing what is read.
        return regridded_together(
            [joined(files, masks)], resampling, backend, is_operands_method, files.name
        )[0]
    if resampling is None:
        _require_one_lattice(files, groups)
    stages = _masked_mosaics(groups, other_masks, files.name)
    before_resampling = [as_raster(files.name, stage) for stage in stages]
    how = ""
    if resampling is not None:
        from propagate.ops.regrid.regridding import regridded_together

        stages = regridded_together(stages, resampling, backend, is_operands_method, files.name)
        is_resampled = any(
            isinstance(stage, Resampled) and not stage.only_moves for stage in stages
        )
        how = f"; {resampling.describe() if is_resampled else ON_THE_LATTICE}"

    # One stage stands for all of this in a recipe and a report.
    whole, *others = stages
    if others or resampling is not None or not isinstance(whole, Mosaic):
        parts = [as_raster(files.name, stage) for stage in stages]
        whole = mosaic_of(parts, files.name, dated_as=before_resampling)
    mask_sets = [mask.source for mask in masks if isinstance(mask.source, FileSet)]
    return replace(
        whole,
        key=uuid.uuid4().hex if masks else _key_of(files, resampling),
        warnings=tuple(warnings),
        summary=_summary(files, whole.frame) + how,
        make_node=partial(_node, files, tuple(masks), resampling),
        origins=(files.origin, *(files.origin for files in mask_sets)),
        masks={mask.name: _mask_for_report(mask) for mask in masks},
    )


def frames_of(files: FileSet) -> list[Frame]:
    """The frame of the mosaic on each lattice that the files lie on."""
    rasters = rasters_of(files)
    return [mosaic_of(group, files.name).frame for group in by_lattice(rasters)]


def files_overlap(files: FileSet) -> bool:
    """Whether two files of one date may share a pixel."""
    rasters = rasters_of(files)
    dates = [date for raster in rasters for date in date_keys(raster.dates)]
    if len(set(dates)) == len(dates):
        return False
    first, *other_lattices = by_lattice(rasters)
    return bool(other_lattices) or mosaic_of(first, files.name).has_overlaps


def _require_one_lattice(files: FileSet, groups: Sequence[Sequence[DatedRaster]]) -> None:
    if len(groups) > 1:
        first, second = groups[0][0], groups[1][0]
        raise PropagateError(
            f"the files of {files.name} are not on one lattice, so they need a grid to be put on: "
            f"`like`, or `crs` and `res`.\n  {first.name}: {first.stage.frame.grid}\n"
            f"  {second.name}: {second.stage.frame.grid}"
        )


# What a recipe and a report say of the files


def _key_of(files: FileSet, resampling: Resampling | None) -> str:
    """A stage key that is the same whenever these files are opened again in the same way."""
    spec, versions = files.origin.spec, files.origin.identity.files.versions
    text = repr((spec, spec.path, versions, resampling and resampling.key))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _node(
    files: FileSet, masks: Sequence[Mask], resampling: Resampling | None, recipe: RecipeWriter
) -> Node:
    inputs, described = {"files": recipe.files("files", files.origin)}, []
    for place, (name, source, keys, is_other_band) in enumerate(masks):
        inputs[f"mask {place}"] = (
            recipe.files("files", source.origin)
            if isinstance(source, FileSet)
            else recipe.node(source)
        )
        described.append(
            {
                "name": name,
                "keys": keys.keys(),
                **({"is_other_band": True} if is_other_band else {}),
            }
        )
    onto = resampling and resampling.to_json(files.frames)
    inputs |= resampling.inputs(recipe) if resampling else {}
    return Node("join", {"masks": described, "onto": onto}, inputs)


def _summary(files: FileSet, frame: Frame) -> str:
    count, first = len(files.members), files.members[0]
    parts = [f"{files.name}: {count:,} file{'s' if count > 1 else ''}"]
    if first.dates is not None and (time := time_axis(frame) or axis_of(files.members)):
        dates = np.unique(time.dates)
        parts.append(f"{len(dates):,} date{'s' if len(dates) > 1 else ''} ({show_span(dates)})")
    readings = {(member.field.dtype, member.field.encodings) for member in files.members}
    remark = "; the other files have encodings of their own" if len(readings) > 1 else ""
    return f"{', '.join(parts)}, {str(first.field).removeprefix(first.field.name + ': ')}{remark}"


def _warnings(files: FileSet, rasters: Sequence[DatedRaster]) -> list[str]:
    """The files' own warnings, with each kind given once, and those about the set as a whole."""
    by_kind = defaultdict(list)
    for member in files.members:
        for text in member.field.warnings:
            by_kind[text.replace(member.field.name, "")].append(text)
    warnings = [
        texts[0] + (f" The same goes for {len(texts) - 1:,} more files." if len(texts) > 1 else "")
        for texts in by_kind.values()
    ]
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [
            f"{files.name} has {len(warnings) - _MOST_WARNINGS:,} more warnings."
        ]
    if len({member.intervals is None for member in files.members}) > 1:
        without = next(member.field.name for member in files.members if member.intervals is None)
        warnings.append(f"{without} has no time bounds, so all of {files.name} go by their stamps.")
    return [*warnings, *warnings_about_quantities(files), *_warnings_about_duplicates(rasters)]


def _warnings_about_duplicates(rasters: Sequence[DatedRaster]) -> list[str]:
    """A warning for the first two files that have both the same grid and the same date."""
    seen: dict[object, str] = {}
    for raster in rasters:
        for date in date_keys(raster.dates):
            first = seen.setdefault((date, raster.stage.frame.grid), raster.name)
            if first != raster.name:
                when = f"the date {show_date(date)}" if date else "no date"
                advice = "" if date else " To stack them, put {date:FORMAT} in the pattern."
                return [
                    f"{first} and {raster.name} have the same grid and {when}, so the second only "
                    f"fills gaps in the first.{advice}"
                ]
    return []


# Masks


def _masked_file_by_file(
    files: FileSet, rasters: list[DatedRaster], masks: Sequence[Mask]
) -> tuple[list[DatedRaster], list[Mask]]:
    """The rasters under each mask that has a file for every one of them, and the other masks."""
    other_masks = []
    for mask in masks:
        if (counterparts := counterparts_in(mask, files)) is None:
            other_masks.append(mask)
            continue
        counted_as = uuid.uuid4().hex
        rasters = [
            raster._replace(stage=_masked_file(raster, mask, counterpart, counted_as))
            for raster, counterpart in zip(rasters, counterparts, strict=True)
        ]
    return rasters, other_masks


def _masked_mosaics(
    groups: Sequence[Sequence[DatedRaster]], masks: Sequence[Mask], name: str
) -> list[Stage]:
    """A mosaic for each group, under all the masks. Each mask has one count over all groups."""
    count_keys = [uuid.uuid4().hex for _ in masks]
    stages = []
    for group in groups:
        stage: Stage = mosaic_of(group, name)
        for mask, counted_as in zip(masks, count_keys, strict=True):
            stage = masked_where_it_lies(stage, mask, _as_one_stage(mask), counted_as)
        stages.append(stage)
    return stages


def _masked_file(file: DatedRaster, mask: Mask, counterpart: Member, counted_as: str) -> Stage:
    try:
        return masked_where_it_lies(file.stage, mask, stage_of(counterpart), counted_as)
    except PropagateError as error:
        raise PropagateError(f"{file.name} under {counterpart.field.name}: {error}") from error


def _as_one_stage(mask: Mask) -> Stage:
    if isinstance(mask.source, Stage):
        return mask.source
    if len(by_lattice(rasters_of(mask.source))) > 1:
        raise PropagateError(
            f"the files of {mask.source.name} are not on one lattice, so each file that is masked "
            "needs one of its own place and dates among them, and no match=. Some have none."
        )
    return joined(mask.source)


def _mask_for_report(mask: Mask) -> Stage:
    """A stage that only describes the mask, and is not computed."""
    if isinstance(mask.source, Stage):
        return mask.source
    files = mask.source
    rasters = rasters_of(files)
    stage = mosaic_of(by_lattice(rasters)[0], files.name)
    return replace(
        stage, summary=_summary(files, stage.frame), warnings=tuple(_warnings(files, rasters))
    )


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    masks = [
        Mask(
            mask["name"],
            builder.build(node.inputs[f"mask {place}"], name),
            file_spec("the mask", mask["keys"]),
            "is_other_band" in mask,
        )
        for place, mask in enumerate(node.settings["masks"])
    ]
    files, onto = builder.build(node.inputs["files"], name), node.settings["onto"]
    onto = onto and Resampling.from_json(onto, node, files.frames, builder)
    return joined(files, masks, onto, "cpu", is_operands_method=False)
