"""Take some layers of a graph, without storing the graph's value for all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from propagate_kernels.device import Device
from propagate_kernels.graph import Array, Node, argument, flatten

LayerIndex = int | range | tuple[int, ...]
"""Which layers to take. A single number also drops the axis."""


def take(nodes: Sequence[Node], axis: int, layers: LayerIndex) -> list[Node]:
    """The same graph on those layers of every argument. Its steps work pixel by pixel."""
    taken: dict[Node, Node] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node in taken:
            continue
        if waiting := [arg for arg in node.args if arg not in taken]:
            pending += [node, *waiting]
        elif node.op == "argument" and getattr(node.payload, "ndim", None) != 0:
            taken[node] = Node("argument", node.dtype, payload=Taken(node, axis, layers))
        elif node.args:
            taken[node] = Node(node.op, node.dtype, tuple(taken[arg] for arg in node.args))
        else:
            taken[node] = node
    return [taken[node] for node in nodes]


@dataclass(frozen=True)
class Taken:
    """The data of an argument node: some layers of another argument's."""

    whole: Node
    axis: int
    layers: LayerIndex

    def run(self, device: Device, resolve: Callable[[Node], Array]) -> Array:
        array, layers = resolve(self.whole), self.layers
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
