"""Read a plain TIFF's tiles or strips without GDAL, which inflates them more slowly.

Only the simplest layouts are understood. For any other, and for a window with a sparse tile,
`read` returns None and GDAL does the work.
"""

from __future__ import annotations

import functools
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import igzip_lib

from propagate.errors import PropagateError
from propagate.formats.geotiff.deflating import c_functions
from propagate.formats.handles import partly_used, per_thread
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, DType
from propagate.raster.indexing import ceil_div, extent, overlap, round_up
from propagate.storage.libgdal import is_virtual
from propagate.storage.snapshot import File, open_binary
from propagate_kernels.cpu import predictors
from propagate_kernels.device import read_buffer

if TYPE_CHECKING:
    import tifffile


_SIGNATURES = (b"II", b"MM")

_is_silenced: ContextVar[bool] = ContextVar("is silenced", default=False)

# tifffile logs complaints about tags that we take from GDAL, such as a nodata of 32767 in int16.
logging.getLogger("tifffile").addFilter(lambda record: not _is_silenced.get())


@contextmanager
def open_tiff(path: File) -> Iterator[tifffile.TiffFile]:
    with open_binary(path) as file:
        if file.read(2) not in _SIGNATURES:
            raise ValueError("it is no TIFF")
        import tifffile

        file.seek(0)
        token = _is_silenced.set(True)
        try:
            with tifffile.TiffFile(file, is_shaped=False, is_ome=False) as tiff:
                yield tiff
        finally:
            _is_silenced.reset(token)


# TIFF's numbers for compressions, predictors and kinds of colour.
_NONE, _DEFLATE = (1,), (8, 32946)
_NO_PREDICTOR, _DIFFERENCES, _BYTE_PLANES = _PREDICTORS = 1, 2, 3
_GREY_RGB_OR_PALETTE = (1, 2, 3)

_LARGEST_TILE = 2**26
"""In bytes."""
_MOST_SAMPLES = 512
_RUN_BYTES, _BATCH_BYTES = 2**19, 2**21
"""Strips are joined into runs of the first size, and decoded in batches of the second."""

Index = tuple[int, int, int]
"""A tile's plane, row and column."""


@dataclass(frozen=True, eq=False)
class TiffLayout:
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
    is_simple: bool
    """Whether its pixels can be decoded here."""
    offsets: Array
    lengths: Array
    """Both are in bytes, and are indexed by plane, row of tiles and column of tiles."""

    @functools.cached_property
    def tile_bytes(self) -> int:
        return self.tile[0] * self.tile[1] * self.samples * self.dtype.itemsize

    @property
    def has_differences(self) -> bool:
        return self.predictor == _DIFFERENCES

    @property
    def has_byte_planes(self) -> bool:
        return self.predictor == _BYTE_PLANES

    @functools.cached_property
    def spans(self) -> Array:
        return np.array([self.offsets, self.lengths])

    def tiles_in(self, bands: Sequence[int], rows: slice, columns: slice) -> list[Index]:
        """The tiles that a window touches. It may reach beyond the image."""
        down, across = (
            range(max(0, part.start) // step, ceil_div(min(part.stop, size), step))
            for part, step, size in zip(
                (rows, columns), self.tile, (self.height, self.width), strict=True
            )
        )
        planes = [band - 1 for band in bands if band <= len(self.lengths)]
        return list(itertools.product(planes if self.samples == 1 else [0], down, across))


@functools.lru_cache(maxsize=128)
def _layout(path: File, token: str) -> TiffLayout | None:
    """A TIFF's layout, or None if it is left to GDAL. `token` keeps each opening's apart."""
    try:
        with open_tiff(path) as tiff:
            return layout_of(tiff.pages.first, tiff.byteorder)
    except PropagateError:
        raise
    except Exception:  # whatever tifffile makes of an odd header, GDAL has the last word on it
        return None


def layout_of(page: Any, byte_order: str) -> TiffLayout | None:
    tile = (page.tilelength, page.tilewidth) if page.is_tiled else None
    tile = tile or (min(page.rowsperstrip, page.imagelength), page.imagewidth)
    samples = page.samplesperpixel if page.planarconfig == 1 else 1
    dtype = page.dtype
    if dtype is None or page.compression not in _NONE + _DEFLATE:
        return None
    if not page.fillorder == page.imagedepth == 1:
        return None
    is_simple = (
        byte_order == "<"
        and sys.byteorder == "little"
        and dtype.str[1:] in ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8")
        and page.bitspersample == 8 * dtype.itemsize
        and page.photometric in _GREY_RGB_OR_PALETTE
        and page.predictor in ((_NO_PREDICTOR,) if page.compression in _NONE else _PREDICTORS)
        and (page.predictor != _BYTE_PLANES or (dtype.kind == "f" and samples == 1))
        and samples <= _MOST_SAMPLES
        and 0 < tile[0] * tile[1] * samples * dtype.itemsize <= _LARGEST_TILE
    )
    down, across = ceil_div(page.imagelength, tile[0]), ceil_div(page.imagewidth, tile[1])
    shape = page.samplesperpixel // samples, down, across
    return TiffLayout(
        dtype=dtype,
        height=page.imagelength,
        width=page.imagewidth,
        tile=tile,
        samples=samples,
        tiled=page.is_tiled,
        deflated=page.compression in _DEFLATE,
        predictor=int(page.predictor),
        is_simple=is_simple,
        offsets=np.array(page.dataoffsets, np.int64).reshape(shape),
        lengths=np.array(page.databytecounts, np.int64).reshape(shape),
    )


def has_window(
    path: File, token: str, band: int, rows: slice, columns: slice, dtype: DType
) -> bool:
    """Whether it is a TIFF of that type, and the window lies within it."""
    if (layout := _layout(path, token)) is None or layout.dtype != dtype:
        return False
    is_inside = rows.stop <= layout.height and columns.stop <= layout.width
    has_band = 1 <= band <= len(layout.lengths) * layout.samples
    return has_band and is_inside and min(rows.start, columns.start) >= 0


@contextmanager
def stored_tiles(
    path: File, layout: TiffLayout, wanted: Sequence[Index]
) -> Iterator[Callable[[Index], bytes]]:
    """Yield a function that gives a tile's stored bytes. A server's are fetched together."""
    offsets, lengths = layout.offsets, layout.lengths
    longest = 2 * max(_LARGEST_TILE, layout.tile_bytes)
    if not isinstance(path, str):
        spans = [(int(offsets[k]), int(offsets[k] + min(lengths[k], longest))) for k in wanted]
        yield dict(zip(wanted, path.read_all(spans), strict=True)).pop
        return
    # An archive's member is kept open, since it is otherwise inflated from its start each time.
    kept = per_thread(layout, lambda: open_binary(path)) if is_virtual(path) else None
    with nullcontext(kept) if kept else open(path, "rb", buffering=0) as file:

        def from_disk(index: Index) -> bytes:
            file.seek(int(offsets[index]))
            return file.read(int(min(lengths[index], longest)))

        yield from_disk


def read(path: File, token: str, bands: Sequence[int], rows: slice, columns: slice) -> Array | None:
    """A window of some bands, or None if GDAL must read it. `token` stands for one opening."""
    if (layout := _layout(path, token)) is None or not layout.is_simple:
        return None
    if compiled_layout(path, token):
        whole = _read_whole_tiles(str(path), layout, bands, rows, columns)
        if whole is not None:
            return whole
    height, width = layout.tile
    down = range(rows.start // height, ceil_div(rows.stop, height))
    across = range(columns.start // width, ceil_div(columns.stop, width))
    indices = [band - 1 for band in bands]
    planes = indices if layout.samples == 1 else [0]
    if 0 in layout.lengths[planes, down.start : down.stop, across.start : across.stop]:
        return None
    if layout.samples > 1 and indices != list(range(indices[0], indices[-1] + 1)):
        return None

    out = read_buffer((len(bands), *extent((rows, columns))), layout.dtype)
    # Strips are often a single row, so several are decoded together.
    together = 1 if layout.tiled else max(1, _RUN_BYTES // layout.tile_bytes)
    runs = [down[start : start + together] for start in range(0, len(down), together)]
    # A key stands for one run of tiles: the opening, the file, its plane, its rows and its column.
    keys = list(itertools.product([token], [path], planes, runs, across))
    cached = partly_used.take_all(keys)
    missing = [key for key in keys if key not in cached]
    wanted = [(plane, row, column) for _, _, plane, run, column in missing for row in run]
    places = itertools.product(
        range(len(planes)),
        [overlap(rows, run[0] * height, len(run) * height) for run in runs],
        [overlap(columns, column * width, width) for column in across],
    )
    placed = list(zip(keys, places, strict=True))
    batch_size = max(1, _BATCH_BYTES // (together * layout.tile_bytes))
    with stored_tiles(path, layout, wanted) as stored_tile:
        inflated = functools.partial(_inflated_rows, stored_tile, layout)
        for start in range(0, len(placed), batch_size):
            batch = placed[start : start + batch_size]
            contents = [
                cached.pop(key, b"")
                or b"".join(map(inflated, itertools.product(key[2:3], key[3], key[4:])))
                for key, _ in batch
            ]
            _decode(layout, batch, contents, indices, out)
    return out


def compiled_layout(path: File, token: str) -> TiffLayout | None:
    """The layout of a large local file whose tiles `tile_steps.py` can read, and else None."""
    layout = _layout(path, token)
    if not (layout and layout.is_simple and layout.tiled and layout.deflated):
        return None
    if layout.samples > 1 or layout.tile[1] % 16:
        return None
    is_large = len(layout.lengths) * layout.height * layout.width >= LIMITS.get().unrolled
    is_worthwhile = is_large and isinstance(path, str) and not is_virtual(path)
    return layout if is_worthwhile and c_functions() else None


def _read_whole_tiles(
    path: str, layout: TiffLayout, bands: Sequence[int], rows: slice, columns: slice
) -> Array | None:
    """Read a window by compiled steps. None if it cuts a tile, or one of them is not sound."""
    (height, width), shape = layout.tile, extent((rows, columns))
    cuts = rows.start % height, rows.stop % layout.height % height
    if any((*cuts, columns.start % width, columns.stop % layout.width % width)):
        return None
    from propagate.formats.geotiff.tile_steps import Inflating

    out = read_buffer((len(bands), *map(round_up, shape, layout.tile)), layout.dtype)
    for band, pixels in zip(bands, out, strict=True):
        inflating = Inflating(layout, band, np.array([rows.start, columns.start]), pixels)
        with inflating.of_file(path):
            for step in inflating.steps:
                step.run()
        if inflating.has_failed:
            return None
    return out[:, : shape[0], : shape[1]]


def _decode(
    layout: TiffLayout, batch: Sequence[Any], contents: Sequence[Any], bands: list[int], out: Array
) -> None:
    """Undo the predictor of some inflated runs of tiles, and put their pixels into `out`.

    `batch` has each run's key and its place in the window. A run that the window cuts is cached.
    """
    width, tiles, targets, to_copy = layout.tile[1], [], [], []
    for (key, place), content in zip(batch, contents, strict=True):
        k, (rows, tile_rows), (columns, tile_columns) = place
        tile = np.frombuffer(content, layout.dtype).reshape(-1, width, layout.samples)
        corner = len(tile), min(width, layout.width - key[-1] * width)
        if (tile_rows.stop, tile_columns.stop) != corner:
            partly_used.keep(key, content)
        elif tile_rows.start or tile_columns.start:
            # Chunks are taken to the right and downwards, so its other part is probably done.
            partly_used.keep(key, content, goes_first=True)
        tiles.append(tile[tile_rows])
        if layout.samples == 1 and tile_columns == slice(0, width):
            targets.append(out[k, rows, columns, None])
        else:
            targets.append(np.empty(tiles[-1].shape, tile.dtype))
            to_copy.append((targets[-1][:, tile_columns], k, rows, columns))

    if layout.predictor == _DIFFERENCES:
        predictors.undoing_differences(layout.dtype.itemsize, width, layout.samples)(tiles, targets)
    elif layout.predictor == _BYTE_PLANES:
        predictors.undo_byte_planes(tiles, targets)
    else:
        for tile, target in zip(tiles, targets, strict=True):
            target[...] = tile

    for values, k, rows, columns in to_copy:
        if layout.samples == 1:
            out[k, rows, columns] = values[..., 0]
            continue
        for row, pixels in enumerate(values[..., bands[0] : bands[-1] + 1], rows.start):
            out[:, row, columns] = pixels.T  # a row stays in the cache


def _inflated_rows(
    stored_tile: Callable[[Index], bytes], layout: TiffLayout, index: Index
) -> bytes:
    """The inflated bytes of those rows of a tile that lie within the image."""
    content = stored_tile(index)
    if layout.deflated:
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        try:
            content = inflater.decompress(content, layout.tile_bytes + 1)
        except igzip_lib.IsalError as error:  # type: ignore[misc]
            raise OSError(f"{tile_name(index)} is corrupt ({error})") from None
        if not inflater.eof:
            raise OSError(f"{tile_name(index)} does not end where it should")
    height = layout.tile[0]
    needed = layout.tile_bytes // height * min(height, layout.height - index[1] * height)
    if len(content) < needed:
        raise OSError(f"{tile_name(index)} is short")
    return content[:needed]


def tile_name(index: Index) -> str:
    plane, row, column = index
    return f"tile {column}, {row} of band {plane + 1}"
