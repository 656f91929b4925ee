"""What a front end builds its commands and keys from. Nothing here imports NumPy."""

from collections.abc import Iterable

from propagate.models.catalog import COMMANDS, command_named
from propagate.numerics.functions import summary as formula_functions
from propagate.ops.declaration import Model
from propagate.parameters import Parameter

__all__ = [
    "COMMANDS",
    "Model",
    "argument_kinds",
    "command_named",
    "formula_functions",
    "parameters_of",
]


def parameters_of(model: str) -> tuple[Parameter, ...]:
    """A model's operands and options. `calc` declares none: its formula names its operands."""
    return () if model == "calc" else command_named(model).parameters


def argument_kinds(model: str, names: Iterable[str]) -> dict[str, str]:
    """The kind of each of these arguments. One that the model does not declare is an operand."""
    declared: dict[str, str] = {
        parameter.name: parameter.kind for parameter in parameters_of(model)
    }
    return {name: declared.get(name, "operand") for name in names}
