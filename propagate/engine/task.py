"""All that happens to one chunk: read, compute, verify, summarise and encode.

Every way to compute a result runs this task: a save, a check, a lazy array and a plain call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from propagate.engine import kernel, reference
from propagate.engine.choices import VerifyMode
from propagate.engine.compare import compare
from propagate.engine.plan import ArrayChunks, Computed, Plan
from propagate.engine.summary import Summary
from propagate.raster.array import Array, cut, on_host
from propagate.raster.block import Block, cut_blocks
from propagate.raster.packing import Packing
from propagate.raster.window import Shape, Window, extent, shifted, window_count, windows
from propagate.sources.handles import many_reads

Payload = Any
"""Whatever an encoder makes for its own writer."""
Encoder = Callable[[Array, Window], Payload]
"""Turns a part of a result into what its writer stores."""


class Delivery(NamedTuple):
    """The form in which one product leaves the task."""

    packing: Packing | None = None
    encoder: Encoder | None = None
    """With none, the product is only summarised and checked."""


class ChunkResult(NamedTuple):
    """Each list has an entry for each product."""

    summaries: list[Summary]
    payloads: list[list[Payload]]
    """One for each part of the chunk."""


@dataclass(frozen=True)
class ChunkTask:
    plan: Plan
    deliveries: tuple[Delivery, ...]
    verify: VerifyMode = "off"
    part: Shape | None = None
    """A chunk is computed in parts of this shape, to bound the memory for results."""
    launch: Shape | None = None
    """What one call of the kernel covers. Smaller than a part only if the user asked for that."""
    read_saved: Callable[[Window], Array] | None = None
    """Reads a finished result, which is then checked in place of a new one."""
    for_report: bool = True
    """If not, no statistics are taken, and a result that is on a GPU stays there."""

    def __call__(self, window: Window, arrays: ArrayChunks) -> ChunkResult:
        products = self.plan.products
        result = ChunkResult([Summary() for _ in products], [[] for _ in products])
        reads_files = any(field.source for field in self.plan.fields.values())
        with many_reads() if reads_files else nullcontext():
            blocks = self.plan.read(window, arrays)
            if self.part is None:
                self._add_part(result, blocks, window)
                return result
            for part in windows(extent(window), self.part):
                self._add_part(result, cut_blocks(blocks, part), shifted(part, window))
        return result

    def _add_part(self, result: ChunkResult, blocks: Mapping[str, Block], window: Window) -> None:
        plan, computed = self.plan, self._compute(blocks, window)
        for index, product in enumerate(plan.products):
            array, summary = computed.arrays[index], result.summaries[index]
            packing, encoder = self.deliveries[index]
            summary.backends.add(computed.backend)
            summary.counts.update(computed.counts[index])
            if self.for_report:
                array = on_host(array)
                summary.add_values(array, packing)
            if self.verify != "off":
                sampled = self.verify == "sample"
                found = compare(plan, product, blocks, window, array, packing, sampled)
                summary.comparison.add(found)
            if encoder is not None:
                place = plan.of_result(window)
                result.payloads[index].append(encoder(array.reshape(extent(place)), place))

    def _compute(self, blocks: Mapping[str, Block], window: Window) -> Computed:
        shape = extent(window)
        if self.read_saved is not None:
            saved = self.read_saved(self.plan.of_result(window))
            return Computed([saved.reshape(self.plan.computed_shape(shape))], [{}], "stored")
        if self.launch is None or window_count(shape, self.launch) == 1:
            return self._launch(blocks, shape)

        arrays: list[Array] = []
        counts: list[Counter[str]] = [Counter() for _ in self.plan.products]
        for launch in windows(shape, self.launch):
            launched = self._launch(cut_blocks(blocks, launch), extent(launch))
            if not arrays:
                whole = self.plan.computed_shape(shape)
                arrays = [np.empty(whole, array.dtype) for array in launched.arrays]
            for index, array in enumerate(arrays):
                cut(array, launch)[...] = on_host(launched.arrays[index])
                counts[index].update(launched.counts[index])
        return Computed(arrays, [dict(found) for found in counts], launched.backend)

    def _launch(self, blocks: Mapping[str, Block], shape: Shape) -> Computed:
        backend = reference if self.plan.backend == "reference" else kernel
        packings = [delivery.packing for delivery in self.deliveries]
        computed: Computed = backend.compute(
            self.plan, blocks, self.plan.computed_shape(shape), packings
        )
        return computed
