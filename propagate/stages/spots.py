"""The pixels that the reference is asked for, by their positions in a stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propagate.raster.array import Array
from propagate.raster.window import Shape


class Spots(NamedTuple):
    """Every combination of some positions along each dimension of a stage.

    Dimensions that share an axis are not combined, but pair up entry by entry.
    """

    positions: tuple[Array, ...]
    axes: tuple[int | None, ...]
    """For each dimension, its axis in the answer, from the right. None for a single position."""
    ndim: int
    """How many axes the answer has."""

    def along(self, dim: int) -> Array:
        """A dimension's positions, on their axis."""
        return self.positions[dim].reshape(
            [-1 if k == self.axes[dim] else 1 for k in range(-self.ndim, 0)]
        )

    @property
    def shape(self) -> Shape:
        lengths = {axis: len(one) for axis, one in zip(self.axes, self.positions, strict=True)}
        return tuple(lengths.get(axis, 1) for axis in range(-self.ndim, 0))

    def of_input(self, axes: Sequence[int | None]) -> Spots:
        """The same pixels in an input.

        `axes` has this stage's dimension for each of the input's, or None where it is broadcast.
        """
        positions = tuple(np.array([0]) if k is None else self.positions[k] for k in axes)
        return Spots(positions, tuple(None if k is None else self.axes[k] for k in axes), self.ndim)

    @property
    def has_pairs(self) -> bool:
        """Whether any two dimensions share an axis."""
        axes = [axis for axis in self.axes if axis is not None]
        return len(set(axes)) < len(axes)

    def one_by_one(self, wanted: Array | None = None) -> Spots:
        """The pixels in a row, on a single axis: all, or those where `wanted` is true."""
        shape = self.shape if wanted is None else wanted.shape
        spread = [np.broadcast_to(self.along(dim), shape) for dim in range(len(self.axes))]
        positions = tuple(one.ravel() if wanted is None else one[wanted] for one in spread)
        return Spots(positions, (-1,) * len(positions), 1)
