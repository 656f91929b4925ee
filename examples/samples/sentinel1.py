"""Write made-up inputs for the Sentinel-1 tutorial into the current folder.

They have the names, types and projections of OPERA's RTC-S1 bursts and of MODIS LAI that was
exported as GeoTIFF. The backscatter follows the Water Cloud Model, with a little speckle.
"""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from pyproj import Transformer

A, B = 0.1, 0.15  # the canopy's return and its extinction, for each unit of LAI
DRY_SOIL_DB, DB_PER_MOISTURE = -18.0, 25.0
LOOKS = 200

UTM, SINUSOIDAL = "EPSG:32632", "+proj=sinu +R=6371007.181 +units=m"
WEST, NORTH, PIXEL, SIDE = 690_000, 5_370_000, 30, 300
RADAR_DATES = [date(2021, 3, 25) + timedelta(12 * step) for step in range(17)]
MODIS_DATES = [date(2021, 3, 22) + timedelta(8 * step) for step in range(27)]
FIELDS = {  # west, north, east and south, in km from the scene's north-west corner
    "Brook": (0.6, 0.6, 4.2, 4.2),
    "Church": (4.5, 0.6, 8.4, 3.3),
    "Mill": (0.6, 4.5, 4.2, 8.4),
    "Ridge": (4.5, 3.6, 8.4, 8.4),
}
WETNESS = {"Brook": 0.08, "Church": 0.0, "Mill": 0.04, "Ridge": -0.05}


def leaf_area(east_km, south_km, day):
    season = np.exp(-(((day - date(2021, 6, 25)).days / 65) ** 2))
    return 0.3 + season * (1.6 + 0.7 * np.sin(east_km / 2.4) * np.cos(south_km / 2.8))


def moisture(field, day):
    """Of the soil, in m³/m³. It dries out towards August."""
    return 0.3 + WETNESS.get(field, 0) - 0.16 * np.exp(-(((day - date(2021, 8, 1)).days / 50) ** 2))


def soil_db(field, day):
    return DRY_SOIL_DB + DB_PER_MOISTURE * moisture(field, day)


def in_utm(east_km, south_km):
    return WEST + 1000 * east_km, NORTH - 1000 * south_km


def write_tiff(path, values, crs, transform, nodata=None, **tags):
    Path(path).parent.mkdir(exist_ok=True)
    height, width = values.shape
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width,
        height,
        1,
        crs,
        transform,
        values.dtype,
        nodata,
        compress="deflate",
    ) as file:
        file.write(values, 1)
        file.update_tags(**tags)


def write_bursts(random):
    south_km, east_km = (np.mgrid[:SIDE, :SIDE] + 0.5) * PIXEL / 1000
    scene = Affine(PIXEL, 0, WEST, 0, -PIXEL, NORTH)
    angle = 38 + 0.07 * east_km
    write_tiff("incidence.tif", angle.astype("f4"), UTM, scene)
    for day in RADAR_DATES:
        soil = np.full((SIDE, SIDE), soil_db(None, day))
        for field, (west, north, east, south) in FIELDS.items():
            is_inside = (
                (west < east_km) & (east_km < east) & (north < south_km) & (south_km < south)
            )
            soil[is_inside] = soil_db(field, day)
        lai = leaf_area(east_km, south_km, day)
        two_way = np.exp(-2 * B * lai / np.cos(np.radians(angle)))
        gamma = 10 ** (soil / 10) * two_way + A * lai * (1 - two_way)
        gamma *= random.gamma(LOOKS, 1 / LOOKS, gamma.shape)
        for burst, top in enumerate((0, 140)):  # they overlap by 20 rows
            name = (
                f"s1/OPERA_L2_RTC-S1_T117-24940{burst}-IW2_{day:%Y%m%d}T17070{3 * burst}Z"
                "_20250830T120333Z_S1A_30_v1.0_VV.tif"
            )
            corner = Affine(PIXEL, 0, WEST, 0, -PIXEL, NORTH - PIXEL * top)
            write_tiff(name, gamma[top : top + 160].astype("f4"), UTM, corner, np.nan)


def write_modis(random):
    pixel, shape = 463.312716528, (26, 32)
    to_modis = Transformer.from_crs(UTM, SINUSOIDAL, always_xy=True)
    west, north = to_modis.transform(*in_utm(-2, -1.5))
    rows, columns = np.mgrid[: shape[0], : shape[1]] + 0.5
    x, y = to_modis.transform(west + pixel * columns, north - pixel * rows, direction="INVERSE")
    place = SINUSOIDAL, Affine(pixel, 0, west, 0, -pixel, north)
    for day in MODIS_DATES:
        codes = np.rint(10 * leaf_area((x - WEST) / 1000, (NORTH - y) / 1000, day))
        is_cloudy = random.random(shape) < 0.02
        codes[is_cloudy] = 2
        flags = np.where(is_cloudy, 3 << 5, 0)  # bits 5 to 7 name the algorithm; 3 is a fallback
        stem = f"lai/MCD15A2H.A{day:%Y%j}.h18v04.061"
        tags = {"scale_factor": 0.1, "valid_range": "0, 100", "units": "m^2/m^2"}
        write_tiff(f"{stem}.Lai.tif", codes.astype("u1"), *place, 255, **tags)
        write_tiff(f"{stem}.QC.tif", flags.astype("u1"), *place, 255)


def write_fields_and_probes(random):
    to_degrees = Transformer.from_crs(UTM, "EPSG:4326", always_xy=True)
    features, lines = [], ["probe,date,lon,lat,moisture"]
    for field, (west, north, east, south) in FIELDS.items():
        corners = [(west, north), (west, south), (east, south), (east, north), (west, north)]
        ring = [to_degrees.transform(*in_utm(*corner)) for corner in corners]
        outline = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "properties": {"name": field}, "geometry": outline})
        for number in range(1, 16):
            place = random.uniform((west + 0.1, north + 0.1), (east - 0.1, south - 0.1))
            lon, lat = to_degrees.transform(*in_utm(*place))
            lines += [
                f"{field} {number},{day},{lon:.5f},{lat:.5f},{moisture(field, day):.3f}"
                for day in RADAR_DATES
            ]
    collection = {"type": "FeatureCollection", "features": features}
    Path("fields.geojson").write_text(json.dumps(collection))
    Path("probes.csv").write_text("\n".join(lines) + "\n")


def main():
    random = np.random.default_rng(0)
    write_bursts(random)
    write_modis(random)
    write_fields_and_probes(random)


if __name__ == "__main__":
    main()
