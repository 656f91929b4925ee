"""Let GDAL read Python files, as one of its virtual file systems.

rasterio's own `opener` changes GDAL's table of file systems at each opening, which is not safe
among threads. This is installed once.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Protocol

from propagate.storage.libgdal import libgdal
from propagate.storage.service import Span

PREFIX = "/vsipropagate/"

_EMPTY_FILE = b"/vsimem/propagate-empty"
_FAILED = -1


class Reader(Protocol):
    """An open file. It gives None for a failure and never raises, as GDAL would not hear of it."""

    size: int

    def read(self, spans: Sequence[Span]) -> list[bytes] | None: ...


class FileSystem(Protocol):
    """What GDAL sees under `PREFIX`. Its names come without that, and it never raises."""

    def open(self, name: str) -> Reader | None: ...

    def siblings(self, name: str) -> list[str] | None:
        """The only files beside it that GDAL need look at. None leaves GDAL to ask for each."""


_Stat = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_int)
_Open = CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_char_p)
_Seek = CFUNCTYPE(c_int, c_void_p, c_uint64, c_int)
_Read = CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_size_t, c_size_t)
_ReadRanges = CFUNCTYPE(
    c_int, c_void_p, c_int, POINTER(c_void_p), POINTER(c_uint64), POINTER(c_size_t)
)
_IsAtEnd = CFUNCTYPE(c_int, c_void_p)
_Siblings = CFUNCTYPE(c_void_p, c_void_p, c_char_p)


class _Callbacks(ctypes.Structure):
    """The start of VSIFilesystemPluginCallbacksStruct, which only ever grows at its end."""

    _fields_ = [
        (name, c_void_p)
        for name in (
            *("user_data", "stat", "unlink", "rename", "mkdir", "rmdir", "read_dir", "open"),
            *("tell", "seek", "read", "read_multi_range", "get_range_status", "eof", "write"),
            *("flush", "truncate", "close", "buffer_size", "cache_size", "sibling_files"),
        )
    ]


class _Plugin:
    """The callbacks that GDAL is given.

    A handle is an empty file in GDAL's memory, which keeps the position, so that GDAL closes it
    with no call into Python. It closes a VRT's sources under a lock, for which another thread may
    be waiting with the GIL; and some files only once Python has ended.
    """

    def __init__(self, gdal: ctypes.CDLL, files: FileSystem) -> None:
        self._gdal, self._files = gdal, files
        self._readers: dict[int, Reader] = {}
        """By handle. An entry stays until GDAL uses that address for another."""
        self._at_end: set[int] = set()
        gdal.VSIAllocFilesystemPluginCallbacksStruct.restype = POINTER(_Callbacks)
        gdal.VSIFCloseL(gdal.VSIFOpenL(_EMPTY_FILE, b"wb"))
        # GDAL keeps pointers to these and to the prefix.
        self._prefix = PREFIX.encode()
        self._functions = {
            "stat": _Stat(self._stat),
            "open": _Open(self._open),
            "tell": gdal.VSIFTellL,
            "seek": _Seek(self._seek),
            "read": _Read(self._read),
            "read_multi_range": _ReadRanges(self._read_ranges),
            "eof": _IsAtEnd(lambda handle: handle in self._at_end),
            "close": gdal.VSIFCloseL,
            "sibling_files": _Siblings(self._siblings),
        }
        callbacks = gdal.VSIAllocFilesystemPluginCallbacksStruct()
        for name, function in self._functions.items():
            setattr(callbacks.contents, name, ctypes.cast(function, c_void_p))
        gdal.VSIInstallPluginHandler(self._prefix, callbacks)

    def _stat(self, _: int, name: bytes, status: int, flags: int) -> int:
        if (reader := self._files.open(name.decode(errors="replace"))) is None:
            return _FAILED
        # Each system lays `struct stat` out in its own way, so GDAL is made to fill it in.
        stand_in = b"/vsisubfile/0_%d,%s" % (reader.size, _EMPTY_FILE)
        return int(self._gdal.VSIStatExL(stand_in, status, flags))

    def _open(self, _: int, name: bytes, mode: bytes) -> int | None:
        is_for_reading = mode.startswith(b"r") and b"+" not in mode
        reader = self._files.open(name.decode(errors="replace")) if is_for_reading else None
        if reader is None:
            return None
        handle: int = self._gdal.VSIFOpenL(_EMPTY_FILE, b"rb")
        self._readers[handle] = reader
        self._at_end.discard(handle)
        return handle

    def _seek(self, handle: int, offset: int, whence: int) -> int:
        origin = (0, self._gdal.VSIFTellL(handle), self._readers[handle].size)[whence]
        self._at_end.discard(handle)
        return int(self._gdal.VSIFSeekL(handle, (origin + offset) % 2**64, 0))

    def _read(self, handle: int, buffer: int, size: int, count: int) -> int:
        start = self._gdal.VSIFTellL(handle)
        (content,) = self._readers[handle].read([(start, start + size * count)]) or [b""]
        ctypes.memmove(buffer, content, len(content))
        self._gdal.VSIFSeekL(handle, start + len(content), 0)
        if len(content) < size * count:
            self._at_end.add(handle)
        return len(content) // max(size, 1)

    def _read_ranges(
        self,
        handle: int,
        count: int,
        buffers: Sequence[int],
        starts: Sequence[int],
        sizes: Sequence[int],
    ) -> int:
        spans = [(starts[k], starts[k] + sizes[k]) for k in range(count)]
        contents = self._readers[handle].read(spans) or []
        if list(map(len, contents)) != sizes[:count]:
            return _FAILED
        for k, content in enumerate(contents):
            ctypes.memmove(buffers[k], content, len(content))
        return 0

    def _siblings(self, _: int, name: bytes) -> int | None:
        listed = None
        for sibling in self._files.siblings(name.decode(errors="replace")) or ():
            listed = self._gdal.CSLAddString(listed, sibling.encode())
        return listed


_lock = threading.Lock()
_installed: list[_Plugin] = []


def install(make_files: Callable[[], FileSystem]) -> None:
    """Give GDAL the file system. Only the first call counts."""
    with _lock:
        if not _installed and (gdal := libgdal()) is not None:
            _installed.append(_Plugin(gdal, make_files()))
