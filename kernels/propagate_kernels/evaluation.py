"""Run a graph on a back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.cuda.availability import (
    give_up_if_broken,
    is_usable,
    require,
    why_not_working,
)
from propagate_kernels.device import Device
from propagate_kernels.errors import GpuFailure, GpuOutOfMemory
from propagate_kernels.folds import Fold
from propagate_kernels.graph import Array, DeviceArray, Node, Table, flatten
from propagate_kernels.layers import Taken
from propagate_kernels.shapes import Chooser

T = TypeVar("T")

_fallbacks: ContextVar[set[str] | None] = ContextVar("fallbacks", default=None)


class Evaluation(NamedTuple):
    arrays: list[Array]
    counts: list[int]
    backend: str
    """The back end that ran."""


@contextmanager
def noting_fallbacks() -> Iterator[set[str]]:
    """Gathers a warning for each reason why `auto` has passed over a GPU that is there."""
    found: set[str] = set()
    token = _fallbacks.set(found)
    try:
        yield found
    finally:
        _fallbacks.reset(token)


def _note_fallback(reason: str) -> None:
    if (found := _fallbacks.get()) is not None:
        found.add(f"the CPU was used in place of the GPU, with the same results: {reason}")


def uses_gpu(backend: str) -> bool:
    """Whether this back end computes on a GPU. `auto` is decided in the process that computes."""
    if backend != "auto":
        return backend == "cuda"
    if not is_usable():
        return False
    if reason := why_not_working():
        _note_fallback(reason)
    return reason is None


def choose_device(backend: str, resident: bool = False, chooser: Chooser | None = None) -> Device:
    if not uses_gpu(backend):
        return CpuDevice(chooser)
    require()
    from propagate_kernels.cuda.streaming import CudaDevice

    return CudaDevice(resident, chooser)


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


def evaluate(
    outputs: Sequence[Node],
    shape: tuple[int, ...],
    backend: str,
    *,
    counters: Sequence[Node] = (),
    resident: bool = False,
    chooser: Chooser | None = None,
) -> Evaluation:
    """Compute the outputs, and count the pixels where each counter is true, in one pass.

    `resident` says that the data is on the GPU already, and that CUDA results should stay there.
    """
    program, arguments = flatten(outputs, counters)

    def on(chosen: str) -> Evaluation:
        device = choose_device(chosen, resident, chooser)
        with device.session():
            args = list(map(Arguments(device).resolve, arguments))
            outs = [device.empty(shape, dtype) for dtype in program.output_dtypes]
            counts = device.launch(program, args, outs)
            arrays = [device.fetch(out) for out in outs]
        return Evaluation(arrays, counts, device.name)

    # What lies on a GPU that has failed cannot be had back either.
    return falling_back("cuda" if resident and backend == "auto" else backend, on)


class Arguments:
    """Loads or computes each argument once, however many of the kernels read it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._arrays: dict[Node, DeviceArray] = {}

    def resolve(self, node: Node) -> DeviceArray:
        if node not in self._arrays:
            if isinstance(node.payload, Fold | Taken):
                self._arrays[node] = node.payload.run(self._device, self.resolve)
            elif isinstance(node.payload, Table):
                self._arrays[node] = Table(self._device.load(node.payload.entries))
            else:
                self._arrays[node] = self._device.load(node.payload)
        return self._arrays[node]
