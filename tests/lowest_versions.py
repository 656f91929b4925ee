"""Run the demo and a job in each format: python lowest_versions.py MOTO_SERVER

`make test-lowest` runs this in an empty folder, with the lowest declared version of each package.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np
import pyogrio.raw
import pyproj
import requests
import shapely
import xarray as xr

import propagate

SCENE = "propagate-demo/synthetic_transmittance.tif"


def run(line):
    subprocess.run([Path(sys.executable).with_name("propagate"), *line.split()], check=True)


def each_format(folder):
    expected = 2 * propagate.open(SCENE)[:600, :700].values
    for name in ("t.tif", "cog.tif -f COG", "t.nc", "t.zarr"):
        output = f"{folder}/{name.split()[0]}"
        run(f"calc 2*t t=part.nc -q -o {folder}/{name}")
        run(f"calc 2*t t=part.nc -q -o {folder}/{name} --overwrite")
        assert propagate.verify(output).passed
        np.testing.assert_array_equal(propagate.open(output), expected)


def vectors_clouds_and_a_cluster():
    part = propagate.open("part.nc")
    crs = pyproj.CRS(part.spatial_ref.crs_wkt)
    box = shapely.box(*map(float, (part.x[5], part.y[50], part.x[50], part.y[5])))
    shapes = np.array([box.wkb], object)
    pyogrio.raw.write("a.gpkg", shapes, [], [], geometry_type="Polygon", crs=crs.to_wkt())
    run("calc t t=t.zarr --aoi a.gpkg --workers 1 -q -o area.tif --quicklook area.png")

    cloud = laspy.LasData(laspy.LasHeader(point_format=6, version="1.4"))
    cloud.header.add_crs(crs)
    cloud.x, cloud.y, cloud.z = np.random.default_rng(0).uniform(0, 30, (3, 2000))
    cloud.write("a.laz")
    run("grid a.laz --quantity surface -q -o surface.tif")


def stores_of_xarray():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    cube = xr.DataArray(np.ones((2, 3, 4), "f4"), {"time": days}, ("time", "y", "x"), name="t")
    cube.assign_coords(note=("time", ["a", "b"])).to_netcdf("texts.nc")
    for version in (2, 3):
        cube.to_dataset().to_zarr(f"{version}.zarr", zarr_format=version)
    for name in ("texts.nc", "2.zarr", "3.zarr"):
        run(f"calc 2*t t={name} -q -o twice_{name}")
        assert (propagate.reduce(propagate.open(name), "sum") == 2).all()


def in_a_bucket(moto_server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    os.environ.update(
        AWS_ENDPOINT_URL=url, AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy"
    )
    words = [moto_server, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.1)
            requests.put(f"{url}/bucket").raise_for_status()
            each_format("s3://bucket")
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]  # a developer's own store
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    run("demo")
    propagate.save(propagate.open(SCENE)[:600, :700], "part.nc")
    each_format(".")
    vectors_clouds_and_a_cluster()
    stores_of_xarray()
    in_a_bucket(sys.argv[1])
    print("The lowest versions work.")
