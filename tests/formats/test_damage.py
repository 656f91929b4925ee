"""What GDAL would read as pixels, though it is damaged, changed or unlike its neighbours."""

import gzip
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import xarray as xr

import propagate
from propagate import PropagateError
from tests.formats.test_vrt_tiles import ALL, TILED, source, vrt
from tests.storage.test_inputs import noise
from tests.storage.test_inputs import vrt as mosaic
from tests.support import command, read, write

CODES = noise((256, 256))


def spoil_checksum(path, page):
    with tifffile.TiffFile(path) as file:
        end = file.pages[page].dataoffsets[-1] + file.pages[page].databytecounts[-1]
    flip_a_bit(path, end - 1)


def flip_a_bit(path, place):
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 0x10
    Path(path).write_bytes(content)


def zipped(*names, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        for name in names:
            archive.write(name)
    return f"/vsizip/{Path.cwd()}/a.zip/{names[0]}"


def in_rasterios_spelling(*names):
    zipped(*names)
    return f"zip://{Path.cwd()}/a.zip!{names[0]}"


def tarred(*names):
    with tarfile.open("a.tar", "w") as archive:
        for name in names:
            archive.add(name)
    return f"/vsitar/{Path.cwd()}/a.tar/{names[0]}"


def gzipped(name):
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    return f"/vsigzip/{Path.cwd()}/{name}.gz"


def behind_a_vrt(*names):
    rasterio.shutil.copy(zipped(*names), "a.vrt", driver="VRT")
    return "a.vrt"


@pytest.mark.parametrize("pack", [zipped, in_rasterios_spelling, tarred, gzipped, behind_a_vrt])
def test_a_corrupt_tile_in_an_archive(pack):
    command(f"calc a a={pack(write('a.tif', CODES, **TILED))} -o good.tif")
    np.testing.assert_array_equal(read("good.tif"), CODES)
    spoil_checksum("a.tif", 0)
    os.mkdir("other")  # GDAL remembers an archive's table of contents by its name
    os.chdir("other")
    shutil.copy("../a.tif", "b.tif")
    assert "tile 3, 3 of band 1 is corrupt" in command(f"calc a a={pack('b.tif')} -o t.tif", 1)


@pytest.mark.parametrize("pack", [zipped, in_rasterios_spelling, tarred, behind_a_vrt])
def test_a_raw_file_that_is_cut_short_in_an_archive(pack):
    name = f"{pack.__name__}.img"
    os.truncate(write(name, CODES, driver="ENVI"), 100_000)
    assert "truncated" in command(f"calc a a={pack(name, name.replace('img', 'hdr'))} -o t.tif", 1)


@pytest.mark.parametrize(
    ("driver", "name", "pixels"),
    [("ISIS3", "a.cub", "a.cub"), ("VICAR", "a.vic", "a.vic"), ("PDS4", "a.xml", "a.img")],
)
def test_a_labelled_raw_file_that_is_cut_short(driver, name, pixels):
    rasterio.shutil.copy(write("a.tif", np.ones((64, 64), "f4")), name, driver=driver)
    assert "4,096 of 4,096 pixels" in command(f"calc a a={name} -o whole.tif")
    os.truncate(pixels, os.path.getsize(pixels) - 4000)
    assert "truncated" in command(f"calc a a={name} -o t.tif", 1)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, "gzip"])
def test_an_archive_that_fails_its_own_checksum(method):
    name = write(f"{method}.tif", CODES)
    operand = gzipped(name) if method == "gzip" else zipped(name, method=method)
    flip_a_bit(f"{name}.gz" if method == "gzip" else "a.zip", 40_000)
    assert "damaged" in command(f"calc a a={operand} -o t.tif", 1)


@pytest.mark.parametrize("is_internal", [True, False])
@pytest.mark.parametrize("name", ["a.tif", "a.vrt"])
def test_a_corrupt_mask(name, is_internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        write("a.tif", CODES, mask=CODES > 99, **TILED)
    rasterio.shutil.copy("a.tif", "a.vrt", driver="VRT")
    command(f"calc a a={name} -o good.tif")
    spoil_checksum(*(("a.tif", 1) if is_internal else ("a.tif.msk", 0)))
    assert "of the mask is corrupt" in command(f"calc a a={name} -o t.tif", 1)


def test_a_corrupt_later_page():
    with tifffile.TiffWriter("a.tif") as file:
        for _ in range(2):
            file.write(CODES, compression="zlib", tile=(64, 64), metadata=None)
    spoil_checksum("a.tif", 1)
    command("calc a a=a.tif,var=1 -o good.tif")
    assert "corrupt" in command("calc a a=a.tif,var=2 -o t.tif", 1)


@pytest.mark.parametrize("is_internal", [True, False])
def test_a_corrupt_overview_that_a_vrt_takes(is_internal):
    write("a.tif", CODES, **TILED)
    settings = rasterio.Env(TIFF_USE_OVR=not is_internal, COMPRESS_OVERVIEW="DEFLATE")
    with settings, rasterio.open("a.tif", "r+") as file:
        file.build_overviews([2, 4])
    spoil_checksum(*(("a.tif", 2) if is_internal else ("a.tif.ovr", 1)))
    for side, status in ((256, 0), (128, 0), (64, 1)):
        name = vrt(f"{side}.vrt", side, "uint16", source("a.tif", ALL, (0, 0, side, side)))
        assert ("corrupt" in command(f"calc a a={name} -o {side}.tif", status)) == status


def tiles(count, odd=None, **differently):
    usual = {"tags": {"scale_factor": 0.1, "units": "m", "valid_range": "0, 200"}}
    for k in range(count):
        own = {"tags": usual["tags"] | differently} if k == odd else usual
        write(f"{k}.tif", np.full((4, 4), 100, "u2"), **own)
    mosaic("a.vrt", [f"{k}.tif" for k in range(count)], 4, 4)
    mosaic("outer.vrt", ["a.vrt"], 4 * count, 4)


@pytest.mark.parametrize("name", ["a.vrt", "outer.vrt"])
@pytest.mark.parametrize(
    ("tags", "key"),
    [
        ({"scale_factor": 0.01}, "scale=0.1"),
        ({"units": "cm"}, "units=m"),
        ({"_FillValue": 100}, "nodata=7"),
        ({"valid_range": "0, 99"}, "valid=0:200"),
    ],
)
def test_a_source_unlike_the_others_is_refused_when_it_is_read(name, tags, key):
    tiles(70, odd=67, **tags)
    np.testing.assert_allclose(propagate.open(name, chunks=40)[:, :200], 10)
    said = command(f"calc a a={name} -o t.tif", 1)
    assert "67.tif" in said
    assert f"with {key.partition('=')[0]}=" in said
    command(f"calc a a={name},{key} -o t.tif")


@pytest.mark.parametrize("name", ["a.vrt", "outer.vrt"])
@pytest.mark.parametrize("changed", ["258.tif", "258.tif.aux.xml"])
def test_a_change_behind_a_vrt_is_seen_by_the_chunk_that_reads_it(name, changed):
    tiles(260)
    opened = propagate.open(name, chunks=40)
    Path(changed).write_text(
        '<PAMDataset><PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand></PAMDataset>'
    )
    np.testing.assert_allclose(opened[:, :40], 10)
    with pytest.raises(PropagateError, match=f"{changed} has changed"):
        opened[:, -8:-4].compute()


@pytest.mark.parametrize("change", [os.remove, lambda path: shutil.copy("a.zarr/a/0.1.0", path)])
def test_a_change_to_one_of_many_chunks_is_seen_by_the_chunk_that_reads_it(change):
    cube = xr.DataArray(noise((3, 20, 20)).astype("f4"), dims=("time", "y", "x"), name="a")
    cube.to_zarr("a.zarr", zarr_format=2, encoding={"a": {"chunks": (1, 2, 2)}})
    opened = propagate.open("a.zarr", band=3)
    change("a.zarr/a/2.9.9")
    with pytest.raises(PropagateError, match=r"2\.9\.9 has changed"):
        opened.compute()


@pytest.mark.parametrize("options", ["", "-t uint8 --output-range 0:200", "--co COMPRESS=NONE"])
@pytest.mark.parametrize("page", [1, 2])
def test_verify_notices_a_destroyed_overview(options, page):
    values = noise((1101, 1303)).astype("f4")
    values[noise(values.shape, seed=1) < 60] = values[:300, :301] = np.nan
    command(f"calc a a={write('a.tif', values)} -f COG {options} -o t.tif")
    assert "passed" in command("verify t.tif")
    with tifffile.TiffFile("t.tif") as file:
        start, size = file.pages[page].dataoffsets[-1], file.pages[page].databytecounts[-1]
    with open("t.tif", "r+b") as file:
        file.seek(start)
        file.write(bytes(size))
    assert "overview" in command("verify t.tif", 1)


def test_another_spelling_of_a_unit_is_no_difference_between_sources():
    tiles(70, odd=67, units="metre")
    assert "warning" not in command("calc a a=a.vrt -o t.tif")


def test_lossy_overviews_are_no_damage():
    write("a.tif", noise((1101, 1303)))
    options = "-t uint8 --output-range 0:200 --co OVERVIEW_COMPRESS=JPEG"
    command(f"calc a a=a.tif -f COG {options} -o t.tif")
    assert "passed" in command("verify t.tif")


def test_a_stray_byte_after_a_gzipped_file_is_no_damage():
    Path("a.gz").write_bytes(gzip.compress(Path(write("a.tif", noise())).read_bytes()) + b"\n")
    np.testing.assert_array_equal(propagate.open("/vsigzip/a.gz"), noise())
