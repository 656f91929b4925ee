"""A fit for each pixel, or with no dimension to fit over, for each value."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from propagate.engine.folds import Portion
from propagate.engine.reference import Reference
from propagate.engine.stage import Loader
from propagate.numerics.arrays import Array
from propagate.ops.fit import exact
from propagate.ops.fit.stage import Fitted
from propagate.ops.scattered import runs_of, unit_of, within_memory
from propagate.raster.indexing import Region, Shape, Window, grow
from propagate_kernels.device import Device
from propagate_kernels.fitting.search import fit_each
from propagate_kernels.fitting.step import Rules

_BATCHES_AT_ONCE_ON_A_GPU = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedEach(Fitted):
    """After the quantities, it has the source's dimensions that are not fitted over."""

    @property
    def rules(self) -> Rules:
        return Rules(
            self.bounds,
            self.first_start,
            self.loss,
            int(bool(self.over)),
            tolerance=0.01,
            most_turns=200,
        )

    def is_blank(self, first: int | None = None) -> bool:
        """A single value says nothing of its own error."""
        return not self.over and first == 1

    def portions(self, picks: Region, values: int) -> list[Portion]:
        """Whole series, of whole tiles unless that would take too much memory."""
        series, shape = self.series, self.frame.shape[1:]
        of_series = (x for x in series.data if any(k.axis for k in x.placement.dims))
        depth = series.length * max(1, sum(x.stage.values_per_pixel for x in of_series))
        unit = within_memory(list(map(min, self.tile_shape[1:], shape)), 2 * depth) if shape else ()
        sides = grow(unit, shape, (), 4 * values // depth)
        portions = []
        for window in itertools.product(*map(runs_of, picks[1:], sides)):
            pixels = tuple(entries[span] for entries, span in zip(picks[1:], window, strict=True))
            portions.append(Portion(series.parts(pixels), window))
        return portions

    def solved(self, loader: Loader, device: Device, pixels: Region) -> Array:
        shape, scale = tuple(map(len, pixels)), 1
        if device.name == "cuda":
            scale = _BATCHES_AT_ONCE_ON_A_GPU
        places = np.arange(math.prod(shape)).reshape(shape)

        def batch(window: Window, some: Region) -> tuple[list[Array], Array]:
            data = self.series.decoded(loader, some)
            self.count_left_out(loader, data)
            return data, np.ravel(places[window])

        batches = itertools.starmap(batch, self.series.batches(pixels, scale))
        return fit_each(device, self.problem, batches, places.size).reshape(-1, *shape)

    def judged(self, reference: Reference, pixels: Region, claimed: Array) -> Array:
        values, start = claimed.copy(), self.first_start
        for window, batch in self.series.batches(pixels, 1 / 8):  # NumPy has many temporaries
            part = values[(slice(None), *window)]
            flat, data = part.reshape(len(part), -1), self.series.exact(reference, batch)
            sums = exact.equations(self.function, self.loss, data, self.where_judged(flat), start)
            judged = exact.judged(flat, sums, self.bounds, self.rules.spare, self.rounding)
            part[...] = judged.reshape(part.shape)
        return values

    @property
    def tile_shape(self) -> Shape:
        unit = unit_of(self.source)
        return self.frame.shape[0], *(unit[dim] for dim in self.series.kept)

    @property
    def values_per_pixel(self) -> int:
        return 8
