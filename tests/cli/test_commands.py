import inspect
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate.engine.program import Program
from propagate.models.catalog import COMMANDS
from propagate_cli.main import cli
from tests.support import SCENE, command, finish, listing, packed_scene, start


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


@pytest.mark.parametrize("words", [["--help"], ["transmittance", "--help"], ["calc", "-h"]])
def test_help_imports_no_numpy(words):
    loaded = modules_after(f"from propagate_cli.main import cli; cli({words})")
    assert "propagate.models.catalog" in loaded
    assert "numpy" not in loaded


def test_neither_the_import_nor_a_geotiff_run_loads_cupy_dask_or_xarray():
    packed_scene()
    words = [*SCENE.split(), "-o", "t.tif", "--backend", "cpu"]
    loaded = modules_after(
        f"from propagate import *; from propagate_cli.main import cli; cli({words})"
    )
    assert "t.tif" in listing()
    assert loaded.isdisjoint({"cupy", "dask", "distributed", "pandas", "xarray"})


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_nor_does_a_run_from_store_to_store(suffix):
    dates = np.array(["2020-01-01", "2020-01-02", "2020-02-01"], "M8[ns]")
    coords = {"time": dates, "lat": [2.0, 1.0], "lon": [5.0, 6.0]}
    propagate.save(xr.DataArray(np.ones((3, 2, 2)), coords, name="k"), f"k{suffix}")
    words = f"calc 2*k k=k{suffix},time=2020-01 --reduce mean --backend cpu -o t{suffix}".split()
    loaded = modules_after(f"from propagate_cli.main import cli; cli({words})")
    assert f"t{suffix}" in listing()
    assert loaded.isdisjoint({"dask", "pandas", "rasterio", "xarray"})


@pytest.mark.parametrize("name", cli.commands)
def test_each_commands_help_has_an_example(name):
    assert f"Example:\n    propagate {name}" in command(f"{name} --help")


@pytest.mark.parametrize("name", [*COMMANDS, "calc", "fit correct"])
def test_the_short_help_has_the_operands_and_an_example_but_no_options_of_a_run(name):
    text = command(f"{name} -h")
    assert f"Example:\n  propagate {name.split()[0]}" in text
    assert "--output" in text
    assert "--chunks" not in text
    assert len(text.splitlines()) < len(command(f"{name} --help").splitlines()) / 2
    if name == "fit correct":
        assert all(f"  {option} " in text for option in ("--signal", "--kappa", "--free"))


@pytest.mark.parametrize("name", [*COMMANDS, "calc"])
def test_help_lists_each_option_once_under_a_heading(name):
    _, *parts = re.split(r"^(\w+):\n", command(f"{name} --help"), flags=re.MULTILINE)
    groups = {
        heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", text.partition("\n\n")[0], re.MULTILINE)
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert list(groups) == ["Model", "Selection", "Output", "Running"]
    options = [max(one.opts, key=len) for one in cli.commands[name].params]
    options = [option for option in options if option.startswith("--")]
    assert sorted(one for group in groups.values() for one in group) == sorted([*options, "--help"])
    expected = {"Model": "--let", "Selection": "--aoi", "Output": "--report", "Running": "--help"}
    assert all(option in groups[heading] for heading, option in expected.items())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_its_functions_keywords(name):
    options = {option for parameter in cli.commands[name].params for option in parameter.opts}
    options |= {f"--{option}" for option in options}  # an argument has no dashes
    keywords = inspect.signature(getattr(propagate, name)).parameters
    assert {f"--{keyword.replace('_', '-')}" for keyword in keywords} <= options


def test_the_summary_says_how_inputs_were_decoded_and_what_was_checked():
    packed_scene()
    printed = finish(start(f"{SCENE} -o t.tif --backend cpu"))
    for words in (
        "uint16, scale 1e-05",
        "nodata 255",
        "cpu",
        "of 6,300 pixels",
        "range",
        "passed (sample)",
    ):
        assert words in printed
    assert printed.replace("\n", "").isprintable()
    assert "#" not in printed
    assert command(f"{SCENE} -o u.tif -q") == ""


@pytest.mark.skipif(sys.platform == "win32", reason="uses a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar():
    packed_scene()
    reader, terminal = os.openpty()
    try:
        finish(start(f"{SCENE} -o t.tif", stderr=terminal))
        assert b"#] 100%, 1 of 1 chunks" in os.read(reader, 10_000)
    finally:
        os.close(reader)
        os.close(terminal)


@pytest.mark.parametrize(
    "line",
    [
        "transmittance --kappa 1 --path 1",
        "boltzmann -o t.tif",
        f"{SCENE} -o t.tif --passes 3",
        f"{SCENE} -o t.tif -j 0",
        f"{SCENE} -o t.tif --workers 1 --scheduler absent.json",
    ],
)
def test_bad_usage_exits_2(line):
    assert "Error" in command(line, 2)


def test_a_space_in_an_operand_gets_a_hint():
    assert "write 0.3dB/m" in command("transmittance --kappa 0.3 dB/m --path a.tif -o t.tif", 2)


def test_numbers_alone_are_no_raster():
    assert "must be a raster" in command("transmittance --kappa 1 --path 1 -o t.tif", 1)


def test_a_traceback_comes_only_with_v():
    assert "Traceback" not in command(f"{SCENE} -o t.tif", 1)
    assert "Traceback" in command(f"{SCENE} -o t.tif -v", 1)


def test_the_demo_is_labelled_verified_and_repeatable():
    for _ in range(2):
        printed = command("demo here")
    assert "synthetic" in printed
    assert "passed (full)" in printed
    assert propagate.verify("here/synthetic_transmittance.tif").passed
    assert Path("here/synthetic_transmittance.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_replaces_no_file_of_the_users():
    Path("synthetic_height.tif").write_text("mine")
    assert "not from the demo" in command("demo .", 1)


def test_doctor_fails_when_the_self_test_does(monkeypatch):
    real = Program.compute
    monkeypatch.setattr("propagate_kernels.cuda.availability.why_unavailable", lambda: "as planted")
    assert "passed (full)" in command("doctor")
    monkeypatch.setattr(
        Program, "compute", lambda *args: (c := real(*args))._replace(arrays=[c.arrays[0] * 1.01])
    )
    assert "failed at" in command("doctor", 1)


@pytest.mark.parametrize(
    ("module", "options", "extra"),
    [
        ("netCDF4", "-o t.nc", "netcdf"),
        ("zarr", "-o t.zarr", "zarr"),
        ("matplotlib.figure", "-o t.tif --quicklook t.png", "plot"),
        ("distributed", "-o t.tif --workers 2", "cluster"),
    ],
)
def test_a_missing_optional_dependency_names_its_extra(monkeypatch, module, options, extra):
    packed_scene()
    monkeypatch.setitem(sys.modules, module, None)
    assert f"propagate-raster[{extra}]" in command(f"{SCENE} {options}", 1)
    assert listing() == ["kappa.tif", "path.tif"]


def test_click_expands_no_pattern_on_windows(monkeypatch, capsys):
    packed_scene()
    shutil.copy("path.tif", "path2.tif")
    monkeypatch.setattr("click.core.os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr("sys.argv", ["propagate", "info", "path*.tif"])
    with pytest.raises(SystemExit):
        cli()
    assert "last        path2.tif" in capsys.readouterr().out


def test_a_command_imports_boto3_only_once_rasterio_uses_it():
    packed_scene()
    words = [*SCENE.split(), "-o", "t.tif", "--backend", "cpu"]
    run = f"import propagate_cli.main as m; m.put_off_boto3(); m.cli({words})"
    assert "boto3.session" not in modules_after(run)
    use = "import rasterio.session as s; s.AWSSession(None, False, 'key', 'secret')"
    assert "boto3.session" in modules_after(run.replace(f"m.cli({words})", use))
