"""`auto` takes the back end that should be faster."""

import json
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest

import propagate
from propagate.api.results import stage_of
from propagate.engine import backends, tuned
from propagate.engine.plan import Plan
from propagate.workflows import rates
from propagate_kernels.cuda import availability
from tests.support import SCENE, command, packed_scene

HEAVY = " + ".join(f"sin(a / {k}) * log(a + {k})" for k in range(1, 30))


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def taken(result):
    plan = Plan.of([stage_of(result)])
    return backends.decide("auto", lambda: plan.effort, is_resident=False).backend


@pytest.mark.parametrize("has_started", [False, True])
def test_only_much_arithmetic_to_a_byte_goes_to_the_gpu(cupy, monkeypatch, has_started):
    monkeypatch.setattr(availability, "has_started", lambda: has_started)
    tuned.save_rates(tuned.Rates(2e-12, 1e-10, 3.0, 0.005))
    vast, large, small = (da.ones((side, side), "u2") for side in (2**16, 2**13, 2**8))
    assert taken(propagate.transmittance(0.1, vast)) == "cpu"
    assert taken(propagate.calc(HEAVY, a=vast)) == "auto"
    assert taken(propagate.calc(HEAVY, a=vast)[:9, :9]) == "cpu"
    assert taken(propagate.reduce(propagate.calc(HEAVY, a=vast), "sum", over=0)) == "auto"
    assert taken(propagate.calc(HEAVY, a=large)) == ("auto" if has_started else "cpu")
    assert taken(propagate.calc(HEAVY, a=small)) == "cpu"


def test_the_summary_says_which_ran_and_verbose_says_why(cupy):
    packed_scene()
    said = command(f"{SCENE} -o a.tif -v --report r.json")
    assert "why cpu: a GPU would save" in said
    assert "`propagate tune` measures" in said
    assert "backend_reason" not in json.loads(Path("r.json").read_text())
    assert "why cpu" not in command(f"{SCENE} -o b.tif")
    assert "why cuda: it was asked for" in command(f"{SCENE} -o c.tif -v --backend cuda")
    report = propagate.verify(propagate.transmittance, kappa=0.1, path=cupy.ones(3))
    assert (report.backend, report.backend_reason) == ("cuda", "an operand is on the GPU")


def test_beside_a_gpu_an_ordinary_job_does_not_import_cupy(cupy):
    packed_scene()
    script = (
        "import sys; from propagate_kernels.cuda import availability\n"
        "availability._has_driver = lambda: True\n"
        "from propagate_cli.main import cli\n"
        f"try: cli({[*SCENE.split(), '-o', 't.tif', '-v']})\n"
        "finally: print('cupy' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False\n")
    assert "why cpu: a GPU would save" in done.stderr


@pytest.mark.parametrize(("byte_seconds", "words"), [(2e-6, "from 20 steps"), (-1e-6, "GPU is")])
def test_tuning_finds_the_rates_that_auto_goes_by(cupy, monkeypatch, limit, byte_seconds, words):
    limit(rated_pixels=2**20)

    def seconds(plan, clock):
        steps, size = plan.effort
        return 1e-7 * steps if plan.backend == "cpu" else byte_seconds * size

    monkeypatch.setattr(rates, "_seconds", seconds)
    (finding,) = rates.tune_rates(lambda: 12.0, started=10.0)
    assert words in finding.remark
    assert tuned.saved_rates()[:3] == pytest.approx((1e-7, byte_seconds, 2), rel=0.01)
    report = propagate.verify(propagate.calc(HEAVY, a=da.ones((300, 300), "u1")))
    assert (report.backend, report.backend_reason[-10:]) == ("cuda", "(as tuned)")


def test_the_rates_are_measured_on_both_back_ends(simulated, limit):
    limit(rated_pixels=2**12)
    simulated.launches.clear()
    (finding,) = rates.tune_rates(time.perf_counter, started=0.0)
    assert finding.remark.endswith("saved")
    assert np.isfinite(tuned.saved_rates()).all()
    assert simulated.launches


def test_damaged_rates_mean_the_usual_ones():
    tuned.save_rates(tuned.Rates(1.0, 0.0, 0.0, 0.0))
    (path,) = Path(tuned.folder()).iterdir()
    path.write_text(path.read_text().replace("1.0", "2.0"))
    assert (tuned.saved_rates(), tuned.saved_shapes()) == (None, {})
