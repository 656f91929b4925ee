"""Run a listing over NumPy arrays of any shape, stride and byte order, without copying them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from propagate_kernels.calls import Call, Graph, call_for
from propagate_kernels.cpu.compiler import BoundKernel, compiled, compiler_version, host
from propagate_kernels.cpu.emitter import Access, emit
from propagate_kernels.device import Choice, Chooser, Extremes, LaunchShape, to_host
from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.graph import F32, F64, I32, Array, DeviceArray, Expr, Listing, Slot, Table
from propagate_kernels.lowering import lower

_USUAL_NDIM = 3  # shorter loop nests are padded to this, so that they share a compilation
_SHORT_ROW = 8
_COLUMNS = 1024
"""The length of a row of running extremes, which then stays in the first-level cache."""
_PIXELS_IN_FLIGHT = 32
"""Enough to hide the latency of a polynomial's chain of multiplications."""
_ON_HOST = np.ndarray, np.generic, Table
CANDIDATES = tuple(
    LaunchShape(lanes, unroll)
    for lanes in (4, 8, 16, 32)
    for unroll in (1, 2, 4)
    if 8 <= lanes * unroll <= 64
)

_ACCESSES = {
    (pattern, swapped): Access(pattern, swapped)
    for pattern in ("contiguous", "uniform", "strided", "table")
    for swapped in (False, True)
}

Axis = tuple[int, list[int]]
"""One loop: its length, and each operand's stride in bytes."""

_Signature = tuple[Listing, tuple[Access, ...], int]
"""What decides a kernel's code: the listing, how each operand lies, and the number of loops."""


class CpuDevice:
    """The `Device` of the host, where NumPy's arrays are used as they lie."""

    name = "cpu"

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def load_all(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        return [array if isinstance(array, _ON_HOST) else to_host(array) for array in arrays]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def fetch(self, array: Array) -> Array:
        return array

    def launch(
        self,
        listing: Listing,
        args: Sequence[Array],
        outs: Sequence[Array],
        chooser: Chooser | None = None,
    ) -> list[int]:
        if outs[0].size == 0:
            return [0] * len(listing.counters)
        operands = [*args, *outs]
        loops = _merged(loops_over(operands, outs[0].shape))
        (step := _step(listing, operands, loops, chooser)).run()
        return step.take_counts()

    def update(
        self, listing: Listing, args: Sequence[Array], states: Sequence[Array], count: int
    ) -> None:
        if states[0].size and count:
            self.updating(listing, args, states, count)()

    def updating(
        self, listing: Listing, args: Sequence[Array], states: Sequence[Array], count: int
    ) -> Callable[[], None]:
        (*outer, _, last), operands = states[0].shape, [*args, *states]
        is_long = count > 1 and any(step.op in FUNCTIONS for step in listing.steps)
        # Two vectors at a time overlap their long chains of dependent steps.
        chooser = (lambda _: LaunchShape(host().lanes, 2)) if is_long else None
        return _step(listing, operands, loops_over(operands, (*outer, count, last)), chooser).run

    def extremes(self, values: Array, nodata: int | None, take: Callable[[Extremes], None]) -> None:
        flat, whole = values.reshape(-1), values.size - values.size % _COLUMNS
        low, high, valid, infinite = math.inf, -math.inf, 0, 0
        for rows in (flat[:whole].reshape(-1, _COLUMNS), flat[None, whole:]):
            if rows.size:
                (running := RunningExtremes(rows, nodata)).step.run()
                of_rows = running.take()
                low, high = min(low, of_rows[0]), max(high, of_rows[1])
                valid, infinite = valid + of_rows[2], infinite + of_rows[3]
        take((low, high, valid, infinite))

    def choice_for(self, listing: Listing, args: Sequence[Array], outs: Sequence[Array]) -> Choice:
        operands = [*args, *outs]
        loops = _merged(loops_over(operands, outs[0].shape))
        return _choice(_laid_out(listing, operands, loops)[0])

    def then(self, action: Callable[[], None]) -> None:
        action()

    def wait(self) -> None:
        """A launch has ended when it returns."""


def compute_into(outs: Sequence[Array], trace: Callable[..., Graph], *inputs: object) -> None:
    """Fill `outs` with the outputs of `trace(*inputs)`, whose arrays are all on the host."""
    call = call_for(trace, inputs)
    CpuDevice().launch(call.listing, arguments_of(call), outs)


def update_in_order(
    states: Sequence[Array], count: int, update: Callable[..., Graph], *inputs: object
) -> None:
    """Replace each entry of the states `count` times, by the outputs of `update(states, *inputs)`.

    The inputs' arrays broadcast to the states' shape, with that count before the last axis.
    """
    running = tuple([state[..., None, :] for state in states])
    call = call_for(update, (running, *inputs))
    CpuDevice().update(call.listing, arguments_of(call), running, count)


def arguments_of(call: Call) -> list[Array]:
    data = [argument.payload for argument in call.arguments]
    return [call.arrays[datum.position] if isinstance(datum, Slot) else datum for datum in data]


def loops_over(operands: Sequence[DeviceArray], shape: tuple[int, ...]) -> list[Axis]:
    """A loop for each axis of a shape, against which the operands broadcast."""
    loops = [(length, [0] * len(operands)) for length in shape]
    for number, operand in enumerate(operands):
        for axis in range(-operand.ndim, 0):
            if operand.shape[axis] == shape[axis]:
                loops[axis][1][number] = operand.strides[axis]
            elif operand.shape[axis] != 1:
                raise ValueError(f"cannot broadcast {operand.shape} to {shape}")
    return loops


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
    listing: Listing, operands: Sequence[DeviceArray], loops: list[Axis]
) -> tuple[_Signature, list[int]]:
    """The kernel's signature, and the layout that it is called with; see `emit`."""
    padding: list[Axis] = [(1, [0] * len(operands))] * (_USUAL_NDIM - len(loops))
    lengths, strides_by_axis = zip(*padding, *loops, strict=True)
    layout, accesses = list(lengths), []
    for operand, strides in zip(operands, zip(*strides_by_axis, strict=True), strict=True):
        if isinstance(operand, Table):
            operand, strides = operand.entries, (*strides[:-1], operand.entries.size - 1)
            pattern = "table"
        elif strides[-1] == operand.itemsize:
            pattern = "contiguous"
        else:
            pattern = "strided" if strides[-1] else "uniform"
        accesses.append(_ACCESSES[pattern, not operand.dtype.isnative])
        layout += operand.__array_interface__["data"][0], *strides
    return (listing, tuple(accesses), len(lengths)), layout


def _choice(signature: _Signature) -> Choice:
    cpu = host()
    default = LaunchShape(cpu.lanes, _PIXELS_IN_FLIGHT // cpu.lanes)
    return Choice("cpu", cpu.name, compiler_version(), signature, default, CANDIDATES)


def bind_call(
    call: Call, outs: Sequence[Array], shape: tuple[int, ...], chooser: Chooser | None = None
) -> BoundKernel:
    """Bind a call, with one loop for each axis. An output that broadcasts is written in order."""
    operands = [*arguments_of(call), *outs]
    return _step(call.listing, operands, loops_over(operands, shape), chooser)


def _step(
    listing: Listing, operands: Sequence[Array | Table], loops: list[Axis], chooser: Chooser | None
) -> BoundKernel:
    """The last loop is vectorised. With no chooser, its shape is the quickest to compile."""
    # A NumPy scalar has no address that lasts.
    operands = [
        np.asarray(operand) if isinstance(operand, np.generic) else operand for operand in operands
    ]
    signature, layout = _laid_out(listing, operands, loops)
    shape = chooser(_choice(signature)) if chooser else (host().lanes, 1)
    _, accesses, ndim = signature
    kernel = compiled((signature, shape), lambda: emit(lower(listing), accesses, ndim, *shape))
    return BoundKernel(kernel, layout, operands, len(listing.counters))


class RunningExtremes:
    """Each run of `step` takes what the buffer `rows` now holds into the extremes."""

    def __init__(self, rows: Array, nodata: int | None) -> None:
        self._ends = np.empty((2, 1, rows.shape[1]), F64 if rows.dtype == F64 else F32)
        self._ends[0], self._ends[1] = math.inf, -math.inf
        code, ends = None if nodata is None else self._ends.dtype.type(nodata), tuple(self._ends)
        self.step = bind_call(call_for(_widen_extremes, (ends, rows, code)), ends, rows.shape)

    def take(self) -> Extremes:
        """Give the extremes so far, and start afresh."""
        (valid, infinite), (lows, highs) = self.step.take_counts(), self._ends
        low, high = float(lows.min()), float(highs.max())
        lows[:], highs[:] = math.inf, -math.inf
        return low, high, valid, infinite


def _widen_extremes(ends: Sequence[Expr], values: Expr, nodata: Expr | None) -> Graph:
    low, high = ends
    value = (values if values.dtype in (F32, F64) else values.to(I32)).to(low.dtype)
    is_valid = abs(value) < math.inf if nodata is None else ~value.equals(nodata)
    widened = [
        low.replace(is_valid & (value < low), value),
        high.replace(is_valid & (value > high), value),
    ]
    return Graph(widened, {"valid": is_valid, "infinite": abs(value).equals(math.inf)})
