"""The radius max-pool, against every pair of a point and a query."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from propagate import PropagateError, radius_max
from propagate_kernels.points.pool import Search


def brute_force(points, queries, features, radius, empty=0.0):
    with np.errstate(all="ignore"):
        steps = points[:, None].astype(float) - queries[:, :, None]
        is_near = sum(steps[..., k] ** 2 for k in range(points.shape[-1])) <= radius * radius
    is_near &= np.isfinite(points).all(-1)[:, None] & np.isfinite(queries).all(-1)[..., None]
    values = np.where(is_near[..., None], features[:, None], np.nan)
    best = np.fmax.reduce(values, axis=2, initial=np.nan)
    has_positive_zero = ((values == 0) & ~np.signbit(values)).any(axis=2)
    best = np.where(best == 0, np.where(has_positive_zero, 0.0, -0.0), best)
    return np.where(np.isnan(best), empty, best).astype(features.dtype)


def assert_identical(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@st.composite
def problems(draw):
    """On a lattice, so that many distances tie with the radius."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    batches, ndim = draw(st.integers(1, 3)), draw(st.sampled_from([2, 3]))
    count, asked, channels = (draw(st.integers(0, most)) for most in (90, 25, 19))
    step, origin = draw(st.sampled_from([(1.0, 0), (0.1, 0), (0.01, 5e6), (1e-30, 0), (1e15, 0)]))
    kind = draw(st.sampled_from(["f4", "f8"]))
    points, queries = (
        (random.integers(-6, 7, (batches, length, ndim)) * step + origin).astype(kind)
        for length in (count, asked)
    )
    for one in (points, queries):
        is_stray = random.random(one.shape) < draw(st.sampled_from([0, 0.05]))
        one[is_stray] = random.choice([np.nan, np.inf, 1e30, -3e12], is_stray.sum())
    values = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-44, *random.normal(-1, 1, 30)]
    features = random.choice(values, (batches, count, channels))
    radius = step * draw(st.sampled_from([0, 0.5, 1, 3, 5, 40, np.inf]))
    empty = draw(st.sampled_from([0.0, np.nan, -7.5]))
    return points, queries, features.astype(draw(st.sampled_from(["f4", "f8"]))), radius, empty


@settings(max_examples=400)
@given(problems())
def test_it_equals_brute_force(problem):
    *arrays, empty = problem
    assert_identical(radius_max(*arrays, empty=empty), brute_force(*problem))


@settings(max_examples=40)
@given(problem=problems())
def test_cuda_gives_the_same_bits(cupy, problem):
    *arrays, empty = problem
    assert_identical(radius_max(*arrays, empty=empty, backend="cuda"), brute_force(*problem))


def point_net():
    random = np.random.default_rng(0)
    points, features = random.random((4, 512, 3), "f4"), random.standard_normal((4, 512, 32), "f4")
    return points, points[:, :64], features, 0.2


def test_a_usual_layer_of_a_network_with_or_without_batches():
    points, queries, features, radius = problem = point_net()
    copies, expected = [np.copy(one) for one in problem], brute_force(*problem)
    assert_identical(radius_max(*problem), expected)
    assert_identical(radius_max(points[1], queries[1], features[1], radius), expected[1])
    turned = np.asfortranarray(points).astype(">f8"), queries[:, ::-1], features[..., ::-3]
    assert_identical(radius_max(*turned, radius), expected[:, ::-1, ::-3])
    assert all(map(np.array_equal, problem, copies))


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_cupy_gives_cupy(cupy, backend):
    *arrays, radius = point_net()
    found = radius_max(*map(cupy.asarray, arrays), radius, backend=backend)
    assert isinstance(found, cupy.ndarray)
    assert_identical(found.get(), brute_force(*arrays, radius))


def test_a_wrong_cuda_kernel_is_not_trusted(cupy, monkeypatch):
    from propagate_kernels.cuda import pool

    pool._trusted.cache_clear()
    monkeypatch.setattr(pool, "BODY", pool.BODY.replace("<= limit", "< limit"))
    with pytest.raises(PropagateError, match="disagrees with the CPU"):
        radius_max(*point_net(), backend="cuda")


def test_many_queries_on_several_threads():
    random = np.random.default_rng(1)
    points, queries, features = (random.random((1, n, 2)) for n in (60, 30_000, 60))
    assert_identical(
        radius_max(points, queries, features, 0.1), brute_force(points, queries, features, 0.1)
    )


def test_clusters_far_apart_have_few_candidates_beyond_their_neighbours():
    random = np.random.default_rng(2)
    centres = random.uniform(-1e5, 1e5, (40, 1, 3))
    points = (centres + random.uniform(0, 10, (40, 1000, 3))).reshape(1, -1, 3)
    points[0, 0] = 1e300
    runs = Search.of(points, points[:, ::10], 1.0).queries_in(slice(None)).runs
    assert np.diff(runs).sum(axis=(1, 2)).mean() < 30  # of 27 cells with a point each


def test_integers_keep_their_digits_and_masked_values_are_skipped():
    points = [[0, 0], [1, 0], [9, 9]]
    found = radius_max(points, [[0, 0]], [[2**40 + 1], [3], [2**50]], 1)
    assert (found.dtype, found.item()) == (np.float64, 2**40 + 1)
    assert radius_max(points, [[0, 0]], np.ma.masked_equal([[9], [-3], [1]], 9), 1).item() == -3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"radius": -1}, "0 or more"),
        ({"radius": np.nan}, "0 or more"),
        ({"radius": [1, 2]}, "one number"),
        ({"queries": np.ones((1, 3))}, r"They are \(4, 2\), \(1, 3\)"),
        ({"features": np.ones((3, 1))}, "must be"),
        ({"features": np.ones((4, 1), complex)}, "real numbers"),
        ({"empty": 1e300}, "cannot hold"),
        ({"backend": "gpu"}, "unknown backend"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    good = {
        "points": np.ones((4, 2)),
        "queries": np.ones((1, 2)),
        "features": np.ones((4, 1), "f4"),
    }
    with pytest.raises(PropagateError, match=cause):
        radius_max(**good | {"radius": 1} | change)
