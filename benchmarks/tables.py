"""Means by field, and values at points: python -m benchmarks.tables"""

import sys
from functools import partial
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely

from benchmarks.formats import OURS, Contender, ours, take_turns
from benchmarks.measuring import run_cases, verdict
from benchmarks.scenes import write_scene

SIDE, DATES, COUNT = 4096, 12, 10_000


def write_dates(folder: Path, count: int) -> Path:
    """Twelve scenes of their own. Further dates are links to those."""
    stack = folder / f"dates{count}"
    stack.mkdir(exist_ok=True)
    for number in range(count):
        scene = write_scene(folder / f"date{number % DATES}", SIDE, seed=number % DATES)
        link = stack / f"{np.datetime64('2021-01-01') + 6 * number}.tif"
        if not link.exists():
            link.hardlink_to(scene / "kappa.tif")
    return stack


def write_table(stack: Path, kind: str, count: int) -> Path:
    """Fields that fill most of the scene, each with eight corners, or points anywhere on it."""
    path = stack.with_name(f"{kind}{count}.{'gpkg' if kind == 'zones' else 'csv'}")
    if path.exists():
        return path
    with rasterio.open(next(stack.iterdir())) as dataset:
        (west, south, east, _), crs = dataset.bounds, dataset.crs
    random, across = np.random.default_rng(0), round(count**0.5)
    if kind == "at":
        x, y = random.uniform(0, east - west, (2, count))
        pd.DataFrame({"id": range(count), "x": west + x, "y": south + y}).to_csv(path, index=False)
        return path
    size, angles = (east - west) / across, np.arange(8) * np.pi / 4
    centres = (np.indices((across, across)).reshape(2, -1, 1).T + 0.5).transpose(1, 0, 2) * size
    reach = random.uniform(0.45, 0.5, (across**2, 8, 1)) * size
    corners = (
        np.c_[np.cos(angles), np.sin(angles)]
        / np.cos((angles + np.pi / 4) % (np.pi / 2) - np.pi / 4)[:, None]
    )
    polygons = shapely.polygons((west, south) + centres + reach * corners)
    gpd.GeoDataFrame({"id": range(across**2)}, geometry=polygons, crs=crs).to_file(path)
    return path


def our_table(stack: Path, kind: str, table: Path) -> Contender:
    with rasterio.open(next(stack.iterdir())) as dataset:
        keys = ",id=id" if kind == "zones" else f",crs={dataset.crs}"
    model = ["transmittance", "--kappa", stack / "{date:%Y-%m-%d}.tif", "--path", 20]
    options = [f"--{kind}", f"{table}{keys}", *["--reduce", "mean"] * (kind == "zones")]
    return ours(
        model, stack.with_name(f"ours_{stack.name}_{table.stem}.csv"), *options, "--overwrite"
    )


def against_peer(kind: str, peer: str, target: float, folder: Path, rounds: int) -> None:
    stack, output = write_dates(folder, DATES), folder / "theirs.csv"
    table, script = write_table(stack, kind, COUNT), Path(__file__).with_name("table_peer.py")
    mine = our_table(stack, kind, table)
    theirs = [sys.executable, *map(str, (script, kind, stack, table, output))], output
    costs = take_turns({OURS: mine, peer: theirs}, rounds)
    found, expected = (pd.read_csv(path).iloc[:, -1] for path in (mine[1], output))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    verdict(f"speed against {peer}", costs[peer].seconds / costs[OURS].seconds, at_least=target)
    verdict("peak memory in MB", costs[OURS].megabytes, at_most=350)


def ten_times(folder: Path, rounds: int) -> None:
    for kind in ("zones", "at"):
        contenders = {}
        for count, dates in ((COUNT, DATES), (10 * COUNT, DATES), (COUNT, 10 * DATES)):
            stack = write_dates(folder, dates)
            table = write_table(stack, kind, count)
            contenders[f"--{kind} {count:,}, {dates} dates"] = our_table(stack, kind, table)
        usual, *larger = take_turns(contenders, rounds).values()
        for what, cost in zip(("rows", "dates"), larger, strict=True):
            verdict(f"time at ten times the {what}", cost.seconds / usual.seconds, at_most=10)


if __name__ == "__main__":
    cases = {
        "zones": partial(against_peer, "zones", "NumPy + exactextract", 4),
        "points": partial(against_peer, "at", "rasterio.sample", 5),
        "ten-times": ten_times,
    }
    run_cases(cases, __doc__)
