"""Feed a `dask.distributed` cluster a bounded number of small tasks.

One large graph would fill the workers' memory behind a slow disk, and wait for ever if the last
worker died.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

import cloudpickle
import dask
import distributed

from propagate.errors import PropagateError
from propagate.raster.array import is_lazy
from propagate.version import __version__

T = TypeVar("T")

TIMEOUT_VARIABLE = "PROPAGATE_CLUSTER_TIMEOUT"
_TASKS_PER_THREAD = 3
_POLL_SECONDS = 1.0
# Only newer releases of distributed have the second.
_DISCONNECTED = (
    distributed.CancelledError,
    getattr(distributed.client, "ClosedClientError", distributed.CancelledError),
)


def patience() -> float:
    """Seconds to wait for a scheduler, or for a cluster with no workers to get one."""
    text = os.environ.get(TIMEOUT_VARIABLE, "30")
    try:
        return float(text)
    except ValueError:
        raise PropagateError(
            f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}."
        ) from None


def _entry_point() -> Callable[..., tuple[bool, Any]]:
    """What workers call. A nested function is pickled by value, so it runs without this package.

    Errors come back as values: Dask logs a failed task's arguments, which may hold credentials.
    """

    def propagate_task(version: str, task: bytes, item: bytes, pieces: Any) -> tuple[bool, Any]:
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
            return True, pickle.loads(task)(pickle.loads(item), pieces)
        except PropagateError as error:
            return False, str(error)
        except Exception:
            return False, f"{worker} failed:\n{traceback.format_exc(-2)}"

    return propagate_task


def run_on_cluster(
    client: Any,
    task: Callable[..., T],
    arguments: Iterable[tuple[Any, Mapping[str, Any]]],
    sink: Callable[[T], None],
    on_lost: Callable[[Any, str], T] | None,
) -> None:
    entry, packed, waiting = _entry_point(), cloudpickle.dumps(task), iter(arguments)
    capacity = _Capacity(client)
    running: dict[Any, Any] = {}

    def submit(item: Any, pieces: Mapping[str, Any]) -> Any:
        args = __version__, packed, cloudpickle.dumps(item), pieces
        key = f"propagate-{uuid.uuid4().hex}"
        if any(map(is_lazy, pieces.values())):
            return client.compute(dask.delayed(entry)(*args, dask_key_name=key))  # type: ignore[attr-defined]
        return client.submit(entry, *args, key=key)

    try:
        while True:
            room = _TASKS_PER_THREAD * capacity.threads() - len(running)
            running |= {
                submit(item, pieces): item for item, pieces in islice(waiting, max(room, 0))
            }
            if not running:
                return
            for future in _finished(client, running):
                try:
                    succeeded, result = future.result(max(patience(), _POLL_SECONDS))
                except TimeoutError:  # its worker has died since, and it is being computed again
                    continue
                except distributed.KilledWorker:
                    cause = "it killed each worker that ran it. They may be short of memory."
                    if on_lost is None:
                        raise PropagateError(
                            f"a chunk failed: {cause} Try smaller --chunks."
                        ) from None
                    succeeded, result = True, on_lost(running[future], cause)
                if not succeeded:
                    raise PropagateError(result)
                del running[future]
                future.release()
                sink(result)
    except _DISCONNECTED as error:
        raise _lost(error) from None
    finally:
        for future in running:
            future.release()


def _finished(client: Any, running: Iterable[Any]) -> list[Any]:
    try:
        with client.as_current():
            return list(distributed.wait(list(running), _POLL_SECONDS, "FIRST_COMPLETED").done)
    except TimeoutError:
        return []


def _lost(error: BaseException) -> PropagateError:
    reason = str(error).partition("\n")[0] or type(error).__name__
    return PropagateError(
        f"lost the connection to the Dask scheduler ({reason}). Run again once it is back."
    )


class _Capacity:
    """The cluster's threads, looked up about once a second."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._threads, self._asked = 0, -_POLL_SECONDS

    def threads(self) -> int:
        if time.monotonic() - self._asked < _POLL_SECONDS:
            return self._threads
        deadline = time.monotonic() + patience()
        while not (threads := self._ask()):
            if time.monotonic() > deadline:
                state = "lost all its workers" if self._threads else "has no workers"
                raise PropagateError(
                    f"the cluster {state}, and none came in {patience():g} s. Start one with "
                    f"`dask worker {self._client.scheduler.address}`, or wait longer by "
                    f"setting {TIMEOUT_VARIABLE}."
                )
            time.sleep(0.1)
        self._threads, self._asked = threads, time.monotonic()
        return threads

    def _ask(self) -> int:
        client = self._client
        try:
            if client.status != "running":
                raise OSError(f"the client is {client.status}")
            return sum(client.sync(client.scheduler.ncores, callback_timeout=patience()).values())
        except (OSError, RuntimeError) as error:
            raise _lost(error) from None
