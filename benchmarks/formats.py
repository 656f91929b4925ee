"""NetCDF, Zarr and COG, and statistics of maps: python -m benchmarks.formats [CASE ...]"""

import shutil
import statistics
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from benchmarks import peers
from benchmarks.files import CASES, SIDE
from benchmarks.measuring import Cost, process_cost, run_cases, verdict
from benchmarks.scenes import write_maps, write_scene
from propagate.executors.threads import usable_cores
from propagate.formats.identity import files_under

OURS, LOOP, MAPS = "propagate", "a loop of netCDF4", 120
FORMATS = {
    "GeoTIFF": ["out.tif"],
    "COG": ["cog.tif", "-f", "COG"],
    "NetCDF": ["out.nc"],
    "Zarr": ["out.zarr"],
}
WORKS = {
    "rate": ([], []),
    "mean": (["--reduce", "mean"], ["-timmean"]),
    "area": (["--reduce", "mean", "--over", "space"], ["-fldmean"]),
    "median": (["--reduce", "median"], None),
}
"""Our options, and CDO's steps. Its percentiles along time are inexact, from histograms."""

Contender = tuple[list[str], Path]
"""A command, and what it writes."""


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Cost]:
    """Medians. Each contender's last output is kept."""
    runs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (command, output) in contenders.items():
            remove(output)
            runs[name].append(process_cost(command))
    medians = {k: Cost(*map(statistics.median, zip(*one, strict=True))) for k, one in runs.items()}
    for name, (seconds, memory) in medians.items():
        size = megabytes(contenders[name][1])
        print(f"  {name:<32} {seconds:6.2f} s {memory:6.0f} MB of memory {size:6.0f} MB written")
    return medians


def remove(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    output.unlink(missing_ok=True)


def megabytes(output: Path) -> float:
    return sum(Path(path).stat().st_size for path in files_under(str(output))) / 1e6


def ours(model: list[object], output: Path, *options: str) -> Contender:
    words = *model, "--backend", "cpu", "-o", output, *options
    return [peers.find(OURS) or OURS, *map(str, words)], output


def our_rate(folder: Path, count: int, work: str) -> Contender:
    source = write_maps(folder / f"maps{count}.nc", count)
    model = "boltzmann --energy 0.65eV --reference-temperature 15degC --temperature"
    return ours([*model.split(), source], folder / f"ours{count}.nc", *WORKS[work][0])


def best_xarray(folder: Path, work: str) -> tuple[str, Contender]:
    """Each choice of chunks and threads is tried once."""
    script, output = Path(__file__).with_name("xarray_peer.py"), folder / "theirs.nc"
    start = [sys.executable, str(script), str(folder / f"maps{MAPS}.nc"), str(output), work]
    choices = [(1, 1), *((maps, usable_cores()) for maps in (1, 4, 12))]
    trials = {
        f"xarray, {maps} maps, {threads} threads": ([*start, str(maps), str(threads)], output)
        for maps, threads in choices
    }
    costs = take_turns(trials, rounds=1)
    best = min(costs, key=costs.__getitem__)
    print("  and with the best of those:")
    return best, trials[best]


def other_peers(folder: Path, work: str) -> dict[str, Contender]:
    """CDO is looked for on the PATH. To get it: micromamba create -p DIR -c conda-forge cdo"""
    source, others = str(folder / f"maps{MAPS}.nc"), {}
    if work == "mean":
        script, output = Path(__file__).with_name("netcdf_peer.py"), folder / "loop.nc"
        others[LOOP] = [sys.executable, str(script), source, str(output)], output
    if (steps := WORKS[work][1]) is None:
        return others
    if cdo := peers.find("cdo"):
        rate = "-expr,rate=exp(-0.65/8.617333262e-5*(1/t2m-1/288.15))"
        options = f"-s -P {usable_cores()} -b F32 -f nc4 -z zip_1 --shuffle".split()
        others["CDO"] = (
            [cdo, *options, *steps, rate, source, str(folder / "cdo.nc")],
            folder / "cdo.nc",
        )
    else:
        print("  CDO: missing")
    return others


def against_peers(work: str, target: float, folder: Path, rounds: int) -> None:
    mine = our_rate(folder, MAPS, work)
    peer, theirs = best_xarray(folder, work)
    contenders = {OURS: mine, peer: theirs, **other_peers(folder, work)}
    costs = take_turns(contenders, rounds)
    for name, (_, output) in list(contenders.items())[1:]:
        with xr.open_dataset(mine[1]) as a, xr.open_dataset(output) as b:
            np.testing.assert_allclose(a.rate[::17], b.rate.squeeze()[::17], rtol=2e-5)
        least = {peer: target, LOOP: 1.3}.get(name, target if work == "area" else 1)
        verdict(f"speed against {name}", costs[name].seconds / costs[OURS].seconds, at_least=least)
    if work == "rate":
        verdict("size against xarray's", megabytes(mine[1]) / megabytes(theirs[1]), at_most=1.05)
    verdict(
        "peak memory in MB", costs[OURS].megabytes, at_most=200 if work in ("rate", "mean") else 350
    )


def many_maps(folder: Path, rounds: int) -> None:
    for work in WORKS:
        contenders = {f"{work} of {n:,}": our_rate(folder, n, work) for n in (MAPS, 10 * MAPS)}
        few, many = take_turns(contenders, rounds).values()
        verdict("time at ten times the maps", many.seconds / few.seconds, at_most=10)
        verdict("peak memory in MB", many.megabytes, at_most=350)
        for _, output in contenders.values():
            remove(output)


def in_each_format(scene: Path, folder: Path, rounds: int) -> dict[str, Cost]:
    model = ["transmittance", "--kappa", scene / "kappa.tif", "--path", scene / "height.tif"]
    contenders = {
        name: ours(model, folder / output, *options) for name, (output, *options) in FORMATS.items()
    }
    costs = take_turns(contenders, rounds)
    for _, output in contenders.values():
        remove(output)
    verdict("peak memory in MB", max(cost.megabytes for cost in costs.values()), at_most=350)
    return costs


def scene(folder: Path, rounds: int) -> None:
    costs = in_each_format(write_scene(folder / "scene", SIDE), folder, rounds)
    for name, target in (("COG", 1.7), ("NetCDF", 1.6), ("Zarr", 1.6)):
        ratio = costs[name].seconds / costs["GeoTIFF"].seconds
        verdict(f"{name} against GeoTIFF", ratio, at_most=target)


def large(folder: Path, rounds: int) -> None:
    in_each_format(write_scene(folder / "large", **CASES["large"]), folder, rounds)


def bands(folder: Path, rounds: int) -> None:
    kappa = write_scene(folder / "bands", 32, 1500, blockxsize=32, blockysize=32) / "kappa.tif"
    cog = ours(["transmittance", "--kappa", kappa, "--path", 20], folder / "cog.tif", "-f", "COG")
    verdict("peak memory in MB", take_turns({"COG": cog}, rounds)["COG"].megabytes, at_most=350)


def main() -> None:
    cases = {
        "rate": partial(against_peers, "rate", 6),
        "mean": partial(against_peers, "mean", 3.5),
        "area": partial(against_peers, "area", 3),
        "median": partial(against_peers, "median", 2),
        "scene": scene,
        "bands": bands,
        "many-maps": many_maps,
        "large": large,
    }
    run_cases(cases, __doc__)


if __name__ == "__main__":
    main()
