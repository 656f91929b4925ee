"""One PTX instruction as C. Any that is unknown is an error."""

import re

_OPERATORS = {"add": "+", "sub": "-", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ATOMICS = {"add": "{0} + {1}", "max": "{0} > {1} ? {0} : {1}", "exch": "{1}"}
_HARMLESS = {"global", "param", "nc", "to", "uni", "rn", "ftz", "lo", "hi", "wide", "v2", "v4"}

# Only roughly as a GPU has them, which lets the benchmark's peers run. Our kernels use none.
_OF_CUPYS_EXP = {
    "cvt.ftz.sat.f32.f32": "fminf(fmaxf({1}, 0), 1)",
    "fma.rm.ftz.f32": "rounded_down((double){1} * {2} + {3})",
    "ex2.approx.ftz.f32": "exp2f({1})",
}


def bits(operand):
    """A register, label, parameter or literal."""
    if operand[0] in "%$":
        return "r_" + re.sub(r"\W", "_", operand[1:])
    if re.fullmatch("0[fdFD][0-9A-Fa-f]{8,}", operand):
        return f"0x{operand[2:]}ull"
    return f"(u64)({operand.removesuffix('U')}{'ull' * bool(re.match(r'-?[0-9]', operand))})"


def _members(operand):
    return operand.strip("{}").replace(",", " ").split()


class Instruction:
    def __init__(self, text):
        self.text = text
        self.opcode, *rest = text.split(None, 1)
        self.name, *suffixes = self.opcode.split(".")
        self.types = [s for s in suffixes if re.fullmatch(r"[bsu]\d+|f32|f64|pred", s)]
        self.modifiers = [s for s in suffixes if s not in self.types]
        self.type = self.types[-1] if self.types else ""
        self.width = int(self.type[1:]) if self.type[1:].isdigit() else 1
        self.is_float = self.type.startswith("f")
        self.operands = re.findall(r"\{[^}]*\}|[^,\s]+", "".join(rest))

    def to_c(self):
        if self.opcode in _OF_CUPYS_EXP:
            return self.write(
                _OF_CUPYS_EXP[self.opcode].format(*map(self.read, range(len(self.operands))))
            )
        if self.opcode == "cvt.rmi.s64.f64":
            return self.write(f"floor({self.read(1)})", "s64")
        checked = (
            self.modifiers[1:] if self.name in ("set", "setp", "atom", "red") else self.modifiers
        )
        translate = (
            self._binary if self.name in _OPERATORS else getattr(self, f"_{self.name}", None)
        )
        if translate is None or set(checked) - _HARMLESS - {*_ATOMICS}:
            raise NotImplementedError(self.text)
        return translate()

    def _flush(self, expression, kind):
        return f"flushed({expression})" if kind == "f32" and "ftz" in self.modifiers else expression

    def read(self, position, kind=None):
        kind, raw = kind or self.type, bits(self.operands[position])
        return self._flush(f"as_{kind}({raw})", kind) if kind[0] == "f" else f"(({kind}){raw})"

    def write(self, expression, kind=None):
        kind = kind or self.type
        stored = (
            f"bits_{kind}({self._flush(expression, kind)})"
            if kind[0] == "f"
            else f"({kind})({expression})"
        )
        return f"{bits(self.operands[0])} = {stored};"

    def _libm(self, function):
        arguments = ", ".join(self.read(k) for k in range(1, len(self.operands)))
        return self.write(f"{function}{'f' * (self.width == 32)}({arguments})")

    # Control

    def _ret(self):
        return "return 1;"

    def _bra(self):
        return f"goto {bits(self.operands[0])};"

    # Moving data

    def _memory(self, address, registers):
        """The check of the alignment, and each register with its place in memory."""
        pointer = "(" + " + ".join(map(bits, address.strip("[]").split("+"))) + ")"
        members, kind = _members(registers), self.type.replace("f", "u")
        check = f"if ({pointer} % {self.width // 8 * len(members)}) return 0; "
        places = [(bits(member), f"(({kind} *){pointer})[{k}]") for k, member in enumerate(members)]
        return "" if "param" in self.modifiers else check, places

    def _ld(self):
        check, places = self._memory(self.operands[1], self.operands[0])
        return check + " ".join(f"{register} = {place};" for register, place in places)

    def _st(self):
        check, places = self._memory(*self.operands)
        return check + " ".join(f"{place} = {register};" for register, place in places)

    def _atom(self):
        check, [(register, place)] = self._memory(*self.operands[1:])
        return (
            f"{check}{{ u64 old = {place}; {self._atomic(place, register)} {self.write('old')} }}"
        )

    def _red(self):
        check, [(register, place)] = self._memory(*self.operands)
        return check + self._atomic(place, register)

    def _atomic(self, place, register):
        old, given = f"({self.type}){place}", f"({self.type}){register}"
        (operation,) = _ATOMICS.keys() & self.modifiers
        return f"{place} = {_ATOMICS[operation].format(old, given)};"

    def _mov(self):
        targets, sources = map(_members, self.operands)
        step = self.width // max(len(targets), len(sources))
        if len(sources) > 1:
            parts = [f"(u64)(u{step}){bits(part)} << {k * step}" for k, part in enumerate(sources)]
            return self.write(" | ".join(parts))
        if len(targets) > 1:
            return " ".join(
                f"{bits(part)} = (u{step})({bits(sources[0])} >> {k * step});"
                for k, part in enumerate(targets)
                if part != "_"
            )
        return f"{bits(targets[0])} = {bits(sources[0])}{' & 1' * (self.type == 'pred')};"

    _cvta = _mov

    def _cvt(self):
        return self.write(self.read(1), self.types[0])

    def _selp(self):
        target, chosen, otherwise, condition = map(bits, self.operands)
        return f"{target} = {condition} ? {chosen} : {otherwise};"

    # Arithmetic

    def _binary(self):
        return self.write(f"{self.read(1)} {_OPERATORS[self.name]} {self.read(2)}")

    def _mul(self):
        if self.is_float:
            return self.write(f"{self.read(1)} * {self.read(2)}")
        double = f"{self.type[0]}{2 * self.width}"
        kind = double if "wide" in self.modifiers else self.type
        product = f"({double}){self.read(1)} * {self.read(2)}"
        product = f"({product} >> {self.width})" if "hi" in self.modifiers else product
        return self.write(
            f"{product} + {self.read(3, kind)}" if self.name == "mad" else product, kind
        )

    def _mad(self):
        return self._fma() if self.is_float else self._mul()

    def _fma(self):
        return self._libm("fma")

    def _sqrt(self):
        return self._libm("sqrt")

    def _neg(self):
        return self.write(f"-{self.read(1)}")

    def _abs(self):
        return (
            self._libm("fabs")
            if self.is_float
            else self.write(f"{self.read(1)} < 0 ? -{self.read(1)} : {self.read(1)}")
        )

    def _min(self):
        if self.is_float:
            return self._libm(f"f{self.name}")
        a, b = self.read(1), self.read(2)
        return self.write(f"{a} {'<' if self.name == 'min' else '>'} {b} ? {a} : {b}")

    _max = _min

    # Bits

    def _not(self):
        return self.write(f"{'!' if self.type == 'pred' else '~'}{self.read(1)}")

    def _shl(self):
        """PTX clamps the distance, where C leaves a long one undefined."""
        distance = f"({self.read(2, 'u32')} < {self.width} ? {self.read(2, 'u32')} : {self.width})"
        operator = "<<" if self.name == "shl" else ">>"
        return self.write(f"({self.type[0]}128){self.read(1)} {operator} {distance}")

    _shr = _shl

    def _popc(self):
        return self.write(f"__builtin_popcountll({self.read(1)})", "u32")

    def _prmt(self):
        return self.write(f"permute({self.read(1)}, {self.read(2)}, {self.read(3)})")

    def _bfe(self):
        start, length = map(int, self.operands[2:])
        raised = f"({self.type})({self.read(1)} << {self.width - start - length})"
        return self.write(f"{raised} >> {self.width - length}")

    def _bfi(self):
        start, length = map(int, self.operands[3:])
        mask = f"{((1 << length) - 1) << start}ull"
        return self.write(f"({self.read(1)} << {start} & {mask}) | ({self.read(2)} & ~{mask})")

    # Comparisons

    def _condition(self):
        if len(self.operands) != 3:
            raise NotImplementedError(self.text)
        a, b, test = self.read(1), self.read(2), self.modifiers[0]
        unordered = f"({a} != {a} || {b} != {b})"
        if test in ("nan", "num"):
            return unordered if test == "nan" else f"!{unordered}"
        ordered = (
            f"({a} < {b} || {a} > {b})" if test[:2] == "ne" else f"({a} {_ORDERED[test[:2]]} {b})"
        )
        return f"({ordered} || {unordered})" if test.endswith("u") else ordered

    def _setp(self):
        return self.write(self._condition(), "pred")

    def _set(self):
        return self.write(f"-{self._condition()}", self.types[0])
