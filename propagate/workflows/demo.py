"""A small synthetic scene, packed as real products are."""

import json
import os
from collections.abc import Sequence

import numpy as np
import rasterio
import rasterio.warp
from affine import Affine

from propagate.errors import PropagateError
from propagate.job.tags import read_tags
from propagate.numerics.arrays import Array
from propagate.storage.disk import writing
from propagate.workflows.options import RunOptions
from propagate.workflows.request import Request

_SIDE = 1024
_GRID = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_300_000)}
_LABEL = "synthetic: made by `propagate demo`, and not a real place"
_OUTPUT = "synthetic_transmittance"


def write_scene(folder: str, picture: bool) -> Request:
    """Write extinction, canopy height, plots and stands, and return a run on the first two."""
    random = np.random.default_rng(0)
    terrain, growth, moisture = (_smooth(random, length) for length in (70, 14, 110))
    stands = 1 / (1 + np.exp(-4 * (_smooth(random, 30) + 0.6)))
    height = np.clip(
        stands * (19 + 5 * growth + 3 * terrain) + random.normal(0, 0.6, stands.shape), 0, 50
    )
    kappa = np.clip(0.15 + 0.04 * moisture, 0.02, None)
    lakes = terrain < -1.45

    paths = {name: os.path.join(folder, f"synthetic_{name}.tif") for name in ("kappa", "height")}
    output = os.path.join(folder, f"{_OUTPUT}.tif")
    plots, stands_file = (
        os.path.join(folder, f"synthetic_{x}") for x in ("plots.csv", "stands.geojson")
    )
    _require_ours(paths["kappa"], [*paths.values(), plots, stands_file, output])
    with writing(folder):
        os.makedirs(folder, exist_ok=True)
        _write(paths["kappa"], kappa, lakes, "uint16", 1e-5, "dB/m")
        _write(paths["height"], height, lakes, "uint8", 0.2, "m")
        _write_plots(plots, 2 * kappa * height / np.cos(np.radians(35)), lakes, random)
        _write_stands(stands_file)
    operands = {"kappa": paths["kappa"], "path": paths["height"], "angle": "35 deg"}
    quicklook = os.path.join(folder, f"{_OUTPUT}.png") if picture else None
    options = RunOptions(output, overwrite=True, verify="full", quicklook=quicklook)
    return Request("transmittance", operands, options)


def _require_ours(labelled: str, paths: list[str]) -> None:
    """Only an earlier demo's files may be replaced. The tag of `labelled` tells if they are."""
    existing = [path for path in paths if os.path.exists(path)]
    if existing and not (labelled in existing and read_tags(labelled).get("source") == _LABEL):
        raise PropagateError(
            f"{existing[0]} exists and is not from the demo. Choose another folder."
        )


def _smooth(random: np.random.Generator, length: float) -> Array:
    """A random field with unit variance, whose features are about `length` pixels across."""
    down, across = np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE)
    spectrum = np.fft.rfft2(random.normal(size=(_SIDE, _SIDE)))
    field = np.fft.irfft2(spectrum / (1 + (6 * length) ** 2 * (down**2 + across**2)) ** 1.5)
    return np.asarray((field - field.mean()) / field.std())


def _write(path: str, values: Array, missing: Array, dtype: str, scale: float, units: str) -> None:
    nodata = np.iinfo(dtype).max
    layout = {"tiled": True, "compress": "deflate", "predictor": 2}
    with rasterio.open(
        path, "w", "GTiff", _SIDE, _SIDE, 1, dtype=dtype, nodata=nodata, **_GRID, **layout
    ) as file:
        file.write(np.where(missing, nodata, np.rint(values / scale)).astype(dtype), 1)
        file.scales, file.units = [scale], [units]
        file.update_tags(source=_LABEL)


def _in_degrees(rows: Sequence[int], columns: Sequence[int]) -> list[tuple[float, float]]:
    centres = rasterio.transform.xy(_GRID["transform"], rows, columns)
    return list(zip(*rasterio.warp.transform(_GRID["crs"], "EPSG:4326", *centres), strict=True))


def _write_plots(path: str, loss_db: Array, lakes: Array, random: np.random.Generator) -> None:
    """The two-way loss as it was measured at 40 places, to 0.3 dB."""
    rows, columns = random.choice(np.argwhere(~lakes), 40).T
    measured = loss_db[rows, columns] + random.normal(0, 0.3, len(rows))
    with open(path, "w") as file:
        file.write("lon,lat,loss\n")
        for (lon, lat), loss in zip(_in_degrees(rows, columns), measured, strict=True):
            file.write(f"{lon:.6f},{lat:.6f},{loss:.2f}\n")


def _write_stands(path: str) -> None:
    features = []
    for name, top in (("North", 50), ("Middle", 370), ("South", 690)):
        ring = _in_degrees([top, top + 280, top + 280, top, top], [100, 100, 900, 900, 100])
        outline = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "properties": {"name": name}, "geometry": outline})
    with open(path, "w") as file:
        json.dump({"type": "FeatureCollection", "features": features}, file)
