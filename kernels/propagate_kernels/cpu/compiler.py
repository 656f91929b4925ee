"""Compile LLVM IR for the host, once per process."""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

Kernel = Callable[[int], None]
"""Takes the address of its table. ctypes releases the GIL for the call."""

_lock = threading.Lock()
_compiled: dict[Hashable, tuple[Kernel, Any]] = {}


class Host(NamedTuple):
    cpu: str
    features: str
    instructions: str
    lanes: int
    has_fma: bool


@functools.cache
def host() -> Host:
    """This processor, as LLVM sees it."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if not llvm.get_process_triple().startswith("x86_64"):
        instructions, lanes, has_fma = llvm.get_process_triple().partition("-")[0], 8, True
    else:
        instructions = next(name for name in ("avx512f", "avx2", "avx", "sse2") if features[name])
        lanes, has_fma = 16 if features["avx512f"] else 8, features["fma"]
    return Host(llvm.get_host_cpu_name(), features.flatten(), instructions, lanes, has_fma)


def compiled(signature: Hashable, source: Callable[[int], str]) -> Kernel:
    """The function `kernel` of the IR that `source` writes for a number of float32 lanes."""
    if signature not in _compiled:
        with _lock:
            if signature not in _compiled:
                _compiled[signature] = _compile(source(host().lanes))
    return _compiled[signature][0]


def _compile(source: str) -> tuple[Kernel, Any]:
    """The function, and the engine that owns its machine code."""
    import llvmlite.binding as llvm

    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=host().cpu, features=host().features, jit=True)
    module = llvm.parse_assembly(source)
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel")), engine
