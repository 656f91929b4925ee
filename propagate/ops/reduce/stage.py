"""A statistic along a dimension, which is walked in the order of storage and read once.

While a block's codes are at hand, the reference takes its own share of them for the pixels that are
going to be checked. So neither side holds more than a block, however long the dimension is.
"""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.positions import Indices
from propagate.engine.program import coded
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import (
    Builder,
    Derived,
    Loader,
    Part,
    RecipeWriter,
    Stage,
    require_at_hand,
)
from propagate.errors import PropagateError, unknown
from propagate.meaning import Label
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Block
from propagate.numerics.interval import Interval
from propagate.ops.reduce.exact import Running, RunningBounds
from propagate.parameters import PERIODS, STATISTICS
from propagate.raster.dates import TimeAxis, dates_from, fields_of, start_of_next, time_axis
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.indexing import (
    Picks,
    Region,
    Shape,
    Window,
    as_index,
    as_picks,
    as_positions,
    ceil_div,
    grow,
    windows,
)
from propagate.units import is_decibel
from propagate_kernels import statistics
from propagate_kernels.device import Device

T = TypeVar("T")

_LARGEST_BLOCK = 2**24
"""A tile that takes more values than this to compute is split."""
_STRIP = 2**17
"""Values of the source that the reference computes at a time."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduced(Derived, Folded):
    """Its dimensions are the groups, if it has any, and then the source's others."""

    axis: int
    """The source's dimension that is reduced."""
    statistic: str
    min_count: int
    by: str | None
    """What the steps are grouped by, such as "month"."""
    group_of: Array
    """The group of each step along that dimension. All are 0 if there are no groups."""
    over: str
    """The name of that dimension."""

    def _in_source_order(self, step: T, others: Sequence[T]) -> tuple[T, ...]:
        return (*others[: self.axis], step, *others[self.axis :])

    def _groups_first(self, entries: Sequence[T], only_group: T) -> Sequence[T]:
        return entries if self.by else [only_group, *entries]

    def _steps_of(self, groups: Picks) -> Array:
        return np.flatnonzero(np.isin(self.group_of, as_positions(groups)))

    def portions(self, picks: Region, values: int) -> list[Portion]:
        """Whole tiles of the source, as far as the picks begin on one."""
        groups, *others = self._groups_first(picks, range(1))
        steps, depth = self._steps_of(groups), self.source.values_per_pixel
        whole = self._in_source_order(len(self.group_of), list(map(len, others)))
        unit = list(map(min, self._source_tile, whole))
        while math.prod(unit) * depth > _LARGEST_BLOCK and max(unit) > 1:
            longest = unit.index(max(unit))
            unit[longest] = ceil_div(unit[longest], 2)
        sides = list(grow(tuple(unit), whole, (), values // depth))
        runs = np.split(steps, np.flatnonzero(np.diff(steps // sides.pop(self.axis))) + 1)

        portions, dims = [], tuple(range(len(whole)))
        for window, run in itertools.product(windows(tuple(map(len, others)), tuple(sides)), runs):
            pixels = [pick[part] for pick, part in zip(others, window, strict=True)]
            part = Part(self.source, dims, self._in_source_order(as_picks(run.tolist()), pixels))
            portions.append(Portion([part], window))
        return portions

    def start(self, picks: Region, device: Device) -> _Totals:
        return _Totals(self, self._groups_first(picks, range(1)), device)

    def start_exact(self, picks: Region, places: Sequence[Array]) -> _ExactTotals:
        all_places = self._groups_first(places, np.array([0]))
        return _ExactTotals(self, self._groups_first(picks, range(1)), all_places)

    @property
    def _form(self) -> Form:
        """A formula's result is float32 anyway, and stored codes keep their digits."""
        return "float64" if self.source.backend is None else "float32"

    @cached_property
    def _source_tile(self) -> Shape:
        """A user's Dask chunk counts as a tile."""
        lengths = enumerate(self.source.tile_shape)
        return tuple(max(length, *self.source.chunks.get(k, (1,))) for k, length in lengths)

    @property
    def tile_shape(self) -> Shape:
        others = list(self._source_tile)
        steps = others.pop(self.axis)
        groups = ceil_div(steps * (int(self.group_of.max()) + 1), len(self.group_of))
        return (groups, *others) if self.by else tuple(others)

    @property
    def values_per_pixel(self) -> int:
        return 4  # its running sums

    @property
    def own_steps(self) -> float:
        return 12 * self.input_pixels

    @property
    def input_pixels(self) -> float:
        return len(self.group_of) / (int(self.group_of.max()) + 1)

    def exactly(self, reference: Reference, indices: Indices) -> Evaluated:
        others = (
            indices._replace(positions=indices.positions[1:], axes=indices.axes[1:])
            if self.by
            else indices
        )
        group_at = indices.along(0) if self.by else np.zeros((), np.intp)
        new_running = RunningBounds if reference.gives_bounds else Running
        pixels = max(1, math.prod(others.shape))
        values: Any = np.full(indices.shape, np.nan)
        for group in np.unique(group_at):
            steps = np.flatnonzero(self.group_of == group)
            running = new_running(self.statistic, others.shape)
            for run in np.array_split(steps, ceil_div(len(steps) * pixels, _STRIP * 4)):
                if run.size:
                    running.include(self.terms_at(reference, run, others))
            values = _chosen(group_at == group, running.result(self.min_count), values)
        return Evaluated(reference.round_result(values))

    def terms_at(self, reference: Reference, steps: Array, others: Indices) -> Any:
        """The source, with these steps on a new first axis."""
        ndim, shape = others.ndim + 1, (len(steps), *others.shape)
        positions = self._in_source_order(steps, others.positions)
        at = Indices(positions, self._in_source_order(-ndim, others.axes), ndim)
        value, cases = reference.afresh().evaluate(self.source, at, self._form)
        reference.tally(
            {
                key: int(np.broadcast_to(np.asarray(case), shape).sum())
                for key, case in cases.items()
            }
        )
        if isinstance(value, Interval):
            return value.map(lambda array: np.broadcast_to(array, shape))
        return np.broadcast_to(np.asarray(value), shape)

    def node(self, recipe: RecipeWriter) -> Node:
        settings = {name: getattr(self, name) for name in ("statistic", "over", "by", "min_count")}
        return Node("reduce", settings, {"values": recipe.node(self.source)})

    def describe(self) -> str:
        by = f", by {self.by}" if self.by else ""
        steps = f"{len(self.group_of):,} along {self.over}"
        return f"{self.source.describe()}; {self.statistic} over {steps}{by}"


def _chosen(is_here: Array, new: Array | Interval, old: Array | Interval) -> Array | Interval:
    """As `np.where`, for values or for bounds."""
    if not isinstance(new, Interval):
        return np.where(is_here, new, np.asarray(old))
    old = old if isinstance(old, Interval) else Interval(old, old)
    low, high = np.where(is_here, new.low, old.low), np.where(is_here, new.high, old.high)
    return Interval(low, high, np.where(is_here, new.maybe_nan, old.maybe_nan))


class _Totals(Fold[Portion, Loader]):
    """The kernel's running statistic of each group."""

    def __init__(self, stage: Reduced, picks: Sequence[Picks], device: Device) -> None:
        self._stage, self._device, self._groups = stage, device, list(picks[0])
        self._state = statistics.begin(device, stage.statistic, tuple(map(len, picks)))

    def add(self, piece: Portion, side: Loader) -> Block | None:
        (part,), stage = piece.parts, self._stage
        block = side.tallied_block_of(part, stage._form)
        if len(part.picks[stage.axis]) < len(stage.group_of):
            return block
        self.merge(piece, block)  # no other portion adds to its pixels, so it need not wait
        return None

    def merge(self, piece: Portion, share: Block | None) -> None:
        if share is None:
            return
        stage = self._stage
        groups = stage.group_of[as_positions(piece.parts[0].picks[stage.axis])]
        for group in set(groups.tolist()):
            steps = partial(self._as_layers, as_index(np.flatnonzero(groups == group)))
            index = self._groups.index(group), *(piece.window or [None])
            state = [array[index] for array in self._state]
            layers = coded(share.map(steps), "float64")
            statistics.include(self._device, stage.statistic, state, layers)

    def _as_layers(self, steps: slice | Array, array: Array) -> Array:
        """Some steps of an array, along its last axis but one."""
        array = np.moveaxis(array if array.ndim > 1 else array[:, None], self._stage.axis, -2)
        return array if array.shape[-2] == 1 else array[..., steps, :]

    def finish(self) -> Array:
        stage = self._stage
        maps: Array = statistics.finish(self._device, stage.statistic, self._state, stage.min_count)
        if len(set(self._groups)) < len(self._groups):  # only the first of a repeat was added to
            return maps[list(map(self._groups.index, self._groups))]
        return maps if stage.by else maps[0, ...]


class _ExactTotals(Fold[Portion, Reference]):
    """The reference's statistics at the pixels that will be checked.

    It keeps its own list of the steps that it still needs, so a step that the kernel's side takes
    twice, or never, shows.
    """

    def __init__(self, stage: Reduced, picks: Sequence[Picks], places: Sequence[Array]) -> None:
        positions = [as_positions(pick)[at] for pick, at in zip(picks, places, strict=True)]
        self._stage, self._places = stage, places[1:]
        self._groups, self._positions = positions[0].tolist(), positions[1:]
        shape = tuple(map(len, self._places))
        self._running = {group: Running(stage.statistic, shape) for group in self._groups}
        self._taken: dict[object, set[int]] = {}

    def _within(self, window: Window) -> Window:
        pairs = zip(self._places, window, strict=True)
        return tuple(slice(*np.searchsorted(at, (part.start, part.stop))) for at, part in pairs)

    def add(self, piece: Portion, side: Reference) -> Array:
        steps = as_positions(piece.parts[0].picks[self._stage.axis])
        within = self._within(piece.window)
        positions = [position[part] for position, part in zip(self._positions, within, strict=True)]
        shape, axes = tuple(map(len, positions)), tuple(range(-len(positions), 0))
        terms = np.empty((len(steps), *shape))
        for strip in windows(shape, grow((1,) * len(shape), shape, (), _STRIP // len(steps))):
            in_strip = tuple(
                position[part] for position, part in zip(positions, strip, strict=True)
            )
            indices = Indices(in_strip, axes, len(axes))
            terms[(slice(None), *strip)] = self._stage.terms_at(side, steps, indices)
        return terms

    def merge(self, piece: Portion, share: Array) -> None:
        taken = self._taken.setdefault(str(piece.window), set())
        at = (*self._within(piece.window), ...)
        for place, step in enumerate(piece.parts[0].picks[self._stage.axis]):
            running = self._running.get(self._stage.group_of[step])
            if running is not None and step not in taken:
                running.include(share[place : place + 1], at)
                taken.add(step)

    def finish(self) -> Array | None:
        stage = self._stage
        needed = {step for step, group in enumerate(stage.group_of) if group in self._running}
        if not self._taken or any(taken != needed for taken in self._taken.values()):
            return None
        maps = np.array([self._running[group].result(stage.min_count) for group in self._groups])
        return maps if stage.by else np.asarray(maps[0])


_WORDS = {"min": "minimum", "max": "maximum", "std": "standard deviation"}


class Reduction(NamedTuple):
    statistic: str
    over: str | int | None = None
    by: str | None = None
    min_count: int = 1

    def require_valid(self) -> None:
        if self.statistic not in STATISTICS:
            # No guess at what was meant, since a mean is no misspelt median.
            raise PropagateError(
                f"unknown statistic {self.statistic!r}. Valid: {', '.join(STATISTICS)}."
            )
        if isinstance(self.over, list | tuple):
            raise PropagateError(
                f"`over` is the name of one dimension, not {self.over!r}. For several, reduce "
                "along each in turn; for a mean, divide the sum by the sum of the counts."
            )
        if self.by is not None and self.by not in PERIODS:
            raise unknown("period", self.by, PERIODS)
        if not isinstance(self.min_count, int | np.integer) or self.min_count < 0:
            raise PropagateError(f"`min_count` must be a whole number, not {self.min_count!r}.")


def reduced(stage: Stage, reduction: Reduction) -> Stage:
    reduction.require_valid()
    statistic, over, by, min_count = reduction
    frame, dates = stage.frame, time_axis(stage.frame)
    dim = _dimension(frame, over, dates)
    dates = dates if dates and dates.dim == dim else None
    if by and dates is None:
        raise PropagateError(
            f"`by` needs dates along {dim!r}. Take them from the names of files, with a pattern "
            "such as 'lai_{date:%Y%m%d}.tif'."
        )
    if not frame.sizes[dim]:
        raise PropagateError(f"there is nothing along {dim!r} to reduce.")
    require_at_hand(stage, "reduce")

    rest, group_of = frame.without(dim), np.zeros(frame.sizes[dim], np.intp)
    name = dim if dates is None or dates.name == dim else "time"
    if dates is not None:
        group_of, coord = _groups(dates.dates, by, name, frame.coords[dates.name])
        sizes = {name: len(coord.values), **rest.sizes} if by else rest.sizes
        rest = replace(rest, sizes=sizes, coords={**rest.coords, name: coord})
    return Reduced(
        frame=rest,
        label=_label(stage.label, statistic, name),
        key=uuid.uuid4().hex,
        is_bare=stage.is_bare,
        warnings=_warnings(stage.label, reduction, int(np.bincount(group_of).max())),
        source=stage,
        axis=frame.dims.index(dim),
        statistic=statistic,
        min_count=int(min_count),
        by=by,
        group_of=group_of,
        over=dim,
    )


def _dimension(frame: Frame, over: str | int | None, dates: TimeAxis | None) -> str:
    """The dimension to reduce along: `over`, or else time, or else the bands."""
    if isinstance(over, int):
        if not -len(frame.dims) <= over < len(frame.dims):
            raise PropagateError(f"there is no axis {over} among {len(frame.dims)}.")
        return frame.dims[over]
    if over in frame.dims:
        return over
    if over in (None, "time") and dates and dates.dim:
        return dates.dim
    if over is not None:
        raise unknown("dimension", over, frame.dims)
    stacks = [dim for dim in frame.dims if dim not in (frame.spatial or frame.dims[-2:])]
    for dim in ("time", "band", *(stacks if len(stacks) == 1 else ())):
        if dim in frame.dims:
            return dim
    raise PropagateError(
        f"there is no time and no stack of bands to reduce, among {frame.dims}. Choose a dimension "
        "with `over`, or stack files with a pattern such as 'a_{date:%Y%m%d}.tif'."
    )


def _groups(dates: Array, by: str | None, dim: str, coord: Coordinate) -> tuple[Array, Coordinate]:
    """Each step's group, and the groups' dates: where they begin, with their bounds."""
    attrs = {"standard_name": "time"}
    if by is None:
        spans = dates if coord.bounds is None else coord.bounds
        spans = spans[~np.isnat(spans)] if spans.dtype.kind == "M" else spans
        bounds = np.array([spans.min(), spans.max()])
        return np.zeros(len(dates), np.intp), Coordinate(
            (), bounds[:1].reshape(()), attrs, bounds=bounds
        )
    periods = [fields[: PERIODS.index(by) + 1] for fields in fields_of(dates)]
    number_of = {period: number for number, period in enumerate(sorted(set(periods)))}
    starts = dates_from(list(number_of), dates)
    bounds = np.stack([starts, start_of_next(starts, by)], axis=-1)
    return np.array([number_of[period] for period in periods]), Coordinate(
        (dim,), starts, attrs, bounds=bounds
    )


def _label(label: Label, statistic: str, dim: str) -> Label:
    word, is_of_its_kind = _WORDS.get(statistic, statistic), statistic in ("mean", "min", "max")
    method = "sum (comment: number of values)" if statistic == "count" else word.replace(" ", "_")
    return Label(
        "count" if statistic == "count" else label.name,
        f"{word} of {label.long_name or label.name}",
        "1" if statistic == "count" else label.units,
        label.units_by_user,
        label.meaning if is_of_its_kind else None,
        label.is_fraction and is_of_its_kind,
        label.error_floor,
        angle_unit=label.angle_unit,
        cell_methods=f"{label.cell_methods or ''} {dim}: {method}".strip(),
        is_categorical=label.is_categorical and statistic in ("min", "max"),
    )


def _warnings(label: Label, reduction: Reduction, largest_group: int) -> tuple[str, ...]:
    warnings, statistic = [], reduction.statistic
    if (is_decibel(label.units) or label.holds_decibels) and statistic in ("mean", "sum", "std"):
        warnings.append(
            f"the {_WORDS.get(statistic, statistic)} is of levels in {label.units or 'dB'}, and "
            "not of powers. A mean of decibels is lower than the level of the mean power; for "
            "that, reduce 10**(x/10)."
        )
    if label.is_categorical and statistic in ("mean", "sum", "std"):
        warnings.append(f"the values are classes or flags, whose {statistic} means nothing.")
    if reduction.min_count > largest_group:
        warnings.append(
            f"`min_count` is more than the {largest_group:,} values that a pixel can have."
        )
    return tuple(warnings)


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    reduction = Reduction(*(node.settings[key] for key in Reduction._fields))
    return reduced(builder.values(node, name), reduction)
