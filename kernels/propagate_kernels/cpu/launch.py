"""Run a program over NumPy arrays of any shape, stride and byte order, without copying them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from propagate_kernels.cpu.compiler import compiled, compiler_version, host
from propagate_kernels.cpu.emitter import Access, emit
from propagate_kernels.device import to_host
from propagate_kernels.elementary import lower
from propagate_kernels.graph import Array, Node, Program, Table, flatten
from propagate_kernels.shapes import Choice, Chooser, LaunchShape

_USUAL_NDIM = 3  # shorter loop nests are padded to this, so that they share a compilation
_SHORT_ROW = 8
_SHAPES = tuple(
    LaunchShape(lanes, unroll)
    for lanes in (4, 8, 16, 32)
    for unroll in (1, 2, 4)
    if 8 <= lanes * unroll <= 64
)

Axis = tuple[int, list[int]]
"""One loop: its length, and each operand's stride in bytes."""

_Signature = tuple[Program, tuple[Access, ...], int]
"""What decides a kernel's code: the program, how each operand lies, and the number of loops."""


class CpuDevice:
    """The `Device` of the host, where NumPy's arrays are used as they lie."""

    name = "cpu"

    def __init__(self, chooser: Chooser | None = None) -> None:
        self._chooser = chooser

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def load(self, array: Array) -> Array:
        return to_host(array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def fetch(self, array: Array) -> Array:
        return array

    def launch(self, program: Program, args: Sequence[Array], outs: Sequence[Array]) -> list[int]:
        if outs[0].size == 0:
            return [0] * len(program.counters)
        operands = [*args, *outs]
        loops = _merged(loops_over(operands, outs[0].shape))
        return run_loops(program, operands, loops, self._chooser)

    def choice_for(self, program: Program, args: Sequence[Array], outs: Sequence[Array]) -> Choice:
        operands = [*args, *outs]
        loops = _merged(loops_over(operands, outs[0].shape))
        return _choice(_laid_out(program, operands, loops)[0])

    def wait(self) -> None:
        """A launch has ended when it returns."""


def compute_into(outs: Sequence[Array], outputs: Sequence[Node]) -> None:
    """Fill `outs` with the values of a graph whose arguments are all plain host arrays."""
    program, arguments = flatten(outputs)
    CpuDevice().launch(program, [node.payload for node in arguments], outs)


def loops_over(operands: Sequence[Array | Table], shape: tuple[int, ...]) -> list[Axis]:
    """A loop for each axis of a shape, against which the operands broadcast."""
    strides = [
        np.broadcast_to(one, shape).strides
        if one.ndim and not isinstance(one, Table)
        else (0,) * len(shape)
        for one in operands
    ]
    return [(length, [one[axis] for one in strides]) for axis, length in enumerate(shape)]


def _merged(loops: Sequence[Axis]) -> list[Axis]:
    """Axes become one wherever all operands run on from one into the next."""
    axes: list[Axis] = []
    for length, steps in loops:
        if length == 1:
            continue
        if axes and axes[-1][1] == [step * length for step in steps]:
            length *= axes.pop()[0]
        axes.append((length, steps))
    if axes and axes[-1][0] < _SHORT_ROW:  # too short for a vector: gather along the longest
        axes.sort(key=lambda axis: axis[0])
    return axes


def _laid_out(
    program: Program, operands: Sequence[Array | Table], loops: list[Axis]
) -> tuple[_Signature, list[Array | Table], list[Axis]]:
    """The kernel's signature, the operands as arrays, and the loops as they are padded for it."""
    padding: list[Axis] = [(1, [0] * len(operands))] * (_USUAL_NDIM - len(loops))
    axes = padding + loops
    arrays = [one if isinstance(one, Table) else np.asarray(one) for one in operands]
    _, row_strides = axes[-1]
    accesses = tuple(map(_access, arrays, row_strides))
    return (program, accesses, len(axes)), arrays, axes


def _choice(signature: _Signature) -> Choice:
    cpu = host()
    return Choice(
        "cpu", cpu.name, compiler_version(), signature, LaunchShape(cpu.lanes, 1), _SHAPES
    )


def run_loops(
    program: Program,
    operands: Sequence[Array | Table],
    loops: list[Axis],
    chooser: Chooser | None = None,
) -> list[int]:
    """The last loop is vectorised, and the others run in order. Gives the program's counts."""
    signature, arrays, axes = _laid_out(program, operands, loops)
    shape = chooser(_choice(signature)) if chooser else LaunchShape(host().lanes, 1)
    _, accesses, ndim = signature
    kernel = compiled((signature, shape), lambda _: emit(lower(program), accesses, ndim, *shape))
    entries = [length for length, _ in axes]
    for index, array in enumerate(arrays):
        strides = [steps[index] for _, steps in axes]
        if isinstance(array, Table):
            entries += [array.entries.ctypes.data, *strides[:-1], array.entries.size - 1]
        else:
            entries += [array.ctypes.data, *strides]
    layout = np.array(entries + [0] * len(program.counters), np.int64)
    kernel(layout.ctypes.data)
    return [int(count) for count in layout[len(entries) :]]


def _access(operand: Array | Table, stride: int) -> Access:
    if isinstance(operand, Table):
        return Access("table")
    swapped = not operand.dtype.isnative
    if stride == operand.itemsize:
        return Access("contiguous", swapped)
    return Access("strided" if stride else "uniform", swapped)
