"""Replace several objects in a bucket as one, so that a whole old or new result always exists.

A bucket cannot rename. So the earlier objects are first copied to the output's hidden folder, and a
journal there lists them and the new ones. While the journal exists, the swap can be undone: by the
run itself after an error, or by the next one after a kill. Only what it lists is ever deleted.
"""

from __future__ import annotations

import json
import os
import posixpath
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from propagate.errors import PropagateError
from propagate.paths import display_name, split_folder, within
from propagate.storage import lookup
from propagate.storage.lease import BucketFolder, Lease
from propagate.storage.protocols import service_for
from propagate.storage.snapshot import File, Snapshot, open_binary, size_of
from propagate.storage.waiting import Interrupted, cleaning_up, concurrently, letting_requests_land

_JOURNAL, _OLD = "journal.json", "old"
_METADATA_IN_ORDER = (".zattrs", ".zarray", ".zmetadata", ".zgroup", "zarr.json")
"""A store's metadata, in the order to write it. The store opens once the last is there."""
_AT_ONCE = 8
_LANDING_SECONDS = 60
_SAMPLED_BYTES = 2**16

Marks = dict[str, tuple[int, int]]
"""The size and a checksum by which each object is known, by its name in the output's folder."""


class Upload(NamedTuple):
    """A finished output, and what it replaces. Names start at the output's folder."""

    address: str
    files: Mapping[str, str]
    """The local path for each name."""
    old_names: Sequence[str]
    overwrite: bool


@dataclass(frozen=True)
class _Journal:
    old: Marks
    new: Marks
    is_last: bool
    """Whether this output completes its swap. False if another, such as its sigma, follows."""


def _hidden_folder(address: str) -> str:
    """Where an output's lease, journal and earlier objects lie while it is replaced."""
    folder, name = split_folder(address)
    return within(folder, f".{name}.partial")


@contextmanager
def leased(address: str) -> Iterator[Callable[[], None]]:
    """Keep other machines from publishing to an address. Gives a check that this still holds."""
    lease = Lease(BucketFolder(_hidden_folder(address)), address)
    lease.acquire()
    try:
        yield lease.require_held
    finally:
        lease.release()


def has_leftovers(address: str) -> bool:
    """Whether a run is swapping this output, or was cut off while it did."""
    return bool(lookup.listing(_hidden_folder(address)))


def has_journal(address: str) -> bool:
    return lookup.is_file(within(_hidden_folder(address), _JOURNAL))


def settle(addresses: Iterable[str]) -> None:
    """Finish or undo the swap of these outputs, if one was cut off."""
    with ExitStack() as stack:
        _settle([_Place(address, stack.enter_context(leased(address))) for address in addresses])


@contextmanager
def swapping(
    addresses: Sequence[str], describe: Callable[[], Sequence[Upload]], are_all: bool
) -> Iterator[None]:
    """Put new outputs in place, and put the old ones back if that or the block fails.

    `describe` is called once no other run can publish to these addresses. `are_all` is false if
    a local output belongs with them: a swap that is cut off is then always undone.
    """
    with ExitStack() as stack:
        places = [_Place(address, stack.enter_context(leased(address))) for address in addresses]
        _settle(places)
        uploads = describe()
        try:
            with letting_requests_land() as left_behind:
                for place, upload in zip(places, uploads, strict=True):
                    place.begin(upload, is_last=are_all and place is places[-1])
                for place in reversed(places):  # no new output may lie beside an old one
                    place.withdraw_old(is_first=place is places[0])
                for place, upload in zip(places, uploads, strict=True):
                    place.send(upload)
            yield
        except BaseException as error:
            _undo_after(error, places, left_behind)
            raise
        _close(places)


def _undo_after(
    error: BaseException, places: Sequence[_Place], left_behind: Sequence[Future[Any]]
) -> None:
    """Undo a failed swap. If that fails too, say where the old result is."""
    is_stopped = isinstance(error, Interrupted) or not isinstance(error, Exception)
    may_yet_land = wait(left_behind, 0 if is_stopped else _LANDING_SECONDS).not_done
    # A new chunk must not land in an old store that has been put back.
    if not (may_yet_land and any(place.has_old for place in places)):
        with cleaning_up(briefly=is_stopped):
            _undo(places)
            _close(places)
    if kept := [display_name(place.old_folder) for place in places if place.has_old]:
        remark = f"The earlier result is whole in {' and '.join(kept)}. The next run puts it back."
        if isinstance(error, PropagateError):
            raise PropagateError(f"{error} {remark}") from error
        error.add_note(remark)


def _settle(places: Sequence[_Place]) -> None:
    begun = [place for place in places if place.load_journal()]
    has_last = any(place.journal and place.journal.is_last for place in begun)
    if not (has_last and all(place.is_whole_and_new() for place in begun)):
        _undo(begun)
    _close(places)


def _undo(places: Sequence[_Place]) -> None:
    changed = [place for place in reversed(places) if place.withdraw_new()]
    for place in reversed(changed):
        place.restore()


def _close(places: Sequence[_Place]) -> None:
    for place in places:
        place.drop_journal()
    for place in places:
        place.drop_copies()


@dataclass
class _Place:
    """One output's part in a swap."""

    address: str
    require_lease: Callable[[], None]
    journal: _Journal | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._folder, self._name = split_folder(self.address)
        self._service = service_for(self.address)
        self._journal_address = within(_hidden_folder(self.address), _JOURNAL)
        self.old_folder = within(_hidden_folder(self.address), _OLD)

    @property
    def has_old(self) -> bool:
        return self.journal is not None and bool(self.journal.old)

    def begin(self, upload: Upload, is_last: bool) -> None:
        """Copy the old objects aside, and write the journal. Nothing that others see changes."""
        old = self._marks_now(upload.old_names)
        self._in_order(old, lambda name: self._copy(name, self._folder, self.old_folder, old))
        new = {name: self._mark(name, path) for name, path in upload.files.items()}
        self.journal = _Journal(old, new, is_last)
        text = json.dumps(asdict(self.journal)).encode()
        self._service.write(self._journal_address, text, True, self.require_lease)

    def withdraw_old(self, is_first: bool) -> None:
        assert self.journal is not None
        old = self.journal.old
        if not old or (is_first and old.keys() == self.journal.new.keys() == {self._name}):
            return  # one object replaces another in one step
        # Nothing is deleted until it is known that it could be put back.
        self._copy(self._groups(old)[-1][0], self.old_folder, self._folder, old)
        self._delete(old)

    def send(self, upload: Upload) -> None:
        def write(name: str) -> None:
            # The lease guards a store, but a run with a single object takes none.
            overwrite = upload.overwrite or name != self._name
            address = within(self._folder, name)
            self._service.write(address, upload.files[name], overwrite, self.require_lease)

        self._in_order(upload.files, write)

    def load_journal(self) -> bool:
        if text := Snapshot().content(self._journal_address, is_optional=True):
            stored = json.loads(text)
            old, new = (
                {name: tuple(mark) for name, mark in stored[key].items()} for key in ("old", "new")
            )
            self.journal = _Journal(old, new, stored["is_last"])
        return self.journal is not None

    def is_whole_and_new(self) -> bool:
        assert self.journal is not None
        return self._marks_now([*self.journal.old, *self.journal.new]) == self.journal.new

    def withdraw_new(self) -> bool:
        """Delete what the swap has left under the output's name. False if nothing has changed."""
        if self.journal is None:
            return False
        old, new = self.journal.old, self.journal.new
        now = self._marks_now([*old, *new])
        if now == old:
            return False
        if all(mark in (old.get(name), new.get(name)) for name, mark in now.items()):
            self._delete(now)
            return True
        if old:
            raise PropagateError(
                f"{display_name(self.address)} was written by another program, after a run was "
                "cut off while replacing it. The earlier result is in "
                f"{display_name(self.old_folder)}. Keep what you need of that, and delete "
                f"{display_name(_hidden_folder(self.address))}."
            )
        return False

    def restore(self) -> None:
        assert self.journal is not None
        old = self.journal.old
        self._in_order(old, lambda name: self._copy(name, self.old_folder, self._folder, old))

    def drop_journal(self) -> None:
        if self.journal is not None:
            self.require_lease()
            self._service.delete(self._journal_address)
            self.journal = None

    def drop_copies(self) -> None:
        self.require_lease()
        concurrently(self._service.delete, lookup.require_listing(self.old_folder, deep=True))

    def _marks_now(self, names: Iterable[str]) -> Marks:
        """The marks of those of these objects that exist, and of all else within a store."""
        snapshot, names = Snapshot(), set(names)
        if any("/" in name for name in names):
            snapshot.states |= (listed := lookup.require_listing(self.address, deep=True))
            names = {self._name + path.removeprefix(self.address) for path in listed}

        def mark(name: str) -> tuple[int, int] | None:
            remote = snapshot.find(within(self._folder, name))
            return None if remote is None else self._mark(name, remote)

        marks = zip(names, concurrently(mark, names), strict=True)
        return {name: mark for name, mark in marks if mark}

    @staticmethod
    def _mark(name: str, file: File) -> tuple[int, int]:
        """The size and, except for a chunk, a checksum of the two ends, which hold any recipe."""
        size = size_of(file)
        if _is_chunk(name):
            return size, 0
        with open_binary(file) as opened:
            start = opened.read(_SAMPLED_BYTES)
            opened.seek(max(len(start), size - _SAMPLED_BYTES))
            return size, zlib.crc32(start + opened.read())

    def _copy(self, name: str, folder: str, to_folder: str, marks: Marks) -> None:
        source, target, size = within(folder, name), within(to_folder, name), marks[name][0]
        self.require_lease()
        # Azure may answer before its copy is whole.
        if self._service.copy(source, target, size) and self._service.state(target).size == size:
            return
        with tempfile.TemporaryDirectory() as scratch:
            with open(path := os.path.join(scratch, "object"), "wb") as file:
                Snapshot().require(source).copy_to(file)
            self._service.write(target, path, True, self.require_lease)

    def _delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            self.require_lease()
            self._service.delete(within(self._folder, name))

        for group in reversed(self._groups(names)):
            concurrently(delete, group)

    def _in_order(self, names: Iterable[str], write: Callable[[str], None]) -> None:
        for group in self._groups(names):
            concurrently(write, group, _AT_ONCE)

    def _groups(self, names: Iterable[str]) -> list[list[str]]:
        """Names in the order to write them, in groups that may be written at once.

        What makes an output open comes last: a raster after its sidecars, and a store's metadata
        after its chunks. So a part of an output is never taken for the whole.
        """

        def rank(name: str) -> tuple[int, int]:
            if "/" not in name or _is_chunk(name):
                return -1, name == self._name
            return _METADATA_IN_ORDER.index(posixpath.basename(name)), -name.count("/")

        groups: dict[tuple[int, int], list[str]] = {}
        for name in names:
            groups.setdefault(rank(name), []).append(name)
        return [groups[group] for group in sorted(groups)]


def _is_chunk(name: str) -> bool:
    return "/" in name and posixpath.basename(name) not in _METADATA_IN_ORDER
