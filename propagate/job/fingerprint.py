"""The checksum by which a recipe of format 1 knows an input's files.

It covers a whole store, or else the files that GDAL lists for the input itself. So it misses what
lies behind a nested VRT, and a change there shows as wrong pixels.
"""

import os

import rasterio
from isal import isal_zlib

from propagate.formats.gdal.errors import reading
from propagate.formats.gdal.vrt_text import sources_of
from propagate.formats.identity import content_crc
from propagate.formats.signatures import is_store
from propagate.paths import as_address, display_name, files_under, is_address, is_local


def _listed_files(path: str) -> list[str]:
    """The files that format 1 took an input to have. Empty if any is not a plain local file."""
    if "://" in path or any(is_address(as_address(one)) for one in sources_of(path)):
        return []
    if is_store(path):
        return [path]
    with reading(path, display_name(path)), rasterio.open(path) as dataset:
        names = [name for name in dataset.files if not name.endswith((".aux.xml", ".ovr"))]
    return names if all(is_local(name) and os.path.exists(name) for name in names) else []


def fingerprint(input_path: str) -> str | None:
    if not (paths := _listed_files(input_path)):
        return None
    files = [file for path in paths for file in files_under(path, follow_links=False)]
    states = [os.stat(file) for file in files]
    size = sum(state.st_size for state in states)
    if size > 2**30:
        microseconds = " ".join(str(state.st_mtime_ns // 1000) for state in states)
        return f"{size}:mtime:{isal_zlib.crc32(microseconds.encode()):08x}"
    return f"{size}:crc32:{content_crc(files):08x}"
