"""Give each row of a table the step of an operand that goes with its time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from propagate.engine.stage import Builder, RecipeWriter, Stage, stages_of
from propagate.errors import PropagateError
from propagate.formats.points import POINT
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.ops.dates import (
    reaches_of,
    require_few_candidates,
    require_matchable,
    warnings_about_calendars,
)
from propagate.ops.matching import Matched, MatchedByPixel
from propagate.ops.sampling.stage import Sampled
from propagate.raster.dates import (
    TimeAxis,
    dates_from,
    fields_of,
    seconds_since,
    show_date,
    show_span,
)
from propagate.raster.frame import COLUMN

_DAY = 86_400
_JUST_BEFORE = 1e-3
"""In seconds. The moment at which an interval ends is no longer within it."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ByRow(Matched):
    """Its source has all the rows for its first date, all for the second, and so on."""

    match: str | None
    """As the user wrote it."""

    def in_source(self, steps: Array, entries: Array, is_used: Array) -> Array:
        """Unused rows lie after the last date, where nothing is read, unless there is one map."""
        places = np.where(is_used, steps, len(self.known)) * len(self.wanted) + entries
        return np.asarray(places % self.source.frame.shape[self.axis])

    def node(self, recipe: RecipeWriter) -> Node:
        settings = {**super().node(recipe).settings, "match": self.match}
        del settings["dates"]
        return Node("rows", settings, {"values": recipe.node(self.source)})

    @property
    def input_counts(self) -> Mapping[str, int]:
        return {"no_date": int(np.isnan(self.paired.share).sum())}

    def describe(self) -> str:
        has_date = f"{len(self.wanted) - self.input_counts['no_date']:,} of {len(self.wanted):,}"
        return (
            f"{self.source.describe()}; has a date ({self.match or 'that day'}) for {has_date} rows"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ByRowAndPixel(_ByRow, MatchedByPixel):
    pass


def on_times_of_rows(
    stage: Stage, match: str | None, max_gap: float | None, skips_nodata: bool, name: str
) -> Stage:
    """An operand that has just been sampled at points that have times. It may have no dates."""
    sampled = next((x for _, x in stages_of([stage]) if isinstance(x, Sampled)), None)
    is_on_rows = any(COLUMN in coord.attrs for coord in stage.frame.coords.values())
    if sampled is None or sampled.dates is None or is_on_rows:
        if match is not None:
            raise PropagateError(f"match= needs dates, and {name} has none.")
        return stage
    points, dates = sampled.resampling.target.points, sampled.dates
    assert points is not None
    assert points.times is not None
    require_matchable(stage, dates, match or "nearest", name)
    has_time, wanted = ~np.isnat(points.times), np.full(len(points), math.nan)
    wanted[has_time] = seconds_since(points.times[has_time], dates.dates)
    has_only_days = (points.times.astype("M8[D]") == points.times)[has_time].all()
    if has_only_days and dates.durations is not None and dates.durations.min() >= _DAY:
        wanted += _DAY / 2  # a rain day from 06:00 has most of the day on which it begins
    gap = max_gap if match else 0.0
    frame = stage.frame
    by_row = (_ByRowAndPixel if skips_nodata else _ByRow)(
        frame=replace(
            frame,
            sizes={**frame.sizes, POINT: len(points)},
            coords={**frame.coords, **points.frame.coords},
        ),
        label=stage.label,
        key=f"{stage.key} by row {match} {max_gap} {skips_nodata}",
        source=stage,
        axis=frame.dims.index(POINT),
        known=reaches_of(dates, match) if match else _spans_of_steps(dates, wanted[has_time], name),
        wanted=wanted,
        method=match or "previous",
        max_gap=math.inf if gap is None else gap,
        dates_record={},
        match=match,
    )
    require_few_candidates(by_row, name)
    warnings = warnings_about_calendars(name, dates.dates, points.times)
    if missing := by_row.input_counts["no_date"]:
        advice = f" Its own are {show_span(dates.dates)}. match=nearest takes the nearest of those."
        warnings.append(
            f"{name} has no date for {missing:,} of the {len(points):,} rows of "
            f"{points.features.name}, so those get no value from it.{'' if match else advice}"
        )
    return replace(by_row, warnings=tuple(warnings))


def _spans_of_steps(dates: TimeAxis, wanted: Array, name: str) -> Array:
    """In seconds, when each step holds: its interval, or else the nearest part of its day."""
    middles = seconds_since(dates.middles, dates.dates)
    midnights = dates_from([date[:3] for date in fields_of(dates.middles)], dates.dates)
    days = seconds_since(midnights, dates.dates)
    distinct, firsts, counts = np.unique(days, return_index=True, return_counts=True)
    is_doubtful = np.isin(distinct, wanted) & (counts > 1)
    if is_doubtful.any() and not ((wanted - days[0]) % _DAY).any():
        day = show_date(fields_of(midnights)[firsts[is_doubtful.argmax()]])
        raise PropagateError(
            f"{name} has several steps on {day}, and the table has no times of day. Add those to "
            "the table, or for the step nearest to midnight, match=nearest to the operand."
        )
    if dates.cells is not None:
        return np.asarray(reaches_of(dates, "previous") - (0, _JUST_BEFORE))
    order, spans = np.argsort(middles), np.c_[days, days + _DAY]
    shares_a_day = np.diff(days[order]) == 0
    halfway = ((middles[order][1:] + middles[order][:-1]) / 2)[shares_a_day]
    spans[order[:-1][shares_a_day], 1] = spans[order[1:][shares_a_day], 0] = halfway
    return np.asarray(spans - (0, _JUST_BEFORE))


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    settings, source = node.settings, builder.values(node, name, as_amounts=True)
    return on_times_of_rows(
        source, settings["match"], settings["max_gap"], "skip" in settings, name
    )
