"""Record what a user's function does with its arguments, to repeat it later.

A lazy result then keeps the values that the function's globals had when it was called, and workers
need none of the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from propagate.errors import PropagateError
from propagate.numerics import bits
from propagate.numerics.functions import BIT_OPERATIONS, BY_ANY_NAME, Value

_KEEP_THE_UNIT = (
    *("add", "subtract", "positive", "negative", "absolute", "fabs"),
    *("minimum", "maximum", "where", "floor", "remainder"),
)


class _Operand(NamedTuple):
    name: str
    as_integer: bool = False


class _StepResult(NamedTuple):
    number: int


_Term = _Operand | _StepResult | np.float64 | np.bool_ | int


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[_Term, ...]


@dataclass(frozen=True)
class Tape:
    """The steps that lead to one result, by their numbers, in order."""

    steps: Mapping[int, _Operation]
    result: _Term

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(operand.name for operand in self._operands()))

    @property
    def integer_operands(self) -> tuple[str, ...]:
        """The operands whose bits it uses."""
        return tuple(dict.fromkeys(term.name for term in self._operands() if term.as_integer))

    @property
    def numbers(self) -> tuple[float, ...]:
        terms = (arg for step in self.steps.values() for arg in step.args)
        return tuple(float(term) for term in terms if isinstance(term, float))

    def operands_of(self, *functions: object) -> tuple[str, ...]:
        """The operands that it passes, as they are, to any of these functions."""
        calls = [step for step in self.steps.values() if step.function in functions]
        names = (arg.name for step in calls for arg in step.args if isinstance(arg, _Operand))
        return tuple(dict.fromkeys(names))

    @property
    def gives_condition(self) -> bool:
        """Whether the result is a condition, even one turned into 1 and 0 as `calc` does."""
        return self._is_condition(self.result)

    def _is_condition(self, term: _Term) -> bool:
        if not isinstance(term, _StepResult):
            return False
        function, args = self.steps[term.number]
        if isinstance(function, partial):
            return function.func is bits.compare
        if function is np.where:
            gives_one_or_zero = all(isinstance(arg, float) for arg in args[1:])
            return gives_one_or_zero and args[1:] == (1, 0) and self._is_condition(args[0])
        row = BY_ANY_NAME.get(function.__name__)
        return row is not None and row.gives_condition

    def _operands(self) -> list[_Operand]:
        terms = [self.result, *(arg for step in self.steps.values() for arg in step.args)]
        return [term for term in terms if isinstance(term, _Operand)]

    def factors_at(self, operand: str) -> list[tuple[str, float]]:
        """Each function that an operand reaches by shifts and constant factors alone.

        It gives the name of the function, or "" for the result, and the size of the factor by then.
        So `sin(2 * x + 1)` has ("sin", 2.0) for x.
        """
        reached: list[tuple[str, float]] = []
        factors: dict[object, float] = {_Operand(operand): 1.0}
        for number, (function, args) in self.steps.items():
            name = getattr(function, "__name__", "bit operation")
            args = args[1:] if name == "where" else args
            carried = [factors[arg] for arg in args if arg in factors]
            if not carried:
                continue
            factor, numbers = max(carried), [abs(float(x)) for x in args if isinstance(x, float)]
            reached.append((name, factor))
            if name in _KEEP_THE_UNIT:
                factors[_StepResult(number)] = factor
            elif name == "multiply" and numbers:
                factors[_StepResult(number)] = factor * numbers[0]
            elif name == "divide" and args[0] in factors and any(numbers):
                factors[_StepResult(number)] = factor / numbers[0]
        if self.result in factors:
            reached.append(("", factors[self.result]))
        return reached

    def play(self, values: Mapping[str, Any]) -> Value:
        """Repeat the steps on these values, which are given by their operands' names."""
        results: dict[int, Any] = {}

        def fetched(term: _Term) -> Any:
            if isinstance(term, _Operand):
                return values[bits.integer_name(term.name) if term.as_integer else term.name]
            return results[term.number] if isinstance(term, _StepResult) else term

        for number, (function, args) in self.steps.items():
            try:
                results[number] = function(*map(fetched, args))
            except TypeError as error:
                name = getattr(function, "__name__", "bit operation")
                raise PropagateError(f"the formula's {name} fails: {error}") from error
        result: Value = fetched(self.result)
        return result


class Recorder:
    """Hands out stand-ins for operands, and notes what is done with them."""

    def __init__(self) -> None:
        self._steps: list[_Operation] = []
        self.integer_operands: set[str] = set()

    def operand(self, name: str) -> Symbol:
        return Symbol(self, _Operand(name))

    def step(self, function: Callable[..., Any], args: Iterable[_Term]) -> _StepResult:
        self._steps.append(_Operation(function, tuple(args)))
        return _StepResult(len(self._steps) - 1)

    def tape_to(self, value: object) -> Tape:
        """The steps that lead to a value, without those that it does not need."""
        result = _as_number(value)
        needed = {result} if isinstance(result, _StepResult) else set()
        steps = {}
        for number in reversed(range(len(self._steps))):
            if _StepResult(number) in needed:
                steps[number] = step = self._steps[number]
                needed |= {arg for arg in step.args if isinstance(arg, _StepResult)}
        return Tape(dict(reversed(steps.items())), result)

    def record(self, function: Callable[..., object], names: Iterable[str]) -> list[Tape]:
        """Call the function on stand-ins. It gives a tape for each result that it returns."""
        with np.errstate(all="ignore"):
            returned = function(**{name: self.operand(name) for name in names})
        results = returned if isinstance(returned, tuple) else (returned,)
        if not results:
            raise PropagateError("the formula returns nothing.")
        return [self.tape_to(result) for result in results]


def _unsupported(what: str) -> NoReturn:
    raise PropagateError(f"{what} is not supported in a formula, which works pixel by pixel.")


def _as_number(value: object) -> _Term:
    if isinstance(value, Symbol):
        return value._recorder.step(bits.as_value, [value._term]) if value._is_bits else value._term
    if isinstance(value, int) and not isinstance(value, bool):
        return np.float64(value)
    if hasattr(value, "dims") or (number := np.asarray(value)).ndim:
        _unsupported("an array that is not one of the formula's arguments")
    if number.dtype.kind not in "biuf":
        _unsupported(f"the value {value!r}")
    return np.bool_(number) if number.dtype == bool else np.float64(number)


def _as_integer(value: object) -> _Term | None:
    """A value as an exact integer. None for a fraction, a comparison or a result of arithmetic."""
    if isinstance(value, Symbol):
        if isinstance(value._term, _Operand):
            return value._term._replace(as_integer=True)
        return value._term if value._is_bits else None
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return None


class Symbol(NDArrayOperatorsMixin):
    """Stands in for a value, and adds a step for whatever NumPy is asked to do with it."""

    def __init__(self, recorder: Recorder, term: _Term, is_bits: bool = False) -> None:
        self._recorder, self._term = recorder, term
        self._is_bits = is_bits
        """Whether it is the result of a bit operation, and so still an exact integer."""

    def _step(self, function: Callable[..., Any], args: Iterable[object]) -> Symbol:
        return Symbol(self._recorder, self._recorder.step(function, [*map(_as_number, args)]))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        name = ufunc.__name__
        if "out" in kwargs:
            _unsupported("changing a value in place (write x = x + y)")
        if method != "__call__" or kwargs or ufunc.signature or ufunc.nout > 1:
            _unsupported(f"this use of {name}")
        recorder = self._recorder
        integers = [term for term in map(_as_integer, args) if term is not None]
        operands = {term.name for term in integers if isinstance(term, _Operand)}
        if len(integers) == len(args) and name in BIT_OPERATIONS:
            recorder.integer_operands |= operands
            return Symbol(recorder, recorder.step(partial(bits.bitwise, name), integers), True)
        if name in ("left_shift", "right_shift"):
            raise PropagateError(
                f"{BIT_OPERATIONS[name].written} shifts a stored integer by a whole number. "
                "Shift first, and do any arithmetic afterwards."
            )
        has_bits = any(isinstance(arg, Symbol) and arg._is_bits for arg in args)
        are_exact = len(integers) == len(args) and operands <= recorder.integer_operands
        if name in bits.COMPARISONS and has_bits and are_exact:
            return Symbol(recorder, recorder.step(partial(bits.compare, name), integers))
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
