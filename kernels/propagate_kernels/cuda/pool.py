"""The radius max-pool in CUDA: a thread for each query and channel, with channels side by side.

Points are sorted into cells on the host. Features that are on the GPU stay there.
"""

from __future__ import annotations

import functools
from typing import Any

import cupy
import numpy as np

from propagate_kernels.cuda.availability import versions
from propagate_kernels.cuda.streaming import CudaDevice
from propagate_kernels.errors import KernelError
from propagate_kernels.graph import DeviceArray
from propagate_kernels.points.pool import Search, bits_of, limits_of, pool_on_cpu

_MOST_THREADS = 2**25
_MOST_QUERIES = 2**18

_PARAMETERS = (
    "raw float64 points, raw int64 point_rows, raw T features, raw float64 queries, "
    "raw int64 query_rows, raw int64 runs, int64 channels, float64 limit, T empty"
)
_BODY = """
const T magnitude = {magnitude}LL, none = -magnitude - 1;
const long long query = i / channels, channel = i % channels;
T best = none;
for (long long run = query * {run_count}; run < (query + 1) * {run_count}; run++) {{
  const long long stop = runs[2 * run + 1];
  for (long long point = runs[2 * run]; point < stop; point++) {{
    double squared = 0;
    for (int k = 0; k < {ndim}; k++) {{
      const double step = __dsub_rn(points[point * {ndim} + k], queries[query * {ndim} + k]);
      squared = __dadd_rn(squared, __dmul_rn(step, step));
    }}
    if (squared <= limit) {{
      const T bits = features[point_rows[point] * channels + channel];
      const T value = bits < 0 ? bits ^ magnitude : bits;
      if ((bits & magnitude) <= {infinity}LL && value > best) best = value;
    }}
  }}
}}
out[query_rows[query] * channels + channel] =
    best == none ? empty : best < 0 ? best ^ magnitude : best;
"""


def pool_on_gpu(
    search: Search, features: DeviceArray, count: int, empty: float, resident: bool
) -> DeviceArray:
    """As `pool_on_cpu`. With `resident`, the result stays on the GPU."""
    ndim = search.points.positions.shape[1]
    kernel = _trusted(cupy.cuda.runtime.getDevice(), ndim, features.dtype)
    return _launched(kernel, search, features, count, empty, resident)


def _launched(
    kernel: Any, search: Search, features: DeviceArray, count: int, empty: float, resident: bool
) -> DeviceArray:
    device, channels = CudaDevice(resident), features.shape[1]
    empty_bits = bits_of(np.array(empty, features.dtype))[()]
    with device.session():
        on_gpu = cupy.ascontiguousarray(device.load(features))
        points = [device.load(one.ravel()) for one in search.points[1:]]
        out = cupy.full((count, channels), empty_bits, empty_bits.dtype)
        for part in search.parts(max(1, min(_MOST_QUERIES, _MOST_THREADS // channels))):
            queries = search.queries_in(part)
            kernel(
                *points,
                bits_of(on_gpu).ravel(),
                *(device.load(one.ravel()) for one in queries),
                channels,
                search.limit,
                empty_bits,
                out.ravel(),
                size=len(queries.rows) * channels,
            )
        return device.fetch(out.view(features.dtype))


@functools.cache
def _trusted(gpu: int, ndim: int, dtype: np.dtype[Any]) -> Any:
    """The kernel, once it has given the CPU's bits on ties, gaps and special values."""
    magnitude, infinity = limits_of(dtype)
    body = _BODY.format(
        ndim=ndim, run_count=3 ** (ndim - 1), magnitude=magnitude, infinity=infinity
    )
    kernel = cupy.ElementwiseKernel(_PARAMETERS, "raw T out", body, "radius_max")
    random = np.random.default_rng(0)
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
    features = random.choice([*special, *-random.random(30)], (600, 5)).astype(dtype)
    for step, origin in ((0.1, 0.0), (1.0, 2.0**40)):  # ties that round, and ties beyond float32
        points, queries = random.integers(0, 200 // ndim**2, (2, 2, 300, ndim)) * step + origin
        search = Search.of(points, queries, 3 * step)
        found = _launched(kernel, search, features, 600, 7.0, resident=False)
        wrong = bits_of(found) != bits_of(pool_on_cpu(search, features, 600, 7.0, threads=1))
        if wrong.any():
            raise KernelError(
                "the CUDA kernel of radius_max disagrees with the CPU on its self-test, so it was "
                'not used. Run with `backend="cpu"`, and paste this into a bug report:\n'
                f"  {wrong.sum()} of {wrong.size} values differ, for {dtype} in {ndim} dimensions\n"
                f"  CuPy {versions()}, sm_{cupy.cuda.Device().compute_capability}"
            )
    return kernel
