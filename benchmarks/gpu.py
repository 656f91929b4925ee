"""A GPU against its bus, CuPy and the CPU: python -m benchmarks.gpu [CASE ...]

The most important cases come first. Figures from the tests' simulated device mean nothing.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cupy
import cupyx
import numpy as np
import xarray as xr

import propagate
from benchmarks import files, fits, peers
from benchmarks.measuring import alternate, exit_if_any_missed, hardware, process_cost, verdict
from benchmarks.scenes import write_scene
from propagate.api.results import stage_of
from propagate.engine import tuned
from propagate.engine.arrays import computed, task_for
from propagate.engine.plan import Plan
from propagate.engine.stage import rewritten
from propagate.limits import LIMITS
from propagate.numerics.arrays import is_lazy
from propagate.numerics.encoding import Encoding
from propagate.workflows import tune
from propagate_kernels.calls import Graph, call_for
from propagate_kernels.cuda import availability
from propagate_kernels.evaluation import choose_device, launch_on
from propagate_kernels.graph import F32, Expr
from propagate_kernels.quantization import Coded

SCALES = {"uint16": 1e-5, "uint8": 0.2}
BACKENDS = ("cuda", "cpu", "auto")


def labelled(codes: Any) -> xr.DataArray:
    attrs = {"scale_factor": SCALES[codes.dtype.name], "_FillValue": np.iinfo(codes.dtype).max}
    return xr.DataArray(codes, attrs=attrs)


def composed(kappa: Any, path: Any) -> Any:
    """As a CuPy user writes it."""
    tau = (kappa.astype(np.float32) * np.float32(-2e-5)) * (
        path.astype(np.float32) * np.float32(0.2)
    )
    return cupy.where((kappa == 65535) | (path == 255), np.float32("nan"), cupy.exp(tau))


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    def finished(contender: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (contender(), cupy.cuda.runtime.deviceSynchronize())

    seconds = alternate({name: finished(one) for name, one in contenders.items()}, rounds)
    for name, time in seconds.items():
        print(f"  {name:<16} {time * 1e3:9.3f} ms", flush=True)
    return seconds


def on_each_backend(work: Callable[[str], Any], rounds: int, **others: Any) -> dict[str, float]:
    seconds = race({name: partial(work, name) for name in BACKENDS} | others, rounds)
    print(f"  the GPU's speed against the CPU's: {seconds['cpu'] / seconds['cuda']:.2f}")
    faster = min(seconds["cpu"], seconds["cuda"])
    verdict("`auto` against the faster back end", seconds["auto"] / faster, at_most=1.1)
    return seconds


def random_codes(pixels: int) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.integers(0, np.iinfo(t).max, pixels, t, endpoint=True) for t in SCALES]


def on_the_device(pixels: int, rounds: int) -> None:
    print(f"{pixels:,} pixels of uint16 + uint8 on the device: 7 bytes move for each")
    kappa, path = random_codes(pixels)
    codes = cupy.asarray(kappa), cupy.asarray(path)
    operands, fused = [labelled(one) for one in codes], cupy.fuse(composed)
    source, target = (cupy.empty(7 * kappa.size // 2, "u1") for _ in range(2))
    result = propagate.transmittance(*operands, backend="cuda").data
    np.testing.assert_allclose(result[:9999].get(), composed(*codes)[:9999].get(), 1e-5)
    coded = tuple(
        Coded.of(one, None, Encoding(SCALES[one.dtype.name], masked=((top, top),)), F32)
        for one, top in zip(codes, (65535, 255), strict=True)
    )
    graph = call_for(
        lambda a, b: Graph([Expr("exp", F32, (a.traced() * -2.0 * b.traced(),))]), coded
    )

    def kernel() -> None:
        device = choose_device("cuda", resident=True)
        with device.session():
            launch_on(device, graph, kappa.shape, tuned.chooser())

    contenders = {
        "the kernel": kernel,
        "transmittance()": lambda: propagate.transmittance(*operands),
        "composed CuPy": lambda: composed(*codes),
        "cupy.fuse": lambda: fused(*codes),
        "device copy": lambda: target.data.copy_from_device_async(source.data, source.nbytes),
    }
    ours, whole_call, by_hand, _, copy = race(contenders, rounds).values()
    verdict("a whole call against its kernel", whole_call / ours, at_most=1.15)
    verdict("share of the copy's bandwidth", copy / ours, at_least=0.85)
    verdict("speed against composed CuPy", by_hand / ours, at_least=3)


def host_to_host(pixels: int, rounds: int) -> None:
    print(f"{pixels:,} pixels from host memory and back")
    operands = list(map(labelled, random_codes(pixels)))
    sizes = 3 * pixels, 4 * pixels
    pinned, device = (
        [make(size, "u1") for size in sizes] for make in (cupyx.empty_pinned, cupy.empty)
    )
    up, down = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def transfers() -> None:
        device[0].set(pinned[0], up)
        device[1].get(down, out=pinned[1], blocking=False)

    seconds = on_each_backend(
        lambda backend: propagate.transmittance(*operands, backend=backend),
        rounds,
        transfers=transfers,
    )
    verdict("share of the bus's limit", seconds["transfers"] / seconds["cuda"], at_least=0.5)


def raster(dtype: str, shape: tuple[int, ...], shift: float = 0) -> xr.DataArray:
    """It is lazy, so that a chain on it is one plan."""
    codes = np.random.default_rng(0).integers(0, 250, shape, dtype)
    place = {"y": 5e6 - 10 * np.arange(shape[-2]), "x": 5e5 + 10 * np.arange(shape[-1])}
    attrs = labelled(codes).attrs | {"crs": "EPSG:32633"}
    coords = {name: along + shift for name, along in place.items()}
    return xr.DataArray(codes, coords, ("band", "y", "x")[-len(shape) :], attrs=attrs).chunk()


def from_memory(make: Callable[[str], Any], rounds: int) -> dict[str, float]:
    """Time a lazy result's plan on arrays in host memory, since Dask is not what is compared."""

    def in_memory(stage: Any) -> Any:
        stage = replace(stage, chunks={})
        return stage.with_array(stage.array.compute()) if is_lazy(stage.array) else stage

    plans = {name: Plan.of(rewritten([stage_of(make(name))], in_memory)) for name in BACKENDS}
    tasks = {name: (task_for(plan), plan.user_arrays()) for name, plan in plans.items()}
    return on_each_backend(lambda backend: computed(*tasks[backend]), rounds)


def mean_of_maps(pixels: int, rounds: int) -> None:
    shape = 120, 721 if pixels > 2**20 else 3, min(1440, pixels)
    print(f"the mean of a model on {shape} values in host memory")
    stack = raster("uint16", shape)
    seconds = from_memory(
        lambda backend: propagate.reduce(
            propagate.transmittance(stack, 5, backend=backend), "mean"
        ),
        rounds,
    )
    verdict("speed against all CPU cores", seconds["cpu"] / seconds["cuda"], at_least=2)


def whole_calls(side: int, rounds: int) -> None:
    kappa, path = (raster(dtype, (side, side)) for dtype in SCALES)
    moved = propagate.open(raster("uint8", (side, side), 3), like=kappa, resampling="bilinear")
    waves = " + ".join(f"sin(h / {k}) * cos(k * {k})" for k in range(2, 18))

    def chain(backend: str) -> Any:
        height = propagate.calc("0.5 * h + sqrt(h)", h=path, backend=backend)
        return propagate.transmittance(kappa, height, backend=backend)

    cases: dict[str, Callable[[str], Any]] = {
        "the gather": lambda backend: propagate.transmittance(kappa, moved, backend=backend),
        "a chain": chain,
        "much arithmetic": lambda backend: propagate.calc(waves, h=path, k=kappa, backend=backend),
    }
    for name, make in cases.items():
        print(f"{name} on {side:,}² in host memory")
        from_memory(make, rounds)


def pooling(count: int, rounds: int) -> None:
    print(f"radius_max of {count:,} points with 32 channels, a query to 8, and 30 neighbours each")
    random = np.random.default_rng(0)
    arrays = random.random((count, 2)), random.random((count // 8, 2))
    arrays += (random.random((count, 32), "f4"),)
    radius, resident = (30 / count / np.pi) ** 0.5, list(map(cupy.asarray, arrays))
    on_each_backend(
        lambda backend: propagate.radius_max(*arrays, radius, backend=backend),
        rounds,
        resident=lambda: propagate.radius_max(*resident, radius),
    )


def fitting(side: int, rounds: int) -> None:
    for make in (fits.arrhenius, fits.water_cloud):
        case = make(side)
        print(f"a fit of {case.title} on {side:,}² in host memory")
        on_each_backend(case.ours, rounds)


def file_to_file(side: int, rounds: int) -> None:
    print(f"a scene of {side:,}² from file to file, as whole processes")
    with tempfile.TemporaryDirectory() as folder:
        scene = write_scene(Path(folder), side)
        jobs = {name: peers.Job(scene, scene / f"{name}.tif") for name in BACKENDS}
        commands = {
            backend: peers.propagate(job, "--backend", backend, "--overwrite")[0]
            for backend, job in jobs.items()
        }
        on_each_backend(lambda backend: process_cost(commands[backend]), rounds)
        files.require_same_pixels(jobs["cuda"].output, jobs["cpu"].output)


def tuning(pixels: int, rounds: int) -> None:
    print("propagate tune --backend cuda, into a cache of its own")
    LIMITS.set(LIMITS.get()._replace(rated_pixels=min(pixels, LIMITS.get().rated_pixels)))
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        findings = tune.tune_models("cuda", progress=False)
        for finding in findings:
            print(f"  {finding.name}:", *tune.describe_finding(finding))
        if any(finding.is_wrong for finding in findings):
            raise RuntimeError("a kernel is wrong")
        whole_calls(min(4096, math.isqrt(pixels)), rounds)


CASES: dict[str, Callable[[int, int], None]] = {
    "host": lambda pixels, rounds: host_to_host(min(2**28, pixels), rounds),
    "device": on_the_device,
    "mean": mean_of_maps,
    "calls": lambda pixels, rounds: whole_calls(min(4096, math.isqrt(pixels)), rounds),
    "scene": lambda pixels, rounds: file_to_file(
        min(files.SIDE, math.isqrt(pixels)), min(3, rounds)
    ),
    "radius_max": lambda pixels, rounds: pooling(min(2**22, pixels // 4), min(3, rounds)),
    "fits": lambda pixels, rounds: fitting(min(1024, math.isqrt(pixels // 48)), min(3, rounds)),
    "tune": tuning,
}
"""Each gets the most pixels that it may use, and the number of rounds."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--pixels", type=int, default=0, help="by default, as many as fit well")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    availability.require()
    gpu = availability.gpus()[0]
    print(f"{gpu.name}, CuPy {availability.versions()}; {hardware()}; medians of {options.rounds}")
    for case in options.cases:
        CASES[case](options.pixels or min(2**31, gpu.memory // 40), options.rounds)
    exit_if_any_missed()


if __name__ == "__main__":
    main()
