"""Resampling as users ask for it: its options, what it says, and its place in a chain."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning
from propagate_pipelines import run_batch
from tests.ops.regrid import rasters
from tests.ops.regrid.rasters import GLOBE, PAIRS, UTM, degrees, metres, write_pair
from tests.support import assert_close, assert_same_bits, command, read, write

COARSE = UTM.moved(Affine.scale(5), (8, 10))
FINE = UTM.moved(Affine.scale(0.5), (80, 100))


def grid_of(path):
    with rasterio.open(path) as file:
        return file.crs.to_epsg(), tuple(file.transform)[:6], file.shape


def block_means(values):
    return np.nanmean(values.reshape(*values.shape[:-2], 8, 5, 10, 5), (-3, -1))


def test_an_operand_s_own_method_comes_before_the_job_s():
    values = write_pair(UTM, FINE)
    shown = command(
        "calc a-b a=a.tif b=a.tif,resampling=bilinear --like like.tif -o o.tif --verify full"
    )
    expected = rasters.nearest(values, UTM, FINE) - rasters.bilinear(values, UTM, FINE)
    np.testing.assert_allclose(read("o.tif"), expected, atol=2e-6)
    assert "resampled (nearest)" in shown
    assert "resampled (bilinear)" in shown
    assert "passed" in command("verify o.tif")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a=a.tif,resampling=bilinear", "needs a target"),
        ("a=a.tif,resampling=bilinar --like like.tif", "Did you mean 'bilinear'"),
        ("a=a.tif --crs EPSG:99999", "no coordinate system"),
        ("a=a.tif --crs EPSG:4978", "geographic or projected"),
        ("a=a.tif --res 0", "size of a pixel"),
        ("a=a.tif --res 0,5", "size of a pixel"),
        ("a=a.tif --res 1deg", "no unit of EPSG:32633"),
        ("a=a.tif --res 3parsnips", "no unit of"),
        ("a=a.tif --crs EPSG:4326 --res 30m", "no unit of EPSG:4326"),
        ("a=a.tif --crs EPSG:4326 --res 30", "in the degrees of the CRS"),
        ("a=a.tif --res 1e-6", "limit is"),
        ("a=2 --res 30", "need a raster"),
    ],
)
def test_what_makes_no_grid_is_refused(line, words):
    write_pair(UTM, FINE)
    assert words in command(f"calc a {line} -o o.tif", 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--res 100", (32633, (100, 0, 500_000, 0, -100, 5_000_000), (12, 15))),
        ("--res 0.7km", (32633, (700, 0, 499_800, 0, -700, 5_000_100), (2, 3))),
        ("--res 50x100", (32633, (50, 0, 500_000, 0, -100, 5_000_000), (12, 30))),
        ("--crs EPSG:4326 --res 0.01", (4326, (0.01, 0, 15, 0, -0.01, 45.16), (2, 2))),
        ("--like like.tif --res 300", (32633, (300, 0, 499_800, 0, -300, 5_000_100), (2, 2))),
    ],
)
def test_a_grid_without_a_file_starts_on_a_multiple_of_its_resolution(options, expected):
    write_pair(UTM, UTM._replace(shape=(10, 10)))
    GLOBE.write("globe.tif", np.ones(GLOBE.shape, "u1"))
    command(f"calc g*a g=globe.tif a=a.tif {options} -o o.tif")
    code, transform, shape = grid_of("o.tif")
    assert (code, shape) == (expected[0], expected[2])
    assert transform == pytest.approx(expected[1])
    assert "passed" in command("verify o.tif")


@pytest.mark.filterwarnings("ignore:.*of the target grid")
def test_a_crs_alone_keeps_the_area_of_a_pixel_and_the_extent_goes_round_the_globe():
    assert np.diff(propagate.open(UTM.write("a.tif"), crs=3035).x)[0] == 30
    across = propagate.open(PAIRS["projected past 180"][0].write("b.tif"), crs="EPSG:4326", res=1)
    assert (across.x.min(), across.x.max()) == (174.5, 193.5)
    polar = propagate.open(rasters.ARCTIC.write("c.tif"), crs="EPSG:4326", res="1 deg")
    assert (polar.sizes["x"], polar.y.max()) == (360, 89.5)


def test_a_job_file_takes_a_crs_and_a_resolution_and_notices_a_change():
    values = write_pair(UTM, FINE)
    job = 'model = "calc"\nformula = "a"\noutput = "o.tif"\ninputs.a = "a.tif,resampling=average"\n'
    Path("job.toml").write_text(job + "options = { crs = 32633, res = 20 }")
    assert [run_batch("job.toml").scenes[0].status for _ in "12"] == ["done", "skipped"]
    Path("job.toml").write_text(job + "options = { res = [10, 10] }")
    assert run_batch("job.toml").scenes[0].status == "done"
    assert_close(read("o.tif")[:117:3, :147:3], values[:39, :49])


def test_flags_keep_their_values_under_the_job_s_method_and_refuse_one_of_their_own():
    write_pair(UTM, FINE)
    flags = np.arange(2000).reshape(UTM.shape).astype("u1") % 3 * 32
    UTM.write("q.tif", flags, tags={"units": "class-flag"})
    line = "calc where(q==0,a,0) a=a.tif --like like.tif -o o.tif --overwrite"
    assert "resampled by nearest" in command(f"{line} q=q.tif --resampling bilinear")
    assert (read("o.tif") > 0).sum() == ((flags == 0) & np.isfinite(read("a.tif"))).sum() * 4
    assert "passed" in command("verify o.tif")
    assert "classes or flags" in command(f"{line} q=q.tif,resampling=bilinear", 1)
    selected = propagate.open("q.tif")[2:]
    with pytest.raises(PropagateError, match="classes or flags"):
        propagate.open(selected, like="like.tif", resampling="average")


def test_a_map_with_a_legend_is_one_of_classes():
    FINE.write("like.tif")
    with rasterio.open(UTM.write("cover.tif"), "r+") as file:
        file.write_colormap(1, {0: (0, 99, 0, 255)})
    assert "classes" in command("calc c c=cover.tif --like like.tif --resampling cubic -o o.tif")


def test_whole_numbers_that_a_formula_tests_for_equality_are_not_interpolated_silently():
    FINE.write("like.tif"), UTM.write("q.tif")
    line = "q=q.tif --like like.tif --resampling bilinear -o o.tif --overwrite"
    assert "resampling=nearest" in command(f"calc where(q==0,1,2) {line}")
    assert "resampling=nearest" not in command(f"calc where(q>0,1,2) {line}")


def lonlat_array():
    coords = {"lat": 45.3 - 0.1 * np.arange(5), "lon": 14.8 + 0.1 * np.arange(6)}
    array = xr.DataArray(np.ones((5, 6, 2)), coords, ("lat", "lon", "level"))
    return array.assign_attrs(crs="EPSG:4326")


def test_the_result_has_the_target_s_dimensions():
    on_utm = propagate.open(lonlat_array(), like=UTM.write("a.tif"))
    assert (on_utm.dims, set(on_utm.coords)) == (("level", "y", "x"), {"y", "x", "spatial_ref"})
    back = propagate.open(GLOBE.write("b.tif", np.ones(GLOBE.shape)), like=lonlat_array())
    assert back.dims == ("lat", "lon")
    assert propagate.save(back, "o.nc").passed
    assert propagate.verify("o.nc").passed


def test_an_input_that_covers_a_part_of_the_target_is_named():
    write_pair(UTM, UTM.moved(Affine.translation(25, 0)))
    with pytest.warns(PropagateWarning, match="a.tif covers only about 50% of the target"):
        propagate.open("a.tif", like="like.tif")
    with pytest.warns(PropagateWarning, match="covers under 1%"):
        speck = propagate.open("a.tif", like=GLOBE.write("globe.tif"), resampling="sum")
    assert float(speck.sum()) == pytest.approx(np.nansum(read("a.tif")))


def test_a_shift_of_datum_that_proj_lacks_is_said():
    degrees(14, 46, 0.1, (20, 20))._replace(crs="EPSG:4007").write("unnamed.tif")
    degrees(14, 46, 0.1, (20, 20))._replace(crs="EPSG:4157").write("tobago.tif")
    degrees(14.5, 45.5, 0.07, (9, 9))._replace(crs="EPSG:4819").write("like.tif")
    with pytest.warns(PropagateWarning, match="knows no shift"):
        propagate.open("tobago.tif", like="like.tif")
    propagate.open("unnamed.tif", like="like.tif")  # a warning here would be an error


def test_the_average_can_come_after_the_exponential_by_every_route():
    expected = block_means(np.exp(-0.2 * write_pair(UTM, COARSE)))
    command("calc t t==exp(-0.2*h),resampling=average --let h=a.tif --like like.tif -o o.tif")
    assert_close(read("o.tif"), expected)
    assert "not covered" not in command("verify o.tif")
    result = propagate.open(
        propagate.transmittance(0.1, "a.tif"), like="like.tif", resampling="average"
    )
    report = propagate.save(result, "p.tif")
    assert (report.passed, report.verification.detail) == (True, "")
    assert_close(read("p.tif"), expected)
    assert propagate.verify("p.tif").passed


@pytest.mark.filterwarnings("ignore:.*of the target grid")
@pytest.mark.parametrize("method", ["nearest", "bilinear", "average", "sum"])
@pytest.mark.parametrize("pair", ["finer", "rotated target"])
def test_a_resampled_chain_has_the_bits_of_its_saved_steps(pair, method):
    write_pair(*PAIRS[pair], bands=(3,))
    profile = propagate.column("a.tif", 0.1, cumulative=True)
    propagate.save(profile, "step.tif")
    for name, source in (("fused.tif", profile), ("apart.tif", "step.tif")):
        resampled = propagate.open(source, like="like.tif", resampling=method)
        again = propagate.open(resampled, like="a.tif", resampling=method)
        total = propagate.column(propagate.calc("x", x=again), 3.0)
        assert propagate.save(total, name, verify="full").passed
    assert_same_bits(read("fused.tif"), read("apart.tif"))
    assert propagate.verify("fused.tif").passed


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("method", "count"), [("nearest", 1), ("average", 2)])
def test_what_a_model_counts_is_counted_through_its_resampling(method, count, dtype):
    heights = np.ones(UTM.shape, "f4")
    heights[2, 2] = heights[10, 10] = heights[11, 10] = -1
    UTM.write("h.tif", heights), COARSE.write("like.tif")
    Path("job.toml").write_text(f"""
        model = "calc"
        formula = "t"
        output = "o.tif"
        options = {{ like = "like.tif", resampling = "{method}", dtype = "{dtype}" }}
        steps.t = {{ model = "transmittance", inputs = {{ kappa = 0.1, path = "h.tif" }} }}
    """)
    (scene,) = run_batch("job.toml").scenes
    assert {name: n for name, n in scene.report.counts.items() if n} == {"t.negative_path": count}


@pytest.mark.parametrize("chunks", [None, 13])
def test_the_user_s_array_is_resampled_as_its_file_is(chunks):
    write_pair(UTM, FINE)
    array = propagate.open("a.tif").compute()
    array = array.chunk(chunks) if chunks else array
    result = propagate.calc(
        "a+b", a=propagate.open(array, like="like.tif", resampling="bilinear"), b="like.tif"
    )
    assert propagate.save(result, "o.tif", verify="full").passed
    assert_close(read("o.tif"), rasters.bilinear(array.values, UTM, FINE))


def test_the_sigma_of_a_resampled_file_is_taken_on_the_target():
    write_pair(UTM, FINE)
    line = "transmittance --kappa 0.1 --path a.tif --like like.tif --resampling bilinear -o o.tif"
    command(f"{line} --sigma path=0.5 --sigma-output s.tif --report r.json")
    assert_close(read("s.tif"), read("o.tif") * 0.1)
    assert json.loads(Path("r.json").read_text())["sigma"]["verification"]["status"] == "passed"


def test_a_wide_target_is_cut_into_patches_that_meet():
    source, target = degrees(10, 46, 0.01, (200, 900)), metres(UTM.crs, 2e5, 5e6, 30, (3, 17_000))
    values = write_pair(source, target)
    assert_close(rasters.verified("bilinear"), rasters.bilinear(values, source, target), rtol=2e-5)


@pytest.mark.filterwarnings("ignore:.*of the target grid")
def test_a_grid_around_a_globe_goes_round_it_once_and_all_the_way():
    degrees(-1, 60, 2, (60, 180)).write("a.tif", np.ones((60, 180), "u1"))
    assert float(propagate.open("a.tif", res=5, resampling="sum").sum()) == pytest.approx(10_800)
    with pytest.warns(PropagateWarning, match="wider than the globe"):
        mercator = propagate.open("a.tif", crs=3857, res="100km", resampling="sum")
    assert (mercator.x.min(), mercator.x.max()) == (-20_050_000, 20_050_000)
    polar = propagate.open(GLOBE.write("b.tif"), crs=3413, res="200km")
    assert 30 < polar.sizes["x"] < 80


def test_coarsening_onto_cells_that_all_get_a_value_is_no_cause_for_a_warning():
    UTM.write("a.tif", np.ones(UTM.shape))
    assert "warning" not in command("calc a a=a.tif --res 700 --resampling average -o o.tif")


def test_classes_that_are_recoded_are_amounts():
    with rasterio.open(
        UTM.write("c.tif", np.arange(2000).reshape(40, 50).astype("u1") % 2), "r+"
    ) as file:
        file.write_colormap(1, {0: (0, 99, 0, 255)})
    heights = propagate.open(
        "c.tif", recode={1: 10}, like=COARSE.write("like.tif"), resampling="average"
    )
    assert np.unique(heights).tolist() == [4, 6]


def test_xarray_finds_the_target_s_own_coordinates():
    coords = {"lat": np.arange(40, 50, 0.1)[::-1], "lon": np.arange(350, 370, 0.1) % 360}
    target = xr.DataArray(np.ones((100, 200)), coords, attrs={"crs": "EPSG:4326"})
    assert (propagate.open(GLOBE.write("a.tif"), like=target) * target).shape == target.shape


def test_a_method_that_has_no_effect_is_not_passed_over():
    write_pair(UTM, FINE)
    assert "only gives the grid" in command(
        "calc a a=a.tif --like like.tif,resampling=sum -o o.tif", 1
    )
    line = (
        "calc a a==h*g,resampling=average --let h=a.tif --let g=like.tif --like like.tif -o o.tif"
    )
    assert "must share one" in command(line, 1)
    with pytest.warns(PropagateWarning, match="does nothing"):
        propagate.open("a.tif", resampling="average")


@pytest.mark.parametrize(
    "line",
    [
        "transmittance --kappa 0.1 --path a.tif",
        "attenuate --signal a.tif --kappa 0.1 --path 1",
        "correct --signal a.tif --kappa 0.1 --path 1 --angle 9deg --air-mass kasten-young",
        "invert --transmittance a.tif",
        "column --kappa a.tif --thickness 1",
        "boltzmann --energy a.tif --beta 1",
    ],
)
def test_every_model_takes_a_resolution_without_a_file(line):
    write("a.tif", np.full((2, 4, 4), 0.5, "f4"))
    assert "passed" in command(f"{line} --res 20 -o o.tif")
    assert grid_of("o.tif")[2] == (2, 2)


@pytest.mark.parametrize("mask", ["", 'mask = "t=keep.tif,keep=1"'])
def test_a_step_whose_operand_has_a_method_is_computed_on_the_jobs_grid(mask):
    heights = np.random.default_rng(0).random((8, 8), "f4")
    coarse = {"transform": Affine(20, 0, 500_000, 0, -20, 5_000_000)}
    write("h.tif", heights)
    write("k.tif", np.full((4, 4), 0.5, "f4"), **coarse)
    write("keep.tif", np.tri(4, dtype="u1"), **coarse)
    Path("job.toml").write_text(f"""
        model = "calc"
        formula = "x"
        inputs.x = "=3 * t"
        output = "o.tif"
        steps.t.model = "transmittance"
        steps.t.inputs = {{kappa = "k.tif", path = "h.tif,resampling=average"}}
        [options]
        like = "k.tif"
        {mask}
    """)
    command("batch job.toml")
    expected = 3 * np.exp(-heights.reshape(4, 2, 4, 2).mean((1, 3), float))
    assert_close(read("o.tif"), np.where(np.tri(4), expected, np.nan) if mask else expected)
    assert "passed" in command("verify o.tif")
