"""The transmittance of a stack of layers.

    τ = passes · Σ κᵢ·Δzᵢ / cos θ        T = exp(-τ)

    κᵢ   one-way extinction of power in layer i [1/m]
    Δzᵢ  its vertical thickness [m]
    θ    angle from the vertical [deg, rad, or as its cosine]

κ is constant within a layer, and the layers are level. With a refractive index, each layer has its
own θ, by Snell's law.

Reference: this is the two-way term of the lidar equation, summed over layers, as in Fernald (1984),
"Analysis of atmospheric lidar observations: some comments", Applied Optics 23(5), 652-653.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from propagate.errors import PropagateError
from propagate.models.geometry import AirMass, Angle, RefractiveIndex
from propagate.models.transmittance import (
    QUANTITIES,
    Beam,
    Passes,
    Quantity,
    beam_of,
    quantity_product,
)
from propagate.numerics.functions import Value, where
from propagate.ops.declaration import (
    Dimension,
    Help,
    Layering,
    Operand,
    Options,
    Outcome,
    Setup,
    Units,
    Values,
    declares_model,
)
from propagate.parameters import Backend, Precision

if TYPE_CHECKING:
    from propagate.engine.stage import Input
    from propagate.numerics.layers import Layers


def _total(beam: Beam, quantity: str, values: Values, layers: "Layers") -> Outcome:
    """The quantity for the way through all the layers."""
    depth = layers.total(_layer_depth(beam, values))
    cases = {f"negative_{name}": layers.maximum(-values[name]) > 0 for name in beam.terms}
    for name, case in beam.geometry.cases(values).items():
        in_every_layer = where(case, 1.0, 0.0) + 0 * values["kappa"]  # which has the layers' axis
        cases[name] = layers.maximum(in_every_layer) > 0
    return Outcome(QUANTITIES[quantity].of_depth(_along_beam(beam, values, depth)), cases)


def _layer_depth(beam: Beam, values: Values) -> Value:
    """κᵢ·Δzᵢ. A refracted beam has an angle of its own in each layer, which goes in here."""
    vertical = values["kappa"] * values["thickness"]
    return beam.along_beam(values, vertical) if "refractive_index" in values else vertical


def _along_beam(beam: Beam, values: Values, summed_depth: Value) -> Value:
    """τ [1] from a sum of `_layer_depth`, which is still vertical unless the beam is refracted."""
    return summed_depth if "refractive_index" in values else beam.along_beam(values, summed_depth)


def _cumulative(
    beam: Beam, quantity: str, at: str, reverse: bool, values: Values, layers: "Layers"
) -> Outcome:
    """The quantity for the way down to the top (entry), middle or bottom (exit) of each layer."""
    layer_depth = _layer_depth(beam, values)
    depth = layers.before(layer_depth, reverse)
    if at == "middle":
        depth = depth + 0.5 * layer_depth
    elif at == "bottom":
        depth = depth + layer_depth
    tau = _along_beam(beam, values, depth)
    return Outcome(QUANTITIES[quantity].of_depth(tau), beam.cases(values))


def _set_up(units: Units, options: Options) -> Setup:
    beam, quantity = beam_of(units, options, path="thickness"), options["quantity"]
    if options["cumulative"]:
        formula = partial(_cumulative, beam, quantity, options["at"], options["reverse"])
    elif options["at"] == "bottom":
        formula = partial(_total, beam, quantity)
    else:
        raise PropagateError(f"at={options['at']} applies to each layer, so it needs cumulative.")
    layering = Layering(
        options["dim"],
        "dim",
        stack="kappa",
        per_layer=("thickness", "refractive_index"),
        reduces=not options["cumulative"],
    )
    return Setup(
        (quantity_product(formula, units, beam, quantity),), layering, derive=_check_thickness
    )


def _check_thickness(inputs: "Mapping[str, Input]") -> "Mapping[str, Input]":
    from propagate.ops.formula.layer_heights import with_warnings_about_thickness  # it needs NumPy

    return with_warnings_about_thickness(inputs)


@declares_model(
    _set_up, "--kappa layers.tif,units=1/km --thickness 500m --cumulative -o profile.tif"
)
def column(
    kappa: Annotated[Operand, Help("Extinction of each layer: 1/m, 1/km, dB/m, dB/km or dB20/m.")],
    thickness: Annotated[
        Operand, Help("Thickness of the layers, one for all or one each: m or km.")
    ],
    *,
    dim: Annotated[Dimension, Help("The dimension of the layers.")] = "band",
    cumulative: Annotated[bool, Help("A result for every layer, in place of the total.")] = False,
    at: Annotated[
        Literal["bottom", "middle", "top"],
        Help("Where in each layer a cumulative result holds. The beam enters at the top."),
    ] = "bottom",
    reverse: Annotated[bool, Help("The beam enters at the last layer.")] = False,
    angle: Angle = None,
    air_mass: AirMass = "secant",
    refractive_index: RefractiveIndex = None,
    passes: Passes = 2,
    quantity: Quantity = "transmittance",
    backend: Backend = "auto",
    dtype: Precision | None = None,
) -> None:
    """Transmittance through layers, with τ = passes·Σ κᵢ·Δzᵢ / cos θ.

    A missing layer makes nodata of whatever lies beyond it.
    """
