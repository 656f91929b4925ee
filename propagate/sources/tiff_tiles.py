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
from typing import BinaryIO

import numpy as np
from isal import igzip_lib

from propagate.raster.array import Array, DType
from propagate.raster.window import ceil_div, overlap
from propagate.sources.handles import partly_used
from propagate_kernels.cpu import predictors

_NONE, _DEFLATE = (1,), (8, 32946)
_GREY_RGB_OR_PALETTE = (1, 2, 3)
_LARGEST_TILE = 2**26
_MOST_SAMPLES = 512
_RUN_BYTES = 2**19


@dataclass(frozen=True)
class _Layout:
    dtype: DType
    height: int
    width: int
    tile: tuple[int, int]
    """Rows and columns. A strip counts as a tile that is as wide as the image."""
    samples: int
    """Bands that are interleaved within a tile."""
    tiled: bool
    deflated: bool
    predictor: int
    offsets: Array
    counts: Array
    """Like the offsets, in bytes, and indexed by plane, row of tiles and column of tiles."""

    @property
    def tile_bytes(self) -> int:
        return self.tile[0] * self.tile[1] * self.samples * self.dtype.itemsize


@functools.lru_cache(maxsize=32)
def _layout(path: str, token: str) -> _Layout | None:
    import tifffile

    try:
        with tifffile.TiffFile(path, is_shaped=False, is_ome=False) as file:
            page, order = file.pages.first, file.byteorder
            tile = (page.tilelength, page.tilewidth) if page.is_tiled else None
            tile = tile or (min(page.rowsperstrip, page.imagelength), page.imagewidth)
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
                and samples <= _MOST_SAMPLES
                and page.fillorder == page.imagedepth == 1
                and 0 < tile[0] * tile[1] * samples * dtype.itemsize <= _LARGEST_TILE
            ):
                return None
            down, across = ceil_div(page.imagelength, tile[0]), ceil_div(page.imagewidth, tile[1])
            shape = page.samplesperpixel // samples, down, across
            return _Layout(
                dtype,
                page.imagelength,
                page.imagewidth,
                tile,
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
    height, width = layout.tile
    down = range(rows.start // height, ceil_div(rows.stop, height))
    across = range(columns.start // width, ceil_div(columns.stop, width))
    indices = [band - 1 for band in bands]
    planes = indices if layout.samples == 1 else [0]
    if not layout.counts[planes, down.start : down.stop, across.start : across.stop].all():
        return None
    if layout.samples > 1 and indices != list(range(indices[0], indices[-1] + 1)):
        return None

    out = np.empty((len(bands), rows.stop - rows.start, columns.stop - columns.start), layout.dtype)
    # Strips are often a single row, so several are decoded together.
    together = 1 if layout.tiled else max(1, _RUN_BYTES // layout.tile_bytes)
    runs = [down[start : start + together] for start in range(0, len(down), together)]
    with open(path, "rb", buffering=0) as file:
        for (k, plane), run, column in itertools.product(enumerate(planes), runs, across):
            target_rows, tile_rows = overlap(rows, run[0] * height, len(run) * height)
            target_columns, tile_columns = overlap(columns, column * width, width)
            key = token, plane, run, column
            stored = partly_used.take(key) or b"".join(
                [_inflated(file, layout, (plane, row, column)) for row in run]
            )
            tile = np.frombuffer(stored, layout.dtype).reshape(-1, width, layout.samples)
            corner = len(tile), min(width, layout.width - column * width)
            if (tile_rows.stop, tile_columns.stop) != corner:
                partly_used.keep(key, stored)
            elif tile_rows.start or tile_columns.start:  # a run goes to the right, and then down
                partly_used.keep(key, stored, goes_first=True)
            if layout.samples == 1 and tile_columns == slice(0, width):
                _unpredict(layout, tile[tile_rows], out[k, target_rows, target_columns, None])
                continue
            values = np.empty_like(tile[tile_rows])
            _unpredict(layout, tile[tile_rows], values)
            if layout.samples == 1:
                out[k, target_rows, target_columns] = values[:, tile_columns, 0]
            else:
                chosen = values[:, tile_columns, indices[0] : indices[-1] + 1]
                for row, pixels in enumerate(chosen, target_rows.start):  # stays in the cache
                    out[:, row, target_columns] = pixels.T
    return out


def _inflated(file: BinaryIO, layout: _Layout, index: tuple[int, int, int]) -> bytes:
    """The rows of one tile that lie within the image."""
    plane, row, column = index
    where = f"tile {column}, {row} of band {plane + 1}"
    file.seek(int(layout.offsets[index]))
    stored = file.read(min(int(layout.counts[index]), 2 * _LARGEST_TILE))
    if layout.deflated:
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        try:
            stored = inflater.decompress(stored, layout.tile_bytes + 1)
        except igzip_lib.IsalError as error:  # type: ignore[misc]
            raise OSError(f"{where} is corrupt ({error})") from None
        if not inflater.eof:
            raise OSError(f"{where} does not end where it should")
    height = layout.tile[0]
    needed = layout.tile_bytes // height * min(height, layout.height - row * height)
    if len(stored) < needed:
        raise OSError(f"{where} is short")
    return stored[:needed]


def _unpredict(layout: _Layout, tile: Array, out: Array) -> None:
    if layout.predictor == 1:
        out[...] = tile
    elif layout.predictor == 2:
        predictors.undo_differences(tile, out)
    else:
        predictors.undo_byte_planes(tile, out)
