"""The covariance of a fit over all values, as a matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from propagate.engine.positions import Indices
from propagate.engine.program import Loaded, plain
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Builder, Derived, Loader, Part, Placed, RecipeWriter, Stage
from propagate.meaning import Label
from propagate.node import Node
from propagate.ops.fit.overall import FittedOverall
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.indexing import Shape, as_positions


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Covariance(Derived):
    """Its entries are the last of its source's quantities."""

    @classmethod
    def of(cls, fit: FittedOverall) -> Covariance:
        names = np.array(fit.names[: len(fit.coefficients)])
        coords = {dim: Coordinate((dim,), names) for dim in ("cov_i", "cov_j")}
        return cls(
            frame=Frame(dict.fromkeys(coords, len(names)), coords),
            label=Label("covariance", "covariance of the coefficients", is_of_a_fit=True),
            key=f"covariance of {fit.key}",
            source=fit,
        )

    def _places(self, rows: Any, columns: Any) -> Any:
        side = self.frame.shape[0]
        return self.source.frame.shape[0] - side * side + rows * side + columns

    def load(self, loader: Loader, placed: Placed, form: Form) -> Loaded:
        block, _ = loader.block_of(
            Part(self.source, (0,), (range(*self.source.frame.shape),)), form
        )
        places = self._places(*np.ix_(*map(as_positions, placed.placement.within(loader.region))))
        return Loaded(plain(placed.placement.arranged(block.codes[places]), form))

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        every = Indices((np.arange(*self.source.frame.shape),), (-1,), 1)
        values: Any = reference.evaluate(self.source, every, form).value
        places = self._places(indices.along(0), indices.along(1))
        return Evaluated(
            values.map(lambda x: x[places]) if reference.gives_bounds else values[places]
        )

    def node(self, recipe: RecipeWriter) -> Node:
        return Node("covariance", {}, {"values": recipe.node(self.source)})

    @property
    def tile_shape(self) -> Shape:
        return self.frame.shape


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    if not isinstance(fit := builder.values(node, name), FittedOverall):
        raise TypeError("it is of no fit")
    return Covariance.of(fit)
