"""Numbers that are no values: each is masked or named, and the advice gives the right result."""

import re
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateWarning
from tests.support import assert_close, command, read, write

NAN = np.nan


def warnings_in(printed):
    return re.findall(r"(?m)^warning:? +(.*)", printed)


def copied(operand, options=""):
    """The warnings of a copy, which is in t.tif."""
    return warnings_in(command(f"calc a 'a={operand}' {options} -o t.tif --overwrite"))


def slope_with(code, dtype="f4", shape=(40, 50)):
    values = (np.arange(np.prod(shape)) % 97).reshape(shape).astype(dtype)
    values[3, 5:8] = code
    return values


@pytest.mark.parametrize("dtype", ["i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("options", ["", "--chunks 16", "--backend reference"])
def test_an_undeclared_minus_9999_is_nodata_and_is_counted(dtype, options):
    write("a.tif", slope_with(-9999, dtype))
    (warning,) = copied("a.tif", options)
    assert "3 of the values read are -9999" in warning
    assert np.isnan(read("t.tif")).sum() == 3
    assert not copied("a.tif,nodata=-9999")
    assert not copied("a.tif,nodata=none")
    assert read("t.tif").min() == -9999


@pytest.mark.parametrize("profile", [{"nodata": -1}, {"edit": {"scales": [0.5]}}])
def test_a_file_that_declares_nodata_or_a_scale_keeps_it_with_a_warning(profile):
    write("a.tif", slope_with(-9999, "i2"), **profile)
    assert "add nodata=-9999" in copied("a.tif")[0]
    assert not np.isnan(read("t.tif")).any()


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_it_is_nodata_in_a_store_and_on_compute(name):
    data = xr.Dataset({"v": (("row", "column"), slope_with(-9999, "i2"))})
    data.to_netcdf(name) if name == "a.nc" else data.to_zarr(name, zarr_format=2)
    with pytest.warns(PropagateWarning, match="some of the values read are -9999"):
        assert propagate.open(name).isnull().sum().compute() == 3


def test_it_is_counted_once_under_a_stack_and_under_a_reduction():
    write("a.tif", slope_with(-9999))
    for day in (1, 2, 3):
        write(f"2021010{day}.tif", slope_with(-9999))
    printed = command("calc a+b a=a.tif 'b={date:%Y%m%d}.tif' --reduce max -o t.tif")
    assert "and 3 more, 12 of the values" in printed


def test_it_is_nodata_in_a_dem_and_before_resampling():
    write("dem.tif", slope_with(-9999) * (slope_with(-9999) < 0))
    line = "transmittance --kappa 0.1 --path 1 --angle 30deg --azimuth 0deg --dem dem.tif,units=m"
    assert "-9999" in command(f"{line} -o t.tif")
    assert np.isnan(read("t.tif")[3, 5:8]).all()
    assert_close(np.nanmin(read("t.tif")), np.nanmax(read("t.tif")))
    assert "-9999" in copied("dem.tif", "--res 100 --resampling average")[0]
    assert not read("t.tif").any()


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(-32768, "i2"), (-999, "f4"), (65535, "u2"), (255, "u1"), (1e36, "f4"), (np.inf, "f4")],
)
@pytest.mark.parametrize("nodata", [None, 0])
def test_a_run_gives_the_warning_of_info_until_its_advice_is_followed(code, dtype, nodata):
    write("a.tif", slope_with(code, dtype), nodata=nodata)
    told = warnings_in(command("info a.tif"))
    assert told
    assert set(told) <= set(copied("a.tif", "--chunks 16"))
    assert not copied("a.tif," + re.search(r"nodata=\S+(?=\.$)", told[0])[0])
    assert np.nanmax(abs(read("t.tif"))) == 96


def test_values_that_merely_reach_such_a_code_are_no_warning():
    assert not copied(write("a.tif", np.arange(256, dtype="u1").reshape(16, 16)))
    assert not copied(write("a.tif", np.arange(-2000, 10_000, dtype="i2").reshape(100, -1)))
    assert not copied(write("a.tif", slope_with(32767, "i2")[:, :6], edit={"scales": [0.1]}))
    hidden = slope_with(255, "u1")
    assert not copied(write("a.tif", hidden, mask=hidden < 255))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_stale_valid_range_is_named(is_saved):
    celsius = xr.DataArray(slope_with(20.5), attrs={"valid_range": [150.0, 400.0]}, name="t")
    if is_saved:
        celsius.to_netcdf("a.nc")
    source = "a.nc" if is_saved else celsius
    with pytest.warns(PropagateWarning, match="valid range 150:400 masks nearly all"):
        propagate.calc("t", t=source).compute()
    assert_close(propagate.open(source, valid=(-100, 100)).values, celsius.values)


def test_a_valid_range_that_masks_flags_is_no_warning():
    mostly_water = np.where(slope_with(0) < 3, 10, 254).astype("u1")
    assert not copied(write("a.tif", mostly_water, tags={"valid_range": "0, 100"}))


@pytest.mark.parametrize(
    ("keys", "nodata", "kept"),
    [
        ("keep=0", 0, [0]),
        ("bits=0:1,keep=0:1", 0, [0, 1, 65]),
        ("bits=3,keep=0", 1, [0, 2, 65]),
        ("keep=2:", 255, [2, 65]),
        ("keep=0:2,nodata=0", 0, [1, 2]),
    ],
)
def test_keep_keeps_the_nodata_code_only_if_it_names_it(keys, nodata, kept):
    codes = np.array([[0, 1, 2, 65, 255]], "u1")
    write("qc.tif", codes, nodata=nodata)
    assert codes[propagate.open(f"qc.tif,{keys}").notnull().values].tolist() == kept


@pytest.mark.parametrize("options", ["", "--backend reference", "--res 20"])
def test_zeros_that_hide_another_tile(options):
    write("in/1.tif", np.tile([9, 9, 0, 0], (2, 1)).astype("u2"))
    write("in/2.tif", np.full((2, 4), 9, "u2"), transform=Affine(10, 0, 500_020, 0, -10, 5_000_000))
    (warning,) = copied("in/?.tif", options)
    assert "add nodata=0" in warning
    assert "add nodata=0" in copied("in/?.tif,scale=0.1,offset=-3", options)[0]
    assert not copied("in/?.tif,nodata=none", options)
    assert not copied("in/?.tif,nodata=0", options)
    assert (read("t.tif") == 9).all()


@pytest.mark.parametrize(
    ("attrs", "keys", "expected"),
    [
        ({"scale_factor": 0.5}, {"scale": 0.5}, [1, 3.5]),
        ({"Slope": 0.5}, {"scale": 0.5}, [1, 3.5]),
        ({"missing_value": 7}, {"nodata": 7}, [2, NAN]),
        ({"valid_max": 5}, {"valid": (0, 5)}, [2, NAN]),
    ],
)
@pytest.mark.parametrize("holder", ["/", "/product"])
def test_a_parent_groups_calibration_is_named(attrs, keys, expected, holder):
    with netCDF4.Dataset("a.nc", "w") as file:
        group = file.createGroup("product/data")
        group.createDimension("row", 1), group.createDimension("column", 2)
        group.createVariable("v", "u1", ("row", "column"))[:] = [[2, 7]]
        (file if holder == "/" else file[holder]).setncatts(attrs)
    with pytest.warns(PropagateWarning, match=f"{min(attrs)}=.*{min(keys)}="):
        propagate.open("a.nc")
    assert_close(propagate.open("a.nc", **keys).values[0], expected)


def test_a_bandpass_adjustment_is_no_offset():
    tags = {"MSI band 8a bandpass adjustment slope and offset": "0.9966, 0.0"}
    assert not copied(write("a.tif", slope_with(0, "i2"), tags=tags))


def test_snaps_valid_pixel_expression_is_named():
    write("p.data/chl.img", np.array([[0, 2]], "f4"), driver="ENVI")
    write("p.data/flags.img", np.array([[0, 1]], "u1"), driver="ENVI")
    Path("p.dim").write_text(
        "<Dimap_Document><Spectral_Band_Info><BAND_NAME>chl</BAND_NAME><VALID_MASK_TERM>"
        "flags.Valid</VALID_MASK_TERM></Spectral_Band_Info><Spectral_Band_Info><BAND_NAME>flags"
        "</BAND_NAME></Spectral_Band_Info></Dimap_Document>"
    )
    assert "flags.Valid" in copied("p.data/chl.img", "--mask p.data/flags.img,bits=0,keep=1")[0]
    assert_close(read("t.tif"), [[NAN, 2]])
