"""All that happens to one chunk: read, compute, verify, summarise and encode.

Every way to compute a result runs this task: a save, a check, a lazy array and a plain call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from propagate.choices import VerifyMode
from propagate.conventions import screening
from propagate.engine import kernel
from propagate.engine.chunks import launch_shape
from propagate.engine.compare import compare, positions_to_check
from propagate.engine.gpus import using_gpu
from propagate.engine.plan import Computed, Plan, Tallies
from propagate.engine.reading import Held, kernel_blocks, read_ahead, read_chunk
from propagate.engine.reference import compute_in_float64
from propagate.engine.reporting import Summary
from propagate.formats.handles import many_reads
from propagate.numerics.arrays import Array, ArrayChunks, on_host
from propagate.numerics.encoding import INFINITE, Packing
from propagate.raster.indexing import Shape, Window, extent, shifted, window_count, windows
from propagate_kernels.cpu.compiler import with_subnormals
from propagate_kernels.cuda.current import CallersGpu
from propagate_kernels.device import is_on_gpu
from propagate_kernels.evaluation import noting_fallbacks, uses_gpu

Payload = Any
"""Whatever an encoder makes for its own writer."""
Encoder = Callable[[Array, Window], Payload]
"""Turns a part of a result into what its writer stores."""


class Delivery(NamedTuple):
    """The form in which one result leaves the task."""

    packing: Packing | None = None
    encoder: Encoder | None = None
    """With none, the result is only summarised and checked."""


class ChunkResult(NamedTuple):
    """What a task hands back. Each list has an entry for each of the plan's results."""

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
    threads: int = 1
    """For work within one chunk, where there are fewer chunks than threads."""
    gpu: CallersGpu | None = None

    def __call__(self, window: Window, arrays: ArrayChunks) -> ChunkResult:
        results = self.plan.results
        found = ChunkResult([Summary() for _ in results], [[] for _ in results])
        reads_files = self.plan.unfused or any(read.field.source for read in self.plan.reads)
        with (
            many_reads() if reads_files else nullcontext(),
            using_gpu(self.gpu, arrays.values()),
            with_subnormals(),  # the reference would take them for 0 too
            noting_fallbacks() as fallbacks,
        ):
            own = read_chunk(self.plan, window, arrays)
            self._screen(found, own)
            chunk = _Chunk(window, own, own + read_ahead(self.plan, window))
            whole = tuple(slice(0, length) for length in extent(window))
            for part in [whole] if self.part is None else windows(extent(window), self.part):
                self._add_part(found, chunk, part)
        for summary in found.summaries:
            summary.fallbacks |= fallbacks
        return found

    def _screen(self, found: ChunkResult, own: list[Held]) -> None:
        if self.plan.backend != "reference":  # which screens all that it decodes
            tallies = Tallies()
            for read, held in zip(self.plan.reads, own, strict=True):
                tallies.screen(read.key, read.field, held.block, held.picks)
            for summary in found.summaries:
                screening.merge(summary.findings, tallies.findings)

    def _add_part(self, found: ChunkResult, chunk: _Chunk, part: Window) -> None:
        window = shifted(part, chunk.window)
        surroundings = kernel.Surroundings(
            list(chunk.held), Tallies(), self.threads, self._checked(window)
        )
        computed = self._compute(chunk, part, surroundings)
        for index, result in enumerate(self.plan.results):
            array, summary = computed.arrays[index], found.summaries[index]
            packing, encoder = self.deliveries[index]
            summary.backends.add(computed.backend)
            summary.counts.update(computed.counts[index])
            screening.merge(summary.findings, surroundings.tallies.findings)
            if self.read_saved is None:
                summary.counts.update(surroundings.tallies.by_name(self.plan.cases[index]))
            if self.for_report:
                array = on_host(array)
                summary.add_values(array, packing)
                summary.valid -= computed.counts[index].get(INFINITE, 0)  # packed, they look valid
            if self.verify != "off":
                sampled = self.verify == "sample"
                summary.comparison.add(
                    compare(self.plan, result, surroundings.held, window, array, packing, sampled)
                )
            if encoder is not None:
                found.payloads[index].append(encoder(array, window))

    def _checked(self, window: Window) -> list[Array] | None:
        """The positions that the reference will want of unfused stages. None if it wants none."""
        if not self.plan.unfused or (self.verify == "off" and self.plan.backend != "reference"):
            return None
        return positions_to_check(window, sampled=self.verify == "sample")

    def _compute(self, chunk: _Chunk, part: Window, surroundings: kernel.Surroundings) -> Computed:
        """A part's results: from one launch, from several, or from the saved file."""
        shape = extent(part)
        if self.read_saved is not None:
            kernel.anticipate(self.plan, shifted(part, chunk.window), surroundings)
            return Computed([self.read_saved(shifted(part, chunk.window))], [{}], "stored")
        size = self.launch or self._launch_shape_on_gpu(chunk)
        if size is None or window_count(shape, size) <= 1:
            return self._launch(chunk, part, surroundings)

        arrays: list[Array] = []
        counts: list[Counter[str]] = [Counter() for _ in self.plan.results]
        for launch in windows(shape, size):
            launched = self._launch(chunk, shifted(launch, part), surroundings)
            arrays = arrays or [np.empty(shape, array.dtype) for array in launched.arrays]
            for index, array in enumerate(arrays):
                array[launch] = on_host(launched.arrays[index])
                counts[index].update(launched.counts[index])
        return Computed(arrays, [dict(found) for found in counts], launched.backend)

    def _launch_shape_on_gpu(self, chunk: _Chunk) -> Shape | None:
        """Arrays of any size on the host go through a GPU a part at a time."""
        is_resident = any(is_on_gpu(one.block.codes) for one in chunk.own)
        return launch_shape(self.plan) if not is_resident and uses_gpu(self.plan.backend) else None

    def _launch(self, chunk: _Chunk, part: Window, surroundings: kernel.Surroundings) -> Computed:
        window, packings = shifted(part, chunk.window), [one.packing for one in self.deliveries]
        if self.plan.backend == "reference":
            kernel.anticipate(self.plan, window, surroundings)
            return compute_in_float64(
                self.plan, surroundings.held, window, packings, surroundings.tallies
            )
        blocks = kernel_blocks(self.plan, chunk.own, part)
        return kernel.compute(self.plan, blocks, window, packings, surroundings)


class _Chunk(NamedTuple):
    """A chunk's window, and the codes that were read for it."""

    window: Window
    own: list[Held]
    """One for each of the plan's reads."""
    held: list[Held]
    """Those, and what was read ahead."""
