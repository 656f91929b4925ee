"""`average`, `sum`, and `bilinear` that shrinks: weighted sums over the source.

Sums in float64 go down each of the source's columns and then across them, always in that order. The
source is read piece by piece, so memory does not grow with the number of pixels under a cell.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Piece
from propagate.engine.program import DTYPES
from propagate.numerics.arrays import Array, Index
from propagate.ops.regrid.geometry import INSET, MOST_BEND, SLIVER, Geometry
from propagate.ops.regrid.positions import along_axis, clipped, in_source, near, turns_between
from propagate.ops.regrid.request import Maps, TargetWindow, pieces
from propagate.raster.indexing import Picks, as_index, as_positions
from propagate_kernels.calls import Graph
from propagate_kernels.cpu.launch import update_in_order
from propagate_kernels.cpu.weighted import weighted_sums
from propagate_kernels.graph import F64, Expr, Table, constant, gather
from propagate_kernels.quantization import Coded


class _Shares(NamedTuple):
    """What some cells of the target take from a piece of one axis of the source."""

    cells: Array
    pixels: Array
    """The source's pixel within the piece, for each cell and each of its taps."""
    weight: Array


@dataclass(frozen=True)
class _Reach:
    """Along one axis: the positions between which each cell of the target takes from the source."""

    low: Array
    high: Array
    size: float
    weigh: Callable[[Array, Array, Array], Array]
    """Gives the weights, from a cell's two ends and the source's pixels."""

    @property
    def span(self) -> range:
        return clipped(self.low.min(), self.high.max(), math.ceil(self.size))

    def shifted_back(self, turn: float) -> _Reach:
        return _Reach(self.low - turn, self.high - turn, self.size, self.weigh)

    def taps(self, piece: range) -> _Shares | None:
        cells = np.flatnonzero((self.high > piece.start) & (self.low < piece.stop))
        if not cells.size:
            return None
        low, high = self.low[cells, None], self.high[cells, None]
        first = np.maximum(np.floor(low), piece.start).astype(np.int32)
        count = int((np.minimum(np.ceil(high), piece.stop) - first).max())
        pixels = first + np.arange(count, dtype=np.int32)
        is_there, pixels = pixels < piece.stop, np.minimum(pixels, piece.stop - 1)
        weight = np.where(is_there, self.weigh(low, high, pixels), 0.0)
        return _Shares(cells, (pixels - piece.start).astype(np.int32), weight)


def area_weighted(request: TargetWindow, is_sum: bool) -> Coded:
    down, across = (
        _area_reach(request.geometry, axis, picks, is_sum)
        for axis, picks in enumerate((request.rows, request.columns))
    )
    return _weighted(request, down, across, is_sum)


def tent_weighted(request: TargetWindow, factors: tuple[float, float]) -> Coded:
    """Each weight falls linearly to 0, over one pixel of whichever grid is coarser."""
    reaches = []
    for axis, picks in enumerate((request.rows, request.columns)):
        centres = along_axis(request.geometry, axis, as_positions(picks) + 0.5)
        radius, size = max(1.0, factors[axis]), request.geometry.extent[axis]
        reaches.append(_Reach(centres - radius, centres + radius, size, _tent))
    return _weighted(request, reaches[0], reaches[1], is_sum=False)


class _WeightedSums(Fold[Piece, TargetWindow]):
    """For each cell, the sums of weight times value and of weight, over pixels with a value."""

    def __init__(self, request: TargetWindow, is_sum: bool) -> None:
        self._request, self._is_sum = request, is_sum
        self.sums = np.zeros((2, *request.stack, len(request.rows), len(request.columns)))

    def finish(self) -> Coded:
        """The sum or the mean, with nodata where no pixel had a value."""
        totals, weights = self.sums
        values = np.where(weights > 0, totals if self._is_sum else totals / weights, np.nan)
        return self._request.numbers(values.astype(DTYPES[self._request.form]))


def _area_reach(geometry: Geometry, axis: int, picks: Picks, is_sum: bool) -> _Reach:
    pixels = as_positions(picks).astype(float)
    ends = [along_axis(geometry, axis, pixels + side, of_areas=True) for side in (0, 1)]
    weigh = partial(_overlap, geometry, axis, is_sum)
    return _Reach(np.minimum(*ends), np.maximum(*ends), geometry.extent[axis], weigh)


def _overlap(
    geometry: Geometry, axis: int, is_sum: bool, low: Array, high: Array, pixels: Array
) -> Array:
    """The true size of what a cell has of each pixel. For a sum, its share of that pixel's."""
    start = np.maximum(low, pixels)
    end = np.minimum(np.minimum(high, geometry.extent[axis]), pixels + 1)
    sizes = geometry.true_size(axis, start, end)
    if is_sum:
        sizes = sizes / geometry.true_size(axis, pixels, pixels + 1.0)
    return np.where(end - start < SLIVER * np.minimum(1, high - low), 0.0, sizes)


def _tent(low: Array, high: Array, pixels: Array) -> Array:
    weights = 1 - abs(2 * pixels + 1 - (low + high)) / (high - low)
    return np.where(weights < SLIVER, 0.0, weights)


def _weighted(request: TargetWindow, down: _Reach, across: _Reach, is_sum: bool) -> Coded:
    strips = []
    for turn in turns_between(request.geometry, across.low.min(), across.high.max()):
        turned = across.shifted_back(turn)
        for columns in pieces(turned.span, request.piece[1]):
            if taps := turned.taps(columns):
                strips.append(_Strip(down, columns, taps))
    folded: Coded = _DownThenAcross(request, is_sum).run(strips, request, request.threads)
    return folded


class _Strip(NamedTuple):
    """Some of the source's columns."""

    down: _Reach
    columns: range
    across: _Shares


class _DownThenAcross(_WeightedSums[_Strip]):
    def add(self, piece: _Strip, side: TargetWindow) -> Array:
        """Both sums, for each row of the target and each of these columns of the source."""
        down, columns, _ = piece
        sums = np.zeros((2, *side.stack, len(side.rows), len(columns)))
        across = np.arange(len(columns), dtype=np.int32)
        for rows in pieces(down.span, side.piece[0]):
            if (taps := down.taps(rows)) is not None:
                maps = Maps.of(side.read(rows, columns), "float64", lambda array: array[..., None])
                starts = taps.pixels[..., None] * np.int32(len(columns))
                inputs = maps, starts, across, taps.weight[..., None]
                _add_at(sums, (..., as_index(taps.cells), slice(None)), taps, _down, inputs)
        return sums

    def merge(self, piece: _Strip, share: Array) -> None:
        """Add the sums down the columns to the cells that take from those."""
        taps, (*outer, width) = piece.across, share.shape[1:]
        starts = np.arange(math.prod(outer), dtype=np.int32).reshape(*outer, 1, 1) * np.int32(width)
        pixels, weight = np.ascontiguousarray(taps.pixels.T), np.ascontiguousarray(taps.weight.T)
        inputs = tuple(map(Table.of, share)), starts, pixels, weight
        _add_at(self.sums, (..., as_index(taps.cells)), taps, _across, inputs)


def _down(sums: Sequence[Expr], maps: Maps, starts: Expr, columns: Expr, weight: Expr) -> Graph:
    return weighted_sums(sums, maps.at(starts + columns), weight)


def _across(
    sums: Sequence[Expr], tables: Sequence[Expr], starts: Expr, pixels: Expr, weight: Expr
) -> Graph:
    terms = (gather(table, starts + pixels) * weight for table in tables)
    counted = (constant(0, F64).replace(weight > 0.0, term) for term in terms)
    return Graph([total + term for total, term in zip(sums, counted, strict=True)])


def _add_at(
    sums: Array, index: Index, taps: _Shares, update: Callable[..., Graph], inputs: Sequence[object]
) -> None:
    part = sums[index]
    update_in_order(list(part), taps.pixels.shape[1], update, *inputs)
    if not np.may_share_memory(part, sums):
        sums[index] = part


# `average` and `sum` where the target's cells lie askew on the source.
# A cell is the quadrilateral of its four corners there. The area that it shares with a pixel is, by
# Green's theorem, the integral of x dy around it, with x and y clamped to that pixel.

_CORNERS = (0, 0), (0, 1), (1, 1), (1, 0)


def outline_weighted(request: TargetWindow, is_sum: bool) -> Coded:
    fold, work = _OverOutlines(request, is_sum), []
    if fold.cells.size:
        y, x, (height, width) = fold.y, fold.x, map(math.ceil, request.geometry.extent)
        work = [
            (turn, rows, columns)
            for turn in turns_between(request.geometry, x.min(), x.max())
            for rows in pieces(clipped(y.min(), y.max(), height), request.piece[0])
            for columns in pieces(clipped(x.min() - turn, x.max() - turn, width), request.piece[1])
        ]
    folded: Coded = fold.run(work, request, request.threads)
    return folded


def cell_outlines(
    geometry: Geometry, rows: Array, columns: Array, inset: float = INSET
) -> tuple[Array, Array, Array]:
    """The cells that have an outline, by number, and the source's positions of their corners."""
    down, across = np.union1d(rows, rows + 1), np.union1d(columns, columns + 1)
    grid = in_source(geometry, down[:, None], across[None, :], of_areas=True)
    top, left = np.searchsorted(down, rows)[:, None], np.searchsorted(across, columns)
    y, x = (np.array([corners[top + i, left + j].ravel() for i, j in _CORNERS]) for corners in grid)
    centres = in_source(geometry, rows[:, None] + 0.5, columns + 0.5, of_areas=True)
    centre_y, centre_x = (centre.ravel() for centre in centres)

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


class _OverOutlines(_WeightedSums[_Piece]):
    def __init__(self, request: TargetWindow, is_sum: bool) -> None:
        super().__init__(request, is_sum)
        rows, columns = as_positions(request.rows), as_positions(request.columns)
        self.cells, self.y, self.x = cell_outlines(request.geometry, rows, columns)

    def add(self, piece: _Piece, side: TargetWindow) -> tuple[Array, Array]:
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
        down, across = np.indices((height, width), np.int32).reshape(2, -1, 1)
        whole = abs((x[2] - x[0]) * (y[3] - y[1]) - (x[3] - x[1]) * (y[2] - y[0])) / 2
        rise, run = np.roll(y, -1, 0) - y, np.roll(x, -1, 0) - x
        slopes = np.divide(run, rise, np.zeros_like(rise), where=rise != 0)
        update_in_order(
            list(sums),
            height * width,
            _add_pixel,
            Maps.of(side.read(rows, columns), "float64", lambda array: array),
            tuple(zip(y, x, slopes, strict=True)),
            (top, down, np.int32(rows.start), np.int32(len(rows))),
            (left, across, np.int32(columns.start), np.int32(len(columns))),
            SLIVER * np.minimum(1, whole),
            _sizes_of_rows(side.geometry, rows, self._is_sum),
        )
        return touching, sums

    def merge(self, piece: _Piece, share: tuple[Array, Array]) -> None:
        touching, sums = share
        self.sums.reshape(*sums.shape[:-1], -1)[..., self.cells[touching]] += sums


def _sizes_of_rows(geometry: Geometry, rows: range, is_sum: bool) -> tuple[Table, ...]:
    if not geometry.has_latitudes:
        return ()
    return tuple(map(Table.of, geometry.sizes_of_rows(as_positions(rows), is_sum)))


def _add_pixel(
    sums: Sequence[Expr],
    maps: Maps,
    corners: Sequence[Sequence[Expr]],
    down: Sequence[Expr],
    across: Sequence[Expr],
    least_area: Expr,
    sizes_of_rows: Sequence[Expr],
) -> Graph:
    """Add one more pixel of each outline's box."""
    (top, rows_down, first_row, height), (left, columns_on, first_column, width) = down, across
    row, column = top + rows_down, left + columns_on
    area, moment = _shared_area(corners, row.to(F64), column.to(F64))
    row, column = row - first_row, column - first_column
    is_counted = (area >= least_area) & (row < height) & (column < width)
    if sizes_of_rows:
        area = area * gather(sizes_of_rows[0], row) + moment * gather(sizes_of_rows[1], row)
    weight = constant(0, F64).replace(is_counted, area)
    return weighted_sums(sums, maps.at(row * width + column), weight)


def _boxes(corners: Array, piece: range) -> tuple[Array, int]:
    """Each outline's first pixel within a piece, and the most pixels that any spans there."""
    first = np.maximum(np.floor(corners.min(0)), piece.start)
    last = np.minimum(np.ceil(corners.max(0)), piece.stop)
    return first.astype(np.int32), int((last - first).max())


def _shared_area(corners: Sequence[Sequence[Expr]], row: Expr, column: Expr) -> tuple[Expr, Expr]:
    """The area that each outline shares with a source pixel, and its moment about the middle row.

    A corner has its y, its x, and the slope of x along the edge that it begins.
    """
    total = moment = constant(0, F64)
    for (y, x, slope), (next_y, _, _) in itertools.pairwise((*corners, corners[0])):
        first_y, first_x = y - row, x - column
        low, high = first_y.clamp(0.0, 1.0), (next_y - row).clamp(0.0, 1.0)
        ends = [first_x + (at - first_y) * slope for at in (low, high)]
        part = (high - low) * _mean_of_clamped(*ends)
        total = total + part
        moment = (
            moment + (low - 0.5) * part + (high - low) * (high - low) * _moment_of_clamped(*ends)
        )
    return abs(total), moment.replace(total < 0.0, -moment)


def _moment_of_clamped(start: Expr, end: Expr) -> Expr:
    """As `_mean_of_clamped`, with each x times the share of the way at which it lies."""
    first, last = start.clamp(0.0, 1.0), end.clamp(0.0, 1.0)
    enters, leaves = ((x - start) / (end - start) for x in (first, last))
    ramp = (enters * enters + enters * leaves + leaves * leaves) * (1 / 6)
    return (last * 0.5 - (last - first) * ramp).replace(first.equals(last), first * 0.5)


def _mean_of_clamped(start: Expr, end: Expr) -> Expr:
    """The mean of x clamped to the pixel, as x goes from the start to the end."""
    first, last = start.clamp(0.0, 1.0), end.clamp(0.0, 1.0)
    beyond = end.replace(end < 1.0, 1.0) - start.replace(start < 1.0, 1.0)
    mean = ((last - first) * (last + first) * 0.5 + beyond) / (end - start)
    return mean.replace(start.equals(end), first)
