"""Read a window of a store's variable straight from its chunks, within the task that needs it.

Only the usual codecs are understood. Any other, and a window with a missing chunk, is left to the
store's own library.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from propagate.formats.handles import partly_used
from propagate.numerics.arrays import Array, DType
from propagate.raster.indexing import Shape, Window, ceil_div, extent, overlap
from propagate_kernels.device import read_buffer

LARGEST_CHUNK = 2**28
"""In bytes."""


class ChunkLayout(Protocol):
    """How a variable is cut into chunks, and the way to their bytes."""

    @property
    def shape(self) -> Shape: ...
    @property
    def chunk(self) -> Shape: ...
    @property
    def dtype(self) -> DType:
        """With the byte order that is stored."""

    def decompressed(self, index: Shape) -> bytes | memoryview | None:
        """All of one chunk, in C order. `index` counts chunks along each axis."""


class ChunkedVariable(Hashable, Protocol):
    """A variable as a cache's key: it is small when pickled, and differs for each opening."""

    def layout(self) -> ChunkLayout | None: ...


Selection = tuple[int | slice, ...]
"""An index along each axis of a stored variable, for the part that `band=` has chosen."""


def in_whole(window: Window, selection: Selection, shape: Shape) -> Window:
    """A window of the selection, as a window of the whole variable."""
    parts, whole = iter(window), []
    for size, chosen in zip(shape, selection, strict=True):
        if isinstance(chosen, int):
            whole.append(slice(chosen, chosen + 1))
        else:
            entries = range(size)[chosen][next(parts)]
            whole.append(slice(entries.start, entries.stop))
    return tuple(whole)


@dataclass(frozen=True)
class DirectReader:
    """Reads windows from a variable's chunks, and gives None where its library must."""

    variable: ChunkedVariable
    shape: Shape
    dtype: DType
    """Both as the library gives them. A layout that disagrees is not used."""

    def read(self, window: Window) -> Array | None:
        layout = self.variable.layout()
        if not layout or layout.shape != self.shape or layout.dtype.newbyteorder("=") != self.dtype:
            return None
        along_axes = [
            [
                (number, *overlap(part, number * step, step), min(step, size - number * step))
                for number in range(part.start // step, ceil_div(part.stop, step))
            ]
            for part, step, size in zip(window, layout.chunk, layout.shape, strict=True)
        ]
        out = read_buffer(extent(window), self.dtype)
        for along in itertools.product(*along_axes):
            index, in_window, in_chunk, filled = zip(*along, strict=True)
            key = self.variable, index
            stored = partly_used.take_all([key]).get(key) or layout.decompressed(index)
            if stored is None or len(stored) != layout.dtype.itemsize * math.prod(layout.chunk):
                return None
            values: Array = np.frombuffer(stored, layout.dtype).reshape(layout.chunk)[in_chunk]
            if values.shape != filled:
                partly_used.keep(key, stored)
            elif values.shape == out.shape == layout.chunk and layout.dtype.isnative:
                return values
            out[in_window] = values
        return out
