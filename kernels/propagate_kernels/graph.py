"""The expression graph, and its flat form that serves as a kernel's signature.

Every arithmetic node is one correctly rounded IEEE operation. Nothing is reassociated or
contracted on the way to machine code, which is why all back ends give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
"""A NumPy array or scalar, or a CuPy array, which is used only as far as it is like one."""

DeviceArray: TypeAlias = Any
"""Whatever a back end holds its operands in. CuPy has no types to check against."""

BOOL, F32, F64, I32, U32, I64, U64 = "b1", "f4", "f8", "i4", "u4", "i8", "u8"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Expr:
    """One value per pixel. A Python number that meets a node is compiled in as a constant."""

    op: str
    dtype: str
    args: tuple[Expr, ...] = ()
    payload: Any = None
    """A constant's bits, or an argument's data: an array, a `Slot`, or how to compute it."""

    def _lift(self, other: Expr | float) -> Expr:
        node = other if isinstance(other, Expr) else constant(other, self.dtype)
        if node.dtype != self.dtype:
            raise TypeError(f"cannot combine {self.dtype} with {node.dtype}; convert one")
        return node

    def _binary(self, op: str, other: Expr | float, dtype: str | None = None) -> Expr:
        return Expr(op, dtype or self.dtype, (self, self._lift(other)))

    def __add__(self, other: Expr | float) -> Expr:
        return self._binary("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self._binary("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self._binary("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self._binary("div", other)

    def __and__(self, other: Expr | int) -> Expr:
        return self._binary("and", other)

    def __or__(self, other: Expr | int) -> Expr:
        return self._binary("or", other)

    def __xor__(self, other: Expr | int) -> Expr:
        return self._binary("xor", other)

    def __lshift__(self, bits: Expr | int) -> Expr:
        return self._binary("shl", bits)

    def __rshift__(self, bits: Expr | int) -> Expr:
        return self._binary("shr", bits)

    def __lt__(self, other: Expr | float) -> Expr:
        return self._binary("lt", other, BOOL)

    def __le__(self, other: Expr | float) -> Expr:
        return self._binary("le", other, BOOL)

    def __gt__(self, other: Expr | float) -> Expr:
        return self._lift(other) < self

    def __ge__(self, other: Expr | float) -> Expr:
        return self._lift(other) <= self

    def __neg__(self) -> Expr:
        return Expr("neg", self.dtype, (self,))

    def __abs__(self) -> Expr:
        return Expr("abs", self.dtype, (self,))

    def __invert__(self) -> Expr:
        return self ^ True

    def equals(self, other: Expr | float) -> Expr:
        return self._binary("eq", other, BOOL)

    def isnan(self) -> Expr:
        return ~self.equals(self)

    def fma(self, factor: Expr | float, addend: Expr | float) -> Expr:
        """self·factor + addend with one rounding."""
        return Expr("fma", self.dtype, (self, self._lift(factor), self._lift(addend)))

    def sqrt(self) -> Expr:
        return Expr("sqrt", self.dtype, (self,))

    def to(self, dtype: str) -> Expr:
        """Convert the value. There is no conversion from float to integer."""
        return self if dtype == self.dtype else Expr("convert", dtype, (self,))

    def view(self, dtype: str) -> Expr:
        """Reinterpret the bits."""
        return Expr("view", dtype, (self,))

    def replace(self, condition: Expr, value: Expr | float) -> Expr:
        """`value` where the condition holds, and this node elsewhere."""
        return Expr("select", self.dtype, (condition, self._lift(value), self))

    def detour(self, condition: Expr, value: Expr) -> Expr:
        """As `replace`, for a rare condition. A CPU works out `value` only near where it holds."""
        return Expr("detour", self.dtype, (condition, self._lift(value), self))

    def staged(self) -> Expr:
        """The same number, which a CPU works out for many pixels before it goes on with any.

        A few short loops are faster than one that needs more registers than there are.
        """
        return Expr("staged", self.dtype, (self,))

    def clamp(self, low: Expr | float, high: Expr | float) -> Expr:
        """Limit the value; NaN passes through."""
        raised = self.replace(self < low, low)
        return raised.replace(raised > high, high)


def constant(value: float, dtype: str) -> Expr:
    """A value that is part of the compiled code. It is kept as bits, so that NaN equals itself."""
    return Expr("constant", dtype, payload=int(np.array(value, dtype).view(f"u{dtype[1]}")))


def argument(array: Array) -> Expr:
    """An array or NumPy scalar that is handed to the kernel when it runs."""
    return Expr("argument", array.dtype.str[1:], payload=array)


class Table:
    """A flat, contiguous array that a kernel indexes by itself. It broadcasts as a scalar does."""

    ndim, shape = 0, ()

    def __init__(self, entries: DeviceArray) -> None:
        self.entries, self.dtype = entries, entries.dtype

    @classmethod
    def of(cls, array: Array) -> Table:
        """All of an array, in C order."""
        if not 0 < array.size < 2**31:
            raise ValueError(f"a table cannot have {array.size} entries")
        return cls(array.astype(array.dtype.newbyteorder("="), "C", copy=False).reshape(-1))


class Slot(NamedTuple):
    """The place, among a launch's arrays, of one that is not known when the graph is traced."""

    position: int
    ndim: int


class Shift(NamedTuple):
    """Two single integers: what is added to an index, and the most that is ever added to it."""

    by: Expr
    most: Expr


def gather(entries: Expr, index: Expr, shift: Shift | None = None) -> Expr:
    """A table's entry. Any index outside it gives one of its last, so no other memory is read.

    Gathers that differ only in what they are shifted by share most of the work.
    """
    last = Expr("last", U32, (entries,))
    if shift is None:
        return Expr("gather", entries.dtype, (entries, _at_most(index, last)))
    most = _at_most(shift.most, last)
    inside = _at_most(index, last - most).staged()
    return Expr("gather", entries.dtype, (entries, inside, _at_most(shift.by, most)))


def _at_most(number: Expr, limit: Expr) -> Expr:
    return limit.replace(number.to(U32) < limit, number.to(U32))


def in_order(outputs: Sequence[Expr]) -> Iterator[Expr]:
    """Each node of a graph once, after its arguments."""
    seen, pending = set[Expr](), list(outputs)
    while pending:
        node = pending.pop()
        if waiting := [arg for arg in node.args if arg not in seen]:
            pending += [node, *waiting]
        elif node not in seen:
            seen.add(node)
            yield node


def rebuilt(outputs: Sequence[Expr], change: Callable[[Expr, Expr], Expr]) -> list[Expr]:
    """A graph with each node replaced by `change(node, its copy with the new arguments)`."""
    done: dict[Expr, Expr] = {}
    for node in in_order(outputs):
        args = tuple(done[arg] for arg in node.args)
        done[node] = change(node, Expr(node.op, node.dtype, args) if args else node)
    return [done[node] for node in outputs]


INPUT_OPS = ("argument", "table")
"""The steps whose data the caller gives."""


class Instruction(NamedTuple):
    """A node whose operands are positions in `Listing.steps`."""

    op: str
    dtype: str
    args: tuple[int, ...]
    literal: int = 0
    """A constant's bits, or an argument's position."""


class Listing(NamedTuple):
    """A graph without its data. Equal listings share one compiled kernel."""

    steps: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    counters: tuple[int, ...]
    """Boolean steps whose true pixels are counted instead of stored."""

    @property
    def argument_dtypes(self) -> list[str]:
        inputs = sorted((step.literal, step.dtype) for step in self.steps if step.op in INPUT_OPS)
        return [dtype for _, dtype in inputs]

    @property
    def tables(self) -> set[int]:
        """The positions of the arguments that are tables."""
        return {step.literal for step in self.steps if step.op == "table"}

    @property
    def output_dtypes(self) -> list[str]:
        return [self.steps[position].dtype for position in self.outputs]


def flatten(outputs: Sequence[Expr], counters: Sequence[Expr] = ()) -> tuple[Listing, list[Expr]]:
    """Order the graph and merge its repeats. Also returns the argument nodes, by position."""
    positions: dict[Expr, int] = {}
    steps: dict[Instruction, int] = {}
    arguments: list[Expr] = []
    pending = [*reversed(counters), *reversed(outputs)]
    while pending:
        node = pending.pop()
        if node in positions:
            continue
        if waiting := [arg for arg in node.args if arg not in positions]:
            pending += [node, *reversed(waiting)]
            continue
        literal = node.payload if node.op == "constant" else 0
        if node.op in INPUT_OPS:
            literal = len(arguments)
            arguments.append(node)
        step = Instruction(node.op, node.dtype, tuple(positions[arg] for arg in node.args), literal)
        positions[node] = steps.setdefault(step, len(steps))
    listing = Listing(
        tuple(steps),
        tuple(positions[node] for node in outputs),
        tuple(positions[node] for node in counters),
    )
    return listing, arguments
