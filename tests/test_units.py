import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from propagate import PropagateError, units

SPELLINGS = [
    ("extinction", 1, ["1/m", "m-1", "m^-1", "m**-1", "m⁻¹", "/m", "Np/m", "Np m-1", "per metre"]),
    ("extinction", 1e-3, ["1/km", "km-1", "nepers per kilometer"]),
    ("extinction", 1e-6, ["Mm-1"]),
    ("extinction", 1e3, ["mm-1"]),
    ("extinction", 1 / 4.342944819032518, ["dB/m", "db/m", "dB m-1", "dB / Meter"]),
    ("extinction", 1 / 8.685889638065036, ["dB20/m"]),
    ("length", 1, ["m", "Meter", "metres", "METERS"]),
    ("length", 0.3048, ["ft", "feet"]),
    ("angle", math.pi / 180, ["deg", "degrees", "°", "Degree"]),
    ("temperature", 1, ["K", "kelvin", "degC", "°C", "ºC", "℃", "degree_C", "degrees Celsius"]),
    ("energy", 11604.518121550082, ["eV"]),
    ("energy", 1000 / 8.31446261815324, ["kJ/mol", "kJ mol-1"]),
    ("energy", 1.4387768775039338, ["1/cm", "cm-1"]),
    ("dimensionless", 1, ["1", "m^2/m^2", "m2 m-2", "m²/m²", "dimensionless"]),
]


@pytest.mark.parametrize(("kind", "factor", "texts"), SPELLINGS)
def test_ordinary_spellings(kind, factor, texts):
    found = {text: (unit := units.find(text, kind)) and unit.factor for text in texts}
    assert found == pytest.approx(dict.fromkeys(texts, factor), rel=1e-14)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ms", "length"),
        ("MeV", "energy"),
        ("degF", "temperature"),
        ("dB", "extinction"),
        ("m", "angle"),
    ],
)
def test_look_alikes_are_not_guessed(text, kind):
    assert units.find(text, kind) is None


def test_an_unknown_unit_comes_with_the_nearest():
    with pytest.raises(PropagateError, match=r"'dB/kn'. Did you mean 'dB/km'"):
        units.Stated("kappa", "dB/kn").require("extinction")


PIECES = st.lists(
    st.sampled_from(["dB", "m", "/", "-1", "^", " ", "k", "per", "°", "20", "s"])
).map("".join)


@settings(max_examples=1000)
@given(st.text() | PIECES, st.sampled_from(sorted({kind for kind, _, _ in SPELLINGS})))
def test_any_text_is_a_unit_or_a_propagate_error(text, kind):
    try:
        unit = units.Stated("x", text).require(kind)
    except PropagateError:
        return
    assert units.find(unit.symbol, kind) == unit
