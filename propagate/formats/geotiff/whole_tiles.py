"""Read a window of a large TIFF's whole tiles in one call, which leaves Python to other threads.

Each tile is read, inflated and checked in buffers that stay in the cache. If any is not just as it
should be, there is no answer here, and `tiles.py` finds out what is wrong.
"""

from __future__ import annotations

import numpy as np

from propagate.formats.geotiff.deflating import CFunctions, c_functions
from propagate.numerics.arrays import Array, DType
from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops
from propagate_kernels.cpu.predictors import Predictor

_HEADER, _CHECKSUM = 2, 4
"""The bytes that zlib puts before and after a stream."""
_STATE_WORDS = 2**14
"""Room for ISA-L's `inflate_state` of 87 kB. As zeros, it asks for DEFLATE with no header."""
_NEXT_OUT, _ROOM_AND_TOTAL_OUT, _NEXT_IN, _, _AVAILABLE_IN = range(5)
_JOB, _FAILURES = _STATE_WORDS - 8, _STATE_WORDS - 1
"""Its last words hold the predictor's table, and a count."""
_LOW_HALF = 2**32 - 1


def read_whole_tiles(
    path: str, spans: Array, tile: tuple[int, int], dtype: DType, predictor: Predictor, units: int
) -> Array | None:
    """`spans` has offsets and then lengths, each by band, row and column of tiles.

    `units` are the samples that the predictor counts in a tile's row.
    """
    (height, width), (_, bands, down, across) = tile, spans.shape
    if (functions := c_functions()) is None:
        return None
    out = np.empty((bands, down * height, across * width), dtype)
    size = height * width * dtype.itemsize
    # A tile as it is inflated, and then as it is stored, which may be up to twice as long.
    scratch, state = np.empty(3 * size, "u1"), np.zeros(_STATE_WORDS, "i8")
    with open(path, "rb", buffering=0) as file:
        _read(
            functions,
            file.fileno(),
            spans,
            scratch,
            state,
            predictor.address,
            units,
            out.view("u1"),
        )
    return None if state[_FAILURES] else out


@compiled_loops
def _read(
    code: Code,
    c: CFunctions,
    descriptor: Number,
    spans: Buffer,
    scratch: Buffer,
    state: Buffer,
    predictor: Number,
    units: Number,
    out: Buffer,
) -> None:
    _, bands, down, across = spans.shape
    height, row_bytes = out.shape[1] // down, out.shape[2] // across
    size, inflated = height * row_bytes, scratch.address(0)
    for band in code.range(0, bands):
        for row in code.range(0, down):
            for column in code.range(0, across):
                offset, length = (spans[k, band, row, column] for k in range(2))
                state[_FAILURES] += 1
                with code.when((length > _HEADER + _CHECKSUM) & (length <= 2 * size)):
                    came = code.call(c.pread, descriptor, scratch.address(size), length, offset)
                    is_sound = came.equals(length) & _inflate(code, c, scratch, size, length, state)
                    state[_FAILURES] -= code.where(is_sound, 1, 0)
                target = out.address((band, row * height, column * row_bytes)), out.shape[2]
                job = code.number(1), height, units, inflated, row_bytes, *target
                for k, word in enumerate(job):
                    state[_JOB + k] = word
                code.call(predictor, state.address(_JOB))


def _inflate(
    code: Code, c: CFunctions, scratch: Buffer, size: Number, length: Number, state: Buffer
) -> Number:
    """Whether the bytes from `size` on are a zlib stream that gives just so many before them."""
    header = scratch[size] << 8 | scratch[size + 1]
    is_zlib = (header & 0x8F20).equals(0x0800) & (header // 31 * 31).equals(header)
    state[_NEXT_OUT], state[_ROOM_AND_TOTAL_OUT] = scratch.address(0), size
    state[_NEXT_IN], state[_AVAILABLE_IN] = scratch.address(size + _HEADER), length - _HEADER
    status = code.call(c.inflate, state.address(0))
    mismatch = code.call(c.adler32, 1, scratch.address(0), size)
    for k in range(_CHECKSUM):
        mismatch ^= scratch[size + length - 1 - k] << 8 * k
    is_full = state[_ROOM_AND_TOTAL_OUT].equals(size << 32)
    return is_zlib & is_full & ((status | mismatch) & _LOW_HALF).equals(0)
