"""What a model makes of its operands' units and its options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from propagate.engine.formula import Product
from propagate.units import Stated

Units = Mapping[str, Stated]
"""Of the operands that were given, by name."""
Options = Mapping[str, Any]
"""Every option by name, checked against its declaration."""


class Layering(NamedTuple):
    """The dimension along which a formula sums, and which operands lie along it."""

    dim: str | int
    """Its name, or the number of an axis."""
    option: str
    """The option with which the user chooses it."""
    stack: str
    """The operand that usually has the layers."""
    per_layer: str
    """The operand that is often a plain list, with one number for each layer."""
    others: tuple[str, ...] = ()
    """Further operands that may have layers."""
    reduces: bool = False
    """Whether the result has lost the dimension."""

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.stack, self.per_layer, *self.others)


class Setup(NamedTuple):
    products: tuple[Product, ...]
    layering: Layering | None = None
    in_float64: bool = False
    """Whether the kernel decodes to float64, for an exponent that float32 is too coarse for."""
    folds_numbers: bool = True
    """Whether plain numbers are combined in float64 before they meet a raster."""
