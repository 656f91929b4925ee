"""IEEE arithmetic on a thread where another library has asked to flush subnormals to zero.

Merely loading one that was built with -ffast-math can do that, and new threads inherit it.
"""

import functools
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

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


@contextmanager
def with_subnormals() -> Iterator[None]:
    """Compute with subnormals on this thread, and put its own setting back afterwards."""
    if not flushes_subnormals():
        yield
        return
    swap, usual = _swapper()
    theirs = swap(usual)
    try:
        yield
    finally:
        swap(theirs)


@functools.cache
def _swapper() -> tuple[Callable[[int], int], int]:
    """A function that sets the thread's mode and gives the old one, and the usual mode."""
    from propagate_kernels.cpu.compiler import compiled
    from propagate_kernels.errors import KernelError

    if (found := _BY_MACHINE.get(platform.machine().lower())) is None:
        raise KernelError("another library has set this processor to flush subnormals to zero.")
    source, usual_mode = found
    kernel = compiled(source, lambda lanes: source)

    def swap(mode: int) -> int:
        modes = np.array([mode, 0], np.int64)
        kernel.function(modes.ctypes.data)
        return int(modes[1])

    return swap, usual_mode
