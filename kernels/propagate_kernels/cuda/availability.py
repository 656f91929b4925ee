"""Whether CUDA can run in this process, and if not, what is missing."""

import ctypes
import functools
import sys
from typing import NamedTuple

from propagate_kernels.errors import KernelError

_INSTALL = (
    "Install the `gpu` extra: pip install 'propagate-raster[gpu]', or '.[gpu]' in a checkout."
)


class Gpu(NamedTuple):
    name: str
    memory: int
    capability: str


@functools.cache
def why_unavailable() -> str | None:
    """Why CUDA cannot run and how to mend that; None if it can."""
    try:
        import cupy
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        return f"CuPy {problem}. {_INSTALL}"
    try:
        if cupy.cuda.runtime.getDeviceCount() == 0:
            return "the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES and nvidia-smi."
    except RuntimeError as error:
        return (
            f"no working NVIDIA driver with a GPU was found ({error}). "
            "Install a driver for CUDA 12 or newer, and check it with nvidia-smi."
        )
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC, CUDA's run-time compiler, does not load ({error}). {_INSTALL}"
    return None


@functools.cache
def is_usable() -> bool:
    """Whether `auto` picks CUDA. With no driver this spares the import of CuPy."""
    if "cupy" not in sys.modules:
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return False
    return why_unavailable() is None


def require() -> None:
    if (reason := why_unavailable()) is not None:
        raise KernelError(f"the cuda back end cannot run: {reason}")


def gpus() -> list[Gpu]:
    from cupy.cuda import runtime

    found = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return [
        Gpu(gpu["name"].decode(), gpu["totalGlobalMem"], f"{gpu['major']}.{gpu['minor']}")
        for gpu in found
    ]


def versions() -> str:
    import cupy

    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    return f"{cupy.__version__}, NVRTC {nvrtc}, driver {cupy.cuda.runtime.driverGetVersion()}"
