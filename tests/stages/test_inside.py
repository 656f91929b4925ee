"""Bounds and polygons."""

import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import calc
from propagate.sources.gdal import GdalSource
from tests.stages.regrid import rasters
from tests.stages.regrid.rasters import PACIFIC, UTM, Place, write_pair
from tests.stages.seasons import checked
from tests.support import assert_close, command, read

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
