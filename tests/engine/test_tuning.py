"""No launch shape is saved unless float64 vouches for it, and it is faster beyond the noise."""

import json
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate.engine import tuned, tuning
from propagate.engine.program import Program
from propagate.engine.reference import Reference
from propagate.job.planner import make_plan
from propagate.models.catalog import model_named
from propagate.workflows import tune
from propagate_kernels import sweep
from propagate_kernels.calls import Call, Graph, KernelCache
from propagate_kernels.cpu import compiler, launch
from propagate_kernels.device import LaunchShape
from propagate_kernels.evaluation import launch_on
from propagate_kernels.graph import F32, Expr, argument
from tests.support import SCENE, assert_same_bits, command, packed_scene, read, write

FAST, FAST_ON_GPU = LaunchShape(4, 4), LaunchShape(256, 8)
JOB = 'model="transmittance"\noutput="out/t.tif"\n[inputs]\nkappa="kappa.tif"\npath="path.tif"\n'


class Clock:
    """Only launches take time, and each shape as long as it is told to."""

    def __init__(self):
        self.now, self.costs, self.jitter, self._dice = (
            0.0,
            {FAST: 0.5, FAST_ON_GPU: 0.5},
            0,
            random.Random(0),
        )

    def __call__(self):
        return self.now

    def spend(self, shape, times):
        self.now += (
            1e-3 * times * self.costs.get(shape, 1) * (1 + self.jitter * self._dice.random())
        )


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    clock = Clock()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sweep._ElementwiseTrial, "repeat", lambda self, *args: clock.spend(*args))
    for name in ("tune_job", "tune_models"):
        monkeypatch.setattr(tune, name, partial(getattr(tune, name), clock=clock))
    return clock


@pytest.fixture
def job():
    packed_scene((70, 203))
    Path("job.toml").write_text(JOB)


@pytest.fixture
def shapes_emitted(monkeypatch):
    """Of the kernels with an exponential. Its `bug` may change their source."""

    class Emitted(list):
        bug = staticmethod(lambda source, shape: source)

    emitted, real = Emitted(), launch.emit

    def emit(program, accesses, ndim, *shape):
        source = real(program, accesses, ndim, *shape)
        if "llvm.fma" not in source:
            return source
        emitted.append(shape)
        return emitted.bug(source, shape)

    monkeypatch.setattr(launch, "emit", emit)
    monkeypatch.setattr(compiler, "_compiled", KernelCache())
    return emitted


def shape_of_a_run(emitted, monkeypatch):
    monkeypatch.setattr(compiler, "_compiled", KernelCache())
    tuned._saved_in.cache_clear()  # as in a new process
    emitted.clear()
    command(f"{SCENE} -o t.tif --overwrite")
    (shape,) = emitted
    return shape


def default():
    return compiler.host().lanes, 32 // compiler.host().lanes


def test_only_a_large_run_takes_the_time_to_unroll_and_both_give_one_result(
    job, shapes_emitted, monkeypatch, limit
):
    assert shape_of_a_run(shapes_emitted, monkeypatch) == (compiler.host().lanes, 1)
    small = read("t.tif")
    limit(unrolled=70 * 203)
    assert shape_of_a_run(shapes_emitted, monkeypatch) == default()
    assert_same_bits(read("t.tif"), small)


def test_a_winner_is_saved_and_later_runs_use_it_with_the_same_bits(
    job, shapes_emitted, monkeypatch
):
    command(f"{SCENE} -o untuned.tif")
    assert "nothing. `propagate tune`" in command("doctor")
    assert "4 lanes × 4 is 2.00 times as fast" in command("tune job.toml")
    assert not os.path.exists("out")
    packed_scene((70, 203))
    assert shape_of_a_run(shapes_emitted, monkeypatch) == FAST
    assert_same_bits(read("t.tif"), read("untuned.tif"))
    assert "4 lanes × 4, 2.00 times as fast" in command("doctor")


@settings(max_examples=60)
@given(st.sampled_from(launch.CANDIDATES), st.integers(1, 200), st.sampled_from([1, -1, 2]))
def test_every_cpu_shape_gives_the_defaults_bits_and_counts(shape, length, step):
    codes = np.random.default_rng(length).integers(0, 90, (3, length + 1), "u2")[:, 1:][:, ::step]
    value = Expr("exp", F32, (-argument(codes).to("i4").to(F32),))
    run = partial(launch_on, launch.CpuDevice(), Call.of(Graph([value], {"tiny": value < 1e-9})))
    ((found,), counts), ((usual,), usual_counts) = (
        run(codes.shape, lambda _: shape),
        run(codes.shape),
    )
    assert_same_bits(found, usual)
    assert counts == usual_counts


def without_single_stores(source):
    return "\n".join(line for line in source.split("\n") if "store <1 x" not in line)


BUGS = {
    "arithmetic": (lambda source: source.replace("fmul", "fadd"), "differ from float64"),
    "unwritten tail": (without_single_stores, "differ from float64"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_fast_but_wrong_candidate_is_refused(job, shapes_emitted, clock, bug):
    change, words = BUGS[bug]
    shapes_emitted.bug = lambda source, shape: change(source) if shape == FAST else source
    clock.costs[LaunchShape(32, 2)] = 0.8
    said = command("tune job.toml")
    assert "refused 4 lanes × 4: " in said
    assert words in said
    assert [entry.shape for entry in tuned.saved_shapes().values()] == [(32, 2)]


def test_a_candidate_within_the_tolerance_but_with_other_bits_is_refused(job, shapes_emitted):
    def last_bit_flipped(source, shape):
        lanes = f"<{shape[0]} x float>"
        if shape != FAST:
            return source
        ones = ", ".join(["float 0x3FF0000020000000"] * shape[0])
        start = source.index(f"  store {lanes} ")
        value = source[start:].split()[4].rstrip(",")
        nudged = f"  %nudged = fmul {lanes} {value}, <{ones}>\n"
        return source[:start] + nudged + source[start:].replace(value, "%nudged", 1)

    shapes_emitted.bug = last_bit_flipped
    assert "refused 4 lanes × 4: its bits or its counts are not" in command("tune job.toml")
    assert not tuned.saved_shapes()


@pytest.mark.parametrize("bug", BUGS)
def test_a_fault_that_all_candidates_share_saves_nothing_and_exits_3(
    job, shapes_emitted, monkeypatch, bug
):
    command("tune job.toml")
    assert tuned.saved_shapes()
    monkeypatch.setattr(compiler, "_compiled", KernelCache())
    shapes_emitted.bug = lambda source, shape: BUGS[bug][0](source)
    assert "the default is WRONG" in command("tune job.toml", 3)
    assert not tuned.saved_shapes()


def test_a_pixel_outside_the_windows_that_none_writes_is_noticed(job, monkeypatch):
    real = launch.CpuDevice.launch

    def skipping(self, program, args, outs, chooser=None):
        if outs[0].shape != (70, 203):
            return real(self, program, args, outs, chooser)
        before = outs[0][10, 7].copy()
        counts = real(self, program, args, outs, chooser)
        outs[0][10, 7] = before
        return counts

    monkeypatch.setattr(tuning, "WINDOW_PIXELS", 203)
    monkeypatch.setattr(launch.CpuDevice, "launch", skipping)
    assert "its bits" in command("tune job.toml", 3)


@pytest.mark.parametrize(("cost", "jitter"), [(0.98, 0), (0.9, 0.6), (1.2, 0)])
def test_a_gain_within_the_noise_saves_nothing(job, clock, cost, jitter):
    clock.costs[FAST], clock.jitter = cost, jitter
    assert "the default stays" in command("tune job.toml")
    assert not tuned.saved_shapes()


def test_the_oracle_is_computed_once_however_many_candidates(job, monkeypatch):
    calls, real = [], Reference.values
    monkeypatch.setattr(Reference, "values", lambda *args: calls.append(1) or real(*args))
    command("tune job.toml")
    assert len(calls) == 1


def test_the_oracles_memory_does_not_grow_with_the_operands():
    def peak(shape):
        operands = {"kappa": np.full(shape, 3, ">u2"), "path": np.ones(shape[::-1], "u1").T}
        plan = make_plan(model_named("transmittance"), operands, "cpu")
        (found,) = tuning._launches(Program(plan, [None]), plan.whole).values()
        result = propagate.transmittance(**operands)
        tracemalloc.start()
        try:
            assert tuning.Oracle(found)([result]) is None
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for small, large in (((512, 512), (4096, 4096)), ((2, 2**17), (2, 2**23))):
        assert peak(large) < 1.25 * peak(small) < 2**22


def test_with_no_finite_pixel_it_says_so_once_and_saves_nothing(job):
    write("kappa.tif", np.full((3000, 2100), np.nan, "f4"))
    write("path.tif", np.ones((3000, 2100), "u1"))
    assert command("tune job.toml").count("no finite pixel") == 1
    assert not tuned.saved_shapes()


def test_a_scene_that_is_empty_in_the_middle_is_tuned_elsewhere(job):
    kappa = np.full((3000, 2100), np.nan, "f4")
    kappa[:400] = 0.1
    write("kappa.tif", kappa)
    write("path.tif", np.ones(kappa.shape, "u1"))
    assert "no finite pixel" not in command("tune job.toml")
    assert tuned.saved_shapes()


@pytest.mark.parametrize(
    "options",
    [
        'dtype="uint8"',
        'reduce="mean"',
        'like="like.tif"\nresampling="bilinear"',
        'sigma_output="s.tif"\n[sigma]\npath=0.5',
    ],
)
def test_every_kernel_of_a_job_is_tuned_and_used(options, shapes_emitted, monkeypatch):
    packed_scene((2, 70, 90))
    write("like.tif", np.zeros((50, 60), "u1"), transform=Affine(13, 0, 500_007, 0, -13, 4_999_995))
    Path("job.toml").write_text(f"{JOB}[options]\n{options}")
    command("batch job.toml")
    untuned = read("out/t.tif")
    said = command("tune job.toml")
    assert "refused" not in said
    monkeypatch.setattr(compiler, "_compiled", KernelCache())
    shapes_emitted.clear()
    command("batch job.toml --overwrite")
    assert set(shapes_emitted) == {FAST}
    assert_same_bits(read("out/t.tif"), untuned)


def test_the_built_in_sweep_tunes_what_real_files_use(shapes_emitted, monkeypatch, limit):
    limit(tuned_raster=(16, 200))
    monkeypatch.setattr(launch, "CANDIDATES", (FAST, LaunchShape(*default())))
    said = command("tune")
    assert said.count("saved") == len(tuned.saved_shapes()) == len(tune._JOBS)
    packed_scene()
    assert shape_of_a_run(shapes_emitted, monkeypatch) == FAST


def test_a_sweep_stops_when_its_time_is_up_and_says_what_it_left(clock, limit):
    limit(tuned_raster=(16, 200))
    clock.costs[FAST] = 2000
    assert command("tune").count("for lack of time") >= 8


def rewritten(change):
    def rewrite(path, monkeypatch):
        path.write_text(change(path.read_text()))

    return rewrite


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, patch: path.unlink(),
        rewritten(lambda text: text[:40]),
        rewritten(lambda text: "[1]"),
        rewritten(lambda text: text.replace('"depth": 4', '"depth": 2')),
        lambda path, patch: patch.setattr(tuned, "__version__", "99"),
        lambda path, patch: patch.setattr(launch, "compiler_version", lambda: "another"),
        lambda path, patch: patch.setattr(compiler.Host, "name", "another"),
    ],
)
def test_a_missing_damaged_or_stale_cache_means_the_default(
    limit, job, shapes_emitted, monkeypatch, spoil
):
    command("tune job.toml")
    (path,) = Path(tuned.folder()).iterdir()
    spoil(path, monkeypatch)
    limit(unrolled=1)
    tuned.key_of.cache_clear()
    try:
        assert shape_of_a_run(shapes_emitted, monkeypatch) == default()
        command("doctor")
    finally:
        tuned.key_of.cache_clear()


def test_a_cache_that_cannot_be_written_is_said(job):
    Path("cache").write_text("a file, which even root cannot write into")
    assert "not kept, since" in command("tune job.toml")
    command(f"{SCENE} -o t.tif")


def test_many_writers_leave_whole_files():
    choice = launch._choice(("kernel", (), 3))

    def write_and_read(number):
        tuned.save(choice, "x" * (number % 50), launch.CANDIDATES[number % 5], 2)
        return json.loads(Path(tuned.folder(), f"{tuned.key_of(choice)}.json").read_text())

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(write_and_read, range(200)))) == 200
    assert len(os.listdir(tuned.folder())) == len(tuned.saved_shapes()) == 1


def test_on_a_gpu_the_winner_is_launched_with_the_cpus_bits(job, simulated):
    command(f"{SCENE} --backend cpu -o cpu.tif")
    said = command("tune job.toml --backend cuda")
    assert "cuda: 256 threads × 8 pixels is 2.00 times as fast" in said
    assert "refused" not in said
    command(f"{SCENE} --backend cuda -o t.tif")
    assert (simulated.launches[-2][0], simulated.launched_on[-2][1]) == ("propagate_words", 256)
    assert_same_bits(read("t.tif"), read("cpu.tif"))
    assert "on simulated device" in command("doctor")


def test_a_read_before_the_launch_has_ended_is_caught(job, cupy, simulated, monkeypatch):
    """The candidate goes to a stream that is not waited for, and would seem to take no time."""
    from propagate_kernels.cuda.streaming import CudaDevice

    real, astray, kept = CudaDevice.launch, cupy.cuda.Stream(non_blocking=True), []
    Path("job.toml").write_text(
        'model="calc"\nformula="a * 3"\noutput="t.tif"\n[inputs]\na="path.tif"\n'
    )

    def launch_astray(self, listing, args, outs, chooser=None):
        if chooser is None or chooser(None) != FAST_ON_GPU:
            return real(self, listing, args, outs, chooser)
        past_its_self_test = [cupy.empty_like(out) for out in outs]
        real(self, listing, args, past_its_self_test, chooser)
        kept.append((args, outs))
        with astray:
            return real(self, listing, args, outs, chooser)

    monkeypatch.setattr(CudaDevice, "launch", launch_astray)
    said = command("tune job.toml --backend cuda")
    astray.synchronize()
    assert "refused 256 threads × 8 pixels: " in said
    assert "1.53652219e+16" in said  # the junk
    assert not tuned.saved_shapes()


def test_a_wrong_cuda_emitter_exits_3(job, cupy, monkeypatch):
    from propagate_kernels.cuda import emitter, probe

    real = emitter._pixel_function
    monkeypatch.setattr(probe, "_trusted", KernelCache())
    monkeypatch.setattr(probe, "_probe", lambda *args: None)  # as if the CPU had the same fault
    monkeypatch.setattr(emitter, "_pixel_function", lambda one: real(one).replace("mul.", "add."))
    assert "differ from float64" in command("tune job.toml --backend cuda", 3)
    assert not tuned.saved_shapes()


def test_radius_max_is_tuned_on_a_gpu(simulated, clock, monkeypatch):
    from propagate_kernels.cuda.pool import PoolTrial

    real, clock.costs = PoolTrial.repeat, {LaunchShape(512, 1): 0.5}
    monkeypatch.setattr(
        PoolTrial, "repeat", lambda self, shape, n: real(self, shape, 1) or clock.spend(shape, n)
    )
    (finding,) = tune.tune_radius_max(tuning.Tuner(clock), 2, 3000, 300)
    assert (finding.verdict.status, finding.verdict.refused) == ("faster", {})
    problem = [[0, 0]], [[0, 1]] * 600, np.float32([[7]]), 2
    assert (propagate.radius_max(*problem, backend="cuda") == 7).all()
    assert simulated.launched_on[-1][1] == 512


def test_values_between_the_oracles_windows_are_found(job):
    kappa = np.full((1024, 1024), np.nan, "f4")
    kappa[100:103, 900] = 0.1
    write("kappa.tif", kappa)
    write("path.tif", np.ones(kappa.shape, "u1"))
    assert "saved" in command("tune job.toml")
    assert tuned.saved_shapes()


def test_a_sweep_that_is_cut_short_keeps_a_winner_that_it_did_not_reach(job, clock, monkeypatch):
    clock.costs = {launch.CANDIDATES[-1]: 0.5}
    command("tune job.toml")
    real = sweep._ElementwiseTrial.results
    monkeypatch.setattr(
        sweep._ElementwiseTrial, "results", lambda *args: clock.spend(None, 20_000) or real(*args)
    )
    assert "its earlier winner stays" in command("tune job.toml")
    assert [entry.shape for entry in tuned.saved_shapes().values()] == [launch.CANDIDATES[-1]]


def test_jobs_with_nothing_to_tune_say_why(job):
    Path("job.toml").write_text(JOB.replace('"kappa.tif"', "0.1").replace('"path.tif"', "2"))
    assert "no operand of this job has pixels" in command("tune job.toml", 1)
    Path("job.toml").write_text(f'{JOB}[options]\nbackend="reference"')
    assert "no kernel to tune" in command("tune job.toml", 1)
