"""Tell a local file's format from its first bytes, since its name may mislead."""

from __future__ import annotations

import os

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_HDF5_OF_GDAL = (".grd", ".kea", ".bag")
"""GDAL has drivers of their own for these, which know where they lie."""
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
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


def _start_of(path: str) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(512)
    except OSError:
        pass  # whatever opens it will say why
    return b""


def advice_on_format(path: str) -> str | None:
    """What a whole file is that cannot be read as it stands, and what to do."""
    start = _start_of(path)
    if start[257:262] == b"ustar":
        return f"it is a tar archive. {_UNPACK}"
    starts = start, start.lstrip().lower()
    return next(
        (text for mark, text in _ADVICE.items() if any(one.startswith(mark) for one in starts)),
        None,
    )


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, mark)) for mark in _ZARR_MARKS)


def is_store(path: str) -> bool:
    """Whether xarray reads this, in place of GDAL."""
    if not os.path.isfile(path):
        return is_zarr(path)
    start, name = _start_of(path), path.lower()
    if name.endswith(_NETCDF_SUFFIXES):
        return not start.startswith(_RASTERS_OF_GDAL) and advice_on_format(path) is None
    if not start.startswith(_HDF5) or name.endswith(_HDF5_OF_GDAL):
        return False
    from propagate.sources.netcdf import has_cf_positions

    return has_cf_positions(path)  # which GDAL's HDF5 driver would lose
