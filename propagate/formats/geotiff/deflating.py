"""Compress a TIFF's predicted tiles: by our own quick encoder where it does as well as ISA-L."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib

from propagate.numerics.arrays import Array

_SLABS, _SLAB_ROWS = 4, 10
"""The sample of some tiles. Rows that follow each other show ISA-L what an enlarged raster repeats."""
_MOST_LOSS = 1.025
_LEAST_SIZE = 0.4
"""As a share of the raw one. ISA-L is quick on what shrinks more, and a sample misjudges it."""
_ROWS_FOR_ONE = 17
"""A tile's code is made from one row in so many."""


def deflated(content: Array, level: int = 1) -> bytes:
    return igzip_lib.compress(content.data, level, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


def quickly_deflated(tiles: Array) -> list[Any]:
    """The streams of a few square tiles of float32, or None for those that are left to ISA-L."""
    from propagate_kernels.cpu.deflate import huffman_blocks

    content = tiles.view("u1")
    sample = content.reshape(-1, content.shape[-1]).take(_sampled_rows(*tiles.shape[:2]), axis=0)
    general, (ours,) = len(deflated(sample)), huffman_blocks(sample[None], 1)
    if ours is None or general < _LEAST_SIZE * sample.size or len(ours) > _MOST_LOSS * general:
        return [None] * len(tiles)
    streams = huffman_blocks(content, _ROWS_FOR_ONE)
    for stream, tile in zip(streams, content, strict=True):
        if stream is not None:
            stream.data[-4:] = isal_zlib.adler32(tile).to_bytes(4)
    return streams


@functools.cache
def _sampled_rows(count: int, side: int) -> Array:
    """Among the rows of all the tiles. Each slab is from another tile, and another part of it."""
    slabs = np.arange(_SLABS)
    starts = slabs * count // _SLABS * side + slabs * side // _SLABS
    return np.add.outer(starts, np.arange(min(_SLAB_ROWS, side // _SLABS))).ravel()
