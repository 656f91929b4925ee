"""Arrays from Python, whoever opened them."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import rioxarray
import xarray as xr
from rioxarray.merge import merge_arrays

import propagate
from propagate import PropagateError, PropagateWarning
from tests.support import assert_close, packed_scene, read, write

CODES = np.array([[0, 30, 100, 101, 255]], "u1")
VALUES = np.array([[1, 4, 11, np.nan, np.nan]])


def values_of(array):
    return np.squeeze(propagate.calc("x", x=array).values)


@pytest.mark.parametrize(
    "options", [{}, {"masked": True}, {"mask_and_scale": True}, {"chunks": True}]
)
@pytest.mark.parametrize("place", ["band", "tags"])
def test_what_rioxarray_opened_is_decoded_exactly_once(place, options):
    tags, edit = {"valid_range": "0, 100"}, {"scales": [0.1], "offsets": [1]}
    if place == "tags":
        tags, edit = tags | {"scale_factor": 0.1, "add_offset": 1}, {}
    array = rioxarray.open_rasterio(
        write("a.tif", CODES, nodata=255, tags=tags, edit=edit), **options
    )
    assert_close(values_of(array), VALUES[0])


@pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ")
@pytest.mark.parametrize("decoded", [False, True])
def test_rioxarrays_scales_per_band_follow_a_selection(decoded):
    write("a.tif", np.full((3, 2, 2), 10, "i2"), edit={"scales": [1, 2, 3], "offsets": [0, 0, 5]})
    array = rioxarray.open_rasterio("a.tif", mask_and_scale=decoded)
    assert values_of(array.sel(band=[3, 1]))[:, 0, 0].tolist() == [35, 10]
    assert values_of(array.sel(band=2))[0, 0] == 20


@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}])
def test_an_odd_scale_tag_is_refused_through_rioxarray_too(options):
    array = rioxarray.open_rasterio(write("a.tif", CODES, tags={"scaling_factor": 0.01}), **options)
    with pytest.raises(PropagateError, match="scaling_factor"):
        values_of(array)


@pytest.mark.parametrize("decoded", [False, True])
def test_what_xarray_opened_is_decoded_exactly_once(decoded):
    attrs = {"scale_factor": 0.1, "add_offset": 1.0, "_FillValue": np.int8(-1), "_Unsigned": "true"}
    attrs["valid_range"] = np.array([0, 100], "i1")
    xr.DataArray(CODES.view("i1"), dims=("y", "x"), attrs=attrs, name="v").to_netcdf("a.nc")
    with xr.open_dataarray("a.nc", mask_and_scale=decoded) as array:
        assert_close(values_of(array), VALUES[0])


def test_an_opened_array_reaches_the_kernel_as_codes_until_it_is_changed():
    packed_scene()
    path = propagate.open("path.tif")
    assert "uint8" in propagate.verify(propagate.transmittance(0.05, path.copy())).inputs["path"]
    path[0, 0] = 1000.0
    result = propagate.transmittance(0.001, path)
    assert "float64" in propagate.verify(result).inputs["path"]
    assert float(result[0, 0]) == pytest.approx(np.exp(-2))


def test_arithmetic_and_slices_of_an_opened_array_are_not_scaled_again():
    packed_scene()
    path = propagate.open("path.tif")
    assert_close(values_of(path * 2), read("path.tif") * 2)
    assert_close(values_of(path[5:20, ::2].T), read("path.tif")[5:20, ::2].T)


def test_units_are_read_from_the_array_as_it_is_passed():
    write("a.tif", np.array([[2.0]]), edit={"units": ["m"]})
    path = propagate.open("a.tif")
    path.attrs["units"] = "km"
    result = propagate.transmittance("1e-3 1/m", path, passes=1)
    assert float(result[0, 0]) == pytest.approx(np.exp(-2))
    propagate.save(result, "t.tif")
    assert propagate.verify("t.tif").passed


def test_each_kind_of_array_gives_its_own_kind_and_is_left_unchanged():
    path = np.array([[1.0, 2.0], [3.0, 4.0]], "f4")
    expected = np.exp(-0.2 * path)
    for given, kind in [
        (path, np.ndarray),
        (path.tolist(), np.ndarray),
        (da.from_array(path, 1), da.Array),
        (xr.DataArray(path), xr.DataArray),
    ]:
        result = propagate.transmittance(0.1, given)
        assert isinstance(result, kind)
        assert result.dtype == np.float32
        assert_close(np.asarray(result), expected)
    assert path.tolist() == [[1, 2], [3, 4]]
    assert propagate.transmittance(0.1, 2) == pytest.approx(np.exp(-0.4))
    assert propagate.transmittance(0.1, path, backend="reference").dtype == np.float64


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: da.from_array(a, 2, asarray=False)])
def test_a_masked_array_keeps_its_mask(wrap):
    path = wrap(np.ma.array([1, 2, 3], mask=[0, 1, 0]))
    assert_close(np.asarray(propagate.transmittance(0.5, path)), [np.exp(-1), np.nan, np.exp(-3)])


def test_nothing_is_computed_early_and_the_users_chunks_are_kept():
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    packed_scene()
    with dask.config.set(scheduler=refuse):
        path = propagate.open("path.tif", chunks=32)
        result = propagate.transmittance(propagate.open("kappa.tif", chunks=32) * 2, path)
    assert result.chunks == ((32, 32, 6), (32, 32, 26))


def test_a_lazy_result_survives_pickling():
    expected = packed_scene()
    result = pickle.loads(pickle.dumps(propagate.transmittance("kappa.tif", "path.tif")))
    assert propagate.verify(result).passed
    assert_close(result.values, expected)


def test_data_arrays_broadcast_by_name():
    kappa = xr.DataArray([0.1, 0.2], {"wavelength": [550, 860]})
    path = xr.DataArray(np.arange(6.0).reshape(3, 2), dims=("x", "y"))
    factor = xr.DataArray(np.arange(6.0).reshape(2, 3) / 9, dims=("y", "x")).chunk(1)
    result = propagate.boltzmann(path, beta=kappa, factor=factor)
    xr.testing.assert_allclose(result, np.exp(-kappa * path * factor).transpose(*result.dims))
    assert result.dims == ("wavelength", "x", "y")


def test_one_value_per_band_goes_with_a_stack_or_makes_one():
    write("stack.tif", np.ones((2, 3, 3), "f4"))
    write("flat.tif", np.ones((3, 3), "f4"))
    for path in ("stack.tif", "flat.tif", np.ones((2, 3, 3))):
        result = np.asarray(propagate.transmittance("[0.5, 1]", path))
        assert_close(result[:, 1, 1], np.exp([-1, -2]))
    with pytest.raises(PropagateError, match="2 entries along 'band' but kappa has 3"):
        propagate.transmittance("[1, 2, 3]", "stack.tif")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (np.ones(3, complex), "complex"),
        (np.array(["a"]), "not numbers"),
        (xr.Dataset(), "variables"),
        ({}, "not dict"),
        (np.nan, "NaN"),
        (np.ones(4), "do not broadcast"),
    ],
)
def test_what_is_no_operand_is_named(path, words):
    with pytest.raises(PropagateError, match=words):
        propagate.transmittance(np.ones(3), path)


@pytest.mark.parametrize(
    ("tags", "options", "words"),
    [
        ({"scale_factor": 0.1, "scale_factor_err": 0}, {"mask_and_scale": True}, "but no scale"),
        ({"scaling_factor": 0.1}, {}, "scaling_factor=0.1, which was not applied"),
    ],
)
def test_a_scale_that_arithmetic_may_have_made_stale_warns(tags, options, words):
    raw = rioxarray.open_rasterio(write("a.tif", CODES, tags=tags), **options)
    with pytest.warns(PropagateWarning, match=words):
        values_of(raw.where(raw < 200))


def test_a_modis_scale_that_rioxarray_has_overwritten_is_asked_for():
    path = write("a.tif", CODES, tags={"scale_factor": 0.1, "scale_factor_err": 0})
    codes = (raw := rioxarray.open_rasterio(path)).where(raw <= 100)
    with pytest.raises(PropagateError, match="overwritten with 1"):
        values_of(codes)
    assert_close(values_of(propagate.open(codes, scale=0.1)), VALUES[0] - 1)


@pytest.mark.parametrize("options", [{}, {"chunks": True}])
def test_floats_that_may_or_may_not_have_been_scaled_are_refused_until_one_says(options):
    path = write("a.tif", np.array([[10, 20]], "u1"), edit={"scales": [0.1], "offsets": [1]})
    raw = rioxarray.open_rasterio(path, **options)
    codes, scaled = raw.where(raw < 200), (raw * 0.1 + 1).assign_attrs(raw.attrs)
    for array in (codes, scaled, raw.astype("f4"), raw & 3, raw - raw):
        with pytest.raises(PropagateError, match="may or may not"):
            values_of(array)
    assert_close(values_of(propagate.open(codes, scale=0.1, offset=1.0)), [2, 3])
    assert_close(values_of(propagate.open(scaled, scale=1, offset=0)), [2, 3])


def test_a_scale_that_was_applied_in_place_is_not_applied_again():
    tags = {"valid_range": "7500, 65535"}
    write("a.tif", np.array([[14_751, 0]], "u2"), nodata=0, tags=tags, edit={"scales": [0.02]})
    array = rioxarray.open_rasterio("a.tif", masked=True).load()
    for _ in range(3):
        assert_close(values_of(array), [295.02, np.nan])
    apart = array * 0.02
    array *= 0.02
    for scaled in (array, apart):
        with pytest.raises(PropagateError, match="may or may not"):
            values_of(scaled)
        assert_close(values_of(propagate.open(scaled, scale=1, offset=0)), [295.02, np.nan])


def test_a_comparison_of_packed_values_is_true_or_false():
    edit = {"scales": [0.1], "offsets": [-2]}
    write("a.tif", np.array([[10, 50]], "u2"), nodata=0, edit=edit)
    is_high = rioxarray.open_rasterio("a.tif", masked=True).squeeze("band", drop=True) > 20
    assert_close(values_of(is_high), [0, 1])
    assert_close(values_of(propagate.open("a.tif", mask=is_high)), [np.nan, 3])


def test_a_range_in_codes_is_not_applied_to_values_that_have_lost_their_packing():
    kelvin = xr.DataArray([280.0, 300.0], attrs={"valid_range": np.array([7500, 32000], "u2")})
    with pytest.warns(PropagateWarning, match="valid_range of integers was not applied"):
        assert values_of(kelvin).tolist() == [280, 300]


def test_a_physical_range_on_codes_that_rioxarray_made_floats():
    tags, edit = {"valid_range": "{0.0,1.5}"}, {"scales": [1e-4]}
    write("a.tif", np.array([[-5, 5000, 15001]], "i2"), tags=tags, edit=edit)
    assert_close(values_of(rioxarray.open_rasterio("a.tif", masked=True)), [np.nan, 0.5, np.nan])


def test_other_ways_to_state_nodata():
    assert_close(
        values_of(xr.DataArray(np.array([1, 255], "u1"), attrs={"nodata": 255})), [1, np.nan]
    )
    assert_close(propagate.calc("x", x=[np.ma.masked_equal([1, 255], 255)]), [[1, np.nan]])
    opened = propagate.open(write("a.tif", np.array([[1, 99]], "u1")))
    assert_close(values_of(opened.rio.write_nodata(99)), [1, np.nan])


@pytest.mark.filterwarnings("ignore:Scales differ")
def test_scales_per_band_are_refused_once_the_bands_are_renamed():
    write("a.tif", np.ones((2, 2, 2), "u1"), edit={"scales": [1, 2]})
    with pytest.raises(PropagateError, match="band numbers"):
        values_of(rioxarray.open_rasterio("a.tif").assign_coords(band=[0, 1]))


def test_a_lazy_result_keeps_the_values_that_a_numpy_operand_had():
    kappa = np.full((1, 2), 0.5)
    result = propagate.transmittance(kappa, write("a.tif", np.ones((1, 2), "u1")))
    kappa[:] = 9
    assert propagate.save(result, "t.tif").max == pytest.approx(np.exp(-1))


def test_single_pixels_and_stacked_dimensions():
    opened = propagate.open(write("a.tif", np.arange(6, dtype="u1").reshape(2, 3)))
    assert propagate.verify(propagate.transmittance(0.1, opened[1, 1])).passed
    result = propagate.transmittance(0.1, opened.stack(z=("y", "x"))).unstack("z")
    assert_close(result.sel(y=opened.y).values, np.exp(-0.2 * read("a.tif")))


def write_packed_days():
    for day, offset in ((1, 260.0), (2, 290.0)):
        packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": offset, "_FillValue": -1}
        labels = {"time": [np.datetime64(f"2020-01-0{day}", "ns")], "x": [0, 1, 2]}
        one = xr.DataArray([[[offset + 1] * 3]], labels, ("time", "y", "x"), name="t")
        one.to_netcdf(f"{day}.nc", encoding={"t": packing})
        write(f"{day}.tif", np.ones((2, 3), "i2"), edit={"scales": [day / 10]})


def still_packed():
    return [xr.load_dataset(f"{day}.nc", mask_and_scale=False).t for day in (1, 2)]


def by_rioxarray(**options):
    return [rioxarray.open_rasterio(f"{day}.tif", **options) for day in (1, 2)]


def side_by_side():
    first, second = by_rioxarray()
    return [first, second.assign_coords(x=second.x + 3 * second.rio.resolution()[0])]


def with_floats_first():
    xr.load_dataset("1.nc").drop_encoding().assign(
        time=[np.datetime64("2019-12-31", "ns")]
    ).to_netcdf("0.nc")
    return xr.open_mfdataset("?.nc", mask_and_scale=False).t


@pytest.mark.parametrize(
    "join",
    [
        lambda: xr.open_mfdataset("?.nc", mask_and_scale=False).t.isel(time=1),
        lambda: xr.open_mfdataset("?.nc", mask_and_scale=False).t.load(),
        lambda: xr.open_mfdataset("?.nc", mask_and_scale=False).t.persist(),
        lambda: xr.concat(still_packed(), "time").isel(x=[0]),
        lambda: xr.concat([day.isel(time=0, drop=True) for day in still_packed()], "member"),
        lambda: xr.concat(by_rioxarray(), "time").squeeze(),
        lambda: xr.concat(by_rioxarray(), "band"),
        lambda: xr.concat(by_rioxarray(chunks=True), "time"),
        lambda: xr.concat(by_rioxarray(masked=True), "band"),
        lambda: xr.open_mfdataset("?.nc", mask_and_scale=False).t.isel(time=[1]).load(),
        with_floats_first,
        lambda: xr.concat(by_rioxarray(), "time").isel(time=1),
        lambda: xr.concat(still_packed(), "time").isel(time=1, drop=True),
        lambda: merge_arrays(side_by_side()),
        lambda: xr.concat(side_by_side(), "x"),
        lambda: merge_arrays(side_by_side()).chunk(),
        lambda: merge_arrays(side_by_side()).rio.reproject(4326),
        lambda: xr.concat(by_rioxarray(), "time").isel(band=0, x=0, y=0).copy(),
    ],
)
def test_packed_files_that_xarray_has_joined_are_refused(join):
    write_packed_days()
    with pytest.raises(PropagateError, match="offset of the first alone"):
        values_of(join())


def test_packed_files_can_be_joined_as_that_error_says_or_used_alone():
    write_packed_days()
    assert_close(
        values_of(xr.concat(by_rioxarray(mask_and_scale=True), "time"))[:, 0, 0], [0.1, 0.2]
    )
    assert_close(values_of(by_rioxarray()[1].stack(z=("y", "x"))), [0.2] * 6)
    with xr.open_mfdataset("?.nc", mask_and_scale=False) as joined:
        assert_close(values_of(propagate.open(joined.t, scale=0.5, offset=260)), [[261] * 3] * 2)
    with xr.open_mfdataset("?.nc") as joined:
        assert_close(values_of(joined.t)[:, 0], [261, 291])
    with xr.open_mfdataset("2.nc", mask_and_scale=False) as alone:
        assert_close(values_of(alone.t), [291] * 3)
    xr.load_dataset("2.nc", mask_and_scale=False).assign(flag=lambda d: d.t * 0).to_netcdf("b.nc")
    with xr.open_dataset("b.nc", mask_and_scale=False, chunks={}) as both:
        assert_close(values_of(both.t.roll(x=1)), [291] * 3)
        masked = both.t.where(both.flag == 0, 0)
        assert_close(values_of(propagate.open(masked, scale=0.5, offset=290)), [291] * 3)


def test_a_join_of_as_many_files_as_each_has_bands_is_not_taken_for_renamed_bands():
    paths = [write(f"{k}.tif", np.ones((2, 3, 3), "i2"), edit={"scales": [k, k]}) for k in (2, 3)]
    maps = [rioxarray.open_rasterio(path).isel(band=0, drop=True) for path in paths]
    with pytest.raises(PropagateError, match="offset of the first alone"):
        values_of(xr.concat(maps, "time"))


def test_one_packed_file_may_be_padded_reprojected_or_cut():
    write("a.tif", np.ones((2, 6, 6), "i2"), nodata=-1, edit={"scales": [0.1, 0.1]})
    raw = rioxarray.open_rasterio("a.tif").load()
    padded = raw.rio.pad_box(*np.add(raw.rio.bounds(), [-100, -100, 100, 100]))
    finer = raw.rio.reproject(raw.rio.crs, shape=(18, 18))
    lazy, points = rioxarray.open_rasterio("a.tif"), xr.DataArray([1, 3], dims="point")
    renamed = raw.rename(x="easting", y="northing", band="layer")
    others = lazy.transpose("y", "x", "band"), renamed, raw.isel(x=points, y=points)
    for array in (padded, finer[1], raw.rio.reproject(4326), raw[1, 2:], *others):
        values = values_of(array)
        assert_close(np.unique(values[~np.isnan(values)]), [0.1])


def test_attributes_whose_names_are_no_texts_are_passed_over():
    assert_close(values_of(xr.DataArray(np.ones(3), attrs={1: "a"})), np.ones(3))


def test_an_unused_nodata_tag_warns_also_where_the_codes_are_made_signed():
    array = xr.DataArray(np.array([1, 255], "u1"), attrs={"missing": -1, "_Unsigned": "false"})
    with pytest.warns(PropagateWarning, match="add nodata=-1"):
        values_of(array)
