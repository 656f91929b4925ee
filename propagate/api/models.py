"""The models as Python functions: the built-in ones, `calc` and `fuse`."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, overload

from propagate.api.call import call
from propagate.errors import PropagateError
from propagate.job.names import NO_NAMES, as_formula, find_call
from propagate.models import boltzmann as boltzmann_family
from propagate.models import column as column_family
from propagate.models import invert as invert_family
from propagate.models import lidar as lidar_family
from propagate.models import scaled_prod_exp as scaled_prod_exp_family
from propagate.models import signal as signal_family
from propagate.models import transmittance as transmittance_family
from propagate.numerics import functions
from propagate.ops.declaration import Operand, model_of, parameters_section
from propagate.ops.formula.expression import names_used
from propagate.ops.formula.user import current_recording, fused_model
from propagate.parameters import Precision

Signature = ParamSpec("Signature")
Function = Callable[..., Any]


def _public(declaration: Callable[Signature, None]) -> Callable[Signature, Any]:
    """The function that runs a model, with the signature that declares it."""
    model, signature = model_of(declaration), inspect.signature(declaration)

    @functools.wraps(declaration)
    def function(*args: Signature.args, **kwargs: Signature.kwargs) -> Any:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{model.name}() {error}") from None
        return call(model, arguments)

    function.__module__ = __name__  # where pickle looks for it
    return function


transmittance = _public(transmittance_family.transmittance)
attenuate = _public(signal_family.attenuate)
correct = _public(signal_family.correct)
invert = _public(invert_family.invert)
boltzmann = _public(boltzmann_family.boltzmann)
column = _public(column_family.column)
grid = _public(lidar_family.grid)
scaled_prod_exp = _public(scaled_prod_exp_family.scaled_prod_exp)


def calc(
    formula: str, /, *, backend: str = "auto", dtype: Precision | None = None, **operands: Operand
) -> Any:
    units = None
    texts = [
        formula,
        *(written.formula for value in operands.values() if (written := as_formula(value))),
    ]
    if "units" in operands and not any("units" in names_used(str(text), ()) for text in texts):
        units = operands.pop("units")
        if not isinstance(units, str | None):
            raise PropagateError(f"the formula does not use units, and {units!r:.40} is no unit.")
    model, arguments, names = find_call("calc", formula, operands, NO_NAMES, units=units)
    return call(model, {**arguments, "backend": backend, "dtype": dtype}, names)


calc.__doc__ = (
    'Compute a formula that is given as text, such as `calc("exp(-2*b*lai)", b=0.15, lai=lai)`.\n\n'
    + textwrap.fill(f"It may use {functions.summary(with_constants=True)}.", 96)
    + "\n\n"
    + parameters_section(
        {
            "formula": "It is parsed, and never executed. Nothing in it converts units.",
            "**operands": "One for each name in the formula. `units` labels the result, unless the "
            "formula has an operand of that name.",
        }
    )
)


@overload
def fuse(function: Function, /) -> Function: ...
@overload
def fuse(
    *, units: str | None = None, long_name: str | None = None
) -> Callable[[Function], Function]: ...


def fuse(
    function: Function | None = None, /, *, units: str | None = None, long_name: str | None = None
) -> Function:
    """Make a model of a function that is written in NumPy.

    It gets the decoding, the single kernel, the GPU and the verification of the built-in models,
    and their `backend` and `dtype`, which hold for any models that it calls too.
    Nodata in any operand is nodata in the result. Units are not
    converted.

    Parameters
    ----------
    function
        Each of its arguments is an operand. It may call other models, and return a tuple of
        results. It is run on stand-ins for the operands, so it must use `np.where` and not `if`.
    units, long_name
        Labels for the result.
    """
    if function is None:
        return functools.partial(fuse, units=units, long_name=long_name)
    signature, model = inspect.signature(function), fused_model(function, units, long_name)

    @functools.wraps(function)
    def fused(
        *args: Operand, backend: str = "auto", dtype: Precision | None = None, **kwargs: Operand
    ) -> Any:
        if current_recording.get() is not None:
            return function(*args, **kwargs)
        try:
            operands = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise PropagateError(f"{model.recipe['function']}{signature}: {error}.") from None
        return call(model, {**operands, "backend": backend, "dtype": dtype})

    fused.__dict__["model"] = model
    return fused
