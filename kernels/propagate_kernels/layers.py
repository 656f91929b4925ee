"""Accumulate a graph along an axis, or take some of its layers, by ordinary elementwise kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from propagate_kernels.device import Device
from propagate_kernels.graph import F64, Array, Expr, Listing, argument, constant, flatten, rebuilt

Resolve = Callable[[Sequence[Expr]], list[Array]]
"""Gives arguments' data on the device."""
LayerIndex = int | range | tuple[int, ...]
"""Which layers to take. A single number also drops the axis."""


def on_layers(nodes: Sequence[Expr], axis: int, layers: LayerIndex) -> list[Expr]:
    """The same graph on those layers of every argument. Its steps work pixel by pixel."""

    def change(_: Expr, node: Expr) -> Expr:
        if node.op == "argument" and getattr(node.payload, "ndim", None) != 0:
            return Expr("argument", node.dtype, payload=SomeLayers(node, axis, layers))
        return node

    return rebuilt(nodes, change)


@dataclass(frozen=True)
class SomeLayers:
    """The data of an argument node: some layers of another argument's."""

    whole: Expr
    axis: int
    layers: LayerIndex

    def run(self, device: Device, resolve: Resolve) -> Array:
        (array,), layers = resolve([self.whole]), self.layers
        is_broadcast = array.shape[self.axis] == 1
        if isinstance(layers, int):
            return self._part(array, 0 if is_broadcast else layers)
        if is_broadcast:
            return array
        if isinstance(layers, range):
            stop = layers.stop if layers.stop >= 0 else None
            return self._part(array, slice(layers.start, stop, layers.step))
        shape = (*array.shape[: self.axis], len(layers), *array.shape[self.axis + 1 :])
        result = device.empty(shape, self.whole.dtype)
        copy, _ = flatten([argument(array)])
        for position, layer in enumerate(layers):
            device.launch(copy, [self._part(array, layer)], [self._part(result, position)])
        return result

    def _part(self, array: Array, index: int | slice) -> Array:
        return array[(*(slice(None) for _ in range(self.axis)), index, ...)]


@dataclass(frozen=True)
class LayerFold:
    """The data of an argument node, which is computed before the kernel that reads it.

    `total` and `maximum` keep the axis, with length 1. `before` is, for each layer, the sum of
    those that precede it. NaN in a layer reaches everything that depends on that layer.
    """

    kind: str
    term: Expr
    axis: int
    reverse: bool

    @cached_property
    def _update(self) -> tuple[Listing, list[Expr], Expr]:
        """The kernel that takes in one layer, its arguments, and which is the value so far."""
        so_far, term = argument(np.zeros((), F64)), self.term.to(F64)
        if self.kind == "maximum":
            return *flatten([so_far.replace((term > so_far) | term.isnan(), term)]), so_far
        return *flatten([so_far + term]), so_far

    def run(self, device: Device, resolve: Resolve) -> Array:
        listing, nodes, so_far = self._update
        start = -math.inf if self.kind == "maximum" else 0.0
        arrays = resolve(nodes)
        shape = list(np.broadcast_shapes(*(array.shape for array in arrays)))
        order = range(shape[self.axis])
        if self.reverse:
            order = order[::-1]

        # Each move adds one layer of the term, and stores that in one layer of the result.
        if self.kind == "before":
            moves = list(itertools.pairwise(order))
        else:
            moves = [(layer, 0) for layer in order]
            shape[self.axis] = 1
        result = device.empty(tuple(shape), F64)
        fill_with_start, _ = flatten([constant(start, F64)])
        device.launch(fill_with_start, [], [self._layer(result, order[0])])
        for layer, target in moves:
            arrays[nodes.index(so_far)] = result
            layers = [self._layer(array, layer) for array in arrays]
            device.launch(listing, layers, [self._layer(result, target)])
        return result

    def _layer(self, array: Array, index: int) -> Array:
        if array.ndim == 0 or array.shape[self.axis] == 1:
            return array
        return array[(slice(None),) * self.axis + (slice(index, index + 1),)]
