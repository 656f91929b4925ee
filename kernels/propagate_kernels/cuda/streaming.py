"""Move a chunk through the GPU: all its copies and launches are queued, and waited for once."""

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from propagate_kernels.cuda import extremes, pinned
from propagate_kernels.cuda.availability import chosen_gpu
from propagate_kernels.cuda.kernels import CudaLaunch, arrange, choice_of, in_order, in_pieces
from propagate_kernels.cuda.probe import trusted_kernel
from propagate_kernels.device import (
    Choice,
    Chooser,
    Extremes,
    GpuFailure,
    GpuOutOfMemory,
    KernelError,
    read_allocator,
    usual_shape,
)
from propagate_kernels.graph import F64, Array, DeviceArray, Listing, Table

_CUDA_ERRORS = (
    cupy.cuda.runtime.CUDARuntimeError,
    cupy.cuda.driver.CUDADriverError,
    cupy.cuda.nvrtc.NVRTCError,
    cupy.cuda.compiler.CompileException,
)
_COUNTERS = 4096
BATCH_BYTES = 2**24
"""A long series goes up in batches of this size, of which two are under way at a time."""


class _Lane:
    """What one chunk at a time uses. CuPy keeps freed memory for each stream, so lanes are kept."""

    def __init__(self, gpu: int) -> None:
        # It waits for the default stream, since a user's Dask graph may run within a session.
        self.gpu, self.stream = gpu, cupy.cuda.Stream()
        with self.stream:
            self.counters = cupy.zeros(_COUNTERS, "u8")
        self.stream.synchronize()
        self._views: dict[tuple[int, int], DeviceArray] = {}
        self._on_host = cupy.cuda.PinnedMemory(self.counters.nbytes)
        self._counted = (ctypes.c_uint64 * _COUNTERS).from_address(self._on_host.ptr)

    def counters_at(self, first: int, number: int) -> DeviceArray:
        if (view := self._views.get((first, number))) is None:
            view = self._views[first, number] = self.counters[first : first + number]
        return view

    def finish(self, stream: Any, counters: int) -> list[int]:
        """Wait for a stream, give the values of the first `counters`, and set those to zero."""
        if counters:
            self.counters.data.copy_to_host_async(self._on_host.ptr, 8 * counters, stream)
            self.counters.data.memset_async(0, 8 * counters, stream)
        stream.synchronize()
        return self._counted[:counters]


_idle_lanes: dict[int, list[_Lane]] = defaultdict(list)
"""The lanes that no session is using, by the number of their GPU."""


def _idle_lane(gpu: int) -> _Lane:
    try:
        return _idle_lanes[gpu].pop()
    except IndexError:
        return _Lane(gpu)


def _raise_as_failure(error: BaseException) -> None:
    """Raise an error of CUDA's as a `GpuFailure`, and return for any other."""
    if isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        raise GpuOutOfMemory(
            f"the GPU ran out of memory ({error}) Use smaller `chunks` or a lower "
            '`num_threads`, or choose `backend="cpu"`.'
        ) from error
    if isinstance(error, _CUDA_ERRORS):
        raise GpuFailure(f"CUDA failed: {error}\nRun `propagate doctor`.") from error


@contextmanager
def cuda_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _raise_as_failure(error)
        raise


class CudaDevice:
    """Each session has a stream of its own, so that its copies overlap another's kernels.

    Resident arrays use the caller's stream instead, which orders the kernels after whatever
    produces them.
    """

    name = "cuda"

    def __init__(self, resident: bool) -> None:
        self._resident = resident
        self._lock = threading.RLock()
        self._is_busy = False
        self._actions: list[Callable[[], None]] = []
        self._counts: list[tuple[int, list[int]]] = []
        """The lists that the next wait fills in, each with the first of its counters."""
        self._counters_in_use = 0
        self._batch: list[Array] = []
        """Host arrays that the stream may still use, and that must not be reused meanwhile."""
        self._batch_bytes = 0
        self._earlier_batches: deque[tuple[Any, list[Array]]] = deque()
        """The batches that may be under way, each with the event that marks its end."""

    @contextmanager
    def session(self) -> Iterator[None]:
        allocator = read_allocator.set(pinned.POOL.empty)
        try:
            self._lane = lane = _idle_lane(cupy.cuda.runtime.getDevice())
            self._stream = cupy.cuda.get_current_stream() if self._resident else lane.stream
            chosen = chosen_gpu.set((lane.gpu, self._stream))
            try:
                with self._stream:
                    yield
            finally:
                chosen_gpu.reset(chosen)
                self.wait()
                _idle_lanes[lane.gpu].append(lane)  # unless it has failed
        except Exception as error:
            _raise_as_failure(error)
            raise
        finally:
            read_allocator.reset(allocator)

    # Copies

    def load_all(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        if self._batch_bytes >= BATCH_BYTES:
            self._end_batch()
        uploaded: dict[object, DeviceArray] = {}
        return [
            array[()]
            if type(array) is np.ndarray and not array.ndim
            else self._load(array, uploaded)
            for array in arrays
        ]

    def _load(self, array: DeviceArray, uploaded: dict[object, DeviceArray]) -> DeviceArray:
        if isinstance(array, np.ndarray):
            place = pinned.address_of(array), array.shape, array.strides, array.dtype
            if (loaded := uploaded.get(place)) is None:
                loaded = uploaded[place] = self._upload(array, place[0])
            return loaded
        if isinstance(array, Table):
            return Table(self._load(array.entries, uploaded))
        if not array.dtype.isnative:
            raise KernelError("CuPy misreads big-endian arrays; convert this one on the host")
        return array

    def _upload(self, array: Array, address: int) -> DeviceArray:
        is_plain = array.flags.c_contiguous and array.dtype.isnative and array.itemsize <= 8
        if not (is_plain and (pinned.is_pinned(array) or array.nbytes > pinned.LARGEST_BLOCK)):
            dtype = array.dtype.newbyteorder("=") if array.itemsize <= 8 else F64  # longdouble
            staged = pinned.POOL.empty(array.shape, dtype)
            staged[...] = array
            array, address = staged, pinned.address_of(staged)
        loaded = cupy.ndarray(array.shape, array.dtype)
        with self._lock:
            self._is_busy = True
            self._batch.append(array)
            self._batch_bytes += array.nbytes
            loaded.data.copy_from_host_async(address, array.nbytes, self._stream)
        return loaded

    def _end_batch(self) -> None:
        """Close this batch and wait for the one before it, so that the stream stays busy."""
        with self._lock:
            end = self._stream.record(cupy.cuda.Event(disable_timing=True))
            self._earlier_batches.append((end, self._batch))
            self._batch, self._batch_bytes = [], 0
            if len(self._earlier_batches) > 1:
                self._earlier_batches[0][0].synchronize()
                self._earlier_batches.popleft()

    def fetch(self, array: DeviceArray) -> Array:
        if not array.flags.c_contiguous:
            array = array.copy()
        result = pinned.POOL.empty(array.shape, array.dtype)
        with self._lock:
            self._is_busy = True
            self._batch.append(result)
            array.data.copy_to_host_async(pinned.address_of(result), array.nbytes, self._stream)
        return result

    # Launches

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return cupy.ndarray(shape, dtype)

    def launch(
        self,
        listing: Listing,
        args: Sequence[DeviceArray],
        outs: Sequence[DeviceArray],
        chooser: Chooser | None = None,
    ) -> list[int]:
        launches = in_pieces(arrange(listing, args, outs)) if outs[0].size else []
        if chooser is not None and chooser is not usual_shape:
            launches = [launch.shaped(chooser(choice_of(launch))) for launch in launches]
        return self._queue(launches, len(listing.counters))

    def update(
        self,
        listing: Listing,
        args: Sequence[DeviceArray],
        states: Sequence[DeviceArray],
        count: int,
    ) -> None:
        if states[0].size and count:
            self._queue(in_pieces(in_order(listing, args, states, count)), len(listing.counters))

    def updating(
        self,
        listing: Listing,
        args: Sequence[DeviceArray],
        states: Sequence[DeviceArray],
        count: int,
    ) -> Callable[[], None]:
        launches = in_pieces(in_order(listing, args, states, count))

        def queue() -> None:
            self._queue(launches, 0)

        return queue

    def _queue(self, launches: Sequence[CudaLaunch], counters: int) -> list[int]:
        try:
            with self._lock:
                counts, on_device = self._take_counters(counters)
                for launch in launches:
                    trusted_kernel(launch)(launch, on_device)
        except Exception as error:  # a sweep goes on after a shape that fails
            _raise_as_failure(error)
            raise
        return counts

    def _take_counters(self, number: int) -> tuple[list[int], DeviceArray]:
        """A list that the next wait fills, and the zeros on the device that it is filled from."""
        if self._counters_in_use + number > _COUNTERS:
            self.wait()
        self._is_busy, first, counts = True, self._counters_in_use, [0] * number
        self._counters_in_use += number
        self._counts.append((first, counts))
        return counts, self._lane.counters_at(first, number) if number else None

    def extremes(
        self, values: DeviceArray, nodata: int | None, take: Callable[[Extremes], None]
    ) -> None:
        dtype = values.dtype
        with self._lock:
            counts, on_device = self._take_counters(extremes.COUNTERS)
            extremes.launch(values, nodata, on_device)
            self.then(lambda: take(extremes.from_counts(counts, dtype)))

    def choice_for(
        self, listing: Listing, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
    ) -> Choice:
        return choice_of(arrange(listing, args, outs))

    # Waiting

    def then(self, action: Callable[[], None]) -> None:
        with self._lock:
            self._is_busy = True
            self._actions.append(action)

    def wait(self) -> None:
        with self._lock:
            if not self._is_busy:
                return
            numbers = self._lane.finish(self._stream, self._counters_in_use)
            for first, counts in self._counts:
                counts[:] = numbers[first : first + len(counts)]
            actions, self._actions = self._actions, []
            self._is_busy, self._counts, self._counters_in_use = False, [], 0
            self._batch, self._batch_bytes = [], 0
            self._earlier_batches.clear()
            for action in actions:
                action()
