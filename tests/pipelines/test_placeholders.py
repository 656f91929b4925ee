"""A cell is one value wherever it goes, and no output of a job becomes its input."""

import os
from pathlib import Path

import numpy as np
import pytest

from propagate_pipelines import run_batch
from tests.support import command, listing, posix_only, read, write

TWOS = np.full((3, 4), 2, "f4")


def job(body, cell=None, output="{id}.tif"):
    table = ""
    if cell is not None:
        Path("s.csv").write_text(f'id,k\nt,"{cell}"\n')
        table = 'scenes="s.csv"\n'
    Path("job.toml").write_text(f'model="calc"\noutput="{output}"\n{table}{body}')
    return "job.toml"


@pytest.mark.parametrize(
    ("body", "cell", "expected"),
    [
        ('formula="a*{k}**2"', "-3", 18),
        ('formula="a*{k}"', "1+2", 6),
        ('formula="12/{k}/a"', "2*3", 1),
        ('formula="a*1e{k}"', "-1", 0.2),
        ('formula="{k}"', "a+1", 3),
        ('formula="where(a {k} 1, 5, 0)"', ">", 5),
        ('formula="a {k}"', "+3", 5),
        ('formula="{k}(a*8)"', "sqrt", 4),
        ('formula="b"\ninputs.b="=a*{k}**2,clip={k}:"', "-3", 18),
        ('formula="b"\nlet.b="=a*{k}**2"', "-3", 18),
        ('formula="s"\nsteps.s={model="calc",formula="a*{k}**2"}', "-3", 18),
        ('formula="a"\nmask="=a<{k}**2"', "-3", 2),
        ('formula="b"\ninputs.b="a.tif"\nmask="b==a<{k}**2"', "-3", 2),
    ],
)
def test_a_cell_is_one_term_of_a_formula(body, cell, expected):
    write("a.tif", TWOS)
    assert run_batch(job(f'{body}\nlet.a="a.tif"', cell)).passed
    np.testing.assert_allclose(read("t.tif"), expected, 1e-6)


@pytest.mark.parametrize(
    ("operand", "cell"),
    [
        ("in/{k}.tif", "?"),
        ("in/{k}_*.tif", "*"),
        ("in/{k}", "a.tif,scale=2"),
        ("in/a.tif,scale={k}", "2,offset=1"),
        ("[1, {k}]", "2.5, 3"),
    ],
)
def test_a_cell_adds_no_wildcard_key_or_entry(operand, cell):
    write("in/a.tif", TWOS)
    path = job(f'formula="a"\ninputs.a="{operand}"', cell)
    assert "put the whole operand in one column" in command(f"batch {path}", 1)


def test_a_cell_may_be_a_whole_operand():
    write("in/a.tif", TWOS)
    assert run_batch(job('formula="a"\ninputs.a="{k},offset=1"', "in/*.tif,scale=2")).passed
    assert (read("t.tif") == 5).all()


@posix_only
@pytest.mark.parametrize("folder", ["plot?", "plot*", "{date:%Y}", "plot[1]"])
def test_a_folder_that_looks_like_a_pattern_is_itself(folder, monkeypatch):
    for other in ("plot1", "2020"):
        write(f"{other}/in/1.tif", 7 * TWOS)
    write(f"{folder}/in/2.tif", TWOS)
    if "{" not in folder:
        assert run_batch(job('formula="a"\ninputs.a="{k}/in/*.tif"', folder)).passed
        assert (read("t.tif") == 2).all()
    monkeypatch.chdir(folder)
    command("calc a a=in/*.tif -o t.tif")
    assert (read("t.tif") == 2).all()
    assert "passed" in command("verify t.tif")
    assert "no such file" in command("info in/1.tif", 1)


@posix_only
@pytest.mark.parametrize(
    ("pattern", "output"),
    [
        ("link/*.tif", "-o tiles/0.tif"),
        ("tiles/*.tif", "-o link/0.tif"),
        ("years/*/*.tif", "-o tiles/0.tif"),
        ("link/*", "-o t.tif --quicklook tiles/t.png"),
    ],
)
def test_no_link_lets_an_output_match_a_pattern(pattern, output):
    write("tiles/1.tif", TWOS)
    os.mkdir("years")
    os.symlink("tiles", "link")
    os.symlink("../tiles", "years/2020")
    assert "matches the pattern" in command(f"calc a a={pattern} {output}", 1)
    assert listing("tiles") == ["1.tif"]


def test_no_output_matches_another_scenes_pattern():
    write("a/1.tif", TWOS)
    write("b/1.tif", TWOS)
    Path("s.csv").write_text("source,target\na,b\nb,c\n")
    path = job('formula="a"\nscenes="s.csv"\ninputs.a="{source}/*.tif"', output="{target}/t.tif")
    assert "matches the pattern" in command(f"batch {path}", 1)
    assert listing("b") == ["1.tif"]


@pytest.mark.parametrize(
    ("source", "output"), [("{id}.tif", "{id}_t.tif"), ("{id}/a.tif", "{id}_t/a.tif")]
)
def test_an_output_whose_source_is_gone_is_no_scene(source, output):
    for name in "ab":
        write(source.format(id=name), TWOS)
    path = job(f'formula="2*a"\ninputs.a="{source}"', output=output)
    assert run_batch(path).counts["done"] == 2
    os.remove(source.format(id="b"))
    assert [(one.scene, one.status) for one in run_batch(path).scenes] == [("a", "skipped")]
    os.remove(source.format(id="a"))
    assert "other than this job's own outputs" in command(f"batch {path}", 1)


def test_a_job_takes_what_it_made_under_another_name(monkeypatch):
    write("in/x.tif", TWOS)
    write("out/y_a.tif", TWOS)
    assert run_batch(job('formula="a"\ninputs.a="in/{id}.tif"', output="out/{id}_a.tif")).passed
    second = job('formula="a"\ninputs.a="out/{id}_a.tif"', output="out/{id}_b.tif")
    monkeypatch.delattr("propagate_pipelines.jobs.written_by")  # no input is opened to plan
    assert run_batch(second).counts["done"] == 2
