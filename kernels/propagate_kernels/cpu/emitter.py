"""A listing as LLVM IR with explicit vectors, which needs no optimiser passes.

The function takes a layout in int64: the loop's shape; each operand's address and strides in
bytes, arguments first; then the counters. A table has its last index in place of its last stride.
The function walks the rows of the last axis with whole vectors and finishes each one pixel at a
time, so that it never touches memory past a row. If there are staged steps, it takes a row in
strips, and crosses each several times.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from propagate_kernels.graph import BOOL, Instruction, Listing


class Access(NamedTuple):
    """How an operand lies along a row."""

    pattern: str
    """contiguous, uniform, strided or table."""
    swapped: bool = False
    """Whether its bytes are in the other order than the machine's."""


_INTRINSICS = {"fma": "fma", "sqrt": "sqrt", "abs": "fabs"}
_COMPARISONS = {
    "f": {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"},
    "i": {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"},
    "u": {"lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq"},
}
_STRIP = 512
"""Columns for which the staged steps are computed at a time. A multiple of any launch shape."""
_SELDOM = '!0 = !{!"branch_weights", i32 1, i32 20}'

Computed = dict[str, dict[int, str]]
"""For each column at which a vector begins, the registers of the steps so far."""


def emit(
    listing: Listing, accesses: Sequence[Access], ndim: int, lanes: int, unroll: int = 1
) -> str:
    """The IR of `void kernel(int64 *layout)` for a lowered listing. Both counts are powers of 2."""
    return _Emitter(listing, accesses, ndim).module(lanes, unroll)


def _rounds(listing: Listing) -> list[list[int]]:
    """The staged steps, in groups of which each needs only earlier ones."""
    depths: list[int] = []
    rounds: dict[int, list[int]] = {}
    for position, step in enumerate(listing.steps):
        depths.append(max([depths[arg] for arg in step.args], default=0) + (step.op == "staged"))
        if step.op == "staged":
            rounds.setdefault(depths[-1], []).append(position)
    return [rounds[depth] for depth in sorted(rounds)]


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
        self.buffers: dict[int, str] = {}  # for the staged steps, along the current strip
        self.first_column = "0"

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
        rounds = _rounds(self.listing)
        for position in (position for staged in rounds for position in staged):
            element = _element(self.listing.steps[position].dtype)
            self.buffers[position] = self.let(f"alloca [{_STRIP} x {element}], align 64")
        with self.loop("0", row_count, 1) as row:
            self.start_row(row, shape)
            if rounds:
                with self.loop("0", shape[-1], _STRIP) as self.first_column:
                    end = self.let(f"add i64 {self.first_column}, {_STRIP}")
                    end = self.call("smin.i64", "i64", [end, shape[-1]])
                    for staged in (*rounds, []):
                        self.cross_strip(end, staged, lanes, unroll)
            else:
                self.cross_strip(shape[-1], [], lanes, unroll)
        self.lines.append("  ret void")
        # Vectors that are kept on a stack that is not aligned may straddle cache lines.
        header = ["define void @kernel(ptr noalias %layout) nounwind alignstack(64) {", "entry:"]
        return "\n".join([*sorted(self.declarations), *header, *self.lines, "}", _SELDOM])

    def start_row(self, row: str, shape: Sequence[str]) -> None:
        """Find each operand's address for a row, and load those that are uniform in it."""
        rest = row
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

    def cross_strip(self, end: str, staged: Sequence[int], lanes: int, unroll: int) -> None:
        """Fill the buffers of some staged steps or, with none, finish the strip."""
        start = self.first_column
        for self.lanes, count in dict.fromkeys([(lanes, unroll), (lanes, 1), (1, 1)]):
            stop = self.let(f"and i64 {end}, {-self.lanes * count}")
            with self.loop(start, stop, self.lanes * count) as column:
                columns = [self.let(f"add i64 {column}, {k * self.lanes}") for k in range(count)]
                computed: Computed = {column: {} for column in columns}
                if staged:
                    self.stage(computed, staged)
                else:
                    self.finish(computed)
            start = stop

    @contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        """Gives the counter of a loop, whose body is what is written within `with`."""
        name = f"loop{len(self.lines)}"
        self.enter(f"{name}.before")
        needed = self.let(f"icmp slt i64 {start}, {stop}")
        self.lines += [f"  br i1 {needed}, label %{name}, label %{name}.end", f"{name}:"]
        counter = self.let(f"phi i64 [{start}, %{name}.before], [%{name}.next, %{name}.last]")
        yield counter
        self.enter(f"{name}.last")
        self.lines.append(f"  %{name}.next = add i64 {counter}, {step}")
        again = self.let(f"icmp slt i64 %{name}.next, {stop}")
        self.lines += [f"  br i1 {again}, label %{name}, label %{name}.end", f"{name}.end:"]

    def enter(self, block: str) -> None:
        self.lines += [f"  br label %{block}", f"{block}:"]

    def stage(self, computed: Computed, staged: Sequence[int]) -> None:
        steps = self.listing.steps
        self.fill_in(computed, [steps[position].args[0] for position in staged])
        for column, values in computed.items():
            for position in staged:
                value = f"{self.vector(steps[position].dtype)} {values[steps[position].args[0]]}"
                self.lines.append(
                    f"  store {value}, ptr {self.buffered(position, column)}, align 1"
                )

    def buffered(self, position: int, column: str) -> str:
        """Where a staged step's value for a column is."""
        place = self.let(f"sub i64 {column}, {self.first_column}")
        return self.advance(self.buffers[position], place, self.listing.steps[position].dtype[1])

    def finish(self, computed: Computed) -> None:
        self.fill_in(computed, [*self.listing.outputs, *self.listing.counters])
        first_output = len(self.accesses) - len(self.listing.outputs)
        first_counter = self.start_of(len(self.accesses))
        for column, values in computed.items():
            for operand, position in enumerate(self.listing.outputs, first_output):
                self.store(operand, self.listing.steps[position].dtype, column, values[position])
            for index, position in enumerate(self.listing.counters, first_counter):
                self.count(index, values[position])

    def fill_in(self, computed: Computed, wanted: Sequence[int]) -> None:
        """Compute the wanted steps and all that they need, except for the rare side of a detour."""
        steps, needed = self.listing.steps, set(wanted)
        known = next(iter(computed.values()))
        for position in reversed(range(len(steps))):
            step = steps[position]
            if position in needed and position not in known and step.op != "staged":
                needed.update(step.args[::2] if step.op == "detour" else step.args)
        for position in sorted(needed - known.keys()):
            if steps[position].op == "detour":
                self.detour(position, computed)
                continue
            for column, values in computed.items():
                values[position] = self.value_of(position, values, column)

    def detour(self, position: int, computed: Computed) -> None:
        """A select whose replacement is worked out only if some lane takes it."""
        step, block = self.listing.steps[position], f"detour{len(self.lines)}"
        (condition, rare, usual), flags = step.args, self.vector(BOOL)
        taken = "zeroinitializer"
        for values in computed.values():
            taken = self.let(f"or {flags} {taken}, {values[condition]}")
        self.enter(f"{block}.first")
        bits = self.let(f"bitcast {flags} {taken} to i{self.lanes}")
        is_taken = self.let(f"icmp ne i{self.lanes} {bits}, 0")
        self.lines += [
            f"  br i1 {is_taken}, label %{block}, label %{block}.end, !prof !0",
            f"{block}:",
        ]
        aside = {column: dict(values) for column, values in computed.items()}
        self.fill_in(aside, [rare])
        chosen = [self.value_of(position, values, column) for column, values in aside.items()]
        self.enter(f"{block}.last")
        self.enter(f"{block}.end")
        for values, value in zip(computed.values(), chosen, strict=True):
            ways = f"[{values[usual]}, %{block}.first], [{value}, %{block}.last]"
            values[position] = self.let(f"phi {self.vector(step.dtype)} {ways}")

    def value_of(self, position: int, earlier: Mapping[int, str], column: str) -> str:
        step = self.listing.steps[position]
        if step.op == "staged":
            return self.let(
                f"load {self.vector(step.dtype)}, ptr {self.buffered(position, column)}, align 1"
            )
        if step.op == "argument":
            return self.load(step.literal, step.dtype, column)
        if step.op == "table":
            return ""  # only a gather reads it
        if step.op == "last":
            last = self.strides[self.listing.steps[step.args[0]].literal][-1]
            return self.in_every_lane(self.let(f"trunc i64 {last} to i32"), step.dtype)
        if step.op == "gather":
            return self.gather(step, earlier, column)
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

    def gather(self, step: Instruction, earlier: Mapping[int, str], column: str) -> str:
        def lane_of(position: int, lane: int) -> str:
            if self.listing.steps[position].op == "staged":  # quicker from memory
                return self.let(
                    f"load i32, ptr {self.advance(self.buffered(position, column), lane, 4)}"
                )
            return self.let(f"extractelement {self.vector('u4')} {earlier[position]}, i32 {lane}")

        def entry(start: str, index: str) -> str:
            return self.advance(start, self.let(f"zext i32 {index} to i64"), step.dtype[1])

        table, index, *shift = step.args
        start = self.rows[self.listing.steps[table].literal]
        start = entry(start, lane_of(shift[0], 0)) if shift else start
        addresses = [entry(start, lane_of(index, lane)) for lane in range(self.lanes)]
        return self.load_lanes(addresses, step.dtype)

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
        if op in ("select", "detour"):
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
            return self.let(f"f{op} {operands}")
        if op == "shr":
            return self.let(f"{'ashr' if source[0] == 'i' else 'lshr'} {operands}")
        return self.let(f"{op} {operands}")
