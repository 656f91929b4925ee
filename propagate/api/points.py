"""The radius max-pool."""

from __future__ import annotations

import math
import numbers
from functools import partial
from typing import Any

import numpy as np

from propagate.engine import tuned
from propagate.engine.backends import decide
from propagate.engine.program import kernel_errors
from propagate.engine.stage import Effort
from propagate.engine.task import using_gpu
from propagate.errors import PropagateError, unknown, warn
from propagate.executors.threads import usable_cores
from propagate.numerics.arrays import is_lazy, on_its_gpu
from propagate_kernels.device import is_on_gpu
from propagate_kernels.evaluation import choose_device, falling_back, noting_fallbacks
from propagate_kernels.points.pool import Pooling, pool_on_cpu

_BACKENDS = ("auto", "cpu", "cuda")
_STEPS_PER_POINT = 25_000
"""As many steps of a formula take as long as sorting and searching do, at usual densities."""


def radius_max(
    points: Any,
    queries: Any,
    features: Any,
    radius: float,
    *,
    empty: float = 0.0,
    backend: str = "auto",
) -> Any:
    """For each query, each channel's maximum over the points with distance² ≤ radius².

    Distances are taken in float64. A feature that is NaN or masked is skipped, and +0 beats -0. A
    point or a query with a coordinate that is not finite has no neighbours. The result is float32
    if that holds every value of the features' type, and else float64. It is a CuPy array if any
    argument is.

    Parameters
    ----------
    points
        (B, P, D), with D 2 or 3. The batches B may be left out of all three arrays.
    queries
        (B, Q, D).
    features
        (B, P, C). The result is (B, Q, C).
    radius
        In the unit of the coordinates.
    empty
        For a channel with no value within the radius.
    backend
        auto, cpu or cuda, which give the same bits.
    """
    if backend not in _BACKENDS:
        raise unknown("backend", backend, _BACKENDS)
    radius, empty = _number("radius", radius), _number("empty", empty)
    if not radius >= 0:
        raise PropagateError(f"radius must be 0 or more, not {radius}.")
    on_gpu = next(filter(is_on_gpu, (points, queries, features)), None)
    points, queries = _real("points", points), _real("queries", queries)
    features = _real("features", features)
    _require_shapes(points.shape, queries.shape, features.shape)
    dtype = np.dtype("f4" if np.can_cast(features.dtype, "f4") else "f8")
    if math.isfinite(empty) and abs(empty) > float(np.finfo(dtype).max):
        raise PropagateError(f"{dtype} cannot hold empty={empty}.")
    shape = (*queries.shape[:-1], features.shape[-1])
    if points.ndim == 2:
        points, queries = points[None], queries[None]
    with on_its_gpu(features):
        rows = features.astype(dtype, copy=False).reshape(math.prod(points.shape[:2]), shape[-1])
    problem = Pooling(points, queries, rows, radius, empty)
    backend, _ = decide(backend, partial(_effort_of, problem), on_gpu is not None)

    def pooled_on(chosen: str) -> Any:
        if choose_device(chosen).name == "cuda" and math.prod(shape) and points.size:
            from propagate_kernels.cuda.pool import pool_on_gpu

            return pool_on_gpu(problem, on_gpu is not None, tuned.chooser())
        pooled = pool_on_cpu(problem, usable_cores())
        return pooled if on_gpu is None else np.asarray(pooled, like=on_gpu)

    with (
        kernel_errors(),
        using_gpu(None, problem[:3]),
        noting_fallbacks() as fallbacks,
    ):
        result = falling_back(backend, pooled_on).reshape(shape)
    warn(sorted(fallbacks))
    return result


def _effort_of(problem: Pooling) -> Effort:
    points, queries = (math.prod(array.shape[:2]) for array in problem[:2])
    size = sum(array.nbytes for array in problem[:3]) + 4 * math.prod(problem.shape)
    return Effort(_STEPS_PER_POINT * (points + queries), size)


def _number(name: str, value: Any) -> float:
    is_scalar_array = getattr(value, "shape", None) == () and value.dtype.kind in "iuf"
    if not (is_scalar_array or isinstance(value, numbers.Real)) or isinstance(value, bool):
        raise PropagateError(f"{name} must be one number, not {value!r:.60}.")
    return float(value)


def _real(name: str, given: Any) -> Any:
    if is_lazy(given):
        raise PropagateError(f"{name} is lazy, and radius_max takes arrays in memory. Compute it.")
    try:
        array = given if is_on_gpu(given) else np.asanyarray(given)
    except ValueError as error:
        raise PropagateError(f"{name} is no array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise PropagateError(f"{name} must be real numbers, not {array.dtype}.")
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(np.promote_types(array.dtype, "f4")), np.nan)
    return array if is_on_gpu(array) else np.asarray(array)


def _require_shapes(*shapes: tuple[int, ...]) -> None:
    points, queries, features = shapes
    if not (
        len(points) == len(queries) == len(features)
        and len(points) in (2, 3)
        and points[-1] == queries[-1]
        and points[-1] in (2, 3)
        and points[:-1] == features[:-1]
        and points[:-2] == queries[:-2]
    ):
        raise PropagateError(
            "points, queries and features must be (B, P, D), (B, Q, D) and (B, P, C), with D 2 or "
            f"3, and B in all or none. They are {points}, {queries} and {features}."
        )
