"""Run a program over NumPy arrays of any shape, stride and byte order, without copying them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from propagate_kernels.cpu.compiler import compiled
from propagate_kernels.cpu.emitter import Access, emit
from propagate_kernels.device import to_host
from propagate_kernels.elementary import lower
from propagate_kernels.graph import Array, Program

_USUAL_NDIM = 3  # shorter loop nests are padded to this, so that they share a compilation
_SHORT_ROW = 8

Axis = tuple[int, list[int]]
"""A length, and each operand's stride in bytes."""


class CpuDevice:
    name = "cpu"

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def load(self, array: Array) -> Array:
        return to_host(array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def fetch(self, array: Array) -> Array:
        return array

    def launch(self, program: Program, args: Sequence[Array], outs: Sequence[Array]) -> list[int]:
        counts = [0] * len(program.counters)
        if outs[0].size == 0:
            return counts
        operands = [*map(np.asarray, args), *outs]
        axes = _loop_nest(operands, outs[0].shape)
        accesses = tuple(map(_access, operands, axes[-1][1]))
        kernel = compiled(
            (program, accesses, len(axes)),
            lambda lanes: emit(lower(program), accesses, len(axes), lanes),
        )
        entries = [length for length, _ in axes]
        for index, operand in enumerate(operands):
            entries += [operand.ctypes.data, *(strides[index] for _, strides in axes)]
        table = np.array(entries + counts, np.int64)
        kernel(table.ctypes.data)
        return [int(count) for count in table[len(entries) :]]


def _access(operand: Array, stride: int) -> Access:
    swapped = not operand.dtype.isnative
    if stride == operand.itemsize:
        return Access("contiguous", swapped)
    return Access("strided" if stride else "uniform", swapped)


def _loop_nest(operands: Sequence[Array], shape: tuple[int, ...]) -> list[Axis]:
    """The axes to loop over, merged wherever all operands run on from one into the next."""
    strides = [
        np.broadcast_to(operand, shape).strides if operand.ndim else (0,) * len(shape)
        for operand in operands
    ]
    axes: list[Axis] = []
    for axis, length in enumerate(shape):
        steps = [operand_strides[axis] for operand_strides in strides]
        if length == 1:
            continue
        if axes and axes[-1][1] == [step * length for step in steps]:
            length *= axes.pop()[0]
        axes.append((length, steps))
    if axes and axes[-1][0] < _SHORT_ROW:  # too short for a vector: gather along the longest
        axes.sort(key=lambda axis: axis[0])
    padding: list[Axis] = [(1, [0] * len(operands))] * (_USUAL_NDIM - len(axes))
    return padding + axes
