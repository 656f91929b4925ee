"""One set of coefficients for all the values. Each turn of the solver is a pass over them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from propagate.engine.folds import Portion
from propagate.engine.program import loader_on_cpu
from propagate.engine.reference import Reference
from propagate.engine.stage import Loader
from propagate.executors.threads import in_order
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.ops.fit import clusters, exact
from propagate.ops.fit.stage import Fitted
from propagate.ops.scattered import within_memory
from propagate.raster.indexing import Region, Shape, as_positions, grow, windows
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.device import Device
from propagate_kernels.fitting.search import fit_once, sums_of_lanes
from propagate_kernels.fitting.step import Rules
from propagate_kernels.fitting.sums import Sums, pairs

_READ_AT_ONCE = 2**21


class _Once:
    """What has been worked out in this process, for all the quantities of one fit."""

    def __init__(self) -> None:
        self._made, self._lock = dict[object, Any](), threading.Lock()

    def get(self, key: object, make: Callable[[], Array]) -> Array:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
        return np.array(self._made[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Once, ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedOverall(Fitted):
    """Its quantities end with the covariance. `over` has the dimensions within one cluster."""

    clusters: tuple[Array, ...] = ()
    """For each entry of each other dimension, a number. Their sum is that of a value's cluster."""
    once: _Once = field(default_factory=_Once)

    @property
    def rules(self) -> Rules:
        return Rules(self.bounds, self.first_start, self.loss, 1, tolerance=0.001, most_turns=2000)

    def portions(self, picks: Region, values: int) -> list[Portion]:
        return [Portion((), ())]

    @cached_property
    def _depth(self) -> int:
        return self.series.length * len(self.series.data)

    @cached_property
    def _blocks(self) -> list[Region]:
        """What is read at a time. Only the files decide that, so the sums have one order."""
        shape, tile = (
            [x[k] for k in self.series.kept] for x in (self.series.shape, self.source.tile_shape)
        )
        unit = within_memory(list(map(min, tile, shape)), self._depth)
        parts = windows(tuple(shape), grow(unit, tuple(shape), (), _READ_AT_ONCE // self._depth))
        return [tuple(range(span.start, span.stop) for span in window) for window in parts]

    def _by_cluster(self, pixels: Region, rows: Array) -> Array:
        """Sums along the last axis, which has these pixels. With no clusters, all are in one."""
        if not self.clusters:
            return np.asarray(rows.sum(-1, keepdims=True))
        numbers = (x[as_positions(at)] for x, at in zip(self.clusters, pixels, strict=True))
        of_pixels, count = np.ravel(sum(np.ix_(*numbers))), 1 + sum(x.max() for x in self.clusters)
        return np.array([np.bincount(of_pixels, row, count) for row in rows])

    def solved(self, loader: Loader, device: Device, pixels: Region) -> Array:
        solution = self.once.get("solved", partial(self._solved, loader, device))
        quantities, cases = np.split(solution, self.frame.shape)
        loader.tally(
            {(self.key, x): 1 for x, k in zip(clusters.WARNINGS, cases, strict=False) if k}
        )
        return quantities

    @property
    def case_warnings(self) -> Mapping[str, str]:
        return {**super().case_warnings, **clusters.WARNINGS}

    def count_inputs(self, loader: Loader) -> None:
        for block in self._blocks:
            for _, data in self._batches(loader, block, counts=True):
                self.count_left_out(loader, data)

    def _batches(
        self, loader: Loader, block: Region, counts: bool = False
    ) -> Iterator[tuple[Region, list[Array]]]:
        side = loader.with_parts_read(self.series.parts(block), counts)
        return ((x, self.series.decoded(side, x)) for _, x in self.series.batches(block, 4))

    def _solved(self, loader: Loader, device: Device) -> Array:
        is_small = math.prod(self.series.shape) * len(self.series.data) <= LIMITS.get().fit_values
        kept = {block: list(self._batches(loader, block)) for block in self._blocks if is_small}

        def sums_at(at: Array, is_last: bool = False) -> Array:
            def of_block(block: Region) -> Array:
                total = np.zeros(())
                for pixels, data in kept.get(block) or self._batches(loader, block):
                    rows = sums_of_lanes(device, self.problem, list(at), data)
                    total = total + (self._by_cluster(pixels, rows) if is_last else rows.sum(-1))
                return total

            threads = min(loader.threads, len(self._blocks))
            return sum(in_order(of_block, self._blocks, threads), np.zeros(()))

        solution, m = fit_once(self.problem, sums_at), len(self.coefficients)
        if np.isnan(solution[0]):
            return np.append(solution, np.full(m * m, np.nan))
        sums = Sums.of(list(sums_at(solution[:m], is_last=True)), m)
        curvature = np.empty((len(sums.values), m, m))
        for (j, k), entries in zip(pairs(m), sums.curvature, strict=True):
            curvature[:, j, k] = curvature[:, k, j] = entries
        gradient = np.transpose(sums.gradient)
        matrix, cases = clusters.covariance(
            exact.Equations(sums.values, sums.squares, sums.size, gradient, curvature)
        )
        solution[m : 2 * m] = np.sqrt(matrix.diagonal())
        return np.concatenate([solution, matrix.ravel(), cases])

    def judged(self, reference: Reference, pixels: Region, claimed: Array) -> Array:
        return self.once.get(claimed.tobytes(), partial(self._judged, reference, claimed))

    def _judged(self, reference: Reference, claimed: Array) -> Array:
        m, total = len(self.coefficients), np.zeros(())
        usual, claimed_matrix = claimed[: -m * m, None], claimed[-m * m :].reshape(m, m)
        at, start = self.where_judged(usual), self.first_start
        for block in self._blocks:
            side = Reference(self.program.read_parts(self.series.parts(block)))
            for _, pixels in self.series.batches(block):
                data = self.series.exact(side, pixels)
                of_lanes = exact.equations(self.function, self.loss, data, at, start)
                rows = np.hstack([x.reshape(len(x), -1) for x in of_lanes]).T
                total = total + self._by_cluster(pixels, rows)
        (values, squares, size), gradient, curvature = np.split(total, [3, 3 + m])
        by_cluster = exact.Equations(
            values, squares, size, gradient.T, curvature.T.reshape(-1, m, m)
        )
        sums = exact.Equations(*(x.sum(0, keepdims=True) for x in by_cluster))
        matrix = clusters.covariance(by_cluster)[0] if np.isfinite(usual[0]) else claimed_matrix
        judged = exact.judged(usual, sums, self.bounds, 1, self.rounding, lambda _: matrix[None])
        sizes = np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        has_only_rounding = sums.squares <= 1e4 * self.rounding**2 * sums.size
        is_alike = has_only_rounding | (abs(matrix - claimed_matrix) <= 0.02 * sizes)
        return np.append(judged, np.where(is_alike, claimed_matrix, matrix))

    def sample(self, most: int) -> tuple[Array, Array]:
        """About so many observed values, evenly spread, and the fitted model's."""
        shape = [self.series.shape[dim] for dim in self.series.kept]
        step = math.ceil((math.prod(self.series.shape) / most) ** (1 / len(shape)))
        loader, device = loader_on_cpu(self.program, ()), CpuDevice()
        with np.errstate(all="ignore"):
            data = self.series.decoded(loader, tuple(range(0, size, step) for size in shape))
            data = [array.astype(float) for array in data]
            at = self.solved(loader, device, ())[: len(self.coefficients)]
            pair = self.function.observed(data), self.function.modelled(data, list(at))
        observed, modelled = (x.ravel()[:: x.size // most + 1] for x in np.broadcast_arrays(*pair))
        return observed, modelled

    @property
    def tile_shape(self) -> Shape:
        return self.frame.shape

    @property
    def values_per_pixel(self) -> int:
        return 1
