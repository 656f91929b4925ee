"""Transmittance and Boltzmann weights over rasters, fused and checked against float64."""

import importlib
from typing import TYPE_CHECKING

from propagate.errors import PropagateError, PropagateWarning, VerificationError
from propagate.version import __version__

if TYPE_CHECKING:
    from propagate.api.fit import fit
    from propagate.api.models import (
        attenuate,
        boltzmann,
        calc,
        column,
        correct,
        fuse,
        grid,
        invert,
        scaled_prod_exp,
        transmittance,
    )
    from propagate.api.open import open
    from propagate.api.points import radius_max
    from propagate.api.reduce import reduce
    from propagate.api.save import save
    from propagate.api.sensitivity import gradient, uncertainty
    from propagate.api.verify import verify
    from propagate.report import DatasetReport, Report

__all__ = [
    "DatasetReport",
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
    "fit",
    "fuse",
    "gradient",
    "grid",
    "invert",
    "open",
    "radius_max",
    "reduce",
    "save",
    "scaled_prod_exp",
    "transmittance",
    "uncertainty",
    "verify",
]

# Names are imported when they are first used, so that the command line starts without NumPy.
_MODULES = {
    "api.models": (
        "attenuate",
        "boltzmann",
        "calc",
        "column",
        "correct",
        "fuse",
        "grid",
        "invert",
        "scaled_prod_exp",
        "transmittance",
    ),
    "api.fit": ("fit",),
    "api.open": ("open",),
    "api.points": ("radius_max",),
    "api.reduce": ("reduce",),
    "api.save": ("save",),
    "api.sensitivity": ("gradient", "uncertainty"),
    "api.verify": ("verify",),
    "report": ("DatasetReport", "Report"),
}


if not TYPE_CHECKING:  # a type checker would let any misspelt name through

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"propagate.{module}"), name)
        raise AttributeError(f"module 'propagate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
