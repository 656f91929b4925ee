"""The errors of one fit over values that come in clusters, such as the readings of each probe."""

from __future__ import annotations

import math

import numpy as np

from propagate.numerics.arrays import Array
from propagate.ops.fit.exact import Equations, inverse
from propagate.raster.frame import IS_ID, Frame
from propagate.raster.pairing import map_dims

_FEWEST = 5
_BLOCKS_ALONG_A_MAP = 8
_DECIDING_SHARE = 0.99

WARNINGS = {
    "too_few_clusters": "too few clusters have values, so the errors are taken as independent. "
    "They are too small if the values of one probe or place err together.",
    "decided_by_one_cluster": "one probe or block of the map alone decides a coefficient. Its "
    "standard error cannot show how far all the values there are off together.",
}


def clusters_of(frame: Frame, unknowns: int) -> tuple[list[str], tuple[Array, ...], str]:
    """The dimensions within a cluster, the cluster numbers along the others, and a summary."""
    ids = next((x for x in frame.coords.values() if IS_ID in x.attrs and len(x.dims) == 1), None)
    along, numbers, words = frame.dims[-2:], list[Array](), ""
    if ids is not None:
        along, numbers = ids.dims, [np.unique(ids.values, return_inverse=True)[1]]
        words = "by id"
    elif plane := map_dims(frame):
        along, words = tuple(dim for dim in frame.dims if dim in plane), "by blocks of the map"
        sides = [min(_BLOCKS_ALONG_A_MAP, frame.sizes[dim]) for dim in along]
        down, across = (
            np.arange(frame.sizes[x]) * n // frame.sizes[x]
            for x, n in zip(along, sides, strict=True)
        )
        numbers = [down * sides[1], across]
    count = 1 + sum(int(x.max()) for x in numbers)
    within = [dim for dim in frame.dims if dim not in along]
    if _are_enough(count, unknowns) and count < math.prod(frame.shape):
        return within, tuple(numbers), f"with errors clustered {words} ({count:,})"
    return within, (), "whose errors are taken as independent"


def _are_enough(count: int, unknowns: int) -> bool:
    return count >= max(_FEWEST, unknowns + 1)


def covariance(clusters: Equations) -> tuple[Array, list[bool]]:
    """By a jackknife: how far the coefficients would move without each cluster in turn.

    In no direction is it less than the usual one, for independent errors, which it is if too few
    clusters have values. With it comes whether each of the `WARNINGS` applies.
    """
    has_values, unknowns = clusters.values > 0, clusters.gradient.shape[1]
    curvature, count = clusters.curvature.sum(0), int(has_values.sum())
    variance = clusters.squares.sum() / (clusters.values.sum() - unknowns)
    if not (_are_enough(count, unknowns) and np.isfinite(curvature).all()):
        return variance * inverse(curvature), [len(has_values) > 1, False]

    # Along these axes, the coefficients' usual errors are independent and equal.
    scales = np.where(curvature.diagonal() > 0, curvature.diagonal(), np.inf) ** -0.5
    sizes, directions = np.linalg.eigh(curvature * np.outer(scales, scales))
    axes = scales[:, None] * directions / np.sqrt(np.maximum(sizes, 1e-14))
    shares = axes.T @ clusters.curvature[has_values] @ axes
    others = (clusters.gradient.sum(0) - clusters.gradient[has_values]) @ axes

    # Along a direction that one cluster alone decides, leaving it out gives no estimate.
    leverages, along = np.linalg.eigh(shares)
    gains = np.where(
        leverages > _DECIDING_SHARE, 0, 1 / (1 - np.minimum(leverages, _DECIDING_SHARE))
    )
    moves = np.einsum("gja,ga,gka,gk->gj", along, gains, along, others)
    moves -= moves.mean(0)
    spreads, turned = np.linalg.eigh(moves.T @ moves * (count - 1) / count)
    root = axes @ turned * np.sqrt(np.maximum(spreads, variance))
    return root @ root.T, [False, bool(leverages.max() > _DECIDING_SHARE)]
