"""Statistics within polygons, against GEOS and exactextract."""

import json
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from affine import Affine
from exactextract import exact_extract

import propagate
from propagate import PropagateWarning, calc, reduce
from propagate.formats.gdal.reader import GdalSource
from propagate.ops.reduce.zones import pieces
from propagate.ops.reduce.zones.stage import Zonal
from tests.ops.seasons import checked, days, write_days, write_months
from tests.support import assert_close, assert_same_bits, command, read, write

pytestmark = pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed", "ignore:.*zones of .* have")

EQUAL_AREA = {"crs": "EPSG:3035", "transform": Affine(10, 0, 4e6, 0, -10, 3e6)}
TILED = {"tiled": True, "blockxsize": 256, "blockysize": 256}
SHAPE = (600, 700)
LINE = "calc a a=a.tif --zones z.gpkg,id=name --overwrite -o t.csv --reduce"


def random_polygons(count=40, seed=0, shape=SHAPE):
    """In columns and rows. They overlap, have holes and parts, and reach over the edge."""
    random, polygons = np.random.default_rng(seed), []
    for number in range(count):
        centre, size = random.uniform(0, 1, 2) * shape[::-1], 0.3 * 1.19**number
        angles = np.linspace(0, 2 * np.pi, 9)[:-1] + random.uniform(0, 0.7, 8)
        ring = np.c_[np.cos(angles), np.sin(angles)] * size * random.uniform(0.5, 1, (8, 1))
        hole = [centre + ring[:: (-1) ** (number // 2)] / 3] * (number % 2)
        polygon = shapely.Polygon(centre + ring[:: (-1) ** (number // 4)], hole)
        island = shapely.box(*centre + size, *centre + 1.3 * size)
        polygons.append(polygon if number % 5 else shapely.MultiPolygon([polygon, island]))
    return polygons


def write_zones(polygons, path="z.gpkg", crs=EQUAL_AREA["crs"], transform=EQUAL_AREA["transform"]):
    shapes = gpd.GeoSeries(polygons, crs=crs)
    if transform:
        shapes = shapes.affine_transform(transform.to_shapely())
    zones = gpd.GeoDataFrame({"name": [f"{k:03}" for k in range(len(shapes))]}, geometry=shapes)
    zones.to_file(path)
    return zones


def write_scene(bands=(), seed=0):
    codes = np.random.default_rng(seed).integers(0, 1000, (*bands, *SHAPE), "u2")
    write("a.tif", np.where(codes < 50, 0, codes), nodata=0, **EQUAL_AREA, **TILED)
    return read("a.tif")


def shares_by_geos(polygon, shape):
    left, top, right, bottom = np.clip(polygon.bounds, 0, shape[::-1] * 2)
    rows, columns = np.mgrid[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
    shares = np.zeros(shape)
    cells = shapely.box(columns, rows, columns + 1, rows + 1)
    shares[rows, columns] = shapely.area(shapely.intersection(cells, polygon))
    return shares


def table(path="t.csv"):
    return pd.read_csv(path, dtype={"name": str})


def test_exactextract_agrees():
    write_scene()
    zones = write_zones(random_polygons())
    assert "failed" not in command(f"{LINE} mean,sum,count,min,max,std --verify full")
    expected = exact_extract(
        "a.tif", zones, ["mean", "sum", "count", "min", "max", "stdev"], output="pandas"
    )
    assert table().name.tolist() == zones.name.tolist()
    for ours, theirs in zip(table().columns[1:], expected.columns, strict=True):
        np.testing.assert_allclose(table()[ours], expected[theirs], 2e-6, 1e-4 * (ours == "std"))
    assert propagate.verify("t.csv").passed


@pytest.mark.parametrize("percent", [0, 50, 90])
def test_a_percentile_is_of_the_pixels_that_geos_finds_touched(limit, percent):
    values, polygons = write_scene((2,)), random_polygons(32)
    write_zones(polygons)
    limit(series_bytes=1000, reduced_block=1)
    touched = [values[:, shares_by_geos(polygon, SHAPE) > 1e-6] for polygon in polygons]
    result = reduce("a.tif", f"p{percent}", zones="z.gpkg")
    assert result.dims == ("zone", "band")
    assert_close(checked(result), np.array([np.nanpercentile(x, percent, 1) for x in touched]))
    pooled = reduce("a.tif", f"p{percent}", zones="z.gpkg", over="band")
    assert_close(checked(pooled), np.array([np.nanpercentile(x, percent) for x in touched]))


@pytest.mark.filterwarnings("ignore:the data fill")
@pytest.mark.parametrize("statistic", ["mean", "std", "sum", "count", "max", "median"])
def test_a_period_pools_its_dates(statistic):
    dates = days("2021-04-03", "2021-04-20", "2021-05-09", "2021-05-12", "2021-05-30")
    stack = write_days("{:%Y%m%d}.tif", dates, shape=(30, 40), **EQUAL_AREA)
    polygons = random_polygons(20, 1, (30, 40))[8:]
    write_zones(polygons)
    shares = xr.DataArray([shares_by_geos(x, (30, 40)) for x in polygons], dims=("zone", "y", "x"))
    expected = []
    for month in (stack[:2], stack[2:]):
        dims, weighted = month.dims, month.weighted(shares.broadcast_like(month))
        if statistic in ("max", "median"):
            expected.append(getattr(month.where(shares > 1e-6), statistic)(dims))
        else:
            expected.append(getattr(weighted, statistic.replace("count", "sum_of_weights"))(dims))
    result = reduce("{date:%Y%m%d}.tif", statistic, zones="z.gpkg", by="month")
    assert_close(checked(result), np.transpose(expected))


def test_pixels_weigh_by_true_area_duration_or_as_the_user_says():
    t = write_months()
    write_zones(
        [shapely.box(-30, -30, 60, 90), shapely.box(-180, -90, 180, 90)], "z.gpkg", 4326, None
    )
    inside = t.isel(lat=slice(3, None), lon=[11, 0, 1])
    expected = [x.weighted(x.area * x.days).mean() for x in (inside, t)]
    assert_close(checked(reduce("t.nc", "mean", zones="z.gpkg", over="time")), np.array(expected))
    expected = [(x * x.area).sum(["lat", "lon"]) for x in (inside, t)]
    assert_close(checked(reduce("t.nc", "integral", zones="z.gpkg")), np.array(expected))
    expected = [(x * x).sum(["lat", "lon"]) / x.sum(["lat", "lon"]) for x in (inside, t)]
    assert_close(
        checked(reduce("t.nc", "mean", zones="z.gpkg", weights="t.nc")), np.array(expected)
    )


@pytest.mark.parametrize("west", [-180, 0])
@pytest.mark.parametrize("crs", [4326, 3832])
def test_a_zone_may_cross_the_antimeridian(west, crs):
    longitudes = (west + np.arange(360) + 0.5) % 360
    write("a.tif", np.tile(longitudes, (180, 1)), crs=4326, transform=Affine(1, 0, west, 0, -1, 90))
    ring = [(175, 1), (-177, 1), (-177, 9), (-179, 9), (175, 9)]
    gpd.GeoSeries([shapely.Polygon(ring)], crs=4326).to_crs(crs).to_file("z.gpkg")
    assert_close(checked(reduce("a.tif", "mean", zones="z.gpkg")), [179])
    assert_close(checked(reduce("a.tif", "count", zones="z.gpkg")), [64], 1e-5)


def test_a_zone_around_a_pole():
    write("a.tif", np.ones((181, 360)), crs=4326, transform=Affine(1, 0, 0, 0, -1, 90.5))
    disc = shapely.Point(1e5, 0).buffer(2e6, 64)
    gpd.GeoSeries([disc], crs="EPSG:6931").to_file("z.gpkg")  # which keeps areas
    assert_close(checked(reduce("a.tif", "integral", zones="z.gpkg")), [disc.area], 1e-3)


def test_zones_in_another_crs_and_far_away():
    write_scene()
    zones = write_zones(random_polygons(25))
    expected = reduce("a.tif", "mean", zones="z.gpkg").values
    far = gpd.GeoSeries([shapely.box(-171, -53, -169, -51), shapely.box(-60, 0, 60, 80)], crs=4326)
    pd.concat([zones.geometry.to_crs(4326), far]).to_file("z.geojson")
    with pytest.warns(PropagateWarning, match="1 of the 27 zones of z.geojson have no pixel"):
        found = checked(reduce("a.tif", "mean", zones="z.geojson"))
    assert_close(found, np.r_[expected, np.nan, np.nanmean(read("a.tif"))], 1e-4)


def test_ids_beyond_int64_keep_their_digits():
    write("a.tif", np.ones((4, 4)), crs="EPSG:4326", transform=Affine(1, 0, 0, 0, -1, 4))
    rows = [{"name": 2**63 + 1}, {"name": 2**63 + 2}]
    geometry = shapely.box(0, 0, 2, 2).__geo_interface__
    features = [{"type": "Feature", "properties": row, "geometry": geometry} for row in rows]
    Path("z.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    command("calc a a=a.tif --zones z.geojson,id=name --reduce mean -o t.csv")
    _, *lines = Path("t.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == [str(row["name"]) for row in rows]


def test_a_curvilinear_grid_counts_by_centres():
    rows, columns = np.mgrid[:30, :40]
    coords = {
        "lat": (("j", "i"), 40 + rows / 3 + columns / 9),
        "lon": (("j", "i"), 350 + columns / 2),
    }
    xr.DataArray(1.0 * rows * columns, coords, ("j", "i"), "v").to_netcdf("a.nc")
    polygon = shapely.Point(0.1, 47).buffer(3) - shapely.box(-1.01, 46.01, 1.01, 47.01)
    write_zones([polygon], crs=4326, transform=None)
    is_inside = shapely.contains_xy(polygon, coords["lon"][1] - 360, coords["lat"][1])
    assert checked(reduce("a.nc", "sum", zones="z.gpkg")) == (rows * columns)[is_inside].sum()


def test_invalid_polygons_are_repaired_and_every_feature_has_its_row():
    write("a.tif", np.ones((8, 8)), **EQUAL_AREA)
    bow_tie = shapely.Polygon([(0, 0), (4, 4), (4, 0), (0, 4)])
    twice = shapely.MultiPolygon([shapely.box(0, 0, 2, 2), shapely.box(1, 0, 3, 2)])
    write_zones(
        [bow_tie, twice, None, shapely.box(20, 20, 30, 30), shapely.box(2.2, 2.2, 2.3, 2.3)]
    )
    assert "repaired: 000, 001" in command(f"{LINE} count,mean")
    assert_close(table()["count"], [8, 6, 0, 0, 0.01])
    assert_close(table()["mean"], [1, 1, np.nan, np.nan, 1])


@pytest.mark.parametrize("statistic", ["std", "median"])
def test_chunks_threads_blocks_and_a_cluster_change_no_bit(limit, statistic):
    write_scene((3,)), write_zones(random_polygons())

    def values(options):
        command(f"{LINE} {statistic} --over band {options}")
        return Path("t.csv").read_text()

    expected = values("-j 1")
    limit(reduced_block=1)
    for options in ("-j 2", "--chunks 7", *["--workers 1"] * (statistic == "std")):
        assert values(options) == expected


def test_the_user_s_chunks_change_no_bit():
    write_scene((3,)), write_zones(random_polygons())
    array = propagate.open("a.tif").compute()
    expected = reduce(array, "std", zones="z.gpkg").values
    assert_same_bits(reduce(array.chunk(band=2, y=400, x=130), "std", zones="z.gpkg"), expected)


def test_only_the_tiles_under_polygons_are_read_and_each_once(monkeypatch):
    write_scene()
    write_zones([shapely.MultiPolygon([shapely.box(5, 5, 9, 9), shapely.box(600, 300, 610, 520)])])
    tiles, real = [], GdalSource.read

    def read_tiles(self, window):
        rows, columns = ({k // 256 for k in range(at.start, at.stop)} for at in window[-2:])
        tiles.extend((row, column) for row in rows for column in columns)
        return real(self, window)

    monkeypatch.setattr(GdalSource, "read", read_tiles)
    command(f"{LINE} mean,std,median --sigma a=1 --verify full")
    assert sorted(tiles) == [(0, 0), (1, 2), (2, 2)]


def half_a_pixel(patch):
    real = pieces.covered
    patch.setattr(
        pieces, "covered", lambda edges, *rest: real(edges + np.array([0.5, 0] * 2), *rest)
    )


def a_window_left_out(patch):
    real = Zonal.portions
    patch.setattr(Zonal, "portions", lambda *args: real(*args)[1:])


def a_window_taken_twice(patch):
    real = Zonal.portions
    patch.setattr(Zonal, "portions", lambda *args: [*real(*args), real(*args)[0]])


@pytest.mark.parametrize("plant", [half_a_pixel, a_window_left_out, a_window_taken_twice])
def test_a_planted_fault_fails_verification(monkeypatch, plant):
    write_scene(), write_zones(random_polygons())
    plant(monkeypatch)
    assert "verification failed" in command(f"{LINE} mean --verify full", 3)
    assert not Path("t.csv").exists()


def test_a_sigma_is_a_column_beside_its_statistic():
    values = write_scene()
    write_zones([shapely.box(10, 20, 30, 50)])
    command(LINE.replace("calc a", "calc k*a k=2") + " mean,max,sum --sigma k=0.1")
    inside = values[20:50, 10:30]
    assert list(table()) == ["name", "mean", "max", "sum", "mean_sigma", "sum_sigma"]
    assert_close(
        table().values[0, 4:].astype(float), [np.nanmean(inside) / 10, np.nansum(inside) / 10]
    )
    assert propagate.verify("t.csv").passed


def test_a_geodataframe_gives_its_index_and_several_statistics_a_dataset():
    write_scene()
    zones = write_zones(random_polygons(9)).set_index("name")
    both = reduce(calc("a / 7", a="a.tif"), ["mean", "count"], zones=zones)
    assert (list(both), both.zone.values.tolist()) == (["mean", "count"], list(zones.index))
    assert propagate.save(both, "t.parquet").passed
    assert_same_bits(pd.read_parquet("t.parquet")["mean"], both["mean"].values)
    assert propagate.verify("t.parquet").passed


def test_a_mean_that_cancels_is_held_to_its_bounds():
    write("a.tif", np.tile([0.1, -0.1], (20, 10)), **EQUAL_AREA)
    write_zones([shapely.box(0.5, 0.3, 16.5, 7.7), shapely.box(0, 0, 3, 3)])
    assert "failed" not in command(LINE.replace("calc a", "calc a*3+1e-9") + " mean,median,std")


def test_a_gpu_gives_the_same_bits(cupy):
    write_scene((2,)), write_zones(random_polygons())
    command(f"{LINE} mean,p10".replace("calc a", "calc a/7"))
    expected = Path("t.csv").read_text()
    assert "cuda" in command(f"{LINE} mean,p10 --backend cuda".replace("calc a", "calc a/7"))
    assert Path("t.csv").read_text() == expected


def test_what_cannot_be_zones_is_refused():
    write_scene(), write_zones(random_polygons(3))
    write_zones([shapely.Point(1, 1)], "points.gpkg")
    for options, words in {
        "--zones z.gpkg -o t.csv": "needs --reduce",
        "--zones z.gpkg,id=nom --reduce mean -o t.csv": "Did you mean 'name'",
        "--zones z.gpkg,column=name --reduce mean -o t.csv": "unknown key",
        "--zones points.gpkg --reduce mean -o t.csv": "use --at",
        "--zones z.gpkg --reduce mean -o t.tif": "Write .csv",
        "--zones z.gpkg --reduce mean -o t.csv -t uint8": "never packed",
    }.items():
        assert words in command(f"calc a a=a.tif {options}", 1)
