"""Check what a reduction asks for, and make its stage."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from propagate.engine.stage import Builder, Stage, require_at_hand
from propagate.errors import PropagateError, unknown
from propagate.meaning import Label
from propagate.node import Node
from propagate.ops.reduce import weights as weighing
from propagate.ops.reduce.stage import Reduced
from propagate.ops.reduce.statistics import Statistic, statistic_named
from propagate.ops.reduce.terms import Terms
from propagate.parameters import PERIODS, TIME_UNITS
from propagate.raster.dates import TimeAxis, time_axis
from propagate.raster.frame import COLUMN, GRID_MAPPING, Coordinate, Frame
from propagate.raster.pairing import map_dims
from propagate.raster.periods import Groups, grouped
from propagate.units import is_decibel, of_a_difference

if TYPE_CHECKING:
    from propagate.formats.zones import Zones
    from propagate.ops.reduce.zones.outlines import Outlines

LONGEST_SERIES = 2**27
"""The most values that one percentile is taken of."""
NO_WEIGHTS = "none"


class Reduction(NamedTuple):
    statistic: str
    """One statistic's name, or several with commas between them."""
    over: str | int | Sequence[str | int] | None = None
    by: str | None = None
    min_count: int = 1
    weights: Any = None
    """An operand, `NO_WEIGHTS`, or None for the cells' durations and areas."""
    per: str | None = None
    zones: Zones | None = None

    @property
    def statistics(self) -> list[str]:
        return list(dict.fromkeys(re.split(r"\s*,\s*", str(self.statistic).strip().lower())))

    @property
    def has_a_linear_statistic(self) -> bool:
        return any(statistic_named(name).is_linear for name in self.statistics)

    @property
    def has_user_weights(self) -> bool:
        is_none = isinstance(self.weights, str) and self.weights.strip().lower() == NO_WEIGHTS
        return self.weights is not None and not is_none

    def require_valid(self) -> None:
        weighed = {statistic_named(name).weights for name in self.statistics}
        if self.by is not None and self.by not in PERIODS:
            raise unknown("period", self.by, PERIODS)
        if not isinstance(self.min_count, int | np.integer) or self.min_count < 0:
            raise PropagateError(f"`min_count` must be a whole number, not {self.min_count!r}.")
        is_weighted = self.has_user_weights or (self.weights and "sizes" in weighed)
        if is_weighted and "relative" not in weighed:
            raise PropagateError(f"`weights` are for mean and std, and not for {self.statistic}.")
        if self.per is not None and "sizes" not in weighed:
            raise PropagateError(f"`per` is for an integral, and not for {self.statistic}.")
        if self.per is not None and self.per not in TIME_UNITS:
            raise unknown("unit of time", self.per, TIME_UNITS)


def reduced(stage: Stage, reduction: Reduction) -> tuple[Reduced, ...]:
    """A stage for each statistic. Any weights of the user's must be resolved by now."""
    reduction.require_valid()
    require_at_hand(stage, "reduce")
    outlines, siblings, stages = None, uuid.uuid4().hex, []
    if reduction.zones is not None:
        from propagate.ops.reduce.zones.outlines import outlines_of

        outlines = outlines_of(reduction.zones, stage.frame)
    for name in reduction.statistics:
        weighed = statistic_named(name).weights
        of_statistic = reduction._replace(
            statistic=name,
            weights=reduction.weights if weighed == "relative" else None,
            per=reduction.per if weighed == "sizes" else None,
            min_count=0 if outlines and name == "count" else reduction.min_count,
        )
        result = _reduced(stage, of_statistic, outlines, siblings)
        is_a_column = outlines or len(reduction.statistics) > 1
        stages.append(
            replace(result, label=result.label._replace(name=name)) if is_a_column else result
        )
    return tuple(stages)


def _reduced(
    stage: Stage, reduction: Reduction, outlines: Outlines | None, siblings: str
) -> Reduced:
    frame, statistic, by = stage.frame, statistic_named(reduction.statistic), reduction.by
    dates = time_axis(frame)
    over = dimensions_of(stage, reduction, dates, outlines.dims if outlines else ())
    time = dates if dates and dates.dim in over else None
    if time and statistic.is_a_total and time.has_overlaps:
        raise PropagateError(
            f"the steps along {time.dim} overlap, as a forecast's accumulations do, so their "
            f"{statistic.word} would count some of the time twice. If each runs from the same "
            "start, the last is the total: choose it with time=."
        )
    if reduction.per and not time:
        raise PropagateError("`per` is for an integral over time.")
    groups = time and grouped(time, by, time.dim if time.dim == time.name else "time")
    order = over if outlines else _in_order_of_work(frame, over, time, groups)
    terms = Terms(
        stage,
        statistic,
        int(reduction.min_count),
        tuple(map(frame.dims.index, order)),
        frame.dims.index(time.dim) if time and time.dim and by else None,
        groups.group_of if groups else np.zeros(0, np.intp),
    )
    _require_short_series(terms, outlines)
    terms, cells = _weighted(terms, reduction, over, time)
    settings = reduction._replace(over=over[0] if len(over) == 1 else over, zones=None)._asdict()
    weights = "given" if reduction.has_user_weights else reduction.weights and NO_WEIGHTS
    settings |= {"min_count": terms.min_count, "weights": weights}
    label = _label(stage.label, statistic, _names_in_cf(frame, over, time), cells.units)
    knows_cells = terms.is_weighted or by or (time and time.intervals is not None)
    is_a_difference = statistic.running == "std" and label.units != stage.label.units
    along = " and ".join(f"{frame.sizes[dim]:,} along {dim}" for dim in over)
    fields: dict[str, Any] = {
        "frame": frame_without(frame, over, groups),
        "label": label,
        "key": uuid.uuid4().hex,
        "is_bare": stage.is_bare,
        "warnings": (*(groups.warnings if groups else ()), *_warnings(stage.label, terms)),
        "source": stage,
        "terms": terms,
        "settings": {key: x for key, x in settings.items() if x is not None or key == "by"},
        "revision": 2 if knows_cells or is_a_difference else 1,
        "siblings": siblings,
        "summary": f"{reduction.statistic} over {along}" + (f", by {by}" if by else ""),
        "weighing": cells.words,
        "given_weights": reduction.weights if reduction.has_user_weights else None,
    }
    if outlines is None or reduction.zones is None:
        return Reduced(**fields)
    from propagate.ops.reduce.zones.stage import Zonal

    fields["frame"] = _with_zones(fields["frame"], reduction.zones.ids)
    fields["warnings"] += outlines.warnings
    fields["weighing"] = cells.words and f"{cells.words}, times each pixel's share in its zone"
    return Zonal(**fields, outlines=outlines, zones=reduction.zones)


def _with_zones(frame: Frame, ids: Coordinate) -> Frame:
    (dim,) = ids.dims
    if dim in frame.dims:
        raise PropagateError(f"the result has a dimension {dim!r} already. Rename it.")
    coords = {key: coord for key, coord in frame.coords.items() if key != GRID_MAPPING}
    return Frame({dim: len(ids.values), **frame.sizes}, {**coords, dim: ids})


def _require_short_series(terms: Terms, outlines: Outlines | None) -> None:
    most = terms.most_in_a_series()
    if outlines is not None:
        pixels = math.prod(terms.lengths[-2:])
        most = most // pixels * min(pixels, math.ceil(outlines.areas.max()))
    if not terms.statistic.running and most > LONGEST_SERIES:
        raise PropagateError(
            f"this {terms.statistic.word} would be of {most:,} values, and the limit is "
            f"{LONGEST_SERIES:,}. Choose a smaller area or period."
        )


def dimensions_of(
    stage: Stage, reduction: Reduction, dates: TimeAxis | None, zone_dims: tuple[str, ...] = ()
) -> list[str]:
    """The dimensions to reduce, in the stage's order but with `zone_dims` last. `by` adds time."""
    frame, over = stage.frame, zone_dims if zone_dims and reduction.over is None else reduction.over
    if isinstance(over, str) and over not in frame.dims:
        over = re.split(r"\s*,\s*", over.strip())
    names = list(over) if isinstance(over, list | tuple) else [over]
    dims = {*zone_dims, *(dim for name in names for dim in _dims_named(stage, name, dates))}
    if reduction.by and dates and dates.dim and (dates.dim in dims or len(dims) > 1):
        dims.add(dates.dim)
    elif reduction.by:
        raise PropagateError(
            f"`by` needs dates along {min(dims, default='time')!r}. Take them from the names of "
            "files, with a pattern such as 'lai_{date:%Y%m%d}.tif'."
        )
    if (empty := [dim for dim in dims if not frame.sizes[dim]]) or not dims:
        raise PropagateError(f"there is nothing along {reduction.over or empty!r} to reduce.")
    others = [dim for dim in frame.dims if dim in dims and dim not in zone_dims]
    if zone_dims and len(others) > 1:
        raise PropagateError(f"`zones` go with one more dimension at most, and not with {others}.")
    return [*others, *zone_dims]


def _dims_named(stage: Stage, over: object, dates: TimeAxis | None) -> tuple[str, ...]:
    """The dimensions that one name or number stands for. None is time, or else the bands."""
    frame = stage.frame
    if isinstance(over, int):
        if not -len(frame.dims) <= over < len(frame.dims):
            raise PropagateError(f"there is no axis {over} among {len(frame.dims)}.")
        return (frame.dims[over],)
    if isinstance(over, str) and over in frame.dims:
        return (over,)
    if over in (None, "time") and dates and dates.dim:
        return (dates.dim,)
    if over == "space":
        if dims := frame.dims[-2:] if stage.is_bare and len(frame.dims) > 1 else map_dims(frame):
            return dims
        raise PropagateError(
            f"nothing says which of {frame.dims} are rows and columns. Name them in `over`."
        )
    if over is not None:
        raise unknown("dimension", over, [*frame.dims, "space"])
    stacks = [dim for dim in frame.dims if dim not in (frame.spatial or frame.dims[-2:])]
    for dim in ("time", "band", *(stacks if len(stacks) == 1 else ())):
        if dim in frame.dims:
            return (dim,)
    raise PropagateError(
        f"there is no time and no stack of bands to reduce, among {frame.dims}. Choose a dimension "
        "with `over`, or stack files with a pattern such as 'a_{date:%Y%m%d}.tif'."
    )


def _in_order_of_work(
    frame: Frame, over: list[str], time: TimeAxis | None, groups: Groups | None
) -> list[str]:
    """Reduce the longest dimension first, which leaves the least to hold.

    The frame's last dimension goes first only if it is alone, since vectors run along it.
    """
    lengths = {dim: float(frame.sizes[dim]) for dim in over}
    if time and time.dim and groups:
        lengths[time.dim] /= groups.group_of.max() + 1
    first = max(over, key=lambda dim: (dim != frame.dims[-1], lengths[dim]))
    return [first, *(dim for dim in over[::-1] if dim != first)]


def _weighted(
    terms: Terms, reduction: Reduction, over: list[str], time: TimeAxis | None
) -> tuple[Terms, weighing.CellWeights]:
    frame, cells = terms.source.frame, weighing.CellWeights([], "")
    if reduction.has_user_weights:
        weights, dims = weighing.laid_out_like(terms.source, reduction.weights)
        terms = replace(terms, weights=weights, weights_dims=dims)
        return terms, cells._replace(words="by `weights` alone")
    if terms.statistic.weights == "sizes":
        cells = weighing.for_an_integral(frame, over, time, reduction.per or "s", reduction.by)
    elif reduction.weights:  # NO_WEIGHTS
        cells = cells._replace(words="equally")
    elif terms.statistic.weights == "relative":
        cells = weighing.for_a_mean(frame, over, time)
    sizes = tuple((tuple(map(frame.dims.index, factor.dims)), factor) for factor in cells.factors)
    return replace(terms, sizes=sizes), cells


def frame_without(frame: Frame, over: list[str], groups: Groups | None = None) -> Frame:
    """The frame of a reduction's result: without the reduced dimensions, and with any groups."""
    if len(set(frame.spatial) - set(over)) == 1 and frame.grid and frame.grid.is_rectilinear:
        from propagate.raster.dataarray import with_cf_coordinates

        coords = {
            key: x for key, x in with_cf_coordinates(frame).coords.items() if key != GRID_MAPPING
        }
        frame = replace(frame, coords=coords)  # the axis that is left keeps its place
    for dim in over:
        frame = frame.without(dim)
    if groups is None:
        return frame
    name, coordinate = groups.name, groups.coordinate
    if name in frame.dims:
        raise PropagateError(f"the groups would be called {name!r}, as a dimension is already.")
    sizes = {name: len(coordinate.values)} if coordinate.dims else {}
    coords = {  # a table's own column of that name stays
        f"{key}_" if key == name and COLUMN in x.attrs else key: x
        for key, x in frame.coords.items()
    }
    return replace(frame, sizes={**sizes, **frame.sizes}, coords={**coords, name: coordinate})


def _names_in_cf(frame: Frame, over: list[str], time: TimeAxis | None) -> list[str]:
    plane = set(map_dims(frame))
    names = ["time" if time and dim == time.dim != time.name else dim for dim in over]
    if plane and plane <= set(over):
        return [*(name for name in names if name not in plane), "area"]
    return names


def _label(label: Label, statistic: Statistic, dims: list[str], units_of_sizes: str) -> Label:
    is_count, units = statistic.running == "count", label.units
    if statistic.running == "std":
        units = of_a_difference(units)
    elif units_of_sizes and units:
        factor = f"({units})" if "/" in units else units
        units = units_of_sizes if units == "1" else f"{factor} {units_of_sizes}"
    method = f"{': '.join(dims)}: {statistic.cell_method}"
    return Label(
        "count" if is_count else label.name,
        f"{statistic.word} of {label.long_name or label.name}",
        "1" if is_count else units,
        label.units_by_user,
        label.meaning if statistic.is_of_its_kind else None,
        label.is_fraction and statistic.is_of_its_kind,
        label.error_floor,
        angle_unit=label.angle_unit,
        cell_methods=f"{label.cell_methods or ''} {method}".strip(),
        is_categorical=label.is_categorical and statistic.picks_a_value and not is_count,
    )


def _warnings(label: Label, terms: Terms) -> list[str]:
    warnings, statistic = [], terms.statistic
    is_of_levels = is_decibel(label.units) or label.holds_decibels
    if is_of_levels and statistic.running and not statistic.picks_a_value:
        warnings.append(
            f"the {statistic.word} is of levels in {label.units or 'dB'}, and "
            "not of powers. A mean of decibels is lower than the level of the mean power; for "
            "that, reduce 10**(x/10)."
        )
    if label.is_categorical and not statistic.picks_a_value:
        warnings.append(f"the values are classes or flags, whose {statistic.word} means nothing.")
    if terms.min_count > (most := terms.most_in_a_series()):
        warnings.append(f"`min_count` is more than the {most:,} values that a pixel can have.")
    return warnings


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    fields = {key: node.settings[key] for key in Reduction._fields if key in node.settings}
    for key in ("weights", "zones"):
        if key in node.inputs:
            fields[key] = builder.build(node.inputs[key], key)
    (stage,) = reduced(builder.values(node, name), Reduction(**fields))
    builder.require_revision(node.revision, "reduce", stage.revision)
    return stage
