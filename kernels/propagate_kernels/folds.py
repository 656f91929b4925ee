"""Accumulation along an axis, as a loop of ordinary elementwise kernels in float64."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from propagate_kernels.device import Device
from propagate_kernels.graph import F64, Array, Node, argument, constant, flatten


@dataclass(frozen=True)
class Fold:
    """The data of an argument node, which is computed before the kernel that reads it.

    `total` and `maximum` keep the axis, with length 1. `before` is, for each layer, the sum of
    those that precede it. NaN in a layer reaches everything that depends on that layer.
    """

    kind: str
    term: Node
    axis: int
    reverse: bool

    def run(self, device: Device, resolve: Callable[[Node], Array]) -> Array:
        """Compute the array. `resolve` gives an argument node's data on the device."""
        so_far, term = argument(np.zeros((), F64)), self.term.to(F64)
        if self.kind == "maximum":
            start, update = -math.inf, so_far.replace((term > so_far) | term.isnan(), term)
        else:
            start, update = 0.0, so_far + term
        program, nodes = flatten([update])
        arrays = [so_far.payload if node is so_far else resolve(node) for node in nodes]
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
            device.launch(program, layers, [self._layer(result, target)])
        return result

    def _layer(self, array: Array, index: int) -> Array:
        if array.ndim == 0 or array.shape[self.axis] == 1:
            return array
        return array[(slice(None),) * self.axis + (slice(index, index + 1),)]
