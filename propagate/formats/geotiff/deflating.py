"""Compress a TIFF's predicted tiles: by our own quick encoder where it does as well as ISA-L."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from isal import igzip_lib, isal_zlib

from propagate.numerics.arrays import Array
from propagate_kernels.cpu.compiler import BoundKernel
from propagate_kernels.cpu.predictors import Predictor

_FEWEST_SLABS, _SLAB_ROWS = 4, 10
"""A sample of tiles. Rows that follow each other show ISA-L what an enlarged raster repeats."""
_MOST_LOSS = 1.025
"""Our encoder is used if its sample is at most this many times the size of ISA-L's."""
_LEAST_SIZE = 0.4
"""What shrinks below this share is left to ISA-L, which is quick on it. A sample misjudges it."""
_ROW_STEP = 17
"""A tile's Huffman code is made from one row in this many."""


def deflated(content: Array, level: int = 1) -> bytes:
    return igzip_lib.compress(content.data, level, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


class CFunctions(NamedTuple):
    """The addresses of ISA-L's functions and `pread`, for compiled loops over many tiles."""

    pread: int
    inflate: int
    adler32: int
    begin_deflate: int
    deflate: int


@functools.cache
def c_functions() -> CFunctions | None:
    """None where ISA-L's library does not export its functions, as on Windows."""
    library = ctypes.CDLL(igzip_lib.__file__)
    deflate = "isal_deflate_stateless"
    names = "pread", "isal_inflate_stateless", "isal_adler32", f"{deflate}_init", deflate
    if not all(hasattr(library, name) for name in names):
        return None
    return CFunctions(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names))


def _adler32(start: int, address: int, size: int) -> int:
    return isal_zlib.adler32((ctypes.c_char * size).from_address(address), start)


_CHECKSUM = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_uint64)
_adler32_through_python = _CHECKSUM(_adler32)


def adler32_address() -> int:
    if functions := c_functions():
        return functions.adler32
    return ctypes.cast(_adler32_through_python, ctypes.c_void_p).value or 0


def suits_huffman(tiles: Sequence[Array], predictor: Predictor) -> bool:
    """Whether a sample of these square tiles of float32 comes out about as small as by ISA-L."""
    # Each slab is from another tile, and from another part of it.
    count, side = max(_FEWEST_SLABS, len(tiles)), len(tiles[0])
    slabs = [tiles[k % len(tiles)][k * side // count :][:_SLAB_ROWS] for k in range(count)]
    sample = np.concatenate(slabs)
    predictor([sample], [predicted := np.empty_like(sample)])
    if (by_isal := len(deflated(predicted))) < _LEAST_SIZE * sample.nbytes:
        return False
    (ours,) = huffman_tiles([sample], predictor, 1)
    return ours is not None and len(ours) <= _MOST_LOSS * by_isal


def huffman_tiles(
    tiles: Sequence[Array], predictor: Predictor, step: int = _ROW_STEP
) -> list[Array | None]:
    """Compress tiles with our own encoder. None stands for a tile that is left to ISA-L."""
    from propagate_kernels.cpu.deflate import huffman_streams

    return huffman_streams(tiles, predictor, adler32_address(), step)


def huffman_step(predicted: Array, ends: Array, number: Array) -> BoundKernel:
    """Our own encoder as a compiled step, with the arguments of `tile_steps.deflating`."""
    from propagate_kernels.cpu.deflate import huffman_step

    return huffman_step(predicted, adler32_address(), _ROW_STEP, ends, number)
