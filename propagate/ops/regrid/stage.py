"""The stage that puts another on a target grid, by one of the methods that both sides have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from propagate.engine.positions import CaseKey, Indices
from propagate.engine.program import Loaded
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Loader, Part, Placed, Stage
from propagate.limits import LIMITS
from propagate.numerics.arrays import DType
from propagate.numerics.encoding import Block
from propagate.numerics.functions import isnan, where
from propagate.numerics.interval import Interval
from propagate.ops.opening import ON_THE_LATTICE, Resampled
from propagate.ops.regrid.exact import areas, points
from propagate.ops.regrid.exact.points import SourcePixels
from propagate.ops.regrid.gather import gathered, shifted
from propagate.ops.regrid.geometry import Geometry
from propagate.ops.regrid.mesh import is_one_patch
from propagate.ops.regrid.positions import box_under, picks_in
from propagate.ops.regrid.request import TargetWindow
from propagate.ops.regrid.weights import area_weighted, outline_weighted, tent_weighted
from propagate.raster.indexing import Picks, Shape, grow
from propagate_kernels.graph import Expr

Method = Literal["shift", "nearest", "bilinear", "tent", "average", "sum"]
"""`shift` is any method on one lattice, and `tent` is `bilinear` that shrinks."""


class _MaskedByCentre(NamedTuple):
    """A mean, with nodata where the pixel that holds the centre has it."""

    mean: Any
    at_centre: Any

    def traced(self) -> Expr:
        mean: Expr = self.mean.traced()
        return mean.replace(self.at_centre.traced().isnan(), math.nan)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regrid(Resampled):
    source_dims: tuple[int, ...]
    """The source's dimension for each of its own."""
    geometry: Geometry
    method: Method
    is_costly = True

    @property
    def only_moves(self) -> bool:
        return self.method == "shift"

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source}

    @property
    def own_steps(self) -> float:
        """The methods that weigh many pixels run on the CPU in any case."""
        return {"nearest": 50, "bilinear": 150}.get(self.method, 0)

    @property
    def input_pixels(self) -> float:
        return self.factors[0] * self.factors[1]

    # The kernel's side

    def load(self, loader: Loader, placed: Placed, form: Form) -> Loaded:
        *stack, rows, columns = placed.placement.within(loader.region)
        source_form: Form = form if self._only_picks or self.method == "bilinear" else "float64"
        source_cases: set[CaseKey] = set()

        def read(case: CaseKey | None, on_device: bool, rows: Picks, columns: Picks) -> Block:
            part = Part(self.source, self.source_dims, (*stack, rows, columns))
            block, cases = loader.block_of(part, source_form, case, on_device=on_device)
            source_cases.update(cases)
            return block

        def resampled(case: CaseKey | None, form: Form) -> Any:
            shape = tuple(map(len, stack))
            depth = math.prod(shape) * self.source.values_per_pixel
            request = TargetWindow(
                geometry=self.geometry,
                stack=shape,
                rows=rows,
                columns=columns,
                form=form,
                integer_dtype=self.source.integer_dtype if form == "integer" else None,
                placement=placed.placement,
                read=partial(read, case, False),
                read_on_device=partial(read, case, True),
                piece=self._pieces[0],
                most_pixels=LIMITS.get().resampled_source // depth,
                threads=loader.threads,
            )
            return self._resampled(request)

        value = resampled(None, form)
        # A pixel is counted in a case if it draws on a pixel of the source that is.
        cases = [(case, resampled(case, "float32")) for case in sorted(source_cases)]
        return Loaded(value, tuple(cases))

    def _resampled(self, request: TargetWindow) -> Any:
        if self.method == "shift":
            return shifted(request)
        if self.method in ("nearest", "bilinear"):
            return gathered(request, interpolates=self.method == "bilinear")
        if self.method == "tent":
            nearest = gathered(request, interpolates=False)
            return _MaskedByCentre(tent_weighted(request, self.factors), nearest)
        weighted = area_weighted if self.geometry.is_separable else outline_weighted
        return weighted(request, is_sum=self.method == "sum")

    def likely_needs(self, picks: tuple[Picks, ...]) -> list[Part]:
        is_smooth = not self.geometry.is_separable and is_one_patch(self.geometry)
        box = box_under(self.geometry, picks[-2], picks[-1], samples=9 if is_smooth else 65)
        if box is None:
            return []
        reach = [max(1.0, factor) / 2 if self.method == "tent" else 0.0 for factor in self.factors]
        if self.method != "shift":
            box = box.grown(reach[0] + 3, reach[1] + 3)
        needed = (*picks[:-2], *picks_in(self.geometry, box))
        values = math.prod(map(len, needed)) * self.source.values_per_pixel
        is_small = 0 < values <= LIMITS.get().resampled_source
        return [Part(self.source, self.source_dims, needed)] if is_small else []

    @cached_property
    def _source_tile(self) -> Shape:
        return tuple(self.source.tile_shape[dim] for dim in self.source_dims)

    @cached_property
    def _pieces(self) -> tuple[Shape, Shape]:
        """What the kernel's side reads at a time, and what the reference evaluates."""
        values = LIMITS.get().resampled_piece
        return self._piece(values), self._piece(values // 8)

    def _piece(self, values: int) -> Shape:
        """Rows and columns for about this many values: whole tiles, unless one is too large."""
        *stack, rows, columns = self._source_tile
        depth = math.prod(stack) * self.source.values_per_pixel
        rows = max(1, min(rows, 4 * values // (depth * columns)))
        shape = self.geometry.source.height, self.geometry.source.width
        return grow((rows, columns), shape, (0, 1), values // depth)

    @property
    def tile_shape(self) -> Shape:
        *stack, rows, columns = self._source_tile
        is_striped = columns >= self.geometry.source.width and rows < columns / 8
        return (*stack, 1, self.geometry.target.width if is_striped else 1)

    @cached_property
    def values_per_pixel(self) -> int:
        under = math.ceil(self.factors[0] * self.factors[1] - 0.25)
        if self.method in ("average", "sum", "tent"):
            in_passing = 8 if self.geometry.is_separable else 16  # its sums and outlines
        else:  # positions in float64, unless the kernel works them out
            in_passing = 1 if self.geometry.is_separable or is_one_patch(self.geometry) else 4
        return max(under, in_passing) * self.source.values_per_pixel

    # The reference's side

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        source_cases: set[CaseKey] = set()
        source_form: Form = form if self._only_picks else "float64"
        only_checks = not (reference.is_backend or reference.gives_bounds)

        def evaluate(case: CaseKey | None, at: Indices) -> Any:
            at = self._in_source_order(at)
            value, cases = reference.afresh().evaluate(self.source, at, source_form)
            source_cases.update(key for key, holds in cases.items() if np.asarray(holds).any())
            return value if case is None else np.asarray(cases.get(case, False), float)

        def resampled(case: CaseKey | None) -> Any:
            reused = partial(reference.reused, f"positions of {self.key}")
            source = SourcePixels(
                self.geometry, partial(evaluate, case), self._pieces[1], only_checks, reused
            )
            return self._exact(source, indices, reference.gives_bounds)

        if not math.prod(indices.shape):  # the source gives an empty answer of the right kind
            corner = points.with_plane(indices, *(0 * along for along in indices.positions[-2:]))
            return reference.evaluate(self.source, self._in_source_order(corner), form)
        value = resampled(None)
        if isinstance(value, Interval):
            if self.precision == "float64" and not self._only_picks:
                value = value.widened(2.0**-50 * abs(value.high))
            value = value.held_in_float64() if form == "float64" else value.rounded()
        return Evaluated(value, {case: resampled(case) > 0 for case in sorted(source_cases)})

    def _in_source_order(self, indices: Indices) -> Indices:
        order = [self.source_dims.index(dim) for dim in range(len(self.source_dims))]
        positions = tuple([indices.positions[dim] for dim in order])
        return Indices(positions, tuple([indices.axes[dim] for dim in order]), indices.ndim)

    def _exact(self, source: SourcePixels, indices: Indices, as_bounds: bool) -> Any:
        nearest: Callable[[SourcePixels, Indices], Any]
        nearest = points.nearest_bounds if as_bounds else points.nearest
        if self._only_picks:
            return nearest(source, indices)
        if self.method == "bilinear":
            return (points.bilinear_bounds if as_bounds else points.bilinear)(source, indices)
        if self.method == "tent":
            by_distance = partial(areas.by_distance, factors=self.factors)
            mean = areas.weighted(source, indices, by_distance, is_sum=False, as_bounds=as_bounds)
            at_centre: Any = nearest(source, indices)
            return where(isnan(at_centre), math.nan, mean)
        is_sum = self.method == "sum"
        by_length = partial(areas.by_length, is_sum=is_sum)
        weigh = by_length if self.geometry.is_separable else None
        return areas.weighted(source, indices, weigh, is_sum, as_bounds)

    @property
    def _only_picks(self) -> bool:
        """Whether each of its values is one of the source's."""
        return self.method in ("shift", "nearest")

    def describe(self) -> str:
        how = ON_THE_LATTICE if self.method == "shift" else self.resampling.describe()
        return f"{self.source.describe()}; {how}"

    @property
    def is_computed(self) -> bool:
        return True

    @property
    def integer_dtype(self) -> DType | None:
        return self.source.integer_dtype if self._only_picks else None
