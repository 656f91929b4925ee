"""Make a stage nodata wherever another says so, and pair masks with the files of an operand."""

from __future__ import annotations

import itertools
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from propagate.conventions.spec import FileSpec
from propagate.engine.positions import CaseKey, Indices, Placement
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import (
    Builder,
    Derived,
    Input,
    Operands,
    RecipeWriter,
    Stage,
    merged_cases,
    nearest_first,
    stages_of,
    tile_shape_of,
)
from propagate.errors import PropagateError
from propagate.formats.file_set import FileSet, Member
from propagate.node import Node
from propagate.numerics.arrays import DType
from propagate.numerics.functions import equal, isnan, logical_and, logical_not, logical_or, where
from propagate.ops.dates import on_dates_of
from propagate.ops.formula.dimensions import lay_out
from propagate.ops.opening import Resampling, TargetGrid
from propagate.raster.dates import Fields, date_keys
from propagate.raster.grid import covers_the_same
from propagate.raster.indexing import Shape


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Masked(Derived):
    """The values that stay are not rounded, so a mask changes no other pixel's bits."""

    mask: Stage
    """It removes where it is nodata, and if it is a condition also where that is false."""
    mask_name: str
    is_condition: bool
    axes: Mapping[str, tuple[int | None, ...]]
    """Its own dimension for each of each input's. None where a single entry is broadcast."""
    counted_as: str
    """The key under which it counts what it removes. The sheets of a mosaic share one."""

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source, self.mask_name: self.mask}

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {name: placement.of_input(axes) for name, axes in self.axes.items()}

    def forms_of_input(self, name: str, form: Form) -> Sequence[Form]:
        return [form] if name == "" else [] if form == "integer" else ["float32"]

    def trace(self, loaded: None, operands: Operands, form: Form) -> Evaluated:
        source = operands["", form]
        if form == "integer":  # its formula also gets its value, which has the nodata
            return source
        mask = operands[self.mask_name, "float32"]
        removes: Any = isnan(mask.value)
        if self.is_condition:
            removes = logical_or(removes, equal(mask.value, 0.0))
        removed: Any = logical_and(removes, logical_not(isnan(source.value)))
        return Evaluated(
            where(removes, math.nan, source.value), self._cases(source, mask, removes, removed)
        )

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        source = reference.evaluate(self.source, indices.of_input(self.axes[""]), form)
        if form == "integer":
            return source
        mask = reference.evaluate(self.mask, indices.of_input(self.axes[self.mask_name]), "float32")
        stays = abs(mask.value) > 0 if self.is_condition else logical_not(isnan(mask.value))
        value = where(stays, source.value, math.nan)
        if not reference.is_backend:
            return Evaluated(value)
        removed: Any = np.isnan(np.asarray(value)) & ~np.isnan(np.asarray(source.value))
        return Evaluated(value, self._cases(source, mask, logical_not(stays), removed))

    def _cases(
        self, source: Evaluated, mask: Evaluated, removes: Any, removed: Any
    ) -> dict[CaseKey, Any]:
        """A warning counts only the pixels that stay. Each mask counts what it removed itself."""
        left: dict[CaseKey, Any] = {
            key: logical_and(case, logical_not(removes)) if key in self._warned_of else case
            for key, case in source.cases.items()
        }
        return merged_cases(left, mask.cases, {(self.counted_as, self.mask_name): removed})

    @cached_property
    def _warned_of(self) -> set[CaseKey]:
        return {
            (stage.case_owner, name)
            for _, stage in stages_of([self.source], computed_only=True)
            for name, warning in stage.case_warnings.items()
            if warning
        }

    def node(self, recipe: RecipeWriter) -> Node:
        settings = {"mask_name": self.mask_name, "is_condition": self.is_condition}
        inputs = {"values": recipe.node(self.source), "mask": recipe.node(self.mask)}
        return Node("area" if inputs["mask"].kind == "polygons" else "mask", settings, inputs)

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source), mask=change(self.mask))

    @property
    def case_warnings(self) -> Mapping[str, str]:
        return {self.mask_name: ""}

    @property
    def case_owner(self) -> str:
        return self.counted_as

    @property
    def tile_shape(self) -> Shape:
        return tile_shape_of(self.inputs, self.axes, len(self.frame.dims))

    @property
    def integer_dtype(self) -> DType | None:
        return self.source.integer_dtype


class Mask(NamedTuple):
    """A mask for one operand, before it is put on that operand's grid and dates."""

    name: str
    source: Stage | FileSet
    keys: FileSpec
    """Only `resampling`, `match`, `max_gap` and `skip` are left to apply."""
    is_other_band: bool = False
    """Whether it is another operand from the same files, and masks by its nodata alone."""


def are_bands_of_one_set(first: FileSpec, second: FileSpec) -> bool:
    """Whether two operands are different parts of the same pattern."""
    files = [(spec.path, spec.other_paths) for spec in (first, second)]
    return files[0] == files[1] and (first.band, first.var) != (second.band, second.var)


def by_other_band(
    name: str, files: FileSet, other: FileSet, its_masks: Sequence[Mask]
) -> list[Mask]:
    """Masks that take from each file the pixels which the operand `name` does not take from it."""
    mine, theirs = (file_set.members[0].field.frame for file_set in (files, other))
    used = [[(m.field.name, m.entries) for m in each.members] for each in (files, other)]
    if used[0] != used[1] or not theirs.sizes.items() <= mine.sizes.items():
        return []
    by_file = [mask for mask in its_masks if counterparts_in(mask, other)]
    gaps = Mask(f"gaps of {name}", other, FileSpec(other.origin.spec.path), is_other_band=True)
    return [gaps, *(mask._replace(name=f"{mask.name} of {name}") for mask in by_file)]


def mask_name(number: int) -> str:
    """What messages call the masks, numbered from 0: mask, mask2, mask3 and so on."""
    return f"mask{number + 1}" if number else "mask"


def masked(
    stage: Stage, mask: Input, name: str, counted_as: str = "", is_condition: bool | None = None
) -> Stage:
    """The stage with nodata wherever the mask says so. The two must share their grid and dates.

    Masks with the same `counted_as` have one count in the report. If `is_condition` is None, the
    mask itself must say whether it is a condition or has `keep=`.
    """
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
        warnings=(*laid_out.warnings, *_warnings_about_overlaps(stage, mask, name)),
        source=stage,
        mask=mask,
        mask_name=name,
        is_condition=mask.label.masks_by == "condition" if is_condition is None else is_condition,
        axes={"": laid_out.layout.axes["the values"], name: laid_out.layout.axes[name]},
        counted_as=counted_as or key,
    )


def _overlapping_mosaics(stage: Stage) -> dict[str, Stage]:
    """The mosaics with overlapping files that a stage's values come from, leaving out its masks."""

    def sources(inner: Stage) -> Iterable[tuple[str, Stage]]:
        return [("", inner.source)] if isinstance(inner, Masked) else inner.inputs.items()

    return {inner.key: inner for _, inner in nearest_first([stage], sources) if inner.has_overlaps}


def bands_joined_apart(operands: Mapping[str, Input]) -> list[str]:
    """Warn of bands of the same overlapping files that are not masked by each other's gaps."""
    mosaics = [
        (name, mosaic)
        for name, operand in operands.items()
        if isinstance(operand, Stage) and len(operands) > 1
        for _, mosaic in stages_of([operand], computed_only=True)
        if mosaic.origins
    ]
    for (first, mine), (second, theirs) in itertools.combinations(mosaics, 2):
        origins = mine.origins[0], theirs.origins[0]
        if first == second or not are_bands_of_one_set(origins[0].spec, origins[1].spec):
            continue
        paths = [{member.path for member in origin.identity.members} for origin in origins]
        are_together = all(
            any(key.startswith("gaps of") for key in m.operands) for m in (mine, theirs)
        )
        if paths[0] & paths[1] and not are_together and _overlapping_mosaics(mine):
            return [
                f"{first} and {second} are bands of files that overlap, and were joined apart. "
                "Where their gaps differ, they come from different files. To keep them together, "
                'give one call both patterns, as in "s1_*.tif,band=1", with the same dates.'
            ]
    return []


def _warnings_about_overlaps(stage: Stage, mask: Stage, name: str) -> list[str]:
    """In a mosaic of flags, what one file rejects is nodata, and so is filled from the next."""
    mosaics = _overlapping_mosaics(mask)
    flags = {key for key, mosaic in mosaics.items() if mosaic.label.masks_by == "keep"}
    if not flags:
        of_stage = _overlapping_mosaics(stage) if mosaics else {}
        if not (of_stage and mosaics.keys() - of_stage.keys()):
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


def masked_where_it_lies(stage: Stage, mask: Mask, condition: Stage, counted_as: str = "") -> Stage:
    """The stage under a mask, which is first put on the stage's grid and dates.

    `condition` has the mask's pixels: its whole source as one stage, or just one of its files.
    """
    grid = stage.frame.grid
    if (
        grid is not None
        and condition.frame.grid is not None
        and grid.difference(condition.frame.grid)
    ):
        from propagate.ops.regrid.regridding import regridded  # it would slow every other start

        asked = Resampling(TargetGrid(grid, stage.frame.spatial), mask.keys.resampling or "nearest")
        condition = regridded(condition, asked, "auto")
    condition = on_dates_of(condition, stage.frame, mask.keys, mask.name)
    return masked(stage, condition, mask.name, counted_as, False if mask.is_other_band else None)


def counterparts_in(mask: Mask, files: FileSet) -> list[Member] | None:
    """For each of the files, the mask's file with its place and dates. None if one has none.

    Where files overlap, masking them one by one lets the next file fill a masked pixel, and keeps
    one file's flags from judging another's pixels.
    """
    if not isinstance(mask.source, FileSet) or mask.keys.match:
        return None
    by_date = defaultdict(list)
    for number, member in enumerate(mask.source.members):
        for date in date_keys(member.dates):
            by_date[date].append(number)
    counterparts, uses = [], Counter[tuple[int, Fields]]()
    for member in files.members:
        dates, grid = date_keys(member.dates), member.field.frame.grid
        fitting = [
            number
            for number in by_date[dates[0]] or by_date[()]
            if covers_the_same(grid, (counterpart := mask.source.members[number]).field.frame.grid)
            and (counterpart.dates is None or set(dates) <= set(date_keys(counterpart.dates)))
        ]
        if not fitting:
            return None
        # Several files of one place and date take their masks in order of name.
        chosen = min(fitting, key=lambda number: uses[number, dates[0]])
        if uses[chosen, dates[0]] and len(fitting) > 1:
            return None
        uses[chosen, dates[0]] += 1
        counterparts.append(mask.source.members[chosen])
    return counterparts


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    mask_name, is_condition = node.settings["mask_name"], node.settings["is_condition"]
    mask = builder.build(node.inputs["mask"], mask_name)
    return masked(builder.values(node, name), mask, mask_name, is_condition=is_condition)
