"""What a model makes of its operands' units and its options."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from propagate.stages.product import Layering, Product
from propagate.units import Stated

if TYPE_CHECKING:
    from propagate.models.operands import Opening
    from propagate.models.user_formula import InnerCall
    from propagate.stages.stage import Input, Stage

Units = Mapping[str, Stated]
"""The unit of each operand that was given, by the operand's name."""
Options = Mapping[str, Any]
"""Every option by name, checked against its declaration."""


class Setup(NamedTuple):
    products: tuple[Product, ...]
    """The model's results, which all have the same operands."""
    layering: Layering | None = None
    in_float64: bool = False
    """Whether the kernel decodes to float64, for an exponent that float32 is too coarse for."""
    folds_numbers: bool = True
    """Whether plain numbers are combined in float64 before they meet a raster."""
    derive: "Callable[[Mapping[str, Input]], Mapping[str, Input]] | None" = None
    """Makes further operands from those that were given, such as slopes from heights."""
    inner_calls: "tuple[InnerCall, ...]" = ()
    """The models that a user's function calls. Each result is an operand of what follows it."""
    read: "Callable[[Opening], Stage] | None" = None
    """Makes the result in place of `products`, for a model with no formula, such as `grid`."""
