"""Find tiles that hold the same points, as they do where each has a buffer around it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from propagate.formats.clouds.cloud import Cloud, PointBlock, in_ticks
from propagate.numerics.arrays import Array
from propagate.paths import display_name

_PAIRS_OF_FILES, _PAIRS_OF_BLOCKS = 3, 2
"""Only those that overlap most are read. Flight lines overlap too, but share no points."""
_TICKS_APART = 1e3
_BY_CHANCE = 1e-3
"""The share of the points in an overlap that may coincide without being copies."""


def files_that_share_points(cloud: Cloud) -> tuple[str, str] | None:
    files = [list(own) for _, own in itertools.groupby(cloud.blocks, lambda one: one.file.path)]
    boxes = [_boxes(blocks) for blocks in files]
    whole = np.array([[own[:, 0].min(axis=0), own[:, 1].max(axis=0)] for own in boxes])
    overlaps = [(_areas(whole[k], whole[:k]), k) for k in range(1, len(files))]
    pairs = sorted(((areas.max(), int(areas.argmax()), k) for areas, k in overlaps), reverse=True)
    for _, first, second in pairs[:_PAIRS_OF_FILES]:
        areas = np.array([_areas(box, boxes[second]) for box in boxes[first]])
        for place in np.argsort(-areas, None)[:_PAIRS_OF_BLOCKS].tolist():
            mine, theirs = (
                files[first][place // areas.shape[1]],
                files[second][place % areas.shape[1]],
            )
            if areas.flat[place] and _share_points(mine, theirs):
                return display_name(mine.file.path), display_name(theirs.file.path)
    return None


def _boxes(blocks: Sequence[PointBlock]) -> Array:
    return np.array([[one.low[:2], one.high[:2]] for one in blocks])


def _areas(box: Array, others: Array) -> Array:
    sides = np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])
    return np.asarray(sides.clip(0).prod(axis=1))


def _share_points(first: PointBlock, second: PointBlock) -> bool:
    mine, theirs = _points_within(first, second), _points_within(second, first)
    return np.intersect1d(mine, theirs).size > _BY_CHANCE * min(mine.size, theirs.size)


def _points_within(block: PointBlock, other: PointBlock) -> Array:
    """A number for each of a block's points within another's box, which stands for its position."""
    records = block.read()
    x, y, z = (in_ticks(block.file, k, np.asarray(records[name])) for k, name in enumerate("XYZ"))
    is_wanted = (
        (x >= other.low[0]) & (x <= other.high[0]) & (y >= other.low[1]) & (y <= other.high[1])
    )
    is_wanted &= np.asarray(records["withheld"]) == 0
    steps = [np.rint(one[is_wanted] / _TICKS_APART).astype("i8") for one in (x, y, z)]
    return np.asarray((steps[0] * 2**24 + steps[1]) * 2**20 + steps[2])
