"""Our own COG against GDAL's."""

import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from rio_cogeo.cogeo import cog_validate

import propagate
from propagate.formats.gdal import writer as convert
from propagate.formats.geotiff import cog
from tests.support import SCENE, assert_same_bits, command, packed_scene, read, write


def levels_of(path):
    with rasterio.open(path) as file:
        found = [file.read()]
        for number in range(len(file.overviews(1))):
            with rasterio.open(path, overview_level=number) as overview:
                found.append(overview.read())
    return found


def assert_is_a_cog(path):
    """Each tile lies behind the last, between its length and its last four bytes."""
    assert cog_validate(path, strict=True, quiet=True) == (True, [], [])
    content = Path(path).read_bytes()
    with tifffile.TiffFile(path) as file:
        spans = [
            span
            for page in reversed(file.pages)
            for span in zip(page.dataoffsets, page.databytecounts, strict=True)
        ]
        end = spans[0][0] - 4
        assert all(tag.valueoffset < end for page in file.pages for tag in page.tags)
    for start, length in spans:
        assert content[end:start] == struct.pack("<I", length)
        end = start + length + 4
        assert content[end - 8 : end - 4] == content[end - 4 : end]
    assert end == len(content)
    with rasterio.open(path) as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"


def means_by_area(values, shape):
    def weights(size, count):
        edges, pixels = np.arange(count + 1)[:, None] * size / count, np.arange(size)
        return np.clip(np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels), 0, 1)

    down, across = map(weights, values.shape[-2:], shape[-2:])
    with np.errstate(invalid="ignore"):
        return (down @ np.nan_to_num(values) @ across.T) / (down @ np.isfinite(values) @ across.T)


@settings(max_examples=20)
@given(
    st.sampled_from(
        [(1, 1), (1, 1100), (513, 3), (1027, 1300), (1024, 1536), (70, 4100), (2, 45, 2051)]
    ),
    st.sampled_from(["float32", "float64", "uint8", "int16"]),
    st.sampled_from([None, 512]),
    st.booleans(),
)
def test_overviews_are_means_by_area_that_skip_nodata(shape, dtype, chunks, bigtiff):
    values = np.random.default_rng(0).random(shape, "f4")
    values[..., 1:200, 7:300], values[values < 0.3] = np.nan, np.nan
    values.flat[0] = 0.5
    options = {"output_range": (0, 1)} if "int" in dtype else {}
    co = {"BIGTIFF": "YES"} if bigtiff else None
    propagate.save(
        values, "t.tif", format="COG", dtype=dtype, chunks=chunks, co=co, overwrite=True, **options
    )
    assert_is_a_cog("t.tif")
    np.testing.assert_allclose(read("t.tif"), values, rtol=0, atol=0.002 if options else 0)
    with rasterio.open("t.tif") as file:
        levels = [
            np.where(one == file.nodata, np.nan, one).astype(float) for one in levels_of("t.tif")
        ]
    assert max(levels[-1].shape) <= 512
    for finer, overview in itertools.pairwise(levels):
        assert overview.shape[1:] == tuple(max(1, side // 2) for side in finer.shape[1:])
        tolerance = (
            {"atol": 0.5 + 1e-6} if options else {"rtol": 1e-7 if dtype == "float32" else 1e-9}
        )
        np.testing.assert_allclose(overview, means_by_area(finer, overview.shape), **tolerance)


def test_it_has_what_gdals_driver_would_give():
    packed_scene((1101, 1207))
    command(f"{SCENE} -f COG -o ours.tif --attr comment=mine")
    command(f"{SCENE} -f COG -o gdals.tif --attr comment=mine --co COMPRESS=LZW")
    for mine, theirs in zip(levels_of("ours.tif"), levels_of("gdals.tif"), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5)
    with rasterio.open("ours.tif") as mine, rasterio.open("gdals.tif") as theirs:
        assert (mine.crs, mine.transform, mine.units) == (
            theirs.crs,
            theirs.transform,
            theirs.units,
        )
        assert mine.tags()["comment"] == theirs.tags()["comment"] == "mine"
    assert propagate.verify("ours.tif").passed


def test_overviews_from_the_tasks_and_from_the_writer_have_the_same_bits(monkeypatch):
    write("a.tif", np.random.default_rng(0).random((40, 4201), "f4"))
    command("calc a*2 a=a.tif -f COG -o tasks.tif")
    real, counts = cog.CogWriter.write, []

    def without_overviews(self, levels):
        counts.append(len(levels))
        real(self, levels[:1])

    monkeypatch.setattr(cog.CogWriter, "write", without_overviews)
    command("calc a*2 a=a.tif -f COG -o writer.tif")
    assert max(counts) > 1
    for first, second in zip(levels_of("tasks.tif"), levels_of("writer.tif"), strict=True):
        assert_same_bits(first, second)


def test_many_small_bands_get_small_tiles():
    write("a.tif", np.arange(300 * 32 * 32, dtype="f4").reshape(300, 32, 32))
    command("calc a*2 a=a.tif -f COG -o t.tif")
    assert_is_a_cog("t.tif")
    with rasterio.open("t.tif") as file:
        assert file.block_shapes[0] == (32, 32)
    assert (read("t.tif") == 2 * read("a.tif")).all()


def test_classes_are_not_averaged():
    write("a.tif", np.random.default_rng(0).choice([10, 50], (600, 600)).astype("u1"))
    propagate.save(propagate.open("a.tif", units="class"), "t.tif", format="COG")
    assert set(np.unique(levels_of("t.tif")[1])) == {10, 50}


@pytest.mark.parametrize(("options", "page"), [("", 0), ("-f COG", 0), ("-f COG", 1)])
def test_a_tile_that_gdal_loses_without_a_word_is_noticed(monkeypatch, options, page):
    packed_scene((1100, 2100))
    real = rasterio.shutil.copy

    def losing_a_tile(source, path, *args, **kwargs):
        real(source, path, *args, **kwargs)
        if source.endswith("source.tif"):
            with tifffile.TiffFile(path, mode="r+") as file:
                for name in ("TileOffsets", "TileByteCounts"):
                    tag = file.pages[page].tags[name]
                    tag.overwrite([tag.value[0], 0, *tag.value[2:]], dtype="I")

    monkeypatch.setattr(convert.rasterio.shutil, "copy", losing_a_tile)
    message = command(f"{SCENE} {options} --co SPARSE_OK=TRUE --co COMPRESS=LZW -o t.tif", 1)
    assert ("an overview is missing" if page else "the disk may be full") in message
    assert not Path("t.tif").exists()
