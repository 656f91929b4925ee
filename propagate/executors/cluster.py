"""Feed a `dask.distributed` cluster a bounded number of small tasks.

One large graph would fill the workers' memory behind a slow disk, and wait for ever if the last
worker died.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import cloudpickle
import distributed

from propagate.errors import PropagateError
from propagate.executors.dask_graphs import SplitGraph, lazy_among, task_on_blocks, under_new_keys
from propagate.executors.scheduler import (
    POLL_SECONDS,
    Backlog,
    Workers,
    ask,
    new_key,
    silence_seconds,
    talking_to,
)
from propagate.limits import LIMITS
from propagate.numerics.arrays import ArrayChunks
from propagate.version import __version__

Item = TypeVar("Item")
Result = TypeVar("Result")

Answer = tuple[bool, Any]
"""Whether a task succeeded, and then its result or else the text of its error."""

_TASKS_PER_THREAD = 3
_BACKOFF = 4
"""After work has been moved off a frozen worker, tasks get this many times as long to finish."""


def _entry_point() -> Callable[..., Answer]:
    """What workers call. A nested function is pickled by value, so it runs without this package.

    Errors come back as values: Dask logs a failed task's arguments, which may hold credentials.
    """

    def propagate_task(version: str, task: bytes, item: bytes, arrays: object) -> Answer:
        import pickle
        import socket
        import traceback

        worker = f"a worker on {socket.gethostname()}"
        try:
            from propagate.errors import PropagateError
            from propagate.version import __version__
        except ImportError:
            fix = f"Install propagate-raster {version} there."
            return False, f"{worker} cannot import propagate. {fix}"
        if __version__ != version:
            return False, f"{worker} has propagate {__version__}. Install {version} there, as here."
        try:
            return True, pickle.loads(task)(pickle.loads(item), arrays)
        except PropagateError as error:
            return False, str(error)
        except Exception:
            return False, f"{worker} failed:\n{traceback.format_exc(-2)}"

    return propagate_task


@dataclass
class _Attempt:
    """One submission of an item. An item that is overdue has two at once."""

    number: int
    """The item's position."""
    started: float
    allowed: set[str] | None
    """The workers that it may run on, if not all."""
    has_copy: bool = False


class Feed(Generic[Item, Result]):
    """`execute` on a cluster: keeps a few tasks running for each thread, and collects results."""

    def __init__(
        self,
        client: distributed.Client,
        task: Callable[[Item, ArrayChunks], Result],
        items: Sequence[tuple[Item, ArrayChunks]],
        collect: Callable[[Result], None],
        on_lost: Callable[[Item, str], Result] | None,
    ) -> None:
        self._client, self._collect, self._on_lost = client, collect, on_lost
        self._entry, self._task = _entry_point(), cloudpickle.dumps(task)
        self._queue(items)
        self._workers = Workers(client)
        self._backlog = Backlog(client, self._workers)
        self._running: dict[distributed.Future[Answer], _Attempt] = {}
        self._slowest_seconds: float | None = None
        self._rescued_at, self._late_after_seconds = time.monotonic(), silence_seconds()

    def _queue(self, items: Sequence[tuple[Item, ArrayChunks]]) -> None:
        self._items, self._waiting = items, deque(range(len(items)))
        self._graph = SplitGraph([lazy_among(arrays) for _, arrays in items])

    def run(self) -> None:
        try:
            while self._waiting or self._running:
                self._workers.look()
                # With no worker yet, these are what an adaptive cluster starts one for.
                in_flight = _TASKS_PER_THREAD * max(self._workers.threads, 1)
                while self._waiting and len(self._running) < in_flight:
                    self._submit(self._waiting.popleft())
                self._backlog.show(len(self._waiting))
                for future in self._finished():
                    if future in self._running:
                        self._receive(future)
                if time.monotonic() - self._rescued_at > silence_seconds() / 3:
                    self._rescue()
        finally:
            self._backlog.show(0)
            self._graph.drop_all()
            for future in self._running:
                future.release()

    def _allowed_workers(self, avoiding: str | None) -> set[str] | None:
        """Where a new task may run. None leaves it to the scheduler."""
        if not (self._workers.silent or avoiding):
            return None
        return (self._workers.working - {avoiding}) or None

    def _submit(self, number: int, avoiding: str | None = None) -> _Attempt:
        item, arrays = self._items[number]
        key, allowed = new_key(), self._allowed_workers(avoiding)
        where = {"workers": sorted(allowed)} if allowed else {}
        args = __version__, self._task, cloudpickle.dumps(item)
        with talking_to(self._client):
            if lazy_among(arrays):
                last = task_on_blocks(partial(self._entry, *args), arrays)
                later = self._graph.wanted_later(number)
                part = self._graph.part(number, {key: last})
                future, *held = self._client.get(part, [key, *later], sync=False, **where)
                self._graph.hold(later, held)
            else:
                future = self._client.submit(self._entry, *args, arrays, key=key, **where)
        self._running[future] = _Attempt(number, time.monotonic(), allowed)
        return self._running[future]

    def _finished(self) -> list[distributed.Future[Answer]]:
        try:
            with talking_to(self._client), self._client.as_current():
                waited = distributed.wait(list(self._running), POLL_SECONDS, "FIRST_COMPLETED")
        except TimeoutError:
            return []
        return list(waited.done)

    def _receive(self, future: distributed.Future[Answer]) -> None:
        attempt = self._running[future]
        try:
            with talking_to(self._client):
                succeeded, result = future.result(silence_seconds())
        except TimeoutError:
            if future.status == "error":  # the task of an operand raised it
                raise
            self._workers.look()
            self._rescue()
            return  # its worker has died or frozen since, and it is computed again
        except distributed.KilledWorker:
            cause = "it killed each worker that ran it. They may be short of memory."
            if self._on_lost is None:
                raise PropagateError(f"a chunk failed: {cause} Try smaller `chunks`.") from None
            succeeded, result = True, self._on_lost(self._items[attempt.number][0], cause)
        if not succeeded:
            raise PropagateError(result)
        for running, twin in list(self._running.items()):
            if twin.number == attempt.number:
                self._forget(running)
        self._graph.done(attempt.number)
        if attempt.allowed is None:
            seconds = time.monotonic() - attempt.started
            self._slowest_seconds = max(self._slowest_seconds or 0, seconds)
        with self._backlog.collecting():
            self._collect(result)

    def _forget(self, future: distributed.Future[Answer]) -> None:
        del self._running[future]
        future.release()

    def _rescue(self) -> None:
        """Send elsewhere what waits on a frozen worker. The worker itself is left to its owner."""
        self._rescued_at = time.monotonic()
        late = {
            future: attempt
            for future, attempt in self._running.items()
            if self._rescued_at - attempt.started > self._late_after_seconds
        }
        if not (late and self._workers.working):
            return
        worker_of, has_moved_any = self._workers_of(list(late)), False
        for future, attempt in late.items():
            worker = worker_of.get(str(future.key))
            if not self._is_stranded(attempt, worker):
                self._copy_if_overdue(attempt, worker)
            elif self._has_lazy_operands(attempt):
                self._back_off()
                self._begin_again()
                return
            else:
                self._forget(future)
                self._submit(attempt.number)
                has_moved_any = True
        if has_moved_any:
            self._back_off()

    def _has_lazy_operands(self, attempt: _Attempt) -> bool:
        _, arrays = self._items[attempt.number]
        return bool(lazy_among(arrays))

    def _is_stranded(self, attempt: _Attempt, worker: str | None) -> bool:
        """Whether it may be waiting on a worker that is frozen or gone. `worker` runs it."""
        allowed, silent = attempt.allowed, self._workers.silent
        if allowed is not None and allowed.isdisjoint(self._workers.working):
            return True
        if self._has_lazy_operands(attempt):
            # A task of its operands may be on any worker, as may what an earlier one made.
            return bool(silent if allowed is None else silent & allowed)
        return worker in silent

    def _copy_if_overdue(self, attempt: _Attempt, worker: str | None) -> None:
        """Run a slow task elsewhere too. Its thread may hang, as on a disk that is gone."""
        usual = silence_seconds() if self._slowest_seconds is None else self._slowest_seconds
        is_overdue = time.monotonic() - attempt.started > LIMITS.get().overdue * usual
        may_run_twice = self._on_lost is None
        has_other_worker = worker and self._workers.working - {worker}
        if is_overdue and may_run_twice and has_other_worker and not attempt.has_copy:
            copy = self._submit(attempt.number, avoiding=worker)
            attempt.has_copy = copy.has_copy = True

    def _back_off(self) -> None:
        """Wait longer next time: a task that holds the GIL would silence any worker it went to."""
        self._late_after_seconds *= _BACKOFF
        print("\nA worker has stopped answering. Its work goes to the others.", file=sys.stderr)

    def _begin_again(self) -> None:
        """Queue all that has not been collected yet, under keys that the scheduler has not seen."""
        numbers = {*self._waiting, *(attempt.number for attempt in self._running.values())}
        for future in list(self._running):
            self._forget(future)
        items, arrays = zip(*(self._items[number] for number in sorted(numbers)), strict=True)
        self._queue(list(zip(items, under_new_keys(arrays), strict=True)))

    def _workers_of(self, futures: list[distributed.Future[Answer]]) -> dict[str, str]:
        """The worker that runs each, or that holds its result."""
        holders = ask(self._client, "who_has", keys=[future.key for future in futures])
        runners = ask(self._client, "processing", workers=None)
        running = {str(key): worker for worker, keys in runners.items() for key in keys}
        return running | {str(key): workers[0] for key, workers in holders.items() if workers}
