"""Bounds and polygons."""

import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import calc
from propagate.formats.gdal.reader import GdalSource
from tests.ops.regrid import rasters
from tests.ops.regrid.rasters import PACIFIC, UTM, Place, write_pair
from tests.ops.seasons import checked
from tests.support import assert_close, command, read, write

TO_LONLAT = pyproj.Transformer.from_crs(UTM.crs, "EPSG:4326", always_xy=True)


def in_lonlat(shape):
    return shapely.transform(shape, lambda xy: np.c_[TO_LONLAT.transform(*xy.T)])


def write_geojson(name, *shapes):
    features = [{"type": "Feature", "geometry": one.__geo_interface__} for one in shapes]
    Path(name).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def assert_is_cut_out(name, values, shape):
    place = Place.of(name)
    rows, columns = rasters.positions(UTM, place)
    is_inside = shapely.contains_xy(shape, 500_000 + 30 * columns, 5_000_000 - 30 * rows)
    assert_close(read(name), np.where(is_inside, rasters.nearest(values, UTM, place), np.nan))
    return place


def test_bounds_are_widened_to_whole_pixels_and_only_those_are_read(monkeypatch):
    values, windows, real = write_pair(UTM, UTM), [], GdalSource.read
    monkeypatch.setattr(GdalSource, "read", lambda self, w: windows.append(w) or real(self, w))
    command("calc a a=a.tif --bounds 500061 4999700 500300 5000900 -o o.tif")
    assert windows == [(slice(0, 10), slice(2, 10))]
    assert_close(read("o.tif"), values[:10, 2:10])
    assert Place.of("o.tif").transform.c == 500_060
    assert "passed" in command("verify o.tif")


@pytest.mark.parametrize("grid", ["", "--like like.tif", "--res 30"])
def test_bounds_may_be_in_another_crs(grid):
    values = write_pair(UTM, UTM)
    shown = command(
        f"calc a a=a.tif --bounds 15.005 45.148 15.01 45.15 --bounds-crs EPSG:4326 {grid} -o o.tif"
    )
    assert read("o.tif").shape[0] in (8, 9)
    assert_close(read("o.tif"), rasters.nearest(values, UTM, Place.of("o.tif")))
    assert "warning" not in shown


@pytest.mark.parametrize(
    ("bounds", "west", "width"),
    [((-10, 30, 30, 60), -10, 10), ((170, 0, -170, 9), 170, 5), ((-100, 0, -90, 9), 258, 3)],
)
def test_bounds_go_round_the_globe(bounds, west, width):
    values = write_pair(PACIFIC, PACIFIC)
    found = checked(calc("a", a=propagate.open("a.tif", bounds=bounds)), "o.tif")
    assert (Place.of("o.tif").transform.c, found.shape[1]) == (west, width)
    assert_close(found, rasters.nearest(values, PACIFIC, Place.of("o.tif")))


def test_bounds_give_the_extent_of_a_grid_without_a_file():
    write_pair(PACIFIC, PACIFIC)
    command("calc a a=a.tif --crs EPSG:32631 --res 100km --bounds 1e5 5e6 7.5e5 5.5e6 -o o.tif")
    assert Place.of("o.tif") == rasters.metres("EPSG:32631", 1e5, 5.5e6, 1e5, (5, 7))


corners = st.tuples(st.floats(499_900, 501_600), st.floats(4_998_700, 5_000_100))


@settings(max_examples=15)
@given(st.lists(corners, min_size=2, max_size=4), st.sampled_from([None, 7]))
def test_a_pixel_is_kept_where_its_centre_is_in_any_polygon(centres, chunks):
    values = write_pair(UTM, UTM)
    rings = [shapely.Point(500_700.3, 4_999_400.7), *map(shapely.Point, centres)]
    shapes = [one.buffer(333.3, 3) - one.buffer(101.7, 2) for one in rings]
    write_geojson("aoi.geojson", in_lonlat(shapes[0]), in_lonlat(shapely.union_all(shapes[1:])))
    checked(calc("a", a=propagate.open("a.tif", aoi="aoi.geojson")), "o.tif", chunks=chunks)
    assert_is_cut_out("o.tif", values, shapely.union_all(shapes))


TRIANGLE = shapely.Polygon([(500_100, 4_999_100), (501_000, 4_999_200), (500_400, 4_999_900)])


@pytest.mark.parametrize("name", ["aoi.gpkg", "aoi.shp"])
def test_other_formats_bring_their_crs_and_a_change_to_them_is_noticed(name):
    def write_layer(shape):
        geometry = np.array([shape.wkb], object)
        pyogrio.raw.write(name, geometry, [], [], crs=UTM.crs, geometry_type="Polygon")

    values = write_pair(UTM, UTM)
    write_layer(TRIANGLE)
    assert "1 polygon; removed" in command(f"calc a a=a.tif --aoi {name} -o o.tif --verify full")
    assert assert_is_cut_out("o.tif", values, TRIANGLE).shape == (27, 31)
    assert "passed" in command("verify o.tif")
    write_layer(TRIANGLE.buffer(1))
    assert "has changed since" in command("verify o.tif", 1)


def test_python_takes_a_geometry_and_the_recipe_keeps_it():
    values = write_pair(UTM, UTM)
    checked(calc("a", a=propagate.open("a.tif", aoi=in_lonlat(TRIANGLE))), "o.tif")
    assert_is_cut_out("o.tif", values, TRIANGLE)


def test_edges_through_centres_and_a_seam_are_the_same_to_both_sides():
    PACIFIC.write("a.tif", np.ones(PACIFIC.shape, "u1"))
    write_geojson("aoi.geojson", shapely.box(-8, 40, 12, 60))
    shown = command("calc a a=a.tif --aoi aoi.geojson -o o.tif --verify full")
    assert "passed (full): 25 pixels against float64, largest" in shown


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--bounds 15 45 16 46", "unless you give --bounds-crs"),
        ("--bounds 500300 4999700 500000 5000000", "enclose nothing"),
        ("--bounds-crs EPSG:4326", "needs --bounds"),
        ("--aoi none.geojson", "no such file"),
        ("--aoi point.geojson", "has a Point"),
        ("--aoi utm.geojson", "names no CRS"),
        ("--aoi far.geojson", "share no pixel"),
        ("--aoi cut.geojson", "cannot read cut.geojson"),
        ("--aoi list.geojson", "not valid GeoJSON"),
    ],
)
def test_an_area_that_gives_no_pixels_is_refused(options, words):
    UTM.write("a.tif")
    write_geojson("point.geojson", shapely.Point(15, 45)), write_geojson("utm.geojson", TRIANGLE)
    write_geojson("far.geojson", shapely.box(14, 44, 14.5, 44.5))
    Path("cut.geojson").write_text('{"type":'), Path("list.geojson").write_text("[1]")
    assert words in command(f"calc a a=a.tif {options} -o o.tif", 1)


@pytest.mark.parametrize("crs", ["EPSG:3413", "EPSG:3031"])
@pytest.mark.parametrize("west", [-180, 0])
def test_an_area_around_a_pole(crs, west):
    write(
        "a.tif", np.ones((90, 180), "u1"), crs="EPSG:4326", transform=Affine(2, 0, west, 0, -2, 90)
    )
    square = shapely.box(-2e6, -1.9e6, 2.1e6, 2e6)
    holed = square - shapely.box(-9e5, -1.2e6, -4e5, -5e5) - shapely.box(-2e5, -3e5, 3e5, 2e5)
    for shape in (square, holed):
        area = shape.__geo_interface__ | {"crs": {"properties": {"name": crs}}}
        found = propagate.open("a.tif", aoi=area)
        lon, lat = np.meshgrid(west + np.arange(1, 360, 2), np.arange(89, -90, -2))
        x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(lon, lat)
        expected = shapely.contains_xy(shape, x, y)
        assert found.sum() == expected.sum() > 1000
        assert (found.notnull().values == expected[np.isin(lat[:, 0], found.y)]).all()
    assert abs(propagate.open("a.tif", bounds=square.bounds, bounds_crs=crs).y).max() == 89


def test_the_whole_globe_as_bounds_repeats_no_meridian():
    values = np.arange(36.0)[None].repeat(3, 0)
    write("a.tif", values, crs="EPSG:4326", transform=Affine(10, 0, -5, 0, -10, 15))
    found = propagate.open("a.tif", bounds=(-180, -90, 180, 90))
    assert sorted(found.values[0]) == list(range(36))


def test_polygons_far_from_a_projected_raster_do_no_harm():
    write("a.tif", np.ones((30, 40), "u1"))
    assert propagate.open("a.tif", aoi=shapely.box(-180, -60, 180, 80)).sum() == 1200
    near = in_lonlat(shapely.box(500_100, 4_999_800, 500_200, 4_999_900))
    both = shapely.MultiPolygon([near, shapely.box(100, 0, 105, 1)])
    assert (
        propagate.open("a.tif", aoi=both).values.tolist()
        == propagate.open("a.tif", aoi=near).values.tolist()
    )
    with pytest.raises(propagate.PropagateError, match="share no pixel"):
        propagate.open("a.tif", aoi=shapely.box(100, 0, 105, 1))
