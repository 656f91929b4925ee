"""A formula of one operand of 8 or 16 bits, as a table of its kernel's value for every code."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.calls import Call, Graph, KernelCache, call_for
from propagate_kernels.cpu.launch import CpuDevice, arguments_of
from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.graph import BOOL, Array, Expr, Instruction, Listing, Table, constant, gather

_FEWEST_USES = 8
"""Pixels for each entry, from which a table saves more than it takes to make."""


class _Lookup(NamedTuple):
    outputs: tuple[Table, ...]
    counters: tuple[Table | None, ...]
    """None for a condition that no code meets."""


_lookups: KernelCache[_Lookup] = KernelCache()


def tabulated(call: Call, codes: Array) -> Call:
    """A call with the same results, which looks them up if that is faster.

    `codes` is the only one of its arrays that is not a single number.
    """
    is_small_integer = codes.dtype.kind in "iu" and codes.itemsize <= 2
    if not (isinstance(codes, np.ndarray) and is_small_integer):
        return call
    is_costly = not FUNCTIONS.keys().isdisjoint([step.op for step in call.listing.steps])
    if not is_costly or codes.size < _FEWEST_USES * 256**codes.itemsize:
        return call
    arguments = arguments_of(call)
    numbers = [argument for argument in arguments if argument is not codes]
    if not all(
        isinstance(number, np.ndarray | np.generic) and number.size == 1 for number in numbers
    ):
        return call
    key = call.listing, *[None if x is codes else x.tobytes() for x in arguments]
    lookup = _lookups.get(key, partial(_lookup_of, call.listing, arguments, codes))
    return call_for(_looked_up, (codes, lookup, tuple(call.labels)))


def _lookup_of(listing: Listing, arguments: list[Array], codes: Array) -> _Lookup:
    size = codes.itemsize
    every_code = np.arange(256**size, dtype=f"u{size}").view(codes.dtype.str[1:])
    # Each counter becomes an output of 0 or 1.
    zero, one, first_flag = range(len(listing.steps), len(listing.steps) + 3)
    flags = [Instruction("select", "u1", (step, one, zero)) for step in listing.counters]
    steps = (*listing.steps, *[Instruction("constant", "u1", (), bit) for bit in (0, 1)], *flags)
    with_flags = Listing(steps, (*listing.outputs, *range(first_flag, len(steps))), ())
    tables = [np.empty(every_code.shape, dtype) for dtype in with_flags.output_dtypes]
    inputs = [every_code if argument is codes else argument.reshape(()) for argument in arguments]
    CpuDevice().launch(with_flags, inputs, tables)
    count = len(listing.outputs)
    counters = [Table(table) if table.any() else None for table in tables[count:]]
    return _Lookup(tuple(map(Table, tables[:count])), tuple(counters))


def _looked_up(codes: Expr, lookup: Any, labels: tuple[Hashable, ...]) -> Graph:
    index = codes.view(f"u{codes.dtype[1]}")
    never = constant(False, BOOL)
    counters = [
        never if flags is None else gather(flags, index).equals(1) for flags in lookup.counters
    ]
    outputs = [gather(table, index) for table in lookup.outputs]
    return Graph(outputs, dict(zip(labels, counters, strict=True)))
