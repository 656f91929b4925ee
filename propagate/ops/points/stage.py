"""The stage that makes a raster of a point cloud."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from propagate.engine.positions import Placement, Spots
from propagate.engine.stage import (
    CaseKey,
    Evaluated,
    Form,
    KernelSide,
    Placed,
    RecipeWriter,
    ReferenceSide,
    Stage,
)
from propagate.formats.identity import Identity
from propagate.node import Json, Node
from propagate.numerics.arrays import Array
from propagate.numerics.functions import Condition, Value, where
from propagate.numerics.interval import Interval
from propagate.ops.points import compiled, exact
from propagate.ops.points.gridding import BY_COUNTS, NO_GROUND, NOTHING_BELOW, Gridding
from propagate.raster.indexing import Shape, as_positions

_GROUND_SLACK = 1e-5
"""In metres: what rounding may move a plane by, where its centroids lie nearly on one line."""
_ONLY_LAYER = np.array([0])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gridded(Stage):
    """Its dimensions are any layers, and then the rows and columns."""

    gridding: Gridding
    options: Json
    """The options that a recipe needs to make it again on its grid."""
    asked_backend: str
    also_read: tuple[Identity, ...] = ()
    """The file that gave the grid."""

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {}

    def _values_from(self, side: Callable[..., Array], positions: Sequence[Array]) -> Array:
        """What one of the two sides gives for every combination of these."""
        shape = tuple(map(len, positions))
        if not math.prod(shape):
            return np.empty(shape)
        *layers, rows, columns = positions
        return side(self.gridding, *(layers or [_ONLY_LAYER]), rows, columns).reshape(shape)

    def _cases(self, marked: Value) -> dict[CaseKey, Condition]:
        """Where each case holds, among values whose two infinities stand for causes of nodata."""
        found = {"no_ground": marked >= NO_GROUND, "no_return_below": marked <= NOTHING_BELOW}
        return {(self.key, name): found[name] for name in self.case_warnings}

    # The kernel's side

    def for_kernel(self, kernel: KernelSide, placed: Placed, form: Form) -> Evaluated:
        values = np.zeros((1,) * len(self.frame.dims))
        if kernel.has_pixels:
            values = kernel.once(
                (self.key, placed.placement), partial(self._run_both_sides, kernel, placed)
            )
        marked = kernel.as_value(placed.placement.arranged(values.astype("f4")), "float32")
        return Evaluated(where(abs(marked) < math.inf, marked, math.nan), self._cases(marked))

    def _run_both_sides(self, kernel: KernelSide, placed: Placed) -> Array:
        """The kernel's values. The reference goes through the points meanwhile."""
        wanted = [as_positions(picks) for picks in placed.placement.within(kernel.window)]
        jobs: tuple[Callable[[], Array | None], ...] = (
            partial(self._values_from, compiled.values_at, wanted),
            partial(self.anticipate, kernel, placed),
        )
        values, _ = kernel.in_parallel(lambda job: job(), jobs)
        return np.asarray(values)

    def anticipate(self, kernel: KernelSide, placed: Placed) -> None:
        """Let the reference go through the points once for the window, and not for each strip."""
        if (places := kernel.checked_places(placed.placement)) is None:
            return
        positions = [
            np.unique(as_positions(along.within(kernel.window))[own])
            for along, own in zip(placed.placement.dims, places, strict=True)
        ]
        kernel.remember(self.key, positions, self._values_from(exact.values_at, positions))

    # The reference's side

    def in_float64(self, reference: ReferenceSide, spots: Spots, form: Form) -> Evaluated:
        marked = reference.recalled(self.key, spots)
        if marked is None:
            along = [spots.along(dim) for dim in range(len(spots.axes))]
            positions = list(map(np.unique, along))
            places = tuple(map(np.searchsorted, positions, along))
            marked = self._values_from(exact.values_at, positions)[places]
        value: Any = np.where(np.isfinite(marked), marked, np.nan)
        if reference.gives_bounds:
            is_fitted = self.gridding.ground_classes and self.gridding.quantity not in BY_COUNTS
            slack = _GROUND_SLACK if is_fitted else 1e-8 * abs(value)
            value = Interval(value - slack, value + slack, in_float64=True)
        return Evaluated(reference.round_result(value), self._cases(marked))

    def node(self, recipe: RecipeWriter) -> Node:
        dims = (self.natural_frame or self.frame).spatial
        settings = {"options": self.options, "onto": self.gridding.grid.to_dict(), "dims": dims}
        return Node(
            "grid", settings, {"clouds": recipe.files("clouds", self.gridding.cloud.origin)}
        )

    def describe(self) -> str:
        return f"{self.label.long_name}, in {self.label.units}".removesuffix(", in 1")

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return self

    def for_tasks(self) -> Self:
        return replace(super().for_tasks(), also_read=())

    @property
    def backend(self) -> str:
        return self.asked_backend

    @property
    def reads_by_itself(self) -> bool:
        return True

    @property
    def tile_shape(self) -> Shape:
        return *self.frame.shape[:-2], 1, 1

    @property
    def case_warnings(self) -> Mapping[str, str]:
        warnings = {}
        if self.gridding.ground_classes and self.gridding.quantity != "ground":
            warnings["no_ground"] = "{} pixels are nodata, having returns 32 m from any ground."
        if self.gridding.quantity == "extinction":
            warnings["no_return_below"] = (
                "{} pixels are nodata because no return lies below their layer. A larger `res` "
                "gives each pixel more returns."
            )
        return warnings

    @property
    def own_inputs(self) -> Mapping[str, str]:
        return {"clouds": str(self.gridding.cloud)}

    @property
    def input_counts(self) -> Mapping[str, int]:
        return {f"{kind}_points": count for kind, count in self.gridding.cloud.dropped.items()}

    def identities(self) -> list[Identity]:
        return [self.gridding.cloud.origin.identity, *self.also_read]
