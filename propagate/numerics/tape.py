"""Record what a user's function does with its arguments, to repeat it later.

A lazy result then keeps the values that the function's globals had when it was called, and workers
need none of the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate.errors import PropagateError
from propagate.numerics.values import Value


class _Slot(NamedTuple):
    """An operand, or after those the result of a step."""

    position: int


_Term = _Slot | Value
Step = tuple[Callable[..., Value], tuple[_Term, ...]]


@dataclass(frozen=True)
class Tape:
    names: tuple[str, ...]
    steps: tuple[Step, ...]
    results: tuple[_Term, ...]

    def play(self, values: Mapping[str, Value], result: int) -> Value:
        slots = [values[name] for name in self.names]

        def fetched(term: _Term) -> Value:
            return slots[term.position] if isinstance(term, _Slot) else term

        for function, terms in self.steps:
            try:
                slots.append(function(*map(fetched, terms)))
            except TypeError as error:
                raise PropagateError(f"the formula's {function.__name__} fails: {error}") from error
        return fetched(self.results[result])


def record(function: Callable[..., object], names: tuple[str, ...]) -> Tape:
    steps: list[Step] = []
    symbols = {name: _Symbol(_Slot(k), len(names), steps) for k, name in enumerate(names)}
    with np.errstate(all="ignore"):
        returned = function(**symbols)
    results = tuple(map(_term, returned if isinstance(returned, tuple) else (returned,)))
    if not results:
        raise PropagateError("the formula returns nothing.")
    return Tape(names, tuple(steps), results)


def _unsupported(what: str) -> NoReturn:
    raise PropagateError(f"{what} is not supported in a formula, which works pixel by pixel.")


def _term(value: Any) -> _Term:
    if isinstance(value, _Symbol):
        return value.slot
    if hasattr(value, "dims") or np.ndim(value):
        _unsupported("an array that is not one of the formula's arguments")
    if np.asarray(value).dtype.kind not in "biuf":
        _unsupported(f"the value {value!r}")
    return cast(Value, np.bool_(value)) if np.asarray(value).dtype == bool else np.float64(value)


class _Symbol(NDArrayOperatorsMixin):
    """Stands in for a value, and adds a step for whatever NumPy is asked to do with it."""

    def __init__(self, slot: _Slot, operands: int, steps: list[Step]) -> None:
        self.slot, self._operands, self._steps = slot, operands, steps

    def _step(self, function: Callable[..., Value], args: Iterable[object]) -> _Symbol:
        self._steps.append((function, tuple(map(_term, args))))
        return _Symbol(_Slot(self._operands + len(self._steps) - 1), self._operands, self._steps)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            _unsupported("changing a value in place (write x = x + y)")
        if method != "__call__" or kwargs or ufunc.signature or ufunc.nout > 1:
            _unsupported(f"this use of {ufunc.__name__}")
        return self._step(ufunc, args)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in (np.where, np.clip):
            _unsupported(function.__name__)
        if len(args) != 3 or kwargs:
            _unsupported(f"{function.__name__} without three positional arguments")
        if function is np.where:
            return self._step(np.where, args)
        value, low, high = args
        value = value if low is None else np.maximum(value, low)
        return value if high is None else np.minimum(value, high)

    def __bool__(self) -> NoReturn:
        _unsupported("an operand in `if`, `and`, `or`, `min` or `max` (use np.where)")

    def __float__(self) -> NoReturn:
        _unsupported("an operand as a Python number (use np.exp, not math.exp)")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        _unsupported("conversion to an array")

    def __getitem__(self, index: object) -> NoReturn:
        _unsupported("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unsupported(f"the attribute .{name}")

    __int__ = __index__ = __float__
    __len__ = __array__
