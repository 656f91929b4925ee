"""A raster lies where its file says, in every convention and every output format."""

import cftime
import numpy as np
import pyproj
import pytest
import rasterio.shutil
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning, calc
from tests.formats.cf_files import (
    VALUES,
    centres_by_gdal,
    centres_of,
    lonlat_axes,
    to_lonlat,
    write_netcdf,
)
from tests.support import assert_close, command, read, write

OUTPUTS = pytest.mark.parametrize("output", ["o.tif", "o.nc", "o.zarr"])
X, Y = 310e3 + 2e3 * np.arange(4), 280e3 - 2e3 * np.arange(3)
UTM = pyproj.CRS(32633)
IN_UTM = to_lonlat(UTM, *np.meshgrid(X, Y))


def projected(mapping, size=1.0, units="m", grid_mapping="crs", path="a.nc", **global_attrs):
    variables = {"x": ("x", X / size, {"units": units}), "y": ("y", Y / size, {"units": units})}
    if mapping is not None:
        variables["crs"] = "", 0, mapping
    attrs = {"grid_mapping": grid_mapping} if grid_mapping else {}
    return write_netcdf(path, variables | {"v": ("y x", VALUES, attrs)}, **global_attrs)


def assert_lies_at(operand, expected, output="o.tif"):
    propagate.save(calc("a", a=operand), output, overwrite=True)
    np.testing.assert_allclose(centres_of(output), expected, rtol=0, atol=1e-4)
    if isinstance(operand, str):
        assert propagate.verify(output).passed


@OUTPUTS
@pytest.mark.parametrize(
    ("units", "size"), [("m", 1), ("km", 1e3), ("100 km", 1e5), ("ft", 0.3048)]
)
def test_coordinates_and_their_false_origin_in_any_length(units, size, output):
    mapping = {
        "grid_mapping_name": "lambert_azimuthal_equal_area",
        "longitude_of_projection_origin": 10.0,
        "latitude_of_projection_origin": 52.0,
        "false_easting": 4e5 / size,
        "false_northing": 3e5 / size,
    }
    crs = "+proj=laea +lon_0=10 +lat_0=52 +x_0=4e5 +y_0=3e5 +ellps=WGS84"
    expected = to_lonlat(crs, *np.meshgrid(X, Y))
    assert_lies_at(projected(mapping, size, units), expected, output)
    assert_lies_at(calc("a", a="a.nc")[1:2, 2:], expected[:, 1:2, 2:], output)


@OUTPUTS
@pytest.mark.parametrize(("units", "size"), [("rad", 1), ("microradian", 1e-6)])
def test_scan_angles_are_placed_by_the_satellites_height(units, size, output):
    crs = pyproj.CRS("+proj=geos +h=35786023 +lon_0=-137 +sweep=x +ellps=GRS80")
    mapping = {key: value for key, value in crs.to_cf().items() if key != "crs_wkt"}
    path = projected(mapping, 35786023 * size, units)
    assert_lies_at(path, to_lonlat(crs, *np.meshgrid(X, Y)), output)


def test_a_unit_that_does_not_convert_is_said():
    with pytest.warns(PropagateWarning, match="'degrees', which does not convert"):
        assert propagate.open(projected(UTM.to_cf(), 1e5, "degrees")).rio.crs is None


@OUTPUTS
def test_coordinates_at_the_corners_of_a_stated_transform(output):
    attrs = {
        "crs": "epsg:32633",
        "resolution": 2e3,
        "transform": Affine(2e3, 0, X[0] - 1e3, 0, -2e3, Y[0] + 1e3),
    }
    array = xr.DataArray(VALUES, {"y": Y + 1e3, "x": X - 1e3}, attrs=attrs).chunk()
    assert_lies_at(calc("a", a=array)[1:], IN_UTM[:, 1:], output)
    assert_lies_at(array.assign_coords(y=Y, x=X), IN_UTM, output)


@OUTPUTS
def test_coordinates_at_the_edges_of_their_bounds(output):
    lon = np.arange(4.0)
    edges = {"lon": ("lon", lon, {"units": "degrees_east", "bounds": "edges"})}
    edges["edges"] = "lon two", np.c_[lon, lon + 1], {}
    path = write_netcdf("a.nc", lonlat_axes() | edges | {"v": ("lat lon", VALUES, {})})
    assert_lies_at(path, np.meshgrid(lon + 0.5, [52, 51, 50]), output)


@pytest.mark.parametrize(
    "options",
    [
        {"mapping": UTM.to_cf(), "grid_mapping": "wgs: lat lon crs: x y"},
        {"mapping": UTM.to_cf(), "path": "a.h5"},
        {"mapping": {"epsg_code": "EPSG:32633"}},
        {"mapping": {"proj4": "+proj=utm +zone=33 +datum=WGS84"}},
        {"mapping": None, "grid_mapping": None, "pyproj_srs": "EPSG:32633"},
    ],
)
def test_a_crs_is_found_wherever_a_file_states_it(options):
    assert_lies_at(projected(**options), IN_UTM)


def test_a_crs_is_found_wherever_an_array_states_it():
    array = xr.DataArray(VALUES, {"y": Y, "x": X})
    assert_lies_at(array.assign_coords(epsg=32633), IN_UTM)
    assert_lies_at(array.assign_coords(crs=UTM), IN_UTM)
    assert_lies_at(array.assign_attrs({"proj:code": "EPSG:32633"}), IN_UTM)
    with xr.open_dataset(projected(UTM.to_cf()), chunks={}) as dataset:
        assert_lies_at(dataset.v, IN_UTM)
    with pytest.warns(PropagateWarning, match="grid mapping 'utm' is missing"):
        calc("a", a=array.assign_attrs(grid_mapping="utm"))


@pytest.mark.parametrize("kind", [list, np.array, lambda terms: ", ".join(map(str, terms))])
def test_a_geotransform_may_be_numbers_as_well_as_a_text(kind):
    mapping = {"crs_wkt": UTM.to_wkt(), "GeoTransform": kind([309e3, 2e3, 0, 281e3, 0, -2e3])}
    array = xr.DataArray(VALUES, {"spatial_ref": ((), 0, mapping)}, ("y", "x"), "v")
    array.to_netcdf("a.nc")
    array.to_zarr("a.zarr", zarr_format=2)
    for operand in (array, "a.nc", "a.zarr"):
        assert_lies_at(operand, IN_UTM)


def test_a_crs_is_found_in_a_zarr_store_that_gdal_wrote():
    rasterio.shutil.copy(write("a.tif", VALUES), "a.zarr", driver="Zarr")
    assert_lies_at("a.zarr", centres_by_gdal("a.tif"))


@pytest.mark.parametrize(
    ("first", "second", "driver"),
    [
        ("EPSG:25833", "EPSG:25833+7837", "GTiff"),
        ("EPSG:25833", "+proj=utm +zone=33 +ellps=GRS80 +towgs84=0,0,0", "GTiff"),
        ("EPSG:3035", "EPSG:3035", "AAIGrid"),
        ("EPSG:2193", "EPSG:2193", "AAIGrid"),
    ],
)
def test_systems_that_are_equal_in_practice_join(first, second, driver):
    a, b = write("a.tif", VALUES, crs=first), write("b.img", VALUES, crs=second, driver=driver)
    assert_close(calc("a + b", a=a, b=b).values, 2 * VALUES)


@pytest.mark.parametrize(
    ("other", "words"), [(32634, "origin: 15 or 21"), (23033, "European Datum")]
)
def test_a_refusal_shows_the_difference(other, words):
    with pytest.raises(PropagateError, match=words):
        calc("a + b", a=write("a.tif", VALUES), b=write("b.tif", VALUES, crs=f"EPSG:{other}"))


@OUTPUTS
@pytest.mark.parametrize(
    ("stored", "lon"),
    [
        (lambda lon: np.round(lon, 4), 10 + np.arange(40) / 240),
        (lambda lon: lon.astype("f4").astype(float), 170 + np.arange(40) / 1200),
        (lambda lon: lon % 360, np.arange(-2.5, 3)),
        (lambda lon: (lon + 180) % 360 - 180, np.arange(177.5, 183)),
    ],
)
def test_rounded_or_wrapped_longitudes_are_still_a_regular_grid(stored, lon, output):
    axes = lonlat_axes(stored(lon), x="across", y="down")
    path = write_netcdf("a.nc", axes | {"v": ("down across", np.ones((3, len(lon))), {})})
    assert_lies_at(path, np.meshgrid(lon, [52, 51, 50]), output)


def test_an_uneven_axis_is_still_no_grid():
    write_netcdf("a.nc", lonlat_axes([1.5, 2.5, 3.5, 4.9]) | {"v": ("lat lon", VALUES, {})})
    assert "not a regular map grid" in command("calc a a=a.nc -o o.tif", 1)


def dated(name, days=(0, 1, 2), units="days since 2020-01-01"):
    stack = {name: (name, days, {"units": units}), "v": (f"{name} lat lon", [VALUES] * 3, {})}
    return write_netcdf(f"{name}.nc", lonlat_axes() | stack)


def test_axes_of_one_kind_pair_if_their_labels_agree():
    command(f"calc a+b a={dated('time')} b={dated('valid_time')} -o o.tif")
    assert_close(read("o.tif"), np.array([2 * VALUES] * 3))
    assert propagate.verify("o.tif").passed
    with pytest.raises(PropagateError, match="differ in 'time'"):
        calc("a + b", a="time.nc", b=dated("day", (1, 2, 3)))


def test_times_that_have_no_dates_are_numbers_of_one_epoch():
    months = dated("time", units="months since 1960-01-01")
    command(f"calc a a={months} -o o.nc")
    assert propagate.verify("o.nc").passed
    with pytest.raises(PropagateError, match="months since 1970"):
        calc("a + b", a=months, b=dated("t", units="months since 1970-01-01"))


def curvilinear(dims, names, shift=0):
    lon, lat = np.meshgrid(np.arange(4.0) + shift, np.arange(3.0))
    tables = [(dims, lon, {"units": "degrees_east"}), (dims, lat, {"units": "degrees_north"})]
    return xr.DataArray(VALUES, dict(zip(names, tables, strict=True)), dims)


@pytest.mark.parametrize(
    "other",
    [
        curvilinear(("south_north", "west_east"), ("XLONG", "XLAT")),
        curvilinear(("y", "x"), ("XLONG", "XLAT")),
        xr.DataArray(VALUES),
        xr.DataArray(np.ones((2, 2)), dims=("nj", "ni")),
    ],
)
def test_two_rasters_are_neither_crossed_nor_joined_by_index(other):
    with pytest.raises(PropagateError, match="Resample"):
        calc("a*b", a=write("a.tif", VALUES), b=other)


def test_positions_are_compared_under_any_names():
    first = curvilinear(("y", "x"), ("lon", "lat"))
    assert calc("a*b", a=first, b=curvilinear(("y", "x"), ("XLONG", "XLAT"))).shape == (3, 4)
    with pytest.raises(PropagateError, match="differ in longitude"):
        calc("a*b", a=first, b=curvilinear(("y", "x"), ("XLONG", "XLAT"), shift=5))


def test_other_broadcasting_stays_but_values_per_band_make_no_outer_product():
    table = xr.DataArray(np.ones((2, 5)), dims=("wavelength", "angle"))
    result = calc("a*b", a=write("a.tif", VALUES), b=table)
    assert result.size == 120
    with pytest.raises(PropagateError, match="could go along any of"):
        calc("r*w", r=result, w="[1, 2]")


@pytest.mark.parametrize("stale", [np.zeros((4, 2)), np.c_[190:194, 191:195] - 0.5])
def test_bounds_that_miss_their_coordinates_move_nothing(stale):
    axes = lonlat_axes() | {"edges": ("lon two", stale, {}), "v": ("lat lon", VALUES, {})}
    axes["lon"][2]["bounds"] = "edges"
    assert_lies_at(write_netcdf("a.nc", axes), np.meshgrid([10, 11, 12, 13], [52, 51, 50]))


@pytest.mark.parametrize(("size", "units"), [(1, "rad"), (35786023, "1")])
def test_scan_angles_with_a_stale_unit_or_none(size, units):
    crs = pyproj.CRS("+proj=geos +h=35786023 +lon_0=0 +ellps=GRS80")
    with pytest.warns(PropagateWarning, match="were taken"):
        array = propagate.open(projected(crs.to_cf(), size, units))
    assert_lies_at(array, to_lonlat(crs, *np.meshgrid(X, Y)))


def test_a_unit_that_is_not_known_keeps_the_crs():
    with pytest.warns(PropagateWarning, match="taken to be in those"):
        assert propagate.open(projected(UTM.to_cf(), 1, "meters_east")).rio.crs == UTM


def test_a_grid_mapping_is_not_fetched_for_other_coordinates():
    with xr.open_dataset(projected(UTM.to_cf())) as dataset:
        moved = dataset.v.assign_coords(x=X + 7)
        with pytest.warns(PropagateWarning, match="is missing"):
            assert calc("a", a=moved).rio.crs is None


def test_counted_rows_and_columns_do_not_hide_other_positions():
    a, b = (
        curvilinear(("y", "x"), ("lon", "lat"), shift).assign_coords(y=range(3), x=range(4))
        for shift in (0, 5)
    )
    with pytest.raises(PropagateError, match="differ in longitude"):
        calc("a + b", a=a, b=b)


def test_equal_numbers_in_other_units_are_other_labels():
    a, b = (
        xr.DataArray([1, 2], {dim: (dim, [10, 20], {"units": units})})
        for dim, units in (("level", "hPa"), ("depth", "m"))
    )
    with pytest.raises(PropagateError, match="in hPa, and b in m"):
        calc("a + b", a=a, b=b)


@pytest.mark.parametrize("name", ["valid_time", "time", "date"])
def test_a_forecasts_steps_are_not_crossed_with_dates(name):
    stack = propagate.open(dated("time"))
    forecast = stack.rename(time=name).swap_dims({name: "step"})
    with pytest.raises(PropagateError, match="swap_dims"):
        calc("a + b", a=stack, b=forecast)
    assert calc("a + b", a=stack, b=forecast.swap_dims(step=name)).shape == (3, 3, 4)


def test_info_gives_the_extremes_of_a_table_of_positions():
    tables = {"lat": [[33.0, 32.0], [37.0, 36.0]], "lon": [[7.0, 8.0], [6.0, 7.5]]}
    coords = {name: (("j", "i"), table) for name, table in tables.items()}
    xr.DataArray(np.eye(2), coords, ("j", "i"), name="rain").to_netcdf("swath.nc")
    shown = " ".join(command("info swath.nc").split())
    assert "lat 32.0 to 37.0 lon 6.0 to 8.0" in shown


@pytest.mark.parametrize(
    "labels",
    [
        ["early", "late"],
        np.array(["1990", "1999"], "M8[ns]"),
        np.array([cftime.DatetimeNoLeap(2020, 1, 1), None]),
    ],
)
def test_dates_that_are_about_something_else_broadcast_with_time(labels):
    series = xr.DataArray(np.ones(2), {"time": np.array(["2020", "2021"], "M8[ns]")}, "time")
    sites = xr.DataArray(np.ones(2), {"date": ("site", labels)}, "site")
    assert calc("a * b", a=series, b=sites).shape == (2, 2)
    assert calc("a * b", a=series * sites, b=sites).shape == (2, 2)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_the_same_dates_beside_an_axis_are_refused_in_any_order_and_calendar(calendar):
    def days(calendar):
        return xr.date_range("2020-01-01", periods=3, calendar=calendar, use_cftime=True).values

    series = xr.DataArray(np.ones(3), {"time": days("noleap")}, "time")
    steps = xr.DataArray(np.ones(3), {"date": ("step", days(calendar)[::-1])}, "step")
    with pytest.raises(PropagateError, match="has its dates along 'step'"):
        calc("a * b", a=series, b=steps)


@pytest.mark.parametrize(
    ("times", "labels"),
    [
        ([0.5, 1.5, 2.5], [0.5, 1.5, 2.5]),
        ([0, 1, 2], [0.0, 1.0, 2.0]),
        (np.array([0, 1, 2], "m8[s]"), np.array([0, 1000, 2000], "m8[ms]")),
    ],
)
def test_the_same_undated_times_beside_an_axis_are_refused(times, labels):
    series = xr.DataArray(np.ones(3), {"time": times}, "time")
    steps = xr.DataArray(np.ones(3), {"date": ("step", labels)}, "step")
    with pytest.raises(PropagateError, match="has its dates along 'step'"):
        calc("a * b", a=series, b=steps)
