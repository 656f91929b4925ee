"""Build the node of a call: of a model, a formula, a gradient or an uncertainty."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from propagate.engine.stage import Builder, Input, Stage
from propagate.errors import PropagateError
from propagate.models.catalog import MODELS
from propagate.node import Node
from propagate.ops.declaration import Model
from propagate.ops.formula.apply import apply_model
from propagate.ops.formula.keys import decode_model
from propagate.ops.formula.user import calc_model
from propagate.ops.opening import Opening
from propagate.ops.sensitivity.derivatives import sigma_name
from propagate.ops.sensitivity.stages import gradient_of, uncertainty_of

_LATER_OPTIONS = {"air_mass"}
"""A recipe without one of these was made with its default."""


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    inputs = {key: builder.build(source, key) for key, source in node.inputs.items()}
    kind, options = node.settings["model"], node.settings["options"]
    if kind == "gradient":
        return gradient_of(inputs["of"], options["by"])
    if kind == "uncertainty":
        return uncertainty_of(inputs["of"], {key: inputs[sigma_name(key)] for key in options["of"]})
    with _as_refused(builder.output):
        model = _model_of(node.settings, inputs)
    builder.require_revision(node, kind, model.revision)
    with _as_refused(builder.output):
        _, checked = model.bind(inputs | options)
        if checked.keys() - _LATER_OPTIONS != options.keys() - _LATER_OPTIONS:
            raise KeyError("an option is missing")
        (stage,) = apply_model(model, inputs, checked, Opening(builder.folder, backend="reference"))
    if kind == "decode" and any(key.startswith("keep=") for key in node.settings["keys"]):
        return replace(stage, label=stage.label._replace(masks_by="keep"))
    return stage


def _model_of(settings: Mapping[str, Any], inputs: Mapping[str, Input]) -> Model:
    if settings["model"] == "calc":
        return calc_model(settings["formula"], inputs, settings.get("as_operand", False))
    return (
        decode_model(settings["keys"])
        if settings["model"] == "decode"
        else MODELS[settings["model"]]
    )


@contextmanager
def _as_refused(output: str) -> Iterator[None]:
    try:
        yield
    except PropagateError as error:
        raise PropagateError(
            f"the recipe of {output} is damaged, or asks for what is now refused: {error}"
        ) from error
