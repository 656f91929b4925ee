"""An output appears whole or not at all, and nothing else is lost."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil

import propagate
from propagate.engine.program import Program
from propagate.formats.geotiff import writer as geotiff
from propagate.storage import draft
from tests.support import (
    SCENE,
    assert_close,
    command,
    finish,
    listing,
    packed_scene,
    posix_only,
    read,
    start,
    wait_for,
    write,
)

INPUTS = ["kappa.tif", "path.tif"]


@pytest.fixture
def earlier():
    packed_scene((600, 600))
    Path("t.tif").write_text("an earlier output")
    yield
    assert Path("t.tif").read_text() == "an earlier output"
    assert [name for name in listing() if name != "huge.tif"] == [*INPUTS, "t.tif"]


def endless_scene(name="huge.tif"):
    """Takes far longer than any test waits."""
    rasterio.open(
        name,
        "w",
        "GTiff",
        200_000,
        200_000,
        1,
        dtype="uint8",
        tiled=True,
        blockxsize=2048,
        blockysize=2048,
        sparse_ok=True,
    ).close()
    return f"transmittance --kappa 1 --path {name}"


def is_writing(output="t.tif"):
    return any(Path().glob(f".{output}.partial/*/new/{output}"))


def test_an_existing_output_needs_overwrite(earlier):
    assert "--overwrite" in command(f"{SCENE} -o t.tif", 1)


def test_a_dry_run_shows_the_plan_and_writes_nothing(earlier):
    plan = command(f"{SCENE} -o t.tif --overwrite --dry-run --report r.json")
    assert all(words in plan for words in ("scale 0.2", "360,000 pixels", "would write"))


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_file(earlier, number):
    process = start(f"{endless_scene()} -o t.tif --overwrite")
    try:
        wait_for(is_writing)
        assert "another run is writing" in command(f"{SCENE} -o t.tif --overwrite", 1)
    finally:
        process.send_signal(number)
    assert "Traceback" not in finish(process, 128 + number)


@posix_only
def test_a_signal_among_the_small_files_of_a_zarr_store_leaves_nothing():
    packed_scene()
    signal_at_each_file = f"""
from propagate.formats.zarr.writer import ZarrWriter
put = ZarrWriter._put
ZarrWriter._put = lambda *args: (put(*args), os.kill(os.getpid(), {int(signal.SIGTERM)}))
"""
    finish(stopped_at_a_rename(f"{SCENE} -o t.zarr", "", 0, signal_at_each_file), 143)
    assert listing() == [*INPUTS, "stopping.py"]


@posix_only
def test_what_a_killed_run_left_is_cleared_by_the_next():
    packed_scene()
    process = start(f"{endless_scene()} -o t.tif")
    try:
        wait_for(is_writing)
    finally:
        process.kill()
    finish(process, -signal.SIGKILL)
    assert "t.tif" not in listing()
    command(f"{SCENE} -o t.tif")
    assert listing() == ["huge.tif", *INPUTS, "t.tif"]


@posix_only
@pytest.mark.parametrize("output", ["t.tif", "t.tif -f COG", "u.nc", "u.zarr"])
def test_a_full_disk_is_named(earlier, output):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    message = finish(start(f"{SCENE} --overwrite -o {output}", preexec_fn=limit_file_size), 1)
    assert f"Error: cannot write {output.split()[0]}" in message
    assert "Traceback" not in message


def test_an_unwritable_folder_is_found_before_computing(earlier, monkeypatch):
    monkeypatch.delattr(Program, "compute")
    assert "folder does not exist" in command(f"{SCENE} -o absent/t.tif", 1)
    assert "folder does not exist" in command(f"{SCENE} -o u.tif --report absent/r.json", 1)
    monkeypatch.setattr(os, "access", lambda *args: False)  # root may write anywhere
    assert "no permission" in command(f"{SCENE} -o u.tif", 1)


@pytest.mark.parametrize(
    "output",
    [
        "path.tif",
        pytest.param("./link.tif", marks=posix_only),
        "hard.tif",
        "u.tif --report path.tif",
    ],
)
def test_an_output_that_is_also_an_input_is_refused(output):
    packed_scene()
    os.symlink("path.tif", "link.tif")
    os.link("path.tif", "hard.tif")
    before = Path("path.tif").read_bytes()
    assert "an input" in command(f"{SCENE} --overwrite -o {output}", 1)
    assert Path("path.tif").read_bytes() == before


def test_a_folder_is_replaced_only_if_it_is_a_zarr_store():
    packed_scene()
    Path("mine.zarr").mkdir()
    Path("mine.zarr/notes.txt").write_text("keep")
    assert "is a folder" in command(f"{SCENE} -o mine.zarr --overwrite", 1)
    assert listing("mine.zarr") == ["notes.txt"]


def test_only_an_earlier_report_is_replaced_unasked():
    packed_scene()
    Path("notes.json").write_text('{"mine": 1}')
    assert "--overwrite" in command(f"{SCENE} -o a.tif --report notes.json", 1)
    for name in "ab":
        command(f"{SCENE} -o {name}.tif --report r.json")
    assert "b.tif" in Path("r.json").read_text()


def test_overwrite_removes_the_old_outputs_sidecars():
    packed_scene()
    for name in ("t.tif", "t.tif.aux.xml", "t.tif.ovr", "t.tif.msk", "t.tfw"):
        Path(name).write_text("old")
    command(f"{SCENE} -o t.tif --overwrite")
    assert listing() == [*INPUTS, "t.tif"]


def test_overwrite_removes_a_world_file_beside_a_name_in_capitals():
    packed_scene()
    for name in ("T.TIF", "T.tfw"):
        Path(name).write_text("old")
    command(f"{SCENE} -o T.TIF --overwrite")
    assert listing() == ["T.TIF", *INPUTS]


def test_a_failed_rename_puts_the_sidecars_back(monkeypatch):
    packed_scene()
    for name in ("t.tif", "t.tif.ovr"):
        Path(name).write_text("old")
    real = os.replace

    def refuse(source, target):
        if target.endswith("t.tif"):
            raise PermissionError(13, "Permission denied")
        real(source, target)

    monkeypatch.setattr(draft.os, "replace", refuse)
    assert "Permission denied" in command(f"{SCENE} -o t.tif --overwrite", 1)
    assert listing() == [*INPUTS, "t.tif", "t.tif.ovr"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda tiles: tiles._replace(
                numbers=tiles.numbers[:-1], data=tiles.data[:-1], lengths=tiles.lengths[:-1]
            ),
            "never arrived",
        ),
        (lambda tiles: tiles._replace(data=tiles.data[::-1]), "does not read back"),
    ],
)
def test_a_lost_or_misplaced_tile_stops_the_rename(earlier, monkeypatch, change, words):
    real = geotiff.GeoTiffWriter.write
    monkeypatch.setattr(
        geotiff.GeoTiffWriter, "write", lambda self, tiles: real(self, change(tiles))
    )
    assert words in command(f"{SCENE} -o t.tif --overwrite", 1)


def test_a_tile_that_arrives_twice_does_no_harm(monkeypatch):
    real = geotiff.GeoTiffWriter.write
    monkeypatch.setattr(
        geotiff.GeoTiffWriter, "write", lambda self, tiles: [real(self, tiles) for _ in "12"]
    )
    data = np.arange(6, dtype="f4").reshape(2, 3)
    propagate.save(data, "t.tif")
    np.testing.assert_array_equal(propagate.open("t.tif"), data)


def stopped_at_a_rename(line, name, number, more=""):
    """Signals itself just after its first rename to or from that name."""
    Path("stopping.py").write_text(f"""
import os
from propagate_cli.main import run
replace = os.replace
def signalling(source, target):
    replace(source, target)
    if os.path.abspath({name!r}) in (source, target):
        os.replace = replace
        os.kill(os.getpid(), {int(number)})
os.replace = signalling
{more}
run()
""")
    return start(line, "stopping")


WITH_SIGMA = "calc k*a k={} a=path.tif --sigma a=1 -o t.tif --sigma-output s.tif --overwrite"


@posix_only
@pytest.mark.parametrize("name", ["t.tif", "s.tif"])
def test_a_signal_waits_until_a_result_and_its_sigma_are_both_in_place(name):
    packed_scene()
    command(WITH_SIGMA.format(2))
    finish(stopped_at_a_rename(WITH_SIGMA.format(3), name, signal.SIGTERM), 143)
    assert np.nanmax(read("t.tif") / read("path.tif")) == pytest.approx(3)
    assert np.nanmax(read("s.tif")) == 3


@posix_only
def test_a_kill_leaves_no_old_sigma_beside_a_new_result():
    packed_scene()
    command(WITH_SIGMA.format(2))
    finish(stopped_at_a_rename(WITH_SIGMA.format(3), "t.tif", signal.SIGKILL), -signal.SIGKILL)
    assert "s.tif" not in listing()
    command(WITH_SIGMA.format(3))
    assert listing() == [*INPUTS, "s.tif", "stopping.py", "t.tif"]


def test_the_old_sigma_stays_if_the_result_cannot_be_replaced(monkeypatch):
    packed_scene()
    command(WITH_SIGMA.format(2))
    monkeypatch.setattr(draft.Draft, "publish", lambda *args: os.replace("absent", "t.tif"))
    assert "cannot write t.tif" in command(WITH_SIGMA.format(3), 1)
    assert np.nanmax(read("s.tif")) == 2


@posix_only
def test_a_store_that_a_kill_caught_between_two_renames_is_put_back():
    """As on a file system that cannot swap two names."""
    expected = packed_scene()
    command(f"{SCENE} -o t.zarr")
    no_swap = "from propagate.storage import draft; draft._try_exchange = lambda *names: False"
    line = "calc p p=path.tif -o t.zarr"
    finish(
        stopped_at_a_rename(f"{line} --overwrite", "t.zarr", signal.SIGKILL, no_swap),
        -signal.SIGKILL,
    )
    assert "t.zarr" not in listing()
    assert "t.zarr exists" in command(line, 1)
    assert_close(propagate.open("t.zarr"), expected)
    assert listing() == [*INPUTS, "stopping.py", "t.zarr"]


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
@posix_only
@pytest.mark.parametrize("output", ["t.tif --co COMPRESS=LZW", "t.tif -f COG", "t.nc", "t.zarr"])
def test_no_thread_of_ours_outlives_an_interrupted_run(output, monkeypatch):
    packed_scene((600, 600))
    real_copy = rasterio.shutil.copy

    def copy_until_it_fails(source, *args, **kwargs):
        real_copy(source, *args, **kwargs)
        if source.endswith("source.tif"):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_for(lambda: real_copy(source, *args, **kwargs))

    monkeypatch.setattr(rasterio.shutil, "copy", copy_until_it_fails)
    monkeypatch.setattr(draft.Draft, "sync", lambda self: signal.raise_signal(signal.SIGINT))
    assert "Aborted" in command(f"{SCENE} -o {output}", 1)
    assert [one.name for one in threading.enumerate() if one.name.startswith("propagate")] == []
    assert listing() == INPUTS


@posix_only
def test_a_full_disk_loses_no_tile_of_gdals_threaded_copy():
    import resource

    values = np.random.default_rng(0).random((1024, 1024), "f4")
    write("a.tif", values)

    def limit_file_size():  # LZW expands noise, so only the copy meets it
        resource.setrlimit(resource.RLIMIT_FSIZE, (4_400_000, 4_400_000))

    line = "calc a*2 a=a.tif -o t.tif --co SPARSE_OK=TRUE --co COMPRESS=LZW --co PREDICTOR=1 -j 2"
    assert "cannot write t.tif: File too large" in finish(
        start(line, preexec_fn=limit_file_size), 1
    )
    assert listing() == ["a.tif"]
