"""A stage, with nodata wherever another says so."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from propagate.node import Node
from propagate.numerics.functions import equal, isnan, logical_and, logical_not, logical_or, where
from propagate.raster.array import DType
from propagate.raster.window import Shape
from propagate.stages.placement import Placement
from propagate.stages.spots import Spots
from propagate.stages.stage import (
    CaseKey,
    Evaluated,
    Form,
    KernelSide,
    Placed,
    RecipeWriter,
    ReferenceSide,
    Stage,
    merged_cases,
    tile_shape_of,
)
from propagate.stages.tree import stages_of


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Masked(Stage):
    """The values that stay are not rounded, so a mask changes no other pixel's bits."""

    source: Stage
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

    def for_kernel(self, kernel: KernelSide, placed: Placed, form: Form) -> Evaluated:
        source = kernel.evaluate(placed.inputs[""], form)
        if form == "integer":  # its formula also gets its value, which has the nodata
            return source
        mask = kernel.evaluate(placed.inputs[self.mask_name], "float32")
        removes: Any = isnan(mask.value)
        if self.is_condition:
            removes = logical_or(removes, equal(mask.value, 0.0))
        removed: Any = logical_and(removes, logical_not(isnan(source.value)))
        return Evaluated(
            where(removes, math.nan, source.value), self._cases(source, mask, removes, removed)
        )

    def in_float64(self, reference: ReferenceSide, spots: Spots, form: Form) -> Evaluated:
        source = reference.evaluate(self.source, spots.of_input(self.axes[""]), form)
        if form == "integer":
            return source
        mask = reference.evaluate(self.mask, spots.of_input(self.axes[self.mask_name]), "float32")
        stays = abs(mask.value) > 0 if self.is_condition else logical_not(isnan(mask.value))
        value = where(stays, source.value, math.nan)
        if not reference.counts_cases:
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
        return Node(
            "mask", settings, {"values": recipe.node(self.source), "mask": recipe.node(self.mask)}
        )

    def describe(self) -> str:
        return self.source.describe()

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source), mask=change(self.mask))

    @property
    def is_computed(self) -> bool:
        return True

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
