"""Write a tiled GeoTIFF whose tiles are compressed in the tasks that compute them.

GDAL creates the empty file, which gets every CRS and tag right. Tiles are appended in the order in
which they arrive, and their offsets are filled in at the end. So workers need neither a lock nor
the output's disk, and a task that runs twice does no harm.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import rasterio
import tifffile
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.formats.geotiff.deflating import deflated, huffman_tiles, suits_huffman
from propagate.formats.variable import BAND_UNITS, Tags, Variable, as_tags, pixel_checksum, tiles_in
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, DType
from propagate.raster.frame import Frame
from propagate.raster.grid import MAX_BANDS, Grid
from propagate.raster.indexing import Shape, Window, ceil_div
from propagate.storage.disk import EarlySync
from propagate_kernels.cpu import predictors

_TOGETHER = 4
"""Tiles that are predicted in one call."""


class Tiles(NamedTuple):
    """The payload of a TIFF's writer: the tiles of one part of one image."""

    numbers: list[int]
    """Their positions in the file's table of tiles."""
    data: list[Any]
    """Bytes or arrays of them, which hold the tiles one after another."""
    lengths: list[int]
    checksum: int
    """The CRC of the first tile's pixels, which `TileLog.read_back` compares with GDAL's."""


@dataclass(frozen=True)
class TileEncoder:
    """The encoder for an image of this `shape`, whose square tiles each hold one band."""

    shape: Shape
    side: int
    nodata: float
    compressed: bool

    @classmethod
    def of(cls, variable: Variable, compressed: bool) -> TileEncoder:
        return cls(variable.frame.shape, variable.tile[-1], variable.nodata, compressed)

    @cached_property
    def tile_counts(self) -> Shape:
        """Tiles along each dimension."""
        return (*self.shape[:-2], *(ceil_div(length, self.side) for length in self.shape[-2:]))

    def __call__(self, array: Array, window: Window) -> Tiles:
        side, band_axes = self.side, array.ndim - 2
        first_band, tile_shape = (0,) * band_axes, (1,) * band_axes + (side, side)
        tiles = tiles_in(array, window, tile_shape, self.nodata)
        pixels = [tile[first_band] for tile in tiles.values()]
        data = self._deflated(pixels) if self.compressed else [tile.tobytes() for tile in pixels]
        checksum = pixel_checksum(array[first_band][:side, :side])
        return Tiles(self.numbers_in(window), data, list(map(len, data)), checksum)

    def numbers_in(self, window: Window) -> list[int]:
        """The positions of a window's tiles in the file's table of tiles, in C order."""
        *bands, rows, columns = window
        plane = [
            slice(at.start // self.side, ceil_div(at.stop, self.side)) for at in (rows, columns)
        ]
        numbers = [0]
        for at, count in zip((*bands, *plane), self.tile_counts, strict=True):
            numbers = [outer * count + k for outer in numbers for k in range(at.start, at.stop)]
        return numbers

    def may_use_huffman(self, dtype: DType) -> bool:
        """Whether our own DEFLATE encoder takes this type, and is worth compiling for the image."""
        is_large = math.prod(self.shape) >= LIMITS.get().own_deflate
        return is_large and dtype == np.float32

    def _deflated(self, tiles: list[Array]) -> list[Any]:
        dtype, streams = tiles[0].dtype, list[Any]([None] * len(tiles))
        predictor = predictors.applying(dtype, self.side)
        if self.may_use_huffman(dtype) and suits_huffman(tiles, predictor):
            streams = huffman_tiles(tiles, predictor)
        left = [number for number, stream in enumerate(streams) if stream is None]
        for start in range(0, len(left), _TOGETHER):
            numbers = left[start : start + _TOGETHER]
            predicted = list(np.empty((len(numbers), self.side, self.side), dtype))
            predictor([tiles[number] for number in numbers], predicted)
            for number, tile in zip(numbers, predicted, strict=True):
                streams[number] = deflated(tile)
        return streams


class TileLog:
    """The offsets and lengths of one image's tiles. Each overview of a COG is an image too."""

    def __init__(self, encoder: TileEncoder) -> None:
        self.encoder, count = encoder, math.prod(encoder.tile_counts)
        self.offsets, self.lengths = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._checksums: dict[int, int] = {}

    def append(self, file: BinaryIO, tiles: Tiles) -> int:
        """Write the tiles at the end of the file, and give the number of bytes written."""
        start, lengths = file.tell(), np.array(tiles.lengths)
        file.writelines(tiles.data)
        self.offsets[tiles.numbers] = start + lengths.cumsum() - lengths
        self.lengths[tiles.numbers] = lengths
        self._checksums[tiles.numbers[0]] = tiles.checksum
        return int(lengths.sum())

    def require_all(self) -> None:
        if missing := int(np.count_nonzero(self.lengths == 0)):
            raise OSError(f"{missing} of its {self.lengths.size} tiles never arrived")

    def read_back(self, dataset: DatasetReader) -> None:
        """Check the first, middle and last payload through GDAL, which wrote none of them."""
        known, side = sorted(self._checksums), self.encoder.side
        for number in {known[0], known[len(known) // 2], known[-1]}:
            index = np.unravel_index(number, (dataset.count, *self.encoder.tile_counts[-2:]))
            band, row, column = map(int, index)
            rows = row * side, min((row + 1) * side, dataset.height)
            columns = column * side, min((column + 1) * side, dataset.width)
            pixels = dataset.read(band + 1, window=(rows, columns))
            if pixel_checksum(pixels) != self._checksums[number]:
                raise OSError(f"tile {number} does not read back as it was written")


_CLASSIC_LIMIT = 3.4e9
"""More raw bytes go into a BigTIFF: DEFLATE can expand noise, and a classic TIFF ends at 4 GiB."""


def grid_for_gdal(frame: Frame, name: str) -> Grid:
    """The frame's grid, or a bare one. Raises for a frame that only NetCDF or Zarr can hold."""
    if len(frame.dims) < 2 or frame.bands > MAX_BANDS:
        raise PropagateError(
            f"{name}: a result of shape {frame.shape} does not fit a GeoTIFF, which has rows, "
            f"columns and up to {MAX_BANDS:,} bands. Write .nc, .zarr or .csv; or for a map, an "
            "operand must be a raster."
        )
    placed = [k for k, coord in frame.coords.items() if set(coord.dims) & set(frame.dims[-2:])]
    if frame.grid is None and placed:
        raise PropagateError(
            f"{name}: the coordinates {', '.join(placed)} are not a regular map grid, so a GeoTIFF "
            "would lose them. Write .nc or .zarr, or put uneven axes, such as "
            "Gaussian latitudes, on a grid with `res`."
        )
    return frame.grid or Grid(frame.shape[-2], frame.shape[-1])


class GeoTiffWriter:
    def __init__(
        self, path: str, variable: Variable, bigtiff: bool = False, final: bool = True
    ) -> None:
        """A file that is not `final` is only for GDAL to convert, and is left uncompressed."""
        self._path, self._final = path, final
        side = variable.tile[-1]
        self._log = TileLog(TileEncoder.of(variable, compressed=final))
        self.encoders = [self._log.encoder]
        raw_bytes = self._log.lengths.size * side**2 * np.dtype(variable.dtype).itemsize
        self._big = bigtiff or raw_bytes > _CLASSIC_LIMIT
        create_empty(path, variable, final, self._big)
        self._file = open(path, "ab")  # noqa: SIM115
        self._sync = EarlySync(self._file.fileno())

    def write(self, tiles: Tiles) -> None:
        written = self._log.append(self._file, tiles)
        if self._final:
            self._sync.note(written)

    def finish(self, tags: Sequence[Tags]) -> None:
        log = self._log
        self._sync.wait()
        self._file.close()
        log.require_all()
        with tifffile.TiffFile(self._path, mode="r+", is_shaped=False) as file:
            for name, values in (("TileOffsets", log.offsets), ("TileByteCounts", log.lengths)):
                tag = file.pages.first.tags[name]
                tag.overwrite(values.tolist(), dtype="Q" if self._big else "I")
        with rasterio.open(self._path, "r+", driver="GTiff") as dataset:
            dataset.update_tags(**tags[0])
        with rasterio.open(self._path, driver="GTiff") as dataset:
            require_tags(dataset, tags[0])
            log.read_back(dataset)

    def close(self) -> None:
        self._sync.close()
        with contextlib.suppress(OSError):  # flushing fails again on a disk that was full
            self._file.close()


def create_empty(path: str, variable: Variable, compressed: bool, bigtiff: bool) -> None:
    """Have GDAL write a tiled GeoTIFF with all its tags, and no tile."""
    grid = grid_for_gdal(variable.frame, os.path.basename(path))
    predictor = 2 if variable.packing else 3
    compression = {"compress": "deflate", "predictor": predictor} if compressed else {}
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        count=variable.frame.bands,
        dtype=variable.dtype,
        nodata=variable.nodata,
        **grid.profile(),
        tiled=True,
        blockxsize=variable.tile[-1],
        blockysize=variable.tile[-1],
        interleave="band",
        photometric="minisblack",
        **compression,
        endianness="little",
        bigtiff="yes" if bigtiff else "no",
        sparse_ok=True,
    ) as dataset:
        dataset.update_tags(long_name=variable.long_name)
        if variable.cell_methods:
            dataset.update_tags(cell_methods=variable.cell_methods)
        dataset.update_tags(**as_tags(variable.attrs))
        if grid.point:
            dataset.update_tags(AREA_OR_POINT="Point")
        if any(descriptions := variable.frame.band_descriptions()):
            dataset.descriptions = descriptions
        if variable.units:
            dataset.units = [variable.units] * dataset.count
        for band, units in enumerate(variable.band_units, 1):
            dataset.update_tags(band, **({BAND_UNITS: units} if units else {}))
        if variable.packing:
            dataset.scales = [variable.packing.scale] * dataset.count
            dataset.offsets = [variable.packing.offset] * dataset.count


def require_tags(dataset: DatasetReader, tags: Tags) -> None:
    """Raise unless the file has these tags. GDAL does not always report a failed write."""
    if not tags.items() <= dataset.tags().items():
        raise OSError("its tags did not reach the disk, which may be full")
