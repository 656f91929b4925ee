"""Longitudes, and columns that stand for them, across the seam of the globe."""

import numpy as np

from propagate.numerics.arrays import Array


def unwrapped(degrees: Array) -> Array:
    """An axis that goes on past the seam without a jump, and ends at 360° at most."""
    longitudes = np.unwrap(degrees, period=360)
    return longitudes - 360 if longitudes.max() > 360 else longitudes


def without_jump(longitudes: Array, turn: float) -> Array:
    """A raster's longitudes, moved to 0 to `turn` if it lies across the antimeridian."""
    eastward = longitudes % turn
    spans = [np.nanmax(along) - np.nanmin(along) for along in (longitudes, eastward)]
    return eastward if spans[1] < min(spans[0], 0.9 * turn) - 1e-6 else longitudes


def shortest_arc(places: Array, turn: float) -> tuple[float, float]:
    """The ends of the shortest way round the globe that passes all these places."""
    ordered = np.sort(places % turn)
    widest = int(np.diff(ordered, append=ordered[0] + turn).argmax())
    if widest == len(ordered) - 1:
        return float(ordered[0]), float(ordered[-1])
    return float(ordered[widest + 1]), float(ordered[widest]) + turn
