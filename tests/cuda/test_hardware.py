"""What a real card would bring out: threads, several GPUs, failures, and large arrays."""

import ctypes
import mmap
import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError, PropagateWarning
from propagate_kernels.calls import KernelCache
from propagate_kernels.cuda import availability
from propagate_pipelines import run_batch
from tests.kernels.graphs import sample
from tests.support import SCENE, assert_same_bits, command, listing, packed_scene, read

pytestmark = pytest.mark.usefixtures("fast_gpu")

X, Y = sample("u2", (64, 100)), sample("u1", (64, 100), 1)


def lazily(array):
    return da.from_array(array, (32, 50), asarray=False, name=False)


@pytest.mark.parametrize("wrap", [lambda x: x, lazily, xr.DataArray])
def test_what_is_pending_on_the_callers_stream_is_saved(cupy, wrap):
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.zeros((64, 100), "f4")
        cupy.cuda.get_current_stream().synchronize()
        values += 5
        propagate.save(wrap(values), "t.tif")
    assert (read("t.tif") == 5).all()


def test_what_is_pending_is_verified_and_computed_lazily(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.zeros((64, 100), "f4")
        cupy.cuda.get_current_stream().synchronize()
        values += 5
        assert propagate.verify(propagate.transmittance, kappa=0.1, path=values).max < 0.4
        values += 1
        result = propagate.calc("a + b", a=values, b=da.ones((64, 100), chunks=32))
        blocks = result.compute(scheduler="threads")
        cupy.cuda.runtime.deviceSynchronize()  # Dask joins the blocks on a stream of its own
        assert (blocks.get() == 7).all()


def test_a_graph_that_leaves_the_gpu_waits_for_the_default_stream(cupy):
    values = cupy.zeros((64, 100), "f4")
    cupy.cuda.get_current_stream().synchronize()
    values += 5
    on_host = lazily(values).map_blocks(cupy.asnumpy, meta=np.empty((0, 0), "f4"))
    total = propagate.reduce(propagate.calc("a + 1", a=on_host, backend="cuda"), "sum", over=0)
    assert (total.compute() == 6 * 64).all()


def test_a_run_goes_on_without_pinned_memory(cupy, monkeypatch):
    from propagate_kernels.cuda.pinned import PinnedPool

    xr.DataArray(sample("u2", (512, 512)), dims=("y", "x")).to_netcdf("a.nc")
    expected = propagate.calc("a + 1", a="a.nc,nodata=none", backend="cuda").values
    monkeypatch.setattr("propagate_kernels.cuda.pinned.POOL", PinnedPool())
    monkeypatch.setattr(cupy.cuda, "PinnedMemory", failing(cupy, "runtime", 2))
    result = propagate.calc("a + 1", a="a.nc,nodata=none", backend="cuda")
    assert_same_bits(result.compute(scheduler="synchronous").values, expected)


@pytest.fixture
def second_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    cupy.cuda.Device(1).use()
    yield
    cupy.cuda.Device(0).use()


JOB = 'model="calc"\nformula="a*2"\noutput="t.tif"\n[inputs]\na="path.tif"\n'
WAYS = {
    "save": lambda result: propagate.save(result, "t.tif", chunks=32).passed,
    "verify": lambda result: propagate.verify(result).passed,
    "compute": lambda result: result.compute().size,
    "reduce": lambda result: propagate.save(
        propagate.reduce(result.expand_dims(band=2).chunk(), "sum"), "t.tif"
    ),
    "batch": lambda result: Path("job.toml").write_text(JOB) and run_batch("job.toml").passed,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_callers_gpu_is_used_by_every_thread(simulated, second_gpu, way):
    packed_scene()
    simulated.launched_on.clear()
    assert WAYS[way](propagate.transmittance("kappa.tif", "path.tif"))
    assert {gpu for gpu, _ in simulated.launched_on} == {1}


def test_a_lazy_reduction_stays_on_its_gpu(cupy, second_gpu):
    total = propagate.reduce(lazily(cupy.asarray(Y)), "sum", over=0).persist()
    assert {block.device.id for block in total.dask.values()} == {1}


def test_arrays_are_computed_where_they_are(cupy, second_gpu):
    there = cupy.asarray(Y)
    cupy.cuda.Device(0).use()
    expected = propagate.transmittance(0.01, Y, backend="cpu")
    result = propagate.transmittance(0.01, there)
    assert (result.device.id, cupy.cuda.Device().id) == (1, 0)
    with result.device:
        assert_same_bits(result.get(), expected)
    assert propagate.verify(propagate.transmittance, kappa=0.01, path=there).passed
    with pytest.raises(PropagateError, match="on the GPUs 0 and 1"):
        propagate.transmittance(cupy.asarray(X), there)


def test_a_lazy_result_waits_for_an_operand_on_another_gpu(cupy, second_gpu):
    values, counts = cupy.zeros((20, 31), "f4"), cupy.ones((5, 2), "i4")
    cupy.cuda.get_current_stream().synchronize()
    values += 5
    cupy.cuda.Device(0).use()
    assert propagate.save(propagate.calc("a + b", a=values, b=da.ones((20, 31))), "t.tif").passed
    assert (read("t.tif") == 6).all()
    propagate.save(propagate.open(xr.DataArray(values))[[3, 1, 2]], "u.tif")
    assert (read("u.tif") == 5).all()
    assert propagate.transmittance(0.1, xr.DataArray(values)).data.device.id == 1
    assert propagate.radius_max(np.eye(5, 2), np.eye(5, 2), counts, 1).device.id == 1


def test_making_a_lazy_result_does_not_start_cuda(cupy, afresh, monkeypatch):
    class NotStarted:
        def cuCtxGetCurrent(self, context):
            return 3  # CUDA_ERROR_NOT_INITIALIZED

    monkeypatch.setattr(availability, "_driver", NotStarted)
    for name in ("getDevice", "getDeviceCount"):
        monkeypatch.setattr(cupy.cuda.runtime, name, lambda: pytest.fail("it was started"))
    propagate.transmittance(0.1, da.ones((4, 4)), backend="cuda")


@pytest.mark.parametrize("is_for_good", [False, True])
def test_a_gpu_is_given_up_only_if_its_error_lasts(cupy, afresh, monkeypatch, is_for_good):
    with monkeypatch.context() as patch:
        patch.setattr(FAILURES["launch"][0], failing(cupy, "runtime", 2))
        if is_for_good:
            patch.setattr(cupy.cuda.runtime, "deviceSynchronize", failing(cupy, "runtime", 719))
        assert propagate.verify(propagate.transmittance, kappa=0.01, path=Y).backend == "cpu"
    later = propagate.verify(propagate.transmittance, kappa=0.01, path=Y)
    assert later.backend == ("cpu" if is_for_good else "cuda")


@pytest.fixture
def afresh(cupy):
    availability.forget()
    yield
    availability.forget()


def failing(cupy, kind, status):
    """Statuses: 2 no memory, 46 busy, 100 no device, 719 launch failure, 803 driver mismatch."""

    def fail(*args, **options):
        raise getattr(getattr(cupy.cuda, kind), f"CUDA{kind.title()}Error")(status)

    return fail


FAILURES = {
    "busy": ("cupy.cuda.runtime.malloc", "runtime", 46, "busy"),
    "old driver": ("cupy.cuda.runtime.getDeviceCount", "runtime", 803, "no working NVIDIA driver"),
    "launch": (
        "propagate_kernels.cuda.kernels.CudaKernel.__call__",
        "runtime",
        719,
        "LaunchFailure",
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_auto_goes_to_the_cpu_with_a_warning_and_cuda_is_an_error(
    cupy, afresh, monkeypatch, failure
):
    target, kind, status, words = FAILURES[failure]
    packed_scene()
    command(f"{SCENE} --backend cpu -o cpu.tif")
    monkeypatch.setattr(target, failing(cupy, kind, status))
    assert words in command(f"{SCENE} --backend cuda -o t.tif", 1)
    said = command(f"{SCENE} --chunks 32 -o t.tif")
    assert said.count("the CPU was used in place of the GPU") == 1
    assert words in said
    assert_same_bits(read("t.tif"), read("cpu.tif"))
    with pytest.warns(PropagateWarning, match=words):
        assert isinstance(propagate.transmittance(0.01, Y), np.ndarray)
    if failure == "launch":
        monkeypatch.setattr("propagate_kernels.cuda.pool._Binned.pool", failing(cupy, kind, status))
    with pytest.warns(PropagateWarning, match=words):
        assert propagate.radius_max([[0, 0]], [[0, 1]], [[7.0]], 2) == 7


def test_a_machine_with_no_gpu_gets_no_warning(cupy, afresh, monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", failing(cupy, "runtime", 100))
    assert not propagate.verify(propagate.transmittance, kappa=0.01, path=Y).warnings


def test_a_full_gpu_is_passed_over_and_used_again_once_it_has_room(cupy, afresh):
    pool, large = cupy.get_default_memory_pool(), np.ones((600, 600), "f4")
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 100_000)
    try:
        with pytest.warns(PropagateWarning, match="ran out of memory"):
            propagate.transmittance(0.01, large)
    finally:
        pool.set_limit(size=0)
    assert propagate.verify(propagate.transmittance, kappa=0.01, path=Y).backend == "cuda"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_after_cuda_has_started_uses_the_cpu(cupy):
    expected = propagate.transmittance(0.01, Y, backend="cuda")
    propagate.transmittance(0.01, Y, backend="cpu")
    if (child := os.fork()) == 0:
        try:
            with pytest.warns(PropagateWarning, match="forked after CUDA"):
                assert_same_bits(propagate.transmittance(0.01, Y), expected)
            with pytest.raises(PropagateError, match="spawn"):
                propagate.transmittance(0.01, Y, backend="cuda")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_kernel_that_disagrees_stops_the_run_under_auto_too(cupy, monkeypatch):
    from propagate_kernels.cuda import kernels, probe

    real = kernels.emit_words
    monkeypatch.setattr(probe, "_trusted", KernelCache())
    monkeypatch.setattr(
        kernels,
        "emit_words",
        lambda *args: (one := real(*args))._replace(preamble=one.preamble.replace("mul.", "add.")),
    )
    packed_scene()
    assert "disagrees with the CPU" in command(f"{SCENE} -o t.tif", 1)
    assert listing() == ["kappa.tif", "path.tif"]


@pytest.fixture
def huge(cupy, simulated):
    """4 GiB, of which only the pages that are touched exist."""
    memory = mmap.mmap(-1, 2**32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 2**32, memory, 0), 0)
    shape = 2**10, 2**20
    return cupy.ndarray(shape, "f4", pointer), np.frombuffer(memory, "f4").reshape(shape)


@pytest.mark.parametrize(
    "part", [np.s_[900, :999], np.s_[:, 7], np.s_[::-3, 5:50], np.s_[1000:, :40], np.s_[::500, :9]]
)
def test_a_view_of_over_2_gib_runs_only_code_that_was_probed(cupy, huge, monkeypatch, part):
    from propagate_kernels.cuda import kernels

    on_gpu, on_host = huge
    on_host[part] = np.random.default_rng(0).random(on_host[part].shape) - 0.1
    seen, real = [], kernels.CudaKernel.__call__

    def watched(self, launch, counts):
        seen.extend(x._index_32_bits for x in launch.operands if isinstance(x, cupy.ndarray))
        return real(self, launch, counts)

    monkeypatch.setattr(kernels.CudaKernel, "__call__", watched)
    assert not on_gpu[part]._index_32_bits
    with pytest.warns(PropagateWarning) as warned:
        found, expected = (
            propagate.transmittance(0.5, one[part], backend=backend)
            for one, backend in ((on_gpu, "cuda"), (on_host, "cpu"))
        )
    assert_same_bits(found.get(), expected)
    assert str(warned[0].message) == str(warned[1].message)
    assert_same_bits(
        propagate.reduce(on_gpu[part], "std", over=0).get(),
        propagate.reduce(on_host[part].copy(), "std", over=0),
    )
    assert set(seen) == {True}


def test_pieces_cover_a_launch_and_add_up_its_counts(cupy, monkeypatch):
    path = np.random.default_rng(0).integers(-9, 99, (7, 13, 301), "i2")
    operands = {"kappa": np.linspace(0, 1, 13)[:, None], "path": cupy.asarray(path)}
    whole = propagate.verify(propagate.transmittance, **operands)
    monkeypatch.setattr("propagate_kernels.cuda.kernels.MOST_BYTES", 5000)
    for kappa in (operands["kappa"], 0.1):
        cut = propagate.verify(propagate.transmittance, **operands | {"kappa": kappa})
        assert (cut.passed, cut.counts) == (True, whole.counts)


def test_radius_max_probes_the_code_for_huge_arrays(cupy, huge, monkeypatch):
    from propagate_kernels.cuda import pool

    on_gpu, on_host = huge
    dice, probed, real = np.random.default_rng(0), [], pool._trusted
    on_host[900, :400] = dice.random(400)
    points, queries = dice.random((2, 100, 2))
    monkeypatch.setattr(pool, "_trusted", lambda *args: probed.append(args[-1]) or real(*args))
    found = propagate.radius_max(points, queries, on_gpu[900, :400].reshape(100, 4), 0.2)
    expected = propagate.radius_max(
        points, queries, on_host[900, :400].reshape(100, 4), 0.2, backend="cpu"
    )
    assert_same_bits(found.get(), expected)
    assert probed == [True]
