"""Write made-up inputs for the shallow-water tutorial into the current folder.

Three Sentinel-2 scenes of a lagoon, as COGs with STAC items, and a survey of its depth on another
grid. The bed is sand with a meadow of seagrass, and each scene has a cloud.
"""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pystac
import rasterio
from affine import Affine
from pyproj import Transformer

ATTENUATION, DEEP_WATER, SAND, SEAGRASS = 0.09, 0.008, 0.25, 0.06  # in the green band
SUN_ZENITH_BY_MONTH = {3: 36.0, 6: 17.0, 11: 49.0}
UTM, WEST, NORTH, SIDE = "EPSG:32618", 300_000, 2_700_000, 2400  # in m
WATER, CLOUD = 6, 9  # scene classes


def depth(east, south):
    return 1 + 11 * east / SIDE + 0.8 * np.sin(south / 200)


def bed_reflectance(east, south):
    return np.where(np.hypot((east - 1200) / 800, (south - 1200) / 450) < 1, SEAGRASS, SAND)


def centres(pixel):
    """Metres east and south of the scene's corner."""
    south, east = (np.mgrid[: SIDE // pixel, : SIDE // pixel] + 0.5) * pixel
    return east, south


def is_cloudy(east, south, month):
    return (abs(east - 200 * month) < 200) & (abs(south - 160 * month) < 300)


def write_cog(path, values, crs, transform, nodata):
    height, width = values.shape
    with rasterio.open(
        path, "w", "COG", width, height, 1, crs, transform, values.dtype, nodata
    ) as file:
        file.write(values, 1)


def as_asset(path, codes, pixel, **band):
    transform = Affine(pixel, 0, WEST, 0, -pixel, NORTH)
    write_cog(path, codes, UTM, transform, 0)
    fields = {
        "proj:shape": codes.shape,
        "proj:transform": transform[:6],
        "raster:bands": [{"nodata": 0, "data_type": codes.dtype.name, **band}],
    }
    href = str(Path(path).resolve())
    return pystac.Asset(href, media_type=pystac.MediaType.COG, roles=["data"], extra_fields=fields)


def write_scene(month, sun_zenith, random):
    east, south = centres(10)
    in_water = np.arcsin(np.sin(np.radians(sun_zenith)) / 1.34)
    two_way = np.exp(-ATTENUATION * depth(east, south) * (1 / np.cos(in_water) + 1))
    green = bed_reflectance(east, south) * two_way + DEEP_WATER * (1 - two_way)
    green = np.where(is_cloudy(east, south, month), 0.6, green + random.normal(0, 5e-4, east.shape))
    codes = np.rint((green + 0.1) / 1e-4).astype("u2")
    classes = np.where(is_cloudy(*centres(20), month), CLOUD, WATER).astype("u1")

    name, taken = f"S2A_18RTN_2023{month:02}15_L2A", datetime(2023, month, 15, 15, 40, tzinfo=UTC)
    properties = {"proj:code": UTM, "view:sun_elevation": 90 - sun_zenith}
    item = pystac.Item(name, None, None, taken, properties)
    for extension in ("proj", "raster", "view"):
        item.ext.add(extension)
    item.add_asset("green", as_asset(f"s2/{name}_B03.tif", codes, 10, scale=1e-4, offset=-0.1))
    item.add_asset("scl", as_asset(f"s2/{name}_SCL.tif", classes, 20))
    return item


def write_survey():
    """Heights of the bed, so negative, in degrees."""
    to_degrees, step = Transformer.from_crs(UTM, "EPSG:4326", always_xy=True), 2e-4
    west, north = to_degrees.transform(WEST - 200, NORTH + 200)
    rows, columns = np.mgrid[:130, :145] + 0.5
    x, y = to_degrees.transform(west + step * columns, north - step * rows, direction="INVERSE")
    heights = -depth(x - WEST, NORTH - y).astype("f4")
    write_cog("survey.tif", heights, "EPSG:4326", Affine(step, 0, west, 0, -step, north), -9999)


def main():
    random = np.random.default_rng(0)
    Path("s2").mkdir(exist_ok=True)
    items = [write_scene(*scene, random) for scene in SUN_ZENITH_BY_MONTH.items()]
    pystac.ItemCollection(items).save_object("items.json")
    write_survey()


if __name__ == "__main__":
    main()
