"""What is asked of a server or a bucket, and how a request that fails is tried again."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol, TypeVar

from propagate.errors import PropagateError
from propagate.paths import display_name
from propagate.storage.settings import Settings
from propagate.storage.waiting import awaited, pause

Result = TypeVar("Result")
Span = tuple[int, int]
"""The first byte, and the one after the last."""

FORBIDDEN, NOT_FOUND = 403, 404
PAST_THE_END = 416
"""The status for a range of bytes that begins beyond the object's end."""
_WORTH_ANOTHER_TRY = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
_LONGEST_PAUSE_SECONDS = 30
_MOST_STALLS = 3


@dataclass(frozen=True)
class ObjectState:
    """The size and version of a remote object, by which a change to it is seen."""

    size: int
    version: str
    """Its ETag, or what else changes whenever its content does."""
    is_sure: bool = True
    """False if the server gives no more than a time in whole seconds, or not even that."""
    comes_in_parts: bool = field(default=True, compare=False)
    """False if the server sends all of it, whatever span is asked for."""


Listing = dict[str, ObjectState | None]
"""The state of each object, by its address. A folder has None."""


class Failure(Exception):
    """One request has failed. The reason holds no credential.

    `may_pass` says that another try is worth making, and `wait` how many seconds the server asks
    for before that.
    """

    def __init__(
        self, reason: str, status: int | None = None, *, may_pass: bool = False, wait: float = 0
    ) -> None:
        super().__init__(reason)
        self.status, self.may_pass, self.wait = status, may_pass, wait

    @classmethod
    def of_status(cls, status: int, detail: str = "", wait: float = 0) -> Failure:
        phrase = HTTPStatus(status).phrase if status in list(HTTPStatus) else ""
        reason = f"HTTP {status} {phrase}".strip() + (f" ({detail})" if detail else "")
        return cls(reason, status, may_pass=status in _WORTH_ANOTHER_TRY, wait=wait)


class StorageError(PropagateError):
    """A request has failed for good."""

    status: int | None = None

    @property
    def is_not_found(self) -> bool:
        return self.status in (NOT_FOUND, HTTPStatus.GONE)


class Changed(PropagateError):
    """An input is no longer what it was when it was opened."""

    @classmethod
    def of(cls, path: str) -> Changed:
        return cls(f"{display_name(path)} has changed since it was opened. Open it again.")


class Taken(PropagateError):
    """An output exists, and may not be replaced."""

    @classmethod
    def of(cls, path: str) -> Taken:
        return cls(f"{display_name(path)} exists. Add `overwrite=True` to replace it.")


class Service(Protocol):
    """Makes the requests for one protocol. Each raises `StorageError` after its last try."""

    def state(self, address: str) -> ObjectState: ...

    def read(self, address: str, span: Span | None, expected: ObjectState | None) -> bytes:
        """The bytes of a span, or all. Raises `Changed` if the object is not as expected."""

    def listing(self, folder: str, start: str, deep: bool, most: int | None) -> Listing | None:
        """The entries of a folder whose names begin with `start`; with `deep`, at any depth.

        None if the protocol cannot list, or if it gave up after `most` entries.
        """

    def write(
        self, address: str, source: str | bytes, overwrite: bool, before_commit: Callable[[], None]
    ) -> None:
        """Upload a local file or some bytes, whole or not at all.

        Raises `Taken` if the object exists and `overwrite` is false. `before_commit` is called as
        late as can be before the object appears.
        """

    def copy(self, source: str, target: str, size: int) -> bool:
        """Have the server itself copy an object within its bucket. False if it cannot."""

    def delete(self, address: str) -> None:
        """Remove an object, if it is there."""


def with_retries(
    request: Callable[[], Result], action: str, address: str, settings: Settings
) -> Result:
    """Make a request until it succeeds, with about twice the pause after each failure.

    `action` is the verb for the error's message. A server that keeps stalling gets fewer tries.
    """
    most_retries = settings.number("GDAL_HTTP_MAX_RETRY")
    first_pause = settings.number("GDAL_HTTP_RETRY_DELAY")
    stall_seconds = settings.number("GDAL_HTTP_CONNECTTIMEOUT")
    tries = stalls = 0
    while True:
        tries += 1
        started = time.monotonic()
        try:
            return awaited(request)
        except Failure as failure:
            reason, status, may_pass = str(failure), failure.status, failure.may_pass
            backoff = first_pause * 2 ** min(tries - 1, 16) * random.uniform(0.5, 1)
            wait = max(failure.wait, backoff)
        if 0 < stall_seconds < time.monotonic() - started:
            stalls += 1
        if not may_pass or tries > most_retries or stalls >= _MOST_STALLS:
            effort = f", after {tries} tries" if tries > 1 else ""
            error = StorageError(f"cannot {action} {display_name(address)}: {reason}{effort}.")
            error.status = status
            raise error  # out here, it is not chained to a library's error, which may quote a key
        pause(min(wait, _LONGEST_PAUSE_SECONDS))


def require_length(content: bytes, span: Span | None) -> bytes:
    if span is not None and len(content) != span[1] - span[0]:
        raise Failure(f"{len(content):,} of {span[1] - span[0]:,} bytes came", may_pass=True)
    return content


def range_header(span: Span | None) -> dict[str, str]:
    """HTTP's way to ask for a span, in which the last byte is included."""
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
