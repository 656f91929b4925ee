"""The same job for each tool, with all cores and the same creation options.

GDAL's calculators are looked for in $GDAL_PREFIX/bin, and then on the PATH. To get them:
micromamba create -p DIR -c conda-forge gdal
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.scenes import HEIGHT_SCALE, KAPPA_SCALE
from propagate.executors.threads import usable_cores

FACTOR = f"{-2 * KAPPA_SCALE * HEIGHT_SCALE:.9f}"
PEERS = ("gdal_calc.py", "gdal raster calc", "rio calc", "rioxarray + Dask")

Steps = list[list[str]]


class Job(NamedTuple):
    folder: Path
    output: Path
    bands: int = 1
    cog: bool = False
    threads: int = usable_cores()

    @property
    def inputs(self) -> tuple[str, str]:
        return str(self.folder / "kappa.tif"), str(self.folder / "height.tif")

    def options(self, flag: str = "") -> list[str]:
        items = [
            "COMPRESS=DEFLATE",
            "PREDICTOR=3",
            "BIGTIFF=IF_SAFER",
            f"NUM_THREADS={self.threads}",
        ]
        if self.cog:
            items += ["LEVEL=1", "RESAMPLING=AVERAGE"]
        else:
            items += [
                "ZLEVEL=1",
                "TILED=YES",
                "BLOCKXSIZE=512",
                "BLOCKYSIZE=512",
                "INTERLEAVE=BAND",
            ]
        return [word for item in items for word in (flag, item) if word]


def find(program: str) -> str | None:
    folders = [Path(os.environ.get("GDAL_PREFIX", sys.prefix)) / "bin", Path(sys.executable).parent]
    return shutil.which(program, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))


def environment(peer: str, job: Job) -> dict[str, str]:
    settings = {"GDAL_NUM_THREADS": str(job.threads)} if peer in PEERS else {}
    projections = Path(os.environ.get("GDAL_PREFIX", "")) / "share" / "proj"
    return settings | (
        {"PROJ_DATA": str(projections)} if "gdal" in peer and projections.is_dir() else {}
    )


def propagate(job: Job, *options: str) -> Steps:
    kappa, height = job.inputs
    words = [
        "transmittance",
        "--kappa",
        kappa,
        "--path",
        height,
        "-o",
        str(job.output),
        "--backend",
        "cpu",
    ]
    return [[find("propagate") or "propagate", *words, *["-f", "COG"] * job.cog, *options]]


def steps(peer: str, job: Job) -> Steps | None:
    """None if the peer is not installed."""
    (kappa, height), output = job.inputs, str(job.output)
    if peer == "rioxarray + Dask":
        script = [sys.executable, str(Path(__file__).with_name("rioxarray_peer.py"))]
        driver = "COG" if job.cog else "GTiff"
        return importlib.util.find_spec("rioxarray") and [
            [*script, kappa, height, output, driver, *job.options()]
        ]
    if (program := find(peer.split()[0])) is None:
        return None
    if peer == "gdal raster calc":
        words = [
            "raster",
            "calc",
            "-i",
            f"A={kappa}",
            "-i",
            f"B={height}",
            "--calc",
            f"exp({FACTOR}*A*B)",
        ]
        words += ["--ot", "Float32", "--nodata", "nan", "--of", "COG" if job.cog else "GTiff"]
        return [[program, *words, "-q", *job.options("--co"), "-o", output]]
    if peer == "rio calc":
        formula = f"(exp (* {FACTOR} (read 1) (read 2)))"
        words = [
            "calc",
            formula,
            kappa,
            height,
            output,
            "--dtype",
            "float32",
            "--profile",
            "nodata=nan",
        ]
        return [[program, *words, *["-f", "COG"] * job.cog, *job.options("--co")]]
    # gdal_calc.py cannot make a COG in one step. Its quickest way is through an uncompressed file.
    first = f"{output}.plain.tif" if job.cog else output
    words = [
        "-A",
        kappa,
        "-B",
        height,
        "--calc",
        f"exp(float32({FACTOR})*A*B)",
        "--type",
        "Float32",
    ]
    words += ["--NoDataValue", "-1", "--quiet", "--overwrite", "--outfile", first]
    words += ["--allBands", "A"] * (job.bands > 1)
    if not job.cog:
        return [[program, *words, *job.options("--co")]]
    translate = [
        find("gdal_translate") or "",
        "-q",
        "-of",
        "COG",
        *job.options("-co"),
        first,
        output,
    ]
    return [[program, *words, "--co", "TILED=YES"], translate]
