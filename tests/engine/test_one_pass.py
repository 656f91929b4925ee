"""A large map goes tile by tile from files to a file, with the same pixels and report."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.transform import from_bounds
from rasterio.warp import transform_bounds, transform_geom

import propagate
from propagate.engine import one_pass
from propagate_kernels.cpu import steps
from tests.support import assert_same_bits, listing, write

SHAPE = 1700, 1100
RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore::propagate.PropagateWarning")


def tiled(name, values, side=512, predictor=2, **options):
    sides = {"blockxsize": side, "blockysize": side, "interleave": "band"}
    write(name, values, tiled=True, compress="deflate", predictor=predictor, **sides, **options)


def noise(dtype="u2", high=8000, shape=SHAPE):
    return RANDOM.uniform(1, high, shape).astype(dtype)


@pytest.fixture
def save(limit, monkeypatch):
    """Saves in both ways, compares them, and gives how many chunks the one pass has finished."""

    def in_both_ways(result, **options):
        limit(chunk=2**18)
        usual = propagate.save(result, "usual.tif", **options)
        finished, real = [], one_pass._Pipeline.run
        monkeypatch.setattr(
            one_pass._Pipeline, "run", lambda *given: finished.append(real(*given)) or finished[-1]
        )
        limit(chunk=2**18, unrolled=1, own_deflate=1)
        report = propagate.save(result, "once.tif", **options)
        with rasterio.open("usual.tif") as first, rasterio.open("once.tif") as second:
            assert_same_bits(first.read(), second.read())
        names = "valid", "min", "max", "counts", "warnings", "verification"
        for name in names:
            assert getattr(report, name) == getattr(usual, name)
        assert Path("once.tif").stat().st_size < 1.03 * Path("usual.tif").stat().st_size
        return sum(done is not None for done in finished)

    return in_both_ways


@pytest.mark.parametrize("options", [{}, {"dtype": "uint16"}, {"dtype": "uint8", "verify": "off"}])
def test_a_packed_scene(save, options):
    kappa = noise()
    kappa[:700, :600] = 65535
    tiled("k.tif", kappa, nodata=65535)
    tiled("h.tif", noise("i2", 60) - 2, side=256, predictor=1)
    result = propagate.transmittance("k.tif,scale=1e-5", "h.tif")
    assert save(result, **options) == 6


def test_floats_bands_and_masks(save):
    floats = noise("f4", 3)
    floats[::7, ::5] = -3.4e38
    tiled("a.tif", floats, predictor=3, nodata=-3.4e38)
    tiled("b.tif", noise("u1", 3, (3, *SHAPE)))
    masked = propagate.open("a.tif", mask="b.tif,band=3,keep=1")
    assert save(propagate.calc("log(a - b)", a=masked, b=propagate.open("b.tif")[1])) == 6


@pytest.mark.parametrize(("dtype", "fill"), [("i2", -9999), ("u2", 32767), ("f4", 9.97e36)])
def test_a_likely_fill_between_the_kept_rows_is_still_counted(save, dtype, fill):
    values = noise(dtype, 100)
    values[1601, 1090] = fill
    tiled("a.tif", values)
    assert save(propagate.calc("2 * a", a="a.tif"), num_threads=1) == 5


def test_one_value_among_nodata_is_still_checked(save):
    values = np.zeros(SHAPE, "u1")
    values[1601, 1090] = 7
    tiled("a.tif", values, nodata=0)
    assert save(propagate.calc("2 * a", a="a.tif"), num_threads=1) == 5


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize("crs", [None, "EPSG:4326"])
def test_an_operand_on_another_grid(save, method, crs):
    tiled("k.tif", noise())
    heights = noise("u1", 200, (300, 400))
    heights[100:140, 50:90] = 0
    tiled("near.tif", heights, side=128, nodata=0)
    with rasterio.open("k.tif") as kappa, rasterio.open("near.tif", "r+") as file:
        west, south, east, north = transform_bounds(kappa.crs, crs or kappa.crs, *kappa.bounds)
        file.crs = crs or kappa.crs
        file.transform = from_bounds(west, south, east - (east - west) / 9, north, 400, 300)
    path = propagate.open("near.tif", like="k.tif", resampling=method)
    assert save(propagate.transmittance("k.tif,scale=1e-6", path)) >= 6


def test_terrain_with_no_operand_that_is_read_by_tiles(save):
    tiled("dem.tif", noise("f4", 5))
    geometry = {"angle": "30deg", "azimuth": "80deg", "dem": "dem.tif,units=m"}
    assert save(propagate.transmittance("0.02 1/m", "9 m", **geometry)) >= 6


def test_each_chunk_has_its_own_part_of_a_polygon(save):
    tiled("a.tif", noise())
    with rasterio.open("a.tif") as file:
        corners = [file.xy(*pixel) for pixel in [(-9, -9), (-9, 1200), (1800, -9), (-9, -9)]]
        triangle = transform_geom(
            file.crs, "EPSG:4326", {"type": "Polygon", "coordinates": [corners]}
        )
    Path("area.geojson").write_text(json.dumps(triangle))
    inside = propagate.open("a.tif", aoi="area.geojson")
    assert save(propagate.calc("2 * a", a=inside), num_threads=1) == 6


def test_a_value_in_one_part_of_a_chunk_vouches_for_no_other(save):
    values = np.zeros(SHAPE, "u1")
    values[0, 5], values[601, 5:300] = 3, 7
    tiled("a.tif", values, nodata=0)
    assert save(propagate.calc("2 * a", a="a.tif"), num_threads=1) == 0


def test_a_window_of_a_file_takes_the_usual_way(save):
    tiled("a.tif", noise())
    assert save(propagate.calc("2 * a", a="a.tif")[:1536, 512:]) == 0


def test_a_corrupt_tile_is_named(limit):
    limit(chunk=2**18, unrolled=1, own_deflate=1)
    tiled("a.tif", noise())
    content = bytearray(Path("a.tif").read_bytes())
    content[len(content) // 2] ^= 4
    Path("a.tif").write_bytes(content)
    with pytest.raises(propagate.PropagateError, match=r"a\.tif.*tile \d, \d of band 1"):
        propagate.save(propagate.calc("2 * a", a="a.tif"), "o.tif")
    assert listing() == ["a.tif"]


def test_a_fault_in_its_kernel_fails(limit, monkeypatch):
    limit(chunk=2**18, unrolled=1, own_deflate=1)
    tiled("a.tif", noise())
    monkeypatch.setattr(one_pass.ChunkTask, "__call__", None)
    real = steps.arguments_of

    def with_another_scale(call):
        return [x * np.float32(1.001) if x.dtype == "f4" and not x.ndim else x for x in real(call)]

    monkeypatch.setattr(steps, "arguments_of", with_another_scale)
    with pytest.raises(propagate.VerificationError):
        propagate.save(propagate.calc("2 * a", a="a.tif,scale=0.1"), "o.tif")
    assert listing() == ["a.tif"]
