"""Reach any protocol besides S3 and the web, such as gs:// or sftp://, through fsspec."""

from __future__ import annotations

import contextlib
import posixpath
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from propagate.errors import PropagateError
from propagate.paths import protocol_of, split_folder, within
from propagate.storage.service import (
    FORBIDDEN,
    NOT_FOUND,
    Changed,
    Failure,
    Listing,
    ObjectState,
    Span,
    StorageError,
    Taken,
    require_length,
    with_retries,
)
from propagate.storage.settings import Settings
from propagate.storage.waiting import cleaning_up

Result = TypeVar("Result")

_AZURE = ("az", "abfs", "abfss")
_OBJECT_STORES = ("gs", "gcs", *_AZURE)
"""These show an object only once it is whole, and can refuse to replace one."""
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "mtime", "last_modified", "LastModified"),
    *("modificationTime", "modify", "created", "time"),
)
_AZURE_LOGINS = {
    "AZURE_STORAGE_ACCOUNT": "account_name",  # these two are GDAL's names, and the rest adlfs's
    "AZURE_STORAGE_ACCESS_KEY": "account_key",
    **{
        f"AZURE_STORAGE_{option.upper()}": option
        for option in (
            *("account_name", "account_key", "connection_string", "sas_token"),
            *("client_id", "client_secret", "tenant_id"),
        )
    },
}


class FsspecService:
    """The `Service` for any protocol that fsspec has a file system for."""

    def __init__(self, settings: Settings, options: dict[str, Any]) -> None:
        self._settings, self._options = settings, options

    def state(self, address: str) -> ObjectState:
        return self._retried("read", address, _state_of)

    def read(self, address: str, span: Span | None, expected: ObjectState | None) -> bytes:
        def fetch(filesystem: Any, path: str) -> bytes:
            start, end = span or (None, None)
            content = bytes(filesystem.cat_file(path, start=start, end=end))
            if expected is not None and _state_of(filesystem, path) != expected:
                raise Changed.of(address)
            return require_length(content, span)

        return self._retried("read", address, fetch)

    def listing(self, folder: str, start: str, deep: bool, most: int | None) -> Listing | None:
        def list_entries(filesystem: Any, path: str) -> Listing:
            filesystem.invalidate_cache()
            try:
                if deep:
                    entries = list(filesystem.find(path, detail=True).values())
                else:
                    entries = filesystem.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return {}
            root = path.strip("/")
            named = {
                entry["name"].strip("/").removeprefix(root).lstrip("/"): entry for entry in entries
            }
            return {
                within(folder, name): None if entry["type"] == "directory" else _state_in(entry)
                for name, entry in named.items()
                if name and name.startswith(start)
            }

        return self._retried("list", folder, list_entries)

    def write(
        self, address: str, source: str | bytes, overwrite: bool, before_commit: Callable[[], None]
    ) -> None:
        if protocol_of(address) not in _OBJECT_STORES:
            self._write_and_rename(address, source, overwrite, before_commit)
            return
        before_commit()
        mode = {} if overwrite else {"mode": "create"}
        self._retried(
            "write", address, lambda filesystem, path: _send(filesystem, path, source, **mode)
        )

    def _write_and_rename(
        self, address: str, source: str | bytes, overwrite: bool, before_commit: Callable[[], None]
    ) -> None:
        """Write under a hidden name and rename, for a server that would show half a file."""
        folder, name = split_folder(address)
        hidden = f".{name}.{uuid.uuid4().hex}.partial"

        def beside(path: str) -> str:
            return posixpath.join(posixpath.dirname(path), hidden)

        def send_hidden(filesystem: Any, path: str) -> None:
            with contextlib.suppress(FileExistsError):
                filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            _send(filesystem, beside(path), source)

        def rename(filesystem: Any, path: str) -> None:
            filesystem.invalidate_cache()
            if not overwrite and filesystem.exists(path):
                raise FileExistsError(path)
            filesystem.mv(beside(path), path)

        try:
            self._retried("write", address, send_hidden)
            before_commit()
            self._retried("write", address, rename)
        except BaseException:
            with cleaning_up():
                self.delete(within(folder, hidden))
            raise

    def copy(self, source: str, target: str, size: int) -> bool:
        def duplicate(filesystem: Any, path: str) -> bool:
            filesystem.cp_file(path, filesystem._strip_protocol(target))
            return True

        return protocol_of(source) in _OBJECT_STORES and self._retried("copy", source, duplicate)

    def delete(self, address: str) -> None:
        try:
            self._retried("delete", address, lambda filesystem, path: filesystem.rm_file(path))
        except StorageError as error:
            if not error.is_not_found:
                raise

    def _retried(self, action: str, address: str, call: Callable[[Any, str], Result]) -> Result:
        options = self._options
        if protocol_of(address) in _AZURE and not options:
            options = _azure_login(self._settings)

        def request() -> Result:
            try:
                return call(*fsspec.core.url_to_fs(address, **options))
            except (Failure, PropagateError):
                raise
            except FileExistsError:
                raise Taken.of(address) from None
            except Exception as error:  # each protocol's library has errors of its own
                raise _as_failure(error, options) from None

        return with_retries(request, action, address, self._settings)


def _azure_login(settings: Settings) -> dict[str, Any]:
    """The login as options: adlfs sees neither GDAL's variables nor a worker's `Settings`."""
    login = {option: text for key, option in _AZURE_LOGINS.items() if (text := settings.text(key))}
    return {**login, "anon": True} if settings.is_on("AZURE_NO_SIGN_REQUEST") else login


def why_unavailable(address: str) -> str | None:
    """fsspec's reason for having no file system for an address. None if it has one."""
    try:
        fsspec.get_filesystem_class(protocol_of(address))
    except (ImportError, ValueError) as error:
        return str(error).rstrip(".")
    return None


def _send(filesystem: Any, path: str, source: str | bytes, **mode: str) -> None:
    if isinstance(source, bytes):
        filesystem.pipe_file(path, source, **mode)
    else:
        filesystem.put_file(source, path, **mode)


def _state_of(filesystem: Any, path: str) -> ObjectState:
    filesystem.invalidate_cache()
    entry = filesystem.info(path)
    if entry["type"] == "directory":
        raise FileNotFoundError(path)
    return _state_in(entry)


def _state_in(entry: dict[str, Any]) -> ObjectState:
    version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), "")
    if hasattr(version, "timestamp"):  # a listing may give the same time as a number
        version = version.timestamp()
    return ObjectState(int(entry["size"]), str(version).strip('"'), is_sure=bool(version))


def _as_failure(error: Exception, options: dict[str, Any]) -> Failure:
    """A library's error as a `Failure`, without the options' values, which may be secret."""
    if isinstance(error, FileNotFoundError):
        return Failure("no such file", NOT_FOUND)
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden:"):  # from gcsfs
        return Failure("no permission", FORBIDDEN)
    for name in ("status", "status_code", "code"):
        if isinstance(status := getattr(error, name, None), int) and status >= 400:
            return Failure.of_status(status)
    reason = str(error).partition("\n")[0].rstrip(".")
    for value in options.values():
        if isinstance(value, str) and len(value) > 3:
            reason = reason.replace(value, "...")
    may_pass = isinstance(error, ConnectionError | TimeoutError | EOFError)
    return Failure(reason or type(error).__name__, may_pass=may_pass)
