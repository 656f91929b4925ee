"""Soil moisture by field, and its error, with the usual tools: FOLDER ZONES OUTPUT"""

import json
import sys
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
from exactextract import exact_extract
from exactextract.raster import NumPyRasterSource
from rasterio.warp import Resampling, reproject

DB = np.float32(10 / np.log(10))


def clear_lai(path: Path, like: rasterio.DatasetReader) -> Any:
    with rasterio.open(path) as lai, rasterio.open(path.parents[1] / "qc" / path.name) as flags:
        values = np.where(flags.read(1) >> 5 <= 1, lai.read(1) * lai.scales[0], np.nan)
        source = {"src_transform": lai.transform, "src_crs": lai.crs, "src_nodata": np.nan}
    target = {"dst_transform": like.transform, "dst_crs": like.crs, "dst_nodata": np.nan}
    fine = np.empty(like.shape, "f4")
    reproject(values, fine, **source, **target, resampling=Resampling.bilinear, num_threads=2)
    return fine


def nearest_with_a_value(by_gap: dict[int, Any]) -> tuple[Any, Any]:
    (gap, first), *farther = sorted(by_gap.items())
    values, gaps = first.copy(), np.full(first.shape, gap, "f4")
    for gap, other in farther:
        is_missing = np.isnan(values)
        values[is_missing], gaps[is_missing] = other[is_missing], gap
    return values, gaps


def on_date(lai: dict[Any, Any], day: Any) -> Any:
    gaps = {int((date - day).astype(int)): values for date, values in lai.items()}
    before, since = nearest_with_a_value({-k: x for k, x in gaps.items() if -20 <= k <= 0})
    after, until = nearest_with_a_value({k: x for k, x in gaps.items() if 0 < k <= 20})
    return np.where(since > 0, before + (after - before) * (since / (since + until)), before)


def with_slopes(power: Any, lai: Any, way: Any, fit: dict[str, float]) -> list[Any]:
    """The moisture, and its derivatives by kappa and a. Those by dry and wet need no map."""
    gain = np.exp(fit["kappa"] * lai * way)
    through = (power - fit["a"] * lai) * gain
    soil = through + fit["a"] * lai
    moisture, per_soil = (DB * np.log(soil) - fit["dry"]) / fit["wet"], DB / fit["wet"] / soil
    return [moisture, per_soil * through * lai * way, per_soil * lai * (1 - gain)]


def main(folder: Path, zones: Path, output: Path) -> None:
    fit, maps = json.loads((folder / "fit.json").read_text()), []
    with rasterio.open(folder / "incidence.tif") as like:
        way, bounds = 2 / np.cos(np.radians(like.read(1))), like.bounds
        lai = {np.datetime64(x.stem): clear_lai(x, like) for x in (folder / "lai").iterdir()}
    for path in sorted((folder / "s1").iterdir()):
        with rasterio.open(path, num_threads="all_cpus") as radar:
            leaves = on_date(lai, np.datetime64(path.stem))
            maps += with_slopes(radar.read(1), leaves, way, fit["values"])
    sources = [NumPyRasterSource(x, *bounds, name=f"m{k}") for k, x in enumerate(maps)]
    means = exact_extract(sources, gpd.read_file(zones), "mean", output="pandas").to_numpy()
    moisture, *slopes = means.reshape(-1, 3).T
    wet = fit["values"]["wet"]
    slopes = np.array([*slopes, np.full_like(moisture, -1 / wet), -moisture / wet])
    covariance = pd.DataFrame(fit["covariance"]).to_numpy()
    sigma = np.sqrt(np.einsum("jn,jk,kn->n", slopes, covariance, slopes))
    pd.DataFrame({"moisture": moisture, "sigma": sigma}).to_csv(output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
