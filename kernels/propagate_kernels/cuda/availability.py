"""Whether CUDA can run in this process, and on which GPU each thread does."""

import contextlib
import ctypes
import functools
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from propagate_kernels.device import GpuFailure, KernelError, is_on_gpu

_INSTALL = (
    "Install the `gpu` extra: pip install 'propagate-raster[gpu]', or '.[gpu]' in a checkout."
)
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100


class Gpu(NamedTuple):
    name: str
    memory: int
    capability: str

    @property
    def description(self) -> str:
        return f"{self.name}, compute capability {self.capability}"


class _Absent(str):
    """A reason that is no fault: this machine is not meant to have a GPU."""


_failures: dict[int, str] = {}
"""By GPU: why it is not used any more."""
_tried: set[int] = set()
_has_started = _is_fork_of_started = False


@functools.cache
def why_unavailable() -> str | None:
    """Why CUDA cannot run and how to mend that; None if it can."""
    global _has_started
    if _is_fork_of_started:
        return (
            "this process was forked after CUDA had started, which CUDA does not survive. Start "
            'processes with the method "spawn" or "forkserver".'
        )
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            return _Absent(f"CuPy is not installed. {_INSTALL}")
        return f"CuPy does not load ({error}). {_INSTALL}"
    no_gpu = _Absent("the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES and nvidia-smi.")
    try:
        if cupy.cuda.runtime.getDeviceCount() == 0:
            return no_gpu
    except RuntimeError as error:
        status = getattr(error, "status", None)
        is_absent = status == _INSUFFICIENT_DRIVER and not _has_driver()
        reason = (
            f"no working NVIDIA driver with a GPU was found ({error}). "
            "Install a driver for CUDA 12 or newer, and check it with nvidia-smi."
        )
        return no_gpu if status == _NO_DEVICE else _Absent(reason) if is_absent else reason
    _has_started = True
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC, CUDA's run-time compiler, does not load ({error}). {_INSTALL}"
    return None


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _has_driver() -> bool:
    return _driver() is not None


def may_be_in_use() -> bool:
    """Whether this thread may have a CUDA context. Asking starts none, which would bar forks."""
    if "cupy" not in sys.modules or _is_fork_of_started:
        return False
    driver, context = _driver(), ctypes.c_void_p()
    return driver is None or (driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and bool(context))


def may_have_gpu() -> bool:
    """Whether there may be a GPU, as far as can be told without importing CuPy."""
    return _has_driver() or ("cupy" in sys.modules and not isinstance(why_unavailable(), _Absent))


def has_started() -> bool:
    return bool(_tried) or may_be_in_use()


@functools.cache
def is_usable() -> bool:
    """Whether `auto` is to try CUDA."""
    return may_have_gpu() and not isinstance(why_unavailable(), _Absent)


def why_not_working() -> str | None:
    """Why the current GPU cannot run. It is tried, since another process may have it to itself."""
    if reason := why_unavailable():
        return reason
    import cupy

    try:
        number = cupy.cuda.runtime.getDevice()
    except RuntimeError as error:
        return f"CUDA does not start ({error})."
    if number not in _tried:
        try:
            cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(256))
        except RuntimeError as error:  # it is tried again, since the card may be free by then
            return f"GPU {number} is busy or does not work ({error}). Check it with nvidia-smi."
        _tried.add(number)
    return _failures.get(number)


def give_up_if_broken(reason: str) -> None:
    """Stop using the current GPU if CUDA now fails every call, as it does after some errors."""
    runtime = sys.modules["cupy"].cuda.runtime
    with contextlib.suppress(RuntimeError):
        number = runtime.getDevice()
        try:
            runtime.deviceSynchronize()
        except RuntimeError:
            _failures[number] = reason


def forget() -> None:
    """Drop all that has been found out."""
    for cached in (why_unavailable, is_usable):
        cached.cache_clear()
    _tried.clear()
    _failures.clear()


def _after_fork() -> None:
    global _is_fork_of_started
    _is_fork_of_started = _has_started
    forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def require() -> None:
    if (reason := why_not_working()) is not None:
        raise GpuFailure(f"the cuda back end cannot run: {reason}")


def current_gpu() -> str:
    from cupy.cuda import runtime

    return _described(runtime.getDevice())


@functools.cache
def _described(number: int) -> str:
    return gpus()[number].description


def gpus() -> list[Gpu]:
    from cupy.cuda import runtime

    properties = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return [
        Gpu(gpu["name"].decode(), gpu["totalGlobalMem"], f"{gpu['major']}.{gpu['minor']}")
        for gpu in properties
    ]


@functools.cache
def versions() -> str:
    import cupy

    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    return f"{cupy.__version__}, NVRTC {nvrtc}, driver {cupy.cuda.runtime.driverGetVersion()}"


# CUDA's current device and stream belong to a thread. These hand them on to other threads.
# Nothing here imports CuPy, or starts CUDA where no GPU can be in use.


class CallersGpu(NamedTuple):
    number: int
    process: str
    """The process in which that number holds. A worker elsewhere has a GPU of its own."""


chosen_gpu: ContextVar[tuple[int, Any] | None] = ContextVar("chosen GPU", default=None)
"""The number of the GPU that new threads adopt, and the session's stream if there is one."""
_MARK = uuid.uuid4().hex


def _this_process() -> str:
    """A unique name. The pid alone is often also that of a worker in another container."""
    return f"{_MARK} {os.getpid()}"


def callers_gpu(arrays: Sequence[object] = ()) -> CallersGpu | None:
    """The GPU of these arrays, or else the current one. None if a new thread needs no telling.

    It waits for all that this thread has queued, since another thread's stream would not.
    """
    has_operand_there = any(map(is_on_gpu, arrays))
    if not has_operand_there and not may_be_in_use():
        return None
    cupy, number = sys.modules["cupy"], _gpu_of(arrays)
    try:
        current = cupy.cuda.runtime.getDevice()
        for ordinal in range(cupy.cuda.runtime.getDeviceCount()):
            stream = cupy.cuda.get_current_stream(ordinal)
            # To wait on any other GPU would start it.
            if stream.ptr or (has_operand_there and ordinal in (current, number)):
                with cupy.cuda.Device(ordinal):
                    stream.synchronize()
    except (RuntimeError, AttributeError) as error:  # the second, if CuPy has failed to load
        if has_operand_there:
            raise KernelError(f"CUDA failed: {error}\nRun `propagate doctor`.") from error
        return None  # the first launch will say why
    if not has_operand_there and current == 0:
        return None
    return CallersGpu(current if number is None else number, _this_process())


@contextmanager
def on_gpu(gpu: CallersGpu | None, arrays: Iterable[object] = ()) -> Iterator[None]:
    """Within this, the arrays' own GPU is the current one, or else the caller's."""
    number = _gpu_of(arrays)
    if number is None and gpu is not None and gpu.process == _this_process():
        number = gpu.number
    if number is None:
        yield
        return
    import cupy

    token = chosen_gpu.set((number, None))
    try:
        with cupy.cuda.Device(number):
            yield
    finally:
        chosen_gpu.reset(token)


def adopt_gpu() -> None:
    """Make a new thread use the GPU and the stream of the thread whose context it has copied."""
    if (chosen := chosen_gpu.get()) is not None:
        number, stream = chosen
        sys.modules["cupy"].cuda.Device(number).use()
        if stream is not None:
            stream.use()


def _gpu_of(arrays: Iterable[object]) -> int | None:
    numbers = sorted({array.device.id for array in arrays if is_on_gpu(array) and array.size})  # type: ignore[attr-defined]
    if len(numbers) > 1:
        raise KernelError(
            f"the operands are on the GPUs {numbers[0]} and {numbers[1]}. Copy them to one, with "
            "cupy.asarray under that device."
        )
    return numbers[0] if numbers else None
