"""Publish a finished draft to a bucket, or to any other address that fsspec writes."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping

from propagate.errors import PropagateError
from propagate.output import lease
from propagate.output.lease import BucketFolder, Lease
from propagate.paths import display_name, is_address, is_on_the_web, real_path, split_folder, within
from propagate.sources.identity import files_under
from propagate.sources.signatures import is_zarr
from propagate.storage import lookup
from propagate.storage.protocols import service_for
from propagate.storage.service import Listing, Taken
from propagate.storage.settings import current_settings
from propagate.storage.waiting import cleaning_up, concurrently, letting_requests_land

_METADATA_IN_ORDER = (".zattrs", ".zarray", ".zmetadata", ".zgroup", "zarr.json")
"""A store opens once the last is there, so they are written in order and deleted in reverse."""
_CHUNKS_AT_ONCE = 8
_PART_OF_A_STORE = re.compile(r"(/[^/]+)?/\.z(attrs|array|metadata)|/[^/]+/\d+(\.\d+)*")


def require_writable_name(path: str) -> None:
    """Raise unless a path that is not local names an object in a bucket. No request is made."""
    if not is_address(path):
        raise PropagateError(
            f"cannot write to {path}: an output is a local file, or an address such as "
            "s3://bucket/name.tif."
        )
    if is_on_the_web(path):
        raise PropagateError(
            f"cannot write to {path}: a web address can only be read. Name a bucket by its own "
            "scheme, as in s3://bucket/name.tif."
        )
    if path.endswith("/") or (path.count("/") < 3 and not path.startswith("memory")):
        raise PropagateError(f"{path} names a bucket or a folder. Add the output's own name.")


def staging_folder(address: str) -> str:
    """The local folder in which an output for this address is built.

    It is always the same for one address, so that a run finds what a killed one has left.
    """
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = os.path.join(tempfile.gettempdir(), f"propagate-{user}")
    os.makedirs(root, 0o700, exist_ok=True)
    if hasattr(os, "getuid") and os.lstat(root).st_uid != user:
        raise PropagateError(f"{root} belongs to another user. Set TMPDIR to a folder of your own.")
    settings = current_settings()
    options = settings.options_for(address)
    endpoints = [
        *(one.get("endpoint_url") for one in (options, options.get("client_kwargs") or {})),
        *map(settings.text, ("AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
    ]
    key = repr((real_path(address), next(filter(None, endpoints), None)))
    return os.path.join(root, hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32])


def _lease_folder(address: str) -> str:
    folder, name = split_folder(address)
    return within(folder, f".{name}.partial")


def is_claimed(address: str) -> bool:
    """Whether a run is publishing to this address, or was killed while it did."""
    return lookup.is_file(within(_lease_folder(address), lease.NAME.format(0)))


def is_unfinished_store(address: str) -> bool:
    """Whether all that is there is what a run leaves that is stopped while it sends a store."""
    if is_zarr(address):
        return False
    keys = (key.removeprefix(address) for key in lookup.listing(address, deep=True) or ())
    return all(map(_PART_OF_A_STORE.fullmatch, keys))


def require_listing(address: str) -> Listing | None:
    """What is in a folder. Unlike `lookup.listing`, this raises the server's refusal."""
    return service_for(address).listing(address, "", False, None)


class Publisher:
    """Uploads one output. A single object appears in one step; several need a lease."""

    def __init__(self, address: str) -> None:
        self._address, self._service = address, service_for(address)
        self._lease: Lease | None = None
        self._has_loose_chunks = False
        """True while a store is half written or half deleted, and so needs clearing away."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the address's lease, and first clear away a killed run's chunks. This may nest."""
        if self._lease is not None:
            yield
            return
        held = Lease(BucketFolder(_lease_folder(self._address)), self._address)
        held.acquire()
        self._lease = held
        try:
            if held.was_taken_over and is_unfinished_store(self._address):
                self._delete_store()
            yield
        finally:
            if self._has_loose_chunks:
                with cleaning_up():
                    if not is_zarr(self._address):
                        self._delete_store()
            held.release()
            self._lease, self._has_loose_chunks = None, False

    def _require_lease(self) -> None:
        if self._lease is not None:
            self._lease.require_held()

    def _write(self, address: str, path: str, overwrite: bool = True) -> None:
        self._service.write(address, path, overwrite, self._require_lease)

    def _delete(self, address: str) -> None:
        self._require_lease()
        self._service.delete(address)

    def withdraw(self) -> None:
        """Delete the earlier output for good: a bucket has nowhere to put it aside."""
        self._has_loose_chunks = True
        self._delete_store()
        self._has_loose_chunks = False
        if lookup.is_file(self._address):
            self._delete(self._address)

    def upload_file(
        self, path: str, sidecars: Mapping[str, str], stale: list[str], overwrite: bool
    ) -> None:
        """Upload a file, so that no sidecar ever lies beside a file that it does not describe.

        `sidecars` maps the new ones' local paths to their addresses. The `stale` are deleted.
        """
        if not (sidecars or stale):
            self._write(self._address, path, overwrite)
            return

        def make_way() -> None:
            if lookup.is_file(self._address):
                if not overwrite:
                    raise Taken.of(self._address)
                self._delete(self._address)
            concurrently(self._delete, stale)
            for own, place in sidecars.items():
                self._write(place, own)
            self._require_lease()

        with self.claimed():
            self._service.write(self._address, path, overwrite, make_way)

    def upload_store(self, folder: str, overwrite: bool) -> None:
        """Upload a Zarr folder in place of the old one. It cannot be opened until it is whole."""
        keys = [os.path.relpath(one, folder).replace(os.sep, "/") for one in files_under(folder)]

        def send(key: str) -> None:
            self._write(within(self._address, key), os.path.join(folder, key))

        with self.claimed():
            if is_zarr(self._address) and not overwrite:
                raise Taken.of(self._address)
            self._has_loose_chunks = True
            self._delete_store()
            with letting_requests_land():  # so that none lands after a clean-up
                for group in _chunks_first(keys):
                    concurrently(send, group, _CHUNKS_AT_ONCE)
            self._has_loose_chunks = False

    def _delete_store(self) -> None:
        old = self._service.listing(self._address, "", True, None)
        if old is None:
            raise PropagateError(f"cannot list {display_name(self._address)}, to replace it.")
        for group in reversed(_chunks_first(list(old))):
            concurrently(self._delete, group)


def _chunks_first(keys: list[str]) -> list[list[str]]:
    """A store's keys in groups, each of which may be written at once, in the order to write them.

    The chunks come first, and the root's metadata last.
    """

    def rank(key: str) -> tuple[int, int]:
        name = posixpath.basename(key)
        if name not in _METADATA_IN_ORDER:
            return -1, 0
        return _METADATA_IN_ORDER.index(name), -key.count("/")

    groups: dict[tuple[int, int], list[str]] = {}
    for key in keys:
        groups.setdefault(rank(key), []).append(key)
    return [groups[one] for one in sorted(groups)]
