"""Write a tiled GeoTIFF whose tiles are compressed in the tasks that compute them.

GDAL creates the empty file, which gets every CRS and tag right. Tiles are appended in the order in
which they arrive, and their offsets are filled in at the end. So workers need neither a lock nor
the output's disk, and a task that runs twice does no harm.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import rasterio
import tifffile

from propagate.errors import PropagateError
from propagate.output.tile_encoder import TileEncoder, Tiles, pixel_checksum
from propagate.output.variable import Variable
from propagate.raster.frame import Frame
from propagate.raster.grid import MAX_BANDS, Grid

_SYNC_BYTES = 2**24
_CLASSIC_LIMIT = 3.4e9
"""Of raw bytes: DEFLATE can expand noise, and a classic TIFF ends at 4 GiB."""


def grid_for_gdal(frame: Frame, name: str) -> Grid:
    """Refuses what only NetCDF or Zarr can hold."""
    if len(frame.dims) < 2 or frame.bands > MAX_BANDS:
        raise PropagateError(
            f"{name}: a result of shape {frame.shape} does not fit a GeoTIFF, which has rows, "
            f"columns and up to {MAX_BANDS:,} bands. At least one operand must be a raster."
        )
    placed = [k for k, coord in frame.coords.items() if set(coord.dims) & set(frame.dims[-2:])]
    if frame.grid is None and placed:
        raise PropagateError(
            f"{name}: the coordinates {', '.join(placed)} are not a regular map grid, so a GeoTIFF "
            "would lose them. Write .nc or .zarr."
        )
    return frame.grid or Grid(frame.shape[-2], frame.shape[-1])


class GeoTiffWriter:
    def __init__(
        self, path: str, variable: Variable, bigtiff: bool = False, final: bool = True
    ) -> None:
        """A file that is not `final` is only converted, which is quicker uncompressed."""
        self._path, self._variable, self._final = path, variable, final
        self.encoder = TileEncoder(variable.frame.shape, variable.tile, variable.nodata, final)
        count = math.prod(self.encoder.grid)
        self._big = (
            bigtiff or count * variable.tile**2 * np.dtype(variable.dtype).itemsize > _CLASSIC_LIMIT
        )
        self._create()
        self._offsets, self._counts = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._checksums: dict[int, int] = {}
        self._file = open(path, "ab")  # noqa: SIM115
        self._syncer, self._synced = ThreadPoolExecutor(1), 0
        self._syncs: list[Future[None]] = []

    def _create(self) -> None:
        variable = self._variable
        grid = grid_for_gdal(variable.frame, os.path.basename(self._path))
        predictor = 2 if variable.packing else 3
        compression = {"compress": "deflate", "predictor": predictor} if self._final else {}
        with rasterio.open(
            self._path,
            "w",
            driver="GTiff",
            count=variable.frame.bands,
            dtype=variable.dtype,
            nodata=variable.nodata,
            **grid.profile(),
            tiled=True,
            blockxsize=variable.tile,
            blockysize=variable.tile,
            interleave="band",
            photometric="minisblack",
            **compression,
            endianness="little",
            bigtiff="yes" if self._big else "no",
            sparse_ok=True,
        ) as dataset:
            dataset.update_tags(long_name=variable.long_name)
            if variable.cell_methods:
                dataset.update_tags(cell_methods=variable.cell_methods)
            if grid.point:
                dataset.update_tags(AREA_OR_POINT="Point")
            if any(descriptions := variable.frame.band_descriptions()):
                dataset.descriptions = descriptions
            if variable.units:
                dataset.units = [variable.units] * dataset.count
            if variable.packing:
                dataset.scales = [variable.packing.scale] * dataset.count
                dataset.offsets = [variable.packing.offset] * dataset.count

    def write(self, tiles: Tiles) -> None:
        start = self._file.tell()
        sizes = np.array([len(data) for data in tiles.data])
        self._file.writelines(tiles.data)
        self._offsets[tiles.numbers] = start + sizes.cumsum() - sizes
        self._counts[tiles.numbers] = sizes
        self._checksums[tiles.numbers[0]] = tiles.checksum
        # Syncing along the way leaves little for the last sync to wait for.
        is_syncing = bool(self._syncs) and not self._syncs[-1].done()
        if self._final and start - self._synced > _SYNC_BYTES and not is_syncing:
            self._synced = start
            self._syncs.append(self._syncer.submit(os.fsync, self._file.fileno()))

    def finish(self, tags: Mapping[str, str]) -> None:
        for sync in self._syncs:
            sync.result()  # a failed write is reported once, to whichever sync comes first
        self._file.close()
        if missing := int(np.count_nonzero(self._counts == 0)):
            raise OSError(f"{missing} of its {self._counts.size} tiles never arrived")
        with tifffile.TiffFile(self._path, mode="r+", is_shaped=False) as file:
            for name, values in (("TileOffsets", self._offsets), ("TileByteCounts", self._counts)):
                file.pages.first.tags[name].overwrite(
                    values.tolist(), dtype="Q" if self._big else "I"
                )
        with rasterio.open(self._path, "r+", driver="GTiff") as dataset:
            dataset.update_tags(**tags)
        self._read_back(tags)

    def _read_back(self, tags: Mapping[str, str]) -> None:
        """GDAL does not always report a failed write, and the tiles went past it."""
        known, side = sorted(self._checksums), self._variable.tile
        down, across = self.encoder.grid[-2:]
        with rasterio.open(self._path, driver="GTiff") as dataset:
            if not tags.items() <= dataset.tags().items():
                raise OSError("its tags did not reach the disk, which may be full")
            for number in {known[0], known[len(known) // 2], known[-1]}:
                band, row, column = map(
                    int, np.unravel_index(number, (dataset.count, down, across))
                )
                rows = row * side, min((row + 1) * side, dataset.height)
                columns = column * side, min((column + 1) * side, dataset.width)
                if (
                    pixel_checksum(dataset.read(band + 1, window=(rows, columns)))
                    != self._checksums[number]
                ):
                    raise OSError(f"tile {number} does not read back as it was written")

    def close(self) -> None:
        self._syncer.shutdown()
        with contextlib.suppress(OSError):  # flushing fails again on a disk that was full
            self._file.close()
