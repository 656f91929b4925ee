"""The encoder of predicted floats writes standard streams, and leaves what needs matches alone."""

import zlib

import imagecodecs
import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from isal import isal_zlib

from propagate.formats.geotiff.deflating import adler32_address, huffman_tiles
from propagate.formats.geotiff.writer import TileEncoder
from propagate_kernels.cpu.deflate import huffman_streams
from propagate_kernels.cpu.predictors import copying
from tests.support import command, read, write

INFLATERS = zlib.decompress, isal_zlib.decompress, imagecodecs.deflate_decode


def streams_of(tiles, step=1):
    return huffman_streams(list(tiles), copying(), adler32_address(), step)


def assert_inflates_to(stream, tile):
    whole = stream.tobytes()
    for inflate in INFLATERS:
        assert inflate(whole) == tile.tobytes()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.integers(1, 80),
    st.integers(1, 150),
    st.floats(0, 0.06),
    st.floats(0, 0.6),
    st.integers(0, 2**32),
)
def test_any_stream_that_it_writes_is_standard(rows, words, skew, share_of_zeros, seed):
    random = np.random.default_rng(seed)
    weights = np.exp(-skew * random.permutation(256))
    tiles = random.choice(256, (2, rows, 16 * words), p=weights / weights.sum()).astype("u1")
    for row in tiles.reshape(-1, 16 * words):
        start = random.integers(len(row))
        row[start : start + random.integers(1 + int(share_of_zeros * len(row)))] = 0
    for stream, tile in zip(streams_of(tiles), tiles, strict=True):
        if stream is None:  # it would have grown
            assert len(zlib.compress(tile)) > 0.97 * tile.size
        else:
            assert_inflates_to(stream, tile)


@pytest.mark.parametrize("rows", [1, 2, 11, 12, 13, 25, 512])
def test_noise_is_taken_with_runs_of_every_length(rows):
    tiles = np.random.default_rng(rows).integers(1, 200, (70, rows, 2048), "u1")
    for words, tile in enumerate(tiles):
        tile[:, 2048 - 8 * words :] = tile[:, 8 : 8 + 8 * (words // 2)] = 0
    for stream, tile in zip(streams_of(tiles), tiles, strict=True):
        assert_inflates_to(stream, tile)


@pytest.mark.parametrize("byte", [0, 1, 255])
def test_a_constant_is_written_too(byte):
    tiles = np.full((1, 16, 528), byte, "u1")
    assert_inflates_to(*streams_of(tiles), tiles[0])


def test_a_tile_that_its_sample_misjudges_is_declined_within_its_buffer():
    random = np.random.default_rng(0)
    tiles = random.integers(64, 256, (2, 24, 2048), "u1")
    tiles[0, ::2] = random.integers(0, 64, (12, 2048))
    first, second = streams_of(tiles, 2)
    assert first is None
    assert_inflates_to(second, tiles[1])


def noisy(shape):
    """Floats of one exponent, with all else random."""
    return np.random.default_rng(0).uniform(0.5, 1, shape).astype("f4")


def fields():
    random = np.random.default_rng(0)
    noise = noisy((512, 512))
    return {
        "noise": noise,
        "holes": np.where(np.arange(512) % 128 < 40, np.nan, noise),
        "constant": np.full((512, 512), 0.3),
        "nan": np.full((512, 512), np.nan),
        "speckle": random.gamma(4.4, 0.02, (512, 512)),
        "classes": np.exp(-random.integers(0, 5, (512, 512))),
        "enlarged": noise[:256, :256].repeat(2, 0).repeat(2, 1),
        "repeated rows": noise[:256].repeat(2, 0),
        "smooth": np.exp(-np.add.outer(np.arange(512), np.arange(512)) / 1e3),
    }


@pytest.mark.parametrize("name", fields())
def test_a_tile_has_the_bytes_of_isals_in_about_as_few(limit, name):
    tile = fields()[name].astype("f4")
    encode, window = TileEncoder(tile.shape, 512, np.nan, True), (slice(0, 512),) * 2
    (general,) = encode(tile, window).data
    limit(own_deflate=1)
    (ours,) = map(bytes, encode(tile, window).data)
    assert zlib.decompress(ours) == zlib.decompress(general)
    assert len(ours) <= 1.03 * len(general)
    is_ours = ours != general
    assert is_ours == (name == "noise")


@pytest.mark.parametrize("options", ["", "-f COG"])
def test_gdal_reads_what_it_wrote(limit, options):
    values = noisy((2, 700, 1100))
    write("a.tif", values)
    limit(own_deflate=1)
    assert "passed" in command(f"calc a a=a.tif -o t.tif {options}")
    with rasterio.open("t.tif") as dataset:
        offset = int(dataset.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1))
    with open("t.tif", "rb") as file:
        file.seek(offset)
        assert file.read(4) == b"\x78\x01\xed\xe1"  # our counts of symbols, distances and lengths
    np.testing.assert_array_equal(read("t.tif"), values)
    assert "passed" in command("verify t.tif")


def test_the_checksum_through_python_gives_the_same_streams(monkeypatch):
    tile = np.random.default_rng(0).integers(0, 60, (64, 256), "u1")
    (usual,) = huffman_tiles([tile], copying(), 1)
    monkeypatch.setattr("propagate.formats.geotiff.deflating.c_functions", lambda: None)
    (other,) = huffman_tiles([tile], copying(), 1)
    assert zlib.decompress(other) == zlib.decompress(usual) == tile.tobytes()
