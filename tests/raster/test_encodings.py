"""Each kind of fault that real products have, on a small file."""

import numpy as np
import pytest
import rasterio
from rasterio.enums import ColorInterp

import propagate
from propagate import PropagateError, PropagateWarning
from tests.support import assert_close, command, write

NAN = np.nan


def assert_reads_as(path, expected, **keys):
    """Both decoders: `open`'s own, and the kernel's."""
    opened = propagate.open(path, **keys)
    expected = np.reshape(np.array(expected, float), opened.shape)
    assert_close(opened.values, expected, 1e-12)
    assert_close(propagate.calc("x", x=opened).values, expected, 1e-7)


def row(values, dtype, **options):
    return write("a.tif", np.array([values], dtype), **options)


def test_the_bands_own_scale_wins_over_tags_and_is_applied_once():
    path = row([10, 20], "i2", edit={"scales": [0.5], "offsets": [1]}, tags={"scale_factor": 0.1})
    assert_reads_as(path, [6, 11])
    assert_reads_as(path, [21, 41], scale=2)
    assert_reads_as(path, [5, 10], offset=0)


def test_tags_scale_integers_but_not_floats():
    tags = {"scale_factor": 0.1, "add_offset": 2}
    assert_reads_as(row([10, 20], "u1", tags=tags), [3, 4])
    assert_reads_as(row([10.5, 20], "f4", tags=tags), [10.5, 20])


@pytest.mark.parametrize("tag", ["scaling_factor", "Scale", "SCALE_FACTOR", "QUANTIFICATION_VALUE"])
def test_another_tag_that_looks_like_a_scale_is_refused_until_the_user_decides(tag):
    path = row([100, 200], "i2", tags={tag: "0.0001"})
    with pytest.raises(PropagateError, match=f"{tag}=0.0001.*scale=0.0001"):
        propagate.open(path)
    assert_reads_as(path, [0.01, 0.02], scale=1e-4)
    assert "models refuse this" in command("info a.tif")


def test_a_scale_that_may_be_a_divisor_warns():
    path = row([1, 2], "i2", edit={"scales": [10000]})
    with pytest.warns(PropagateWarning, match="scale=0.0001"):
        assert_reads_as(path, [1e4, 2e4])


def test_each_band_has_its_own_scale_also_in_a_selection():
    edit = {"scales": [1, 2, 3], "offsets": [0, 10, 20]}
    path = write("a.tif", np.array([[[1, 0]], [[2, 0]], [[3, 5]]], "u1"), nodata=0, edit=edit)
    assert_reads_as(path, [1, NAN, 14, NAN, 29, 35])
    assert_reads_as(path, [14, NAN, 29, 35], band=(2, 3), chunks={"band": 1})
    assert propagate.open(path, band=3).dims == ("y", "x")


@pytest.mark.parametrize(
    ("dtype", "stored", "nodata"),
    [
        ("f4", NAN, NAN),
        ("f4", NAN, None),
        ("f4", -9999.9, -9999.9),
        ("f4", np.finfo("f4").min, -3.4e38),
        ("f4", -3.4e38, float(np.finfo("f4").min)),
        ("f8", -1.7e308, -1.7e308),
        ("f8", np.finfo("f8").min, -1.7e308),
        ("f8", -3.4e38, -3.4e38),
        ("i1", -128, -128),
        ("u4", 2**32 - 1, 2**32 - 1),
    ],
)
def test_nodata_as_it_is_written(dtype, stored, nodata):
    assert_reads_as(row([stored, 0, 3], dtype, nodata=nodata), [NAN, 0, 3])


def test_nodata_of_64_bit_integers_is_exact():
    row([2**63 - 1, 2**63 - 2], "i8")
    band = '<PAMRasterBand band="1"><NoDataValue>9223372036854775807</NoDataValue></PAMRasterBand>'
    with open("a.tif.aux.xml", "w") as sidecar:
        sidecar.write(f"<PAMDataset>{band}</PAMDataset>")
    assert_reads_as("a.tif", [NAN, 2.0**63])


@pytest.mark.parametrize("nodata", [-9999, 256, 0.5, NAN, -3.4e38])
def test_nodata_outside_the_type_matches_nothing(nodata):
    assert_reads_as(row([0, 241, 255], "u1"), [0, 241, 255], nodata=nodata)
    assert_reads_as(row([0, 241, 255], "u1", tags={"_FillValue": nodata}), [0, 241, 255])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"_FillValue": 5}, [-2, NAN, 100, 101]),
        ({"missing_value": "{5,101}"}, [-2, NAN, 100, NAN]),
        ({"valid_range": "0, 100"}, [NAN, 5, 100, NAN]),
        ({"valid_min": 5}, [NAN, 5, 100, 101]),
        ({"valid_max": 5}, [-2, 5, NAN, NAN]),
        ({"_Unsigned": "true"}, [254, 5, 100, 101]),
        ({"_Unsigned": "true", "_FillValue": -2, "valid_range": "6 -1"}, [NAN, NAN, 100, 101]),
        ({"scale_factor": 0.1, "valid_range": "0, 100"}, [NAN, 0.5, 10, NAN]),
    ],
)
def test_masks_from_tags(tags, expected):
    assert_reads_as(row([-2, 5, 100, 101], "i1", tags=tags), expected)


@pytest.mark.parametrize("span", ["150.0, 350.0", "150, 350", "149.995, 350"])
def test_a_range_in_physical_units_does_not_mask_everything(span):
    path = row([14999, 15000, 35000, 35001], "u2", tags={"scale_factor": 0.01, "valid_range": span})
    assert_reads_as(path, [NAN, 150, 350, NAN])


def test_a_tag_that_cannot_be_read_is_refused_with_the_key_that_replaces_it():
    path = row([1, 200], "u1", tags={"valid_range": "0 to 100"})
    with pytest.raises(PropagateError, match=r"valid_range.*valid=LO:HI"):
        propagate.open(path)
    assert_reads_as(path, [1, NAN], valid=(0, 100))


def test_the_users_keys_mask_clip_and_recode():
    path = row([0, 3, 50, 250, 253, 255], "u1", nodata=255, edit={"offsets": [-5]})
    assert_reads_as(path, [NAN, -2, 45, NAN, NAN, NAN], nodata=[0, (249, 254)])
    assert_reads_as(path, [-5, -2, 45, 245, 248, 250], nodata="none")
    assert_reads_as(
        path, [0, 0, 45, NAN, -1, 7], valid=(None, 100), clip=(0, None), recode={253: -1, 255: 7}
    )
    with pytest.raises(PropagateError, match="uint8 has no code 300"):
        propagate.open(path, recode={300: 0})


@pytest.mark.parametrize("internal", [True, False])
def test_a_mask_band_counts_besides_nodata(internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal):
        path = row([1, 2, 3], "u1", nodata=3, mask=np.array([[0, 255, 255]], "u1"))
    assert_reads_as(path, [NAN, 2, NAN])


@pytest.mark.parametrize("nodata", [None, 3])
def test_alpha_is_a_mask_unless_it_is_asked_for(nodata):
    edit = {"colorinterp": [ColorInterp.gray, ColorInterp.alpha]}
    path = write("a.tif", np.array([[[1, 2, 3]], [[0, 1, 60000]]], "u2"), nodata=nodata, edit=edit)
    assert_reads_as(path, [NAN, 2, NAN if nodata else 3])
    assert_reads_as(path, [0, 1, 60000], band=2)


def test_units_come_from_the_band_then_a_tag_and_the_user_replaces_them():
    assert propagate.open(row([1], "u1", edit={"units": ["km"]}, tags={"units": "m"})).units == "km"
    assert propagate.open(row([1], "u1", tags={"UNIT": "Meter"})).units == "Meter"
    assert propagate.open("a.tif", units="ft").units == "ft"
    write("b.tif", np.ones((2, 1, 1), "u1"), edit={"units": ["m", "km"]})
    with pytest.raises(PropagateError, match="different units"):
        propagate.open("b.tif")


def test_info_says_where_each_part_came_from_and_what_looks_wrong():
    row([-9999, 20, 7], "i2", nodata=7, tags={"scale_factor": 0.5})
    text = command("info a.tif,offset=1,units=m")
    for words in ("scale 0.5 (tag)", "offset 1 (given)", "nodata 7 (the band's own)", "EPSG:32633"):
        assert words in text
    for words in ("-4998.5 to 11", "2 of 3 pixels", "add nodata=-9999", "m (given; length)"):
        assert words in text
    assert "extinction" in command("info 0.3dB/m")
