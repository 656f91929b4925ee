"""`nearest` and `bilinear`, against exact positions and against GDAL."""

import numpy as np
import pyproj
import pytest
import xarray as xr
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate.ops.regrid.exact import points
from tests.ops.regrid import rasters
from tests.ops.regrid.rasters import GLOBE, PACIFIC, PAIRS, UTM, degrees, verified, write_pair
from tests.support import assert_close, assert_same_bits, command, read

pytestmark = pytest.mark.filterwarnings("ignore:.*of the target grid")
each_method = pytest.mark.parametrize("method", ["nearest", "bilinear"])


@each_method
@pytest.mark.parametrize("pair", PAIRS)
def test_values_are_those_at_the_exact_positions(pair, method):
    values = write_pair(*PAIRS[pair])
    expected = getattr(rasters, method)(values, *PAIRS[pair])
    assert np.isfinite(expected).mean() > 0.2
    assert_close(verified(method), expected, rtol=2e-5)


@settings(max_examples=25)
@given(
    crs=st.sampled_from(
        ["EPSG:3035", "EPSG:3857", "EPSG:3413", "EPSG:6933", "EPSG:32631", "EPSG:2154"]
    ),
    lon=st.floats(-4, 9),
    lat=st.floats(43, 75),
    step=st.sampled_from([1e-5, 1e-3, 0.02, 0.3]),
    angle=st.floats(0, 360),
    is_mirrored=st.booleans(),
    method=st.sampled_from(["nearest", "bilinear"]),
)
def test_any_turned_grid_in_any_projection(crs, lon, lat, step, angle, is_mirrored, method):
    source = degrees(lon - 20.3 * step, lat + 15.7 * step, step, (31, 41))
    x, y = pyproj.Transformer.from_crs("EPSG:4326", crs, always_xy=True).transform(lon, lat)
    size = step * 2e4
    target = rasters.Place(crs, Affine(size, 0, x, 0, size if is_mirrored else -size, y), (70, 90))
    target = target.moved(Affine.rotation(angle)).moved(Affine.translation(-45.2, -35.4))
    values = write_pair(source, target)
    assert_close(verified(method), getattr(rasters, method)(values, source, target), rtol=1e-4)


@each_method
@pytest.mark.parametrize("pair", list(PAIRS)[:5])
def test_nodata_and_edges_follow_gdal(pair, method):
    values = write_pair(*PAIRS[pair])
    expected = rasters.by_gdal(values, *PAIRS[pair], method, XSCALE=1, YSCALE=1)
    found = verified(method)
    is_on_an_edge = np.logical_or(
        *(abs(one - np.rint(one)) < 1e-7 for one in rasters.positions(*PAIRS[pair]))
    )
    assert_close(found[~is_on_an_edge], expected[~is_on_an_edge])


@pytest.mark.parametrize("pair", ["degrees to UTM", "UTM to degrees", "next zone", "sinusoidal"])
def test_across_projections_gdal_agrees_to_its_own_eighth_of_a_pixel(pair):
    source, target = PAIRS[pair]
    rows, columns = np.mgrid[: source.shape[0], : source.shape[1]]
    source.write("a.tif", 9.0 + rows + columns), target.write("like.tif")
    found = verified("bilinear")
    expected = rasters.by_gdal(9.0 + rows + columns, source, target, "bilinear", XSCALE=1, YSCALE=1)
    assert (np.isnan(found) != np.isnan(expected)).mean() < 0.005
    assert np.nanmax(abs(found - expected)) < 0.25


def test_a_centre_on_the_edge_between_two_pixels_takes_the_second():
    source = degrees(7.1, 50.3, 1 / 3600, (60, 80))
    values = write_pair(source, source.moved(Affine.scale(2), (30, 40)))
    assert_close(verified("nearest"), values[1::2, 1::2])


@pytest.mark.filterwarnings("ignore:.*values read are infinite")
def test_an_even_field_stays_exactly_even_and_an_infinity_stays_one():
    source, target = PAIRS["degrees to UTM"]
    values = np.full(source.shape, 0.1, "f4")
    source.write("a.tif", values), target.write("like.tif")
    found = np.asarray(verified("bilinear"))
    assert set(found[~np.isnan(found)].tolist()) == {float(values[0, 0])}
    values[15, 30] = np.inf
    source.write("a.tif", values)
    assert np.isposinf(propagate.open("a.tif", like="like.tif", resampling="bilinear")).any()


@pytest.mark.parametrize("method", ["nearest", "bilinear", "cubic", "average", "sum"])
@pytest.mark.parametrize(
    "change", [Affine.translation(7, -3), Affine(1, 0, -2, 0, -1, 37), Affine(-1, 0, 55, 0, 1, 0)]
)
def test_on_one_lattice_every_method_only_moves_the_window(change, method):
    target = UTM.moved(change, (33, 61))
    values = write_pair(UTM, target, bands=(2,), mask=np.arange(2000).reshape(40, 50) % 7 > 0)
    opened = propagate.open("a.tif")
    assert_close(verified(method), rasters.nearest(opened.values, UTM, target))
    assert values.shape == opened.shape


def test_a_recoded_zero_is_not_found_beyond_the_source():
    (
        UTM.write("a.tif", np.zeros(UTM.shape, "u1")),
        UTM.moved(Affine.translation(45, 0)).write("like.tif"),
    )
    found = verified("nearest", "a.tif,recode=0:3")
    assert (found[:, :5] == 3).all()
    assert np.isnan(found[:, 5:]).all()


@pytest.mark.parametrize(
    "method", ["nearest", "bilinear", "cubic", "lanczos", "average", "max", "sum"]
)
@pytest.mark.parametrize("step", [0.7, 4, 9.5])
def test_no_method_can_tell_where_a_globe_has_its_seam(step, method):
    target = degrees(-30.9 if step != 4 else -30, 50, step, (6, round(60 / step)))
    values = write_pair(PACIFIC, target)
    degrees(-182, 90, 4, (45, 90)).write("rolled.tif", np.roll(values, 45, 1))
    at_seam, away = (
        propagate.open(name, like="like.tif", resampling=method).values
        for name in ("a.tif", "rolled.tif")
    )
    assert_close(at_seam, away, rtol=1e-9)


@pytest.mark.parametrize("method", ["cubic", "average", "max"])
@pytest.mark.parametrize(("source", "pair"), [(PACIFIC, "Greenwich"), (GLOBE, "antimeridian")])
def test_gdal_cannot_tell_where_a_globe_has_its_seam_in_another_projection(source, pair, method):
    target = PAIRS[pair][1].moved(Affine.scale(8), (6, 9))
    values = write_pair(source, target)
    source.moved(Affine.translation(-45, 0)).write("rolled.tif", np.roll(values, 45, 1))
    at_seam, away = (
        propagate.open(name, like="like.tif", resampling=method).values
        for name in ("a.tif", "rolled.tif")
    )
    assert np.isfinite(away).mean() > 0.7
    assert_close(at_seam, away, rtol=1e-6)


def test_a_globe_that_repeats_its_first_column_wraps_too():
    source, target = degrees(-2, 90, 4, (45, 91)), PAIRS["seam in degrees"][1]
    values = write_pair(PACIFIC, target)
    source.write("a.tif", np.hstack([values, values[:, :1]]))
    assert_close(verified("bilinear"), rasters.bilinear(values, PACIFIC, target))


def write_gaussian():
    lat = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(32)[0]))[::-1]
    lon = np.arange(64) * 5.625
    coords = {
        "lat": ("lat", lat, {"units": "degrees_north"}),
        "lon": ("lon", lon, {"units": "degrees_east"}),
    }
    values = 200 + lat[:, None] + 0 * lon
    xr.DataArray(values, coords, name="t").T.to_netcdf("a.nc")
    return lat


@pytest.mark.parametrize("pair", ["seam in degrees", "Greenwich", "antimeridian"])
def test_gaussian_latitudes_are_interpolated_where_they_are(pair):
    write_gaussian()
    target = PAIRS[pair][1]
    target.write("like.tif")
    rows, _ = rasters.positions(degrees(-180, 90, 1, (180, 360)), target)
    assert_close(verified("bilinear", "a.nc"), 200 + 90 - rows)


def test_gaussian_cells_reach_the_poles_and_keep_their_total():
    lat = write_gaussian()
    degrees(-180, 90, 0.9, (200, 400)).write("like.tif")
    assert np.unique(verified("nearest", "a.nc")).tolist() == pytest.approx(200 + lat[::-1])
    degrees(-180, 90, 20, (9, 18)).write("like.tif")
    assert verified("sum", "a.nc").sum() == pytest.approx(200 * 32 * 64, rel=1e-6)
    assert verified("average", "a.nc")[4] == pytest.approx(200)
    assert "uneven axes" in command("calc a a=a.nc --like like.tif --resampling cubic -o p.tif", 1)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "average", "sum", "cubic"])
@pytest.mark.parametrize("pair", ["finer", "rotated target", "over the pole", "Greenwich", "disc"])
def test_chunks_and_threads_change_no_bit(pair, method):
    write_pair(*PAIRS[pair])
    line = f"calc a a=a.tif --like like.tif --resampling {method} --overwrite"
    command(f"{line} -o whole.tif -j 1"), command(f"{line} -o cut.tif --chunks 37 -j 2")
    assert_same_bits(read("cut.tif"), read("whole.tif"))


@each_method
@pytest.mark.parametrize("pair", ["finer", "rotated target", "over the pole", "antimeridian"])
def test_a_window_too_large_to_hold_gives_the_same_bits(limit, pair, method):
    write_pair(*PAIRS[pair], bands=(2,), tiled=True, blockxsize=16, blockysize=16)
    expected = verified(method)
    limit(resampled_source=20)
    limit(resampled_piece=600)
    limit(scattered_block=20)
    limit(scattered_side=16)
    assert_same_bits(verified(method), expected)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "average", "sum"])
@pytest.mark.parametrize("pair", ["finer", "rotated target"])
def test_any_selection_of_a_resampled_stack_is_that_part_of_the_whole(pair, method):
    write_pair(*PAIRS[pair], bands=(3,))
    whole = verified(method)
    opened = propagate.open("a.tif", like="like.tif", resampling=method)
    for index in (
        np.s_[1, 30],
        np.s_[::-1, 3:40:3, ::-2],
        np.s_[:, [31, 2, 31], 20],
        np.s_[2, 30, 21],
    ):
        result = propagate.calc("a", a=opened[index].T)
        assert_same_bits(result.values.astype(float).T, whole[index])
        assert propagate.verify(result).verification.failed == 0
    assert propagate.calc("a", a=opened[:, :0]).values.shape == (3, 0, whole.shape[2])


def test_the_bits_of_a_file_can_be_taken_after_nearest():
    source, target = PAIRS["degrees to UTM"]
    codes = np.random.default_rng(0).integers(0, 2**63, source.shape, "u8")
    source.write("a.tif", codes), target.write("like.tif")
    command("calc ((q>>3)&7)+0.1 q=a.tif --like like.tif --verify full -o o.tif")
    assert_close(read("o.tif"), rasters.nearest((codes >> 3 & 7) + 0.1, source, target))
    message = command("calc q&7 q=a.tif --like like.tif --resampling bilinear -o p.tif", 1)
    assert "resampling=nearest" in message


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize(
    ("pair", "method"),
    [
        ("finer", "nearest"),
        ("degrees to UTM", "bilinear"),
        ("over the pole", "bilinear"),
        ("finer", "sum"),
    ],
)
def test_the_gpu_gives_the_same_bits(pair, method):
    write_pair(*PAIRS[pair], bands=(2,))
    assert_same_bits(verified(method, backend="cuda"), verified(method))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (GLOBE, rasters.Place("EPSG:32633", Affine(30, 0, 3e5, 0, -30, 5.5e6), (9, 700))),
        (GLOBE, rasters.Place("EPSG:32660", Affine(900, 0, 5e5, 0, -900, 5.5e6), (9, 700))),
        (GLOBE, rasters.Place("EPSG:3413", Affine(900, 0, -3e5, 0, -900, 4e3), (9, 700))),
    ],
    ids=["smooth", "across the antimeridian", "past the pole"],
)
def test_the_references_cubics_give_projs_positions(source, target, monkeypatch):
    write_pair(source, target)
    real, errors = points._between_knots, []

    def compared(pixels, row, columns):
        found = real(pixels, row, columns)
        errors.append(abs(np.subtract(found, pixels.position(row, columns))).max())
        return found

    monkeypatch.setattr(points, "_between_knots", compared)
    verified("nearest")
    assert 0 <= max(errors) < 2e-8
