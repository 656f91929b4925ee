"""Run a graph on a back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from propagate_kernels.calls import Call
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.cuda.availability import (
    give_up_if_broken,
    is_usable,
    require,
    why_not_working,
)
from propagate_kernels.device import Chooser, Device, GpuFailure, GpuOutOfMemory
from propagate_kernels.graph import Array, DeviceArray, Expr, Slot
from propagate_kernels.layers import LayerFold, SomeLayers

T = TypeVar("T")

_fallbacks: ContextVar[set[str] | None] = ContextVar("fallbacks", default=None)


class Evaluation(NamedTuple):
    arrays: list[Array]
    counts: dict[Any, int]
    """By the counters' labels."""


@contextmanager
def noting_fallbacks() -> Iterator[set[str]]:
    """Gathers a warning for each reason why `auto` has passed over a GPU that is there."""
    reasons: set[str] = set()
    token = _fallbacks.set(reasons)
    try:
        yield reasons
    finally:
        _fallbacks.reset(token)


def _note_fallback(reason: str) -> None:
    if (reasons := _fallbacks.get()) is not None:
        reasons.add(f"the CPU was used in place of the GPU, with the same results: {reason}")


def uses_gpu(backend: str) -> bool:
    """Whether this back end computes on a GPU. Here `auto` does wherever one works."""
    if backend != "auto":
        return backend == "cuda"
    if not is_usable():
        return False
    if reason := why_not_working():
        _note_fallback(reason)
    return reason is None


def choose_device(backend: str, resident: bool = False) -> Device:
    """`resident` says that some of the data is on the GPU already."""
    if not uses_gpu(backend):
        return CpuDevice()
    require()
    return _cuda_device()(resident)


@cache
def _cuda_device() -> Callable[[bool], Device]:
    from propagate_kernels.cuda.streaming import CudaDevice

    return CudaDevice


def falling_back(backend: str, work: Callable[[str], T]) -> T:
    """Call `work` with the back end, and under `auto` again with `cpu` if the GPU fails."""
    try:
        return work(backend)
    except GpuFailure as error:
        if backend != "auto":
            raise
        if isinstance(error, GpuOutOfMemory):
            _note_fallback("the GPU ran out of memory. Smaller `chunks` may fit.")
        else:
            give_up_if_broken(reason := str(error).partition("\n")[0])
            _note_fallback(reason)
    return work("cpu")


def evaluate(call: Call, shape: tuple[int, ...], backend: str) -> Evaluation:
    """One launch by itself, with its results on the host."""
    device = choose_device(backend)
    with device.session():
        outs, counts = launch_on(device, call, shape)
        arrays = list(map(device.fetch, outs))
    return Evaluation(arrays, dict(zip(call.labels, counts, strict=True)))


def launch_on(
    device: Device,
    call: Call,
    shape: tuple[int, ...],
    chooser: Chooser | None = None,
    into: Sequence[Array] = (),
) -> tuple[Sequence[DeviceArray], list[int]]:
    """Compute the outputs, and count the pixels where each counter is true, in one pass."""
    args = arguments_on(device, call)
    outs = into or [device.empty(shape, dtype) for dtype in call.listing.output_dtypes]
    return outs, device.launch(call.listing, args, outs, chooser)


def arguments_on(device: Device, call: Call) -> list[DeviceArray]:
    """A call's arguments. Each array is loaded once, however many kernels read it."""
    return _resolved(device, device.load_all(call.arrays), {}, call.arguments)


def _resolved(
    device: Device,
    slots: Sequence[DeviceArray],
    known: dict[Expr, DeviceArray],
    arguments: Sequence[Expr],
) -> list[DeviceArray]:
    for argument in arguments:
        if type(data := argument.payload) is Slot:
            known[argument] = slots[data.position]
        elif type(data) is np.ndarray and not data.ndim:
            known[argument] = data[()]
        elif argument in known:
            continue
        elif isinstance(data, (LayerFold, SomeLayers)):
            known[argument] = data.run(device, partial(_resolved, device, slots, known))
        else:
            (known[argument],) = device.load_all([data])
    return [known[argument] for argument in arguments]
