"""GDAL reads remote objects through the storage services, and not with its own client.

That client takes a failed request for a file that is absent, checks no ETag, and cannot be stopped.

A `Visit` gives GDAL names under `PREFIX`, a virtual file system whose callbacks lead back to it.
That is installed once. rasterio's `opener` would change GDAL's table of file systems at each
opening, which is not safe among threads.
"""

from __future__ import annotations

import contextvars
import ctypes
import io
import os
import posixpath
import re
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import BinaryIO, TypeVar

import rasterio
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from propagate.formats import signatures
from propagate.formats.gdal import vrt_text
from propagate.paths import (
    as_address,
    display_name,
    is_address,
    names_a_server,
    split_folder,
    split_query,
    with_suffix,
)
from propagate.storage.libgdal import libgdal, virtual_file_exists
from propagate.storage.protocols import is_remote
from propagate.storage.service import Span
from propagate.storage.settings import Settings, settings_toward
from propagate.storage.snapshot import File, RemoteObject, Snapshot, open_binary
from propagate.storage.waiting import stopped_by_signals

PREFIX = "/vsipropagate/"

_EMPTY_FILE = b"/vsimem/propagate-empty"
_FAILED = -1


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
    """The callbacks that GDAL is given. None may raise, since GDAL would not hear of it.

    A handle is an empty file in GDAL's memory, which keeps the position, so that GDAL closes it
    with no call into Python. It closes a VRT's sources under a lock, for which another thread may
    be waiting with the GIL; and some files only once Python has ended.
    """

    def __init__(self, gdal: ctypes.CDLL) -> None:
        self._gdal = gdal
        self._readers: dict[int, _Reader] = {}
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
        if (reader := _ask_visit(name, Visit.reader)) is None:
            return _FAILED
        # Each system lays `struct stat` out in its own way, so GDAL is made to fill it in.
        stand_in = b"/vsisubfile/0_%d,%s" % (reader.size, _EMPTY_FILE)
        return int(self._gdal.VSIStatExL(stand_in, status, flags))

    def _open(self, _: int, name: bytes, mode: bytes) -> int | None:
        is_for_reading = mode.startswith(b"r") and b"+" not in mode
        reader = _ask_visit(name, Visit.reader) if is_for_reading else None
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
        for sibling in _ask_visit(name, Visit.siblings) or ():
            listed = self._gdal.CSLAddString(listed, sibling.encode())
        return listed


_lock = threading.Lock()
_installed: list[_Plugin] = []


Result = TypeVar("Result")

_LOCAL = "local"
_NAME = re.compile(rf"{PREFIX}[0-9a-f]{{32}}/\d+/[^\s'\",]*")
"""A name for GDAL: the prefix, a visit's token, a query's number, the protocol and the rest."""

_visits: weakref.WeakValueDictionary[str, Visit] = weakref.WeakValueDictionary()


class Visit:
    """One thread's use of GDAL on one input. The names that it gives live as long as it does."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._token = snapshot, uuid.uuid4().hex
        self._queries = [""]
        """A name has only its query's number in this list, so that GDAL sees no credential."""
        self._vrts: dict[str, bytes] = {}
        self._failure: BaseException | None = None
        self._context = contextvars.copy_context()
        self._stack, self._is_prepared = ExitStack(), False
        self._looks_for_all_sidecars = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Wrap calls to GDAL, and raise any failure of a request, whatever GDAL made of it."""
        with ExitStack() as self._stack:
            self._is_prepared = False
            if self._token in _visits:
                self._prepare_for_callbacks()
            try:
                yield
            except RasterioError as error:
                self._raise_for_missing_source(error)
                raise
            finally:
                if self._failure is not None:  # each time, since GDAL remembers a file as absent
                    raise self._failure from None

    def _prepare_for_callbacks(self) -> None:
        """Hold signals back, since no exception may cross GDAL's calls into Python."""
        if not self._is_prepared:
            self._stack.enter_context(stopped_by_signals())
            self._context, self._is_prepared = contextvars.copy_context(), True

    def _raise_for_missing_source(self, error: BaseException) -> None:
        """Ask again for a VRT's missing source, so that the error has the server's answer."""
        message = with_real_names(f"{error} {error.__cause__} ")
        for address, state in self.snapshot.states.copy().items():
            if state is None and re.search(rf"{re.escape(split_query(address)[0])}:?\s", message):
                self.snapshot.require(address)

    def open(self, path: str) -> DatasetReader:
        name = self.name_for(path)
        if name != path and is_address(path):
            self.snapshot.require(path)  # GDAL would say no more than that it is absent
        dataset = rasterio.open(name, sharing=False)
        if name != path and dataset.transform.is_identity and not self._looks_for_all_sidecars:
            dataset.close()  # its place may be in a world file, or in one with RPCs
            self._looks_for_all_sidecars = True
            return self.open(path)
        return dataset

    def name_for(self, path: str) -> str:
        """What GDAL is to open. A path that leads to no server stays as it is."""
        address = as_address(path)
        if self._is_remote(address):
            bare, query = split_query(address)
            return self._name(query, bare.replace("://", "/", 1))
        if any(map(self._is_remote, vrt_text.sources_of(path))):
            return self._name("", f"{_LOCAL}/{os.path.realpath(path)}")
        return path

    def _is_remote(self, name: str) -> bool:
        return is_remote(as_address(name), self.snapshot.settings)

    def _name(self, query: str, rest: str) -> str:
        with _lock:
            if not _installed and (gdal := libgdal()) is not None:
                _installed.append(_Plugin(gdal))
        _visits[self._token] = self
        self._prepare_for_callbacks()
        if query not in self._queries:
            self._queries.append(query)
        return f"{PREFIX}{self._token}/{self._queries.index(query)}/{rest}"

    def path_of(self, name: str) -> str:
        """The inverse of `name_for`, also of the names that GDAL derives from one."""
        _, number, protocol, rest = (*name.removeprefix(PREFIX).split("/", 3), "", "", "")[:4]
        if protocol == _LOCAL:
            return rest
        rest = posixpath.normpath(rest) if re.search(r"/\.\.?/", rest) else rest
        return f"{protocol}://{rest}{self._queries[int(number)]}"

    def file(self, path: str) -> File | None:
        if is_address(path):
            is_known = self.snapshot.states.get(path) is not None
            may_ask = is_known or _has_allowed_ending(path, self.snapshot.settings)
            return self.snapshot.find(path) if may_ask else None
        return path if os.path.isfile(path) else None

    def guarded(self, call: Callable[[], Result]) -> Result | None:
        """Run a call from GDAL, which may come on any thread, and keep its failure for later."""
        try:
            return None if self._failure else self._context.copy().run(call)
        except BaseException as error:
            self._failure = error
            return None

    def reader(self, name: str) -> _Reader | None:
        path = self.path_of(name)
        if (file := self.file(path)) is None:
            return None
        if not vrt_text.is_vrt(path):
            remote = file if isinstance(file, RemoteObject) else None
            return _Reader(self, open_binary(file), remote)
        if path not in self._vrts:
            with open_binary(file) as opened:
                self._vrts[path] = vrt_text.with_sources_renamed(opened.read(), path, self.name_for)
        return _Reader(self, io.BytesIO(self._vrts[path]), None)

    def siblings(self, name: str) -> list[str] | None:
        """The files beside a TIFF. With None, GDAL asks for dozens of names in turn."""
        path = self.path_of(name)
        settings = self.snapshot.settings
        if _wants_no_sidecars(settings) or self._looks_for_all_sidecars or not is_address(path):
            return None
        file_name = split_folder(path)[1]
        if file_name.endswith((signatures.MASK, signatures.OVERVIEWS)):
            return [file_name]
        if not signatures.is_tiff(file_name):
            return None
        sidecars = self.snapshot.find_all(sidecars_to_ask_for(path, settings))
        return [file_name, *(split_folder(sidecar.address)[1] for sidecar in sidecars)]


def settings_for_gdal(path: str, settings: Settings) -> Settings:
    """GDAL's own client sends its credentials to any host, so it gets them only if all are trusted.

    The hosts that a remote VRT leads to are not known beforehand.
    """
    if settings.trust is None:
        return settings
    names = (path, *vrt_text.sources_of(path))
    remote = [name for name in names if names_a_server(name) or is_address(name)]
    toward_each = [
        settings_toward(address, settings)
        for address in remote
        if not is_remote(as_address(address), settings)
    ]
    is_safe = (
        toward_each
        and not any(map(vrt_text.is_vrt, remote))
        and all(narrowed != settings for narrowed in toward_each)
    )
    return toward_each[0] if is_safe else settings


def _wants_no_sidecars(settings: Settings) -> bool:
    return settings.text("GDAL_DISABLE_READDIR_ON_OPEN").upper() == "EMPTY_DIR"


def _has_allowed_ending(address: str, settings: Settings) -> bool:
    """Whether GDAL's setting for the endings of remote files lets a server be asked for this."""
    endings = settings.text("CPL_VSIL_CURL_ALLOWED_EXTENSIONS").lower().replace(",", " ").split()
    name = split_folder(address)[1].lower()
    return (
        not endings or name.endswith(tuple(endings)) or ("{noext}" in endings and "." not in name)
    )


def sidecars_to_ask_for(address: str, settings: Settings) -> list[str]:
    is_tiff = signatures.is_tiff(address)
    names = (
        signatures.of_remote_tiff(address) if is_tiff else [with_suffix(address, signatures.PAM)]
    )
    allowed = [name for name in names if _has_allowed_ending(name, settings)]
    return [] if _wants_no_sidecars(settings) else allowed


class _Reader:
    """A file that GDAL has opened. A read that fails gives None, and the visit keeps the error."""

    def __init__(self, visit: Visit, file: BinaryIO, remote: RemoteObject | None) -> None:
        self._visit, self._file, self._remote = weakref.ref(visit), file, remote
        self.size = file.seek(0, io.SEEK_END)

    def read(self, spans: Sequence[Span]) -> list[bytes] | None:
        visit = self._visit()
        return None if visit is None else visit.guarded(lambda: self._read(spans))

    def _read(self, spans: Sequence[Span]) -> list[bytes]:
        if self._remote is not None and len(spans) > 1:
            return self._remote.read_all(spans)
        contents = []
        for start, stop in spans:
            self._file.seek(min(start, self.size))
            contents.append(self._file.read(min(stop - start, self.size)))
        return contents


def _ask_visit(name: bytes, ask: Callable[[Visit, str], Result]) -> Result | None:
    """Pass a call of GDAL's to the visit that gave the name, which comes without `PREFIX`."""
    text = name.decode(errors="replace")
    visit = _visit_of(PREFIX + text)
    return None if visit is None else visit.guarded(lambda: ask(visit, text))


def _visit_of(name: str) -> Visit | None:
    if not _NAME.match(name):
        return None
    return _visits.get(name.removeprefix(PREFIX).partition("/")[0])


def real_name(name: str) -> str:
    """The path or address behind a name of GDAL's."""
    visit = _visit_of(name)
    return visit.path_of(name) if visit else name


def shown_name(name: str) -> str:
    """A name of GDAL's as a message shows it."""
    return display_name(real_name(name))


def with_real_names(text: str) -> str:
    return _NAME.sub(lambda match: split_query(real_name(match[0]))[0], text)


def file_named(name: str) -> File | None:
    """What GDAL reads under this name, if that is one file: here, remote or in an archive."""
    if (visit := _visit_of(name)) is None:
        return name if os.path.isfile(name) or virtual_file_exists(name) else None
    is_sidecar = name.endswith((signatures.MASK, signatures.OVERVIEWS))
    if is_sidecar and _wants_no_sidecars(visit.snapshot.settings):
        return None
    return visit.file(visit.path_of(name))
