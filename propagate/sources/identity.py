"""Tell whether a file is still the one that was opened, or that an output was made from."""

import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from isal import isal_zlib

from propagate.errors import PropagateError

_CHECKSUM_BUDGET = 2**30
"""Beyond this many bytes, modification times stand in for the content."""


@dataclass(frozen=True)
class Stamp:
    """A local file as it was when it was opened."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)

    def require_unchanged(self) -> None:
        try:
            unchanged = self == Stamp.of(self.path)
        except OSError as error:
            raise PropagateError(
                f"cannot see {self.path} from {socket.gethostname()}: {error.strerror}. "
                "On a cluster, every worker needs the inputs at the same path."
            ) from None
        if not unchanged:
            raise PropagateError(f"{self.path} has changed since it was opened. Open it again.")


def fingerprint(paths: Sequence[str]) -> str | None:
    """A short text that changes with the content. None if there is no local file to read."""
    if not paths:
        return None
    try:
        stamps = [Stamp.of(file) for path in paths for file in _files_under(path)]
        size, checksum = sum(stamp.size for stamp in stamps), 0
        if size > _CHECKSUM_BUDGET:
            times = " ".join(str(stamp.modified // 10**3) for stamp in stamps)
            return f"{size}:mtime:{isal_zlib.crc32(times.encode()):08x}"
        buffer = memoryview(bytearray(2**20))
        for stamp in stamps:
            with open(stamp.path, "rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    checksum = isal_zlib.crc32(buffer[:count], checksum)
    except OSError as error:
        raise PropagateError(f"cannot read {error.filename}: {error.strerror}.") from None
    return f"{size}:crc32:{checksum:08x}"


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders.sort()
        yield from (os.path.join(folder, name) for name in sorted(names))
