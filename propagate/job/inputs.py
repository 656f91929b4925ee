"""Rebuild a recipe's inputs, and its calls of models. `KINDS` in `node.py` names each function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from propagate.conventions.spec import Constant, FileSpec, file_spec, parse_constant
from propagate.engine.stage import Builder, Input, Stage
from propagate.engine.stored import Stored
from propagate.errors import PropagateError, optional_module
from propagate.formats.features import Features
from propagate.formats.file_set import FileSet, open_file, open_file_set
from propagate.formats.points import Points
from propagate.formats.polygons import Polygons, from_geojson, open_polygons
from propagate.formats.zones import Zones
from propagate.job.recipe import array_from, small_array_from
from propagate.models.catalog import model_named
from propagate.node import Node
from propagate.ops.declaration import Model
from propagate.ops.formula.apply import AS_POWER, apply_model
from propagate.ops.formula.keys import decode_model
from propagate.ops.formula.stage import FormulaStage
from propagate.ops.formula.user import calc_model
from propagate.ops.opening import Opening
from propagate.ops.sensitivity.stages import gradient_of, sigma_name, uncertainty_of
from propagate.paths import locate

Rows = TypeVar("Rows", Zones, Points)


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
    return replace(
        stage, warnings=(*stage.warnings, *builder.require_unchanged(node, *stage.identities()))
    )


def files(node: Node, builder: Builder, name: str) -> FileSet:
    with builder.needing(name):
        file_set = open_file_set(_spec(node, builder), direct=False)
    if file_set.origin.is_by_intervals:
        builder.require_revision(1 + ("by_intervals" in node.settings), "time= by bounds", 2)
    builder.require_unchanged(node, file_set.origin.identity)
    return file_set


def clouds(node: Node, builder: Builder, name: str) -> FileSpec:
    """The paths of point clouds, unopened: how they are opened depends on what is made of them."""
    return _spec(node, builder)


def polygons(node: Node, builder: Builder, name: str) -> Polygons:
    if "geometry" in node.settings:
        return from_geojson(node.settings["geometry"], "the area", node.settings["crs"])
    with builder.needing("aoi"):
        area = open_polygons(node.settings["file"], builder.folder)
    assert area.identity is not None
    builder.require_unchanged(node, area.identity)
    return area


def zones(node: Node, builder: Builder, name: str) -> Zones:
    return _of_features(Zones, node, builder)


def points(node: Node, builder: Builder, name: str) -> Points:
    return _of_features(Points, node, builder)


def _of_features(kind: type[Rows], node: Node, builder: Builder) -> Rows:
    settings = node.settings
    if "file" in settings:
        with builder.needing(node.kind):
            rows = kind.open(settings["file"], builder.folder)
        assert rows.features.identity is not None
        builder.require_unchanged(node, rows.features.identity)
        return rows
    columns = {name: array_from(record) for name, record in settings["columns"].items()}
    shapes = settings["shapes"]
    if shapes is not None:
        shapes = optional_module("shapely", "vector", "a table of shapes").from_wkb(shapes)
    return kind.of(Features(node.kind, columns, shapes, settings["crs"], settings["given"]))


def copy(node: Node, builder: Builder, name: str) -> Input:
    original: Input = builder.build(node.inputs["values"], name, with_labels=False)
    return original


def _spec(node: Node, builder: Builder) -> FileSpec:
    paths = node.settings["path"], *node.settings.get("other_paths", ())
    first, *others = (locate(path, builder.folder) for path in paths)
    return replace(file_spec(first, node.settings["keys"]), other_paths=tuple(others))


_LATER_OPTIONS = {"air_mass"}
"""A recipe without one of these was made with its default."""


def call(node: Node, builder: Builder, name: str) -> Stage:
    inputs = {key: builder.build(source, key) for key, source in node.inputs.items()}
    kind, options = node.settings["model"], node.settings["options"]
    if kind == "gradient":
        return gradient_of(inputs["of"], options["by"])
    if kind == "uncertainty":
        sigmas = {key: inputs[sigma_name(key)] for key in options["of"]}
        return uncertainty_of(inputs["of"], sigmas, options.get("correlations", ()))
    with _blaming_the_recipe(builder.output):
        model = _model_of(node.settings, inputs)
    builder.require_revision(node.revision, kind, model.revision)
    with _blaming_the_recipe(builder.output):
        _, checked = model.bind(inputs | options)
        if checked.keys() - _LATER_OPTIONS != options.keys() - _LATER_OPTIONS:
            raise KeyError("an option is missing")
        (stage,) = apply_model(model, inputs, checked, Opening(builder.folder, backend="reference"))
    if isinstance(stage, FormulaStage) and AS_POWER in stage.call.record:
        builder.require_revision(1 + (AS_POWER in node.settings), "resampling a signal", 2)
    if kind == "decode" and any(key.startswith("keep=") for key in node.settings["keys"]):
        return replace(stage, label=stage.label._replace(masks_by="keep"))
    return stage


def _model_of(settings: Mapping[str, Any], inputs: Mapping[str, Input]) -> Model:
    if settings["model"] == "calc":
        return calc_model(settings["formula"], inputs, settings.get("as_operand", False))
    if settings["model"] == "decode":
        return decode_model(settings["keys"])
    return model_named(settings["model"])


@contextmanager
def _blaming_the_recipe(output: str) -> Iterator[None]:
    try:
        yield
    except PropagateError as error:
        raise PropagateError(
            f"the recipe of {output} is damaged, or asks for what is now refused: {error}"
        ) from error
