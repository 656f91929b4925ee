"""A small synthetic scene, packed as real products are."""

import os

import numpy as np
import rasterio
from affine import Affine

from propagate.errors import PropagateError
from propagate.job.tags import read_tags
from propagate.numerics.arrays import Array
from propagate.storage.disk import writing
from propagate.workflows.options import RunOptions
from propagate.workflows.request import Request

_SIDE = 1024
_LABEL = "synthetic: made by `propagate demo`, and not a real place"
_OUTPUT = "synthetic_transmittance"


def write_scene(folder: str, picture: bool) -> Request:
    """Write extinction and canopy height, and return the run that goes with them."""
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
    _require_ours(paths["kappa"], [*paths.values(), output])
    with writing(folder):
        os.makedirs(folder, exist_ok=True)
        _write(paths["kappa"], kappa, lakes, "uint16", 1e-5, "dB/m")
        _write(paths["height"], height, lakes, "uint8", 0.2, "m")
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
    grid = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_300_000)}
    layout = {"tiled": True, "compress": "deflate", "predictor": 2}
    with rasterio.open(
        path, "w", "GTiff", _SIDE, _SIDE, 1, dtype=dtype, nodata=nodata, **grid, **layout
    ) as file:
        file.write(np.where(missing, nodata, np.rint(values / scale)).astype(dtype), 1)
        file.scales, file.units = [scale], [units]
        file.update_tags(source=_LABEL)
