"""A result as a file holds it: its name, type, tiles and attributes."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import isal_zlib

from propagate.conventions.band_metadata import tag_numbers
from propagate.conventions.products import speaks_of_packing
from propagate.errors import PropagateError
from propagate.numerics.arrays import Array, Index
from propagate.numerics.encoding import Packing
from propagate.raster.frame import Frame
from propagate.raster.indexing import Shape, Window, ceil_div, windows
from propagate.version import __version__

if TYPE_CHECKING:
    from propagate.formats.cf.group import Group

Attributes = Mapping[str, Any]


BAND_UNITS = "quantity_units"
"""The tag for a band's own unit. Bands whose GDAL units differ could not be opened together."""


@dataclass(frozen=True)
class Variable:
    """A product as its writer sees it."""

    frame: Frame
    """With rows and columns last."""
    dtype: str
    packing: Packing | None
    tile: Shape
    """What is compressed as one. In a TIFF it is a square of one band."""
    name: str
    long_name: str
    units: str | None
    cell_methods: str | None = None
    is_categorical: bool = False
    attrs: Attributes = field(default_factory=dict)
    """The user's own attributes."""
    band_units: tuple[str | None, ...] = ()
    """Each band's unit, if the bands are different quantities, such as a fit's parameters."""

    @property
    def nodata(self) -> float:
        return self.packing.nodata if self.packing else float("nan")

    @property
    def tile_counts(self) -> Shape:
        return tuple(map(ceil_div, self.frame.shape, self.tile))


@dataclass(frozen=True)
class Contents:
    """The variables of one output. Only a store can hold more than one."""

    variables: tuple[Variable, ...]
    attrs: Attributes = field(default_factory=dict)
    """A store's global attributes."""
    companions: Group | None = None
    """The variables of a Dataset that hold no numbers. None if it is no Dataset."""


Tags = Mapping[str, str]
"""A variable's recipe and verification."""


_OF_THE_STORAGE = re.compile(
    r"_.*|propagate_.*|valid_(range|min|max)|actual_range|statistics_.*|calibrated_nt|units?"
    r"|(scale_factor|add_offset)_err|.*special_value.*|grib_unit|least_significant_digit|dtype"
    r"|grid_mapping|coordinates|bounds|climatology|ancillary_variables|cell_measures"
    r"|area_or_point|geotransform|is_tiled|descriptions"
    r"|crs(_wkt)?|spatial_ref|esri_pe_string|epsg(_code)?|pyproj_srs|proj:.*|proj4.*",
    re.IGNORECASE,
)
"""Attributes that tell how or where an input's values were stored, or name its other variables."""
_OF_A_GRID = ("transform", "res", "resolution", "resolution_xy", "spec", "area")
"""Attributes in which libraries keep a grid. One that holds a text is the user's own."""
_RESERVED = ("NAME", "CLASS", "DIMENSION_LIST", "REFERENCE_LIST", "bidx", "ns")
"""Names that HDF5 and rasterio keep for themselves."""
_LONGEST_NAME = 60
"""In characters, each of which takes up to 4 bytes."""
GLOBAL = ("title", "history", "Conventions")
"""The attributes that CF gives to a whole file, and not to a variable."""


def _is_stale(name: str, value: object) -> bool:
    """Whether an attribute would say something wrong, or a second time, in a new file."""
    if _OF_THE_STORAGE.fullmatch(name):
        return True
    is_prose = isinstance(value, str) and tag_numbers(value) is None
    return not is_prose and (name in _OF_A_GRID or speaks_of_packing(name))


def without_stale_attrs(attrs: Mapping[Any, object]) -> dict[str, Any]:
    """Those of an array's or a Dataset's attributes that still hold in a new file."""
    return storable(
        {name: value for name, value in attrs.items() if not _is_stale(str(name), value)}
    )


def storable(attrs: Mapping[Any, object]) -> dict[str, Any]:
    """The attributes as texts and numbers, under names that every format takes."""
    return {_as_name(name): _as_value(value) for name, value in attrs.items() if value is not None}


def attrs_of_option(attrs: Mapping[str, object]) -> dict[str, Any]:
    """The attributes that the option `attr` gives. Raises for one that may not be set."""
    for name, value in attrs.items():
        if _is_stale(name, value):
            is_a_unit = name.lower() in ("unit", "units")
            raise PropagateError(
                f"`attr` cannot set {name}, which would change how the output is read."
                + (" A formula's result takes `units`." if is_a_unit else "")
            )
        if _as_name(name) != name:
            raise PropagateError(
                f"{name!r} cannot be the name of an attribute. {_as_name(name)!r} can."
            )
    return storable(attrs)


def _as_name(name: object) -> str:
    text = re.sub(r"[/=\x00-\x1f\x7f]", "_", _as_text(name)).strip()
    if len(text.encode()) > 4 * _LONGEST_NAME:
        text = text[:_LONGEST_NAME].strip()
    if text in _RESERVED:
        return f"{text}_"
    return text if re.match(r"\w", text) else f"attribute{text}"


def _as_text(value: object) -> str:
    content = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return content.decode(errors="replace")


def _as_value(value: object) -> Any:
    """A number or a flat array of numbers stays one. All else becomes a text, or JSON."""
    if isinstance(value, bool | np.bool_):
        return str(bool(value)).lower()
    if isinstance(value, datetime.date):
        return value.isoformat()
    items = list(value) if isinstance(value, list | tuple) else [value]
    with contextlib.suppress(TypeError, ValueError):  # such as a ragged list
        if items and all(isinstance(item, int | float | np.number | np.ndarray) for item in items):
            numbers = np.asarray(value)
            if numbers.dtype.kind == "f" and numbers.itemsize not in (4, 8):
                numbers = numbers.astype(float)
            if numbers.dtype.kind in "iuf" and numbers.ndim <= 1:
                return numbers[()]
        if isinstance(value, list | tuple | dict | np.ndarray):
            return _as_text(json.dumps(as_builtin(value), default=str, ensure_ascii=False))
    return _as_text(value)


def as_builtin(value: object) -> Any:
    """A NumPy number or array as Python's own number or list, for JSON."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def as_tags(attrs: Attributes) -> dict[str, str]:
    """Attributes as GDAL's tags, which hold only texts, and whose names end at a colon."""

    def as_text(value: object) -> str:
        return ", ".join(map(str, value)) if isinstance(value, np.ndarray) else str(value)

    return {name.replace(":", "_"): as_text(value) for name, value in attrs.items()}


def appended_history(earlier: object, made: str) -> str:
    """CF's `history`: the earlier text, and then a line that says what this run has made."""
    now = datetime.datetime.now(datetime.UTC)
    line = f"{now:%Y-%m-%dT%H:%M:%SZ} propagate {__version__}: {made}"
    return f"{str(earlier).rstrip()}\n{line}" if earlier else line


def tiles_in(array: Array, window: Window, shape: Shape, nodata: float) -> dict[Shape, Array]:
    """Cut `array`, which is this window of a variable, into tiles, each under its index.

    The window begins on a tile. A tile that reaches past its end is filled with nodata.
    """
    indices = itertools.product(
        *[range(at.start // n, ceil_div(at.stop, n)) for at, n in zip(window, shape, strict=True)]
    )
    tiles = {}
    for index, part in zip(indices, windows(array.shape, shape), strict=True):
        index_in_array: Index = (*part, ...)
        tile = array[index_in_array]
        if tile.shape != shape:
            whole = np.full(shape, nodata, array.dtype)
            whole[tuple(map(slice, tile.shape))] = tile
            tile = whole
        tiles[index] = tile
    return tiles


def pixel_checksum(tile: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(tile).data)
