"""`propagate tune`: for the built-in models on the usual types, or for one job."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import rasterio
from affine import Affine

from propagate.engine import tuned
from propagate.engine.program import kernel_errors
from propagate.engine.tuning import NO_TIME, Finding, Tuner
from propagate.errors import PropagateError
from propagate.executors.progress import progress_bar
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.version import __version__
from propagate.workflows.options import RunOptions
from propagate.workflows.rates import CHOICE, tune_rates
from propagate.workflows.request import Request
from propagate_kernels.device import describe
from propagate_kernels.evaluation import noting_fallbacks, uses_gpu
from propagate_kernels.sweep import Clock


class _File(NamedTuple):
    """A synthetic input, stored as real products usually are.

    A kernel depends on its operands' types, and on whether each has a scale, an offset and nodata.
    It does not depend on what those numbers are.
    """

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
        files = [operand for operand in operands.values() if operand in paths]
        arguments = {name: paths.get(operand, operand) for name, operand in operands.items()}
        requests[f"{model}: {', '.join(files)}"] = Request(model, arguments, options)
    return requests


def _write(folder: str, name: str, file: _File) -> str:
    random = np.random.default_rng(list(name.encode()))
    shape = file.bands, *LIMITS.get().tuned_raster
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


_CHANNELS, _NEIGHBOURS = 32, 30
_QUERIES_JUDGED = 64

Sweep = tuple[str, Callable[[], list[Finding]]]
"""What is to be tuned: its name, and the function that does it."""


def tune_job(
    request: Request,
    backend: str | None = None,
    progress: bool | None = None,
    clock: Clock = time.perf_counter,
) -> list[Finding]:
    """Tune a job's kernels on the pixels of one of its scenes. `backend` replaces the job's."""
    tuner = Tuner(clock)
    sweep = request.model, partial(_tune_request, tuner, request.model, request, backend)
    return _run(tuner, [sweep], progress)


def tune_models(
    backend: str | None = None, progress: bool | None = None, clock: Clock = time.perf_counter
) -> list[Finding]:
    """Tune the kernels of the built-in models, on synthetic files of the usual types.

    Where a GPU works, first measure when `auto` should take it.
    """
    tuner = Tuner(clock)
    with tempfile.TemporaryDirectory() as folder:
        sweeps: list[Sweep] = [
            (name, partial(_tune_request, tuner, name, request, backend))
            for name, request in write_usual_jobs(folder).items()
        ]
        started = clock()
        if uses_gpu(backend or "auto"):
            rates = CHOICE, partial(tune_rates, clock, started)
            of_points = [("radius_max", partial(tune_radius_max, tuner, ndim)) for ndim in (2, 3)]
            sweeps = [rates, sweeps[0], *of_points, *sweeps[1:]]  # the time may run out
        return _run(tuner, sweeps, progress)


def _run(tuner: Tuner, sweeps: Sequence[Sweep], progress: bool | None) -> list[Finding]:
    findings: list[Finding] = []
    with progress_bar(len(sweeps), "sweeps", progress) as advance, noting_fallbacks() as fallbacks:
        for name, sweep in sweeps:
            findings += sweep() if tuner.has_time else [Finding(name, remark=NO_TIME)]
            advance()
    return [*findings, *(Finding("warning", remark=text) for text in sorted(fallbacks))]


def _tune_request(tuner: Tuner, name: str, request: Request, backend: str | None) -> list[Finding]:
    if backend is not None:
        request = replace(request, options=replace(request.options, backend=backend))  # type: ignore[arg-type]
    (step,) = request.prepare().passes
    if step.plan.backend == "reference":
        raise PropagateError("this job runs on NumPy, and so has no kernel to tune.")
    if not step.plan.frame.dims:
        raise PropagateError("no operand of this job has pixels, and so it has no kernel to tune.")
    packings = [slot.variable.packing for slot in step.slots]
    return tuner.of_plan(name, step.plan, packings, step.tile)


def tune_radius_max(
    tuner: Tuner, ndim: int, point_count: int = 2**17, query_count: int = 2**14
) -> list[Finding]:
    """Tune the radius max-pool on a GPU, with random points. Its CPU loops have no shapes."""
    from propagate_kernels.cuda.availability import require
    from propagate_kernels.points.pool import Pooling

    random = np.random.default_rng(0)
    points, queries = (random.random((count, ndim)) for count in (point_count, query_count))
    features = random.standard_normal((point_count, _CHANNELS), "f4")
    radius = (_NEIGHBOURS / point_count / (np.pi if ndim == 2 else 4 / 3 * np.pi)) ** (1 / ndim)
    judged = np.linspace(0, query_count - 1, _QUERIES_JUDGED).astype(int)
    expected = [
        features[((points - query) ** 2).sum(1) <= radius**2].max(0, initial=-np.inf)
        for query in queries[judged]
    ]

    def screen(arrays: Sequence[Array]) -> str | None:
        wrong = int((arrays[0][judged] != expected).sum())
        return f"{wrong:,} values differ from a search in float64." if wrong else None

    with kernel_errors():
        require()
        from propagate_kernels.cuda.pool import PoolTrial
        from propagate_kernels.cuda.streaming import CudaDevice

        device = CudaDevice(resident=False)
        with device.session():
            trial = PoolTrial(
                device, Pooling(points[None], queries[None], features, radius, -np.inf)
            )
            return [tuner.of_trial(f"radius_max in {ndim} dimensions, float32", trial, screen)]


def describe_finding(finding: Finding) -> list[str]:
    """The outcome, and then a line for each reason why candidates were refused."""
    if (verdict := finding.verdict) is None:
        return [finding.remark]
    backend = verdict.choice.backend
    measured = f"{verdict.gain:.2f} times as fast, with a noise of {verdict.noise:.2f}"
    if verdict.status == "wrong":
        outcome = "the default is WRONG, so nothing was saved. Report this as a bug"
    elif verdict.status == "faster":
        outcome = f"{describe(verdict.shape, backend)} is {measured}: {finding.remark or 'saved'}"
    elif verdict.shape == verdict.choice.default:
        outcome = "the default stays; no other passed"
    else:
        outcome = f"the default stays; {describe(verdict.shape, backend)} is {measured}"
    by_reason: dict[str, list[str]] = {}
    for shape, reason in verdict.refused.items():
        by_reason.setdefault(reason, []).append(describe(shape, backend))
    refusals = [f"refused {', '.join(shapes)}: {reason}" for reason, shapes in by_reason.items()]
    if verdict.untried:
        outcome += f"; {len(verdict.untried)} shapes were {NO_TIME}"
    return [f"{backend}: {outcome}", *refusals]


def describe_saved(in_use: Sequence[tuple[str, str]]) -> list[str]:
    """A line for each winner in the cache. `in_use` has each device here, with its compiler."""
    entries = sorted(tuned.saved_shapes().values(), key=lambda entry: (entry.backend, entry.name))
    usable = [
        entry
        for entry in entries
        if entry.propagate == __version__ and (entry.device, entry.compiler) in in_use
    ]
    lines = [
        f"{entry.name}, on {entry.device}: {describe(entry.shape, entry.backend)}, "
        f"{entry.gain:.2f} times as fast"
        for entry in usable
    ]
    lines += [f"{CHOICE}, between the CPU and a GPU"] if tuned.saved_rates() else []
    lines = lines or ["nothing. `propagate tune` looks for faster launch shapes"]
    if others := len(entries) - len(usable):
        lines.append(f"{others} more in {tuned.folder()}, for other devices or versions")
    return lines
