"""Check what is asked of a point cloud, find its grid, and make its stage."""

from __future__ import annotations

import math
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from propagate.conventions.spec import FileSpec, parse_constant
from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.positions import Indices
from propagate.engine.reference import Evaluated, Reference
from propagate.engine.stage import Builder, RecipeWriter, Stage
from propagate.errors import PropagateError
from propagate.executors.threads import in_order, usable_cores
from propagate.formats.clouds.cloud import (
    NOISE,
    TICKS,
    Cloud,
    identity_of,
    open_files,
    survey_cloud,
)
from propagate.formats.clouds.copies import without_copies
from propagate.formats.clouds.las import LasFile, Reading
from propagate.formats.identity import Identity
from propagate.meaning import Label
from propagate.node import Json, Node
from propagate.numerics.arrays import Array
from propagate.numerics.functions import Value, where
from propagate.numerics.interval import Interval
from propagate.ops.area.cut import Area, extent_in, within_polygons
from propagate.ops.declaration import Options
from propagate.ops.formula.layer_heights import LAYER_HEIGHT
from propagate.ops.opening import Opening, TargetGrid
from propagate.ops.points import compiled, exact
from propagate.ops.points.compiled import tallest
from propagate.ops.points.gridding import BY_COUNTS, NO_GROUND, NOTHING_BELOW, Gridding
from propagate.ops.regrid.target_grid import (
    find_target,
    frames_of_like,
    north_up_around,
    resolution_in,
)
from propagate.parameters import Precision
from propagate.paths import display_name, locate
from propagate.raster.crs import crs_name
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.grid import TOLERANCE, Grid, require_supported
from propagate.raster.indexing import Region, Shape, as_positions
from propagate.units import Stated
from propagate_kernels.device import Device

_GROUND_SLACK = 1e-5
"""In metres: what rounding may move a plane by, where its centroids lie nearly on one line."""
_ONLY_LAYER = np.array([0])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gridded(Folded):
    """Its dimensions are any layers, and then the rows and columns."""

    gridding: Gridding
    options: Json
    """The options that a recipe needs to make it again on its grid."""
    asked_backend: str
    also_read: tuple[Identity, ...] = ()
    """The file that gave the grid."""

    def at_precision(self, precision: Precision) -> Self:
        """It stays float32, which is finer than a cloud's own ticks at any height on Earth."""
        return self

    def portions(self, picks: Region, values: int) -> list[Portion]:
        """Just one, since each side streams the points past its own pixels."""
        return [Portion((), tuple(slice(0, len(pick)) for pick in picks))]

    def start(self, picks: Region, device: Device) -> _Streamed:
        return _Streamed(self.gridding, compiled.values_at, list(map(as_positions, picks)), "f4")

    def start_exact(self, picks: Region, places: Sequence[Array]) -> _Streamed:
        positions = [as_positions(pick)[at] for pick, at in zip(picks, places, strict=True)]
        return _Streamed(self.gridding, exact.values_at, positions, "f8")

    def of_folded(self, value: Value) -> Evaluated:
        """Its two infinities stand for causes of nodata."""
        holds = {"no_ground": value >= NO_GROUND, "no_return_below": value <= NOTHING_BELOW}
        cases = {(self.key, name): holds[name] for name in self.case_warnings}
        return Evaluated(where(abs(value) < math.inf, value, math.nan), cases)

    def unfolded_in_float64(self, reference: Reference, indices: Indices) -> Evaluated:
        along = [indices.along(dim) for dim in range(len(indices.axes))]
        evaluated: Any = self.of_folded(_values_at(self.gridding, exact.values_at, along))
        value, cases = evaluated
        if reference.gives_bounds:
            is_fitted = self.gridding.ground_classes and self.gridding.quantity not in BY_COUNTS
            slack = _GROUND_SLACK if is_fitted else 1e-8 * abs(value)
            value = Interval(value - slack, value + slack, in_float64=True)
        return Evaluated(reference.round_result(value), cases)

    def node(self, recipe: RecipeWriter) -> Node:
        dims = (self.natural_frame or self.frame).spatial
        onto = self.gridding.grid.to_dict()
        settings: Json = {"options": self.options, "onto": onto, "dims": dims}
        settings |= {"without_copies": True} if "copied" in self.gridding.cloud.dropped else {}
        return Node(
            "grid", settings, {"clouds": recipe.files("clouds", self.gridding.cloud.origin)}
        )

    def describe(self) -> str:
        return f"{self.label.long_name}, in {self.label.units}".removesuffix(", in 1")

    def for_tasks(self) -> Self:
        return replace(super().for_tasks(), also_read=())

    @property
    def backend(self) -> str:
        return self.asked_backend

    @property
    def reads_by_itself(self) -> bool:
        return True

    @property
    def tile_shape(self) -> Shape:
        return *self.frame.shape[:-2], 1, 1

    @property
    def case_warnings(self) -> Mapping[str, str]:
        warnings = {}
        if self.gridding.ground_classes and self.gridding.quantity != "ground":
            warnings["no_ground"] = "{} pixels are nodata, having returns 32 m from any ground."
        if self.gridding.quantity == "extinction":
            warnings["no_return_below"] = (
                "{} pixels are nodata because no return lies below their layer. A larger `res` "
                "gives each pixel more returns."
            )
        return warnings

    @property
    def report_rows(self) -> Mapping[str, str]:
        return {"clouds": str(self.gridding.cloud)}

    @property
    def input_counts(self) -> Mapping[str, int]:
        return {f"{kind}_points": count for kind, count in self.gridding.cloud.dropped.items()}

    def identities(self) -> list[Identity]:
        return [self.gridding.cloud.origin.identity, *self.also_read]


def _values_at(asked: Gridding, side: Callable[..., Array], along: Sequence[Array]) -> Array:
    """What one of the two sides gives at these positions, whose arrays broadcast."""
    positions = list(map(np.unique, along))
    *layers, rows, columns = positions
    values = side(asked, *(layers or [_ONLY_LAYER]), rows, columns)
    places = tuple(map(np.searchsorted, positions, along))
    return np.asarray(values.reshape(tuple(map(len, positions)))[places])


@dataclass
class _Streamed(Fold[Portion, Any]):
    asked: Gridding
    side: Callable[..., Array]
    positions: Sequence[Array]
    dtype: str

    def add(self, piece: Portion, side: object) -> Array:
        return _values_at(self.asked, self.side, np.ix_(*self.positions))

    def merge(self, piece: Portion, share: Array) -> None:
        self._values = share.astype(self.dtype, copy=False)

    def finish(self) -> Array:
        return self._values


_LABELS = {
    "height": Label("height", "height above the ground", "m"),
    "surface": Label("surface", "elevation of the surface", "m"),
    "ground": Label("ground", "elevation of the ground", "m"),
    "gap-fraction": Label("gap_fraction", "gap fraction", "1", is_fraction=True),
    "extinction": Label("extinction", "one-way extinction at the lidar's wavelength", "1/m"),
}
_KEPT_AS_TEXT = ("quantity", "radius", "layer", "min_height", "returns", "cloud_crs", "z_units")
_HIGH_ABOVE_THE_GROUND = 10
"""In metres. A cloud with no point below this is unlikely to be normalized."""


def gridded(options: Options, opening: Opening) -> Stage:
    first, *others = (locate(os.fspath(path), opening.base) for path in options["clouds"])
    spec = FileSpec(first, other_paths=tuple(others))
    files = files_of(spec, options)
    area = Area.of(options["bounds"], options["bounds_crs"], options["aoi"], opening.base)
    target, also_read = _like(options, files[0], area, opening.base)
    cloud = cloud_of(spec, files)
    target = target or TargetGrid(_grid_over(cloud, options, area))
    stage = replace(on_grid(cloud, options, target, opening.backend), also_read=tuple(also_read))
    return within_polygons(stage, area.polygons if area else None)


def files_of(spec: FileSpec, options: Options) -> tuple[LasFile, ...]:
    with_scan_angles = options["quantity"] == "extinction"
    return open_files(spec, Reading(options["cloud_crs"], options["z_units"], with_scan_angles))


def cloud_of(spec: FileSpec, files: tuple[LasFile, ...]) -> Cloud:
    return survey_cloud(spec, files, partial(in_order, threads=min(usable_cores(), 4)))


def on_grid(cloud: Cloud, options: Options, target: TargetGrid, backend: str) -> Gridded:
    grid, dims, coords, _ = target
    if options["quantity"] in BY_COUNTS:  # a highest return is the same however often it is there
        cloud = without_copies(cloud)
    asked, normalized = _gridding(cloud, options, grid), options["normalized"]
    sizes = dict(zip(dims, (grid.height, grid.width), strict=True))
    if asked.quantity == "extinction":
        layers = _layers(asked)
        sizes, coords = {"band": len(layers.values), **sizes}, {**coords, LAYER_HEIGHT: layers}
    as_text = {name: _as_text(options[name]) for name in _KEPT_AS_TEXT}
    return Gridded(
        frame=Frame(sizes, coords, grid, dims),
        label=_LABELS[asked.quantity],
        key=uuid.uuid4().hex,
        warnings=tuple(_warnings(asked, normalized)),
        gridding=asked,
        options={**as_text, "ground": _classes(options["ground"]), "normalized": normalized},
        asked_backend=backend,
    )


def _warnings(asked: Gridding, is_normalized: bool) -> Iterator[str]:
    cloud = asked.cloud
    yield from [text for file in cloud.files for text in file.system.warnings][:3]
    if is_normalized and (lowest := cloud.ends(2)[0] / TICKS) > _HIGH_ABOVE_THE_GROUND:
        yield f"{cloud.name} does not look normalized: its lowest Z is {lowest:g} m."
    datums = sorted(filter(None, {file.system.vertical_datum for file in cloud.files}))
    if len(datums) > 1 and not is_normalized:
        yield f"{cloud.name} has Z above {' and '.join(datums)}, and no shift was applied."
    unclassified = [
        display_name(path)
        for path, of_file in cloud.classes_by_file.items()
        if of_file and asked.ground_classes and of_file.keys().isdisjoint(asked.ground_classes)
    ]
    if unclassified:
        yield (
            f"{len(unclassified):,} of the files, such as {unclassified[0]}, have no ground. "
            "Within 32 m of the others', theirs is extrapolated."
        )


def _as_text(option: object) -> str | None:
    to_wkt = getattr(option, "to_wkt", None)
    return None if option is None else str(to_wkt() if to_wkt else option)


def _gridding(cloud: Cloud, options: Options, grid: Grid) -> Gridding:
    corners = grid.to_world(np.array([0, grid.height]), np.array([0, grid.width]))
    (west, east), (south, north) = np.sort(corners).tolist()
    if not cloud.blocks_in(*(TICKS * edge for edge in (west, south, east, north))):
        raise PropagateError(f"{cloud.name} lies outside the grid ({grid}).")
    radius = max(abs(grid.spacing(axis)[1]) for axis in (0, 1))
    if options["radius"] is not None:
        radius = _metres("radius", options, cloud) / cloud.metres_per_unit
    min_height, layer = (_metres(name, options, cloud) for name in ("min_height", "layer"))
    radius, min_height, layer = (
        float(round(length * TICKS)) for length in (radius, min_height, layer)
    )
    if min(radius, layer) <= 0:
        raise PropagateError("`radius` and `layer` must be above 0.")
    classes: tuple[int, ...] = ()
    if options["quantity"] != "surface" and not options["normalized"]:
        classes = _classes(options["ground"])
        _require_ground(cloud, classes)
    quantity, returns = options["quantity"], options["returns"]
    return Gridding(cloud, grid, quantity, radius, min_height, layer, returns, classes)


def _metres(name: str, options: Options, cloud: Cloud) -> float:
    """The option `name` as a length [m]. It needs no unit if the cloud is all in metres."""
    given = parse_constant(str(options[name]))
    if given is None or not given.is_scalar or not abs(given.number) < 1e6:
        raise PropagateError(f"`{name}` is a length, such as 1m, not {options[name]!r}.")
    units = {cloud.metres_per_unit, *(file.system.z_unit.metres for file in cloud.files)}
    if given.units is None and units == {1}:
        return given.number
    return given.number * Stated(f"`{name}`", given.units, by_user=True).require("length").factor


def _classes(given: object) -> tuple[int, ...]:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple | np.ndarray) else str(given)
    parts = re.split(r"[\s,]+", text.strip())
    if not all(part.isdecimal() and int(part) < 256 and int(part) not in NOISE for part in parts):
        raise PropagateError(f"`ground` lists classes that are not noise, such as 2,9, not {text}.")
    return tuple(sorted(set(map(int, parts))))


def _require_ground(cloud: Cloud, classes: tuple[int, ...]) -> None:
    if cloud.classes.keys().isdisjoint(classes):
        raise PropagateError(
            f"{cloud.name} has no ground: no point is of class {' or '.join(map(str, classes))}, "
            f"only of {', '.join(map(str, sorted(cloud.classes)))}. Classify it first, for example "
            "with PDAL's filters.smrf; or name its classes with `ground`; or, if Z is above the "
            "ground already, add `normalized=True`. The quantity surface needs no ground."
        )


def _layers(asked: Gridding) -> Coordinate:
    """The heights of the layers, from the lowest up to the one with the tallest return."""
    count = math.ceil(max(1, (tallest(asked) - asked.min_height) / asked.layer))
    require_supported(f"the extinction of {asked.cloud.name}", count, asked.grid)
    edges = (asked.min_height + asked.layer * np.arange(count + 1)) / TICKS
    bounds = np.c_[edges[:-1], edges[1:]]
    attrs = {"standard_name": "height", "units": "m", "positive": "up"}
    return Coordinate(("band",), bounds.mean(axis=1).round(7), attrs, bounds=bounds)


def _like(
    options: Options, file: LasFile, area: Area | None, base: str
) -> tuple[TargetGrid | None, list[Identity]]:
    """The grid of the option `like`, if that is given, and the files that were read for it."""
    if options["like"] is None:
        return None, []
    like, also_read = frames_of_like(options["like"], base)
    target = find_target(like, list, None, options["res"], area)
    assert target is not None
    grid, crs = target.grid, file.system.crs
    if not (grid.is_rectilinear and grid.crs) or replace(grid, crs=crs).difference(grid):
        raise PropagateError(
            f"`like` must be a grid along the axes of the cloud's CRS, {crs_name(crs)}, and "
            f"{like[0]} is not ({grid}). Grid the cloud by `res`, and then resample the result."
        )
    return target, also_read


def _grid_over(cloud: Cloud, options: Options, area: Area | None) -> Grid:
    """A north-up grid over the cloud or the area, with its origin on a multiple of `res`."""
    is_counted = options["quantity"] in BY_COUNTS
    res = options["res"]
    if res is None:
        res = "20m" if is_counted else "1m"
    if area is None:  # half a tick settles which pixel has a point on an edge
        ends = cloud.ends(0), cloud.ends(1)
        half_tick = 0.5 if is_counted else -0.5
        spans = [((low + 0.5) / TICKS, (high + half_tick) / TICKS) for low, high in ends]
        slack = 0.0
    else:
        spans, slack = extent_in(area, cloud.crs), TOLERANCE
    steps = resolution_in(res, cloud.crs, spans)
    if min(steps) * TICKS < 100:
        raise PropagateError(f"`res` is too small: {res}.")
    grid = north_up_around(spans, steps, cloud.crs, slack)
    if area is None and grid.height * grid.width > max(2**27, 1000 * cloud.classes.total()):
        raise PropagateError(
            f"{cloud.name} spans {grid.width:,} × {grid.height:,} pixels ({grid}) with only "
            f"{cloud.classes.total():,} points. If some have strayed, give the extent with "
            "`bounds`; or else a larger `res`."
        )
    require_supported(f"the grid over {cloud.name}", 1, grid)
    return grid


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    spec, options = builder.build(node.inputs["clouds"], name), node.settings["options"]
    with builder.needing("clouds"):
        files = files_of(spec, options)
    builder.require_unchanged(node.inputs["clouds"], identity_of(spec, files))
    target = TargetGrid(Grid.from_dict(node.settings["onto"]), tuple(node.settings["dims"]))
    stage = on_grid(cloud_of(spec, files), options, target, "reference")
    if "copied" in stage.gridding.cloud.dropped:
        builder.require_revision(1 + ("without_copies" in node.settings), "overlapping tiles", 2)
    return stage
