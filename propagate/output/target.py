"""Where and in what form a result is to be stored."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from propagate.engine.plan import Product
from propagate.errors import PropagateError, unknown
from propagate.raster.codes import Range
from propagate.raster.packing import CODES, Packing
from propagate.sources.files import is_zarr
from propagate.sources.number_text import parse_range
from propagate.sources.paths import display_name, is_local, locate

DTYPES = ("float32", "float64", *CODES)
STORES = ("netCDF", "Zarr")
_BY_SUFFIX = {".tif": "GTiff", ".tiff": "GTiff", ".nc": "netCDF", ".nc4": "netCDF", ".zarr": "Zarr"}
_FORMATS = {name.lower(): name for name in ("GTiff", "COG", *STORES)} | {"geotiff": "GTiff"}


@dataclass(frozen=True)
class Target:
    path: str
    format: str
    dtype: str = "float32"
    output_range: Range | None = None
    creation_options: Mapping[str, str] = field(default_factory=dict)
    overwrite: bool = False

    @classmethod
    def of(
        cls,
        path: str | os.PathLike[str],
        format: str | None = None,
        dtype: Any = None,
        output_range: Any = None,
        co: Mapping[str, Any] | Iterable[str] | None = None,
        overwrite: bool = False,
    ) -> Target:
        """From the user's options, checked as far as that takes no file."""
        path = os.fspath(path)
        if not is_local(path):
            raise PropagateError(
                f"cannot write to {path}: an output is a local file. Upload it afterwards."
            )
        suffix = os.path.splitext(path.rstrip("/"))[1].lower()
        if format is None and suffix not in _BY_SUFFIX:
            raise PropagateError(f"{path}: end the name in .tif, .nc or .zarr, or give --format.")
        format = _FORMATS.get(format.lower(), format) if format else _BY_SUFFIX[suffix]
        if _BY_SUFFIX.get(suffix) not in (None, format) and {format, _BY_SUFFIX[suffix]} & {
            *STORES
        }:
            raise PropagateError(
                f"{path} is not a name for the format {format}. "
                "Change its ending, or leave out --format."
            )
        dtype = getattr(dtype, "__name__", str(dtype or "float32")).lower()
        if dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
        span = None if output_range is None else parse_range(output_range)
        if span and dtype not in CODES:
            raise PropagateError(f"--output-range is for the packed types: {', '.join(CODES)}.")
        if span and not 0 < span[1] - span[0] < math.inf:
            raise PropagateError("--output-range needs two different, finite ends, as in 0:1.")
        options = _creation_options(co or {})
        if options and format in STORES:
            raise PropagateError(
                f"--co gives options to GDAL, which does not write the {format} output."
            )
        return cls(locate(path), format, dtype, span, options, overwrite)

    @property
    def name(self) -> str:
        return display_name(self.path)

    def packing(self, product: Product) -> Packing | None:
        if self.dtype not in CODES:
            return None
        if (span := self.output_range or product.usual_range) is None:
            raise PropagateError(
                f"to store the {product.long_name} as {self.dtype}, give --output-range LO:HI."
            )
        return Packing(self.dtype, float(span[0]), float(span[1]))

    def settings(self, product: Product) -> dict[str, Any]:
        """For the recipe."""
        packing = self.packing(product)
        span = [packing.low, packing.high] if packing else None
        return {
            "format": self.format,
            "dtype": self.dtype,
            "range": span,
            "co": dict(self.creation_options),
        }

    def require_free(self, inputs: Iterable[str]) -> None:
        require_not_input(self.path, inputs)
        if os.path.isdir(self.path) and not (self.format == "Zarr" and is_zarr(self.path)):
            raise PropagateError(
                f"{self.name} is a folder, and no Zarr store. Choose another name."
            )
        if os.path.exists(self.path) and not (
            os.path.isfile(self.path) or os.path.isdir(self.path)
        ):
            raise PropagateError(f"{self.name} is not a regular file, and cannot be replaced.")
        if os.path.lexists(self.path) and not self.overwrite:
            raise PropagateError(f"{self.name} exists. Add --overwrite to replace it.")


def require_not_input(path: str, inputs: Iterable[str]) -> None:
    real = os.path.realpath(path)
    for source in inputs:
        other = os.path.realpath(source)
        same = os.path.exists(real) and os.path.exists(other) and os.path.samefile(real, other)
        if same or real.startswith(other + os.sep) or other.startswith(real + os.sep):
            raise PropagateError(f"{path} is also an input. Choose another name for it.")


def _creation_options(given: Mapping[str, Any] | Iterable[str]) -> dict[str, str]:
    if isinstance(given, Mapping):
        words = {True: "YES", False: "NO"}
        return {k.upper(): words[v] if isinstance(v, bool) else str(v) for k, v in given.items()}
    pairs = [str(item).partition("=") for item in ([given] if isinstance(given, str) else given)]
    for name, _, value in pairs:
        if not (name and value):
            raise PropagateError(f"--co takes NAME=VALUE, not {name!r}.")
    return {name.strip().upper(): value.strip() for name, _, value in pairs}
