"""Two whole jobs against xarray in float64, and the faults that each step could have."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
import xarray as xr

import propagate
from propagate.engine.stage import Part
from propagate.ops import mask as masked
from propagate.ops import matching as matched
from propagate.ops.mosaic import stage as mosaic
from propagate.ops.reduce.stage import Reduced
from propagate.ops.reduce.totals import Totals
from tests.ops.regrid import rasters
from tests.ops.seasons import days, write_store
from tests.ops.test_inside import in_lonlat, write_geojson
from tests.ops.test_reduce import rate_of
from tests.support import ROOT, assert_close, command, listing, read

SEASON = (
    "correct --signal 's1/*IW?_{date:%Y%m%d}T*_VV.tif,time=2021-04/2021-09' --kappa 0.15 "
    "--path 'lai/*.A{date:%Y%j}.*.Lai.tif,match=linear,max_gap=16d,resampling=bilinear' "
    "--mask 'path=lai/*.A{date:%Y%j}.*.QC.tif,bits=5:7,keep=0:1' "
    "--angle incidence.tif,units=deg --background '=0.1*path*cos(radians(angle))' "
    "--like incidence.tif --aoi fields.geojson --reduce mean --by month -o soil.nc"
)
RADAR = days("2021-03-28", "2021-04-09", "2021-04-21", "2021-05-03", "2021-05-15", "2021-07-02")
MODIS = days("2021-04-07", "2021-04-15", "2021-04-23", "2021-05-01", "2021-05-09", "2021-05-17")
FIELDS = shapely.Polygon([(500_010, 4_998_810), (501_490, 4_999_000), (500_400, 4_999_990)])


@pytest.fixture
def season():
    """Two bursts for each date, MODIS's LAI with its flags, and what the job should give."""
    random, scene = np.random.default_rng(0), rasters.UTM
    angle = random.uniform(30, 45, scene.shape).astype("f4")
    scene.write("incidence.tif", angle)
    write_geojson("fields.geojson", in_lonlat(FIELDS))
    signal = np.full((len(RADAR), *scene.shape), np.nan)
    for step, date in enumerate(RADAR.astype("M8[D]").tolist()):
        for burst, top in ((2, 15), (1, 0)):
            codes = random.integers(0, 30, (25, 50), "u1")
            name = f"s1/T{burst}-IW{burst}_{date:%Y%m%d}T0158{burst}0Z_20250830T120333Z_VV.tif"
            edit = {"scales": [0.01 * burst], "offsets": [0.5]}
            scene.moved((1, 0, 0, 0, 1, top, 0, 0, 1), codes.shape).write(
                name, codes, nodata=0, edit=edit
            )
            np.copyto(signal[step, top : top + 25], read(name), where=codes > 0)
    modis, maps = rasters.metres(rasters.SINUSOIDAL, 1_175_000, 5_022_000, 231.66, (14, 20)), []
    for date in MODIS.astype("M8[D]").tolist():
        lai, flags = (
            random.integers(0, 105, modis.shape, "u1"),
            random.integers(0, 75, modis.shape, "u1"),
        )
        tags = {"scale_factor": 0.02, "valid_range": "0, 100"}
        modis.write(f"lai/MCD15A2H.A{date:%Y%j}.h18v04.Lai.tif", lai, tags=tags)
        modis.write(f"lai/MCD15A2H.A{date:%Y%j}.h18v04.QC.tif", flags)
        maps.append(
            rasters.bilinear(
                np.where((lai <= 100) & (flags >> 5 <= 1), lai * 0.02, np.nan), modis, scene
            )
        )
    lai = np.full(signal.shape, np.nan)
    for step in range(1, 5):
        later = np.searchsorted(MODIS, RADAR[step])
        share = (RADAR[step] - MODIS[later - 1]) / (MODIS[later] - MODIS[later - 1])
        lai[step] = (1 - share) * maps[later - 1] + share * maps[later]
    cosine = np.cos(np.radians(angle.astype(float)))
    two_way = np.exp(-2 * 0.15 * lai / cosine)
    soil = (signal - 0.1 * lai * cosine * (1 - two_way)) / two_way
    rows, columns = np.mgrid[:40, :50] + 0.5
    is_inside = shapely.contains_xy(FIELDS, 500_000 + 30 * columns, 5_000_000 - 30 * rows)
    soil = xr.DataArray(np.where(is_inside, soil, np.nan), {"time": RADAR}, ("time", "y", "x"))
    return soil[1:].resample(time="MS").mean()[[0, 1, 3]]


@pytest.mark.parametrize("options", ["", "--verify full --chunks 16", "--workers 1"])
def test_a_season_of_bursts_under_vegetation(season, options):
    shown = command(f"{SEASON} --report r.json {options}")
    report = json.loads(Path("r.json").read_text())
    assert (report["verification"]["status"], report["verification"]["detail"]) == ("passed", "")
    assert [
        text for text in report["warnings"] if "no match (linear) for 2021-07-02" not in text
    ] == ["the data fill only part of the months that begin in 2021-05, 2021-07."]
    assert min(report["counts"]["path.mask"], report["counts"]["aoi"]) > 0, shown
    soil = propagate.open("soil.nc")
    assert (soil.time.values == season.time.values).all()
    assert np.isfinite(season[:2]).mean() > 0.3
    assert_close(soil.values, season.values)
    assert "passed" in command("verify soil.nc")


@pytest.mark.filterwarnings("ignore:the data fill only part of the month that begins in 2020-03")
def test_monthly_rates_from_a_year_of_stores():
    dates = np.datetime64("2019-12-01", "ns") + np.arange(0, 120, 4).astype("m8[D]")
    parts = [
        write_store(f"t2m_{k}.nc", part, k, (9, 8)) for k, part in enumerate(np.split(dates, 3))
    ]
    t = propagate.open("t2m_*.nc", var="t2m").sel(time="2020", latitude=slice(60, 40))
    rate = propagate.boltzmann("0.65 eV", temperature=t, reference_temperature="15 degC")
    assert propagate.save(propagate.reduce(rate, "mean", by="month"), "rate.zarr").passed
    expected = rate_of(xr.concat(parts, "time").sel(time="2020", latitude=slice(60, 40)))
    assert_close(propagate.open("rate.zarr").values, expected.resample(time="MS").mean().values)
    assert propagate.verify("rate.zarr").passed


def test_the_manual_shows_that_season():
    (shown,) = re.findall(
        r"```console\npropagate (.*?)```", (ROOT / "docs/jobs.md").read_text(), re.S
    )
    assert shown.replace("\\\n", "").split() == SEASON.split()


def a_wrong_date_of_the_lai(patch):
    real = matched.pairing
    patch.setattr(matched, "pairing", lambda known, *rest: real(known + 86_400, *rest))


def a_burst_on_the_wrong_date(patch):
    real = mosaic.Mosaic._touched
    patch.setattr(
        mosaic.Mosaic,
        "_touched",
        lambda self, picks: real(self, (tuple(max(0, k - 1) for k in picks[0]), *picks[1:])),
    )


def another_tile_s_scale(patch):
    def part_of(stage, dims, picks):
        if "IW2" in stage.describe() and hasattr(stage, "field"):
            encodings = (replace(stage.field.encodings[0], scale=0.01),)
            stage = replace(stage, field=replace(stage.field, encodings=encodings), key="other")
        return Part(stage, dims, picks)

    patch.setattr(mosaic, "Part", part_of)


def dropping(name):
    def a_dropped_mask(patch):
        real = masked.Masked.trace

        def trace(self, loaded, operands, form):
            if self.mask_name == name:
                return operands["", form]
            return real(self, loaded, operands, form)

        patch.setattr(masked.Masked, "trace", trace)

    return a_dropped_mask


def a_step_counted_twice(patch):
    real = Totals._groups_along

    def groups_along(self, axis, entries):
        for place, steps in real(self, axis, entries):
            yield place, np.r_[np.arange(len(entries))[steps][:1], np.arange(len(entries))[steps]]

    patch.setattr(Totals, "_groups_along", groups_along)


def a_step_left_out(patch):
    real = Reduced.portions
    patch.setattr(Reduced, "portions", lambda *args: real(*args)[1:])


@pytest.mark.parametrize(
    "plant",
    [
        a_wrong_date_of_the_lai,
        a_burst_on_the_wrong_date,
        another_tile_s_scale,
        dropping("mask"),
        dropping("aoi"),
        a_step_counted_twice,
        a_step_left_out,
    ],
)
def test_a_fault_in_any_step_fails_verification(season, monkeypatch, plant):
    plant(monkeypatch)
    assert "verification failed" in command(SEASON, 3)
    assert "soil.nc" not in listing()
