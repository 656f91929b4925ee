"""Where and in what form a result is to be stored."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from propagate.conventions.spec import parse_range
from propagate.errors import PropagateError, unknown
from propagate.formats.signatures import is_zarr
from propagate.meaning import Label
from propagate.numerics.encoding import CODES, Packing, Range
from propagate.parameters import DTYPES, STORES, TABLES, format_of
from propagate.paths import PathLike, display_name, is_address, is_local, locate
from propagate.storage import lookup
from propagate.storage.service import Taken

CreationOptions = Mapping[str, object] | Iterable[str]
"""GDAL's creation options: values by name, or texts of the form NAME=VALUE."""


@dataclass(frozen=True)
class Target:
    """An output's path, format and type, and whether it may replace what is there."""

    path: str
    format: str
    dtype: str = "float32"
    output_range: Range | None = None
    creation_options: Mapping[str, str] = field(default_factory=dict)
    overwrite: bool = False

    @classmethod
    def of(
        cls,
        path: PathLike,
        base: str,
        format: str | None,
        dtype: object,
        output_range: object,
        co: CreationOptions | None,
        overwrite: bool,
    ) -> Target:
        """The target that the user's options ask for, checked without looking at any file."""
        path = os.fspath(path)
        located = output_path(path, base)
        format = format_of(path, format)
        dtype_name = getattr(dtype, "__name__", str(dtype or "float32")).lower()
        dtype_name = "float64" if (format, dtype_name) == ("JSON", "float32") else dtype_name
        if dtype_name not in DTYPES:
            raise unknown("dtype", dtype_name, DTYPES)
        span = None if output_range is None else parse_range(output_range)
        if span and dtype_name not in CODES:
            raise PropagateError(f"`output_range` is for the packed types: {', '.join(CODES)}.")
        if span and not 0 < span[1] - span[0] < math.inf:
            raise PropagateError("`output_range` needs two different, finite ends, as in 0:1.")
        options = _creation_options(co or {})
        if dtype_name in CODES and format in TABLES:
            raise PropagateError("a table holds float32 or float64, and is never packed.")
        if options and format in (*STORES, *TABLES):
            raise PropagateError(
                f"`co` gives options to GDAL, which does not write the {format} output."
            )
        return cls(located, format, dtype_name, span, options, overwrite)

    @property
    def name(self) -> str:
        return display_name(self.path)

    def packing(self, label: Label) -> Packing | None:
        """How a result with this label is stored as integers. None for a float type."""
        if self.dtype not in CODES:
            return None
        if self.output_range is None and not label.is_fraction:
            raise PropagateError(
                f"to store the {label.long_name or label.name} as {self.dtype}, give "
                "`output_range`: the lowest and the highest value, as in 0:40."
            )
        low, high = self.output_range or (0, 1)
        return Packing(self.dtype, float(low), float(high))

    def settings(self, label: Label) -> dict[str, object]:
        """The format, type, range and creation options, as a recipe records them."""
        packing = self.packing(label)
        span = [packing.low, packing.high] if packing else None
        return {
            "format": self.format,
            "dtype": self.dtype,
            "range": span,
            "co": dict(self.creation_options),
        }

    def require_replaceable(self) -> None:
        """Raise unless the path is free, or holds a file or a store that may be overwritten."""
        if self._is_amid_a_swap():
            return  # the path is checked again once the interrupted swap has been settled
        if self._is_folder():
            if not (self.format == "Zarr" and is_zarr(self.path)):
                raise PropagateError(
                    f"{self.name} is a folder, and no Zarr store. Choose another name."
                )
            if not self.overwrite:
                raise Taken.of(self.path)
        elif os.path.exists(self.path) and not os.path.isfile(self.path):
            raise PropagateError(f"{self.name} is not a regular file, and cannot be replaced.")
        elif not self.overwrite and self._is_file_or_link():
            raise Taken.of(self.path)

    def _is_folder(self) -> bool:
        """A remote Zarr store cannot be replaced without listing it, so that must be allowed."""
        if self.format == "Zarr" and is_address(self.path):
            return bool(lookup.require_listing(self.path))
        return lookup.is_folder(self.path)

    def _is_file_or_link(self) -> bool:
        return lookup.is_file(self.path) if is_address(self.path) else os.path.lexists(self.path)

    @property
    def exists(self) -> bool:
        """Whether the output is there. One amid a swap may be half written, and does not count."""
        return lookup.exists(self.path) and not self._is_amid_a_swap()

    def _is_amid_a_swap(self) -> bool:
        if not is_address(self.path):
            return False
        from propagate.storage import swap

        return swap.has_journal(self.path)


def output_path(path: PathLike, base: str = "") -> str:
    """The absolute path or address of a file to write. Relative paths start at `base`."""
    located = locate(os.fspath(path), base)
    if not is_local(located):
        lookup.require_writable_name(located)
    return located


def _creation_options(co: CreationOptions) -> dict[str, str]:
    if isinstance(co, Mapping):
        words = {True: "YES", False: "NO"}
        return {k.upper(): words[v] if isinstance(v, bool) else str(v) for k, v in co.items()}
    pairs = [str(item).partition("=") for item in ([co] if isinstance(co, str) else co)]
    for name, _, value in pairs:
        if not (name and value):
            raise PropagateError(f"`co` takes NAME=VALUE, not {name!r}.")
    return {name.strip().upper(): value.strip() for name, _, value in pairs}
