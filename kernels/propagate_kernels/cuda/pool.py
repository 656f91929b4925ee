"""The radius max-pool in CUDA, of which only a sample of the points is ever seen on the host.

Each point puts itself at the head of a list for its cell, which is found by a hash. Then a thread
for each query and channel walks the lists of the cells around it. Cells that share a list only add
candidates, and the order within a list changes no maximum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from propagate_kernels.calls import Graph, call_for
from propagate_kernels.cuda.availability import current_gpu, versions
from propagate_kernels.cuda.kernels import THREADS, USUAL_THREADS, is_narrow, widened
from propagate_kernels.cuda.probe import refuse
from propagate_kernels.cuda.streaming import CudaDevice, cuda_errors
from propagate_kernels.device import Choice, Chooser, LaunchShape, usual_shape
from propagate_kernels.evaluation import launch_on
from propagate_kernels.graph import F64, DeviceArray, Expr
from propagate_kernels.points.pool import FARTHEST, Cells, Pooling, bits_of, limits_of, pool_on_cpu
from propagate_kernels.sweep import Results, junk_array

_MOST_THREADS = 2**25

_CELLS = "float64 x, float64 y, float64 z, float64 side, int64 lists, int64 per_batch"
"""The cells' middle and side; the lists of a batch, a power of two; its points or its queries."""
_PREAMBLE = """
// Gives false for a position that is not finite.
__device__ bool find_cell(const double* position, double x, double y, double z, double side,
                          long long* cell) {{
  const double middle[] = {{x, y, z}};
  bool is_finite = true;
  for (int k = 0; k < {ndim}; k++) {{
    is_finite &= fabs(position[k]) <= 1.7976931348623157e308;
    const double cells = side > 1e150 ? 0 : __ddiv_rn(__dsub_rn(position[k], middle[k]), side);
    cell[k] = __double2ll_rd(fmin(fmax(cells, -{farthest}.0), {farthest}.0));
  }}
  return is_finite;
}}

// Cells side by side get lists side by side.
__device__ long long list_of(long long column, long long row, long long plane, long long lists) {{
  return (column + ((row * 0x9E3779B97F4A7C15ull + plane * 0xC2B2AE3D27D4EB4Full) >> 24))
      & (lists - 1);
}}
"""
_BIN_PARAMETERS = f"raw float64 points, {_CELLS}", "raw uint64 heads, raw uint64 links"
"""A head or a link is a point's number plus 1, and 0 ends a list."""
_BIN = """
long long cell[3] = {};
if (find_cell(&points[i * NDIM], x, y, z, side, cell)) {
  const long long list = i / per_batch * lists + list_of(cell[0], cell[1], cell[2], lists);
  links[i] = atomicExch(&heads[list], (unsigned long long)i + 1);
}
"""
_POOL_PARAMETERS = (
    "raw float64 points, raw uint64 heads, raw uint64 links, raw T features, raw float64 queries, "
    f"{_CELLS}, int64 first_query, int64 channels, float64 limit, T empty",
    "raw T out",
)
BODY = """
const T magnitude = {magnitude}LL, none = -magnitude - 1;
const long long query = first_query + i / channels, channel = i % channels;
const double* centre = &queries[query * {ndim}];
T best = none;
long long cell[3] = {{}};
const int around = find_cell(centre, x, y, z, side, cell) ? {around} : 0;
for (int k = 0; k < around; k++) {{
  const long long plane = {ndim} > 2 ? cell[2] + k / 9 - 1 : 0;
  const long long list = list_of(cell[0] + k % 3 - 1, cell[1] + k / 3 % 3 - 1, plane, lists);
  for (long long link = heads[query / per_batch * lists + list]; link; link = links[link - 1]) {{
    double squared = 0;
    for (int axis = 0; axis < {ndim}; axis++) {{
      const double step = __dsub_rn(points[(link - 1) * {ndim} + axis], centre[axis]);
      squared = __dadd_rn(squared, __dmul_rn(step, step));
    }}
    if (squared <= limit) {{
      const T bits = features[(link - 1) * channels + channel];
      const T value = bits < 0 ? bits ^ magnitude : bits;
      if ((bits & magnitude) <= {infinity}LL && value > best) best = value;
    }}
  }}
}}
out[query * channels + channel] = best == none ? empty : best < 0 ? best ^ magnitude : best;
"""


class _Kernels(NamedTuple):
    bin: Any
    pool: Any


KernelsFor = Callable[[bool], _Kernels]
"""Gives the kernels for huge arrays if its argument is true, and else those for small ones."""


def pool_on_gpu(problem: Pooling, resident: bool, chooser: Chooser | None = None) -> DeviceArray:
    """As `pool_on_cpu`. With `resident`, the result stays on the GPU."""
    threads = (chooser or usual_shape)(_choice(problem)).width
    return _launched(_trusted_for(problem), problem, resident, threads)


def _trusted_for(problem: Pooling) -> KernelsFor:
    gpu, ndim = cupy.cuda.runtime.getDevice(), problem.points.shape[-1]
    return functools.partial(_trusted, gpu, ndim, problem.features.dtype)


def _choice(problem: Pooling) -> Choice:
    kernel = "radius_max", problem.points.shape[-1], problem.features.dtype.name
    shapes = tuple(LaunchShape(threads, 1) for threads in THREADS)
    return Choice("cuda", current_gpu(), versions(), kernel, LaunchShape(USUAL_THREADS, 1), shapes)


def _in_float64(device: CudaDevice, positions: DeviceArray) -> DeviceArray:
    """Flat, and on the device. CuPy's own conversion would flush the subnormals of float32."""
    if positions.dtype.str[1:] == "f4":
        return launch_on(device, call_for(_widened, (positions,)), positions.shape)[0][0].ravel()
    return device.load_all([positions.astype(F64, copy=False)])[0].ravel()


def _widened(positions: Expr) -> Graph:
    return Graph([positions.to(F64)])


class _Binned:
    """A problem on the device, with its points in their lists, and room for its result."""

    def __init__(
        self, device: CudaDevice, problem: Pooling, kernels_for: KernelsFor, as_if_huge: bool
    ) -> None:
        self._problem, (batches, count, _) = problem, problem.points.shape
        cells, lists = Cells.around(problem.points, problem.radius), 2 << count.bit_length()
        self._cells = *(*cells.middle, 0.0)[:3], cells.side, lists
        self._empty = bits_of(np.array(problem.empty, problem.features.dtype))[()]
        self.out = device.empty(problem.shape, self._empty.dtype.str)
        self._arrays = [
            _in_float64(device, problem.points),
            cupy.zeros(batches * lists, "u8"),
            device.empty((batches * count,), "u8"),
            bits_of(device.load_all([problem.features])[0].ravel()),
            _in_float64(device, problem.queries),
        ]
        # CuPy compiles anew for each mix of small and huge arrays, so all go as one kind.
        self._is_huge = as_if_huge or not all(map(is_narrow, [*self._arrays, self.out]))
        self._arrays = list(map(widened, self._arrays)) if self._is_huge else self._arrays
        self._kernels, (points, heads, links, *_) = kernels_for(self._is_huge), self._arrays
        self._kernels.bin(points, *self._cells, count, heads, links, size=batches * count)

    def pool(self, threads: int) -> None:
        problem, (queries, channels) = self._problem, self.out.shape
        out = widened(self.out.ravel()) if self._is_huge else self.out.ravel()
        inputs = *self._arrays, *self._cells, problem.queries.shape[1]
        numbers = channels, problem.radius * problem.radius, self._empty
        for first in range(0, queries, at_once := max(1, _MOST_THREADS // channels)):
            size = min(at_once, queries - first) * channels
            self._kernels.pool(*inputs, first, *numbers, out, size=size, block_size=threads)


def _launched(
    kernels_for: KernelsFor,
    problem: Pooling,
    resident: bool,
    threads: int = USUAL_THREADS,
    as_if_huge: bool = False,
) -> DeviceArray:
    device = CudaDevice(resident)
    with device.session():
        binned = _Binned(device, problem, kernels_for, as_if_huge)
        binned.pool(threads)
        result = binned.out.view(problem.features.dtype)
        return result if resident else result.get()


class PoolTrial:
    """The max-pool as a sweep's `Trial`. Use it within the device's session."""

    def __init__(self, device: CudaDevice, problem: Pooling) -> None:
        self.choice, self._device, self._dtype = _choice(problem), device, problem.features.dtype
        self._binned = _Binned(device, problem, _trusted_for(problem), as_if_huge=False)

    def results(self, shape: LaunchShape, junk: int) -> Results:
        out = self._binned.out
        (self._binned.out,) = self._device.load_all([junk_array(out.shape, out.dtype.str, junk)])
        self._device.wait()
        self.repeat(shape, 1)
        return Results([self._binned.out.view(self._dtype).get()], [])

    def repeat(self, shape: LaunchShape, times: int) -> None:
        with cuda_errors():
            for _ in range(times):
                self._binned.pool(shape.width)
            cupy.cuda.get_current_stream().synchronize()


@functools.cache
def _trusted(gpu: int, ndim: int, dtype: np.dtype[Any], is_huge: bool) -> _Kernels:
    """The kernels, once they have given the CPU's bits on ties, gaps and special values."""
    magnitude, infinity = limits_of(dtype)
    preamble = _PREAMBLE.format(ndim=ndim, farthest=FARTHEST)
    body = BODY.format(ndim=ndim, around=3**ndim, magnitude=magnitude, infinity=infinity)
    binning = _BIN.replace("NDIM", str(ndim))
    kernels = _Kernels(
        cupy.ElementwiseKernel(*_BIN_PARAMETERS, binning, "radius_bins", preamble=preamble),
        cupy.ElementwiseKernel(*_POOL_PARAMETERS, body, "radius_max", preamble=preamble),
    )
    random = np.random.default_rng(0)
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
    features = random.choice([*special, *-random.random(30)], (600, 5)).astype(dtype)
    for step, origin in ((0.1, 0.0), (1.0, 2.0**40)):  # ties that round, and ties beyond float32
        points, queries = random.integers(0, 200 // ndim**2, (2, 2, 300, ndim)) * step + origin
        problem = Pooling(points, queries, features, 3 * step, 7.0)
        pooled = _launched(lambda _: kernels, problem, False, as_if_huge=is_huge)
        wrong = bits_of(pooled) != bits_of(pool_on_cpu(problem, threads=1))
        if wrong.any():
            refuse(f"{wrong.sum()} values of radius_max differ, for {dtype} in {ndim} dimensions")
    return kernels
