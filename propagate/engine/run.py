"""Run a plan over all its chunks, and report on it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from propagate.engine import chunks
from propagate.engine.choices import VerifyMode
from propagate.engine.executors import Execution, execute
from propagate.engine.findings import report_of, verification_of
from propagate.engine.plan import ArrayChunks, Plan
from propagate.engine.progress import progress_bar
from propagate.engine.summary import Summary
from propagate.engine.task import ChunkResult, ChunkTask, Delivery, Payload
from propagate.raster.array import Array, cut, is_lazy
from propagate.raster.window import Shape, Window, window_count, windows
from propagate.report import Report
from propagate.sources.handles import many_reads


class Destination(NamedTuple):
    """What becomes of one product. By default it is only summarised and checked."""

    delivery: Delivery = Delivery()
    write: Callable[[Payload], None] | None = None
    """Gets what the delivery's encoder made, in any order, from one thread at a time."""


def run(
    plan: Plan,
    verify: VerifyMode,
    execution: Execution,
    destinations: Sequence[Destination] = (),
    read_saved: Callable[[Window], Array] | None = None,
) -> list[Report]:
    """One report per product. With `read_saved`, a finished result is checked and none is made."""
    started = time.perf_counter()
    destinations = destinations or [Destination() for _ in plan.products]
    why_unverified = _why_unverified(plan, verify, is_saved=read_saved is not None)
    side = execution.chunks
    chunk = chunks.chunk_shape(plan, side)
    task = ChunkTask(
        plan.for_tasks(),
        tuple(destination.delivery for destination in destinations),
        "off" if why_unverified else verify,
        # An encoder needs whole tiles. The user's side may cut those, and its chunk never does.
        part=chunk if side else chunks.launch_shape(plan),
        launch=chunks.launch_shape(plan, side),
        read_saved=read_saved,
    )
    summaries = [Summary() for _ in plan.products]
    total = window_count(plan.frame.shape, chunk)

    with progress_bar(total, "chunks", execution.progress) as advance, many_reads():

        def collect(result: ChunkResult) -> None:
            for index, destination in enumerate(destinations):
                summaries[index].add(result.summaries[index])
                for payload in result.payloads[index]:
                    if destination.write is not None:
                        destination.write(payload)
            advance()

        execute(task, _windows_with_arrays(plan, chunk), collect, execution)

    for identity in plan.identities():
        identity.files.require_unchanged()
    seconds = time.perf_counter() - started
    reports = []
    for product, summary, delivery in zip(plan.products, summaries, task.deliveries, strict=True):
        verification = verification_of(summary, verify, why_unverified)
        reports.append(report_of(plan, product, summary, verification, delivery.packing, seconds))
    return reports


def _why_unverified(plan: Plan, verify: VerifyMode, is_saved: bool) -> str | None:
    if plan.products[0].call is None:
        return "the array is not a lazy result as its model returned it"
    if plan.backend == "reference" and not is_saved:
        return "the reference back end cannot verify itself"
    return "verification is off" if verify == "off" else None


def _windows_with_arrays(plan: Plan, chunk: Shape) -> Iterator[tuple[Window, ArrayChunks]]:
    """Each chunk's window, and its part of the user's arrays. A lazy array's part stays lazy."""
    arrays = plan.arrays
    delayed = {
        name: chunks.rechunked(array, chunks.regular(plan.frame.shape, chunk)).to_delayed()
        for name, array in arrays.items()
        if is_lazy(array)
    }
    for window in windows(plan.frame.shape, chunk):
        position = [part.start // step for part, step in zip(window, chunk, strict=True)]
        one_chunk = tuple(slice(k, k + 1) for k in position)
        parts = {name: cut(array, window) for name, array in arrays.items() if name not in delayed}
        parts |= {name: cut(grid, one_chunk).item() for name, grid in delayed.items()}
        yield window, parts
