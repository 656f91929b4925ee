import gc
import weakref

import numpy as np

from propagate import calc
from propagate_kernels import cache
from propagate_kernels.cpu import compiler


def test_the_kernels_that_were_used_last_are_kept_and_the_others_freed(monkeypatch):
    monkeypatch.setattr(cache, "MOST_KERNELS", 3)
    monkeypatch.setattr(compiler, "_compiled", cache.KernelCache())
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
