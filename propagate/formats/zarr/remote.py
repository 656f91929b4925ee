"""A Zarr store on a server or in a bucket, as Zarr's library reads one.

Through fsspec's own store, a chunk that fails to come may be taken for one that is empty.
"""

from __future__ import annotations

import asyncio
import html
import json
import posixpath
import re
from collections.abc import AsyncIterator, Iterable
from typing import Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from propagate.errors import PropagateError
from propagate.paths import display_name, is_on_the_web, split_folder, split_query, within
from propagate.storage import lookup
from propagate.storage.service import Changed, StorageError
from propagate.storage.snapshot import Snapshot

_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


class RemoteZarr(Store):
    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, address: str, snapshot: Snapshot) -> None:
        super().__init__(read_only=True)
        self.address, self.snapshot = address, snapshot
        self._metadata: dict[str, bytes | None] = {}
        self._names: dict[str, list[str]] = {}

    def __reduce__(self) -> tuple[type, tuple[str, Snapshot]]:
        return type(self), (self.address, self.snapshot)

    def __repr__(self) -> str:
        return display_name(self.address)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteZarr) and self.snapshot is other.snapshot

    def __hash__(self) -> int:
        return hash(self.snapshot.token)

    def metadata(self, key: str) -> bytes | None:
        if key not in self._metadata:
            self._metadata[key] = self.snapshot.content(within(self.address, key), is_optional=True)
        return self._metadata[key]

    def require_none_missed(self, listed: Iterable[str]) -> None:
        """Raise if a listing shows metadata that was taken to be absent."""
        missed = {within(self.address, key) for key, text in self._metadata.items() if text is None}
        for address in missed.intersection(listed):
            self.snapshot.require(address)
            raise Changed.of(address)

    def names_in(self, group: str) -> list[str]:
        """The names of a group's arrays and groups, and maybe of more."""
        if group not in self._names:
            folder = within(self.address, group)
            listed = lookup.listing(folder, settings=self.snapshot.settings)
            names = None if listed is None else [split_folder(address)[1] for address in listed]
            names = names or self._consolidated(group) or self._linked_from(folder)
            if not names:
                raise PropagateError(
                    f"{display_name(self.address)} cannot be listed, and has no consolidated "
                    "metadata to say what is in it. Its owner can add that with "
                    "zarr.consolidate_metadata."
                )
            self._names[group] = sorted(set(names) - set(_METADATA))
        return self._names[group]

    def _consolidated(self, group: str) -> list[str]:
        if text := self.metadata(".zmetadata"):
            paths = list(map(posixpath.dirname, json.loads(text)["metadata"]))
        else:
            root = json.loads(self.metadata("zarr.json") or "{}")
            paths = list((root.get("consolidated_metadata") or {}).get("metadata", ()))
        names = [name for folder, name in map(posixpath.split, paths) if name and folder == group]
        return names or ([".zgroup"] if paths else [])  # an empty group is known to be so

    def _linked_from(self, folder: str) -> list[str]:
        """The subfolders that a web server's index page of a folder links to."""
        if not is_on_the_web(folder):
            return []
        bare, query = split_query(folder)
        page = self.snapshot.content(f"{bare}/{query}", is_optional=True) or b""
        return list(map(html.unescape, re.findall(r'href="(\w[^"/?]*)/"', page.decode("latin-1"))))

    def _bytes(self, key: str, part: ByteRequest | None) -> bytes | None:
        address = within(self.address, key)
        if part is None:
            is_metadata = posixpath.basename(key) in _METADATA
            return self.metadata(key) if is_metadata else self.snapshot.content(address)
        if address in self.snapshot.states and self.snapshot.states[address] is None:
            return None
        try:
            shard = self.snapshot.require(address)
        except StorageError as error:
            if not error.is_not_found:
                raise
            return None
        size = shard.state.size
        if isinstance(part, RangeByteRequest):
            return shard.read((part.start, part.end))
        start = part.offset if isinstance(part, OffsetByteRequest) else max(0, size - part.suffix)
        return shard.read((start, size))

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        prototype = prototype or default_buffer_prototype()
        content = await asyncio.to_thread(self._bytes, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._bytes, key, None) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self.names_in, prefix.strip("/")):
            yield name

    def _unused(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("a remote store is only read, one group at a time")

    set = delete = list = list_prefix = set_partial_values = _unused
