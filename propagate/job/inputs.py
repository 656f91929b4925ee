"""Build the nodes that a job starts from: numbers, arrays, and files of every kind."""

from __future__ import annotations

from dataclasses import replace

from propagate.conventions.spec import FileSpec, file_spec
from propagate.engine.constant import Constant, parse_constant
from propagate.engine.stage import Builder, Input, Stage
from propagate.engine.stored import Stored
from propagate.formats.file_set import FileSet, open_file_set
from propagate.formats.files import open_file
from propagate.formats.polygons import Polygons, from_geojson, open_polygons
from propagate.job.values import small_array_from
from propagate.node import Node
from propagate.paths import locate


def number(node: Node, builder: Builder, name: str) -> Constant:
    if (constant := parse_constant(node.settings["value"])) is None:
        raise ValueError("not a number")
    return constant


def array(node: Node, builder: Builder, name: str) -> Stage:
    is_from_model = node.settings.get("is_from_model", False)
    return replace(small_array_from(node.settings), is_from_model=is_from_model)


def file(node: Node, builder: Builder, name: str) -> Stage:
    with builder.needing(name):
        stage = Stored.of(open_file(_spec(node, builder), direct=False))
    return replace(stage, warnings=(*stage.warnings, *builder.compare(node, *stage.identities())))


def files(node: Node, builder: Builder, name: str) -> FileSet:
    with builder.needing(name):
        file_set = open_file_set(_spec(node, builder), direct=False)
    builder.compare(node, file_set.origin.identity)
    return file_set


def clouds(node: Node, builder: Builder, name: str) -> FileSpec:
    """Only their paths. How they are opened depends on what is made of them."""
    return _spec(node, builder)


def polygons(node: Node, builder: Builder, name: str) -> Polygons:
    if "geometry" in node.settings:
        return from_geojson(node.settings["geometry"], "the area", node.settings["crs"])
    with builder.needing("aoi"):
        area = open_polygons(node.settings["file"], builder.folder)
    assert area.identity is not None
    builder.compare(node, area.identity)
    return area


def copy(node: Node, builder: Builder, name: str) -> Input:
    original: Input = builder.build(node.inputs["values"], name, with_labels=False)
    return original


def _spec(node: Node, builder: Builder) -> FileSpec:
    paths = node.settings["path"], *node.settings.get("other_paths", ())
    first, *others = (locate(path, builder.folder) for path in paths)
    return replace(file_spec(first, node.settings["keys"]), other_paths=tuple(others))
