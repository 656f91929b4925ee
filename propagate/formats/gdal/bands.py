"""What a GDAL dataset says of its bands and variables, and whether its file is whole."""

from __future__ import annotations

import functools
import os
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import rasterio
from rasterio.io import DatasetReader

from propagate.conventions.band_metadata import BandMetadata, tag_numbers
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.gdal.headers import with_snap_header
from propagate.formats.gdal.remote import PREFIX, file_named
from propagate.paths import display_name, is_local
from propagate.storage.snapshot import size_of

_MEMBER = re.compile(
    r"/vsi(?:zip|gzip|tar)/\{?(.+?\.(?:zip|kmz|gz|tgz))\}?(?:/(.*))?", re.IGNORECASE
)


def _require_intact_member(name: str) -> None:
    """Raise if GDAL's name leads into a ZIP or a gzipped file, and that part of it is damaged."""
    if (match := _MEMBER.fullmatch(name)) and os.path.isfile(match[1]):
        status = os.stat(match[1])
        member = "" if match[1].lower().endswith("gz") else match[2]
        _test_checksum(match[1], member, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=4096)
def _test_checksum(path: str, member: str | None, version: object) -> None:
    """Read a member to its end, where its library tests the checksum.

    An empty `member` means gzip. `version` only keeps a replaced file out of the cache.
    """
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


_RAW_DRIVERS = ("ENVI", "EHdr", "ERS", "GenBin", "GTX", "ISCE", "PAux", "ROI_PAC", "RRASTER")
_GTX_HEADER_BYTES = 40
_LABELLED_RAW_DRIVERS = ("ISIS2", "ISIS3", "PDS", "PDS4", "VICAR")
"""Only GDAL knows where the pixels of these begin, after a label."""


def declarations(dataset: DatasetReader, bands: Sequence[int]) -> list[BandMetadata]:
    """What a dataset itself says of each of these bands."""
    dtype, shared = np.dtype(dataset.dtypes[bands[0] - 1]), dataset.tags()
    if dataset.driver == "ENVI":
        header = dataset.tags(ns="ENVI")
        read_by_gdal = ("data_gain_values", "data_offset_values", "data_ignore_value")
        shared = {key: header[key] for key in header if key not in read_by_gdal} | shared
    if dataset.driver.startswith("HDF4"):
        shared.setdefault("calibrated_nt", "")
    # Each of these properties walks over all the bands.
    scales, offsets = dataset.scales, dataset.offsets
    nodata, units = dataset.nodatavals, dataset.units
    if dtype.name in ("int64", "uint64") or (dtype.name == "float32" and None in nodata):
        nodata = _nodata_as_written(dataset)
    is_half = (
        dtype.kind == "f" and dataset.tags(bands[0], ns="IMAGE_STRUCTURE").get("NBITS") == "16"
    )
    declared = []
    for band in bands:
        tags = shared | dataset.tags(band)
        # A copy of a GRIB may keep this tag, though GDAL has converted its kelvins to °C.
        grib_unit = tags.get("GRIB_UNIT", "").strip("[]") if dataset.driver == "GRIB" else None
        if unit := grib_unit or units[band - 1]:
            tags = {"units": unit} | {k: v for k, v in tags.items() if k != "units"}
        metadata = BandMetadata(dtype, tags, scales[band - 1], offsets[band - 1], nodata[band - 1])
        metadata = replace(metadata, is_of_a_file=True, is_grib_in_kelvins=grib_unit == "K")
        declared.append(_with_nodata_in_half_precision(metadata) if is_half else metadata)
    return with_snap_header(dataset, bands, declared)


def _with_nodata_in_half_precision(band: BandMetadata) -> BandMetadata:
    """Add the float16 codes that the nodata value may have been rounded to.

    GDAL rounds towards zero when it writes such a file, and other programs to the nearest.
    """
    if band.nodata is None or np.isnan(band.nodata):
        return band
    with np.errstate(over="ignore"):
        nearest = np.float16(band.nodata)
    codes = [float(nearest)]
    if abs(codes[0]) > abs(band.nodata) and np.isfinite(nearest):
        codes.append(float(np.nextafter(nearest, np.float16(0))))
    return replace(band, more_nodata=tuple((code, "in half precision") for code in codes))


def _nodata_as_written(dataset: DatasetReader) -> list[float | None]:
    """Each band's exact nodata value, read from a VRT that describes the dataset.

    rasterio rounds a 64-bit code, and drops one just past its type's end.
    """
    from rasterio import shutil

    with rasterio.MemoryFile(ext=".vrt") as description:
        shutil.copy(dataset, description.name, driver="VRT")
        text = description.read().decode(errors="replace")
    bands = ElementTree.fromstring(text).findall("VRTRasterBand")
    written = (tag_numbers(band.findtext("NoDataValue", "")) for band in bands)
    return [numbers[0] if numbers else None for numbers in written]


def require_whole(dataset: DatasetReader, name: str) -> None:
    """Refuse a damaged archive, and a raw file whose missing end GDAL would read as zeros."""
    if not (is_local(dataset.name) or PREFIX in dataset.name):
        for path in dataset.files:
            _require_intact_member(path)
    if dataset.driver in _LABELLED_RAW_DRIVERS and dataset.count:
        _require_last_row(dataset, name)
    if dataset.driver not in _RAW_DRIVERS:
        return
    header = dataset.tags(ns="ENVI")
    # For a name such as zip://a.zip!b.bil, the list has GDAL's own.
    local_path = dataset.name if is_local(dataset.name) else dataset.files[0]
    path = next((file for file in dataset.files if file.lower().endswith(".gri")), local_path)
    path = os.path.splitext(path)[0] if dataset.driver == "ERS" else path
    if header.get("file_compression", "0") != "0":
        return
    stated_bits = dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS")
    bits = sum(
        int(stated_bits or 8 * np.dtype(dtype.replace("complex_int16", "i4")).itemsize)
        for dtype in dataset.dtypes
    )
    needed = int(header.get("header_offset", 0)) + dataset.width * dataset.height * bits // 8
    require_size(path, needed + (_GTX_HEADER_BYTES if dataset.driver == "GTX" else 0), name)


def _require_last_row(dataset: DatasetReader, name: str) -> None:
    """GDAL notices the end of such a file only when it reads row by row."""
    last_row = (dataset.height - 1, dataset.height), (0, dataset.width)
    try:
        with rasterio.Env(GDAL_ONE_BIG_READ="NO"):
            dataset.read(dataset.count, window=last_row)
    except rasterio.RasterioIOError:
        raise PropagateError(
            f"{name} ends before its last row. It is truncated: fetch it again."
        ) from None


def require_size(path: str, needed: int, name: str) -> None:
    _require_intact_member(path)
    if (file := file_named(path)) is not None and (size := size_of(file)) < needed:
        raise PropagateError(
            f"{name} has {size:,} bytes, and its header says {needed:,}. It is truncated, or the "
            "header is that of another file."
        )


def subdataset(dataset: DatasetReader, spec: FileSpec) -> str:
    """GDAL's name for the subdataset that `var=` means: any part of it that no other has."""
    words = {path: _words(path) for path in dataset.subdatasets}
    counts = Counter(word for of_path in words.values() for word in of_path)
    names = {path: [word for word in words[path] if counts[word] == 1] for path in words}
    for path, name in names.items():
        if spec.var in name:
            return str(path)
    choices = ", ".join(name[0] for name in names.values() if name)
    listed = f"Choose with var=: {choices}." if choices else "It has bands, not variables."
    is_unknown = spec.var and spec.var not in counts
    problem = f"has no variable {spec.var!r}" if is_unknown else "holds several rasters"
    raise PropagateError(f"{spec.name} {problem}. {listed}")


def _words(path: str) -> list[str]:
    """The words that could name a subdataset: its last part, the other parts, and longer ends."""
    if path.startswith("GTIFF_DIR:"):
        return [path.split(":")[1]]
    parts = [part.strip('"/') for part in path.split(":")[2:] or path.split(":")[-1:]]
    ends = [":".join(parts[-count:]) for count in range(2, len(parts) + 1)]
    return list(dict.fromkeys([*parts[::-1], *ends, parts[-1].rpartition("/")[2]]))
