"""A DEM's slopes, against geodesics and vector algebra, and against gdaldem."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pyproj
import pytest
from affine import Affine

import propagate
from benchmarks import peers
from propagate import PropagateError, PropagateWarning, VerificationError, transmittance
from propagate.ops.terrain import ground, rise
from propagate_pipelines import run_batch
from tests.models.test_geometry import direction
from tests.ops.seasons import at, checked
from tests.support import assert_close, assert_same_bits, command, read, write

SHAPE = (31, 41)
DEPTH = {"optical_depth": 1, "passes": 1, "quantity": "total-optical-depth", "angle": "40 deg"}
LOSS = "transmittance --optical-depth 0.3 --angle 30deg --azimuth 100deg"
GRIDS = {
    "UTM, far from its meridian": ("EPSG:32633", Affine(10, 0, 790_000, 0, -10, 7_000_000)),
    "degrees": ("EPSG:4326", Affine(2e-4, 0, 20, 0, -1e-4, -62)),
    "degrees, south up": ("EPSG:4326", Affine(2e-4, 0, 179.997, 0, 1e-4, 45)),
    "polar stereographic": ("EPSG:3413", Affine(10, 0, 900_000, 0, -10, 400_000)),
    "near the south pole": ("EPSG:3031", Affine(1, 0, 30_000, 0, -1, -20_000)),
    "feet": ("EPSG:2263", Affine(30, 0, 1_000_000, 0, -30, 200_000)),
    "Mercator": ("EPSG:3857", Affine(20, 0, 1e6, 0, -20, 8e6)),
    "sinusoidal": ("+proj=sinu +R=6371007", Affine(10, 0, 8e6, 0, -10, 5e6)),
    "rotated": ("EPSG:32633", Affine(8, 6, 500_000, 6, -8, 5_000_000)),
}


def from_the_middle(crs, transform):
    """Each pixel's distance on the ground, its bearing, and how far north has turned."""
    rows, columns = np.mgrid[: SHAPE[0], : SHAPE[1]] + 0.5
    a, b, c, d, e, f = tuple(transform)[:6]
    crs = pyproj.CRS(crs)
    to_degrees = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    lon, lat = to_degrees.transform(a * columns + b * rows + c, d * columns + e * rows + f)
    out, back, distance = crs.get_geod().inv(lon * 0 + lon[15, 20], lat * 0 + lat[15, 20], lon, lat)
    return distance, out, back + 180 - out


def air_mass(slope, aspect, azimuth):
    normal = direction(slope, aspect)
    beam = direction(40, azimuth).reshape(3, 1, 1)
    return normal[2] / (normal * beam).sum(axis=0)


def inner(values):
    return np.asarray(values)[..., 1:-1, 1:-1]


@pytest.mark.parametrize("name", GRIDS)
def test_a_tilted_plane_and_a_cone_have_their_air_mass_on_any_grid(name):
    crs, transform = GRIDS[name]
    distance, bearing, turn = from_the_middle(crs, transform)
    tangent = np.tan(np.radians(25))
    plane = 8000 - tangent * distance * np.cos(np.radians(bearing - 130))
    write("plane.tif", plane / 0.3048, crs=crs, transform=transform)
    write("cone.tif", 8000 - tangent * distance, crs=crs, transform=transform)
    for azimuth in (20, 290):
        geometry = DEPTH | {"azimuth": f"{azimuth} deg"}
        found = checked(transmittance(**geometry, dem="plane.tif,units=ft"))
        assert np.isnan(found).sum() == found.size - inner(found).size
        assert_close(inner(found), inner(air_mass(25, 130 + turn, azimuth)), 1e-6)
        found = checked(transmittance(**geometry, dem="cone.tif,units=m"))
        is_far = inner(distance > 0.7 * distance.max())  # Horn's differences round off its tip
        assert_close(
            inner(found)[is_far], inner(air_mass(25, bearing + turn, azimuth))[is_far], 2e-3
        )


def hills(shape=(70, 90)):
    rows, columns = np.mgrid[: shape[0], : shape[1]]
    noise = np.random.default_rng(0).random(shape)
    heights = (3000 + 40 * np.sin(rows / 11) * np.cos(columns / 13) + noise).astype("f4")
    heights[30:33, 40] = np.nan
    return heights


@pytest.mark.skipif(peers.find("gdaldem") is None, reason="needs gdaldem; see GDAL_PREFIX")
def test_the_slopes_are_those_of_gdaldem():
    """On the equator of a map that is true there, since gdaldem knows no scale and no north."""
    place = {"crs": "+proj=merc +R=6371000", "transform": Affine(10, 0, 0, 0, -10, 350)}
    write("dem.tif", hills() - 3000, nodata=np.nan, **place)
    environment = os.environ | peers.environment("gdaldem", None)
    for name in ("slope", "aspect"):
        subprocess.run(
            [peers.find("gdaldem"), name, "-q", "dem.tif", f"{name}.tif"],
            check=True,
            env=environment,
        )
    command(f"{LOSS} --dem dem.tif,units=m -o ours.tif")
    command(f"{LOSS} --slope slope.tif,units=deg --aspect aspect.tif,units=deg -o theirs.tif")
    assert_close(read("ours.tif"), read("theirs.tif"), 1e-5)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        GRIDS["UTM, far from its meridian"],
        GRIDS["degrees"],
        ("EPSG:3031", Affine(10, 0, 36_000, 0, -10, 0)),  # a polynomial for each tile
        ("EPSG:3031", Affine(10, 0, -2_000, 0, -10, 2_000)),  # and none, around the pole
    ],
)
def test_no_seam_between_chunks_or_selections(crs, transform):
    write("dem.tif", hills((530, 600)) / 10, crs=crs, transform=transform)
    command(f"{LOSS} --dem dem.tif,units=m -o whole.tif")
    command(f"{LOSS} --dem dem.tif,units=m --chunks 197 -o parts.tif")
    whole = read("whole.tif").astype("f4")
    assert_same_bits(read("parts.tif").astype("f4"), whole)
    dem = propagate.open("dem.tif", units="m", chunks=300)
    lazy = transmittance(optical_depth=0.3, angle="30 deg", azimuth="100 deg", dem=dem)
    for index in (np.s_[::-1, 505:], np.s_[3:60:7, [599, 4, 4, 0]], np.s_[31, 30:50], np.s_[:0]):
        assert_same_bits(lazy[index].values, whole[index])
    assert_same_bits(lazy.T.values, whole.T)


def test_a_halo_that_is_off_by_one_fails(monkeypatch):
    write("dem.tif", hills())
    real = rise.halo_of

    def one_too_short(*args):
        halo = real(*args)
        return halo._replace(picks=(*halo.picks[:-1], halo.picks[-2]))

    monkeypatch.setattr(rise, "halo_of", one_too_short)
    assert "failed at" in command(f"{LOSS} --dem dem.tif,units=m --chunks 32 -o t.tif", 3)


def test_a_scale_that_is_interpolated_wrongly_fails(monkeypatch):
    write("dem.tif", hills())
    real = ground.Ground._fit
    monkeypatch.setattr(ground.Ground, "_fit", lambda *args: real(*args) * 0.9996)
    with pytest.raises(VerificationError):
        propagate.save(transmittance(**DEPTH, dem="dem.tif,units=m", azimuth="9 deg"), "t.tif")


def test_large_packed_heights_keep_their_differences():
    codes = (np.arange(41) * 3 + 8_000_000)[None].repeat(9, 0).astype("i4")
    place = {"crs": "+proj=merc +R=6371000", "transform": Affine(0.01, 0, 0, 0, -0.01, 0)}
    write("dem.tif", codes, edit={"scales": [1e-3]}, **place)
    found = checked(transmittance(**DEPTH, dem="dem.tif,units=m", azimuth="270 deg"))
    assert_close(
        inner(found), np.full((7, 39), 1 / (np.cos(np.radians(40)) + 0.3 * np.sin(np.radians(40))))
    )


def test_a_dem_of_tiles_or_under_a_mask_or_computed():
    heights = hills()
    write("dem.tif", heights), write("qc.tif", np.isfinite(heights).astype("u1"))
    write("a_1.tif", heights[:, :50]), write("a_2.tif", heights[:, 50:], transform=at(0, 50))
    write("filled.tif", np.nan_to_num(heights))
    command(f"{LOSS} --dem dem.tif,units=m -o expected.tif")
    assert np.isnan(read("expected.tif")[29:34, 39:42]).all()
    for dem, words in (
        ("a_?.tif,units=m", "2 files"),
        ("filled.tif,units=m --mask dem=qc.tif,keep=1", "removed 3 values"),
        ("=2*half,units=m --let half=dem.tif,scale=0.5", "passed"),
    ):
        assert words in command(
            f"{LOSS} --dem {dem} --chunks 40 --verify full -o t.tif --overwrite"
        )
        assert_same_bits(read("t.tif"), read("expected.tif"))
        assert propagate.verify("t.tif").passed


def test_a_dem_in_degrees_under_a_scene_in_utm():
    crs, transform = "EPSG:4326", Affine(2e-4, 0, 14.999, 0, -1e-4, 45.1545)
    distance, bearing, _ = from_the_middle(crs, transform)
    write(
        "dem.tif",
        900 - np.tan(np.radians(25)) * distance * np.cos(np.radians(bearing - 130)),
        crs=crs,
        transform=transform,
    )
    write("like.tif", np.ones((15, 20), "u1"))
    dem = propagate.open("dem.tif", units="m", like="like.tif", resampling="bilinear")
    found = checked(transmittance(**DEPTH, dem=dem, azimuth="20 deg"))
    assert_close(inner(found), air_mass(25, np.full((13, 18), 130), 20), 1e-4)
    with pytest.warns(PropagateWarning, match="resampling=bilinear"):
        transmittance(
            **DEPTH, dem=propagate.open("dem.tif", units="m", like="like.tif"), azimuth="0 deg"
        )


def test_a_global_dem_has_no_seam():
    heights = np.random.default_rng(0).uniform(0, 1e5, (18, 36))
    for name, west in (("a.tif", 0), ("b.tif", -180)):
        write(
            name,
            np.roll(heights, west // 10, 1),
            crs="EPSG:4326",
            transform=Affine(10, 0, west, 0, -10, 90),
        )
    first, second = (
        checked(transmittance(**DEPTH, dem=f"{name}.tif,units=m", azimuth="70 deg"))
        for name in "ab"
    )
    assert np.isfinite(first[1:-1]).all()
    assert_close(first, np.roll(second, 18, 1))


def test_a_dem_in_every_model_in_a_job_and_under_a_gradient():
    write("dem.tif", hills()), write("h.tif", np.full((2, 70, 90), 9, "u1"))
    geometry = {"angle": "30 deg", "azimuth": "100 deg", "dem": "dem.tif,units=m"}
    t = transmittance(0.02, "h.tif", **geometry)
    seen = propagate.attenuate(0.5, 0.02, "h.tif", **geometry)
    valid = t.values * 0 + 1
    assert_close(checked(propagate.correct(seen, 0.02, "h.tif", **geometry)), 0.5 * valid)
    assert_close(checked(propagate.invert(t, kappa=0.02, **geometry)), 9 * valid)
    assert_close(checked(propagate.gradient(t, "path")), t.values * np.log(t.values) / 9)
    assert propagate.verify(propagate.uncertainty(t, {"azimuth": "1 deg"})).passed
    with pytest.raises(PropagateError, match="a DEM's slopes"):
        propagate.gradient(t, "dem")
    in_memory = propagate.open("dem.tif", units="m").compute().T
    assert_same_bits(
        transmittance(0.02, 9, **geometry | {"dem": in_memory}).T,
        transmittance(0.02, 9, **geometry),
    )
    inputs = "".join(f'{name} = "{value}"\n' for name, value in geometry.items())
    Path("job.toml").write_text(
        'model = "transmittance"\noutput = "t.tif"\n'
        f'[inputs]\nkappa = 0.02\npath = "h.tif"\n{inputs}'
    )
    assert [run_batch("job.toml").scenes[0].status for _ in "12"] == ["done", "skipped"]
    assert_same_bits(read("t.tif").astype("f4"), t.values)


@pytest.mark.parametrize("regridding", [{}, {"res": 5, "resampling": "bilinear"}])
def test_the_gpu_gives_the_same_bits(cupy, regridding):
    write("dem.tif", hills((34, 45)))
    dem = propagate.open("dem.tif", units="m", **regridding)
    geometry = DEPTH | {"azimuth": "100 deg", "dem": dem}
    assert_same_bits(
        transmittance(**geometry, backend="cuda"), transmittance(**geometry, backend="cpu")
    )


@pytest.mark.parametrize("crs", [None, 'LOCAL_CS["site",UNIT["metre",1]]'])
def test_a_dem_that_does_not_say_where_north_is_is_refused(crs):
    write("dem.tif", hills(), crs=crs)
    assert "where north is" in command(f"{LOSS} --dem dem.tif,units=m -o t.tif", 1)


RISING_EAST = 1 / (np.cos(np.radians(40)) - 0.3 * np.sin(np.radians(40)))
TRUE_TO_SCALE = "+proj=merc +R=6371000"
FROM_THE_EAST = DEPTH | {"azimuth": "90 deg"}


def write_ramp(name="dem.tif", left=0, top=900, has_void=False, **options):
    """It rises by 0.3 to the east, in pixels of 30 m."""
    heights = np.tile(0.3 * (left + 30 * np.arange(60.0)), (60, 1))
    heights[28:31, 28:31] += np.nan if has_void else 0
    place = {"crs": TRUE_TO_SCALE, "transform": Affine(30, 0, left, 0, -30, top)}
    write(name, heights, edit={"units": ["m"]}, **place | options)


@pytest.mark.filterwarnings("ignore:.*covers")
@pytest.mark.parametrize(
    ("method", "res", "least_valid"),
    [("bilinear", 10, 0.9), ("bilinear", 7, 0.9), ("bilinear", 90, 0.55), ("average", 120, 0.55)],
)
def test_the_rims_of_a_resampled_dem_have_no_slope(method, res, least_valid):
    write_ramp(has_void=True)
    dem = propagate.open("dem.tif", res=res, resampling=method)
    for heights in (dem, (propagate.calc("z + 1", z=dem[::-1]), "m")):
        found = checked(transmittance(**FROM_THE_EAST, dem=heights))
        valid = found[np.isfinite(found)]
        assert valid.size > least_valid * found.size
        assert abs(valid / RISING_EAST - 1).max() < 1e-3


@pytest.mark.filterwarnings("ignore:.*covers")
@pytest.mark.parametrize("method", ["bilinear", "cubic"])
def test_tiles_on_two_lattices_leave_no_step_at_their_join(method):
    write_ramp("a_1.tif"), write_ramp("a_2.tif", left=1695)
    dem = propagate.open("a_?.tif", res=10, resampling=method)
    found = transmittance(**FROM_THE_EAST, dem=dem)
    assert propagate.verify(found).passed
    assert abs(found.values[10:-10, 10:-10] / RISING_EAST - 1).max() < 1e-3


def test_a_resampling_that_makes_steps_or_no_heights_is_named():
    write_ramp()
    line = f"{LOSS} --dem dem.tif --overwrite -o t.tif --resampling"
    assert "makes steps" in command(f"{line} average --res 20")
    assert "makes steps" not in command(f"{line} average --res 60")
    assert "gives no heights" in command(f"{line} sum --res 60", 1)


def test_bearings_are_not_interpolated_in_silence():
    write("b.tif", np.array([[350, 10], [10, 350]], "f4"), edit={"units": ["deg"]})
    line = "transmittance --optical-depth 1 --angle 9deg --slope 9deg --res 5 -o t.tif --overwrite"
    blended = "b.tif,resampling=bilinear"
    assert "passes north" in command(f"{line} --aspect {blended} --azimuth 0deg", 1)
    assert "passes north" in command(f"{line} --aspect 0deg --azimuth {blended}")
    assert "passes north" not in command(f"{line} --aspect b.tif --azimuth b.tif")


@pytest.mark.parametrize("mark", [{"crs": "EPSG:32633+5715"}, {"tags": {"positive": "down"}}])
def test_a_depth_is_not_taken_for_a_height_in_silence(mark):
    write_ramp(**mark)
    assert "marked as a depth" in command(f"{LOSS} --dem dem.tif -o a.tif")
    assert "as a depth" not in command(f"{LOSS} --dem =-z,units=m --let z=dem.tif -o b.tif")


def test_a_dem_in_the_wrong_place_is_named():
    write("dem.tif", hills(), crs="EPSG:4326"), write("h.tif", hills()[1:])
    assert "latitude of" in command(f"{LOSS} --dem dem.tif,units=m -o t.tif", 1)
    line = f"{LOSS} --dem dem.tif,units=m --optical-depth h.tif -o t.tif"
    assert "and dem are on different grids" in command(line, 1)


def test_a_grid_in_grads_stays_where_it_is_as_an_array():
    write("dem.tif", hills(), crs="EPSG:4807", transform=Affine(2e-4, 0, 1, 0, -2e-4, 52))
    of_array = transmittance(**FROM_THE_EAST, dem=propagate.open("dem.tif", units="m").compute())
    assert_close(of_array, transmittance(**FROM_THE_EAST, dem="dem.tif,units=m"))
    propagate.save(of_array, "o.nc")
    assert propagate.open("o.nc").y[0] == pytest.approx(51.9999)
