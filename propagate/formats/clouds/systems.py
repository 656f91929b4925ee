"""A cloud's coordinate system and the unit of its heights, from its WKT and its GeoTIFF keys.

laspy takes only an EPSG code from the keys, and none of their units.
"""

from __future__ import annotations

import functools
import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyproj
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import MemoryFile

from propagate.errors import PropagateError
from propagate.raster.crs import crs_name, horizontal_part, parse_crs
from propagate.units import Stated

_WKT, _KEYS, _KEY_NUMBERS, _KEY_TEXTS = 2112, 34735, 34736, 34737
_PROJECTED_CRS, _LINEAR_UNIT, _VERTICAL_CRS, _VERTICAL_UNIT = 3072, 3076, 4096, 4099
_NAMING_A_SYSTEM = 2048, 3074, 3075
"""The keys of a geographic system, a projection, and a method of projecting."""
_DATUM_SHIFT = 5
"""In metres. The keys often have a datum's older name, such as NAD83 for NAD83(2011)."""
_EPSG_CODES = range(1024, 32767)


class Length(NamedTuple):
    """A unit of length, with what stated it."""

    name: str
    metres: float
    stated_by: str


class System(NamedTuple):
    crs: str
    """Without its heights."""
    metres_per_unit: float
    z_unit: Length
    vertical_datum: str | None
    warnings: tuple[str, ...] = ()


def system_of(header: Any, name: str, cloud_crs: object, z_units: object) -> System:
    """A file's CRS and unit of height. What the user gives comes before what the file says."""
    records = {
        record.record_id: bytes(record.record_data_bytes())
        for record in (*header.vlrs, *(header.evlrs or ()))
        if record.user_id == "LASF_Projection"
    }
    keys = _short_keys(records.get(_KEYS, b""))
    wkt = records.get(_WKT, b"").decode(errors="replace").strip("\0 \n")
    of_header = [system for system in (_usable(wkt), _of_keys(records, keys)) if system is not None]
    given = None if cloud_crs is None else pyproj.CRS(parse_crs(cloud_crs))
    crs, warnings = _map_of(name, of_header, _unit_in(keys, _LINEAR_UNIT), given, header.mins[:2])
    with_heights = [*of_header[:1], *_vertical_crs(keys)]
    of_file = [*_heights_of(*with_heights), *_heights_in(wkt), *_unit_in(keys, _VERTICAL_UNIT)]
    if z_units is None:
        z_unit = _z_unit(name, (given and list(_heights_of(given))) or of_file, _unit_of(crs))
    else:
        unit = Stated("`z_units`", str(z_units), by_user=True).require("length")
        z_unit = Length(unit.symbol, unit.factor, "given")
    if of_file and not any(_are_alike(z_unit, unit) for unit in of_file):
        warnings.append(f"{name} says that its Z is in {of_file[0].name}, which was overruled.")
    parts = [part for system in with_heights for part in system.sub_crs_list or [system]]
    datum = next((part.datum.name for part in parts if part.is_vertical and part.datum), None)
    return System(crs.to_wkt(), _unit_of(crs).metres, z_unit, datum, tuple(warnings))


def _map_of(
    name: str,
    of_header: list[pyproj.CRS],
    units: list[Length],
    given: pyproj.CRS | None,
    corner: Any,
) -> tuple[pyproj.CRS, list[str]]:
    """The horizontal system, and any warning. `corner` is a place at which to compare two."""
    if given is None and not of_header:
        raise PropagateError(
            f"{name} does not say what its CRS is, in a form that PROJ reads. Give it with "
            "`cloud_crs`."
        )
    crs, of_header = horizontal_part(given or of_header[0]), list(map(horizontal_part, of_header))
    if not crs.is_projected:
        raise PropagateError(
            f"{name} is in {crs_name(crs.to_wkt())}, whose degrees or axes give no distances on a "
            "map. Project it first, for example with PDAL's filters.reprojection."
        )
    maps = [system for system in of_header if system.is_projected]
    units = [*map(_unit_of, maps), *units]
    compared = of_header if given else maps
    others = [crs_name(system.to_wkt()) for system in compared if _are_apart(crs, system, *corner)]
    if given is not None:
        others += [unit.name for unit in units if not _are_alike(unit, _unit_of(crs))]
        return crs, [
            f"{name} says that it is in {other}, which was overruled." for other in others[:1]
        ]
    _require_one(name, "X and Y", units, "cloud_crs")
    if others:
        raise PropagateError(
            f"{name} states its CRS twice and differently: {crs_name(crs.to_wkt())} (as WKT) and "
            f"{others[0]} (by GeoTIFF keys). Say what is right with `cloud_crs`."
        )
    return crs, []


def _are_apart(first: pyproj.CRS, second: pyproj.CRS, x: float, y: float) -> bool:
    if first is second or first == second:
        return False
    try:
        moved = pyproj.Transformer.from_crs(first, second, always_xy=True).transform(x, y)
    except pyproj.exceptions.ProjError:
        return True
    return not math.dist(moved, (x, y)) * _unit_of(first).metres <= _DATUM_SHIFT


def _z_unit(name: str, stated: list[Length], of_the_map: Length) -> Length:
    """The unit of heights. If none is stated, it is taken to be metres only over a map in those.

    Heights in metres are common over maps in feet, and feet over metres are not.
    """
    _require_one(name, "Z", stated, "z_units")
    if stated:
        return stated[0]
    if of_the_map.metres != 1:
        raise PropagateError(
            f"{name} has X and Y in {of_the_map.name}, and does not say what Z is in. Give that "
            "with `z_units`, such as m or ft."
        )
    return of_the_map._replace(stated_by="not stated, so as X and Y")


def _are_alike(first: Length, second: Length) -> bool:
    """Whether two units are one. Files mix up the two feet, two parts in a million apart."""
    return math.isclose(first.metres, second.metres, rel_tol=1e-5)


def _require_one(name: str, what: str, stated: list[Length], option: str) -> None:
    for other in stated[1:]:
        if not _are_alike(stated[0], other):
            raise PropagateError(
                f"{name} states the units of {what} twice and differently: {stated[0].name} "
                f"({stated[0].stated_by}) and {other.name} ({other.stated_by}). Say what is right "
                f"with `{option}`."
            )


def _unit_of(crs: pyproj.CRS, axis: int = 0) -> Length:
    info = crs.axis_info[axis]
    return Length(info.unit_name, info.unit_conversion_factor, f"by {crs.name}")


def _heights_of(*systems: pyproj.CRS) -> Iterator[Length]:
    for crs in systems:
        last = crs.axis_info[-1]
        if last.direction == "down":
            raise PropagateError(f"the cloud counts depths ({crs.name}), and not heights.")
        if last.direction == "up":
            yield _unit_of(crs, -1)


def _short_keys(directory: bytes) -> dict[int, int]:
    """The GeoTIFF keys whose value is one small number."""
    entries = struct.iter_unpack("<4H", directory[8 : len(directory) // 8 * 8])
    return {key: value for key, place, _, value in entries if place == 0}


@functools.cache
def _epsg_lengths() -> dict[int, Any]:
    units = pyproj.database.get_units_map("EPSG", "linear").values()
    return {int(unit.code): unit for unit in units}


def _unit_in(keys: dict[int, int], key: int) -> list[Length]:
    unit = _epsg_lengths().get(keys[key]) if key in keys else None
    return [Length(unit.name, unit.conv_factor, f"by GeoTIFF key {key}")] if unit else []


def _of_code(code: int) -> pyproj.CRS | None:
    try:
        return pyproj.CRS.from_epsg(code)
    except pyproj.exceptions.CRSError:
        return None


def _vertical_crs(keys: dict[int, int]) -> list[pyproj.CRS]:
    """The vertical CRS in the keys, if any. Older files have a datum there, which has no unit."""
    crs = _of_code(keys[_VERTICAL_CRS]) if _VERTICAL_CRS in keys else None
    return [crs] if crs and crs.is_vertical else []


def _usable(wkt: str) -> pyproj.CRS | None:
    try:
        crs = pyproj.CRS.from_wkt(wkt)
    except pyproj.exceptions.CRSError:
        return None
    return crs if crs.is_projected or crs.is_geographic or crs.is_geocentric else None


def _heights_in(wkt: str) -> list[Length]:
    """The unit of a vertical part of the WKT, which PROJ skips if it is nested or only follows."""
    match = re.search(r'VERT_?CS\[.*?UNIT\[\s*"([^"]*)"\s*,\s*(\d*\.?\d+)', wkt, re.DOTALL)
    return [Length(match[1], float(match[2]), "by its WKT")] if match else []


def _of_keys(records: dict[int, bytes], keys: dict[int, int]) -> pyproj.CRS | None:
    """The CRS in the GeoTIFF keys. One that they spell out is read by GDAL, from a tiny TIFF."""
    if keys.get(_PROJECTED_CRS, 0) in _EPSG_CODES:
        return _of_code(keys[_PROJECTED_CRS])
    if keys.keys().isdisjoint(_NAMING_A_SYSTEM):
        return None
    import tifffile

    tags: list[Any] = [
        (tag, kind, len(records[tag]) // struct.calcsize(kind), records[tag], False)
        for tag, kind in ((_KEYS, "H"), (_KEY_NUMBERS, "d"), (_KEY_TEXTS, "s"))
        if records.get(tag)
    ]
    tifffile.imwrite(image := io.BytesIO(), shape=(1, 1), dtype="u1", extratags=tags)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with MemoryFile(image.getvalue()) as file, file.open() as dataset:
            return _usable(dataset.crs.to_wkt()) if dataset.crs else None
