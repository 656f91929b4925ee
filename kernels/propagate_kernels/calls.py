"""Trace a function once for each kind of inputs, and launch its graph with any of that kind.

Inputs are nested tuples. Their arrays are a kernel's arguments. All else in them, with the arrays'
types, is their kind. The function is handed stand-ins that are made from the kind alone, so it
cannot build one launch's data into the graph.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from propagate_kernels.graph import DeviceArray, Expr, Listing, Slot, Table, flatten

T = TypeVar("T")

MOST_KERNELS = 96


@dataclass(slots=True)
class _Kept(Generic[T]):
    kernel: T
    last_use: int


class KernelCache(Generic[T]):
    """Keeps the `multiple · MOST_KERNELS` last used. One that is dropped lives on while it runs."""

    def __init__(self, multiple: int = 1) -> None:
        self._multiple = multiple
        self._kernels: dict[Hashable, _Kept[T]] = {}
        self._uses = itertools.count()
        self._making = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make each kernel once. A hit does not wait while another kernel is being made."""
        kept = self._kernels.get(key) or self._add(key, make)
        kept.last_use = next(self._uses)
        return kept.kernel

    def _add(self, key: Hashable, make: Callable[[], T]) -> _Kept[T]:
        with self._making:
            if (kept := self._kernels.get(key)) is None:
                kept = self._kernels[key] = _Kept(make(), next(self._uses))
            if len(self._kernels) > self._multiple * MOST_KERNELS:
                del self._kernels[min(self._kernels.items(), key=lambda item: item[1].last_use)[0]]
        return kept


KernelInput: TypeAlias = Any
"""An array or a `Table` among the inputs, and its `Expr` while they are traced."""


class Fixed:
    """Inputs that many launches share, so that their kind and arrays are collected only once."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self.inputs, self.arrays = inputs, list[DeviceArray]()
        self.kind = _kind_of(inputs, self.arrays)


class Graph(NamedTuple):
    outputs: Sequence[Expr]
    counters: Mapping[Any, Expr] = {}
    """Conditions whose true pixels are counted, under any labels."""


class Call(NamedTuple):
    """A graph with its data, ready to be launched."""

    listing: Listing
    arguments: Sequence[Expr]
    labels: Sequence[Any]
    """The label of each of the listing's counters."""
    arrays: Sequence[DeviceArray] = ()
    """What the arguments that are slots stand for."""

    @classmethod
    def of(cls, graph: Graph) -> Call:
        return cls(*flatten(graph.outputs, list(graph.counters.values())), tuple(graph.counters))


_calls: KernelCache[Call] = KernelCache(4)
"""Each file of a stack has calls of its own, though they share their machine code."""


def call_for(trace: Callable[..., Graph], inputs: tuple[Any, ...], key: Hashable = None) -> Call:
    """The call of `trace(*inputs)`. A `key` stands for the function, which is then not kept."""
    arrays: list[DeviceArray] = []
    kind = _kind_of(inputs, arrays)
    traced = _calls.get(
        (key or trace, kind), lambda: Call.of(trace(*_stand_in(kind, itertools.count())))
    )
    return Call(traced.listing, traced.arguments, traced.labels, arrays)


def _kind_of(inputs: tuple[Any, ...], arrays: list[DeviceArray]) -> tuple[Any, ...]:
    """The tuple's type and then the kind of each entry. Its arrays are added to `arrays`."""
    kind: list[Any] = [type(inputs)]
    for entry in inputs:
        if isinstance(entry, tuple) and entry:
            kind.append(_kind_of(entry, arrays))
        elif isinstance(entry, Fixed):
            arrays += entry.arrays
            kind.append(entry.kind)
        elif hasattr(entry, "dtype"):
            arrays.append(entry)
            op = "table" if isinstance(entry, Table) else "argument"
            kind.append((Slot, op, entry.dtype, entry.ndim))
        else:
            kind.append(entry)
    return tuple(kind)


def _stand_in(kind: Any, positions: Iterator[int]) -> Any:
    if not (isinstance(kind, tuple) and kind):
        return kind
    if kind[0] is Slot:
        _, op, dtype, ndim = kind
        return Expr(op, dtype.str[1:], payload=Slot(next(positions), ndim))
    return tuple.__new__(kind[0], [_stand_in(entry, positions) for entry in kind[1:]])
