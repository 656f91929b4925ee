"""A model's operands and options, read from its function's signature.

The command, the job-file keys and the recipe all come from here. Only the standard library is
imported, so that `--help` is quick.
"""

from __future__ import annotations

import inspect
import numbers
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from propagate.errors import PropagateError, unknown

if TYPE_CHECKING:
    from propagate.models.setups import Setup
    from propagate.units import Stated

BACKENDS = ("auto", "cpu", "cuda", "reference")
REQUIRED: Any = inspect.Parameter.empty


class Help(NamedTuple):
    """Annotates a parameter."""

    text: str


@dataclass(frozen=True)
class Parameter:
    name: str
    help: str = ""
    kind: Literal["operand", "choice", "flag", "number", "dimension"] = "operand"
    default: Any = REQUIRED
    choices: tuple[Any, ...] = ()

    def checked(self, value: Any) -> Any:
        """An option's value, which may come from Python or a job file."""
        is_flag = type(value).__name__ == "bool"
        if self.kind == "choice":
            found = [choice for choice in self.choices if str(choice) == str(value)]
            if not found:
                raise unknown(self.name, value, map(str, self.choices))
            return found[0]
        if self.kind == "flag" and is_flag:
            return bool(value)
        if self.kind == "number" and isinstance(value, numbers.Real) and not is_flag:
            return float(value)
        if self.kind == "dimension" and isinstance(value, str | int | None) and not is_flag:
            return value
        expected = {"flag": "true or false", "number": "a number"}.get(
            self.kind, "a dimension's name"
        )
        raise PropagateError(f"{self.name} must be {expected}, not {value!r}.")


@dataclass(frozen=True)
class Model:
    name: str
    parameters: tuple[Parameter, ...]
    setup: Callable[[Mapping[str, Stated], Mapping[str, Any]], Setup]
    """From the operands' units and the options to the formula."""
    doc: str = ""
    example: str = ""
    """Of the command line."""
    recipe: Mapping[str, Any] | None = None
    """What a recipe needs, besides the name, to find the formula again."""

    def bind(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The operands that were given, and every option."""
        known = {parameter.name: parameter for parameter in self.parameters}
        for name in arguments:
            if name not in known:
                raise PropagateError(f"{self.name}: {unknown('operand or option', name, known)}")
        operands, options = {}, {}
        for name, parameter in known.items():
            value = arguments.get(name)
            if value is None and parameter.default is REQUIRED:
                raise PropagateError(f"{self.name} needs {name}. {parameter.help}".strip())
            value = parameter.default if value is None else value
            if parameter.kind != "operand":
                options[name] = parameter.checked(value)
            elif value is not None:
                operands[name] = value
        return operands, options


def parameters_of(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "backend":
            continue
        base, annotation = typing.get_args(parameter.annotation)
        choices = typing.get_args(base) if typing.get_origin(base) is Literal else ()
        kinds = {Any: "operand", bool: "flag", float: "number"}
        kind: Any = "choice" if choices else kinds.get(base, "dimension")
        found.append(Parameter(name, annotation.text, kind, parameter.default, choices))
    return tuple(found)


def model_of(function: Any) -> Model:
    model = getattr(function, "model", None)
    if not isinstance(model, Model):
        raise PropagateError(
            f"expected a model, such as propagate.transmittance or a function under "
            f"@propagate.fuse, not {getattr(function, '__name__', type(function).__name__)}."
        )
    return model
