"""The reader that goes past GDAL gives GDAL's pixels, or leaves the file to it."""

import itertools
import uuid
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate.formats.geotiff import tiles as tiff_tiles
from propagate_kernels.cpu import predictors
from tests.support import command, listing, read, write


@st.composite
def layouts(draw):
    dtype = draw(st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"]))
    compress = draw(st.sampled_from(["deflate", "deflate", "deflate", "none", "lzw", "zstd"]))
    # Older GDALs cannot write differences of 64-bit samples.
    predictors = [1, *[2] * (dtype[1] != "8"), *[3] * (dtype[0] == "f")]
    profile = {
        "compress": compress,
        "predictor": 1 if compress == "none" else draw(st.sampled_from(predictors)),
        "interleave": draw(st.sampled_from(["band", "pixel"])),
        "endianness": draw(st.sampled_from(["little", "little", "little", "big"])),
        "bigtiff": draw(st.sampled_from(["yes", "no"])),
        "sparse_ok": draw(st.booleans()),
    }
    if draw(st.booleans()):
        profile |= {"tiled": True, "blockxsize": draw(st.sampled_from([16, 48])), "blockysize": 32}
    else:
        profile["blockysize"] = draw(st.integers(1, 90))
    shape = draw(st.integers(1, 4)), draw(st.integers(1, 80)), draw(st.integers(1, 150))
    spans = [
        sorted(draw(st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True)))
        for n in shape
    ]
    return dtype, shape, profile, tuple(slice(*span) for span in spans)


def is_read_directly(dtype, shape, profile, window):
    """What the reader promises to understand. Declining any of it would go unnoticed, but slow."""
    interleaved = profile["interleave"] == "pixel" and shape[0] > 1
    return (
        profile["compress"] in ("deflate", "none")
        and profile["endianness"] == "little"
        and dtype != "i8"
        and not (profile["predictor"] == 3 and interleaved)
        and not touches_a_sparse_tile(window)
    )


def touches_a_sparse_tile(window):
    with rasterio.open("a.tif") as dataset:
        height, width = dataset.block_shapes[0]
        places = itertools.product(*(range(part.start, part.stop) for part in window))
        tiles = {(band + 1, row // height, column // width) for band, row, column in places}
        return not all(
            dataset.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", bidx=band)
            for band, row, column in tiles
        )


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize(("dtype", "predictor"), [("u1", 1), ("u2", 2), ("f4", 3), ("f8", 3)])
def test_a_run_on_a_plain_tiff_asks_gdal_for_no_pixel(monkeypatch, tiled, dtype, predictor):
    data = np.arange(600).reshape(20, 30).astype(dtype)
    write("a.tif", data, compress="deflate", predictor=predictor, tiled=tiled)
    monkeypatch.delattr("propagate.formats.gdal.reader.per_thread")
    command("calc a a=a.tif -o t.tif")
    np.testing.assert_array_equal(read("t.tif"), data)


@settings(max_examples=400)
@given(layouts(), st.booleans())
def test_any_window_of_any_layout_equals_gdals(layout, blank):
    dtype, shape, profile, window = layout
    data = np.random.default_rng(0).bytes(np.prod(shape) * int(dtype[1]))
    data = np.frombuffer(data, dtype).reshape(shape).copy()
    if blank:
        data[:, :32, :48] = 0
    write("a.tif", data, photometric="minisblack", **profile)
    bands = range(window[0].start + 1, window[0].stop + 1)
    found = tiff_tiles.read("a.tif", uuid.uuid4().hex, bands, *window[1:])
    assert (found is not None) == is_read_directly(dtype, shape, profile, window)
    if found is not None:
        with rasterio.open("a.tif") as dataset:
            assert found.tobytes() == dataset.read()[window].tobytes()


@pytest.mark.parametrize("width", [16, 17])
def test_differences_of_64_bit_samples(width):
    data = np.random.default_rng(0).integers(0, 2**64, (3, width, 1), "u8")
    out = np.empty_like(data)
    predictors.undoing_differences(8, data.shape[1], data.shape[2])(
        [np.diff(data, axis=1, prepend=np.uint64(0))], [out]
    )
    np.testing.assert_array_equal(out, data)


@pytest.mark.parametrize("profile", [{"nbits": 12}, {"compress": "lerc"}, {"endianness": "big"}])
def test_what_is_not_understood_is_left_to_gdal(profile):
    data = np.arange(600, dtype="u2").reshape(20, 30)
    write("a.tif", data, **profile)
    assert tiff_tiles.read("a.tif", uuid.uuid4().hex, [1], slice(0, 20), slice(0, 30)) is None
    np.testing.assert_array_equal(propagate.open("a.tif"), data)


def test_sparse_tiles_are_nodata():
    data = np.full((32, 32), 9, "u1")
    data[16:, 16:] = 3
    write(
        "a.tif",
        data,
        nodata=9,
        sparse_ok=True,
        tiled=True,
        blockxsize=16,
        blockysize=16,
        compress="deflate",
    )
    np.testing.assert_array_equal(propagate.open("a.tif"), np.where(data == 9, np.nan, data))


@pytest.mark.parametrize(
    ("compress", "damage"),
    [
        *itertools.product(["deflate", "none", "zstd"], ["truncated", "short count"]),
        ("deflate", "flipped"),  # the others have no checksum
    ],
)
def test_a_damaged_tile_is_an_error_that_names_the_file(compress, damage):
    data = np.random.default_rng(0).integers(0, 9, (64, 64), "u2")
    write("bad.tif", data, tiled=True, blockxsize=32, blockysize=32, compress=compress)
    with tifffile.TiffFile("bad.tif", mode="r+") as file:
        start, counts = file.pages[0].dataoffsets[-1], file.pages[0].databytecounts
        if damage == "short count":
            file.pages[0].tags["TileByteCounts"].overwrite([*counts[:-1], counts[-1] - 40])
    with open("bad.tif", "r+b") as file:
        file.seek(start + 100)
        if damage != "short count":
            file.truncate() if damage == "truncated" else file.write(b"\x55" * 3)
    assert "cannot read bad.tif" in command("transmittance --kappa 0.1 --path bad.tif -o t.tif", 1)
    assert listing() == ["bad.tif"]


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2048, 2048), "f8", {"tile": (2048, 2048), "compression": "zlib"}),
        ((30, 40), "u2", {"compression": "deflate"}),  # the older of its two codes
        ((30, 40, 3), "u1", {"photometric": "rgb"}),
        ((30, 40), "u1", {"photometric": "palette", "colormap": np.zeros((3, 256), "u2")}),
        ((8, 9, 512), "i2", {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_large_tiles_colours_and_deep_pixels_are_read_directly(shape, dtype, options):
    data = (np.arange(np.prod(shape)) % 251).reshape(shape).astype(dtype)
    tifffile.imwrite("a.tif", data, **options)
    expected = np.moveaxis(np.atleast_3d(data), -1, 0)
    bands, window = range(1, len(expected) + 1), (slice(0, size) for size in shape[:2])
    np.testing.assert_array_equal(
        tiff_tiles.read("a.tif", uuid.uuid4().hex, bands, *window), expected
    )


TILED = {"tiled": True, "blockxsize": 32, "blockysize": 16, "compress": "deflate"}


@pytest.mark.parametrize(
    ("dtype", "predictor"),
    [*itertools.product(["u1", "i2", "u4", "f4", "f8"], [1, 2]), ("f4", 3), ("f8", 3)],
)
def test_whole_tiles_of_a_large_file_are_read_in_one_call(limit, monkeypatch, dtype, predictor):
    limit(unrolled=1)
    monkeypatch.delattr(tiff_tiles, "stored_tiles")
    data = np.random.default_rng(0).uniform(0, 200, (3, 50, 100)).astype(dtype)
    write("a.tif", data, predictor=predictor, interleave="band", **TILED)
    for rows, columns in [np.s_[0:50, 0:100], np.s_[16:48, 32:96], np.s_[48:50, 96:100]]:
        found = tiff_tiles.read("a.tif", uuid.uuid4().hex, [3, 1], rows, columns)
        assert found.tobytes() == data[[2, 0], rows, columns].tobytes()


def test_no_flipped_bit_of_a_large_file_gives_other_pixels(limit):
    limit(unrolled=1)
    data = np.random.default_rng(0).integers(0, 9, (16, 32)).astype("u2")
    write("a.tif", data, predictor=2, **TILED)
    with rasterio.open("a.tif") as dataset:
        start = int(dataset.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1))
        length = dataset.block_size(1, 0, 0)
    whole, refused = Path("a.tif").read_bytes(), 0
    for place, bit in itertools.product(range(start, start + length), range(8)):
        Path("a.tif").write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :]
        )
        try:
            found = tiff_tiles.read("a.tif", "one opening", [1], slice(0, 16), slice(0, 32))
        except OSError:
            refused += 1
        else:
            np.testing.assert_array_equal(found[0], data)
    assert refused > 7 * length
