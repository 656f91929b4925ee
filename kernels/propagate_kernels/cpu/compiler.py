"""Compile LLVM IR for the host."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from propagate_kernels.cache import KernelCache
from propagate_kernels.cpu.arithmetic import flushes_subnormals, with_subnormals


class Kernel(NamedTuple):
    function: Callable[[int], None]
    engine: object
    """Owns the machine code, which is freed with the function."""

    def __call__(self, table_address: int) -> None:
        """Run it on a table of int64 arguments. ctypes releases the GIL for the call."""
        if not flushes_subnormals():
            self.function(table_address)
            return
        with with_subnormals():
            self.function(table_address)


_compiled: KernelCache[Kernel] = KernelCache()


class Host(NamedTuple):
    cpu: str
    features: str
    instructions: str
    lanes: int
    has_fma: bool

    @property
    def name(self) -> str:
        return f"{self.cpu} with {self.instructions}"


@functools.cache
def host() -> Host:
    """This processor, as LLVM sees it."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if not llvm.get_process_triple().startswith("x86_64"):
        instructions = llvm.get_process_triple().partition("-")[0]
        lanes, has_fma = 8, True
    else:
        instructions = next(name for name in ("avx512f", "avx2", "avx", "sse2") if features[name])
        lanes = 16 if features["avx512f"] else 8
        has_fma = features["fma"]
    return Host(llvm.get_host_cpu_name(), features.flatten(), instructions, lanes, has_fma)


def compiled(signature: Hashable, source: Callable[[int], str], optimised: bool = False) -> Kernel:
    """The function `kernel` of the IR that `source` writes for a number of float32 lanes.

    IR that has its own vectors and registers is not `optimised`, which would only take time.
    """
    return _compiled.get(signature, lambda: _compile(source(host().lanes), optimised))


@functools.cache
def compiler_version() -> str:
    import llvmlite
    import llvmlite.binding as llvm

    return f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"


def _compile(source: str, optimised: bool) -> Kernel:
    import llvmlite.binding as llvm

    processor = host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=processor.cpu, features=processor.features, jit=True)
    context = llvm.create_context()  # the global one only ever grows
    module = llvm.parse_assembly(source, context)
    module.verify()
    if optimised:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_interleaving = False  # the loops are short
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel"))
    weakref.finalize(function, _free, engine, context).atexit = False
    return Kernel(function, (engine, module))


def _free(engine: Any, context: Any) -> None:
    """Close the engine before its context, or its module is freed twice.

    Python's cycle collector keeps no such order, and gets any kernel that a traceback holds.
    """
    engine.close()
    context.close()
