"""A computation that is checked and ready to run. The API, CLI and batches all make one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from propagate.numerics.layers import Layers
from propagate.raster.array import Array
from propagate.raster.block import Block
from propagate.raster.codes import Range
from propagate.raster.frame import Frame
from propagate.raster.window import Window
from propagate.sources.field import Field
from propagate.sources.identity import Identity
from propagate.stages.constant import Constant

ArrayChunks = Mapping[str, Array]
"""One window of each operand that is the user's own array. In a graph they are still lazy."""


class Outcome(NamedTuple):
    value: Any
    cases: Mapping[str, Any] = {}
    """Conditions whose pixels are counted, by the name of their entry in `Product.warnings`."""


Formula = Callable[[Mapping[str, Any], Layers], Outcome]
"""Takes the operands in the units in which they were given."""


@dataclass(frozen=True)
class Product:
    """One result of a plan."""

    formula: Formula
    operands: tuple[str, ...]
    name: str
    long_name: str
    units: str | None = None
    warnings: Mapping[str, str] = field(default_factory=dict)
    """Each has {} for the number of pixels."""
    is_fraction: bool = False
    """Whether it should lie between 0 and 1."""
    error_floor: float = 0.0
    """Errors are relative to at least this. A level in dB passes through 0 without cancelling."""
    call: Mapping[str, Any] | None = None
    """The model and its options, for the recipe."""

    @property
    def usual_range(self) -> Range | None:
        return (0, 1) if self.is_fraction else None


@dataclass(frozen=True)
class Plan:
    products: tuple[Product, ...]
    fields: Mapping[str, Field]
    constants: Mapping[str, Constant]
    """Those that vary by band are among the fields as well."""
    frame: Frame
    """What the fields broadcast to."""
    result: Frame
    """The same dimensions in the same order, less the axis if it is summed over."""
    backend: str = "auto"
    axis: str | None = None
    """The dimension that the formula accumulates along. A chunk holds all of it."""
    wide: bool = False
    """Whether the kernel decodes to float64, for an exponent that float32 is too coarse for."""
    warnings: tuple[str, ...] = ()

    @property
    def layers(self) -> Layers:
        return Layers(self.frame.dims.index(self.axis) if self.axis else 0)

    @property
    def reduces(self) -> bool:
        return len(self.result.dims) < len(self.frame.dims)

    @property
    def scalars(self) -> dict[str, Any]:
        numbers = {name: c.value for name, c in self.constants.items() if name not in self.fields}
        return {name: np.float64(value) for name, value in numbers.items()}  # type: ignore[arg-type]

    @property
    def arrays(self) -> dict[str, Array]:
        """The user's own arrays, with the plan's dimensions. Those they lack have length 1."""
        held = {name: one for name, one in self.fields.items() if one.array is not None}
        return {name: self._align(one, one.array) for name, one in held.items()}

    def identities(self) -> list[Identity]:
        """Of every file that the plan reads."""
        return [identity for one in self.fields.values() for identity in one.identities()]

    def descriptions(self) -> dict[str, str]:
        """How each operand is decoded."""
        names = dict.fromkeys(name for product in self.products for name in product.operands)
        return {name: str(self.constants.get(name) or self.fields[name]) for name in names}

    def kept(self, per_dim: tuple[Any, ...]) -> tuple[Any, ...]:
        """A window or shape of the frame, as one of the result."""
        axis = self.layers.axis
        return per_dim[:axis] + per_dim[axis + 1 :] if self.reduces else per_dim

    def with_unit_axis(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the formula gives for blocks of this shape."""
        axis = self.layers.axis
        return (*shape[:axis], 1, *shape[axis + 1 :]) if self.reduces else shape

    def read(self, window: Window, pieces: Mapping[str, Array]) -> dict[str, Block]:
        """Every field's block. `pieces` are this window's parts of `arrays`."""
        parts = dict(zip(self.frame.dims, window, strict=True))
        blocks = {}
        for name, one in self.fields.items():
            own_window = tuple(parts[dim] for dim in one.frame.dims)
            piece = self._unalign(one, pieces[name]) if name in pieces else None
            block = one.block(own_window, piece)
            blocks[name] = block.map(lambda array, one=one: self._align(one, array))  # type: ignore[misc]
        return blocks

    def _align(self, one: Field, array: Array) -> Array:
        own = one.frame.dims
        if own == self.frame.dims:
            return array
        ordered = array.transpose([own.index(dim) for dim in self.frame.dims if dim in own])
        return ordered[tuple(slice(None) if dim in own else None for dim in self.frame.dims)]

    def _unalign(self, one: Field, array: Array) -> Array:
        own = one.frame.dims
        if own == self.frame.dims:
            return array
        present = [dim for dim in self.frame.dims if dim in own]
        bare = array[(*(slice(None) if dim in own else 0 for dim in self.frame.dims), ...)]
        return bare.transpose([present.index(dim) for dim in own])

    def for_tasks(self) -> Plan:
        """Without the arrays and labels, which would travel with every task."""
        fields = {
            name: replace(one, array=None, frame=Frame(one.frame.sizes), origin=None, chunks=None)
            for name, one in self.fields.items()
        }
        frames = Frame(self.frame.sizes), Frame(self.result.sizes)
        return replace(self, fields=fields, frame=frames[0], result=frames[1])

    def in_file_order(self) -> Plan:
        """With rows and columns last, and an axis that is summed over first."""
        result = self.result.spatial_last()
        own = dict(zip(self.result.dims, self.kept(self.frame.dims), strict=True))
        order = [dim for dim in self.frame.dims if dim not in own.values()]
        order += [own[dim] for dim in result.dims]
        frame = replace(self.frame, sizes={dim: self.frame.sizes[dim] for dim in order})
        return replace(self, frame=frame, result=result)


class Computed(NamedTuple):
    """The products of one block."""

    arrays: list[Array]
    counts: list[dict[str, int]]
    backend: str
