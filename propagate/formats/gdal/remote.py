"""GDAL reads remote objects through the storage services, and not with its own client.

Its own takes a failed request for a file that is absent, checks no ETag, and cannot be stopped.
"""

from __future__ import annotations

import contextvars
import io
import os
import posixpath
import re
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, TypeVar

import rasterio
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from propagate.formats import sidecars
from propagate.formats.gdal import plugin, vrt_text
from propagate.formats.gdal.plugin import PREFIX
from propagate.paths import (
    as_address,
    is_address,
    names_a_server,
    split_folder,
    split_query,
    with_suffix,
)
from propagate.storage.libgdal import virtual_file_exists
from propagate.storage.protocols import is_remote
from propagate.storage.service import Span
from propagate.storage.settings import Settings
from propagate.storage.snapshot import File, RemoteObject, Snapshot, open_binary
from propagate.storage.trust import settings_toward
from propagate.storage.waiting import stopped_by_signals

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
        """A name has a query's number, so that no credential reaches GDAL or its messages."""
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
                self._require_what_gdal_missed(error)
                raise
            finally:
                if self._failure is not None:  # for good, since GDAL remembers what it concluded
                    raise self._failure from None

    def _prepare_for_callbacks(self) -> None:
        """Hold signals back, since no exception may cross GDAL's calls into Python."""
        if not self._is_prepared:
            self._stack.enter_context(stopped_by_signals())
            self._context, self._is_prepared = contextvars.copy_context(), True

    def _require_what_gdal_missed(self, error: BaseException) -> None:
        """Ask again for a VRT's missing source, so that the error has the server's answer."""
        said = with_real_names(f"{error} {error.__cause__} ")
        for address, state in self.snapshot.states.copy().items():
            if state is None and re.search(rf"{re.escape(split_query(address)[0])}:?\s", said):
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
        plugin.install(_Files)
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
            may_ask = is_known or has_allowed_ending(path, self.snapshot.settings)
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
            return _Reader(
                self, open_binary(file), file if isinstance(file, RemoteObject) else None
            )
        if path not in self._vrts:
            with open_binary(file) as opened:
                self._vrts[path] = vrt_text.with_sources_renamed(opened.read(), path, self.name_for)
        return _Reader(self, io.BytesIO(self._vrts[path]), None)

    def siblings(self, name: str) -> list[str] | None:
        """The files beside a TIFF. GDAL would otherwise ask for dozens of names in turn."""
        path = self.path_of(name)
        settings = self.snapshot.settings
        if wants_no_sidecars(settings) or self._looks_for_all_sidecars or not is_address(path):
            return None
        own_name = split_folder(path)[1]
        if own_name.endswith((sidecars.MASK, sidecars.OVERVIEWS)):
            return [own_name]
        if not sidecars.is_tiff(own_name):
            return None
        found = self.snapshot.find_all(sidecars_to_ask_for(path, settings))
        return [own_name, *(split_folder(one.address)[1] for one in found)]


def settings_for_gdal(path: str, settings: Settings) -> Settings:
    """GDAL's own client sends its credentials to any host, so it gets them only if all are trusted.

    The hosts that a remote VRT leads to are not known beforehand.
    """
    if settings.trust is None:
        return settings
    names = (path, *vrt_text.sources_of(path))
    remote = [one for one in names if names_a_server(one) or is_address(one)]
    own = [
        settings_toward(one, settings) for one in remote if not is_remote(as_address(one), settings)
    ]
    is_safe = own and not any(map(vrt_text.is_vrt, remote)) and all(one != settings for one in own)
    return own[0] if is_safe else settings


def wants_no_sidecars(settings: Settings) -> bool:
    return settings.text("GDAL_DISABLE_READDIR_ON_OPEN").upper() == "EMPTY_DIR"


def has_allowed_ending(address: str, settings: Settings) -> bool:
    """Whether GDAL's setting for the endings of remote files lets a server be asked for this."""
    endings = settings.text("CPL_VSIL_CURL_ALLOWED_EXTENSIONS").lower().replace(",", " ").split()
    name = split_folder(address)[1].lower()
    return (
        not endings or name.endswith(tuple(endings)) or ("{noext}" in endings and "." not in name)
    )


def sidecars_to_ask_for(address: str, settings: Settings) -> list[str]:
    is_tiff = sidecars.is_tiff(address)
    names = sidecars.of_remote_tiff(address) if is_tiff else [with_suffix(address, sidecars.PAM)]
    allowed = [one for one in names if has_allowed_ending(one, settings)]
    return [] if wants_no_sidecars(settings) else allowed


class _Reader:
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


class _Files:
    """The file system that GDAL sees. A name says which visit it belongs to."""

    def open(self, name: str) -> _Reader | None:
        visit = _visit_of(PREFIX + name)
        return None if visit is None else visit.guarded(lambda: visit.reader(name))

    def siblings(self, name: str) -> list[str] | None:
        visit = _visit_of(PREFIX + name)
        return None if visit is None else visit.guarded(lambda: visit.siblings(name))


def _visit_of(name: str) -> Visit | None:
    if not _NAME.match(name):
        return None
    return _visits.get(name.removeprefix(PREFIX).partition("/")[0])


def real_name(name: str) -> str:
    """The path or address behind a name of GDAL's."""
    visit = _visit_of(name)
    return visit.path_of(name) if visit else name


def with_real_names(text: str) -> str:
    return _NAME.sub(lambda found: split_query(real_name(found[0]))[0], text)


def file_named(name: str) -> File | None:
    """What GDAL reads under this name, if that is one file: here, remote or in an archive."""
    if (visit := _visit_of(name)) is None:
        return name if os.path.isfile(name) or virtual_file_exists(name) else None
    is_sidecar = name.endswith((sidecars.MASK, sidecars.OVERVIEWS))
    if is_sidecar and wants_no_sidecars(visit.snapshot.settings):
        return None
    return visit.file(visit.path_of(name))
