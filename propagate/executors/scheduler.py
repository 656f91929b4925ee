"""Talk to a Dask scheduler that may die, about workers that may come, go or freeze."""

from __future__ import annotations

import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import distributed

from propagate.errors import PropagateError
from propagate.limits import LIMITS

TIMEOUT_VARIABLE = "PROPAGATE_CLUSTER_TIMEOUT"
POLL_SECONDS = 1.0
_ANSWER_SECONDS, _QUEUE_SECONDS = 30.0, 3600.0


def timeout_seconds(default: float = _ANSWER_SECONDS) -> float:
    """How long to wait for a scheduler, or for a cluster with no workers to get one."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        return default if text is None else float(text)
    except ValueError:
        raise PropagateError(
            f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}."
        ) from None


def silence_seconds() -> float:
    """How long a worker may go without a heartbeat before it is taken to be frozen."""
    return min(max(timeout_seconds(), LIMITS.get().least_silence_seconds), _ANSWER_SECONDS)


@contextmanager
def talking_to(client: distributed.Client) -> Iterator[None]:
    """Report a lost scheduler as such. This goes around every call to the client.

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
        ask(client, "ncores")
        raise


def ask(client: distributed.Client, question: str, **arguments: object) -> Any:
    """Call the scheduler's handler of this name, and give up if it does not answer in time."""
    try:
        if client.status != "running":
            raise OSError(f"the client is {client.status}")
        call = getattr(client.scheduler, question)
        return client.sync(call, callback_timeout=timeout_seconds(), **arguments)
    except (OSError, RuntimeError, AttributeError, distributed.CancelledError) as error:
        raise _lost(error) from None


def _lost(error: BaseException) -> PropagateError:
    reason = str(error).partition("\n")[0].rstrip(": ") or type(error).__name__
    return PropagateError(
        f"lost the connection to the Dask scheduler ({reason}). Run again once it is back."
    )


class Workers:
    """What the scheduler has lately said of its workers: their threads, and which are silent."""

    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        self._address = getattr(client.scheduler, "address", "ADDRESS")
        self._threads: dict[str, int] = {}
        self._heartbeats: dict[str, tuple[float, float]] = {}
        """Each worker's last heartbeat by the scheduler's clock, and when we first saw that."""
        self._counted_at = self._listened_at = -float("inf")
        self._none_since: float | None = None
        self._has_had_some = self._has_announced_wait = False
        self.silent: set[str] = set()

    @property
    def working(self) -> set[str]:
        return self._threads.keys() - self.silent

    @property
    def threads(self) -> int:
        return sum(self._threads[address] for address in self.working)

    @property
    def can_grow(self) -> bool:
        """Whether the cluster scales itself. That is known only if this process manages it."""
        adaptive = getattr(self._client.cluster, "_adaptive", None)
        return getattr(adaptive, "periodic_callback", None) is not None

    def look(self) -> None:
        """Ask the scheduler again. Raises if no worker has been working for too long."""
        if time.monotonic() - self._counted_at < POLL_SECONDS and self._threads:
            return
        self._threads, self._counted_at = ask(self._client, "ncores"), time.monotonic()
        if self._counted_at - self._listened_at > silence_seconds() / 3:
            self._listen()
        if self.working:
            self._none_since, self._has_had_some, self._has_announced_wait = None, True, False
            return
        self._none_since = self._none_since or time.monotonic()
        self._announce_or_give_up(time.monotonic() - self._none_since)

    def _listen(self) -> None:
        """Find the silent workers: those whose last heartbeat has stayed the same for too long."""
        try:
            workers = ask(self._client, "identity", n_workers=-1)["workers"]
        except TypeError:  # before 2025.3, it lists all of them unasked
            workers = ask(self._client, "identity")["workers"]
        self._listened_at = now = time.monotonic()
        before, self._heartbeats = self._heartbeats, {}
        for address, worker in workers.items():
            beat, since = before.get(address, (None, now))
            last_seen = worker["last_seen"]
            self._heartbeats[address] = last_seen, since if beat == last_seen else now
        self.silent = {
            address
            for address, (_, since) in self._heartbeats.items()
            if now - since > silence_seconds()
        }

    def _announce_or_give_up(self, waited: float) -> None:
        """After `waited` seconds with no worker: say so once, and in the end give up."""
        cluster, limit = self._client.cluster, timeout_seconds(_QUEUE_SECONDS)
        requested = getattr(cluster, "requested", None)
        is_asked_for = not self._threads and (self.can_grow or bool(requested))
        if self._threads:
            state = "has only workers that have stopped answering"
        else:
            state = "lost all its workers" if self._has_had_some else "has no workers"
        if waited > limit and not is_asked_for:
            raise PropagateError(
                f"the cluster {state}, and none came in {limit:g} s. Start one with "
                f"`dask worker {self._address}`, or wait longer by setting {TIMEOUT_VARIABLE}."
            )
        if waited > LIMITS.get().quiet_wait_seconds and not self._has_announced_wait:
            self._has_announced_wait = True
            how = "that it has asked for" if is_asked_for else f"for up to {limit:g} s"
            print(
                f"\nThe cluster at {self._address} {state}. Waiting for workers {how}.",
                file=sys.stderr,
                flush=True,
            )


_MOST_SHOWN = 5000
_MOST_COLLECTING_SHARE = 0.8
"""More workers are no help if this share of the time goes on collecting their results."""


def new_key() -> str:
    return f"propagate-{uuid.uuid4().hex}"


class Backlog:
    """Lets a cluster that scales itself see the work that has not been sent to it yet.

    It grows by the tasks that its scheduler knows, and it is given only a few at a time. So the
    rest have stand-ins there. These need a resource that no worker has, and so never run. They
    share the real tasks' name, by which the scheduler estimates their duration.
    """

    def __init__(self, client: distributed.Client, workers: Workers) -> None:
        self._client, self._workers = client, workers
        self._stand_ins: list[distributed.Future[int]] = []
        self._started, self._collecting_seconds = time.monotonic(), 0.0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Count the time within as spent on collecting a result."""
        started = time.monotonic()
        yield
        self._collecting_seconds += time.monotonic() - started

    def show(self, waiting: int) -> None:
        """Keep a stand-in for each waiting task, as long as more workers would help."""
        elapsed = time.monotonic() - self._started
        may_grow = self._workers.can_grow or elapsed > LIMITS.get().long_run_seconds
        is_of_use = may_grow and self._collecting_seconds < _MOST_COLLECTING_SHARE * elapsed
        wanted = min(waiting, _MOST_SHOWN) if is_of_use else 0
        while len(self._stand_ins) > wanted:
            self._stand_ins.pop().release()
        if wanted and not self._stand_ins:
            keys = [new_key() for _ in range(wanted)]
            with talking_to(self._client):
                self._stand_ins = self._client.map(
                    abs, range(wanted), key=keys, resources={"propagate's backlog": 1}
                )
