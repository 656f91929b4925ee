"""Run a task for every chunk, on threads or on a cluster, and hand each result to a sink."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from propagate.engine import chunks
from propagate.engine.chunks import rechunked, regular
from propagate.engine.cores import usable_cores
from propagate.engine.plan import Plan
from propagate.engine.progress import progress_bar
from propagate.errors import PropagateError
from propagate.raster.array import Array, cut, is_lazy
from propagate.raster.window import Shape, Window, window_count, windows
from propagate.sources.handles import many_reads

T = TypeVar("T")


@dataclass(frozen=True)
class Execution:
    """Where and how a run takes place. None of it changes a pixel."""

    threads: int | None = None
    client: Any = None
    chunks: int | None = None
    progress: bool | None = False
    """None shows it on a terminal and in a notebook."""
    interrupted: threading.Event = field(default_factory=threading.Event)
    """Shared by runs within a run, whose threads never see the signal themselves."""

    def __post_init__(self) -> None:
        for name, value in (("num_threads", self.threads), ("chunks", self.chunks)):
            if value is not None and (type(value) is not int or value < 1):
                raise PropagateError(f"{name} must be a whole number of at least 1, not {value!r}.")

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


def active_client() -> Any:
    """The client that Dask itself would compute on, if any."""
    if "distributed" not in sys.modules:
        return None
    import dask.base
    import distributed

    client = getattr(dask.base.get_scheduler(), "__self__", None)
    return client if isinstance(client, distributed.Client) else None


def run_chunks(
    plan: Plan,
    task: Callable[[Window, Mapping[str, Array]], T],
    sink: Callable[[T], None],
    execution: Execution,
) -> None:
    """The sink is called once per chunk, in any order, by one thread at a time."""
    shape = chunks.chunk_shape(plan, execution.chunks)
    total = window_count(plan.frame.shape, shape)
    with progress_bar(total, "chunks", execution.progress) as advance, many_reads():

        def deliver(result: T) -> None:
            sink(result)
            advance()

        run_all(task, _arguments(plan, shape), deliver, execution)


def run_all(
    task: Callable[..., T],
    arguments: Iterable[tuple[Any, Mapping[str, Array]]],
    sink: Callable[[T], None],
    execution: Execution,
    on_lost: Callable[[Any, str], T] | None = None,
) -> None:
    """Call `task(item, pieces)` for each pair. Pieces may be Dask's delayed values.

    `on_lost` makes the result of an item that has killed its workers.
    """
    if execution.client is not None:
        from propagate.engine.cluster import run_on_cluster

        run_on_cluster(execution.client, task, arguments, sink, on_lost)
        return

    lock = threading.Lock()

    def step(item: Any, pieces: Mapping[str, Array]) -> None:
        if execution.interrupted.is_set():
            raise PropagateError("interrupted.")
        result = task(item, pieces)
        with lock:
            sink(result)

    pool = ThreadPoolExecutor(execution.thread_count, "propagate")
    try:
        _run_on_threads(step, list(arguments), pool)
    except (KeyboardInterrupt, SystemExit):
        execution.interrupted.set()
        raise
    finally:
        # No task may outlive the run: it would write to files that are being cleared away.
        pool.shutdown(cancel_futures=True)


def _run_on_threads(
    step: Callable[..., None],
    arguments: list[tuple[Any, Mapping[str, Array]]],
    pool: ThreadPoolExecutor,
) -> None:
    if any(is_lazy(piece) for _, pieces in arguments[:1] for piece in pieces.values()):
        import dask

        steps = [dask.delayed(partial(step, item))(pieces) for item, pieces in arguments]  # type: ignore[attr-defined]
        dask.compute(*steps, scheduler="threads", pool=pool)  # type: ignore[attr-defined,no-untyped-call]
        return
    # Chunks of files depend on nothing, and importing Dask would slow a command's start.
    for future in as_completed([pool.submit(step, *pair) for pair in arguments]):
        future.result()


def _arguments(plan: Plan, shape: Shape) -> Iterator[tuple[Window, dict[str, Array]]]:
    arrays = plan.arrays
    blocks = {
        name: rechunked(array, regular(plan.frame.shape, shape)).to_delayed()
        for name, array in arrays.items()
        if is_lazy(array)
    }
    for window in windows(plan.frame.shape, shape):
        index = tuple(part.start // step for part, step in zip(window, shape, strict=True))
        yield (
            window,
            {
                name: cut(blocks[name], index).item() if name in blocks else cut(array, window)
                for name, array in arrays.items()
            },
        )
