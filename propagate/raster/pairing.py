"""Decide which dimensions of several operands are one, and refuse two rasters that are not."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from propagate.errors import PropagateError
from propagate.numerics.arrays import Array
from propagate.raster.axes import TIME_NAMES, horizontal_kind, is_in_degrees, kind_of
from propagate.raster.dates import VALID_TIME
from propagate.raster.frame import Coordinate, Frame, first_difference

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
    twice = {kind for own in kinds.values() for kind, n in Counter(own.values()).items() if n > 1}
    if "time" in names:
        _require_dates_on_their_axis(frames, names["time"])
    found = {}
    for name, frame in frames.items():
        changes = {
            dim: names[kind]
            for dim, kind in kinds[name].items()
            if kind is not None and names[kind] not in frame.dims
            if kind not in twice or dim in frame.spatial
        }
        coords = {key: c for key, c in frame.coords.items() if key not in changes.values()}
        found[name] = replace(frame, coords=coords).renamed(changes)
    return found


def _require_dates_on_their_axis(frames: Mapping[str, Frame], time: str) -> None:
    """Refuse dates that lie beside an axis, where another operand has an axis of time.

    A forecast from cfgrib runs along `step`, with its dates in `valid_time`. Each of its steps
    would be crossed with each of the other's dates.
    """
    for (name, frame), key in itertools.product(frames.items(), TIME_NAMES):
        dates = frame.coords.get(key)
        if dates is None or len(dates.dims) != 1 or dates.values.size < 2:
            continue
        # Under another name than a forecast's, they may be about something else, such as sites.
        are_its_steps = key == VALID_TIME or any(
            _have_the_same_labels(one.coords[time].values, dates.values)
            for one in frames.values()
            if time in one.dims and time in one.coords and dates.dims[0] not in one.dims
        )
        if are_its_steps and not any(kind_of(frame, dim) == "time" for dim in frame.dims):
            raise PropagateError(
                f"{name} has its dates along {dates.dims[0]!r}, and another operand along "
                f"{time!r}. To pair them, use .swap_dims({dates.dims[0]}={key!r}) in Python."
            )


def _have_the_same_labels(first: Array, second: Array) -> bool:
    """In any order, and if they are dates, on any calendars."""
    return first.size == second.size and not first_difference(_in_order(first), _in_order(second))


def _in_order(labels: Array) -> Coordinate:
    """Dates become ISO texts, since those of two calendars cannot be compared."""
    if labels.dtype.kind == "M":
        labels = np.datetime_as_string(labels, "s")
    elif labels.dtype.kind == "O":
        labels = np.array(
            [one.isoformat() if hasattr(one, "calendar") else str(one) for one in labels]
        )
    return Coordinate(("label",), np.sort(labels))


def positions_of(frame: Frame) -> dict[str, Coordinate]:
    """The latitudes ("y") and longitudes ("x") of a curvilinear grid or a swath."""
    tables = {name: coord for name, coord in frame.coords.items() if len(coord.dims) > 1}
    kinds = {
        name: horizontal_kind(name, coord.attrs) or _POSITIONS.get(name.lower())
        for name, coord in tables.items()
    }
    return {kind: tables[name] for name, kind in kinds.items() if kind}


def is_placed(frame: Frame, by_labels: bool = True) -> bool:
    """Whether anything says where on Earth it lies. Only a store keeps such labels."""
    if frame.crs or (frame.grid and frame.grid.rpcs):
        return True
    return by_labels and any(
        is_in_degrees(one.attrs, "x") or len(positions_of(frame)) == 2
        for one in frame.coords.values()
    )


def map_dims(frame: Frame) -> tuple[str, ...]:
    """The dimensions of the rows and columns, if the frame is known to be a raster."""
    if frame.spatial:
        return frame.spatial
    for coord in positions_of(frame).values():
        return coord.dims[-2:]
    by_kind = {kind_of(frame, dim): dim for dim in frame.dims}
    if "y" in by_kind and "x" in by_kind:
        return by_kind["y"], by_kind["x"]
    return next((pair for pair in _ROWS_AND_COLUMNS if set(pair) <= set(frame.dims)), ())


def require_one_raster(frames: Mapping[str, Frame]) -> None:
    """Two rasters are not crossed with each other, and not joined if they lie in two places."""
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
    mine, theirs = positions_of(frames[first]), positions_of(frames[second])
    for kind in sorted(mine.keys() & theirs.keys()):
        a, b = first_map(mine[kind]), first_map(theirs[kind])
        if sorted(a.values.shape) == sorted(b.values.shape) and (found := first_difference(a, b)):
            raise PropagateError(
                f"{first} and {second} differ in {'latitude' if kind == 'y' else 'longitude'}: "
                f"one pixel is at {found[1]} in one and at {found[2]} in the other. Resample one "
                "onto the other, or drop its coordinates to pair them by position."
            )


def first_map(coord: Coordinate) -> Coordinate:
    """A table of positions with only its rows and columns. Some models repeat it for every date."""
    extra = len(coord.dims) - 2
    if not extra or not coord.values.size:
        return coord
    return coord._replace(dims=coord.dims[-2:], values=np.asarray(coord.values[(0,) * extra]))
