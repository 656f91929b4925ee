"""A chain of three models against the same formula in `calc`: python -m benchmarks.chains"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import propagate
from benchmarks.measuring import alternate, exit_if_any_missed, hardware, verdict
from benchmarks.scenes import write_scene

SIDE = 10_980
FORMULA = "(0.05*exp(-2*k*h) - 0.2*expm1(-2*k*h)) / exp(-2*0.01*h) * exp(-0.025*k)"


def chain(kappa: object, height: object) -> object:
    """Seen through the canopy, corrected for haze, and then weighted."""
    seen = propagate.attenuate(0.05, kappa, height, background=0.2)
    corrected = propagate.correct(seen, 0.01, height)
    return propagate.boltzmann(kappa, beta=0.025, prefactor=corrected)


def written_out(kappa: object, height: object) -> object:
    return propagate.calc(FORMULA, k=kappa, h=height)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", type=Path, help="keep the inputs here between runs")
    options = parser.parse_args()
    print(f"{hardware()}; {SIDE:,}² pixels as uint16 and uint8, medians of {options.rounds}")
    with tempfile.TemporaryDirectory() as scratch:
        scene = write_scene((options.folder or Path(scratch)) / "scene", SIDE)
        files = [propagate.open(scene / f"{name}.tif", units="1") for name in ("kappa", "height")]
        output = Path(scratch) / "out.tif"
        results = {"chain": chain(*files), "calc": written_out(*files)}
        np.testing.assert_allclose(*(one[:512].values for one in results.values()), rtol=1e-5)
        uses = {
            "file to file": lambda result: propagate.save(result, output, overwrite=True),
            "file to its mean": lambda result: result.mean().compute(),
        }
        for title, use in uses.items():
            contenders = {name: partial(use, result) for name, result in results.items()}
            seconds = alternate(contenders, options.rounds)
            print(
                f"{title}: " + ", ".join(f"{name} {time:.2f} s" for name, time in seconds.items())
            )
            verdict("time against calc", seconds["chain"] / seconds["calc"], at_most=1.1)


if __name__ == "__main__":
    main()
    exit_if_any_missed()
