"""Run a plan over all its chunks, and report on it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from propagate.engine import chunks
from propagate.engine.plan import Plan
from propagate.engine.reporting import Summary, report_of, verification_of
from propagate.engine.stage import Stage, rewritten, stages_of
from propagate.engine.task import ChunkResult, ChunkTask, Delivery, Payload, gpu_for, using_gpu
from propagate.executors.progress import progress_bar
from propagate.executors.threads import Execution, execute
from propagate.formats.handles import many_reads
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, ArrayChunks, is_lazy
from propagate.parameters import VerifyMode
from propagate.raster.indexing import Shape, Window, ceil_div, window_count, windows
from propagate.report import Report
from propagate_kernels.cpu.compiler import host

_SUMMARY_BYTES = 2**26
"""How much of a lazy operand's maxima, means and the like is computed before the tasks run."""


class Destination(NamedTuple):
    """What becomes of one result. By default it is only summarised and checked."""

    delivery: Delivery = Delivery()
    write: Callable[[Payload], None] | None = None
    """Gets what the delivery's encoder made, in any order, from one thread at a time."""


def run(
    plan: Plan,
    verify: VerifyMode,
    execution: Execution,
    destinations: Sequence[Destination] = (),
    read_saved: Callable[[Window], Array] | None = None,
    tile: Shape | None = None,
) -> list[Report]:
    """Compute and report on each result. With `read_saved`, only check a finished one.

    Encoders get whole multiples of `tile`, unless those reach past the result's edge.
    """
    started = time.perf_counter()
    destinations = destinations or [Destination() for _ in plan.results]
    why_unverified = _why_unverified(plan, verify, is_saved=read_saved is not None)
    side = execution.chunks
    chunk = chunks.chunk_shape(plan, side, tile)
    total = window_count(plan.frame.shape, chunk)
    task = ChunkTask(
        _with_summaries_computed(plan.for_tasks(), execution),
        tuple(destination.delivery for destination in destinations),
        "off" if why_unverified else verify,
        # An encoder needs whole tiles. A launch of the user's side may cut them, unlike a chunk.
        part=chunk if side else chunks.launch_shape(plan, tile=tile),
        launch=chunks.launch_shape(plan, side, tile),
        read_saved=read_saved,
        threads=1 if execution.client else ceil_div(execution.thread_count, max(1, total)),
        gpu=None if execution.client else gpu_for(plan),
    )
    if plan.backend != "reference" and not execution.client:
        host()  # loads the compiler, which every thread would else wait for within its first chunk
    work: Callable[[Window, ArrayChunks], ChunkResult] = task
    is_a_large_map = len(chunk) == 2 and math.prod(plan.frame.shape) >= LIMITS.get().own_deflate
    if is_a_large_map and tile and not (side or execution.client):
        from propagate.engine.one_pass import OnePassTask

        if one_pass := OnePassTask.of(task, chunk):
            work, chunk = one_pass, one_pass.chunk
            total = window_count(plan.frame.shape, chunk)
    summaries = [Summary() for _ in plan.results]

    with progress_bar(total, "chunks", execution.progress) as advance, many_reads():

        def collect(result: ChunkResult) -> None:
            for index, destination in enumerate(destinations):
                summaries[index].add(result.summaries[index])
                for payload in result.payloads[index]:
                    if destination.write is not None:
                        destination.write(payload)
            advance()

        with using_gpu(task.gpu):
            items = list(_windows_with_arrays(plan, chunk))
            if task.gpu is not None:
                gpu_for(plan)  # picking from an operand there may have queued more
            execute(work, items, collect, execution)

    for identity in plan.identities():
        identity.files.require_unchanged()
    seconds = time.perf_counter() - started
    reports = []
    for index, (summary, delivery) in enumerate(zip(summaries, task.deliveries, strict=True)):
        verification = verification_of(plan.results[index], summary, verify, why_unverified)
        reports.append(report_of(plan, index, summary, verification, delivery.packing, seconds))
    return reports


def _why_unverified(plan: Plan, verify: VerifyMode, is_saved: bool) -> str | None:
    if not plan.is_computed:
        return "the array is not a model's result, or has been changed since"
    if plan.backend == "reference" and not is_saved:
        return "the reference back end cannot verify itself"
    return "verification is off" if verify == "off" else None


def _with_summaries_computed(plan: Plan, execution: Execution) -> Plan:
    """Compute once the maxima, means and the like within lazy arrays under an unfused stage.

    Each task computes its own window of such an array, and so would make them again.
    """
    if not any(is_lazy(stage.array) for _, stage in stages_of(plan.results)):
        return plan
    from propagate.executors.dask_graphs import with_summaries_computed

    # On a cluster, they travel with every task.
    most_bytes = _SUMMARY_BYTES if execution.client is None else _SUMMARY_BYTES // 16

    def compute(blocks: ArrayChunks) -> ArrayChunks:
        computed: list[ArrayChunks] = []
        execute(_return_arrays, [(None, blocks)], computed.append, execution)
        return computed[0]

    by_key: dict[str, Array] = {}

    def change(stage: Stage) -> Stage:
        if stage.array is None or not is_lazy(stage.array):
            return stage
        if stage.key not in by_key:
            by_key[stage.key] = with_summaries_computed(stage.array, most_bytes, compute)
        return stage.with_array(by_key[stage.key])

    return replace(plan, results=rewritten(plan.results, change))


def _return_arrays(item: None, arrays: ArrayChunks) -> ArrayChunks:
    return arrays


def _windows_with_arrays(plan: Plan, chunk: Shape) -> Iterator[tuple[Window, ArrayChunks]]:
    """Each chunk's window, and what it needs of the user's arrays. A lazy one stays lazy."""
    arrays = plan.user_arrays()
    reads = [read for read in plan.reads if read.name in arrays]
    delayed: dict[str, Array] = {}
    if lazy := [read for read in reads if is_lazy(arrays[read.name])]:
        from propagate.executors.dask_graphs import delayed_blocks

        sizes = chunks.regular(plan.frame.shape, chunk)
        delayed = delayed_blocks(
            {read.name: chunks.rechunked(arrays[read.name], read, sizes) for read in lazy}
        )
    at_hand = {name: array for name, array in arrays.items() if name not in delayed}
    for window in windows(plan.frame.shape, chunk):
        pairs = zip(window, chunk, strict=True)
        one_block = tuple(
            [slice(part.start // step, part.start // step + 1) for part, step in pairs]
        )
        blocks = {name: block.item() for name, block in plan.chunks_of(delayed, one_block).items()}
        yield window, plan.chunks_of(at_hand, window) | blocks
