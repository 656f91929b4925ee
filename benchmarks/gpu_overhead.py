"""What Python takes for a chunk on a GPU. It needs no card: python -m benchmarks.gpu_overhead

CuPy runs on the tests' simulated driver, whose copies, launches and waits do nothing once the
kernels have been probed. The codes lie in pinned memory, as a reader leaves them. The chunk is
neither verified nor encoded, which the CPU does on both back ends.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from benchmarks.measuring import alternate, exit_if_any_missed, hardware, verdict
from propagate.engine.task import ChunkTask, Delivery
from propagate.job.planner import make_plan
from propagate.models.catalog import model_named
from tests.cuda.simulation import binding
from tests.cuda.simulation.device import Device

SHAPE, CHUNKS = (512, 4096), 500


_NONE = "(Py_IncRef(&_Py_NoneStruct), (long)&_Py_NoneStruct)"
_RESULTS = dict.fromkeys(("memcpyAsync", "memsetAsync", "launchKernel", "streamSynchronize"), _NONE)
_RESULTS |= {"_ensure_context": _NONE, "getDevice": "0", "streamIsCapturing": "0"}
_WORDS = [f"word{k}" for k in range(12)]


class IdleDriver:
    """C functions that hand each call on to the simulation, until they are told to do nothing."""

    def __init__(self, folder: str) -> None:
        words, parameters = ", ".join(_WORDS), ", ".join(f"long {word}" for word in _WORDS)
        source = "int is_idle; extern char _Py_NoneStruct; void Py_IncRef(void *);\n" + "\n".join(
            f"long (*simulated_{name})(); long {name}({parameters}) "
            f"{{ return is_idle ? {result} : simulated_{name}({words}); }}"
            for name, result in _RESULTS.items()
        )
        build = ["cc", "-std=gnu17", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/idle.so"]
        subprocess.run(build, input=source, text=True, check=True)
        self._library = ctypes.CDLL(build[-1])
        binding.bind(Device(), self._in_front_of)

    def _in_front_of(self, name: str, address: ctypes.c_void_p) -> ctypes.c_void_p:
        if name not in _RESULTS:
            return address
        ctypes.c_void_p.in_dll(self._library, f"simulated_{name}").value = address.value
        return ctypes.cast(self._library[name], ctypes.c_void_p)

    def fall_idle(self) -> None:
        ctypes.c_int.in_dll(self._library, "is_idle").value = 1
        runtime = sys.modules["cupy"].cuda.runtime  # whose functions Python calls by their names
        runtime.getDevice, runtime.streamSynchronize = int, id


def one_chunk(for_report: bool) -> Any:
    from propagate_kernels.cuda.pinned import POOL

    operands = {}
    for name, dtype, scale in (("kappa", "u2", 1e-5), ("path", "u1", 0.2)):
        codes = POOL.empty(SHAPE, dtype)
        codes[...] = 7
        attrs = {"scale_factor": scale, "_FillValue": np.iinfo(dtype).max}
        operands[name] = xr.DataArray(codes, attrs=attrs)
    plan = make_plan(model_named("transmittance"), operands, "cuda")
    task = ChunkTask(plan.for_tasks(), (Delivery(encoder=lambda *_: None),), for_report=for_report)
    chunk = partial(task, plan.whole, plan.user_arrays())
    chunk()
    return chunk


def repeat(chunk: Any) -> None:
    for _ in range(CHUNKS):
        chunk()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        driver = IdleDriver(folder)
    chunks = {"of an array": one_chunk(False), "of a save": one_chunk(True)}
    driver.fall_idle()
    seconds = alternate({name: partial(repeat, chunk) for name, chunk in chunks.items()})
    of_an_array, of_a_save = (1e3 * time / CHUNKS for time in seconds.values())
    print(f"{hardware()}; medians of 9")
    verdict("ms of Python for a chunk of 2²¹ pixels", of_an_array, at_most=0.2)
    print(f"  with the statistics of a save's report: {of_a_save:.3g}")
    exit_if_any_missed()


if __name__ == "__main__":
    main()
