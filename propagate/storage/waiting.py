"""Wait for a server in such a way that a run can still be stopped.

Only the main thread sees Ctrl-C, and nothing wakes a thread that waits on a socket. So a request
runs on a thread of its own, which is left behind if its answer is no longer wanted.
"""

from __future__ import annotations

import contextvars
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

from propagate.errors import PropagateError

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.1
_CLEAN_UP_SECONDS = 2.0
_AT_ONCE = 16

_reasons_to_stop: contextvars.ContextVar[tuple[Callable[[], bool], ...]] = contextvars.ContextVar(
    "reasons to stop", default=()
)
_left_behind: contextvars.ContextVar[list[Future[Any]] | None] = contextvars.ContextVar(
    "left behind", default=None
)


class Interrupted(PropagateError):
    """The run that wanted this has been stopped, or has failed elsewhere."""


@contextmanager
def with_value(variable: contextvars.ContextVar[Item], value: Item) -> Iterator[None]:
    """Set a context variable within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _also_stopping_when(*reasons: Callable[[], bool]) -> AbstractContextManager[None]:
    return with_value(_reasons_to_stop, (*_reasons_to_stop.get(), *reasons))


def stopped_by(*events: threading.Event) -> AbstractContextManager[None]:
    """Within the block, a wait for a server raises `Interrupted` once any event is set."""
    return _also_stopping_when(*(event.is_set for event in events))


@contextmanager
def cleaning_up(briefly: bool = True) -> Iterator[None]:
    """Let the block make requests even after a stop, and ignore its failure.

    Unless `briefly`, it has as long as it needs, and ends on a stop as any other does.
    """
    deadline = time.monotonic() + _CLEAN_UP_SECONDS
    reasons = (lambda: time.monotonic() > deadline,) if briefly else _reasons_to_stop.get()
    with suppress(PropagateError), with_value(_reasons_to_stop, reasons):
        yield


@contextmanager
def holding_signals(*, only_if_handled: bool = False) -> Iterator[list[int]]:
    """Put off Ctrl-C and SIGTERM until the block has ended. Yields the signals that have come.

    With `only_if_handled`, one that has no handler in Python still ends the process at once. On any
    thread but the main one, which alone is interrupted, this does nothing.
    """
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)  # None if set in C, and so not to be put back
            if handler is not None and (callable(handler) or not only_if_handled):
                handlers[number] = signal.signal(number, lambda which, _: received.append(which))
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM end a wait at once, but raise their own exception only after the block.

    For calls into a library that calls back into Python, and cannot pass an exception on.
    """
    with (
        holding_signals(only_if_handled=True) as received,
        _also_stopping_when(lambda: bool(received)),
    ):
        yield


@contextmanager
def letting_requests_land() -> Iterator[list[Future[Any]]]:
    """At the end of the block, give the requests that it has left behind a moment to finish.

    Yields the list of those.
    """
    requests: list[Future[Any]] = []
    try:
        with with_value(_left_behind, requests):
            yield requests
    finally:
        wait(requests, _CLEAN_UP_SECONDS)


def require_not_stopped() -> None:
    # Python joins the threads of Dask and of asyncio as it ends, before any `atexit` runs.
    is_ending = getattr(threading, "_SHUTTING_DOWN", False)
    if is_ending or any(has_come() for has_come in _reasons_to_stop.get()):
        raise Interrupted("interrupted.")


@contextmanager
def thread_pool(
    threads: int, name: str, *stops: threading.Event, on_start: Callable[[], None] | None = None
) -> Iterator[ThreadPoolExecutor]:
    """A pool whose threads inherit the caller's storage options and reasons to stop.

    None of them outlives the block. Any of `stops` interrupts their waits for a server.
    """
    is_over = threading.Event()
    with stopped_by(is_over, *stops):
        context = contextvars.copy_context()

    def inherit() -> None:
        for variable, value in context.items():
            variable.set(value)
        if on_start is not None:
            on_start()

    pool = ThreadPoolExecutor(threads, name, inherit)
    try:
        yield pool
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)


def pause(seconds: float) -> None:
    """Sleep, but raise `Interrupted` if the run is stopped meanwhile."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        require_not_stopped()
        time.sleep(min(left, _POLL_SECONDS))


def awaited(call: Callable[[], Result]) -> Result:
    """Make a blocking call on a thread of its own, and leave it behind if the run is stopped."""
    require_not_stopped()
    answer: Future[Result] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="request", daemon=True).start()
    try:
        while not wait([answer], _POLL_SECONDS).done:
            require_not_stopped()
    finally:
        if not answer.done() and (requests := _left_behind.get()) is not None:
            requests.append(answer)
    return answer.result()


def next_finished(finished: queue.SimpleQueue[Future[Result]]) -> Result:
    """The result of the next future to arrive, or its failure.

    It wakes now and then: a signal may land on any thread, and a sleeping main one would miss it.
    """
    while True:
        try:
            future = finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        return future.result()


def wait_for_all(futures: Sequence[Future[Any]]) -> None:
    """Wait for every future, but raise the first failure as soon as there is one."""
    finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    for _ in futures:
        next_finished(finished)


def concurrently(
    function: Callable[[Item], Result], items: Iterable[Item], at_once: int = _AT_ONCE
) -> list[Result]:
    """As `map`, for work that waits on a server. The first failure stops the rest."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with thread_pool(min(at_once, len(items)), "propagate-storage") as pool:
        futures = [pool.submit(function, item) for item in items]
        wait_for_all(futures)
        return [future.result() for future in futures]
