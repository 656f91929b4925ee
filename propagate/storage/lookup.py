"""Ask what is there, on a disk or in a bucket alike."""

from __future__ import annotations

import fnmatch
import getpass
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from functools import partial

from propagate.errors import PropagateError
from propagate.memory import remembered
from propagate.paths import display_name, is_address, is_on_the_web, real_path, split_folder, within
from propagate.storage.protocols import is_remote, service_for
from propagate.storage.service import FORBIDDEN, Listing, ObjectState, StorageError
from propagate.storage.settings import Settings, current_settings
from propagate.storage.snapshot import Snapshot, open_binary
from propagate.storage.waiting import concurrently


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
        options.get("endpoint_url"),
        (options.get("client_kwargs") or {}).get("endpoint_url"),
        *map(settings.text, ("AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
    ]
    key = repr((real_path(address), next(filter(None, endpoints), None)))
    return os.path.join(root, hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32])


def require_listing(address: str, deep: bool = False) -> Listing:
    """What is in a folder. Unlike `listing`, this raises the server's refusal."""
    return service_for(address).listing(address, "", deep, None) or {}


_ONE_PAGE = 999
"""S3 lists a thousand entries to a request, so a listing with this limit takes only one."""
_WILDCARD = re.compile(r"[*?[]")


def listing(
    folder: str,
    start: str = "",
    deep: bool = False,
    most: int | None = None,
    settings: Settings | None = None,
) -> Listing | None:
    """The entries of a remote folder, as `Service.listing` gives them.

    None if the server does not list, or not for this user, or if there are more than `most`.
    """
    try:
        return service_for(folder, settings).listing(folder, start, deep, most)
    except StorageError as error:
        if error.status != FORBIDDEN:
            raise
        return None


def is_file(path: str) -> bool:
    return Snapshot().find(path) is not None if is_address(path) else os.path.isfile(path)


def exists(path: str) -> bool:
    """Whether a path is taken: by a file, a folder, or a link that leads nowhere."""
    if not is_address(path):
        return os.path.lexists(path)
    return is_file(path) or is_folder(path)


def is_folder(path: str) -> bool:
    if not is_address(path):
        return os.path.isdir(path)
    return bool(listing(path))


def present(paths: Iterable[str]) -> list[str]:
    """The paths that are files."""
    paths = list(paths)
    are_files = concurrently(is_file, paths) if any(map(is_address, paths)) else map(is_file, paths)
    return [path for path, is_there in zip(paths, are_files, strict=True) if is_there]


def existing_beside(path: str, names: list[str]) -> set[str]:
    """Which of `names` exist. They lie in the path's folder, and begin with its stem."""
    if not is_address(path):
        return set(filter(os.path.lexists, names))
    folder, name = split_folder(path)
    start = f"{name.rpartition('.')[0]}." if "." in name else name
    # Only S3 lists by a prefix. Other services would list the whole folder.
    listed = listing(folder, start, most=_ONE_PAGE) if path.startswith("s3") else None
    return set(present(names)) if listed is None else listed.keys() & set(names)


def first_bytes(path: str, count: int) -> bytes:
    """The first bytes of a file. Empty if it is no file, or one that only GDAL can reach."""
    if is_address(path):
        remote = Snapshot().find(path) if is_remote(path) else None
        return remote.read((0, count)) if remote else b""
    try:
        if os.path.isfile(path):
            with open_binary(path) as file:
                return file.read(count)
    except OSError:
        pass  # whatever opens it will say why
    return b""


def matching(pattern: str) -> list[str]:
    """The addresses that a glob pattern matches. Only the folders that it leads into are listed."""
    scheme, _, rest = pattern.partition("://")
    bucket, *steps = rest.split("/")
    if _WILDCARD.search(bucket):
        raise PropagateError(f"in {display_name(pattern)}, the bucket's name must be spelt out.")
    paths = [f"{scheme}://{bucket}"]
    if not steps:
        return paths
    for step in steps[:-1]:
        if step == "**":
            below = paths
            while below := [path for path, state in _entries_matching("*", below) if state is None]:
                paths = paths + below
        elif _WILDCARD.search(step):
            entries = _entries_matching(step, paths)
            paths = [address for address, state in entries if state is None]  # the folders
        else:
            paths = [f"{folder}/{step}" for folder in paths]
    return [address for address, _ in _entries_matching(steps[-1], paths)]


def _entries_matching(pattern: str, folders: list[str]) -> list[tuple[str, ObjectState | None]]:
    """The address and state of all in these folders whose name matches one step of a pattern."""
    children = []
    for entries in concurrently(partial(_candidates_for, pattern), folders):
        for address, state in entries.items():
            name = split_folder(address)[1]
            is_hidden = name.startswith(".") and not pattern.startswith(".")
            if fnmatch.fnmatchcase(name, pattern) and not is_hidden:
                children.append((address, state))
    return children


def _candidates_for(pattern: str, folder: str) -> Listing:
    """A folder's entries that begin as a pattern does, up to its first wildcard."""
    start = _WILDCARD.split(pattern)[0]
    listed = partial(service_for(folder).listing, folder, start, deep=False, most=None)
    if (entries := remembered((folder, start, "listing"), listed)) is None:
        raise PropagateError(
            f"a web server lists no files, so {display_name(within(folder, pattern))} "
            "cannot be a pattern. Name each file, in a list or in a table of scenes."
        )
    return entries
