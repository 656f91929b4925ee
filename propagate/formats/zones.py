"""The polygons that `zones` names: one valid shape and an id for each row of a table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from propagate.errors import PropagateError, optional_module
from propagate.formats.features import Features, open_features
from propagate.formats.polygons import from_geojson
from propagate.numerics.arrays import Array
from propagate.raster.crs import full_turn
from propagate.raster.frame import COLUMN, IS_ID, Coordinate

ZONE = "zone"
"""The dimension that they lie along."""
_POLYGON, _COLLECTION = 3, 7
_ENCLOSING = (-1, _POLYGON, 6, _COLLECTION)
"""As GEOS numbers its kinds: no shape, a polygon, several, and a collection."""


@dataclass(frozen=True, eq=False)
class Zones:
    features: Features
    ids: Coordinate
    polygons: Array
    """Of shapely's kind. They are valid, and their longitudes do not jump."""
    zone_of: Array
    """Each polygon's row. They rise."""
    warnings: tuple[str, ...]

    @classmethod
    def open(cls, given: object, base: str = "") -> Zones:
        return cls.of(open_features(given, base, "zones", ("id", "layer")))

    @classmethod
    def of(cls, features: Features) -> Zones:
        shapely, name = optional_module("shapely", "vector", "`zones`"), features.name
        if features.shapes is None or not len(features.shapes):
            raise PropagateError(f"{name} has no polygon.")
        shapes = features.shapes.copy()
        if (others := np.flatnonzero(~np.isin(shapely.get_type_id(shapes), _ENCLOSING))).size:
            raise PropagateError(
                f"{name} has a {shapes[others[0]].geom_type}, which encloses no pixel. Give it a "
                "buffer, or for points use `at`."
            )
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise PropagateError(f"{name} has a coordinate that is not a number.")
        ids, (west, _, east, _) = _ids(features, len(shapes)), shapely.bounds(shapes).T
        for row in np.flatnonzero(east - west > 180) if full_turn(features.crs) else ():
            polygons = from_geojson(shapes[row].__geo_interface__, name, features.crs)
            polygons.require_one_way()
            shapes[row] = shapely.MultiPolygon([(rings[0], rings[1:]) for rings in polygons.shapes])
        warnings = []
        is_invalid = ~(shapely.is_valid(shapes) | shapely.is_missing(shapes))
        for row in np.flatnonzero(is_invalid | (shapely.get_type_id(shapes) == _COLLECTION)):
            shapes[row] = shapely.union_all(shapely.make_valid(shapely.get_parts(shapes[row])))
        if is_invalid.any():
            warnings.append(
                f"{name} has polygons that cross or overlap themselves, and they were repaired: "
                f"{listed(ids.values[is_invalid])}."
            )
        distinct, counts = np.unique(ids.values, return_counts=True)
        if counts.max() > 1:
            warnings.append(
                f"several polygons of {name} have one id, and each has its own row: "
                f"{listed(distinct[counts > 1])}."
            )
        parts, zone_of = shapely.get_parts(shapes, return_index=True)
        encloses = (shapely.get_type_id(parts) == _POLYGON) & (shapely.area(parts) > 0)
        return cls(features, ids, parts[encloses], zone_of[encloses], tuple(warnings))

    def __len__(self) -> int:
        return len(self.ids.values)

    def __str__(self) -> str:
        return f"{self.features.name}: {len(self):,} zone{'s' if len(self) > 1 else ''}"


def listed(ids: Array) -> str:
    return ", ".join(map(str, ids[:5])) + (f" and {len(ids) - 5:,} more" if len(ids) > 5 else "")


def _ids(features: Features, count: int) -> Coordinate:
    if (heading := features.heading_for("id")) is None:
        return Coordinate((ZONE,), np.arange(count), {COLUMN: ZONE, IS_ID: "true"})
    ids = np.asarray(features.columns[heading])
    if ids.dtype.kind == "f" and (ids % 1 == 0).all() and abs(ids).max() < 2**53:
        ids = ids.astype(np.int64)  # a shapefile often keeps whole numbers so
    return Coordinate((ZONE,), ids, {COLUMN: heading, IS_ID: "true", "long_name": heading})
