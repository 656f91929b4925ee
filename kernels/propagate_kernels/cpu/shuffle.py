"""HDF5's shuffle filter, for little-endian machines: all first bytes, then all second ones."""

from functools import reduce
from operator import or_

import numpy as np

from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.graph import Array, argument, flatten

_WORTH_A_KERNEL = 2**15
"""Bytes. NumPy's transpose is many times slower for each, but has less to set up."""


def shuffled(values: Array) -> Array:
    """A row of bytes for each place within a value."""
    size, flat = values.itemsize, np.ascontiguousarray(values).reshape(-1)
    if size == 1 or flat.nbytes < _WORTH_A_KERNEL:
        return np.ascontiguousarray(flat.view("u1").reshape(-1, size).T)
    words, planes = argument(flat.view(f"u{size}")), np.empty((size, flat.size), "u1")
    program, nodes = flatten([(words >> 8 * k).to("u1") for k in range(size)])
    CpuDevice().launch(program, [node.payload for node in nodes], list(planes))
    return planes


def unshuffled(planes: Array) -> Array:
    """The bytes of one value after another, from such rows."""
    size, count = planes.shape
    if size == 1 or planes.nbytes < _WORTH_A_KERNEL:
        return planes.T.ravel()
    words = np.empty(count, f"u{size}")
    parts = [argument(plane).to(f"u{size}") << 8 * k for k, plane in enumerate(planes)]
    program, nodes = flatten([reduce(or_, parts)])
    CpuDevice().launch(program, [node.payload for node in nodes], [words])
    return words.view("u1")
