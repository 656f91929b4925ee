"""What is installed, what the machine has, and whether each back end computes correctly."""

import platform
from importlib import metadata
from typing import NamedTuple

import numpy as np
import rasterio

from propagate.engine.run import run
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.executors.threads import Execution, usable_cores
from propagate.formats.field import Field
from propagate.job.planner import make_plan
from propagate.models.catalog import model_named
from propagate.numerics.encoding import Encoding
from propagate.raster.frame import Frame
from propagate.version import __version__
from propagate.workflows.tune import describe_saved
from propagate_kernels.cpu.compiler import compiler_version, host
from propagate_kernels.cuda import availability

_REQUIRED = ("numpy", "llvmlite", "dask", "xarray", "rasterio", "isal", "tifffile")
_EXTRAS = {
    "distributed": "cluster",
    "netCDF4": "netcdf",
    "zarr": "zarr",
    "s3fs": "cloud",
    "laspy": "lidar",
    "pyarrow": "parquet",
    "matplotlib": "plot",
}


class Checkup(NamedTuple):
    rows: list[tuple[str, str]]
    healthy: bool


def check_installation() -> Checkup:
    cpu = host()
    instructions = f"{cpu.instructions}, fma" if cpu.has_fma else cpu.instructions
    rows = [
        ("propagate", __version__),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        *((name, _version(name) or "installed, version unknown") for name in _REQUIRED),
        ("GDAL", rasterio.__gdal_version__),
        *(
            (name, _version(name) or f"not installed (extra `{extra}`)")
            for name, extra in _EXTRAS.items()
        ),
        ("CPU", f"{cpu.cpu}, {instructions}, {usable_cores()} usable cores"),
    ]
    if not cpu.has_fma:
        rows.append(
            ("warning", "this CPU has no FMA. Results are the same, but come much more slowly.")
        )
    backends, devices = ["cpu"], [(cpu.name, compiler_version())]
    if reason := availability.why_not_working():
        rows.append(("GPU", f"none: {reason}"))
    else:
        backends.append("cuda")
        devices += [(gpu.description, availability.versions()) for gpu in availability.gpus()]
        rows.append(("CuPy", availability.versions()))
        for gpu in availability.gpus():
            memory = f"{gpu.memory / 2**30:.1f} GiB"
            rows.append(("GPU", f"{gpu.name}, {memory}, compute capability {gpu.capability}"))
    rows += [("tuned", line) for line in describe_saved(devices)]
    results = {backend: _self_test(backend) for backend in backends}
    rows += [(f"{backend} self-test", text) for backend, (_, text) in results.items()]
    return Checkup(rows, all(passed for passed, _ in results.values()))


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _self_test(backend: str) -> tuple[bool, str]:
    """Packed inputs with nodata go through the real kernel, and every pixel against float64."""

    def packed(dtype: str, scale: float) -> Stored:
        top = np.iinfo(dtype).max
        codes = np.random.default_rng(top).integers(0, top, (257, 513), dtype, endpoint=True)
        encoding = Encoding(scale, masked=((top, top),))
        frame = Frame({"y": 257, "x": 513})
        return Stored.of(Field("test", frame, codes.dtype, array=codes, encodings=(encoding,)))

    try:
        operands = {"kappa": packed("uint16", 1e-5), "path": packed("uint8", 0.2)}
        (report,) = run(
            make_plan(model_named("transmittance"), operands, backend), "full", Execution(1)
        )
    except PropagateError as error:
        return False, f"failed: {error}"
    return report.passed, str(report.verification)
