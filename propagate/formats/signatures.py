"""Tell what a file is: its format by its first bytes, or a sidecar of GDAL's by its name."""

from __future__ import annotations

import os
from xml.etree import ElementTree

from propagate.paths import is_address, split_query, within
from propagate.storage import lookup
from propagate.storage.protocols import is_remote
from propagate.storage.snapshot import Snapshot

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_HDF5_OF_GDAL = (".grd", ".kea", ".bag")
"""HDF5 files for which GDAL has a special driver, which reads their georeferencing."""
_SUFFIXES_OF_GDAL = (".tif", ".tiff", ".vrt", ".jp2")
ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_FIRST_BYTES = 512
_HDF5 = b"\x89HDF"
_RASTERS_OF_GDAL = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+", b"GRIB")
_UNPACK = "Unpack it, and give the file that is in it."
_ADVICE = {
    b"\x0e\x03\x13\x01": (
        "it is HDF4, for which this build of GDAL has no driver. Use conda-forge's rasterio with "
        "libgdal-hdf4, as environment.yml does, or convert it with a gdal_translate that has one."
    ),
    b"PK\x03\x04": f"it is a zip archive. {_UNPACK}",
    b"\x1f\x8b": f"it is compressed with gzip. {_UNPACK}",
    b"BZh": f"it is compressed with bzip2. {_UNPACK}",
    b"7z\xbc\xaf": f"it is a 7z archive. {_UNPACK}",
    b"<!doctype html": "it is a web page, which a server may have sent in place of the data.",
    b"<html": "it is a web page, which a server may have sent in place of the data.",
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the data with git lfs pull.",
}


def advice_on_format(path: str) -> str | None:
    """What to do with a file that is an archive or the like. None if it is no such thing."""
    start = lookup.first_bytes(path, _FIRST_BYTES)
    if start[257:262] == b"ustar":
        return f"it is a tar archive. {_UNPACK}"
    for mark, advice in _ADVICE.items():
        if start.startswith(mark) or start.lstrip().lower().startswith(mark):
            return advice
    return None


def is_zarr(path: str) -> bool:
    return bool(lookup.present(within(path, mark) for mark in ZARR_MARKS))


def is_local_store(path: str) -> bool:
    return not is_address(path) and is_store(path)


def is_store(path: str) -> bool:
    """Whether it is NetCDF or Zarr, which GDAL is not asked to read."""
    name = split_query(path)[0].lower()
    if is_address(path):
        if name.endswith(_SUFFIXES_OF_GDAL) or not is_remote(path):  # the suffix saves requests
            return False
        if is_remote_zarr(path):
            return True
    elif not os.path.isfile(path):
        return is_zarr(path)
    start = lookup.first_bytes(path, _FIRST_BYTES)
    if name.endswith(_NETCDF_SUFFIXES):
        return not start.startswith(_RASTERS_OF_GDAL) and advice_on_format(path) is None
    if not start.startswith(_HDF5) or name.endswith(_HDF5_OF_GDAL):
        return False
    from propagate.formats.netcdf.file import has_cf_positions

    return has_cf_positions(path)  # which GDAL's HDF5 driver would lose


def is_remote_zarr(address: str) -> bool:
    """Whether an address has Zarr's metadata. It must be JSON: some servers answer any name."""
    if split_query(address)[0].lower().endswith(_NETCDF_SUFFIXES):
        return False
    marks = Snapshot().find_all(within(address, mark) for mark in ZARR_MARKS)
    return any(mark.read((0, _FIRST_BYTES)).lstrip().startswith(b"{") for mark in marks)


PAM = ".aux.xml"
"""GDAL's "persistent auxiliary metadata": georeferencing and scales, but also statistics."""
OVERVIEWS = ".ovr"
MASK = ".msk"

_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".wld")
_BEARS_ON_PIXELS = {"SRS", "GeoTransform", "GCPList", "NoDataValue", "Scale", "Offset", "UnitType"}


def is_pam(path: str) -> bool:
    return path.endswith(PAM)


def is_tiff(path: str) -> bool:
    return split_query(path)[0].lower().endswith((".tif", ".tiff"))


def beside_tiff(path: str) -> list[str]:
    """A TIFF's masks, overviews and world files, found without the cost of opening it."""
    stem = os.path.splitext(path)[0]
    parts = [(path, MASK), (path, OVERVIEWS), *((stem, suffix) for suffix in _WORLD_FILES)]
    names = [start + spelt for start, suffix in parts for spelt in (suffix, suffix.upper())]
    return [name for name in names if os.path.exists(name)]


def of_remote_tiff(address: str) -> list[str]:
    """The sidecars that can bear on a TIFF with its own georeferencing. They may not exist."""
    bare, query = split_query(address)
    names = [bare + suffix for suffix in (PAM, MASK, MASK.upper(), OVERVIEWS)]
    return [name + query for name in (*names, os.path.splitext(bare)[0] + ".aux")]


def pam_statements(path: str) -> list[str]:
    """What a PAM file says of values and positions. A viewer's statistics are not among that."""
    try:
        dataset = ElementTree.parse(path).getroot()
    except ElementTree.ParseError:  # GDAL ignores such a file too
        return []
    return [
        f"{parent.get('band', '')} {ElementTree.tostring(child, 'unicode').strip()}"
        for parent in dataset.iter()
        for child in parent
        if child.tag in _BEARS_ON_PIXELS
    ]
