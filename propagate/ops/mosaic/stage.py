"""Many rasters on one lattice as one: along time, side by side, or both."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from propagate.engine.positions import CaseKey, Indices
from propagate.engine.program import Loaded, coded, plain
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Input, Loader, Part, Placed, RecipeWriter, Stage
from propagate.engine.stored import Stored
from propagate.formats.identity import Identity
from propagate.node import Node
from propagate.numerics.arrays import Array, DType, Index
from propagate.numerics.encoding import Block, Encoding
from propagate.numerics.interval import Interval, as_interval
from propagate.raster.indexing import Picks, Shape, as_index, as_picks, as_positions, picks_of

_Places = Array | range
_HIDDEN = "hidden_by_zeros"
_MOST_HELD = 2**25
"""The most values of its sheets that are read ahead for one chunk."""


class Sheet(NamedTuple):
    """One raster of a mosaic, and where it lies."""

    stage: Stage
    dims: tuple[int | None, ...]
    """For each of the mosaic's dimensions, its own. None for the time of a sheet with one date."""
    corner: tuple[int, ...]
    """Along each, where its first entry lies in the mosaic. Unused along time."""
    steps: Mapping[int, int] | None = None
    """For the mosaic's dates that it has, its own entry. Time is then the first dimension."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mosaic(Stage):
    """Where sheets overlap, the first that has a value gives it."""

    sheets: tuple[Sheet, ...]
    summary: str
    make_node: Callable[[RecipeWriter], Node] | None
    """A recipe names the files by their pattern, and not one by one."""
    masks: Mapping[str, Stage]
    """The masks that its sheets have, each as a whole, for the report."""
    is_costly = True

    @cached_property
    def inputs(self) -> Mapping[str, Stage]:
        return {f"#{number}": sheet.stage for number, sheet in enumerate(self.sheets)}

    @property
    def operands(self) -> Mapping[str, Input]:
        return self.masks

    @cached_property
    def stage_count(self) -> int:
        return 1 + max(sheet.stage.stage_count for sheet in self.sheets)

    # The kernel's side

    @cached_property
    def _boxes(self) -> tuple[Array, Array]:
        """Each sheet's first entry along each dimension, and the one after its last."""
        starts = np.array([sheet.corner for sheet in self.sheets])
        stops = starts + [
            [1 if dim is None else sheet.stage.frame.shape[dim] for dim in sheet.dims]
            for sheet in self.sheets
        ]
        for number, sheet in enumerate(self.sheets):
            if sheet.steps is not None:
                starts[number, 0], stops[number, 0] = min(sheet.steps), max(sheet.steps) + 1
        return starts, stops

    @cached_property
    def has_overlaps(self) -> bool:
        """Whether two sheets share a pixel on one date."""
        steps = [step for sheet in self.sheets for step in sheet.steps or ()]
        if steps and len(set(steps)) == len(steps):
            return False  # each date has one sheet
        starts, stops = self._boxes
        for number, sheet in enumerate(self.sheets):
            meets = (starts[:number] < stops[number]) & (stops[:number] > starts[number])
            for other in (self.sheets[k] for k in np.flatnonzero(meets.all(axis=1))):
                if sheet.steps is None or not sheet.steps.keys().isdisjoint(other.steps or ()):
                    return True
        return False

    def _touched(self, picks: tuple[Picks, ...]) -> Iterator[tuple[Part, list[_Places]]]:
        """What each sheet has of these entries, and where among them that lies."""
        (starts, stops), (lows, highs) = self._boxes, zip(*map(_ends_of, picks), strict=True)
        for number in np.flatnonzero(((starts <= highs) & (stops > lows)).all(axis=1)).tolist():
            sheet = self.sheets[number]
            spans = list(map(_within, picks, starts[number].tolist(), stops[number].tolist()))
            if (steps := sheet.steps) is not None:
                dates = [place for place, step in enumerate(picks[0]) if step in steps]
                spans[0] = as_picks([steps[picks[0][place]] for place in dates]), np.array(dates)
            on_sheet, places = zip(*spans, strict=True)
            if all(on_sheet):
                yield Part(sheet.stage, sheet.dims, on_sheet), list(places)

    def likely_needs(self, picks: tuple[Picks, ...]) -> list[Part]:
        parts = [part for part, _ in self._touched(picks)]
        size = sum(math.prod(map(len, part.picks)) for part in parts)
        return parts if size <= _MOST_HELD else []

    def load(self, loader: Loader, placed: Placed, form: Form) -> Loaded:
        """Only the sheets that the region touches are read."""
        picks, arranged = placed.placement.within(loader.region), placed.placement.arranged
        shape, touched = tuple(map(len, picks)), list(self._touched(picks))
        if len(touched) == 1 and tuple(map(len, touched[0][1])) == shape:
            part = touched[0][0]  # its codes go straight into this kernel
            block, counts = loader.block_of(part, form, on_device=True)
            flags = {case: loader.block_of(part, "float32", case)[0].codes > 0 for case in counts}
        else:
            block, flags = self._pasted(loader, touched, shape, form)
        cases = tuple(
            (case, plain(arranged(flags[case].view("u1")), "float32")) for case in sorted(flags)
        )
        return Loaded(coded(block.map(arranged), form), cases)

    def _pasted(
        self, loader: Loader, touched: list[tuple[Part, list[_Places]]], shape: Shape, form: Form
    ) -> tuple[Block, dict[CaseKey, Array]]:
        """The sheets' values in one block, and where each case holds.

        Each sheet is decoded by a kernel of its own, with its own scale and masks.
        """
        values = np.full(shape, np.nan, "f8" if form == "float64" else "f4")
        codes = np.zeros(shape, self.integer_dtype) if form == "integer" else None
        flags: dict[CaseKey, Array] = {}
        is_bare_zero = np.zeros(shape, bool)
        for part, places in touched:
            index = _index(places)
            block, counted = loader.block_of(
                part, "float32" if codes is not None else form, decoded=True
            )
            sheet_codes = block.codes
            is_free = np.isnan(values[index])
            if not is_free.all() and is_bare_zero[index].any():
                hides = is_bare_zero[index] & (abs(sheet_codes - values[index]) > 0)
                flags.setdefault((self.key, _HIDDEN), np.zeros(shape, bool))[index] |= hides
            if len(touched) > 1 and self.case_warnings:
                is_bare_zero[index] |= is_free & (
                    sheet_codes == values.dtype.type(_bare_zero(part.stage))
                )
            values[index] = (
                sheet_codes if is_free.all() else np.where(is_free, sheet_codes, values[index])
            )
            if codes is not None:
                integers = loader.block_of(part, form)[0].codes.astype(codes.dtype)
                codes[index] = np.where(is_free, integers, codes[index])
            for flag in flags.values():  # a later sheet has made up for what an earlier one lost
                flag[index] &= ~(is_free & ~np.isnan(sheet_codes))
            for case in counted:
                holds = loader.block_of(part, "float32", case)[0].codes > 0
                flags.setdefault(case, np.zeros(shape, bool))[index] |= holds & is_free
        return Block(values if codes is None else codes, None, Encoding()), flags

    @cached_property
    def tile_shape(self) -> Shape:
        sheet = self.sheets[0]
        of_sheet = [1 if dim is None else sheet.stage.tile_shape[dim] for dim in sheet.dims]
        return tuple(
            min(length, size) for length, size in zip(of_sheet, self.frame.shape, strict=True)
        )

    @cached_property
    def values_per_pixel(self) -> int:
        return max(sheet.stage.values_per_pixel for sheet in self.sheets)

    @property
    def input_pixels(self) -> float:
        """A pixel mostly comes from one sheet."""
        return 1 / len(self.sheets)

    # The reference's side

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        asked = list(self._asked_of_sheets(indices))
        if len(asked) == 1 and asked[0][1].shape == indices.shape:
            return reference.afresh().evaluate(asked[0][0].stage, asked[0][1], form)
        sheet_form: Form = "float32" if form == "integer" else form
        low, high = np.full(indices.shape, np.nan), np.full(indices.shape, np.nan)
        is_open = np.ones(indices.shape, bool)  # where a later sheet may still give the value
        codes, is_unsure = (
            np.zeros(indices.shape, self.integer_dtype),
            np.zeros(indices.shape, bool),
        )
        cases: dict[CaseKey, Array] = {}
        is_bare_zero = np.zeros(indices.shape, bool)
        for sheet, on_sheet, index in asked:
            value, sheet_cases = reference.afresh().evaluate(sheet.stage, on_sheet, sheet_form)
            bounds, was_open = as_interval(value), is_open[index]
            low[index] = np.where(was_open, np.fmin(low[index], bounds.low), low[index])
            high[index] = np.where(was_open, np.fmax(high[index], bounds.high), high[index])
            if form == "integer":
                exact: Any = reference.afresh().evaluate(sheet.stage, on_sheet, form).value
                codes[index] = np.where(was_open, exact.codes.astype(codes.dtype), codes[index])
                is_nodata_unsure = bounds.maybe_nan & ~np.isnan(bounds.low)
                is_unsure[index] |= was_open & (exact.is_open | is_nodata_unsure)
            for holds in cases.values():
                holds[index] &= ~(was_open & ~bounds.maybe_nan)
            for key, case in sheet_cases.items():
                cases.setdefault(key, np.zeros(indices.shape, bool))[index] |= case & was_open
            if reference.is_backend and self.case_warnings:
                hides = is_bare_zero[index] & (abs(bounds.low - low[index]) > 0)
                cases.setdefault((self.key, _HIDDEN), np.zeros(indices.shape, bool))[index] |= hides
                is_bare_zero[index] |= was_open & (bounds.low == _bare_zero(sheet.stage))
            is_open[index] = was_open & bounds.maybe_nan
        if form == "integer":
            integers = replace(reference.integers(codes), is_open=is_unsure)
            return Evaluated(integers)  # type: ignore[arg-type]
        return Evaluated(Interval(low, high, is_open) if reference.gives_bounds else low, cases)

    def _asked_of_sheets(self, indices: Indices) -> Iterator[tuple[Sheet, Indices, Index]]:
        """Each sheet that has any of the indices, with those in its own terms, and their places."""
        distinct, date_of = np.unique(indices.positions[0], return_inverse=True)
        dates = distinct.tolist()
        for sheet in self.sheets:
            if sheet.steps is not None and sheet.steps.keys().isdisjoint(dates):
                continue
            has: dict[int | None, Array] = {}  # along each axis, which indices lie in the sheet
            on_sheet = []
            for dim, (positions, axis) in enumerate(
                zip(indices.positions, indices.axes, strict=True)
            ):
                if dim == 0 and sheet.steps is not None:
                    on_sheet.append(np.array([sheet.steps.get(k, -1) for k in dates])[date_of])
                    is_there = on_sheet[-1] >= 0
                else:
                    on_sheet.append(positions - sheet.corner[dim])
                    size = sheet.stage.frame.shape[sheet.dims[dim] or 0]
                    is_there = (on_sheet[-1] >= 0) & (on_sheet[-1] < size)
                has[axis] = has.get(axis, True) & is_there
            if not all(along.any() for along in has.values()):
                continue
            order = sorted((dim, k) for k, dim in enumerate(sheet.dims) if dim is not None)
            positions_there = tuple(on_sheet[k][has[indices.axes[k]]] for _, k in order)
            axes = tuple(indices.axes[k] for _, k in order)
            places = [np.flatnonzero(has.get(axis, [True])) for axis in range(-indices.ndim, 0)]
            yield sheet, Indices(positions_there, axes, indices.ndim), _index(places)

    def node(self, recipe: RecipeWriter) -> Node:
        assert self.make_node is not None
        return self.make_node(recipe)

    def describe(self) -> str:
        return self.summary

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(
            self, sheets=tuple(sheet._replace(stage=change(sheet.stage)) for sheet in self.sheets)
        )

    def for_tasks(self) -> Self:
        return replace(super().for_tasks(), make_node=None, masks={}, origins=())

    @cached_property
    def case_warnings(self) -> Mapping[str, str]:
        all_declare_nodata = np.isnan([_bare_zero(sheet.stage) for sheet in self.sheets]).all()
        if all_declare_nodata or not self.has_overlaps:
            return {}
        return {
            _HIDDEN: "a tile that declares no nodata has 0 at {} pixels where a later one has a "
            "value. If 0 is its fill, add nodata=0; if it is a value, nodata=none."
        }

    @property
    def backend(self) -> str | None:
        return self.sheets[0].stage.backend

    @property
    def is_computed(self) -> bool:
        return True

    @cached_property
    def integer_dtype(self) -> DType | None:
        dtypes = {sheet.stage.integer_dtype for sheet in self.sheets}
        if any(dtype is None for dtype in dtypes):
            return None
        common: DType = np.result_type(*dtypes)
        return common if common.kind in "iu" else None

    def identities(self) -> list[Identity]:
        return [origin.identity for origin in self.origins]


def _bare_zero(sheet: Stage) -> float:
    """The value of the code 0, if the sheet's file declares no nodata. Else NaN."""
    while not isinstance(sheet, Stored) and sheet.inputs:
        sheet = next(iter(sheet.inputs.values()))  # the values come before any mask
    if isinstance(sheet, Stored) and sheet.field.screen.is_undeclared:
        return float(sheet.field.encodings[0].offset)
    return math.nan


def _ends_of(picks: Picks) -> tuple[int, int]:
    ends = (picks[0], picks[-1]) if isinstance(picks, range) else picks
    return min(ends), max(ends)


def _within(picks: Picks, start: int, stop: int) -> tuple[Picks, _Places]:
    """The picks that lie from start to stop, counted from start, and their places among all."""
    if isinstance(picks, range) and picks.step == 1:
        low, high = max(picks.start, start), min(picks.stop, stop)
        return range(low - start, high - start), range(low - picks.start, high - picks.start)
    entries = as_positions(picks)
    places = np.flatnonzero((entries >= start) & (entries < stop))
    return picks_of(entries[places] - start), places


def _index(places: Sequence[_Places]) -> Index:
    """An index of every combination of these rising places. Consecutive ones give a view."""
    parts = list(map(as_index, places))
    return (*parts, ...) if all(isinstance(part, slice) for part in parts) else np.ix_(*places)
