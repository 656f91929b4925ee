"""Host memory that a GPU can copy from and to while the host goes on. It is reused, and bounded.

It is not from CuPy's pool, which has no limit.
"""

import ctypes
import functools
import math
import threading
from collections import defaultdict
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from propagate_kernels.graph import Array

_SMALLEST_BLOCK, LARGEST_BLOCK = 2**12, 2**26
_VIEWS = np.ndarray, memoryview


class _Lease:
    """The base of an array in a block. The block is free again when its last view has gone."""

    block: Any
    free: list[Any]

    def __del__(self) -> None:
        self.free.append(self.block)


@functools.cache
def _lease_type(size: int) -> Any:
    return type("Lease", (ctypes.c_char * size, _Lease), {})


class PinnedPool:
    """Gives pinned arrays, and beyond its limits ordinary ones, which are copied more slowly."""

    def __init__(self, most_bytes: int = 2**30, largest_block: int = LARGEST_BLOCK) -> None:
        self._room, self._largest_block = most_bytes, largest_block
        self._free: dict[int, list[Any]] = defaultdict(list)
        """The free blocks by their size, which is a power of two."""
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        size = max(_SMALLEST_BLOCK, 1 << (int(math.prod(shape)) * dtype.itemsize - 1).bit_length())
        with self._lock:
            free = self._free[size]
            block = free.pop() if free else self._new_block(size)
        if block is None:
            return np.empty(shape, dtype)
        lease = _lease_type(size).from_address(block.ptr)
        lease.block, lease.free = block, free
        return np.ndarray(shape, dtype, lease)

    def _new_block(self, size: int) -> Any:
        if size > self._largest_block:
            return None
        for free in self._free.values():
            while free and self._room < size:
                self._room += free.pop().size
        if self._room < size:
            return None
        try:
            block = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable)
        except cupy.cuda.runtime.CUDARuntimeError:  # the system has a limit of its own
            return None
        self._room -= size
        return block


def address_of(array: Array) -> int:
    lease = array.base
    return int(lease.block.ptr if isinstance(lease, _Lease) else array.ctypes.data)


def is_pinned(array: Array) -> bool:
    owner: Any = array.base
    while isinstance(owner, _VIEWS):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, _Lease)


POOL = PinnedPool()
