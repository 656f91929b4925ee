"""The reference's side of a reduction: which values it takes, for which pixels."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.positions import Indices
from propagate.engine.reference import Form, Reference
from propagate.engine.stage import Stage
from propagate.numerics.arrays import Array
from propagate.numerics.interval import Interval, as_interval
from propagate.ops.reduce import running
from propagate.ops.reduce.series import Piece, Series
from propagate.ops.reduce.terms import Terms
from propagate.raster.indexing import Region, Window, as_positions, ceil_div, grow, windows

_STRIP = 2**17
"""Values of the source that are computed at a time."""


def _entries_of(terms: Terms, group: int) -> list[Array]:
    """The entries that go into a group, along each reduced dimension."""
    shape = terms.source.frame.shape
    return [
        np.flatnonzero(terms.group_of == group) if dim == terms.grouped else np.arange(shape[dim])
        for dim in terms.over
    ]


def _terms_at(
    terms: Terms, reference: Reference, entries: Sequence[Array], pixels: Indices
) -> tuple[Any, Any]:
    """The source's values and any weights, with the reduced dimensions on new first axes."""
    ndim, dims = len(entries) + pixels.ndim, (*terms.over, *terms.kept)
    positions, axes = (*entries, *pixels.positions), (*range(-ndim, -pixels.ndim), *pixels.axes)
    order = np.argsort(dims).tolist()
    at = Indices(tuple(positions[k] for k in order), tuple(axes[k] for k in order), ndim)
    return terms_at(terms, reference, at)


def terms_at(terms: Terms, reference: Reference, at: Indices) -> tuple[Any, Any]:
    """The source's values and any weights, at some of its indices."""

    def evaluated(stage: Stage, indices: Indices, form: Form) -> Any:
        value, cases = reference.afresh().evaluate(stage, indices, form)
        if reference.is_backend:
            holds = {key: np.broadcast_to(np.asarray(x), indices.shape) for key, x in cases.items()}
            reference.tally({key: int(pixels.sum()) for key, pixels in holds.items()})
        return value

    values, weights = evaluated(terms.source, at, terms.form), None
    if terms.weights is not None:
        weights = evaluated(terms.weights, at.of_input(terms.weights_dims), "float64")
    for dims, sizes in terms.sizes:
        factor = sizes.at(*map(at.along, dims))
        weights = factor if weights is None else weights * factor
    return _spread(values, at.shape), None if weights is None else _spread(weights, at.shape)


def _spread(value: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(value, Interval):
        return value.map(lambda array: np.broadcast_to(array, shape))
    return np.broadcast_to(np.asarray(value), shape)


def at(terms: Terms, reference: Reference, indices: Indices) -> Any:
    """Any pixels of the result, as values or as bounds. It reads what is not held."""
    pixels, group_at = indices, np.zeros((), np.intp)
    if terms.grouped is not None:
        pixels = indices._replace(positions=indices.positions[1:], axes=indices.axes[1:])
        group_at = indices.along(0)
    of_group = _total_at if terms.statistic.running else _percentile_at
    values: Any = np.full(indices.shape, np.nan)
    for group in np.unique(group_at).tolist():
        result = of_group(terms, reference, _entries_of(terms, group), pixels)
        values = _where(group_at == group, result, values)
    return values


def _total_at(terms: Terms, reference: Reference, entries: list[Array], pixels: Indices) -> Any:
    steps, *inner = entries
    shape = (*map(len, inner), *pixels.shape)
    kind = running.RunningBounds if reference.gives_bounds else running.Running
    total = kind(terms.statistic.running, shape, len(inner))
    for run in np.array_split(steps, ceil_div(len(steps) * max(1, math.prod(shape)), 4 * _STRIP)):
        if run.size:
            total.include(*_terms_at(terms, reference, [run, *inner], pixels))
    return total.result(terms.min_count)


def _percentile_at(
    terms: Terms, reference: Reference, entries: list[Array], pixels: Indices
) -> Any:
    length, flat = math.prod(map(len, entries)), pixels.one_by_one()
    count, ends = math.prod(pixels.shape), np.full((3, math.prod(pixels.shape)), np.nan)
    options = terms.statistic.percent, terms.min_count
    for start in range(0, count, step := max(1, 16 * _STRIP // length)):
        span = slice(start, start + step)
        batch = flat._replace(positions=tuple(along[span] for along in flat.positions))
        values, _ = _terms_at(terms, reference, entries, batch)
        if reference.gives_bounds:
            rows = as_interval(values).map(lambda array: array.reshape(length, -1).T)
            bounds = running.percentile_bounds(rows, *options)
            ends[:, span] = bounds.low, bounds.high, bounds.maybe_nan
        else:
            ends[0, span] = running.percentile(values.reshape(length, -1).T, *options)
    low, high, maybe_nan = (end.reshape(pixels.shape) for end in ends)
    return Interval(low, high, maybe_nan > 0) if reference.gives_bounds else low


def _where(is_here: Array, new: Array | Interval, old: Array | Interval) -> Array | Interval:
    """As `np.where`, for values or for bounds."""
    if not isinstance(new, Interval):
        return np.where(is_here, new, np.asarray(old))
    old = old if isinstance(old, Interval) else Interval(old, old)
    low, high = np.where(is_here, new.low, old.low), np.where(is_here, new.high, old.high)
    return Interval(low, high, np.where(is_here, new.maybe_nan, old.maybe_nan))


class _Share(NamedTuple):
    """What one portion has for one group. Its axes are the reduced ones, and then the others."""

    group: int
    window: Window
    """Where it lies among all the values that the group takes."""
    values: Array
    weights: Array | None


class _Checked(Fold[Portion, Reference]):
    """The reference's statistics at the pixels that will be checked.

    It keeps its own account of the values that it still needs, so a block that the kernel's side
    takes twice, or never, shows.
    """

    def __init__(self, terms: Terms, picks: Region, places: Sequence[Array]) -> None:
        positions = [as_positions(pick)[at] for pick, at in zip(picks, places, strict=True)]
        first_kept = len(picks) - len(terms.kept)
        self.terms, self._places = terms, places[first_kept:]
        self.groups = positions[0].tolist() if first_kept else [0]
        self._positions = positions[first_kept:]
        self.shape = tuple(map(len, self._places))
        self.entries = {group: _entries_of(terms, group) for group in self.groups}
        self._taken: set[str] = set()
        self._sizes: Counter[int] = Counter()

    def add(self, piece: Portion, side: Reference) -> list[_Share]:
        terms, picks = self.terms, piece.parts[0].picks
        pairs = zip(self._places, (piece.window[dim] for dim in terms.kept), strict=True)
        pixels = [slice(*np.searchsorted(at, (span.start, span.stop))) for at, span in pairs]
        ends = [(picks[dim][0], picks[dim][-1] + 1) for dim in terms.over]
        dim = terms.grouped
        groups = [0] if dim is None else terms.group_of[as_positions(picks[dim])]
        shares: list[_Share] = []
        for group in self.entries.keys() & set(groups):
            spans = [slice(*at) for at in map(np.searchsorted, self.entries[group], ends)]
            shares += self._shares(side, group, (*spans, *pixels))
        return shares

    def _shares(self, reference: Reference, group: int, window: Window) -> Iterator[_Share]:
        wanted, count = (*self.entries[group], *self._positions), len(self.terms.over)
        positions = [along[span] for along, span in zip(wanted, window, strict=True)]
        shape, axes = tuple(map(len, positions)), tuple(range(-len(self.shape), 0))
        if not math.prod(shape):
            return
        values, weights = np.empty(shape), np.empty(shape) if self.terms.is_weighted else None
        for strip in windows(shape, grow((1,) * len(shape), shape, (), _STRIP)):
            in_strip = [along[span] for along, span in zip(positions, strip, strict=True)]
            pixels = Indices(tuple(in_strip[count:]), axes, len(axes))
            values[strip], factors = _terms_at(self.terms, reference, in_strip[:count], pixels)
            if weights is not None:
                weights[strip] = factors
        yield _Share(group, window, values, weights)

    def merge(self, piece: Portion, share: list[_Share]) -> None:
        for of_a_group in share:
            if (place := str(of_a_group[:2])) not in self._taken:
                self._taken.add(place)
                self._sizes[of_a_group.group] += of_a_group.values.size
                self.take(of_a_group)

    def finish(self) -> Array | None:
        for group, entries in self.entries.items():
            if self._sizes[group] != math.prod((*map(len, entries), *self.shape)):
                return None
        results = self.results()
        maps = np.array([results[group] for group in self.groups])
        return maps if self.terms.grouped is not None else np.asarray(maps[0])

    @abstractmethod
    def take(self, share: _Share) -> None: ...

    @abstractmethod
    def results(self) -> dict[int, Array]: ...


class CheckedTotals(_Checked):
    def __init__(self, terms: Terms, picks: Region, places: Sequence[Array]) -> None:
        super().__init__(terms, picks, places)
        statistic = terms.statistic.running
        self._running = {
            group: running.Running(statistic, (*map(len, inner), *self.shape), len(inner))
            for group, (_, *inner) in self.entries.items()
        }

    def take(self, share: _Share) -> None:
        self._running[share.group].include(share.values, share.weights, (*share.window[1:], ...))

    def results(self) -> dict[int, Array]:
        return {group: total.result(self.terms.min_count) for group, total in self._running.items()}


class CheckedRanks(_Checked):
    def __init__(self, terms: Terms, picks: Region, places: Sequence[Array]) -> None:
        super().__init__(terms, picks, places)
        self._place_of = {group: place for place, group in enumerate(self.entries)}
        percent = terms.statistic.percent
        summarise = partial(running.percentile, percent=percent, min_count=terms.min_count)
        self._series = Series((len(self.entries), *self.shape), float, summarise)

    def take(self, share: _Share) -> None:
        count = len(self.terms.over)
        rows = share.values.reshape(math.prod(share.values.shape[:count]), -1).T
        self._series.add(Piece(self._place_of[share.group], share.window[count:], rows))

    def results(self) -> dict[int, Array]:
        return dict(zip(self.entries, self._series.finish(), strict=True))
