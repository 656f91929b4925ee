"""What the manual and the examples show does run."""

import importlib
import inspect
import operator
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import rioxarray  # noqa: F401
import shapely
import xarray as xr
from affine import Affine
from rasterio.enums import Resampling

import propagate
from propagate.node import KINDS, NodeKind
from propagate_pipelines import run_batch
from tests.docs.pages import assert_prints_what_it_shows, blocks, commands_in, run_page
from tests.ops.points.clouds import write_forest
from tests.ops.seasons import days, write_days
from tests.ops.test_at_points import points_at
from tests.ops.test_zones import write_zones
from tests.support import ROOT, UTM, assert_close, command, read, start, write

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHAPE = (24, 30)


@pytest.fixture
def products():
    """Small files that are stored as the real products are."""
    random = np.random.default_rng(0)

    def codes(low, high, dtype, shape=SHAPE):
        return random.uniform(low, high, shape).astype(dtype)

    lai = np.where(random.random(SHAPE) < 0.1, 253, codes(0, 70, "u1")).astype("u1")
    write(
        "lai.tif",
        lai,
        nodata=255,
        tags={"scale_factor": 0.1, "valid_range": "0, 100", "units": "m^2/m^2"},
    )
    write("height.tif", codes(0, 30, "u1"), nodata=255)
    write("dem.tif", codes(800, 802, "f4"))
    write("kappa.tif", codes(0, 9000, "u2"), edit={"scales": [1e-5]})
    coarse = Affine(20, 0, 500_000, 0, -20, 5_000_000)
    write("vv.tif", codes(-20, -5, "f4", (12, 15)), transform=coarse)
    write("incidence.tif", codes(30, 45, "f4"))
    write("aod.tif", codes(100, 9000, "i2"), tags={"scaling_factor": 1e-4, "unit": "dimensionless"})
    write("layers.tif", codes(0, 0.3, "f4", (3, *SHAPE)))
    write("landsat_st_b10.tif", codes(38_000, 46_000, "u2"), nodata=0)
    coords = {
        "time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"),
        "latitude": ("latitude", [50, 49.75], {"units": "degrees_north"}),
        "longitude": ("longitude", [7, 7.25], {"units": "degrees_east"}),
    }
    era5 = xr.DataArray(codes(270, 300, "f8", (2, 2, 2)), coords, name="t2m", attrs={"units": "K"})
    packing = {"dtype": "i2", "scale_factor": 0.002, "add_offset": 280.0, "_FillValue": -32767}
    era5.to_netcdf("era5.nc", encoding={"t2m": packing})


@pytest.mark.parametrize(
    "name", ["products.md", "chains.md", "physics.md", "inputs.md", "regridding.md", "outputs.md"]
)
def test_the_commands_run_and_pass_verification(name, products):
    lines = commands_in("".join(blocks(ROOT / "docs" / name, "console")))
    assert lines
    for line in lines:
        printed = command(line)
        assert "passed" in printed or line.startswith("info")
        assert "warning" not in printed
    if name == "inputs.md":
        assert_close(read("per_kilometre.tif"), read("per_metre.tif"))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("docs/xarray.md", "north.tif"),
        ("docs/troubleshooting.md", "two_way.tif"),
        ("docs/api.md", "two_way.tif"),
        ("docs/chains.md", "loss.tif"),
        ("docs/outputs.md", "both.nc"),
    ],
)
def test_the_python_runs(name, output, products):
    code = "\n".join(blocks(ROOT / name, "python"))
    subprocess.run([sys.executable, "-c", code], check=True)
    assert propagate.verify(output).passed


def test_the_page_on_reductions_runs(products):
    Path("era5.nc").rename("t2m_2020.nc")
    with pytest.warns(propagate.PropagateWarning, match="partly|only"):
        exec("\n".join(blocks(ROOT / "docs/reductions.md", "python")), {})
    assert propagate.verify("rate.zarr").passed


def test_the_page_on_tables_runs():
    for folder in ("lai", "aod"):
        write_days(folder + "/{:%Y%m%d}.tif", days("2021-04-03", "2021-04-20"))
    write_zones([shapely.box(1, 1, 5, 5)], "fields.gpkg", **UTM)
    points_at([1.5, 3.5], [2.5, 2.5], "stations.csv", date="2021-04-20", measured=0.3)
    page = ROOT / "docs/tables.md"
    exec("\n".join(blocks(page, "python")), {})
    for line in commands_in("".join(blocks(page, "console"))):
        assert "passed" in command(f"{line} --overwrite")


def test_the_page_on_conventions_shows_what_is_printed(products):
    assert_prints_what_it_shows(run_page(ROOT / "docs/conventions.md", {}))


def test_each_counterpart_of_an_xarray_method_gives_its_values_and_is_verified(products):
    page = (ROOT / "docs/xarray.md").read_text(encoding="utf-8")
    table = page.partition("| In place of | Write |")[2].partition("\n\n")[0]
    rows = [
        [re.findall("`(.*?)`", cell) for cell in row.split("|")[1:3]] for row in table.split("\n")
    ]
    pairs = [pair for row in rows[2:] for pair in zip(*row, strict=True)]
    assert len(pairs) == 9
    codes = np.where(read("lai.tif") > 100, np.nan, read("lai.tif"))
    for factor, day in enumerate(("20200101", "20200111", "20200201"), 1):
        write(f"h_{day}.tif", 0.1 * factor * codes)
    height = propagate.open("h_{date:%Y%m%d}.tif", units="m")
    t = propagate.transmittance("0.3 dB/m", height)
    other = propagate.open("vv.tif").expand_dims(time=np.array(["2020-01-04"], "M8[ns]"))
    names = {
        "np": np,
        "propagate": propagate,
        "Resampling": Resampling,
        "t": t,
        "height": height,
        "other": other,
    }
    for theirs, ours in pairs:
        result = eval(ours, names)
        assert propagate.verify(result).passed, ours
        expected = eval(theirs, names | {"t": t.rio.write_nodata(np.nan)})
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, err_msg=ours)


def test_the_page_on_lidar_runs():
    Path("tiles").mkdir()
    write_forest("tiles/a.laz")
    page = ROOT / "docs/lidar.md"
    for line in commands_in("".join(blocks(page, "console"))):
        assert "passed" in command(line)
    exec(blocks(page, "python")[0], {})


def test_the_example_of_a_new_model_is_one():
    namespace = {}
    exec(blocks(ROOT / "docs/architecture.md", "python")[0], namespace)
    report = propagate.verify(namespace["gaps"], lai=np.array([2.0]), angle="60 deg")
    assert report.passed
    assert report.max == pytest.approx(np.exp(-2))


def test_the_example_of_a_new_operation_is_one(monkeypatch):
    module = types.ModuleType("propagate.ops.change")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(KINDS, "change", NodeKind("ops.change.from_node"))
    exec("".join(blocks(ROOT / "docs/architecture.md", "python")[1:]), vars(module))
    depths = np.random.default_rng(0).random((3, 40, 50), np.float32)
    write("depths.tif", depths)
    result = module.change_of(propagate.transmittance(optical_depth="depths.tif"), "band")
    assert propagate.save(result, "t.tif", verify="full").passed
    assert propagate.verify("t.tif").passed
    exact = np.exp(-2 * depths.astype(float))
    np.testing.assert_allclose(result, exact - exact[0], atol=2e-7)


def test_the_files_and_names_in_the_architecture_exist():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    text = text.replace("models/gaps.py", "").replace("ops/change.py", "")
    for path in re.findall(r"`(\w+/[\w/.]*)`", text):
        assert (ROOT / path).exists() or (ROOT / "propagate" / path).exists(), path
    for name, path in re.findall(r"`([\w.]+)` in `([\w/]+)\.py`", text):
        assert operator.attrgetter(name)(
            importlib.import_module(f"propagate.{path}".replace("/", "."))
        )


def test_the_public_names_are_exactly_those_in_the_manual():
    documented = re.findall(
        r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert sorted(documented) == sorted(propagate.__all__)
    assert all(getattr(propagate, name) for name in propagate.__all__)
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed = re.findall(r"^::: propagate\.(\w+)$", reference, re.MULTILINE)
    assert sorted([*listed, "__version__"]) == sorted(propagate.__all__)


@pytest.mark.parametrize("name", [name for name in propagate.__all__ if name[0].islower()])
def test_a_docstring_describes_every_parameter(name):
    function = getattr(propagate, name)
    section = inspect.getdoc(function).partition("Parameters\n----------\n")[2]
    headings = re.findall(r"^\S[^:\n]*", section, re.MULTILINE)
    described = {word for line in headings for word in re.findall(r"\w+", line)}
    assert described == set(inspect.signature(function).parameters)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_in_the_checkout(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    if page.parent.name == "docs":
        assert f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")


def test_the_job_files_run():
    shutil.copytree(ROOT / "examples", "jobs")
    Path("jobs/manual.toml").write_text(blocks(ROOT / "docs/clusters.md", "toml")[0])
    Path("jobs/chain.toml").write_text(blocks(ROOT / "docs/chains.md", "toml")[0])
    for scene in ("north", "south"):
        write(f"jobs/aod/{scene}.tif", np.full(SHAPE, 0.2, "f4"))
        write(f"jobs/height/{scene}.tif", np.full(SHAPE, 9, "u1"))
        write(f"jobs/vv/{scene}.tif", np.full(SHAPE, -12, "f4"))
    done = [
        run_batch(f"jobs/{name}.toml", overwrite=True).counts["done"]
        for name in ("canopy", "backscatter", "manual", "chain")
    ]
    assert done == [2, 2, 2, 2]


def test_the_notebook_runs_to_a_verified_cog_with_plots():
    notebook = nbformat.read(ROOT / "examples/vegetation_correction.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=180, resources={"metadata": {"path": "."}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in data for data in shown) == 2
    assert any("passed (full)" in data.get("text/html", "") for data in shown)
    assert "1 of 1 chunks" in printed
    assert float(re.search(r"signal: (\S+) dB", printed)[1]) < 0.01
    assert propagate.verify("scene/soil.tif").passed


def test_the_gpu_benchmark_runs(cupy):
    cases = "host device mean calls radius_max"  # a process for `scene` has no simulated GPU
    process = start(
        f"{cases} --pixels 4096 --rounds 1", module="tests.cuda.simulation benchmarks.gpu"
    )
    printed = process.communicate()[0]
    names = "composed CuPy", "cupy.fuse", "device copy", "bus's limit", "the gather", "a chain"
    assert all(name in printed for name in (*names, "all CPU cores", "resident"))
    assert printed.count("against the faster back end: ") == 6
    assert "Traceback" not in printed
