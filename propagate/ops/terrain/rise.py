"""A DEM's rise per length, to the east or the north, from the eight pixels around each.

The differences are Horn's (1981, "Hill shading and the reflectance map"), as in `gdaldem`. They are
taken in float64. A pixel on the edge, or with nodata among its nine, has no rise.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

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
from propagate.numerics.arrays import Array, cut
from propagate.numerics.encoding import Block
from propagate.numerics.functions import Value, isnan, where
from propagate.numerics.interval import Interval
from propagate.ops.terrain.ground import ERROR, Ground, polynomial
from propagate.raster.indexing import Picks, Shape, as_picks, as_positions

_OFFSETS = tuple(itertools.product((-1, 0, 1), repeat=2))
Heights = Mapping[tuple[int, ...], Value]
"""The nine heights around a pixel, by how many rows and columns away they are."""


def horn(z: Heights) -> tuple[Value, Value]:
    """The rise per column, and per row."""
    per_column = (z[-1, 1] - z[-1, -1]) + 2 * (z[0, 1] - z[0, -1]) + (z[1, 1] - z[1, -1])
    per_row = (z[1, -1] - z[-1, -1]) + 2 * (z[1, 0] - z[-1, 0]) + (z[1, 1] - z[-1, 1])
    return where(isnan(z[0, 0]), math.nan, per_column * 0.125), per_row * 0.125


class Halo(NamedTuple):
    """Some rows or columns, together with their neighbours."""

    picks: Picks
    """The entries to read. Beyond an edge, the edge is repeated."""
    views: Mapping[int, slice]
    """Where the neighbours at each offset lie among those."""


def halo_of(wanted: Picks, size: int, goes_round: bool) -> Halo:
    positions, count = as_positions(wanted), len(wanted)
    if isinstance(wanted, range) and abs(wanted.step) == 1 and count:
        around = np.r_[wanted[0] - wanted.step, positions, wanted[-1] + wanted.step]
        starts = {offset: 1 + offset * wanted.step for offset in (-1, 0, 1)}
    else:
        around = np.r_[positions - 1, positions, positions + 1]
        starts = {-1: 0, 0: count, 1: 2 * count}
    around = around % size if goes_round else around.clip(0, size - 1)
    views = {offset: slice(start, start + count) for offset, start in starts.items()}
    return Halo(as_picks(around.tolist()), views)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rise(Stage):
    """One of a DEM's two rises. Each side computes both at once, for the two stages."""

    source: Stage
    plane: tuple[int, int]
    """The dimensions of the rows and the columns."""
    ground: Ground
    direction: int
    """0 for east, and 1 for north."""
    goes_round: bool
    """Whether the last column lies beside the first."""

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"dem": self.source}

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {}  # a window with its halo is no selection that holds for every chunk

    # The kernel's side

    def _halos(self, picks: tuple[Picks, ...]) -> list[Halo]:
        """The halo of the rows, and that of the columns."""
        return [
            halo_of(picks[dim], self.frame.shape[dim], goes_round)
            for dim, goes_round in zip(self.plane, (False, self.goes_round), strict=True)
        ]

    def _part(self, picks: tuple[Picks, ...], rows: Picks, columns: Picks) -> Part:
        """These entries of the DEM, with other rows and columns."""
        entries, (down, across) = list(picks), self.plane
        entries[down], entries[across] = rows, columns
        dims = tuple(Along(one, dim - len(picks)) for dim, one in enumerate(entries))
        return Part(self.source, Placement(dims, len(picks)))

    def likely_needs(self, picks: tuple[Picks, ...]) -> list[Part]:
        if self.direction != 0 or not all(picks):  # the eastward rise reads for both
            return []
        rows, columns = (as_picks(sorted(set(halo.picks))) for halo in self._halos(picks))
        return [self._part(picks, rows, columns)]

    def for_kernel(self, kernel: KernelSide, placed: Placed, form: Form) -> Evaluated:
        key = self.source.key, self.ground, placed.placement
        both = kernel.once(key, partial(self._both_for_kernel, kernel, placed.placement))
        return both[self.direction]

    def _both_for_kernel(self, kernel: KernelSide, placement: Placement) -> list[Evaluated]:
        picks = placement.within(kernel.window)

        def decoded(block: Block) -> Value:
            return kernel.decode_block(block.map(placement.arranged), "float64")

        if not (kernel.has_pixels and all(picks)):
            zero = placement.arranged(np.zeros((1,) * len(picks)))
            return 2 * [Evaluated(kernel.as_value(zero, "float64"))]
        halos = self._halos(picks)
        part = self._part(picks, *(halo.picks for halo in halos))

        def shifted(block: Block, offsets: tuple[int, ...]) -> Block:
            index = [slice(None) for _ in picks]
            for dim, halo, offset in zip(self.plane, halos, offsets, strict=True):
                index[dim] = halo.views[offset]
            return block.map(lambda array: cut(array, tuple(index)))

        block, found = kernel.block_of(part, "float64", None)
        per_column, per_row = horn({one: decoded(shifted(block, one)) for one in _OFFSETS})
        cases = {
            case: decoded(shifted(kernel.block_of(part, "float32", case)[0], (0, 0))) > 0
            for case in sorted(found)
        }
        return [
            Evaluated(kernel.round_result(per_column * columns + per_row * rows), cases)
            for columns, rows in self._factors(kernel, placement, picks)
        ]

    def _factors(
        self, kernel: KernelSide, placement: Placement, picks: tuple[Picks, ...]
    ) -> list[list[Value]]:
        """The ground's factors as operands, by direction, with NaN on the raster's edges."""

        def traced(plane: Array) -> Value:
            array = plane.reshape(*plane.shape, *(1,) * (len(picks) - 2))
            array = placement.arranged(np.moveaxis(array, (0, 1), self.plane))
            return kernel.as_value(array, "float32")

        def nodata_at(is_edge: Array) -> Value:
            return traced(np.where(is_edge, np.nan, 0).astype("f4"))

        rows, columns = (as_positions(picks[dim]) for dim in self.plane)
        grid, curves = self.ground.grid, self.ground.interpolated(rows, columns)
        is_edge_row = np.isin(rows, (0, grid.height - 1))
        is_edge_column = np.isin(columns, () if self.goes_round else (0, grid.width - 1))
        edges = nodata_at(is_edge_row[:, None]) + nodata_at(is_edge_column[None])
        position = traced(curves.position)
        return [
            [polynomial(list(map(traced, by_power)), position) + edges for by_power in direction]
            for direction in np.moveaxis(curves.coefficients, 0, 2)
        ]

    # The reference's side

    def in_float64(self, reference: ReferenceSide, spots: Spots, form: Form) -> Evaluated:
        key = self.source.key, self.ground, spots.axes, spots.ndim
        positions = tuple(one.tobytes() for one in spots.positions)
        both = reference.once((key, positions), partial(self._both_exactly, reference, spots))
        return both[self.direction]

    def _both_exactly(self, reference: ReferenceSide, spots: Spots) -> list[Evaluated]:
        (height, width), (down, across) = (self.frame.shape[k] for k in self.plane), self.plane
        around = {}
        for offset in _OFFSETS:
            positions = list(spots.positions)
            rows, columns = positions[down] + offset[0], positions[across] + offset[1]
            positions[down] = np.minimum(np.maximum(rows, 0), height - 1)
            positions[across] = columns % width if self.goes_round else columns.clip(0, width - 1)
            at = spots._replace(positions=tuple(positions))
            around[offset] = reference.evaluate(self.source, at, "float64")
        per_column, per_row = horn({offset: one.value for offset, one in around.items()})

        rows, columns = spots.along(down), spots.along(across)
        is_inside = (rows > 0) & (rows < height - 1)
        is_inside = is_inside & (self.goes_round | ((columns > 0) & (columns < width - 1)))
        is_a_check = not (reference.counts_cases or spots.has_pairs)
        factors = (self.ground.along_rows if is_a_check else self.ground.exact)(rows, columns)
        exact = np.where(is_inside, factors, np.nan)
        slack = ERROR * abs(exact).max(axis=(0, 1))

        def factor(value: Array) -> Any:
            bounds = Interval(value - slack, value + slack, in_float64=True)
            return bounds if reference.gives_bounds else value

        rises = [per_column * factor(first) + per_row * factor(second) for first, second in exact]
        return [Evaluated(reference.round_result(one), around[0, 0].cases) for one in rises]

    def node(self, recipe: RecipeWriter) -> Node:
        raise TypeError("a recipe has the model's `dem`, from which this is made again")

    def describe(self) -> str:
        return self.source.describe()

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source))

    @property
    def tile_shape(self) -> Shape:
        return self.source.tile_shape
