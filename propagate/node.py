"""A job as data. The JSON of its nodes is the recipe that an output keeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

Json = dict[str, Any]


class NodeKind(NamedTuple):
    built_by: str
    """The module and the function that build such a node. It is imported when it is needed."""
    revision: int | None = 1
    """Raised whenever its values change, so that earlier outputs are made again.

    With None, each node has its own, which that function checks.
    """


KINDS = {
    "number": NodeKind("job.inputs.number"),
    "array": NodeKind("job.inputs.array"),
    "file": NodeKind("job.inputs.file"),
    "files": NodeKind("job.inputs.files"),
    "clouds": NodeKind("job.inputs.clouds"),
    "polygons": NodeKind("job.inputs.polygons"),
    "zones": NodeKind("job.inputs.zones"),
    "points": NodeKind("job.inputs.points"),
    "column": NodeKind("ops.sampling.sampling.column_from_node"),
    "rows": NodeKind("ops.sampling.rows.from_node"),
    "copy": NodeKind("job.inputs.copy"),
    "model": NodeKind("job.inputs.call", None),
    "select": NodeKind("engine.selection.from_node"),
    "join": NodeKind("ops.mosaic.joining.from_node"),
    "mask": NodeKind("ops.mask.from_node"),
    "area": NodeKind("ops.area.cut.from_node"),
    "match": NodeKind("ops.dates.from_node"),
    "regrid": NodeKind("ops.regrid.regridding.from_node"),
    "reduce": NodeKind("ops.reduce.reduction.from_node", None),
    "fit": NodeKind("ops.fit.fitting.from_node"),
    "covariance": NodeKind("ops.fit.covariance.from_node"),
    "grid": NodeKind("ops.points.point_grid.from_node"),
}
MAX_NESTING = 200


@dataclass(frozen=True, eq=False)
class Node:
    """One step of a job. A node that is used twice is one object, and so one quantity."""

    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """As JSON."""
    inputs: Mapping[str, Node] = field(default_factory=dict)
    revision: int | None = None
    """None stands for the present one of its kind."""

    def with_settings(self, settings: Mapping[str, Any]) -> Node:
        return replace(self, settings={**self.settings, **settings})

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Each node once, after its inputs, with the name of the operand that it is a part of."""
        seen: set[Node] = set()

        def visit(name: str, node: Node) -> Iterator[tuple[str, Node]]:
            seen.add(node)
            for key, source in node.inputs.items():
                if source not in seen:
                    yield from visit(key if node.kind == "model" else name, source)
            yield name, node

        return visit("the result", self)

    def to_json(self) -> list[Json]:
        """A list that ends with this node, and in which an input is the place of an earlier one."""
        places = {node: place for place, (_, node) in enumerate(self.walk())}
        return [
            dict(  # which refuses a setting that has one of these names
                kind=node.kind,
                revision=KINDS[node.kind].revision if node.revision is None else node.revision,
                inputs={key: places[source] for key, source in node.inputs.items()},
                **node.settings,
            )
            for node in places
        ]

    @classmethod
    def from_json(cls, entries: list[Json]) -> Node:
        """Raises one of Python's usual errors if the list is none that `to_json` gives."""
        nodes: dict[int, Node] = {}
        depths: dict[int, int] = {}
        for place, entry in enumerate(entries):
            settings = dict(entry)
            kind, revision, inputs = (settings.pop(key) for key in ("kind", "revision", "inputs"))
            depths[place] = 1 + max((depths[earlier] for earlier in inputs.values()), default=0)
            if kind not in KINDS or type(revision) is not int:
                raise ValueError("no kind of node")
            if depths[place] > MAX_NESTING:
                raise RecursionError
            nodes[place] = cls(
                kind, settings, {key: nodes[at] for key, at in inputs.items()}, revision
            )
        return nodes[len(entries) - 1]
