"""The loss through a canopy on terrain, against gdaldem: python -m benchmarks.terrain"""

import math
from pathlib import Path

from benchmarks import peers
from benchmarks.files import SIDE
from benchmarks.measuring import run_cases, verdict
from benchmarks.regridding import OURS, ours, require_like_pixels, take_turns
from benchmarks.scenes import HEIGHT_SCALE, KAPPA_SCALE, write_dem, write_scene

ANGLE, AZIMUTH = 38, 260


def by_gdal(job: peers.Job, dem: Path) -> peers.Steps | None:
    """Its quickest way is through uncompressed slopes and aspects, and in float32."""
    gdaldem, calc = peers.find("gdaldem"), peers.find("gdal_calc.py")
    if not (gdaldem and calc):
        return None
    slope, aspect = (str(job.output.with_name(name)) for name in ("slope.tif", "aspect.tif"))
    factor = 2 * KAPPA_SCALE * HEIGHT_SCALE * 10 / math.log(10)
    cosine, sine = (f"float32({f(math.radians(ANGLE))})" for f in (math.cos, math.sin))
    formula = f"float32({factor})*A*B/({cosine}+{sine}*tan(radians(C))*cos(radians({AZIMUTH}-D)))"
    inputs = ["-A", job.inputs[0], "-B", job.inputs[1], "-C", slope, "-D", aspect]
    output = ["--type", "Float32", "--NoDataValue", "-1", "--quiet", "--overwrite"]
    return [
        [gdaldem, "slope", "-q", str(dem), slope],
        [gdaldem, "aspect", "-q", "-zero_for_flat", str(dem), aspect],
        [
            calc,
            *inputs,
            "--calc",
            formula,
            *output,
            "--outfile",
            str(job.output),
            *job.options("--co"),
        ],
    ]


def measure(folder: Path, rounds: int) -> None:
    job = peers.Job(write_scene(folder / "scene", SIDE), folder / "out.tif")
    dem = write_dem(job.folder)
    geometry = "--dem", dem, "--angle", f"{ANGLE}deg", "--azimuth", f"{AZIMUTH}deg"
    contenders = {OURS: ours(*job.inputs, job.output, *geometry, "--quantity", "loss-db")}
    if steps := by_gdal(job, dem):
        contenders["gdaldem twice + gdal_calc.py"] = steps
    mine, *theirs = take_turns(contenders, job, rounds).values()
    require_like_pixels(folder, len(contenders))
    if theirs:
        verdict("speed against GDAL", theirs[0].seconds / mine.seconds, at_least=4)
    else:
        print("  gdaldem: missing")
    verdict("peak memory in MB", mine.megabytes, at_most=400)


def main() -> None:
    run_cases({"loss": measure}, __doc__)


if __name__ == "__main__":
    main()
