"""Whatever bears on a value is applied, or else said, and the advice leads to the right number."""

import os
from pathlib import Path

import numpy as np
import pint
import pytest
import rasterio.shutil
import rioxarray
import tifffile
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning, attenuate, calc, correct
from tests.formats.cf_files import VALUES, lonlat_axes, write_netcdf
from tests.support import assert_close, command, read, write

NAN = np.nan
pytestmark = pytest.mark.filterwarnings("ignore:.*65535, which is often nodata")
CODES = np.array([[0, 3000, 65535]], "u2")
SENTINEL_2 = {
    "BANDNAME": "B4",
    "BOA_QUANTIFICATION_VALUE": 10000,
    "AOT_QUANTIFICATION_VALUE": 1000,
    "BOA_ADD_OFFSET": -1000,
    "SPECIAL_VALUE_NODATA": 0,
    "SPECIAL_VALUE_SATURATED": 65535,
}


def values_of(path, **keys):
    return propagate.open(path, **keys).values.ravel()


@pytest.mark.parametrize(
    ("band", "keys", "expected"),
    [
        ("B8A", {}, [NAN, 0.2, NAN]),
        ("B4", {"scale": 1}, [NAN, 3000, NAN]),
        ("AOT", {}, [NAN, 3, NAN]),
        ("SCL", {}, [0, 3000, 65535]),
    ],
)
def test_sentinel_2s_tags_decode_each_kind_of_band(band, keys, expected):
    assert_close(
        values_of(write("a.tif", CODES, tags=SENTINEL_2 | {"BANDNAME": band}), **keys), expected
    )


def test_sentinel_2s_offset_follows_the_users_scale():
    with pytest.warns(PropagateWarning, match="offset=-0.1"):
        assert_close(values_of(write("a.tif", CODES, tags=SENTINEL_2), scale=1e-4), [NAN, 0.2, NAN])


@pytest.mark.parametrize(
    ("scale", "offset", "code", "value"),
    [(0.01, -15000, 12000, 270), (0.002, 0.49, 250, 0.99), (1, -65, 100, 35)],
)
def test_hdf4s_offset_is_read_as_its_products_mean_it(scale, offset, code, value):
    tags = {"scale_factor": scale, "add_offset": offset, "calibrated_nt": 21}
    path = write("a.tif", np.array([[code]], "i2"), tags=tags)
    with pytest.warns(PropagateWarning, match="comes from HDF4"):
        assert_close(values_of(path), [value])
    assert_close(values_of(path, offset=0), [code * scale])


def test_envis_reflectance_scale_factor():
    write("a.img", CODES, driver="ENVI")
    Path("a.hdr").write_text(Path("a.hdr").read_text() + "reflectance scale factor = 10000\n")
    assert_close(values_of("a.img"), [0, 0.3, 6.5535])


SNAP = """<Dimap_Document><Spectral_Band_Info><BAND_NAME>vv</BAND_NAME>
    <SCALING_FACTOR>0.01</SCALING_FACTOR><SCALING_OFFSET>-40</SCALING_OFFSET>
    <PHYSICAL_UNIT>intensity_db</PHYSICAL_UNIT>
    <NO_DATA_VALUE_USED>true</NO_DATA_VALUE_USED><NO_DATA_VALUE>0.0</NO_DATA_VALUE>
    </Spectral_Band_Info></Dimap_Document>"""


def test_snaps_header_gives_the_scale_offset_unit_and_nodata():
    tifffile.imwrite("a.tif", CODES[:, :2], extratags=[(65000, "s", 0, SNAP, True)])
    write("s.data/vv.img", CODES[:, :2], driver="ENVI")
    Path("s.dim").write_text(SNAP)
    for path in ("a.tif", "s.data/vv.img"):
        assert_close(attenuate(path, "1 dB/m", "1 m").values, [[NAN, -12]])


@pytest.mark.parametrize("name", ["nodata", "nodatavals", "fill_value", "FillValue"])
def test_other_libraries_nodata(name):
    array = xr.DataArray(CODES, dims=("y", "x"), attrs={name: (3000,)})
    assert_close(calc("a", a=array).values, [[0, NAN, 65535]])


@pytest.mark.parametrize(
    ("tags", "advice", "expected"),
    [
        ({"radiance_scales": "0.5, 0.7"}, {"scale": 0.5}, [0, 1500, 32767.5]),
        ({"Intercept": 2}, {"offset": 2}, [2, 3002, 65537]),
        ({"FILL_VALUE": 3000}, {"nodata": 3000}, [0, NAN, 65535]),
    ],
)
def test_an_unused_tag_warns_until_its_advice_is_followed(tags, advice, expected):
    path, ((key, value),) = write("a.tif", CODES, tags=tags), advice.items()
    with pytest.warns(PropagateWarning, match=f"not applied.*{key}={value}"):
        propagate.open(path)
    assert_close(values_of(path, **advice), expected)


def test_tags_that_bear_on_nothing_are_no_warning():
    tags = {"time_offset": 2, "lat#scale_factor": 3, "QAPERCENTMISSINGDATA": 4, "NODATA_value": 0}
    assert_close(values_of(write("a.tif", CODES, tags=tags, nodata=0)), [NAN, 3000, 65535])


@pytest.mark.parametrize("nodata", [-9999, 4099])
def test_nodata_in_half_precision(nodata):
    assert_close(
        values_of(write("a.tif", np.float32([[nodata, 2]]), nodata=nodata, nbits=16)), [NAN, 2]
    )


def test_a_range_in_codes_masks_floats_and_unscaled_ones_warn():
    tags = {"scale_factor": 0.1, "valid_range": "0, 100"}
    assert_close(values_of(write("a.tif", np.float32([[3.5, 25.4]]), tags=tags)), [3.5, NAN])
    with pytest.warns(PropagateWarning, match="add scale=0.1"):
        propagate.open(write("b.tif", np.float32([[35, 254]]), tags=tags))
    assert_close(values_of("b.tif", scale=0.1), [3.5, NAN])


def mosaic(path, *sources, dtype="Byte"):
    parts = [
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename>'
        '<SrcRect xOff="0" yOff="0" xSize="2" ySize="1"/>'
        f'<DstRect xOff="{2 * k}" yOff="0" xSize="2" ySize="1"/></SimpleSource>'
        for k, name in enumerate(sources)
    ]
    Path(path).write_text(
        f'<VRTDataset rasterXSize="{2 * len(sources)}" rasterYSize="1">'
        f'<VRTRasterBand dataType="{dtype}" band="1">{"".join(parts)}'
        "</VRTRasterBand></VRTDataset>"
    )
    return path


@pytest.mark.parametrize("dtype", ["Byte", "Float32"])
def test_a_vrt_does_not_hide_its_sources_tags(dtype):
    lai = write("a.tif", np.uint8([[35, 254]]), tags={"scale_factor": 0.1, "valid_range": "0, 100"})
    assert_close(
        values_of(mosaic("a.vrt", lai, mosaic("inner.vrt", lai), dtype=dtype)), [3.5, NAN] * 2
    )
    assert_close(values_of("vrt://inner.vrt?bands=1"), [3.5, NAN])
    other = write("b.tif", np.uint8([[1, 2]]), edit={"scales": [0.5]})
    with pytest.raises(PropagateError, match="differ in scale"):
        propagate.open(mosaic("b.vrt", lai, other, dtype=dtype))


@pytest.mark.parametrize(
    "text",
    ["1/20", "0.1*2", "0.1*lai", "10**-2", "2x3", "40deg/2", "2pi", "10⁻³", "3dB-2", "[1, 2]/20"],
)
def test_arithmetic_is_no_unit(text):
    with pytest.raises(PropagateError, match="is arithmetic"):
        attenuate(np.ones(2), 1, 1, background=text)


def test_arithmetic_on_numbers_is_taken_as_a_formula():
    write("a.tif", VALUES)
    command("attenuate --signal 0 --background =1/20 --kappa 99 --path a.tif -o o.tif")
    assert_close(read("o.tif"), np.full((3, 4), 0.05))


def test_an_amplitude_is_weakened_by_the_root_of_the_transmittance():
    signal, t = (np.array([2.0]), "amplitude"), np.exp(-1)
    assert_close(attenuate(signal, 0.5, 1), [2 * np.sqrt(t)])
    assert_close(correct(signal, 0.5, 1), [2 / np.sqrt(t)])
    for background in ("0.5 amplitude", "0.25 power", f"{10 * np.log10(0.25)} dB"):
        seen = attenuate(signal, 0.5, 1, background=background)
        assert_close(seen, [np.sqrt(4 * t + 0.25 * (1 - t))])
        assert_close(correct((seen, "amplitude"), 0.5, 1, background=background), [2])
    with pytest.raises(PropagateError, match="is an amplitude"):
        attenuate(signal, 0.5, 1, background=0.5)


def test_a_decibar_is_no_decibel():
    assert_close(attenuate((np.array([2.0]), "dbar"), 0.5, 1), [2 * np.exp(-1)])


def test_a_pint_unit_is_not_dropped():
    quantity = pint.Quantity(np.array([0.002]), "km")
    result = propagate.transmittance("0.1 1/m", xr.DataArray(quantity, dims="x"))
    assert_close(result.values, [np.exp(-0.4)])
    with pytest.raises(PropagateError, match="as a pair"):
        propagate.transmittance(0.1, [quantity[0]])


def test_resampling_warns_of_decibels_and_refuses_flags():
    like = write("like.tif", np.ones((1, 2)), transform=Affine(20, 0, 500_000, 0, -20, 5_000_000))
    path = write("a.tif", VALUES)
    with pytest.warns(PropagateWarning, match="mean power"):
        propagate.open(path, units="dB", like=like, resampling="average")
    with pytest.raises(PropagateError, match="classes or flags"):
        propagate.open(path, units="class-flag", like=like, resampling="bilinear")
    assert propagate.open(path, units="dB", like=like).shape == (1, 2)


def grib(fields):
    """Each field is a parameter's category and number, a level in Pa, and the forecast hour."""
    place = {"crs": "EPSG:4326", "transform": Affine(1, 0, 10, 0, -1, 50)}
    for category, number, level, hour in fields:
        template = f"{category} {number} 2 0 96 0 0 1 {hour} 100 0 {level} 255 0 0"
        options = {"PDS_PDTN": 0, "PDS_TEMPLATE_ASSEMBLED_VALUES": template, "INPUT_UNIT": "K"}
        source = write("field.tif", 280 + hour + VALUES, **place)
        rasterio.shutil.copy(source, "field.grib2", driver="GRIB", DISCIPLINE=0, **options)
        with open("a.grib2", "ab") as file:
            file.write(Path("field.grib2").read_bytes())
    return "a.grib2"


def test_grib_keeps_its_own_units(monkeypatch):
    monkeypatch.setenv("GRIB_NORMALIZE_UNITS", "YES")
    path = grib([(0, 0, 85000, 0)])
    rasterio.shutil.copy(path, "a.vrt", driver="VRT")
    for name in (path, "a.vrt"):
        array = propagate.open(name)
        assert array.units == "K"
        assert_close(array.compute(scheduler="threads").values, 280 + VALUES)
    assert_close(propagate.open(path, units="degC").values, 6.85 + VALUES)


def test_keys_on_a_grib_temperature_that_may_be_meant_for_celsius_warn():
    path = grib([(0, 0, 85000, 0)])
    with pytest.warns(PropagateWarning, match="apply to its kelvins"):
        propagate.open(path, scale=1.8, offset=32, units="degF")
    with pytest.warns(PropagateWarning, match="apply to its kelvins"):
        propagate.open(path, offset=273.15, units="K")
    fahrenheit = propagate.open(path, scale=1.8, offset=-459.67, units="1")
    assert_close(fahrenheit.values, 44.33 + 1.8 * VALUES)


def test_var_picks_a_grib_element_with_its_dates():
    path = grib([(0, 0, 85000, 0), (1, 1, 85000, 0), (0, 0, 50000, 0), (0, 0, 85000, 6)])
    assert "TMP:85000-ISBL, TMP:50000-ISBL" in command(f"info {path},var=TMP", 1)
    array = propagate.open(path, var="TMP:85000-ISBL")
    assert np.diff(array.time) == np.timedelta64(6, "h")
    assert_close(array.values, np.array([280 + VALUES, 286 + VALUES]))
    assert propagate.open(path, var="RH").units == "%"
    command(f"calc a a={path},var=TMP:85000-ISBL -o o.nc")
    assert propagate.verify("o.nc").passed


def test_a_variable_in_a_group_has_the_coordinates_above_it():
    inner = {"product/no2": ("lat lon", VALUES, {}), "product/more/qa": ("lat lon", 2 * VALUES, {})}
    path = write_netcdf("a.nc", lonlat_axes() | inner)
    assert "var=: product/no2, product/more/qa" in command(f"info {path}", 1)
    for var, factor in (("product/no2", 1), ("/product/more/qa", 2), ("qa", 2)):
        array = propagate.open(path, var=var)
        assert_close(array.values, factor * VALUES)
        assert array.rio.transform() == Affine(1, 0, 9.5, 0, -1, 52.5)
    with pytest.warns(PropagateWarning, match="has rasters in groups too"):
        propagate.open(write_netcdf("b.nc", {"v": ("lat lon", VALUES, {})} | inner))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_lone_zarr_array_and_its_fill_value(zarr_format):
    import zarr

    options = {"shape": (1, 4), "chunks": (1, 2), "dtype": "i2", "zarr_format": zarr_format}
    zarr.create_array("a.zarr", fill_value=-9, **options)[0, :2] = [0, 1]
    assert_close(values_of("a.zarr"), [0, 1, NAN, NAN])
    zarr.create_array("b.zarr", fill_value=0, **options)[0] = [0, 1, 2, 3]
    if zarr_format == 2:
        with pytest.warns(PropagateWarning, match="add nodata=none"):
            propagate.open("b.zarr")
    assert_close(values_of("b.zarr", nodata="none" if zarr_format == 2 else None), [0, 1, 2, 3])


def test_a_small_classic_file_is_whole_until_a_byte_is_cut_off():
    path = write_netcdf(
        "a.nc", {"v": ("y x", VALUES, {})}, "NETCDF3_CLASSIC", history="long " * 300
    )
    assert_close(values_of(path), VALUES.ravel())
    os.truncate(path, os.path.getsize(path) - 1)
    assert "shorter than its header says" in command("info a.nc", 1)


@pytest.mark.parametrize("driver", ["ENVI", "EHdr"])
def test_a_raw_file_that_is_too_short_is_refused(driver):
    assert_close(values_of(write("a.bil", VALUES, driver=driver)), VALUES.ravel())
    os.truncate("a.bil", 40)
    assert "its header says 48" in command("info a.bil", 1)


@pytest.mark.parametrize(
    ("start", "words"), [(b"PK\x03\x04", "zip archive"), (b"<html>", "web page")]
)
@pytest.mark.parametrize("name", ["a.nc", "a.tif"])
def test_a_whole_file_of_another_format_is_named_and_not_called_damaged(start, words, name):
    Path(name).write_bytes(start + bytes(600))
    message = command(f"info {name}", 1)
    assert words in message
    assert "damaged" not in message


def test_subdatasets_whose_names_share_a_word():
    two = {"day/v": ("y x", VALUES, {}), "night/v": ("y x", 2 * VALUES, {})}
    path = write_netcdf("a.h5", two)
    assert "day/v, night/v" in command(f"info {path},var=v", 1)
    assert_close(values_of(path, var="night/v"), 2 * VALUES.ravel())


def test_sentinel_2_with_a_scale_of_its_own_keeps_its_nodata_and_tells_of_its_offset():
    path = write("a.tif", CODES, tags=SENTINEL_2, edit={"scales": [1e-4]})
    with pytest.warns(PropagateWarning, match="add offset=-0.1"):
        propagate.open(path)
    assert_close(values_of(path, offset=-0.1), [NAN, 0.2, NAN])


def test_sources_with_other_masks_are_said():
    sources = [write(f"{k}.tif", np.uint8([[1, k]]), tags={"_FillValue": k}) for k in (254, 255)]
    with pytest.warns(PropagateWarning, match="tags for nodata, range or scale differ"):
        propagate.open(mosaic("a.vrt", *sources))


def test_rioxarray_does_not_hide_the_scale_behind_a_vrt():
    lai = write("a.tif", np.uint8([[35, 254]]), tags={"scale_factor": 0.1, "valid_range": "0, 100"})
    with rioxarray.open_rasterio(mosaic("a.vrt", lai)) as array:
        assert_close(calc("a", a=array).values.ravel(), [3.5, NAN])


def test_a_squared_amplitude_is_a_power():
    assert_close(attenuate((np.array([2.0]), "amplitude^2"), 0.5, 1), [2 * np.exp(-1)])


def test_a_raw_band_of_a_vrt_that_is_too_short_is_refused():
    Path("a.raw").write_bytes(bytes(7))
    Path("a.vrt").write_text(
        '<VRTDataset rasterXSize="2" rasterYSize="2">'
        '<VRTRasterBand dataType="UInt16" band="1" subClass="VRTRawRasterBand">'
        '<SourceFilename relativeToVRT="1">a.raw</SourceFilename></VRTRasterBand></VRTDataset>'
    )
    assert "its header says 8" in command("info a.vrt", 1)


def test_a_tiff_of_several_pages_warns_and_var_picks_one():
    for page in (VALUES, 2 * VALUES):
        tifffile.imwrite("a.tif", page, append=True, photometric="minisblack")
    with pytest.warns(PropagateWarning, match="several pages"):
        propagate.open("a.tif")
    assert_close(values_of("a.tif", var="2"), 2 * VALUES.ravel())
