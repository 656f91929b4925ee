"""The radius max-pool in CUDA: a thread for each query and channel, with channels side by side.

Points are sorted into cells on the host. Features that are on the GPU stay there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from propagate_kernels.cuda.availability import current_gpu, versions
from propagate_kernels.cuda.kernels import THREADS, USUAL_THREADS, is_narrow, widened
from propagate_kernels.cuda.streaming import CudaDevice, cuda_errors
from propagate_kernels.device import Choice, Chooser, Disagreement, LaunchShape
from propagate_kernels.graph import Array, DeviceArray
from propagate_kernels.points.pool import Search, bits_of, limits_of, pool_on_cpu
from propagate_kernels.sweep import Results, junk_array

KernelFor = Callable[[bool], Any]
"""Gives the kernel for small arrays, or for huge ones."""

_MOST_THREADS = 2**25
_MOST_QUERIES = 2**18

_PARAMETERS = (
    "raw float64 points, raw int64 point_rows, raw T features, raw float64 queries, "
    "raw int64 query_rows, raw int64 runs, int64 channels, float64 limit, T empty"
)
BODY = """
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
    search: Search,
    features: DeviceArray,
    count: int,
    empty: float,
    resident: bool,
    chooser: Chooser | None = None,
) -> DeviceArray:
    """As `pool_on_cpu`. With `resident`, the result stays on the GPU."""
    choice = _choice(search, features)
    threads = (chooser(choice) if chooser else choice.default).width

    def kernel_for(is_huge: bool) -> Any:
        return _trusted(cupy.cuda.runtime.getDevice(), _ndim(search), features.dtype, is_huge)

    return _launched(kernel_for, search, features, count, empty, resident, threads)


def _ndim(search: Search) -> int:
    return int(search.points.positions.shape[1])


def _choice(search: Search, features: DeviceArray) -> Choice:
    kernel = "radius_max", _ndim(search), features.dtype.name
    shapes = tuple(LaunchShape(threads, 1) for threads in THREADS)
    return Choice("cuda", current_gpu(), versions(), kernel, LaunchShape(USUAL_THREADS, 1), shapes)


class _OnGpu:
    """The points and their features."""

    def __init__(self, device: CudaDevice, search: Search, features: DeviceArray) -> None:
        self._device, self._search, self.channels = device, search, features.shape[1]
        self._features = bits_of(cupy.ascontiguousarray(device.load(features))).ravel()
        self._points = [device.load(point.ravel()) for point in search.points[1:]]

    def queries(self, part: slice) -> list[DeviceArray]:
        return [
            self._device.load(coordinate.ravel()) for coordinate in self._search.queries_in(part)
        ]

    def launch(
        self,
        kernel_for: KernelFor,
        queries: list[DeviceArray],
        empty_bits: Any,
        out: DeviceArray,
        threads: int,
        as_if_huge: bool = False,
    ) -> None:
        arrays = [*self._points, self._features, *queries, out.ravel()]
        # CuPy compiles anew for each mix of small and huge arrays, so all go as one kind.
        if is_huge := as_if_huge or not all(map(is_narrow, arrays)):
            arrays = list(map(widened, arrays))
        size = len(queries[1]) * self.channels
        numbers = self.channels, self._search.limit, empty_bits
        kernel_for(is_huge)(*arrays[:-1], *numbers, arrays[-1], size=size, block_size=threads)


def _launched(
    kernel_for: KernelFor,
    search: Search,
    features: DeviceArray,
    count: int,
    empty: float,
    resident: bool,
    threads: int = USUAL_THREADS,
    as_if_huge: bool = False,
) -> DeviceArray:
    device, channels = CudaDevice(resident), features.shape[1]
    empty_bits = bits_of(np.array(empty, features.dtype))[()]
    with device.session():
        cloud = _OnGpu(device, search, features)
        out = cupy.full((count, channels), empty_bits, empty_bits.dtype)
        for part in search.parts(max(1, min(_MOST_QUERIES, _MOST_THREADS // channels))):
            cloud.launch(kernel_for, cloud.queries(part), empty_bits, out, threads, as_if_huge)
        return device.fetch(out.view(features.dtype))


class PoolTrial:
    """For a sweep, within the device's session."""

    def __init__(self, device: CudaDevice, search: Search, features: Array, empty: float) -> None:
        self.choice, self._device, self._dtype = _choice(search, features), device, features.dtype
        gpu, self._cloud = cupy.cuda.runtime.getDevice(), _OnGpu(device, search, features)
        self._kernel_for = functools.partial(_trusted, gpu, _ndim(search), features.dtype)
        self._queries = self._cloud.queries(slice(None))
        self._empty = bits_of(np.array(empty, features.dtype))[()]
        self._size = len(search.queries.rows), features.shape[1]
        self._out = device.empty(self._size, self._empty.dtype.str)

    def results(self, shape: LaunchShape, junk: int) -> Results:
        self._out = self._device.load(junk_array(self._size, self._empty.dtype.str, junk))
        self._device.wait()
        self.repeat(shape, 1)
        return Results([self._device.fetch(self._out.view(self._dtype))], [])

    def repeat(self, shape: LaunchShape, times: int) -> None:
        with cuda_errors():
            for _ in range(times):
                self._cloud.launch(
                    self._kernel_for, self._queries, self._empty, self._out, shape.width
                )
        self._device.wait()


@functools.cache
def _trusted(gpu: int, ndim: int, dtype: np.dtype[Any], is_huge: bool) -> Any:
    """The kernel, once it has given the CPU's bits on ties, gaps and special values."""
    magnitude, infinity = limits_of(dtype)
    body = BODY.format(ndim=ndim, run_count=3 ** (ndim - 1), magnitude=magnitude, infinity=infinity)
    kernel = cupy.ElementwiseKernel(_PARAMETERS, "raw T out", body, "radius_max")
    random = np.random.default_rng(0)
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
    features = random.choice([*special, *-random.random(30)], (600, 5)).astype(dtype)
    for step, origin in ((0.1, 0.0), (1.0, 2.0**40)):  # ties that round, and ties beyond float32
        points, queries = random.integers(0, 200 // ndim**2, (2, 2, 300, ndim)) * step + origin
        search = Search.of(points, queries, 3 * step)
        pooled = _launched(lambda _: kernel, search, features, 600, 7.0, False, as_if_huge=is_huge)
        wrong = bits_of(pooled) != bits_of(pool_on_cpu(search, features, 600, 7.0, threads=1))
        if wrong.any():
            raise Disagreement(
                "the CUDA kernel of radius_max disagrees with the CPU on its self-test, so it was "
                'not used. Run with `backend="cpu"`, and paste this into a bug report:\n'
                f"  {wrong.sum()} of {wrong.size} values differ, for {dtype} in {ndim} dimensions\n"
                f"  CuPy {versions()}, sm_{cupy.cuda.Device().compute_capability}"
            )
    return kernel
