"""Let a cluster that scales itself see the work that has not been sent to it yet.

It grows by the tasks that its scheduler knows, and it is given only a few at a time. So the rest
have stand-ins there. These need a resource that no worker has, and so never run. They share the
real tasks' name, by which the scheduler estimates their duration.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import distributed

from propagate.executors.scheduler import Workers, talking_to
from propagate.limits import LIMITS

_MOST_SHOWN = 5000
_MOST_COLLECTING_SHARE = 0.8
"""More workers are no help if this share of the time goes on collecting their results."""


def new_key() -> str:
    return f"propagate-{uuid.uuid4().hex}"


class Backlog:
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
