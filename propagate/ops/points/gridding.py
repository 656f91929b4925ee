"""What is asked of a cloud: the facts from which each side works out its own pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass

from propagate.formats.clouds.cloud import TICKS, Cloud
from propagate.raster.grid import Grid

BY_RADIUS = ("height", "surface")
"""The quantities that are the highest return within a radius of a pixel's centre."""
BY_COUNTS = ("gap-fraction", "extinction")
"""The quantities that come from counting a pixel's returns by their height."""

REACHES = 2, 4, 8, 16, 32
"""In cells. The ground at one is fitted to the first square around it that has enough."""
FEWEST_CENTROIDS = 6
RIDGE = 1e-4
"""In square cells. It levels a plane in a direction in which its centroids do not spread."""

NO_GROUND, NOTHING_BELOW = math.inf, -math.inf
"""What each side gives in place of nodata that has one of these causes."""


@dataclass(frozen=True, repr=False)
class Gridding:
    """A quantity of a cloud on a grid. Lengths are whole ticks."""

    cloud: Cloud
    grid: Grid
    quantity: str
    radius: float
    min_height: float
    layer: float
    returns: str
    ground_classes: tuple[int, ...]
    """None of them if Z is taken as it is."""

    @property
    def cell(self) -> float:
        """The side of the ground's cells, which is a metre."""
        return float(round(TICKS / self.cloud.metres_per_unit))

    @property
    def ground_reach(self) -> float:
        """No ground is known further than this from a return."""
        return (REACHES[-1] + 2) * self.cell
