"""Choose, build and launch the ElementwiseKernel for a program and its operands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cupy

from propagate_kernels.cuda.emitter import WORD_PIXELS, emit_plain, emit_words
from propagate_kernels.elementary import lower
from propagate_kernels.graph import DeviceArray, Program, Table


class Variant(NamedTuple):
    """All that decides which machine code CuPy runs."""

    program: Program
    words: bool
    ndim: int
    layouts: tuple[str, ...]
    """`scalar`, `table`, `contiguous` or `strided`, for the arguments and then the outputs."""


def arrange(
    program: Program, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
) -> tuple[Variant, list[DeviceArray]]:
    """The variant that suits these operands, and the operands as it takes them."""
    shape = outs[0].shape
    operands = [
        cupy.broadcast_to(x, shape) if _is_array(x) and x.shape != shape else x
        for x in (*args, *outs)
    ]
    arrays = [x for x in operands if _is_array(x)]
    flat = all(array.flags.c_contiguous for array in arrays)
    if flat:
        operands = [x.reshape(-1) if _is_array(x) else x for x in operands]
    words = (
        flat
        and any(array.itemsize <= 2 for array in arrays)
        and all(array.data.ptr % min(16, WORD_PIXELS * array.itemsize) == 0 for array in arrays)
    )
    return Variant(program, words, operands[-1].ndim, tuple(map(_layout, operands))), operands


def _is_array(operand: DeviceArray) -> bool:
    return isinstance(operand, cupy.ndarray)


def _layout(operand: DeviceArray) -> str:
    if isinstance(operand, Table):
        return "table"
    if not _is_array(operand):
        return "scalar"
    return "contiguous" if operand.flags.c_contiguous else "strided"


class Kernel:
    """One variant. CuPy compiles it at the first call."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        program = lower(variant.program)
        self._arguments = len(program.argument_dtypes)
        layouts = variant.layouts[: self._arguments]
        is_array = [layout not in ("scalar", "table") for layout in layouts]
        source = emit_words(program, is_array) if variant.words else emit_plain(program)
        # Merging axes would let CuPy compile further code that the probe has not seen.
        self._kernel = cupy.ElementwiseKernel(**source._asdict(), reduce_dims=False)

    def __call__(self, operands: Sequence[DeviceArray]) -> list[int]:
        """Launch on the current stream. Only reading counts waits for it."""
        arrays = [one.entries if isinstance(one, Table) else one for one in operands]
        args, outs = arrays[: self._arguments], arrays[self._arguments :]
        counters = len(self.variant.program.counters)
        if counters:
            outs.append(cupy.zeros(counters, "u8"))
        if self.variant.words:
            pixels = outs[0].size
            self._kernel(*args, pixels, *outs, size=math.ceil(pixels / WORD_PIXELS))
        else:
            self._kernel(*args, *outs)
        return [int(count) for count in outs[-1].get()] if counters else []
