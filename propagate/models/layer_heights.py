"""Hold a column's thickness to that of its layers, where lidar has made and labelled those."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from propagate.raster.frame import DESCRIPTION
from propagate.stages.constant import Constant
from propagate.stages.stage import Input, Stage
from propagate.units import ratio

LAYER_HEIGHT = "layer_height"
"""The coordinate of the middle of each layer [m]. A GeoTIFF has it in its bands' descriptions."""


def with_doubts_about_thickness(inputs: Mapping[str, Input]) -> dict[str, Input]:
    kappa, thickness = inputs["kappa"], inputs["thickness"]
    if not (isinstance(kappa, Stage) and isinstance(thickness, Constant) and thickness.is_scalar):
        return {}
    coords = kappa.frame.coords
    if LAYER_HEIGHT in coords:
        heights = np.ravel(coords[LAYER_HEIGHT].values)
    else:
        texts = (
            " ".join(map(str, np.ravel(coords[DESCRIPTION].values)))
            if DESCRIPTION in coords
            else ""
        )
        heights = np.array(re.findall(rf"{LAYER_HEIGHT}=(-?\d+\.?\d*)", texts), float)
    steps, to_metres = abs(np.diff(heights)), ratio(thickness.units or "", "m")
    if to_metres is None or np.allclose(steps, thickness.number * to_metres, rtol=1e-3):
        return {}
    doubt = f"kappa's layers are {steps[0]:g} m apart, and thickness is {thickness}."
    return {"kappa": replace(kappa, warnings=(*kappa.warnings, doubt))}
