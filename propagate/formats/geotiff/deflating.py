"""Compress a TIFF's predicted tiles: by our own quick encoder where it does as well as ISA-L."""

from __future__ import annotations

from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib

from propagate.numerics.arrays import Array

_SLABS, _SLAB_ROWS = 4, 10
"""A tile's sample. Rows that follow each other show ISA-L what an enlarged raster repeats."""
_MOST_LOSS = 1.025
_LEAST_SIZE = 0.4
"""As a share of the raw one. ISA-L is quick on what shrinks more, and a sample misjudges it."""


def deflated(content: Array, level: int = 1) -> bytes:
    return igzip_lib.compress(content.data, level, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


def quickly_deflated(tiles: Array) -> list[Any]:
    """The stream of each square tile of float32, or None where ISA-L's would be much smaller."""
    from propagate_kernels.cpu.deflate import huffman_blocks

    count, side, _ = tiles.shape
    content = tiles.view("u1")
    samples = content.reshape(count, _SLABS, side // _SLABS, -1)[:, :, :_SLAB_ROWS]
    samples = np.ascontiguousarray(samples).reshape(count, -1, 4 * side)
    least = _LEAST_SIZE * samples[0].size
    budgets = [int(size * _MOST_LOSS) * (size > least) for size in map(len, map(deflated, samples))]
    if not any(budgets):
        return [None] * count
    streams = huffman_blocks(content, samples, np.array(budgets))
    for stream, tile in zip(streams, content, strict=True):
        if stream is not None:
            stream[-4:].view(">u4")[0] = isal_zlib.adler32(tile)
    return streams
