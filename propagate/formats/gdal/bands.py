"""What a GDAL dataset says of its bands and variables, and whether its file is whole."""

from __future__ import annotations

import functools
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import rasterio
from rasterio.io import DatasetReader

from propagate.conventions.band_metadata import BandMetadata, tag_numbers
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError, unknown
from propagate.formats.gdal.headers import with_snap_header
from propagate.formats.gdal.remote import PREFIX, file_named
from propagate.numerics.arrays import Array
from propagate.paths import display_name, is_local
from propagate.storage.snapshot import size_of

_MEMBER = re.compile(
    r"/vsi(?:zip|gzip|tar)/\{?(.+?\.(?:zip|kmz|gz|tgz))\}?(?:/(.*))?", re.IGNORECASE
)


def require_intact_member(name: str) -> None:
    """Raise if GDAL's name leads into a ZIP or a gzipped file, and that part of it is damaged."""
    if (match := _MEMBER.fullmatch(name)) and os.path.isfile(match[1]):
        status = os.stat(match[1])
        member = "" if match[1].lower().endswith("gz") else match[2]
        _read_through(match[1], member, (status.st_ino, status.st_size, status.st_mtime_ns))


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


_RAW_DRIVERS = ("ENVI", "EHdr", "ERS", "GenBin", "GTX", "ISCE", "PAux", "ROI_PAC", "RRASTER")
_GTX_HEADER_BYTES = 40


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
        # The label is true only in the GRIB file itself, and as it is opened here.
        own_unit = tags.get("GRIB_UNIT", "").strip("[]") if dataset.driver == "GRIB" else None
        if unit := own_unit or units[band - 1]:
            tags = {"units": unit} | {k: v for k, v in tags.items() if k != "units"}
        metadata = BandMetadata(dtype, tags, scales[band - 1], offsets[band - 1], nodata[band - 1])
        metadata = replace(metadata, is_of_a_file=True, is_grib_in_kelvins=own_unit == "K")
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
    from xml.etree import ElementTree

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
            require_intact_member(path)
    if dataset.driver not in _RAW_DRIVERS:
        return
    header = dataset.tags(ns="ENVI")
    local_path = (
        dataset.name if is_local(dataset.name) else dataset.files[0]
    )  # GDAL's name for zip://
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


def require_size(path: str, needed: int, name: str) -> None:
    require_intact_member(path)
    if (file := file_named(path)) is not None and (size := size_of(file)) < needed:
        raise PropagateError(
            f"{name} has {size:,} bytes, and its header says {needed:,}. It is truncated, or the "
            "header is that of another file."
        )


def subdataset(dataset: DatasetReader, spec: FileSpec) -> str:
    """GDAL's name for the subdataset that `var=` means: any part of it that no other has."""
    words = {path: _words(path) for path in dataset.subdatasets}
    every = [word for of_path in words.values() for word in of_path]
    names = {
        path: [word for word in of_path if every.count(word) == 1]
        for path, of_path in words.items()
    }
    for path, name in names.items():
        if spec.var in name:
            return str(path)
    choices = ", ".join(name[0] for name in names.values() if name)
    listed = f"Choose with var=: {choices}." if choices else "It has bands, not variables."
    is_unknown = spec.var and spec.var not in every
    problem = f"has no variable {spec.var!r}" if is_unknown else "holds several rasters"
    raise PropagateError(f"{spec.name} {problem}. {listed}")


def _words(path: str) -> list[str]:
    """The words that could name a subdataset: its last part, the other parts, and longer ends."""
    if path.startswith("GTIFF_DIR:"):
        return [path.split(":")[1]]
    parts = [part.strip('"/') for part in path.split(":")[2:] or path.split(":")[-1:]]
    ends = [":".join(parts[-count:]) for count in range(2, len(parts) + 1)]
    return list(dict.fromkeys([*parts[::-1], *ends, parts[-1].rpartition("/")[2]]))


def grib_bands(dataset: DatasetReader, spec: FileSpec) -> tuple[int, ...]:
    """The bands for `var=TMP`, or for `var=TMP:85000-ISBL` if TMP is on several levels."""
    names = {band: _grib_name(dataset, band) for band in dataset.indexes}
    wanted = (spec.var or "").lower()
    bands = [k for k, name in names.items() if wanted in (name.lower(), name.lower().split(":")[0])]
    if not bands:
        raise PropagateError(
            f"{spec.name}: {unknown('element', spec.var or '', grib_names(dataset))}"
        )
    if len(levels := dict.fromkeys(names[band] for band in bands)) > 1:
        raise PropagateError(
            f"{spec.name} has {spec.var} on several levels. Choose with var=: {', '.join(levels)}."
        )
    return tuple(bands)


def grib_names(dataset: DatasetReader) -> list[str]:
    """The choices for `var=`: each element, with its level if it has several."""
    names = list(dict.fromkeys(_grib_name(dataset, band) for band in dataset.indexes))
    elements = [name.split(":")[0] for name in names]
    return [e if elements.count(e) == 1 else name for e, name in zip(elements, names, strict=True)]


def _grib_name(dataset: DatasetReader, band: int) -> str:
    tags = dataset.tags(band)
    return f"{tags.get('GRIB_ELEMENT')}:{tags.get('GRIB_SHORT_NAME')}"


def grib_times(dataset: DatasetReader, bands: Sequence[int], ranges: Sequence[int]) -> Array:
    """For each field, the time at which it begins, and that at which it ends and is valid.

    `ranges` has each message's length in seconds, where GDAL does not give it.
    """

    def times_of(band: int) -> list[int | None]:
        tags = dataset.tags(band)
        numbers = (re.search(r"-?\d+", tags.get(f"GRIB_{name}", "")) for name in _GRIB_TIMES)
        valid, run, lead = (int(number[0]) if number else None for number in numbers)
        if valid is None or run is None or lead is None:
            return [valid, valid]
        if "GRIB_PDS_PDTN" in tags:
            return [min(valid, run + lead), valid]
        return [valid - (ranges[band - 1] if len(ranges) == dataset.count else 0), valid]

    return np.array(list(map(times_of, bands)), "datetime64[s]").astype("datetime64[ns]")


_GRIB_TIMES = ("VALID_TIME", "REF_TIME", "FORECAST_SECONDS")
