"""The reference's ground: a least-squares plane for each cell that is asked for, by NumPy."""

from __future__ import annotations

import numpy as np

from propagate.formats.clouds.cloud import in_ticks
from propagate.numerics.arrays import Array
from propagate.ops.points.gridding import FEWEST_CENTROIDS, REACHES, RIDGE, Gridding

_NEIGHBOURS_AT_ONCE = 2**16


class ExactGround:
    """The ground in a box whose ends are in ticks. Cells are fitted when they are first needed."""

    def __init__(self, asked: Gridding, low: Array, high: Array) -> None:
        self._side, margin = asked.cell, REACHES[-1] + 1
        self._corner = low // self._side - margin
        self._size = (high // self._side + margin + 1 - self._corner).astype(int)
        self._centroids = self._centroids_of(asked)
        self._fitted = np.full(self._size.prod(), np.inf)
        """Each cell's height: infinite until it is fitted, and NaN if it cannot be."""

    def _number(self, cells: Array) -> Array:
        """The flat index of cells that are given as columns and rows from the box's corner."""
        return np.asarray(cells[1] * self._size[0] + cells[0], np.intp)

    def _centroids_of(self, asked: Gridding) -> Array:
        """Each cell's mean ground return, or NaN: x and y in cells from its centre, and z."""
        sums, ends = np.zeros((4, self._size.prod())), (self._corner, self._corner + self._size)
        for block in asked.cloud.blocks_in(*np.concatenate(ends) * self._side):
            records = block.read()
            is_ground = np.isin(np.asarray(records["classification"]), asked.ground_classes)
            chosen = np.flatnonzero(is_ground & (np.asarray(records["withheld"]) == 0))
            x, y, z = (in_ticks(block.file, k, records[one][chosen]) for k, one in enumerate("XYZ"))
            cells = np.floor(np.array([x, y]) / self._side)
            terms = np.ones_like(z), *([x, y] - cells * self._side), z
            cells -= self._corner[:, None]
            is_inside = ((cells >= 0) & (cells < self._size[:, None])).all(axis=0)
            numbers = self._number(cells)[is_inside]
            for total, term in zip(sums, terms, strict=True):
                np.add.at(total, numbers, term[is_inside])
        with np.errstate(invalid="ignore"):
            sums[1:] /= sums[0]
        sums[1:3] /= self._side
        sums[1:3] -= 0.5
        return sums[1:]

    def at(self, x: Array, y: Array) -> Array:
        """The ground's height at these points, bilinear between the centres of the cells."""
        cells, beyond = np.divmod(np.array([x, y]) - self._side / 2, self._side)
        first, (east, north) = self._number(cells - self._corner[:, None]), beyond / self._side
        corners = first + np.array([0, 1, self._size[0], self._size[0] + 1])[:, None]
        self._fit(np.unique(corners[np.isinf(self._fitted[corners])]))
        shares = (1 - east) * (1 - north), east * (1 - north), (1 - east) * north, east * north
        return np.asarray((self._fitted[corners] * shares).sum(axis=0))

    def _fit(self, waiting: Array) -> None:
        for reach in REACHES:
            step = max(1, _NEIGHBOURS_AT_ONCE // (2 * reach + 1) ** 2)
            for start in range(0, len(waiting), step):
                self._fit_within(waiting[start : start + step], reach)
            waiting = waiting[np.isinf(self._fitted[waiting])]
        self._fitted[waiting] = np.nan

    def _fit_within(self, cells: Array, reach: int) -> None:
        """Fit those of the cells that have enough centroids within this reach, on every side."""
        east, north = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
        around = cells[:, None] + self._number(np.array([east, north]))
        is_there = ~np.isnan(self._centroids[2, around])
        is_enough = is_there.any(axis=1)
        if reach < REACHES[-1]:
            is_enough = is_there.sum(axis=1) >= FEWEST_CENTROIDS
            for ahead, left in ((east, north), (north, -east), (-east, -north), (-north, east)):
                is_enough &= is_there[:, (ahead > 0) & (left >= 0)].any(axis=1)
        if not is_enough.any():
            return
        x, y, z = self._centroids[:, around[is_enough]]
        lowest, highest = np.nanmin(z, axis=1), np.nanmax(z, axis=1)
        squared_distance = np.nan_to_num((x + east) ** 2 + (y + north) ** 2)
        weights = is_there[is_enough] / (squared_distance + 0.25) ** 2
        weights /= weights.sum(axis=1, keepdims=True)
        terms = np.nan_to_num(
            np.stack([np.ones_like(x), x + east, y + north, z - lowest[:, None]], 1)
        )
        moments = (terms[:, :3] * weights[:, None]) @ terms.swapaxes(1, 2)
        planes = np.linalg.solve(moments[..., :3] + np.diag([0, RIDGE, RIDGE]), moments[..., 3:])
        self._fitted[cells[is_enough]] = np.clip(lowest + planes[:, 0, 0], lowest, highest)
