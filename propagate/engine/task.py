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
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.backends import Decision, decide
from propagate.engine.chunks import launch_shape
from propagate.engine.compare import compare, compute_in_float64, places_to_check
from propagate.engine.plan import Computed, Plan
from propagate.engine.positions import Held, Tallies
from propagate.engine.program import Program, Workspace, kernel_errors
from propagate.engine.reporting import Summary
from propagate.engine.reuse import Reuse
from propagate.formats.handles import many_reads
from propagate.numerics.arrays import Array, ArrayChunks, cut
from propagate.numerics.encoding import INFINITE, Block, Packing
from propagate.parameters import VerifyMode
from propagate.raster.indexing import Shape, Window, extent, region_of, shifted, windows
from propagate_kernels.cpu.compiler import with_subnormals
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.cuda.availability import CallersGpu, callers_gpu, on_gpu
from propagate_kernels.device import is_on_gpu
from propagate_kernels.evaluation import choose_device, falling_back, noting_fallbacks


def gpu_for(plan: Plan | None = None) -> CallersGpu | None:
    """The caller's GPU, once all that is queued there has finished. None if none can be used."""
    arrays = plan.arrays if plan else []
    has_operand_there = any(map(is_on_gpu, arrays))
    if plan is not None and plan.backend in ("cpu", "reference") and not has_operand_there:
        return None
    with kernel_errors():
        return callers_gpu(arrays)


@contextmanager
def using_gpu(gpu: CallersGpu | None, arrays: Iterable[object] = ()) -> Iterator[None]:
    """As `on_gpu`, but a failure to select the GPU is raised as a `PropagateError`."""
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

    def decision(self, is_resident: bool = False) -> Decision:
        """The back end, chosen in the process that computes, since a worker's GPU may differ."""
        if self.read_saved is not None:
            return Decision("cpu", "")
        return decide(self.plan.backend, lambda: self.plan.effort, is_resident)

    def resident(self, arrays: ArrayChunks) -> list[Array]:
        """The operands that are on a GPU, of a chunk with these arrays."""
        return list(filter(is_on_gpu, (*arrays.values(), *self.plan.arrays)))

    def __call__(
        self, window: Window, arrays: ArrayChunks, into: Sequence[Array] = ()
    ) -> ChunkResult:
        """Do one chunk. If it is a single launch on the CPU, that writes to any arrays `into`."""
        resident = self.resident(arrays)
        backend, reason = self.decision(bool(resident))
        with (
            many_reads() if self._reads_files else nullcontext(),
            kernel_errors(),
            on_gpu(self.gpu, resident) if self.gpu or resident else nullcontext(),
            with_subnormals(),  # the reference would take them for 0 too
            noting_fallbacks() as fallbacks,
        ):
            run_on = partial(self._run, window, arrays, into, bool(resident))
            gathered = falling_back(backend, run_on)
        for summary in gathered.summaries:
            summary.fallbacks, summary.backend_reason = fallbacks, reason
        return gathered

    def _run(
        self,
        window: Window,
        arrays: ArrayChunks,
        into: Sequence[Array],
        is_resident: bool,
        backend: str,
    ) -> ChunkResult:
        plan, tallies = self.plan, Tallies()
        gathered = ChunkResult([Summary() for _ in plan.results], [[] for _ in plan.results])
        device, launch = choose_device(backend, is_resident), self.launch
        if device.name == "cuda":
            into = ()
            launch = launch or (None if is_resident else self._launch_from_host)
        stays_on_gpu = is_resident and not self.for_report
        threads = 1 if is_resident else self.threads  # the caller's stream may be its thread's own
        with device.session():
            held, parts = self._read(window, arrays, tallies)
            while parts:
                part, blocks = parts.pop(0)
                work = Workspace(list(held) if parts else held, tallies, device, threads)
                if device.name == "cpu":  # a GPU fills in its counts later, and has less memory
                    work = work._replace(reuse=Reuse())
                computed = self._compute(part, blocks, work, launch, into)
                results = self._checked(gathered.summaries, part, computed, work, stays_on_gpu)
                work.held.clear()  # the last codes make room for what is encoded
                del blocks, computed
                for payloads, (_, encoder), result in zip(
                    gathered.payloads, self.deliveries, results, strict=True
                ):
                    if encoder is not None:
                        payloads.append(encoder(result, part))
        for index, summary in enumerate(gathered.summaries):
            self.add_tallies(summary, index, tallies)
        return gathered

    @cached_property
    def _launch_from_host(self) -> Shape:
        """Arrays of any size on the host go through a GPU a part at a time."""
        return launch_shape(self.plan)

    def add_tallies(self, summary: Summary, index: int, tallies: Tallies) -> None:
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
        computed: Computed,
        work: Workspace,
        stays_on_gpu: bool,
    ) -> list[Array]:
        """Summarise and compare a part's results, and give them, by default on the host."""
        arrays = []
        for array, summary, (packing, _) in zip(
            computed.arrays, summaries, self.deliveries, strict=True
        ):
            device = work.device if is_on_gpu(array) else CpuDevice()
            if self.for_report:
                take = partial(summary.add_extremes, packing=packing)
                device.extremes(array, packing.nodata if packing else None, take)
            arrays.append(array if stays_on_gpu else device.fetch(array))
        work.device.wait()
        for index, result in enumerate(self.plan.results):
            summary, counts = summaries[index], computed.counts[index]
            summary.backends.add(computed.backend)
            summary.counts.update(counts)
            if self.for_report:
                summary.valid -= counts.get(INFINITE, 0)  # packed, they look valid
            if self.verify != "off":
                packing, sampled = self.deliveries[index].packing, self.verify == "sample"
                summary.comparison.add(
                    compare(self.plan, result, work.held, window, arrays[index], packing, sampled)
                )
        return arrays

    def _compute(
        self,
        window: Window,
        blocks: Blocks,
        work: Workspace,
        launch: Shape | None,
        into: Sequence[Array],
    ) -> Computed:
        """A part's results: from the saved file, from the reference, or from the kernel."""
        program, is_reference = self.program, self.plan.backend == "reference"
        if program.folds:
            is_checked = is_reference or self.verify != "off"
            has_kernel = not (is_reference or self.read_saved)
            checked = places_to_check(window, self.verify == "sample") if is_checked else None
            blocks = {**blocks, **program.fold(region_of(window), work, checked, has_kernel)}
        if self.read_saved is not None:
            return Computed([self.read_saved(window)], [{}], "stored")
        if is_reference:
            return compute_in_float64(self.plan, work.held, window, program.packings, work.tallies)

        launches = self._cut(window, blocks, launch)
        if len(launches) <= 1:
            return program.compute(blocks, region_of(window), work, into)
        arrays: list[Array] = []
        counts: list[Counter[str]] = [Counter() for _ in self.plan.results]
        for part, part_blocks in launches:
            launched = program.compute(part_blocks, region_of(part), work)
            outputs = list(map(work.device.fetch, launched.arrays))
            work.device.wait()
            arrays = arrays or [np.empty(extent(window), output.dtype) for output in outputs]
            pairs = zip(part, window, strict=True)
            place = tuple(slice(span.start - at.start, span.stop - at.start) for span, at in pairs)
            for index, array in enumerate(arrays):
                array[place] = outputs[index]
                counts[index].update(launched.counts[index])
        return Computed(arrays, [dict(count) for count in counts], launched.backend)
