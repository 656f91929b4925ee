"""The same stages in float64, with NumPy's own functions. Nothing here comes from the kernels.

It asks each stage for pixels by their positions, and looks those up among the codes that were read.
So it does not rest on the kernel's idea of which window a stage needs.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from propagate.engine.positions import CaseKey, Held, Indices, Tallies, block_at_indices
from propagate.engine.reuse import Reuse
from propagate.formats.field import Field
from propagate.numerics.arrays import Array
from propagate.numerics.bits import ExactInteger
from propagate.numerics.encoding import decode
from propagate.numerics.functions import Condition, Value
from propagate.parameters import Precision
from propagate.raster.indexing import Shape

Form = Literal["float32", "float64", "integer"]
"""How a formula takes an operand. Only stored integers with no scale come as "integer"."""

T = TypeVar("T")

_MOST_HASHED = 2**13


class Evaluated(NamedTuple):
    """A stage's pixels, as either side gives them."""

    value: Value
    cases: Mapping[CaseKey, Condition] = {}
    """Where, among these pixels, each case of this stage and of those under it holds."""


class _Stage(Protocol):
    @property
    def key(self) -> str: ...
    @property
    def is_costly(self) -> bool: ...
    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated: ...


class Reference:
    """What a stage may ask for in float64."""

    gives_bounds = False
    """Whether values are intervals: all that a correct kernel could give."""

    def __init__(
        self, held: Sequence[Held], tallies: Tallies | None = None, reuse: Reuse | None = None
    ) -> None:
        """With `tallies`, the reference is the back end, and counts cases into them."""
        self.held, self._tallies, self._reuse = held, tallies, reuse or Reuse()
        self.is_backend = tallies is not None
        """Whether its values are the result, and not only a check of the kernel's."""
        self.operands: list[Mapping[str, Value]] = []
        """What each formula was called with, for the message about a pixel that failed."""
        self._evaluated: dict[object, tuple[Evaluated, Indices]] = {}

    def values(
        self, result: _Stage, indices: Indices, shape: Shape
    ) -> tuple[Array, Mapping[CaseKey, Condition]]:
        value, cases = self.evaluate(result, indices, "float32")
        array = np.asarray(value)
        return array if array.shape == shape else np.broadcast_to(array, shape), cases

    def evaluate(self, stage: _Stage, indices: Indices, form: Form) -> Evaluated:
        """An input's `in_float64`, which is computed once however often it is asked for."""
        # A long array of positions is keyed by its id, which is quick. The cache keeps it alive.
        positions = [id(at) if at.size > _MOST_HASHED else at.tobytes() for at in indices.positions]
        key = stage.key, indices.axes, indices.ndim, form, *positions
        if key not in self._evaluated:
            compute = partial(stage.in_float64, self, indices, form)
            if stage.is_costly and not self.is_backend:  # a back end counts as it goes
                name = repr((stage.key, indices.axes, indices.ndim, form, self.gives_bounds))
                size = math.prod(indices.shape) * (17 if self.gives_bounds else 8)
                compute = partial(self.reused, name, indices.positions, size, compute)
            self._evaluated[key] = compute(), indices
        return self._evaluated[key][0]

    def reused(self, name: str, arrays: Sequence[Array], size: int, compute: Callable[[], T]) -> T:
        """What `compute` makes of some arrays, kept beyond this copy if it is asked for again."""
        digests = [(x.shape, hashlib.sha1(np.ravel(x).data).digest()) for x in arrays]
        return self._reuse.get(name, tuple(digests), size, compute)

    def afresh(self) -> Reference:
        """A copy with an empty cache, so that a stage which asks for many parts holds few."""
        return type(self)(self.held, self._tallies, self._reuse)

    def decode(self, key: str, field: Field, indices: Indices, form: Form) -> Any:
        """The values of a stored stage's codes at the indices."""
        block = block_at_indices(self.held, key, field, indices)
        if self._tallies is not None:
            # These sums name the part alike in every process, as a hash of bytes would not.
            places = (int(position.sum()) for position in indices.positions)
            self._tallies.screen(key, field, block, (indices.shape, *places))
        if form == "integer":
            return self.integers(block.codes)
        return self.numbers(decode(block), form)

    def integers(self, codes: Array) -> ExactInteger:
        """Stored integers as an operand of the form "integer"."""
        widened = codes.astype(np.int64 if codes.dtype.kind == "i" else np.uint64)
        return ExactInteger(widened, lambda exact, is_open: self.numbers(exact, "float32", is_open))

    def tally(self, counts: Mapping[CaseKey, int]) -> None:
        """Report cases that are counted among a stage's inputs, and not among its own pixels."""
        if self._tallies is not None:
            self._tallies.add(counts)

    def numbers(self, exact: Array, form: Form, is_open: Array | bool = False) -> Value:
        """Exact numbers as an operand. Where `is_open`, a correct kernel might have any other."""
        return exact

    def to_compute_with(self, operand: Any, precision: Precision) -> Any:
        """Have bounds follow the precision of the kernel's steps. Plain values are unchanged."""
        return operand

    def round_result(self, value: Value, precision: Precision = "float32") -> Value:
        """Where the kernel rounds to float32, bounds do too. Plain values stay in float64."""
        return np.asarray(value, np.float64)
