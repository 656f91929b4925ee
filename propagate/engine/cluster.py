"""Feed a `dask.distributed` cluster a bounded number of small tasks.

One large graph would fill the workers' memory behind a slow disk, and wait for ever if the last
worker died.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import cloudpickle
import distributed
from dask.delayed import delayed

from propagate.engine.executors import Item, Result
from propagate.engine.plan import ArrayChunks
from propagate.errors import PropagateError
from propagate.raster.array import is_lazy
from propagate.version import __version__

Answer = tuple[bool, Any]
"""Whether a task succeeded, and then its result or else the text of its error."""

TIMEOUT_VARIABLE = "PROPAGATE_CLUSTER_TIMEOUT"
_TASKS_PER_THREAD = 3
_POLL_SECONDS = 1.0


def timeout_seconds() -> float:
    """Seconds to wait for a scheduler, or for a cluster with no workers to get one."""
    text = os.environ.get(TIMEOUT_VARIABLE, "30")
    try:
        return float(text)
    except ValueError:
        raise PropagateError(
            f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}."
        ) from None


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
            return (
                False,
                f"{worker} cannot import propagate. Install propagate-raster {version} there.",
            )
        if __version__ != version:
            return False, f"{worker} has propagate {__version__}. Install {version} there, as here."
        try:
            return True, pickle.loads(task)(pickle.loads(item), arrays)
        except PropagateError as error:
            return False, str(error)
        except Exception:
            return False, f"{worker} failed:\n{traceback.format_exc(-2)}"

    return propagate_task


def run_on_cluster(
    client: distributed.Client,
    task: Callable[[Item, ArrayChunks], Result],
    items: Iterable[tuple[Item, ArrayChunks]],
    collect: Callable[[Result], None],
    on_lost: Callable[[Item, str], Result] | None,
) -> None:
    entry, pickled_task, waiting = _entry_point(), cloudpickle.dumps(task), iter(items)
    capacity = _Capacity(client)
    running: dict[distributed.Future[Answer], Item] = {}

    def submit(item: Item, arrays: ArrayChunks) -> distributed.Future[Answer]:
        args = __version__, pickled_task, cloudpickle.dumps(item), arrays
        key = f"propagate-{uuid.uuid4().hex}"
        with _talking_to(client):
            if any(map(is_lazy, arrays.values())):
                return client.compute(delayed(entry)(*args, dask_key_name=key))  # type: ignore[no-any-return]
            return client.submit(entry, *args, key=key)

    try:
        while True:
            room = _TASKS_PER_THREAD * capacity.threads() - len(running)
            for item, arrays in islice(waiting, max(room, 0)):
                running[submit(item, arrays)] = item
            if not running:
                return
            for future in _finished(client, running):
                try:
                    with _talking_to(client):
                        succeeded, result = future.result(max(timeout_seconds(), _POLL_SECONDS))
                except TimeoutError:  # its worker has died since, and it is being computed again
                    continue
                except distributed.KilledWorker:
                    cause = "it killed each worker that ran it. They may be short of memory."
                    if on_lost is None:
                        raise PropagateError(
                            f"a chunk failed: {cause} Try smaller `chunks`."
                        ) from None
                    succeeded, result = True, on_lost(running[future], cause)
                if not succeeded:
                    raise PropagateError(result)
                del running[future]
                future.release()
                collect(result)
    finally:
        for future in running:
            future.release()


def _finished(
    client: distributed.Client, running: Iterable[distributed.Future[Answer]]
) -> list[distributed.Future[Answer]]:
    try:
        with _talking_to(client), client.as_current():
            return list(distributed.wait(list(running), _POLL_SECONDS, "FIRST_COMPLETED").done)
    except TimeoutError:
        return []


@contextmanager
def _talking_to(client: distributed.Client) -> Iterator[None]:
    """Around every call to the client.

    What a dying scheduler raises depends on the instant: a closed or refused connection, a
    cancelled future, an attribute that has become None. So the scheduler is asked, and the error
    is passed on as it is only if it answers.
    """
    try:
        yield
    except (Exception, distributed.CancelledError) as error:
        if isinstance(error, TimeoutError) and client.status == "running":
            raise  # the caller asks for the cluster's threads next, which notices a loss
        if isinstance(error, distributed.CancelledError):
            raise _lost(error) from None
        _count_threads(client)
        raise


def _count_threads(client: distributed.Client) -> int:
    try:
        if client.status != "running":
            raise OSError(f"the client is {client.status}")
        threads = client.sync(client.scheduler.ncores, callback_timeout=timeout_seconds())  # type: ignore[union-attr]
    except (OSError, RuntimeError, AttributeError, distributed.CancelledError) as error:
        raise _lost(error) from None
    return sum(threads.values())


def _lost(error: BaseException) -> PropagateError:
    reason = str(error).partition("\n")[0].rstrip(": ") or type(error).__name__
    return PropagateError(
        f"lost the connection to the Dask scheduler ({reason}). Run again once it is back."
    )


class _Capacity:
    """The cluster's threads, looked up about once a second."""

    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        self._address = getattr(client.scheduler, "address", "ADDRESS")
        self._threads, self._asked = 0, -_POLL_SECONDS

    def threads(self) -> int:
        if time.monotonic() - self._asked < _POLL_SECONDS:
            return self._threads
        deadline = time.monotonic() + timeout_seconds()
        while not (threads := _count_threads(self._client)):
            if time.monotonic() > deadline:
                state = "lost all its workers" if self._threads else "has no workers"
                raise PropagateError(
                    f"the cluster {state}, and none came in {timeout_seconds():g} s. Start one "
                    f"with `dask worker {self._address}`, or wait longer by "
                    f"setting {TIMEOUT_VARIABLE}."
                )
            time.sleep(0.1)
        self._threads, self._asked = threads, time.monotonic()
        return threads
