"""A listing as LLVM IR with explicit vectors, which needs no optimiser passes.

The function takes a layout in int64: the loop's shape; each operand's address and strides in
bytes, arguments first; then the counters. A table has its last index in place of its last stride.
The function walks the rows of the last axis with whole vectors and finishes each one pixel at a
time, so that it never touches memory past a row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from propagate_kernels.graph import BOOL, Instruction, Listing


class Access(NamedTuple):
    """How an operand lies along a row."""

    pattern: str
    """contiguous, uniform, strided or table."""
    swapped: bool = False
    """Whether its bytes are in the other order than the machine's."""


_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"fma": "fma", "sqrt": "sqrt", "abs": "fabs"}
_COMPARISONS = {
    "f": {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"},
    "i": {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"},
    "u": {"lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq"},
}


def emit(
    listing: Listing, accesses: Sequence[Access], ndim: int, lanes: int, unroll: int = 1
) -> str:
    """The IR of `void kernel(int64 *layout)` for a lowered listing. Both counts are powers of 2."""
    return _Emitter(listing, accesses, ndim).module(lanes, unroll)


def _element(dtype: str) -> str:
    return {BOOL: "i1", "f4": "float", "f8": "double"}.get(dtype) or f"i{8 * int(dtype[1])}"


def _conversion(source: str, target: str) -> str:
    if target[0] == "f":
        wider = "fpext" if target > source else "fptrunc"
        return {"f": wider, "i": "sitofp", "u": "uitofp"}[source[0]]
    if target[1] > source[1]:
        return "sext" if source[0] == "i" else "zext"
    return "trunc" if target[1] < source[1] else "bitcast"


class _Emitter:
    """Writes the IR line by line. Most methods give the name of the register with their result."""

    def __init__(self, listing: Listing, accesses: Sequence[Access], ndim: int) -> None:
        self.listing, self.accesses, self.ndim = listing, accesses, ndim
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.lanes = 1
        self.rows: list[str] = []  # each operand's address at the start of the current row
        self.strides: list[list[str]] = []
        self.uniforms: dict[int, str] = {}

    def let(self, instruction: str) -> str:
        """Add an instruction, and give the name of its result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def vector(self, dtype: str) -> str:
        return f"<{self.lanes} x {_element(dtype)}>"

    def start_of(self, operand: int) -> int:
        """Where an operand's address is in the layout. Its strides follow."""
        return self.ndim + operand * (self.ndim + 1)

    def slot(self, index: int) -> str:
        """The address of an entry of the layout."""
        return self.let(f"getelementptr i64, ptr %layout, i64 {index}")

    def entry(self, index: int, kind: str = "i64") -> str:
        return self.let(f"load {kind}, ptr {self.slot(index)}")

    def advance(self, address: str, count: str | int, stride: str | int) -> str:
        """The address `count` strides further on."""
        distance = self.let(f"mul i64 {count}, {stride}")
        return self.let(f"getelementptr i8, ptr {address}, i64 {distance}")

    def call(self, name: str, result: str, args: Sequence[str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{name}({', '.join([result] * len(args))})")
        return self.let(f"call {result} @llvm.{name}({', '.join(f'{result} {a}' for a in args)})")

    def module(self, lanes: int, unroll: int) -> str:
        shape = [self.entry(axis) for axis in range(self.ndim)]
        starts = [self.start_of(operand) for operand in range(len(self.accesses))]
        self.rows = [self.entry(start, "ptr") for start in starts]
        self.strides = [[self.entry(s + 1 + axis) for axis in range(self.ndim)] for s in starts]
        row_count = "1"
        for length in shape[:-1]:
            row_count = self.let(f"mul i64 {row_count}, {length}")
        whole = self.let(f"and i64 {shape[-1]}, {-lanes}")
        unrolled = self.let(f"and i64 {shape[-1]}, {-lanes * unroll}")

        self.lines += ["  br label %row", "row:", "  %r = phi i64 [0, %entry], [%next, %tail.end]"]
        self.start_row(shape)
        if unroll > 1:
            self.loop("unrolled", "row", lanes, "0", unrolled, unroll)
            self.loop("body", "unrolled.end", lanes, unrolled, whole)
        else:
            self.loop("body", "row", lanes, "0", whole)
        self.loop("tail", "body.end", 1, whole, shape[-1])
        self.lines += [
            "  %next = add i64 %r, 1",
            f"  %more = icmp slt i64 %next, {row_count}",
            "  br i1 %more, label %row, label %done",
            "done:",
            "  ret void",
        ]
        header = ["define void @kernel(ptr noalias %layout) nounwind {", "entry:"]
        return "\n".join([*sorted(self.declarations), *header, *self.lines, "}"])

    def start_row(self, shape: Sequence[str]) -> None:
        """Find each operand's address for row number %r, and load those that are uniform in it."""
        rest = "%r"
        for axis in reversed(range(self.ndim - 1)):
            if axis:
                index = self.let(f"urem i64 {rest}, {shape[axis]}")
                rest = self.let(f"udiv i64 {rest}, {shape[axis]}")
            else:
                index = rest
            self.rows = [
                self.advance(row, index, strides[axis])
                for row, strides in zip(self.rows, self.strides, strict=True)
            ]
        for operand, dtype in enumerate(self.listing.argument_dtypes):
            if self.accesses[operand].pattern == "uniform":
                load = f"load {_element(dtype)}, ptr {self.rows[operand]}, align 1"
                self.uniforms[operand] = self.let(load)

    def loop(
        self, name: str, previous: str, lanes: int, start: str, stop: str, unroll: int = 1
    ) -> None:
        """A loop over the columns from `start` to `stop`, which follows the block `previous`."""
        self.lanes = lanes
        column = f"%{name}.i"
        needed = self.let(f"icmp slt i64 {start}, {stop}")
        self.lines += [
            f"  br i1 {needed}, label %{name}, label %{name}.end",
            f"{name}:",
            f"  {column} = phi i64 [{start}, %{previous}], [%{name}.next, %{name}]",
        ]
        self.vectors([self.let(f"add i64 {column}, {k * lanes}") for k in range(unroll)])
        self.lines.append(f"  %{name}.next = add i64 {column}, {lanes * unroll}")
        again = self.let(f"icmp slt i64 %{name}.next, {stop}")
        self.lines += [f"  br i1 {again}, label %{name}, label %{name}.end", f"{name}.end:"]

    def vectors(self, columns: Sequence[str]) -> None:
        """Compute a vector at each column. Their steps alternate, to hide each other's latency."""
        computed: dict[str, list[str]] = {column: [] for column in columns}
        for step in self.listing.steps:
            for column, values in computed.items():
                values.append(self.value_of(step, values, column))
        first_output = len(self.accesses) - len(self.listing.outputs)
        first_counter = self.start_of(len(self.accesses))
        for column, values in computed.items():
            for operand, position in enumerate(self.listing.outputs, first_output):
                self.store(operand, self.listing.steps[position].dtype, column, values[position])
            for index, position in enumerate(self.listing.counters, first_counter):
                self.count(index, values[position])

    def value_of(self, step: Instruction, earlier: Sequence[str], column: str) -> str:
        if step.op == "argument":
            return self.load(step.literal, step.dtype, column)
        if step.op == "table":
            return ""  # only a gather reads it
        if step.op == "gather":
            operand = self.listing.steps[step.args[0]].literal
            return self.gather(operand, step.dtype, earlier[step.args[1]])
        return self.compute(step, [earlier[arg] for arg in step.args])

    def addresses(self, operand: int, column: str) -> list[str]:
        stride = self.strides[operand][-1]
        first = self.advance(self.rows[operand], column, stride)
        return [self.advance(first, lane, stride) for lane in range(self.lanes)]

    def in_every_lane(self, scalar: str, dtype: str) -> str:
        vector = self.vector(dtype)
        first_lane = self.let(f"insertelement {vector} poison, {_element(dtype)} {scalar}, i32 0")
        zeros = f"{self.vector('i4')} zeroinitializer"
        return self.let(f"shufflevector {vector} {first_lane}, {vector} poison, {zeros}")

    def load_lanes(self, addresses: Sequence[str], dtype: str) -> str:
        vector, element, value = self.vector(dtype), _element(dtype), "poison"
        for lane, address in enumerate(addresses):
            item = self.let(f"load {element}, ptr {address}, align 1")
            value = self.let(f"insertelement {vector} {value}, {element} {item}, i32 {lane}")
        return value

    def gather(self, operand: int, dtype: str, index: str) -> str:
        vector = self.vector("u4")
        last = self.in_every_lane(self.let(f"trunc i64 {self.strides[operand][-1]} to i32"), "u4")
        inside = self.call(f"umin.v{self.lanes}i32", vector, [index, last])
        addresses = []
        for lane in range(self.lanes):
            entry = self.let(f"extractelement {vector} {inside}, i32 {lane}")
            distance = self.let(f"zext i32 {entry} to i64")
            addresses.append(self.advance(self.rows[operand], distance, dtype[1]))
        return self.load_lanes(addresses, dtype)

    def load(self, operand: int, dtype: str, column: str) -> str:
        vector, access = self.vector(dtype), self.accesses[operand]
        if access.pattern == "contiguous":
            address = self.advance(self.rows[operand], column, dtype[1])
            value = self.let(f"load {vector}, ptr {address}, align 1")
        elif access.pattern == "uniform":
            value = self.in_every_lane(self.uniforms[operand], dtype)
        else:
            value = self.load_lanes(self.addresses(operand, column), dtype)
        if not access.swapped:
            return value
        bits = f"u{dtype[1]}"
        value = self.let(f"bitcast {vector} {value} to {self.vector(bits)}")
        value = self.call(f"bswap.v{self.lanes}{_element(bits)}", self.vector(bits), [value])
        return self.let(f"bitcast {self.vector(bits)} {value} to {vector}")

    def store(self, operand: int, dtype: str, column: str, value: str) -> None:
        vector = self.vector(dtype)
        if self.accesses[operand].pattern == "contiguous":
            address = self.advance(self.rows[operand], column, dtype[1])
            self.lines.append(f"  store {vector} {value}, ptr {address}, align 1")
            return
        for lane, address in enumerate(self.addresses(operand, column)):
            item = self.let(f"extractelement {vector} {value}, i32 {lane}")
            self.lines.append(f"  store {_element(dtype)} {item}, ptr {address}, align 1")

    def count(self, index: int, condition: str) -> None:
        """Add the number of true lanes to the counter at this index of the layout."""
        bits = self.let(f"bitcast {self.vector(BOOL)} {condition} to i{self.lanes}")
        lanes_set = self.call("ctpop.i64", "i64", [self.let(f"zext i{self.lanes} {bits} to i64")])
        total = self.let(f"add i64 {self.entry(index)}, {lanes_set}")
        self.lines.append(f"  store i64 {total}, ptr {self.slot(index)}")

    def compute(self, step: Instruction, args: Sequence[str]) -> str:
        op, result = step.op, self.vector(step.dtype)
        if op == "constant":
            bits = BOOL if step.dtype == BOOL else f"u{step.dtype[1]}"
            items = ", ".join([f"{_element(bits)} {step.literal}"] * self.lanes)
            return self.let(f"bitcast {self.vector(bits)} <{items}> to {result}")
        if op == "select":
            condition = f"{self.vector(BOOL)} {args[0]}"
            return self.let(f"select {condition}, {result} {args[1]}, {result} {args[2]}")
        if op in _INTRINSICS:
            return self.call(
                f"{_INTRINSICS[op]}.v{self.lanes}f{8 * int(step.dtype[1])}", result, args
            )

        source = self.listing.steps[step.args[0]].dtype
        operands = f"{self.vector(source)} {', '.join(args)}"
        if op in ("convert", "view"):
            cast = "bitcast" if op == "view" else _conversion(source, step.dtype)
            return self.let(f"{cast} {operands} to {result}")
        if op in ("lt", "le", "eq"):
            return self.let(f"{_COMPARISONS[source[0]][op]} {operands}")
        if source[0] == "f":
            return self.let(f"{'fneg' if op == 'neg' else _FLOAT_OPS[op]} {operands}")
        if op == "shr":
            return self.let(f"{'ashr' if source[0] == 'i' else 'lshr'} {operands}")
        return self.let(f"{op} {operands}")
