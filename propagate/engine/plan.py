"""A computation that is checked and ready to run. The API, CLI and batches all make one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from propagate.engine.formula import Product
from propagate.numerics.layers import Layers
from propagate.raster.array import Array
from propagate.raster.block import Block
from propagate.raster.frame import Frame
from propagate.raster.window import Window
from propagate.sources.field import Field
from propagate.sources.identity import Identity
from propagate.stages.constant import Constant

T = TypeVar("T")

ArrayChunks = Mapping[str, Array]
"""One window of each operand that is the user's own array. In a graph they are still lazy."""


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
    in_float64: bool = False
    """Whether the kernel decodes to float64, for an exponent that float32 is too coarse for."""
    warnings: tuple[str, ...] = ()

    @property
    def layers(self) -> Layers:
        return Layers(self.frame.dims.index(self.axis) if self.axis else 0)

    @property
    def reduces(self) -> bool:
        return len(self.result.dims) < len(self.frame.dims)

    @property
    def scalars(self) -> dict[str, Array]:
        """The operands that are one number. As NumPy's, they divide by zero as arrays do."""
        return {
            name: np.array(constant.value, np.float64)[()]
            for name, constant in self.constants.items()
            if name not in self.fields
        }

    @property
    def arrays(self) -> dict[str, Array]:
        """The user's own arrays, with the plan's dimensions. Those they lack have length 1."""
        return {
            name: self._align(one, one.array)
            for name, one in self.fields.items()
            if one.array is not None
        }

    def identities(self) -> list[Identity]:
        """Of every file that the plan reads."""
        return [identity for one in self.fields.values() for identity in one.identities()]

    def descriptions(self) -> dict[str, str]:
        """How each operand is decoded."""
        names = dict.fromkeys(name for product in self.products for name in product.operands)
        return {name: str(self.constants.get(name) or self.fields[name]) for name in names}

    def of_result(self, per_dim: tuple[T, ...]) -> tuple[T, ...]:
        """A window or shape of the frame, without the axis that the result has lost."""
        axis = self.layers.axis
        return per_dim[:axis] + per_dim[axis + 1 :] if self.reduces else per_dim

    def computed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What the formula gives for blocks of this shape: a summed axis stays, with length 1."""
        axis = self.layers.axis
        return (*shape[:axis], 1, *shape[axis + 1 :]) if self.reduces else shape

    def read(self, window: Window, arrays: ArrayChunks) -> dict[str, Block]:
        """Every field's block. `arrays` are this window's parts of the plan's own."""
        parts = dict(zip(self.frame.dims, window, strict=True))
        blocks = {}
        for name, one in self.fields.items():
            own_window = tuple(parts[dim] for dim in one.frame.dims)
            array = self._unalign(one, arrays[name]) if name in arrays else None
            blocks[name] = one.block(own_window, array).map(partial(self._align, one))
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
        frame, result = Frame(self.frame.sizes), Frame(self.result.sizes)
        return replace(self, fields=fields, frame=frame, result=result)

    def in_file_order(self) -> Plan:
        """With rows and columns last, and an axis that is summed over first."""
        result = self.result.spatial_last()
        own = dict(zip(self.result.dims, self.of_result(self.frame.dims), strict=True))
        order = [dim for dim in self.frame.dims if dim not in own.values()]
        order += [own[dim] for dim in result.dims]
        frame = replace(self.frame, sizes={dim: self.frame.sizes[dim] for dim in order})
        return replace(self, frame=frame, result=result)


class Computed(NamedTuple):
    """The products of one block."""

    arrays: list[Array]
    counts: list[dict[str, int]]
    backend: str
