"""Compile loops that a graph cannot express, such as those that scatter or search.

A function under `compiled_loops` is called once with stand-ins, and so writes its own LLVM IR. Its
`for` and `with` blocks become loops and branches. Numbers are int64 or float64, and nothing is
reassociated or contracted. Indices are not checked.
"""

from __future__ import annotations

import copy
import inspect
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from propagate_kernels.cpu.compiler import BoundKernel, compiled
from propagate_kernels.graph import Array

_INTEGER, _FLOAT, _BYTE = ir.IntType(64), ir.DoubleType(), ir.IntType(8)
_FLOATS = {"f": ir.FloatType(), "d": _FLOAT}

Operand: TypeAlias = "Number | float"
"""A stand-in, or one of Python's numbers, which is compiled in as a constant."""
Index: TypeAlias = "Number | int | tuple[Number | int, ...]"


def _operation(on_integers: str, on_floats: str = "") -> Callable[[Number, Operand], Number]:
    def method(self: Number, other: Operand) -> Number:
        first, second = self.code.alike(self, other)
        name = on_floats if first.type == _FLOAT else on_integers
        return Number(self.code, getattr(self.code.builder, name)(first, second))

    return method


def _comparison(symbol: str) -> Callable[[Number, Operand], Number]:
    def method(self: Number, other: Operand) -> Number:
        (first, second), builder = self.code.alike(self, other), self.code.builder
        compare = builder.fcmp_ordered if first.type == _FLOAT else builder.icmp_signed
        return Number(self.code, compare(symbol, first, second))

    return method


class Number:
    """Stands in for an int64, a float64 or a condition. An integer with a float gives a float."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _operation("add", "fadd")
    __mul__ = __rmul__ = _operation("mul", "fmul")
    __sub__ = _operation("sub", "fsub")
    __truediv__ = _operation("", "fdiv")
    __and__, __or__, __xor__ = _operation("and_"), _operation("or_"), _operation("xor")
    __lshift__, __rshift__ = _operation("shl"), _operation("lshr")  # by 0 to 63, with no sign
    __floordiv__ = _operation("udiv")  # of numbers that are not negative
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("its value is not known yet; use Code.when or Code.where")

    def _rounded(self, how: str) -> Number:
        function = self.code.builder.module.declare_intrinsic(
            f"llvm.{how}", [_FLOAT], ir.FunctionType(_FLOAT, [_FLOAT])
        )
        return Number(self.code, self.code.builder.call(function, [self.value]))

    def floor(self) -> Number:
        return self._rounded("floor")

    def ceil(self) -> Number:
        return self._rounded("ceil")

    def rint(self) -> Number:
        return self._rounded("rint")

    def index(self) -> Number:
        """A whole float as an integer."""
        return Number(self.code, self.code.builder.fptosi(self.value, _INTEGER))


class Local:
    """A number that the loops can assign to, through `value`."""

    def __init__(self, code: Code, start: Operand) -> None:
        self._code, first = code, code.lifted(start)
        with code.builder.goto_entry_block():
            self._address = code.builder.alloca(first.type)
        code.builder.store(first, self._address)

    @property
    def value(self) -> Number:
        return Number(self._code, self._code.builder.load(self._address))

    @value.setter
    def value(self, number: Operand) -> None:
        self._code.builder.store(self._code.lifted(number), self._address)


class Buffer:
    """Stands in for an array of integers or floats, with any strides. float32 is only read."""

    def __init__(self, code: Code, example: Array, words: Iterator[Number]) -> None:
        self._code, self._is_signed = code, example.dtype.kind == "i"
        self._type = _FLOATS.get(example.dtype.char) or ir.IntType(8 * example.itemsize)
        self._start = code.builder.inttoptr(next(words).value, _BYTE.as_pointer())
        self.shape = [next(words) for _ in example.shape]
        self._strides: list[Any] = [next(words) for _ in example.shape]
        if example.strides[-1] == example.itemsize:  # which lets LLVM use vectors
            self._strides[-1] = example.itemsize

    def _address(self, index: Index) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        offset = sum(k * stride for k, stride in zip(indices, self._strides, strict=True))
        address = self._code.builder.gep(self._start, [self._code.lifted(offset)])
        return self._code.builder.bitcast(address, self._type.as_pointer())

    def address(self, index: Index) -> Number:
        return Number(self._code, self._code.builder.ptrtoint(self._address(index), _INTEGER))

    def words(self) -> Buffer:
        """The same bytes, where each index gives the eight that begin there."""
        words = copy.copy(self)
        words._type = _INTEGER
        return words

    def __getitem__(self, index: Index) -> Number:
        builder = self._code.builder
        value = builder.load(self._address(index), align=1)
        if self._type == _FLOATS["f"]:
            value = builder.fpext(value, _FLOAT)
        elif self._type != _FLOAT:
            value = (builder.sext if self._is_signed else builder.zext)(value, _INTEGER)
        return Number(self._code, value)

    def __setitem__(self, index: Index, number: Operand) -> None:
        builder, value = self._code.builder, self._code.lifted(number)
        value = value if self._type == _FLOAT else builder.trunc(value, self._type)
        builder.store(value, self._address(index), align=1)


class Code:
    """The function that is being written."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def lifted(self, number: Operand) -> Any:
        """LLVM's value for a stand-in or a constant."""
        if isinstance(number, Number):
            return number.value
        return ir.Constant(_FLOAT if isinstance(number, float) else _INTEGER, number)

    def alike(self, *numbers: Operand) -> list[Any]:
        """LLVM's values for these, all as floats if any is one."""
        values = list(map(self.lifted, numbers))
        if all(x.type != _FLOAT for x in values):
            return values
        return [x if x.type == _FLOAT else self.builder.sitofp(x, _FLOAT) for x in values]

    def number(self, constant: float) -> Number:
        return Number(self, self.lifted(constant))

    def call(self, address: Operand, *arguments: Operand) -> Number:
        """Call a C function of integers and pointers. Of a narrower result, only its bits count."""
        kind = ir.FunctionType(_INTEGER, [_INTEGER] * len(arguments))
        function = self.builder.inttoptr(self.lifted(address), kind.as_pointer())
        return Number(self, self.builder.call(function, list(map(self.lifted, arguments))))

    def store(self, address: Number, word: Number) -> None:
        """Write eight bytes at an address, which need not be aligned."""
        pointer = self.builder.inttoptr(address.value, _INTEGER.as_pointer())
        self.builder.store(word.value, pointer, align=1)

    def variable(self, start: Operand) -> Local:
        return Local(self, start)

    def range(self, start: Operand, stop: Operand) -> Iterator[Number]:
        """A loop for Python's `for`, whose body is run once, to write the loop's IR."""
        counter = self.variable(start)
        with self.as_long_as(lambda: counter.value < stop):
            current = counter.value
            yield current
            counter.value = current + 1

    @contextmanager
    def as_long_as(self, condition: Callable[[], Number]) -> Iterator[None]:
        """A loop for Python's `with`, which tests the condition before each turn."""
        builder = self.builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().value, body, after)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(after)

    def when(self, condition: Number) -> AbstractContextManager[Any]:
        """A branch for Python's `with`: its body is run only where the condition holds."""
        branch: AbstractContextManager[Any] = self.builder.if_then(condition.value)
        return branch

    def either(self, condition: Number) -> AbstractContextManager[Any]:
        """Gives two branches for `with`: where the condition holds, and where it does not."""
        branches: AbstractContextManager[Any] = self.builder.if_else(condition.value)
        return branches

    def where(self, condition: Number, chosen: Operand, otherwise: Operand) -> Number:
        return Number(self, self.builder.select(condition.value, *self.alike(chosen, otherwise)))

    def max(self, first: Number, second: Operand) -> Number:
        return self.where(first > second, first, second)

    def min(self, first: Number, second: Operand) -> Number:
        return self.where(first < second, first, second)


class compiled_loops:
    """Compiles a function, which gets a `Code` and then a stand-in for each argument.

    Arguments are arrays, numbers, None, or named tuples of those. Keywords are fixed at compile
    time. A call releases the GIL. Saved machine code is found by the text of the function's module,
    so the function must use nothing from another module.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write

    def __call__(self, *arguments: Any, **constants: Hashable) -> None:
        self.step(*arguments, **constants).run()

    def step(self, *arguments: Any, **constants: Hashable) -> BoundKernel:
        write, words = self._write, list[int]()
        kind = _signature_of(arguments, words), tuple(constants.items())
        kernel = compiled(
            (write, kind),
            lambda: _source(write, arguments, constants, len(words)),
            lambda: repr(
                (write.__name__, kind, _text_of(inspect.getfile(write)), _text_of(__file__))
            ),
        )
        return BoundKernel(kernel, words, arguments)


def _text_of(module: str) -> bytes:
    with open(module, "rb") as file:
        return file.read()


def _signature_of(arguments: tuple[Any, ...], words: list[int]) -> Hashable:
    """The arguments' types, for which code is compiled. Their values go to `words`, as int64."""
    signature: list[Hashable] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            signature.append(_signature_of(argument, words))
        elif isinstance(argument, np.ndarray):
            dtype, strides = argument.dtype, argument.strides
            if not (dtype.isnative and (dtype.kind in "biu" or dtype.char in _FLOATS)):
                raise TypeError(f"compiled loops take no {dtype}")
            signature.append((dtype, argument.ndim, strides[-1] == argument.itemsize))
            words += argument.__array_interface__["data"][0], *argument.shape, *strides
        elif isinstance(argument, float):
            signature.append(float)
            words += struct.unpack("q", struct.pack("d", argument))
        elif argument is not None:
            signature.append(int)
            words.append(argument)
        else:
            signature.append(None)
    return tuple(signature)


def _source(
    write: Callable[..., None], arguments: Any, constants: dict[str, Hashable], count: int
) -> str:
    module = ir.Module()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [_INTEGER.as_pointer()]), "kernel"
    )
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    code = Code(builder)
    addresses = [builder.gep(function.args[0], [code.lifted(k)]) for k in range(count)]
    words = iter([Number(code, builder.load(address)) for address in addresses])

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*map(stand_in, argument))
        if isinstance(argument, np.ndarray):
            return Buffer(code, argument, words)
        if isinstance(argument, float):
            return Number(code, builder.bitcast(next(words).value, _FLOAT))
        return None if argument is None else next(words)

    write(code, *map(stand_in, arguments), **constants)
    builder.ret_void()
    return str(module)
