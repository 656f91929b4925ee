"""Clusters that grow, wait and freeze; and the user's own Dask graphs and schedulers."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import dask
import dask.array
import distributed
import numpy as np
import pytest
import rasterio
import xarray as xr

import propagate
from propagate import PropagateError
from propagate.executors.scheduler import TIMEOUT_VARIABLE
from propagate.formats.gdal.reader import GdalSource
from propagate.storage.settings import current_settings
from propagate_pipelines import run_batch
from tests.pipelines.cluster import Cluster
from tests.pipelines.test_cluster import SHAPE, after_first_tiles, scenes
from tests.storage.servers import SECRET, S3Server
from tests.support import SCENE, assert_close, command, packed_scene, read, wait_for, write

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uses signals"),
    pytest.mark.xdist_group("elastic"),
]

CALLS = []
RELEASED = threading.Event()
EMPTY = np.empty((0, 0))


def in_this_process(workers, **options):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        **options,
    )


@pytest.fixture
def client():
    with (
        in_this_process(2, resources={"licence": 1}) as cluster,
        distributed.Client(cluster) as one,
    ):
        yield one


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()


def counted(block):
    CALLS.append(threading.get_ident())
    return block


def large_ramp():
    """Of 32 chunks, each of which notes when it is made."""
    rows = dask.array.arange(1, 2049, chunks=512, dtype="f4")[:, None]
    lazy = (rows * dask.array.ones((1, 4096), chunks=512, dtype="f4")).map_blocks(
        counted, meta=EMPTY.astype("f4")
    )
    return np.arange(1, 2049)[:, None] * np.ones(4096), lazy


def in_one_go(graph, keys, **options):
    CALLS.append("scheduler")
    return dask.get(graph, keys)


@pytest.mark.parametrize("chosen", ["client", "threads", "synchronous", in_one_go])
def test_what_the_operands_share_is_computed_once(request, chosen, limit):
    limit(scheduler_round=10)
    values, x = large_ramp()
    with dask.config.set(
        scheduler=request.getfixturevalue(chosen) if chosen == "client" else chosen
    ):
        propagate.save(propagate.calc("a + b", a=x / x.max(), b=2 * x), "t.tif", chunks=512)
    assert_close(read("t.tif"), values / 2048 + 2 * values)
    threads = [one for one in CALLS if one != "scheduler"]
    assert len(threads) == 32
    assert CALLS.count("scheduler") == (4 if chosen is in_one_go else 0)
    assert (set(threads) == {threading.get_ident()}) == (chosen in ("synchronous", in_one_go))


@pytest.mark.parametrize("has_client", [False, True])
def test_under_a_reduction_a_maximum_is_not_made_again_for_each_chunk(request, has_client):
    if has_client:
        request.getfixturevalue("client")
    values, x = large_ramp()
    stack = xr.DataArray((x / x.max()).reshape(4, 512, 4096), dims=("band", "y", "x"))
    propagate.save(propagate.reduce(propagate.calc("a", a=stack), "sum"), "t.tif", chunks=512)
    assert_close(read("t.tif"), (values / 2048).reshape(4, 512, 4096).sum(0))
    assert len(CALLS) == 64


def process_id(block):
    return np.full_like(block, os.getpid() % 2**20)


def test_the_scheduler_of_processes_is_used():
    lazy = dask.array.ones((4, 5)).map_blocks(process_id, meta=EMPTY)
    with dask.config.set(scheduler="processes", num_workers=1):
        assert propagate.save(propagate.calc("a", a=lazy), "t.tif").passed
    assert read("t.tif")[0, 0] != os.getpid() % 2**20


def test_with_the_synchronous_scheduler_files_are_read_on_the_callers_thread(monkeypatch):
    packed_scene(SHAPE)
    real = GdalSource.read
    monkeypatch.setattr(GdalSource, "read", lambda *args: real(*counted(args)))
    with dask.config.set(scheduler="synchronous"):
        propagate.save(propagate.transmittance("kappa.tif", "path.tif"), "t.tif")
    assert set(CALLS) == {threading.get_ident()}


def test_persisted_shuffled_and_annotated_operands_on_a_cluster(client):
    values, x = large_ramp()
    held = (x + 0).persist()
    shuffled = x.rechunk((2048, 256), method="p2p")
    with dask.annotate(resources={"licence": 1}):
        licensed = x.map_blocks(with_licence, meta=EMPTY)
    for lazy in (held, shuffled, licensed):
        propagate.save(propagate.calc("a", a=lazy), "t.tif", overwrite=True, chunks=1024)
        assert_close(read("t.tif"), values)
    del held, lazy
    gc.collect()
    wait_for(lambda: not client.futures)


def with_licence(block):
    assert distributed.get_worker().state.available_resources["licence"] == 0
    return block


def save_in_a_task(folder):
    lazy = dask.array.ones((70, 90), chunks=30)
    result = propagate.transmittance(lazy, f"{folder}/path.tif")
    return propagate.save(result, f"{folder}/t.tif").passed and propagate.verify(result).passed


def test_save_within_a_task_runs_there(client):
    for n in range(3):
        packed_scene(folder=str(n))
    futures = client.map(save_in_a_task, [os.path.abspath(str(n)) for n in range(3)])
    assert all(future.result(60) for future in futures)


def save_what_is_persisted(path):
    with distributed.worker_client() as own:
        lazy = own.persist(dask.array.ones((70, 90), chunks=30))
    return propagate.save(propagate.calc("a * 2", a=lazy), path).passed


def test_save_within_a_task_takes_what_is_persisted(client):
    paths = [os.path.abspath(f"{n}.tif") for n in range(3)]
    assert all(one.result(60) for one in client.map(save_what_is_persisted, paths))


def test_summaries_have_one_budget():
    from propagate.executors.dask_graphs import with_summaries_computed

    x = dask.array.ones((12, 10, 10), chunks=(1, 10, 10))
    lazy = dask.array.stack([x[k : k + 2].mean(0) for k in range(0, 12, 2)]) / x.max()
    taken = []

    def compute(blocks):
        taken.extend(dask.compute(*blocks.values()))
        return dict(zip(blocks, taken, strict=True))

    np.testing.assert_array_equal(with_summaries_computed(lazy, 2000, compute), 1)
    assert sorted(one.nbytes for one in taken) == [8, 800, 800]


def hold_the_gil(block):
    ctypes.PyDLL(None).sleep(7)
    return block


def time_out(block):
    raise TimeoutError("the user's own read timed out")


def test_an_operands_own_timeout_is_reported(client):
    lazy = dask.array.ones((8, 8)).map_blocks(time_out, meta=EMPTY)
    with pytest.raises(TimeoutError, match="own read"):
        propagate.save(propagate.transmittance(1, lazy), "t.tif")


def until_there_are_five_workers(monkeypatch, cluster):
    """Each read takes a while, so the tasks in flight would keep but two workers busy."""
    real = GdalSource.read

    def slowly(self, window):
        CALLS.append(len(cluster.scheduler.workers))
        time.sleep(0.25 if max(CALLS) < 5 else 0)
        return real(self, window)

    monkeypatch.setattr(GdalSource, "read", slowly)


@pytest.mark.parametrize("is_managed_here", [True, False])
def test_an_adaptive_cluster_starts_from_none_and_grows_with_what_waits(
    monkeypatch, limit, is_managed_here
):
    limit(long_run_seconds=1000 if is_managed_here else 0)
    write("a.tif", np.ones((512, 512 * 100), "u1"), compress="deflate", tiled=True)
    with in_this_process(0) as cluster:
        cluster.adapt(minimum=0, maximum=5, interval="50ms", target_duration="3s", wait_count=1000)
        until_there_are_five_workers(monkeypatch, cluster)
        with distributed.Client(cluster if is_managed_here else cluster.scheduler_address):
            assert propagate.save(propagate.calc("a", a="a.tif"), "t.tif", chunks=512).passed
            wait_for(lambda: not cluster.scheduler.tasks)
    assert max(CALLS) == 5


def test_workers_in_a_queue_are_waited_for_with_a_line_that_says_so(monkeypatch, limit, capsys):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1")
    limit(quiet_wait_seconds=1.5)
    monkeypatch.setattr(distributed.LocalCluster, "requested", property(lambda self: {"job 1"}))
    packed_scene()
    said = []

    def has_said_so():
        said.append(capsys.readouterr().err)
        return line in "".join(said)

    def leave_the_queue():
        try:
            wait_for(has_said_so)
            time.sleep(2)  # longer than the timeout, and than the wait before that line
        finally:
            cluster.scale(1)

    line = "Waiting for workers that it has asked for"
    with in_this_process(0) as cluster, distributed.Client(cluster):
        queue = threading.Thread(target=leave_the_queue)
        queue.start()
        assert propagate.save(propagate.transmittance("kappa.tif", "path.tif"), "t.tif").passed
        queue.join()
    assert "".join([*said, capsys.readouterr().err]).count(line) == 1


def test_a_chunk_whose_thread_hangs_is_made_by_another_worker(client, monkeypatch, limit):
    monkeypatch.setattr("propagate.executors.cluster.silence_seconds", lambda: 1)
    limit(overdue=1)
    expected, real, first = packed_scene(SHAPE), GdalSource.read, [1]

    def hang_once(self, window):
        if first and first.pop():
            CALLS.append(RELEASED.wait(120))
        return real(self, window)

    monkeypatch.setattr(GdalSource, "read", hang_once)
    try:
        propagate.save(propagate.transmittance("kappa.tif", "path.tif"), "t.tif", chunks=512)
        assert not CALLS
    finally:
        RELEASED.set()
    assert_close(read("t.tif"), expected)


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        running.add_workers("a", "b")
        yield running


@pytest.mark.parametrize("work", ["files", "arrays", "scenes"])
def test_a_frozen_worker_does_not_block_the_run(processes, monkeypatch, work):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "3")
    expected, frozen = packed_scene(SHAPE), processes.workers["a"]
    after_first_tiles(monkeypatch, lambda: frozen.send_signal(signal.SIGSTOP))
    try:
        if work == "scenes":
            scenes(6)
            frozen.send_signal(signal.SIGSTOP)
            assert run_batch("job.toml", processes.client).counts["done"] == 6
        else:
            path = propagate.open("path.tif", chunks=512)
            one = processes.client.persist(dask.array.ones(SHAPE[1]), workers="b")
            result = propagate.transmittance("kappa.tif", path * one if work == "arrays" else path)
            with dask.config.set(scheduler=processes.client):
                propagate.save(result, "t.tif", chunks=512)
            assert_close(read("t.tif"), expected)
        assert len(processes.client.nthreads()) == 2  # it was not Dask that gave up on it
    finally:
        frozen.send_signal(signal.SIGCONT)


def test_a_task_that_holds_the_gil_is_not_sent_round_for_ever(processes, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "60")
    for module in ("scheduler", "cluster"):
        monkeypatch.setattr(f"propagate.executors.{module}.silence_seconds", lambda: 2.5)
    lazy = dask.array.ones((8, 8)).map_blocks(hold_the_gil, meta=EMPTY)
    with dask.config.set(scheduler=processes.client):
        assert propagate.save(propagate.calc("a", a=lazy), "t.tif").passed


def test_with_only_frozen_workers_it_gives_up_in_the_end(processes, monkeypatch, limit):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1")
    limit(least_silence_seconds=1)
    packed_scene()
    try:
        for worker in processes.workers.values():
            worker.send_signal(signal.SIGSTOP)
        assert "stopped answering" in command(
            f"{SCENE} --scheduler {processes.address} -o t.tif", 1
        )
    finally:
        for worker in processes.workers.values():
            worker.send_signal(signal.SIGCONT)


def test_a_drivers_own_setting_reaches_the_workers(processes, monkeypatch):
    header = "ncols 2\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 1\n"
    Path("a.asc").write_text(f"{header}1.000000001 2\n")
    job = 'model="calc"\nformula="a - 1"\noutput="t.tif"\n[inputs]\na="a.asc"\n[options]\n'
    Path("job.toml").write_text(f'{job}dtype="float64"')
    monkeypatch.setenv("AAIGRID_DATATYPE", "Float64")
    assert not run_batch("job.toml", processes.client).failed
    assert read("t.tif")[0, 0] == pytest.approx(1e-9, rel=1e-6)


def test_a_setting_made_in_gdal_itself_is_among_those_that_travel():
    rasterio.env.set_gdal_config("ANY_NAME_AT_ALL", "5")
    try:
        assert current_settings().text("ANY_NAME_AT_ALL") == "5"
    finally:
        rasterio._env.del_gdal_config("ANY_NAME_AT_ALL")


def test_workers_get_the_keys_to_a_bucket_and_log_none(processes):
    expected = packed_scene(SHAPE, compress="lzw")
    propagate.save(propagate.open("path.tif"), "path.nc")
    propagate.save(propagate.open("path.tif"), "path.zarr")
    with S3Server().running() as s3, dask.config.set(scheduler=processes.client):
        s3.new_bucket()
        s3.upload("*")
        keys = {"storage_options": s3.options}
        kappa = propagate.open(f"{s3.address}/kappa.tif", **keys)
        for name in ("path.tif", "path.nc", "path.zarr"):
            result = propagate.transmittance(kappa, propagate.open(f"{s3.address}/{name}", **keys))
            propagate.save(result, "t.tif", overwrite=True)
            assert_close(read("t.tif"), expected)
        job = f'model="calc"\nformula="a"\noutput="{s3.address}/t.tif"\n[inputs]\n'
        Path("job.toml").write_text(f'{job}a="{s3.address}/path.nc"')
        assert run_batch("job.toml", **keys).counts["done"] == 1
        assert run_batch("job.toml", **keys).counts["skipped"] == 1
        s3.fault = lambda request: 403
        with pytest.raises(PropagateError, match="HTTP 403"):
            propagate.save(result, "u.tif")
    assert SECRET not in processes.logs()
