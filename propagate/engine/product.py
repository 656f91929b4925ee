"""What a model gives for a stage: a formula, and how to label and judge its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from propagate.meaning import Meaning
from propagate.numerics.functions import Condition, Value

if TYPE_CHECKING:
    from propagate.numerics.layers import Layers

Values = Mapping[str, Value]
"""The operands by name, in the units in which they were given."""


class Outcome(NamedTuple):
    """What a formula returns."""

    value: Value
    cases: Mapping[str, Condition] = {}
    """Conditions whose pixels are counted, by the name of their entry in `Product.warnings`."""


Formula = Callable[[Values, "Layers"], Outcome]


class Product(NamedTuple):
    """One result of a model, such as a transmittance or its sigma."""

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
    nodata_hint: str = ""
    """A likely cause, if every pixel comes out as nodata."""
    meaning: Meaning | None = None
    integer_operands: tuple[str, ...] = ()
    """The operands whose stored integers the formula gets too, under `bits.integer_name`."""
    compared_operands: tuple[str, ...] = ()
    """The operands that the formula tests for equality."""
    nodata_tests: tuple[str, ...] = ()
    """The operands that the formula tests for NaN."""
    numbers: tuple[float, ...] = ()
    """Those that the user wrote in the formula."""
    holds_decibels: bool = False
    is_condition: bool = False
    masks_nodata: bool = True
    """Whether nodata in any operand is nodata in the result. If not, that is left to NaN."""
    angle_unit: str | None = None
    """See `Stated.angle_unit`."""


class Layering(NamedTuple):
    """The dimension along which a formula sums, and which operands lie along it."""

    dim: str | int
    """Its name, or the number of an axis."""
    option: str
    """The option with which the user chooses it."""
    stack: str
    """The operand that usually has the layers."""
    per_layer: tuple[str, ...]
    """The operands that are often a plain list, with one number for each layer."""
    others: tuple[str, ...] = ()
    """Further operands that may have layers."""
    reduces: bool = False
    """Whether the result has lost the dimension."""

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.stack, *self.per_layer, *self.others)
