"""Polygons in degrees with an edge whose ends lie on either side of the antimeridian.

GeoJSON's standard has such an edge go the long way round, and many footprints mean the short way.
"""

from __future__ import annotations

import numpy as np

from propagate.raster.array import Array

_LONGEST_EDGE = 270
"""In degrees. An edge up to this long is always taken as it is."""
_SCENE = 20, 10
"""The width and height of the largest footprint."""
_NEARLY_ALL_ROUND = 2
"""A band that leaves no more than this open is meant to go round the globe."""


def the_short_way(ring: Array) -> Array | None:
    """The ring with longitudes that do not jump. None if it may mean either way."""
    lengths = abs(np.diff(ring[:, 0]))
    if lengths.max() <= _LONGEST_EDGE:
        return ring
    short: Array = np.c_[np.unwrap(ring[:, 0], _LONGEST_EDGE, period=360), ring[:, 1]]
    gap, (width, height) = 360 - lengths[lengths > _LONGEST_EDGE].min(), np.ptp(short, axis=0)
    closes = abs(short[-1, 0] - short[0, 0]) < 180
    is_a_scene = 0 < width <= _SCENE[0] and height <= min(_SCENE[1], 10 * width)
    is_drawn_finely = gap <= _SCENE[1] and 2 * gap < width < 180
    if closes and (is_a_scene or is_drawn_finely):
        short[-1] = short[0]
        return short
    return ring if gap <= _NEARLY_ALL_ROUND else None
