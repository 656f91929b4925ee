"""How a launch is laid over its pixels. That changes its speed, and must change no bit."""

from collections.abc import Callable, Hashable
from typing import NamedTuple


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
