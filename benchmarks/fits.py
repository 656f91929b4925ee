"""A fit at every pixel, against xarray's curvefit and NumPy: python -m benchmarks.fits"""

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr

import propagate
from benchmarks.measuring import alternate, process_cost, run_cases, verdict

SIDE, K_EV = 512, 8.617333262145179e-5
DIMS = ("time", "y", "x")
_FOR_CURVEFIT, _AT_ONCE = 300, 2048
"""The pixels that curvefit is timed on, and those that NumPy takes at a time, to stay in cache."""


class Case(NamedTuple):
    title: str
    data: list[Any]
    observed: Any
    starts: Mapping[str, float]
    lowest: float
    with_slopes: Callable[..., tuple[Any, list[Any]]]
    """The model in NumPy, from what does not depend on the coefficients, and its derivatives."""
    prepared: Callable[..., list[Any]]
    model: Callable[[str], Any]

    def ours(self, backend: str = "cpu") -> Any:
        free = dict.fromkeys(self.starts, (self.lowest, None))
        observed = xr.DataArray(self.observed, dims=DIMS)
        with warnings.catch_warnings(action="ignore"):
            return propagate.fit(self.model(backend), observed, free).compute()


def arrhenius(side: int, seed: int = 0) -> Case:
    random = np.random.default_rng(seed)
    kelvins = random.uniform(270, 305, (48, side, side)).astype("f4")
    energy, prefactor = random.uniform((0.4, 1), (1, 5), (side, side, 2)).astype("f4").T

    def prepared(t: Any) -> list[Any]:
        return [(1 / 288.15 - 1 / t) / K_EV]

    def with_slopes(x: Any, energy: Any, prefactor: Any) -> tuple[Any, list[Any]]:
        factor = np.exp(energy * x)
        return (value := prefactor * factor), [value * x, factor]

    def model(backend: str) -> Any:
        t = xr.DataArray(kelvins, dims=DIMS, attrs={"units": "K"})
        options = {"reference_temperature": "15 degC", "prefactor": 1, "backend": backend}
        return propagate.boltzmann("0.65 eV", temperature=t, **options)

    flux = with_slopes(*prepared(kelvins), energy, prefactor)[0]
    flux += 0.1 * prefactor * random.standard_normal(flux.shape, "f4")
    starts = {"energy": 0.65, "prefactor": 1}
    return Case("Arrhenius, 2 × 48", [kelvins], flux, starts, -np.inf, with_slopes, prepared, model)


def water_cloud(side: int) -> Case:
    random = np.random.default_rng(0)
    lai, angle = (
        random.uniform(*ends, (30, side, side)).astype("f4") for ends in ((0, 5), (30, 45))
    )
    truth = random.uniform((0.01, 0.1, 0.1), (0.03, 0.3, 0.2), (side, side, 3)).astype("f4").T

    def prepared(lai: Any, angle: Any) -> list[Any]:
        return [-2 * lai / np.cos(np.radians(angle)), lai]

    def with_slopes(
        way: Any, canopy: Any, a: Any, kappa: Any, signal: Any
    ) -> tuple[Any, list[Any]]:
        t = np.exp(kappa * way)
        own = canopy * (1 - t)
        return a * own + t * signal, [own, (signal - a * canopy) * t * way, t]

    def model(backend: str) -> Any:
        path = xr.DataArray(lai, dims=DIMS)
        return propagate.attenuate(
            0.1,
            kappa=0.3,
            path=path,
            background=propagate.calc("a * lai", a=0.05, lai=path),
            angle=xr.DataArray(angle, dims=DIMS, attrs={"units": "deg"}),
            backend=backend,
        )

    radar = with_slopes(*prepared(lai, angle), *truth)[0]
    radar *= 1 + 0.05 * random.standard_normal(radar.shape, "f4")
    starts = {"a": 0.05, "kappa": 0.3, "signal": 0.1}
    return Case(
        "the Water Cloud Model, 3 × 30",
        [lai, angle],
        radar,
        starts,
        0,
        with_slopes,
        prepared,
        model,
    )


def by_numpy(case: Case) -> Any:
    """Levenberg-Marquardt with written-out derivatives, which drops the pixels that have ended."""
    arrays = [x.reshape(len(x), -1) for x in (case.observed, *case.data)]
    found = np.tile(np.array([*case.starts.values()], float)[:, None], arrays[0].shape[1])

    def equations(at: Any, y: Any, *data: Any) -> list[Any]:
        value, slopes = case.with_slopes(*data, *at)
        residual, jacobian = y - value, np.array(slopes)
        gradient = np.einsum("jnp,np->pj", jacobian, residual)
        return [(residual**2).sum(0), gradient, np.einsum("jnp,knp->pjk", jacobian, jacobian)]

    for start in range(0, found.shape[1], _AT_ONCE):
        left = np.arange(start, min(start + _AT_ONCE, found.shape[1]))
        y, *data = (x[:, left].astype(float) for x in arrays)
        series, damping = [y, *case.prepared(*data)], np.full(len(left), 1e-3)
        sums = equations(found[:, left], *series)
        for _ in range(200):
            cost, gradient, curvature = sums
            damped = curvature * (1 + damping[:, None, None] * np.eye(len(found)))
            step = np.linalg.solve(damped, gradient[..., None])[..., 0]
            trial = found[:, left] + step.T
            trial = np.maximum(trial, 0.1 * found[:, left]) if case.lowest == 0 else trial
            at_trial = equations(trial, *series)
            is_better = at_trial[0] <= cost
            goes_on = (step * gradient).sum(1) > 1e-4 * cost / len(y)
            found[:, left[is_better]] = trial[:, is_better]
            for old, new in zip(sums, at_trial, strict=True):
                old[is_better] = new[is_better]
            damping = (damping * np.where(is_better, 0.2, 5))[goes_on]
            if not goes_on.all():
                left, sums = left[goes_on], [x[goes_on] for x in sums]
                series = [x[:, goes_on] for x in series]
            if not len(left):
                break
    return found


def seconds_of_curvefit(case: Case) -> float:
    """For a pixel."""
    observed, *data = (
        xr.DataArray(x[:, 0, :_FOR_CURVEFIT].astype(float), dims=("time", "x"))
        for x in (case.observed, *case.data)
    )

    def model(given: Any, *at: float) -> Any:
        return case.with_slopes(*np.atleast_2d(given), *at)[0]

    options = {"p0": case.starts, "param_names": list(case.starts), "errors": "ignore"}
    bounds = dict.fromkeys(case.starts, (case.lowest, np.inf))
    started = time.perf_counter()
    observed.curvefit(case.prepared(*data), model, "time", bounds=bounds, **options)
    return (time.perf_counter() - started) / _FOR_CURVEFIT


def in_memory(
    make: Callable[[int], Case], targets: tuple[int, int], folder: Path, rounds: int
) -> None:
    case = make(SIDE)
    print(f"{case.title}, on {SIDE}² pixels in memory")
    fitted, theirs = case.ours(), by_numpy(case)
    for name, values in zip(case.starts, theirs, strict=True):
        distance = abs(fitted[name] - values.reshape(SIDE, SIDE)) / fitted[f"{name}_se"]
        assert (distance < 0.05).mean() > 0.99, f"the two disagree on {name}"
    seconds = alternate({"propagate": case.ours, "NumPy": partial(by_numpy, case)}, rounds)
    seconds["curvefit"] = SIDE**2 * min(seconds_of_curvefit(case) for _ in range(3))
    for name, taken in seconds.items():
        print(f"  {name:<10} {SIDE**2 / taken:9,.0f} pixels a second")
    for peer, target in zip(("curvefit", "NumPy"), targets, strict=True):
        verdict(f"speed against {peer}", seconds[peer] / seconds["propagate"], at_least=target)


def write_series(path: Path, tiles: int) -> None:
    """The same 512² pixels so many times, side by side, with a chunk for each date of each."""
    case = arrhenius(SIDE)
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(DIMS, (48, SIDE, SIDE * tiles), strict=True):
            file.createDimension(dim, size)
        for name, values in (("t", case.data[0]), ("flux", case.observed)):
            variable = file.createVariable(
                name, "f4", DIMS, "zlib", complevel=1, chunksizes=(1, SIDE, SIDE)
            )
            for start in range(0, SIDE * tiles, SIDE):
                variable[..., start : start + SIDE] = values


def from_files(folder: Path, rounds: int) -> None:
    for tiles in (1, 10):
        if not (path := folder / f"respiration{tiles}.nc").exists():
            write_series(path, tiles)
        command = [sys.executable, "-m", "propagate_cli", "fit", "boltzmann", "--overwrite"]
        command += ["--energy", "0.65eV", "--reference-temperature", "15degC", "--prefactor", "1"]
        command += ["--temperature", f"{path},var=t,units=K", "--observed", f"{path},var=flux"]
        command += ["--free", "energy", "--free", "prefactor", "-o", str(folder / "fit.nc")]
        cost = sorted(process_cost(command) for _ in range(rounds))[rounds // 2]
        print(f"Arrhenius on {tiles} × {SIDE}² pixels from NetCDF, verified: {cost.seconds:.2f} s")
        verdict("peak memory in MB", cost.megabytes, at_most=350)


if __name__ == "__main__":
    cases = {
        "arrhenius": partial(in_memory, arrhenius, (300, 5)),
        "water-cloud": partial(in_memory, water_cloud, (1000, 10)),
        "files": from_files,
    }
    run_cases(cases, __doc__)
