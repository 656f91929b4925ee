"""The formats and types in which a result can be stored. Light enough to import for `--help`."""

import os

from propagate.errors import PropagateError

DTYPES = ("float32", "float64", "uint8", "uint16", "int16")
STORES = ("netCDF", "Zarr")
"""The formats that are not written through GDAL."""

_BY_SUFFIX = {".tif": "GTiff", ".tiff": "GTiff", ".nc": "netCDF", ".nc4": "netCDF", ".zarr": "Zarr"}
_SPELLINGS = {name.lower(): name for name in ("GTiff", "COG", *STORES)} | {"geotiff": "GTiff"}


def format_of(path: str, asked: str | None) -> str:
    """The format that was asked for, or else the one that the name's ending stands for."""
    implied = _BY_SUFFIX.get(os.path.splitext(path.rstrip("/"))[1].lower())
    if not asked:
        if implied is None:
            raise PropagateError(f"{path}: end the name in .tif, .nc or .zarr, or give `format`.")
        return implied
    chosen = _SPELLINGS.get(asked.lower(), asked)
    if implied not in (None, chosen) and (chosen in STORES or implied in STORES):
        raise PropagateError(
            f"{path} is not a name for the format {chosen}. "
            "Change its ending, or leave out `format`."
        )
    return chosen
