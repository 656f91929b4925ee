"""`nearest` and `bilinear` in the model's own kernel, which reads the source's stored codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propagate.formats.field import read_points
from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import NUDGE, Geometry
from propagate.ops.regrid.mesh import Patch, patches_under, positions_at
from propagate.ops.regrid.positions import along_axis, clipped, turns_of
from propagate.ops.regrid.request import Gatherer, Request, nodata_outside
from propagate.raster.indexing import Picks, as_picks, as_positions
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import I32, Node, argument, constant
from propagate_kernels.interpolation import Cell, bilinear, whole_number

_OUTSIDE = -9.0
"""Stands for any position that is not in the source, and is in no window."""


class _Span(NamedTuple):
    """Positions along one axis of the source, and a window that has them and their neighbours."""

    positions: Node
    window: range
    cycle: int = 0
    """If not 0, the window goes on round the globe."""

    @property
    def picks(self) -> Picks:
        if not self.cycle:
            return self.window
        return as_picks((as_positions(self.window) % self.cycle).tolist())

    def cell(self) -> Cell:
        return Cell.at(self.positions, NUDGE, self.window.start, len(self.window), self.cycle)


def gathered(request: Request, interpolates: bool) -> Node:
    """The source's pixel at each of the target's centres, or else the bilinear mean of four."""
    down, across = _spans(request)
    if not (down.window and across.window):
        return request.nodata()
    row, column = down.cell(), across.cell()
    taps = [(row.own, column.own)]
    if interpolates:
        taps += [(row.own, column.neighbour), (row.neighbour, column.own)]
        taps += [(row.neighbour, column.neighbour)]
    is_inside = row.is_inside & column.is_inside
    if len(down.window) * len(across.window) <= request.most_pixels:
        block = request.read(down.picks, across.picks)
        source = Gatherer(block, request.dtype, request.on_kernel_axes)
        width = whole_number(len(across.window))
        own, *neighbours = (source.at(one * width + other) for one, other in taps)
    else:
        own, *neighbours = _picked_on_host(request, down.picks, across.picks, taps, is_inside)
    own = nodata_outside(own, is_inside)
    return bilinear(own, neighbours, row.share, column.share) if interpolates else own


def _spans(request: Request) -> tuple[_Span, _Span]:
    """Where the request's pixels lie along the source's rows, and along its columns."""
    geometry = request.geometry
    rows, columns = as_positions(request.rows), as_positions(request.columns)
    if geometry.is_separable:
        down = along_axis(geometry, 0, rows + 0.5)[:, None]
        return _listed(request, down, along_axis(geometry, 1, columns + 0.5)[None, :])
    patch, *others = patches_under(geometry, rows, columns)
    if not others and patch.is_outside:
        return _listed(request, np.full((1, 1), np.nan), np.full((1, 1), np.nan))
    if not others and patch.coefficients is not None:
        spans = _of_patch(request, patch, rows, columns)
        if spans is not None:
            return spans
    return _listed(request, *positions_at(geometry, rows, columns))


def _of_patch(
    request: Request, patch: Patch, rows: Array, columns: Array
) -> tuple[_Span, _Span] | None:
    """Spans whose positions the kernel works out. None if they lie in two turns of the globe."""
    geometry = request.geometry
    down, across = (np.arange(one.min(), one.max() + 1) for one in (rows, columns))
    sides = (
        patch.roughly(down[[0, -1], None], across),
        patch.roughly(down[:, None], across[[0, -1]]),
    )
    # A smooth map has its extremes on the outline.
    (top, bottom), (left, right) = (
        (min(one.min() for one in pair) - 2, max(one.max() for one in pair) + 2)
        for pair in zip(*sides, strict=True)
    )
    turns = np.unique(turns_of(geometry, np.array([left, right])))
    if len(turns) > 1 or max(map(abs, (top, bottom, left, right))) > 2**30:
        return None
    row, column = patch.traced(*map(request.on_kernel_axes, (rows[:, None], columns[None, :])))
    width = math.ceil(geometry.extent[1])
    column = column - argument(turns.reshape(()))
    return (
        _Span(row, clipped(top, bottom, geometry.source.height)),
        _Span(column, clipped(left - turns[0], right - turns[0], width)),
    )


def _listed(request: Request, rows: Array, columns: Array) -> tuple[_Span, _Span]:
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
    down = _Span(request.argument(rows), _around(rows, has_row, height))
    across = _Span(request.argument(columns), _around(columns, has_column, width))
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
    widest = int(np.diff(used, append=used[0] + cycle).argmax())
    if widest == len(used) - 1:
        return range(used[0] - 1, used[-1] + 3)
    return range(used[widest + 1] - 1, used[widest] + cycle + 3)


def _picked_on_host(
    request: Request,
    rows: Picks,
    columns: Picks,
    taps: Sequence[tuple[Node, Node]],
    is_inside: Node,
) -> list[Node]:
    """Each tap's values, where the window is too large to hold and only their codes are read."""
    shape = request.on_kernel_axes(np.empty((len(request.rows), len(request.columns)), bool)).shape
    nodes = [constant(0, I32).replace(is_inside, 1), *(index for tap in taps for index in tap)]
    inside, *indices = evaluate(nodes, shape, "cpu").arrays
    wanted = inside > 0
    if not wanted.any():
        return [request.nodata() for _ in taps]
    down, across = (
        as_positions(picks)[np.concatenate([one[wanted] for one in along])]
        for picks, along in ((rows, indices[0::2]), (columns, indices[1::2]))
    )
    block = read_points(request.read, down, across, request.piece)
    source = Gatherer(block, request.dtype, request.on_kernel_axes)
    place = argument(np.cumsum(wanted, dtype=np.int32).reshape(shape) - np.int32(1))
    count = int(wanted.sum())
    return [source.at(place + whole_number(tap * count)) for tap in range(len(taps))]
