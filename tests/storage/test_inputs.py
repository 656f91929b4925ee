"""A remote input is read as the same file on a disk is."""

import json
import os
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning
from propagate.formats.geotiff import writer as geotiff
from propagate.storage import protocols
from tests.storage.servers import KEY, SECRET
from tests.support import assert_same_bits, command, listing, packed_scene, read, start, write

TILED = {"tiled": True, "blockxsize": 256, "blockysize": 256}
SCALE = '<PAMDataset><PAMRasterBand band="1"><Scale>0.01</Scale></PAMRasterBand></PAMDataset>'


def noise(shape=(300, 520), dtype="u2", seed=0):
    return np.random.default_rng(seed).integers(1, 200, shape).astype(dtype)


def cube():
    """Packed, with a time axis and bands."""
    values = noise((3, 2, 40, 50)) / 100
    values[:, :, :5] = np.nan
    coords = {
        "time": np.array(["2020-01-01", "2020-02-01", "2020-03-01"], "M8[ns]"),
        "band": [4, 8],
        "lat": ("lat", 60 - np.arange(40) / 4, {"units": "degrees_north"}),
        "lon": ("lon", np.arange(50) / 4, {"units": "degrees_east"}),
    }
    array = xr.DataArray(values, coords, list(coords), attrs={"units": "m"})
    array.encoding = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}
    return xr.Dataset({"h": array})


def vrt(path, sources, width, height):
    rows = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="{int(":" not in name)}">'
        f"{name.replace('&', '&amp;')}</SourceFilename><SourceBand>1</SourceBand>"
        f'<SrcRect xOff="0" yOff="0" xSize="{width}" ySize="{height}"/>'
        f'<DstRect xOff="{k * width}" yOff="0" xSize="{width}" ySize="{height}"/></SimpleSource>'
        for k, name in enumerate(sources)
    )
    Path(path).write_text(
        f'<VRTDataset rasterXSize="{width * len(sources)}" rasterYSize="{height}">'
        "<SRS>EPSG:32633</SRS><GeoTransform>500000,10,0,5000000,0,-10</GeoTransform>"
        f'<VRTRasterBand dataType="UInt16" band="1">{rows}</VRTRasterBand></VRTDataset>'
    )


def with_scale():
    write("a.tif", noise(), compress="deflate", **TILED)
    Path("a.tif.aux.xml").write_text(SCALE)
    return "a.tif"


def with_mask():
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        return write("a.tif", noise(), mask=noise() > 100, compress="lzw", **TILED)


def with_world_file():
    write("a.tif", noise(), crs=None, transform=None)
    Path("a.tfw").write_text("10\n0\n0\n-10\n500005\n4999995\n")
    return "a.tif"


def copied_as(driver, name, **options):
    def make():
        write("source.tif", noise((2, 300, 520)), nodata=7)
        rasterio.shutil.copy("source.tif", name, driver=driver, **options)
        return name

    make.__name__ = driver
    return make


def nested_vrt():
    with_scale()
    write("in/b.tif", noise(seed=1), compress="zstd", edit={"scales": [0.01]})
    vrt("in/inner.vrt", ["../a.tif", "b.tif"], 520, 300)
    vrt("outer.vrt", ["in/inner.vrt"], 1040, 300)
    return "outer.vrt"


def netcdf(name="a.nc", **options):
    def make():
        data = cube()
        if "format" not in options:
            data.h.encoding |= {"zlib": True, "chunksizes": (1, 1, 20, 25)}
        data.to_netcdf(name, **options)
        return name

    make.__name__ = "-".join([name, *options.values()])
    return make


def zarr(version, **encoding):
    def make():
        data = cube()
        data.h.encoding |= {"chunks": (1, 1, 20, 25), **encoding}
        data.h[0, 0] = np.nan  # chunks that are not written
        with warnings.catch_warnings(action="ignore"):  # format 3 has no standard for that
            data.to_zarr("a.zarr", zarr_format=version, consolidated=True)
        return "a.zarr"

    make.__name__ = f"zarr{version}{list(encoding)}"
    return make


KINDS = [
    with_scale,
    with_mask,
    with_world_file,
    copied_as("COG", "a.tif", compress="zstd"),
    copied_as("ENVI", "a.img"),
    copied_as("JP2OpenJPEG", "a.jp2", quality=100, reversible=True),
    nested_vrt,
    netcdf(),
    netcdf(format="NETCDF3_64BIT"),
    netcdf(group="product"),
    netcdf("a.h5"),
    zarr(2),
    zarr(3),
    zarr(3, shards=(1, 2, 40, 50)),
]


@pytest.mark.parametrize("make", KINDS)
def test_it_opens_as_the_local_file_does_while_one_request_in_ten_fails(remote, make):
    name = make()
    address = f"{remote.publish()}/{name}"
    remote.fail_at_random([500, 503, 429, "drop"])
    local, found = propagate.open(name), propagate.open(address)
    xr.testing.assert_identical(found, local)
    assert_same_bits(found, local)
    command(f"calc a*2 a={address} -o t.nc")
    assert "passed" in command("verify t.nc")


def test_a_store_keeps_its_time_and_band_apart_and_an_array_in_it_has_its_coordinates(remote):
    zarr(2)()
    base = remote.publish()
    for name in ("a.zarr", "a.zarr/", "a.zarr/h", "a.zarr,var=h"):
        opened = propagate.open(f"{base}/{name}")
        assert opened.dims == ("time", "band", "lat", "lon")
        np.testing.assert_allclose(opened.sel(time="2020-02", band=8)[0], cube().h[1, 1])


def test_a_store_that_cannot_be_listed_needs_consolidated_metadata(web):
    cube().to_zarr("a.zarr", zarr_format=2, consolidated=False)
    assert "consolidate_metadata" in command(f"info {web.url}/a.zarr", 1)


def test_a_local_vrt_of_remote_files_with_signatures(web):
    with_scale()
    write("b.tif", noise(seed=1), compress="lzw", edit={"scales": [0.01]})
    web.fault = lambda request: None if request.query == "a=1&sig=SECRET" else 403
    signed = [
        f"{kind}{web.url}/{n}.tif?a=1&sig=SECRET" for kind, n in (("/vsicurl/", "a"), ("", "b"))
    ]
    vrt("inner.vrt", signed, 520, 300)
    vrt("outer.vrt", ["inner.vrt"], 1040, 300)
    printed = command("calc a a=outer.vrt -o t.tif -v") + command("verify t.tif")
    np.testing.assert_allclose(read("t.tif"), np.hstack([noise(), noise(seed=1)]) / 100, 1e-6)
    os.truncate("b.tif", 5000)
    printed += command("calc a a=outer.vrt -o u.tif -v", 1) + command("verify t.tif", 1)
    assert "has changed" in printed
    assert "SECRET" not in printed
    assert "vsipropagate" not in printed


def test_patterns_list_a_bucket(s3):
    for day in (1, 2, 3):
        for tile, west in (("E", 500_500), ("W", 500_000)):
            place = Affine(10, 0, west, 0, -10, 5_000_000)
            write(
                f"y=2020/{day}/h{tile}_2020010{day}.tif", noise((9, 50), seed=day), transform=place
            )
    write("y=2020/1/.hE_20200109.tif", noise())
    s3.upload("y=2020")
    pattern = "y=2020/*/h?_{date:%Y%m%d}.tif"
    found = propagate.open(f"{s3.address}/{pattern}")
    assert found.shape == (3, 9, 100)
    xr.testing.assert_identical(found, propagate.open(pattern))
    xr.testing.assert_identical(found, propagate.open(f"{s3.address}/**/h?_{{date:%Y%m%d}}.tif"))
    command(f"calc a 'a={s3.address}/{pattern}' --reduce mean -o t.tif")
    assert "passed" in command("verify t.tif")
    s3.put("y=2020/4/hE_20200104.tif", Path("y=2020/1/hE_20200101.tif").read_bytes())
    assert "has changed" in command("verify t.tif", 1)
    assert "no file matches" in command(f"info '{s3.address}/x*.tif'", 1)
    assert "matches the pattern" in command(
        f"calc a 'a={s3.address}/y=2020/1/h*.tif' -o {s3.address}/y=2020/1/h.tif", 1
    )


def test_a_pattern_on_a_web_server_is_refused(web):
    assert "lists no files" in command(f"info '{web.url}/a_{{date:%Y}}.tif'", 1)


def test_a_remote_cloud_and_area_give_the_bits_of_local_ones(remote):
    import laspy
    import pyproj

    header = laspy.LasHeader(point_format=6, version="1.4")
    header.add_crs(pyproj.CRS("EPSG:32633+5773"))
    header.offsets, header.scales = [500_000, 5_000_000, 0], [0.01] * 3
    cloud, dice = laspy.LasData(header), np.random.default_rng(0)
    cloud.x, cloud.y, cloud.z = (dice.random((3, 3000)).T * 30 + header.offsets).T
    cloud.write("c.laz")
    ring = [[500_000, 5_000_000], [500_030, 5_000_000], [500_000, 5_000_030], [500_000, 5_000_000]]
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    Path("a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring], "crs": crs}))
    base = remote.publish()
    command("grid c.laz --quantity surface --aoi a.geojson -o local.tif")
    command(f"grid {base}/c.laz --quantity surface --aoi {base}/a.geojson -o t.tif")
    assert_same_bits(read("t.tif"), read("local.tif"))
    assert "passed" in command("verify t.tif")


@pytest.mark.parametrize("make", [with_scale, with_mask, nested_vrt, netcdf(), zarr(2)])
def test_verify_and_a_lazy_array_notice_a_new_version(remote, make, limit):
    limit(remote_blocks=0)  # or none need be read again
    name = make()
    address = f"{remote.publish()}/{name}"
    command(f"calc a a={address} -o t.nc")
    lazy = propagate.open(address)
    part = {"a.zarr": "a.zarr/h/2.1.1.1", "outer.vrt": "in/b.tif"}.get(name, name)
    other = "a.zarr/h/1.1.1.1" if name == "a.zarr" else part
    Path(part).write_bytes(Path(other).read_bytes() + (b"" if name == "a.zarr" else b"\0"))
    remote.publish(part)
    assert "has changed since t.nc was made" in command("verify t.nc", 1)
    with pytest.raises(PropagateError, match="has changed since it was opened"):
        lazy.compute()


def test_a_new_sidecar_is_a_change(remote):
    write("a.tif", noise())
    command(f"calc a a={remote.publish()}/a.tif -o t.tif")
    Path("a.tif.aux.xml").write_text(SCALE)
    remote.publish("a.tif.aux.xml")
    assert "has changed" in command("verify t.tif", 1)


@pytest.mark.parametrize("compress", ["deflate", "lzw"])
@pytest.mark.parametrize("changed", ["a.tif", "a.tif.aux.xml"])
def test_an_input_that_changes_in_mid_run_is_an_error(remote, monkeypatch, compress, changed):
    write("a.tif", noise((1024, 512)), compress=compress, **TILED)
    Path("a.tif.aux.xml").write_text(SCALE)
    address, real = f"{remote.publish()}/a.tif", geotiff.GeoTiffWriter.write

    def write_then_change(self, tiles):
        real(self, tiles)
        if changed == "a.tif":
            write("b.tif", noise((1024, 512), seed=1), compress=compress, **TILED)
            shutil.move("b.tif", "a.tif")
        else:
            Path(changed).write_text(SCALE.replace("0.01", "0.02"))
        remote.publish(changed)

    monkeypatch.setattr(geotiff.GeoTiffWriter, "write", write_then_change)
    message = command(f"calc a a={address} -o t.tif -j 1 --chunks 512", 1)
    assert f"{changed} has changed since it was opened" in message
    assert "t.tif" not in listing()


def test_without_an_etag_it_is_said_and_a_job_is_never_skipped(web):
    write("a.tif", noise())
    web.has_etags = web.has_ranges = False
    assert "a change to it may go unseen" in command(f"calc a a={web.url}/a.tif -o t.tif")
    np.testing.assert_array_equal(read("t.tif"), noise())
    assert "no version of" in command("verify t.tif")
    job = f'model="calc"\nformula="a"\noutput="u.tif"\n[inputs]\na="{web.url}/a.tif?sig={{}}"'
    for has_etags, statuses in ((False, ["done", "done"]), (True, ["done", "skipped"])):
        web.has_etags = has_etags
        for number, status in enumerate(statuses):
            Path("job.toml").write_text(job.format(number))
            assert f"1 {status}" in command("batch job.toml")
    Path("job.toml").write_text(job.format("1&layer=2"))
    assert "1 done" in command("batch job.toml")


def test_a_store_with_too_many_chunks_to_look_at_says_so(remote, monkeypatch, limit):
    limit(remote_chunks=3)
    monkeypatch.setattr(remote, "fault", lambda request: 403 if "list" in request.query else None)
    zarr(2)()
    assert "may go unseen" in command(f"calc a a={remote.publish()}/a.zarr -o t.nc")


@pytest.mark.parametrize(
    ("setting", "value", "header", "expected"),
    [
        ("GDAL_HTTP_BEARER", "SECRET", "Authorization", "Bearer SECRET"),
        ("GDAL_HTTP_USERPWD", "a:b", "Authorization", "Basic YTpi"),
        ("GDAL_HTTP_HEADERS", "X-One: 1, 2,X-Key: SECRET", "X-Key", "SECRET"),
        ("GDAL_HTTP_HEADER_FILE", "headers", "X-Key", "SECRET"),
        ("GDAL_HTTP_COOKIE", "id=SECRET", "Cookie", "id=SECRET"),
        ("GDAL_HTTP_COOKIEFILE", "cookies", "Cookie", "id=SECRET"),
        ("NETRC", "netrc", "Authorization", "Basic YTpi"),
    ],
)
def test_the_logins_that_gdal_would_use_are_used(
    web, monkeypatch, setting, value, header, expected
):
    write("a.tif", noise(), compress="lzw")
    Path("headers").write_text("X-Key: SECRET\n")
    Path("netrc").write_text("machine 127.0.0.1 login a password b\n")
    Path("cookies").write_text(
        "# Netscape HTTP Cookie File\n127.0.0.1\tFALSE\t/\tFALSE\t0\tid\tSECRET\n"
    )
    web.fault = lambda request: None if request.headers.get(header) == expected else 401
    assert "HTTP 401" in command(f"calc a a={web.url}/a.tif -o t.tif", 1)
    monkeypatch.setenv(setting, value)
    printed = command(f"calc a a={web.url}/a.tif -o t.tif -v")
    assert b"SECRET" not in printed.encode() + Path("t.tif").read_bytes()


def test_headers_as_storage_options(web):
    write("a.tif", noise())
    web.fault = lambda request: None if "X-Key" in request.headers else 401
    opened = propagate.open(f"{web.url}/a.tif", storage_options={"headers": {"X-Key": "1"}})
    np.testing.assert_array_equal(opened, noise())
    with pytest.raises(PropagateError, match="only headers, not anon"):
        propagate.open(f"{web.url}/a.tif", storage_options={"anon": True})


def test_gdals_own_names_and_settings_for_a_bucket(bare_s3, monkeypatch, closed_port):
    write("a.tif", noise())
    bare_s3.upload("a.tif")
    assert "no AWS credentials" in command(f"info {bare_s3.address}/a.tif", 1)
    settings = {
        "AWS_S3_ENDPOINT": bare_s3.url.removeprefix("http://"),
        "AWS_HTTPS": "NO",
        "AWS_VIRTUAL_HOSTING": False,
    }
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{closed_port}")
    session = rasterio.session.AWSSession(aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    with rasterio.Env(session, **settings):
        opened = propagate.open(f"/vsis3/{bare_s3.bucket}/a.tif")
    np.testing.assert_array_equal(opened, noise())


def test_public_inputs_go_unsigned_beside_a_private_output(s3, monkeypatch):
    packed_scene()
    s3.client.put_object(
        Bucket=s3.bucket, Key="a.tif", Body=Path("path.tif").read_bytes(), ACL="public-read"
    )
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    s3.requests.clear()
    command(f"calc a a={s3.address}/a.tif -o {s3.address}/t.tif")
    assert "passed" in command(f"verify {s3.address}/t.tif")
    assert not any("AUTHORIZATION" in r.headers for r in s3.requests if r.path.endswith("/a.tif"))


def test_what_gdal_must_fetch_itself_is_read_with_a_warning(monkeypatch):
    """In a process of its own, since rasterio holds the GIL over some of GDAL's requests."""
    write("a.tif", noise())
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.tif")
    server = start("", module="tests.formats.signed_server")
    try:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        with pytest.warns(PropagateWarning, match="GDAL itself fetches .* only GDAL understands"):
            opened = propagate.open(f"/vsizip/{{/vsicurl/{url}/a.zip?sig=SECRET}}/a.tif")
        np.testing.assert_array_equal(opened, noise())
        monkeypatch.setattr(protocols, "libgdal", lambda: None)
        printed = command(f"calc a a={url}/a.tif?sig=SECRET -o t.tif")
        assert "GDAL itself fetches" in printed
        assert "SECRET" not in printed
    finally:
        server.kill()
        server.communicate()


def test_a_protocol_that_nothing_has_is_named():
    assert "Protocol not known: nope" in command("info nope://host/a.tif", 1)


def test_stores_with_odd_names_and_types(remote):
    import netCDF4
    import zarr as library

    library.open_group("plain.zarr", mode="w", zarr_format=2).create_array(
        "v", data=noise(), fill_value=None
    )
    library.consolidate_metadata("plain.zarr")
    cube().rename(h="LAI #1%25").to_zarr("odd.zarr", zarr_format=2)
    cube().to_netcdf("ragged.nc")
    with netCDF4.Dataset("ragged.nc", "a") as dataset:
        ragged = dataset.createVariable("r", dataset.createVLType("i4", "list"), ("time",))
        ragged[0] = np.arange(3, dtype="i4")
    base = remote.publish()
    for name in ("plain.zarr", "odd.zarr", "ragged.nc"):
        xr.testing.assert_identical(propagate.open(f"{base}/{name}"), propagate.open(name))
