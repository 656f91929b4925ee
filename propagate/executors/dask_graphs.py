"""The graphs of the user's Dask arrays, handled so that what they share is computed once."""

from __future__ import annotations

import itertools
import math
import sys
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array
import numpy as np
from dask.core import flatten, get_dependencies, literal
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.typing import Key

from propagate.numerics.arrays import Array


def delayed_blocks(arrays: Mapping[str, dask.array.Array]) -> dict[str, Array]:
    """Each array's blocks as `Delayed`s of one graph.

    `to_delayed` would fuse a common source into each array by itself.
    """
    whole = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    keys = {name: list(flatten(array.__dask_keys__())) for name, array in arrays.items()}
    wanted = [key for of_array in keys.values() for key in of_array]
    if any(layer.annotations for layer in whole.layers.values()):
        graph = whole  # fusing would lose the workers or resources asked for
        layers = {name: array.name for name, array in arrays.items()}
    else:
        layers = dict.fromkeys(arrays, f"operands-{uuid.uuid4().hex}")
        optimized = dict(dask.array.optimize(whole, wanted))
        if "distributed" in sys.modules:  # optimizing has left only the keys of any futures
            futures = sys.modules["distributed"].futures_of(list(arrays.values()))
            optimized |= {future.key: future for future in futures}
        graph = HighLevelGraph.from_collections(next(iter(layers.values())), optimized, ())
    blocks = {}
    for name, array in arrays.items():
        blocks[name] = np.empty(len(keys[name]), object)
        for position, key in enumerate(keys[name]):
            blocks[name][position] = Delayed(key, graph, layer=layers[name])
        blocks[name] = blocks[name].reshape(array.numblocks)
    return blocks


def lazy_among(arrays: Mapping[str, Any]) -> list[Delayed]:
    return [array for array in arrays.values() if isinstance(array, Delayed)]


def task_on_blocks(function: Callable[[Any], Any], arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """A graph's task that calls the function with these arrays, once the lazy ones are computed."""
    lazy = {name: array.key for name, array in arrays.items() if isinstance(array, Delayed)}
    at_hand = {name: array for name, array in arrays.items() if name not in lazy}
    names = list(lazy)

    def call(*blocks: Array) -> Any:  # pickled by value, it needs no package on the worker
        return function(at_hand | dict(zip(names, blocks, strict=True)))

    return call, *lazy.values()


def under_new_keys(all_arrays: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The same blocks, as tasks that a scheduler does not take for any that it has begun."""
    blocks = [lazy for arrays in all_arrays for lazy in lazy_among(arrays)]
    suffix = uuid.uuid4().hex
    (old,) = {id(block.dask): block.dask for block in blocks}.values()
    tasks = dict(old)
    # What was persisted has no task to run again, and the tasks of a shuffle know their own keys.
    has_shuffle = any("p2p" in str(key) for key in tasks)
    stay = {key for key, task in tasks.items() if has_shuffle or hasattr(task, "client")}

    def renamed(key: Key) -> Key:
        return key if key in stay or key not in tasks else f"{key}-{suffix}"

    layers = {}
    for name, layer in old.layers.items():
        new_names = {}
        for key in layer:
            needs = list(get_dependencies(tasks, key))
            again = partial(_run_one, key, tasks[key], needs), *map(renamed, needs)
            new_names[renamed(key)] = tasks[key] if key in stay else again
        layers[name] = MaterializedLayer(new_names, layer.annotations)
    graph = HighLevelGraph(layers, old.dependencies)
    return [
        {
            name: Delayed(renamed(array.key), graph, layer=array.__dask_layers__()[0])
            if isinstance(array, Delayed)
            else array
            for name, array in arrays.items()
        }
        for arrays in all_arrays
    ]


def as_task(value: object) -> tuple[Any, ...]:
    """A task that gives this value. In a graph, a bare one might be taken for a task or a key."""
    return (literal(value),)


def _run_one(key: Key, task: Any, needs: list[Key], *values: Any) -> Any:
    """Run a task under its old key, given the values of the old keys that it needs."""
    inputs = {name: as_task(value) for name, value in zip(needs, values, strict=True)}
    return dask.core.get(inputs | {key: task}, [key])[0]


class SplitGraph:
    """A graph in parts that are run one after another. Each task is in the first that needs it.

    What a later part needs of an earlier one is held, as a value or a future, until it is done.
    """

    def __init__(self, needs: Sequence[Collection[Delayed]]) -> None:
        """`needs` has, for each part, the blocks that it is to give."""
        graphs = {id(block.dask): block.dask for blocks in needs for block in blocks}.values()
        self._tasks = {key: task for graph in graphs for key, task in graph.items()}
        self._annotated = {
            key: layer
            for graph in graphs
            for layer in getattr(graph, "layers", {}).values()
            if layer.annotations
            for key in layer
        }
        self._keys_of_part: list[list[Key]] = []
        self._borrowed: list[set[Key]] = []
        owners: dict[Key, int] = {}
        for number, blocks in enumerate(needs):
            first_needed, borrowed, waiting = [], set(), [block.key for block in blocks]
            while waiting:
                if (key := waiting.pop()) not in owners and key in self._tasks:
                    owners[key] = number
                    first_needed.append(key)
                    waiting += get_dependencies(self._tasks, key)
                elif owners.get(key, number) != number:
                    borrowed.add(key)
            self._keys_of_part.append(first_needed)
            self._borrowed.append(borrowed)
        self._borrowers = Counter(key for keys in self._borrowed for key in keys)
        self._held: dict[Key, Any] = {}

    def part(self, number: int, more: Mapping[Any, Any]) -> HighLevelGraph:
        """The graph of one part, with `more` tasks that may refer to its blocks."""
        plain = {key: self._held[key] for key in self._borrowed[number]} | dict(more)
        by_layer: dict[int, dict[Key, Any]] = defaultdict(dict)
        for key in self._keys_of_part[number]:
            layer = self._annotated.get(key)
            (by_layer[id(layer)] if layer else plain)[key] = self._tasks[key]
        layers = {"part": MaterializedLayer(plain)}
        for name, tasks in by_layer.items():
            annotations = self._annotated[next(iter(tasks))].annotations
            layers[f"annotated-{name}"] = MaterializedLayer(tasks, annotations)
        return HighLevelGraph(layers, {name: set() for name in layers})

    def wanted_later(self, number: int) -> list[Key]:
        """The keys of this part whose values are to be held for later ones."""
        return [key for key in self._keys_of_part[number] if self._borrowers[key]]

    def hold(self, keys: Sequence[Key], values: Sequence[Any]) -> None:
        self._held.update(zip(keys, values, strict=True))

    def drop_all(self) -> None:
        self._held.clear()

    def done(self, number: int) -> None:
        """Let go of what was held for this part alone."""
        for key in self._borrowed[number]:
            self._borrowers[key] -= 1
            if not self._borrowers[key]:
                del self._held[key]


def with_summaries_computed(
    array: Any, most_bytes: float, compute: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> Any:
    """The same array, with the likes of its maximum or its mean over time as plain values.

    For an array of which each task computes a window by itself, and so would make those again.
    The smallest are taken, up to `most_bytes` in all. `compute` is given their delayed blocks.
    """
    graph = array.dask
    widest: dict[str, int] = {}  # for each layer, the most tasks of any layer under it
    for name in dask.core.toposort(graph.dependencies, graph.dependencies):
        below = graph.dependencies[name]
        widest[name] = max((max(widest[k], len(graph.layers[k])) for k in below), default=0)

    def is_summary(name: str) -> bool:
        layer = graph.layers[name]
        return len(layer) < widest[name] and _size_of(layer) <= most_bytes

    summary_layers = sorted(
        filter(is_summary, _layers_down_to(is_summary, array)),
        key=lambda name: (_size_of(graph.layers[name]), name),
    )
    totals = itertools.accumulate(_size_of(graph.layers[name]) for name in summary_layers)
    summaries = [
        name for name, total in zip(summary_layers, totals, strict=True) if total <= most_bytes
    ]
    if not summaries:
        return array
    keys = {name: _blocks_of(name, graph) for name in summaries}
    values = compute(
        {str(key): Delayed(key, graph, layer=name) for name in keys for key in keys[name]}
    )
    layers = {name: graph.layers[name] for name in _layers_down_to(keys.__contains__, array)}
    below_each = {name: graph.dependencies[name] for name in layers}
    for name, of_layer in keys.items():
        layers[name] = MaterializedLayer({key: values[str(key)] for key in of_layer})
        below_each[name] = set()
    pruned = HighLevelGraph(layers, below_each)
    return dask.array.Array(pruned, array.name, array.chunks, meta=array._meta)


def _layers_down_to(is_last: Callable[[str], bool], array: Any) -> set[str]:
    """The names of an array's layers, without going under any for which `is_last` holds."""
    seen, waiting = set(), [array.name]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if not is_last(name):
                waiting += array.dask.dependencies[name]
    return seen


def _blocks_of(name: str, graph: HighLevelGraph) -> list[Key]:
    keys = graph.layers[name].get_output_keys()
    return [key for key in keys if isinstance(key, tuple) and key[0] == name]


def _size_of(layer: Layer) -> float:
    """The bytes of the array that a layer gives. Infinite if they are not known."""
    described = layer.collection_annotations or {}
    if described.get("shape") is None or described.get("dtype") is None:
        return math.inf
    size = math.prod(described["shape"]) * np.dtype(described["dtype"]).itemsize
    return math.inf if math.isnan(size) else float(size)
