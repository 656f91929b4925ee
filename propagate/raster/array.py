"""Arrays of any of the three kinds that an operand may hold."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy, CuPy or Dask array."""

DType: TypeAlias = np.dtype[Any]


def cut(array: Array, index: tuple[Any, ...]) -> Array:
    """Index an array as if it had been broadcast, while leaving its axes of length 1 alone."""
    parts = (part if n != 1 else slice(None) for part, n in zip(index, array.shape, strict=True))
    return array[(*parts, ...)]


def on_host(array: Array) -> Array:
    return array.get() if hasattr(array, "get") else array


def is_lazy(array: Any) -> bool:
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None
