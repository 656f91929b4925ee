"""Read the polygons of an area: GeoJSON by itself, and other formats through pyogrio."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS

from propagate.errors import PropagateError, optional_module, unknown
from propagate.formats.identity import Files, Identity, RemoteFiles
from propagate.numerics.arrays import Array
from propagate.paths import PathLike, display_name, is_address, locate, split_folder, split_query
from propagate.raster.crs import parse_crs
from propagate.storage.settings import current_settings
from propagate.storage.snapshot import Snapshot

_LONGEST_EDGE = 270
"""In degrees. An edge up to this long is always taken as it is."""
_LARGEST_SCENE = 20
"""In degrees: the width and the height of the largest satellite footprint."""
_WORLD_GAP, _WORLD_HEIGHT = 2, 30
"""In degrees. A ring that leaves no wider a gap, and is at least this high, spans the globe."""


def _the_short_way(ring: Array) -> Array | None:
    """The ring with longitudes that do not jump. None if it may mean either way.

    GeoJSON's standard has an edge go the long way round, and many footprints mean the short way.
    """
    lengths = abs(np.diff(ring[:, 0]))
    if lengths.max() <= _LONGEST_EDGE:
        return ring
    short: Array = np.c_[np.unwrap(ring[:, 0], _LONGEST_EDGE, period=360), ring[:, 1]]
    gap, (width, height) = 360 - lengths[lengths > _LONGEST_EDGE].min(), np.ptp(short, axis=0)
    closes = abs(short[-1, 0] - short[0, 0]) < 180
    is_a_box = len(np.unique(ring[:, 0])) == 2  # which may as well be a band of latitudes
    is_a_scene = not is_a_box and max(width, height) <= _LARGEST_SCENE
    is_drawn_finely = gap <= _LARGEST_SCENE and 2 * gap < width < 180
    if closes and (is_a_scene or is_drawn_finely):
        short[-1] = short[0]
        return short
    return ring if gap < 1e-2 or (gap <= _WORLD_GAP and height >= _WORLD_HEIGHT) else None


Polygon = tuple[Array, ...]
"""Its outline and then any holes, each as rows of x and y."""

_MOST_NESTED = 32
_MEMBERS_OF_COLLECTIONS = {"FeatureCollection": "features", "GeometryCollection": "geometries"}


@dataclass(frozen=True, eq=False)
class Polygons:
    name: str
    shapes: tuple[Polygon, ...]
    crs: str
    identity: Identity | None = None
    is_box: bool = False
    """Whether it is made from bounds, whose west may lie east of their east."""
    layer: str | None = None
    has_parts: bool = False
    """Whether any feature has several polygons."""
    may_go_either_way: bool = False
    """Whether an edge may cross the antimeridian, or go the long way round."""

    def require_one_way(self) -> None:
        if self.may_go_either_way:
            raise PropagateError(
                f"{self.name} has an edge that may cross the antimeridian, or go the long way "
                "round the globe. For the first, write its longitudes past 180, such as 190 for "
                "-170; for the second, add a corner in the middle of that edge."
            )

    def __str__(self) -> str:
        return f"{self.name}: {len(self.shapes):,} polygon{'s' if len(self.shapes) > 1 else ''}"


def open_polygons(area: object, base: str = "") -> Polygons:
    """Read an area from a file, a dict of GeoJSON, or any object with `__geo_interface__`."""
    if not isinstance(area, str | os.PathLike):
        document = getattr(area, "__geo_interface__", area)
        return from_geojson(document, "the area", getattr(area, "crs", None))
    path, layer = _path_and_layer(area, base)
    name = display_name(path)
    with on_this_disk(path) as (local, files):
        if is_geojson(path) and layer is None:
            document, crs = read_json(local, name), None
        else:
            shapes, _, crs = read_layer(local, name, layer)
            geometries = [shape.__geo_interface__ for shape in shapes if shape is not None]
            document = {"type": "GeometryCollection", "geometries": geometries}
    polygons = from_geojson(document, name, crs)
    return replace(polygons, identity=Identity(path, files, (), None, None), layer=layer)


def is_geojson(path: str) -> bool:
    return split_query(path)[0].lower().endswith((".geojson", ".json"))


def _path_and_layer(area: PathLike, base: str) -> tuple[str, str | None]:
    """The parts of `fields.gpkg,layer=2021`. A layer's name may have commas."""
    path, *layer = re.split(r",\s*layer\s*=", os.fsdecode(area), maxsplit=1)
    return locate(path, base), layer[0].strip() if layer else None


@contextmanager
def on_this_disk(path: str, with_attributes: bool = False) -> Iterator[tuple[str, Files]]:
    """A local path for a file. A remote one is copied, with those of its other parts that exist."""
    bare, query = split_query(path)
    stem, suffix = os.path.splitext(bare)
    ends = (".shx", ".prj", *((".dbf", ".cpg") if with_attributes else ()))
    ends += tuple(map(str.upper, ends)) if suffix.isupper() and with_attributes else ()
    parts = [stem + end + query for end in ends if suffix.lower() == ".shp"]
    if not is_address(path):
        if not os.path.exists(path):
            raise PropagateError(
                f"{display_name(path)}: no such file. Check the path and the working folder."
            )
        files = Files.of([path, *parts])
        with files.watched():
            yield path, files
        return
    snapshot = Snapshot()
    with tempfile.TemporaryDirectory() as folder:
        for file in (snapshot.require(path), *snapshot.find_all(parts)):
            Path(folder, split_folder(file.address)[1]).write_bytes(file.read((0, file.state.size)))
        files = Files.of([], remote=RemoteFiles.seen_in(snapshot))
        yield os.path.join(folder, split_folder(path)[1]), files


def read_json(path: str, name: str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except RecursionError:
        raise _too_deep(name) from None
    except (OSError, ValueError) as error:
        raise PropagateError(f"cannot read {name} as JSON: {error}.") from None


def read_layer(
    path: str, name: str, wanted: str | None, with_attributes: bool = False
) -> tuple[Array, dict[str, Array], str]:
    """A vector file's shapes, any attributes by their names, and its CRS."""
    pyogrio = optional_module("pyogrio", "vector", f"reading {name}")
    shapely = optional_module("shapely", "vector", f"reading {name}")
    settings = current_settings()
    # pyogrio's own GDAL would send the environment's credentials to a host that the file names.
    withheld = settings.trust.credentials.gdal if settings.trust else ()
    pyogrio.set_gdal_config_options({key: settings.text(key) for key in withheld})
    try:
        layers = [layer for layer, kind in pyogrio.list_layers(path) if kind]
        if wanted is not None and wanted not in layers:
            raise PropagateError(f"{name}: {unknown('layer', wanted, layers)}")
        layers = layers if wanted is None else [wanted]
        if not layers:
            raise PropagateError(f"{name} has no layer with shapes.")
        if len(layers) > 1 and not path.lower().endswith((".kml", ".kmz")):  # those are folders
            raise PropagateError(
                f"{name} has {len(layers)} layers with shapes, and an area needs one. Choose with "
                f"layer=, as in {name},layer={layers[0]}: {', '.join(layers)}."
            )
        columns: list[str] | None = None if with_attributes else []
        tables = [
            pyogrio.raw.read(path, layer=layer, columns=columns, datetime_as_string=True)
            for layer in layers
        ]
        metadata, geometries = tables[0][0], np.concatenate([table[2] for table in tables])
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise PropagateError(f"cannot read {name}: {error}") from None
    finally:
        pyogrio.set_gdal_config_options(dict.fromkeys(withheld))
    if not metadata["crs"]:
        raise PropagateError(f"{name} has no CRS, so it is not known where it lies.")
    by_layer = [dict(zip(table[0]["fields"], table[3], strict=True)) for table in tables]
    attributes = {
        field: np.concatenate([layer[field] for layer in by_layer])
        for field in metadata["fields"]
        if all(field in layer for layer in by_layer)
    }
    return shapely.from_wkb(geometries), attributes, metadata["crs"]


def crs_of_geojson(document: Any, name: str, points: Array) -> str:
    """The CRS that a document names, or else longitude and latitude, as the standard has it."""
    stated = (document.get("crs") or {}).get("properties", {}).get("name")
    if not stated and (abs(points) > (360, 90)).any():
        raise PropagateError(
            f"{name} names no CRS, so it must be in longitude and latitude, and is not. Save it in "
            "WGS 84, or as a GeoPackage."
        )
    return parse_crs(stated or "OGC:CRS84")


def from_geojson(document: Any, name: str, crs: object = None) -> Polygons:
    try:
        features = list(_features_in(document, name))
        if not (shapes := tuple(shape for parts in features for shape in parts)):
            raise PropagateError(f"{name} has no polygon.")
        points = np.concatenate([ring for rings in shapes for ring in rings])
        if not np.isfinite(points).all():
            raise PropagateError(f"{name} has a coordinate that is not a number.")
        wkt = parse_crs(crs) if crs else crs_of_geojson(document, name, points)
    except PropagateError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError):
        raise PropagateError(f"{name} is not valid GeoJSON.") from None
    polygons = Polygons(name, shapes, wkt, has_parts=len(shapes) > len(features))
    return _without_jumps(polygons) if CRS.from_wkt(polygons.crs).is_geographic else polygons


def _without_jumps(polygons: Polygons) -> Polygons:
    shapes = []
    for rings in polygons.shapes:
        short = [ring for ring in map(_the_short_way, rings) if ring is not None]
        if len(short) < len(rings):
            return replace(polygons, may_go_either_way=True)
        outline, *holes = short
        if outline is not rings[0]:  # it was unwrapped, and its holes must follow
            holes = [hole + np.rint((outline[0] - hole[0]) / 360) * (360, 0) for hole in holes]
        shapes.append((outline, *holes))
    return replace(polygons, shapes=tuple(shapes))


def _features_in(item: Mapping[str, Any], name: str, depth: int = 0) -> Iterator[list[Polygon]]:
    if depth > _MOST_NESTED:
        raise _too_deep(name)
    kind = item["type"]
    if kind in _MEMBERS_OF_COLLECTIONS:
        for member in item[_MEMBERS_OF_COLLECTIONS[kind]]:
            yield from _features_in(member, name, depth + 1)
    elif kind == "Feature":
        if item["geometry"]:
            yield from _features_in(item["geometry"], name, depth + 1)
    elif kind in ("Polygon", "MultiPolygon"):
        parts = [item["coordinates"]] if kind == "Polygon" else item["coordinates"]
        yield [tuple(map(_ring, rings)) for rings in parts if len(rings)]
    else:
        raise PropagateError(f"{name} has a {kind}, which encloses no pixel. Give it a buffer.")


def _too_deep(name: str) -> PropagateError:
    return PropagateError(
        f"{name} nests collections over {_MOST_NESTED} deep. List its polygons in one."
    )


def _ring(points: Any) -> Array:
    ring = np.array([point[:2] for point in points], float).reshape(-1, 2)
    if len(np.unique(ring, axis=0)) < 3:
        raise ValueError("a ring needs three corners")
    return ring if (ring[0] == ring[-1]).all() else np.r_[ring, ring[:1]]
