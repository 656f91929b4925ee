"""What NVRTC makes of the kernels, with CuPy's own source and options."""

import re

import numpy as np
import pytest

import propagate
from propagate_kernels.calls import KernelCache
from tests.kernels.graphs import attenuation, sample

UNSAFE = re.compile(r"\S*\.(?:ftz|approx|full)\b\S*|\b(?:mul|add|sub|mad|div)\.f(?:32|64)")


@pytest.fixture
def compile_for(cupy, monkeypatch):
    """Records the compilations of a word, a plain and a float64 kernel, to repeat them."""
    from cupy.cuda import compiler

    from propagate_kernels.cuda import probe

    seen, real = [], compiler._NVRTCProgram.compile

    def record(program, options=(), *args, **kwargs):
        if "propagate_" in program.src:
            seen.append((program.src, [option for option in options if "-arch" not in option]))
        return real(program, options, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(probe, "_trusted", KernelCache())
        patch.setattr(compiler._NVRTCProgram, "compile", record)
        # A comment that no cache has seen makes CuPy compile afresh.
        unseen = f"// {np.random.default_rng().integers(2**63)}\n"
        original = cupy.ElementwiseKernel
        patch.setattr(
            cupy,
            "ElementwiseKernel",
            lambda **k: original(**k | {"preamble": unseen + k["preamble"]}),
        )
        attenuation(sample("u2", 64), sample("u1", 64), "cuda")
        formula = "where(x > 1, log(x) ** sin(x), sqrt(x) / expm1(tan(x)) - log10(x) + cos(x))"
        propagate.calc(formula, x=np.ones(5, "f4"), backend="cuda")
        propagate.boltzmann("1 eV", temperature=(np.full(5, 300, "i4"), "K"), backend="cuda")
    assert len(seen) == 3

    def build(architecture, method):
        return [
            compiler._NVRTCProgram(source, method=method).compile(
                (*options, f"-arch={architecture}")
            )[0]
            for source, options in seen
        ]

    return build


def test_kernels_become_cubins_and_their_ptx_rounds_every_step(compile_for):
    for capability in (75, 80, 90, 120):
        assert [cubin[:4] for cubin in compile_for(f"sm_{capability}", "cubin")] == [b"\x7fELF"] * 3
        listings = [ptx.decode() for ptx in compile_for(f"compute_{capability}", "ptx")]
        assert all("fma.rn.f32" in ptx for ptx in listings)
        assert [UNSAFE.findall(ptx) for ptx in listings] == [[]] * 3
        assert re.search(r"st\.global\.v4\.[bfu]32", listings[0])


@pytest.mark.parametrize("line", ["mul.ftz.f32 a", "ex2.approx.f32 a", "mul.f32 a", "add.f64 a"])
def test_the_search_finds_unsafe_arithmetic(line):
    assert UNSAFE.search(line)
