import os
import socket

import pytest
from hypothesis import HealthCheck, settings

from propagate.engine import tuned
from propagate.limits import LIMITS
from tests.cuda import simulation

# Nothing here may look for cloud credentials, or send loopback traffic through a proxy.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CPL_AWS_AUTODETECT_EC2="NO",
    AWS_NO_SIGN_REQUEST="YES",
    AWS_CONFIG_FILE=os.devnull,
    CPL_MACHINE_IS_GCE="NO",
    PROJ_NETWORK="OFF",
    NO_PROXY="127.0.0.1",
    no_proxy="127.0.0.1",
)
for name in ("AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"):
    os.environ.pop(name, None)  # a developer's own store
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

REAL_GPU = simulation.has_real_gpu()
NO_GPU = None if REAL_GPU else simulation.why_unavailable()
SIMULATED = None if REAL_GPU or NO_GPU else simulation.install()


def pytest_report_header():
    return f"CUDA: {'a real GPU' if REAL_GPU else NO_GPU or 'the simulated device'}"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _nothing_is_tuned(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def _auto_means_cpu(request, monkeypatch):
    if "cupy" not in request.fixturenames:
        monkeypatch.setattr("propagate_kernels.evaluation.is_usable", lambda: False)


@pytest.fixture
def closed_port():
    """A loopback address that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def cupy():
    """CuPy on a real GPU where there is one, and otherwise on the simulated device."""
    if NO_GPU:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_GPU)
    import cupy

    yield cupy
    cupy.cuda.runtime.deviceSynchronize()
    if SIMULATED:
        errors = SIMULATED.errors[:]
        SIMULATED.errors.clear()
        assert not errors, errors[0]


@pytest.fixture
def fast_gpu(cupy, monkeypatch, tmp_path_factory):
    """CuPy on a machine where tuning has found that `auto` should take the GPU for any job."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache with rates"))
    tuned.save_rates(tuned.Rates(1.0, 0.0, 0.0, 0.0))
    return cupy


@pytest.fixture
def simulated(cupy):
    """For what only the simulation can observe."""
    if SIMULATED is None:
        pytest.skip("a real GPU does not report its launches and copies")
    return SIMULATED


@pytest.fixture
def limit():
    """Changes some of the limits for the rest of the test."""
    token = LIMITS.set(LIMITS.get())
    yield lambda **values: LIMITS.set(LIMITS.get()._replace(**values))
    LIMITS.reset(token)
