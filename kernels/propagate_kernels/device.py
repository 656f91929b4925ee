"""What a back end provides, the shapes of its launches, and how it fails."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from propagate_kernels.graph import Array, DeviceArray, Listing


class KernelError(Exception):
    """A formula cannot be compiled or run. The message is written for the end user."""


class UnsupportedError(KernelError):
    """A formula uses something that has no kernel."""


class Disagreement(KernelError):
    """A CUDA kernel does not give the CPU's bits. That is a bug, and never a reason to go on."""


class GpuFailure(KernelError):
    """The card or its driver has failed. The CPU could do the same work."""


class GpuOutOfMemory(GpuFailure):
    """Other work, or this work later, may still fit."""


class LaunchShape(NamedTuple):
    width: int
    """Threads in a block on a GPU, and lanes of a vector on a CPU."""
    depth: int
    """Pixels for each thread on a GPU, and vectors for each turn of the loop on a CPU."""


class Choice(NamedTuple):
    """A kernel that is about to be launched, and the shapes that it can take."""

    backend: str
    device: str
    compiler: str
    kernel: Hashable
    """All that decides its code but for the shape. Its `repr` is the same in any process."""
    default: LaunchShape
    candidates: tuple[LaunchShape, ...]


Chooser = Callable[[Choice], LaunchShape]


def describe(shape: LaunchShape, backend: str) -> str:
    if backend == "cuda":
        return f"{shape.width} threads × {shape.depth} pixel{'s' if shape.depth > 1 else ''}"
    return f"{shape.width} lanes × {shape.depth}"


class Device(Protocol):
    """Memory and launches for one evaluation, on one thread."""

    name: str

    def session(self) -> AbstractContextManager[None]:
        """Encloses every other call."""

    def load_all(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Arrays and tables where this device's kernels can read them."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def launch(self, listing: Listing, args: Sequence[Array], outs: Sequence[Array]) -> list[int]:
        """Fill `outs`, against which `args` broadcast, and return the listing's counts."""

    def choice_for(self, listing: Listing, args: Sequence[Array], outs: Sequence[Array]) -> Choice:
        """What that launch would ask its chooser."""

    def wait(self) -> None:
        """Until all that has been launched has ended."""

    def fetch(self, array: Array) -> Array:
        """The array where the caller's inputs were."""


def is_on_gpu(array: object) -> bool:
    """Whether this is a CuPy array, found without importing CuPy."""
    return type(array).__module__.partition(".")[0] == "cupy"


def to_host(array: DeviceArray) -> Array:
    return np.asarray(array.get() if is_on_gpu(array) else array)
