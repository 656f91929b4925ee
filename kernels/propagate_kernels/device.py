"""What a back end provides."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from propagate_kernels.graph import Array, DeviceArray, Listing
from propagate_kernels.shapes import Choice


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
