"""Write a Cloud Optimized GeoTIFF from tiles and overviews that the tasks have compressed.

They are kept in a scratch file as they arrive. At the end, the overviews that span several tasks
are made from it, and all tiles are copied behind the header in the order that a COG prescribes.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import rasterio
from isal import igzip_lib

from propagate.executors.threads import in_order
from propagate.formats.geotiff.cog_header import FRAME_BYTES, framed, header_of
from propagate.formats.geotiff.overviews import PyramidEncoder, halved, pixels_under
from propagate.formats.geotiff.tile_encoder import TileEncoder, TileLog, Tiles
from propagate.formats.geotiff.writer import create_empty, require_tags
from propagate.formats.variable import Tags, Variable
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Shape, Window, ceil_div, extent, overlap, windows
from propagate.storage.disk import EarlySync
from propagate.storage.draft import Draft
from propagate_kernels.cpu import predictors

_BYTES_COPIED_TOGETHER = 2**24
_TILES_TOGETHER = 2
"""Overview tiles along each side of a window. An odd side needs one more row of finer tiles."""


class CogWriter:
    def __init__(self, draft: Draft, variable: Variable, bigtiff: bool, threads: int) -> None:
        self._path, self._variable = draft.path, variable
        self._bigtiff, self._threads = bigtiff, threads
        full = TileEncoder(
            variable.frame.shape, variable.tile[-1], variable.nodata, compressed=True
        )
        pyramid = PyramidEncoder.of(full)
        self.encoders = [pyramid]
        self._logs = list(map(TileLog, pyramid.levels))
        create_empty(self._path, variable, compressed=True, bigtiff=False)
        self._scratch = open(os.path.join(draft.scratch, "tiles"), "wb")  # noqa: SIM115

    def write(self, levels: Sequence[Tiles]) -> None:
        for log, tiles in zip(self._logs, levels, strict=False):
            log.append(self._scratch, tiles)

    def finish(self, tags: Sequence[Tags]) -> None:
        self._logs[0].require_all()
        for finer, log in itertools.pairwise(self._logs):
            self._scratch.flush()
            make = partial(self._overview_tiles, finer, log.encoder)
            for tiles in in_order(make, _still_missing(log), self._threads):
                log.append(self._scratch, tiles)
        self._scratch.close()
        with rasterio.open(self._path, "r+", driver="GTiff") as dataset:
            dataset.update_tags(**tags[0])
        self._lay_out()
        for number, log in enumerate(self._logs):
            level = {"overview_level": number - 1} if number else {}
            with rasterio.open(self._path, driver="GTiff", **level) as dataset:
                require_tags(dataset, {} if number else tags[0])
                log.read_back(dataset)

    def _overview_tiles(self, finer: TileLog, level: TileEncoder, wanted: Window) -> Tiles:
        """Make a window of an overview, from the finer level's tiles in the scratch file."""
        shape, side = finer.encoder.shape, level.side
        window = (
            *wanted[:-2],
            pixels_under(wanted[-2], shape[-2]),
            pixels_under(wanted[-1], shape[-1]),
        )
        pixels = np.empty(extent(window), self._variable.dtype)
        band = [part.start for part in wanted[:-2]]
        spans = [range(part.start // side, ceil_div(part.stop, side)) for part in window[-2:]]
        for row, column in itertools.product(*spans):
            rows, tile_rows = overlap(window[-2], row * side, side)
            columns, tile_columns = overlap(window[-1], column * side, side)
            tile = self._inflated(finer, (*band, row, column))
            pixels[..., rows, columns] = tile[tile_rows, tile_columns]
        return level(halved(pixels, window, finer.encoder, wanted), wanted)

    def _inflated(self, log: TileLog, index: Shape) -> Array:
        number, side = np.ravel_multi_index(index, log.encoder.tile_counts), log.encoder.side
        with open(self._scratch.name, "rb", buffering=0) as file:
            file.seek(log.offsets[number])
            stored = file.read(log.lengths[number])
        tile = np.empty((side, side, 1), self._variable.dtype)
        inflated = igzip_lib.decompress(stored, igzip_lib.DECOMP_ZLIB, bufsize=tile.nbytes)
        predicted = np.frombuffer(inflated, tile.dtype).reshape(tile.shape)
        if self._variable.packing:
            predictors.undoing_differences(tile.itemsize, side, 1)([predicted], [tile])
        else:
            predictors.undo_byte_planes([predicted], [tile])
        return tile[..., 0]

    def _lay_out(self) -> None:
        """Write the COG in place of the empty file, whose tags it takes."""
        images = [(log.encoder.shape[-2:], log.lengths) for log in self._logs]
        header = header_of(self._path, images, self._bigtiff)
        offsets = np.concatenate([log.offsets for log in reversed(self._logs)])
        lengths = np.concatenate([log.lengths for log in reversed(self._logs)])
        places = len(header) + np.cumsum(lengths + FRAME_BYTES) - lengths - FRAME_BYTES
        breaks = np.flatnonzero(np.diff(places // _BYTES_COPIED_TOGETHER)) + 1
        batches = np.split(np.c_[places, offsets, lengths], breaks)
        with open(self._path, "wb") as file, contextlib.closing(EarlySync(file.fileno())) as sync:
            file.write(header)
            for copied in in_order(self._copy_tiles, batches, self._threads):
                sync.note(copied)
            sync.wait()
        os.remove(self._scratch.name)

    def _copy_tiles(self, batch: Array) -> int:
        """Copy some tiles from the scratch file into the COG, and give their size in bytes.

        Each row of `batch` has a tile's place in the COG, and its offset and length in the scratch
        file.
        """
        with (
            open(self._scratch.name, "rb", buffering=0) as scratch,
            open(self._path, "r+b") as file,
        ):
            file.seek(batch[0, 0])
            for _, offset, length in batch.tolist():
                scratch.seek(offset)
                file.writelines(framed(scratch.read(length)))
        return int(batch[:, 2].sum())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # flushing fails again on a disk that was full
            self._scratch.close()


def _still_missing(log: TileLog) -> Iterator[Window]:
    """Windows of a few tiles of one band, of which some have not come."""
    level = log.encoder
    has_come = (log.lengths > 0).reshape(level.tile_counts)
    bands = [1] * (len(level.shape) - 2)
    in_tiles = windows(level.tile_counts, (*bands, _TILES_TOGETHER, _TILES_TOGETHER))
    side = _TILES_TOGETHER * level.side
    for tiles, window in zip(in_tiles, windows(level.shape, (*bands, side, side)), strict=True):
        if not has_come[tiles].all():
            yield window
