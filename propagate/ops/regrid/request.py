"""What each of the kernel's methods is asked for, and how it gets the source's pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from propagate.engine.positions import Placement
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Block, Encoding
from propagate.ops.regrid.geometry import Geometry
from propagate.raster.indexing import Picks, Shape
from propagate_kernels.graph import Node, argument, constant
from propagate_kernels.integers import TracedInteger
from propagate_kernels.interpolation import Tables
from propagate_kernels.quantization import Quantization, dequantize

INTEGER = "integer"


@dataclass(frozen=True)
class Request:
    """A window of the target to fill. Arrays have the stack's dimensions, then rows and columns."""

    geometry: Geometry
    stack: Shape
    rows: Picks
    columns: Picks
    """The target's rows and columns that are wanted."""
    dtype: str
    """The type of the answer, or `INTEGER` for the stored integers."""
    placement: Placement
    read: Callable[[Picks, Picks], Block]
    """Reads some rows and columns of the source, through the stack."""
    piece: Shape
    """The rows and columns to read at a time, where all that are needed would be too many."""
    most_pixels: int
    """How many of the source's pixels may be read at once."""
    in_parallel: Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

    def on_kernel_axes(self, array: Array) -> Array:
        """An array on the kernel's axes. One of rows and columns alone holds for all the stack."""
        missing = len(self.placement.dims) - array.ndim
        return self.placement.arranged(array.reshape((1,) * missing + array.shape))

    def argument(self, array: Array) -> Node:
        return argument(self.on_kernel_axes(array))

    def flags(self, array: Array) -> Node:
        return ~self.argument(array.view("u1")).equals(0)

    def decoded(self, block: Block) -> Node:
        """The values of a block that lies on the target's grid."""
        block = block.map(self.on_kernel_axes)
        if self.dtype == INTEGER:
            return TracedInteger.of(block.codes).node
        quantization = Quantization(**vars(block.encoding))
        return dequantize(block.codes, block.mask, quantization, self.dtype)[0]

    def nodata(self) -> Node:
        if self.dtype != INTEGER:
            return self.argument(np.full((1, 1), np.nan, self.dtype))
        codes = np.zeros((1, 1), self.read(range(0), range(0)).codes.dtype)
        return self.decoded(Block(codes, None, Encoding()))


class Gatherer:
    """Decodes a block's pixels wherever the kernel points. Each index is within one map."""

    def __init__(self, block: Block, dtype: str, arrange: Callable[[Array], Array]) -> None:
        """`arrange` puts an array that varies along the stack on the kernel's axes."""
        shape = block.codes.shape
        self._codes = np.ascontiguousarray(block.codes, block.codes.dtype.newbyteorder("="))
        self._mask = None if block.mask is None else np.broadcast_to(block.mask, shape).copy()
        self._quantization = Quantization(**vars(block.encoding.map_bands(arrange)))
        self._dtype, self._tables = dtype, Tables()
        maps = np.arange(math.prod(shape[:-2]), dtype=np.int32).reshape(*shape[:-2], 1, 1)
        self._first = argument(arrange(maps * np.int32(math.prod(shape[-2:]))))

    def at(self, index: Node) -> Node:
        load = self._tables.at(self._first + index)
        if self._dtype == INTEGER:
            return TracedInteger.of(self._codes, load).node
        return dequantize(self._codes, self._mask, self._quantization, self._dtype, load)[0]


def nodata_outside(value: Node, is_inside: Node) -> Node:
    """NaN outside, or 0 for an integer: its formula is also given its value, which has the NaN."""
    return constant(math.nan if value.dtype[0] == "f" else 0, value.dtype).replace(is_inside, value)


def pieces(span: range, length: int) -> list[range]:
    """Cut a span at the multiples of a length, so that no chunk changes the cuts."""
    starts = range(span.start - span.start % length, span.stop, length) if span else ()
    return [range(max(start, span.start), min(start + length, span.stop)) for start in starts]
