"""Masks as users give them, and a stage under one."""

from __future__ import annotations

import uuid
from typing import NamedTuple

from propagate.errors import PropagateError
from propagate.models.dates import on_dates_of
from propagate.models.dimensions import lay_out
from propagate.sources.file_set import FileSet
from propagate.sources.spec import FileSpec
from propagate.stages.masked import Masked
from propagate.stages.mosaic import Mosaic
from propagate.stages.regrid.target import Resampling, TargetGrid
from propagate.stages.stage import Input, Stage


class Mask(NamedTuple):
    """Of one operand. It is not yet on that one's grid or dates."""

    name: str
    source: Stage | FileSet
    keys: FileSpec
    """With any `resampling`, `match` and `max_gap`."""


def mask_name(number: int) -> str:
    """From 0."""
    return f"mask{number + 1}" if number else "mask"


def masked(
    stage: Stage, mask: Input, name: str, counted_as: str = "", is_condition: bool | None = None
) -> Stage:
    """Both must be on one grid, with the same dates."""
    if not isinstance(mask, Stage) or (is_condition is None and mask.label.masks_by is None):
        raise PropagateError(
            f"{name} does not say what to keep. Add keep= to it, as in qc.tif,bits=5:7,keep=0:1, "
            "or make it a condition that is true there, as in '=ndvi>0.2'."
        )
    laid_out = lay_out({"the values": stage, name: mask}, None, folds_numbers=True)
    key = uuid.uuid4().hex
    return Masked(
        frame=laid_out.frame,
        label=stage.label,
        key=key,
        is_bare=laid_out.is_bare,
        chunks=stage.chunks if laid_out.frame.dims == stage.frame.dims else {},
        warnings=(*laid_out.warnings, *_doubts_about_overlaps(stage, mask, name)),
        source=stage,
        mask=mask,
        mask_name=name,
        is_condition=mask.label.masks_by == "condition" if is_condition is None else is_condition,
        axes={"": laid_out.layout.axes["the values"], name: laid_out.layout.axes[name]},
        counted_as=counted_as or key,
    )


def _overlapping_mosaics(stage: Stage) -> dict[str, Mosaic]:
    """Those that its values come from, and not those that have masked it."""
    found: dict[str, Mosaic] = {}
    waiting, seen = [stage], set()
    while waiting:
        if (one := waiting.pop()).key in seen:
            continue
        seen.add(one.key)
        if isinstance(one, Mosaic) and one.has_overlaps:
            found[one.key] = one
        waiting += [one.source] if isinstance(one, Masked) else one.inputs.values()
    return found


def _doubts_about_overlaps(stage: Stage, mask: Stage, name: str) -> list[str]:
    """In a mosaic of flags, what one file rejects is nodata, and so is filled from the next."""
    mosaics = _overlapping_mosaics(mask)
    flags = {key for key, one in mosaics.items() if one.label.masks_by == "keep"}
    if not flags:
        own = _overlapping_mosaics(stage) if mosaics else {}
        if not (own and mosaics.keys() - own.keys()):
            return []
        return [
            f"{name} and what it masks both have files that overlap. Where their gaps differ, one "
            "file's pixel is judged by another's. To mask file by file, give the operand's own "
            "pattern a mask as NAME=PATTERN with keep=."
        ]
    if _overlapping_mosaics(stage).keys() - flags:
        raise PropagateError(
            f"{name} and what it masks both have files that overlap, so one file's flags would "
            "judge another's pixels. Give the operand's own pattern a mask as NAME=PATTERN, or in "
            "Python as open(PATTERN, mask=PATTERN). It needs a file of the same place and dates "
            "for each, and no match=."
        )
    return [f"{name} has files that overlap. There, a pixel is kept if any of them keeps it."]


def masked_where_it_lies(stage: Stage, mask: Mask, own: Stage, counted_as: str = "") -> Stage:
    """`own` is the mask as a stage, which is first put on the other's grid and dates."""
    grid = stage.frame.grid
    if grid is not None and own.frame.grid is not None and grid.difference(own.frame.grid):
        from propagate.models.regridding import regridded  # it would slow every other start

        asked = Resampling(TargetGrid(grid, stage.frame.spatial), mask.keys.resampling or "nearest")
        own = regridded(own, asked, "auto")
    own = on_dates_of(own, stage.frame, mask.keys, mask.name)
    return masked(stage, own, mask.name, counted_as)
