"""What is asked of a server or a bucket, and how a request that fails is tried again."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, Protocol, TypeVar

from propagate.errors import PropagateError
from propagate.paths import display_name
from propagate.storage.settings import Settings
from propagate.storage.waiting import awaited, pause

Result = TypeVar("Result")
Span = tuple[int, int]
"""The first byte, and the one after the last."""

FORBIDDEN, NOT_FOUND = 403, 404
_WORTH_ANOTHER_TRY = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
_LONGEST_PAUSE_SECONDS = 30
_MOST_STALLS = 3


class ObjectState(NamedTuple):
    size: int
    version: str
    """Its ETag, or what else changes whenever its content does."""
    is_sure: bool = True
    """False if the server gives no more than a time in whole seconds, or not even that."""


Listing = dict[str, ObjectState | None]
"""By address. A folder has no state."""


class Failure(Exception):
    """Of one request, in words that hold no credential."""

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
    @classmethod
    def of(cls, path: str) -> Changed:
        return cls(f"{display_name(path)} has changed since it was opened. Open it again.")


class Taken(PropagateError):
    @classmethod
    def of(cls, path: str) -> Taken:
        return cls(f"{display_name(path)} exists. Add `overwrite=True` to replace it.")


class Service(Protocol):
    """Each call raises `StorageError` once it has been tried in vain."""

    def state(self, address: str) -> ObjectState: ...

    def read(self, address: str, span: Span | None, expected: ObjectState | None) -> bytes:
        """All of it, if there is no span. Raises `Changed` if it is no longer as expected."""

    def listing(self, folder: str, start: str, deep: bool, most: int | None) -> Listing | None:
        """What is in a folder, and has a name with that start. None if that cannot be told."""

    def write(
        self, address: str, source: str | bytes, overwrite: bool, at_last: Callable[[], None]
    ) -> None:
        """A local file or some bytes, whole or not at all. Raises `Taken` if it may not.

        `at_last` is called as late as can be before the object appears.
        """

    def delete(self, address: str) -> None:
        """It need not be there."""


def with_retries(
    request: Callable[[], Result], action: str, address: str, settings: Settings
) -> Result:
    """After each failure that may pass, the pause is about twice as long."""
    retries, delay = map(settings.number, ("GDAL_HTTP_MAX_RETRY", "GDAL_HTTP_RETRY_DELAY"))
    stall_seconds, tries, stalls = settings.number("GDAL_HTTP_CONNECTTIMEOUT"), 0, 0
    while True:
        tries, started = tries + 1, time.monotonic()
        try:
            return awaited(request)
        except Failure as failure:
            reason, status, may_pass = str(failure), failure.status, failure.may_pass
            wait = max(failure.wait, delay * 2 ** min(tries - 1, 16) * random.uniform(0.5, 1))
        stalls += 0 < stall_seconds < time.monotonic() - started
        if not may_pass or tries > retries or stalls >= _MOST_STALLS:
            effort = f", after {tries} tries" if tries > 1 else ""
            error = StorageError(f"cannot {action} {display_name(address)}: {reason}{effort}.")
            error.status = status
            raise error  # out here, it is not chained to a library's error, which may quote a key
        pause(min(wait, _LONGEST_PAUSE_SECONDS))


def require_length(content: bytes, span: Span | None) -> bytes:
    if span is not None and len(content) != span[1] - span[0]:
        raise Failure(f"{len(content):,} of {span[1] - span[0]:,} bytes came", may_pass=True)
    return content


def root_cause(error: BaseException) -> BaseException:
    """Errors that wrap it quote the request, with its query."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return error
