"""Small rasters and the command line, for the tests."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from click.testing import CliRunner

from propagate_cli.main import cli

ROOT = Path(__file__).parent.parent
UTM = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_000_000)}
CHILD_ENV = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}

posix_only = pytest.mark.skipif(
    sys.platform == "win32", reason="uses signals, links, owners or resource limits"
)


def write(path, data, *, tags=None, mask=None, edit=None, **profile):
    """A GeoTIFF on a UTM grid. `edit` holds dataset attributes, such as scales or units."""
    data = np.asarray(data)
    stack = data.reshape(-1, *data.shape[-2:])
    count, height, width = stack.shape
    profile = {"driver": "GTiff", "dtype": data.dtype, **UTM, **profile}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", count=count, height=height, width=width, **profile) as dataset:
        for name, value in (edit or {}).items():
            setattr(dataset, name, value)
        dataset.update_tags(**tags or {})
        dataset.write(stack)
        if mask is not None:
            dataset.write_mask(mask)
    return str(path)


def read(path):
    """Physical values with NaN for nodata, by rasterio alone."""
    with rasterio.open(path) as dataset:
        values = dataset.read(masked=True).astype(float).filled(np.nan)
        values = values * np.reshape(dataset.scales, (-1, 1, 1)) + np.reshape(
            dataset.offsets, (-1, 1, 1)
        )
    return values[0] if len(values) == 1 else values


def packed_scene(shape=(70, 90), seed=0, folder=".", **profile):
    """kappa.tif (uint16) and path.tif (uint8), with nodata. Returns their two-way transmittance."""
    random = np.random.default_rng(seed)
    kappa = random.integers(0, 10_000, shape, "u2")
    path = random.integers(0, 250, shape, "u1")
    kappa[random.random(shape) < 0.05] = 65535
    path[random.random(shape) < 0.05] = 255
    bands = int(np.prod(shape[:-2]))
    write(f"{folder}/kappa.tif", kappa, nodata=65535, edit={"scales": [1e-5] * bands}, **profile)
    write(f"{folder}/path.tif", path, nodata=255, edit={"scales": [0.2] * bands}, **profile)
    missing = (kappa == 65535) | (path == 255)
    return np.where(missing, np.nan, np.exp(-2 * (kappa * 1e-5) * (path * 0.2)))


SCENE = "transmittance --kappa kappa.tif --path path.tif"


def command(line, status=0):
    """Run in this process, and return everything that was printed."""
    result = CliRunner().invoke(
        cli, shlex.split(line), prog_name="propagate", catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    assert "report it as a bug" not in result.output, result.output
    return result.output


def start(line, module="propagate_cli", env=None, **options):
    """Run in a process of its own."""
    words = [sys.executable, "-m", *shlex.split(module), *shlex.split(line)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
    return subprocess.Popen(words, env=os.environ | CHILD_ENV | (env or {}), **options)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=180)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.005)


def assert_same_bits(actual, expected):
    """Any NaN counts as NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    differs = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not differs.any(), (
        f"{differs.sum()} differ: {actual[differs][:3]}, {expected[differs][:3]}"
    )


def assert_close(actual, expected, rtol=2e-6):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=0, equal_nan=True)


def listing(folder="."):
    return sorted(os.listdir(folder))
