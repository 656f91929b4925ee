"""The table that `at` names: a place for each row, perhaps a time, and its other columns."""

from __future__ import annotations

import re
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from propagate.errors import PropagateError
from propagate.formats.features import Features, open_features, without_unit
from propagate.numerics.arrays import Array
from propagate.raster.crs import full_turn, parse_crs
from propagate.raster.dates import TimeAxis
from propagate.raster.frame import COLUMN, IS_ID, Coordinate, Frame
from propagate.tables import Column, is_a_gap, key_of

POINT = "point"
"""The dimension that its rows lie along."""
_LONGITUDES, _LATITUDES = ("lon", "longitude", "long", "lng"), ("lat", "latitude")
_USUAL = {"x": (*_LONGITUDES, "x", "easting"), "y": (*_LATITUDES, "y", "northing")}
_IDS = ("id", "name", "station", "site")
_TIMES = ("time", "datetime", "date_time", "timestamp", "date")
_OF_A_CODE = re.compile(r"[+-]?0\d+|\+\d+|\d{16,}|\d+[eE]\d+")
"""A code such as 007, which looks like a number and would lose digits as one."""
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:[\d.]+)?\s*([ap]m|z|utc|[+-][\d:]+)?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Points:
    features: Features
    columns: Mapping[str, Array]
    """By their headings."""
    x: Array
    y: Array
    """NaN for a row with no place."""
    crs: str
    times: Array | None
    """In UTC, with NaT for a row that has none."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def open(cls, given: object, base: str = "") -> Points:
        keys = ("id", "x", "y", "crs", "time", "layer")
        return cls.of(open_features(given, base, "at", keys, _is_header))

    @classmethod
    def of(cls, features: Features) -> Points:
        read: dict[str, Array] = {}
        if features.shapes is None:
            across, down, crs = _headings_of_places(features)
            x, y = (_numbers(features, heading) for heading in (across, down))
            read = {across: x, down: y}
        else:
            (x, y), crs = _places(features), features.crs or ""
        if not len(x):
            raise PropagateError(f"{features.name} has no rows.")
        if full_turn(crs) == 360 and ((abs(y) > 90) | (abs(x) > 360)).any():
            row = int(((abs(y) > 90) | (abs(x) > 360)).argmax())
            are_swapped = not ((abs(x) > 90) | (abs(y) > 360)).any()
            advice = "The two seem swapped." if are_swapped else "If they are a map's, give crs=."
            raise PropagateError(
                f"{features.name} has the longitude {x[row]:g} with latitude {y[row]:g}. {advice}"
            )
        times, shown = _times(features)
        read |= shown
        ids = features.heading_for("id", _IDS)
        columns = {
            heading: read[heading] if heading in read else _typed(column, heading == ids)
            for heading, column in features.columns.items()
        }
        if features.shapes is not None:  # so that the table says where each row is
            pair = zip(("lon", "lat") if full_turn(crs) else "xy", (x, y), strict=True)
            columns |= {name: values for name, values in pair if name not in columns}
        return cls(features, columns, x, y, crs, times)

    def __len__(self) -> int:
        return len(self.x)

    def __str__(self) -> str:
        return f"{self.features.name}: {len(self):,} point{'s' if len(self) > 1 else ''}"

    @cached_property
    def headings(self) -> dict[str, str]:
        """Its headings, by their names. What is in brackets counts if it tells two apart."""
        short = {
            heading: _as_name(re.split(r"(?<=.)[(\[]", heading)[0]) for heading in self.columns
        }
        counts, headings = Counter(short.values()), dict[str, str]()
        for heading, name in short.items():
            name = name if counts[name] == 1 else _as_name(heading)
            while name in headings or (name == "time" and self.times is None):
                name += "_"
            headings[name] = heading
        return headings

    def require_numbers(self, name: str) -> None:
        """Raise if a name in a formula is that of a column which is not all numbers."""
        for known_name, heading in self.headings.items():
            if name in (known_name, known_name.lower()) and self.columns[heading].dtype.kind == "U":
                _as_text(self.features, heading).numbers()
                raise PropagateError(f"{heading} of {self.features.name} holds codes, such as 007.")

    @cached_property
    def frame(self) -> Frame:
        """With a coordinate for each column. The ids label the dimension, if none is repeated."""
        coords: dict[str, Coordinate] = {}
        of_ids = self.features.heading_for("id", _IDS)
        for name, heading in self.headings.items():
            attrs = {COLUMN: heading} | ({IS_ID: "true"} if heading == of_ids else {})
            coords[name] = Coordinate((POINT,), self.columns[heading], attrs)
        ids = self.columns.get(of_ids or "")
        if ids is not None and len(np.unique(ids)) == len(ids):
            coords.setdefault(POINT, Coordinate((POINT,), ids))
        return Frame({POINT: len(self)}, coords)

    @cached_property
    def dates(self) -> TimeAxis | None:
        """Each of its times once."""
        if self.times is None:
            return None
        return TimeAxis("time", np.unique(self.times[~np.isnat(self.times)]), "time")


def _as_name(heading: str) -> str:
    """A heading as a formula can use it: "Soil moisture" is Soil_moisture."""
    name = re.sub(r"\W+", "_", heading).strip("_")
    return name if name.isidentifier() else f"column_{name}"


def _is_header(keys: Mapping[str, str], row: list[str]) -> bool:
    names = {*row, *map(without_unit, row)}
    return all(
        not names.isdisjoint([key_of(keys[key])] if key in keys else usual)
        for key, usual in _USUAL.items()
    )


def _headings_of_places(features: Features) -> tuple[str, str, str]:
    """Those of x and y, and their CRS. With a projected one, a map's columns come first."""
    crs = parse_crs(features.keys["crs"]) if "crs" in features.keys else None
    order = slice(None, None, -1 if crs and not full_turn(crs) else 1)
    across, down = (features.heading_for(key, usual[order]) for key, usual in _USUAL.items())
    if across is None or down is None:
        raise PropagateError(
            f"{features.name} needs the columns lon and lat, or x= and y= to name others. It has: "
            f"{', '.join(features.columns)}."
        )
    if crs is None and not (
        "lon" in key_of(across).replace("lng", "lon") and "lat" in key_of(down)
    ):
        if "lat" in key_of(across) and "lon" in key_of(down):
            raise PropagateError(f"{features.name}: x= and y= seem swapped. x is the longitude.")
        raise PropagateError(
            f"{features.name} does not say what {across} and {down} count. Add crs=, such as "
            "crs=EPSG:32633, or crs=EPSG:4326 for degrees. In Python, give a GeoDataFrame."
        )
    return across, down, crs or parse_crs("EPSG:4326")


def _places(features: Features) -> tuple[Array, Array]:
    import shapely

    assert features.shapes is not None
    if others := {"x", "y", "crs"} & features.keys.keys():
        raise PropagateError(f"{features.name} has shapes, so it takes no {min(others)}=.")
    is_more = shapely.get_num_coordinates(features.shapes) > 1
    if is_more.any():
        raise PropagateError(
            f"{features.name} has a {features.shapes[is_more.argmax()].geom_type}, and `at` takes "
            "single points. For polygons, use `zones`."
        )
    x, y, _, _ = shapely.bounds(features.shapes).T
    return x, y


def _as_text(features: Features, heading: str) -> Column:
    column = features.columns[heading]
    if isinstance(column, Column):
        return column
    return Column(heading, column.astype(str).tolist(), features.name, range(1, len(column) + 1))


def _numbers(features: Features, heading: str) -> Array:
    column = features.columns[heading]
    is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "iuf"
    return np.array(column if is_numeric else _as_text(features, heading).numbers(), float)


def _times(features: Features) -> tuple[Array | None, dict[str, Array]]:
    """The rows' times, and the column that shows them. A time of day is added to that of dates."""
    if features.keys.get("time", "").lower() == "none":
        return None, {}
    if (heading := features.heading_for("time", _TIMES)) is None:
        return None, {}
    column, days = _as_text(features, heading), replace(features, keys={}).heading_for("", ["date"])
    if days and any(map(_TIME_OF_DAY.fullmatch, column.cells)):
        dates = _as_text(features, days).dates()
        pairs = zip(dates, column.cells, strict=True)
        cells = [f"{day:%F} {hour}" if day and not is_a_gap(hour) else "" for day, hour in pairs]
        times = np.array(replace(column, cells=cells).dates(), "M8[s]")
        return times, {days: np.where(np.isnat(times), np.array(dates, "M8[s]"), times)}
    times = np.array(column.dates(), "M8[s]")
    if not np.isnat(times).all():
        return times, {heading: times}
    if features.shapes is None or "time" in features.keys:
        raise PropagateError(f"{features.name} has no date under {heading}. Add time=none.")
    return None, {}  # GDAL gives every KML file a timestamp


def _typed(column: Array | Column, is_an_id: bool) -> Array:
    """Integers, floats or texts. Codes such as 007 stay texts."""
    if isinstance(column, np.ndarray):
        return column
    is_whole = all(re.fullmatch(r"-?\d+", cell) for cell in column.cells)
    is_numeric = is_whole or not (is_an_id or column.first_that_is_no_number() is not None)
    if not is_numeric or any(map(_OF_A_CODE.fullmatch, column.cells)):
        return np.array(column.cells)
    return np.array(column.numbers()).astype(np.int64 if is_whole else float)
