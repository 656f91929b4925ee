"""Run a task for many items: on threads, within the user's Dask graph, or on a cluster."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from propagate.engine.cores import usable_cores
from propagate.engine.plan import ArrayChunks
from propagate.errors import PropagateError
from propagate.raster.array import is_lazy

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Execution:
    """Where and how a run takes place. None of it changes a pixel."""

    threads: int | None = None
    client: Client | None = None
    chunks: int | None = None
    progress: bool | None = False
    """None shows it on a terminal and in a notebook."""
    interrupted: threading.Event = field(default_factory=threading.Event)
    """Shared by runs within a run, whose threads never see the signal themselves."""

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


def active_client() -> Client | None:
    """The client that Dask itself would compute on, if any."""
    if "distributed" not in sys.modules:
        return None
    import dask.base
    import distributed

    client = getattr(dask.base.get_scheduler(), "__self__", None)
    return client if isinstance(client, distributed.Client) else None


def execute(
    task: Callable[[Item, ArrayChunks], Result],
    items: Iterable[tuple[Item, ArrayChunks]],
    collect: Callable[[Result], None],
    execution: Execution,
    on_lost: Callable[[Item, str], Result] | None = None,
) -> None:
    """Call `task(item, arrays)` for each pair, once those arrays that are lazy are computed.

    `collect` gets each result, in any order, from one thread at a time. `on_lost` makes the result
    of an item that has killed its workers.
    """
    if execution.client is not None:
        from propagate.engine.cluster import run_on_cluster

        run_on_cluster(execution.client, task, items, collect, on_lost)
        return

    lock = threading.Lock()

    def step(item: Item, arrays: ArrayChunks) -> None:
        if execution.interrupted.is_set():
            raise PropagateError("interrupted.")
        result = task(item, arrays)
        with lock:
            collect(result)

    steps = [(partial(step, item), arrays) for item, arrays in items]
    has_lazy_arrays = bool(steps) and any(map(is_lazy, steps[0][1].values()))
    pool = ThreadPoolExecutor(execution.thread_count, "propagate")
    try:
        if has_lazy_arrays:
            _run_in_dask_graph(steps, pool)
        else:  # chunks of files depend on nothing, and importing Dask would slow a command's start
            _run_on_threads(steps, pool)
    except (KeyboardInterrupt, SystemExit):
        execution.interrupted.set()
        raise
    finally:
        # No task may outlive the run: it would write to files that are being cleared away.
        pool.shutdown(cancel_futures=True)


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """As `map`, with each thread at most one item ahead, so that few results wait in memory."""
    if threads == 1:
        yield from map(function, items)
        return
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, "propagate-helper") as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


_Step = tuple[Callable[[ArrayChunks], None], ArrayChunks]


def _run_on_threads(steps: Iterable[_Step], pool: ThreadPoolExecutor) -> None:
    for future in as_completed([pool.submit(step, arrays) for step, arrays in steps]):
        future.result()


def _run_in_dask_graph(steps: Iterable[_Step], pool: ThreadPoolExecutor) -> None:
    from dask.base import compute
    from dask.delayed import delayed

    compute(*(delayed(step)(arrays) for step, arrays in steps), scheduler="threads", pool=pool)
