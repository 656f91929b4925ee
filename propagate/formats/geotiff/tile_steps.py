"""Inflate and deflate a TIFF's tiles as compiled steps, which call ISA-L without Python.

They work in buffers that stay in the cache. They only count the tiles that they cannot read;
`tiles.py` then reads those again, and names the fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from propagate.formats.geotiff.deflating import CFunctions, c_functions
from propagate.numerics.arrays import Array
from propagate_kernels.cpu import predictors
from propagate_kernels.cpu.compiler import BoundKernel
from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops

_HEADER, _CHECKSUM = 2, 4
"""The bytes that zlib puts before and after a stream."""
_STATE_WORDS = 2**14
"""Room for ISA-L's `inflate_state` or `isal_zstream`, each under 90 kB, in words of 8 bytes."""
# Both begin with a buffer, its available and total bytes in one word, and another buffer. The first
# is the output when inflating, and the input when deflating.
_FIRST_BUFFER, _ITS_COUNTS, _SECOND_BUFFER = range(3)
# Further words of `inflate_state`, and then of `isal_zstream`.
_AVAILABLE_IN = 4
_ROOM_AND_TOTAL_OUT, _, _LEVEL, _LEVEL_BUFFER, _FLAGS = range(3, 8)
_WHOLE_ZLIB_STREAM = 1 | 3 << 32
_LEVEL_BYTES = 2**19 + 2**15
_JOB, _DESCRIPTOR, _FAILURES = _STATE_WORDS - 9, _STATE_WORDS - 2, _STATE_WORDS - 1
"""Our own words at the state's end. The seven from `_JOB` on are the predictor's arguments."""
_LOW_HALF = 2**32 - 1


class Inflating:
    """Steps that fill `out` with whole tiles. `at` holds the row and column of its first pixel."""

    def __init__(self, layout: Any, band: int, at: Array, out: Array) -> None:
        (height, width), size = layout.tile, layout.dtype.itemsize
        unit = size if layout.has_differences else 1
        is_plain = not (layout.has_differences or layout.has_byte_planes)
        self._predictor = (
            predictors.copying() if is_plain else predictors.undoing_differences(unit, width, 1)
        )
        self._state = np.zeros(_STATE_WORDS, "i8")  # zeros ask for DEFLATE with no header
        # A tile as it is inflated, and then as it is stored, which may be up to twice as long.
        scratch = np.empty(3 * layout.tile_bytes, "u1")
        summed = (np.empty_like(out) if layout.has_byte_planes else out).view("u1")
        spans, tile = layout.spans[:, band - 1], (height, width, width * size, width * size // unit)
        undo = self._predictor.address
        self.steps = [
            _read.step(c_functions(), spans, at, *tile, scratch, self._state, undo, summed)
        ]
        if layout.has_byte_planes:
            self.steps.append(predictors.joining_byte_planes(summed, out.reshape(-1, width)))

    @contextmanager
    def of_file(self, path: str) -> Iterator[None]:
        with open(path, "rb", buffering=0) as file:
            self._state[_DESCRIPTOR:] = file.fileno(), 0
            yield

    @property
    def has_failed(self) -> bool:
        return bool(self._state[_FAILURES])


@compiled_loops
def _read(
    code: Code,
    c: CFunctions,
    spans: Buffer,
    at: Buffer,
    height: Number,
    width: Number,
    row_bytes: Number,
    units: Number,
    scratch: Buffer,
    state: Buffer,
    predictor: Number,
    out: Buffer,
) -> None:
    """Read and inflate each tile, and undo its predictor.

    `units` are the samples that the predictor counts in a row.
    """
    size, top, left = height * row_bytes, at[0] // height, at[1] // width
    for row in code.range(0, code.min(out.shape[0] // height, spans.shape[1] - top)):
        for column in code.range(0, code.min(out.shape[1] // row_bytes, spans.shape[2] - left)):
            offset, length = (spans[k, top + row, left + column] for k in range(2))
            state[_FAILURES] += 1
            with code.when((length > _HEADER + _CHECKSUM) & (length <= 2 * size)):
                came = code.call(c.pread, state[_DESCRIPTOR], scratch.address(size), length, offset)
                is_sound = came.equals(length) & _inflate(code, c, scratch, size, length, state)
                state[_FAILURES] -= code.where(is_sound, 1, 0)
            target = out.address((row * height, column * row_bytes)), out.shape[1]
            job = code.number(1), height, units, scratch.address(0), row_bytes, *target
            for k, word in enumerate(job):
                state[_JOB + k] = word
            code.call(predictor, state.address(_JOB))


def _inflate(
    code: Code, c: CFunctions, scratch: Buffer, size: Number, length: Number, state: Buffer
) -> Number:
    """Inflate the zlib stream at `scratch[size:]` into `scratch[:size]`. True if it was sound."""
    header = scratch[size] << 8 | scratch[size + 1]
    is_zlib = (header & 0x8F20).equals(0x0800) & (header // 31 * 31).equals(header)
    state[_FIRST_BUFFER], state[_ITS_COUNTS] = scratch.address(0), size
    state[_SECOND_BUFFER], state[_AVAILABLE_IN] = scratch.address(size + _HEADER), length - _HEADER
    status = code.call(c.inflate, state.address(0))
    mismatch = code.call(c.adler32, 1, scratch.address(0), size)
    for k in range(_CHECKSUM):
        mismatch ^= scratch[size + length - 1 - k] << 8 * k
    is_full = state[_ITS_COUNTS].equals(size << 32)
    return is_zlib & is_full & ((status | mismatch) & _LOW_HALF).equals(0)


def deflating(predicted: Array, room: int, ends: Array, number: Array) -> BoundKernel:
    """A step that compresses a tile to the address `ends[number[0]]`, and sets the next.

    It does nothing if that next address is set already, as by our own encoder.
    """
    state, tables = np.empty(_STATE_WORDS, "i8"), np.empty(_LEVEL_BYTES, "u1")
    return _deflate.step(c_functions(), predicted.view("u1"), room, ends, number, state, tables)


@compiled_loops
def _deflate(
    code: Code,
    c: CFunctions,
    predicted: Buffer,
    room: Number,
    ends: Buffer,
    number: Buffer,
    state: Buffer,
    tables: Buffer,
) -> None:
    start = ends[number[0]]
    with code.when(ends[number[0] + 1] <= start):
        code.call(c.begin_deflate, state.address(0))
        state[_FIRST_BUFFER] = predicted.address((0, 0))
        state[_ITS_COUNTS] = predicted.shape[0] * predicted.shape[1]
        state[_SECOND_BUFFER], state[_ROOM_AND_TOTAL_OUT] = start, room
        state[_LEVEL], state[_LEVEL_BUFFER] = 1 | _LEVEL_BYTES << 32, tables.address(0)
        state[_FLAGS] = _WHOLE_ZLIB_STREAM
        is_done = (code.call(c.deflate, state.address(0)) & _LOW_HALF).equals(0)
        ends[number[0] + 1] = start + code.where(is_done, state[_ROOM_AND_TOTAL_OUT] >> 32, 0)
