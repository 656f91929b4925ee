"""`average`, `sum`, and `bilinear` that shrinks."""

import numpy as np
import pytest
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate.formats.geotiff import tiles as tiff_tiles
from propagate.ops.regrid.warp import WarpSource
from tests.ops.regrid import rasters
from tests.ops.regrid.rasters import PAIRS, UTM, metres, verified, write_pair
from tests.support import assert_close, assert_same_bits, command, read

pytestmark = pytest.mark.filterwarnings("ignore:.*of the target grid")

steps = st.sampled_from([0.4, 1.0, 2.0, 2.5, 3.0, 7.31, 60.0])
starts = st.sampled_from([0.0, 1.0, -0.1, -1.5, 3.37])


@settings(max_examples=30)
@given(steps, steps, starts, starts, st.booleans(), st.sampled_from(["average", "sum"]))
def test_weights_are_the_areas_that_cells_share(across, down, left, top, is_flipped, method):
    shape = min(9, int(44 / down) + 1), min(9, int(54 / across) + 1)
    target = UTM.moved(Affine(across, 0, left, 0, down, top), shape)
    source = UTM.moved(rasters.FLIP) if is_flipped else UTM
    values = write_pair(source, target)
    assert_close(verified(method), rasters.by_area(values, source, target, method == "sum"))


@pytest.mark.parametrize(
    "pair", [name for name in PAIRS if "disc" not in name and "pole" not in name]
)
def test_a_sum_shares_out_each_pixel_in_any_projection(pair):
    source, target = PAIRS[pair]
    target = target.moved(Affine.scale(target.shape[1] / 9, target.shape[0] / 8), (8, 9))
    values = write_pair(source, target)
    assert_close(verified("sum"), rasters.by_area(values, source, target, True), rtol=1e-5)


@pytest.mark.parametrize(
    "pair", ["rotated target", "rotated source", "seam in degrees", "source past 180"]
)
def test_an_average_is_exact_for_any_two_grids_in_one_system(pair):
    source, target = PAIRS[pair]
    target = target.moved(Affine.scale(6.1), (9, 11))
    values = write_pair(source, target)
    assert_close(verified("average"), rasters.by_area(values, source, target, False))


def test_a_sum_into_another_projection_keeps_the_total():
    values = write_pair(UTM, rasters.degrees(14.99, 45.16, 1.3e-3, (17, 27)))
    assert np.nansum(verified("sum")) == pytest.approx(np.nansum(values), rel=1e-6)


def test_a_cell_around_a_pole_has_no_outline_and_is_nodata():
    rasters.GLOBE.write("a.tif", np.ones(rasters.GLOBE.shape, "u1"))
    metres("EPSG:3413", -2.5e5, 2.5e5, 1e5, (5, 5)).write("like.tif")
    assert np.argwhere(np.isnan(verified("sum"))).tolist() == [[2, 2]]


@pytest.mark.parametrize(("factor", "width"), [(3, 520), (10, 520), (2, 1100)])
def test_sums_of_ones_are_exact_in_every_column(factor, width):
    source = metres(UTM.crs, 5e5, 5e6, 0.25, (2 * factor, width * factor))
    source.write("a.tif", np.ones(source.shape, "u1"))
    source.moved(Affine.scale(factor), (2, width)).write("like.tif")
    assert (verified("sum") == factor**2).all()


@pytest.mark.parametrize(("method", "expected"), [("average", 15), ("rms", 350**0.5), ("sum", 900)])
def test_a_cell_that_overhangs_the_source_counts_its_edge_once(method, expected):
    values, source = np.full((10, 30), 10, "f4"), metres(UTM.crs, 5e5, 5e6, 1, (10, 30))
    values[:, 0] = 40
    (
        source.write("a.tif", values),
        source.moved(Affine(10, 0, -4, 0, 10, 0), (1, 4)).write("like.tif"),
    )
    assert propagate.open("a.tif", like="like.tif", resampling=method)[0, 0] == pytest.approx(
        expected
    )


def test_rounding_in_a_transform_puts_no_sliver_into_an_empty_cell():
    source = rasters.degrees(7.1, 50.3, 0.00833333, (12, 120))
    values = np.ones(source.shape, "f4")
    values[:, 60:66] = np.nan
    source.write("a.tif", values), rasters.degrees(7.1, 50.3, 0.05, (2, 20)).write("like.tif")
    assert_close(
        verified("sum"), np.tile(np.where(np.arange(20) == 10, np.nan, 36), (2, 1)), rtol=0
    )


@pytest.mark.parametrize(("across", "down"), [(2, 2), (3.3, 1.7), (4.5, 0.6)])
def test_bilinear_that_shrinks_widens_as_gdal_s_does(across, down):
    target = UTM.moved(Affine(across, 0, 0.27, 0, down, -0.31), (int(40 / down), int(50 / across)))
    values = write_pair(UTM, target)
    scales = {"XSCALE": min(1, 1 / across), "YSCALE": min(1, 1 / down)}
    assert_close(verified("bilinear"), rasters.by_gdal(values, UTM, target, "bilinear", **scales))


@pytest.mark.parametrize("method", ["average", "sum", "bilinear"])
def test_reading_in_pieces_changes_no_bit_and_bounds_each_read(monkeypatch, limit, method):
    source = metres(UTM.crs, 5e5, 5e6, 1, (150, 170))
    target = source.moved(Affine.scale(41.3), (4, 5))
    write_pair(
        source, target, bands=(2,), tiled=True, blockxsize=16, blockysize=16, interleave="band"
    )
    opened = propagate.open("a.tif", like="like.tif", resampling=method)
    expected, sizes, real = opened.values, [], tiff_tiles.read

    def counted(*args):
        sizes.append((codes := real(*args))[0].size)
        return codes

    limit(resampled_source=2000)
    limit(resampled_piece=1024)
    limit(longest_run=32)
    monkeypatch.setattr(tiff_tiles, "read", counted)
    assert_same_bits(propagate.open("a.tif", like="like.tif", resampling=method).values, expected)
    assert_close(verified(method, num_threads=2), expected)
    assert max(sizes) <= 2000


@pytest.mark.parametrize("method", ["nearest", "bilinear", "average", "cubic"])
def test_a_cube_that_stores_its_bands_together_is_read_once(monkeypatch, method):
    source = metres(UTM.crs, 5e5, 5e6, 1, (300, 300))
    write_pair(source, source.moved(Affine.scale(0.7), (420, 420)), bands=(30,), interleave="pixel")
    calls, real = [], tiff_tiles.read
    monkeypatch.setattr(tiff_tiles, "read", lambda *args: calls.append(args[2:]) or real(*args))
    command(f"calc a a=a.tif --like like.tif --resampling {method} -o o.tif")
    assert all(len(bands) == 30 for bands, _, _ in calls)
    pixels = sum((r.stop - r.start) * (c.stop - c.start) for _, r, c in calls)
    assert pixels < 1.3 * 300**2


@pytest.mark.parametrize(
    "method", ["cubic", "cubic_spline", "lanczos", "mode", "min", "med", "rms", "average"]
)
def test_the_other_methods_are_gdal_s_and_are_said_not_to_be_covered(method):
    source, target = UTM, rasters.degrees(15.002, 45.152, 5e-4, (15, 30))
    values = write_pair(source, target)
    shown = command(f"calc a a=a.tif --like like.tif --resampling {method} -o o.tif")
    assert f"not covered: a (its decoding and its resampling ({method})" in shown
    expected = rasters.by_gdal(values, source, target, method)
    assert (np.isnan(read("o.tif")) == np.isnan(expected)).all()
    assert np.nanmedian(abs(read("o.tif") / expected - 1)) < 0.02
    assert "not covered" in command("verify o.tif")


EASE = metres("EPSG:6933", -17_367_530.45, 7_314_540.83, 34_735_060.9 / 96, (40, 96))
SOUTH_POLE = metres("EPSG:3976", -3.95e6, 4.35e6, 1e5, (83, 79))


def cosine_of_longitude(place):
    return 100 * np.cos(
        np.radians(rasters.positions(rasters.degrees(-180, 90, 1, (180, 360)), place)[1] - 180)
    )


@pytest.mark.parametrize("method", ["average", "max", "bilinear"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (rasters.degrees(-180, 90, 1, (180, 360)), SOUTH_POLE),
        (rasters.degrees(0, 90, 1, (180, 360)), SOUTH_POLE),
        (EASE, rasters.degrees(0, 90, 5, (36, 72))),
    ],
)
def test_gdal_never_joins_the_two_sides_of_a_seam_or_a_cut(source, target, method):
    source.write("a.tif", cosine_of_longitude(source)), target.write("like.tif")
    found = propagate.open("a.tif", like="like.tif", resampling=method).values
    if target is SOUTH_POLE:
        assert np.isfinite(found).mean() > 0.999
        found[35:52, 31:48] = np.nan  # where a pixel spans many longitudes
    elif method == "bilinear":
        assert np.isnan(found[0]).all()  # it ends at 85°
    assert np.nanmax(abs(found - cosine_of_longitude(target))) < 15


@pytest.mark.parametrize(
    ("target", "tolerance"),
    [
        (rasters.degrees(0, 90, 5, (36, 72)), 1e-5),
        (metres(rasters.SINUSOIDAL, -20_015_109, 10_007_554, 400_302.18, (50, 100)), 0.02),
    ],
)
def test_a_global_sum_loses_nothing_at_a_cut_and_takes_nothing_from_off_the_earth(
    target, tolerance
):
    source = EASE if target.crs == "EPSG:4326" else rasters.degrees(-180, 60, 4, (30, 90))
    source.write("a.tif", np.ones(source.shape, "u1")), target.write("like.tif")
    assert np.nansum(verified("sum")) == pytest.approx(np.prod(source.shape), rel=tolerance)


def test_gdal_gets_all_of_a_rotated_source_across_the_antimeridian():
    source = rasters.degrees(170, 10, 0.5, (40, 50)).moved(Affine.rotation(20))
    (
        source.write("a.tif", np.ones(source.shape, "u1")),
        rasters.degrees(-180, 90, 1, (180, 360)).write("like.tif"),
    )
    nearest, bilinear = (
        propagate.open("a.tif", like="like.tif", resampling=m).values
        for m in ("nearest", "bilinear")
    )
    assert (np.isnan(nearest) == np.isnan(bilinear)).all()


def test_gdal_is_given_little_more_than_a_small_source(monkeypatch):
    write_pair(UTM, rasters.degrees(12.51, 47.65, 1, (5, 5)))
    sizes, real = [], WarpSource._warp
    monkeypatch.setattr(
        WarpSource, "_warp", lambda *args: sizes.append(args[1].size) or real(*args)
    )
    for method in ("bilinear", "average"):
        values = propagate.open("a.tif", like="like.tif", resampling=method).values
        assert np.isfinite(values).sum() == 1
    assert max(sizes) <= 42 * 52


@pytest.mark.parametrize(
    ("units", "of_power"), [("amplitude", np.sqrt), ("dB", lambda power: 10 * np.log10(power))]
)
def test_a_model_s_signal_is_resampled_as_power(units, of_power):
    power = np.random.default_rng(0).gamma(1, 0.1, (8, 12))
    source = metres(UTM.crs, 5e5, 5e6, 10, power.shape)
    source.write("a.tif", of_power(power))
    line = f"attenuate --signal a.tif,units={units} --kappa 0 --path 1 --res 40 -o t.tif"
    assert "as power" in command(f"{line} --resampling average")
    assert_close(read("t.tif"), of_power(power.reshape(2, 4, 3, 4).mean((1, 3))))
    assert "passed" in command("verify t.tif")
