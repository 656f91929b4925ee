"""The stage that makes a raster of a point cloud."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.positions import Spots
from propagate.engine.reference import Evaluated, Reference
from propagate.engine.stage import RecipeWriter
from propagate.formats.identity import Identity
from propagate.node import Json, Node
from propagate.numerics.arrays import Array
from propagate.numerics.functions import Value, where
from propagate.numerics.interval import Interval
from propagate.ops.points import compiled, exact
from propagate.ops.points.gridding import BY_COUNTS, NO_GROUND, NOTHING_BELOW, Gridding
from propagate.raster.indexing import Region, Shape, as_positions

_GROUND_SLACK = 1e-5
"""In metres: what rounding may move a plane by, where its centroids lie nearly on one line."""
_ONLY_LAYER = np.array([0])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gridded(Folded):
    """Its dimensions are any layers, and then the rows and columns."""

    gridding: Gridding
    options: Json
    """The options that a recipe needs to make it again on its grid."""
    asked_backend: str
    also_read: tuple[Identity, ...] = ()
    """The file that gave the grid."""

    def portions(self, picks: Region) -> list[Portion]:
        """Just one, since each side streams the points past its own pixels."""
        return [Portion((), tuple(slice(0, len(one)) for one in picks))]

    def start(self, picks: Region) -> _Streamed:
        return _Streamed(self.gridding, compiled.values_at, list(map(as_positions, picks)), "f4")

    def start_exact(self, picks: Region, places: Sequence[Array]) -> _Streamed:
        positions = [as_positions(one)[at] for one, at in zip(picks, places, strict=True)]
        return _Streamed(self.gridding, exact.values_at, positions, "f8")

    def of_folded(self, value: Value) -> Evaluated:
        """Its two infinities stand for causes of nodata."""
        found = {"no_ground": value >= NO_GROUND, "no_return_below": value <= NOTHING_BELOW}
        cases = {(self.key, name): found[name] for name in self.case_warnings}
        return Evaluated(where(abs(value) < math.inf, value, math.nan), cases)

    def exactly(self, reference: Reference, spots: Spots) -> Evaluated:
        along = [spots.along(dim) for dim in range(len(spots.axes))]
        found: Any = self.of_folded(_values_at(self.gridding, exact.values_at, along))
        value, cases = found
        if reference.gives_bounds:
            is_fitted = self.gridding.ground_classes and self.gridding.quantity not in BY_COUNTS
            slack = _GROUND_SLACK if is_fitted else 1e-8 * abs(value)
            value = Interval(value - slack, value + slack, in_float64=True)
        return Evaluated(reference.round_result(value), cases)

    def node(self, recipe: RecipeWriter) -> Node:
        dims = (self.natural_frame or self.frame).spatial
        settings = {"options": self.options, "onto": self.gridding.grid.to_dict(), "dims": dims}
        return Node(
            "grid", settings, {"clouds": recipe.files("clouds", self.gridding.cloud.origin)}
        )

    def describe(self) -> str:
        return f"{self.label.long_name}, in {self.label.units}".removesuffix(", in 1")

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


def _values_at(asked: Gridding, side: Callable[..., Array], along: Sequence[Array]) -> Array:
    """What one of the two sides gives at these positions, whose arrays broadcast."""
    positions = list(map(np.unique, along))
    *layers, rows, columns = positions
    values = side(asked, *(layers or [_ONLY_LAYER]), rows, columns)
    places = tuple(map(np.searchsorted, positions, along))
    return np.asarray(values.reshape(tuple(map(len, positions)))[places])


@dataclass
class _Streamed(Fold[Portion, Any]):
    asked: Gridding
    side: Callable[..., Array]
    positions: Sequence[Array]
    dtype: str

    def add(self, piece: Portion, side: object) -> Array:
        return _values_at(self.asked, self.side, np.ix_(*self.positions))

    def merge(self, piece: Portion, share: Array) -> None:
        self._values = share.astype(self.dtype, copy=False)

    def finish(self) -> Array:
        return self._values
