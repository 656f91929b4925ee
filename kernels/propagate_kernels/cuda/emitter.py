"""A listing as the source of a `cupy.ElementwiseKernel`.

CuPy always compiles with `-ftz=true`, and lets the compiler contract a·b + c. So every
floating-point step, comparisons included, is inline PTX with an explicit rounding, which neither
setting touches.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from propagate_kernels.graph import BOOL, Instruction, Listing

_C_TYPES = {
    BOOL: "bool",
    "i1": "signed char",
    "u1": "unsigned char",
    "i2": "short",
    "u2": "unsigned short",
    "i4": "int",
    "u4": "unsigned int",
    "i8": "long long",
    "u8": "unsigned long long",
    "f4": "float",
    "f8": "double",
}
_REGISTERS = {"f4": "f", "f8": "d", "i4": "r", "u4": "r", "i8": "l", "u8": "l"}
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_ONLY_MOVE_BITS = "argument", "constant", "select", "detour", "staged", "view"
_WORD = """
template <class T> struct alignas({0} * sizeof(T) < 16 ? {0} * sizeof(T) : 16) Word {{
  T lane[{0}];
}};
"""


class KernelSource(NamedTuple):
    """The arguments of `cupy.ElementwiseKernel`."""

    in_params: str
    out_params: str
    operation: str
    name: str
    preamble: str


def emit_plain(listing: Listing) -> KernelSource:
    """One pixel per thread; CuPy does the striding and broadcasting."""
    return KernelSource(
        ", ".join(_in_params(listing, ())),
        _out_params(listing, ""),
        _counted(listing, _call(listing, {})),
        "propagate_plain",
        _pixel_function(listing),
    )


def emit_words(listing: Listing, is_array: Sequence[bool], per_thread: int) -> KernelSource:
    """Whole words per thread, for contiguous and aligned arrays of `pixels` elements.

    The last thread finishes an odd length one pixel at a time, so that one launch does it all.
    """
    args, outs = _names(listing)
    arrays = {name: args[name] for name, flag in zip(args, is_array, strict=True) if flag}
    words = {name: f"Word<{_C_TYPES[dtype]}>" for name, dtype in (arrays | outs).items()}

    def call(element: str) -> str:
        return _call(listing, {name: element.format(name) for name in words})

    lines = [
        f"const long long first = (long long)i * {per_thread};",
        f"if (first + {per_thread} <= pixels) {{",
        *(f"  {words[a]} {a}_word = ((const {words[a]}*)&{a}[0])[i];" for a in arrays),
        *(f"  {words[out]} {out}_word;" for out in outs),
        "  #pragma unroll",
        f"  for (int j = 0; j < {per_thread}; ++j) {call('{}_word.lane[j]')}",
        *(f"  (({words[out]}*)&{out}[0])[i] = {out}_word;" for out in outs),
        "} else {",
        "  #pragma unroll 1",
        f"  for (long long j = first; j < pixels; ++j) {call('(&{}[0])[j]')}",
        "}",
    ]
    return KernelSource(
        ", ".join([*_in_params(listing, arrays), "int64 pixels"]),
        _out_params(listing, "raw "),
        _counted(listing, "\n".join(lines)),
        "propagate_words",
        _WORD.format(per_thread) + _pixel_function(listing),
    )


def emit_in_order(listing: Listing, layered: Sequence[int], states: Sequence[int]) -> KernelSource:
    """Each thread takes its pixel through all the layers, with the outputs so far in registers.

    The arguments that are `layered` are given by their first layer, and their steps in bytes.
    `states` has the argument that each output is fed back to.
    """
    args, outs = _names(listing)
    elements = {out: f"{out}_so_far" for out in outs}
    elements |= {f"arg{k}": f"{out}_so_far" for k, out in zip(states, outs, strict=True)}
    for name in (f"arg{k}" for k in layered):
        address = f"(const char*)&{name} + layer * {name}_step"
        elements[name] = f"*(const {_C_TYPES[args[name]]}*)({address})"
    lines = [
        *(f"{_C_TYPES[dtype]} {out}_so_far = {out};" for out, dtype in outs.items()),
        f"for (long long layer = 0; layer < layers; ++layer) {_call(listing, elements)}",
        *(f"{out} = {out}_so_far;" for out in outs),
    ]
    steps = [f"int64 arg{k}_step" for k in layered]
    return KernelSource(
        ", ".join([*_in_params(listing, ()), "int64 layers", *steps]),
        _out_params(listing, ""),
        _counted(listing, "\n".join(lines)),
        "propagate_in_order",
        _pixel_function(listing),
    )


def _names(listing: Listing) -> tuple[dict[str, str], dict[str, str]]:
    """The dtypes of the arguments and of the outputs, by their names in the source."""
    return (
        {f"arg{index}": dtype for index, dtype in enumerate(listing.argument_dtypes)},
        {f"out{index}": dtype for index, dtype in enumerate(listing.output_dtypes)},
    )


def _table_names(listing: Listing) -> set[str]:
    return {f"arg{index}" for index in listing.tables}


def _call(listing: Listing, elements: Mapping[str, str]) -> str:
    """A call of the pixel function. `elements` indexes the operands that CuPy does not."""
    args, outs = _names(listing)
    tables = {name: f"&{name}[0], {name}.size() - 1" for name in _table_names(listing)}
    operands = [{**elements, **tables}.get(name, name) for name in (*args, *outs)]
    return f"pixel({', '.join([*operands, 'tally'])});"


def _in_params(listing: Listing, indexed_here: Iterable[str]) -> list[str]:
    raw = {*indexed_here, *_table_names(listing)}
    return [
        f"{'raw ' if name in raw else ''}{np.dtype(dtype).name} {name}"
        for name, dtype in _names(listing)[0].items()
    ]


def _out_params(listing: Listing, prefix: str) -> str:
    params = [f"{prefix}{np.dtype(t).name} {name}" for name, t in _names(listing)[1].items()]
    if listing.counters:
        params.append("raw uint64 counts")
    return ", ".join(params)


def _counted(listing: Listing, body: str) -> str:
    additions = [
        f"if (tally[{k}]) atomicAdd(&counts[{k}], (unsigned long long)tally[{k}]);"
        for k in range(len(listing.counters))
    ]
    return "\n".join([f"int tally[{len(additions) or 1}] = {{}};", body, *additions])


def _pixel_function(listing: Listing) -> str:
    args, outs = _names(listing)
    params = [
        f"const {_C_TYPES[dtype]}* {name}, unsigned int {name}_last"
        if name in _table_names(listing)
        else f"{_C_TYPES[dtype]} {name}"
        for name, dtype in args.items()
    ]
    params += [f"{_C_TYPES[dtype]}& {name}" for name, dtype in outs.items()]
    lines = [_statement(f"v{k}", step, listing) for k, step in enumerate(listing.steps)]
    lines += [f"{name} = v{k};" for name, k in zip(outs, listing.outputs, strict=True)]
    lines += [f"tally[{index}] += v{k};" for index, k in enumerate(listing.counters)]
    body = "\n  ".join(lines)
    return (
        f"__device__ __forceinline__ void pixel({', '.join(params)}, int* tally) {{\n  {body}\n}}\n"
    )


def _statement(name: str, step: Instruction, listing: Listing) -> str:
    args = [f"v{position}" for position in step.args]
    if step.op == "table":
        return ""  # only a gather reads it
    if step.op in ("last", "gather"):
        table = f"arg{listing.steps[step.args[0]].literal}"
        value = f"{table}_last" if step.op == "last" else f"{table}[{' + '.join(args[1:])}]"
        return f"const {_C_TYPES[step.dtype]} {name} = {value};"
    source = listing.steps[step.args[-1]].dtype if args else step.dtype
    instruction = _instruction(step, source)
    if instruction is None:
        return f"const {_C_TYPES[step.dtype]} {name} = {_expression(step, source, args)};"
    dtype = "u4" if step.dtype == BOOL else step.dtype  # inline PTX cannot return a predicate
    slots = ", ".join(f"%{index}" for index in range(len(args) + 1))
    inputs = ", ".join(f'"{_REGISTERS[source]}"({arg})' for arg in args)
    output = f'"={_REGISTERS[dtype]}"({name}_raw)'
    return (
        f'{_C_TYPES[dtype]} {name}_raw; asm("{instruction} {slots};" : {output} : {inputs}); '
        f"const {_C_TYPES[step.dtype]} {name} = {name}_raw;"
    )


def _ptx_type(dtype: str) -> str:
    return f"{dtype[0].replace('i', 's')}{8 * int(dtype[1])}"


def _instruction(step: Instruction, source: str) -> str | None:
    """The PTX for a floating-point step; None for what is safe to leave to the compiler."""
    if step.op == "convert" and step.dtype[0] == "f":
        rounding = "" if source == "f4" else ".rn"
        return f"cvt{rounding}.{_ptx_type(step.dtype)}.{_ptx_type(source)}"
    if source[0] != "f" or step.op in _ONLY_MOVE_BITS:
        return None
    if step.op in _COMPARISONS:
        return f"set.{step.op}.u32.{_ptx_type(source)}"
    rounding = "" if step.op in ("neg", "abs") else ".rn"
    return f"{step.op}{rounding}.{_ptx_type(source)}"


def _expression(step: Instruction, source: str, args: Sequence[str]) -> str:
    if step.op == "argument":
        return f"arg{step.literal}"
    if step.op == "constant":
        return _from_bits(f"{step.literal:#x}ull", step.dtype)
    if step.op == "staged":
        return args[0]
    if step.op in ("select", "detour"):
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if step.op == "view":
        bits = {"f4": "__float_as_uint", "f8": "__double_as_longlong"}.get(source, "")
        return _from_bits(f"{bits}({args[0]})", step.dtype)
    if step.op == "convert":
        return f"({_C_TYPES[step.dtype]}){args[0]}"
    if step.op in ("add", "sub", "mul", "shl"):  # signed overflow wraps in LLVM, and not in C++
        return f"({_C_TYPES['u' + source[1]]}){args[0]} {_OPERATORS[step.op]} {args[1]}"
    return f"{args[0]} {(_OPERATORS | _COMPARISONS)[step.op]} {args[1]}"


def _from_bits(bits: str, dtype: str) -> str:
    if dtype == "f4":
        return f"__uint_as_float((unsigned int){bits})"
    if dtype == "f8":
        return f"__longlong_as_double((long long){bits})"
    return f"({_C_TYPES[dtype]}){bits}"
