"""What a release stored still opens, and what it offered is still there."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import propagate
from propagate.job.tags import read_tags
from propagate_pipelines import run_batch
from tests.ops.regrid.rasters import Place, bilinear
from tests.release.interface import pinned_interface, public_interface
from tests.release.record import save_from_python
from tests.support import assert_close, assert_same_bits, command, read

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))

OF_UNEQUAL_CELLS = {
    "out/average_in_degrees.tif",
    "out/mean_along_latitude.nc",
    "out/mean_with_bounds.nc",
    "out/std_with_bounds.zarr",
}
"""0.2.0 took their cells for the same size."""

pytestmark = pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed")


def in_every_release(*patterns):
    found = [
        pytest.param(release, name, id=f"{release.name}/{name}")
        for release in RELEASES
        for pattern in patterns
        for path in sorted(release.glob(pattern))
        if not (name := path.relative_to(release).as_posix()).endswith(".aux.xml")
    ]
    assert found
    return pytest.mark.parametrize(("release", "name"), found)


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def copy_here(release):
    shutil.copytree(release, ".", dirs_exist_ok=True)


def variables_of(name):
    """The operand for each result in an output."""
    return [f"{name},var={var}" for var in ("t", "loss")] if "dataset" in name else [name]


def is_bilinear(name):
    """Its revision has been raised since each release that is pinned."""
    return '"bilinear"' in read_tags(name).get("propagate_recipe", "")


def is_by_period(name):
    """Its periods now have the bounds of their data."""
    return '"month"' in read_tags(name).get("propagate_recipe", "")


def assert_same_values(output, release):
    for name in variables_of(output):
        now, then = propagate.open(name), propagate.open(f"{release}/{name}")
        assert now.attrs == then.attrs
        if "float64" in name:  # NumPy's own exp differs in the last digit between processors
            assert_close(now.values, then.values, rtol=1e-14)
        elif "reprojected" in name and release.name == "0.1.0":  # its positions were approximate
            rasters = "in/degrees.tif", "in/kappa.tif"
            assert_close(now.values, bilinear(read(rasters[0]), *map(Place.of, rasters)))
            assert_close(then.values, now.values, rtol=1e-3)
        elif output in OF_UNEQUAL_CELLS:
            assert now.shape == then.shape
            assert (now.values != then.values).any()
        elif "laea" in name and sys.platform == "win32":
            # GDAL warps this one, and its build for Windows places the pixels a little otherwise.
            assert "not covered" in str(propagate.verify(name).verification)
            assert_close(now.values, then.values, rtol=1e-4)
        elif is_bilinear(output):
            last_place = np.spacing(np.nanmax(abs(then.values)))
            np.testing.assert_allclose(now.values, then.values, rtol=0, atol=4 * last_place)
        else:
            assert_same_bits(now.values, then.values)


def keys_of(document):
    """Every path of keys through nested JSON."""
    if isinstance(document, list):
        return set().union(*map(keys_of, document))
    if not isinstance(document, dict):
        return set()
    return {(key, *rest) for key, value in document.items() for rest in {(), *keys_of(value)}}


@in_every_release("out/*", "batch/*")
def test_a_stored_output_verifies(release, name):
    copy_here(release)
    for operand in variables_of(name):
        verification = propagate.verify(operand).verification
        if "float64" in name:
            assert "matches the reference back end" in verification.detail
        elif release.name == "0.1.0" and '"like"' in read_tags(name)["propagate_recipe"]:
            assert verification.status == "unverified"
            assert "revision 0 of regrid" in verification.detail
        elif is_bilinear(name):
            assert verification.status == "unverified"
            assert "revision 1 of bilinear resampling" in verification.detail
        elif name in OF_UNEQUAL_CELLS or is_by_period(name):
            assert verification.status == "unverified"
            assert "which is now 2" in verification.detail
        else:
            assert verification.status == "passed"
            compared = verification.checked + verification.inconclusive
            assert compared == np.isfinite(propagate.open(operand).values).sum()


@pytest.mark.parametrize(
    ("output", "changed"),
    [
        ("out/plain.tif", "in/height.tif"),
        ("out/sidecars.tif", "in/sidecars.tif.msk"),
        ("out/rate.tif", "in/t2m.zarr/t2m/.zattrs"),
    ],
)
@each_release
def test_a_stored_output_still_knows_its_inputs(release, output, changed):
    copy_here(release)
    with open(changed, "ab") as file:
        file.write(b" ")
    assert "has changed since" in command(f"verify {output}", 1)


@in_every_release("*.toml")
def test_a_stored_job_reruns_without_overwrite_and_is_then_up_to_date(release, name):
    copy_here(release)
    rerun = run_batch(name, report="rerun.json")
    assert rerun.passed, rerun
    # The recipes of 0.1.0 say too little of their inputs, and no picture is pinned.
    if release.name != "0.1.0" and "quicklook" not in Path(name).read_text():
        for scene in rerun.scenes:
            is_outdated = is_bilinear(scene.output) or is_by_period(scene.output)
            assert (scene.status == "skipped") != is_outdated
    for scene in rerun.scenes:
        assert scene.verification.status == "passed"
        assert_same_values(scene.output, release)
    assert {scene.status for scene in run_batch(name).scenes} == {"skipped"}

    for scene in run_batch(name, overwrite=True, report="rerun.json").scenes:
        assert_same_values(scene.output, release)
    stored = Path("reports", name).with_suffix(".json")
    assert keys_of(json.loads(stored.read_text())) <= keys_of(
        json.loads(Path("rerun.json").read_text())
    )


@each_release
def test_the_same_commands_give_the_same_bits_and_reports(release):
    copy_here(release)
    shutil.rmtree("out")
    Path("out").mkdir()
    for line in Path("commands.txt").read_text().splitlines():
        command(line)
        if "--report" in (words := shlex.split(line)):
            name = words[words.index("--report") + 1]
            now, then = (json.loads((folder / name).read_text()) for folder in (Path(), release))
            assert keys_of(then) <= keys_of(now)
            for key in ("quantity", "units", "pixels", "valid", "min", "max", "counts"):
                assert now[key] == then[key]
    save_from_python()
    for path in release.glob("out/*"):
        if path.suffix != ".xml":
            assert_same_values(f"out/{path.name}", release)


def test_equal_weights_give_the_bits_of_0_2_0():
    copy_here(RELEASES[1])
    for line in Path("commands.txt").read_text().splitlines():
        if (output := line.split()[-1]) in OF_UNEQUAL_CELLS and "--reduce" in line:
            command(f"{line} --weights none --overwrite")
            then = propagate.open(RELEASES[1] / output)
            assert_same_bits(propagate.open(output).values, then.values)


@each_release
def test_the_same_commands_give_the_same_bits_on_a_gpu(release, cupy):
    copy_here(release)
    shutil.rmtree("out")
    Path("out").mkdir()
    for line in Path("commands.txt").read_text().splitlines():
        if "--backend" not in line and "float64" not in line:
            assert "cuda" in command(f"{line} --backend cuda")
            words = shlex.split(line)
            assert_same_values(words[words.index("-o") + 1], release)


@each_release
def test_nothing_public_has_gone(release):
    copy_here(release)
    now = public_interface(propagate.verify("out/plain.tif"), run_batch("formula.toml"))
    assert sorted(set(pinned_interface(release)) - set(now)) == []


@each_release
def test_no_key_of_a_job_file_has_gone(release):
    for key in (release / "job_keys.txt").read_text().split():
        job = {"model": '"calc"', "output": '"o.tif"', "inputs": "{}"} | {key: "2020-01-01"}
        Path("job.toml").write_text("\n".join(f"{name} = {text}" for name, text in job.items()))
        assert f"{key.removeprefix('options.')} must be" in command("batch job.toml", 1)
