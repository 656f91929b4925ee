"""Write a tiled GeoTIFF whose tiles are compressed in the tasks that compute them.

GDAL creates the empty file, which gets every CRS and tag right. Tiles are appended in the order in
which they arrive, and their offsets are filled in at the end. So workers need neither a lock nor
the output's disk, and a task that runs twice does no harm.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import numpy as np
import rasterio
import tifffile
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.formats.geotiff.tile_encoder import TileEncoder, TileLog, Tiles
from propagate.formats.variable import Tags, Variable, as_tags
from propagate.raster.frame import Frame
from propagate.raster.grid import MAX_BANDS, Grid
from propagate.storage.disk import EarlySync

_CLASSIC_LIMIT = 3.4e9
"""Of raw bytes: DEFLATE can expand noise, and a classic TIFF ends at 4 GiB."""


def grid_for_gdal(frame: Frame, name: str) -> Grid:
    """The frame's grid, or a bare one. Raises for a frame that only NetCDF or Zarr can hold."""
    if len(frame.dims) < 2 or frame.bands > MAX_BANDS:
        raise PropagateError(
            f"{name}: a result of shape {frame.shape} does not fit a GeoTIFF, which has rows, "
            f"columns and up to {MAX_BANDS:,} bands. At least one operand must be a raster."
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
        """A file that is not `final` is only converted, which is quicker uncompressed."""
        self._path, self._final = path, final
        side = variable.tile[-1]
        self._log = TileLog(
            TileEncoder(variable.frame.shape, side, variable.nodata, compressed=final)
        )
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
                file.pages.first.tags[name].overwrite(
                    values.tolist(), dtype="Q" if self._big else "I"
                )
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
        if variable.packing:
            dataset.scales = [variable.packing.scale] * dataset.count
            dataset.offsets = [variable.packing.offset] * dataset.count


def require_tags(dataset: DatasetReader, tags: Tags) -> None:
    """Raise unless the file has these tags. GDAL does not always report a failed write."""
    if not tags.items() <= dataset.tags().items():
        raise OSError("its tags did not reach the disk, which may be full")
