"""Find the coordinate system of a DataArray, wherever a library or a convention has put it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyproj
import xarray as xr

from propagate.errors import PropagateError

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


def _named(array: xr.DataArray) -> list[str]:
    text = array.encoding.get("grid_mapping") or array.attrs.get("grid_mapping")
    return mapping_names(text, array.dims)


def is_grid_mapping(coord: xr.DataArray, array: xr.DataArray) -> bool:
    if coord.ndim == 0 and (coord.name in _named(array) or _holds_a_crs(coord)):
        return True
    return any(key in coord.attrs for key in _MARKS)


def _holds_a_crs(coord: xr.DataArray) -> bool:
    """As satpy's coordinate `crs` does."""
    return coord.dtype.kind == "O" and isinstance(coord.item(), pyproj.CRS)


def grid_mapping_of(array: xr.DataArray, metres_per_unit: float) -> GridMapping:
    """An array's CRS: by CF's grid mapping, or else by the first other statement that is one.

    `metres_per_unit` is that of the x axis, in whose unit CF gives a false origin.
    """
    named = _named(array)[:1]
    mappings = [coord for coord in array.coords.values() if is_grid_mapping(coord, array)]
    mappings.sort(key=lambda coord: (coord.name not in named, not coord.attrs))
    attrs = dict(mappings[0].attrs) if mappings else _left_in_the_file(array, named)
    if "AREA_OR_POINT" in array.attrs:
        attrs.setdefault("AREA_OR_POINT", array.attrs["AREA_OR_POINT"])
    statements = _other_statements(array, attrs)
    try:
        if crs := _by_cf(attrs, metres_per_unit):
            return GridMapping(attrs, crs)
    except (pyproj.exceptions.CRSError, KeyError, ValueError) as error:
        if not any(_as_wkt(value) for _, value in statements):
            raise PropagateError(f"the coordinate system cannot be read: {error}") from None
    for _, value in statements:
        if crs := _as_wkt(value):
            return GridMapping(attrs, crs)
    if unread := [
        f"{key}={value!r:.60}" for key, value in statements if str(value) not in ("None", "")
    ]:
        return GridMapping(attrs, None, (f"has no CRS, since {unread[0]} cannot be read as one.",))
    if "grid_mapping" in array.attrs and named and "GeoTransform" not in attrs:
        problem = f"has no CRS, since its grid mapping {named[0]!r} is missing or states none."
        return GridMapping(attrs, None, (problem,))
    return GridMapping(attrs, None)


def _other_statements(array: xr.DataArray, mapping: Mapping[str, Any]) -> list[tuple[str, object]]:
    """All besides CF's attributes that may state a CRS, each with its name."""
    scalars = {k: c.item() for k, c in array.coords.items() if k in CRS_KEYS and c.ndim == 0}
    if isinstance(scalars.get("crs"), int | bytes):  # a grid mapping's own value means nothing
        del scalars["crs"]
    statements = [
        (key, place[key])
        for place in (mapping, array.attrs, scalars)
        for key in CRS_KEYS
        if key in place
    ]
    if hasattr(array.attrs.get("area"), "crs"):  # satpy's
        statements.append(("area", array.attrs["area"].crs))
    return statements


def _left_in_the_file(array: xr.DataArray, named: list[str]) -> dict[str, Any]:
    """Read the grid mapping that `xr.open_dataset(...).v` names but does not carry."""
    from propagate.formats.cf.containers import mapping_left_in
    from propagate.formats.signatures import is_local_store

    source = array.encoding.get("source")
    if not (
        named
        and "grid_mapping" in array.attrs
        and isinstance(source, str)
        and is_local_store(source)
    ):
        return {}
    return mapping_left_in(source, array, named[0])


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
