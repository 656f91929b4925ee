"""One area gives the same places from a file or an array, on any kind of grid."""

import json
from pathlib import Path

import netCDF4
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning
from tests.support import command, read, write

NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
LATITUDES = {
    "regular": np.arange(-87.5, 90, 5),
    "gaussian": np.degrees(np.arcsin(np.polynomial.legendre.leggauss(32)[0])),
}


def globe(kind, west):
    """Each value is its longitude, from 0 to 360."""
    lat, lon = LATITUDES.get(kind, LATITUDES["regular"]), np.arange(west, west + 360, 5.0)
    values = np.tile(lon % 360, (len(lat), 1))
    if kind == "curvilinear":
        tables = np.meshgrid(lon, lat)
        coords = {"lon": (("j", "i"), tables[0], EAST), "lat": (("j", "i"), tables[1], NORTH)}
        counted = {"j": ("j", range(len(lat)), {"axis": "Y"}), "i": ("i", range(72), {"axis": "X"})}
        return xr.DataArray(values, coords | counted, ("j", "i"), "v")
    units = ({}, {}) if kind == "unlabelled" else (NORTH, EAST)
    return xr.DataArray(values, [("lat", lat, units[0]), ("lon", lon, units[1])], name="v")


def geojson(*rings_of_each):
    features = [{"type": "Polygon", "coordinates": rings} for rings in rings_of_each]
    Path("a.geojson").write_text(json.dumps({"type": "GeometryCollection", "geometries": features}))
    return "a.geojson"


def ring(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def degrees(size=1, shape=(10, 10), west=0):
    return write(
        "a.tif",
        np.ones(shape, "f4"),
        crs="EPSG:4326",
        transform=Affine(size, 0, west, 0, -size, 10),
    )


@pytest.mark.parametrize("kind", ["regular", "gaussian", "curvilinear", "unlabelled"])
@pytest.mark.parametrize("west", [0, -180])
@pytest.mark.parametrize("span", [(-11, 31), (169, 191)])
@pytest.mark.parametrize("option", ["bounds", "aoi"])
def test_an_area_across_a_seam(kind, west, span, option):
    globe(kind, west).to_netcdf("a.nc")
    box = span[0], 36, span[1], 69
    area = {"bounds": box} if option == "bounds" else {"aoi": geojson([ring(*box)])}
    for source in ("a.nc", xr.load_dataarray("a.nc")):
        part = propagate.open(source, **area).compute()
        kept = part.where(part.notnull()).values[part.notnull().values]
        assert set(kept) == set(np.arange(span[0] + 1, span[1], 5) % 360)
        assert (part.fillna(part.lon % 360) == part.lon % 360).all()
        latitudes = part.lat.where(part.notnull())
        assert 33 < latitudes.min() < 42
        assert 63 < latitudes.max() < 72
        assert kind == "curvilinear" or (np.diff(part.lon) == 5).all()
    words = "--bounds {} {} {} {}".format(*box) if option == "bounds" else "--aoi a.geojson"
    command(f"calc a a=a.nc {words} -o t.nc")
    assert "passed" in command("verify t.nc")
    np.testing.assert_array_equal(xr.load_dataset("t.nc").result, part)


def test_bounds_in_another_crs_on_a_curvilinear_grid():
    part = propagate.open(globe("curvilinear", 0), bounds=(4e5, 0, 12e5, 5e5), bounds_crs=3857)
    assert part.values.tolist() == [[5, 10]]
    with pytest.raises(PropagateError, match="no pixel's latitude and longitude"):
        propagate.open(globe("curvilinear", 0), bounds=(1, 1, 2, 2))


def test_a_footprint_that_jumps_the_antimeridian():
    degrees(shape=(10, 360), west=-180)
    part = propagate.open("a.tif", aoi=geojson([[[178, 2], [-178, 2], [-178.1, 6], [178.1, 6]]]))
    assert (part.x % 360).values.tolist() == [178.5, 179.5, 180.5, 181.5]
    assert part.count() == 16
    assert propagate.open("a.tif", aoi=geojson([ring(-180, 2, 180, 6)])).count() == 4 * 360


def test_an_edge_that_may_go_either_way():
    degrees(shape=(10, 360), west=-180)
    for box in ((160, 2, -160, 3), (-179, 0, 179, 5), (179.2, -6, -179.2, 6), (0, -5, 359, 5)):
        with pytest.raises(PropagateError, match="antimeridian"):
            propagate.open("a.tif", aoi=geojson([ring(*box)]))
    assert propagate.open("a.tif", aoi=geojson([ring(160, 2, 200, 3)])).count() == 40
    long_way = [[-160, 2], [0, 2], [160, 2], [160, 3], [0, 3], [-160, 3]]
    assert propagate.open("a.tif", aoi=geojson([long_way])).count() == 320


def test_a_ring_outside_the_first():
    area = geojson([ring(0, 0, 2, 2), ring(6, 6, 9, 9)])
    command(f"calc a a={degrees()} --aoi {area} --chunks 2 --verify full -o t.tif")
    assert np.nansum(read("t.tif")) == 4 + 9


def test_a_polygon_smaller_than_a_pixel():
    line = f"calc a a={degrees()} --aoi {geojson([ring(2.1, 2.1, 2.3, 2.3)], [ring(4, 4, 5, 5)])}"
    assert "1 of 2 polygons are smaller than a pixel" in command(f"{line} -o t.tif")
    assert "warning" not in command(f"{line} --res 0.1deg -o fine.tif")
    assert np.nansum(read("fine.tif")) == 4 + 100


def layers(name, **options):
    for layer, box in {"county": (0, 0, 5, 5), "fields, 2021": (6, 6, 8, 8)}.items():
        shapes = np.array([shapely.box(*box).wkb], object)
        pyogrio.raw.write(
            name, shapes, [], [], geometry_type="Polygon", crs="EPSG:4326", layer=layer, **options
        )


def test_a_layer_is_chosen_by_name():
    layers("a.gpkg")
    assert "layer=county: county, fields, 2021" in command(
        f"calc a a={degrees()} --aoi a.gpkg -o t.tif", 1
    )
    assert "Did you mean" in command("calc a a=a.tif --aoi a.gpkg,layer=country -o t.tif", 1)
    Path("job.toml").write_text(
        'model="calc"\nformula="a"\noutput="t.tif"\ninputs.a="a.tif"\n'
        'options.aoi="a.gpkg,layer=fields, 2021"'
    )
    command("batch job.toml")
    assert read("t.tif").sum() == 4
    assert "passed" in command("verify t.tif")


def test_the_folders_of_a_kml_are_one_layer():
    def folder(name, box):
        points = " ".join(f"{x},{y}" for x, y in ring(*box))
        return (
            f"<Folder><name>{name}</name><Placemark><Polygon><outerBoundaryIs><LinearRing>"
            f"<coordinates>{points}</coordinates></LinearRing></outerBoundaryIs></Polygon>"
            "</Placemark></Folder>"
        )

    folders = folder("a", (0, 0, 2, 2)) + folder("b", (5, 5, 6, 6))
    Path("a.kml").write_text(
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{folders}</Document></kml>'
    )
    assert propagate.open(degrees(), aoi="a.kml").count() == 5
    assert propagate.open("a.tif", aoi="a.kml,layer=b").count() == 1


def granule(name, south, hole=False):
    with netCDF4.Dataset(name, "w") as file:
        dims = [file.createDimension(*one).name for one in (("line", 3), ("pixel", 4))]
        file.createGroup("geophysical").createVariable("kd", "f4", dims)[:] = 1
        group, (rows, columns) = file.createGroup("navigation"), np.indices((3, 4))
        for word, attrs, values in (
            ("latitude", NORTH, south + rows),
            ("longitude", EAST, columns),
        ):
            group.createVariable(word, "f4", dims).setncatts(attrs)
            group[word][:] = np.where(hole & (rows + columns == 0), -9999, values)
    return name


def test_a_swath_has_the_positions_of_a_sibling_group():
    granule("20200101.nc", 10), granule("20200102.nc", -40)
    assert propagate.open("20200101.nc", var="kd", bounds=(0.5, 10.5, 5, 20)).shape == (2, 3)
    with pytest.raises(PropagateError, match="differ in 'latitude'"):
        propagate.open("{date:%Y%m%d}.nc", var="kd")


def test_minus_9999_is_no_position():
    with pytest.warns(PropagateWarning, match="1 positions of -9999"):
        assert propagate.open(granule("a.nc", 10, hole=True), var="kd").latitude.min() == 10
    assert propagate.open("a.nc", var="kd", nodata="none").latitude.min() == -9999


def test_an_output_with_no_crs_gets_a_warning():
    assert "has no CRS" in command(f"calc a a={write('a.tif', np.ones((2, 2)), crs=None)} -o t.tif")
    with rasterio.open("a.tif", "r+") as file:
        file.crs = "EPSG:32633"
    assert "warning" not in command("calc a a=a.tif -o placed.tif")
    globe("curvilinear", 0).to_netcdf("a.nc")
    assert "Write .nc" in command("calc a a=a.nc -o lost.tif")
    assert "warning" not in command("calc a a=a.nc -o kept.nc")


def test_bounds_across_the_gap_of_a_nearly_global_grid():
    with pytest.warns(PropagateWarning, match="the rest is nodata"):
        part = propagate.open(degrees(size=2, shape=(5, 175)), bounds=(-20, 0, 30, 10))
    assert part.x[part.notnull().all("y").values].values.tolist() == [
        *range(-19, -10, 2),
        *range(1, 30, 2),
    ]
    uneven = propagate.open(globe("gaussian", 0)[:, :-2], bounds=(-21, 0, 11, 30))
    assert uneven.lon.values.tolist() == [-20, -15, 0, 5, 10]


def test_a_swath_with_channels_after_its_pixels():
    for name, south in {"20200101.nc": 10, "20200102.nc": -40}.items():
        with netCDF4.Dataset(granule(name, south), "a") as file:
            file.createDimension("channel", 2)
            file["geophysical"].createVariable("tb", "f4", ("line", "pixel", "channel"))[:] = 1
    with pytest.raises(PropagateError, match="differ in 'latitude'"):
        propagate.open("{date:%Y%m%d}.nc", var="tb")
