"""Reading, writing, reruns, races and kills, on each object store that is at hand."""

import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

import propagate
from propagate.storage import lookup
from propagate.storage.filesystems import FsspecService
from propagate.storage.s3 import S3Service
from propagate.storage.service import StorageError
from propagate_pipelines import run_batch
from tests.storage.test_inputs import SCALE, cube, nested_vrt, noise
from tests.stores import servers
from tests.support import assert_same_bits, command, posix_only, start, write

SERVERS = [servers.seaweedfs, servers.azurite] if servers.PROGRAMS else [servers.moto]
OVERWRITES = {
    "store": "-o {0}/t.zarr",
    "sigma": "-o {0}/t.tif --sigma a=1 --sigma-output {0}/s.tif",
    "sidecar": "-o {0}/t.tif",
    "header": "-o {0}/t.img -f ENVI",
}


@pytest.fixture(scope="module", params=SERVERS, ids=lambda server: server.__name__)
def _running(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("server")) as store:
        yield store


@pytest.fixture
def store(_running, monkeypatch, tmp_path):
    for name, value in {**_running.environment, "TMPDIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", None)
    return _running


def uploaded(store, objects):
    """A new folder that holds these."""
    folder = uuid.uuid4().hex
    store.put({f"{folder}/{name}": content for name, content in objects.items()})
    return folder


def files_in(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_inputs_are_read_as_from_a_disk(store):
    nested_vrt()
    cube().to_netcdf("a.nc")
    cube().to_zarr("a.zarr", zarr_format=2)
    folder = uploaded(store, files_in("."))
    for name in ("a.tif", "outer.vrt", "a.nc", "a.zarr", "in/*.tif"):
        assert_same_bits(propagate.open(f"{store.address}/{folder}/{name}"), propagate.open(name))


@pytest.mark.parametrize("output", ["t.tif", "t.tif -f COG", "t.nc", "t.zarr", "t.img -f ENVI"])
def test_an_output_is_written_verified_and_kept(store, output):
    write("a.tif", noise())
    folder, name = uploaded(store, {"t.zarr2/.zgroup": b"{}"}), output.split()[0]
    line = f"calc 2*a a=a.tif -o {store.address}/{folder}/{output}"
    command(line)
    assert "exists" in command(line, 1)
    command(f"{line} --overwrite")
    assert "passed" in command(f"verify {store.address}/{folder}/{name}")
    np.testing.assert_array_equal(propagate.open(f"{store.address}/{folder}/{name}"), 2 * noise())
    assert not [key for key in store.get(folder) if "partial" in key]
    assert "t.zarr2/.zgroup" in store.get(folder)


def test_an_output_of_many_parts(store):
    values = np.random.default_rng(0).random((2400, 2400), "f4")
    write("a.tif", values)
    output = f"{store.address}/{uuid.uuid4().hex}/t.tif"
    command(f"calc a a=a.tif -o {output}")
    assert_same_bits(propagate.open(output), values)


def test_a_job_redoes_only_the_scene_that_has_changed(store):
    for name in "ab":
        write(f"in/{name}.tif", noise())
    folder = uploaded(store, files_in("."))
    place = f"{store.address}/{folder}"
    Path("job.toml").write_text(
        f'model="calc"\nformula="a"\noutput="{place}/{{n}}.zarr"\n[inputs]\na="{place}/in/{{n}}.tif"'
    )
    assert run_batch("job.toml").counts["done"] == 2
    store.put({f"{folder}/in/b.tif": Path(write("b.tif", noise(seed=1))).read_bytes()})
    assert [scene.status for scene in run_batch("job.toml").scenes] == ["skipped", "done"]
    np.testing.assert_array_equal(propagate.open(f"{place}/b.zarr"), noise(seed=1))


@pytest.mark.parametrize("name", ["t.tif", "t.zarr"])
def test_of_machines_that_race_one_wins_whole(store, name, tmp_path_factory):
    write("a.tif", np.ones((1100, 1100), "u1"))
    output = f"{store.address}/{uuid.uuid4().hex}/{name}"
    runs = [
        start(f"calc a*{k} a=a.tif -o {output}", env={"TMPDIR": str(tmp_path_factory.mktemp("m"))})
        for k in (1, 2, 3)
    ]
    said = [run.communicate(timeout=120)[0] for run in runs]
    statuses = [run.returncode for run in runs]
    assert sorted(statuses) == [0, 1, 1], said
    assert (propagate.open(output) == statuses.index(0) + 1).all()


@pytest.mark.parametrize("overwrite", ["", "--overwrite"])
def test_another_programs_arrays_are_left_alone(store, overwrite):
    write("a.tif", noise())
    theirs = {f"t.zarr/t2m/{name}": b"{}" for name in (".zarray", ".zattrs", "0.0")}
    folder = uploaded(store, theirs)
    line = f"calc a a=a.tif -o {store.address}/{folder}/t.zarr {overwrite}"
    assert "no Zarr store" in command(line, 1)
    assert store.get(folder) == theirs


def at_step(patch, step, act):
    """Call `act` before the change to a store that has this number. A lease's are not counted."""
    count, lock = itertools.count(), threading.Lock()

    def counted(real):
        def change(self, address, *rest):
            with lock:
                number = None if "/lease-" in address else next(count)
            if number is not None and number in step:
                act()
            return real(self, address, *rest)

        return change

    for service in (S3Service, FsspecService):
        for method in ("write", "copy", "delete"):
            patch(service, method, counted(getattr(service, method)))
    return count


def run_until_killed(line, step, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    at_step(setattr, [step], lambda: os.kill(os.getpid(), signal.SIGKILL))
    command(line)


def killed_at(step, line):
    """Whether the run was killed, and did not end before that step."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "propagate.api.save", "s3fs", "zarr"])
    run = context.Process(target=run_until_killed, args=(line, step, os.getcwd(), dict(os.environ)))
    run.start()
    run.join(120)
    assert run.exitcode in (0, -signal.SIGKILL)
    return run.exitcode != 0


def old_and_new(store, kind):
    """The objects of an old result and of a new one, and the command that makes the new."""
    write("a.tif", noise((8, 8)))
    results = []
    for factor in (2, 3):
        line, folder = f"calc {factor}*a a=a.tif {OVERWRITES[kind]}", uuid.uuid4().hex
        command(line.format(f"{store.address}/{folder}"))
        results.append(store.get(folder))
    if kind == "sidecar":
        results[0]["t.tif.aux.xml"] = SCALE.encode()
    return *results, line


def comparable(objects):
    """Without a store's date of making, and the path in an ENVI header."""
    return {
        name: None if name.endswith((".zattrs", ".zmetadata", ".hdr")) else content
        for name, content in objects.items()
    }


def visible(objects):
    return {name: content for name, content in objects.items() if ".partial/" not in name}


def assert_one_is_whole(objects, old, new):
    shown = visible(objects)
    if shown == old or comparable(shown) == comparable(new):
        return
    kept = {name.partition("/old/")[2]: one for name, one in objects.items() if "/old/" in name}
    assert kept == old
    # What is left under the name is a part of one result, without what makes that open.
    assert shown.items() <= old.items() or comparable(shown).items() <= comparable(new).items()
    assert not {"t.zarr/.zgroup", "t.img"} & shown.keys()
    assert not ("t.tif.aux.xml" in old and "t.tif" in shown)


def steps_of(kind):
    """Every step on the real servers. A store has so many that moto gets only some."""
    return itertools.count(0, 5 if kind in ("store", "header") and not servers.PROGRAMS else 1)


@posix_only
@pytest.mark.parametrize("kind", OVERWRITES)
def test_a_kill_at_any_step_of_an_overwrite_loses_nothing(store, kind):
    old, new, line = old_and_new(store, kind)
    outcomes = set()
    for step in steps_of(kind):
        folder = uploaded(store, old)
        own_line = line.format(f"{store.address}/{folder}")
        was_killed = killed_at(step, f"{own_line} --overwrite")
        assert_one_is_whole(store.get(folder), old, new)
        assert "exists" in command(own_line, 1)
        settled = store.get(folder)
        assert settled == old or comparable(settled) == comparable(new)
        outcomes.add((was_killed, settled == old))
        if not was_killed:
            break
    assert outcomes >= {(True, True), (False, False)}


@pytest.mark.parametrize("is_for_good", [False, True])
@pytest.mark.parametrize("kind", OVERWRITES)
def test_a_refusal_at_any_step_of_an_overwrite_loses_nothing(store, kind, is_for_good, monkeypatch):
    def refuse():
        raise StorageError("refused.")

    old, new, line = old_and_new(store, kind)
    with monkeypatch.context() as patch:
        count = at_step(patch.setattr, [], refuse)
        command(f"{line} --overwrite".format(f"{store.address}/{uploaded(store, old)}"))
    total = next(count)
    for step in itertools.takewhile(lambda step: step < total, steps_of(kind)):
        folder = uploaded(store, old)
        own_line = line.format(f"{store.address}/{folder}")
        with monkeypatch.context() as patch:
            at_step(patch.setattr, range(step, 1000 if is_for_good else step + 1), refuse)
            said = command(f"{own_line} --overwrite", 1)
        left = store.get(folder)
        assert_one_is_whole(left, old, new)
        if visible(left) != old and comparable(visible(left)) != comparable(new):
            assert is_for_good
            assert "The earlier result is whole in" in said
        assert "exists" in command(own_line, 1)
        assert store.get(folder) == old or comparable(store.get(folder)) == comparable(new)


@posix_only
@pytest.mark.parametrize("has_old", [False, True])
def test_what_another_program_writes_after_a_kill_is_not_taken_for_ours(store, has_old):
    old, _, line = old_and_new(store, "store")
    folder = uploaded(store, old if has_old else {"notes": b"1"})
    line = line.format(f"{store.address}/{folder}")
    assert killed_at(2 * len(old) + 5 if has_old else 3, f"{line} --overwrite")
    store.put({f"{folder}/t.zarr/theirs/0": b"1"})
    before = store.get(folder)
    said = command(line, 1)
    assert ("by another program" if has_old else "no Zarr store") in said
    assert visible(store.get(folder)) == visible(before)
    assert len([name for name in store.get(folder) if "/old/" in name]) == has_old * len(old)


@posix_only
@pytest.mark.parametrize("remote", ["t.tif", "s.tif"])
def test_a_kill_leaves_no_new_output_beside_an_old_one_on_the_disk(store, remote):
    write("a.tif", np.ones((8, 8), "f4"))
    for step in itertools.count():
        here, there = f"{step}_", f"{store.address}/{uuid.uuid4().hex}/"
        paths = [(there if name == remote else here) + name for name in ("t.tif", "s.tif")]
        options = f"a=a.tif --sigma a=1 -o {paths[0]} --sigma-output {paths[1]}"
        command(f"calc 2*a {options}")
        was_killed = killed_at(step, f"calc 3*a {options} --overwrite")
        assert "exists" in command(f"calc 3*a {options}", 1)
        found = {propagate.open(one).values[0, 0] for one in paths if lookup.is_file(one)}
        assert found in ({2}, {3})
        if not was_killed:
            break
    assert step > 3
