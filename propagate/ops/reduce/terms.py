"""Which values go into each pixel of a reduction, and with what weights. Both sides start here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from propagate.engine.reference import Form
from propagate.engine.stage import Part, Stage
from propagate.numerics.arrays import Array
from propagate.ops.reduce.statistics import Statistic
from propagate.parameters import Precision
from propagate.raster.cells import Sizes
from propagate.raster.indexing import Picks, Region, Window, as_picks, as_positions, ceil_div


@dataclass(frozen=True, eq=False, repr=False)
class Terms:
    """Dimensions are given by their numbers in the source."""

    source: Stage
    statistic: Statistic
    min_count: int
    over: tuple[int, ...]
    """The reduced dimensions. Values are added along the first, and then merged along the rest."""
    grouped: int | None
    """The reduced dimension whose steps are grouped, if any is."""
    group_of: Array
    """The group of each of its steps."""
    sizes: tuple[tuple[tuple[int, ...], Sizes], ...] = ()
    """Factors of the weights, each with its dimensions."""
    weights: Stage | None = None
    """The weights that the user gave."""
    weights_dims: tuple[int, ...] = ()
    """The source's dimension for each of theirs."""
    precision: Precision = "float32"
    """The result's precision."""

    @cached_property
    def kept(self) -> tuple[int, ...]:
        return tuple(dim for dim in range(len(self.source.frame.dims)) if dim not in self.over)

    @cached_property
    def lengths(self) -> list[int]:
        """How many entries of each reduced dimension go into one pixel, on average."""
        groups = int(self.group_of.max(initial=0)) + 1
        shape = self.source.frame.shape
        return [ceil_div(shape[dim], groups if dim == self.grouped else 1) for dim in self.over]

    @property
    def is_weighted(self) -> bool:
        return bool(self.sizes) or self.weights is not None

    @property
    def form(self) -> Form:
        """The type to read the source in. Stored codes are summed in float64 at any precision."""
        is_summed = self.source.backend is None and self.statistic.running
        return "float64" if is_summed else self.source.precision

    @property
    def dtype(self) -> str:
        return np.dtype(self.precision).str[1:]

    def wanted(self, picks: Region) -> list[Picks]:
        """The entries of the source that go into these pixels of the result."""
        wanted: list[Picks] = list(map(range, self.source.frame.shape))
        for dim, entries in zip(self.kept, picks[len(picks) - len(self.kept) :], strict=True):
            wanted[dim] = entries
        if self.grouped is not None:
            steps = np.flatnonzero(np.isin(self.group_of, as_positions(picks[0])))
            wanted[self.grouped] = as_picks(steps.tolist())
        return wanted

    def parts(self, wanted: Sequence[Picks], window: Window) -> list[Part]:
        """What to read for a window of the wanted entries: the source, and any given weights."""
        entries = tuple(
            as_picks(list(wanted[dim][span])) if dim == self.grouped else wanted[dim][span]
            for dim, span in enumerate(window)
        )
        dims = range(len(entries))
        parts = [Part(self.source, tuple(dims), entries)]
        if self.weights is not None:
            axes = [self.weights_dims.index(k) if k in self.weights_dims else None for k in dims]
            picks = [range(1) if axes[k] is None else entries[k] for k in dims]
            parts.append(Part(self.weights, tuple(axes), tuple(picks)))
        return parts

    def most_in_a_series(self) -> int:
        """The most values that go into one pixel of the result."""
        shape = self.source.frame.shape
        steps = 1 if self.grouped is None else int(np.bincount(self.group_of).max())
        return steps * math.prod(shape[dim] for dim in self.over if dim != self.grouped)
