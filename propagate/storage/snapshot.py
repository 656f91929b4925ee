"""Remote objects as they were when they were first seen. No read mixes two versions of one."""

from __future__ import annotations

import io
import itertools
import re
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, BinaryIO, cast

from propagate.limits import LIMITS
from propagate.paths import is_address, split_folder, split_query
from propagate.storage.copies import append_to_copy, local_copy
from propagate.storage.libgdal import GdalFile, is_virtual
from propagate.storage.protocols import service_for
from propagate.storage.service import FORBIDDEN, Changed, ObjectState, Span, StorageError
from propagate.storage.settings import Settings, current_settings
from propagate.storage.waiting import concurrently

if TYPE_CHECKING:
    from propagate.storage.web import WebService

_BLOCK_BYTES = 2**16
_MOST_BLOCKS_AHEAD = 64
_GAP_WORTH_READING = 2**16
_LARGEST_REQUEST = 2**23
_STATES_THAT_TRAVEL = 512
_SIGNED_FOR_ANOTHER = (400, 401)
"""What a server may answer if a query's signature was made for another object."""


class Snapshot:
    """The versions of remote objects, as one opening of an input first saw them.

    It is shared by the threads that read that input.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings, self.token = settings or current_settings(), uuid.uuid4().hex
        self.states: dict[str, ObjectState | None] = {}
        """The state of each address that was looked for. None if it is absent."""
        self.forbidden: set[str] = set()
        """What was taken to be absent, though the server only refused it."""
        self._refuses_the_absent: dict[tuple[str, str], bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Send only the first states. A worker looks up the rest, and a run's end compares all."""
        first = itertools.islice(self.states.copy().items(), _STATES_THAT_TRAVEL)
        return self.__dict__ | {"states": dict(first), "forbidden": set()}

    def require(self, address: str) -> RemoteObject:
        """The object at an address, in its first version. It is an error if there is none."""
        if (state := self.states.get(address)) is None:
            state = service_for(address, self.settings).state(address)
            if self.states.setdefault(address, state) != state:
                raise Changed.of(address)
        return RemoteObject(address, state, self.token, self.settings)

    def find(self, address: str) -> RemoteObject | None:
        """As `require`, but None if the server says that the object is not there."""
        if address in self.states and self.states[address] is None:
            return None
        try:
            return self.require(address)
        except StorageError as error:
            if not self._means_absent(error, address):
                raise
        self.states.setdefault(address, None)
        return None

    def _means_absent(self, error: StorageError, address: str) -> bool:
        """Whether an error says no more than that the object is not there.

        A bucket that may not be listed says "forbidden" of all that it does not have.
        """
        if error.is_not_found:
            return True
        is_signed = bool(split_query(address)[1])
        if error.status not in (FORBIDDEN, *(_SIGNED_FOR_ANOTHER if is_signed else ())):
            return False
        folder, name = split_folder(address)
        kind = folder, re.sub(r"\d", "", name.rpartition(".")[2])
        if kind not in self._refuses_the_absent:
            self._refuses_the_absent[kind] = self._refuses_a_made_up_name(folder, name)
        if self._refuses_the_absent[kind]:
            self.forbidden.add(address)
        return self._refuses_the_absent[kind]

    def _refuses_a_made_up_name(self, folder: str, name: str) -> bool:
        """Whether the server also refuses a name like this one that cannot exist."""
        bare, query = split_query(folder)
        impossible = f"{bare}/{uuid.uuid4().hex}-{name}{query}"
        try:
            service_for(impossible, self.settings).state(impossible)
        except StorageError as error:
            return error.status in (FORBIDDEN, *_SIGNED_FOR_ANOTHER)
        return False

    def find_all(self, addresses: Iterable[str]) -> list[RemoteObject]:
        """The objects that exist among these, looked for side by side."""
        addresses = list(addresses)
        concurrently(self.find, [address for address in addresses if address not in self.states])
        return list(filter(None, map(self.find, addresses)))

    def content(self, address: str, is_optional: bool = False) -> bytes | None:
        """All of an object in one request, or None if it is absent.

        Unless it `is_optional`, only "not found" means that, and "forbidden" is an error.
        """
        expected = self.states.get(address)
        if expected is None and address in self.states:
            return None
        try:
            return service_for(address, self.settings).read(address, None, expected)
        except StorageError as error:
            if expected is not None and error.is_not_found:
                raise Changed.of(address) from None
            may_be_hidden = is_optional and expected is None
            if error.is_not_found or (may_be_hidden and self._means_absent(error, address)):
                return None
            raise

    def file(self, path: str) -> File:
        return self.require(path) if is_address(path) else path


@dataclass(frozen=True)
class RemoteObject:
    """One version of a remote object. A read raises `Changed` if that has been replaced."""

    address: str = field(repr=False)
    state: ObjectState
    token: str
    """The snapshot's token, so that blocks cached for one opening are not served to another."""
    settings: Settings = field(compare=False)

    def read(self, span: Span) -> bytes:
        """The bytes of a span, as far as the object reaches."""
        start, stop = span[0], min(span[1], self.state.size)
        if start >= stop:
            return b""
        if not self.state.comes_in_parts and stop > _BLOCK_BYTES:
            return local_copy(self, self.copy_to)[start:stop]
        try:
            service = service_for(self.address, self.settings)
            return service.read(self.address, (start, stop), self.state)
        except StorageError as error:
            if error.is_not_found:
                raise Changed.of(self.address) from None
            raise

    def copy_to(self, file: IO[bytes]) -> None:
        if not self.state.comes_in_parts:  # only a web server ignores spans
            service = cast("WebService", service_for(self.address, self.settings))
            service.download(self.address, self.state, file)
            return
        for start in range(0, self.state.size, _LARGEST_REQUEST):
            append_to_copy(file, self.read((start, start + _LARGEST_REQUEST)))

    def read_all(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each span. Spans that lie close together come in one request."""
        requests: list[Span] = []
        request_of = {}
        for start, stop in sorted(spans):
            if requests and _is_worth_joining(requests[-1], (start, stop)):
                requests[-1] = requests[-1][0], max(requests[-1][1], stop)
            else:
                requests.append((start, stop))
            request_of[start, stop] = len(requests) - 1
        answers = concurrently(self.read, requests)
        contents = []
        for start, stop in spans:
            number = request_of[start, stop]
            origin = requests[number][0]
            contents.append(answers[number][start - origin : stop - origin])
        return contents


def _is_worth_joining(request: Span, later: Span) -> bool:
    gap, joint_size = later[0] - request[1], later[1] - request[0]
    return gap <= _GAP_WORTH_READING and joint_size <= _LARGEST_REQUEST


File = str | RemoteObject
"""A local path, one of GDAL's such as /vsizip/a.zip/b.tif, or one version of a remote object."""


def open_binary(file: File) -> BinaryIO:
    if isinstance(file, str):
        return cast(BinaryIO, GdalFile(file)) if is_virtual(file) else open(file, "rb")
    return cast(BinaryIO, RemoteFile(file))


def size_of(file: File) -> int:
    with open_binary(file) as opened:
        return opened.seek(0, io.SEEK_END)


class _RecentBlocks:
    """The blocks last fetched. Headers are read in many small steps, and again by each thread."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[RemoteObject, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, source: RemoteObject, number: int) -> bytes | None:
        with self._lock:
            if (source, number) in self._blocks:
                self._blocks.move_to_end((source, number))
            return self._blocks.get((source, number))

    def keep(self, source: RemoteObject, first: int, content: bytes) -> None:
        with self._lock:
            for number, start in enumerate(range(0, len(content), _BLOCK_BYTES), first):
                self._blocks[source, number] = content[start : start + _BLOCK_BYTES]
            while len(self._blocks) > LIMITS.get().remote_blocks:
                self._blocks.popitem(last=False)


_recent = _RecentBlocks()


class RemoteFile(io.RawIOBase):
    """A remote object as a Python file. It reads further ahead the longer it is read in order."""

    def __init__(self, source: RemoteObject) -> None:
        self._source, self._position = source, 0
        self._next_block, self._ahead = -1, 1
        self.failure: BaseException | None = None

    def __exit__(self, *error: object) -> None:
        """Raise any failure again, since the library that was reading may have swallowed it."""
        self.close()
        if self.failure is not None:
            raise self.failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._position, self._source.state.size)[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._position, self._source.state.size
        stop = end if size is None or size < 0 else min(end, start + size)
        try:
            if stop - start > _BLOCK_BYTES * _MOST_BLOCKS_AHEAD:
                content = self._source.read((start, stop))
            else:
                content = self._by_blocks(start, stop) if start < stop else b""
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(content)
        return content

    def _by_blocks(self, start: int, stop: int) -> bytes:
        first, after_last = start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1
        parts = []
        for number in range(first, after_last):
            if (block := _recent.get(self._source, number)) is None:
                parts.append(self._fetched(number, after_last))
                break
            parts.append(block)
        return b"".join(parts)[start - first * _BLOCK_BYTES : stop - first * _BLOCK_BYTES]

    def _fetched(self, first: int, after_last: int) -> bytes:
        is_in_order = first == self._next_block
        self._ahead = min(2 * self._ahead, _MOST_BLOCKS_AHEAD) if is_in_order else 1
        self._next_block = max(after_last, first + self._ahead)
        content = self._source.read((first * _BLOCK_BYTES, self._next_block * _BLOCK_BYTES))
        _recent.keep(self._source, first, content)
        return content
