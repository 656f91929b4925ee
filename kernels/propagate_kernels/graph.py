"""The expression graph, and its flat form that serves as a kernel's signature.

Every arithmetic node is one correctly rounded IEEE operation. Nothing is reassociated or
contracted on the way to machine code, which is why all back ends give the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
"""A NumPy array or scalar, or a CuPy array, which is used only as far as it is like one."""

DeviceArray: TypeAlias = Any
"""Whatever a back end holds its operands in. CuPy has no types to check against."""

BOOL, F32, F64, I32, U32, I64, U64 = "b1", "f4", "f8", "i4", "u4", "i8", "u8"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One value per pixel. A Python number that meets a node is compiled in as a constant."""

    op: str
    dtype: str
    args: tuple[Node, ...] = ()
    payload: Any = None
    """A constant's bits, or an argument's data: an array, a `Table`, a `Fold` or a `Taken`."""

    def _lift(self, other: Node | float) -> Node:
        node = other if isinstance(other, Node) else constant(other, self.dtype)
        if node.dtype != self.dtype:
            raise TypeError(f"cannot combine {self.dtype} with {node.dtype}; convert one")
        return node

    def _binary(self, op: str, other: Node | float, dtype: str | None = None) -> Node:
        return Node(op, dtype or self.dtype, (self, self._lift(other)))

    def __add__(self, other: Node | float) -> Node:
        return self._binary("add", other)

    def __sub__(self, other: Node | float) -> Node:
        return self._binary("sub", other)

    def __mul__(self, other: Node | float) -> Node:
        return self._binary("mul", other)

    def __truediv__(self, other: Node | float) -> Node:
        return self._binary("div", other)

    def __and__(self, other: Node | int) -> Node:
        return self._binary("and", other)

    def __or__(self, other: Node | int) -> Node:
        return self._binary("or", other)

    def __xor__(self, other: Node | int) -> Node:
        return self._binary("xor", other)

    def __lshift__(self, bits: Node | int) -> Node:
        return self._binary("shl", bits)

    def __rshift__(self, bits: Node | int) -> Node:
        return self._binary("shr", bits)

    def __lt__(self, other: Node | float) -> Node:
        return self._binary("lt", other, BOOL)

    def __le__(self, other: Node | float) -> Node:
        return self._binary("le", other, BOOL)

    def __gt__(self, other: Node | float) -> Node:
        return self._lift(other) < self

    def __ge__(self, other: Node | float) -> Node:
        return self._lift(other) <= self

    def __neg__(self) -> Node:
        return Node("neg", self.dtype, (self,))

    def __abs__(self) -> Node:
        return Node("abs", self.dtype, (self,))

    def __invert__(self) -> Node:
        return self ^ True

    def equals(self, other: Node | float) -> Node:
        return self._binary("eq", other, BOOL)

    def isnan(self) -> Node:
        return ~self.equals(self)

    def fma(self, factor: Node | float, addend: Node | float) -> Node:
        """self·factor + addend with one rounding, in float32."""
        return Node("fma", self.dtype, (self, self._lift(factor), self._lift(addend)))

    def sqrt(self) -> Node:
        return Node("sqrt", self.dtype, (self,))

    def to(self, dtype: str) -> Node:
        """Convert the value. There is no conversion from float to integer."""
        return self if dtype == self.dtype else Node("convert", dtype, (self,))

    def view(self, dtype: str) -> Node:
        """Reinterpret the bits."""
        return Node("view", dtype, (self,))

    def replace(self, condition: Node, value: Node | float) -> Node:
        """`value` where the condition holds, and this node elsewhere."""
        return Node("select", self.dtype, (condition, self._lift(value), self))

    def clamp(self, low: Node | float, high: Node | float) -> Node:
        """Limit the value; NaN passes through."""
        raised = self.replace(self < low, low)
        return raised.replace(raised > high, high)


def constant(value: float, dtype: str) -> Node:
    """A value that is part of the compiled code. It is kept as bits, so that NaN equals itself."""
    return Node("constant", dtype, payload=int(np.array(value, dtype).view(f"u{dtype[1]}")))


def argument(array: Array) -> Node:
    """An array or NumPy scalar that is handed to the kernel when it runs."""
    return Node("argument", array.dtype.str[1:], payload=array)


@dataclass(frozen=True)
class Table:
    """A flat, contiguous array that a kernel indexes by itself. It broadcasts as a scalar does."""

    entries: DeviceArray
    ndim: ClassVar[int] = 0
    shape: ClassVar[tuple[int, ...]] = ()


def table(array: Array) -> Node:
    """All of a host array, in C order, for `gather`."""
    if not 0 < array.size < 2**31:
        raise ValueError(f"a table cannot have {array.size} entries")
    entries = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    return Node("table", entries.dtype.str[1:], payload=Table(entries))


def gather(entries: Node, index: Node) -> Node:
    """A table's entry. Any index outside it gives the last, so no other memory is ever read."""
    return Node("gather", entries.dtype, (entries, index.to(U32)))


GIVEN = ("argument", "table")
"""The steps whose data the caller gives."""


class Step(NamedTuple):
    """A node whose operands are positions in `Program.steps`."""

    op: str
    dtype: str
    args: tuple[int, ...]
    literal: int = 0
    """A constant's bits, or an argument's position."""


class Program(NamedTuple):
    """A graph without its data. Equal programs share one compiled kernel."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    counters: tuple[int, ...]
    """Boolean steps whose true pixels are counted instead of stored."""

    @property
    def argument_dtypes(self) -> list[str]:
        found = sorted((step.literal, step.dtype) for step in self.steps if step.op in GIVEN)
        return [dtype for _, dtype in found]

    @property
    def tables(self) -> set[int]:
        """The positions of the arguments that are tables."""
        return {step.literal for step in self.steps if step.op == "table"}

    @property
    def output_dtypes(self) -> list[str]:
        return [self.steps[position].dtype for position in self.outputs]


def flatten(outputs: Sequence[Node], counters: Sequence[Node] = ()) -> tuple[Program, list[Node]]:
    """Order the graph and merge its repeats. Also returns the argument nodes, by position."""
    positions: dict[Node, int] = {}
    steps: dict[Step, int] = {}
    arguments: list[Node] = []
    pending = [*reversed(counters), *reversed(outputs)]
    while pending:
        node = pending.pop()
        if node in positions:
            continue
        if waiting := [arg for arg in node.args if arg not in positions]:
            pending += [node, *reversed(waiting)]
            continue
        literal = node.payload if node.op == "constant" else 0
        if node.op in GIVEN:
            literal = len(arguments)
            arguments.append(node)
        step = Step(node.op, node.dtype, tuple(positions[arg] for arg in node.args), literal)
        positions[node] = steps.setdefault(step, len(steps))
    program = Program(
        tuple(steps),
        tuple(positions[node] for node in outputs),
        tuple(positions[node] for node in counters),
    )
    return program, arguments
