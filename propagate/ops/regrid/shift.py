"""Between grids on one lattice, only the window moves."""

from __future__ import annotations

import numpy as np

from propagate.numerics.encoding import Block
from propagate.ops.regrid.positions import along_axis, turns_of
from propagate.ops.regrid.request import Request, nodata_outside
from propagate.raster.indexing import as_outer_index, as_picks, as_positions
from propagate_kernels.graph import Node


def shifted(request: Request) -> Node:
    geometry = request.geometry
    rows = along_axis(geometry, 0, as_positions(request.rows) + 0.5)
    columns = along_axis(geometry, 1, as_positions(request.columns) + 0.5)
    columns = columns - turns_of(geometry, columns)
    has_row, has_column = (
        (one > 0) & (one < size) for one, size in zip((rows, columns), geometry.extent, strict=True)
    )
    if not (has_row.any() and has_column.any()):
        return request.nodata()
    block = request.read(
        as_picks(rows[has_row].astype(int).tolist()),
        as_picks(columns[has_column].astype(int).tolist()),
    )
    if has_row.all() and has_column.all():
        return request.decoded(block)

    covered = as_outer_index(np.flatnonzero(has_row), np.flatnonzero(has_column))
    codes = np.zeros((*block.codes.shape[:-2], len(rows), len(columns)), block.codes.dtype)
    codes[covered] = block.codes
    mask = None
    if block.mask is not None:
        mask = np.zeros(codes.shape, bool)
        mask[covered] = block.mask
    is_inside = request.flags(has_row[:, None]) & request.flags(has_column[None, :])
    return nodata_outside(request.decoded(Block(codes, mask, block.encoding)), is_inside)
