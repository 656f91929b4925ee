"""All that happens to one chunk: read, compute, verify, summarise and encode.

Every way to compute a result runs this task: a save, a check, a lazy array and a plain call.
"""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.chunks import launch_shape
from propagate.engine.compare import compare, compute_in_float64, places_to_check
from propagate.engine.plan import Computed, Plan
from propagate.engine.positions import Held, Tallies
from propagate.engine.program import Program, Workspace, kernel_errors
from propagate.engine.reporting import Summary
from propagate.engine.stage import stages_of
from propagate.formats.handles import many_reads
from propagate.numerics.arrays import Array, ArrayChunks, cut, on_host
from propagate.numerics.encoding import INFINITE, Block, Packing
from propagate.parameters import VerifyMode
from propagate.raster.indexing import (
    Shape,
    Window,
    extent,
    region_of,
    shifted,
    windows,
)
from propagate_kernels.cpu.compiler import with_subnormals
from propagate_kernels.cuda.availability import CallersGpu, callers_gpu, on_gpu
from propagate_kernels.device import is_on_gpu
from propagate_kernels.evaluation import noting_fallbacks, uses_gpu


def gpu_for(plan: Plan | None = None) -> CallersGpu | None:
    """The caller's GPU, once all that is queued there has finished. None if none can be used."""
    arrays = [stage.array for _, stage in stages_of(plan.results)] if plan else []
    arrays = [
        getattr(array, "_meta", array) for array in arrays
    ]  # what a Dask array's blocks are like
    has_operand_there = any(map(is_on_gpu, arrays))
    if plan is not None and plan.backend in ("cpu", "reference") and not has_operand_there:
        return None
    with kernel_errors():
        return callers_gpu(arrays)


@contextmanager
def using_gpu(gpu: CallersGpu | None, arrays: Iterable[object] = ()) -> Iterator[None]:
    """As `on_gpu`, with a failure to get there raised as a `PropagateError`."""
    with ExitStack() as stack:
        with kernel_errors():
            stack.enter_context(on_gpu(gpu, arrays))
        yield


Blocks = Mapping[str, Block]
"""What has been read or folded, by the names of the plan's leaves."""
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


@dataclass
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

    def __post_init__(self) -> None:
        plan = self.plan
        self.program = Program(plan, [delivery.packing for delivery in self.deliveries])
        self._reads_files = bool(plan.unfused) or any(read.field.source for read in plan.reads)
        self._placements = {leaf.name: leaf.placement for leaf in plan.leaves}

    def __call__(
        self, window: Window, arrays: ArrayChunks, into: Sequence[Array] = ()
    ) -> ChunkResult:
        """`into` has an array for each result, if the chunk is one launch on the CPU."""
        plan, tallies = self.plan, Tallies()
        gathered = ChunkResult([Summary() for _ in plan.results], [[] for _ in plan.results])
        with (
            many_reads() if self._reads_files else nullcontext(),
            kernel_errors(),
            on_gpu(self.gpu, arrays.values()),
            with_subnormals(),  # the reference would take them for 0 too
            noting_fallbacks() as fallbacks,
        ):
            held, parts = self._read(window, arrays, tallies)
            while parts:
                part = parts[0][0]
                work = Workspace(list(held) if len(parts) > 1 else held, tallies, self.threads)
                results = self._checked(gathered.summaries, *parts.pop(0), work, into)
                work.held.clear()  # the last codes make room for what is encoded
                for payloads, (_, encoder), result in zip(
                    gathered.payloads, self.deliveries, results, strict=True
                ):
                    if encoder is not None:
                        payloads.append(encoder(result, part))
        for index, summary in enumerate(gathered.summaries):
            summary.fallbacks |= fallbacks
            self.note(summary, index, tallies)
        return gathered

    def note(self, summary: Summary, index: int, tallies: Tallies) -> None:
        """Add what was found among a chunk's inputs to the summary of one of its results."""
        summary.findings = copy.deepcopy(tallies.findings) if index else tallies.findings
        cases = self.plan.cases[index]
        for key in tallies.counts.keys() & cases.keys() if self.read_saved is None else ():
            summary.counts[cases[key].name] += tallies.counts[key]

    def _read(
        self, window: Window, arrays: ArrayChunks, tallies: Tallies
    ) -> tuple[list[Held], list[tuple[Window, Blocks]]]:
        """The chunk's codes, and its parts."""
        held, blocks = self.program.read(region_of(window), arrays), {}
        for read, codes in zip(self.plan.reads, held, strict=False):
            blocks[read.name] = codes.block
            if self.plan.backend != "reference":  # which screens all that it decodes
                tallies.screen(read.key, read.field, codes.block, codes.picks)
        return held, self._cut(window, blocks, self.part)

    def _cut(
        self, window: Window, blocks: Blocks, size: Shape | None
    ) -> list[tuple[Window, Blocks]]:
        """A window in parts of a size, each with its share of the blocks."""
        if size is None or all(map(operator.le, shape := extent(window), size)):
            return [(window, blocks)]
        parts: list[tuple[Window, Blocks]] = []
        for part in windows(shape, size):
            part_blocks = {
                name: block.map(partial(cut, index=self._placements[name].cut_to(part)))
                for name, block in blocks.items()
            }
            parts.append((shifted(part, window), part_blocks))
        return parts

    def _checked(
        self,
        summaries: list[Summary],
        window: Window,
        blocks: Blocks,
        work: Workspace,
        into: Sequence[Array],
    ) -> list[Array]:
        """A part's results, which have been summarised and compared."""
        computed = self._compute(window, blocks, work, into)
        for index, result in enumerate(self.plan.results):
            array, summary = computed.arrays[index], summaries[index]
            packing = self.deliveries[index].packing
            summary.backends.add(computed.backend)
            summary.counts.update(computed.counts[index])
            if self.for_report:
                array = computed.arrays[index] = on_host(array)
                summary.add_values(array, packing)
                summary.valid -= computed.counts[index].get(INFINITE, 0)  # packed, they look valid
            if self.verify != "off":
                sampled = self.verify == "sample"
                summary.comparison.add(
                    compare(self.plan, result, work.held, window, array, packing, sampled)
                )
        return computed.arrays

    def _compute(
        self, window: Window, blocks: Blocks, work: Workspace, into: Sequence[Array]
    ) -> Computed:
        """A part's results: from the saved file, from the reference, or from the kernel."""
        program, is_exact = self.program, self.plan.backend == "reference"
        if program.folds:
            is_checked = is_exact or self.verify != "off"
            has_kernel = not (is_exact or self.read_saved)
            checked = places_to_check(window, self.verify == "sample") if is_checked else None
            blocks = {**blocks, **program.fold(region_of(window), work, checked, has_kernel)}
        if self.read_saved is not None:
            return Computed([self.read_saved(window)], [{}], "stored")
        if is_exact:
            return compute_in_float64(self.plan, work.held, window, program.packings, work.tallies)

        launches = self._cut(window, blocks, self.launch or self._launch_shape_on_gpu(blocks))
        if len(launches) <= 1:
            return program.compute(blocks, region_of(window), work, into)
        arrays: list[Array] = []
        counts: list[Counter[str]] = [Counter() for _ in self.plan.results]
        for launch, launch_blocks in launches:
            launched = program.compute(launch_blocks, region_of(launch), work)
            arrays = arrays or [
                np.empty(extent(window), output.dtype) for output in launched.arrays
            ]
            pairs = zip(launch, window, strict=True)
            place = tuple(slice(span.start - at.start, span.stop - at.start) for span, at in pairs)
            for index, array in enumerate(arrays):
                array[place] = on_host(launched.arrays[index])
                counts[index].update(launched.counts[index])
        return Computed(arrays, [dict(count) for count in counts], launched.backend)

    def _launch_shape_on_gpu(self, blocks: Blocks) -> Shape | None:
        """Arrays of any size on the host go through a GPU a part at a time."""
        is_resident = any(is_on_gpu(block.codes) for block in blocks.values())
        return launch_shape(self.plan) if not is_resident and uses_gpu(self.plan.backend) else None
