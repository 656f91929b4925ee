"""A transmittance by field or at points, with the usual tools: zones|at FOLDER TABLE OUTPUT"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio


def transmittance(codes: np.ndarray, dataset: rasterio.DatasetReader) -> np.ndarray:
    values = np.exp(codes * np.float32(-2 * 20 * dataset.scales[0]))
    values[codes == dataset.nodata] = np.nan
    return values


def by_zones(paths: list[Path], table: str) -> np.ndarray:
    """All dates go into one call, so that exactextract finds each field's coverage once."""
    import geopandas as gpd
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource

    maps = []
    for path in paths:
        with rasterio.open(path, num_threads="all_cpus") as dataset:
            values = transmittance(dataset.read(1), dataset)
            maps.append(NumPyRasterSource(values, *dataset.bounds, name=path.stem))
    return exact_extract(maps, gpd.read_file(table), "mean", output="pandas").to_numpy()


def at_points(paths: list[Path], table: str) -> np.ndarray:
    points, columns = pd.read_csv(table)[["x", "y"]].to_numpy(), []
    for path in paths:
        with rasterio.open(path) as dataset:
            columns.append(transmittance(np.array(list(dataset.sample(points)))[:, 0], dataset))
    return np.transpose(columns)


def main(kind: str, folder: str, table: str, output: str) -> None:
    paths = sorted(Path(folder).iterdir())
    values = (by_zones if kind == "zones" else at_points)(paths, table)
    index = pd.MultiIndex.from_product([range(len(values)), [path.stem for path in paths]])
    pd.DataFrame({"value": values.ravel()}, index).to_csv(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
