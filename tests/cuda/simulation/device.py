"""The simulated devices. The methods have the names of the CUDA calls that they stand for.

It is as unhelpful as CUDA allows. Queued work runs at the last permitted moment and new memory is
full of junk, so that a missing synchronisation gives wrong data every time.
"""

import ctypes
import itertools
import threading
from collections import Counter, defaultdict, deque

from tests.cuda.simulation.ptx import Kernel

JUNK = b"\xdb"
DEVICES = 2
_GUARD = _ALIGNMENT = 256
_DEFAULT_STREAM = 0
_NOT_READY = 600
_COMPUTE_CAPABILITY = {75: 9, 76: 0}  # by the numbers of the attributes for major and minor
_PAGEABLE, _PINNED, _DEVICE = range(3)


class Heap:
    """Allocations, each followed by a guard that shows writes past its end."""

    def __init__(self):
        self.blocks = {}
        self.allocations = 0

    def allocate(self, size):
        self.allocations += 1
        length = size + _ALIGNMENT + _GUARD
        storage = ctypes.create_string_buffer(JUNK * length, length)
        address = ctypes.addressof(storage) + -ctypes.addressof(storage) % _ALIGNMENT
        self.blocks[address] = size, storage
        return address

    def start_of(self, address):
        blocks = list(self.blocks.items())
        return next((start for start, (size, _) in blocks if 0 <= address - start < size), None)

    def __contains__(self, address):
        return self.start_of(address) is not None

    @property
    def size(self):
        return sum(size for size, _ in list(self.blocks.values()))

    def is_intact(self):
        guards = (ctypes.string_at(a + size, _GUARD) for a, (size, _) in list(self.blocks.items()))
        return all(guard == JUNK * _GUARD for guard in guards)


class Stream:
    def __init__(self, blocking=True):
        self.blocking = blocking
        self.queue = deque()
        self.finished = 0

    @property
    def end(self):
        return self.finished + len(self.queue)

    def run_until(self, position):
        while self.finished < position and self.queue:
            work = self.queue.popleft()
            self.finished += 1
            work()


class Device:
    def __init__(self):
        self.lock = threading.RLock()
        self.errors = []
        self.launches = []
        """The kernel's name and the stream, for each."""
        self.copied = Counter()
        """Bytes, by the kinds of memory that they came from and went to."""
        self.waits = 0
        """Of the host, for a stream or for the whole device."""
        self.memory, self.pinned = Heap(), Heap()
        self.streams = defaultdict(Stream)
        self.launched_on = []
        """The device and the threads in a block, for each launch."""
        self._current, self._owners = threading.local(), {}
        """The device of each stream, module, function and allocation, by its handle or address."""
        self._objects = {}
        self._handles = itertools.count(100)

    def _register(self, thing):
        handle = next(self._handles)
        self._objects[handle], self._owners[handle] = thing, self.getDevice()
        return handle

    def _ignore(self, *args):
        return None

    _ensure_context = moduleUnload = eventDestroy = _ignore

    def setDevice(self, number):
        self._current.number = number

    def getDevice(self):
        """Each thread starts on the first."""
        return getattr(self._current, "number", 0)

    def getDeviceCount(self):
        return DEVICES

    def deviceCanAccessPeer(self, device, peer):
        return 0

    def _stream(self, handle):
        """Each device has a default stream of its own."""
        return handle if handle in self._owners else -self.getDevice()

    def _require_own(self, what, owner):
        if owner not in (None, self.getDevice()):
            self.errors.append(f"device {self.getDevice()} was given {what} of device {owner}")

    def driverGetVersion(self):
        return 12090

    def deviceGetAttribute(self, attribute, device):
        return _COMPUTE_CAPABILITY.get(attribute, 0)

    def getDeviceProperties(self, device):
        return {"name": b"simulated device", "totalGlobalMem": 2**30, "major": 9, "minor": 0}

    # Memory

    def malloc(self, size):
        address = self.memory.allocate(size)
        self._owners[address] = self.getDevice()
        return address

    def _owner_of(self, address):
        return self._owners.get(self.memory.start_of(address))

    def hostAlloc(self, size, flags):
        return self.pinned.allocate(size)

    def free(self, address):
        self.deviceSynchronize()
        del self.memory.blocks[address]

    def freeHost(self, address):
        self.deviceSynchronize()
        del self.pinned.blocks[address]

    def pointerGetMemoryType(self, address):
        return (
            _DEVICE if address in self.memory else _PINNED if address in self.pinned else _PAGEABLE
        )

    def pointerGetAttributes(self, address):
        from cupy_backends.cuda.api.runtime import PointerAttributes

        return PointerAttributes(
            self._owner_of(address) or 0, address, address, self.pointerGetMemoryType(address)
        )

    def memcpyAsync(self, target, source, size, direction, stream):
        kinds = self.pointerGetMemoryType(source), self.pointerGetMemoryType(target)
        self.copied["->".join(("pageable", "pinned", "device")[kind] for kind in kinds)] += size
        # The driver stages pageable memory at once, and waits when that is the target.
        data = ctypes.string_at(source, size) if kinds[0] == _PAGEABLE else source
        self._enqueue(stream, lambda: ctypes.memmove(target, data, size))
        if kinds[1] == _PAGEABLE:
            self.streamSynchronize(stream)

    def memcpy(self, target, source, size, direction):
        self.memcpyAsync(target, source, size, direction, _DEFAULT_STREAM)
        self.streamSynchronize(_DEFAULT_STREAM)

    def memsetAsync(self, address, value, size, stream):
        self._enqueue(stream, lambda: ctypes.memset(address, value, size))

    # Streams and events

    def _enqueue(self, handle, work):
        """The default stream and the blocking ones wait for each other."""
        handle = self._stream(handle)
        own, device = self.streams[handle], self._owners.get(handle, -handle)
        earlier = [
            (other, other.end)
            for key, other in list(self.streams.items())
            if own.blocking
            and other.blocking
            and (key > 0) != (handle > 0)
            and self._owners.get(key, -key) == device
        ]

        def ordered():
            for other, position in earlier:
                other.run_until(position)
            work()

        own.queue.append(ordered)

    def streamCreateWithFlags(self, flags=0, priority=0):
        handle = next(self._handles)
        self.streams[handle] = Stream(blocking=not flags & 1)
        self._owners[handle] = self.getDevice()
        return handle

    streamCreate = streamCreateWithPriority = streamCreateWithFlags

    def streamIsCapturing(self, stream):
        return 0

    def streamSynchronize(self, handle):
        self.waits += 1
        self._enqueue(handle, lambda: None)
        stream = self.streams[self._stream(handle)]
        stream.run_until(stream.end)

    streamDestroy = streamSynchronize

    def deviceSynchronize(self):
        self.waits += 1
        for stream in list(self.streams.values()):
            stream.run_until(stream.end)
        if not self.memory.is_intact():
            self.errors.append("something wrote past the end of an allocation")

    def eventCreateWithFlags(self, flags):
        return self._register((Stream(), 0))

    def eventRecord(self, event, handle):
        stream = self.streams[self._stream(handle)]
        self._objects[event] = stream, stream.end

    def eventQuery(self, event):
        stream, position = self._objects[event]
        return 0 if stream.finished >= position else _NOT_READY

    def eventSynchronize(self, event):
        stream, position = self._objects[event]
        stream.run_until(position)

    def streamWaitEvent(self, handle, event, flags=0):
        stream, position = self._objects[event]
        self._enqueue(handle, lambda: stream.run_until(position))

    # Kernels

    def moduleLoadData(self, ptx):
        return self._register(ptx.decode())

    def moduleGetFunction(self, module, name):
        return self._register(Kernel(self._objects[module], name))

    def launchKernel(self, function, *launch):
        blocks, grid_y, grid_z, threads, block_y, block_z, _, stream, parameters, _ = launch
        if (grid_y, grid_z, block_y, block_z) != (1, 1, 1, 1) or threads > 1024:
            raise NotImplementedError(f"a launch of shape {launch[:6]}")
        kernel = self._objects[function]
        arguments = kernel.capture(parameters)
        self.launches.append((kernel.name, stream))
        self.launched_on.append((self.getDevice(), threads))
        self._require_own("a kernel", self._owners[function])
        self._require_own("a stream", self._owners.get(stream))
        for address in kernel.addresses(parameters):
            self._require_own("memory", self._owner_of(address))

        def run():
            if not kernel.run(arguments, blocks, threads):
                self.errors.append(f"{kernel.name} used a misaligned address")

        self._enqueue(stream, run)
