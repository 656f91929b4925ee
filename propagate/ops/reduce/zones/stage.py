"""A statistic within each of some polygons. Only the tiles under them are read, each once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from propagate.engine.folds import Fold, Portion
from propagate.engine.positions import Indices
from propagate.engine.reference import Evaluated, Reference
from propagate.engine.stage import Loader, RecipeWriter
from propagate.formats.identity import Identity
from propagate.formats.zones import Zones
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.ops.reduce.stage import Reduced
from propagate.ops.reduce.zones import exact, folds
from propagate.ops.reduce.zones.outlines import Outlines
from propagate.ops.reduce.zones.pieces import pieces_of
from propagate.ops.scattered import Blocks, runs_of
from propagate.raster.indexing import Region, Shape, as_positions
from propagate_kernels.device import Device

_PIXELS_TO_A_VALUE = 128
"""So that a chunk takes about 2²⁸ pixels, and a cluster's workers can share a long series."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Zonal(Reduced):
    """Its first dimension is the zones. Its terms are over any steps, and then the map."""

    outlines: Outlines
    zones: Zones | None
    """As the user gave them. None within a task."""

    def portions(self, picks: Region, values: int) -> list[Portion]:
        """Cut the work into windows of the map, each with a few steps at a time.

        Two windows take turns, so that no thread waits for another to find a window's coverage.
        """
        terms, wanted = self._terms, self._terms.wanted(picks[1:])
        *stack, down, across = order = (*terms.kept, *terms.over)
        blocks = Blocks.of(self.source, order, values)
        owners, zone_windows = pieces_of(self.outlines, as_positions(picks[0]), blocks)
        runs = (runs_of(wanted[dim], n) for dim, n in zip(stack, blocks.stack, strict=True))
        layers, portions = list(itertools.product(*runs)), []
        pairs = (zone_windows[start : start + 2] for start in range(0, len(zone_windows), 2))
        turns = (turn for pair in pairs for turn in itertools.product(layers, pair))
        for spans, zone_window in turns:
            wanted[down], wanted[across] = zone_window.window
            in_order = (*spans, slice(None), slice(None))
            window = tuple(in_order[order.index(dim)] for dim in range(len(order)))
            detail = folds.ZonePortion(zone_window, owners, spans is layers[-1])
            portions.append(Portion(terms.parts(wanted, window), window, detail))
        return portions

    def start(self, picks: Region, device: Device) -> Fold[Portion, Loader]:
        kind = folds.ZoneTotals if self._terms.statistic.running else folds.ZoneRanks
        return kind(self._terms, picks)

    def start_exact(self, picks: Region, places: Sequence[Array]) -> Fold[Portion, Reference]:
        return exact.CheckedZones(self._terms, self.outlines, picks, places)

    def unfolded_in_float64(self, reference: Reference, indices: Indices) -> Evaluated:
        value = exact.at(self._terms, self.outlines, reference, indices)
        return Evaluated(reference.round_result(value, self.precision))

    @property
    def tile_shape(self) -> Shape:
        return len(self.outlines.areas), *super().tile_shape

    @property
    def values_per_pixel(self) -> int:
        return max(8, int(self.input_pixels) // _PIXELS_TO_A_VALUE)

    @property
    def own_steps(self) -> float:
        return 0  # the sums are taken on the CPU in any case

    @property
    def input_pixels(self) -> float:
        pixels = min(float(self.outlines.areas.mean()), math.prod(self._terms.lengths[-2:]))
        return pixels * math.prod(self._terms.lengths[:-2])

    def node(self, recipe: RecipeWriter) -> Node:
        assert self.zones is not None
        node, zones = super().node(recipe), recipe.features("zones", self.zones.features)
        return replace(node, inputs={**node.inputs, "zones": zones})

    def for_tasks(self) -> Self:
        return replace(super().for_tasks(), zones=None)

    @property
    def report_rows(self) -> Mapping[str, str]:
        return {"zones": str(self.zones), **super().report_rows}

    def identities(self) -> list[Identity]:
        identity = self.zones and self.zones.features.identity
        return [identity] if identity else []
