"""The reference's side of sampling at points, with its own positions and weights."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.positions import Indices
from propagate.engine.reference import Form, Reference
from propagate.engine.stage import Stage
from propagate.numerics.arrays import Array
from propagate.numerics.interval import Interval, as_interval
from propagate.ops.regrid.exact.points import SourcePixels
from propagate.ops.regrid.geometry import NUDGE
from propagate.ops.sampling.places import PointPlaces
from propagate.raster.indexing import Region, as_positions

_POSITION_ERROR = 1e-7
"""In pixels. Map coordinates in float64 place a point no better than this."""


class _Corners(NamedTuple):
    """The pixels around some points. Each array has a row for each corner."""

    positions: list[Array]
    """Along the source's dimensions that pair up: any of dates, and the rows and the columns."""
    weights: Array
    is_home: Array
    """Whether it is the pixel that holds the point."""


class Sampling(NamedTuple):
    """The fields of `Sampled` that the reference needs."""

    source: Stage
    source_dims: tuple[int, ...]
    places: PointPlaces
    steps: Array | None
    interpolates: bool
    form: Form

    def corners(self, entries: Array) -> _Corners:
        places, points = self.places, entries % len(self.places.x)
        rows, columns = places.rows[points], places.columns[points]
        if (geometry := places.geometry) is not None:
            pixels = SourcePixels(geometry, lambda _: None, ())
            rows, columns = pixels.position(places.y[points], places.x[points])
            columns = (columns + NUDGE) % geometry.period - NUDGE if geometry.period else columns
        extent = geometry.extent if geometry else places.shape
        steps = [] if self.steps is None else [self.steps[entries // len(places.x)]]
        is_there = np.all([np.ones(len(entries), bool), *(along >= 0 for along in steps)], axis=0)
        along = []
        for axis, (position, size) in enumerate(zip((rows, columns), places.shape, strict=True)):
            is_there &= (position >= -NUDGE) & (position <= extent[axis] + NUDGE)
            position = np.nan_to_num(position).clip(0, size)
            home = np.minimum(position + NUDGE, size - 1).astype(np.intp)
            before = np.floor(position - 0.5).astype(np.intp)
            sides = []
            for pixel in (before, before + 1) if self.interpolates else (home,):
                weight = 1 - abs(position - 0.5 - pixel) * self.interpolates
                turned = pixel % places.cycle if axis and places.cycle else pixel
                sides.append((turned, weight * ((turned >= 0) & (turned < size)), pixel == home))
            along.append(sides)
        corners = [
            (*steps, row, column, down * across * is_there, is_row & is_column)
            for (row, down, is_row), (column, across, is_column) in itertools.product(*along)
        ]
        *positions, weights, is_home = map(np.array, zip(*corners, strict=True))
        return _Corners(positions, weights, is_home)

    def evaluated(self, reference: Reference, at: Indices, is_home: Array) -> Array:
        """The source's low and high bounds, and whether each may be nodata, on a first axis."""
        order = np.argsort(self.source_dims).tolist()
        positions, axes = tuple(at.positions[k] for k in order), tuple(at.axes[k] for k in order)
        in_source = Indices(positions, axes, at.ndim)
        value, cases = reference.afresh().evaluate(self.source, in_source, self.form)
        holds = {key: np.broadcast_to(np.asarray(x), at.shape) for key, x in cases.items()}
        reference.tally({key: int((x & is_home).sum()) for key, x in holds.items()})
        bounds = as_interval(value)
        return np.array(
            [np.broadcast_to(x, at.shape) for x in (bounds.low, bounds.high, bounds.maybe_nan)]
        )


def _weighted(values: Array, corners: _Corners) -> Array:
    """`values` end in the corners and the points. It is nodata where a point's own pixel is."""
    weights = np.where(np.isnan(values), 0, corners.weights)
    means = np.where(weights > 0, values * weights, 0).sum(axis=-2) / weights.sum(axis=-2)
    return np.where((np.isnan(values) & corners.is_home).any(axis=-2), np.nan, means)


def at(sampling: Sampling, reference: Reference, indices: Indices) -> Any:
    """Any of its entries, as values or as bounds. It reads what is not held."""
    *stack, entries = indices.one_by_one().positions
    corners = sampling.corners(entries)
    is_needed, ends = corners.weights > 0, np.full((3, *corners.weights.shape), np.nan)
    if is_needed.any():
        spread = np.broadcast_arrays(*stack, *corners.positions)
        pixels = Indices(tuple(x[is_needed] for x in spread), (-1,) * len(spread), 1)
        ends[:, is_needed] = sampling.evaluated(reference, pixels, corners.is_home[is_needed])
    low, high = (_weighted(end, corners).reshape(indices.shape) for end in ends[:2])
    if not reference.gives_bounds:
        return low
    is_open = ((ends[2] > 0) & ~np.isnan(ends[0])).any(axis=0).reshape(indices.shape)
    sizes = np.fmax.reduce(np.where(np.isinf(ends[0]), 0, abs(ends[0]))).reshape(indices.shape)
    slack = np.where(is_open, np.inf, _POSITION_ERROR * sizes) if sampling.interpolates else 0
    return Interval(low - slack, high + slack, is_open, in_float64=True)


class CheckedPoints(Fold[Portion, Reference]):
    """The values that will be checked. It takes from each portion what it finds there."""

    def __init__(self, sampling: Sampling, picks: Region, places: Sequence[Array]) -> None:
        *self._stack, entries = (as_positions(x)[at] for x, at in zip(picks, places, strict=True))
        self._sampling, self._places = sampling, places[:-1]
        self._corners = corners = sampling.corners(entries)
        slots = np.flatnonzero(corners.weights)
        self._slots = slots[np.argsort(corners.positions[0].ravel()[slots])]
        self._positions = [along.ravel()[self._slots] for along in corners.positions]
        shape = *map(len, self._stack), corners.weights.size
        self._values, self._is_taken = np.full(shape, np.nan), np.zeros(shape, bool)

    def add(self, piece: Portion, side: Reference) -> None:
        paired = piece.parts[0].picks[len(self._stack) :]
        near = np.arange(*np.searchsorted(self._positions[0], (paired[0][0], paired[0][-1] + 1)))
        for along, picks in zip(self._positions[1:], paired[1:], strict=True):
            near = near[(along[near] >= picks[0]) & (along[near] <= picks[-1])]
        pairs = zip(self._places, piece.window, strict=True)
        window = [slice(*np.searchsorted(at, (span.start, span.stop))) for at, span in pairs]
        stack = (along[span] for along, span in zip(self._stack, window, strict=True))
        axes = (*range(-len(window) - 1, -1), *[-1] * len(paired))
        pixels = Indices((*stack, *(x[near] for x in self._positions)), axes, len(window) + 1)
        if all(pixels.shape):
            slots = self._slots[near]
            index: Any = (*window, slots)
            is_home = self._corners.is_home.ravel()[slots]
            self._values[index] = self._sampling.evaluated(side, pixels, is_home)[0]
            self._is_taken[index] = True

    def merge(self, piece: Portion, share: None) -> None:
        pass

    def finish(self) -> Array | None:
        if not self._is_taken[..., self._slots].all():
            return None
        shape = *self._values.shape[:-1], *self._corners.weights.shape
        return _weighted(self._values.reshape(shape), self._corners)
