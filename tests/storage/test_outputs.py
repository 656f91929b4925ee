"""An output in a bucket appears whole or not at all, and replaces nothing unasked."""

import json
import os
import signal
import threading
import time
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError
from propagate.storage import lease
from propagate.storage import s3 as s3_service
from propagate_pipelines import run_batch
from tests.storage.test_inputs import SCALE, cube, noise
from tests.support import (
    SCENE,
    assert_close,
    assert_same_bits,
    command,
    finish,
    listing,
    packed_scene,
    posix_only,
    read,
    start,
    write,
)


def writes(s3, method="PUT"):
    keys = [one.path.split("/", 2)[-1] for one in s3.requests if one.method == method]
    return [key for key in keys if ".partial/" not in key]


@pytest.mark.parametrize(
    "output",
    [
        "t.tif",
        "t.tif -f COG -t uint16",
        "t.nc",
        "t.zarr",
        "t.tif --co COMPRESS=LZW",
        "t.img -f ENVI",
    ],
)
def test_every_format_with_its_report_and_picture(s3, output):
    packed_scene()
    name, out = output.split()[0], f"{s3.address}/out"
    command(f"{SCENE} -o {output}")
    command(f"{SCENE} -o {out}/{output} --report {out}/r.json --quicklook {out}/q.png")
    assert_same_bits(propagate.open(f"{out}/{name}"), propagate.open(name))
    assert_same_bits(propagate.open(s3.download("out/") + name), propagate.open(name))
    made_here = set(listing()) - {"kappa.tif", "path.tif", "got"}
    assert set(listing("got/out")) == made_here | {"r.json", "q.png"}
    assert json.loads(s3.get("out/r.json"))["output"] == f"{out}/{name}"
    assert s3.get("out/q.png").startswith(b"\x89PNG")
    assert "passed" in command(f"verify {out}/{name} --report {out}/r.json")
    assert "recipe" in command(f"info {out}/{name}")
    assert "exists. Add --overwrite" in command(f"{SCENE} -o {out}/{output}", 1)
    assert not [path for path in Path(os.environ["TMPDIR"]).rglob("*") if path.is_file()]


def test_a_dataset_is_saved_and_an_old_sigma_goes_before_a_new_result_comes(s3):
    height = cube().h
    both = xr.Dataset(
        {f"t{k}": propagate.transmittance(f"{k} 1/m", height.chunk()) for k in (1, 2)}
    )
    assert propagate.save(both, f"{s3.address}/t.zarr").passed
    stored = xr.open_zarr(s3.download("t.zarr"))
    assert_close(stored.t2, np.exp(-4 * height))
    write("a.tif", noise())
    outputs = f"-o {s3.address}/a.tif --sigma-output {s3.address}/s.tif"
    line = f"calc k*a k={{}} a=a.tif --sigma a=1 {outputs}"
    command(line.format(2))
    s3.requests.clear()
    command(line.format(3) + " --overwrite")
    changes = [
        (r.method, r.path[-5:])
        for r in s3.requests
        if r.path.endswith(".tif") and ".partial" not in r.path
    ]
    # The first shows that the old sigma could be put back.
    expected = [("PUT", "s.tif"), ("DELETE", "s.tif"), ("PUT", "a.tif"), ("PUT", "s.tif")]
    assert [one for one in changes if one[0] in ("PUT", "DELETE")] == expected
    assert read(s3.download("s.tif")).max() == 3
    assert not [key for key in s3.stored() if "partial" in key]


@pytest.mark.parametrize("name", ["t.tif", "t.zarr"])
@pytest.mark.parametrize("scheme", ["memory://{}", "file://{}", "simplecache::memory://{}"])
def test_other_protocols_of_fsspec(scheme, name):
    expected = packed_scene()
    folder = scheme.format(os.getcwd() if scheme.startswith("file") else uuid.uuid4().hex)
    result = propagate.transmittance("kappa.tif", "path.tif")
    propagate.save(result, f"{folder}/{name}", report=f"{folder}/r.json")
    with pytest.raises(PropagateError, match="exists"):
        propagate.save(result, f"{folder}/{name}")
    propagate.save(result, f"{folder}/{name}", overwrite=True)
    assert_close(propagate.open(f"{folder}/{name}"), expected)
    assert propagate.verify(f"{folder}/{name}").passed
    filesystem, root = fsspec.url_to_fs(folder)
    assert not [path for path in filesystem.find(root) if "partial" in path]


def test_what_cannot_be_written_is_said_before_the_work(s3, monkeypatch):
    packed_scene()
    s3.upload("path.tif")
    s3.put("folder.zarr/notes.txt", b"mine")
    monkeypatch.delattr("propagate.workflows.save.run")
    for output, words in {
        "s3://no-such-bucket/t.tif": "NoSuchBucket",
        f"{s3.address} -f GTiff": "names a bucket",
        f"{s3.address}/folder.zarr --overwrite": "is a folder",
        f"{s3.url}/t.tif": "can only be read",
        "/vsizip/a.zip/t.tif": "an output is a local file, or an address",
        "nope://host/t.tif": "Protocol not known",
    }.items():
        assert words in command(f"{SCENE} -o {output}", 1)
    line = f"calc a a={s3.address}/path.tif --overwrite -o"
    for same in (s3.address, f"s3a://{s3.bucket}", f"/vsis3/{s3.bucket}"):
        assert "also an input" in command(f"{line} {same}/path.tif", 1)
    assert "is an input" in command(f"{line} t.tif --report {s3.address}/path.tif", 1)


@pytest.fixture
def in_parts(monkeypatch):
    """An output of three parts."""
    monkeypatch.setattr(s3_service, "PART_BYTES", 2**16)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 2**16)
    values = np.random.default_rng(0).random((220, 220), "f4")
    write("a.tif", values)
    return values


def is_commit(request):
    is_whole = request.method == "PUT" and not request.query and ".partial" not in request.path
    return is_whole or (request.method == "POST" and "uploadId" in request.query)


def test_a_large_object_is_sent_in_parts_and_a_failure_leaves_none(s3, in_parts):
    line = f"calc a a=a.tif -o {s3.address}/t.tif"
    s3.fault = lambda request: 503 if "partNumber=2" in request.query else None
    assert "cannot write" in (message := command(line, 1))
    assert "HTTP 503" in message
    assert s3.stored() == s3.uploads_under_way() == []
    s3.fail_at_random([503, "drop", "lost answer"], share=0.3)
    command(line)
    s3.fault = lambda request: None
    assert_same_bits(read(s3.download("t.tif")), in_parts.astype(float))


@pytest.mark.parametrize("is_large", [False, True])
def test_an_object_that_appears_at_the_last_instant_is_not_replaced(s3, request, is_large):
    request.getfixturevalue("in_parts") if is_large else write("a.tif", noise())
    pending = [1]

    def get_there_first(request):
        if is_commit(request) and pending and pending.pop():
            s3.put("t.tif", b"the other run's")

    s3.fault = get_there_first
    assert "exists. Add --overwrite" in command(f"calc a a=a.tif -o {s3.address}/t.tif", 1)
    assert s3.get("t.tif") == b"the other run's"
    assert s3.uploads_under_way() == []


@pytest.mark.parametrize("is_large", [False, True])
def test_a_write_whose_answer_was_lost_is_not_taken_for_another_runs(s3, request, is_large):
    request.getfixturevalue("in_parts") if is_large else write("a.tif", noise())
    pending = ["lost answer"]
    s3.fault = lambda request: pending.pop() if pending and is_commit(request) else None
    command(f"calc a a=a.tif -o {s3.address}/t.tif")
    assert not pending


@pytest.mark.parametrize("name", ["t.tif", "t.zarr"])
def test_of_two_machines_that_race_one_wins_whole(s3, name, tmp_path_factory):
    write("a.tif", np.ones((1100, 1100), "u1"))
    both_are_ready, seen = threading.Barrier(2), []

    def hold_the_first_writes(request):
        if request.method == "PUT" and len(seen) < 2:
            seen.append(request)
            both_are_ready.wait(60)

    s3.fault = hold_the_first_writes
    runs = [
        start(
            f"calc a*{k} a=a.tif -o {s3.address}/{name}",
            env={"TMPDIR": str(tmp_path_factory.mktemp("machine"))},
        )
        for k in (1, 2)
    ]
    said = [run.communicate(timeout=120)[0] for run in runs]
    assert sorted(run.returncode for run in runs) == [0, 1], said
    winner = [run.returncode for run in runs].index(0)
    assert "exists" in said[1 - winner] or "another run" in said[1 - winner]
    assert (propagate.open(s3.download(name)) == winner + 1).all()
    assert all(key.startswith(name) for key in s3.stored())


def test_a_store_gets_its_metadata_last_and_loses_it_first(s3):
    write("a.tif", noise((1100, 1100)))
    command(f"calc a a=a.tif --name old -o {s3.address}/t.zarr")
    s3.requests.clear()
    command(f"calc a a=a.tif --name new -o {s3.address}/t.zarr --overwrite")
    for keys in (writes(s3)[1:], writes(s3, "DELETE")[::-1]):
        is_metadata = ["/.z" in key for key in keys]
        assert is_metadata == sorted(is_metadata)
        assert keys[-2:] == ["t.zarr/.zmetadata", "t.zarr/.zgroup"]
    assert not [key for key in s3.stored() if "/old/" in key]


def test_the_old_output_stays_if_the_new_one_fails_before_it_is_sent(s3):
    write("a.tif", noise(), compress="deflate")
    command(f"calc a a=a.tif -o {s3.address}/t.zarr")
    before = s3.stored()
    os.truncate("a.tif", 50_000)
    command(f"calc a a=a.tif -o {s3.address}/t.zarr --overwrite", 1)
    assert s3.stored() == before


def test_the_sidecars_of_a_replaced_object_go_with_it(s3):
    write("a.tif", noise())
    for key in ("t.tif", "t.tif.aux.xml", "t.tfw", "t.tif.notes"):
        s3.put(key, SCALE.encode())
    command(f"calc a a=a.tif -o {s3.address}/t.tif --overwrite")
    assert s3.stored() == ["t.tif", "t.tif.notes"]


@posix_only
def test_a_store_that_was_killed_does_not_open_and_is_made_again(s3, monkeypatch):
    write("a.tif", noise((1100, 1100)))
    line = f"calc a a=a.tif -o {s3.address}/t.zarr"
    s3.fault = lambda r: "stall" if r.method == "PUT" and r.path.endswith("/.zarray") else None
    process = start(f"{line} --name old")
    assert s3.has_stalled.wait(60)
    s3.fault = lambda request: None
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("propagate.storage.lookup.tempfile.gettempdir", os.getcwd)
        assert "another run is writing" in command(line, 1)
    process.kill()
    finish(process, -signal.SIGKILL)
    command(f"info {s3.address}/t.zarr", 1)
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(s3.download("t.zarr"))

    monkeypatch.setattr(lease, "_machine", lambda: "another")
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)
    command(line)
    assert "passed" in command(f"verify {s3.address}/t.zarr")
    assert all(key.startswith("t.zarr/") and "/old/" not in key for key in s3.stored())
    assert not [path for path in Path(os.environ["TMPDIR"]).rglob("*") if path.is_file()]


JOB = """\
model = "transmittance"
output = "{0}/out/{{n}}.{1}"
[inputs]
kappa = "{0}/in/{{n}}/kappa.tif"
path = "{0}/in/{{n}}/path.tif"
"""


@posix_only
@pytest.mark.parametrize("ending", ["tif", "zarr"])
def test_a_batch_from_bucket_to_bucket_that_is_killed_and_run_again(s3, ending):
    expected = [packed_scene(seed=n, folder=f"in/{n}") for n in range(4)]
    s3.upload("in")
    Path("job.toml").write_text(JOB.format(s3.address, ending))
    last = "out/2.tif" if ending == "tif" else "out/2.zarr/.zgroup"
    s3.fault = lambda r: "stall" if r.method == "PUT" and r.path.endswith(last) else None
    process = start("batch job.toml -j 1")
    assert s3.has_stalled.wait(90)
    process.kill()
    finish(process, -signal.SIGKILL)
    s3.fault = lambda request: None

    assert run_batch("job.toml", dry_run=True).counts["pending"] == 2
    s3.requests.clear()
    done = run_batch("job.toml", report=f"{s3.address}/report.json")
    assert [scene.status for scene in done.scenes] == ["skipped", "skipped", "done", "done"]
    assert not [key for key in writes(s3) if key.startswith(("out/0", "out/1"))]
    assert listing(s3.download("out/")) == [f"{n}.{ending}" for n in range(4)]
    for n, values in enumerate(expected):
        assert_close(propagate.open(f"got/out/{n}.{ending}"), values)
    assert json.loads(s3.get("report.json"))["counts"]["skipped"] == 2

    packed_scene(seed=9, folder="in/1")
    s3.upload("in/1/path.tif")
    statuses = [scene.status for scene in run_batch("job.toml").scenes]
    assert statuses == ["skipped", "done", "skipped", "skipped"]
    assert "passed" in command(f"verify {s3.address}/out/1.{ending}")


def test_a_batch_leaves_alone_what_it_did_not_write_or_cannot_read(bare_s3):
    for n in range(2):
        packed_scene(folder=f"in/{n}")
    bare_s3.upload("in")
    bare_s3.put("out/0.tif", b"somebody's")
    Path("job.toml").write_text(JOB.format(bare_s3.address, "tif"))
    first, second = run_batch("job.toml", storage_options=bare_s3.options).scenes
    assert ("did not write it" in first.cause, second.status) == (True, "done")
    bare_s3.fault = lambda r: 500 if r.method == "GET" and r.path.endswith("out/1.tif") else None
    assert "HTTP 500" in run_batch("job.toml", storage_options=bare_s3.options).scenes[1].cause


def test_an_output_that_was_uploaded_with_its_inputs_verifies_there(s3):
    packed_scene(folder="in")
    os.mkdir("out")
    command("transmittance --kappa in/kappa.tif --path in/path.tif -o out/t.tif")
    s3.upload("in", "out")
    said = command(f"verify {s3.address}/out/t.tif")
    assert "passed" in said
    assert "no version of" in said


def test_chunks_that_land_after_a_failure_are_cleared(s3):
    write("a.tif", noise((1100, 1100)))
    line = f"calc a a=a.tif --name v -o {s3.address}/t.zarr"

    def fail_one_and_delay_the_rest(request):
        if request.method == "PUT" and "/v/" in request.path:
            return 400 if request.path.endswith("/0.1") else time.sleep(0.3)
        return None

    s3.fault = fail_one_and_delay_the_rest
    assert "HTTP 400" in command(line, 1)
    s3.fault = lambda request: None
    time.sleep(0.5)
    assert s3.stored() == []


def test_a_store_needs_the_right_to_list_and_that_is_said_first(s3, monkeypatch):
    write("a.tif", noise())
    s3.fault = lambda request: 403 if "list-type" in request.query else None
    command(f"calc a a=a.tif -o {s3.address}/t.tif")
    monkeypatch.delattr("propagate.workflows.save.run")
    assert "cannot list" in command(f"calc a a=a.tif -o {s3.address}/t.zarr", 1)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_table_and_its_points(s3, name):
    packed_scene()
    Path("p.csv").write_text("x,y\n500015,4999975\n500100,4999900")
    s3.upload("p.csv")
    line, out = f"{SCENE} --at {s3.address}/p.csv,crs=EPSG:32633", f"{s3.address}/out/{name}"
    command(f"{line} -o {out}")
    assert "passed" in command(f"verify {out}")
    assert "exists. Add --overwrite" in command(f"{line} -o {out}", 1)
    command(f"{line} -o {out} --overwrite")
    s3.download("out/")
    assert listing("got/out") == [name, *[f"{name}.json"] * (name == "t.csv")]
