"""The transmittance of a medium along a beam, by the Beer-Lambert law.

    τ = passes · κ · ℓ / cos θ        T = exp(-τ)

    κ  one-way extinction of power [1/m], or per unit of a dimensionless path
    ℓ  vertical path [m], or a dimensionless amount such as leaf area index
    θ  angle from the vertical [deg, rad, or as its cosine]

That is for a level slab and a straight beam; `geometry.py` has what stands for 1 / cos θ elsewhere.
What is scattered out of the beam does not return.

Reference: "Beer-Lambert law", IUPAC Gold Book, doi:10.1351/goldbook.B00626. The two-way slant form
is that of Attema and Ulaby (1978), Radio Science 13(2), 357-364.
"""

from functools import partial
from typing import Annotated, Literal, NamedTuple

from propagate.errors import PropagateError
from propagate.meaning import Meaning
from propagate.models.geometry import (
    AirMass,
    Angle,
    Aspect,
    Azimuth,
    BeamGeometry,
    Dem,
    RefractiveIndex,
    ReturnAngle,
    Slope,
    formula_operands,
    geometry_of,
    terrain_operands,
)
from propagate.numerics.functions import Condition, UnaryFunction, Value, exp, expm1, multiply_all
from propagate.ops.declaration import (
    Formula,
    Help,
    Operand,
    Options,
    Outcome,
    Product,
    Setup,
    Units,
    Values,
    declares_model,
)
from propagate.parameters import Backend, Precision
from propagate.units import DB_PER_NEPER, Stated, find


class Beam(NamedTuple):
    """The way through the medium, as far as the units and options decide it."""

    terms: tuple[str, ...]
    """The operands whose product is the vertical depth: κ and ℓ, or the optical depth alone."""
    unit_factor: float
    """Converts that product to nepers."""
    passes: int
    geometry: BeamGeometry
    given_depth: Meaning | None = None
    """What `optical_depth` already holds, if that operand is another model's result."""

    def optical_depth(self, values: Values) -> Value:
        """τ [1] = passes·κ·ℓ·m."""
        return self.along_beam(values, *(values[name] for name in self.terms))

    def along_beam(self, values: Values, *kappa_and_path: Value) -> Value:
        """τ [1] from the factors of the vertical depth. With a return angle, κ·ℓ·(m + mᵣ)."""
        air_mass = self.geometry.air_mass(values)
        if "return_angle" not in self.geometry.angle_units:
            return multiply_all(self.unit_factor, *kappa_and_path, self.passes, air_mass)
        air_mass_back = self.geometry.air_mass(values, "return_angle")
        return multiply_all(self.unit_factor, *kappa_and_path, air_mass + air_mass_back)

    def cases(self, values: Values) -> dict[str, Condition]:
        negatives = {f"negative_{name}": values[name] < 0 for name in self.terms}
        return negatives | self.geometry.cases(values)

    def warnings(self) -> dict[str, str]:
        text = "is negative at {} pixels, and was used as given. To make them 0, add clip=0: to it."
        negatives = {f"negative_{name}": f"{name} {text}" for name in self.terms}
        return negatives | self.geometry.warnings()


def transmitted(tau: Value) -> Value:
    """T [1] = exp(-τ)."""
    return exp(-tau)


def absorbed(tau: Value) -> Value:
    """1 - T [1], without the cancellation of a thin medium."""
    return -expm1(-tau)


def loss_db(tau: Value) -> Value:
    """-10·log10(T) [dB], which stays finite where T underflows."""
    return DB_PER_NEPER * tau


class _Quantity(NamedTuple):
    of_depth: UnaryFunction
    noun: str
    units: str = "1"
    is_fraction: bool = False


QUANTITIES = {
    "transmittance": _Quantity(transmitted, "transmittance", is_fraction=True),
    "absorptance": _Quantity(absorbed, "absorptance", is_fraction=True),
    "total-optical-depth": _Quantity(lambda tau: tau, "optical depth"),
    "loss-db": _Quantity(loss_db, "loss", "dB"),
}


def _formula(beam: Beam, quantity: str, values: Values, layers: object) -> Outcome:
    return Outcome(QUANTITIES[quantity].of_depth(beam.optical_depth(values)), beam.cases(values))


# The checks of the units


def beam_of(units: Units, options: Options, path: str = "path") -> Beam:
    """Check the operands of the medium and the beam. `path` names the operand that is ℓ."""
    terms = tuple(name for name in ("kappa", path, "optical_depth") if name in units)
    if terms not in (("kappa", path), ("optical_depth",)):
        raise PropagateError("give both kappa and path, or optical_depth alone.")
    geometry = geometry_of(units, options)
    if "optical_depth" not in units:
        return Beam(terms, _to_nepers(units["kappa"], units[path]), options["passes"], geometry)
    depth = units["optical_depth"]
    depth.require_plain()
    _require_counted_once(depth.meaning, options["passes"], "angle" in units)
    return Beam(terms, 1.0, options["passes"], geometry, depth.meaning)


def _require_counted_once(depth: Meaning | None, passes: int, has_angle: bool) -> None:
    """Refuse a model's result as `optical_depth` if passes or angle would count twice."""
    if depth is None:
        return
    if depth.quantity != "total-optical-depth":
        raise PropagateError(
            f"optical_depth was given a model's {depth.quantity}, which is no optical depth. Make "
            'it with `quantity="total-optical-depth"`, `passes=1` and no angle.'
        )
    if depth.passes > 1 and passes > 1:
        raise PropagateError(
            "optical_depth already holds the way there and back, which would be counted twice. "
            "Give `passes=1` here, or make it with `passes=1`."
        )
    if depth.is_slant and has_angle:
        raise PropagateError(
            "optical_depth already holds along a slant beam, and the angle would be counted twice. "
            "Leave out the angle here (with `passes=1` if it holds both ways), or where it is made."
        )


def _to_nepers(kappa: Stated, length: Stated) -> float:
    """The factor that makes an optical depth of κ·ℓ. A κ with no unit is per unit of ℓ."""
    if kappa.is_plain:
        if length.by_user and not length.is_plain:
            length.require("length")
        return 1.0
    is_of_another_amount = not length.is_plain and not find(length.text or "", "length")
    if is_of_another_amount and not find(kappa.text or "", "extinction"):
        raise PropagateError(
            f"{kappa.name} is in {kappa.text}, and only units per length, such as 1/m or dB/km, "
            f"are converted. If it is per unit of the {length.name}, as a mass extinction is, "
            "give both with no unit, or with units=1. It must then be in nepers, not decibels."
        )
    per_metre = kappa.require("extinction").factor
    if length.text is not None and length.is_plain:
        raise PropagateError(
            f"{kappa.name} is in {kappa.text}, but {length.name} has the dimensionless units "
            f"{length.text}. Give {kappa.name} with no unit, per unit of the {length.name}."
        )
    return per_metre * length.require("length", f", since {kappa.name} is in {kappa.text}").factor


def quantity_product(formula: Formula, units: Units, beam: Beam, quantity: str) -> Product:
    """The product of a formula that gives `quantity`, with its name, unit and meaning."""
    depth = beam.given_depth or Meaning(quantity, passes=1, is_slant=False)
    meaning = Meaning(quantity, beam.passes * depth.passes, depth.is_slant or "angle" in units)
    ways = "one-way" if meaning.passes == 1 else "two-way"
    _, noun, unit, is_fraction = QUANTITIES[quantity]
    return Product(
        formula,
        formula_operands(units),
        name=quantity.replace("-", "_"),
        long_name=f"{ways} {noun}",
        units=unit,
        warnings=beam.warnings(),
        is_fraction=is_fraction,
        nodata_hint=beam.geometry.nodata_hint,
        meaning=meaning,
    )


def _set_up(units: Units, options: Options) -> Setup:
    beam, quantity = beam_of(units, options), options["quantity"]
    product = quantity_product(partial(_formula, beam, quantity), units, beam, quantity)
    return Setup((product,), derive=terrain_operands)


# The declaration

Kappa = Annotated[
    Operand,
    Help(
        "One-way power extinction κ: 1/m, 1/km, dB/m, dB/km or dB20/m. "
        "With no unit, per unit of the path."
    ),
]
Path = Annotated[Operand, Help("Vertical path ℓ: m, km, or dimensionless, such as LAI.")]
OpticalDepth = Annotated[Operand, Help("κ·ℓ, vertical and one way, in place of kappa and path.")]
Passes = Annotated[Literal[1, 2], Help("1 for one way, 2 for there and back.")]
Quantity = Annotated[
    Literal["transmittance", "absorptance", "total-optical-depth", "loss-db"],
    Help("T, 1 - T, τ, or the loss as a positive number of dB."),
]


@declares_model(_set_up, "--kappa 0.3dB/m --path height.tif,units=m --angle 40deg -o t.tif")
def transmittance(
    kappa: Kappa = None,
    path: Path = None,
    *,
    optical_depth: OpticalDepth = None,
    angle: Angle = None,
    return_angle: ReturnAngle = None,
    slope: Slope = None,
    aspect: Aspect = None,
    azimuth: Azimuth = None,
    dem: Dem = None,
    air_mass: AirMass = "secant",
    refractive_index: RefractiveIndex = None,
    passes: Passes = 2,
    quantity: Quantity = "transmittance",
    backend: Backend = "auto",
    dtype: Precision | None = None,
) -> None:
    """Transmittance T = exp(-τ), with τ = passes·κ·ℓ / cos θ.

    With a return angle, 1/cos θ + 1/cos θᵣ replaces 2/cos θ. Angles of 90° or more give nodata.
    Sloping ground, a low sun and water each have their own factor in place of 1/cos θ.
    """
