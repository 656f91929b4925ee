import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import dask.array
import distributed
import numpy as np
import pytest
import rasterio

import propagate
from propagate import PropagateError
from propagate.executors import cluster as feeding
from propagate.executors.scheduler import TIMEOUT_VARIABLE
from propagate.formats.gdal.reader import GdalSource
from propagate.formats.geotiff import writer as geotiff
from propagate_pipelines import run_batch
from tests.pipelines.cluster import Cluster
from tests.support import (
    ROOT,
    SCENE,
    assert_close,
    assert_same_bits,
    command,
    finish,
    listing,
    packed_scene,
    read,
    start,
    wait_for,
    write,
)

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uses SIGKILL"),
    pytest.mark.xdist_group("cluster"),
]

SHAPE = (1100, 2100)
JOB = """\
model = "transmittance"
output = "out/{n}.tif"
[inputs]
kappa = "in/{n}/kappa.tif"
path = "in/{n}/path.tif"
"""


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """With two workers on the CPU, whatever an earlier test did to them."""
    for name in set(shared_cluster.workers) - {"a", "b"}:
        shared_cluster.kill_worker(name)
    shared_cluster.add_workers(*{"a", "b"} - set(shared_cluster.workers))
    return shared_cluster


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1")


def after_first_tiles(monkeypatch, action):
    real, pending = geotiff.GeoTiffWriter.write, [action]

    def write_then_act(self, tiles):
        real(self, tiles)
        if pending:
            pending.pop()()

    monkeypatch.setattr(geotiff.GeoTiffWriter, "write", write_then_act)


def scenes(count, shape=(64, 64)):
    Path("job.toml").write_text(JOB)
    return [packed_scene(shape, n, f"in/{n}") for n in range(count)]


def test_threads_processes_and_the_cluster_give_the_same_bits(cluster):
    expected = packed_scene(SHAPE)
    command(f"{SCENE} -o threads.tif")
    assert_close(read("threads.tif"), expected)
    finish(start(f"{SCENE} --chunks 512 --workers 2 -o processes.tif"))
    command(f"{SCENE} --chunks 512 --scheduler {cluster.address} -o address.tif")
    command(f"{SCENE} --scheduler {cluster.file} -o file.nc")
    for name in ("processes.tif", "address.tif", "file.nc"):
        assert_same_bits(read(name), read("threads.tif"))


def test_a_gpu_worker_and_a_cpu_worker_give_the_same_bits(fast_gpu, cluster):
    packed_scene(SHAPE)
    cluster.kill_worker("b")
    cluster.add_workers("gpu", module="tests.cuda.simulation dask", env={})
    command(f"{SCENE} --chunks 512 --scheduler {cluster.address} -o mixed.tif --report r.json")
    command(f"{SCENE} --backend cpu -o cpu.tif")
    assert json.loads(Path("r.json").read_text())["backend"] == "cpu+cuda"
    assert_same_bits(read("mixed.tif"), read("cpu.tif"))


def test_python_uses_the_active_client_for_files_arrays_and_formulas(cluster, monkeypatch):
    expected = packed_scene(SHAPE)
    kappa, path = propagate.open("kappa.tif"), propagate.open("path.tif")
    two_way = propagate.fuse(lambda k, h, c: np.exp(c * k * h))
    results = [
        propagate.transmittance(kappa, path),
        two_way(kappa * 1, path, np.full(SHAPE[1], -2)),
    ]
    monkeypatch.delattr(GdalSource, "read")  # so only the workers can read
    with dask.config.set(scheduler=cluster.client):
        for result in results:
            assert propagate.save(result, "t.tif", overwrite=True, chunks=1024).passed
            assert_close(read("t.tif"), expected)
            assert_close(result[:9].values, expected[:9])


def test_few_tasks_are_in_flight_behind_a_slow_disk(cluster, monkeypatch):
    packed_scene((2100, 2600))
    held, real = [], geotiff.GeoTiffWriter.write

    def count_then_write(self, tiles):
        held.append(
            cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
        real(self, tiles)

    monkeypatch.setattr(geotiff.GeoTiffWriter, "write", count_then_write)
    command(f"{SCENE} --chunks 512 --scheduler {cluster.address} -o t.tif")
    assert len(held) == 30
    assert 2 <= max(held) <= 12


def test_a_worker_killed_in_mid_job_changes_nothing(cluster, monkeypatch):
    packed_scene(SHAPE)
    command(f"{SCENE} -o calm.tif")
    after_first_tiles(monkeypatch, lambda: cluster.kill_worker("a"))
    command(f"{SCENE} --chunks 512 --scheduler {cluster.address} -o t.tif")
    assert list(cluster.workers) == ["b"]
    assert_same_bits(read("t.tif"), read("calm.tif"))


def test_a_replaced_input_is_read_afresh_by_the_same_workers(cluster):
    for seed, compress in enumerate(["lzw", "lzw", "deflate", "deflate"]):
        expected = packed_scene(seed=seed, compress=compress)
        os.utime("path.tif", (0, 0))
        command(f"{SCENE} --scheduler {cluster.address} -o t.tif --overwrite")
        assert_close(read("t.tif"), expected)


def test_gdal_settings_reach_the_workers_and_credentials_reach_no_log(cluster):
    write("a.tif", np.array([[1, 2]], "u1"), compress="lzw")
    Path("a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Scale>3</Scale></PAMRasterBand></PAMDataset>'
    )
    Path("job.toml").write_text(
        'model = "calc"\nformula = "x"\noutput = "t.tif"\n[inputs]\nx = "a.tif"'
    )
    with rasterio.Env(GDAL_PAM_ENABLED="NO", GDAL_HTTP_BEARER="SECRET"):
        assert run_batch("job.toml", cluster.client, report="r.json").passed
        os.truncate("a.tif", os.path.getsize("a.tif") - 2)
        message = command(f"calc x x=a.tif -o u.tif -v --scheduler {cluster.address}", 1)
    assert read("t.tif").tolist() == [[1, 2]]
    assert "cannot read a.tif" in message
    assert "SECRET" not in message + cluster.logs() + Path("r.json").read_text()
    assert b"SECRET" not in Path("t.tif").read_bytes()


def test_after_the_client_is_killed_the_rerun_does_only_what_is_left(cluster):
    expected = scenes(24, (600, 600))
    client = start(f"batch job.toml --scheduler {cluster.address}")
    try:
        wait_for(lambda: len(list(Path().glob("out/*.tif"))) >= 2)
    finally:
        client.kill()
    finish(client, -signal.SIGKILL)
    cluster.kill_worker("a")
    finished = {path: path.stat().st_mtime_ns for path in Path().glob("out/*.tif")}
    for path in finished:
        assert_close(read(path), expected[int(path.stem)])
    Path(f"out/.{next(iter(finished)).name}.partial/leftover").mkdir(parents=True, exist_ok=True)

    counts = run_batch("job.toml", cluster.client).counts
    assert counts["skipped"] >= len(finished)
    assert counts["done"] == 24 - counts["skipped"] > 0
    assert listing("out") == sorted(f"{n}.tif" for n in range(24))
    assert finished == {path: path.stat().st_mtime_ns for path in finished}


def test_a_worker_that_cannot_see_an_input_says_so(cluster):
    packed_scene()
    result = propagate.transmittance("kappa.tif", "path.tif")
    os.remove("path.tif")
    with (
        cluster.client.as_current(),
        pytest.raises(PropagateError, match=r"cannot see .*path.tif from"),
    ):
        propagate.verify(result)


def test_a_worker_with_another_version_says_so(cluster, monkeypatch):
    packed_scene()
    monkeypatch.setattr(feeding, "__version__", "99.0")
    assert "Install 99.0 there" in command(f"{SCENE} --scheduler {cluster.address} -o t.tif", 1)


def test_workers_that_are_lost_absent_or_lack_the_package_are_an_error(
    cluster, impatient, monkeypatch
):
    scenes(1)
    packed_scene(SHAPE)
    line = f"{SCENE} --chunks 512 --scheduler {cluster.address} -o t.tif"
    after_first_tiles(monkeypatch, lambda: [cluster.kill_worker(name) for name in "ab"])
    assert "lost all its workers" in command(line, 1)
    assert "has no workers" in command(line, 1)
    assert "has no workers" in command(f"batch job.toml --scheduler {cluster.address}", 1)

    Path("shadow").mkdir()
    Path("shadow/propagate.py").write_text("raise ImportError('not installed')")
    cluster.add_workers("bare", env={"PYTHONPATH": f"{Path.cwd() / 'shadow'}{os.pathsep}{ROOT}"})
    assert "cannot import propagate" in command(line, 1)
    assert "t.tif" not in "".join(listing())


def test_a_scheduler_that_dies_in_mid_job_is_an_error_and_leaves_nothing(
    tmp_path_factory, impatient, monkeypatch
):
    packed_scene(SHAPE)
    with Cluster(tmp_path_factory.mktemp("doomed")) as doomed:
        doomed.add_workers("a")
        after_first_tiles(monkeypatch, doomed.scheduler.kill)
        assert "lost the connection" in command(
            f"{SCENE} --chunks 512 --scheduler {doomed.address} -o t.tif", 1
        )
    assert listing() == ["kappa.tif", "path.tif"]


@pytest.mark.parametrize(
    ("owner", "method"),
    [(distributed.Future, "result"), (distributed.Client, "submit"), (distributed, "wait")],
)
@pytest.mark.parametrize("frozen_first", [False, True])
def test_a_scheduler_that_dies_during_any_call_is_an_error_and_leaves_nothing(
    tmp_path_factory, monkeypatch, owner, method, frozen_first
):
    """Frozen first, it takes the request and dies before it answers."""
    monkeypatch.setenv(TIMEOUT_VARIABLE, "5")
    packed_scene(SHAPE)
    real = getattr(owner, method)
    with Cluster(tmp_path_factory.mktemp("doomed")) as doomed:
        doomed.add_workers("a")

        def die_then_call(*args, **options):
            monkeypatch.setattr(owner, method, real)
            if frozen_first:
                doomed.scheduler.send_signal(signal.SIGSTOP)
                threading.Timer(0.5, doomed.scheduler.kill).start()
            else:
                doomed.scheduler.kill()
                doomed.scheduler.wait()
            return real(*args, **options)

        monkeypatch.setattr(owner, method, die_then_call)
        assert "lost the connection" in command(
            f"{SCENE} --chunks 512 --scheduler {doomed.address} -o t.tif", 1
        )
    assert listing() == ["kappa.tif", "path.tif"]


def test_an_operands_own_connection_error_is_not_blamed_on_the_scheduler(cluster):
    def refuse(block):
        raise ConnectionRefusedError("the user's own database")

    lazy = dask.array.ones((8, 8)).map_blocks(refuse, meta=np.empty((0, 0)))
    with cluster.client.as_current(), pytest.raises(ConnectionRefusedError, match="own database"):
        propagate.save(propagate.transmittance(1, lazy), "t.tif")


def test_an_unreachable_scheduler_is_named(impatient):
    packed_scene()
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        assert f"cannot reach a Dask scheduler at {address}" in command(
            f"{SCENE} --scheduler {address} -o t.tif", 1
        )
    assert "scheduler file" in command(f"{SCENE} --scheduler absent.json -o t.tif", 1)
