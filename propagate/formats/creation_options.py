"""GDAL's drivers and creation options: the defaults, and a trial of the user's own."""

from __future__ import annotations

import logging
import os
import tempfile
import threading

from affine import Affine

from propagate.errors import PropagateError, unknown
from propagate.formats.target import Target
from propagate.formats.variable import Variable
from propagate.storage.libgdal import gdal_errors, gdal_reason

COG_DEFAULTS = {"COMPRESS": "DEFLATE", "LEVEL": "1", "PREDICTOR": "YES", "RESAMPLING": "AVERAGE"}
"""The creation options that describe what `CogWriter` makes."""
_MOST_VALUES_IN_A_TILE = 2**22


def gtiff_defaults(variable: Variable) -> dict[str, str]:
    """The creation options that describe what `GeoTiffWriter` makes."""
    return {
        "TILED": "YES",
        "BLOCKXSIZE": str(variable.tile[-1]),
        "BLOCKYSIZE": str(variable.tile[-1]),
        "INTERLEAVE": "BAND",
        "COMPRESS": "DEFLATE",
        "ZLEVEL": "1",
        "PREDICTOR": "2" if variable.packing else "3",
    }


def _cog_tile_side(variable: Variable) -> int:
    """Smaller for many bands, since each tile of GDAL's COG driver holds all of them."""
    side = 512
    while side > 128 and variable.frame.bands * side**2 > _MOST_VALUES_IN_A_TILE:
        side //= 2
    return side


def creation_options_for(target: Target, variable: Variable, threads: int) -> dict[str, str]:
    """The user's creation options, over those of our defaults that suit them."""
    by_user = target.creation_options
    if target.format == "GTiff":
        defaults = gtiff_defaults(variable)
        if by_user.get("TILED", "YES").upper() in ("NO", "FALSE", "OFF"):
            del defaults["BLOCKXSIZE"], defaults["BLOCKYSIZE"]
    elif target.format == "COG":
        defaults = COG_DEFAULTS | {"BLOCKSIZE": str(_cog_tile_side(variable))}
        if variable.is_categorical:
            defaults["RESAMPLING"] = "NEAREST"
    else:
        return dict(by_user)
    codec = by_user.get("COMPRESS", "DEFLATE").upper()
    if codec != "DEFLATE":
        defaults.pop("ZLEVEL", None)
        defaults.pop("LEVEL", None)
    if codec not in ("DEFLATE", "LZW", "ZSTD"):
        del defaults["PREDICTOR"]
    return defaults | {"BIGTIFF": "IF_SAFER", "NUM_THREADS": str(threads)} | dict(by_user)


def try_options(target: Target, variable: Variable) -> None:
    """Write a small raster as asked, and raise if GDAL fails or warns.

    This comes before the work. GDAL only warns of an option that it will ignore.
    """
    if target.format in ("GTiff", "COG") and not target.creation_options:
        return
    import rasterio.shutil

    driver = driver_named(target.format)
    complaints, logger = _Complaints(), logging.getLogger("rasterio")
    options, bands = creation_options_for(target, variable, 1), min(variable.frame.bands, 5)
    with tempfile.TemporaryDirectory() as scratch:
        source = os.path.join(scratch, "source")
        trial = os.path.join(scratch, os.path.basename(target.path))
        grid = {"crs": "EPSG:4326", "transform": Affine(1, 0, 0, 0, -1, 16)}
        rasterio.open(source, "w", "GTiff", 16, 16, bands, dtype=variable.dtype, **grid).close()
        logger.addHandler(complaints)
        try:
            rasterio.shutil.copy(source, trial, driver, strict=True, **options)
        except gdal_errors() as error:
            complaints.messages.append(gdal_reason(error))
        finally:
            logger.removeHandler(complaints)
    if complaints.messages:
        raise PropagateError(
            f"GDAL cannot write {driver} as asked: {complaints.messages[0]}. "
            "Check `format`, `dtype` and `co`."
        )


def driver_named(name: str) -> str:
    """GDAL's own spelling of a driver's name."""
    import rasterio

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
            text = record.getMessage()  # as in "CPLE_NotSupported in ..."
            self.messages.append(text.partition(" in ")[2].rstrip(".") or text)
