"""Coordinate systems: whether two are one, and how to get from one to another."""

from __future__ import annotations

import functools
import math
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from propagate.errors import PropagateError

if TYPE_CHECKING:
    import pyproj

Points = tuple[tuple[float, ...], tuple[float, ...]]
"""All x, and all y."""


def _gdal_crs(wkt: str) -> Any:
    from rasterio.crs import CRS

    return CRS.from_wkt(wkt)


@functools.lru_cache(maxsize=64)
def same_crs(first: str, second: str) -> bool:
    if first == second or _gdal_crs(first) == _gdal_crs(second):
        return True
    import pyproj  # a raster's x is its easting or longitude, whatever order the CRS lists

    return pyproj.CRS(first).equals(pyproj.CRS(second), ignore_axis_order=True)


def crs_name(wkt: str) -> str:
    crs = _gdal_crs(wkt)
    authority = crs.to_authority(confidence_threshold=90)
    if authority:
        return ":".join(authority)
    return str(crs.to_proj4().removesuffix(" +no_defs=True") or wkt.split('"')[1])


def _without_heights(crs: pyproj.CRS) -> pyproj.CRS:
    return crs.sub_crs_list[0] if crs.is_compound else crs


NO_DATUM = "No datum was stated."


@functools.cache
def assumed_lonlat() -> str:
    """The CRS for longitudes with no datum: WGS 84, marked so that areas are taken on a sphere."""
    import pyproj

    return f'{pyproj.CRS("EPSG:4326").to_wkt()[:-1]},REMARK["{NO_DATUM}"]]'


def horizontal_part(crs: pyproj.CRS) -> pyproj.CRS:
    """A CRS without its heights, and without a stated shift to WGS 84."""
    crs = _without_heights(crs)
    return crs.source_crs if crs.is_bound and crs.source_crs else crs


@functools.lru_cache(maxsize=64)
def crs_difference(first: str, second: str, points: Points, tolerance: float) -> str | None:
    """How two systems differ, in words. None if they agree to `tolerance` at these points."""
    if same_crs(first, second):
        return None
    import pyproj

    a, b = (_without_heights(pyproj.CRS(wkt)) for wkt in (first, second))
    if a.equals(b, ignore_axis_order=True):
        return None
    shift = _largest_shift(a, b, points)
    if shift is not None and shift <= tolerance:
        return None
    mine, theirs = _facts(a), _facts(b)
    differing = [key for key in {**mine, **theirs} if mine.get(key) != theirs.get(key)]
    listed = [f"{key}: {mine.get(key, 'none')} or {theirs.get(key, 'none')}" for key in differing]
    apart = "" if shift is None else f", which moves coordinates by up to {shift:.3g}"
    return f"their coordinate systems differ ({'; '.join(listed[:4]) or 'in their axes'}){apart}"


def _largest_shift(a: pyproj.CRS, b: pyproj.CRS, points: Points) -> float | None:
    """How far any of the points moves from one system to the other. None if PROJ cannot tell."""
    import pyproj

    # PROJ's "ballpark" ignores the datums. That is fair only if one is no more than an ellipsoid.
    is_one_ellipsoid = _facts(a).get("ellipsoid") == _facts(b).get("ellipsoid")
    ballpark = is_one_ellipsoid and any(map(_has_no_datum, (a, b)))
    try:
        transformation = pyproj.Transformer.from_crs(a, b, always_xy=True, allow_ballpark=ballpark)
    except pyproj.exceptions.ProjError:
        return None
    shifts = np.hypot(*(np.array(transformation.transform(*points)) - points))
    shifts = shifts[np.isfinite(shifts)]
    return float(shifts.max()) if shifts.size else None


def _has_no_datum(crs: pyproj.CRS) -> bool:
    datum = _facts(crs)["datum"].lower()
    return re.search("unknown|undefined|unnamed|not.specified|sphere", datum) is not None


@functools.lru_cache(maxsize=64)
def knows_datum_shift(first: str, second: str) -> bool:
    """Whether PROJ can shift between two datums, or need not.

    It need not where one is no more than a sphere or an ellipsoid, as in MODIS and weather models.
    """
    import pyproj

    systems = [pyproj.CRS(wkt) for wkt in (first, second)]
    if any(map(_has_no_datum, systems)):
        return True
    a, b = map(_without_heights, systems)
    if a.datum == b.datum:
        return True
    try:
        pyproj.Transformer.from_crs(a, b, allow_ballpark=False)
    except pyproj.exceptions.ProjError:
        return False
    return True


def _facts(crs: pyproj.CRS) -> dict[str, str]:
    """What defines a CRS, as texts to compare and to show."""
    crs = horizontal_part(crs)
    operation = crs.coordinate_operation
    facts = {"projection": operation.method_name if operation else "none"}
    if operation:
        facts |= {param.name.lower(): f"{param.value:.12g}" for param in operation.params}
    facts["datum"] = crs.datum.name if crs.datum else "none"
    if ellipsoid := crs.ellipsoid:
        facts["ellipsoid"] = (
            f"{ellipsoid.semi_major_metre:.2f} by {ellipsoid.semi_minor_metre:.2f} m"
        )
    return facts | {"unit": crs.axis_info[0].unit_name if crs.axis_info else "none"}


def parse_crs(crs: object) -> str:
    """The WKT of whatever PROJ takes for a CRS."""
    import pyproj

    try:
        parsed = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        raise PropagateError(
            f"{crs!r} is no coordinate system that PROJ knows. Give one such as EPSG:32633."
        ) from None
    if not (parsed.is_geographic or parsed.is_projected):
        raise PropagateError(
            f"a CRS must be geographic or projected, and {parsed.name} is neither."
        )
    return parsed.to_wkt()


def counts_depths(wkt: str) -> bool:
    """Whether a CRS has a vertical axis that points down."""
    return re.search(r"(?i)AXIS\[[^]]*,\s*down\b", wkt) is not None


@functools.lru_cache(maxsize=64)
def full_turn(wkt: str | None) -> float | None:
    """360 degrees in the unit of a geographic CRS. None for any other, or for no CRS."""
    crs = _gdal_crs(wkt) if wkt else None
    return round(math.tau / crs.units_factor[1], 9) if crs and crs.is_geographic else None


@functools.lru_cache(maxsize=32)
def transformer(from_wkt: str, to_wkt: str) -> pyproj.Transformer:
    """From x and y in one system to those in another, without regard to heights."""
    import pyproj

    first, second = (_without_heights(pyproj.CRS(wkt)) for wkt in (from_wkt, to_wkt))
    return pyproj.Transformer.from_crs(first, second, always_xy=True)
