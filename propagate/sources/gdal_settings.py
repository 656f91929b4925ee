"""GDAL's configuration: the user's own, a few safer defaults, and the size of its cache."""

import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import rasterio
import rasterio.env
from rasterio.errors import NotGeoreferencedWarning

_CACHE_BYTES = 32 * 2**20
_SETTING_PREFIXES = ("GDAL_", "CPL_", "VSI", "GTIFF_", "AWS_", "AZURE_", "GS_", "OSS_", "SWIFT_")
_OF_THIS_MACHINE = ("GDAL_DATA", "GDAL_DRIVER_PATH", "GDAL_CURL_CA_BUNDLE", "GDAL_CACHEMAX")
_DEFAULTS = {
    # A VRT's sources are otherwise shared between threads, which GDAL does not allow.
    "VRT_SHARED_SOURCE": "0",
    # GDAL otherwise serves a replaced object's old bytes for as long as the process lives.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/:/vsigs/:/vsiaz/",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
}
_FIXED = {
    # GDAL otherwise turns some of GRIB's kelvins into °C, and only relabels others.
    "GRIB_NORMALIZE_UNITS": "NO",
    # A VRT's own threads would not see these settings.
    "VRT_NUM_THREADS": "1",
}


# Unreferenced rasters are ordinary input, and `catch_warnings` is not safe among threads.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


class Settings(dict[str, Any]):
    """GDAL's configuration, which may hold credentials and so does not print."""

    def __repr__(self) -> str:
        return "<GDAL settings>"


def current_settings() -> Settings:
    """The user's configuration, to be applied in whichever thread or process reads."""
    found = {key: value for key, value in os.environ.items() if key.startswith(_SETTING_PREFIXES)}
    found |= rasterio.env.getenv() if rasterio.env.hasenv() else {}
    users = {key: value for key, value in found.items() if key not in _OF_THIS_MACHINE}
    return Settings(_DEFAULTS | users | _FIXED)


@contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    with rasterio.Env():
        rasterio.env.setenv(**settings)  # Env itself refuses AWS keys
        yield


class _SmallCache:
    """Shrinks GDAL's block cache while any run is under way, unless the user has sized it.

    Every block is read once, so the default of 5% of the machine's memory only fills up.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._previous: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            in_env = rasterio.env.hasenv() and "GDAL_CACHEMAX" in rasterio.env.getenv()
            if self._users == 1 and not in_env and "GDAL_CACHEMAX" not in os.environ:
                self._previous = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._previous is not None:
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", self._previous)
                self._previous = None


small_cache = _SmallCache()
