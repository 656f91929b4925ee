"""What a front end builds its commands and keys from. Nothing here imports NumPy."""

from propagate.models.catalog import COMMANDS, command_named
from propagate.models.declaration import REQUIRED, Model, Parameter
from propagate.numerics.functions import summary as formula_functions

__all__ = ["COMMANDS", "REQUIRED", "Model", "Parameter", "command_named", "formula_functions"]
