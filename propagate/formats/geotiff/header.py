"""Open a TIFF's first page with tifffile, here or remote."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from propagate.storage.snapshot import File, open_binary

if TYPE_CHECKING:
    import tifffile

_SIGNATURES = (b"II", b"MM")

_is_ours: ContextVar[bool] = ContextVar("is ours", default=False)

# It complains of tags that only GDAL is asked about, such as a nodata of 32767 in int16.
logging.getLogger("tifffile").addFilter(lambda record: not _is_ours.get())


@contextmanager
def open_tiff(path: File) -> Iterator[tifffile.TiffFile]:
    with open_binary(path) as file:
        if file.read(2) not in _SIGNATURES:
            raise ValueError("it is no TIFF")
        import tifffile

        file.seek(0)
        token = _is_ours.set(True)
        try:
            with tifffile.TiffFile(file, is_shaped=False, is_ome=False) as tiff:
                yield tiff
        finally:
            _is_ours.reset(token)
