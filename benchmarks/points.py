"""The radius max-pool against SciPy, and lidar against PDAL: python -m benchmarks.points"""

import json
import math
import statistics
import time
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import pyproj
import rasterio
from scipy.spatial import cKDTree

import propagate
from benchmarks import peers
from benchmarks.formats import OURS, Contender, ours, take_turns
from benchmarks.measuring import run_cases, verdict

POINTS, DENSITY = 20_000_000, 10
WEST, SOUTH = 500_000, 5_000_000
STRIP = 250
"""The width of a flight line [m]."""


def by_scipy(points: np.ndarray, queries: np.ndarray, features: np.ndarray, radius: float):
    """Its quickest tree, every core, and one reduction over all the neighbours."""
    tree = cKDTree(points, balanced_tree=False, compact_nodes=False)
    found = tree.query_ball_point(queries, radius, workers=-1, return_sorted=False)
    counts = np.fromiter(map(len, found), int)
    out = np.zeros((len(queries), features.shape[1]), features.dtype)
    starts = (counts.cumsum() - counts)[counts > 0]
    out[counts > 0] = np.maximum.reduceat(features[np.concatenate(found).astype(int)], starts)
    return out


def pool(folder: Path, rounds: int) -> None:
    random = np.random.default_rng(0)
    points, queries = random.random((1_000_000, 3), "f4"), random.random((100_000, 3), "f4")
    features = random.standard_normal((len(points), 32), "f4")
    radius = (30 / len(points) / (4 / 3 * math.pi)) ** (1 / 3)
    contenders = {OURS: partial(propagate.radius_max, backend="cpu"), "cKDTree": by_scipy}
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(rounds):
        for name, function in contenders.items():
            started = time.perf_counter()
            results[name] = function(points, queries, features, radius)
            seconds[name].append(time.perf_counter() - started)
    np.testing.assert_array_equal(*results.values())
    mine, theirs = map(statistics.median, seconds.values())
    print(f"  {OURS} {mine:.2f} s, cKDTree {theirs:.2f} s")
    verdict("speed against SciPy", theirs / mine, at_least=5)


def side_of(count: int) -> int:
    return round(math.sqrt(count / DENSITY))


def write_survey(path: Path, count: int) -> Path:
    """LAS 1.4: a forest on hills, scanned across flight lines. Three returns in ten are ground."""
    if path.exists():
        return path
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = [0.01] * 3, [WEST, SOUTH, 0]
    header.add_crs(pyproj.CRS("EPSG:32633+5703"))
    random, side = np.random.default_rng(0), side_of(count)
    lines = math.ceil(side / STRIP)
    with laspy.open(draft := path.with_stem("draft"), "w", header=header) as file:
        for numbers in np.array_split(np.arange(count), count // 500_000):
            line, along = np.divmod(numbers * (lines / count), 1)
            across = abs(numbers % 1501 / 750.5 - 1)
            x = (line + across) * side / lines + random.normal(0, 0.1, len(numbers))
            y = along * side + random.normal(0, 0.1, len(numbers))
            x, y = x.clip(0, side - 0.01), y.clip(0, side - 0.01)
            is_ground = random.random(len(numbers)) < 0.3
            canopy = 18 + 8 * np.sin(x / 5) * np.sin(y / 6)
            records = laspy.ScaleAwarePointRecord.zeros(len(numbers), header=header)
            records.x, records.y = x + WEST, y + SOUTH
            records.z = (
                500
                + 40 * np.sin(x / 170) * np.cos(y / 130)
                + np.where(is_ground, 0, canopy * random.random(len(numbers)) ** 0.4)
            )
            records.classification = np.where(is_ground, 2, 5)
            records.number_of_returns = records.return_number = np.ones(len(numbers), "u1")
            records.scan_angle = (across - 0.5) * 5000
            records.intensity = random.integers(0, 4000, len(numbers))
            records.gps_time = numbers * 4e-6
            file.write_points(records)
    return draft.replace(path)


def by_pdal(cloud: Path, quantity: str) -> Contender | None:
    """It is told the grid, and so need not hold the points to find it."""
    if (pdal := peers.find("pdal")) is None:
        return None
    output, side = cloud.with_name("pdal.tif"), side_of(POINTS)
    writer = {"type": "writers.gdal", "filename": str(output), "output_type": "max"}
    writer |= {"resolution": 1, "radius": 1, "data_type": "float32"}
    writer |= {"origin_x": WEST, "origin_y": SOUTH, "width": side, "height": side}
    stages = [str(cloud), writer]
    if quantity == "height":
        stages[1:] = {"type": "filters.hag_delaunay"}, writer | {"dimension": "HeightAboveGround"}
    (pipeline := cloud.with_name("pipeline.json")).write_text(json.dumps(stages))
    return [pdal, "pipeline", str(pipeline)], output


def our_grid(cloud: Path, quantity: str) -> Contender:
    return ours(["grid", cloud, "--quantity", quantity], cloud.with_name("ours.tif"))


def against_pdal(quantity: str, suffix: str, target: float, folder: Path, rounds: int) -> None:
    cloud = write_survey(folder / f"survey{suffix}", POINTS)
    contenders = {OURS: our_grid(cloud, quantity), "PDAL": by_pdal(cloud, quantity)}
    mine, *theirs = take_turns({k: one for k, one in contenders.items() if one}, rounds).values()
    if theirs:
        with rasterio.open(folder / "ours.tif") as a, rasterio.open(folder / "pdal.tif") as b:
            assert np.nanmedian(abs(a.read(1) - b.read(1))) < 0.02
        verdict("speed against PDAL", theirs[0].seconds / mine.seconds, at_least=target)
    else:
        print("  PDAL: missing")
    verdict("peak memory in MB", mine.megabytes, at_most=400)


def more_points(folder: Path, rounds: int) -> None:
    """Four times as many, on four times the area."""
    contenders = {
        f"{quantity} from {suffix}": our_grid(
            write_survey(folder / f"large{suffix}", 4 * POINTS), quantity
        )
        for quantity, suffix in (("surface", ".las"), ("surface", ".laz"), ("height", ".laz"))
    }
    costs = take_turns(contenders, rounds).values()
    verdict("peak memory in MB", max(one.megabytes for one in costs), at_most=400)


def main() -> None:
    cases = {
        "pool": pool,
        "surface-las": partial(against_pdal, "surface", ".las", 4),
        "surface-laz": partial(against_pdal, "surface", ".laz", 2),
        "height": partial(against_pdal, "height", ".laz", 8),
        "more-points": more_points,
    }
    run_cases(cases, __doc__)


if __name__ == "__main__":
    main()
