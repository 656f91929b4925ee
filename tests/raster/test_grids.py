import numpy as np
import odc.geo.xr  # noqa: F401
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.warp import reproject

import propagate
from propagate import PropagateError, PropagateWarning
from propagate.raster.grid import Grid
from tests.support import UTM, assert_close, assert_same_bits, command, listing, read, write

DATA = np.arange(1, 31, dtype="f4").reshape(5, 6)
COEFFICIENTS = [1.0] + [0.0] * 19
GEOREFERENCING = {
    "north-up": UTM,
    "south-up": {"transform": Affine(10, 0, 5e5, 0, 10, 5e6)},
    "rotated": {"transform": Affine(8, 6, 5e5, 6, -8, 5e6)},
    "point": {"tags": {"AREA_OR_POINT": "Point"}},
    "no CRS": {"crs": None},
    "nothing": {"crs": None, "transform": None},
    "gcps": {
        "transform": None,
        "gcps": [GroundControlPoint(k, k * k, 7.0 * k, 9.0 - k) for k in range(4)],
    },
    "rpcs": {
        "crs": None,
        "transform": None,
        "rpcs": RPC(
            1, 2, 3, 4, COEFFICIENTS, COEFFICIENTS, 5, 6, 7, 8, COEFFICIENTS, COEFFICIENTS, 9, 10
        ),
    },
}


def georeferencing(path):
    with rasterio.open(path) as file:
        points = [(p.row, p.col, p.x, p.y) for p in file.gcps[0]]
        area = file.tags().get("AREA_OR_POINT", "Area")
        return (
            file.crs,
            file.transform,
            points,
            file.gcps[1],
            file.rpcs and file.rpcs.to_dict(),
            area,
        )


def shifted(pixels, size=10):
    return Affine(size, 0, 500_000 + 10 * pixels, 0, -size, 5_000_000)


@pytest.mark.parametrize("kind", GEOREFERENCING)
def test_a_file_keeps_what_it_has_by_every_route(kind):
    write("a.tif", DATA, **GEOREFERENCING[kind])
    command("transmittance --kappa a.tif --path a.tif -o command.tif")
    command("transmittance --kappa 0.1 --path a.tif -o cog.tif -f COG")
    propagate.save(propagate.transmittance(0.1, propagate.open("a.tif") * 2), "python.tif")
    command("transmittance --kappa 0.1 --path a.tif -o between.nc")
    command("transmittance --kappa a.tif --path between.nc -o netcdf.tif")
    propagate.save(propagate.transmittance(0.1, rioxarray.open_rasterio("a.tif")), "rioxarray.tif")
    for output in ("command.tif", "cog.tif", "python.tif", "netcdf.tif") + ("rioxarray.tif",) * (
        kind != "rpcs"
    ):
        assert georeferencing(output) == georeferencing("a.tif"), output
    command("verify command.tif")


@pytest.mark.parametrize("kind", ["north-up", "south-up", "rotated"])
def test_results_work_with_rio_and_odc(kind):
    write("a.tif", DATA, **GEOREFERENCING[kind])
    crs, transform, *_ = georeferencing("a.tif")
    result = propagate.transmittance(0.1, "a.tif")
    assert (result.rio.crs, result.rio.transform()) == (crs, transform)
    assert (result.odc.geobox.crs.epsg, result.odc.geobox.affine) == (32633, transform)


@pytest.mark.parametrize("kind", ["north-up", "rotated"])
@pytest.mark.parametrize("opener", [propagate.open, rioxarray.open_rasterio])
def test_a_slice_is_saved_where_it_lies(kind, opener):
    write("a.tif", DATA, **GEOREFERENCING[kind])
    propagate.save(propagate.transmittance(0.1, opener("a.tif")[..., 2:3, 1::2]), "t.tif")
    whole, part = georeferencing("a.tif")[1], georeferencing("t.tif")[1]
    for column in range(3):
        assert rasterio.transform.xy(part, 0, column) == pytest.approx(
            rasterio.transform.xy(whole, 2, 1 + 2 * column)
        )


def test_a_slice_moves_its_ground_control_points():
    write("a.tif", DATA, **GEOREFERENCING["gcps"])
    propagate.save(propagate.open("a.tif")[1:, 2:], "t.tif")
    assert georeferencing("t.tif")[2] == [(k - 1, k * k - 2, 7 * k, 9 - k) for k in range(4)]


def test_grids_within_a_thousandth_of_a_pixel_are_one():
    write("a.tif", DATA)
    write("b.tif", DATA, transform=shifted(0.0009))
    assert (
        propagate.transmittance(propagate.open("a.tif") / 99, propagate.open("b.tif")).shape
        == DATA.shape
    )


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"transform": shifted(0.0011)}, "offset by 0.0011 columns"),
        ({"transform": shifted(0, 10.01)}, "offset by 0.006 columns"),
        ({"crs": "EPSG:32634"}, "EPSG:32634"),
        (GEOREFERENCING["nothing"], "no georeferencing"),
        (GEOREFERENCING["south-up"], "-10 rows"),
    ],
)
def test_other_grids_are_refused_with_both_shown(other, words):
    write("a.tif", DATA)
    write("b.tif", DATA, **other)
    message = command("transmittance --kappa a.tif --path b.tif -o t.tif", 1)
    assert all(part in message for part in (words, "--like", "kappa: 6 × 5", "path: 6 × 5"))
    assert listing() == ["a.tif", "b.tif"]


def test_a_missing_crs_is_taken_from_the_same_grid_with_a_warning():
    with pytest.warns(PropagateWarning, match="kappa has no CRS"):
        result = propagate.transmittance(write("a.tif", DATA, crs=None), write("b.tif", DATA))
    assert result.rio.crs == "EPSG:32633"


def test_labels_are_never_joined():
    def series(*days):
        return xr.DataArray(np.ones(len(days)), {"time": np.array(days, "M8[D]").astype("M8[ns]")})

    with pytest.raises(PropagateError, match="entry 2 is 2020-01-02 in one and 2020-01-03"):
        propagate.transmittance(
            series("2020-01-01", "2020-01-02"), series("2020-01-01", "2020-01-03")
        )
    two, three = (series(*(f"2020-01-0{k + 1}" for k in range(n))) for n in (2, 3))
    with pytest.raises(PropagateError, match="2 entries along 'time'"):
        propagate.transmittance(two, three)
    bands = [xr.DataArray([1, 1], {"band": labels}) for labels in (["red", "nir"], ["nir", "red"])]
    with pytest.raises(PropagateError, match="differ in 'band'"):
        propagate.transmittance(*bands)


def test_bands_of_files_pair_by_position_but_not_with_a_time_axis():
    write("a.tif", np.arange(4, dtype="f4")[:, None, None] * np.ones_like(DATA))
    result = propagate.transmittance(
        propagate.open("a.tif", band=(1, 2)), "a.tif,band=3:4", passes=1
    )
    assert_close(result.values[:, 0, 0], np.exp([0, -3]))
    with pytest.raises(PropagateError, match="not clear which layers"):
        propagate.transmittance("a.tif", propagate.open("a.tif").rename(band="time"))


def test_coordinates_without_a_grid_must_lie_on_the_others():
    opened = propagate.open(write("a.tif", DATA))
    by_row = xr.DataArray(np.full(5, 0.1), {"y": opened.y})
    assert_close(propagate.transmittance(by_row, opened).values, np.exp(-0.2 * DATA.astype(float)))
    with pytest.raises(PropagateError, match="y coordinates"):
        propagate.transmittance(by_row[::-1], opened)


def test_like_masks_before_it_interpolates_and_can_be_verified():
    write(
        "coarse.tif",
        np.array([[10, 10, 255], [10, 10, 10], [10, 10, 10]], "u1"),
        nodata=255,
        transform=shifted(0, 20),
    )
    write("fine.tif", DATA)
    command("calc a+0*b a=coarse.tif b=fine.tif --like fine.tif --resampling bilinear -o t.tif")
    expected = np.full(DATA.shape, 10.0)
    expected[:2, 4:] = np.nan
    assert_close(read("t.tif"), expected)
    command("verify t.tif")


@pytest.mark.filterwarnings("ignore:.*of the target grid")
@pytest.mark.parametrize("resampling", ["nearest", "bilinear", "cubic", "average"])
def test_like_matches_gdal_and_does_not_depend_on_the_chunks(resampling):
    rows, columns = np.mgrid[:900, :1000]
    source = (50 + 9 * np.sin(rows / 40) + 9 * np.cos(columns / 50)).astype("f4")
    source[300:330, 400:500] = np.nan
    write("a.tif", source)
    target = {"crs": "EPSG:4326", "transform": Affine(2e-4, 0, 14.995, 0, -1.4e-4, 45.155)}
    write("like.tif", np.zeros((600, 700), "u1"), **target)
    first, second = (
        propagate.open("a.tif", like="like.tif", resampling=resampling, chunks=c).values
        for c in (None, 333)
    )
    assert_same_bits(first, second)

    whole = np.full(first.shape, np.nan)
    placement = {"src_crs": UTM["crs"], "src_transform": UTM["transform"], "dst_crs": target["crs"]}
    method = rasterio.enums.Resampling[resampling]
    reproject(
        source,
        whole,
        **placement,
        dst_transform=target["transform"],
        src_nodata=np.nan,
        resampling=method,
    )
    assert (np.isnan(first) != np.isnan(whole)).mean() < 1e-3
    assert np.nanmax(abs(first - whole)) < 0.45  # one source pixel's slope
    assert 0.5 < np.isfinite(first).mean() < 1


def test_like_takes_an_array_and_keeps_the_bands():
    write("stack.tif", np.stack([DATA, 2 * DATA]))
    window = propagate.open("stack.tif", band=1)[1:4, 2:5]
    assert_close(
        propagate.open("stack.tif", like=window).values, np.stack([DATA, 2 * DATA])[:, 1:4, 2:5]
    )


@pytest.mark.parametrize("resampling", ["nearest", "average"])
@pytest.mark.parametrize(
    ("source", "target", "width"), [(0, -2, 4), (-180, 0, 360), (0, -180, 360), (-180, 200, 3)]
)
def test_like_knows_that_longitudes_go_round(source, target, width, resampling):
    def longitudes(name, west, count):
        values = np.tile((west + np.arange(count, dtype="f4")) % 360, (20, 1))
        return write(name, values, crs="EPSG:4326", transform=Affine(1, 0, west, 0, -1, 10))

    world, like = longitudes("world.tif", source, 360), longitudes("like.tif", target, width)
    assert_close(propagate.open(world, like=like, resampling=resampling).values, read(like))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (GEOREFERENCING["gcps"], "no regular map grid"),
        ({"crs": None}, "no CRS"),
        ({"transform": shifted(900)}, "outside"),
    ],
)
def test_what_like_cannot_place_is_refused(source, words):
    with pytest.raises(PropagateError, match=words):
        propagate.open(write("a.tif", DATA, **source), like=write("like.tif", DATA))


def test_a_grid_survives_its_stored_form():
    with rasterio.open(write("a.tif", DATA, **GEOREFERENCING["gcps"])) as file:
        grid = Grid.of(file)
    assert Grid.from_dict(grid.to_dict()) == grid


def test_a_chunked_slice_of_a_rotated_raster_keeps_its_place():
    write("a.tif", DATA, **GEOREFERENCING["rotated"])
    propagate.save(rioxarray.open_rasterio("a.tif", chunks=True)[:, 2:, 1:], "t.tif")
    assert georeferencing("t.tif")[1].almost_equals(Affine(8, 6, 5e5 + 20, 6, -8, 5e6 - 10))


def test_rioxarrays_slices_of_unplaced_rasters_get_no_false_place():
    write("a.tif", DATA, transform=None)
    propagate.save(rioxarray.open_rasterio("a.tif")[:, 2:, 1:], "t.tif")
    assert georeferencing("t.tif")[1].is_identity
    write("b.tif", DATA, **GEOREFERENCING["gcps"])
    with pytest.raises(PropagateError, match="slice of"):
        propagate.save(rioxarray.open_rasterio("b.tif")[:, 2:], "u.tif")


def test_lazy_coordinates_are_kept_and_compared():
    def swath(east):
        return xr.DataArray(DATA, {"lon": (("y", "x"), DATA + east)}, ("y", "x")).chunk(2)

    assert_close(propagate.transmittance(swath(0), swath(0)).lon.values, DATA)
    with pytest.raises(PropagateError, match="differ in longitude"):
        propagate.transmittance(swath(0), swath(30))


def test_a_transect_keeps_its_crs():
    row = propagate.open(write("a.tif", DATA))[0]
    assert propagate.transmittance(0.1, row).rio.crs == "EPSG:32633"
    with pytest.raises(PropagateError, match="different coordinate systems"):
        propagate.transmittance(row, propagate.open(write("b.tif", DATA, crs="EPSG:32634"))[0])


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (["red", "nir"], ["nir", "red"]),
        (["2020-01-01", "2020-01-02"], ["2023-01-01", "2023-01-02"]),
    ],
)
def test_bands_whose_descriptions_disagree_are_not_paired_silently(mine, theirs):
    for name, texts in (("a.tif", mine), ("b.tif", theirs), ("c.tif", ["height 1", "height 2"])):
        write(name, np.stack([DATA, DATA]), edit={"descriptions": texts})
    with pytest.warns(PropagateWarning, match=f"puts '{mine[0]}' with '{theirs[0]}'"):
        propagate.transmittance("a.tif", "b.tif")
    assert propagate.transmittance("a.tif", "c.tif").description.values.tolist() == mine
