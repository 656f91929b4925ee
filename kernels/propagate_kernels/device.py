"""What a back end provides, the shapes of its launches, and how it fails."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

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
    """The GPU is full but not broken: other work, or this work later, may still fit."""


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


def usual_shape(choice: Choice) -> LaunchShape:
    return choice.default


def describe(shape: LaunchShape, backend: str) -> str:
    if backend == "cuda":
        return f"{shape.width} threads × {shape.depth} pixel{'s' if shape.depth > 1 else ''}"
    return f"{shape.width} lanes × {shape.depth}"


Extremes = tuple[float, float, int, int]
"""The least and the greatest finite value, how many there are, and how many are infinite."""


class Device(Protocol):
    """Memory and launches for one chunk. Work may be queued: read what it gives after a `wait`."""

    name: str

    def session(self) -> AbstractContextManager[None]:
        """Encloses every other call, also those of threads that it starts. It ends with a wait."""

    def load_all(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Arrays and tables where this device's kernels can read them."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def launch(
        self,
        listing: Listing,
        args: Sequence[Array],
        outs: Sequence[Array],
        chooser: Chooser | None = None,
    ) -> list[int]:
        """Fill `outs`, against which `args` broadcast, and return the listing's counts."""

    def update(
        self, listing: Listing, args: Sequence[Array], states: Sequence[Array], count: int
    ) -> None:
        """Replace the states, which are among the `args`, by the outputs for each layer in turn.

        The `count` layers lie along the last axis but one, where the states have the length 1.
        """

    def updating(
        self, listing: Listing, args: Sequence[Array], states: Sequence[Array], count: int
    ) -> Callable[[], None]:
        """A function that does an `update`, for when the same one is done many times."""

    def extremes(self, values: Array, nodata: int | None, take: Callable[[Extremes], None]) -> None:
        """Give `take` the extremes of floats, or of integers with this code for nodata."""

    def choice_for(self, listing: Listing, args: Sequence[Array], outs: Sequence[Array]) -> Choice:
        """What a `launch` with these operands would ask its chooser."""

    def fetch(self, array: Array) -> Array:
        """Bring one of the device's arrays to the host."""

    def then(self, action: Callable[[], None]) -> None:
        """Call this once all that is queued has ended, and before a `wait` returns."""

    def wait(self) -> None:
        """Block until all that is queued has ended."""


Allocator = Callable[[tuple[int, ...], npt.DTypeLike], Array]
read_allocator: ContextVar[Allocator] = ContextVar("allocator", default=np.empty)


def read_buffer(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """An array for a reader to fill. Within a GPU's session, it goes up without another copy."""
    return read_allocator.get()(shape, dtype)


def is_on_gpu(array: object) -> bool:
    """Whether this is a CuPy array, found without importing CuPy."""
    return type(array).__module__.partition(".")[0] == "cupy"


def to_host(array: DeviceArray) -> Array:
    return np.asarray(array.get() if is_on_gpu(array) else array)
