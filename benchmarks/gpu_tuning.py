"""The gather, a chain, `reduce` and `radius_max` on a GPU, tuned and untuned. Part of `gpu`."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import xarray as xr

import propagate
from benchmarks.measuring import alternate
from propagate.api.results import stage_of
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.engine.stage import rewritten
from propagate.engine.stored import Stored
from propagate.engine.tuning import Tuner
from propagate.executors.threads import Execution
from propagate.numerics.arrays import is_lazy
from propagate.workflows import tune

SCALES = {"uint16": 1e-5, "uint8": 0.2}


def labelled(codes: Any) -> xr.DataArray:
    attrs = {"scale_factor": SCALES[codes.dtype.name], "_FillValue": np.iinfo(codes.dtype).max}
    return xr.DataArray(codes, attrs=attrs)


def whole_calls(side: int, rounds: int) -> None:
    """Whole calls, from host memory and back, with the CPU beside them."""
    random = np.random.default_rng(0)

    def raster(dtype: str, bands: int = 1, shift: float = 0) -> xr.DataArray:
        codes = random.integers(0, 250, (bands, side, side), dtype)
        place = {"y": 5e6 - 10 * np.arange(side) + shift, "x": 5e5 + 10 * np.arange(side) + shift}
        stored = labelled(codes).rename(dim_0="band", dim_1="y", dim_2="x").assign_coords(place)
        return stored.assign_attrs(crs="EPSG:32633").squeeze().chunk()

    kappa, path, stack = raster("uint16"), raster("uint8"), raster("uint8", bands=12)
    moved = propagate.open(raster("uint8", shift=3), like=kappa, resampling="bilinear")

    def chain(backend: str) -> Any:
        height = propagate.calc("0.5 * h + sqrt(h)", h=path, backend=backend)
        return propagate.transmittance(kappa, height, backend=backend)

    lazy_cases: dict[str, Callable[[str], Any]] = {
        "one model": lambda backend: propagate.transmittance(kappa, path, backend=backend),
        "the gather": lambda backend: propagate.transmittance(kappa, moved, backend=backend),
        "a chain": chain,
        "reduce": lambda backend: propagate.reduce(
            propagate.transmittance(kappa, stack, backend=backend), "mean"
        ),
    }
    for name, make in lazy_cases.items():
        plans = {backend: Plan.of([stage_of(make(backend))]) for backend in ("cuda", "cpu")}
        plans = {backend: in_memory(plan) for backend, plan in plans.items()}
        three_ways(
            name,
            lambda tuner, name=name, plans=plans: tuner.of_plan(name, plans["cuda"]),
            lambda backend, plans=plans: run(plans[backend], "off", Execution()),
            rounds,
        )


def pooling(point_count: int, rounds: int) -> None:
    """32 channels, a query for every 8 points, and 30 neighbours for each."""
    random = np.random.default_rng(0)
    cloud = [random.random((count, 2)) for count in (point_count, point_count // 8)]
    features = random.random((point_count, 32), "f4")
    radius = (30 / point_count / np.pi) ** 0.5
    three_ways(
        "radius_max",
        lambda tuner: tune.tune_radius_max(tuner, 2, len(features), len(cloud[1])),
        lambda backend: propagate.radius_max(*cloud, features, radius, backend=backend),
        rounds,
    )


def in_memory(plan: Plan) -> Plan:
    """Its operands were lazy only so that it would be, and Dask is not what is timed."""

    def computed(stage: Any) -> Any:
        if not (isinstance(stage, Stored) and is_lazy(stage.array)):
            return stage
        return replace(stage, field=replace(stage.field, array=stage.array.compute()))

    return replace(plan, results=rewritten(plan.results, computed))


def three_ways(
    name: str, sweep: Callable[[Tuner], Any], work: Callable[[str], Any], rounds: int
) -> None:
    print(name)
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as cache:

        def with_cache(folder: str, call: Callable[[], Any]) -> Any:
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
                return call()

        for finding in with_cache(cache, lambda: sweep(Tuner())):
            print("  the kernel alone, on", *tune.describe_finding(finding))
            if finding.is_wrong:
                raise RuntimeError(f"the kernel of {name} is wrong")
        seconds = alternate(
            {
                "untuned": lambda: with_cache(empty, lambda: work("cuda")),
                "tuned": lambda: with_cache(cache, lambda: work("cuda")),
                "cpu": lambda: with_cache(empty, lambda: work("cpu")),
            },
            rounds,
        )
    for way, time in seconds.items():
        print(
            f"  {way:<16} {time * 1e3:9.3f} ms, {seconds['cpu'] / time:6.2f} times the CPU's speed"
        )
