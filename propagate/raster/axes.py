"""What an axis is, and how its labels become map coordinates."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from propagate import units
from propagate.raster.crs import horizontal_part
from propagate.raster.dates import VALID_TIME
from propagate.raster.frame import AXIS_NAMES, Frame

CENTRE_OFFSET = "offset_to_centre"
"""The attribute of an axis that labels its pixels' edges: what to add for their centres."""

Attrs = Mapping[str, Any]

_DEGREES = {"y": r"degrees?[ _]?n(orth)?", "x": r"degrees?[ _]?e(ast)?"}
_STANDARD_NAMES = {
    "y": (
        "latitude",
        "grid_latitude",
        "projection_y_coordinate",
        "projection_y_angular_coordinate",
    ),
    "x": (
        "longitude",
        "grid_longitude",
        "projection_x_coordinate",
        "projection_x_angular_coordinate",
    ),
}
_UNIDATA_TYPES = {"y": ("Lat", "GeoY"), "x": ("Lon", "GeoX")}
TIME_NAMES = ("time", VALID_TIME, "date")
_LEVEL_NAMES = ("level", "lev", "plev", "pressure_level", "isobaricinhpa", "depth", "z")
_MULTIPLE = r"[0-9.]*[0-9](?:[eE][+-]?[0-9]+)?"


def is_in_degrees(attrs: Attrs, kind: str) -> bool:
    """Whether the units are those of latitudes ("y") or of longitudes ("x")."""
    return re.fullmatch(_DEGREES[kind], str(attrs.get("units", "")).strip().lower()) is not None


def horizontal_kind(name: str, attrs: Attrs) -> str | None:
    """Gives "y" for what counts northwards, "x" for eastwards, and else None."""
    for kind, names in zip("yx", AXIS_NAMES, strict=True):
        if (
            name.lower() in names
            or str(attrs.get("standard_name")) in _STANDARD_NAMES[kind]
            or str(attrs.get("axis")) == kind.upper()
            or str(attrs.get("_CoordinateAxisType")) in _UNIDATA_TYPES[kind]
            or is_in_degrees(attrs, kind)
        ):
            return kind
    return None


def kind_of(frame: Frame, dim: str) -> str | None:
    """What an axis measures: y, x, time, level, or a CF standard name. None if it is unknown."""
    if dim in frame.spatial:
        return "yx"[frame.spatial.index(dim)]
    coord = frame.coords.get(dim)
    attrs = coord.attrs if coord else {}
    has_dates = coord is not None and (
        coord.values.dtype.kind == "M" or any(hasattr(x, "calendar") for x in coord.values[:1])
    )
    if has_dates or " since " in str(attrs.get("units")) or dim.lower() in TIME_NAMES:
        return "time"
    if str(attrs.get("axis")) == "Z" or "positive" in attrs or dim.lower() in _LEVEL_NAMES:
        return "level"
    return horizontal_kind(dim, attrs) or str(attrs.get("standard_name", "")) or None


def _size_of(text: str, kind: units.Kind) -> float | None:
    """The size of a unit such as `km` or `100 km`, in metres or radians."""
    found = re.fullmatch(rf"\s*({_MULTIPLE})?[\s*]*(.*)", text, re.DOTALL)
    multiple, name = (float(found[1] or 1), found[2]) if found else (1.0, text)
    if kind == "length" and re.search(r"(?i)us.?(survey|ft)|f(oo)?t.?us", name):
        return multiple * units.US_SURVEY_FOOT
    if kind == "angle" and re.fullmatch(r"(?i)(micro|[uµμ])rad(ians?)?", name):
        return multiple * 1e-6
    if kind == "angle" and name == "grad":
        return multiple * math.pi / 200
    unit = units.find(name, kind)
    return None if unit is None or math.isnan(unit.factor) else multiple * unit.factor


def metres_per_unit(attrs: Attrs) -> float | None:
    return _size_of(str(attrs.get("units", "")), "length")


def factor_to_crs(attrs: Attrs, wkt: str | None) -> float | None:
    """The factor from an axis's unit to that of a CRS. None if they do not convert."""
    is_lonlat = is_in_degrees(attrs, "x") or is_in_degrees(attrs, "y")
    text = "deg" if is_lonlat else str(attrs.get("units", "")).strip()
    if wkt is None or text.lower() in ("", "unknown") or units.find(text, "dimensionless"):
        return 1.0
    import pyproj

    crs = horizontal_part(pyproj.CRS(wkt))
    angle, own = _size_of(text, "angle"), crs.axis_info[0].unit_conversion_factor
    if crs.is_geographic:
        size = angle
    elif angle is not None and crs.coordinate_operation:  # a geostationary imager's scan angles
        params = crs.coordinate_operation.params
        heights = [float(one.value) for one in params if one.name.lower() == "satellite height"]
        size = angle * heights[0] if heights else None
    else:
        size = metres_per_unit(attrs)
    if size is None:
        return None
    # "ft" is written for either foot, and the system knows which.
    return 1.0 if math.isclose(size, own, rel_tol=1e-5) else size / own
