import json
import os
from pathlib import Path

import numpy as np
import pytest

from propagate.engine.program import Program
from propagate_pipelines import run_batch
from tests.support import assert_close, command, listing, read, write

JOB = """\
model = "transmittance"
output = "out/{scene}_t.tif"

[inputs]
kappa = "0.3 dB/m"
path = "height/{scene}.tif,units=m"

[options]
passes = 2
"""
WITH_TABLE = 'scenes = "scenes.csv"\n' + JOB.replace('"0.3 dB/m"', '"{kappa} dB/m"')


def height(name, metres):
    write(f"job/height/{name}.tif", np.full((20, 30), metres, "u1"))


def job(text=JOB, encoding="utf-8"):
    Path("job/job.toml").write_bytes(text.encode(encoding))
    return "job/job.toml"


def statuses(**options):
    return {scene.scene: scene.status for scene in run_batch("job/job.toml", **options).scenes}


@pytest.fixture(autouse=True)
def three_scenes(_in_own_folder):
    for name, metres in (("a", 1), ("b, c", 2), ("d", 3)):
        height(name, metres)
    job()


def test_every_scene_is_written_and_verifies():
    report = run_batch("job/job.toml")
    assert (report.passed, report.counts) == (True, {"done": 3, "skipped": 0, "failed": 0})
    assert_close(read("job/out/b, c_t.tif"), np.full((20, 30), 10**-0.12))
    command("verify job/out/d_t.tif")


def test_a_rerun_redoes_only_what_has_changed():
    statuses()
    height("a", 9)
    os.utime("job/height/d.tif", (0, 0))
    listed = command("batch job/job.toml --dry-run")
    assert (listed.count("would run"), listed.count("up to date")) == (1, 2)
    assert statuses() == {"a": "done", "b, c": "skipped", "d": "skipped"}
    assert_close(read("job/out/a_t.tif"), np.full((20, 30), 10**-0.54))
    for text in (
        JOB.replace("passes = 2", "passes = 1"),
        JOB + 'dtype = "uint8"',
        JOB + 'dtype = "float64"',
    ):
        job(text)
        assert set(statuses().values()) == {"done"}
        assert set(statuses().values()) == {"skipped"}
    assert set(statuses(overwrite=True).values()) == {"done"}


@pytest.mark.parametrize("options", ["", 'like = "height/coarse.grid"'])
def test_nodata_that_changes_in_a_sidecar_counts_as_a_change(options):
    write("job/height/coarse.grid", np.ones((5, 5), "u1"))
    job(JOB + options)
    statuses()
    band = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    Path("job/height/a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert statuses() == {"a": "done", "b, c": "skipped", "d": "skipped"}


def test_a_dry_run_writes_nothing():
    assert set(statuses(dry_run=True).values()) == {"pending"}
    assert listing("job") == ["height", "job.toml"]


def test_a_file_that_the_job_did_not_write_is_replaced_only_with_overwrite():
    Path("job/out").mkdir()
    Path("job/out/a_t.tif").write_text("mine")
    command("transmittance --kappa 1 --path job/height/d.tif -o job/out/d_t.tif")
    assert command("batch job/job.toml", 1).count("did not write it") == 2
    assert Path("job/out/a_t.tif").read_text() == "mine"
    command("batch job/job.toml --overwrite")


def test_one_bad_scene_does_not_stop_the_rest():
    Path("job/height/a.tif").write_text("not a raster")
    assert "2 done" in command("batch job/job.toml --report r.json", 1)
    scenes = json.loads(Path("r.json").read_text())["scenes"]
    assert [scene["status"] for scene in scenes] == ["failed", "done", "done"]
    assert f"cannot read {Path('job/height/a.tif')}" in scenes[0]["cause"]
    assert scenes[1]["verification"]["status"] == "passed"


def test_a_failed_verification_exits_3(monkeypatch):
    real = Program.compute
    monkeypatch.setattr(
        Program, "compute", lambda *args: (c := real(*args))._replace(arrays=[c.arrays[0] * 2])
    )
    assert "verification failed" in command("batch job/job.toml", 3)
    assert listing("job/out") == []


def test_a_scene_that_one_input_lacks_fails_aloud():
    for name in ("a", "e"):
        write(f"job/kappa/{name}.tif", np.ones((20, 30), "f4"))
    job(JOB.replace("0.3 dB/m", "kappa/{scene}.tif"))
    assert statuses() == {"a": "done", "b, c": "failed", "d": "failed", "e": "failed"}


def test_several_placeholders_are_joined_by_name():
    for name in ("a/2020", "a/2021", "d/2020"):
        write(f"job/kappa/{name}.tif", np.ones((20, 30), "f4"))
    job(JOB.replace("0.3 dB/m", "kappa/{scene}/{year}.tif").replace("_t.tif", "_{year}.tif"))
    assert run_batch("job/job.toml").passed
    assert listing("job/out") == ["a_2020.tif", "a_2021.tif", "d_2020.tif"]


def test_outputs_beside_the_inputs_do_not_become_scenes():
    job(JOB.replace("out/", "height/"))
    statuses()
    assert statuses() == dict.fromkeys(["a", "b, c", "d"], "skipped")
    height("a_t", 5)
    assert "both an input and an output" in command("batch job/job.toml --overwrite", 1)


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        ("calc", 'formula = "H * b"\n[inputs]\nH = "PATH"\nb = 2', 6),
        ("boltzmann", '[inputs]\nenergy = "PATH"\nbeta = 0.5', np.exp(-1.5)),
        (
            "attenuate",
            '[inputs]\nsignal = 2\noptical_depth = "PATH"\nangle = "60 deg"\n[options]\n'
            'return_angle = "0 deg"',
            2 * np.exp(-9),
        ),
        (
            "correct",
            '[inputs]\nsignal = 2\noptical_depth = "PATH"\n[options]\nmin_transmittance = 0\n'
            'format = "COG"\nco = { compress = "ZSTD" }',
            2 * np.exp(6),
        ),
        (
            "column",
            '[inputs]\nkappa = [0.1, 0.2]\nthickness = "PATH"\n[options]\n'
            'like = "height/a.tif"\nquicklook = "{scene}.png"',
            np.exp(-1.8),
        ),
        (
            "transmittance",
            'sigma_output = "s/{scene}.tif"\n[inputs]\noptical_depth = "PATH"\n[sigma]\n'
            "optical_depth = 0.1",
            np.exp(-6),
        ),
    ],
)
def test_every_model_and_calc_runs_in_a_job_and_is_then_up_to_date(model, body, expected):
    job(
        f'model = "{model}"\noutput = "out/{{scene}}.tif"\n'
        + body.replace("PATH", "height/{scene}.tif")
    )
    assert set(statuses().values()) == {"done"}
    assert_close(read("job/out/d.tif"), np.full((20, 30), expected))
    assert set(statuses().values()) == {"skipped"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("output =", "ouput =", "Did you mean 'output'"),
        ("passes", "pases", "Did you mean 'passes'"),
        ("kappa", "kapa", "Did you mean 'kappa'"),
        ('"transmittance"', '"transmitance"', "Did you mean 'transmittance'"),
        ("passes = 2", "passes = 3", "passes"),
        ("passes = 2", 'dtype = "int8"', "unknown dtype"),
        ("passes = 2", 'like = "height/a.tif"\nresampling = "mean"', "calls it 'average'"),
        ("passes = 2", "kappa = 1", "twice"),
        ("0.3 dB", "0,3 dB", "decimal comma"),
        ("units=m", "unit=m", "Did you mean 'units'"),
        ("height/", "heights/", "no file matches"),
        ("height/", "height\\", "paths with /"),
        ("{scene}_t", "{tile}_t", "{tile} is in no local input"),
        ("{scene}_t", "t", "have one output"),
        ('"0.3 dB/m"', "true", "must be a number"),
    ],
)
def test_the_job_is_checked_before_anything_runs(old, new, words):
    job(JOB.replace(old, new))
    assert words in command("batch job/job.toml", 1)
    assert listing("job") == ["height", "job.toml"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (JOB, "utf-8-sig"),
        (JOB, "utf-16"),
        (JOB.replace("\n", "\r\n"), "utf-8"),
        (JOB.replace("[inputs]", "[Inputs]").replace("model", "Model"), "utf-8"),
    ],
)
def test_job_files_as_editors_save_them(text, encoding):
    job(text, encoding)
    assert set(statuses().values()) == {"done"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('scene,kappa\na,1\n"b, c",2\n', "utf-8"),
        ("Scene;KAPPA\r\na;1\r\n;\r\n\r\nb, c;2", "utf-8-sig"),
        ("sep=;\n scene ;note;kappa;\na;é;1;\nb, c;;2;\n", "utf-8"),
        ("scene;Fläche;kappa\r\na;€;1\r\nb, c;é;2\r\n", "cp1252"),
        ("\nscene\tkappa\na\t1\nb, c\t2\n", "utf-16"),
    ],
)
def test_scene_tables_as_spreadsheets_save_them(text, encoding):
    job(WITH_TABLE)
    Path("job/scenes.csv").write_bytes(text.encode(encoding))
    assert run_batch("job/job.toml").counts["done"] == 2
    assert_close(read("job/out/b, c_t.tif"), np.full((20, 30), 10**-0.8))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"scene\na\n", "column 'kappa'"),
        (b"scene,kappa\n", "no rows"),
        (b"scene,kappa\na,\n", "line 2: kappa is empty"),
        (b"\n\nsep=;\nscene;kappa\na;\n", "line 5: kappa is empty"),
        (b"scene,kappa\na,0,3\n", "more values than columns"),
        (b"scene\tkappa\na\t1,300\n", "decimal comma"),
        (bytes(range(256)) * 4, "not text"),
        (b"scene,kappa\na,1\na,2\n", "one output"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(content, words):
    job(WITH_TABLE)
    Path("job/scenes.csv").write_bytes(content)
    assert words in command("batch job/job.toml", 1)


def test_asking_for_a_closer_check_redoes_the_scenes():
    for mode, status in (
        ("off", "done"),
        ("sample", "done"),
        ("full", "done"),
        ("sample", "skipped"),
    ):
        job(f'{JOB}verify = "{mode}"')
        assert set(statuses().values()) == {status}


def test_another_job_of_the_same_name_replaces_nothing():
    statuses()
    Path("job/other").mkdir()
    other = JOB.replace('"out', '"../out').replace('"height', '"../height').replace("0.3", "0.9")
    Path("job/other/job.toml").write_text(other)
    assert run_batch("job/other/job.toml").counts["failed"] == 3


def test_a_users_picture_is_not_replaced():
    job(JOB + 'quicklook = "{scene}.png"')
    Path("job/a.png").write_text("mine")
    assert statuses()["a"] == "failed"
    job(JOB.replace("0.3", "0.4") + 'quicklook = "{scene}.png"')
    assert statuses() == {"a": "failed", "b, c": "done", "d": "done"}


@pytest.mark.parametrize("name", ["height/a.tif", "scenes.csv", "job.toml", "out/a_t.tif"])
def test_the_report_takes_the_place_of_nothing_that_the_job_needs(name):
    job(WITH_TABLE)
    Path("job/scenes.csv").write_text("scene,kappa\na,1")
    assert "an input or another output" in command(
        f"batch job/job.toml --overwrite --report job/{name}", 1
    )


def test_one_mistake_in_many_scenes_is_not_repeated_for_each():
    for number in range(9):
        height(str(number), 1)
    job(JOB.replace(",units=m", ""))
    assert "and 7 more failed with: path needs units" in command("batch job/job.toml", 1)
