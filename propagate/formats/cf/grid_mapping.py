"""Find the coordinate system of an array, wherever a library or a convention has put it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyproj

from propagate.errors import PropagateError
from propagate.raster.frame import Coordinate

CRS_KEYS = (
    *("crs", "_CRS", "crs_wkt", "esri_pe_string", "proj:wkt2", "proj:code", "proj:epsg"),
    *("epsg", "EPSG", "epsg_code", "pyproj_srs"),
    *("proj4", "proj4_params", "proj4text", "proj4string", "proj4_string"),
)
"""The attributes, or scalar coordinates, that state a system besides CF's grid mapping."""
_MARKS = ("crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform")


class GridMapping(NamedTuple):
    attrs: dict[str, Any]
    """Those of the grid mapping variable."""
    crs: str | None
    warnings: tuple[str, ...] = ()


def mapping_names(text: object, dims: tuple[object, ...]) -> list[str]:
    """The names in a `grid_mapping` attribute, with that for these dimensions first.

    It is either a name such as `crs`, or of the long form `utm: x y wgs84: lat lon`.
    """
    if not isinstance(text, str):
        return []
    parts = re.split(r"(\S+):(?:\s|$)", text)[1:]
    if not parts:
        return text.split()
    coords = dict(zip(parts[::2], parts[1::2], strict=True))
    return sorted(coords, key=lambda name: set(coords[name].split()).isdisjoint(dims))


def is_grid_mapping(name: str, coord: Coordinate, named: Sequence[str]) -> bool:
    """Whether a coordinate is a grid mapping. `named` are those that the array names."""
    if not coord.dims and (name in named or _holds_a_crs(coord)):
        return True
    return any(key in coord.attrs for key in _MARKS)


def _holds_a_crs(coord: Coordinate) -> bool:
    """Whether its value is a pyproj object, as in satpy's coordinate `crs`."""
    return coord.values.dtype.kind == "O" and isinstance(coord.values.item(), pyproj.CRS)


def grid_mapping_of(
    coords: Mapping[str, Coordinate],
    array_attrs: Mapping[str, Any],
    named: Sequence[str],
    metres_per_unit: float,
) -> GridMapping:
    """An array's CRS: by CF's grid mapping, or else by the first other statement that is one.

    `metres_per_unit` is that of the x axis, in whose unit CF gives a false origin.
    """
    mappings = [name for name, coord in coords.items() if is_grid_mapping(name, coord, named)]
    mappings.sort(key=lambda name: (name not in named[:1], not coords[name].attrs))
    attrs = dict(coords[mappings[0]].attrs) if mappings else {}
    if "AREA_OR_POINT" in array_attrs:
        attrs.setdefault("AREA_OR_POINT", array_attrs["AREA_OR_POINT"])
    statements = _other_statements(coords, array_attrs, attrs)
    readable = filter(None, (_as_wkt(value) for _, value in statements))
    try:
        crs = _by_cf(attrs, metres_per_unit)
    except (pyproj.exceptions.CRSError, KeyError, ValueError) as error:
        if not (crs := next(readable, None)):
            raise PropagateError(f"the coordinate system cannot be read: {error}") from None
    if crs := crs or next(readable, None):
        return GridMapping(attrs, crs)
    unread = [f"{key}={value!r:.60}" for key, value in statements if str(value) not in ("None", "")]
    if unread:
        return GridMapping(attrs, None, (f"has no CRS, since {unread[0]} cannot be read as one.",))
    if "grid_mapping" in array_attrs and named and "GeoTransform" not in attrs:
        problem = f"has no CRS, since its grid mapping {named[0]!r} is missing or states none."
        return GridMapping(attrs, None, (problem,))
    return GridMapping(attrs, None)


def _other_statements(
    coords: Mapping[str, Coordinate], array_attrs: Mapping[str, Any], mapping: Mapping[str, Any]
) -> list[tuple[str, object]]:
    """All besides CF's attributes that may state a CRS, each with its name."""
    scalars = {k: c.values.item() for k, c in coords.items() if k in CRS_KEYS and not c.dims}
    if isinstance(scalars.get("crs"), int | bytes):  # a grid mapping's own value means nothing
        del scalars["crs"]
    statements = [
        (key, place[key])
        for place in (mapping, array_attrs, scalars)
        for key in CRS_KEYS
        if key in place
    ]
    if hasattr(array_attrs.get("area"), "crs"):  # satpy's
        statements.append(("area", array_attrs["area"].crs))
    return statements


def _by_cf(attrs: Mapping[str, Any], metres_per_unit: float) -> str | None:
    if text := attrs.get("crs_wkt") or attrs.get("spatial_ref"):
        crs = pyproj.CRS(text)
        return text if "[" in str(text) else crs.to_wkt()
    if "grid_mapping_name" not in attrs:
        return None
    origin = [key for key in ("false_easting", "false_northing") if key in attrs]
    in_metres = {key: float(attrs[key]) * metres_per_unit for key in origin}
    return pyproj.CRS.from_cf({**attrs, **in_metres}).to_wkt()


def _as_wkt(stated: Any) -> str | None:
    if isinstance(stated, Mapping) and "proj" not in stated:  # as GDAL writes it into a Zarr store
        stated = stated.get("wkt") or stated.get("projjson") or stated.get("url") or stated
    try:
        stated = stated.item() if hasattr(stated, "item") else stated
        is_code = isinstance(stated, float) and stated.is_integer()
        return pyproj.CRS(int(stated) if is_code else stated).to_wkt()
    except (pyproj.exceptions.CRSError, ValueError, TypeError):
        return None
