"""The tutorials run, print what they show, and find what their samples were made of."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pvlib import atmosphere, solarposition
from scipy import constants

import propagate
from examples.samples import aerosol, era5, lidar, sentinel1, shallow_water
from tests.docs.pages import assert_prints_what_it_shows, run_page
from tests.storage.servers import S3Server
from tests.support import ROOT, assert_close, read


def follow(name):
    """Returns the page's variables."""
    variables = {}
    assert_prints_what_it_shows(run_page(ROOT / f"docs/tutorials/{name}.md", variables))
    assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return variables


def test_the_readme_finds_the_extinction_of_the_demo():
    assert_prints_what_it_shows(run_page(ROOT / "README.md", {}))
    fit = json.loads(Path("fit.json").read_text())
    assert fit["values"]["kappa"] == pytest.approx(0.15, abs=2 * fit["standard_errors"]["kappa"])
    north = np.nanmean(read("t.tif")[50:330, 100:900])
    assert pd.read_csv("by_stand.csv")["mean"][0] == pytest.approx(north, rel=0.005)


def test_sentinel1():
    follow("sentinel1")
    fit = json.loads(Path("wcm.json").read_text())
    truth = sentinel1.B, sentinel1.A, sentinel1.DRY_SOIL_DB, sentinel1.DB_PER_MOISTURE
    for name, value in zip(("kappa", "a", "dry", "wet"), truth, strict=True):
        assert fit["values"][name] == pytest.approx(value, abs=2 * fit["standard_errors"][name])
    table = pd.read_csv("moisture.csv", parse_dates=["time"])
    expected = [sentinel1.moisture(row["name"], row.time.date()) for _, row in table.iterrows()]
    assert len(table) == 4 * 17
    assert table.moisture.values == pytest.approx(expected, abs=0.012)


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
    with xr.open_mfdataset("t2m_*.nc") as months:
        kelvins = (
            months.t2m.sel(latitude=slice(61, 55), longitude=slice(5, 25)).load().astype(float)
        )
    rate = np.exp(-0.65 * constants.eV / constants.k * (1 / kelvins - 1 / 288.15))
    # The region's edges run through the centres of the outermost cells.
    shares = np.outer(*(np.r_[0.5, np.ones(size - 2), 0.5] for size in rate.shape[1:]))
    weights = xr.DataArray(shares, dims=rate.dims[1:]) * np.cos(np.radians(rate.latitude))
    expected = rate.groupby("valid_time.season").mean().weighted(weights).mean(weights.dims)
    table = pd.read_csv("seasons.csv")
    assert_close(table.rate[table.name == "North"], expected, 1e-3)
    pd.testing.assert_frame_equal(pd.read_csv("by_command.csv"), table)

    fitted = xr.load_dataset("energy.nc")
    is_covered = abs(fitted.energy - era5.activation_energy()) < 2 * fitted.energy_se
    assert 0.92 < is_covered.mean() < 0.98


def test_aerosol():
    follow("aerosol")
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
    paris = xr.DataArray(read("direct.tif"), stored.aod550.coords, stored.aod550.dims)
    paris = paris.interp(latitude=48.85, longitude=2.36)
    modelled = pd.read_csv("beam.csv", index_col="station").modelled
    assert modelled["Paris"] == pytest.approx(float(paris), rel=1e-4)
    assert np.isnan(modelled["Helsinki"])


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
