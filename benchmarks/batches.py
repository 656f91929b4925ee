"""Many scenes, and one huge mosaic on a cluster: python -m benchmarks.batches [scenes] [mosaic]"""

import argparse
import shlex
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil

import propagate
from benchmarks import peers
from benchmarks.files import require_same_pixels
from benchmarks.measuring import exit_if_any_missed, hardware, process_cost, verdict
from benchmarks.scenes import write_scene
from propagate.formats.geotiff.writer import GeoTiffWriter
from propagate.workflows.connect import connected

SCENES, SCENE_SIDE = 200, 2048
MOSAIC_SIDE, PIECE_SIDE, CHUNKS = 200_000, 10_240, 200
JOB = """\
model = "transmittance"
output = "out/{scene}.tif"
[inputs]
kappa = "scenes/{scene}/kappa.tif"
path = "scenes/{scene}/height.tif"
[options]
backend = "cpu"
"""


def many_scenes(folder: Path, rounds: int) -> None:
    print(f"{SCENES} scenes of {SCENE_SIDE}², medians of {rounds}")
    out = folder / "out"
    jobs = [
        peers.Job(
            write_scene(folder / "scenes" / str(k), SCENE_SIDE, seed=k), out / f"{k}.tif", threads=1
        )
        for k in range(SCENES)
    ]
    (folder / "job.toml").write_text(JOB)
    batch = [peers.find("propagate") or "", "batch", str(folder / "job.toml"), "-q"]
    contenders = {"this machine": batch} | {
        f"{n} workers": [*batch, "--workers", str(n)] for n in (1, 2)
    }
    if peers.find("gdal_calc.py"):
        lines = [shlex.join((peers.steps("gdal_calc.py", job) or [])[0]) for job in jobs]
        (folder / "loop").write_text("\0".join(lines))
        contenders["gdal_calc.py, two at a time"] = [
            "sh",
            "-c",
            f"xargs -0 -P 2 -n 1 sh -c < {folder}/loop",
        ]
    else:
        print("  gdal_calc.py: missing")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, command in contenders.items():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            env = peers.environment("gdal_calc.py", jobs[0]) if "gdal" in name else {}
            times[name].append(process_cost(command, env).seconds)
            if command is batch:
                jobs[-1].output.replace(folder / "ours.tif")
            else:
                require_same_pixels(folder / "ours.tif", jobs[-1].output)
    shutil.rmtree(out)
    here, one, two, *loop = (statistics.median(found) for found in times.values())
    for name, seconds in zip(times, (here, one, two, *loop), strict=True):
        print(f"  {name:<28} {seconds:6.1f} s")
    for seconds in loop:
        verdict("speed against the shell loop", seconds / here, at_least=3)
    verdict("two workers against one", one / two, at_least=1.5)


def write_mosaic(piece: Path, side: int, name: str) -> str:
    """A VRT that repeats one file."""
    dtype, nodata, scale = {"kappa": ("UInt16", 65535, 1e-5), "height": ("Byte", 255, 0.2)}[name]
    size = f'xSize="{PIECE_SIDE}" ySize="{PIECE_SIDE}"'
    sources = "".join(
        f"<SimpleSource><SourceFilename>{piece / name}.tif</SourceFilename><SourceBand>"
        "1</SourceBand>"
        f'<SrcRect xOff="0" yOff="0" {size}/><DstRect xOff="{x}" yOff="{y}" {size}/></SimpleSource>'
        for y in range(0, side, PIECE_SIDE)
        for x in range(0, side, PIECE_SIDE)
    )
    path = piece / f"{name}-{side}.vrt"
    path.write_text(
        f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}"><SRS>EPSG:32633</SRS>'
        "<GeoTransform>3e5,10,0,5.5e6,0,-10</GeoTransform><VRTRasterBand "
        f'dataType="{dtype}" band="1">'
        f"<NoDataValue>{nodata}</NoDataValue><Scale>{scale}</Scale>{sources}</VRTRasterBand></VRTDataset>"
    )
    return str(path)


class Sample(NamedTuple):
    """Taken as each chunk is written. Memory is in MB."""

    seconds: float
    pixels: int
    client: float
    workers: float


class Enough(Exception):
    pass


def watch(client: Any, piece: Path, side: int, chunks: int, delay: float = 0) -> list[Sample]:
    workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
    inputs = [write_mosaic(piece, side, name) for name in ("kappa", "height")]
    samples, write, started = [Sample(0, 0, 0, 0)], GeoTiffWriter.write, time.perf_counter()

    def watched(writer: GeoTiffWriter, tiles: Any) -> None:
        write(writer, tiles)
        time.sleep(delay)
        memory = [process.memory_info().rss / 1e6 for process in (psutil.Process(), *workers)]
        pixels = samples[-1].pixels + len(tiles.numbers) * 512**2
        samples.append(Sample(time.perf_counter() - started, pixels, memory[0], sum(memory[1:])))
        if len(samples) > chunks:
            raise Enough

    try:
        with mock.patch.object(GeoTiffWriter, "write", watched), client.as_current():
            propagate.save(
                propagate.transmittance(*inputs, backend="cpu"), piece / "out.tif", progress=False
            )
    except Enough:
        return samples[1:]
    raise RuntimeError("the raster ended before it was stopped")


class MosaicRun(NamedTuple):
    """Rates are in pixels a second, and memory is in MB."""

    first_tile_seconds: float
    client_memory: float
    huge_rate: float
    small_rate: float
    early_memory: float
    late_memory: float


def run_mosaic(piece: Path) -> MosaicRun:
    """On a new cluster, whose workers have compiled nothing yet."""

    def rate(samples: list[Sample]) -> float:
        return (samples[-1].pixels - samples[0].pixels) / (samples[-1].seconds - samples[0].seconds)

    with connected(None, 2, 1) as client:
        huge = watch(client, piece, MOSAIC_SIDE, CHUNKS)
        small = watch(client, piece, 2 * PIECE_SIDE, 100)
        slow = watch(client, piece, MOSAIC_SIDE, 60, delay=0.4)
    early, late = (max(s.client + s.workers for s in part) for part in (slow[5:20], slow[45:]))
    client_memory = max(sample.client for sample in huge)
    return MosaicRun(huge[0].seconds, client_memory, rate(huge), rate(small), early, late)


def huge_mosaic(folder: Path, rounds: int) -> None:
    print(
        f"a virtual {MOSAIC_SIDE:,}² mosaic on two single-threaded workers, stopped after "
        f"{CHUNKS} chunks; medians of {rounds}"
    )
    piece = write_scene(folder / "piece", PIECE_SIDE)
    runs = [run_mosaic(piece) for _ in range(rounds)]
    run = MosaicRun(*map(statistics.median, zip(*runs, strict=True)))
    print(
        f"  {run.huge_rate / 1e6:.0f} million pixels a second; "
        f"{run.small_rate / 1e6:.0f} on {2 * PIECE_SIDE:,}²"
    )
    verdict("seconds to the first tile", run.first_tile_seconds, at_most=10)
    verdict("the client's memory in MB", run.client_memory, at_most=500)
    verdict("throughput against the small raster's", run.huge_rate / run.small_rate, at_least=0.8)
    print(
        f"  behind a slow disk, client and workers hold {run.early_memory:.0f} MB early and "
        f"{run.late_memory:.0f} MB late"
    )
    verdict("late memory against early", run.late_memory / run.early_memory, at_most=1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["mosaic", "scenes"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the inputs here between runs")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        if "mosaic" in options.cases:
            huge_mosaic(folder, options.rounds)
        if "scenes" in options.cases:
            many_scenes(folder, options.rounds)


if __name__ == "__main__":
    main()
    exit_if_any_missed()
