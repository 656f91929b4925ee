"""HDF5's shuffle filter, for little-endian machines: all first bytes, then all second ones."""

from functools import reduce
from operator import or_

import numpy as np

from propagate_kernels.calls import Graph
from propagate_kernels.cpu.launch import compute_into
from propagate_kernels.graph import Array, Expr

_WORTH_A_KERNEL = 2**15
"""In bytes. NumPy's transpose is many times slower for each, but has less to set up."""


def shuffled(values: Array) -> Array:
    """A row of bytes for each place within a value."""
    size, flat = values.itemsize, np.ascontiguousarray(values).reshape(-1)
    if size == 1 or flat.nbytes < _WORTH_A_KERNEL:
        return np.ascontiguousarray(flat.view("u1").reshape(-1, size).T)
    planes = np.empty((size, flat.size), "u1")
    compute_into(list(planes), _bytes_of, flat.view(f"u{size}"))
    return planes


def unshuffled(planes: Array) -> Array:
    """The bytes of one value after another, from the rows that `shuffled` gives."""
    size, count = planes.shape
    if size == 1 or planes.nbytes < _WORTH_A_KERNEL:
        return planes.T.ravel()
    words = np.empty(count, f"u{size}")
    compute_into([words], words_from, *planes)
    return words.view("u1")


def _bytes_of(words: Expr) -> Graph:
    return Graph([(words >> 8 * k).to("u1") for k in range(int(words.dtype[1]))])


def words_from(*planes: Expr) -> Graph:
    """Unsigned integers with one byte from each plane, the least significant first."""
    return Graph(
        [reduce(or_, [one.to(f"u{len(planes)}") << 8 * k for k, one in enumerate(planes)])]
    )
