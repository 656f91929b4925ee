"""A CUDA device in software, under the real CuPy and the real NVRTC.

Only CuPy's calls into the driver are replaced. Its arrays, memory pools, argument packing and
generated source all run, and the PTX that NVRTC makes of that source is translated to C and
executed. There are two devices. It cannot show timing, races between blocks, or what ptxas does.
"""

import ctypes
import importlib.util
import platform
import shutil
import sys

from tests.cuda.simulation import binding
from tests.cuda.simulation.device import Device


def has_real_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value


def why_unavailable():
    """Why the simulation cannot run here; None if it can."""
    if sys.platform != "linux":
        return f"CuPy and NVRTC are not available on {platform.system()}"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; it comes with the `test` extra"
    if shutil.which("cc") is None:
        return "there is no C compiler (cc) for the translated PTX"
    return None


def install():
    """Must come before the first import of CuPy, which dask.array makes too."""
    device = Device()
    binding.bind(device)
    return device
