"""Run a module on the simulated device: python -m tests.cuda.simulation MODULE [ARGS]."""

import runpy
import sys

from tests.cuda import simulation

if __name__ == "__main__":
    if not simulation.has_real_gpu():
        simulation.install()
        import cupy  # noqa: F401  # without a driver library, `auto` looks only at a loaded CuPy
    sys.argv.pop(0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
