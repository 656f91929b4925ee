"""The user's attributes as an output keeps them, and its history."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from propagate.errors import PropagateError
from propagate.output.variable import Attributes
from propagate.sources.unused_tags import speaks_of_packing
from propagate.version import __version__

_OF_THE_STORAGE = re.compile(
    r"_.*|propagate_.*|valid_(range|min|max)|actual_range|statistics_.*|calibrated_nt|units?"
    r"|(scale_factor|add_offset)_err|.*special_value.*|grib_unit|least_significant_digit|dtype"
    r"|grid_mapping|coordinates|bounds|ancillary_variables|cell_measures|conventions"
    r"|area_or_point|(geo)?transform|res|resolution(_xy)?|spec|area|is_tiled|descriptions"
    r"|crs(_wkt)?|spatial_ref|esri_pe_string|epsg(_code)?|pyproj_srs|proj:.*|proj4.*",
    re.IGNORECASE,
)
"""They tell how values were stored or where they lay, or name other variables of that file."""
_NAME = re.compile(r"[^\W_][^/=\x00-\x1f\x7f]*(?<!\s)")


def is_stale(name: str) -> bool:
    """Whether it would say something wrong, or a second time, in a new file."""
    return bool(_OF_THE_STORAGE.fullmatch(name)) or speaks_of_packing(name)


def kept(attrs: Mapping[Any, object]) -> dict[str, Any]:
    """Of an array's or a Dataset's own, as texts and numbers."""
    return {
        _checked(name): _storable(value)
        for name, value in attrs.items()
        if not is_stale(str(name)) and value is not None
    }


def asked_for(given: Mapping[str, object]) -> dict[str, Any]:
    """The option `attr`."""
    for name in filter(is_stale, given):
        advice = " A formula's result takes `units`." if name.lower() in ("unit", "units") else ""
        raise PropagateError(
            f"`attr` cannot set {name}, which would change how the output is read.{advice}"
        )
    return kept(given)


def _checked(name: object) -> str:
    if not _NAME.fullmatch(str(name)):
        raise PropagateError(f"{name!r} cannot be the name of an attribute. Rename or remove it.")
    return str(name)


def _storable(value: object) -> Any:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | np.bool_):
        return str(bool(value)).lower()
    items = list(value) if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(one, int | float | np.number | np.ndarray) for one in items):
        numbers = np.asarray(value)
        if numbers.dtype.kind in "iuf" and numbers.ndim <= 1:
            return numbers[()]
    if isinstance(value, list | tuple | dict | np.ndarray):
        return json.dumps(plain(value), default=str, ensure_ascii=False)
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def plain(value: object) -> Any:
    """Python's own numbers and lists, for JSON."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def as_tags(attrs: Attributes) -> dict[str, str]:
    """GDAL keeps only texts."""
    return {
        name: ", ".join(map(str, value)) if isinstance(value, np.ndarray) else str(value)
        for name, value in attrs.items()
    }


def appended_history(earlier: object, made: str) -> str:
    now = datetime.datetime.now(datetime.UTC)
    line = f"{now:%Y-%m-%dT%H:%M:%SZ} propagate {__version__}: {made}"
    return f"{str(earlier).rstrip()}\n{line}" if earlier else line
