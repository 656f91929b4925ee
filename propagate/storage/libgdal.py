"""The GDAL library that rasterio has loaded, for the few calls that rasterio does not offer."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import io
import itertools
import os
import sys
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, cast

_SIGNATURES = (
    ("CPLGetConfigOptions", ctypes.POINTER(c_char_p)),
    ("CSLAddString", c_void_p, c_void_p, c_char_p),
    ("CSLDestroy", None, c_void_p),
    ("VSIFOpenL", c_void_p, c_char_p, c_char_p),
    ("VSIFCloseL", c_int, c_void_p),
    ("VSIFReadL", c_size_t, c_void_p, c_size_t, c_size_t, c_void_p),
    ("VSIFSeekL", c_int, c_void_p, c_uint64, c_int),
    ("VSIFTellL", c_uint64, c_void_p),
    ("VSIStatExL", c_int, c_char_p, c_void_p, c_int),
)
"""Each function's name, result and arguments."""
_EXISTS = 1


@functools.cache
def libgdal() -> ctypes.CDLL | None:
    """The loaded library, or None if it cannot be found."""
    for path in _candidates():
        try:
            library = ctypes.CDLL(path)
            for name, result, *arguments in _SIGNATURES:
                getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
        except (OSError, AttributeError):
            continue
        return library
    return None


def _candidates() -> list[str]:
    import rasterio._env

    if sys.platform != "win32":
        return [rasterio._env.__file__]  # a symbol is looked for in all that this links to
    in_wheel = Path(rasterio.__file__).parent.with_name("rasterio.libs").glob("gdal*.dll")
    return [str(library) for library in (*in_wheel, ctypes.util.find_library("gdal")) if library]


def options_set_in_gdal() -> dict[str, str]:
    """GDAL's options for the whole process: from a gdalrc file, or from a call to set one."""
    if (library := libgdal()) is None or not (listed := library.CPLGetConfigOptions()):
        return {}
    items = list(itertools.takewhile(bool, (listed[k] for k in itertools.count())))
    library.CSLDestroy(listed)
    pairs = (item.decode(errors="replace").partition("=") for item in items)
    return {name: value for name, _, value in pairs}


def is_virtual(name: str) -> bool:
    """Whether it lies in one of GDAL's virtual file systems, as an archive's member does."""
    return name.startswith("/vsi") and not os.path.exists(name) and libgdal() is not None


def virtual_file_exists(name: str) -> bool:
    status = ctypes.create_string_buffer(1024)  # larger than any system's `struct stat`
    return is_virtual(name) and not cast(ctypes.CDLL, libgdal()).VSIStatExL(
        os.fsencode(name), status, _EXISTS
    )


class GdalFile(io.RawIOBase):
    """A file of one of GDAL's virtual file systems, as a Python file."""

    def __init__(self, name: str) -> None:
        self._gdal = cast(ctypes.CDLL, libgdal())
        self._handle = self._gdal.VSIFOpenL(os.fsencode(name), b"rb")
        if not self._handle:
            raise FileNotFoundError(name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._gdal.VSIFTellL(self._handle))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._gdal.VSIFSeekL(self._handle, 0, whence)
        origin = 0 if whence == io.SEEK_SET else self.tell()
        self._gdal.VSIFSeekL(self._handle, origin + offset, io.SEEK_SET)
        return self.tell()

    def readinto(self, buffer: Any) -> int:
        target = (ctypes.c_char * memoryview(buffer).nbytes).from_buffer(buffer)
        return int(self._gdal.VSIFReadL(target, 1, len(target), self._handle))

    def close(self) -> None:
        if self._handle:
            self._gdal.VSIFCloseL(self._handle)
            self._handle = None
        super().close()


def gdal_errors() -> tuple[type[Exception], ...]:
    """The errors that a call into GDAL may raise. In an `except`, it imports only on an error."""
    from rasterio._err import CPLE_BaseError  # what rasterio.shutil and rasterio.warp raise
    from rasterio.errors import RasterioError

    return RasterioError, CPLE_BaseError, OSError


def gdal_reason(error: BaseException) -> str:
    """GDAL's own words. rasterio's outermost message is often only "see previous exception"."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().rstrip(".")
