"""CUDA's current device and stream belong to a thread. These hand them on to other threads.

Nothing here imports CuPy, or starts CUDA where no GPU can be in use.
"""

import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from propagate_kernels.cuda import availability
from propagate_kernels.device import is_on_gpu
from propagate_kernels.errors import KernelError


class CallersGpu(NamedTuple):
    number: int
    process: str
    """A worker elsewhere has a GPU of its own."""


_chosen: ContextVar[int | None] = ContextVar("chosen GPU", default=None)
_MARK = uuid.uuid4().hex


def _this_process() -> str:
    """Its id alone is often that of a worker in another container."""
    return f"{_MARK} {os.getpid()}"


def callers_gpu(arrays: Sequence[object] = ()) -> CallersGpu | None:
    """That of these arrays, or else the current one. All that this thread has queued is finished.

    Another thread's stream would not wait for that. None if a new thread is as good as this one.
    """
    has_operand_there = any(map(is_on_gpu, arrays))
    if not has_operand_there and not availability.may_be_in_use():
        return None
    cupy, number = sys.modules["cupy"], _gpu_of(arrays)
    try:
        current = cupy.cuda.runtime.getDevice()
        for one in range(cupy.cuda.runtime.getDeviceCount()):
            stream = cupy.cuda.get_current_stream(one)
            # To wait on any other GPU would start it.
            if stream.ptr or (has_operand_there and one in (current, number)):
                with cupy.cuda.Device(one):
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

    token = _chosen.set(number)
    try:
        with cupy.cuda.Device(number):
            yield
    finally:
        _chosen.reset(token)


def adopt_gpu() -> None:
    """For a new thread that has the context of one within `on_gpu`."""
    if (number := _chosen.get()) is not None:
        sys.modules["cupy"].cuda.Device(number).use()


def _gpu_of(arrays: Iterable[object]) -> int | None:
    numbers = sorted({one.device.id for one in arrays if is_on_gpu(one) and one.size})  # type: ignore[attr-defined]
    if len(numbers) > 1:
        raise KernelError(
            f"the operands are on the GPUs {numbers[0]} and {numbers[1]}. Copy them to one, with "
            "cupy.asarray under that device."
        )
    return numbers[0] if numbers else None
