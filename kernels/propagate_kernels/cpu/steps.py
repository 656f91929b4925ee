"""Take tile after tile through some compiled steps, all in one call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from propagate_kernels.calls import Call
from propagate_kernels.cpu.compiler import BoundKernel
from propagate_kernels.cpu.launch import arguments_of, bind_call
from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops
from propagate_kernels.device import Chooser
from propagate_kernels.graph import Array, argument

_TOP, _LEFT, _NUMBER = range(3)
_ROWS, _COLUMNS, _ADDRESSES = 1, 2, 3
"""Words of a graph kernel's table: the tile's size, and the first of addresses 4 words apart."""


class TileWalk:
    """Goes through the tiles of a window, row by row. `tile` is the buffer for their results."""

    def __init__(self, tile: Array, nodata: float) -> None:
        self.at = np.zeros(3, np.int64)
        """The first row, the first column and the number of the current tile."""
        self.number = self.at[_NUMBER:]
        """A view of that number, which counts the tiles of the window."""
        self._result, self._blank = tile, np.full(tile.shape[1], nodata, tile.dtype)
        self._course = np.zeros(6, np.int64)
        """The start and stop of the window's rows, of its columns, and of the tiles to take."""

    def through(self, steps: Sequence[BoundKernel], cut: Sequence[BoundKernel] = ()) -> BoundKernel:
        """A walk that runs the steps on each tile.

        Those in `cut` are graphs' kernels, and skip what lies past the window, which is nodata.
        """
        calls = np.array([(step.kernel.address, step.address, step in cut) for step in steps])
        tile, blank = self._result.view("u1"), self._blank.view("u1")
        walk = _walk.step(self._course, calls, self.at, tile, blank, len(cut))
        walk.keeps = walk.keeps, steps
        return walk

    def take(self, window: Sequence[slice], numbers: range, through: BoundKernel) -> None:
        rows, columns = window
        self._course[:4] = rows.start, rows.stop, columns.start, columns.stop
        self._course[4:] = numbers.start, numbers.stop
        through.run()

    def kernel(
        self, call: Call, shape: tuple[int, ...], tiles: Sequence[Array], chooser: Chooser | None
    ) -> list[BoundKernel]:
        """Steps that fill the tile from a call, of which the last is the kernel itself.

        Its arrays broadcast to the window's `shape`, except for those that lie in the `tiles`.
        """
        arguments, moving = arguments_of(call), []
        for place, array in enumerate(arguments):
            is_raster = array.ndim and array.size > 1
            if is_raster and not any(np.may_share_memory(array, tile) for tile in tiles):
                strides = np.broadcast_to(array, shape).strides
                arguments[place] = as_strided(array, self._result.shape, strides)
                moving.append((_ADDRESSES + 4 * place, array.ctypes.data, *strides))
        on_tile = call._replace(arguments=list(map(argument, arguments)))
        step = bind_call(on_tile, [self._result], self._result.shape, chooser)
        if not moving:
            return [step]
        return [_move.step(self._course, self.at, step.address, np.array(moving)), step]

    def keeping(self, rows: Array, tile: Array, kept: Array) -> BoundKernel:
        """A step that copies those of the raster's `rows` that a tile has, each into `kept`."""
        return _keep.step(self._course, self.at, rows, tile.view("i8"), kept.view("i8"))


@compiled_loops
def _walk(
    code: Code,
    course: Buffer,
    calls: Buffer,
    at: Buffer,
    tile: Buffer,
    blank: Buffer,
    cut_steps: Number,
) -> None:
    side = tile.shape[0]
    across = (course[3] - course[2] + side - 1) // side
    for number in code.range(course[4], course[5]):
        row = number // across
        at[_TOP], at[_LEFT] = course[0] + row * side, course[2] + (number - row * across) * side
        at[_NUMBER] = number
        rows, columns = code.min(course[1] - at[_TOP], side), code.min(course[3] - at[_LEFT], side)
        with code.when((code.min(rows, columns) < side) & (cut_steps > 0)):
            for line in code.range(0, side):
                for byte in code.range(0, tile.shape[1]):
                    tile[line, byte] = blank[byte]
        for step in code.range(0, calls.shape[0]):
            with code.when(calls[step, 2] > 0):
                code.store(calls[step, 1] + 8 * _ROWS, rows)
                code.store(calls[step, 1] + 8 * _COLUMNS, columns)
            code.call(calls[step, 0], calls[step, 1])


@compiled_loops
def _keep(code: Code, course: Buffer, at: Buffer, rows: Buffer, tile: Buffer, kept: Buffer) -> None:
    side, words = tile.shape
    start = (at[_LEFT] - course[2]) // side * words
    for place in code.range(0, rows.shape[0]):
        row = rows[place] - at[_TOP]
        with code.when((row >= 0) & (row < side)):
            for word in code.range(0, words):
                kept[place, start + word] = tile[row, word]


@compiled_loops
def _move(code: Code, course: Buffer, at: Buffer, table: Number, moving: Buffer) -> None:
    """Point a kernel at the tile's share of each array that spans the window."""
    down, across = at[_TOP] - course[0], at[_LEFT] - course[2]
    for array in code.range(0, moving.shape[0]):
        word, start, row_stride, column_stride = (moving[array, k] for k in range(4))
        code.store(table + 8 * word, start + down * row_stride + across * column_stride)
