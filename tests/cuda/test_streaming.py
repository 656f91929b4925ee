import json
import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import propagate
from propagate_kernels.cuda import availability
from tests.kernels.graphs import attenuation, sample
from tests.support import SCENE, assert_same_bits, command, listing, packed_scene, read

X, Y = sample("u2", (64, 100)), sample("u1", (64, 100), 1)


def test_threaded_dask_gives_the_cpus_bits(cupy):
    x, y = da.from_array(X, (7, 33)), da.from_array(Y, (7, 33))
    result = propagate.scaled_prod_exp(x, y, -1e-3, backend="cuda").compute(
        scheduler="threads", num_workers=4
    )
    assert_same_bits(result, propagate.scaled_prod_exp(X, Y, -1e-3, backend="cpu"))


def test_a_chunk_is_one_launch_and_crosses_the_bus_as_codes_through_pinned_memory(simulated):
    attenuation(X, Y, "cuda")
    simulated.launches.clear()
    simulated.copied.clear()
    attenuation(X, Y, "cuda")
    assert [name for name, _ in simulated.launches] == ["propagate_words"]
    assert simulated.copied == {"pinned->device": 3 * X.size, "device->pinned": 4 * X.size}


def test_a_misaligned_start_takes_the_plain_kernel(cupy, simulated):
    x = cupy.asarray(X).ravel()
    for start, expected in ((0, "propagate_words"), (1, "propagate_plain")):
        propagate.scaled_prod_exp(x[start:], 1, -1)
        assert simulated.launches[-1][0] == expected


def test_chunks_on_the_device_stay_there_and_can_be_verified_and_saved(cupy):
    path = xr.DataArray(da.from_array(cupy.asarray(Y), (32, 100), asarray=False), dims=("y", "x"))
    result = propagate.transmittance(0.01, path)
    assert isinstance(result.data.blocks[0, 0].compute(), cupy.ndarray)
    assert propagate.verify(result).passed
    report = propagate.save(result, "t.tif")
    assert (report.backend, report.passed) == ("cuda", True)
    assert_same_bits(read("t.tif").astype("f4"), propagate.transmittance(0.01, Y, backend="cpu"))


def test_a_finished_cupy_array_can_be_saved(cupy):
    result = propagate.transmittance(0.01, cupy.asarray(Y))
    assert propagate.verify(propagate.transmittance, kappa=0.01, path=cupy.asarray(Y)).passed
    assert propagate.save(result, "t.tif").verification.status == "unverified"
    assert_same_bits(read("t.tif").astype("f4"), result.get())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_cupy_gives_cupy_on_any_back_end(cupy, backend):
    assert isinstance(propagate.transmittance(0.01, cupy.asarray(Y), backend=backend), cupy.ndarray)


@pytest.mark.parametrize("options", ["--backend cuda", "--backend auto -t uint8 --chunks 50 -j 3"])
def test_the_command_writes_the_cpus_pixels(fast_gpu, options):
    packed_scene()
    command(f"{SCENE} {options} --verify full -o gpu.tif --report gpu.json")
    command(f"{SCENE} {options} --backend cpu -o cpu.tif")
    assert_same_bits(read("gpu.tif"), read("cpu.tif"))
    with open("gpu.json") as file:
        report = json.load(file)
    assert (report["backend"], report["verification"]["status"]) == ("cuda", "passed")


def test_running_out_of_memory_names_chunks_and_smaller_ones_fit(cupy):
    packed_scene((600, 600))
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 600_000)
    try:
        assert "--chunks" in command(f"{SCENE} --backend cuda -o t.tif", 1)
        assert listing() == ["kappa.tif", "path.tif"]
        assert "passed" in command(f"{SCENE} --backend cuda --chunks 128 -o t.tif")
    finally:
        pool.set_limit(size=0)


def test_doctor_tests_both_back_ends(cupy):
    lines = [line.split() for line in command("doctor").splitlines() if "self-test" in line]
    assert [line[:3] for line in lines] == [
        [name, "self-test", "passed"] for name in ("cpu", "cuda")
    ]


def _fail(*args):
    raise RuntimeError("as planted")


@pytest.mark.parametrize(
    ("breakage", "words"),
    [
        (
            lambda patch, cupy: patch.setitem(sys.modules, "cupy", None),
            "CuPy is not installed.*gpu",
        ),
        (
            lambda patch, cupy: patch.setattr(cupy.cuda.runtime, "getDeviceCount", _fail),
            "NVIDIA driver",
        ),
        (lambda patch, cupy: patch.setattr(cupy.cuda.nvrtc, "getVersion", _fail), "NVRTC.*gpu"),
    ],
    ids=["cupy", "driver", "nvrtc"],
)
def test_what_is_missing_is_named_and_auto_uses_the_cpu(
    cupy, fast_gpu, monkeypatch, breakage, words
):
    availability.forget()
    try:
        with monkeypatch.context() as patch:
            breakage(patch, cupy)
            with pytest.raises(propagate.PropagateError, match=words):
                propagate.transmittance(0.1, np.ones(3), backend="cuda")
            assert (
                propagate.verify(propagate.transmittance, kappa=0.1, path=np.ones(3)).backend
                == "cpu"
            )
    finally:
        availability.forget()
