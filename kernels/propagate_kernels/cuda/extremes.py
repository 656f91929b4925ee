"""A result's least and greatest values, and how many it has, on the device.

Values are compared as integers that rise with them, so no subnormal is flushed. A counter starts at
zero and only rises, so the least value is kept as the greatest of the inverted ones.
"""

import functools
import math
from typing import Any

import cupy
import numpy as np

from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.cuda.kernels import MOST_BYTES, narrowed
from propagate_kernels.cuda.probe import refuse
from propagate_kernels.device import Extremes
from propagate_kernels.graph import DeviceArray
from propagate_kernels.points.pool import bits_of, limits_of

COUNTERS = 4
_THREADS = 2**15
"""There are no more, since each thread ends with up to four atomic operations."""
_SIGN = 2**63

_PARAMETERS = "raw T values, int64 size, int64 threads, int64 magnitude, int64 limit"
"""`limit` is a float's infinity. For integers, whose `magnitude` is 0, it is their nodata."""
BODY = """
unsigned long long valid = 0, infinite = 0, inverted_low = 0, high = 0;
for (long long k = i; k < size; k += threads) {
  const long long bits = values[k];
  if (magnitude ? (bits & magnitude) < limit : bits != limit) {
    const unsigned long long rank = (bits < 0 ? bits ^ magnitude : bits) ^ (1ull << 63);
    valid++;
    if (~rank > inverted_low) inverted_low = ~rank;
    if (rank > high) high = rank;
  }
  infinite += magnitude && (bits & magnitude) == limit;
}
if (valid) atomicAdd(&counts[0], valid);
if (infinite) atomicAdd(&counts[1], infinite);
if (inverted_low > counts[2]) atomicMax(&counts[2], inverted_low);
if (high > counts[3]) atomicMax(&counts[3], high);
"""


def launch(values: DeviceArray, nodata: int | None, counts: DeviceArray) -> None:
    """`values` are floats, or integers with a code for nodata."""
    _launch(_trusted(values.device.id, values.dtype), values, nodata, counts)


def _launch(kernel: Any, values: DeviceArray, nodata: int | None, counts: DeviceArray) -> None:
    flat = values.ravel() if nodata is not None else bits_of(values.ravel())
    if flat.nbytes > MOST_BYTES:
        for half in (flat[: flat.size // 2], flat[flat.size // 2 :]):
            _launch(kernel, half.view(values.dtype), nodata, counts)
    elif threads := min(_THREADS, flat.size):
        limits = limits_of(values.dtype) if nodata is None else (0, nodata)
        kernel(narrowed(flat), flat.size, threads, *limits, counts, size=threads)


def from_counts(counts: list[int], dtype: np.dtype[Any]) -> Extremes:
    valid, infinite, inverted_low, high = counts
    if not valid:
        return math.inf, -math.inf, 0, infinite
    ranks = [_SIGN - 1 - inverted_low, high - _SIGN]
    if dtype.kind == "f":
        bits = [rank ^ limits_of(dtype)[0] if rank < 0 else rank for rank in ranks]
        ranks = np.array(bits, f"i{dtype.itemsize}").view(dtype).tolist()
    return float(ranks[0]), float(ranks[1]), valid, infinite


@functools.cache
def _trusted(gpu: int, dtype: np.dtype[Any]) -> Any:
    """The kernel, once it has agreed with the CPU on each sign, and on special values."""
    kernel = cupy.ElementwiseKernel(_PARAMETERS, "raw uint64 counts", BODY, "propagate_extremes")
    nodata = None if dtype.kind == "f" else 7
    special = [np.nan, np.inf, -np.inf, 1e-44] if nodata is None else [nodata]
    random = np.random.default_rng(0)
    for sign in (1,) if dtype.kind == "u" else (1, -1):
        values = (sign * random.choice([*special, *range(8, 99)], 2 * _THREADS + 3)).astype(dtype)
        counts, expected = cupy.zeros(COUNTERS, "u8"), list[Extremes]()
        _launch(kernel, cupy.asarray(values), nodata, counts)
        CpuDevice().extremes(values, nodata, expected.append)
        if [on_gpu := from_counts(counts.get().tolist(), dtype)] != expected:
            refuse(f"of {dtype}, the GPU found the extremes {on_gpu} and the CPU {expected[0]}")
    return kernel
