import math
from pathlib import Path

import numpy as np
import pytest
import rasterio

import propagate
from propagate.engine import chunks
from propagate.executors.threads import usable_cores
from propagate.job.planner import make_plan
from propagate.limits import Limits
from tests.support import SCENE, assert_close, assert_same_bits, command, packed_scene, read, write


def test_results_do_not_change_with_chunks_or_threads():
    expected = packed_scene((2, 530, 1100), interleave="pixel", compress="deflate")
    command(f"{SCENE} -o default.tif")
    assert_close(read("default.tif"), expected)
    for options in ("--chunks 100 -j 1", "--chunks 512 -j 4", "--chunks 700 -j 3", "--chunks 9999"):
        assert "passed" in command(f"{SCENE} {options} -o t.tif --overwrite --verify full")
        assert_same_bits(read("t.tif"), read("default.tif"))
    for side in (97, 600):
        lazy = propagate.transmittance(propagate.open("kappa.tif", chunks=side), "path.tif")
        assert_same_bits(lazy.values, read("default.tif").astype("f4"))


def test_a_chunk_larger_than_a_launch_is_computed_in_parts(limit):
    limit(chunk=512**2)
    expected = packed_scene((3, 600, 1100), interleave="pixel")
    assert propagate.save(
        propagate.transmittance("kappa.tif", "path.tif"), "t.tif", verify="full"
    ).passed
    assert_close(read("t.tif"), expected)


@pytest.mark.parametrize(
    ("size", "profile", "expected"),
    [
        ((1, 9000, 9000), {"tiled": True}, (1024, 2048)),
        ((1, 9000, 9000), {"blockysize": 1}, (512, 9000)),
        ((1, 9000, 9000), {"tiled": True, "blockxsize": 4096, "blockysize": 1024}, (1024, 4096)),
        ((100, 1024, 1024), {"tiled": True, "interleave": "band"}, (2, 1024, 1024)),
        ((100, 1024, 1024), {"tiled": True, "interleave": "pixel"}, (100, 512, 512)),
    ],
)
def test_chunks_are_whole_tiles_and_whole_blocks_of_the_input(size, profile, expected):
    rasterio.open(
        "a.tif", "w", "GTiff", size[2], size[1], size[0], dtype="uint8", sparse_ok=True, **profile
    ).close()
    plan = make_plan(propagate.transmittance.model, {"kappa": 1, "path": "a.tif"})
    assert chunks.chunk_shape(plan) == expected
    assert math.prod(chunks.launch_shape(plan)) <= Limits().chunk


def test_rows_and_columns_need_not_come_last():
    values = np.random.default_rng(0).uniform(0, 1, (2, 30, 40)).astype("f4")
    path = propagate.open(write("a.tif", values)).transpose("x", "band", "y")
    assert propagate.save(propagate.transmittance(1, path), "t.tif").passed
    assert_close(read("t.tif"), np.exp(-2 * values.astype(float)))


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/gone",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "9900000 100000"}, 8),
        ({}, 8),
    ],
)
def test_threads_follow_the_affinity_and_the_cgroup_quota(files, limit, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert usable_cores(Path.cwd()) == limit
