"""The built-in models. Each signature is the one declaration of its operands and options.

An operand is a number, a number with a unit (`"0.3 dB/m"`), one value per band
(`"[0.05, 0.08] 1/m"`), a file, a DataArray, a NumPy, masked, CuPy or Dask array, or a pair of an
array and its unit.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from propagate.models.declaration import Help, Model, model_of, parameters_of

F = TypeVar("F", bound=Callable[..., Any])

Backend = Literal["auto", "cpu", "cuda", "reference"]
Kappa = Annotated[
    Any,
    Help(
        "One-way power extinction κ: 1/m, 1/km, dB/m, dB/km or dB20/m. "
        "With no unit, per unit of the path."
    ),
]
Path = Annotated[Any, Help("Vertical path ℓ: m, km, or dimensionless, such as LAI.")]
OpticalDepth = Annotated[Any, Help("κ·ℓ, vertical and one way, in place of kappa and path.")]
Angle = Annotated[Any, Help("Angle θ from the vertical: deg, rad or cos. Vertical if left out.")]
ReturnAngle = Annotated[Any, Help("Angle of the way back, if it differs: deg, rad or cos.")]
Passes = Annotated[Literal[1, 2], Help("1 for one way, 2 for there and back.")]
Quantity = Annotated[
    Literal["transmittance", "absorptance", "total-optical-depth", "loss-db"],
    Help("T, 1 - T, τ, or the loss as a positive number of dB."),
]
Signal = Annotated[Any, Help("Signal S: linear power, or dB. The result is in its unit.")]
Background = Annotated[Any, Help("The medium's own return B: linear power, or dB. 0 if left out.")]

MODELS: dict[str, Model] = {}
"""Those that have a command, by name."""


def _setup(name: str, *args: Any) -> Any:
    return getattr(importlib.import_module("propagate.models.setups"), name)(*args)


def _model(example: str = "") -> Callable[[F], F]:
    def declare(function: F) -> F:
        name, parameters, doc = function.__name__, parameters_of(function), inspect.getdoc(function)
        model = Model(name, parameters, partial(_setup, name), doc or "", example)
        function.model = model  # type: ignore[attr-defined]
        described = "".join(f"{p.name}\n    {p.help}\n" for p in parameters)
        function.__doc__ = f"{doc}\n\nParameters\n----------\n{described}backend\n    {_BACKEND}\n"
        if example:
            MODELS[name] = model
        return function

    return declare


_BACKEND = "auto, cpu, cuda, or reference for float64. One that cannot run is an error."


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    from propagate.api.call import call

    return call(model_of(function), arguments)


@_model("--kappa 0.3dB/m --path height.tif,units=m --angle 40deg -o t.tif")
def transmittance(
    kappa: Kappa = None,
    path: Path = None,
    *,
    optical_depth: OpticalDepth = None,
    angle: Angle = None,
    return_angle: ReturnAngle = None,
    passes: Passes = 2,
    quantity: Quantity = "transmittance",
    backend: Backend = "auto",
) -> Any:
    """Transmittance T = exp(-τ), with τ = passes·κ·ℓ / cos θ.

    With a return angle, 1/cos θ + 1/cos θᵣ replaces 2/cos θ. Angles of 90° or more give nodata.
    """
    return _call(transmittance, locals())


@_model("--signal 0.05 --background 0.25 --kappa 0.15 --path lai.tif --angle 35deg -o seen.tif")
def attenuate(
    signal: Signal,
    kappa: Kappa = None,
    path: Path = None,
    *,
    background: Background = None,
    optical_depth: OpticalDepth = None,
    angle: Angle = None,
    return_angle: ReturnAngle = None,
    passes: Passes = 2,
    backend: Backend = "auto",
) -> Any:
    """A signal as seen through a medium: S·T + B·(1 - T).

    T is that of `transmittance`. Levels in dB are combined as linear power.
    """
    return _call(attenuate, locals())


@_model("--signal vv.tif,units=dB --kappa 0.15 --path lai.tif --angle 35deg -o soil.tif")
def correct(
    signal: Signal,
    kappa: Kappa = None,
    path: Path = None,
    *,
    background: Background = None,
    optical_depth: OpticalDepth = None,
    angle: Angle = None,
    return_angle: ReturnAngle = None,
    passes: Passes = 2,
    min_transmittance: Annotated[
        float, Help("Where T is below this, the result is nodata.")
    ] = 1e-3,
    backend: Backend = "auto",
) -> Any:
    """A signal with the medium removed: (S - B·(1 - T)) / T.

    The inverse of `attenuate`. In dB, a corrected power that is not positive is nodata.
    """
    return _call(correct, locals())


@_model("--energy 0.65eV --temperature lst.tif,units=K --reference-temperature 20degC -o rate.tif")
def boltzmann(
    energy: Annotated[
        Any, Help("Energy E. With a temperature: eV, J, J/mol, kJ/mol, 1/cm or K. With beta, any.")
    ],
    *,
    beta: Annotated[Any, Help("β, a plain number per unit of the energy.")] = None,
    temperature: Annotated[Any, Help("Temperature, for β = 1/kT: K or degC.")] = None,
    factor: Annotated[Any, Help("Plain factor s in the exponent. 1 if left out.")] = None,
    prefactor: Annotated[
        Any, Help("Prefactor A, whose unit the result takes. 1 if left out.")
    ] = None,
    reference_temperature: Annotated[
        Any, Help("For the Arrhenius form, with 1/T - 1/Tref in place of 1/T: K or degC.")
    ] = None,
    normalize: Annotated[
        str | int | None, Help("A dimension, such as band, over which the weights sum to 1.")
    ] = None,
    backend: Backend = "auto",
) -> Any:
    """Boltzmann weight or Arrhenius rate A·exp(-β·E·s).

    Give either beta or a temperature. Temperatures at or below 0 K give nodata.
    """
    return _call(boltzmann, locals())


@_model("--kappa layers.tif,units=1/km --thickness 500m --cumulative -o profile.tif")
def column(
    kappa: Annotated[Any, Help("Extinction of each layer: 1/m, 1/km, dB/m, dB/km or dB20/m.")],
    thickness: Annotated[Any, Help("Thickness of the layers, one for all or one each: m or km.")],
    *,
    dim: Annotated[str | int, Help("The dimension of the layers.")] = "band",
    cumulative: Annotated[bool, Help("A result for every layer, in place of the total.")] = False,
    at: Annotated[
        Literal["bottom", "middle", "top"],
        Help("Where in each layer a cumulative result holds. The beam enters at the top."),
    ] = "bottom",
    reverse: Annotated[bool, Help("The beam enters at the last layer.")] = False,
    angle: Angle = None,
    passes: Passes = 2,
    quantity: Quantity = "transmittance",
    backend: Backend = "auto",
) -> Any:
    """Transmittance through layers, with τ = passes·Σ κᵢ·Δzᵢ / cos θ.

    A missing layer makes nodata of whatever lies beyond it.
    """
    return _call(column, locals())


@_model()
def scaled_prod_exp(
    x: Annotated[Any, Help("The first factor.")],
    y: Annotated[Any, Help("The second factor.")],
    c: Annotated[Any, Help("The coefficient.")],
    *,
    backend: Backend = "auto",
) -> Any:
    """exp((c·x)·y), with each step rounded to float32 in that order."""
    return _call(scaled_prod_exp, locals())
