import ctypes
import mmap
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from propagate.numerics.encoding import Encoding
from propagate_kernels.calls import KernelCache
from propagate_kernels.cpu import compiler
from propagate_kernels.cpu.emitter import Access, emit
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.graph import F32, F64, Expr, argument, flatten
from propagate_kernels.lowering import lower
from propagate_kernels.quantization import quantize
from tests.kernels.graphs import DTYPES, attenuation, decoded, run, sample
from tests.support import assert_same_bits

VIEWS = {
    "transposed": lambda a: a.T.copy().T,
    "reversed": lambda a: a[..., ::-1].copy()[..., ::-1],
    "strided": lambda a: np.repeat(a, 3, -1)[..., ::3],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "misaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["u2", "i8", "f2", "f4", "f8"])
def test_the_layout_in_memory_changes_no_bit(view, dtype):
    x, y = sample(dtype, (3, 5, 37)), sample("u1", (3, 5, 37), 1)
    before = x.copy()
    assert_same_bits(attenuation(VIEWS[view](x), y), attenuation(x, y))
    assert x.tobytes() == before.tobytes()


@given(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=19))
def test_any_shapes_broadcast_as_in_numpy(shapes):
    x, y = (sample("u2", shape, k) for k, shape in enumerate(shapes.input_shapes))
    flat = [np.broadcast_to(a, shapes.result_shape).ravel() for a in (x, y)]
    assert_same_bits(attenuation(x, y), attenuation(*flat).reshape(shapes.result_shape))


@pytest.mark.skipif(sys.platform == "win32", reason="uses mprotect")
@given(st.integers(1, 70))
def test_the_tail_touches_nothing_past_its_buffers(length):
    def against_a_wall(dtype):
        pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), "u1")
        wall = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(wall, mmap.PAGESIZE, 0) == 0
        return pages[: mmap.PAGESIZE].view(dtype)[-length:]

    codes, out = against_a_wall("u1"), against_a_wall("f4")
    codes[:] = np.arange(length)
    program, _ = flatten([argument(codes).to("i4").to(F32)])
    CpuDevice().launch(program, [codes], [out])
    np.testing.assert_array_equal(out, np.arange(length))


def test_other_scales_and_threads_share_one_compilation(monkeypatch):
    compilations, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compiled", KernelCache())
    monkeypatch.setattr(
        compiler, "_compile", lambda ir, optimised: compilations.append(ir) or real(ir, optimised)
    )
    x = np.full(100, 3, "u2")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: attenuation(x, x, scale=0.01 * k)[0], range(2, 10)))
    assert len(set(results)) == 8
    assert len(compilations) == 1


def test_sums_and_quotients_keep_subnormals():
    x = np.array([1e-45, 3e-39, -1e-40] * 11, "f4")
    assert_same_bits(run((argument(x) + argument(x)) / 2.0, x.shape), x)


@pytest.mark.parametrize(
    ("triple", "cpu"),
    [
        ("x86_64-linux-gnu", "x86-64"),
        ("x86_64-linux-gnu", "haswell"),
        ("aarch64-linux-gnu", "generic"),
    ],
)
def test_other_processors_need_no_outside_symbol_but_fmaf(triple, cpu):
    outputs = []
    for dtype in DTYPES:
        value = decoded(np.zeros(1, dtype), Encoding(masked=((1, 2),)))
        wide = decoded(np.zeros(1, dtype), Encoding(2, 3), F64)
        outputs += [(value / value).sqrt(), -abs(wide / wide).sqrt()]
    outputs += [
        Expr(name, F32, (outputs[0],) * (1 + (name in ("power", "arctan2")))) for name in FUNCTIONS
    ]
    code, saturated = quantize(outputs[0], "u2", 1.0, 0.0, (0, 9), 10)
    program = lower(flatten([*outputs, code], [saturated])[0])
    accesses = [Access("contiguous", dtype[1] != "1") for dtype in program.argument_dtypes]
    accesses += [Access("contiguous")] * len(program.outputs)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, reloc="pic", codemodel="small"
    )
    assembly = machine.emit_assembly(llvm.parse_assembly(emit(program, accesses, 3, 8)))
    called = set(re.findall(r"^\s+(?:callq?|bl)\s+\*?(\w+)", assembly, re.MULTILINE))
    assert called == ({"fmaf"} if cpu == "x86-64" else set())
