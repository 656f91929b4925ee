"""A VRT's TIFFs are read as GDAL reads them, and a damaged tile is refused by any route."""

import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.dtypes import _gdal_typename
from rasterio.vrt import WarpedVRT

from propagate.formats.gdal.vrt_tiles import VrtTiles
from tests.storage.servers import WebServer
from tests.support import command, listing, read, write

TILED = {"tiled": True, "blockxsize": 64, "blockysize": 64, "compress": "deflate", "zlevel": 1}


def source(name, taken, placed, more="", kind="SimpleSource"):
    rectangles = "".join(
        f'<{tag} xOff="{x}" yOff="{y}" xSize="{width}" ySize="{height}"/>'
        for tag, (x, y, width, height) in (("SrcRect", taken), ("DstRect", placed))
    )
    return (
        f'<{kind}><SourceFilename relativeToVRT="1">{name}</SourceFilename>'
        f"<SourceBand>1</SourceBand>{rectangles}{more}</{kind}>"
    )


def vrt(path, side, dtype, body):
    Path(path).write_text(
        f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}">'
        f'<VRTRasterBand dataType="{_gdal_typename(dtype)}" band="1">{body}</VRTRasterBand>'
        "</VRTDataset>"
    )
    return path


spans = st.tuples(st.integers(0, 39), st.integers(1, 40)).map(
    lambda s: slice(s[0], min(sum(s), 40))
)
pieces = st.tuples(
    st.lists(st.integers(0, 8), min_size=2, max_size=2),
    st.lists(st.integers(-9, 35), min_size=2, max_size=2),
    st.lists(st.integers(1, 22), min_size=2, max_size=2),
    st.sampled_from([None, 0, 3]),
)


@settings(max_examples=200)
@given(
    st.sampled_from(["uint8", "int16", "int32", "float32", "float64"]),
    st.sampled_from([None, 3, 200]),
    st.lists(pieces, max_size=3),
    st.tuples(spans, spans),
)
def test_any_window_of_a_plain_mosaic_equals_gdals(dtype, background, pieces, area):
    body = "" if background is None else f"<NoDataValue>{background}</NoDataValue>"
    for k, (taken, placed, size, nodata) in enumerate(pieces):
        values = np.random.default_rng(k).integers(0, 6, (30, 30)).astype(dtype)
        if values.dtype.kind == "f":
            values[::3] = np.nextafter(values[::3], 9)
            values[1, ::2] = np.nan
        write(f"{k}.tif", values, compress="deflate", blockysize=7, nodata=5)
        more = () if nodata is None else (f"<NODATA>{nodata}</NODATA>", "ComplexSource")
        body += source(f"{k}.tif", [*taken, *size], [*placed, *size], *more)
    with rasterio.open(vrt("a.vrt", 40, dtype, body)) as dataset:
        found = VrtTiles(dataset, uuid.uuid4().hex).read([1], area)
        expected = dataset.read(window=tuple((part.start, part.stop) for part in area))
    np.testing.assert_array_equal(found, expected, strict=True)


WHOLE = (0, 0, 30, 30)


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("uint8", source("a.tif", WHOLE, WHOLE)),
        ("uint16", source("a.tif", WHOLE, (0, 0, 15, 15))),
        ("uint16", source("a.tif", WHOLE, (0.5, 0, 30, 30))),
        ("uint16", source("a.tif", (9, 9, 30, 30), WHOLE)),
        ("uint16", source("a.tif", WHOLE, WHOLE, "<ScaleRatio>2</ScaleRatio>", "ComplexSource")),
        ("uint16", source("a.tif", WHOLE, WHOLE, "<UseMaskBand>1</UseMaskBand>", "ComplexSource")),
        ("uint16", source("a.tif", WHOLE, WHOLE, kind="AveragedSource")),
        ("uint16", f"<NoDataValue>-1</NoDataValue>{source('a.tif', WHOLE, WHOLE)}"),
        ("uint16", source("absent.tif", WHOLE, WHOLE)),
    ],
)
def test_whatever_changes_a_code_or_a_place_is_left_to_gdal(dtype, body):
    write("a.tif", np.arange(900, dtype="u2").reshape(30, 30))
    with rasterio.open(vrt("a.vrt", 30, dtype, body)) as dataset:
        assert VrtTiles(dataset, uuid.uuid4().hex).read([1], (slice(0, 30), slice(0, 30))) is None


def damaged(**profile):
    """Its last tile still inflates to enough bytes, which is all that GDAL asks."""
    codes = np.random.default_rng(0).integers(1, 200, (256, 256), dtype="u2")
    write("good.tif", codes, **TILED, **profile)
    with tifffile.TiffFile("good.tif") as file:
        start, count = file.pages[0].dataoffsets[-1], file.pages[0].databytecounts[-1]
    for zeros in range(300, 2000, 50):
        shutil.copy("good.tif", "a.tif")
        with open("a.tif", "r+b") as file:
            file.seek(start + count // 2)
            file.write(bytes(zeros))
        try:
            if (read("a.tif") != codes).any():
                return codes
        except rasterio.errors.RasterioIOError:
            continue
    raise AssertionError("GDAL noticed each damage")


def warped():
    with rasterio.open("a.tif") as dataset, WarpedVRT(dataset, crs="EPSG:32632") as view:
        rasterio.shutil.copy(view, "a.vrt", driver="VRT")
    return "a.vrt"


ALL = (0, 0, 256, 256)
SCALED = "<ScaleRatio>2</ScaleRatio>", "ComplexSource"
ROUTES = {
    "plain": lambda: vrt("a.vrt", 256, "uint16", source("a.tif", ALL, ALL)),
    "scaled": lambda: vrt("a.vrt", 256, "float32", source("a.tif", ALL, ALL, *SCALED)),
    "shrunk": lambda: vrt("a.vrt", 64, "uint16", source("a.tif", ALL, (0, 0, 64, 64))),
    "nested": lambda: vrt("b.vrt", 256, "uint16", source(ROUTES["scaled"](), ALL, ALL)),
    "warped": warped,
    "itself": lambda: "a.tif",
}


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_corrupt_tile_is_refused_by_any_route(route, is_remote):
    damaged()
    with WebServer().running() as server:
        operand = (f"{server.url}/" if is_remote else "") + ROUTES[route]()
        message = command(f"calc a a={operand} -o t.tif", 1)
    assert "tile 3, 3 of band 1" in message
    assert "a.tif" in message
    assert "t.tif" not in listing()


@pytest.mark.parametrize("profile", [{"endianness": "big"}, {"nbits": 12}])
def test_a_corrupt_tile_is_refused_in_a_layout_that_gdal_decodes(profile):
    damaged(**profile)
    assert "tile 3, 3 of band 1" in command("calc a a=a.tif -o t.tif", 1)
    command("calc a a=good.tif -o t.tif")


def test_a_corrupt_tile_that_is_not_needed_does_no_harm():
    codes, part = damaged(), (0, 0, 128, 128)
    command(
        f"calc a a={vrt('a.vrt', 128, 'uint16', source('a.tif', part, part, *SCALED))} -o t.tif"
    )
    np.testing.assert_array_equal(read("t.tif"), 2 * codes[:128, :128])
