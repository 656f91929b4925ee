"""Any other format or creation option: GDAL copies our GeoTIFF, disk to disk, in flat memory."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.output.creation_options import creation_options_for, driver_named
from propagate.output.draft import Draft
from propagate.output.geotiff import GeoTiffWriter
from propagate.output.target import Target
from propagate.output.tile_encoder import Tiles
from propagate.output.variable import Variable
from propagate.raster.array import Array
from propagate.raster.grid import Grid
from propagate.raster.window import Window, windows
from propagate.sources.gdal_settings import small_cache

_LOSSLESS_CODECS = ("DEFLATE", "LZW", "ZSTD", "LZMA", "PACKBITS", "NONE")
_LOSSLESS_OPTIONS = {
    *("COMPRESS", "PREDICTOR", "LEVEL", "ZLEVEL", "ZSTD_LEVEL", "NUM_THREADS", "BIGTIFF"),
    *("TILED", "BLOCKSIZE", "BLOCKXSIZE", "BLOCKYSIZE", "INTERLEAVE", "SPARSE_OK"),
    *("RESAMPLING", "OVERVIEW_RESAMPLING", "OVERVIEWS", "OVERVIEW_COUNT"),
}


class ConvertingWriter:
    def __init__(self, draft: Draft, variable: Variable, target: Target, threads: int) -> None:
        self._source, self._path = os.path.join(draft.scratch, "source.tif"), draft.path
        self._driver, self._options = (
            driver_named(target.format),
            creation_options_for(target, variable, threads),
        )
        self._threads = str(threads)
        self._inner = GeoTiffWriter(self._source, variable, final=False)
        self.encoder = self._inner.encoder

    def write(self, tiles: Tiles) -> None:
        self._inner.write(tiles)

    def finish(self, tags: Mapping[str, str]) -> None:
        self._inner.finish(tags)
        # Python sees no signal while GDAL copies, so the copy gets a thread that can be abandoned.
        done: Future[None] = Future()
        threading.Thread(target=self._copy, args=(done,), daemon=True).start()
        done.result()

    def _copy(self, done: Future[None]) -> None:
        try:
            with (
                small_cache,
                rasterio.Env(COG_TMP_COMPRESSION="NONE", GDAL_NUM_THREADS=self._threads),
            ):
                rasterio.shutil.copy(
                    self._source, self._path, self._driver, strict=True, **self._options
                )
                self._require_faithful()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _require_faithful(self) -> None:
        """Only the source was verified. A copy that may be lossy is compared with it in full."""
        lossless = self._driver in ("GTiff", "COG") and self._options.keys() <= _LOSSLESS_OPTIONS
        lossless = lossless and self._options["COMPRESS"].upper() in _LOSSLESS_CODECS
        with rasterio.open(self._source) as source, rasterio.open(self._path) as copy:
            parts = list(
                windows((source.count, *source.shape), (1, 512, 512 if lossless else 8192))
            )
            changed = None
            if source.count != copy.count or Grid.of(source).difference(Grid.of(copy)):
                changed = "grid"
            elif (source.scales, source.offsets) != (copy.scales, copy.offsets):
                changed = "scale"
            for part in (parts[0], parts[len(parts) // 2], parts[-1]) if lossless else parts:
                if not (
                    changed
                    or np.array_equal(_read(source, part), _read(copy, part), equal_nan=True)
                ):
                    changed = "values or their mask"
        if changed:
            raise PropagateError(
                f"{self._driver} with these options changes the verified {changed}, so nothing was "
                "saved. Choose lossless options or another format. For a picture, use `quicklook`."
            )

    def close(self) -> None:
        self._inner.close()


def _read(dataset: DatasetReader, part: Window) -> Array:
    window = tuple((along.start, along.stop) for along in part[1:])
    masked = dataset.read(part[0].stop, window=window, masked=True)
    return np.asarray(masked.astype(float).filled(np.nan))
