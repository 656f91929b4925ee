"""The tutorials run, print what they show, and find what their samples were made of."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pvlib import atmosphere, solarposition
from scipy import constants

import propagate
from examples.samples import aerosol, lidar, sentinel1, shallow_water
from tests.docs.pages import assert_prints_what_it_shows, run_page
from tests.storage.servers import S3Server
from tests.support import ROOT, assert_close, assert_same_bits, read


def follow(name):
    """Returns the page's variables."""
    variables = {}
    assert_prints_what_it_shows(run_page(ROOT / f"docs/tutorials/{name}.md", variables))
    assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return variables


def true_soil_db(field, month):
    days = [day for day in sentinel1.RADAR_DATES if day.month == month]
    return 10 * np.log10(np.mean([10 ** (sentinel1.soil_db(field, day) / 10) for day in days]))


def corrected_db(field, month, a, b):
    """What these coefficients make of the field's backscatter, with no speckle and the true LAI."""
    west, north, east, south = sentinel1.FIELDS[field]
    east_km, south_km = np.meshgrid(np.linspace(west, east, 60), np.linspace(north, south, 60))
    secant, means = 1 / np.cos(np.radians(38 + 0.07 * east_km)), []
    for day in (day for day in sentinel1.RADAR_DATES if day.month == month):
        lai = sentinel1.leaf_area(east_km, south_km, day)
        true, fitted = (np.exp(-2 * kappa * lai * secant) for kappa in (sentinel1.B, b))
        seen = 10 ** (sentinel1.soil_db(field, day) / 10) * true + sentinel1.A * lai * (1 - true)
        means.append(np.mean((seen - a * lai * (1 - fitted)) / fitted))
    return 10 * np.log10(np.mean(means))


def test_the_readmes_job_finds_the_soil():
    assert_prints_what_it_shows(run_page(ROOT / "README.md", {}))
    brook = np.nanmean(read("soil.tif")[:, :120, :120], axis=(1, 2))
    expected = [true_soil_db("Brook", month) for month in range(4, 10)]
    assert 10 * np.log10(brook) == pytest.approx(expected, abs=0.15)
    assert Path("soil.png").exists()


def test_sentinel1():
    page = follow("sentinel1")
    truth = sentinel1.A, sentinel1.B, sentinel1.DRY_SOIL_DB, sentinel1.DB_PER_MOISTURE
    assert page["fit"].x == pytest.approx(truth, rel=0.05)
    a, b = page["fit"].x[:2].round(3)
    text = (ROOT / "docs/tutorials/sentinel1.md").read_text(encoding="utf-8")
    assert f"--kappa {b} " in text
    assert f"'={a}*path'" in text
    for field in sentinel1.FIELDS:
        expected = [corrected_db(field, month, a, b) for month in range(4, 10)]
        assert page["soil_db"][field].values == pytest.approx(expected, abs=0.15)
        assert abs(page["seen_db"][field] - expected).max() > 1.5


def test_lidar():
    follow("lidar")
    east, north = np.meshgrid(np.arange(1.0, 200, 2), np.arange(119.0, 0, -2))
    is_clear_of_edges = (abs(abs(north - 60) - 10) > 3) & (abs(east - 100) < 95)
    is_clear_of_edges &= abs(north - 60) < 55
    height = read("height.tif")
    assert abs(read("ground.tif") - lidar.ground_height(east))[is_clear_of_edges].max() < 0.05
    assert abs(height - lidar.canopy_height(north))[is_clear_of_edges].max() < 0.5

    rise = lidar.ground_height(east + 0.5) - lidar.ground_height(east - 0.5)
    angle = np.radians(38)
    for name, azimuth in (("descending", 100), ("ascending", 260)):
        # Grid north is 1.4° east of true north here.
        towards_east = np.sin(np.radians(azimuth - 1.4))
        path = height / (np.cos(angle) - np.sin(angle) * towards_east * rise)
        assert abs(read(f"{name}.tif") - 2 * 0.3 * path)[is_clear_of_edges].max() < 0.1
    sigma = np.hypot(2 * 0.05 * path, 2 * 0.3 * path / height)
    assert abs(read("ascending_sigma.tif") - sigma)[is_clear_of_edges].max() < 0.02


def test_era5():
    follow("era5")
    months = [
        xr.load_dataset(path).t2m[:, 2:-2].astype(float) for path in sorted(Path().glob("t2m*"))
    ]

    def rate(kelvin):
        return np.exp(-0.65 * constants.eV / constants.k * (1 / kelvin - 1 / 288.15))

    rates = xr.load_dataset("rates.nc")
    assert list(rates.valid_time.values) == list(pd.date_range("2020", periods=12, freq="MS"))
    assert_close(rates.mean_rate, [rate(month).mean("valid_time") for month in months])
    assert_close(rates.rate_of_mean, [rate(month.mean("valid_time")) for month in months], 3e-6)
    assert_same_bits(xr.load_dataset("mean_rate.nc").rate, rates.mean_rate)


def test_aerosol():
    page = follow("aerosol")
    latitude, longitude = np.meshgrid(aerosol.LATITUDES, aerosol.LONGITUDES, indexing="ij")
    hour_angle = solarposition.hour_angle(
        pd.DatetimeIndex([aerosol.TIME], tz="UTC"),
        longitude,
        solarposition.equation_of_time_spencer71(15),
    )
    zenith = solarposition.solar_zenith_analytical(
        np.radians(latitude), np.radians(hour_angle), solarposition.declination_spencer71(15)
    )
    air_mass = atmosphere.get_relative_airmass(np.degrees(zenith), "young1994")
    stored = xr.load_dataset("cams.nc").squeeze()
    alpha = atmosphere.angstrom_alpha(stored.aod550, 550, stored.aod865, 865)
    depth = atmosphere.angstrom_aod_at_lambda(stored.aod550.values, 550, alpha.values, 700)
    assert_close(read("direct.tif"), np.exp(-depth * air_mass), 2e-5)
    assert_close(depth, aerosol.optical_depth(700), 0.01)
    share = (page["flat"] / page["transmittance"]).values
    assert share[np.degrees(zenith) < 70] == pytest.approx(1, abs=0.01)
    assert np.nanmax(share[np.degrees(zenith) > 88]) < 0.7


def test_shallow_water(monkeypatch):
    with S3Server().running() as server:
        server.new_bucket("my-bucket")
        monkeypatch.delenv("AWS_NO_SIGN_REQUEST")
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        page = follow("shallow_water")
        Path("bed.tif").write_bytes(server.get("lagoon/bed.tif"))
    error = read("bed.tif") - shallow_water.bed_reflectance(*shallow_water.centres(10))
    assert abs(error).max() < 0.02
    assert abs(error.mean()) < 1e-4
    assert propagate.open("bed.tif").odc.geobox == page["scenes"].odc.geobox
