"""Run tasks on threads, as a Dask graph or on a cluster, with as many cores as may be used."""

from __future__ import annotations

import math
import os
import queue
import sys
import threading
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from propagate.errors import PropagateError
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, ArrayChunks, is_lazy
from propagate.storage.waiting import next_finished, thread_pool, wait_for_all
from propagate_kernels.cuda.availability import adopt_gpu

if TYPE_CHECKING:
    from distributed import Client


def usable_cores(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and every cgroup quota above this process."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    """The limits, in whole cores, of this process's cgroups and their parents, v1 or v2."""
    quotas = []
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            limit = _words(folder / "cpu.max") or [
                *_words(folder / "cpu.cfs_quota_us"),
                *_words(folder / "cpu.cfs_period_us"),
            ]
            if len(limit) == 2 and limit[0].isdigit():  # else "max" or -1
                quotas.append(math.ceil(int(limit[0]) / int(limit[1])))
    return quotas


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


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
    scheduler: Callable[..., Any] | None = None
    """The `get` of the Dask scheduler that the user chose, unless it is threads or a cluster."""
    interrupted: threading.Event = field(default_factory=threading.Event)
    """Shared by runs within a run, whose threads never see the signal themselves."""

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()

    def as_dask_is_set_up(self) -> Execution:
        """With the client, the scheduler and the number of threads that Dask itself would use."""
        if self.client is not None or "dask" not in sys.modules:
            return self
        if _is_within_a_task():  # it may hold the last thread, for which its own chunks would wait
            return replace(self, threads=self.threads or 1)
        import dask.base
        import dask.threaded

        chosen = dask.base.get_scheduler()
        owner = getattr(chosen, "__self__", None)
        if "distributed" in sys.modules and isinstance(owner, sys.modules["distributed"].Client):
            return replace(self, client=owner)
        scheduler = None if chosen is dask.threaded.get else chosen
        usual = 1 if _is_synchronous(scheduler) else dask.config.get("num_workers", None)
        return replace(self, scheduler=scheduler, threads=self.threads or usual)


def is_within_dask() -> bool:
    """Whether any of Dask's schedulers has called this, and so has its own plans for the cores."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(("dask.", "distributed.worker")) for name in callers)


def _is_within_a_task() -> bool:
    if "distributed" not in sys.modules:
        return False
    try:
        sys.modules["distributed"].get_worker()
    except ValueError:
        return False
    return True


def _is_synchronous(scheduler: object) -> bool:
    return scheduler is not None and scheduler is sys.modules["dask.local"].get_sync


def execute(
    task: Callable[[Item, ArrayChunks], Result],
    items: Iterable[tuple[Item, ArrayChunks]],
    collect: Callable[[Result], None],
    execution: Execution,
    on_lost: Callable[[Item, str], Result] | None = None,
) -> None:
    """Call `task(item, arrays)` for each pair, once those arrays that are lazy are computed.

    `collect` gets each result, in any order, from one thread at a time. `on_lost` makes the result
    of an item that has killed its workers. Without one, an item must do no harm if it runs twice.
    """
    pairs = list(items)
    first_arrays = pairs[0][1] if pairs else {}
    lazy = [array for array in first_arrays.values() if is_lazy(array)]
    with _client_for(lazy, execution) as client:
        if client is not None:
            from propagate.executors.cluster import Feed

            Feed(client, task, pairs, collect, on_lost).run()
            return

    lock = threading.Lock()

    def unless_interrupted(item: Item, arrays: ArrayChunks) -> Result:
        if execution.interrupted.is_set():
            raise PropagateError("interrupted.")
        return task(item, arrays)

    def step(item: Item, arrays: ArrayChunks) -> None:
        result = unless_interrupted(item, arrays)
        with lock:
            collect(result)

    is_synchronous = _is_synchronous(execution.scheduler)
    # No task may outlive the run: it would write to files that are being cleared away.
    with thread_pool(
        execution.thread_count, "propagate", execution.interrupted, on_start=adopt_gpu
    ) as pool:
        try:
            if lazy and execution.scheduler and not is_synchronous:
                _run_in_rounds(task, pairs, collect, execution.scheduler)
            elif lazy:
                _run_in_dask_graph(step, pairs, None if is_synchronous else pool)
            elif is_synchronous and execution.thread_count == 1:
                for item, arrays in pairs:
                    step(item, arrays)
            else:  # these depend on nothing, and importing Dask would slow a command's start
                tasks = [partial(unless_interrupted, *pair) for pair in pairs]
                _run_on_threads(tasks, collect, pool, execution.thread_count + 1)
        except (KeyboardInterrupt, SystemExit):
            execution.interrupted.set()
            raise


def _client_for(lazy: list[Array], execution: Execution) -> AbstractContextManager[Client | None]:
    """The client to run on, if any. Within a task, a persisted operand needs the worker's."""
    if execution.client is None and lazy and _is_within_a_task():
        import distributed

        if distributed.futures_of(lazy[:1]):
            return distributed.worker_client()  # it frees the task's thread meanwhile
    return nullcontext(execution.client)


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """As `map`, with each thread at most one item ahead, so that few results wait in memory."""
    if threads <= 1:
        yield from map(function, items)
        return
    running: deque[Future[Result]] = deque()
    with thread_pool(threads, "propagate-helper", on_start=adopt_gpu) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield _result_of(running.popleft())
        while running:
            yield _result_of(running.popleft())


def _result_of(future: Future[Result]) -> Result:
    wait_for_all([future])
    return future.result()


def _run_on_threads(
    tasks: Sequence[Callable[[], Result]],
    collect: Callable[[Result], None],
    pool: ThreadPoolExecutor,
    most_ahead: int,
) -> None:
    """Run the tasks on the pool, and collect here, so that a slow disk holds up no thread."""
    finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
    for number in range(len(tasks) + most_ahead):
        if number >= most_ahead:
            collect(next_finished(finished))
        if number < len(tasks):
            pool.submit(tasks[number]).add_done_callback(finished.put)


def _run_in_dask_graph(
    step: Callable[[Item, ArrayChunks], None],
    pairs: Sequence[tuple[Item, ArrayChunks]],
    pool: ThreadPoolExecutor | None,
) -> None:
    """Run each step once Dask has computed its arrays: on the pool, or else on this thread."""
    from dask.base import compute
    from dask.delayed import delayed

    tasks = (delayed(partial(step, item))(arrays) for item, arrays in pairs)
    compute(*tasks, scheduler="threads" if pool else "synchronous", pool=pool)


def _run_in_rounds(
    task: Callable[[Item, ArrayChunks], Result],
    pairs: Sequence[tuple[Item, ArrayChunks]],
    collect: Callable[[Result], None],
    scheduler: Callable[..., Any],
) -> None:
    """Give the user's scheduler a few tasks at a time, and collect their results here.

    Its tasks may run in other processes, and it gives no result until it has them all.
    """
    from propagate.executors.dask_graphs import SplitGraph, as_task, lazy_among, task_on_blocks

    size = LIMITS.get().scheduler_round
    rounds = [pairs[start : start + size] for start in range(0, len(pairs), size)]
    graph = SplitGraph(
        [[block for _, arrays in batch for block in lazy_among(arrays)] for batch in rounds]
    )
    for number, batch in enumerate(rounds):
        tasks = {
            f"propagate-{uuid.uuid4().hex}": task_on_blocks(partial(task, item), arrays)
            for item, arrays in batch
        }
        later = graph.wanted_later(number)
        results, values = scheduler(dict(graph.part(number, tasks)), [list(tasks), later])
        graph.hold(later, list(map(as_task, values)))
        graph.done(number)
        for result in results:
            collect(result)
