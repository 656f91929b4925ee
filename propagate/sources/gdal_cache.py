"""The size of GDAL's block cache."""

import os
import threading

import rasterio.env

_CACHE_BYTES = 32 * 2**20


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
