"""The short cuts through NetCDF-4 and Zarr give what their libraries do."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError
from propagate.conventions.spec import FileSpec
from propagate.formats.file_set import open_file
from propagate_kernels.cpu.predictors import shuffled, unshuffled
from tests.support import assert_same_bits

DIMS = ("time", "y", "x")
DTYPES = st.sampled_from(["u1", "i1", "<i2", ">i2", "<u4", "<i8", "<f4", ">f4", "<f8"])
SHAPES = st.tuples(st.integers(1, 5), st.integers(1, 150), st.integers(1, 150))


def noise(shape, dtype):
    return np.random.default_rng(0).uniform(1, 120, shape).astype(dtype)


def write_netcdf(codes, name="v", group=None, part=..., **storage):
    with netCDF4.Dataset("a.nc", "w") as file:
        for dim, size in zip(DIMS, codes.shape, strict=True):
            file.createDimension(dim, size)
        endian = {">": "big"}.get(codes.dtype.byteorder, "native")
        holder = file.createGroup(group) if group else file
        options = {"compression": "zlib", "endian": endian} | storage
        holder.createVariable(name, codes.dtype, DIMS, **options)[part] = codes[part]
    return "a.nc"


def write_zarr(codes, version=2, part=..., **storage):
    shutil.rmtree("a.zarr", ignore_errors=True)
    names = (
        {"attributes": {"_ARRAY_DIMENSIONS": DIMS}} if version == 2 else {"dimension_names": DIMS}
    )
    group = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    array = group.create_array(
        "v", shape=codes.shape, dtype=codes.dtype, fill_value=125, **names, **storage
    )
    array[part] = codes[part]
    return "a.zarr"


def source_of(path, direct=True, **keys):
    return open_file(FileSpec(path, **keys), direct).source


def assert_reads_as_its_library(path, codes, data):
    first = data.draw(st.integers(1, len(codes)))
    band = data.draw(st.none() | st.tuples(st.just(first), st.integers(first, len(codes))))
    if band:
        codes = codes[first - 1 : band[1]] if band[1] > first else codes[first - 1]
    starts = [data.draw(st.integers(0, size - 1)) for size in codes.shape]
    window = tuple(
        slice(start, data.draw(st.integers(start + 1, size)))
        for start, size in zip(starts, codes.shape, strict=True)
    )
    native = codes.dtype.newbyteorder("=")
    by_library = source_of(path, direct=False, band=band).read(window)[0]
    assert_same_bits(by_library.astype(native), codes[window].astype(native))
    without_library = replace(source_of(path, band=band), access=None)
    assert_same_bits(without_library.read(window)[0], by_library.astype(native))


@settings(max_examples=60)
@given(SHAPES, SHAPES, DTYPES, st.booleans(), st.data())
def test_any_window_of_a_deflated_netcdf(shape, chunk, dtype, shuffle, data):
    codes = noise(shape, dtype)
    path = write_netcdf(codes, chunksizes=tuple(map(min, chunk, shape)), shuffle=shuffle)
    assert_reads_as_its_library(path, codes, data)


ZARR_LAYOUTS = [
    (2, {"compressors": None}),
    (2, {"compressors": numcodecs.Blosc("zstd", shuffle=2)}),
    (2, {"compressors": numcodecs.Zlib(), "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    (2, {"compressors": numcodecs.LZ4()}),
    (3, {}),
    (3, {"compressors": zarr.codecs.BloscCodec(), "chunk_key_encoding": {"name": "v2"}}),
    (
        3,
        {
            "compressors": zarr.codecs.GzipCodec(),
            "serializer": zarr.codecs.BytesCodec(endian="big"),
        },
    ),
]


@settings(max_examples=50)
@given(SHAPES, SHAPES, DTYPES, st.sampled_from(ZARR_LAYOUTS), st.data())
def test_any_window_of_a_zarr_store(shape, chunk, dtype, layout, data):
    codes, chunk = noise(shape, dtype), (chunk[0], *(max(side, 30) for side in chunk[1:]))
    assert_reads_as_its_library(
        write_zarr(codes, layout[0], chunks=chunk, **layout[1]), codes, data
    )


CODES = noise((3, 20, 30), "<i2")
WHOLE = tuple(slice(0, size) for size in CODES.shape)


def with_a_skipped_filter():
    write_netcdf(CODES, chunksizes=(1, 20, 30))
    with h5py.File("a.nc", "r+") as file:
        file["v"].id.write_direct_chunk((1, 0, 0), CODES[1].tobytes(), filter_mask=3)
    return "a.nc"


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_netcdf(CODES, compression=None),
        lambda: write_netcdf(CODES, fletcher32=True),
        with_a_skipped_filter,
        lambda: write_zarr(CODES, order="F"),
        lambda: write_zarr(CODES, filters=[numcodecs.Delta("<i2")]),
        lambda: write_zarr(CODES, 3, chunks=(1, 10, 10), shards=(1, 20, 30)),
        lambda: write_zarr(CODES, 3, filters=[zarr.codecs.TransposeCodec(order=(0, 2, 1))]),
    ],
)
def test_any_other_layout_goes_through_its_library(write):
    source = source_of(write())
    assert source.direct is None or source.direct.read(WHOLE) is None
    assert_same_bits(source.read(WHOLE)[0], CODES)


def test_chunks_that_were_never_written_are_nodata():
    for path in (
        write_netcdf(CODES, part=slice(0, 2), chunksizes=(1, 20, 30)),
        write_zarr(CODES, part=slice(0, 2), chunks=(1, 20, 30)),
    ):
        values = propagate.open(path).values
        assert (values[:2] == CODES[:2]).all()
        assert np.isnan(values[2]).all()


@pytest.mark.parametrize("names", [{"group": "product/day"}, {"name": "x"}])
def test_a_variable_is_found_where_netcdf_has_put_it(names):
    variable = "/".join(filter(None, (names.get("group"), names.get("name", "v"))))
    assert_same_bits(
        source_of(write_netcdf(CODES, **names), var=variable).direct.read(WHOLE), CODES
    )


def test_a_damaged_chunk_is_an_error():
    write_netcdf(CODES), write_zarr(CODES, chunks=CODES.shape)
    with h5py.File("a.nc") as file:
        offset = file["v"].id.get_chunk_info(0).byte_offset
    with open("a.nc", "r+b") as file:
        file.seek(offset + 200)
        file.write(bytes(8))
    Path("a.zarr/v/0.0.0").write_bytes(Path("a.zarr/v/0.0.0").read_bytes()[:-100])
    for path in ("a.nc", "a.zarr"):
        with pytest.raises(PropagateError, match=f"cannot read {path}.*damaged"):
            propagate.open(path).load()


@pytest.mark.parametrize("count", [1, 17, 40_001])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_the_shuffle_is_that_of_numcodecs(dtype, count):
    values = noise(count, dtype)
    planes = shuffled(values)
    assert planes.tobytes() == bytes(numcodecs.Shuffle(values.itemsize).encode(values))
    assert unshuffled(planes).tobytes() == values.tobytes()


@pytest.mark.parametrize("unlimited", ["", "t", "y", "x", "tx", "yx"])
def test_chunks_keep_their_places_whichever_axes_are_unlimited(unlimited):
    import h5netcdf

    sizes, values = {"t": 6, "y": 8, "x": 12}, np.arange(576, dtype="f4").reshape(6, 8, 12)
    with h5netcdf.File("a.nc", "w", libver="latest") as file:
        file.dimensions = {dim: None if dim in unlimited else n for dim, n in sizes.items()}
        for dim in unlimited:
            file.resize_dimension(dim, sizes[dim])
        options = {"chunks": (2, 4, 4), "compression": "gzip", "fillvalue": -1}
        file.create_variable("a", tuple(sizes), "f4", **options)[:, :, :8] = values[:, :, :8]
    values[:, :, 8:] = np.nan
    np.testing.assert_array_equal(propagate.open("a.nc", chunks={"t": 2, "y": 4, "x": 4}), values)
