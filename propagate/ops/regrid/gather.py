"""A moved window, `nearest` and `bilinear` in the model's own kernel, on the stored codes."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from propagate.engine.program import coded
from propagate.formats.field import read_points
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Block
from propagate.ops.regrid.geometry import NUDGE, Geometry
from propagate.ops.regrid.mesh import Curve, Patch, patches_under, positions_at
from propagate.ops.regrid.positions import along_axis, clipped, turns_of
from propagate.ops.regrid.request import Maps, TargetWindow, nodata_outside
from propagate.raster.indexing import Picks, as_outer_index, as_picks, as_positions
from propagate.raster.longitudes import shortest_arc
from propagate_kernels.calls import Graph, KernelInput
from propagate_kernels.cpu.launch import compute_into
from propagate_kernels.graph import F32, I32, Expr, Shift, constant
from propagate_kernels.interpolation import Cell, bilinear
from propagate_kernels.quantization import Coded

_OUTSIDE = -9.0
"""Stands for any position that is not in the source, and is in no window."""


class _Span(NamedTuple):
    """Positions along one axis of the source, and a window that has them and their neighbours."""

    positions: Curve
    window: range
    cycle: int = 0
    """If not 0, the window goes on round the globe."""

    @property
    def picks(self) -> Picks:
        if not self.cycle:
            return self.window
        return as_picks((as_positions(self.window) % self.cycle).tolist())

    def for_kernel(self) -> _Axis:
        first, last = np.int32(self.window.start), np.int32(len(self.window) - 1)
        return _Axis(self.positions, first, last, np.int32(self.cycle) if self.cycle else None)


class _Axis(NamedTuple):
    """A span as a kernel's arguments."""

    positions: Curve
    first: KernelInput
    last: KernelInput
    cycle: KernelInput | None


class _Taps(NamedTuple):
    """The source's pixels for each target pixel: the nearest, or for `bilinear` the four around."""

    down: _Axis
    across: _Axis
    steps: tuple[KernelInput, ...]
    """For `bilinear`, the steps to the second row and column: 1, or 0 if there is only one."""

    def cells(self) -> list[Cell]:
        return [Cell.at(axis[0].traced(), NUDGE, *axis[1:]) for axis in (self.down, self.across)]

    def as_graph(self) -> Graph:
        """Whether each pixel lies in the window, and then each tap's row and column."""
        row, column = cells = self.cells()
        inside = constant(0, I32).replace(row.is_inside & column.is_inside, 1)
        if not self.steps:
            return Graph([inside, row.pixel, column.pixel])
        firsts = (cell.between(F32)[0] for cell in cells)
        pairs = ((first, first + step) for first, step in zip(firsts, self.steps, strict=True))
        return Graph([inside, *itertools.chain(*itertools.product(*pairs))])


class _Gathered(NamedTuple):
    taps: _Taps
    source: Maps
    shifts: tuple[KernelInput, ...] = ()
    """How far each tap lies beyond the first, in a source that has the whole window."""
    places: tuple[KernelInput, ...] = ()
    """Where each lies instead, in a source that has only those pixels."""

    def traced(self) -> Expr:
        row, column = self.taps.cells()
        if not self.taps.steps:
            (nearest,) = self._values(row.pixel, column.pixel)
            return nodata_outside(nearest, row.is_inside & column.is_inside)
        (top, down), (left, across) = (
            cell.between(self.source.tables.dtype) for cell in (row, column)
        )
        return bilinear(self._values(top, left), down, across)

    def _values(self, row: Expr, column: Expr) -> list[Expr]:
        first = row * (self.taps.across.last + 1) + column
        in_window = [self.source.at(first, Shift(by, self.shifts[-1])) for by in self.shifts]
        return in_window or list(map(self.source.at, self.places))


def gathered(request: TargetWindow, interpolates: bool) -> Coded | _Gathered:
    """The source's pixel at each of the target's centres, or else the bilinear mean of four."""
    down, across = _spans(request)
    if not (down.window and across.window):
        return request.nodata()
    height, width = len(down.window), len(across.window)
    steps = (int(height > 1), int(width > 1)) if interpolates else ()
    taps = _Taps(down.for_kernel(), across.for_kernel(), tuple(map(np.int32, steps)))
    if height * width > request.most_pixels:
        return _picked_on_host(request, down.picks, across.picks, taps)
    block = request.read_on_device(down.picks, across.picks)
    shifts = [i * width + j for i in (0, steps[0]) for j in (0, steps[1])] if steps else [0]
    source = Maps.of(block, request.form, request.on_kernel_axes)
    return _Gathered(taps, source, tuple(map(np.int32, shifts)))


def _spans(request: TargetWindow) -> tuple[_Span, _Span]:
    """Where the request's pixels lie along the source's rows, and along its columns."""
    geometry = request.geometry
    rows, columns = as_positions(request.rows), as_positions(request.columns)
    if geometry.is_separable:
        down = along_axis(geometry, 0, rows + 0.5)[:, None]
        return _from_arrays(request, down, along_axis(geometry, 1, columns + 0.5)[None, :])
    patch, *others = patches_under(geometry, rows, columns)
    if not others and patch.is_outside:
        return _from_arrays(request, np.full((1, 1), np.nan), np.full((1, 1), np.nan))
    if not others and patch.coefficients is not None:
        spans = _of_patch(request, patch, rows, columns)
        if spans is not None:
            return spans
    return _from_arrays(request, *positions_at(geometry, rows, columns))


def _of_patch(
    request: TargetWindow, patch: Patch, rows: Array, columns: Array
) -> tuple[_Span, _Span] | None:
    """Spans whose positions the kernel works out. None if they lie in two turns of the globe."""
    geometry = request.geometry
    top, bottom, left, right, _ = patch.box(rows, columns).grown(2, 2)
    turn, other_turn = turns_of(geometry, np.array([left, right])) + np.zeros(2)
    if turn != other_turn or max(map(abs, (top, bottom, left, right))) > 2**30:
        return None
    row, column = patch.curves(*map(request.on_kernel_axes, (rows[:, None], columns[None, :])))
    width = math.ceil(geometry.extent[1])
    column = Curve(column.coefficients, column.variable, turn)
    return (
        _Span(row, clipped(top, bottom, geometry.source.height)),
        _Span(column, clipped(left - turn, right - turn, width)),
    )


def _from_arrays(request: TargetWindow, rows: Array, columns: Array) -> tuple[_Span, _Span]:
    """Spans whose positions the kernel is given as arrays. Both of those are changed in place."""
    geometry = request.geometry
    height, width = geometry.source.height, math.ceil(geometry.extent[1])
    columns -= turns_of(geometry, columns)
    has_row = (rows >= -NUDGE) & (rows < height - NUDGE)
    has_column = (columns >= -NUDGE) & (columns < width - NUDGE)
    if geometry.cycle:
        has_column = np.isfinite(columns)
    if rows.shape == columns.shape:
        has_row = has_column = has_row & has_column
    rows[~has_row], columns[~has_column] = _OUTSIDE, _OUTSIDE
    down = _Span(Curve((request.on_kernel_axes(rows),)), _around(rows, has_row, height))
    across = _Span(Curve((request.on_kernel_axes(columns),)), _around(columns, has_column, width))
    if geometry.cycle and across.window and (across.window[0] == 0 or across.window.stop == width):
        window = _round_the_globe(geometry, columns[has_column])
        across = across._replace(window=window, cycle=geometry.cycle)
    return down, across


def _around(positions: Array, is_inside: Array, size: int) -> range:
    """The pixels that hold the positions that are inside, with two more at each end."""
    if not is_inside.any():
        return range(0)
    low = positions.min(where=is_inside, initial=math.inf)
    return clipped(low - 2, positions.max() + 2, size)


def _round_the_globe(geometry: Geometry, columns: Array) -> range:
    """The shortest run that has these columns and their neighbours, to be read modulo the cycle."""
    cycle = geometry.cycle
    used = np.flatnonzero(np.bincount((columns + NUDGE).astype(np.intp) % cycle))
    west, east = shortest_arc(used, cycle)
    return range(int(west) - 1, int(east) + 3)


def _picked_on_host(
    request: TargetWindow, rows: Picks, columns: Picks, taps: _Taps
) -> Coded | _Gathered:
    """Where the window is too large to hold, only the taps' codes are read."""
    shape = request.on_kernel_axes(np.empty((len(request.rows), len(request.columns)), bool)).shape
    count = 4 if taps.steps else 1
    inside, *indices = outs = [np.empty(shape, I32) for _ in range(1 + 2 * count)]
    compute_into(outs, _Taps.as_graph, taps)
    wanted = inside > 0
    if not wanted.any():
        return request.nodata()
    down, across = (
        as_positions(picks)[np.concatenate([position[wanted] for position in along])]
        for picks, along in ((rows, indices[0::2]), (columns, indices[1::2]))
    )
    block = read_points(request.read, down, across, request.piece)
    place = np.cumsum(wanted, dtype=np.int32).reshape(shape) - np.int32(1)
    places = tuple(place + np.int32(tap * wanted.sum()) for tap in range(count))
    return _Gathered(taps, Maps.of(block, request.form, request.on_kernel_axes), (), places)


def shifted(request: TargetWindow) -> Coded | _Within:
    """Between grids on one lattice, only the window moves."""
    geometry = request.geometry
    rows = along_axis(geometry, 0, as_positions(request.rows) + 0.5)
    columns = along_axis(geometry, 1, as_positions(request.columns) + 0.5)
    columns = columns - turns_of(geometry, columns)
    has_row, has_column = (
        (position > 0) & (position < size)
        for position, size in zip((rows, columns), geometry.extent, strict=True)
    )
    if not (has_row.any() and has_column.any()):
        return request.nodata()
    is_covered = has_row.all() and has_column.all()
    block = (request.read_on_device if is_covered else request.read)(
        as_picks(rows[has_row].astype(int).tolist()),
        as_picks(columns[has_column].astype(int).tolist()),
    )
    if is_covered:
        return coded(block.map(request.on_kernel_axes), request.form)

    covered = as_outer_index(np.flatnonzero(has_row), np.flatnonzero(has_column))
    codes = np.zeros((*block.codes.shape[:-2], len(rows), len(columns)), block.codes.dtype)
    codes[covered] = block.codes
    mask = None
    if block.mask is not None:
        mask = np.zeros(codes.shape, bool)
        mask[covered] = block.mask
    value = coded(Block(codes, mask, block.encoding).map(request.on_kernel_axes), request.form)
    flags = has_row.view("u1")[:, None], has_column.view("u1")[None]
    return _Within(value, *map(request.on_kernel_axes, flags))


class _Within(NamedTuple):
    """A moved window, with nodata in the rows and columns that the source lacks."""

    value: Coded
    has_row: KernelInput
    has_column: KernelInput

    def traced(self) -> Expr:
        is_inside = ~self.has_row.equals(0) & ~self.has_column.equals(0)
        return nodata_outside(self.value.traced(), is_inside)
