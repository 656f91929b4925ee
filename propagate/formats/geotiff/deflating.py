"""Compress a TIFF's predicted tiles: by our own quick encoder where it does as well as ISA-L."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from isal import igzip_lib

from propagate.numerics.arrays import Array
from propagate_kernels.cpu.predictors import Predictor

_FEWEST_SLABS, _SLAB_ROWS = 4, 10
"""A sample of tiles. Rows that follow each other show ISA-L what an enlarged raster repeats."""
_MOST_LOSS = 1.025
_LEAST_SIZE = 0.4
"""As a share of the raw one. ISA-L is quick on what shrinks more, and a sample misjudges it."""
_ROWS_FOR_ONE = 17
"""A tile's code is made from one row in so many."""


def deflated(content: Array, level: int = 1) -> bytes:
    return igzip_lib.compress(content.data, level, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


class CFunctions(NamedTuple):
    """Their addresses, for compiled loops that go through many tiles without Python."""

    pread: int
    inflate: int
    adler32: int


@functools.cache
def c_functions() -> CFunctions | None:
    """None where ISA-L's are hidden, as on Windows."""
    library = ctypes.CDLL(igzip_lib.__file__)
    try:
        functions = library.pread, library.isal_inflate_stateless, library.isal_adler32
    except AttributeError:
        return None
    return CFunctions(
        *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    )


def quickly_deflated(tiles: Sequence[Array], predictor: Predictor) -> Sequence[Array | None]:
    """The streams of square tiles of float32, or None for those that are left to ISA-L."""
    from propagate_kernels.cpu.deflate import huffman_streams

    if (functions := c_functions()) is None:
        return [None] * len(tiles)
    # Each slab is from another tile, and from another part of it.
    count, side = max(_FEWEST_SLABS, len(tiles)), len(tiles[0])
    slabs = [tiles[k % len(tiles)][k * side // count :][:_SLAB_ROWS] for k in range(count)]
    sample = np.concatenate(slabs)
    predictor([sample], [predicted := np.empty_like(sample)])
    general = len(deflated(predicted))
    (ours,) = huffman_streams([sample], predictor, functions.adler32, 1)
    if ours is None or general < _LEAST_SIZE * sample.nbytes or len(ours) > _MOST_LOSS * general:
        return [None] * len(tiles)
    return huffman_streams(tiles, predictor, functions.adler32, _ROWS_FOR_ONE)
