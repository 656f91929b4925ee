"""What crosses the bus, and how often the host waits or allocates, as the simulation counts it."""

import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import propagate
from tests.kernels.graphs import sample
from tests.ops.seasons import write_months
from tests.support import assert_same_bits, command, packed_scene, read, write

pytestmark = pytest.mark.filterwarnings("ignore::propagate.PropagateWarning")

SHAPE = 1024, 1024
PIXELS, CHUNKS = 2**20, 4
SMALL = 4096
"""Bytes: more than a chunk's counters, and less than a few of its rows."""


@pytest.fixture
def traffic(simulated):
    """Counts what happens within a block."""

    def totals():
        allocations = simulated.memory.allocations + simulated.pinned.allocations
        return Counter(simulated.copied, waits=simulated.waits, allocations=allocations)

    @contextmanager
    def counting():
        counted, before, first = SimpleNamespace(), totals(), len(simulated.launches)
        yield counted
        more = totals() - before
        counted.up, counted.down = more["pinned->device"], more["device->pinned"]
        counted.unpinned = more["pageable->device"] + more["device->pageable"]
        counted.waits, counted.allocations = more["waits"], more["allocations"]
        counted.launches = simulated.launches[first:]

    return counting


def saved_again(traffic, result, **options):
    """The traffic of a save that is like an earlier one."""
    options = {"num_threads": 1, "overwrite": True, **options}
    propagate.save(result, "t.tif", **options)
    with traffic() as counted:
        counted.report = propagate.save(result, "t.tif", **options)
    assert (counted.report.backend, counted.report.passed) == ("cuda", True)
    assert (counted.unpinned, counted.allocations) == (0, 0)
    return counted


def stack(steps=24, shape=(40, 50)):
    dates = np.datetime64("2020-01-01") + 5 * np.arange(steps)
    attrs = {"scale_factor": 0.01, "_FillValue": 7}
    return xr.DataArray(
        sample("i2", (steps, *shape)), {"time": dates}, ("time", "y", "x"), attrs=attrs
    )


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("uint8", 1)])
def test_codes_go_up_once_and_results_come_down_after_one_wait(traffic, limit, dtype, size):
    limit(chunk=PIXELS // CHUNKS)
    packed_scene(SHAPE)
    reports = {}
    for backend in ("cpu", "cuda"):
        height = propagate.calc("h - 1", h="path.tif", units="m", backend=backend)
        result = propagate.transmittance("kappa.tif", height)
        reports[backend] = propagate.save(result, f"{backend}.tif", dtype=dtype)
    counted = saved_again(traffic, result, dtype=dtype)
    assert (counted.up, counted.waits) == (3 * PIXELS, CHUNKS)
    assert 0 < counted.down - size * PIXELS < SMALL
    assert [name for name, _ in counted.launches] == CHUNKS * [
        "propagate_words",
        "propagate_extremes",
    ]
    on_cpu, on_gpu = ((r.valid, r.min, r.max, r.counts, r.warnings) for r in reports.values())
    assert on_cpu == on_gpu
    assert sum(reports["cpu"].counts.values()) > 0


def test_a_reader_decodes_into_pinned_memory_and_a_writer_encodes_from_it(cupy, monkeypatch):
    from propagate.formats.geotiff.writer import TileEncoder
    from propagate_kernels.cuda.pinned import is_pinned
    from propagate_kernels.cuda.streaming import CudaDevice

    seen, upload, encode = [], CudaDevice._upload, TileEncoder.__call__
    monkeypatch.setattr(
        CudaDevice, "_upload", lambda d, x, *rest: seen.append(is_pinned(x)) or upload(d, x, *rest)
    )
    monkeypatch.setattr(
        TileEncoder, "__call__", lambda e, x, at: seen.append(is_pinned(x)) or encode(e, x, at)
    )
    write("a.tif", sample("u1", (512, 512)).astype("u2"), compress="deflate", tiled=True)
    propagate.save(propagate.calc("a * 1", a="a.tif,nodata=none", backend="cpu"), "b.nc")
    seen.clear()
    propagate.save(
        propagate.calc("a + b", a="a.tif,nodata=none", b="b.nc", backend="cuda"), "t.tif"
    )
    assert seen == [True] * 3


def test_the_users_result_is_not_in_pinned_memory(cupy):
    assert propagate.calc("a + 1", a=np.ones(9), backend="cuda").base.flags.owndata


def test_an_operand_that_is_used_in_two_ways_goes_up_once(traffic):
    write("q.tif", sample("u1", (64, 64)).astype("u2"), nodata=7)
    counted = saved_again(traffic, propagate.calc("q + (q & 3)", q="q.tif", backend="cuda"))
    assert (counted.up, counted.waits) == (2 * 64 * 64, 1)


def test_a_dem_goes_up_once_for_its_nine_neighbours(traffic):
    write("dem.tif", sample("u1", (600, 600)).astype("f4"))
    slant = {"dem": "dem.tif,units=m,nodata=none", "angle": "30 deg", "azimuth": "80 deg"}
    counted = saved_again(traffic, propagate.transmittance(0.1, 5, **slant, backend="cuda"))
    assert counted.waits == 1
    assert 4 * 600**2 < counted.up < 1.2 * 4 * 600**2


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_resampled_operand_stays_on_the_device(traffic, is_computed):
    packed_scene((300, 300))
    source = propagate.open("path.tif")
    if is_computed:
        source = propagate.calc("h * 2", h=source, backend="cuda")
    finer = propagate.open(source, res=5, resampling="bilinear")
    counted = saved_again(traffic, propagate.calc("h + 1", h=finer, backend="cuda"))
    assert counted.waits == 1
    assert 0 <= counted.up - 300**2 < 3 * SMALL  # with the positions of its rows and columns
    assert 0 < counted.down - 4 * finer.size < SMALL


@pytest.mark.parametrize("threads", [1, 3])
def test_of_a_mean_only_one_map_comes_down(traffic, limit, threads):
    limit(reduced_block_on_gpu=8000)
    maps = stack()
    means = [
        propagate.reduce(propagate.transmittance(0.01, maps.chunk(time=1), backend=backend), "mean")
        for backend in ("cpu", "cuda")
    ]
    on_cpu = propagate.save(means[0], "cpu.tif")
    for _ in range(2):
        with traffic() as counted:
            report = propagate.save(means[1], "t.tif", num_threads=threads, overwrite=True)
    assert (counted.up, counted.unpinned, counted.waits) == (maps.nbytes, 0, 1)
    assert 0 < counted.down - 4 * 40 * 50 < SMALL
    assert (report.passed, report.counts) == (True, on_cpu.counts)
    assert sum(report.counts.values()) > 0
    assert_same_bits(read("t.tif"), read("cpu.tif"))


@pytest.mark.parametrize("statistic", ["mean", "sum", "min", "max", "count", "std", "p30"])
def test_statistics_have_the_cpus_bits(cupy, limit, statistic):
    limit(reduced_block_on_gpu=9000)
    maps = stack()[np.random.default_rng(0).permutation(24)]
    resident = maps.copy(data=cupy.asarray(maps.data))
    for options in ({"min_count": 22}, {"by": "month"}, {"over": "x"}, {"over": ("y", "x")}):
        result = propagate.reduce(resident, statistic, **options)
        assert_same_bits(result.data.get(), propagate.reduce(maps, statistic, **options).values)
    series = maps.values[:, 0, 0]
    total = propagate.reduce(cupy.asarray(series), statistic, over=0)
    assert total.get() == propagate.reduce(series, statistic, over=0)


@pytest.mark.parametrize("statistic", ["mean", "std", "integral"])
@pytest.mark.parametrize("over", ["time", "space", "time,space"])
def test_weighted_statistics_have_the_cpus_bits(cupy, statistic, over):
    write_months()
    line = f"calc t/2 t=t.nc --reduce {statistic} --over {over}"
    assert "passed" in command(f"{line} --backend cuda -o gpu.nc")
    command(f"{line} -o cpu.nc")
    assert_same_bits(propagate.open("gpu.nc").values, propagate.open("cpu.nc").values)


def test_dask_chunks_on_the_device_stay_there_through_a_model_and_a_reduction(cupy, traffic):
    maps = stack(6, (2000, 20))
    resident = maps.copy(data=da.from_array(cupy.asarray(maps.data), (2, -1, -1), asarray=False))
    mean = propagate.reduce(propagate.transmittance(0.01, resident), "mean")
    mean.compute()
    with traffic() as counted:
        result = mean.compute().data
    assert isinstance(result, cupy.ndarray)
    assert counted.up + counted.down + counted.unpinned < maps.nbytes / 10  # the verified rows
    expected = propagate.reduce(propagate.transmittance(0.01, maps), "mean")
    assert_same_bits(result.get(), expected.values)


def test_a_call_on_resident_data_is_one_launch_and_one_wait(cupy, traffic):
    path = cupy.asarray(sample("u1", 10_000))
    propagate.transmittance(0.1, path)
    with traffic() as counted:
        propagate.transmittance(0.1, path)
    assert (len(counted.launches), counted.waits, counted.up, counted.unpinned) == (1, 1, 0, 0)


def test_radius_max_bins_its_points_on_the_device(cupy, traffic):
    random = np.random.default_rng(0)
    arrays = [random.random(shape, "f4") for shape in ((50_000, 3), (50, 3), (50_000, 2))]
    resident = list(map(cupy.asarray, arrays))
    propagate.radius_max(*resident, 0.03)
    with traffic() as counted:
        result = propagate.radius_max(*resident, 0.03)
    assert counted.up + counted.down + counted.unpinned < arrays[0].nbytes / 40  # a sample
    assert_same_bits(result.get(), propagate.radius_max(*arrays, 0.03, backend="cpu"))


def test_two_chunks_are_in_flight_on_streams_of_their_own(simulated, limit, monkeypatch):
    from propagate_kernels.cuda.streaming import CudaDevice

    limit(chunk=2**18)
    values = np.arange(2**20, dtype="f4").reshape(SHAPE)
    propagate.calc("a + 1", a=values, backend="cuda")
    real, queued, both = CudaDevice.fetch, [], threading.Barrier(2, timeout=60)

    def fetch(self, array):
        fetched = real(self, array)
        both.wait()
        queued.append(sum(len(stream.queue) == 3 for stream in list(simulated.streams.values())))
        both.wait()
        return fetched

    monkeypatch.setattr(CudaDevice, "fetch", fetch)
    with da.core.config.set(num_workers=2):
        assert_same_bits(propagate.calc("a + 1", a=values, backend="cuda"), values + 1)
    assert queued == [2, 2, 2, 2]


@pytest.mark.parametrize("shape", [(2**20 + 3,), (3, 700, 900)])
def test_host_arrays_of_any_size_go_through_bounded_buffers(simulated, limit, shape):
    limit(chunk=2**16)
    values = np.arange(np.prod(shape), dtype=">f4").reshape(shape)[..., ::-1]
    before = simulated.pinned.size, simulated.memory.size
    lazy = propagate.calc("a + 1", a=da.from_array(values, -1), backend="cuda")
    assert_same_bits(lazy.compute(), (values + 1).astype("f4"))
    assert simulated.pinned.size - before[0] < values.nbytes
    assert simulated.memory.size - before[1] < values.nbytes


def test_the_pinned_pool_reuses_its_blocks_and_keeps_to_its_limit(simulated):
    from propagate_kernels.cuda.pinned import PinnedPool, is_pinned

    before, pool = simulated.pinned.size, PinnedPool(most_bytes=2**16, largest_block=2**15)
    first, second, third = (pool.empty((5000,), "f4") for _ in range(3))
    assert list(map(is_pinned, (first[1:].view("u1"), second, third))) == [True, True, False]
    view, address = first[::2], first.ctypes.data
    del first
    assert not is_pinned(pool.empty((5000,), "f4"))
    del view
    assert pool.empty((8000,), "i4").ctypes.data == address
    assert is_pinned(pool.empty((10,), "f4"))  # in the place of a free block of another size
    assert not is_pinned(pool.empty((2**15 + 1,), "u1"))
    assert simulated.pinned.size - before <= 2**16
