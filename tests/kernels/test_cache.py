import gc
import subprocess
import sys
import weakref

import numpy as np

from propagate import calc
from propagate_kernels import calls
from propagate_kernels.cpu import compiler


def test_the_kernels_that_were_used_last_are_kept_and_the_others_freed(monkeypatch):
    monkeypatch.setattr(calls, "MOST_KERNELS", 3)
    monkeypatch.setattr(compiler, "_compiled", calls.KernelCache())
    engines, real = [], compiler._compile

    def watched(source, optimised):
        kernel = real(source, optimised)
        engines.append(weakref.ref(kernel.engine[0]))
        return kernel

    monkeypatch.setattr(compiler, "_compile", watched)
    for terms in range(2, 10):
        assert calc("-a", a=np.ones(4)).tolist() == [-1] * 4
        assert calc("+".join("a" * terms), a=np.ones(4)).tolist() == [terms] * 4
    gc.collect()
    assert [engine() is not None for engine in engines] == [True, *[False] * 6, True, True]


COLLECT_KERNELS = """
import gc
from propagate_kernels.cpu import compiler

compiler.host()
for number in range(50):
    ir = "define void @kernel(ptr %table) { ret void }"
    cycle = [compiler._compile(ir, ir.strip if number % 2 else None)]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""


def test_the_cycle_collector_can_free_a_kernel():
    """In a process of its own, because freeing the parts in the wrong order crashes."""
    run = subprocess.run([sys.executable, "-c", COLLECT_KERNELS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
