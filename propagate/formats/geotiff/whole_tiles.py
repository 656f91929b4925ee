"""Read a window of a large TIFF's whole tiles in one call, which leaves Python to other threads.

Each tile is read, inflated and checked in buffers that stay in the cache. If any is not just as it
should be, there is no answer here, and `tiles.py` finds out what is wrong.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from propagate.formats.geotiff.deflating import CFunctions, c_functions
from propagate.numerics.arrays import Array, DType
from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops
from propagate_kernels.cpu.predictors import Predictor

_HEADER, _CHECKSUM = 2, 4
"""The bytes that zlib puts before and after a stream."""
_STATE_WORDS = 2**15
"""Three times the size of ISA-L's `inflate_state`, which begins with these fields."""
_NEXT_OUT, _ROOM_AND_TOTAL_OUT, _NEXT_IN, _, _AVAILABLE_IN = range(5)
_LOW_HALF = 2**32 - 1


class _Scratch(NamedTuple):
    stored: Array
    inflated: Array
    state: Array
    """All zeros ask for DEFLATE with no header."""
    job: Array
    failures: Array


def read_whole_tiles(
    path: str, spans: Array, tile: tuple[int, int], dtype: DType, predictor: Predictor, units: int
) -> Array | None:
    """`spans` has offsets and then lengths, each by band, row and column of tiles.

    `units` are the samples that the predictor counts in a tile's row.
    """
    (height, width), (_, bands, down, across) = tile, spans.shape
    tile_bytes, longest = height * width * dtype.itemsize, int(spans[1].max())
    if (functions := c_functions()) is None or longest > 2 * tile_bytes:
        return None
    out = np.empty((bands, down * height, across * width), dtype)
    scratch = _Scratch(
        np.empty(longest + 8, "u1"),
        np.empty((height, tile_bytes // height), "u1"),
        np.zeros(_STATE_WORDS, "i8"),
        np.empty(7, "i8"),
        np.zeros(1, "i8"),
    )
    with open(path, "rb", buffering=0) as file:
        _read(functions, file.fileno(), spans, scratch, predictor.address, units, out.view("u1"))
    return None if scratch.failures[0] else out


@compiled_loops
def _read(
    code: Code,
    c: CFunctions,
    descriptor: Number,
    spans: Buffer,
    scratch: Any,
    predictor: Number,
    units: Number,
    out: Buffer,
) -> None:
    stored, inflated, state, job, failures = scratch
    height, row_bytes = inflated.shape
    size = height * row_bytes
    for band in code.range(0, spans.shape[1]):
        for row in code.range(0, spans.shape[2]):
            for column in code.range(0, spans.shape[3]):
                offset, length = (spans[k, band, row, column] for k in range(2))
                came = code.call(c.pread, descriptor, stored.address(0), length, offset)
                header = stored[0] << 8 | stored[1]
                is_zlib = (header & 0x8F20).equals(0x0800) & (header // 31 * 31).equals(header)
                failures[0] += 1
                with code.when(came.equals(length) & (length > _HEADER + _CHECKSUM) & is_zlib):
                    state[_NEXT_OUT], state[_ROOM_AND_TOTAL_OUT] = inflated.address((0, 0)), size
                    state[_NEXT_IN] = stored.address(_HEADER)
                    state[_AVAILABLE_IN] = length - _HEADER
                    status = code.call(c.inflate, state.address(0)) & _LOW_HALF
                    checksum = code.call(c.adler32, 1, inflated.address((0, 0)), size) & _LOW_HALF
                    for k in range(_CHECKSUM):
                        checksum ^= stored[length - 1 - k] << 8 * k
                    is_full = state[_ROOM_AND_TOTAL_OUT].equals(size << 32)
                    failures[0] -= code.where((status | checksum).equals(0) & is_full, 1, 0)
                target = out.address((band, row * height, column * row_bytes)), out.shape[2]
                words = 1, height, units, inflated.address((0, 0)), row_bytes, *target
                for k, word in enumerate(words):
                    job[k] = word
                code.call(predictor, job.address(0))
