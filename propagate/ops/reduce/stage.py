"""A statistic along a dimension, which is walked in the order of storage and read once.

While a block's codes are at hand, the reference takes its own share of them for the pixels that are
going to be checked. So neither side holds more than a block, however long the dimension is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from propagate.engine.positions import Along, Placement, Spots
from propagate.engine.stage import (
    Evaluated,
    Form,
    KernelSide,
    Part,
    Placed,
    RecipeWriter,
    ReferenceSide,
    Stage,
)
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.numerics.interval import Interval
from propagate.ops.reduce.exact import Running, RunningBounds
from propagate.raster.indexing import (
    Picks,
    Shape,
    Window,
    as_index,
    as_picks,
    as_positions,
    ceil_div,
    grow,
    windows,
)
from propagate_kernels.cpu import statistics

T = TypeVar("T")

_BLOCK = 2**20
"""Values of the source that are computed at a time, unless one of its tiles has more."""
_LARGEST_BLOCK = 2**24
"""A tile that takes more values than this to compute is split."""
_STRIP = 2**17
"""Values of the source that the reference computes at a time."""


class _Block(NamedTuple):
    """Some steps along the dimension that is reduced, for some of the result's pixels."""

    steps: Array
    window: Window
    """Within the pixels that are wanted."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduced(Stage):
    """Its dimensions are the groups, if it has any, and then the source's others."""

    source: Stage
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

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source}

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {}

    def _in_source_order(self, step: T, others: Sequence[T]) -> tuple[T, ...]:
        return (*others[: self.axis], step, *others[self.axis :])

    # The kernel's side

    def for_kernel(self, kernel: KernelSide, placed: Placed, form: Form) -> Evaluated:
        if kernel.has_pixels:
            values = self._stream(kernel, placed, with_kernel=True)
        else:
            values = np.zeros((1,) * len(placed.placement.dims), "f4")
        return Evaluated(kernel.as_value(placed.placement.arranged(values), form))

    def anticipate(self, kernel: KernelSide, placed: Placed) -> None:
        self._stream(kernel, placed, with_kernel=False)

    def _stream(self, kernel: KernelSide, placed: Placed, with_kernel: bool) -> Array:
        """Go through the source once, and give the statistic in the kernel's window.

        The reference takes its share on the way. Without `with_kernel`, that is all that happens.
        """
        own = placed.placement.within(kernel.window)
        groups, *picks = own if self.by else [range(1), *own]
        shape = tuple(map(len, picks))
        state = {
            g: statistics.begin(self.statistic, shape if with_kernel else (0,)) for g in groups
        }
        checker = None
        if (checked := kernel.checked_places(placed.placement)) is not None:
            checked_groups, *places = checked if self.by else [np.array([0]), *checked]
            checker = _Checker(self, as_positions(groups)[checked_groups], picks, places)

        compute = partial(self._computed, kernel, picks, checker, with_kernel)
        blocks = list(self._blocks(self._steps_of(groups), shape))
        for block, (values, terms) in zip(blocks, kernel.in_parallel(compute, blocks), strict=True):
            if checker is not None:
                checker.include(block, terms)
            if with_kernel:
                self._include(state, block, values)
        if checker is not None:
            checker.hand_over(kernel)
        if not (with_kernel and groups):
            return np.zeros(tuple(map(len, own)), "f4")
        with np.errstate(over="ignore"):
            maps = [
                statistics.finish(self.statistic, state[g], self.min_count).astype("f4")
                for g in groups
            ]
        return np.stack(maps) if self.by else maps[0]

    def _include(self, state: Mapping[int, Array], block: _Block, values: Array) -> None:
        """Add a block's values to the running statistic of each group that it has steps of."""
        groups = self.group_of[block.steps]
        for group in np.unique(groups).tolist():
            layers = values[as_index(np.flatnonzero(groups == group))]
            statistics.include(self.statistic, state[group][(slice(None), *block.window)], layers)

    def _steps_of(self, groups: Picks) -> Array:
        return np.flatnonzero(np.isin(self.group_of, as_positions(groups)))

    def _blocks(self, steps: Array, shape: Shape) -> Iterator[_Block]:
        """Cut the work into whole tiles of the source, as far as the window begins on one."""
        if not (steps.size and math.prod(shape)):
            return
        whole, depth = (len(self.group_of), *shape), self.source.values_per_pixel
        unit = [min(length, size) for length, size in zip(self._source_tile, whole, strict=True)]
        while math.prod(unit) * depth > _LARGEST_BLOCK and max(unit) > 1:
            longest = unit.index(max(unit))
            unit[longest] = ceil_div(unit[longest], 2)
        length, *sides = grow(tuple(unit), whole, (), _BLOCK // depth)
        runs = np.split(steps, np.flatnonzero(np.diff(steps // length)) + 1)
        for window, run in itertools.product(windows(shape, tuple(sides)), runs):
            yield _Block(run, window)

    def _computed(
        self,
        kernel: KernelSide,
        picks: list[Picks],
        checker: _Checker | None,
        with_kernel: bool,
        block: _Block,
    ) -> tuple[Array, Array | None]:
        """The kernel's values and the reference's, each with the steps first."""
        ndim = 1 + len(picks)
        others = [
            Along(one[part], k - len(picks))
            for k, (one, part) in enumerate(zip(picks, block.window, strict=True))
        ]
        steps = Along(as_picks(block.steps.tolist()), -ndim)
        part = Part(self.source, Placement(self._in_source_order(steps, others), ndim))
        own_kernel, reference = kernel.holding(part)
        values = np.zeros(0)
        if with_kernel:
            values, _ = own_kernel.values_of(part, self._form, tallies=True)
        return values, None if checker is None else checker.terms(reference, block)

    @property
    def _form(self) -> Form:
        """A formula's result is float32 anyway, and stored codes keep their digits."""
        return "float64" if self.source.backend is None else "float32"

    @cached_property
    def _source_tile(self) -> Shape:
        """The source's tile, with the steps first. A user's Dask chunk counts as a tile."""
        lengths = [
            max(length, *self.source.chunks.get(k, (1,)))
            for k, length in enumerate(self.source.tile_shape)
        ]
        return lengths.pop(self.axis), *lengths

    @property
    def tile_shape(self) -> Shape:
        steps, *others = self._source_tile
        groups = ceil_div(steps * (int(self.group_of.max()) + 1), len(self.group_of))
        return (groups, *others) if self.by else tuple(others)

    @property
    def values_per_pixel(self) -> int:
        return 4  # its running sums

    # The reference's side

    def in_float64(self, reference: ReferenceSide, spots: Spots, form: Form) -> Evaluated:
        if (known := reference.recalled(self.key, spots)) is not None:
            return Evaluated(known)
        others = (
            spots._replace(positions=spots.positions[1:], axes=spots.axes[1:]) if self.by else spots
        )
        group_at = spots.along(0) if self.by else np.zeros((), np.intp)
        new_running = RunningBounds if reference.gives_bounds else Running
        pixels = max(1, math.prod(others.shape))
        found: Any = np.full(spots.shape, np.nan)
        for group in np.unique(group_at):
            steps = np.flatnonzero(self.group_of == group)
            running = new_running(self.statistic, others.shape)
            for run in np.array_split(steps, ceil_div(len(steps) * pixels, _STRIP * 4)):
                if run.size:
                    running.include(self.terms_at(reference, run, others))
            found = _chosen(group_at == group, running.result(self.min_count), found)
        return Evaluated(reference.round_result(found))

    def terms_at(self, reference: ReferenceSide, steps: Array, others: Spots) -> Any:
        """The source, with these steps on a new first axis."""
        ndim, shape = others.ndim + 1, (len(steps), *others.shape)
        positions = self._in_source_order(steps, others.positions)
        at = Spots(positions, self._in_source_order(-ndim, others.axes), ndim)
        value, cases = reference.afresh().evaluate(self.source, at, self._form)
        reference.tally(
            {key: int(np.broadcast_to(np.asarray(one), shape).sum()) for key, one in cases.items()}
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

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source))

    @property
    def is_computed(self) -> bool:
        return True


def _chosen(is_here: Array, new: Array | Interval, old: Array | Interval) -> Array | Interval:
    """As `np.where`, for values or for bounds."""
    if not isinstance(new, Interval):
        return np.where(is_here, new, np.asarray(old))
    old = old if isinstance(old, Interval) else Interval(old, old)
    low, high = np.where(is_here, new.low, old.low), np.where(is_here, new.high, old.high)
    return Interval(low, high, np.where(is_here, new.maybe_nan, old.maybe_nan))


class _Checker:
    """The reference's statistics at the pixels that will be checked, gathered along the way.

    It keeps its own list of the steps that it still needs, so a step that the kernel's side takes
    twice, or never, shows.
    """

    def __init__(
        self, stage: Reduced, groups: Array, picks: list[Picks], places: list[Array]
    ) -> None:
        self._stage, self._groups, self._places = stage, np.unique(groups), places
        self._positions = [as_positions(one)[at] for one, at in zip(picks, places, strict=True)]
        shape = tuple(map(len, places))
        self._running = {group: Running(stage.statistic, shape) for group in self._groups.tolist()}
        self._taken: dict[object, set[int]] = {}

    def _within(self, window: Window) -> Window:
        pairs = zip(self._places, window, strict=True)
        return tuple(slice(*np.searchsorted(at, (part.start, part.stop))) for at, part in pairs)

    def terms(self, reference: ReferenceSide, block: _Block) -> Array:
        positions = [
            one[part] for one, part in zip(self._positions, self._within(block.window), strict=True)
        ]
        shape, axes = tuple(map(len, positions)), tuple(range(-len(positions), 0))
        terms = np.empty((len(block.steps), *shape))
        strips = windows(shape, grow((1,) * len(shape), shape, (), _STRIP // len(block.steps)))
        with np.errstate(all="ignore"):
            for strip in strips:
                own = tuple(one[part] for one, part in zip(positions, strip, strict=True))
                terms[(slice(None), *strip)] = self._stage.terms_at(
                    reference, block.steps, Spots(own, axes, len(axes))
                )
        return terms

    def include(self, block: _Block, terms: Any) -> None:
        taken = self._taken.setdefault(str(block.window), set())
        at = (*self._within(block.window), ...)
        with np.errstate(all="ignore"):
            for place, step in enumerate(block.steps.tolist()):
                running = self._running.get(self._stage.group_of[step])
                if running is not None and step not in taken:
                    running.include(terms[place : place + 1], at)
                    taken.add(step)

    def hand_over(self, kernel: KernelSide) -> None:
        """Leave the statistics for the reference. If a step never came, it reads all by itself."""
        stage = self._stage
        needed = {step for step, group in enumerate(stage.group_of) if group in self._running}
        if not self._taken or any(taken != needed for taken in self._taken.values()):
            return
        with np.errstate(all="ignore"):
            maps = np.array([one.result(stage.min_count) for one in self._running.values()])
        positions = [self._groups, *self._positions] if stage.by else self._positions
        kernel.remember(stage.key, positions, maps if stage.by else maps[0])
