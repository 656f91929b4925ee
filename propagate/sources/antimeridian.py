"""Polygons in degrees with an edge whose ends lie on either side of the antimeridian.

GeoJSON's standard has such an edge go the long way round, and many footprints mean the short way.
"""

from __future__ import annotations

import numpy as np

from propagate.raster.array import Array

_LONGEST_EDGE = 270
"""In degrees. An edge up to this long is always taken as it is."""
_SCENE = 20, 20
"""The width and height of the largest footprint."""
_WORLD = 2, 30
"""A band that leaves at most so much open, and is at least so high, goes round the globe."""


def the_short_way(ring: Array) -> Array | None:
    """The ring with longitudes that do not jump. None if it may mean either way."""
    lengths = abs(np.diff(ring[:, 0]))
    if lengths.max() <= _LONGEST_EDGE:
        return ring
    short: Array = np.c_[np.unwrap(ring[:, 0], _LONGEST_EDGE, period=360), ring[:, 1]]
    gap, (width, height) = 360 - lengths[lengths > _LONGEST_EDGE].min(), np.ptp(short, axis=0)
    closes = abs(short[-1, 0] - short[0, 0]) < 180
    is_a_box = len(np.unique(ring[:, 0])) == 2  # which may as well be a band of latitudes
    is_a_scene = not is_a_box and width <= _SCENE[0] and height <= _SCENE[1]
    is_drawn_finely = gap <= _SCENE[1] and 2 * gap < width < 180
    if closes and (is_a_scene or is_drawn_finely):
        short[-1] = short[0]
        return short
    return ring if gap < 1e-2 or (gap <= _WORLD[0] and height >= _WORLD[1]) else None
