"""Transmittance and Boltzmann weights over rasters, fused and checked against float64."""

import importlib
from typing import TYPE_CHECKING, Any

from propagate.errors import PropagateError, PropagateWarning, VerificationError
from propagate.version import __version__

if TYPE_CHECKING:
    from propagate.api.functions import gradient, open, save, uncertainty, verify
    from propagate.models.catalog import (
        attenuate,
        boltzmann,
        column,
        correct,
        scaled_prod_exp,
        transmittance,
    )
    from propagate.models.expression import calc
    from propagate.models.fusion import fuse
    from propagate.report import Report

__all__ = [
    "PropagateError",
    "PropagateWarning",
    "Report",
    "VerificationError",
    "__version__",
    "attenuate",
    "boltzmann",
    "calc",
    "column",
    "correct",
    "fuse",
    "gradient",
    "open",
    "save",
    "scaled_prod_exp",
    "transmittance",
    "uncertainty",
    "verify",
]

# Names are imported when they are first used, so that the command line starts without NumPy.
_HOMES = {
    **dict.fromkeys(("gradient", "open", "save", "uncertainty", "verify"), "api.functions"),
    "calc": "models.expression",
    "fuse": "models.fusion",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'propagate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"propagate.{_HOMES.get(name, 'models.catalog')}"), name)


def __dir__() -> list[str]:
    return __all__
