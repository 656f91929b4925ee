"""A lock made of small files, for places that have no locks: buckets, and some shared disks.

The holder rewrites its file every few seconds. Another run takes over from one that has stopped
doing so by creating the next file in the series, which only one of several can do.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import threading
import time
import uuid
from typing import Protocol

from propagate.errors import PropagateError
from propagate.paths import display_name, within
from propagate.storage.protocols import service_for
from propagate.storage.service import Taken
from propagate.storage.settings import current_settings
from propagate.storage.snapshot import Snapshot
from propagate.storage.waiting import cleaning_up, letting_requests_land, pause, stopped_by

RENEW_SECONDS, EXPIRY_SECONDS = 1.0, 20.0
NAME = "lease-{}"
"""The name of each file in the series, by its number. The highest belongs to the holder."""


class Busy(PropagateError):
    """Another run holds the output."""

    @classmethod
    def of(cls, destination: str) -> Busy:
        return cls(
            f"another run is writing {display_name(destination)}. Wait for it, or choose another "
            "name."
        )


class Folder(Protocol):
    """Where a lease keeps its files."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes, must_be_new: bool) -> bool:
        """Whether the file was written: False if it had to be new, and is not."""

    def delete(self, name: str) -> None: ...


class DiskFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def read(self, name: str) -> bytes | None:
        try:
            with open(os.path.join(self._path, name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes, must_be_new: bool) -> bool:
        try:
            with open(os.path.join(self._path, name), "xb" if must_be_new else "r+b") as file:
                file.write(content)
        except FileExistsError:
            return False
        return True

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self._path, name))


class BucketFolder:
    def __init__(self, address: str) -> None:
        self._address, self._settings = address, current_settings()
        self._service = service_for(address, self._settings)

    def read(self, name: str) -> bytes | None:
        return Snapshot(self._settings).content(within(self._address, name), is_optional=True)

    def write(self, name: str, content: bytes, must_be_new: bool) -> bool:
        try:
            self._service.write(within(self._address, name), content, not must_be_new, lambda: None)
        except Taken:
            return False
        return True

    def delete(self, name: str) -> None:
        self._service.delete(within(self._address, name))


class Lease:
    """One run's hold on an output. `destination` names that output in errors."""

    def __init__(self, folder: Folder, destination: str) -> None:
        self._folder, self._destination = folder, destination
        self._holder = {"run": uuid.uuid4().hex, "machine": _machine(), "process": os.getpid()}
        self._number = 0  # of this run's file in the series
        self._beats = itertools.count()  # so that each renewal changes the file
        self._renewed_at = 0.0
        self._is_over = threading.Event()
        self._is_lost = False
        self._renewer = threading.Thread(target=self._keep_renewing, name="propagate-lease")
        self._renewer.daemon = True

    def acquire(self) -> None:
        """Take the lease, or raise `Busy` as soon as its holder shows a sign of life."""
        last: bytes | None = None
        while True:
            if (content := self._folder.read(NAME.format(self._number))) is not None:
                last, self._number = content, self._number + 1
            elif last is None or self._has_expired(last):
                break
            else:
                last, self._number = None, 0  # it was released, so look again from the start
        self._renewed_at = time.monotonic()
        if not self._folder.write(NAME.format(self._number), self._content(), must_be_new=True):
            raise Busy.of(self._destination)
        # Meanwhile, a third run may have cleared the series and begun a new one.
        if self._read_predecessor() != last or self._is_superseded():
            self._folder.delete(NAME.format(self._number))
            raise Busy.of(self._destination)
        self._renewer.start()

    def _read_predecessor(self) -> bytes | None:
        return self._folder.read(NAME.format(self._number - 1)) if self._number else None

    def _has_expired(self, content: bytes) -> bool:
        """Watch the last holder's file until it expires. False if it is released meanwhile."""
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline and not _has_died_here(content):
            pause(RENEW_SECONDS / 2)
            if (now := self._read_predecessor()) is None:
                return False
            if now != content:
                raise Busy.of(self._destination)
        return True

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"beat": next(self._beats)}).encode()

    def _is_superseded(self) -> bool:
        """Whether another run has replaced this one's file, or has made the next in the series."""
        written = self._folder.read(NAME.format(self._number)) or b""
        is_own = str(self._holder["run"]).encode() in written
        return not is_own or self._folder.read(NAME.format(self._number + 1)) is not None

    def _keep_renewing(self) -> None:
        with stopped_by(self._is_over), letting_requests_land():  # none may follow the release
            while not (self._is_lost or self._is_over.wait(RENEW_SECONDS)):
                with contextlib.suppress(PropagateError, OSError):  # `require_held` will tell
                    self._renew()

    def _renew(self) -> None:
        started = time.monotonic()
        self._is_lost = self._is_lost or self._is_superseded()
        if not self._is_lost:
            self._folder.write(NAME.format(self._number), self._content(), must_be_new=False)
            self._renewed_at = started

    def require_held(self) -> None:
        """Raise `Busy` if another run has taken over, as it may while this process is frozen.

        Call this before each step that others would see.
        """
        if time.monotonic() - self._renewed_at > EXPIRY_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise Busy.of(self._destination)

    def abandon(self) -> None:
        """Stop renewing it, and leave its files."""
        self._is_over.set()
        self._renewer.join()

    def release(self) -> None:
        self.abandon()
        with cleaning_up(), contextlib.suppress(OSError):
            if not self._is_superseded():
                for number in reversed(range(self._number + 1)):
                    self._folder.delete(NAME.format(number))


def _machine() -> str:
    """An id for this machine. Containers on one host may share its name, but not process ids."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        marks += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return uuid.uuid5(uuid.NAMESPACE_OID, " ".join(marks)).hex


def _has_died_here(content: bytes) -> bool:
    """Whether a lease's file names a process of this machine that no longer runs."""
    try:
        holder = json.loads(content)
        if os.name == "posix" and holder["machine"] == _machine():
            os.kill(holder["process"], 0)  # this sends nothing
    except ProcessLookupError:
        return True
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return False
