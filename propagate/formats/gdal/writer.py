"""Any other format or creation option: GDAL copies our GeoTIFF, disk to disk, in flat memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import Interleaving
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.formats.creation_options import creation_options_for, driver_named
from propagate.formats.geotiff.writer import GeoTiffWriter, Tiles
from propagate.formats.handles import small_cache
from propagate.formats.target import Target
from propagate.formats.variable import Tags, Variable
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.raster.grid import Grid
from propagate.raster.indexing import Window, grow, windows
from propagate.storage.disk import raise_if_disk_is_full
from propagate.storage.draft import Draft
from propagate.storage.libgdal import gdal_errors, gdal_reason

_LOSSLESS_CODECS = ("DEFLATE", "LZW", "ZSTD", "LZMA", "PACKBITS", "NONE")
_LOSSLESS_OPTIONS = {
    *("COMPRESS", "PREDICTOR", "LEVEL", "ZLEVEL", "ZSTD_LEVEL", "NUM_THREADS", "BIGTIFF"),
    *("TILED", "BLOCKSIZE", "BLOCKXSIZE", "BLOCKYSIZE", "INTERLEAVE", "SPARSE_OK"),
    *("RESAMPLING", "OVERVIEW_RESAMPLING", "OVERVIEWS", "OVERVIEW_COUNT"),
}


class ConvertingWriter:
    """A `Writer` that makes a plain GeoTIFF, has GDAL copy it, and checks the copy."""

    def __init__(self, draft: Draft, variable: Variable, target: Target, threads: int) -> None:
        self._source, self._path = os.path.join(draft.scratch, "source.tif"), draft.path
        self._driver = driver_named(target.format)
        self._options = creation_options_for(target, variable, threads)
        self._threads = str(threads)
        self._source_writer = GeoTiffWriter(self._source, variable, final=False)
        self.encoders = self._source_writer.encoders
        # Python sees no signal while GDAL copies, so the copy gets a thread of its own.
        self._copier = ThreadPoolExecutor(1, "propagate-copy")

    def write(self, tiles: Tiles) -> None:
        self._source_writer.write(tiles)

    def finish(self, tags: Sequence[Tags]) -> None:
        self._source_writer.finish(tags)
        self._copier.submit(self._copy).result()

    def _copy(self) -> None:
        with small_cache, rasterio.Env(COG_TMP_COMPRESSION="NONE", GDAL_NUM_THREADS=self._threads):
            try:
                rasterio.shutil.copy(
                    self._source, self._path, self._driver, strict=True, **self._options
                )
                changed = _what_changed(self._source, self._path)
                if self._driver == "COG" and not changed:
                    _require_overviews(self._path, self._resampling == "AVERAGE")
            except gdal_errors() as error:
                raise_if_disk_is_full(self._path)
                raise OSError(f"{gdal_reason(error)}; the disk may be full") from error
        if changed:
            raise_if_disk_is_full(self._path)
            if self._is_lossless:
                raise OSError(f"GDAL's copy has lost some {changed}; the disk may be full")
            raise PropagateError(
                f"{self._driver} with these options changes the verified {changed}, so nothing was "
                "saved. Choose lossless options or another format. For a picture, use `quicklook`."
            )

    @property
    def _resampling(self) -> str:
        return self._options.get("OVERVIEW_RESAMPLING", self._options["RESAMPLING"]).upper()

    @property
    def _is_lossless(self) -> bool:
        if self._driver not in ("GTiff", "COG") or not self._options.keys() <= _LOSSLESS_OPTIONS:
            return False
        return self._options["COMPRESS"].upper() in _LOSSLESS_CODECS

    def close(self) -> None:
        """Stop any copy by emptying its source, since nothing else interrupts GDAL."""
        self._source_writer.close()
        with contextlib.suppress(OSError):
            os.truncate(self._source, 0)
        self._copier.shutdown()


def _what_changed(source_path: str, copy_path: str) -> str | None:
    """What the copy has lost, if anything. GDAL's threads do not report a failed write."""
    with rasterio.open(source_path) as source, rasterio.open(copy_path) as copy:
        if source.count != copy.count or Grid.of(source).difference(Grid.of(copy)):
            return "grid"
        if (source.scales, source.offsets) != (copy.scales, copy.offsets):
            return "scale"
        masks_alike = str(source.nodata) == str(copy.nodata)
        masks_alike &= source.mask_flag_enums == copy.mask_flag_enums
        for part in _parts(copy):
            before, after = (_read(dataset, part, not masks_alike) for dataset in (source, copy))
            if not np.array_equal(before, after, equal_nan=True):
                return "values or their mask"
    return None


def _require_overviews(path: str, are_means: bool) -> None:
    """Raise if an overview has lost a tile.

    Such a tile fails to read, or in a sparse file is nodata over pixels that have values.
    """
    with rasterio.open(path) as full:
        for number in range(len(full.overviews(1))):
            finer_level = {"overview_level": number - 1} if number else {}
            with (
                rasterio.open(path, overview_level=number) as overview,
                rasterio.open(path, **finer_level) as finer,
            ):
                shape = overview.count, *overview.shape
                for part in windows(shape, (overview.count, *overview.block_shapes[0])):
                    if not np.isnan(_read(overview, part, masked=True)).all():
                        continue
                    under = part[0], *(slice(2 * span.start, 2 * span.stop) for span in part[1:])
                    valid_share = (~np.isnan(_read(finer, under, masked=True))).mean()
                    if valid_share > (0 if are_means else 0.75):
                        raise OSError("a tile of an overview is missing")


def _parts(dataset: DatasetReader) -> Iterator[Window]:
    """Windows of whole tiles that cover a dataset, through all the bands that a tile holds."""
    is_by_pixel = dataset.interleaving == Interleaving.pixel
    block = dataset.count if is_by_pixel else 1, *dataset.block_shapes[0]
    shape = dataset.count, *dataset.shape
    return windows(shape, grow(tuple(map(min, block, shape)), shape, (1, 2), LIMITS.get().chunk))


def _read(dataset: DatasetReader, part: Window, masked: bool) -> Array:
    bands = list(range(part[0].start + 1, part[0].stop + 1))
    window = tuple((along.start, along.stop) for along in part[1:])
    pixels = dataset.read(bands, window=window, masked=masked)
    return np.asarray(pixels.astype(float).filled(np.nan) if masked else pixels)
