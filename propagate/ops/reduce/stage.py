"""A statistic along some dimensions, which are walked in the order of storage and read once.

While a block's codes are at hand, the reference takes its own share of them for the pixels that are
going to be checked. So neither side holds more than a block, however long the dimensions are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.positions import Indices
from propagate.engine.reference import Evaluated, Reference
from propagate.engine.stage import Derived, Input, Loader, RecipeWriter, Stage
from propagate.node import Json, Node
from propagate.numerics.arrays import Array
from propagate.ops.reduce import exact
from propagate.ops.reduce.terms import Terms
from propagate.ops.reduce.totals import Totals
from propagate.ops.scattered import runs_of, unit_of, within_memory
from propagate.raster.indexing import Region, Shape, ceil_div, grow
from propagate_kernels.device import Device


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduced(Derived, Folded):
    """Its dimensions are the groups, if it has any, and then the source's others."""

    terms: Terms
    settings: Json
    """What was asked for, as a recipe has it."""
    revision: int
    siblings: str
    """A key shared by the statistics that were asked for together, which read the source once."""
    summary: str
    weighing: str = ""
    """What a report says of the weights."""
    given_weights: Input | None = None
    """The user's weights, before they were laid out like the source. A recipe has these."""

    @cached_property
    def _terms(self) -> Terms:
        return replace(self.terms, source=self.source, precision=self.precision)

    @property
    def inputs(self) -> Mapping[str, Stage]:
        weights = self.terms.weights
        return {"": self.source} | ({} if weights is None else {"weights": weights})

    @property
    def operands(self) -> Mapping[str, Input]:
        weights = self.given_weights
        return {"": self.source} | ({} if weights is None else {"weights": weights})

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        source, weights, given = change(self.source), self.terms.weights, self.given_weights
        terms = replace(self.terms, source=source, weights=weights and change(weights))
        given = change(given) if isinstance(given, Stage) else given
        return replace(self, source=source, terms=terms, given_weights=given)

    def portions(self, picks: Region, values: int) -> list[Portion]:
        """Cut the work into whole tiles of the source, if the picks begin on a tile.

        The portions for the same pixels of the result come one after the other.
        """
        terms, depth = self._terms, self.source.values_per_pixel
        wanted, axis = terms.wanted(picks), terms.over[0]
        whole = tuple(
            size if dim in terms.over else len(wanted[dim])
            for dim, size in enumerate(self.source.frame.shape)
        )
        unit = within_memory(list(map(min, unit_of(self.source), whole)), depth)
        runs = [
            runs_of(wanted[dim] if dim in terms.over else range(whole[dim]), side)
            for dim, side in enumerate(grow(unit, whole, (), values // depth))
        ]
        order, portions = [*terms.kept, *terms.over[1:], axis], []
        for spans in itertools.product(*(runs[dim] for dim in order)):
            window = tuple(spans[order.index(dim)] for dim in range(len(order)))
            portions.append(Portion(terms.parts(wanted, window), window))
        return portions

    def start(self, picks: Region, device: Device) -> Fold[Portion, Loader]:
        if self._terms.statistic.running:
            return Totals(self._terms, picks, device)
        from propagate.ops.reduce.ranks import Ranks

        return Ranks(self._terms, picks)

    def start_exact(self, picks: Region, places: Sequence[Array]) -> Fold[Portion, Reference]:
        kind = exact.CheckedTotals if self._terms.statistic.running else exact.CheckedRanks
        return kind(self._terms, picks, places)

    def unfolded_in_float64(self, reference: Reference, indices: Indices) -> Evaluated:
        value = exact.at(self._terms, reference, indices)
        return Evaluated(reference.round_result(value, self.precision))

    @property
    def reading(self) -> str:
        return self.siblings

    @property
    def tile_shape(self) -> Shape:
        terms, unit = self._terms, unit_of(self.source)
        others = tuple(unit[dim] for dim in terms.kept)
        if terms.grouped is None:
            return others
        steps, group_of = unit[terms.grouped], terms.group_of
        groups = int(group_of.max()) + 1
        recur = np.count_nonzero(np.diff(group_of)) >= groups  # as a climatology's do
        return (min(steps, groups) if recur else ceil_div(steps * groups, len(group_of)), *others)

    @property
    def values_per_pixel(self) -> int:
        """Four running sums for each entry of the reduced dimensions after the first."""
        return 4 * math.prod(self._terms.lengths[1:])

    @property
    def own_steps(self) -> float:
        return 12 * self.input_pixels if self._terms.statistic.running else 0

    @property
    def input_pixels(self) -> float:
        return math.prod(self._terms.lengths)

    def node(self, recipe: RecipeWriter) -> Node:
        inputs = {name or "values": recipe.node(operand) for name, operand in self.operands.items()}
        return Node("reduce", self.settings, inputs, self.revision)

    def describe(self) -> str:
        return f"{self.source.describe()}; {self.summary}"

    @property
    def report_rows(self) -> Mapping[str, str]:
        return {"weighted": self.weighing} if self.weighing else {}
