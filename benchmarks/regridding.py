"""Commands that resample, against GDAL and rioxarray: python -m benchmarks.regridding [CASE ...]"""

import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from rasterio.warp import transform_bounds

from benchmarks import peers
from benchmarks.files import SIDE
from benchmarks.measuring import Cost, process_cost, run_cases, verdict
from benchmarks.scenes import HEIGHT_SCALE, TILED, write_scene

ARCSECOND = 1 / 3600
OURS = "propagate"


def write_heights_in_degrees(scene: Path) -> Path:
    """As the scene's own heights are, on a grid of one arc second around it."""
    path = scene / "height_in_degrees.tif"
    if path.exists():
        return path
    with rasterio.open(scene / "height.tif") as own:
        west, south, east, north = transform_bounds(own.crs, "EPSG:4326", *own.bounds)
        shape = round((north - south) / ARCSECOND) + 20, round((east - west) / ARCSECOND) + 20
        corner = Affine(ARCSECOND, 0, west - 10 * ARCSECOND, 0, -ARCSECOND, north + 10 * ARCSECOND)
        profile = own.profile | {"crs": "EPSG:4326", "transform": corner, "predictor": 2}
        values = own.read(1, window=((0, shape[0]), (0, shape[1])))
    with rasterio.open(path, "w", **profile | {"height": shape[0], "width": shape[1]}) as file:
        file.scales = [HEIGHT_SCALE]
        file.write(values, 1)
    return path


def write_grid(path: Path, like: Path, step: float, shift: tuple[int, int] = (0, 0)) -> Path:
    """An empty raster, with pixels of `step` times another's, and moved by some of those."""
    with rasterio.open(like) as file:
        a, _, c, _, e, f = tuple(file.transform)[:6]
        transform = Affine(a * step, 0, c + a * shift[0], 0, e * step, f + e * shift[1])
        shape = round(file.width / step), round(file.height / step)
        rasterio.open(
            path, "w", "GTiff", *shape, 1, file.crs, transform, "uint8", sparse_ok=True, **TILED
        ).close()
    return path


def ours(kappa: object, height: object, output: Path, *options: object) -> peers.Steps:
    words = ["transmittance", "--kappa", kappa, "--path", height, "-o", output, "--backend", "cpu"]
    return [[peers.find(OURS) or OURS, *map(str, (*words, *options))]]


def take_turns(
    contenders: Mapping[str, peers.Steps], job: peers.Job, rounds: int
) -> dict[str, Cost]:
    """Medians. Each contender's last output is kept, under its number."""
    runs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for number, (name, steps) in enumerate(contenders.items()):
            environment = peers.environment("gdal_calc.py" if "gdal" in name else name, job)
            costs = [process_cost(step, environment) for step in steps]
            runs[name].append(Cost(sum(c.seconds for c in costs), max(c.megabytes for c in costs)))
            job.output.replace(job.output.with_name(f"kept{number}.tif"))
    medians = {
        name: Cost(*map(statistics.median, zip(*found, strict=True)))
        for name, found in runs.items()
    }
    for name, (seconds, megabytes) in medians.items():
        print(f"  {name:<28} {seconds:6.2f} s {megabytes:7.0f} MB of memory")
    return medians


def require_like_pixels(folder: Path, count: int) -> None:
    """GDAL places pixels to an eighth of one, so most are only close."""
    rows = []
    for number in range(count):
        with rasterio.open(folder / f"kept{number}.tif") as file:
            window = (SIDE // 2, SIDE // 2 + 64), (0, SIDE)
            rows.append(file.read(1, window=window, masked=True).filled(np.nan))
    for theirs in rows[1:]:
        assert (np.isnan(theirs) != np.isnan(rows[0])).mean() < 0.01
        assert np.nanmedian(abs(theirs / rows[0] - 1)) < 0.01


def bilinear(folder: Path, rounds: int) -> None:
    scene = write_scene(folder / "scene", SIDE)
    job, heights = peers.Job(scene, folder / "out.tif"), write_heights_in_degrees(scene)
    kappa, own_heights = job.inputs
    contenders = {
        OURS: ours(kappa, heights, job.output, "--like", kappa, "--resampling", "bilinear")
    }
    if (gdalwarp := peers.find("gdalwarp")) and (calc := peers.steps("gdal_calc.py", job)):
        warped = str(folder / "warped.tif")
        with rasterio.open(kappa) as file:
            grid = ["-t_srs", str(file.crs), "-te", *map(str, file.bounds), "-tr", "10", "10"]
        fast = ["-multi", "-wo", f"NUM_THREADS={job.threads}", "-wm", "500", "-co", "TILED=YES"]
        warp = [gdalwarp, "-q", "-overwrite", "-r", "bilinear", "-ot", "Float32", *grid, *fast]
        calc_words = [warped if word == own_heights else word for word in calc[0]]
        contenders["gdalwarp + gdal_calc.py"] = [[*warp, str(heights), warped], calc_words]
    script = [sys.executable, str(Path(__file__).with_name("rioxarray_peer.py"))]
    contenders["rioxarray + Dask"] = [
        [*script, kappa, str(heights), str(job.output), "GTiff", *job.options()]
    ]
    costs = take_turns(contenders, job, rounds)
    require_like_pixels(folder, len(contenders))
    best = min(cost.seconds for name, cost in costs.items() if name != OURS)
    verdict("speed against the fastest peer", best / costs[OURS].seconds, at_least=5)
    verdict("peak memory in MB", costs[OURS].megabytes, at_most=250)


def shift(folder: Path, rounds: int) -> None:
    job = peers.Job(write_scene(folder / "scene", SIDE), folder / "out.tif")
    grid = write_grid(folder / "shifted.tif", job.folder / "kappa.tif", 1, (7, 3))
    contenders = {
        "aligned": ours(*job.inputs, job.output),
        "both inputs shifted": ours(*job.inputs, job.output, "--like", grid),
    }
    aligned, shifted = take_turns(contenders, job, rounds).values()
    verdict("time against aligned inputs", shifted.seconds / aligned.seconds, at_most=1.1)


def shrink(folder: Path, rounds: int) -> None:
    job = peers.Job(write_scene(folder / "wide", 30_000), folder / "out.tif")
    grid = write_grid(folder / "coarse.tif", job.folder / "kappa.tif", 1000)
    contenders = {
        method: ours(job.inputs[0], 20, job.output, "--like", grid, "--resampling", method)
        for method in ("average", "nearest", "bilinear", "max")
    }
    costs = take_turns(contenders, job, rounds)
    verdict("peak memory in MB", max(cost.megabytes for cost in costs.values()), at_most=350)


def main() -> None:
    cases = {case.__name__: case for case in (bilinear, shift, shrink)}
    run_cases(cases, __doc__)


if __name__ == "__main__":
    main()
