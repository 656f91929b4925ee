"""Run a graph on a back end."""

from collections.abc import Sequence
from typing import NamedTuple

from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.cuda.availability import is_usable, require
from propagate_kernels.device import Device
from propagate_kernels.folds import Fold
from propagate_kernels.graph import Array, DeviceArray, Node, Table, flatten
from propagate_kernels.layers import Taken


class Evaluation(NamedTuple):
    arrays: list[Array]
    counts: list[int]
    backend: str
    """The back end that ran."""


def choose_device(backend: str, resident: bool = False) -> Device:
    """`auto` is decided here, in the process that computes."""
    if backend == "cpu" or (backend == "auto" and not is_usable()):
        return CpuDevice()
    require()
    from propagate_kernels.cuda.streaming import CudaDevice

    return CudaDevice(resident)


def evaluate(
    outputs: Sequence[Node],
    shape: tuple[int, ...],
    backend: str,
    *,
    counters: Sequence[Node] = (),
    resident: bool = False,
) -> Evaluation:
    """Compute the outputs, and count the pixels where each counter is true, in one pass.

    `resident` says that the data is on the GPU already, and that CUDA results should stay there.
    """
    device = choose_device(backend, resident)
    program, arguments = flatten(outputs, counters)
    with device.session():
        data = _Arguments(device)
        args = [data.resolve(node) for node in arguments]
        outs = [device.empty(shape, dtype) for dtype in program.output_dtypes]
        counts = device.launch(program, args, outs)
        arrays = [device.fetch(out) for out in outs]
    return Evaluation(arrays, counts, device.name)


class _Arguments:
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
