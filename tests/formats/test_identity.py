"""One identity answers for a run, a rerun, `verify`, and whether an output is an input."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from rasterio.crs import CRS

import propagate
from propagate import PropagateError
from propagate.conventions.spec import FileSpec
from propagate.formats import identity
from propagate.formats.file_set import open_file
from propagate.formats.geotiff.writer import GeoTiffWriter
from propagate_pipelines import run_batch
from tests.support import command, listing, read, write

SHAPE = (1100, 20)
"""Three chunks of 512 rows."""


def vrt(path, source, relative=1, element="SimpleSource", extra=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        f'<VRTDataset rasterXSize="{SHAPE[1]}" rasterYSize="{SHAPE[0]}"><SRS>EPSG:32633</SRS>'
        "<GeoTransform>500000,10,0,5000000,0,-10</GeoTransform>"
        f'<VRTRasterBand dataType="Byte" band="1"><{element}>'
        f'<SourceFilename relativeToVRT="{relative}">{source}</SourceFilename>'
        f"<SourceBand>1</SourceBand>{extra}</{element}></VRTRasterBand></VRTDataset>"
    )
    return path


def tiff(value, path="a.tif", **profile):
    return write(path, np.full(SHAPE, value, "u1"), **profile)


def nested(value):
    if not os.path.exists("top.vrt"):
        vrt("sub/middle.vrt", "../inner.vrt")
        vrt("inner.vrt", "a.tif")
        vrt("top.vrt", "sub/middle.vrt")
    return "top.vrt", tiff(value)


def envi_behind_a_vrt(value):
    if not os.path.exists("top.vrt"):
        vrt("top.vrt", "a.bin")
    return "top.vrt", tiff(value, "a.bin", driver="ENVI")


def mask_of_a_vrt(value):
    """With 1, the first mask hides the last row. The pixels are always 9."""
    if not os.path.exists("top.vrt"):
        tiff(9), vrt("top.vrt", "a.tif"), vrt("mask.vrt", "mask.tif")
        band = Path("mask.vrt").read_text().partition("</GeoTransform>")[2]
        ending = f"<MaskBand>{band.removesuffix('</VRTDataset>')}</MaskBand></VRTDataset>"
        Path("top.vrt").write_text(Path("top.vrt").read_text().replace("</VRTDataset>", ending))
    mask = np.full(SHAPE, 255, "u1")
    mask[-1] *= value == 9
    return "top.vrt", write("mask.tif", mask)


def derived_from_a_vrt(value):
    top, part = nested(value)
    return f"DERIVED_SUBDATASET:AMPLITUDE:{os.path.abspath(top)}", part


def variable_behind_a_vrt(value):
    maps = {name: (("y", "x"), np.full(SHAPE, value, "i1")) for name in "uv"}
    xr.Dataset(maps).to_netcdf("new.nc")
    os.replace("new.nc", "a.nc")
    if not os.path.exists("top.vrt"):
        vrt("top.vrt", f'NETCDF:"{os.path.abspath("a.nc")}":v', relative=0)
    return "top.vrt", "a.nc"


def in_a_zip(value):
    with zipfile.ZipFile("new.zip", "w") as archive:
        archive.write(tiff(value, "member.tif"))
    os.remove("member.tif")
    os.replace("new.zip", "a.zip")
    return f"/vsizip/{os.path.abspath('a.zip')}/member.tif", "a.zip"


def zarr_chunks(value, rows=512):
    if not os.path.exists("a.zarr"):
        store = xr.Dataset({"v": (("y", "x"), np.zeros(SHAPE, "u1"))})
        store.to_zarr("a.zarr", zarr_format=2, encoding={"v": {"chunks": (rows, 20)}})
    zarr.open_array("a.zarr/v", mode="r+")[1050:] = value
    return "a.zarr", f"a.zarr/v/{1099 // rows}.0"


def many_zarr_chunks(value):
    zarr_chunks(value, rows=3)
    zarr.open_array("a.zarr/v", mode="r+")[:] = value
    return "a.zarr", "a.zarr/v/366.0"


def zarr_with_a_linked_folder(value):
    if not os.path.exists("a.zarr"):
        store = xr.Dataset({"v": (("y", "x"), np.ones(SHAPE, "u1"))})
        store.to_zarr("a.zarr", consolidated=False, encoding={"v": {"chunks": (512, 20)}})
        os.rename("a.zarr/v/c", "elsewhere")
        os.symlink(os.path.abspath("elsewhere"), "a.zarr/v/c")
    zarr.open_array("a.zarr/v", mode="r+")[1050:] = value
    return "a.zarr", "elsewhere/2/0"


def zarr_through_gdal(value):
    _, chunk = zarr_chunks(value)
    return f'ZARR:"{os.path.abspath("a.zarr")}":/v', chunk


each_input = pytest.mark.parametrize(
    "make",
    [
        nested,
        envi_behind_a_vrt,
        variable_behind_a_vrt,
        in_a_zip,
        zarr_chunks,
        many_zarr_chunks,
        zarr_through_gdal,
        zarr_with_a_linked_folder,
        mask_of_a_vrt,
        derived_from_a_vrt,
    ],
)


def job(operand):
    Path("job.toml").write_text(
        f"model = 'calc'\nformula = '2*a'\noutput = 'o.tif'\n[inputs]\na = '{operand}'"
    )


def rerun():
    (scene,) = run_batch("job.toml").scenes
    assert scene.status != "failed", scene.cause
    return scene.status


@each_input
def test_a_rerun_and_verify_see_a_change_however_deep_it_lies(make):
    job(make(1)[0])
    assert [rerun(), rerun()] == ["done", "skipped"]
    command("verify o.tif")
    make(9)
    assert "has changed since o.tif was made from it, in its files" in command("verify o.tif", 1)
    assert [rerun(), rerun()] == ["done", "skipped"]
    assert read("o.tif")[-1, 0] == 18


@each_input
def test_no_output_replaces_a_part_of_an_input(make):
    operand, part = make(1)
    before = Path(part).read_bytes()
    line = f"calc a 'a={operand}' --overwrite"
    assert "an input" in command(f"{line} -o o.tif --report {part}", 1)
    if not part.endswith(".nc"):
        assert "an input" in command(f"{line} -f GTiff -o {part}", 1)
    assert Path(part).read_bytes() == before


@each_input
def test_a_change_in_mid_run_is_an_error(make, monkeypatch):
    operand, _ = make(1)
    real, pending = GeoTiffWriter.write, [9]

    def write_then_change(self, tiles):
        real(self, tiles)
        if pending:
            make(pending.pop())

    monkeypatch.setattr(GeoTiffWriter, "write", write_then_change)
    message = command(f"calc a 'a={operand}' -o o.tif -j 1 --chunks 512 --verify full", 1)
    assert "has changed since it was opened" in message
    assert "o.tif" not in "".join(listing())


@pytest.mark.parametrize("make", [nested, zarr_chunks])
def test_a_lazy_result_does_not_mix_two_states_of_its_input(make):
    result = propagate.calc("2*a", a=make(1)[0])
    make(9)
    with pytest.raises(PropagateError, match="has changed since it was opened"):
        result.compute()


def pam(path, dataset="", band=""):
    Path(f"{path}.aux.xml").write_text(
        f'<PAMDataset>{dataset}<PAMRasterBand band="1">{band}</PAMRasterBand></PAMDataset>'
    )


@pytest.mark.parametrize(
    ("statement", "part"),
    [
        ({"dataset": "<GeoTransform>6e5,10,0,4e6,0,-10</GeoTransform>"}, "its grid"),
        ({"dataset": "<SRS>EPSG:32634</SRS>"}, "its grid"),
        ({"band": "<Offset>3</Offset>"}, "its scale, offset, masks or units"),
        ({"band": "<UnitType>m</UnitType>"}, "its scale, offset, masks or units"),
        ({"band": "<Description>June</Description>"}, "its band descriptions"),
    ],
)
def test_what_is_mended_in_a_sidecar_is_a_change(statement, part):
    job(tiff(1))
    rerun()
    pam("a.tif", **statement)
    assert f"in {part}" in command("verify o.tif", 1)
    assert [rerun(), rerun()] == ["done", "skipped"]
    with rasterio.open("a.tif") as source, rasterio.open("o.tif") as output:
        assert (output.transform, output.crs) == (source.transform, source.crs)


def test_the_sidecars_of_a_vrts_source_count_but_not_a_viewers_statistics():
    tiff(1)
    job(vrt("a.vrt", "a.tif", element="ComplexSource", extra="<UseMaskBand>true</UseMaskBand>"))
    rerun()
    with rasterio.open("a.tif") as dataset:
        dataset.stats()
    assert Path("a.tif.aux.xml").exists()
    assert rerun() == "skipped"
    pam("a.tif", band="<NoDataValue>1</NoDataValue>")
    assert rerun() == "done"
    assert not read("o.tif").any()
    tiff(255, "a.tif.MSK", tags={"INTERNAL_MASK_FLAGS_1": 2})
    assert rerun() == "done"


def test_an_identity_survives_copying_and_another_spelling_of_the_crs(tmp_path_factory):
    nested(1)
    copy = tmp_path_factory.mktemp("copy")
    shutil.copytree(".", copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    here, there = (
        open_file(FileSpec(os.path.abspath(path))).origin.identity.record()
        for path in ("top.vrt", copy / "top.vrt")
    )
    there["grid"]["crs"] = CRS.from_epsg(32633).to_wkt(version="WKT2_2019")
    assert here["grid"] != there["grid"]
    assert identity.what_changed(here, there) is None


def test_a_chunk_that_moves_within_a_store_is_a_change_but_another_variable_is_none():
    job(zarr_chunks(1)[0] + ",var=v")
    rerun()
    xr.Dataset({"w": (("y", "x"), np.ones(SHAPE))}).to_zarr("a.zarr", mode="a", zarr_format=2)
    assert rerun() == "skipped"
    for name in ("0.0", "1.0"):
        Path("a.zarr/v", name).unlink(missing_ok=True)
    rerun()
    os.rename("a.zarr/v/2.0", "a.zarr/v/1.0")
    assert rerun() == "done"


def test_beyond_the_budget_times_stand_in_for_the_content(limit):
    limit(checksum_bytes=100)
    job(nested(1)[0])
    assert [rerun(), rerun()] == ["done", "skipped"]
    os.utime("a.tif", (0, 0))
    assert rerun() == "done"


def test_a_vrt_that_refers_to_itself_is_an_error_and_no_endless_search():
    vrt("a.vrt", "b.vrt")
    vrt("b.vrt", "./a.vrt")
    assert "cannot read a.vrt" in command("calc a a=a.vrt -o o.tif", 1)


def test_an_outputs_own_header_does_not_replace_that_of_an_input():
    tiff(1, "a.bil", driver="ENVI")
    header = Path("a.hdr").read_text()
    assert "a.hdr is also an input" in command("calc 2*a a=a.bil -f ENVI -o a.dat --overwrite", 1)
    assert Path("a.hdr").read_text() == header
    assert "a.dat" not in listing()


@pytest.mark.parametrize("sidecar", ["a.tif.aux.xml", "a.tif.msk"])
def test_no_report_replaces_an_inputs_sidecar(sidecar):
    job(tiff(1))
    pam("a.tif", band="<Scale>2</Scale>")
    tiff(255, "a.tif.msk", tags={"INTERNAL_MASK_FLAGS_1": 2})
    for line in ("calc a a=a.tif -o o.tif", "batch job.toml"):
        assert "an input" in command(f"{line} --overwrite --report {sidecar}", 1)


def test_a_deleted_chunk_is_called_a_change():
    store, chunk = zarr_chunks(1)
    result = propagate.calc("2*a", a=store)
    os.remove(chunk)
    for use in (result.compute, lambda: propagate.save(result, "o.tif")):
        with pytest.raises(PropagateError, match="has changed since it was opened"):
            use()
