"""A DEM's rise per length, to the east or the north, from the eight pixels around each.

The differences are Horn's (1981, "Hill shading and the reflectance map"), as in `gdaldem`. They are
taken in float64. A pixel on the edge, or with nodata among its nine, has no rise.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.positions import Indices, Placement
from propagate.engine.program import Loaded, coded, plain, rounded
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Derived, Loader, Operands, Part, Placed, Stage
from propagate.numerics.arrays import Array, cut, polynomial
from propagate.numerics.encoding import Block
from propagate.numerics.functions import Value, isnan, where
from propagate.numerics.interval import Interval
from propagate.ops.terrain.ground import ERROR, Ground
from propagate.raster.indexing import Picks, as_picks, as_positions
from propagate_kernels.quantization import Coded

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


class _Around(NamedTuple):
    """What the kernel needs for both rises."""

    heights: tuple[Loaded, ...]
    """One for each of `_OFFSETS`. Only the centre carries the DEM's cases."""
    curves: tuple[tuple[tuple[Loaded, ...], ...], ...]
    """The coefficients of the ground's factors, by direction and then for columns and rows."""
    position: Loaded
    edges: tuple[Loaded, Loaded]
    """NaN on the outermost rows and columns, and 0 elsewhere."""

    def evaluated(self) -> Evaluated:
        around = dict(zip(_OFFSETS, (height.evaluated() for height in self.heights), strict=True))
        steps = horn({offset: height.value for offset, height in around.items()})
        position, *edges = (loaded.evaluated().value for loaded in (self.position, *self.edges))

        def factor(curve: tuple[Loaded, ...]) -> Value:
            value: Value = polynomial([term.evaluated().value for term in curve], position)
            return value + (edges[0] + edges[1])

        rises: Any = [
            steps[0] * factor(columns) + steps[1] * factor(rows) for columns, rows in self.curves
        ]
        return Evaluated(rises, around[0, 0].cases)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rises(Derived):
    """Both of a DEM's rises, which share most of their work. Its value is a list of the two."""

    plane: tuple[int, int]
    """The dimensions of the rows and the columns."""
    ground: Ground
    goes_round: bool
    """Whether the last column lies beside the first."""

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"dem": self.source}

    @property
    def own_steps(self) -> float:
        return 100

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
        return Part(self.source, tuple(range(len(picks))), tuple(entries))

    def likely_needs(self, picks: tuple[Picks, ...]) -> list[Part]:
        rows, columns = (as_picks(sorted(set(halo.picks))) for halo in self._halos(picks))
        return [self._part(picks, rows, columns)]

    def load(self, loader: Loader, placed: Placed, form: Form) -> _Around:
        picks, arranged = placed.placement.within(loader.region), placed.placement.arranged
        halos = self._halos(picks)
        part = self._part(picks, *(halo.picks for halo in halos))

        def shifted(block: Block, offsets: tuple[int, ...]) -> Coded:
            index = [slice(None) for _ in picks]
            for dim, halo, offset in zip(self.plane, halos, offsets, strict=True):
                index[dim] = halo.views[offset]
            return coded(block.map(lambda array: arranged(cut(array, tuple(index)))), "float64")

        def on_plane(plane: Array) -> Loaded:
            array = plane.reshape(*plane.shape, *(1,) * (len(picks) - 2))
            return Loaded(plain(arranged(np.moveaxis(array, (0, 1), self.plane)), "float32"))

        block, counts = loader.block_of(part, "float64", on_device=True)
        cases = tuple(
            (case, shifted(loader.block_of(part, "float32", case, on_device=True)[0], (0, 0)))
            for case in sorted(counts)
        )
        heights = (Loaded(shifted(block, at), () if any(at) else cases) for at in _OFFSETS)

        rows, columns = (as_positions(picks[dim]) for dim in self.plane)
        grid, curves = self.ground.grid, self.ground.interpolated(rows, columns)
        is_edge_row = np.isin(rows, (0, grid.height - 1))[:, None]
        is_edge_column = np.isin(columns, () if self.goes_round else (0, grid.width - 1))[None]
        down, across = (
            np.where(is_edge, np.nan, 0).astype("f4") for is_edge in (is_edge_row, is_edge_column)
        )
        by_direction = tuple(
            tuple(tuple(map(on_plane, by_power)) for by_power in direction)
            for direction in np.moveaxis(curves.coefficients, 0, 2)
        )
        edges = on_plane(down), on_plane(across)
        return _Around(tuple(heights), by_direction, on_plane(curves.position), edges)

    # The reference's side

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        (height, width), (down, across) = (self.frame.shape[k] for k in self.plane), self.plane
        around = {}
        for offset in _OFFSETS:
            positions = list(indices.positions)
            rows, columns = positions[down] + offset[0], positions[across] + offset[1]
            positions[down] = np.minimum(np.maximum(rows, 0), height - 1)
            positions[across] = columns % width if self.goes_round else columns.clip(0, width - 1)
            at = indices._replace(positions=tuple(positions))
            around[offset] = reference.evaluate(self.source, at, "float64")
        per_column, per_row = horn({offset: height.value for offset, height in around.items()})

        rows, columns = indices.along(down), indices.along(across)
        is_inside = (rows > 0) & (rows < height - 1)
        is_inside = is_inside & (self.goes_round | ((columns > 0) & (columns < width - 1)))
        if reference.is_backend or indices.has_pairs:
            factors = self.ground.exact(rows, columns)
        else:
            factors = self.ground.along_rows(rows, columns)
        exact = np.where(is_inside, factors, np.nan)
        slack = ERROR * abs(exact).max(axis=(0, 1))

        def factor(value: Array) -> Any:
            bounds = Interval(value - slack, value + slack, in_float64=True)
            return bounds if reference.gives_bounds else value

        rises = [per_column * factor(first) + per_row * factor(second) for first, second in exact]
        both: Any = [reference.round_result(rise, self.precision) for rise in rises]
        return Evaluated(both, around[0, 0].cases)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rise(Derived):
    """One of its source's two `Rises`."""

    direction: int
    """0 for east, and 1 for north."""

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {"": placement}

    def forms_of_input(self, name: str, form: Form) -> Sequence[Form]:
        return ["float32"]

    def trace(self, loaded: None, operands: Operands, form: Form) -> Evaluated:
        value, cases = self._in_its_direction(operands["", "float32"])
        return Evaluated(rounded(value, self.precision), cases)

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        return self._in_its_direction(reference.evaluate(self.source, indices, "float32"))

    def _in_its_direction(self, both: Any) -> Evaluated:
        return Evaluated(both.value[self.direction], both.cases)
