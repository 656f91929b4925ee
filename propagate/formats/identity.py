"""What an input consists of, and so whether it has changed.

A run, a rerun and `verify` all ask this module. It also tells whether an output would replace an
input.
"""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypedDict

from isal import isal_zlib

from propagate.errors import PropagateError
from propagate.formats import signatures
from propagate.limits import LIMITS
from propagate.numerics.encoding import Encoding
from propagate.paths import (
    files_under,
    overlaps,
    relative_path,
    split_folder,
    split_query,
    with_suffix,
)
from propagate.patterns import first_that_would_match
from propagate.raster.grid import Grid, GridRecord
from propagate.storage.protocols import service_for
from propagate.storage.service import Changed, ObjectState, StorageError
from propagate.storage.settings import Settings
from propagate.storage.snapshot import File, Snapshot
from propagate.storage.waiting import concurrently, thread_pool

_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|s[a-z]{1,4}|expires|signature|key-pair-id|policy|.*token|.*key|.*access.?id",
    re.IGNORECASE,
)
"""The keys of a query that say who asks, and not what for. Azure's are sig, se, sp and so on."""


@dataclass(frozen=True)
class RemoteFiles:
    """An input's remote objects with their versions, and the settings that reach them."""

    states: Mapping[str, ObjectState] = field(repr=False)
    folders: tuple[str, ...] = field(repr=False)
    """The folders whose whole listing is among the states."""
    settings: Settings = field(compare=False)

    @classmethod
    def seen_in(cls, snapshot: Snapshot, folders: Iterable[str] = ()) -> tuple[RemoteFiles, ...]:
        """The objects that a snapshot has found, for `Files.remote`. Empty if there are none."""
        states = {key: state for key, state in sorted(snapshot.states.items()) if state is not None}
        return (cls(states, tuple(folders), snapshot.settings),) if states else ()

    @classmethod
    def merged(cls, parts: Sequence[RemoteFiles]) -> tuple[RemoteFiles, ...]:
        """Join the parts that have the same settings."""
        alike: dict[str, list[RemoteFiles]] = {}
        for part in parts:
            alike.setdefault(part.settings.fingerprint, []).append(part)
        return tuple(
            cls(
                {address: state for part in group for address, state in part.states.items()},
                tuple(folder for part in group for folder in part.folders),
                group[0].settings,
            )
            for group in alike.values()
        )

    @property
    def is_sure(self) -> bool:
        return all(state.is_sure for state in self.states.values())

    def layout(self) -> list[tuple[str, str, int, str]]:
        """What identifies the content. It survives a new signature, and a move."""
        folder = split_folder(next(iter(self.states)))[0]
        return [
            (relative_path(name, folder), _unsigned_query(name), state.size, state.version)
            for name, state in self.states.items()
        ]

    def require_unchanged(self) -> None:
        now: dict[str, ObjectState | None] = {}
        for listed in concurrently(self._listing, self.folders):
            now |= listed
        prefixes = tuple(f"{folder}/" for folder in self.folders)
        rest = [address for address in self.states if not address.startswith(prefixes)]
        now |= zip(rest, concurrently(self._state, rest), strict=True)
        for address in (*self.states, *now):
            if now.get(address) != self.states.get(address):
                raise Changed.of(address)

    def _listing(self, folder: str) -> dict[str, ObjectState | None]:
        return service_for(folder, self.settings).listing(folder, "", True, None) or {}

    def _state(self, address: str) -> ObjectState | None:
        try:
            return service_for(address, self.settings).state(address)
        except StorageError as error:
            if not error.is_not_found:
                raise
            return None


def _unsigned_query(address: str) -> str:
    items = split_query(address)[1].lstrip("?").split("&")
    return "&".join(item for item in items if not _SIGNATURE.fullmatch(item.partition("=")[0]))


ITS_FILES = "its files"
_BY_ETAG = ":etag:"


class FileState(NamedTuple):
    size: int
    modified: int
    """In nanoseconds."""


States = Mapping[str, FileState | str]
"""By path. Viewers write statistics to a PAM file, so its state is a digest of what else it has."""


class IdentityRecord(TypedDict):
    """An identity as a recipe stores it. It survives copying the files elsewhere."""

    files: str | None
    encoding: str
    labels: str
    grid: GridRecord | None


@dataclass(frozen=True)
class Files:
    """The files that an input's pixels come from, as they were when it was opened."""

    paths: tuple[str, ...]
    """The local files. A folder stands for all that is in it."""
    states: States
    is_complete: bool = True
    """False if some of the pixels come from where no change can be seen, such as a WMS."""
    remote: tuple[RemoteFiles, ...] = ()

    @classmethod
    def of(
        cls, paths: Iterable[str], is_complete: bool = True, remote: tuple[RemoteFiles, ...] = ()
    ) -> Files:
        paths = tuple(dict.fromkeys(paths))
        is_complete &= all(objects.is_sure for objects in remote)
        return cls(paths, _survey(paths), is_complete, remote)

    @classmethod
    def of_one(cls, file: File) -> Files:
        if isinstance(file, str):
            return cls.of([file])
        return cls.of([], remote=(RemoteFiles({file.address: file.state}, (), file.settings),))

    @classmethod
    def before_opening(cls, path: str) -> Files:
        """The file at a path, if it is a local one, to be watched while it is being opened.

        One that is replaced meanwhile would otherwise get its successor's identity.
        """
        return cls.of([path] if os.path.isfile(path) else [])

    @classmethod
    def together(cls, parts: Sequence[Files]) -> Files:
        paths = tuple(dict.fromkeys(path for part in parts for path in part.paths))
        states = {path: state for part in parts for path, state in part.states.items()}
        remote = RemoteFiles.merged([objects for part in parts for objects in part.remote])
        return cls(paths, states, all(part.is_complete for part in parts), remote)

    @property
    def addresses(self) -> list[str]:
        return [name for objects in self.remote for name in (*objects.states, *objects.folders)]

    @property
    def notes(self) -> list[str]:
        return ["a change to it may go unseen"] if self.remote and not self.is_complete else []

    @property
    def versions(self) -> object:
        """A value that is equal for two openings between which nothing was seen to change."""
        return self.states, [objects.states for objects in self.remote]

    def require_unchanged(self) -> None:
        self._require_local_unchanged(self.paths, self.states)
        for remote in self.remote:
            remote.require_unchanged()

    def _require_local_unchanged(self, paths: Sequence[str], then: States) -> None:
        if (now := _survey(paths)) == then:
            return
        path = next(p for p in (*then, *now) if now.get(p) != then.get(p))
        if not (now or any(map(os.path.exists, self.paths[:1]))):  # rather than a deleted chunk
            raise PropagateError(
                f"cannot see {path} from {socket.gethostname()}, though it was there when it was "
                "opened. On a cluster, every worker needs the inputs at the same path."
            )
        raise Changed.of(path)

    def _states_of(self, paths: Sequence[str]) -> States:
        states = {path: self.states[path] for path in paths if path in self.states}
        for folder in self._folders:
            if os.path.dirname(folder) in paths:
                states |= {
                    path: state for path, state in self.states.items() if path.startswith(folder)
                }
        return states

    @contextmanager
    def watched(self, paths: Sequence[str] | None = None) -> Iterator[None]:
        """Check local files before and after a read, so that a change is named as such.

        `paths` are those that it draws on, if not all. A remote read checks its own version.
        """
        paths = self.paths if paths is None else paths
        then = self.states if paths is self.paths else self._states_of(paths)
        self._require_local_unchanged(paths, then)
        try:
            yield
        finally:
            self._require_local_unchanged(paths, then)

    @cached_property
    def checksum(self) -> str | None:
        """A short text that changes with the content. None if not all of that can be seen."""
        if not (self.is_complete and (self.states or self.remote)):
            return None
        if not self.remote:
            return self._local_checksum()
        size = sum(state.size for objects in self.remote for state in objects.states.values())
        layouts = [objects.layout() for objects in self.remote]
        return f"{size}{_BY_ETAG}{digest([layouts, self._local_checksum()])}"

    def _local_checksum(self) -> str:
        files = {path: state for path, state in self.states.items() if isinstance(state, FileState)}
        size = sum(state.size for state in files.values())
        # In a store, a chunk's name says where it lies.
        layout = [
            (self._name_in_folder(path), state.size if isinstance(state, FileState) else state)
            for path, state in self.states.items()
        ]
        if size > LIMITS.get().checksum_bytes:
            microseconds = [state.modified // 1000 for state in files.values()]
            return f"{size}:mtime:{digest([layout, microseconds])}"
        with self.watched():
            return f"{size}:crc32:{digest([layout, content_crc(files)])}"

    def subfolders(self) -> set[str]:
        """The folders that hold a store's files. A link may put them outside the store."""
        return {os.path.dirname(path) for path in self.states if self._name_in_folder(path)}

    def _name_in_folder(self, path: str) -> str:
        folder = next((folder for folder in self._folders if path.startswith(folder)), None)
        return "" if folder is None else path.removeprefix(folder).replace(os.sep, "/")

    @cached_property
    def _folders(self) -> list[str]:
        return [os.path.join(path, "") for path in self.paths if os.path.isdir(path)]


@dataclass(frozen=True)
class Identity:
    """An input's files, and what was read from them about the meaning and place of its codes."""

    path: str
    """The file or store that the user named, of which `files` may be only a part."""
    files: Files
    encodings: tuple[Encoding, ...]
    units: str | None
    grid: Grid | None
    labels: tuple[str, ...] = ()
    """The bands' descriptions, which a sidecar may hold."""
    members: tuple[Identity, ...] = ()
    """If the input is many files, the identity of each."""
    patterns: tuple[str, ...] = ()
    """The patterns that found its files. An output that matched one would join the input."""

    @property
    def paths(self) -> tuple[str, ...]:
        """All that no output may replace, also the sidecars that `files` leaves out."""
        if self.members:
            return tuple(path for member in self.members for path in member.paths)
        sidecars = (with_suffix(self.path, end) for end in (signatures.PAM, signatures.OVERVIEWS))
        files = self.files
        return (self.path, *sidecars, *files.paths, *files.subfolders(), *files.addresses)

    def includes(self, path: str) -> bool:
        """Whether writing to this path would destroy a part of the input, or add one."""
        would_match = self.patterns and first_that_would_match(self.patterns, [path])
        return bool(would_match) or overlaps(path, self.paths)

    def record(self) -> IdentityRecord:
        encodings = [(float(e.scale), float(e.offset), e.masked) for e in self.encodings]
        return {
            "files": self.files.checksum,
            "encoding": digest([encodings, self.units]),
            "labels": digest(self.labels),
            "grid": self.grid.to_dict() if self.grid else None,
        }


@contextmanager
def taking_checksums(identities: Sequence[Identity]) -> Iterator[None]:
    """Take the inputs' checksums on a thread of its own, while the block runs.

    An error is dropped here, and is raised again when that checksum is asked for.
    """
    with thread_pool(1, "propagate-checksums") as pool:
        for identity in identities:
            pool.submit(getattr, identity.files, "checksum")
        yield


def can_compare_files(then: IdentityRecord, now: IdentityRecord) -> bool:
    """Whether both records have a checksum, and of one kind: no ETag compares with a CRC."""
    old, new = then["files"], now["files"]
    return old is not None and new is not None and (_BY_ETAG in old) == (_BY_ETAG in new)


def what_changed(then: IdentityRecord, now: IdentityRecord) -> str | None:
    """The part of an input that differs between two records of it; None if they agree."""
    if can_compare_files(then, now) and then["files"] != now["files"]:
        return ITS_FILES
    if then["encoding"] != now["encoding"]:
        return "its scale, offset, masks or units"
    if then["labels"] != now["labels"]:
        return "its band descriptions or dates"
    if then["grid"] is None or now["grid"] is None:
        return None if then["grid"] == now["grid"] else "its grid"
    # Not by their text: each release of PROJ spells a coordinate system in its own way.
    old, new = Grid.from_dict(then["grid"]), Grid.from_dict(now["grid"])
    return None if old.is_same(new) and old.point == new.point else "its grid"


def digest(value: object) -> str:
    return f"{isal_zlib.crc32(json.dumps(value).encode()):08x}"


def content_crc(paths: Iterable[str]) -> int:
    """The CRC-32 of these files, one after another."""
    checksum, buffer = 0, memoryview(bytearray(2**20))
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    checksum = isal_zlib.crc32(buffer[:count], checksum)
    except OSError as error:
        raise PropagateError(f"cannot read {error.filename}: {error.strerror}.") from None
    return checksum


def _survey(paths: Sequence[str]) -> States:
    """The state of every file under these paths.

    A file that is absent has no entry, so its coming or going is a change too.
    """
    states: dict[str, FileState | str] = {}
    for path in paths:
        for file in files_under(path):
            try:
                if not signatures.is_pam(file):
                    status = os.stat(file)
                    states[file] = FileState(status.st_size, status.st_mtime_ns)
                elif statements := signatures.pam_statements(file):
                    states[file] = digest(statements)
            except OSError:
                continue
    return states
