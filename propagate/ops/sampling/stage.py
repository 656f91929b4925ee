"""A raster's values at the points of a table. Only the tiles and dates that they need are read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.positions import Indices
from propagate.engine.program import Loaded, plain
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Loader, Part, Placed, Stage
from propagate.formats.identity import Identity
from propagate.numerics.arrays import Array, DType
from propagate.ops.opening import Resampled, TargetGrid
from propagate.ops.regrid.geometry import NUDGE
from propagate.ops.sampling import exact
from propagate.ops.sampling.places import PointPlaces
from propagate.ops.scattered import Blocks, runs_of, unit_of
from propagate.raster.dates import TimeAxis
from propagate.raster.indexing import Picks, Region, Shape, as_picks, as_positions
from propagate_kernels.device import Device


class _Needs(NamedTuple):
    """The pixels that some points draw on. Each array has a row for each, the nearest first."""

    positions: tuple[Array, ...]
    """Along any dimension of dates that is paired with the points, the rows and the columns."""
    weights: Array
    """0 for a pixel that is not needed."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sampled(Folded, Resampled):
    """Its last dimension is the points.

    If those have times, it has no dimension of dates. Its last then has all the points for the
    first date, all for the second and so on, and a `Matched` picks among those.
    """

    source_dims: tuple[int, ...]
    """The source's dimension for each of its own but the last, and then those that are paired."""
    places: PointPlaces
    dates: TimeAxis | None = None
    """Of the whole operand, if they are paired with the points."""
    steps: Array | None = None
    """For each of those, the source's step, or -1. A last -1 is for the rows that have no date."""
    counted: Mapping[str, int] = field(default_factory=dict)

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source}

    def of_another(self, source: Stage) -> Self:
        """The same sampling of a stage that has its source's frame."""
        key = f"{self.key} of {source.key}"
        return replace(self, source=source, label=source.label, key=key, warnings=())

    @property
    def _form(self) -> Form:
        return "float64" if self.source.backend is None else self.source.precision

    # The kernel's side

    def _needs(self, entries: Picks) -> _Needs:
        places = self.places
        dates, points = np.divmod(as_positions(entries), len(places.rows))
        is_there, along = places.is_inside[points], []
        for axis, position in enumerate((places.rows[points], places.columns[points])):
            position, size = np.nan_to_num(position), places.shape[axis]
            home = np.minimum(np.floor(position + NUDGE), size - 1).clip(0).astype(np.intp)
            neighbour = home + np.where(position > home + 0.5, 1, -1)
            neighbour = neighbour % places.cycle if axis and places.cycle else neighbour
            share = abs(position - home - 0.5) * ((neighbour >= 0) & (neighbour < size))
            sides = [(home, 1 - share), (neighbour, share)] if self.blends else [(home, 1.0)]
            along.append(sides)
        steps = () if self.steps is None else (self.steps[dates],)
        is_there = is_there & (steps[0] >= 0) if steps else is_there
        pixels = [
            (*steps, row, column, down * across * is_there)
            for (row, down), (column, across) in itertools.product(*along)
        ]
        *positions, weights = map(np.array, zip(*pixels, strict=True))
        return _Needs(tuple(positions), weights)

    def portions(self, picks: Region, values: int) -> list[Portion]:
        *stack, entries = picks
        needs, blocks = self._needs(entries), Blocks.of(self.source, self.source_dims, values)
        slots = np.flatnonzero(needs.weights)
        *steps, rows, columns = (along.ravel()[slots] for along in needs.positions)
        layers = steps[0] // blocks.stack[-1] if steps else 0
        runs, portions = list(map(runs_of, stack, blocks.stack)), []
        for at in blocks.windows(rows // blocks.side[0], columns // blocks.side[1], layers):
            dates = [np.unique(along[at], return_inverse=True) for along in steps]
            places = np.array([rows[at], columns[at]])
            plane = blocks.window_around(places.min(1).tolist(), (places.max(1) + 1).tolist())
            paired = (*(as_picks(distinct.tolist()) for distinct, _ in dates), *plane)
            index = (..., *(k for _, k in dates), rows[at] - plane[0][0], columns[at] - plane[1][0])
            for window in itertools.product(*runs):
                wanted = (*(x[span] for x, span in zip(stack, window, strict=True)), *paired)
                part = Part(self.source, self.source_dims, wanted)
                portions.append(Portion([part], window, (slots[at], index)))
        return portions

    def start(self, picks: Region, device: Device) -> Fold[Portion, Loader]:
        return _Gathered(tuple(map(len, picks[:-1])), self._needs(picks[-1]).weights, self._form)

    def load(self, loader: Loader, placed: Placed, form: Form) -> Any:
        if form != "integer":
            return super().load(loader, placed, form)
        values = loader.stored_or_folded(
            placed, "float64"
        ).value.codes  # the formula gets any NaN apart
        return Loaded(plain(np.nan_to_num(values).astype(self.integer_dtype), form))

    # The reference's side

    @cached_property
    def _sampling(self) -> exact.Sampling:
        return exact.Sampling(
            self.source, self.source_dims, self.places, self.steps, self.blends, self._form
        )

    def start_exact(self, picks: Region, places: Sequence[Array]) -> Fold[Portion, Reference]:
        return exact.CheckedPoints(self._sampling, picks, places)

    def unfolded_in_float64(self, reference: Reference, indices: Indices) -> Evaluated:
        return Evaluated(exact.at(self._sampling, reference, indices))

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        if form == "integer":
            values = super().in_float64(Reference(reference.held), indices, "float64").value
            codes = np.nan_to_num(np.asarray(values)).astype(self.integer_dtype)
            return Evaluated(reference.integers(codes))  # type: ignore[arg-type]
        value = super().in_float64(reference, indices, form).value
        return Evaluated(value if form == "float64" else reference.round_result(value))

    def describe(self) -> str:
        return f"{self.source.describe()}; at the points ({self.resampling.method})"

    def for_tasks(self) -> Self:
        target = TargetGrid(self.resampling.target.grid)
        return replace(super().for_tasks(), resampling=self.resampling._replace(target=target))

    @property
    def tile_shape(self) -> Shape:
        unit = unit_of(self.source)
        stack = self.source_dims[: len(self.frame.dims) - 1]
        return *(unit[dim] for dim in stack), len(self.places.rows)

    @property
    def values_per_pixel(self) -> int:
        return 8 if self.blends else 2

    @property
    def is_computed(self) -> bool:
        return True

    @property
    def integer_dtype(self) -> DType | None:
        return None if self.blends else self.source.integer_dtype

    @property
    def report_rows(self) -> Mapping[str, str]:
        points = self.resampling.target.points
        return {} if points is None else {"at": str(points)}

    @property
    def input_counts(self) -> Mapping[str, int]:
        return self.counted

    def identities(self) -> list[Identity]:
        points = self.resampling.target.points
        return [points.features.identity] if points and points.features.identity else []


class _Gathered(Fold[Portion, Loader]):
    """Each portion fills in pixels of its own, so there is nothing to merge."""

    def __init__(self, stack: Shape, weights: Array, form: Form) -> None:
        self._weights, self._form = weights, form
        self._pixels = np.full((*stack, weights.size), np.nan)

    def add(self, piece: Portion, side: Loader) -> None:
        (part,), (slots, index) = piece.parts, piece.detail
        self._pixels[(*piece.window, slots)], cases = side.picked(part, self._form, index)
        is_home = slots < self._weights.shape[1]
        side.tally({case: int(holds[..., is_home].sum()) for case, holds in cases.items()})

    def merge(self, piece: Portion, share: None) -> None:
        pass

    def finish(self) -> Array:
        """Where a neighbour has no value, the others make up for it."""
        pixels = self._pixels.reshape(*self._pixels.shape[:-1], *self._weights.shape)
        home, *neighbours = np.moveaxis(pixels, -2, 0)
        change, total = np.zeros(()), self._weights[0]
        for value, weight in zip(neighbours, self._weights[1:], strict=True):
            change = change + np.where(np.isnan(value), 0, (value - home) * weight)
            total = total + ~np.isnan(value) * weight
        return np.asarray(np.where(np.isinf(home), home, home + change / total))
