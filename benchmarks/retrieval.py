"""The Sentinel-1 tutorial's retrieval on a larger scene: python -m benchmarks.retrieval

Coarse LAI is masked, resampled and interpolated to the radar's dates. Each field then gets its mean
soil moisture, with the error that the coefficients leave in it.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import rasterio.warp
import shapely
from affine import Affine

from benchmarks.formats import OURS, ours, take_turns
from benchmarks.measuring import run_cases, verdict

SIDE, PIXEL, WEST, NORTH = 2048, 30, 690_000, 5_370_000
UTM, SINUSOIDAL = "EPSG:32632", "+proj=sinu +R=6371007.181 +units=m"
RADAR_DATES = np.datetime64("2021-03-25") + 12 * np.arange(17)
MODIS_DATES = np.datetime64("2021-03-22") + 8 * np.arange(27)
VALUES = {"kappa": 0.15, "a": 0.1, "dry": -18.0, "wet": 25.0}
ERRORS = {"kappa": 0.01, "a": 0.004, "dry": 0.1, "wet": 0.4}
PEER = "rasterio, NumPy, exactextract"


def write_tiff(path: Path, values: Any, crs: str, transform: Affine, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scale, (height, width) = options.pop("scale", 1), values.shape
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate"}
    with rasterio.open(
        path, "w", "GTiff", width, height, 1, crs, transform, values.dtype, **layout, **options
    ) as file:
        file.write(values, 1)
        file.scales = [scale]


def write_inputs(folder: Path) -> None:
    random, grid = np.random.default_rng(0), Affine(PIXEL, 0, WEST, 0, -PIXEL, NORTH)
    angle = np.tile(np.linspace(36, 40, SIDE, dtype="f4"), (SIDE, 1))
    write_tiff(folder / "incidence.tif", angle, UTM, grid)
    for day in RADAR_DATES:
        power = random.gamma(200, 0.2 / 200, angle.shape).astype("f4")
        write_tiff(folder / "s1" / f"{day}.tif", power, UTM, grid, nodata=np.nan)
    west, _, _, north = rasterio.warp.transform_bounds(
        UTM, SINUSOIDAL, *rasterio.transform.array_bounds(SIDE, SIDE, grid)
    )
    coarse, (rows, columns) = (
        Affine(463, 0, west - 2000, 0, -463, north + 2000),
        np.mgrid[:200, :200],
    )
    for number, day in enumerate(MODIS_DATES):
        codes = 3 + np.sin(number / 9) * (14 + 6 * np.sin(rows / 5) * np.cos(columns / 6))
        flags = np.where(random.random(rows.shape) < 0.02, 3 << 5, 0)
        for name, values, scale in (("lai", codes, 0.1), ("qc", flags, 1)):
            path = folder / name / f"{day}.tif"
            write_tiff(path, values.astype("u1"), SINUSOIDAL, coarse, nodata=255, scale=scale)
    covariance = {x: {y: ERRORS[x] ** 2 * (x == y) for y in VALUES} for x in VALUES}
    fit = {"format": 1, "values": VALUES, "units": dict.fromkeys(VALUES), "covariance": covariance}
    (folder / "fit.json").write_text(json.dumps(fit))


def write_zones(folder: Path, across: int) -> Path:
    size = SIDE * PIXEL / across
    x, y = np.indices((across, across)).reshape(2, -1) * size
    boxes = shapely.box(WEST + x + 20, NORTH - y - size + 20, WEST + x + size - 20, NORTH - y - 20)
    gpd.GeoDataFrame(geometry=boxes, crs=UTM).to_file(path := folder / f"zones{across}.gpkg")
    return path


def against_peer(across: int, folder: Path, rounds: int) -> None:
    folder, dated = folder / "retrieval", "{date:%Y-%m-%d}.tif"
    if not (folder / "fit.json").exists():
        write_inputs(folder)
    zones, matched = write_zones(folder, across), "match=linear,max_gap=20d,skip=nodata"
    model = ["calc", "(10*log10((s1 - a*lai*(1 - t)) / t) - dry) / wet"]
    model += [f"s1={folder}/s1/{dated}", f"lai={folder}/lai/{dated},{matched},resampling=bilinear"]
    model += [
        "t==exp(-2*kappa*lai / cos(radians(angle)))",
        "--let",
        f"angle={folder}/incidence.tif",
    ]
    options = ["--mask", f"lai={folder}/qc/{dated},bits=5:7,keep=0:1", "--reduce", "mean"]
    options += ["--like", f"{folder}/incidence.tif", "--coefficients", f"{folder}/fit.json"]
    mine = ours(model, folder / "ours.csv", *options, "--zones", str(zones), "--overwrite")
    script, output = Path(__file__).with_name("retrieval_peer.py"), folder / "theirs.csv"
    theirs = [sys.executable, *map(str, (script, folder, zones, output))], output
    costs = take_turns({OURS: mine, PEER: theirs}, rounds)
    # GDAL places a pixel to within an eighth of a source pixel, which moves the edges of clouds.
    found, expected = (pd.read_csv(path).iloc[:, -2:] for path in (mine[1], output))
    np.testing.assert_allclose(found, expected, rtol=1e-2)
    verdict(f"speed against {PEER}", costs[PEER].seconds / costs[OURS].seconds, at_least=3)


if __name__ == "__main__":
    run_cases({"fields": partial(against_peer, 50), "regions": partial(against_peer, 3)}, __doc__)
