"""All that happens to one chunk: read, compute, verify, summarise and compress."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.blockwise import compute_block
from propagate.engine.compare import Comparison, compare
from propagate.engine.plan import Computed, Plan
from propagate.raster.array import Array, cut, on_host
from propagate.raster.block import Block
from propagate.raster.packing import Packing
from propagate.raster.window import Shape, Window, extent, shifted, windows
from propagate.sources.handles import many_reads

Encoder = Callable[[Array, Window], Any]
"""Turns part of a result into what its writer stores."""

_CACHED_VALUES = 2**17


@dataclass
class Summary:
    """What is known of one product's pixels so far."""

    valid: int = 0
    low: float = math.inf
    high: float = -math.inf
    counts: Counter[str] = field(default_factory=Counter)
    backends: set[str] = field(default_factory=set)
    comparison: Comparison = field(default_factory=Comparison)

    def add(self, other: Summary) -> None:
        self.valid += other.valid
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.counts.update(other.counts)
        self.backends |= other.backends
        self.comparison.add(other.comparison)

    def add_values(self, values: Array, packing: Packing | None = None) -> None:
        if packing is not None:
            codes = values[values != packing.nodata]
            if codes.size:
                low, high = packing.unpack(np.array([codes.min(), codes.max()])).tolist()
                self.add(Summary(codes.size, low, high))
            return
        flat = values.reshape(-1)
        for start in range(0, flat.size, _CACHED_VALUES):
            self._add_floats(flat[start : start + _CACHED_VALUES])

    def _add_floats(self, values: Array) -> None:
        valid = values.size - int(np.count_nonzero(np.isnan(values)))
        if not valid:
            return
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if np.isinf(low) or np.isinf(high):
            finite = values[np.isfinite(values)]
            low, high = finite.min(initial=math.inf), finite.max(initial=-math.inf)
            self.counts["infinite"] += valid - finite.size
        self.valid += valid
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))


class ChunkResult(NamedTuple):
    """By product."""

    summaries: list[Summary]
    payloads: list[list[Any]]


@dataclass(frozen=True)
class ChunkTask:
    plan: Plan
    verify: str
    packings: tuple[Packing | None, ...]
    encoders: tuple[Encoder | None, ...]
    part: Shape
    """A chunk is worked off in parts of whole tiles, to bound the memory for results."""
    launch: Shape
    """Smaller than a part only if the user asked for that."""
    stored: Callable[[Window], Array] | None = None
    """Reads a finished result, which is then checked in place of a new one."""

    def __call__(self, window: Window, pieces: Mapping[str, Array]) -> ChunkResult:
        plan = self.plan
        result = ChunkResult([Summary() for _ in plan.products], [[] for _ in plan.products])
        with many_reads():
            blocks = plan.read(window, pieces)
            for part in windows(extent(window), self.part):
                own = {name: block[part] for name, block in blocks.items()}
                self._work_off(own, shifted(part, window), result)
        return result

    def _work_off(self, blocks: dict[str, Block], window: Window, result: ChunkResult) -> None:
        plan = self.plan
        computed = self._compute(blocks, window)
        for k, (product, summary) in enumerate(zip(plan.products, result.summaries, strict=True)):
            array, packing = computed.arrays[k], self.packings[k]
            summary.backends.add(computed.backend)
            summary.counts.update(computed.counts[k])
            summary.add_values(array, packing)
            if self.verify != "off":
                sampled = self.verify == "sample"
                summary.comparison.add(
                    compare(plan, product, blocks, window, array, packing, sampled)
                )
            if encoder := self.encoders[k]:
                place = plan.kept(window)
                result.payloads[k].append(encoder(array.reshape(extent(place)), place))

    def _compute(self, blocks: dict[str, Block], window: Window) -> Computed:
        plan, shape = self.plan, extent(window)
        if self.stored is not None:
            array = self.stored(plan.kept(window)).reshape(plan.with_unit_axis(shape))
            return Computed([array], [{}], "stored")
        arrays: list[Array] = []
        counts: list[Counter[str]] = [Counter() for _ in plan.products]
        for launch in windows(shape, self.launch):
            own = {name: block[launch] for name, block in blocks.items()}
            piece = compute_block(plan, own, extent(launch), self.packings)
            if extent(launch) == shape:
                return piece._replace(arrays=[on_host(array) for array in piece.arrays])
            arrays = arrays or [np.empty(plan.with_unit_axis(shape), a.dtype) for a in piece.arrays]
            for k, array in enumerate(arrays):
                cut(array, launch)[...] = on_host(piece.arrays[k])
                counts[k].update(piece.counts[k])
        return Computed(arrays, [dict(found) for found in counts], piece.backend)
