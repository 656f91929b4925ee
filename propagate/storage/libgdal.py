"""The GDAL library that rasterio has loaded, for the few calls that rasterio does not offer."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import itertools
import sys
from pathlib import Path

import rasterio
import rasterio._env


@functools.cache
def libgdal() -> ctypes.CDLL | None:
    """The loaded library, or None if it cannot be found."""
    for path in _candidates():
        try:
            library = ctypes.CDLL(path)
            library.CPLGetConfigOptions.restype = ctypes.POINTER(ctypes.c_char_p)
            library.CSLDestroy.argtypes = [ctypes.c_void_p]
        except (OSError, AttributeError):
            continue
        return library
    return None


def _candidates() -> list[str]:
    if sys.platform != "win32":
        return [rasterio._env.__file__]  # a symbol is looked for in all that this links to
    in_wheel = Path(rasterio.__file__).parent.with_name("rasterio.libs").glob("gdal*.dll")
    return [str(one) for one in (*in_wheel, ctypes.util.find_library("gdal")) if one]


def options_set_in_gdal() -> dict[str, str]:
    """GDAL's options for the whole process: from a gdalrc file, or from a call to set one."""
    if (library := libgdal()) is None or not (listed := library.CPLGetConfigOptions()):
        return {}
    items = list(itertools.takewhile(bool, (listed[k] for k in itertools.count())))
    library.CSLDestroy(listed)
    pairs = (item.decode(errors="replace").partition("=") for item in items)
    return {name: value for name, _, value in pairs}
