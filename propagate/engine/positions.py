"""Which entries of a stage the kernel needs, and along which of the kernel's axes they lie.

A plan hands a placement down the tree, and each stage works out those of its inputs. So a selection
ends up in the reads. The reference does without: it asks for `Spots`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from propagate.numerics.arrays import Array, Index
from propagate.raster.indexing import Picks, Region, Shape, Window, pick


class Along(NamedTuple):
    """How one dimension of a stage lies in the kernel's arrays."""

    picks: Picks
    """The stage's own entries, for all of the result."""
    axis: int | None
    """Negative, so that axes can be put in front. None for a single entry, which has no axis."""
    is_whole: bool = False
    """Whether every chunk needs all the picks, as under a sum along this dimension."""


@dataclass(frozen=True)
class Placement:
    """How each dimension of a stage lies in the kernel's arrays."""

    dims: tuple[Along, ...]
    ndim: int
    """How many axes the kernel's arrays have at this stage."""
    is_summed: bool = False
    """Whether a formula above it sums along an axis."""

    def within(self, region: Region) -> Region:
        """Along each dimension, the picks that a region of the result needs."""
        return tuple(
            [
                picks if axis is None or is_whole else pick(picks, region[axis])
                for picks, axis, is_whole in self.dims
            ]
        )

    def with_dims(self, dims: Iterable[Along]) -> Placement:
        return Placement(tuple(dims), self.ndim, self.is_summed)

    def of_input(self, axes: Sequence[int | None]) -> Placement:
        """An input's placement.

        `axes` has this stage's dimension for each of the input's, or None where it is broadcast.
        """
        return self.with_dims(Along(range(1), None) if k is None else self.dims[k] for k in axes)

    @cached_property
    def cutting_axes(self) -> list[int | None]:
        """For each dimension, the result's axis that cuts it into chunks. None if none does."""
        return [None if along.is_whole else along.axis for along in self.dims]

    def cut_to(self, window: Window) -> Window:
        """The window of its own dimensions that goes with a window of the result."""
        return tuple([slice(None) if axis is None else window[axis] for axis in self.cutting_axes])

    def arranged(self, array: Array) -> Array:
        """An array with the stage's dimensions, on the kernel's axes."""
        dropping, order, adding = self._arrangement
        return array[dropping].transpose(order)[adding]

    @cached_property
    def _arrangement(self) -> tuple[Index, list[int], Index]:
        dropping = (*(0 if along.axis is None else slice(None) for along in self.dims), ...)
        axes = [along.axis for along in self.dims if along.axis is not None]
        if not axes and not self.is_summed:
            # A GPU takes a scalar as a parameter, and an array only in its slower kernel.
            return dropping, [], (...,)
        adding = (*(slice(None) if k in axes else None for k in range(-self.ndim, 0)), ...)
        return dropping, sorted(range(len(axes)), key=axes.__getitem__), adding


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
        shape = [1] * self.ndim
        if (axis := self.axes[dim]) is not None:
            shape[axis] = -1
        return self.positions[dim].reshape(shape)

    @property
    def shape(self) -> Shape:
        lengths = dict(zip(self.axes, map(len, self.positions), strict=True))
        return tuple([lengths.get(axis, 1) for axis in range(-self.ndim, 0)])

    def of_input(self, axes: Sequence[int | None]) -> Spots:
        """The same pixels in an input.

        `axes` has this stage's dimension for each of the input's, or None where it is broadcast.
        """
        if axes == tuple(range(len(self.axes))):
            return self
        positions = tuple(np.array([0]) if k is None else self.positions[k] for k in axes)
        return Spots(positions, tuple(None if k is None else self.axes[k] for k in axes), self.ndim)

    @property
    def has_pairs(self) -> bool:
        """Whether any two dimensions share an axis."""
        return len(set(self.axes) - {None}) < len(self.axes) - self.axes.count(None)

    def one_by_one(self, wanted: Array | None = None) -> Spots:
        """The pixels in a row, on a single axis: all, or those where `wanted` is true."""
        shape = self.shape if wanted is None else wanted.shape
        spread = [np.broadcast_to(self.along(dim), shape) for dim in range(len(self.axes))]
        positions = tuple(one.ravel() if wanted is None else one[wanted] for one in spread)
        return Spots(positions, (-1,) * len(positions), 1)
