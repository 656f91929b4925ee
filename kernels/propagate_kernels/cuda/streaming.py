"""Move chunks through the GPU, each thread on a stream of its own."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import cupy
import numpy as np

from propagate_kernels.cuda.kernels import arrange, choice_of, in_pieces
from propagate_kernels.cuda.probe import trusted_kernel
from propagate_kernels.device import Choice, Chooser, GpuFailure, GpuOutOfMemory, KernelError
from propagate_kernels.graph import Array, DeviceArray, Listing, Table

PINNED_BYTES = 2**22
_SLICE_BYTES = 2**20

_thread = threading.local()


class _Lane:
    """One thread's way to one GPU: a stream, and the pinned buffer that all its copies go through.

    The buffer is not from CuPy's pool, which rounds blocks up and never gives them back.
    """

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._pool, self._device = cupy.get_default_memory_pool(), cupy.cuda.Device()
        self._pinned, self._used = cupy.cuda.PinnedMemory(PINNED_BYTES), 0
        self._process = os.getpid()

    def __del__(self, get_process: Callable[[], int] = os.getpid) -> None:
        """CuPy's pool caches memory for each stream."""
        if getattr(self, "_process", None) == get_process():
            with self._device:
                self._pool.free_all_blocks(self.stream)

    @property
    def is_in_use(self) -> bool:
        return self._used > 0

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        self._used = 0

    def upload(self, source: Array, target: DeviceArray) -> None:
        """In slices, so that one is on the bus while the next is being staged."""
        stream = cupy.cuda.get_current_stream()
        for start in range(0, source.nbytes, _SLICE_BYTES):
            size = min(_SLICE_BYTES, source.nbytes - start)
            if self._used + size > PINNED_BYTES:
                self.wait()
            staged, self._used = self._pinned.ptr + self._used, self._used + size
            ctypes.memmove(staged, source.ctypes.data + start, size)
            (target.data + start).copy_from_host_async(staged, size, stream)

    def download(self, source: DeviceArray, target: Array) -> None:
        """The stream has sent on all that was staged, before it writes to the buffer."""
        stream = cupy.cuda.get_current_stream()
        for start in range(0, source.nbytes, PINNED_BYTES):
            size = min(PINNED_BYTES, source.nbytes - start)
            (source.data + start).copy_to_host_async(self._pinned.ptr, size, stream)
            self.wait()
            ctypes.memmove(target.ctypes.data + start, self._pinned.ptr, size)


def _own_lane() -> _Lane:
    lanes = _thread.__dict__.setdefault("lanes", {})
    gpu = cupy.cuda.runtime.getDevice()
    if gpu not in lanes:
        lanes[gpu] = _Lane()
    lane: _Lane = lanes[gpu]
    return lane


@contextmanager
def cuda_errors() -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise GpuOutOfMemory(
            f"the GPU ran out of memory ({error}) Use smaller `chunks` or a lower "
            '`num_threads`, or choose `backend="cpu"`.'
        ) from error
    except (
        cupy.cuda.runtime.CUDARuntimeError,
        cupy.cuda.driver.CUDADriverError,
        cupy.cuda.nvrtc.NVRTCError,
        cupy.cuda.compiler.CompileException,
    ) as error:
        raise GpuFailure(f"CUDA failed: {error}\nRun `propagate doctor`.") from error


class CudaDevice:
    """Host arrays go on this thread's own stream, so that its copies overlap another's kernel.

    Resident arrays use the caller's stream instead, which orders the kernel after whatever
    produces them.
    """

    name = "cuda"

    def __init__(self, resident: bool, chooser: Chooser | None = None) -> None:
        self._resident, self._chooser = resident, chooser

    @contextmanager
    def session(self) -> Iterator[None]:
        with cuda_errors():
            self._lane, self._callers_stream = _own_lane(), cupy.cuda.get_current_stream()
            if self._lane.is_in_use:  # by a session around this one, perhaps on another stream
                self._lane.wait()
            with self._callers_stream if self._resident else self._lane.stream:
                try:
                    yield
                finally:
                    self._lane.wait()

    def load_all(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        return list(map(self.load, arrays))

    def load(self, array: DeviceArray) -> DeviceArray:
        if isinstance(array, Table):
            return Table(self.load(array.entries))
        if isinstance(array, cupy.ndarray):
            if not array.dtype.isnative:
                raise KernelError("CuPy misreads big-endian arrays; convert this one on the host")
            if not self._resident:
                self._callers_stream.synchronize()
            return array
        dtype = array.dtype.newbyteorder("=")
        if array.ndim == 0:
            return np.asarray(array, dtype)[()]
        loaded = cupy.empty(array.shape, dtype)
        self._lane.upload(np.ascontiguousarray(array, dtype), loaded)
        return loaded

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return cupy.empty(shape, dtype)

    def launch(
        self, listing: Listing, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
    ) -> list[int]:
        totals = [0] * len(listing.counters)
        for piece in in_pieces(arrange(listing, args, outs)[1]) if outs[0].size else ():
            variant, operands = arrange(listing, piece[: len(args)], piece[len(args) :])
            if self._chooser is not None:
                variant = variant._replace(shape=self._chooser(choice_of(variant, operands)))
            with cuda_errors():
                counts = trusted_kernel(variant, operands)(operands)
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
        return totals

    def choice_for(
        self, listing: Listing, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
    ) -> Choice:
        return choice_of(*arrange(listing, args, outs))

    def wait(self) -> None:
        self._lane.wait()

    def fetch(self, array: DeviceArray) -> DeviceArray:
        if self._resident:
            return array
        result = np.empty(array.shape, array.dtype)
        self._lane.download(cupy.ascontiguousarray(array), result)
        return result
