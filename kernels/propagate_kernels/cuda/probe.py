"""Hand out a CUDA kernel only once it has given the CPU's bits on a fixed probe."""

import math
import platform
from collections.abc import Sequence
from typing import NoReturn

import cupy
import numpy as np

from propagate_kernels.calls import KernelCache
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.cuda.availability import versions
from propagate_kernels.cuda.kernels import CudaKernel, CudaLaunch, Variant
from propagate_kernels.device import Disagreement
from propagate_kernels.graph import DeviceArray, Table

_LENGTH = 1031  # odd, so that the word kernel's tail runs
_TABLE_LENGTH = 2**14  # holds most indices that ordinary values and small strides give
_JUNK = 0xA5
_LAYERS = 5

_trusted: KernelCache[CudaKernel] = KernelCache()


def trusted_kernel(launch: CudaLaunch) -> CudaKernel:
    """The kernel for a launch, probed with its scalars if it is new."""
    variant, operands, _ = launch

    def probed() -> CudaKernel:
        kernel = CudaKernel(variant)
        scalars = {k: operands[k] for k, kind in enumerate(variant.layouts) if kind == "scalar"}
        _probe(kernel, scalars)
        _probe(kernel, _near_one(scalars))
        if variant.listing.tables:
            _probe(kernel, _for_small_tables(scalars))
        return kernel

    return _trusted.get((cupy.cuda.runtime.getDevice(), variant), probed)


def _near_one(scalars: dict[int, DeviceArray]) -> dict[int, DeviceArray]:
    """Scales of order 1, with which even 8-bit codes reach subnormal results."""
    return {
        k: np.copysign(1 + k / 16, value).astype(value.dtype) if value.dtype.kind == "f" else value
        for k, value in scalars.items()
    }


def _for_small_tables(scalars: dict[int, DeviceArray]) -> dict[int, DeviceArray]:
    """A real window's origin and size would put every index outside the probe's tables."""
    varied = _near_one(scalars)
    return {
        k: value.dtype.type(100 if value > 0 else 0) if value.dtype.kind in "iu" else value
        for k, value in varied.items()
    }


def _values(
    dtype: np.dtype[np.generic], size: int, scalars: Sequence[DeviceArray], seed: int
) -> DeviceArray:
    """Ordinary values, the type's extremes, and the scalars, among which are the nodata codes."""
    random = np.random.default_rng(seed)
    values = np.exp(random.uniform(0, np.log(127), size))
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            values *= random.choice([1, 1, 1, 0.01, -1, 1e-40, 1e30], size)
            special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
        else:
            limits = np.iinfo(dtype.str)
            special = np.array([0, limits.min, limits.max], dtype)
        special = np.concatenate([special, *(np.ravel(x).astype(dtype) for x in scalars)])
        values = values.astype(dtype)
    values[random.choice(size, size // 8)] = random.choice(special, size // 8)
    return values


def _upload(array: DeviceArray, layout: str) -> DeviceArray:
    if layout == "scalar":
        return array
    if layout == "table":
        return Table(cupy.asarray(array.entries))
    if layout == "contiguous":
        return cupy.asarray(array)
    return cupy.asarray(np.repeat(array, 2, axis=-1))[..., ::2]


def _download(array: DeviceArray, layout: str) -> DeviceArray:
    return array.get() if layout == "contiguous" else array.base.get()[..., ::2]


def _probe(kernel: CudaKernel, scalars: dict[int, DeviceArray]) -> None:
    listing, _, ndim, layouts, states = kernel.variant
    shape, layered = (*(1,) * (ndim - 2), 3, _LENGTH)[-ndim:], kernel.variant.layered
    size, numbers = math.prod(shape), list(scalars.values())
    args: list[DeviceArray] = []
    for k, dtype in enumerate(map(np.dtype, listing.argument_dtypes)):
        if k in scalars:
            args.append(scalars[k])
        elif k in listing.tables:
            args.append(Table(_values(dtype, _TABLE_LENGTH, numbers, k)))
        elif k in layered:
            args.append(_values(dtype, _LAYERS * size, numbers, k).reshape(_LAYERS, *shape))
        else:
            args.append(_values(dtype, size, numbers, k).reshape(shape))
    outs = [args[k] for k in states] or [
        np.full(size * int(dtype[1]), _JUNK, "u1").view(dtype).reshape(shape)
        for dtype in listing.output_dtypes
    ]
    operands = list(map(_upload, [*args, *outs], layouts))
    layers = (_LAYERS, *(operands[k].strides[0] for k in layered)) if states else ()
    counters = cupy.zeros(len(listing.counters), "u8") if listing.counters else None
    kernel(CudaLaunch(kernel.variant, _layer(operands, layered, 0), layers), counters)
    cupy.cuda.get_current_stream().synchronize()
    results = list(map(_download, operands[len(args) :], layouts[len(args) :]))
    counts = [] if counters is None else counters.get().tolist()

    by_layer = [
        CpuDevice().launch(listing, _layer(args, layered, layer), outs)
        for layer in range(_LAYERS if states else 1)
    ]
    expected_counts = list(map(sum, zip(*by_layer, strict=True)))
    for index, (result, expected) in enumerate(zip(results, outs, strict=True)):
        bits = f"u{expected.itemsize}"
        both_nan = np.isnan(result) & np.isnan(expected)
        wrong = (result.view(bits) != expected.view(bits)) & ~both_nan
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            plain = [arg for arg in _layer(args, layered, 0) if not isinstance(arg, Table)]
            inputs = [np.broadcast_to(arg, shape)[at].item() for arg in plain]
            _refuse(
                kernel.variant,
                f"{wrong.sum()} of {size} pixels of output {index} differ; for arguments {inputs} "
                f"the GPU gave {result[at].item()!r} and the CPU {expected[at].item()!r}",
            )
    if counts != expected_counts:
        _refuse(kernel.variant, f"the GPU counted {counts} and the CPU {expected_counts}")


def _layer(operands: list[DeviceArray], layered: list[int], layer: int) -> list[DeviceArray]:
    return [operand[layer] if k in layered else operand for k, operand in enumerate(operands)]


def _refuse(variant: Variant, finding: str) -> NoReturn:
    steps = " ".join(f"{step.op}:{step.dtype}" for step in variant.listing.steps)
    kind = "in order" if variant.states else "words" if variant.words else "plain"
    refuse(
        f"{finding}\n  kernel: {kind}, {variant.shape}, {variant.ndim}-D, {variant.layouts}\n"
        f"  steps: {steps}"
    )


def refuse(finding: str) -> NoReturn:
    raise Disagreement(
        "a CUDA kernel disagrees with the CPU on its self-test, so it was not used. "
        'Run with `backend="cpu"`, and paste this into a bug report:\n'
        f"  {finding}\n"
        f"  CuPy {versions()}, sm_{cupy.cuda.Device().compute_capability}, "
        f"NumPy {np.__version__}, {platform.platform()}"
    )
