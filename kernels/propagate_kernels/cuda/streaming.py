"""Move chunks through the GPU, each thread on a stream of its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cupy
import cupyx
import numpy as np

from propagate_kernels.cuda.kernels import arrange
from propagate_kernels.cuda.probe import trusted_kernel
from propagate_kernels.errors import KernelError
from propagate_kernels.graph import DeviceArray, Program

_thread = threading.local()


def _own_stream() -> cupy.cuda.Stream:
    """This thread's stream on the current GPU."""
    streams = _thread.__dict__.setdefault("streams", {})
    gpu = cupy.cuda.runtime.getDevice()
    if gpu not in streams:
        streams[gpu] = _Stream()
    return streams[gpu].stream


class _Stream:
    """CuPy's pool caches memory per stream; this gives it back when the thread ends."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._pool = cupy.get_default_memory_pool()

    def __del__(self) -> None:
        self._pool.free_all_blocks(self.stream)


class CudaDevice:
    """Host arrays pass through pinned buffers, so one thread's copies overlap another's kernel.

    Resident arrays use the caller's stream instead, which orders the kernel after whatever
    produces them.
    """

    name = "cuda"

    def __init__(self, resident: bool) -> None:
        self._resident = resident
        self._in_flight: list[DeviceArray] = []  # `set` does not keep its source alive
        self._downloads: list[tuple[DeviceArray, DeviceArray]] = []

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with cupy.cuda.get_current_stream() if self._resident else _own_stream() as stream:
                try:
                    yield
                finally:
                    stream.synchronize()
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise KernelError(
                f"the GPU ran out of memory ({error}) Use smaller `chunks` or a lower "
                '`num_threads`, or choose `backend="cpu"`.'
            ) from error
        except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.compiler.CompileException) as error:
            raise KernelError(f"CUDA failed: {error}\nRun `propagate doctor`.") from error
        # Callers keep results for long, and pinned memory is scarce.
        for pinned, result in self._downloads:
            np.copyto(result, pinned)

    def load(self, array: DeviceArray) -> DeviceArray:
        if isinstance(array, cupy.ndarray):
            if not array.dtype.isnative:
                raise KernelError("CuPy misreads big-endian arrays; convert this one on the host")
            return array
        dtype = array.dtype.newbyteorder("=")
        if array.ndim == 0:
            return np.asarray(array, dtype)[()]
        loaded = cupy.empty(array.shape, dtype)
        if array.size:
            pinned = cupyx.empty_pinned(array.shape, dtype)
            np.copyto(pinned, array)
            self._in_flight.append(pinned)
            loaded.set(pinned)
        return loaded

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return cupy.empty(shape, dtype)

    def launch(
        self, program: Program, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
    ) -> list[int]:
        if outs[0].size == 0:
            return [0] * len(program.counters)
        variant, operands = arrange(program, args, outs)
        return trusted_kernel(variant, operands)(operands)

    def fetch(self, array: DeviceArray) -> DeviceArray:
        if self._resident:
            return array
        result = np.empty(array.shape, array.dtype)
        if array.size:
            pinned = cupyx.empty_pinned(array.shape, array.dtype)
            array.get(out=pinned, blocking=False)
            self._downloads.append((pinned, result))
        return result
