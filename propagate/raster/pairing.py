"""Decide which dimensions of several operands are one, and refuse two rasters that are not."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from propagate import units
from propagate.errors import PropagateError
from propagate.numerics.arrays import Array
from propagate.raster.crs import horizontal_part
from propagate.raster.dates import VALID_TIME, is_dates
from propagate.raster.frame import AXIS_NAMES, Coordinate, Frame, first_difference

CENTRE_OFFSET = "offset_to_centre"
"""The attribute of an axis that labels its pixels' edges: what to add for their centres."""

Attrs = Mapping[str, Any]

_DEGREES = {"y": r"degrees?[ _]?n(orth)?", "x": r"degrees?[ _]?e(ast)?"}
_STANDARD_NAMES = {
    xy: (
        angle,
        f"grid_{angle}",
        f"projection_{xy}_coordinate",
        f"projection_{xy}_angular_coordinate",
    )
    for xy, angle in (("y", "latitude"), ("x", "longitude"))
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
    has_dates = coord is not None and is_dates(coord.values)
    if has_dates or " since " in str(attrs.get("units")) or dim.lower() in TIME_NAMES:
        return "time"
    if str(attrs.get("axis")) == "Z" or "positive" in attrs or dim.lower() in _LEVEL_NAMES:
        return "level"
    return horizontal_kind(dim, attrs) or str(attrs.get("standard_name", "")) or None


def _size_of(text: str, kind: units.Kind) -> float | None:
    """The size of a unit such as `km` or `100 km`, in metres or radians."""
    match = re.fullmatch(rf"\s*({_MULTIPLE})?[\s*]*(.*)", text, re.DOTALL)
    multiple, name = (float(match[1] or 1), match[2]) if match else (1.0, text)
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
    angle, of_crs = _size_of(text, "angle"), crs.axis_info[0].unit_conversion_factor
    if crs.is_geographic:
        size = angle
    elif angle is not None and crs.coordinate_operation:  # a geostationary imager's scan angles
        params = crs.coordinate_operation.params
        heights = [
            float(param.value) for param in params if param.name.lower() == "satellite height"
        ]
        size = angle * heights[0] if heights else None
    else:
        size = metres_per_unit(attrs)
    if size is None:
        return None
    # "ft" is written for either foot, and the system knows which.
    return 1.0 if math.isclose(size, of_crs, rel_tol=1e-5) else size / of_crs


_ROWS_AND_COLUMNS = (
    *(("south_north", "west_east"), ("nj", "ni"), ("j", "i"), ("ny", "nx"), ("rlat", "rlon")),
    *(("row", "col"), ("row", "column"), ("rows", "columns"), ("rows", "cols"), ("nrows", "ncols")),
    *(("YDim", "XDim"), ("phony_dim_0", "phony_dim_1")),
    *(("scanline", "ground_pixel"), ("line", "sample"), ("number_of_lines", "pixels_per_line")),
)
"""What weather models and swath products call their rows and columns."""
_POSITIONS = {"xlat": "y", "nav_lat": "y", "xlong": "x", "nav_lon": "x"}
"""What WRF and NEMO call their tables of latitudes and longitudes."""


def paired(frames: Mapping[str, Frame]) -> dict[str, Frame]:
    """The frames with one name for all axes of one kind, such as `time` and `valid_time`."""
    if len({dim for frame in frames.values() for dim in frame.dims}) < 2:
        return dict(frames)
    kinds = {name: {dim: kind_of(f, dim) for dim in f.dims} for name, f in frames.items()}
    names: dict[str | None, str] = {}
    for name in sorted(frames, key=lambda name: frames[name].grid is None):
        for dim, kind in kinds[name].items():
            names.setdefault(kind, dim)
    # An operand with two axes of a kind, such as a forecast's start and target, needs both.
    counts = (Counter(of_frame.values()) for of_frame in kinds.values())
    twice = {kind for count in counts for kind in count if count[kind] > 1}
    if "time" in names:
        _require_dates_on_their_axis(frames, names["time"])
    pairs = {}
    for name, frame in frames.items():
        changes = {
            dim: names[kind]
            for dim, kind in kinds[name].items()
            if kind is not None and names[kind] not in frame.dims
            if kind not in twice or dim in frame.spatial
        }
        coords = {key: c for key, c in frame.coords.items() if key not in changes.values()}
        pairs[name] = replace(frame, coords=coords).renamed(changes)
    return pairs


def _require_dates_on_their_axis(frames: Mapping[str, Frame], time: str) -> None:
    """Refuse dates that lie beside an axis, where another operand has an axis of time.

    A forecast from cfgrib runs along `step`, with its dates in `valid_time`. Each of its steps
    would be crossed with each of the other's dates.
    """
    for (name, frame), key in itertools.product(frames.items(), TIME_NAMES):
        dates = frame.coords.get(key)
        if dates is None or len(dates.dims) != 1 or dates.values.size < 2:
            continue
        # Dates that are not called valid_time may describe something else, such as visits to sites.
        are_its_steps = key == VALID_TIME or any(
            _have_the_same_labels(timed.coords[time].values, dates.values)
            for timed in frames.values()
            if time in timed.dims and time in timed.coords and dates.dims[0] not in timed.dims
        )
        if are_its_steps and not any(kind_of(frame, dim) == "time" for dim in frame.dims):
            raise PropagateError(
                f"{name} has its dates along {dates.dims[0]!r}, and another operand along "
                f"{time!r}. To pair them, use .swap_dims({dates.dims[0]}={key!r}) in Python."
            )


def _have_the_same_labels(first: Array, second: Array) -> bool:
    """Whether two arrays hold the same labels, in any order and on any calendars."""
    return first.size == second.size and not first_difference(_in_order(first), _in_order(second))


def _in_order(labels: Array) -> Coordinate:
    """Sorted labels. Dates become ISO texts, since those of two calendars cannot be compared."""
    if labels.dtype.kind == "M":
        labels = np.datetime_as_string(labels, "s")
    elif labels.dtype.kind == "O":
        labels = np.array(
            [label.isoformat() if hasattr(label, "calendar") else str(label) for label in labels]
        )
    return Coordinate(("label",), np.sort(labels))


def lonlat_tables_of(frame: Frame) -> dict[str, Coordinate]:
    """The latitudes ("y") and longitudes ("x") of a curvilinear grid or a swath."""
    tables = {name: coord for name, coord in frame.coords.items() if len(coord.dims) > 1}
    kinds = {
        name: horizontal_kind(name, coord.attrs) or _POSITIONS.get(name.lower())
        for name, coord in tables.items()
    }
    return {kind: tables[name] for name, kind in kinds.items() if kind}


def is_placed(frame: Frame, by_labels: bool = True) -> bool:
    """Whether a frame says where on Earth it lies. `by_labels` lets its longitudes count too."""
    if frame.crs or (frame.grid and frame.grid.rpcs):
        return True
    return by_labels and any(
        is_in_degrees(coord.attrs, "x") or len(lonlat_tables_of(frame)) == 2
        for coord in frame.coords.values()
    )


def map_dims(frame: Frame) -> tuple[str, ...]:
    """The dimensions of the rows and columns, if the frame is known to be a raster."""
    if frame.spatial:
        return frame.spatial
    for coord in lonlat_tables_of(frame).values():
        return coord.dims[-2:]
    by_kind = {kind_of(frame, dim): dim for dim in frame.dims}
    if "y" in by_kind and "x" in by_kind:
        return by_kind["y"], by_kind["x"]
    return next((pair for pair in _ROWS_AND_COLUMNS if set(pair) <= set(frame.dims)), ())


def require_one_raster(frames: Mapping[str, Frame]) -> None:
    """Refuse rasters whose rows and columns are different dimensions, or lie in other places."""
    maps = {name: map_dims(frame) for name, frame in frames.items()}
    for first, second in itertools.permutations(frames, 2):
        mine, theirs, other = maps[first], maps[second], frames[second]
        shape = tuple(frames[first].sizes[dim] for dim in mine)
        if not theirs and other.shape[-2:] == shape and other.coords.keys().isdisjoint(other.dims):
            theirs = other.dims[-2:] if set(other.dims).isdisjoint(mine) else ()
        if mine and theirs and set(mine) != set(theirs):
            raise PropagateError(
                f"{first} is a raster along {' and '.join(mine)}, and {second} along "
                f"{' and '.join(theirs)}. Resample one onto the other; or, if they do hold the "
                "same pixels, give their dimensions the same names in Python."
            )
    for first, second in itertools.combinations(frames, 2):
        if not all(frames[name].grid and frames[name].crs for name in (first, second)):
            _require_same_positions(first, second, frames)


def _require_same_positions(first: str, second: str, frames: Mapping[str, Frame]) -> None:
    mine, theirs = lonlat_tables_of(frames[first]), lonlat_tables_of(frames[second])
    for kind in sorted(mine.keys() & theirs.keys()):
        a, b = first_map(mine[kind]), first_map(theirs[kind])
        if sorted(a.values.shape) == sorted(b.values.shape) and (
            difference := first_difference(a, b)
        ):
            raise PropagateError(
                f"{first} and {second} differ in {'latitude' if kind == 'y' else 'longitude'}: "
                f"one pixel is at {difference[1]} in one and at {difference[2]} in the other. "
                "Resample one onto the other, or drop its coordinates to pair them by position."
            )


def first_map(coord: Coordinate) -> Coordinate:
    """A table of positions with only its rows and columns. Some models repeat it for every date."""
    extra = len(coord.dims) - 2
    if not extra or not coord.values.size:
        return coord
    return coord._replace(dims=coord.dims[-2:], values=np.asarray(coord.values[(0,) * extra]))
