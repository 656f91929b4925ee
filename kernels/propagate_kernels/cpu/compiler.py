"""Compile LLVM IR for the host, and run it with IEEE's subnormals.

Another library may have asked a thread to flush those to zero. Merely loading one that was built
with -ffast-math can do that, and new threads inherit it.
"""

import ctypes
import functools
import platform
import sys
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from propagate_kernels.calls import KernelCache
from propagate_kernels.cpu.code_cache import save_code, saved_code
from propagate_kernels.device import KernelError

_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define void @kernel(ptr %modes) nounwind {
  %old = getelementptr i64, ptr %modes, i64 1
  call void @llvm.x86.sse.stmxcsr(ptr %old)
  call void @llvm.x86.sse.ldmxcsr(ptr %modes)
  ret void
}"""
_ARM = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define void @kernel(ptr %modes) nounwind {
  %old = getelementptr i64, ptr %modes, i64 1
  %was = call i64 @llvm.aarch64.get.fpcr()
  store i64 %was, ptr %old
  %new = load i64, ptr %modes
  call void @llvm.aarch64.set.fpcr(i64 %new)
  ret void
}"""
_BY_MACHINE = {
    **dict.fromkeys(("x86_64", "amd64"), (_X86, 0x1F80)),
    **dict.fromkeys(("aarch64", "arm64"), (_ARM, 0)),
}
"""Code that swaps the control register for `modes[0]`, and the value that a process starts with."""


def flushes_subnormals() -> bool:
    """Whether this thread takes subnormals for zero, as results or as operands."""
    return sys.float_info.min / 2 * 2 != sys.float_info.min


def with_subnormals() -> AbstractContextManager[None]:
    """Compute with subnormals on this thread, and put its own setting back afterwards."""
    return _in_the_usual_mode() if flushes_subnormals() else nullcontext()


@contextmanager
def _in_the_usual_mode() -> Iterator[None]:
    swap, usual = _swapper()
    previous = swap(usual)
    try:
        yield
    finally:
        swap(previous)


@functools.cache
def _swapper() -> tuple[Callable[[int], int], int]:
    """A function that sets the thread's mode and gives the old one, and the usual mode."""
    if (routine := _BY_MACHINE.get(platform.machine().lower())) is None:
        raise KernelError("another library has set this processor to flush subnormals to zero.")
    source, usual_mode = routine
    kernel = compiled(source, lambda: source)

    def swap(mode: int) -> int:
        modes = array("q", [mode, 0])
        kernel.function(modes.buffer_info()[0])
        return modes[1]

    return swap, usual_mode


class Kernel(NamedTuple):
    function: Callable[[int], None]
    engine: object
    """Owns the machine code, which is freed with the function."""
    address: int


class BoundKernel:
    """A kernel with its table of arguments, to be run many times. `keeps` owns their memory."""

    def __init__(
        self, kernel: Kernel, words: Sequence[int], keeps: object, counts: int = 0
    ) -> None:
        self.kernel, self.keeps, self._zeros = kernel, keeps, array("q", [0] * counts)
        self._table, self._first_count = array("q", words) + self._zeros, len(words)
        self.address = self._table.buffer_info()[0]

    def run(self) -> None:
        """ctypes releases the GIL for the call. `flushes_subnormals` is inlined for speed."""
        if sys.float_info.min / 2 * 2 == sys.float_info.min:
            self.kernel.function(self.address)
        else:
            with with_subnormals():
                self.kernel.function(self.address)

    def take_counts(self) -> list[int]:
        """What it has counted since they were last taken."""
        counts = self._table[self._first_count :].tolist()
        self._table[self._first_count :] = self._zeros
        return counts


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


def compiled(
    signature: Hashable, source: Callable[[], str], origin: Callable[[], str] | None = None
) -> Kernel:
    """Compile the function `kernel` in the IR that `source` writes, once for each signature.

    IR with no explicit vectors and registers is slow to write and must be optimised. For that, give
    an `origin`: a text of all that decides the IR, by which its saved machine code is found.
    """
    return _compiled.get(
        signature, lambda: _compile(origin(), source) if origin else _compile(source(), None)
    )


@functools.cache
def compiler_version() -> str:
    import llvmlite
    import llvmlite.binding as llvm

    return f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"


def _compile(text: str, to_optimise: Callable[[], str] | None) -> Kernel:
    """`text` is the IR itself. If `to_optimise` writes the IR, `text` only identifies it."""
    import llvmlite.binding as llvm

    processor = host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=processor.cpu, features=processor.features, jit=True)
    made_from = repr((text, processor, target.triple, compiler_version())).encode()
    saved = saved_code(made_from)
    context = llvm.create_context()  # the global one only ever grows
    module = llvm.parse_assembly("" if saved else to_optimise() if to_optimise else text, context)
    module.verify()
    if to_optimise and not saved:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_interleaving = False  # the loops are short
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.set_object_cache(lambda _, code: save_code(made_from, code), lambda _: saved)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    weakref.finalize(function, _free, engine, context).atexit = False
    return Kernel(function, (engine, module), address)


def _free(engine: Any, context: Any) -> None:
    """Close the engine before its context, or its module is freed twice.

    Python's cycle collector keeps no such order, and gets any kernel that a traceback holds.
    """
    engine.close()
    context.close()
