"""Check a column's thickness against the heights with which `grid` labels its layers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from propagate.conventions.spec import Constant
from propagate.engine.stage import Input, Stage
from propagate.numerics.arrays import Array
from propagate.raster.frame import DESCRIPTION, Frame
from propagate.units import ratio

LAYER_HEIGHT = "layer_height"
"""The coordinate of the middle of each layer [m]. A GeoTIFF has it in its bands' descriptions."""


def with_warnings_about_thickness(inputs: Mapping[str, Input]) -> dict[str, Input]:
    """`kappa` with a warning, if its layers are not `thickness` apart. Otherwise nothing."""
    kappa, thickness = inputs["kappa"], inputs["thickness"]
    if not (isinstance(kappa, Stage) and isinstance(thickness, Constant) and thickness.is_scalar):
        return {}
    steps, to_metres = abs(np.diff(_heights(kappa.frame))), ratio(thickness.units or "", "m")
    if to_metres is None or np.allclose(steps, thickness.number * to_metres, rtol=1e-3):
        return {}
    warning = f"kappa's layers are {steps[0]:g} m apart, and thickness is {thickness}."
    return {"kappa": replace(kappa, warnings=(*kappa.warnings, warning))}


def _heights(frame: Frame) -> Array:
    """The middle of each layer [m]. Empty if the layers have no such labels."""
    if LAYER_HEIGHT in frame.coords:
        return np.ravel(frame.coords[LAYER_HEIGHT].values)
    if DESCRIPTION not in frame.coords:
        return np.empty(0)
    text = " ".join(map(str, np.ravel(frame.coords[DESCRIPTION].values)))
    return np.array(re.findall(rf"{LAYER_HEIGHT}=(-?\d+\.?\d*)", text), float)
