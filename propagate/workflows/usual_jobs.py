"""The built-in models on synthetic files that are stored as real products usually are.

A kernel depends on its operands' types, and on whether each has a scale, an offset and nodata. It
does not depend on what those numbers are.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np
import rasterio
from affine import Affine

from propagate.workflows.options import RunOptions
from propagate.workflows.request import Request

SHAPE = (1024, 1024)
"""About the size of a real launch, so that it fits the processor's caches no better."""


class _File(NamedTuple):
    dtype: str
    low: float
    high: float
    """The range of its values."""
    units: str
    scale: float = 1.0
    offset: float = 0.0
    bands: int = 1


_FILES = {
    "kappa uint16": _File("uint16", 0, 0.1, "1/m", 1e-5),
    "kappa float32": _File("float32", 0, 0.1, "1/m"),
    "path uint8": _File("uint8", 0, 40, "m", 0.2),
    "path uint16": _File("uint16", 0, 40, "m", 0.01),
    "path float32": _File("float32", 0, 40, "m"),
    "depth int16": _File("int16", 0, 2, "1", 1e-3),
    "angle float32": _File("float32", 25, 45, "deg"),
    "signal float32": _File("float32", 0.2, 0.9, "1"),
    "temperature int16": _File("int16", 250, 320, "K", 0.002, 280),
    "temperature float32": _File("float32", 250, 320, "K"),
    "layers float32": _File("float32", 0, 0.1, "1/m", bands=3),
}
_KAPPA = {"kappa": "0.02 1/m"}
_CANOPY = {"signal": "signal float32", **_KAPPA, "path": "path float32", "angle": "angle float32"}
_JOBS: list[tuple[str, dict[str, str]]] = [
    ("transmittance", {"kappa": "kappa uint16", "path": "path uint8"}),
    ("transmittance", {"kappa": "kappa float32", "path": "path float32"}),
    ("transmittance", {**_KAPPA, "path": "path uint8"}),
    ("transmittance", {**_KAPPA, "path": "path float32"}),
    ("boltzmann", {"energy": "0.65 eV", "temperature": "temperature int16"}),
    ("correct", {**_CANOPY, "background": "0.05"}),
    ("attenuate", {**_CANOPY, "background": "0.05"}),
    ("invert", {"transmittance": "signal float32", **_KAPPA}),
    ("column", {"kappa": "layers float32", "thickness": "2 m"}),
    ("transmittance", {**_KAPPA, "path": "path uint16"}),
    ("transmittance", {**_KAPPA, "path": "path float32", "angle": "angle float32"}),
    ("transmittance", {"optical_depth": "depth int16", "angle": "40 deg"}),
    ("boltzmann", {"energy": "0.65 eV", "temperature": "temperature float32"}),
]


def write_usual_jobs(folder: str) -> dict[str, Request]:
    """Write the files into a folder, and give the requests on them, the commonest first.

    Each is under a name such as "transmittance: kappa uint16, path uint8".
    """
    paths = {name: _write(folder, name, file) for name, file in _FILES.items()}
    options = RunOptions(os.path.join(folder, "never written.tif"))
    requests = {}
    for model, operands in _JOBS:
        files = [one for one in operands.values() if one in paths]
        arguments = {name: paths.get(one, one) for name, one in operands.items()}
        requests[f"{model}: {', '.join(files)}"] = Request(model, arguments, options)
    return requests


def _write(folder: str, name: str, file: _File) -> str:
    random, shape = np.random.default_rng(list(name.encode())), (file.bands, *SHAPE)
    values = file.low + (file.high - file.low) * random.random(shape, "f4")
    nodata = np.nan if file.dtype == "float32" else np.iinfo(file.dtype).max
    codes = ((values - file.offset) / file.scale).astype(file.dtype)
    codes[:, :, 100:150] = nodata
    path = os.path.join(folder, f"{name}.tif")
    grid = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_300_000)}
    with rasterio.open(
        path, "w", "GTiff", *shape[::-1], dtype=file.dtype, nodata=nodata, interleave="band", **grid
    ) as dataset:
        dataset.write(codes)
        dataset.scales, dataset.offsets = [file.scale] * file.bands, [file.offset] * file.bands
        dataset.units = [file.units] * file.bands
    return path
