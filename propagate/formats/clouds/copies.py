"""Find the points that several files hold, as tiles with buffers do, so that each counts once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from propagate.formats.clouds.cloud import Cloud, PointBlock, in_ticks
from propagate.numerics.arrays import Array

_PAIRS_OF_FILES, _PAIRS_OF_BLOCKS = 3, 2
"""Of those that overlap most, so many are read to see whether the cloud has any copies."""
_TICKS_APART = 1e3
_BY_CHANCE = 1e-3
"""The share of the points in an overlap that may coincide without being copies."""
_BY_HEIGHT, _BY_RETURN = "Z", "return_number"
"""What must agree besides x and y. Heights show if there are copies: few agree by chance."""

Blocks = Sequence[PointBlock]


def without_copies(cloud: Cloud) -> Cloud:
    """The cloud with each point withheld that an earlier file has too.

    A copy has the same x, y and return number. Its z may differ, if each tile was normalized alone.
    """
    by_file = itertools.groupby(cloud.blocks, lambda block: block.file.path)
    files = [list(blocks) for _, blocks in by_file]
    boxes = np.array([_box_around(blocks) for blocks in files])
    if not _has_copies(files, boxes):  # flight lines overlap too, and this spares reading them
        return cloud
    blocks, count = list[PointBlock](), 0
    for number, (file, box) in enumerate(zip(files, boxes, strict=True)):
        neighbours = np.flatnonzero(_overlaps(box, boxes[:number]) >= 0)
        earlier = _positions_within([x for k in neighbours for x in files[k]], box, _BY_RETURN)
        for block in file:
            positions, is_copy = _positions(block, box, _BY_RETURN)
            is_copy &= np.isin(positions, earlier)
            if is_copy.any():
                block = block._replace(has_dropped=True, copies=np.packbits(is_copy))
            blocks.append(block)
            count += int(is_copy.sum())
    return replace(cloud, blocks=tuple(blocks), dropped=cloud.dropped | {"copied": count})


def _has_copies(files: Sequence[Blocks], boxes: Array) -> bool:
    overlaps = [(_overlaps(boxes[k], boxes[:k]), k) for k in range(1, len(files))]
    pairs = sorted(((areas.max(), int(areas.argmax()), k) for areas, k in overlaps), reverse=True)
    for _, first, second in pairs[:_PAIRS_OF_FILES]:
        of_second = np.array([_box_around([block]) for block in files[second]])
        areas = np.array([_overlaps(_box_around([block]), of_second) for block in files[first]])
        for place in np.argsort(-areas, None)[:_PAIRS_OF_BLOCKS].tolist():
            row, column = divmod(place, len(of_second))
            if areas[row, column] > 0 and _share_points(files[first][row], files[second][column]):
                return True
    return False


def _share_points(first: PointBlock, second: PointBlock) -> bool:
    of_first = _positions_within([first], _box_around([second]), _BY_HEIGHT)
    of_second = _positions_within([second], _box_around([first]), _BY_HEIGHT)
    shared = np.intersect1d(of_first, of_second).size
    return shared > _BY_CHANCE * min(of_first.size, of_second.size)


def _box_around(blocks: Blocks) -> Array:
    """The least x and y, and the greatest."""
    lows, highs = [block.low[:2] for block in blocks], [block.high[:2] for block in blocks]
    return np.array([np.min(lows, axis=0), np.max(highs, axis=0)])


def _overlaps(box: Array, others: Array) -> Array:
    """The area that a box shares with each of the others, or -1 if they do not even touch."""
    sides = np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])
    return np.where((sides >= 0).all(axis=1), sides.prod(axis=1), -1)


def _positions_within(blocks: Blocks, box: Array, field: str) -> Array:
    read = (_positions(block, box, field) for block in blocks if block.reaches(*box.tolist()))
    return np.concatenate([np.empty(0, "i8"), *(numbers[counts] for numbers, counts in read)])


def _positions(block: PointBlock, box: Array, field: str) -> tuple[Array, Array]:
    """Each point's x, y and that field as one number, and whether it counts within the box."""
    records, ((west, south), (east, north)) = block.read(), box
    x, y, z = (in_ticks(block.file, k, np.asarray(records[name])) for k, name in enumerate("XYZ"))
    counts = (x >= west) & (x <= east) & (y >= south) & (y <= north)
    x, y, z = (np.rint(ticks / _TICKS_APART).astype("i8") for ticks in (x, y, z))
    last = z if field == _BY_HEIGHT else np.asarray(records[field])
    return (x * 2**24 + y) * 2**20 + last, counts & (np.asarray(records["withheld"]) == 0)
