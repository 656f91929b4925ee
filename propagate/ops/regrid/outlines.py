"""`average` and `sum` where the target's cells lie askew on the source.

A cell is the quadrilateral of its four corners there. The area that it shares with a pixel is, by
Green's theorem, the integral of x dy around it, with x and y clamped to that pixel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import INSET, MOST_BEND, SLIVER, Geometry
from propagate.ops.regrid.positions import clipped, in_source, near, turns_between
from propagate.ops.regrid.request import Maps, Request, pieces
from propagate.ops.regrid.weights import WeightedSums
from propagate.raster.indexing import as_positions
from propagate_kernels.calls import Graph
from propagate_kernels.cpu.launch import update_in_order
from propagate_kernels.cpu.statistics import weighted_sums
from propagate_kernels.graph import F64, Expr, constant
from propagate_kernels.quantization import Coded

_CORNERS = (0, 0), (0, 1), (1, 1), (1, 0)


def outline_weighted(request: Request, is_sum: bool) -> Coded:
    fold, work = _OverOutlines(request, is_sum), []
    if fold.cells.size:
        y, x, (height, width) = fold.y, fold.x, map(math.ceil, request.geometry.extent)
        work = [
            (turn, rows, columns)
            for turn in turns_between(request.geometry, x.min(), x.max())
            for rows in pieces(clipped(y.min(), y.max(), height), request.piece[0])
            for columns in pieces(clipped(x.min() - turn, x.max() - turn, width), request.piece[1])
        ]
    found: Coded = fold.run(work, request, request.threads)
    return found


def outlines_of(
    geometry: Geometry, rows: Array, columns: Array, inset: float = INSET
) -> tuple[Array, Array, Array]:
    """The cells that have an outline, by number, and the source's positions of their corners."""
    down, across = np.union1d(rows, rows + 1), np.union1d(columns, columns + 1)
    grid = in_source(geometry, down[:, None], across[None, :], of_areas=True)
    top, left = np.searchsorted(down, rows)[:, None], np.searchsorted(across, columns)
    y, x = (np.array([one[top + i, left + j].ravel() for i, j in _CORNERS]) for one in grid)
    centres = in_source(geometry, rows[:, None] + 0.5, columns + 0.5, of_areas=True)
    centre_y, centre_x = (one.ravel() for one in centres)

    def is_whole() -> Array:
        """Also moves each cell's corners, in `x`, to its centre's turn of the globe."""
        x[:] = near(geometry, x, centre_x)
        bend = np.hypot(y.mean(0) - centre_y, x.mean(0) - centre_x)
        return np.asarray(bend <= MOST_BEND * np.hypot(np.ptp(y, axis=0), np.ptp(x, axis=0)))

    torn = np.flatnonzero(~is_whole() & np.isfinite(centre_y))
    row, column = rows[torn // len(columns)], columns[torn % len(columns)]
    if torn.size:  # a corner may lie on the cut of the source's map, so try just inside the cell
        for corner, (i, j) in enumerate(_CORNERS):
            inside = row + abs(i - inset), column + abs(j - inset)
            y[corner, torn], x[corner, torn] = in_source(geometry, *inside, of_areas=True)
    is_on_earth = geometry.is_on_earth(rows[:, None] + 0.5, columns + 0.5).ravel()
    cells = np.flatnonzero(is_whole() & is_on_earth)
    return cells, y[:, cells], x[:, cells]


_Piece = tuple[float, range, range]
"""The columns that the globe has turned, and some of the source's rows and columns."""


class _OverOutlines(WeightedSums[_Piece]):
    def __init__(self, request: Request, is_sum: bool) -> None:
        super().__init__(request, is_sum)
        rows, columns = as_positions(request.rows), as_positions(request.columns)
        self.cells, self.y, self.x = outlines_of(request.geometry, rows, columns)

    def add(self, piece: _Piece, side: Request) -> tuple[Array, Array]:
        """Which outlines touch a piece of the source, and their two sums within it."""
        turn, rows, columns = piece
        y, x = self.y, self.x - turn if turn else self.x
        touches = (y.max(0) > rows.start) & (y.min(0) < rows.stop)
        touching = np.flatnonzero(touches & (x.max(0) > columns.start) & (x.min(0) < columns.stop))
        sums = np.zeros((2, *side.stack, len(touching)))
        if not touching.size:
            return touching, sums
        y, x = y[:, touching], x[:, touching]
        (top, height), (left, width) = _boxes(y, rows), _boxes(x, columns)
        down, across = np.divmod(
            np.arange(height * width, dtype=np.int32)[:, None], np.int32(width)
        )
        whole = abs((x[2] - x[0]) * (y[3] - y[1]) - (x[3] - x[1]) * (y[2] - y[0])) / 2
        rise, run = np.roll(y, -1, 0) - y, np.roll(x, -1, 0) - x
        slopes = np.divide(run, rise, np.zeros_like(rise), where=rise != 0)
        update_in_order(
            list(sums),
            height * width,
            _added,
            Maps.of(side.read(rows, columns), "float64", lambda array: array),
            tuple(zip(y, x, slopes, strict=True)),
            (top, down, np.int32(rows.start), np.int32(len(rows))),
            (left, across, np.int32(columns.start), np.int32(len(columns))),
            SLIVER * np.minimum(1, whole),
        )
        return touching, sums

    def merge(self, piece: _Piece, share: tuple[Array, Array]) -> None:
        touching, sums = share
        self.sums.reshape(*sums.shape[:-1], -1)[..., self.cells[touching]] += sums


def _added(
    sums: Sequence[Expr],
    maps: Maps,
    corners: Sequence[Sequence[Expr]],
    down: Sequence[Expr],
    across: Sequence[Expr],
    least_area: Expr,
) -> Graph:
    """Add one more pixel of each outline's box."""
    (top, rows_down, first_row, height), (left, columns_on, first_column, width) = down, across
    row, column = top + rows_down, left + columns_on
    area = _shared_area(corners, row.to(F64), column.to(F64))
    row, column = row - first_row, column - first_column
    is_counted = (area >= least_area) & (row < height) & (column < width)
    weight = constant(0, F64).replace(is_counted, area)
    return weighted_sums(sums, maps.at(row * width + column), weight)


def _boxes(corners: Array, piece: range) -> tuple[Array, int]:
    """Each outline's first pixel within a piece, and the most pixels that any spans there."""
    first = np.maximum(np.floor(corners.min(0)), piece.start)
    last = np.minimum(np.ceil(corners.max(0)), piece.stop)
    return first.astype(np.int32), int((last - first).max())


def _shared_area(corners: Sequence[Sequence[Expr]], row: Expr, column: Expr) -> Expr:
    """The area that each outline shares with the source's pixel at this row and column.

    A corner has its y, its x, and the slope of x along the edge that it begins.
    """
    total = constant(0, F64)
    for (y, x, slope), (next_y, _, _) in itertools.pairwise((*corners, corners[0])):
        first_y, first_x = y - row, x - column
        low, high = first_y.clamp(0.0, 1.0), (next_y - row).clamp(0.0, 1.0)
        ends = [first_x + (at - first_y) * slope for at in (low, high)]
        total = total + (high - low) * _mean_of_clamped(*ends)
    return abs(total)


def _mean_of_clamped(start: Expr, end: Expr) -> Expr:
    """The mean of x clamped to the pixel, as x goes from the start to the end."""
    first, last = start.clamp(0.0, 1.0), end.clamp(0.0, 1.0)
    beyond = end.replace(end < 1.0, 1.0) - start.replace(start < 1.0, 1.0)
    mean = ((last - first) * (last + first) * 0.5 + beyond) / (end - start)
    return mean.replace(start.equals(end), first)
