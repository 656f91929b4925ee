"""Sloping ground, low sun, refraction, and the inverse."""

import numpy as np
import pytest

import propagate
from propagate import PropagateError, PropagateWarning, column, invert, transmittance
from tests.support import assert_close, assert_same_bits, command, packed_scene, read, write

RANDOM = np.random.default_rng(0)
ANGLE, SLOPE, ASPECT = (RANDOM.uniform(0, top, 500) for top in (50, 30, 360))
DEPTH = {"optical_depth": 1, "passes": 1, "quantity": "total-optical-depth"}
GEOMETRIES = {
    "level": {"angle": (ANGLE, "deg"), "return_angle": "10 deg"},
    "slope": {
        "angle": (ANGLE, "deg"),
        "slope": (SLOPE, "deg"),
        "aspect": (ASPECT, "deg"),
        "azimuth": "1 rad",
    },
    "low sun": {"angle": (ANGLE + 39, "deg"), "air_mass": "kasten-young", "passes": 1},
    "water": {"angle": (ANGLE, "deg"), "refractive_index": 1.34},
}


def direction(zenith, azimuth):
    """East, north and up."""
    zenith, azimuth = np.broadcast_arrays(np.radians(zenith), np.radians(azimuth))
    return np.array(
        [np.sin(zenith) * np.sin(azimuth), np.sin(zenith) * np.cos(azimuth), np.cos(zenith)]
    )


def in_unit(degrees, unit):
    return {"deg": degrees, "rad": np.radians(degrees), "cos": np.cos(np.radians(degrees))}[
        unit
    ], unit


@pytest.mark.parametrize("unit", ["deg", "rad", "cos"])
def test_each_air_mass_in_each_unit(unit):
    def air_mass(**geometry):
        return transmittance(**DEPTH, angle=in_unit(ANGLE, unit), backend="reference", **geometry)

    normal, beam = direction(SLOPE, ASPECT), direction(ANGLE, 260)
    found = air_mass(slope=in_unit(SLOPE, unit), aspect=(ASPECT, "deg"), azimuth="-100 deg")
    assert_close(found, normal[2] / (normal * beam).sum(axis=0), 1e-11)
    assert_close(
        air_mass(refractive_index=1.34),
        1 / np.cos(np.arcsin(np.sin(np.radians(ANGLE)) / 1.34)),
        1e-12,
    )
    assert_close(
        air_mass(air_mass="kasten-young"),
        1 / (beam[2] + 0.50572 * (96.07995 - ANGLE) ** -1.6364),
        1e-12,
    )


def test_kasten_young_ends_at_the_horizon():
    found = transmittance(**DEPTH, angle="[-90, 90, 90.1] deg", air_mass="kasten-young")
    assert_close(found, [37.91961, 37.91961, np.nan], 1e-5)


def test_pixels_that_face_away_or_have_no_such_slope_are_counted():
    slopes = np.array([10, 49, 51, 80, -1, 95, np.nan]), "deg"
    geometry = {"angle": "40 deg", "slope": slopes, "aspect": "180 deg", "azimuth": "0 deg"}
    report = propagate.verify(transmittance, **DEPTH, **geometry)
    assert (report.valid, report.counts["facing_away"], report.counts["impossible_slope"]) == (
        2,
        2,
        2,
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--slope 5deg --aspect 5deg --azimuth 5deg", "needs an angle"),
        ("--angle 9deg --slope 5deg", "also needs aspect and azimuth"),
        ("--angle 9deg --azimuth 5deg", "only on sloping ground"),
        ("--angle 9deg --slope 5 --aspect 5deg --azimuth 5deg", "slope needs units"),
        ("--angle 9deg --slope 5deg --aspect 0.5cos --azimuth 5deg", "east from west"),
        ("--angle 9deg --slope 5deg --aspect 5deg --dem path.tif,units=m", "Give only one"),
        ("--angle 9deg --dem path.tif --azimuth 5deg", "dem needs units"),
        ("--angle 9deg --dem 5m --azimuth 5deg", "must be a raster"),
        (
            "--angle 9deg --dem path.tif,units=m --azimuth 5deg --return-angle 5deg",
            "azimuth of its own",
        ),
        ("--angle 9deg --dem path.tif,units=m --air-mass kasten-young", "Give only one"),
        ("--angle 9deg --refractive-index 1.3 --air-mass kasten-young", "Give only one"),
        ("--angle 9deg --refractive-index 0.75", "at least 1"),
        ("--air-mass kasten-young", "needs an angle"),
    ],
)
def test_what_makes_no_physical_sense_is_refused(options, words):
    packed_scene()
    assert words in command(f"transmittance --optical-depth kappa.tif {options} -o t.tif", 1)


@pytest.mark.parametrize("cumulative", [False, True])
def test_each_layer_of_a_column_bends_the_beam_by_its_own_index(cumulative):
    kappa, indices = np.random.default_rng(1).uniform(0.1, 1, (3, 4, 5)), np.array([1.1, 1.3, 1.8])
    layers = {"kappa": kappa, "thickness": 0.5, "angle": "50 deg", "cumulative": cumulative}
    secants = 1 / np.cos(np.arcsin(np.sin(np.radians(50)) / indices))
    expected = np.exp(-np.cumsum(kappa * secants[:, None, None], axis=0))
    assert_close(
        column(**layers, refractive_index=list(indices)), expected if cumulative else expected[-1]
    )
    assert propagate.verify(column, **layers, refractive_index=1.3).passed
    assert propagate.verify(column, **layers, air_mass="kasten-young").passed


@pytest.mark.parametrize("name", GEOMETRIES)
def test_invert_undoes_transmittance(name):
    geometry, path = GEOMETRIES[name], np.random.default_rng(1).uniform(5, 30, 500)
    t = transmittance("40 dB/km", (path, "m"), **geometry)
    assert_close(invert(t, kappa="40 dB/km", **geometry), path / 1000, 5e-6)
    assert_close(invert(t, path=(path, "m"), **geometry), np.full(500, 0.004 * np.log(10)), 5e-6)
    assert_close(invert(t, **geometry), path * 0.004 * np.log(10), 5e-6)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_gpu_gives_the_same_bits(name, cupy):
    arguments = {"transmittance": np.linspace(0.1, 0.9, 500), "kappa": 0.2, **GEOMETRIES[name]}
    assert_same_bits(invert(**arguments, backend="cuda"), invert(**arguments, backend="cpu"))


@pytest.mark.parametrize(
    ("name", "by"),
    [
        ("slope", "slope"),
        ("slope", "aspect"),
        ("slope", "angle"),
        ("low sun", "angle"),
        ("water", "angle"),
    ],
)
def test_gradients_by_the_angles(name, by):
    operands = {"optical_depth": 0.1, "backend": "reference", **GEOMETRIES[name]}
    above, below = (
        transmittance(**operands | {by: (operands[by][0] + step, "deg")}) for step in (1e-5, -1e-5)
    )
    found = propagate.gradient(transmittance, by, **operands)
    np.testing.assert_allclose(found, (above - below) / 2e-5, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    ("known", "sought", "units"),
    [
        ("--kappa 0.2dB/ft", "path", "ft"),
        ("--kappa 0.2", "path", "1"),
        ("--path 2km", "kappa", "1/km"),
        ("--path 2", "kappa", "1"),
        ("", "optical-depth", "1"),
    ],
)
def test_the_result_of_invert_has_units_and_goes_straight_back(known, sought, units):
    write("t.tif", np.random.default_rng(1).uniform(0.1, 0.9, (5, 6)).astype("f4"))
    command(f"invert --transmittance t.tif {known} --angle 30deg -o found.tif")
    assert propagate.open("found.tif").units == units
    command(f"transmittance {known} --{sought} found.tif --angle 30deg -o back.tif")
    assert_close(read("back.tif"), read("t.tif"))
    assert propagate.verify("found.tif").passed


def test_where_nothing_came_through_is_nodata_and_counted():
    write("t.tif", np.array([[0.5, 0, -0.1, 1.2, 0.5, np.nan]], "f4"))
    write("h.tif", np.array([[2, 2, 2, 2, 0, 2]], "u1"))
    sigma = "--sigma transmittance=0.01 --sigma-output s.tif"
    shown = command(f"invert --transmittance t.tif --path h.tif,units=m {sigma} -o k.tif -v")
    for count in ("saturated_transmittance: 2", "transmittance_above_1: 1", "zero_path: 1"):
        assert count in shown
    assert_close(read("k.tif"), -np.log([[0.5, np.nan, np.nan, 1.2, np.nan, np.nan]]) / 4)
    assert_close(read("s.tif"), 0.01 / 4 / np.array([[0.5, np.nan, np.nan, 1.2, np.nan, np.nan]]))


@pytest.mark.parametrize(
    ("made", "given", "words"),
    [
        ({"quantity": "absorptance"}, {}, "a model's absorptance"),
        ({"passes": 1}, {}, "`passes=1`"),
        ({"angle": "30 deg"}, {}, "give its angle"),
        ({}, {"kappa": 1, "path": 1}, "not both"),
    ],
)
def test_invert_refuses_another_beam_than_the_one_that_made_it(made, given, words):
    packed_scene()
    with pytest.raises(PropagateError, match=words):
        invert(transmittance("kappa.tif", "path.tif", **made), **given)


def test_infinite_pixels_are_not_valid_and_float32_is_not_blamed():
    write("a.tif", np.array([[0, 1, 2]], "f4"))
    with pytest.warns(PropagateWarning, match="1 pixels are infinite.*logarithm of 0"):
        report = propagate.save(propagate.calc("log(a)", a="a.tif"), "o.tif")
    assert (report.valid, report.counts["infinite"]) == (2, 1)
    assert "float32" not in report.warnings[0]


def test_float32_is_blamed_where_only_the_output_has_no_room():
    result = propagate.calc(
        "a * 1e300 + 1",
        a=propagate.open(write("a.tif", np.array([[0, 1, 2]], "f4"))),
        dtype="float64",
    )
    with pytest.warns(PropagateWarning, match="2 pixels are infinite.*float32 ends at"):
        propagate.save(result, "o.tif")
    assert propagate.save(result, "wide.tif", dtype="float64").valid == 3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_infinite_pixels_are_not_valid_when_packed(backend):
    write("a.tif", np.array([[0, 1, 2, 9]], "f4"))
    result = propagate.calc("log(a)", a="a.tif", backend=backend)
    with pytest.warns(PropagateWarning):
        report = propagate.save(result, "o.tif", dtype="uint8", output_range=(-1, 1))
    assert (report.valid, report.counts["infinite"], report.counts["saturated"]) == (3, 1, 1)


@pytest.mark.parametrize(("units", "advice"), [("amplitude", "Square it"), ("dB", "for a loss")])
def test_a_transmittance_that_is_no_ratio_of_powers_is_refused(units, advice):
    write("t.tif", np.full((2, 2), 0.5, "f4"), edit={"units": [units]})
    with pytest.raises(PropagateError, match=advice):
        invert("t.tif")


def test_the_survey_foot_is_a_length():
    write("h.tif", np.full((2, 2), 3937, "f4"), edit={"units": ["US survey foot"]})
    kappa = invert(np.exp(-2.4), path="h.tif")
    assert kappa.units == "1/US_survey_foot"
    assert_close(transmittance(kappa, "1200 m"), np.full((2, 2), np.exp(-2.4)))
