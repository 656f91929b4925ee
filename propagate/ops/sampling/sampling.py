"""Put an operand on the points of a table: check that it can go there, and make its stages."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from propagate.conventions.screening import PRESUMED_FILL
from propagate.engine.stage import Builder, RecipeWriter, Stage, require_at_hand
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.formats.arrays import from_bare
from propagate.formats.points import POINT, Points
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.ops.opening import Resampling
from propagate.ops.sampling.places import PointPlaces, places_of
from propagate.ops.sampling.stage import Sampled
from propagate.raster.crs import full_turn
from propagate.raster.dates import TimeAxis, fields_of, of_one_type, time_axis
from propagate.raster.frame import GRID_MAPPING, Frame
from propagate.raster.pairing import map_dims


def sampled_together(
    stages: Sequence[Stage], asked: Resampling, name: str, warnings: list[str]
) -> list[Stage]:
    """The parts of one operand at the points. One that is no map stays as it is."""
    points, first = asked.target.points, stages[0]
    assert points is not None
    if POINT in first.frame.dims and not map_dims(first.frame):
        return list(stages)
    if asked.method not in ("nearest", "bilinear"):
        raise PropagateError(
            f"a point takes the resampling nearest or bilinear, and not {asked.method}. For the "
            "mean around it, give it a buffer and use `zones`."
        )
    all_places = [places_of(points, stage.frame) for stage in stages]
    is_inside = np.any([places.is_inside for places in all_places], axis=0)
    warnings = [*warnings, *_warnings_about_places(points, stages, is_inside, name)]
    axes = [axis for stage in stages if (axis := time_axis(stage.frame))]
    dates = _all_dates(axes) if axes and points.times is not None else None
    parts = [
        _sampled(stage, asked, places, dates, (*warnings, *places.warnings(name)))
        for stage, places in zip(stages, all_places, strict=True)
    ]
    return [replace(parts[0], counted={"outside": int((~is_inside).sum())}), *parts[1:]]


def _all_dates(axes: Sequence[TimeAxis]) -> TimeAxis:
    axes = [axis._replace(dates=axis.dates.reshape(-1)) for axis in axes]
    if len(axes) == 1:
        return axes[0]
    dates, firsts = np.unique(np.concatenate(of_one_type([x.dates for x in axes])), True)
    spans = [axis.intervals for axis in axes if axis.intervals is not None]
    intervals = np.concatenate(of_one_type(spans))[firsts] if len(spans) == len(axes) else None
    return axes[0]._replace(dates=dates, intervals=intervals)


def _sampled(
    stage: Stage,
    asked: Resampling,
    places: PointPlaces,
    dates: TimeAxis | None,
    warnings: tuple[str, ...],
) -> Sampled:
    require_at_hand(stage, "sample")
    points, frame, steps = asked.target.points, stage.frame, None
    assert points is not None
    paired, rows = places.dims, points.frame
    if dates is not None and (axis := time_axis(frame)) and axis.dim:
        step_of = {date: step for step, date in enumerate(fields_of(axis.dates))}
        steps = np.array([step_of.get(date, -1) for date in (*fields_of(dates.dates), ())])
        paired, rows = (axis.dim, *paired), Frame({POINT: len(steps) * len(points)})
    elif dates is not None and dates.dates.size == 1:  # it is no dimension
        rows = Frame({POINT: len(points)})
    stack = {dim: size for dim, size in frame.sizes.items() if dim not in paired}
    if taken := stack.keys() & {POINT, *points.frame.coords}:
        raise PropagateError(
            f"{min(taken)} is a dimension, and a column of {points.features.name}. Rename that."
        )
    replaced = GRID_MAPPING, *points.frame.coords, dates and dates.name
    coords = {
        key: coord
        for key, coord in frame.coords.items()
        if set(coord.dims).isdisjoint(paired) and key not in replaced
    }
    # A stage keeps its key when its coordinates are changed, so these must tell two apart.
    where = places.rows.tobytes(), places.columns.tobytes(), paired
    when = dates and (fields_of(dates.dates), None if steps is None else steps.tobytes())
    named_by = stage.key, points.key, asked.method, where, when
    return Sampled(
        frame=Frame({**stack, **rows.sizes}, {**coords, **rows.coords}),
        label=stage.label,
        key=hashlib.sha256(repr(named_by).encode()).hexdigest(),
        warnings=warnings,
        source=stage,
        resampling=asked,
        factors=(1.0, 1.0),
        source_dims=tuple(map(frame.dims.index, (*stack, *paired))),
        places=places,
        dates=dates,
        steps=steps,
    )


def _warnings_about_places(
    points: Points, stages: Sequence[Stage], is_inside: Array, name: str
) -> list[str]:
    table, inside = points.features.name, int(is_inside.sum())
    if inside == len(points):
        return []
    text = f"{len(points) - inside:,} of the {len(points):,} points of {table} lie outside {name}"
    if 2 * inside < len(points):
        swapped = np.any([places_of(points, x.frame, True).is_inside for x in stages], axis=0)
        pair = "latitude and longitude" if full_turn(points.crs) else "x and y"
        if 2 * swapped.sum() > len(points) and not inside:
            raise PropagateError(f"{text}. Their {pair} seem swapped; exchange the two headings.")
        if 2 * swapped.sum() > len(points):
            return [f"{text}, and have no value. Their {pair} seem swapped."]
    return [f"{text} or have no place, and so get no value from it."]


# A table's own numbers


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Column(Stored):
    points: Points | None
    """None within a task."""
    heading: str

    def node(self, recipe: RecipeWriter) -> Node:
        assert self.points is not None
        table = recipe.features("points", self.points.features)
        return Node("column", {"heading": self.heading}, {"at": table})

    def describe(self) -> str:
        return f"the column {self.heading}"

    def for_tasks(self) -> _Column:
        return replace(super().for_tasks(), points=None)


def columns_of(points: Points) -> dict[str, Stage]:
    """Each column of numbers, under its name as it is written and in lower case."""
    numbers = {
        name: x for name, x in points.headings.items() if points.columns[x].dtype.kind in "iuf"
    }
    columns = {name: _column(points, heading) for name, heading in numbers.items()}
    counts = Counter(map(str.lower, columns))
    return {name.lower(): x for name, x in columns.items() if counts[name.lower()] == 1} | columns


def _column(points: Points, heading: str) -> Stage:
    values, warnings = points.columns[heading], list[str]()
    if gaps := np.count_nonzero(values == PRESUMED_FILL):
        values = np.where(values == PRESUMED_FILL, np.nan, values)
        warnings.append(
            f"the column {heading} has {PRESUMED_FILL} in {gaps:,} rows, which is taken for a gap."
        )
    field = replace(from_bare(values, heading, None), frame=points.frame)
    label, key = Stored.of(field).label, f"{points.key} {heading}"
    return _Column(
        frame=points.frame,
        label=label,
        key=key,
        field=field,
        points=points,
        heading=heading,
        warnings=tuple(warnings),
    )


def column_from_node(node: Node, builder: Builder, name: str) -> Stage:
    return _column(builder.build(node.inputs["at"], "at"), node.settings["heading"])
