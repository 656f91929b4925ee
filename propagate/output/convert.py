"""Any other format or creation option: GDAL copies our GeoTIFF, disk to disk, in flat memory."""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio.io import DatasetReader

from propagate.errors import PropagateError, unknown
from propagate.output.draft import Stage
from propagate.output.geotiff import GeoTiffWriter, Tiles
from propagate.output.target import Target
from propagate.output.variable import Variable
from propagate.raster.grid import Grid
from propagate.raster.window import windows
from propagate.sources.gdal_errors import GDAL_ERRORS, gdal_reason
from propagate.sources.gdal_settings import small_cache

_LOSSLESS_CODECS = ("DEFLATE", "LZW", "ZSTD", "LZMA", "PACKBITS", "NONE")
_LOSSLESS_OPTIONS = {
    *("COMPRESS", "PREDICTOR", "LEVEL", "ZLEVEL", "ZSTD_LEVEL", "NUM_THREADS", "BIGTIFF"),
    *("TILED", "BLOCKSIZE", "BLOCKXSIZE", "BLOCKYSIZE", "INTERLEAVE", "SPARSE_OK"),
    *("RESAMPLING", "OVERVIEW_RESAMPLING", "OVERVIEWS", "OVERVIEW_COUNT"),
}


def gtiff_defaults(variable: Variable) -> dict[str, str]:
    """The creation options that describe what `GeoTiffWriter` makes."""
    return {
        "TILED": "YES",
        "BLOCKXSIZE": str(variable.tile),
        "BLOCKYSIZE": str(variable.tile),
        "INTERLEAVE": "BAND",
        "COMPRESS": "DEFLATE",
        "ZLEVEL": "1",
        "PREDICTOR": "2" if variable.packing else "3",
    }


def _options(target: Target, variable: Variable, threads: int) -> dict[str, str]:
    given = target.creation_options
    if target.format == "GTiff":
        defaults = gtiff_defaults(variable)
        if given.get("TILED", "YES").upper() in ("NO", "FALSE", "OFF"):
            del defaults["BLOCKXSIZE"], defaults["BLOCKYSIZE"]
    elif target.format == "COG":
        defaults = {
            "COMPRESS": "DEFLATE",
            "LEVEL": "1",
            "PREDICTOR": "YES",
            "RESAMPLING": "AVERAGE",
        }
    else:
        return dict(given)
    codec = given.get("COMPRESS", "DEFLATE").upper()
    unsuited = {"ZLEVEL", "LEVEL"} if codec != "DEFLATE" else set()
    unsuited |= {"PREDICTOR"} if codec not in ("DEFLATE", "LZW", "ZSTD") else set()
    defaults = {name: value for name, value in defaults.items() if name not in unsuited}
    return defaults | {"BIGTIFF": "IF_SAFER", "NUM_THREADS": str(threads)} | dict(given)


def try_options(target: Target, variable: Variable) -> None:
    """On a small raster, before the work. GDAL only warns of an option that it will ignore."""
    if target.format in ("GTiff", "COG") and not target.creation_options:
        return
    driver, complaints, logger = (
        _driver(target.format),
        _Complaints(),
        logging.getLogger("rasterio"),
    )
    profile = {
        "width": 16,
        "height": 16,
        "count": min(variable.frame.bands, 5),
        "dtype": variable.dtype,
    }
    with tempfile.TemporaryDirectory() as scratch:
        source, trial = (
            os.path.join(scratch, name) for name in ("source", os.path.basename(target.path))
        )
        grid = {"crs": "EPSG:4326", "transform": Affine(1, 0, 0, 0, -1, 16)}
        rasterio.open(source, "w", "GTiff", **grid, **profile).close()
        logger.addHandler(complaints)
        try:
            rasterio.shutil.copy(
                source, trial, driver, strict=True, **_options(target, variable, 1)
            )
        except GDAL_ERRORS as error:
            complaints.messages.append(gdal_reason(error))
        finally:
            logger.removeHandler(complaints)
    if complaints.messages:
        raise PropagateError(
            f"GDAL cannot write {driver} as asked: {complaints.messages[0]}. "
            "Check --format, --dtype and --co."
        )


class ConvertingWriter:
    def __init__(self, stage: Stage, variable: Variable, target: Target, threads: int) -> None:
        self._source, self._path = os.path.join(stage.scratch, "source.tif"), stage.path
        self._driver, self._options = _driver(target.format), _options(target, variable, threads)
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
                if not (changed or np.array_equal(_read(source, part), _read(copy, part), True)):
                    changed = "values or their mask"
        if changed:
            raise PropagateError(
                f"{self._driver} with these options changes the verified {changed}, so nothing was "
                "saved. Choose lossless options or another format. For a picture, use --quicklook."
            )

    def close(self) -> None:
        self._inner.close()


def _read(dataset: DatasetReader, part: tuple[slice, ...]) -> Any:
    window = tuple((along.start, along.stop) for along in part[1:])
    return dataset.read(part[0].stop, window=window, masked=True).astype(float).filled(np.nan)


def _driver(name: str) -> str:
    with rasterio.Env() as env:
        drivers = {driver.lower(): driver for driver in env.drivers()}
    if name.lower() in ("vrt", "mem"):
        raise PropagateError(f"the format {name} stores no pixels. Choose GTiff, COG or another.")
    if name.lower() not in drivers:
        raise unknown("format", name, drivers.values())
    return str(drivers[name.lower()])


class _Complaints(logging.Handler):
    """Collects GDAL's warnings from the current thread."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.messages.append(
                record.getMessage().partition(" in ")[2].rstrip(".") or record.getMessage()
            )
