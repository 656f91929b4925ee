"""The probe and the simulation notice what they are there to notice."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import propagate
from propagate_kernels.calls import KernelCache
from propagate_kernels.device import KernelError
from tests.kernels.graphs import attenuation, sample
from tests.support import assert_same_bits

SOURCE_BUGS = {
    "flushed subnormals": ("mul.rn.f32", "mul.rn.ftz.f32"),
    "unwritten tail": ("j < pixels;", "j < pixels - 1;"),
    "lanes in the wrong order": ("out0_word.lane[j]", "out0_word.lane[3 - j]"),
    "lost mask": (" == ", " > 70000 + "),
}


def inputs(seed):
    """New ones for every test: a pool may hand back an earlier test's correct answer."""
    return sample("u2", 1003, seed), sample("u1", 1003, seed + 1)


@pytest.mark.parametrize("bug", SOURCE_BUGS)
def test_the_probe_refuses_a_wrong_kernel(cupy, monkeypatch, bug):
    from propagate_kernels.cuda import kernels, probe

    real = kernels.emit_words

    def planted(*args):
        source = real(*args)
        wrong = type(source)(*(text.replace(*SOURCE_BUGS[bug]) for text in source))
        assert wrong != source
        return wrong

    monkeypatch.setattr(probe, "_trusted", KernelCache())
    monkeypatch.setattr(kernels, "emit_words", planted)
    with pytest.raises(KernelError, match=r"(?s)bug report.*the GPU gave.*CuPy \d+.*NVRTC"):
        attenuation(*inputs(10), "cuda")


def test_the_probe_refuses_arguments_in_the_wrong_order(cupy, monkeypatch):
    from propagate_kernels.cuda import kernels, probe

    real = kernels.CudaKernel.__call__

    def swapped(self, launch, counts):
        operands = list(launch.operands)
        a, b, *_ = (k for k, x in enumerate(operands) if isinstance(x, np.float32))
        operands[a], operands[b] = operands[b], operands[a]
        return real(self, launch._replace(operands=operands), counts)

    monkeypatch.setattr(probe, "_trusted", KernelCache())
    monkeypatch.setattr(kernels.CudaKernel, "__call__", swapped)
    with pytest.raises(KernelError, match="disagrees with the CPU"):
        attenuation(*inputs(20), "cuda")


def test_a_missing_synchronisation_gives_wrong_data(cupy, simulated, monkeypatch):
    attenuation(*inputs(30), "cuda")
    monkeypatch.setattr(cupy.cuda.Stream, "synchronize", lambda self: None)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(attenuation(*inputs(32), "cuda"), attenuation(*inputs(32)))


def test_a_launch_on_another_stream_gives_wrong_data(cupy, simulated, monkeypatch):
    from propagate_kernels.cuda.streaming import CudaDevice

    attenuation(*inputs(40), "cuda")
    real, other = CudaDevice.launch, cupy.cuda.Stream(non_blocking=True)

    def astray(self, *args):
        with other:
            return real(self, *args)

    monkeypatch.setattr(CudaDevice, "launch", astray)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(attenuation(*inputs(42), "cuda"), attenuation(*inputs(42)))


def test_a_buffer_that_is_reused_before_its_copy_has_ended_gives_wrong_data(
    cupy, simulated, monkeypatch, limit
):
    from propagate_kernels.cuda import streaming

    limit(reduced_block_on_gpu=1003)
    monkeypatch.setattr(streaming, "BATCH_BYTES", 1)

    def total(seed, backend):
        maps = da.from_array(sample("u2", (9, 1003), seed), (1, 1003))
        lazy = propagate.reduce(propagate.calc("a", a=maps, backend=backend), "sum", over=0)
        return lazy.compute(scheduler="synchronous")

    assert_same_bits(total(60, "cuda"), total(60, "cpu"))
    monkeypatch.setattr(cupy.cuda.Event, "synchronize", lambda self: None)
    with pytest.raises(propagate.VerificationError):
        total(61, "cuda")


def test_a_helper_on_another_stream_gives_wrong_data(cupy, simulated, monkeypatch, limit):
    limit(reduced_block_on_gpu=1003)
    maps = xr.DataArray(
        da.from_array(sample("u2", (9, 2, 1003), 70), 1003), dims=("band", "y", "x")
    )
    total = propagate.reduce(propagate.calc("a", a=maps, backend="cuda"), "sum")
    assert propagate.save(total, "t.tif", num_threads=3).passed
    other = cupy.cuda.Stream(non_blocking=True)
    monkeypatch.setattr("propagate.executors.threads.adopt_gpu", other.use)
    with pytest.raises(propagate.VerificationError):
        propagate.save(total, "u.tif", num_threads=3)
    cupy.cuda.runtime.deviceSynchronize()


def test_the_probe_refuses_layers_that_are_left_out(cupy, monkeypatch):
    from propagate_kernels.cuda import kernels, probe

    def planted(*args, real=kernels.emit_in_order):
        source = real(*args)
        return source._replace(operation=source.operation.replace("layer = 0", "layer = 1"))

    monkeypatch.setattr(probe, "_trusted", KernelCache())
    monkeypatch.setattr(kernels, "emit_in_order", planted)
    with pytest.raises(propagate.PropagateError, match=r"(?s)disagrees with the CPU.*in order"):
        propagate.reduce(cupy.ones((4, 5), "f4"), "sum", over=0)


def test_wrong_extremes_are_refused(cupy, monkeypatch):
    from propagate_kernels.cuda import extremes

    extremes._trusted.cache_clear()
    monkeypatch.setattr(extremes, "BODY", extremes.BODY.replace("bits < 0 ?", "false ?"))
    with pytest.raises(propagate.PropagateError, match="found the extremes"):
        propagate.verify(propagate.transmittance, kappa=0.1, path=cupy.ones(3, "f4"))


def test_words_read_from_a_misaligned_address_are_a_fault(cupy, simulated):
    from propagate_kernels.cuda.kernels import CudaKernel, arrange
    from propagate_kernels.graph import F32, argument, flatten

    codes, out = cupy.asarray(inputs(50)[0]), cupy.empty(1000, "f4")
    launch = arrange(flatten([argument(codes).to("i4").to(F32)])[0], [codes[:1000]], [out])
    CudaKernel(launch.variant)(launch._replace(operands=[codes[1:1001], out]), None)
    cupy.cuda.runtime.deviceSynchronize()
    assert simulated.errors.pop() == "propagate_words used a misaligned address"


def test_an_unknown_instruction_stops_the_translation():
    from tests.cuda.simulation.instructions import Instruction

    for text in ("ex2.approx.f32 %f1, %f2", "add.rz.f32 %f1, %f2, %f3", "bar.sync 0"):
        with pytest.raises(NotImplementedError):
            Instruction(text).to_c()
