"""A job is traced once, and a chunk that gets another's arguments fails verification."""

import pickle
import threading

import dask
import dask.array
import numpy as np
import pytest
from affine import Affine

import propagate
from propagate.engine.arrays import task_for
from propagate.engine.program import Program
from propagate.engine.stored import Stored
from propagate.formats.gdal.reader import GdalSource
from propagate.job.planner import make_plan
from propagate.models.catalog import model_named
from propagate.ops.matching import Matched
from propagate.ops.mosaic.stage import Mosaic
from propagate.ops.regrid.stage import Regrid
from tests.support import (
    SCENE,
    assert_close,
    assert_same_bits,
    command,
    listing,
    packed_scene,
    write,
)

DATED = "calc a*b 'a=a_{date:%Y%m%d}.tif' 'b=b_{date:%Y%m%d}.tif,match=linear'"
JOBS = {
    "plain": SCENE,
    "masked": f"{SCENE} --mask '=path>3'",
    "bilinear": f"{SCENE} --like finer.tif --resampling bilinear",
    "terrain": f"{SCENE} --angle 30deg --azimuth 80deg --dem path.tif,units=m",
    "dated": DATED,
}


@pytest.fixture
def files():
    """A scene, and maps of several dates that each have a scale of their own."""
    random = np.random.default_rng(0)
    packed_scene((64, 96))
    write("finer.tif", np.zeros((64, 96), "u1"), transform=Affine(7, 0, 500_030, 0, -7, 4_999_970))
    for name, days in (("a", (2, 3, 5, 8)), ("b", (1, 9))):
        for day in days:
            codes = random.integers(1, 200, (32, 32), "u1")
            write(f"{name}_2020010{day}.tif", codes, edit={"scales": [0.1 * day]}, nodata=0)


@pytest.fixture
def traces(monkeypatch):
    """The programs that are traced. One that reads meanwhile fails the test."""
    traced, is_tracing, trace, read = [], threading.local(), Program._trace, GdalSource.read

    def tracing(self, *loaded):
        traced.append(self)
        is_tracing.now = True
        try:
            return trace(self, *loaded)
        finally:
            is_tracing.now = False

    def reading(*args):
        assert not getattr(is_tracing, "now", False)
        return read(*args)

    monkeypatch.setattr(Program, "_trace", tracing)
    monkeypatch.setattr(GdalSource, "read", reading)
    return traced


@pytest.mark.parametrize("job", JOBS)
def test_many_launches_share_one_trace_that_reads_nothing(files, traces, monkeypatch, job):
    launches, real = [], Program.compute
    monkeypatch.setattr(Program, "compute", lambda *args: launches.append(1) or real(*args))
    assert "passed" in command(f"{JOBS[job]} --chunks 16 -o o.tif")
    assert len(launches) >= 16
    assert len(traces) == 1


def test_a_reduction_traces_its_source_once(files, traces, limit):
    limit(reduced_block=1024)
    assert "passed" in command("calc a+1 'a=a_{date:%Y%m%d}.tif' --reduce mean -o o.tif")
    assert len(traces) == 2


def test_a_task_that_is_sent_again_is_not_traced_again(traces):
    plan = make_plan(model_named("transmittance"), {"kappa": 0.5, "path": np.ones(9)}, "cpu")
    sent = pickle.dumps(task_for(plan))
    for _ in range(3):
        _, [[values]] = pickle.loads(sent)(plan.whole, plan.user_arrays())
        assert_close(values, np.exp(-np.ones(9)))
    assert len(traces) == 1


def reuse(monkeypatch, kind, mix):
    """Let each launch get a `mix` of what the first one loaded, and of its own."""
    first, real = {}, kind.load

    def load(self, loader, placed, form):
        own = real(self, loader, placed, form)
        return mix(first.setdefault(placed.name, own), own)

    monkeypatch.setattr(kind, "load", load)


def with_first_scale(first, own):
    return own._replace(value=own.value._replace(rules=first.value.rules))


def with_first_positions(first, own):
    return own._replace(value=own.value._replace(taps=first.value.taps))


@pytest.mark.parametrize(
    ("job", "kind", "mix"),
    [
        pytest.param("plain", Stored, lambda first, own: first, id="window"),
        pytest.param("bilinear", Regrid, with_first_positions, id="positions"),
        pytest.param("dated", Mosaic, with_first_scale, id="scale"),
        pytest.param("dated", Matched, lambda first, own: first, id="date"),
    ],
)
def test_a_launch_with_another_ones_arguments_fails(files, monkeypatch, job, kind, mix):
    reuse(monkeypatch, kind, mix)
    assert "verification failed" in command(f"{JOBS[job]} --chunks 16 -o o.tif", 3)
    assert "o.tif" not in listing()


@pytest.fixture
def threads_used(monkeypatch, limit):
    limit(chunk=2**18)
    used, real, both = set(), Program.compute, threading.Barrier(2, timeout=60)
    monkeypatch.setattr("propagate.executors.threads.usable_cores", lambda: 2)

    def compute(*args):
        name = threading.current_thread().name
        if name.startswith("propagate") and name not in used:
            both.wait()  # or one thread might take all the parts
        used.add(name)
        return real(*args)

    monkeypatch.setattr(Program, "compute", compute)
    return used


def test_a_large_array_uses_all_cores_and_warns_once(threads_used):
    path = np.random.default_rng(0).uniform(-0.1, 3, (1100, 1000)).astype("f4")
    with pytest.warns(propagate.PropagateWarning) as warned:
        whole = propagate.transmittance(0.5, path)
    assert (len(threads_used), len(warned)) == (2, 1)
    with pytest.warns(propagate.PropagateWarning):
        assert_same_bits(whole[-100:], propagate.transmittance(0.5, path[-100:]))
    assert_close(whole, np.exp(-path.astype(float)))


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_a_large_array_within_a_dask_task_starts_no_thread(threads_used, scheduler):
    path = dask.array.ones((1100, 1000), dtype="f4", chunks=-1)
    result = path.map_blocks(lambda block: propagate.transmittance(0.5, block), meta=path._meta)
    assert_close(result.compute(scheduler=scheduler), np.full(path.shape, np.exp(-1)))
    assert [name.startswith("propagate") for name in threads_used] == [False]


def test_a_large_array_takes_no_more_threads_than_dask_would(threads_used):
    with dask.config.set(num_workers=1):
        propagate.transmittance(0.5, np.ones((1100, 1000), "f4"))
    assert list(threads_used) == ["MainThread"]
