"""Ask what is there, on a disk or in a bucket alike."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from propagate.errors import PropagateError
from propagate.paths import display_name, is_address, split_folder, within
from propagate.storage.protocols import is_remote, service_for
from propagate.storage.service import FORBIDDEN, Listing, StorageError
from propagate.storage.settings import Settings
from propagate.storage.snapshot import Snapshot, open_binary
from propagate.storage.waiting import concurrently

_ONE_PAGE = 999
_WILDCARD = re.compile(r"[*?[]")

_listings: ContextVar[dict[tuple[str, str], Listing | None] | None] = ContextVar(
    "listings", default=None
)


def listing(
    folder: str,
    start: str = "",
    deep: bool = False,
    most: int | None = None,
    settings: Settings | None = None,
) -> Listing | None:
    """None if the server does not list, or not for this user, or if there are more than `most`."""
    try:
        return service_for(folder, settings).listing(folder, start, deep, most)
    except StorageError as error:
        if error.status != FORBIDDEN:
            raise
        return None


def is_file(path: str) -> bool:
    return Snapshot().find(path) is not None if is_address(path) else os.path.isfile(path)


def exists(path: str) -> bool:
    """A link counts even if it leads nowhere, and in a bucket so does a folder."""
    if not is_address(path):
        return os.path.lexists(path)
    return is_file(path) or is_folder(path)


def is_folder(path: str) -> bool:
    if not is_address(path):
        return os.path.isdir(path)
    return bool(listing(path))


def present(paths: Iterable[str]) -> list[str]:
    """Those that are files."""
    paths = list(paths)
    found = concurrently(is_file, paths) if any(map(is_address, paths)) else map(is_file, paths)
    return [path for path, is_there in zip(paths, found, strict=True) if is_there]


def beside(path: str, names: list[str]) -> set[str]:
    """Those that exist, of some that lie in its folder and begin as it does, up to its ending."""
    if not is_address(path):
        return set(filter(os.path.lexists, names))
    folder, name = split_folder(path)
    start = f"{name.rpartition('.')[0]}." if "." in name else name
    # Other services list a whole folder, to find the names with one start.
    listed = listing(folder, start, most=_ONE_PAGE) if path.startswith("s3") else None
    return set(present(names)) if listed is None else listed.keys() & set(names)


def start_of(path: str, count: int) -> bytes:
    """Empty if it is no file, or one that only GDAL can reach."""
    if is_address(path):
        found = Snapshot().find(path) if is_remote(path) else None
        return found.read((0, count)) if found else b""
    try:
        if os.path.isfile(path):
            with open_binary(path) as file:
                return file.read(count)
    except OSError:
        pass  # whatever opens it will say why
    return b""


def matching(pattern: str) -> list[str]:
    """As `glob.glob`. Only those folders of a bucket are listed that the pattern leads into."""
    scheme, _, rest = pattern.partition("://")
    bucket, *steps = rest.split("/")
    if _WILDCARD.search(bucket):
        raise PropagateError(f"in {display_name(pattern)}, the bucket's name must be spelt out.")
    found = [f"{scheme}://{bucket}"]
    for position, step in enumerate(steps, 1):
        if _WILDCARD.search(step) or position == len(steps):
            inner = concurrently(_Step(step, wants_folders=position < len(steps)), found)
            found = [address for addresses in inner for address in addresses]
        else:
            found = [f"{folder}/{step}" for folder in found]
    return found


@contextmanager
def remembering_listings() -> Iterator[None]:
    """For a while in which the same patterns are matched many times, and nothing is written."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


class _Step:
    def __init__(self, pattern: str, wants_folders: bool) -> None:
        self._pattern, self._wants_folders = pattern, wants_folders

    def __call__(self, folder: str) -> list[str]:
        start = _WILDCARD.split(self._pattern)[0]
        remembered = _listings.get()
        known = {} if remembered is None else remembered
        if (folder, start) not in known:
            known[folder, start] = service_for(folder).listing(folder, start, False, None)
        entries = known[folder, start]
        if entries is None:
            raise PropagateError(
                f"a web server lists no files, so {display_name(within(folder, self._pattern))} "
                "cannot be a pattern. Name each file, in a list or in a table of scenes."
            )
        names = {split_folder(address)[1]: address for address in entries}
        return [
            address
            for name, address in names.items()
            if fnmatch.fnmatchcase(name, self._pattern)
            and (start.startswith(".") or not name.startswith("."))
            and not (self._wants_folders and entries[address] is not None)
        ]
