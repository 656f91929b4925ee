"""`average` and `sum` where the target's cells lie askew on the source.

A cell is the quadrilateral of its four corners there. The area that it shares with a pixel is, by
Green's theorem, the integral of x dy around it, with x and y clamped to that pixel.
"""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np

from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import INSET, MOST_BEND, SLIVER, Geometry
from propagate.ops.regrid.positions import clipped, in_source, near, turns_between
from propagate.ops.regrid.request import Gatherer, Request, pieces
from propagate.ops.regrid.weights import finished
from propagate.raster.indexing import as_positions
from propagate_kernels.cpu.sums import add_in_order, weighted_terms
from propagate_kernels.graph import F64, Node, argument, constant
from propagate_kernels.interpolation import whole_number

_CORNERS = (0, 0), (0, 1), (1, 1), (1, 0)


def outline_weighted(request: Request, is_sum: bool) -> Node:
    geometry, shape = request.geometry, (len(request.rows), len(request.columns))
    cells, y, x = outlines_of(geometry, as_positions(request.rows), as_positions(request.columns))
    sums = np.zeros((2, *request.stack, math.prod(shape)))
    if cells.size:
        height, width = map(math.ceil, geometry.extent)
        work = [
            (turn, rows, columns)
            for turn in turns_between(geometry, x.min(), x.max())
            for rows in pieces(clipped(y.min(), y.max(), height), request.piece[0])
            for columns in pieces(clipped(x.min() - turn, x.max() - turn, width), request.piece[1])
        ]
        for touching, of_piece in request.in_parallel(partial(_sums_in, request, y, x), work):
            sums[..., cells[touching]] += of_piece
    totals, weights = sums.reshape(2, *request.stack, *shape)
    return finished(request, totals, weights, is_sum)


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


def _sums_in(
    request: Request, y: Array, x: Array, piece: tuple[float, range, range]
) -> tuple[Array, Array]:
    """Which outlines touch a piece of the source, and their two sums within it."""
    turn, rows, columns = piece
    x = x - turn if turn else x
    touches = (y.max(0) > rows.start) & (y.min(0) < rows.stop)
    touching = np.flatnonzero(touches & (x.max(0) > columns.start) & (x.min(0) < columns.stop))
    sums = np.zeros((2, *request.stack, len(touching)))
    if not touching.size:
        return touching, sums
    y, x = y[:, touching], x[:, touching]
    (top, height), (left, width) = _boxes(y, rows), _boxes(x, columns)
    down, across = np.divmod(np.arange(height * width, dtype=np.int32)[:, None], np.int32(width))
    row, column = argument(top) + argument(down), argument(left) + argument(across)

    area = _shared_area(y, x, row.to(F64), column.to(F64))
    whole = abs((x[2] - x[0]) * (y[3] - y[1]) - (x[3] - x[1]) * (y[2] - y[0])) / 2
    is_counted = area >= argument(SLIVER * np.minimum(1, whole))
    is_counted &= (row < whole_number(rows.stop)) & (column < whole_number(columns.stop))
    index = (
        (row - whole_number(rows.start)) * whole_number(len(columns))
        + column
        - whole_number(columns.start)
    )
    values = Gatherer(request.read(rows, columns), F64, lambda array: array).at(index)
    terms = weighted_terms(values, constant(0, F64).replace(is_counted, area))
    add_in_order(list(sums), terms, height * width)
    return touching, sums


def _boxes(corners: Array, piece: range) -> tuple[Array, int]:
    """Each outline's first pixel within a piece, and the most pixels that any spans there."""
    first = np.maximum(np.floor(corners.min(0)), piece.start)
    last = np.minimum(np.ceil(corners.max(0)), piece.stop)
    return first.astype(np.int32), int((last - first).max())


def _shared_area(y: Array, x: Array, row: Node, column: Node) -> Node:
    """The area that each outline shares with the source's pixel at this row and column."""
    total = constant(0, F64)
    for start, end in itertools.pairwise((0, 1, 2, 3, 0)):
        rise = y[end] - y[start]
        slope = argument(np.divide(x[end] - x[start], rise, np.zeros_like(rise), where=rise != 0))
        first_y, first_x = argument(y[start]) - row, argument(x[start]) - column
        low, high = first_y.clamp(0.0, 1.0), (argument(y[end]) - row).clamp(0.0, 1.0)
        ends = [first_x + (at - first_y) * slope for at in (low, high)]
        total = total + (high - low) * _mean_of_clamped(*ends)
    return abs(total)


def _mean_of_clamped(start: Node, end: Node) -> Node:
    """The mean of x clamped to the pixel, as x goes from the start to the end."""
    first, last = start.clamp(0.0, 1.0), end.clamp(0.0, 1.0)
    beyond = end.replace(end < 1.0, 1.0) - start.replace(start < 1.0, 1.0)
    mean = ((last - first) * (last + first) * 0.5 + beyond) / (end - start)
    return mean.replace(start.equals(end), first)
