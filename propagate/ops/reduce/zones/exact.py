"""The reference's side of a statistic by zones, with its own way to find what a polygon covers."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.positions import Indices
from propagate.engine.reference import Reference
from propagate.numerics.arrays import Array
from propagate.numerics.functions import isnan, where
from propagate.numerics.interval import Interval, as_interval
from propagate.ops.reduce import running
from propagate.ops.reduce.exact import terms_at
from propagate.ops.reduce.series import Piece, Series
from propagate.ops.reduce.terms import Terms
from propagate.ops.reduce.zones.outlines import Outlines
from propagate.raster.indexing import Region, Window, as_positions, grow, windows

_STRIP = 2**17
"""Values of the source that are computed at a time."""


def shares_of(edges: Array, height: int, width: int) -> Array:
    """The share of each pixel that the edges enclose, on a grid that begins at the origin.

    Edges are cut at every line of the grid. Each cut adds the area below it to its column.
    """
    x0, y0, x1, y1 = edges.T
    is_above = (
        (np.maximum(x0, x1) > 0) & (np.minimum(x0, x1) < width) & (np.minimum(y0, y1) < height)
    )
    x0, y0, x1, y1 = edges[is_above].T
    owners, fractions = [np.arange(len(x0))] * 2, [np.zeros(len(x0)), np.ones(len(x0))]
    for start, end, size in ((x0, x1, width), (y0, y1, height)):
        first = np.maximum(np.floor(np.minimum(start, end)) + 1, 0)
        counts = (np.minimum(np.ceil(np.maximum(start, end)), size + 1) - first).clip(0).astype(int)
        owner = np.repeat(owners[0], counts)
        lines = first[owner] + np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        owners.append(owner)
        fractions.append((lines - start[owner]) / (end - start)[owner])
    owner, fraction = np.concatenate(owners), np.concatenate(fractions)
    order = np.lexsort((fraction, owner))
    owner, fraction = owner[order][1:], fraction[order]
    middle, run = (fraction[1:] + fraction[:-1]) / 2, np.diff(fraction).clip(0) * (x1 - x0)[owner]
    x, y = x0[owner] + middle * (x1 - x0)[owner], (y0[owner] + middle * (y1 - y0)[owner]).clip(0)
    counts = (x >= 0) & (x < width) & (y < height)
    x, y, run = x[counts], y[counts], run[counts]
    places, size = y.astype(int) * width + x.astype(int), (height + 1) * width
    in_its_row = np.bincount(places, run * (1 - y % 1), size)
    steps = in_its_row + np.bincount(places + width, run * (y % 1), size)
    return np.asarray(abs(steps.reshape(-1, width).cumsum(axis=0)[:-1]))


class _Pixels(NamedTuple):
    rows: Array
    columns: Array
    shares: Array
    areas: Array | float = 1.0

    def with_areas(self, terms: Terms) -> _Pixels:
        along = dict(zip(terms.over[-2:], (self.rows, self.columns), strict=True))
        factors = [x.at(*(along[k] for k in dims)) for dims, x in terms.sizes if dims[0] in along]
        return self._replace(areas=math.prod(factors))


def _pixels_of(
    outlines: Outlines, zone: int, top: int, left: int, bottom: int, right: int
) -> _Pixels:
    """The pixels that a zone covers within a box."""
    edges = outlines.edges[slice(*outlines.spans[zone])] - (left, top, left, top)
    shares = shares_of(edges, bottom - top, right - left)
    rows, columns = np.nonzero(shares >= 1e-6 * min(outlines.areas[zone], 1))
    return _Pixels(rows + top, columns + left, shares[rows, columns])


def _terms_of(
    terms: Terms, reference: Reference, steps: Array, pixels: _Pixels, kept: Indices
) -> tuple[Any, Any]:
    """Values and weights, with each step's pixels on a first axis, before those of `kept`.

    If the pixels have a second axis, that comes next. A pixel with no share has no value.
    """
    dims, ndim = (*terms.over, *terms.kept), kept.ndim + 2
    positions = (steps, pixels.rows.ravel(), pixels.columns.ravel(), *kept.positions)[-len(dims) :]
    axes, order = (-ndim, 1 - ndim, 1 - ndim, *kept.axes)[-len(dims) :], np.argsort(dims).tolist()
    at = Indices(tuple(positions[k] for k in order), tuple(axes[k] for k in order), ndim)
    durations = tuple(sizes for sizes in terms.sizes if sizes[0][0] not in terms.over[-2:])
    values, weights = terms_at(replace(terms, sizes=durations), reference, at)
    shares = (pixels.shares * pixels.areas).reshape(-1, *[1] * kept.ndim)
    if terms.statistic.running == "count":
        values = where(isnan(values), math.nan, 1.0)
    if not pixels.shares.all():
        values = np.where(pixels.shares.reshape(shares.shape) > 0, values, np.nan)
    if isinstance(weights, Interval):
        weights = Interval(weights.low * shares, weights.high * shares, weights.maybe_nan)
    else:
        weights = shares if weights is None else weights * shares

    def arranged(array: Array) -> Array:
        return np.broadcast_to(array, at.shape).reshape(-1, *pixels.shares.shape[1:], *kept.shape)

    values, weights = (
        x.map(arranged) if isinstance(x, Interval) else arranged(x) for x in (values, weights)
    )
    return values, weights


def _running_of(terms: Terms) -> str:
    """A zone's count is the sum of its pixels' shares."""
    return "sum" if terms.statistic.running == "count" else terms.statistic.running


def _steps_of(terms: Terms, group: int) -> Array:
    if terms.grouped is not None:
        return np.flatnonzero(terms.group_of == group)
    return np.arange(terms.source.frame.shape[terms.over[0]] if len(terms.over) > 2 else 1)


def at(terms: Terms, outlines: Outlines, reference: Reference, indices: Indices) -> Any:
    """Any entries of the result, as values or as bounds. It reads what is not held."""
    zones, *others = indices.one_by_one().positions
    groups = 0 * zones if terms.grouped is None else others.pop(0)
    ends = np.full((3, len(zones)), np.nan)
    for zone, group in set(zip(zones.tolist(), groups.tolist(), strict=True)):
        is_here = (zones == zone) & (groups == group)
        kept = Indices(tuple(along[is_here] for along in others), (-1,) * len(others), 1)
        parts = _parts_of(terms, outlines, reference, zone, group, kept)
        bounds = as_interval(_summarised(terms, parts, kept.shape, reference.gives_bounds))
        ends[:, is_here] = np.broadcast_arrays(bounds.low, bounds.high, bounds.maybe_nan)
    low, high, maybe_nan = ends.reshape(3, *indices.shape)
    return Interval(low, high, maybe_nan > 0) if reference.gives_bounds else low


def _parts_of(
    terms: Terms, outlines: Outlines, reference: Reference, zone: int, group: int, kept: Indices
) -> Iterator[tuple[Any, Any]]:
    top, left, bottom, right = outlines.boxes[zone].tolist()
    shape, steps = (bottom - top, right - left), _steps_of(terms, group)
    for rows, columns in windows(shape, grow((1, 1), shape, (0, 1), 8 * _STRIP // kept.shape[0])):
        box = top + rows.start, left + columns.start, top + rows.stop, left + columns.stop
        pixels = _pixels_of(outlines, zone, *box).with_areas(terms)
        length = max(1, 8 * _STRIP // max(1, len(pixels.rows) * kept.shape[0]))
        for start in range(0, len(steps), length) if len(pixels.rows) else ():
            yield _terms_of(terms, reference, steps[start : start + length], pixels, kept)


def _summarised(
    terms: Terms, parts: Iterator[tuple[Any, Any]], shape: tuple[int, ...], as_bounds: bool
) -> Any:
    if terms.statistic.running:
        total = (running.RunningBounds if as_bounds else running.Running)(_running_of(terms), shape)
        for values, weights in parts:
            total.include(values, weights)
        return total.result(terms.min_count)
    nothing = np.full((1, *shape), np.nan)
    bounds = list(map(as_interval, [nothing, *(values for values, _ in parts)]))
    ends = zip(*(np.broadcast_arrays(x.low, x.high, x.maybe_nan) for x in bounds), strict=True)
    low, high, maybe_nan = (np.concatenate(end).T for end in ends)
    options = terms.statistic.percent, terms.min_count
    if as_bounds:
        return running.percentile_bounds(Interval(low, high, maybe_nan), *options)
    return running.percentile(low, *options)


class _Share(NamedTuple):
    """What one portion has for some zones and one group."""

    zones: Array
    group: int
    window: Window
    values: Array
    weights: Array


class CheckedZones(Fold[Portion, Reference]):
    """The statistic of the zones that will be checked.

    It knows their areas, so a window that the kernel's side leaves out or takes twice shows.
    """

    def __init__(
        self, terms: Terms, outlines: Outlines, picks: Region, places: Sequence[Array]
    ) -> None:
        positions = [as_positions(pick)[at] for pick, at in zip(picks, places, strict=True)]
        first_kept = len(picks) - len(terms.kept)
        self._terms, self._outlines, self._zones = terms, outlines, positions[0]
        self._groups = positions[1].tolist() if first_kept > 1 else [0]
        self._places, self._positions = places[first_kept:], positions[first_kept:]
        shape = len(self._zones), *map(len, self._places)
        self._seen = np.zeros(len(self._zones))
        self._batches = functools.lru_cache(4)(
            functools.partial(_batches, terms, outlines, self._zones)
        )
        self._results: dict[int, running.Running | Series] = {}
        for group in self._groups:
            if terms.statistic.running:
                self._results[group] = running.Running(_running_of(terms), shape)
            else:
                percent, least = terms.statistic.percent, terms.min_count
                summarise = functools.partial(running.percentile, percent=percent, min_count=least)
                self._results[group] = Series(shape, float, summarise, is_in_order=False)

    def add(self, piece: Portion, side: Reference) -> list[tuple[_Share, Array]]:
        terms, picks = self._terms, piece.parts[0].picks
        pairs = zip(self._places, (piece.window[dim] for dim in terms.kept), strict=True)
        window = tuple(slice(*np.searchsorted(at, (span.start, span.stop))) for at, span in pairs)
        along = tuple(at[span] for at, span in zip(self._positions, window, strict=True))
        kept = Indices(along, tuple(range(-len(along), 0)), len(along))
        steps = as_positions(picks[terms.over[0]] if len(terms.over) > 2 else range(1))
        groups = 0 * steps if terms.grouped is None else terms.group_of[steps]
        shares = []
        for group in self._results.keys() & set(groups.tolist()) if math.prod(kept.shape) else ():
            taken = steps[groups == group]
            for zones, pixels in self._batches(*(picks[dim] for dim in terms.over[-2:])):
                share = _Share(zones, group, window, *_terms_of(terms, side, taken, pixels, kept))
                shares.append(
                    (share, pixels.shares.sum(axis=0) * len(taken) * math.prod(kept.shape))
                )
        return shares

    def merge(self, piece: Portion, share: list[tuple[_Share, Array]]) -> None:
        for (zones, group, window, values, weights), seen in share:
            self._seen[zones] += seen
            if isinstance(result := self._results[group], running.Running):
                result.include(values, weights, (zones, *window))
                continue
            for zone, series in zip(zones, np.moveaxis(values, 1, 0), strict=True):
                result.add(Piece(zone, window, series.reshape(len(series), -1).T))

    def finish(self) -> Array | None:
        terms, areas = self._terms, np.array([self._area_of(zone) for zone in self._zones])
        layers = sum(len(_steps_of(terms, group)) for group in self._results)
        seen = self._seen / (layers * math.prod(map(len, self._places)))
        if (abs(seen - areas) > 1e-4 * np.minimum(areas, 1) + 1e-8 * areas + 1e-12).any():
            return None
        maps = {
            group: x.finish() if isinstance(x, Series) else x.result(terms.min_count)
            for group, x in self._results.items()
        }
        return maps[0] if terms.grouped is None else np.stack([maps[k] for k in self._groups], 1)

    def _area_of(self, zone: int) -> float:
        """A zone's area within the raster. At the edge, its box is measured as one large pixel."""
        top, left, bottom, right = self._outlines.boxes[zone]
        if top == bottom:
            return 0.0
        if min(top, left, *np.subtract(self._terms.lengths[-2:], (bottom, right))) > 1:
            return float(self._outlines.areas[zone])
        edges = self._outlines.edges[slice(*self._outlines.spans[zone])] - (left, top, left, top)
        width, height = right - left, bottom - top
        share = shares_of(edges / (width, height, width, height), 1, 1)[0, 0]
        return float(share * (width * height))


def _batches(
    terms: Terms, outlines: Outlines, zones: Array, rows: range, columns: range
) -> list[tuple[Array, _Pixels]]:
    """The zones in a window, in batches: their places in `zones`, and a column of pixels each."""
    corners = rows.start, columns.start, rows.stop, columns.stop
    boxes = outlines.boxes[zones].clip(corners[:2] * 2, corners[2:] * 2)
    near = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    waiting = [(k, _pixels_of(outlines, zones[k], *boxes[k].tolist())) for k in near.tolist()]
    waiting = sorted((x for x in waiting if len(x[1].rows)), key=lambda x: len(x[1].rows))
    batches = []
    while waiting:
        longest = len(waiting[-1][1].rows)
        batch = [waiting.pop() for _ in range(min(len(waiting), max(1, _STRIP // longest)))]
        padded = _Pixels(*(np.full((longest, len(batch)), x) for x in (*corners[:2], 0.0)))
        for number, (_, pixels) in enumerate(batch):
            for table, values in zip(padded[:3], pixels[:3], strict=True):
                table[: len(values), number] = values
        batches.append((np.array([k for k, _ in batch]), padded.with_areas(terms)))
    return batches
