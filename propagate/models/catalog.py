"""The built-in models, by name. Each is imported when it is first asked for."""

import importlib

from propagate.errors import unknown
from propagate.ops.declaration import Model, model_of

MODELS = {
    "transmittance": "transmittance",
    "attenuate": "signal",
    "correct": "signal",
    "invert": "invert",
    "boltzmann": "boltzmann",
    "column": "column",
    "grid": "lidar",
    "scaled_prod_exp": "scaled_prod_exp",
}
"""The file in this folder that declares each model."""

COMMANDS = [name for name in MODELS if name != "scaled_prod_exp"]
"""The models that commands and job files offer."""


def model_named(name: str) -> Model:
    return model_of(getattr(importlib.import_module(f"propagate.models.{MODELS[name]}"), name))


def command_named(name: str) -> Model:
    if name not in COMMANDS:
        raise unknown("model", name, [*COMMANDS, "calc"])
    return model_named(name)
