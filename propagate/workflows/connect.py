"""Connect to a Dask cluster, or start local workers, for the length of a command."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from propagate.errors import PropagateError, optional_module

if TYPE_CHECKING:
    from distributed import Client

# By default, Dask's workers sample a profile that nobody will see, and give freed memory back to
# the system at once, so that every new buffer costs page faults.
_LOCAL_WORKERS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**27,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
}


@contextmanager
def connected(
    scheduler: str | None, workers: int | None, threads: int | None
) -> Iterator[Client | None]:
    """A client; None if neither a scheduler nor workers are asked for. `threads` is per worker."""
    if scheduler is None and workers is None:
        yield None
        return
    distributed = optional_module("distributed", "cluster", "running on a cluster")
    import dask.config

    from propagate.executors.scheduler import timeout_seconds

    if scheduler is None:
        with (
            dask.config.set(_LOCAL_WORKERS),
            distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=threads or 1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                silence_logs=logging.CRITICAL,
            ) as cluster,
            distributed.Client(cluster, set_as_default=False) as client,
        ):
            yield client
        return
    address = _address(scheduler, timeout_seconds())
    try:
        client = distributed.Client(address, timeout=timeout_seconds(), set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise PropagateError(
            f"cannot reach a Dask scheduler at {address}: {error}. "
            "Give the address that `dask scheduler` prints, or its scheduler file."
        ) from None
    # A client whose scheduler has died logs tracebacks, beside the error that says the same.
    logger = logging.getLogger("distributed.client")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with client:
            yield client
    finally:
        logger.setLevel(level)


def _address(scheduler: str, seconds: float) -> str:
    """The address itself, or that in a scheduler file, for which Dask would wait for ever."""
    if ":" in scheduler and not os.path.exists(scheduler):
        return scheduler
    deadline = time.monotonic() + seconds
    while True:
        try:
            with open(scheduler, encoding="utf-8") as file:
                return str(json.load(file)["address"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() > deadline:
                problem = getattr(error, "strerror", None) or "it holds no address"
                raise PropagateError(
                    f"cannot read the scheduler file {scheduler}: {problem}. "
                    "Give an address such as tcp://HOST:8786, or a file from `dask scheduler`."
                ) from None
            time.sleep(0.1)
