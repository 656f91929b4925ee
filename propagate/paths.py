"""Paths and addresses."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from propagate.errors import PropagateError, redact

_NOT_LOCAL = re.compile(r"/vsi\w+[/?]|[a-zA-Z][a-zA-Z0-9+]+://|[A-Z][A-Z0-9_]+:")


def is_local(path: str) -> bool:
    """Whether this is a path of the file system, and not a URL or one of GDAL's own names."""
    return not _NOT_LOCAL.match(path) or os.path.exists(path)


def locate(path: str, base: str = "") -> str:
    """A path that means the same in any working directory, and so on any worker."""
    if "\0" in path or not path:
        raise PropagateError(f"{path!r} is not a file name.")
    if not is_local(path):
        return path
    joined = os.path.join(os.getcwd(), base, os.path.expanduser(path))
    # `link/..` is not the folder that holds the link.
    return os.path.realpath(joined) if ".." in joined.split(os.sep) else os.path.abspath(joined)


def display_name(path: str) -> str:
    """For messages: relative to the working folder where it lies within it, with no credentials."""
    if not is_local(path):
        return redact(path)
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def overlaps(path: str, others: Iterable[str]) -> bool:
    """Whether a path is one of the others under any name, lies within one, or holds one."""
    real = os.path.realpath(path)
    exists = os.path.exists(real)
    for other in map(os.path.realpath, others):
        if real == other or real.startswith(other + os.sep) or other.startswith(real + os.sep):
            return True
        if exists and os.path.exists(other) and os.path.samefile(real, other):
            return True
    return False


PathLike = str | os.PathLike[str]


def relative_path(path: str, folder: str) -> str:
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    try:
        return os.path.relpath(real, os.path.realpath(folder)).replace(os.sep, "/")
    except ValueError:  # on another drive
        return path
