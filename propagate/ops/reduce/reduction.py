"""Check a statistic along a dimension, and make its stage."""

from __future__ import annotations

import uuid
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.choices import PERIODS, STATISTICS
from propagate.engine.stage import Builder, Stage
from propagate.engine.tree import require_at_hand
from propagate.errors import PropagateError, unknown
from propagate.meaning import Label
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.ops.reduce.stage import Reduced
from propagate.raster.dates import TimeAxis, dates_from, fields_of, start_of_next, time_axis
from propagate.raster.frame import Coordinate, Frame
from propagate.units import is_decibel

_WORDS = {"min": "minimum", "max": "maximum", "std": "standard deviation"}


class Reduction(NamedTuple):
    statistic: str
    over: str | int | None = None
    by: str | None = None
    min_count: int = 1

    def require_valid(self) -> None:
        if self.statistic not in STATISTICS:
            # No guess at what was meant, since a mean is no misspelt median.
            raise PropagateError(
                f"unknown statistic {self.statistic!r}. Valid: {', '.join(STATISTICS)}."
            )
        if isinstance(self.over, list | tuple):
            raise PropagateError(
                f"`over` is the name of one dimension, not {self.over!r}. For several, reduce "
                "along each in turn; for a mean, divide the sum by the sum of the counts."
            )
        if self.by is not None and self.by not in PERIODS:
            raise unknown("period", self.by, PERIODS)
        if not isinstance(self.min_count, int | np.integer) or self.min_count < 0:
            raise PropagateError(f"`min_count` must be a whole number, not {self.min_count!r}.")


def reduced(stage: Stage, reduction: Reduction) -> Stage:
    reduction.require_valid()
    statistic, over, by, min_count = reduction
    frame, dates = stage.frame, time_axis(stage.frame)
    dim = _dimension(frame, over, dates)
    dates = dates if dates and dates.dim == dim else None
    if by and dates is None:
        raise PropagateError(
            f"`by` needs dates along {dim!r}. Take them from the names of files, with a pattern "
            "such as 'lai_{date:%Y%m%d}.tif'."
        )
    if not frame.sizes[dim]:
        raise PropagateError(f"there is nothing along {dim!r} to reduce.")
    require_at_hand(stage, "reduce")

    rest, group_of = frame.without(dim), np.zeros(frame.sizes[dim], np.intp)
    name = dim if dates is None or dates.name == dim else "time"
    if dates is not None:
        group_of, coord = _groups(dates.dates, by, name, frame.coords[dates.name])
        sizes = {name: len(coord.values), **rest.sizes} if by else rest.sizes
        rest = replace(rest, sizes=sizes, coords={**rest.coords, name: coord})
    return Reduced(
        frame=rest,
        label=_label(stage.label, statistic, name),
        key=uuid.uuid4().hex,
        is_bare=stage.is_bare,
        warnings=_doubts(stage.label, reduction, int(np.bincount(group_of).max())),
        source=stage,
        axis=frame.dims.index(dim),
        statistic=statistic,
        min_count=int(min_count),
        by=by,
        group_of=group_of,
        over=dim,
    )


def _dimension(frame: Frame, over: str | int | None, dates: TimeAxis | None) -> str:
    """The dimension to reduce along: `over`, or else time, or else the bands."""
    if isinstance(over, int):
        if not -len(frame.dims) <= over < len(frame.dims):
            raise PropagateError(f"there is no axis {over} among {len(frame.dims)}.")
        return frame.dims[over]
    if over in frame.dims:
        return over
    if over in (None, "time") and dates and dates.dim:
        return dates.dim
    if over is not None:
        raise unknown("dimension", over, frame.dims)
    stacks = [dim for dim in frame.dims if dim not in (frame.spatial or frame.dims[-2:])]
    for dim in ("time", "band", *(stacks if len(stacks) == 1 else ())):
        if dim in frame.dims:
            return dim
    raise PropagateError(
        f"there is no time and no stack of bands to reduce, among {frame.dims}. Choose a dimension "
        "with `over`, or stack files with a pattern such as 'a_{date:%Y%m%d}.tif'."
    )


def _groups(dates: Array, by: str | None, dim: str, own: Coordinate) -> tuple[Array, Coordinate]:
    """Each step's group, and the groups' dates: where they begin, with their bounds."""
    attrs = {"standard_name": "time"}
    if by is None:
        spans = dates if own.bounds is None else own.bounds
        spans = spans[~np.isnat(spans)] if spans.dtype.kind == "M" else spans
        bounds = np.array([spans.min(), spans.max()])
        return np.zeros(len(dates), np.intp), Coordinate(
            (), bounds[:1].reshape(()), attrs, bounds=bounds
        )
    periods = [fields[: PERIODS.index(by) + 1] for fields in fields_of(dates)]
    number_of = {period: number for number, period in enumerate(sorted(set(periods)))}
    starts = dates_from(list(number_of), dates)
    bounds = np.stack([starts, start_of_next(starts, by)], axis=-1)
    return np.array([number_of[one] for one in periods]), Coordinate(
        (dim,), starts, attrs, bounds=bounds
    )


def _label(label: Label, statistic: str, dim: str) -> Label:
    word, is_of_its_kind = _WORDS.get(statistic, statistic), statistic in ("mean", "min", "max")
    method = "sum (comment: number of values)" if statistic == "count" else word.replace(" ", "_")
    return Label(
        "count" if statistic == "count" else label.name,
        f"{word} of {label.long_name or label.name}",
        "1" if statistic == "count" else label.units,
        label.units_by_user,
        label.meaning if is_of_its_kind else None,
        label.is_fraction and is_of_its_kind,
        label.error_floor,
        angle_unit=label.angle_unit,
        cell_methods=f"{label.cell_methods or ''} {dim}: {method}".strip(),
        is_categorical=label.is_categorical and statistic in ("min", "max"),
    )


def _doubts(label: Label, reduction: Reduction, largest_group: int) -> tuple[str, ...]:
    doubts, statistic = [], reduction.statistic
    if (is_decibel(label.units) or label.holds_decibels) and statistic in ("mean", "sum", "std"):
        doubts.append(
            f"the {_WORDS.get(statistic, statistic)} is of levels in {label.units or 'dB'}, and "
            "not of powers. A mean of decibels is lower than the level of the mean power; for "
            "that, reduce 10**(x/10)."
        )
    if label.is_categorical and statistic in ("mean", "sum", "std"):
        doubts.append(f"the values are classes or flags, whose {statistic} means nothing.")
    if reduction.min_count > largest_group:
        doubts.append(
            f"`min_count` is more than the {largest_group:,} values that a pixel can have."
        )
    return tuple(doubts)


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    reduction = Reduction(*(node.settings[key] for key in Reduction._fields))
    return reduced(builder.values(node, name), reduction)
