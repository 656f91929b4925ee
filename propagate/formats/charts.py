"""A picture of a result that is no map: lines for series, and a curtain for a section."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from propagate.formats.variable import Variable
from propagate.numerics.arrays import Array
from propagate.raster.dates import fields_of, is_dates, time_axis
from propagate.raster.frame import COLUMN, IS_ID, Frame, label_text
from propagate.raster.indexing import ceil_div

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LINES, _MOST_TICKS, _MOST_MARKED, _MOST_CELLS = 10, 30, 200, 1000
_SEASONS = "DJF MAM JJA SON"
_OF_PRESSURE = ("Pa", "hPa", "mbar", "millibar", "millibars")


class _Axis(NamedTuple):
    title: str
    values: Array
    is_a_scale: bool
    """Whether there is anything between its entries. Else they are only names."""
    is_time: bool = False
    runs_downwards: bool = False


def draw_chart(figure: Figure, variable: Variable, values: Array, name: str) -> None:
    """Of more than two dimensions, the others are at their first entry."""
    frame, axes = variable.frame, figure.subplots()
    along = {dim: _axis_of(frame, dim) for dim in frame.dims}
    ranked = sorted(
        along,
        key=lambda dim: (
            frame.sizes[dim] == 1,
            not along[dim].is_time,
            not _is_of_rows(frame, dim),
        ),
    )
    shown, others = (
        [dim for dim in ranked[:2] if dim == ranked[0] or frame.sizes[dim] > 1],
        ranked[2:],
    )
    values = values.transpose([frame.dims.index(dim) for dim in ranked])
    values = values.reshape(*values.shape[: len(shown)], -1)[..., 0]
    remarks = [
        f"{dim} {label_text(along[dim].values[0])}" for dim in others if frame.sizes[dim] > 1
    ]
    label = with_units(textwrap.shorten(variable.long_name, 60), variable.units)
    first, *second = [along[dim] for dim in shown] or [_Axis("", np.array([""]), False)]
    if second and first.is_a_scale and second[0].is_a_scale:
        _draw_curtain(axes, first, second[0], values, label)
    elif second:
        if second[0].is_a_scale:
            first, second, values = second[0], [first], values.T
        lines = [
            (name, first.values, line)
            for name, line in zip(second[0].values, values.T, strict=True)
        ]
        remarks += _draw_lines(axes, first, second[0].title, lines, label)
    elif (times := _times_of_rows(frame)) is not None:
        order = np.argsort(times.values)
        ids = first.values if _has_names(frame) else np.zeros(len(order), "U1")
        rows = ((name, order[ids[order] == name]) for name in dict.fromkeys(ids.tolist()))
        lines = [(name, times.values[at], values[at]) for name, at in rows]
        remarks += _draw_lines(axes, times, first.title, lines, label)
    else:
        _draw_lines(axes, first, "", [("", first.values, values.ravel())], label)
    if first.title == "year":
        axes.ticklabel_format(axis="x", useOffset=False)
    figure.suptitle(plain_text(", ".join([name, *remarks])))


def _table_columns(frame: Frame, dim: str | None = None) -> list[tuple[str, Array]]:
    return [
        (str(coord.attrs[COLUMN]), np.asarray(coord.values))
        for coord in frame.coords.values()
        if COLUMN in coord.attrs and (dim is None or coord.dims == (dim,))
    ]


def _is_of_rows(frame: Frame, dim: str) -> bool:
    """Whether it is the rows of the user's table."""
    return bool(_table_columns(frame, dim))


def _has_names(frame: Frame) -> bool:
    return any(IS_ID in coord.attrs for coord in frame.coords.values())


def _times_of_rows(frame: Frame) -> _Axis | None:
    dates = (_Axis(name, x, True, True) for name, x in _table_columns(frame) if x.dtype.kind == "M")
    return next(dates, None)


def _axis_of(frame: Frame, dim: str) -> _Axis:
    coord, time = frame.coords.get(dim), time_axis(frame)
    if time and time.dim == dim:
        if time.dates.dtype.kind == "M":
            return _Axis("time", time.dates, True, True)
        shares = np.array([1, 1 / 12, 1 / 372, 1 / 8928, 0, 0])  # of a year, on any calendar
        return _Axis(
            "year", (np.array(fields_of(time.dates)) - (0, 1, 1, 0, 0, 0)) @ shares, True, True
        )
    for ids in frame.coords.values():
        if IS_ID in ids.attrs and ids.dims == (dim,):
            return _Axis(str(ids.attrs[COLUMN]), np.asarray(ids.values), False)
    if coord is None or is_dates(coord.values):
        return _Axis(dim, np.arange(frame.sizes[dim]), not _is_of_rows(frame, dim))
    values, units = np.asarray(coord.values), coord.attrs.get("units")
    is_a_scale = values.dtype.kind in "iuf" and coord.binding and not _is_of_rows(frame, dim)
    is_a_period = dim in ("season", "month", "dayofyear", "hour")
    runs_downwards = coord.attrs.get("positive") == "down" or units in _OF_PRESSURE
    return _Axis(with_units(dim, units), values, is_a_scale, is_a_period, runs_downwards)


def _draw_lines(
    axes: Axes, across: _Axis, title: str, lines: list[tuple[object, Array, Array]], label: str
) -> list[str]:
    """Gives a remark for the title, if there are too many."""
    drawn = []
    if across.title == "season":  # they are stored in the alphabet's order, as xarray has them
        order = np.argsort([_SEASONS.find(str(name)) for name in across.values], kind="stable")
        across = across._replace(values=across.values[order])
        lines = [(name, places[order], values[order]) for name, places, values in lines]
    for _, places, values in lines[:_MOST_LINES]:
        style = {"marker": "." if len(values) <= _MOST_MARKED else ""}
        if not across.is_a_scale:
            places, style = np.arange(len(values)), {"marker": "o", "linestyle": ""}
        drawn += axes.plot(places, values, **style)  # type: ignore[arg-type]
    if not across.is_a_scale:
        ticks = range(0, len(across.values), ceil_div(len(across.values), _MOST_TICKS))
        axes.set_xticks(ticks, [_name(across.values[k]) for k in ticks], rotation=45, ha="right")
    axes.set(xlabel=plain_text(across.title), ylabel=plain_text(label))
    axes.spines[["top", "right"]].set_visible(False)
    if len(lines) > 1 or str(lines[0][0]):
        names = [_name(name) for name, _, _ in lines[:_MOST_LINES]]
        axes.legend(drawn, names, title=plain_text(title), loc="upper left", bbox_to_anchor=(1, 1))
    return [f"the first {_MOST_LINES} of {len(lines):,}"] if len(lines) > _MOST_LINES else []


def _draw_curtain(axes: Axes, across: _Axis, up: _Axis, values: Array, label: str) -> None:
    columns, rows = (
        np.argsort(x.values)[:: ceil_div(len(x.values), _MOST_CELLS)] for x in (across, up)
    )
    values = values[np.ix_(columns, rows)]
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0.0, 1.0)
    mesh = axes.pcolormesh(across.values[columns], up.values[rows], values.T, vmin=low, vmax=high)
    axes.set(xlabel=plain_text(across.title), ylabel=plain_text(up.title), facecolor="0.85")
    axes.yaxis.set_inverted(up.runs_downwards)
    axes.figure.colorbar(mesh, label=plain_text(label), extend="both")


def with_units(name: str, units: object) -> str:
    return name if units in (None, "1") else f"{name} [{units}]"


def _name(value: object) -> str:
    return plain_text(label_text(value)[:24])


def plain_text(text: str) -> str:
    """Matplotlib would take what lies between dollar signs for a formula."""
    return text.replace("$", r"\$")
