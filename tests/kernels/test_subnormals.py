"""Another library's flush-to-zero setting changes no bit, and is left as it was."""

import platform

import numpy as np
import pytest

import propagate
from propagate_kernels.cpu import compiler
from tests.support import assert_same_bits, read, write

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's MXCSR")

FLUSH_RESULTS, FLUSH_OPERANDS = 0x8000, 0x40


@pytest.mark.parametrize("flags", [FLUSH_RESULTS, FLUSH_OPERANDS, FLUSH_RESULTS | FLUSH_OPERANDS])
def test_subnormals_survive(flags):
    depth = np.linspace(40, 52, 4000, dtype="f4").reshape(40, 100)
    write("a.tif", depth)
    tiny = propagate.transmittance(optical_depth=depth)
    assert ((tiny > 0) & (tiny < np.finfo("f4").tiny)).sum() > 1000
    scalar = np.float32(1e-40)
    swap, usual = compiler._swapper()
    before = swap(usual | flags)
    try:
        assert compiler.flushes_subnormals()
        again = propagate.transmittance(optical_depth=depth)
        scaled = propagate.calc("a * 1e20 * 1e10", a=tiny)
        from_scalar = propagate.calc("a * b", a=np.ones(1, "f4"), b=scalar)
        report = propagate.save(
            propagate.transmittance(optical_depth="a.tif"), "t.tif", verify="full"
        )
    finally:
        left = swap(before)
    assert left & ~0x3F == usual | flags  # the low six bits record exceptions
    assert_same_bits(again, tiny)
    assert_same_bits(scaled, propagate.calc("a * 1e20 * 1e10", a=tiny))
    assert_same_bits(read("t.tif"), tiny.astype(float))
    assert report.passed
    assert from_scalar == scalar
