"""Read a plain TIFF's tiles or strips without GDAL, which inflates them more slowly.

Only the simplest layouts are understood. For any other, and for a window with a sparse tile,
`read` returns None and GDAL does the work.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from isal import isal_zlib

from propagate.rasters.encoding import Array, DType
from propagate_kernels.cpu import predictors

_NONE, _DEFLATE = (1,), (8, 32946)
_GREY_RGB_OR_PALETTE = (1, 2, 3)
_LARGEST_BLOCK = 2**26


@dataclass(frozen=True)
class _Layout:
    dtype: DType
    height: int
    width: int
    block: tuple[int, int]
    samples: int
    """Bands that are interleaved within a block."""
    tiled: bool
    deflated: bool
    predictor: int
    offsets: Array
    counts: Array
    """Both by plane, block row and block column."""


@functools.lru_cache(maxsize=32)
def _layout(path: str, token: str) -> _Layout | None:
    import tifffile

    try:
        with tifffile.TiffFile(path, is_shaped=False, is_ome=False) as file:
            page, order = file.pages.first, file.byteorder
            block = (page.tilelength, page.tilewidth) if page.is_tiled else None
            block = block or (min(page.rowsperstrip, page.imagelength), page.imagewidth)
            samples = page.samplesperpixel if page.planarconfig == 1 else 1
            dtype = page.dtype
            if not (
                order == "<"
                and sys.byteorder == "little"
                and dtype is not None
                and dtype.str[1:] in ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8")
                and page.bitspersample == 8 * dtype.itemsize
                and page.compression in _NONE + _DEFLATE
                and page.photometric in _GREY_RGB_OR_PALETTE
                and page.predictor in ((1,) if page.compression in _NONE else (1, 2, 3))
                and (page.predictor != 3 or (dtype.kind == "f" and samples == 1))
                and page.fillorder == page.imagedepth == 1
                and 0 < block[0] * block[1] * samples * dtype.itemsize <= _LARGEST_BLOCK
            ):
                return None
            down, across = -(-page.imagelength // block[0]), -(-page.imagewidth // block[1])
            shape = page.samplesperpixel // samples, down, across
            return _Layout(
                dtype,
                page.imagelength,
                page.imagewidth,
                block,
                samples,
                page.is_tiled,
                page.compression in _DEFLATE,
                int(page.predictor),
                np.array(page.dataoffsets, np.int64).reshape(shape),
                np.array(page.databytecounts, np.int64).reshape(shape),
            )
    except Exception:  # whatever tifffile makes of an odd header, GDAL has the last word on it
        return None


def read(path: str, token: str, bands: Sequence[int], rows: slice, columns: slice) -> Array | None:
    """A window of some bands. `token` stands for one opening of the file."""
    if (layout := _layout(path, token)) is None:
        return None
    height, width = layout.block
    down = range(rows.start // height, -(-rows.stop // height))
    across = range(columns.start // width, -(-columns.stop // width))
    indices = [band - 1 for band in bands]
    planes = indices if layout.samples == 1 else [0]
    if not layout.counts[planes, down.start : down.stop, across.start : across.stop].all():
        return None
    if layout.samples > 1 and indices != list(range(indices[0], indices[-1] + 1)):
        return None

    out = np.empty((len(bands), rows.stop - rows.start, columns.stop - columns.start), layout.dtype)
    with open(path, "rb", buffering=0) as file:
        for (k, plane), row, column in itertools.product(enumerate(planes), down, across):
            file.seek(int(layout.offsets[plane, row, column]))
            stored = file.read(min(int(layout.counts[plane, row, column]), 2 * _LARGEST_BLOCK))
            block = _decode(layout, stored, row, f"block {column}, {row} of band {plane + 1}")
            target_rows, block_rows = _overlap(rows, row * height, height)
            target_columns, block_columns = _overlap(columns, column * width, width)
            block = block[block_rows, block_columns]
            if layout.samples == 1:
                out[k, target_rows, target_columns] = block[..., 0]
            else:
                chosen = block[..., indices[0] : indices[-1] + 1]
                out[:, target_rows, target_columns] = np.moveaxis(chosen, -1, 0)
    return out


def _overlap(wanted: slice, start: int, length: int) -> tuple[slice, slice]:
    first, last = max(wanted.start, start), min(wanted.stop, start + length)
    return slice(first - wanted.start, last - wanted.start), slice(first - start, last - start)


def _decode(layout: _Layout, stored: bytes, row: int, where: str) -> Array:
    """One block, as rows, columns and samples."""
    height, width = layout.block
    row_bytes = width * layout.samples * layout.dtype.itemsize
    if layout.deflated:
        inflater = isal_zlib.decompressobj()
        try:
            stored = inflater.decompress(stored, height * row_bytes + 1)
        except isal_zlib.error as error:  # type: ignore[misc]
            raise OSError(f"{where} is corrupt ({error})") from None
        if not inflater.eof:
            raise OSError(f"{where} does not end where it should")
    rows = min(height, layout.height - row * height)
    if len(stored) < rows * row_bytes:
        raise OSError(f"{where} is short")
    count = rows * width * layout.samples
    block = np.frombuffer(stored, layout.dtype, count).reshape(rows, width, layout.samples)
    return block if layout.predictor == 1 else predictors.undo(block, layout.predictor)
