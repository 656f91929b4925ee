"""Test a member of a local archive against its checksum, which GDAL reads past."""

from __future__ import annotations

import functools
import os
import re
import zlib

from propagate.errors import PropagateError
from propagate.paths import display_name

_MEMBER = re.compile(
    r"/vsi(?:zip|gzip|tar)/\{?(.+?\.(?:zip|kmz|gz|tgz))\}?(?:/(.*))?", re.IGNORECASE
)


def require_intact_member(name: str) -> None:
    """Raise if GDAL's name leads into a ZIP or a gzipped file, and that part of it is damaged."""
    if (found := _MEMBER.fullmatch(name)) and os.path.isfile(found[1]):
        status = os.stat(found[1])
        member = "" if found[1].lower().endswith("gz") else found[2]
        _read_through(found[1], member, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=4096)
def _read_through(path: str, member: str | None, version: object) -> None:
    """Each library tests the checksum once it reaches the end. An empty `member` means gzip."""
    import gzip
    import zipfile

    try:
        if member == "":
            file = gzip.open(path)  # noqa: SIM115
        else:
            with zipfile.ZipFile(path) as archive:
                file = archive.open(member or archive.namelist()[0])  # type: ignore[assignment]
        with file:
            while file.read(2**20):
                pass
    except (KeyError, NotImplementedError):
        pass  # a sidecar that is not there, or Deflate64, which only GDAL has
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        if str(error).startswith("Not a gzipped file"):
            return  # stray bytes after a member that was whole
        raise PropagateError(f"{display_name(path)} is damaged: {error}. Fetch it again.") from None
