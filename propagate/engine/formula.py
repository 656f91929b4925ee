"""What a model hands to the engine: a formula, and how to label and judge its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from propagate.numerics.values import Condition, Value

if TYPE_CHECKING:
    from propagate.numerics.layers import Layers

Values = Mapping[str, Value]
"""The operands by name, in the units in which they were given."""


class Outcome(NamedTuple):
    value: Value
    cases: Mapping[str, Condition] = {}
    """Conditions whose pixels are counted, by the name of their entry in `Product.warnings`."""


Formula = Callable[[Values, "Layers"], Outcome]


class Product(NamedTuple):
    """One result of a plan."""

    formula: Formula
    operands: tuple[str, ...]
    name: str
    long_name: str
    units: str | None = None
    warnings: Mapping[str, str] = {}
    """The warning for each case that the formula counts, with {} for the number of pixels."""
    is_fraction: bool = False
    """Whether it should lie between 0 and 1."""
    error_floor: float = 0.0
    """Errors are relative to at least this. A level in dB passes through 0 without cancelling."""
    call: Mapping[str, object] | None = None
    """The model and its options, for the recipe. None for a plain copy of an array."""
