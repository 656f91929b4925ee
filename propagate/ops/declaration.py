"""A model: its formula, and its operands and options, read from the signature that declares them.

The Python function, the command, the job-file keys and the recipe all come from that signature.
Nothing here or in a model's own file imports NumPy, so that `--help` is quick.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

from propagate.errors import PropagateError, unknown
from propagate.meaning import Meaning
from propagate.numerics.functions import Condition, Value
from propagate.parameters import REQUIRED, Parameter, Precision
from propagate.paths import PathLike
from propagate.units import Stated

if TYPE_CHECKING:
    from propagate.engine.stage import Input, Stage
    from propagate.numerics.layers import Layers
    from propagate.numerics.tape import Tape
    from propagate.ops.opening import Opening


Values = Mapping[str, Value]
"""The operands by name, in the units in which they were given."""


class Outcome(NamedTuple):
    """What a formula returns."""

    value: Value
    cases: Mapping[str, Condition] = {}
    """Conditions whose pixels are counted, by the name of their entry in `Product.warnings`."""


Formula = Callable[[Values, "Layers"], Outcome]


class Product(NamedTuple):
    """One result of a model, such as a transmittance or its sigma."""

    formula: Formula
    operands: tuple[str, ...]
    name: str
    long_name: str
    units: str | None = None
    warnings: Mapping[str, str] = {}
    """The warning for each case that the formula counts, with {} for the number of pixels."""
    is_fraction: bool = False
    """Whether it should lie between 0 and 1."""
    error_floor: float = 0.0
    """Errors are relative to at least this. A level in dB passes through 0 without cancelling."""
    nodata_hint: str = ""
    """A likely cause, if every pixel comes out as nodata."""
    meaning: Meaning | None = None
    integer_operands: tuple[str, ...] = ()
    """The operands whose stored integers the formula gets too, under `bits.integer_name`."""
    compared_operands: tuple[str, ...] = ()
    """The operands that the formula tests for equality."""
    nodata_tests: tuple[str, ...] = ()
    """The operands that the formula tests for NaN."""
    numbers: tuple[float, ...] = ()
    """Those that the user wrote in the formula."""
    holds_decibels: bool = False
    is_condition: bool = False
    masks_nodata: bool = True
    """Whether nodata in any operand is nodata in the result. If not, that is left to NaN."""
    angle_unit: str | None = None
    """See `Stated.angle_unit`."""


class Layering(NamedTuple):
    """The dimension along which a formula sums, and which operands lie along it."""

    dim: str | int
    """Its name, or the number of an axis."""
    option: str
    """The option with which the user chooses it."""
    stack: str
    """The operand that usually has the layers."""
    per_layer: tuple[str, ...]
    """The operands that are often a plain list, with one number for each layer."""
    others: tuple[str, ...] = ()
    """Further operands that may have layers."""
    reduces: bool = False
    """Whether the result has lost the dimension."""

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.stack, *self.per_layer, *self.others)


Units = Mapping[str, Stated]
"""The unit of each operand that was given, by the operand's name."""
Options = Mapping[str, Any]
"""Every option by name, checked against its declaration."""


class Setup(NamedTuple):
    products: tuple[Product, ...]
    """The model's results, which all have the same operands."""
    layering: Layering | None = None
    in_float64: bool = False
    """Whether the kernel decodes to float64, for an exponent that float32 is too coarse for."""
    folds_numbers: bool = True
    """Whether plain numbers are combined in float64 before they meet a raster."""
    derive: Callable[[Mapping[str, Input]], Mapping[str, Input]] | None = None
    """Makes further operands from those that were given, such as slopes from heights."""
    powers: tuple[str, ...] = ()
    """The operands that are resampled as powers, if they are amplitudes or levels."""
    inner_calls: tuple[InnerCall, ...] = ()
    """The models that a user's function calls. Each result is an operand of what follows it."""
    read: Callable[[Opening], Stage] | None = None
    """Makes the result in place of `products`, for a model with no formula, such as `grid`."""
    precision: Precision | None = None
    """That of the result, if it does not follow the operands'."""


Operand: TypeAlias = Any
"""A number, a number with a unit (`"0.3 dB/m"`), one value per band (`"[0.05, 0.08] 1/m"`), a
file, a DataArray, a NumPy, masked, CuPy or Dask array, or a pair of an array and its unit."""
Dimension: TypeAlias = str | int
"""A dimension's name, or for bare arrays the number of an axis."""
Paths: TypeAlias = PathLike | Sequence[PathLike]
"""Files that are not rasters, or patterns of them. A command takes them as its arguments."""
Setting: TypeAlias = Any | None
"""An option that its model parses itself. It replaces any run option of the same name."""

Declaration = TypeVar("Declaration", bound=Callable[..., None])


ENGINE_KEYWORDS = {
    "backend": "auto, cpu, cuda, or reference for plain NumPy. One that cannot run is an error.",
    "dtype": "float32 or float64. By default float64 if an array among the operands is that.",
}
"""What a model's function takes besides its operands and options, with the help for each."""
_KIND_OF_TYPE: dict[object, str] = {
    Operand: "operand",
    bool: "flag",
    float: "number",
    Dimension: "dimension",
    Dimension | None: "dimension",
    Paths: "paths",
    Setting: "setting",
}


class Help(NamedTuple):
    """A parameter's text in docstrings and `--help`, given as `Annotated[TYPE, Help(...)]`."""

    text: str


class Model(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    set_up: Callable[[Units, Options], Setup]
    """Checks the operands' units and the options, and gives the formula."""
    doc: str = ""
    example: str = ""
    """The arguments of an example command."""
    revision: int = 1
    """Raised when the formula is mended, so that a rerun makes its outputs again."""
    recipe: Mapping[str, object] = {}
    """What a recipe needs, besides the name, to find the formula again."""

    def bind(self, arguments: Mapping[str, object]) -> tuple[dict[str, Operand], dict[str, object]]:
        """Split the arguments into the operands that were given, and a value for every option."""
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


def without_keywords(arguments: Mapping[str, Operand]) -> dict[str, Operand]:
    """Only the operands and options among a call's arguments."""
    return {name: value for name, value in arguments.items() if name not in ENGINE_KEYWORDS}


def declares_model(
    set_up: Callable[[Units, Options], Setup], example: str = "", revision: int = 1
) -> Callable[[Declaration], Declaration]:
    """Declare a model by a function with no body, which gives its name, signature and docstring."""

    def declare(function: Declaration) -> Declaration:
        parameters = inspect.signature(function, eval_str=True).parameters
        declared = tuple(
            _parameter(x) for x in parameters.values() if x.name not in ENGINE_KEYWORDS
        )
        doc = inspect.getdoc(function) or ""
        function.__dict__["model"] = Model(
            function.__name__, declared, set_up, doc, example, revision
        )
        helps = {f"{note.name} : {note.described}": note.help for note in declared}
        function.__doc__ = f"{doc}\n\n{parameters_section(helps, parameters)}"
        return function

    return declare


def parameters_section(helps: Mapping[str, str], taken: Container[str] = ENGINE_KEYWORDS) -> str:
    """The Parameters section of a model's docstring, with the engine's keywords that it takes."""
    helps = {**helps, **{f"{key} : str": x for key, x in ENGINE_KEYWORDS.items() if key in taken}}
    return "Parameters\n----------\n" + "".join(f"{k}\n    {text}\n" for k, text in helps.items())


def _parameter(declared: inspect.Parameter) -> Parameter:
    annotation = declared.annotation
    if typing.get_origin(annotation) is not Annotated:
        raise TypeError(f"declare {declared.name} as Annotated[TYPE, Help(...)]")
    base, described = typing.get_args(annotation)
    if typing.get_origin(base) is Literal:
        choices = typing.get_args(base)
        return Parameter(declared.name, described.text, "choice", declared.default, choices)
    if base not in _KIND_OF_TYPE:
        raise TypeError(
            f"{declared.name} has the type {base}, which commands and job files cannot give. "
            "Use Operand, Dimension, bool, float or a Literal."
        )
    return Parameter(declared.name, described.text, _KIND_OF_TYPE[base], declared.default)


def model_of(function: object) -> Model:
    model = getattr(function, "model", None)
    if not isinstance(model, Model):
        raise PropagateError(
            f"expected a model, such as propagate.transmittance or a function under "
            f"@propagate.fuse, not {getattr(function, '__name__', type(function).__name__)}."
        )
    return model


class InnerCall(NamedTuple):
    """A model that a user's function calls."""

    name: str
    model: Model
    arguments: Mapping[str, object]


class InnerOperand(NamedTuple):
    """What a user's function has computed, and passes to a model."""

    tape: Tape
    units: str | None
