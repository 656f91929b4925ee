"""Values that other projects' physics code gives. Only these can test the formulas themselves."""

import math

import numpy as np
import pytest

from propagate import attenuate, boltzmann, column, transmittance

CANOPY = {"kappa": 0.15, "path": 3, "angle": "35 deg"}
VOLUME = 0.1 * 3 * math.cos(math.radians(35))
LAYER = {"kappa": "0.05 1/m", "path": "3 m", "angle": "40 deg"}
RAIN = {"kappa": "1.5813083936601169 dB/km", "path": "5 km"}

CASES = {
    "SenSE WaterCloudCanopy, T": (transmittance, CANOPY, 0.3333050541272378),
    "SenSE WaterCloudCanopy, canopy": (
        attenuate,
        CANOPY | {"signal": 0, "background": VOLUME},
        0.1638373583486436,
    ),
    "SenSE WaterCloudCanopy, with soil": (
        attenuate,
        CANOPY | {"signal": 0.05, "background": VOLUME},
        0.18050261105500548,
    ),
    "SenSE CanopyHomoRT, one way": (transmittance, LAYER | {"passes": 1}, 0.8221675328826942),
    "SenSE CanopyHomoRT, two ways": (transmittance, LAYER, 0.6759594521264161),
    "Kapok rvogfwdvol": (
        transmittance,
        {"kappa": "0.3 dB20/m", "path": "20 m", "angle": "40 deg"},
        0.16472352462423004,
    ),
    "ITU-Rpy P.838-3, one way": (transmittance, RAIN | {"passes": 1}, 0.16193689327407293),
    "ITU-Rpy P.838-3, two ways": (transmittance, RAIN, 0.026223557403258487),
    "pvlib simple air mass": (
        transmittance,
        {"optical_depth": 0.2, "angle": "85 deg", "passes": 1, "quantity": "total-optical-depth"},
        0.2 * 11.47371324566986,
    ),
    "pvlib Kasten-Young air mass": (
        transmittance,
        {"optical_depth": 1, "angle": "[0, 60, 85, 89] deg", "air_mass": "kasten-young"}
        | {"passes": 1, "quantity": "total-optical-depth"},
        [0.9997119918558381, 1.9942928525292494, 10.305791327930304, 26.310555068385266],
    ),
    "Kapok on a slope that faces the sensor": (
        transmittance,
        LAYER | {"slope": "15 deg", "aspect": "100 deg", "azimuth": "100 deg"},
        math.exp(-2 * 0.05 * 3 * math.cos(math.radians(15)) / math.cos(math.radians(40 - 15))),
    ),
    "gfatpy lidar transmittance": (
        column,
        {"kappa": "[1.5e-4, 2.5e-4, 2e-4] 1/m", "thickness": "500 m", "cumulative": True},
        [0.860707976425, 0.670320046036, 0.548811636094],
    ),
    "SMRT snow at 37 GHz": (
        column,
        {
            "kappa": "[0.406482985226, 2.013494064035] 1/m",
            "thickness": "[0.2, 0.5] m",
            "passes": 1,
            "cumulative": True,
        },
        [0.921920212079, 0.336874901719],
    ),
    "pyrealm Arrhenius factor": (
        boltzmann,
        {"energy": "100 kJ/mol", "temperature": "283.15 K", "reference_temperature": "298.15 K"},
        0.118007656866,
    ),
    "RADIS hc/k": (
        boltzmann,
        {"energy": "1000 1/cm", "temperature": "296 K"},
        0.0077448072358799165,
    ),
}


@pytest.mark.parametrize(("backend", "tolerance"), [("reference", 1e-9), ("cpu", 1e-6)])
@pytest.mark.parametrize("source", CASES)
def test_a_model_gives_another_projects_value(source, backend, tolerance):
    model, arguments, expected = CASES[source]
    np.testing.assert_allclose(model(**arguments, backend=backend), expected, rtol=tolerance)
