"""What each of the kernel's methods is asked for, and how it gets the source's pixels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from propagate.engine.positions import Placement
from propagate.engine.program import DTYPES, coded, plain
from propagate.engine.reference import Form
from propagate.numerics.arrays import Array, DType
from propagate.numerics.encoding import Block
from propagate.ops.regrid.geometry import Geometry
from propagate.raster.indexing import Picks, Shape
from propagate_kernels.calls import KernelInput
from propagate_kernels.graph import Expr, Shift, constant
from propagate_kernels.quantization import Coded


@dataclass(frozen=True)
class TargetWindow:
    """A window of the target to fill. Arrays have the stack's dimensions, then rows and columns."""

    geometry: Geometry
    stack: Shape
    rows: Picks
    columns: Picks
    """The target's rows and columns that are wanted."""
    form: Form
    integer_dtype: DType | None
    placement: Placement
    read: Callable[[Picks, Picks], Block]
    """Reads some rows and columns of the source, through the stack."""
    read_on_device: Callable[[Picks, Picks], Block]
    """The same, for a block that only the kernel looks at."""
    piece: Shape
    """The rows and columns to read at a time, where all that are needed would be too many."""
    most_pixels: int
    """How many of the source's pixels may be read at once."""
    threads: int

    def on_kernel_axes(self, array: Array) -> Array:
        """An array on the kernel's axes. One of rows and columns alone holds for all the stack."""
        missing = len(self.placement.dims) - array.ndim
        return self.placement.arranged(array.reshape((1,) * missing + array.shape))

    def numbers(self, array: Array) -> Coded:
        return plain(self.on_kernel_axes(array), self.form)

    def nodata(self) -> Coded:
        if self.form == "integer":
            return self.numbers(np.zeros((1, 1), self.integer_dtype))
        return self.numbers(np.full((1, 1), np.nan, DTYPES[self.form]))


class Maps(NamedTuple):
    """A block whose pixels the kernel decodes wherever it points."""

    tables: Coded
    first: KernelInput
    """Where each map of the stack begins."""

    @classmethod
    def of(cls, block: Block, form: Form, arrange: Callable[[Array], Array]) -> Maps:
        """`arrange` puts an array that varies along the stack on the kernel's axes."""
        *stack, height, width = block.codes.shape
        maps = np.arange(math.prod(stack), dtype=np.int32).reshape(*stack, 1, 1)
        tables = coded(Block(block.codes, block.mask, block.encoding.map_bands(arrange)), form)
        return cls(tables.as_tables(), arrange(maps * np.int32(height * width)))

    def at(self, index: Expr, shift: Shift | None = None) -> Expr:
        """The value at an index within one map."""
        return self.tables.traced(self.first + index, shift)


def nodata_outside(value: Expr, is_inside: Expr) -> Expr:
    """NaN outside. An integer gets 0, since its formula also gets it as a float, with the NaN."""
    return constant(math.nan if value.dtype[0] == "f" else 0, value.dtype).replace(is_inside, value)


def pieces(span: range, length: int) -> list[range]:
    """Cut a span at the multiples of a length, so that no chunk changes the cuts."""
    starts = range(span.start - span.start % length, span.stop, length) if span else ()
    return [range(max(start, span.start), min(start + length, span.stop)) for start in starts]
