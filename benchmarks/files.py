"""Whole commands against GDAL's calculators: python -m benchmarks.files [CASE ...]"""

import argparse
import compileall
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio

from benchmarks import peers
from benchmarks.measuring import exit_if_any_missed, hardware, process_cost, verdict
from benchmarks.scenes import write_scene

SIDE = 10_980
CASES: dict[str, dict[str, Any]] = {
    "scene": {"side": SIDE},
    "large": {"side": round(SIDE * 10**0.5)},
    "stack": {"side": 1098, "bands": 100},
    "striped": {"side": SIDE, "tiled": False, "blockysize": 1},
    "lzw": {"side": SIDE, "compress": "lzw"},
    "zstd": {"side": SIDE, "compress": "zstd"},
    "cog": {"side": SIDE},
    "large-cog": {"side": round(SIDE * 10**0.5)},
}
OURS, FULL, OFF = "propagate", "propagate --verify full", "propagate --verify off"


class Result(NamedTuple):
    seconds: float
    memory: float
    size: float


def require_same_pixels(ours: Path, theirs: Path) -> None:
    with rasterio.open(ours) as first, rasterio.open(theirs) as second:
        for top in (0, first.height // 2, first.height - 64):
            window = (top, top + 64), (0, first.width)
            a, b = (f.read(window=window, masked=True).filled(np.nan) for f in (first, second))
            np.testing.assert_allclose(a, b, rtol=1e-5, err_msg=f"{theirs} differs")


def measure(case: str, folder: Path, rounds: int, chosen: list[str]) -> dict[str, Result]:
    inputs = {"cog": "scene", "large-cog": "large"}.get(case, case)
    scene = write_scene(folder / inputs, **CASES[case])
    job = peers.Job(scene, folder / "out.tif", CASES[case].get("bands", 1), "cog" in case)
    contenders = {OURS: peers.propagate(job)}
    if case == "scene":
        contenders |= {name: peers.propagate(job, *name.split()[1:]) for name in (FULL, OFF)}
    for peer in chosen if case != "large-cog" else ():  # that one is there for its memory
        if steps := peers.steps(peer, job):
            contenders[peer] = steps
        else:
            print(f"  {peer}: missing")

    runs: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, steps in contenders.items():
            costs = [process_cost(step, peers.environment(name, job)) for step in steps]
            seconds, memory = sum(c.seconds for c in costs), max(c.megabytes for c in costs)
            runs[name].append(Result(seconds, memory, job.output.stat().st_size / 1e6))
            if name == OURS:
                job.output.replace(folder / "ours.tif")
            elif len(runs[name]) == 1:
                require_same_pixels(folder / "ours.tif", job.output)
            for leftover in folder.glob("out.tif*"):
                leftover.unlink()
        if case != "scene":  # a peer that is far behind cannot be the fastest, so it runs once
            times = {name: found[0].seconds for name, found in runs.items() if name != OURS}
            behind = [name for name, time in times.items() if time > 1.25 * min(times.values())]
            contenders = {name: steps for name, steps in contenders.items() if name not in behind}
    return {
        name: Result(*map(statistics.median, zip(*found, strict=True)))
        for name, found in runs.items()
    }


def judge(case: str, results: dict[str, Result]) -> None:
    for name, (seconds, memory, size) in results.items():
        print(f"  {name:<24} {seconds:6.2f} s {memory:7.0f} MB of memory {size:7.0f} MB written")
    ours, others = results[OURS], [found for name, found in results.items() if name in peers.PEERS]
    if others:
        best = min(others)
        verdict(
            "speed against the fastest peer",
            best.seconds / ours.seconds,
            at_least={"scene": 3.5, "large": 3.5}.get(case, 1),
        )
        verdict("size against that peer's", ours.size / best.size, at_most=1.03)
    striped_rows = 512 * SIDE * 3 * 2 / 1e6 if case == "striped" else 0
    most = 200 if case in ("scene", "large") else round(350 + striped_rows)
    verdict("peak memory in MB", ours.memory, at_most=most)
    if case == "scene":
        verdict(
            "share of sampled verification", 1 - results[OFF].seconds / ours.seconds, at_most=0.1
        )
        if calc := results.get("gdal_calc.py"):
            verdict(
                "--verify full against gdal_calc.py",
                results[FULL].seconds / calc.seconds,
                at_most=1,
            )


def chart(results: dict[str, Result], path: str) -> None:
    from matplotlib.figure import Figure

    names = sorted(
        (name for name in results if name != OFF), key=lambda name: -results[name].seconds
    )
    figure = Figure(figsize=(7, 2.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    colours = ["0.7" if name in peers.PEERS else "#21708e" for name in names]
    axes.bar_label(
        axes.barh(names, [results[n].seconds for n in names], color=colours), fmt=" %.1f s"
    )
    axes.set_title(
        f"One {SIDE:,} × {SIDE:,} scene, file to file\n{hardware()}", fontsize=10, loc="left"
    )
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xticks([])
    axes.margins(x=0.1)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", default=peers.PEERS, choices=peers.PEERS)
    parser.add_argument("--folder", type=Path, help="keep the inputs here between runs")
    parser.add_argument("--chart", metavar="FILE.png", help="draw the case `scene`")
    options = parser.parse_args()
    print(f"{hardware()}; medians of {options.rounds}")
    for package in ("propagate", "kernels", "pipelines", "cli"):  # as an installed wheel has them
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    for words in (["--help"], ["correct", "--help"]):
        times = [process_cost([peers.find("propagate") or "", *words]).seconds for _ in range(21)]
        verdict(f"propagate {' '.join(words)} in seconds", statistics.median(times), at_most=0.15)
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            print(case, flush=True)
            results = measure(case, options.folder or Path(scratch), options.rounds, options.peers)
            judge(case, results)
            if options.chart and case == "scene":
                chart(results, options.chart)


if __name__ == "__main__":
    main()
    exit_if_any_missed()
