"""What Python costs beside the kernels and codecs: python -m benchmarks.overhead [CASE ...]"""

import cProfile
import itertools
import pstats
import re
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import dask
import numpy as np
import xarray as xr

import propagate
from benchmarks import peers
from benchmarks.files import SIDE
from benchmarks.measuring import alternate, process_cost, run_cases, verdict
from benchmarks.regridding import ours, write_heights_in_degrees
from benchmarks.scenes import write_scene
from propagate.executors.threads import usable_cores

RANDOM = np.random.default_rng(0)


def python_calls(work: Callable[[], object]) -> int:
    """Of functions that are written in Python, once all is compiled. A generator's turns count."""
    work()
    profile = cProfile.Profile()
    profile.runcall(work)
    rows = pstats.Stats(profile).stats
    return sum(count for (file, _, _), (_, count, *_) in rows.items() if file != "~")


def calls(folder: Path, rounds: int) -> None:
    def of_scene(side: int, is_regridded: bool) -> int:
        scene = write_scene(folder / f"scene_{side}", side)
        kappa, path = scene / "kappa.tif", scene / "height.tif"
        if is_regridded:
            path = propagate.open(
                write_heights_in_degrees(scene), like=kappa, resampling="bilinear"
            )
        result = propagate.transmittance(kappa, path, backend="cpu")
        with dask.config.set(scheduler="synchronous"):  # the profile sees only this thread
            return python_calls(
                lambda: propagate.save(result, folder / "overhead.tif", overwrite=True)
            )

    for name, is_regridded, most in (("", False, 300), (", with bilinear", True, 600)):
        further = of_scene(8192, is_regridded) - of_scene(4096, is_regridded)
        verdict(f"calls for each further million pixels{name}", further / 50.33, at_most=most)


def serial_share(folder: Path, rounds: int) -> None:
    """One thread runs the scene under py-spy: once for all its samples, once for the GIL's."""
    job = peers.Job(write_scene(folder / "scene", SIDE), folder / "overhead.tif")
    (command,) = ours(*job.inputs, job.output, "-j", 1, "--overwrite")

    def samples(*options: str) -> list[int]:
        """Within the chunks' tasks, and while the calling thread collects and writes them."""
        spy = [peers.find("py-spy"), "record", "--nonblocking", "-r", "500", "-f", "raw", *options]
        # Its exit status says only whether it saw its child end.
        subprocess.run([*spy, "-o", folder / "stacks.txt", "--", *command], capture_output=True)
        text = (folder / "stacks.txt").read_text(errors="replace")  # a sample may be torn
        stacks = re.findall(r"^(.*) (\d+)$", text, re.MULTILINE)
        frames = "unless_interrupted (propagate/executors/", "collect (propagate/engine/run.py"
        return [sum(int(count) for stack, count in stacks if frame in stack) for frame in frames]

    shares = []
    for _ in range(rounds):
        (tasks, writing), with_gil = samples(), sum(samples("--gil"))
        shares.append([100 * part / (tasks + writing) for part in (with_gil, writing)])
    gil, writing = map(statistics.median, zip(*shares, strict=True))
    print(f"  the calling thread writes the tiles beside the tasks: {writing:.1f}% of the CPU time")
    verdict("per cent of the chunks' CPU time that holds the GIL", gil, at_most=5)


def small_calls(folder: Path, rounds: int) -> None:
    axes = {"y": np.arange(8.0), "x": np.arange(8.0)}
    for name, coords in (("no coordinates", {}), ("coordinates", axes)):
        k, h = (xr.DataArray(one, coords, ("y", "x")) for one in RANDOM.random((2, 8, 8), "f4"))
        numbers = itertools.count(0.5, 1e-6)
        contenders = {
            "ours": lambda k=k, h=h: propagate.transmittance(k, h, backend="cpu"),
            "xarray": lambda k=k, h=h: np.exp(-2 * k * h),
            "ours, varied": lambda h=h, n=numbers: propagate.transmittance(
                next(n), h, backend="cpu"
            ),
        }
        np.testing.assert_allclose(contenders["ours"](), contenders["xarray"](), 1e-5)
        usual, peer, varied = alternate(contenders, 100 * rounds).values()
        print(
            f"  8 × 8 with {name}: {usual * 1e3:.2f} ms and {python_calls(contenders['ours'])} "
            f"calls; {varied * 1e3:.2f} ms with a new number each time; xarray {peer * 1e3:.2f} ms"
        )
        verdict("time against xarray", usual / peer, at_most=2)


def mean_along_longitude(folder: Path, rounds: int) -> None:
    maps = xr.DataArray(RANDOM.random((30, 721, 1440), "f4"), dims=("time", "lat", "lon"))
    contenders = {
        "ours": lambda: propagate.reduce(maps, "mean", over="lon"),
        "xarray": lambda: maps.mean("lon"),
    }
    np.testing.assert_allclose(contenders["ours"](), contenders["xarray"](), 1e-5)
    own, peer = alternate(contenders, 3 * rounds).values()
    print(f"  {maps.size:,} values: {own * 1e3:.0f} ms; xarray {peer * 1e3:.0f} ms")
    verdict("time against xarray", own / peer, at_most=1)


def threads(folder: Path, rounds: int) -> None:
    job = peers.Job(write_scene(folder / "scene", SIDE), folder / "overhead.tif")
    for count in (count for count in (1, 2, 4, 8, 16) if count <= usable_cores()):
        (command,) = ours(*job.inputs, job.output, "-j", count, "--overwrite")
        seconds = statistics.median(process_cost(command).seconds for _ in range(rounds))
        print(f"  the scene with -j {count}: {seconds:.2f} s")


if __name__ == "__main__":
    cases = calls, serial_share, small_calls, mean_along_longitude, threads
    run_cases({case.__name__: case for case in cases}, __doc__)
