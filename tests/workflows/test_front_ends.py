"""Python, a command and a batch save in one way, and each spells the options in its own."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError
from propagate.job.tags import read_recipe
from propagate.node import Node
from propagate.workflows import writers
from propagate.workflows.options import RUN_OPTIONS
from propagate_cli.main import cli
from propagate_pipelines import run_batch
from tests.formats.test_identity import tiff, vrt
from tests.support import SCENE, command, listing, packed_scene

INPUTS = '[inputs]\nkappa = "kappa.tif"\npath = "path.tif"\n'


def job(output="c.tif", options="", inputs=INPUTS):
    text = f'model = "transmittance"\noutput = "{output}"\n{inputs}[options]\n{options}'
    Path("job.toml").write_text(text)
    return "job.toml"


def test_all_three_write_the_same_file():
    packed_scene()
    result = propagate.transmittance("kappa.tif", "path.tif")
    propagate.save(result, "a.tif", dtype="uint16", co={"compress": "LZW"}, verify="full")
    command(f"{SCENE} -o b.tif -t uint16 --co COMPRESS=LZW --verify full")
    run_batch(job(options='dtype = "uint16"\nco = ["COMPRESS=LZW"]\nverify = "full"'))
    assert Path("a.tif").read_bytes() == Path("b.tif").read_bytes()
    recipe = read_recipe("a.tif")
    assert read_recipe("c.tif") == recipe | {
        "job": "job.toml",
        "key_count": recipe["key_count"] + 1,
    }
    np.testing.assert_array_equal(propagate.open("c.tif"), propagate.open("a.tif"))


def test_every_keyword_of_save_is_a_declared_option_that_commands_have_too():
    of_python_alone = {"result", "path", "progress", "storage_options"}
    keywords = set(inspect.signature(propagate.save).parameters) - of_python_alone
    assert keywords < set(RUN_OPTIONS)
    assert all(RUN_OPTIONS[name].help in propagate.save.__doc__ for name in keywords)
    of_any_run = {name for name, option in RUN_OPTIONS.items() if option.group != "fit"}
    assert of_any_run < {parameter.name for parameter in cli.commands["calc"].params}


def test_creation_options_are_tried_once_and_not_for_a_scene_that_is_up_to_date(monkeypatch):
    packed_scene()
    trials, real = [], writers.try_options
    monkeypatch.setattr(writers, "try_options", lambda *args: trials.append(1) or real(*args))
    command(f"{SCENE} -o b.tif --co COMPRESS=LZW")
    assert len(trials) == 1
    for _ in range(2):
        run_batch(job(options='co = ["COMPRESS=LZW"]'))
    assert len(trials) == 2


def test_each_front_end_spells_an_option_its_own_way():
    packed_scene()
    Path("c.tif").write_text("mine")
    with pytest.raises(PropagateError, match="Add `overwrite=True` to"):
        propagate.save(propagate.transmittance("kappa.tif", "path.tif"), "c.tif")
    assert "Add --overwrite to" in command(f"{SCENE} -o c.tif", 1)
    assert "Add --overwrite to" in command(f"batch {job()}", 1)
    loss = 'quantity = "loss-db"\ndtype = "uint8"'
    assert "give `output_range`" in command(f"batch {job('d.tif', loss)}", 1)
    assert "give --output-range" in command(f"{SCENE} -o d.tif --quantity loss-db -t uint8", 1)


def test_a_warning_is_respelt_on_the_terminal():
    packed_scene()
    printed = command(f"{SCENE} -o t.tif -t uint8 --output-range 0:0.1 --report r.json -q")
    assert "Widen --output-range." in printed
    assert "Widen `output_range`." in json.loads(Path("r.json").read_text())["warnings"][0]


def test_what_lies_behind_the_like_file_is_an_input_too():
    tiff(1), tiff(2, "grid.tif"), vrt("grid.vrt", "grid.tif")
    assert "also an input" in command("calc a a=a.tif --like grid.vrt -o grid.tif --overwrite", 1)


def test_an_inputs_world_file_is_not_cleared_away_with_an_earlier_output():
    tiff(1, "a.tiff", profile="baseline", tfw="yes")
    Path("a.tiff.aux.xml").unlink(missing_ok=True)
    tiff(2, "a.tif")
    assert "a.tfw is also an input" in command("calc a a=a.tiff -o a.tif --overwrite", 1)
    assert "a.tfw" in listing()


@pytest.mark.parametrize("line", ["--overwrite", "--overwrite --dry-run"])
def test_no_scene_replaces_a_source_of_another_scenes_vrt(line):
    tiff(1, "tiles/a.tif"), tiff(2, "other.tif")
    vrt("in/a.vrt", "../other.tif"), vrt("in/b.vrt", "../tiles/a.tif")
    job("tiles/{scene}.tif", inputs='[inputs]\noptical_depth = "in/{scene}.vrt"\n')
    assert "both an input and an output" in command(f"batch job.toml {line}", 1)


def test_a_batchs_report_replaces_no_source_of_a_vrt():
    tiff(1), vrt("a.vrt", "a.tif")
    job(inputs='[inputs]\noptical_depth = "a.vrt"\n')
    assert "an input" in command("batch job.toml --overwrite --report a.tif", 1)


def test_a_batchs_dry_run_finds_what_its_run_would():
    packed_scene()
    Path("c.tif").mkdir()
    assert "is a folder" in command(f"batch {job()} --overwrite --dry-run", 1)


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "kappa": st.sampled_from(
                ["0.1", "0.3dB/m", "kappa.tif,units=1/m", "kappa.tif,units=1/km,clip=0:"]
            ),
            "path": st.sampled_from(["path.tif,units=m", "path.tif,nodata=7,fill=2,units=ft"]),
        },
        optional={"angle": st.just("35deg"), "passes": st.sampled_from([1, 2])},
    ),
    st.sampled_from([None, "mean", "max"]),
)
def test_a_command_a_job_and_python_give_one_node(arguments, statistic):
    packed_scene((2, 6, 7))
    options = {"reduce": statistic} if statistic else {}
    words = " ".join(f"--{key} {value}" for key, value in (arguments | options).items())
    command(f"transmittance {words} -o a.tif --overwrite")
    lines = [f"inputs.{key} = {value!r}" for key, value in arguments.items()]
    lines += [f"options.{key} = {value!r}" for key, value in options.items()]
    Path("job.toml").write_text("\n".join(['model = "transmittance"', 'output = "b.tif"', *lines]))
    command("batch job.toml --overwrite")
    result = propagate.transmittance(**arguments)
    propagate.save(
        propagate.reduce(result, statistic) if statistic else result, "c.tif", overwrite=True
    )
    first, *others = (read_recipe(f"{name}.tif")["nodes"] for name in "abc")
    assert others == [first, first]
    assert Node.from_json(first).to_json() == first
