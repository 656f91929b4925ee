"""The built-in models, by name."""

from propagate.errors import unknown
from propagate.models.boltzmann import boltzmann
from propagate.models.column import column
from propagate.models.invert import invert
from propagate.models.lidar import grid
from propagate.models.scaled_prod_exp import scaled_prod_exp
from propagate.models.signal import attenuate, correct
from propagate.models.transmittance import transmittance
from propagate.ops.declaration import Model, model_of

_DECLARATIONS = (
    transmittance,
    attenuate,
    correct,
    invert,
    boltzmann,
    column,
    grid,
    scaled_prod_exp,
)

MODELS: dict[str, Model] = {model.name: model for model in map(model_of, _DECLARATIONS)}
COMMANDS = {name: model for name, model in MODELS.items() if model.example}
"""Those that commands and job files offer: all that are declared with an example."""


def command_named(name: str) -> Model:
    if name not in COMMANDS:
        raise unknown("model", name, [*COMMANDS, "calc"])
    return COMMANDS[name]
