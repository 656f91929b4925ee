"""Statistics that weigh each value by its cell's duration and area, or as the user says."""

import shutil
import subprocess

import numpy as np
import pyproj
import pytest
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, calc, reduce
from propagate.ops.reduce import totals
from tests.ops.seasons import checked, write_months
from tests.support import assert_close, assert_same_bits, command, read, write

pytestmark = pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed")

GAUSSIAN = np.degrees(np.arcsin(np.r_[0, np.polynomial.legendre.leggauss(8)[1].cumsum()] - 1))
DIMS = {"time": ["time"], "lat": ["lat"], "space": ["lat", "lon"], "time,space": None}


@pytest.mark.parametrize("latitudes", [None, GAUSSIAN.round(9)], ids=["regular", "Gaussian"])
@pytest.mark.parametrize("over", DIMS)
@pytest.mark.parametrize("statistic", ["mean", "std"])
def test_values_weigh_by_duration_and_area(statistic, over, latitudes):
    t = write_months(latitudes=latitudes)
    expected = getattr(t.weighted(t.days * t.area), statistic)(DIMS[over])
    assert_close(checked(reduce("t.nc", statistic, over=over)), expected.values)
    equal = reduce("t.nc", statistic, over=over, weights="none")
    assert_close(checked(equal), getattr(t, statistic)(DIMS[over]).values)


def test_the_summary_names_the_weights():
    write_months()
    line = "calc t t=t.nc --reduce mean --overwrite -o o.nc --over"
    assert "by each step's duration and each cell's area" in command(f"{line} time,space")
    assert "equally" in command(f"{line} space --weights none")


@pytest.mark.parametrize(
    ("over", "per", "units"),
    [("time", None, "K s"), ("time", "day", "K day"), ("space", None, "K m2")],
)
def test_an_integral_takes_the_cells_own_sizes(over, per, units):
    t = write_months()
    sizes = t.area if over == "space" else t.days * (1 if per else 86_400)
    result = reduce("t.nc", "integral", over=over, per=per)
    assert result.units == units
    assert_close(checked(result), (t * sizes).sum(DIMS[over]).values)


def test_an_integral_does_not_guess_durations():
    def series(*dates):
        return xr.DataArray(np.ones(len(dates)), {"time": np.array(dates, "M8[ns]")})

    assert reduce(series("2020-01-01", "2020-01-03", "2020-01-05"), "integral", per="day") == 6
    assert reduce(series("2020-01-15", "2020-02-15", "2020-03-15"), "integral", per="day") == 91
    assert reduce(series("2019-07-01", "2020-07-01", "2021-07-01"), "integral", per="day") == 1096
    for days, by in (("01 03 09", None), ("06 30", None), ("06 18 30", "month")):
        with pytest.raises(PropagateError, match="not evenly spaced"):
            reduce(series(*(f"2020-04-{day}" for day in days.split())), "integral", by=by)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(0.01, 0, 10, 0, -0.01, 70)),
        ("EPSG:3857", Affine(2000, 0, 1e6, 0, -2000, 1e7)),
        ("EPSG:3413", Affine(1000, 300, 1e6, 300, -1000, -2e6)),
    ],
)
def test_areas_are_those_on_the_ellipsoid(crs, transform):
    write("a.tif", np.ones((300, 280), "u1"), crs=crs, transform=transform)
    steps = np.linspace(0, 1, 2000)
    columns = 280 * np.r_[steps, 1 + 0 * steps, 1 - steps, 0 * steps]
    rows = 300 * np.r_[0 * steps, steps, 1 + 0 * steps, 1 - steps]
    a, b, c, d, e, f = transform[:6]
    outline = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(
        a * columns + b * rows + c, d * columns + e * rows + f
    )
    area = abs(pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*outline)[0])
    assert_close(checked(reduce("a.tif", "integral", over="space")), area)


def test_a_curvilinear_grid_weighs_by_its_corners_and_keeps_them():
    rows, columns = np.linspace(0, 80, 41), np.linspace(0, 30, 31)
    latitudes, longitudes = np.meshgrid(rows, columns, indexing="ij")
    corners = {
        name: np.stack([x[:-1, :-1], x[:-1, 1:], x[1:, 1:], x[1:, :-1]], -1)
        for name, x in (("lat", latitudes), ("lon", longitudes + latitudes / 2))
    }
    units = {"lat": "degrees_north", "lon": "degrees_east"}
    values = corners["lat"].mean(-1)
    xr.Dataset(
        {"t": (("j", "i"), values)} | {f"{k}_b": (("j", "i", "v"), x) for k, x in corners.items()},
        {
            k: (("j", "i"), x.mean(-1), {"units": units[k], "bounds": f"{k}_b"})
            for k, x in corners.items()
        },
    ).to_netcdf("t.nc")
    expected = np.average(values[:, 0], weights=np.diff(np.sin(np.radians(rows))))
    command("calc t t=t.nc,var=t -o copy.nc")
    saved = xr.load_dataset("copy.nc")
    assert_close(saved[saved.lat.bounds].values, corners["lat"])
    assert_close(checked(reduce("copy.nc", "mean", over="space")), expected, 2e-4)
    by_centres = reduce(xr.load_dataset("t.nc").t, "mean", over="space")
    assert_close(by_centres.values, expected, 2e-4)


def test_the_user_s_weights_replace_the_cells():
    t = write_months()
    people = xr.load_dataset("t.nc").t[0].drop_vars("time").drop_attrs() - 200
    expected = t.weighted(xr.DataArray(people.fillna(0).values, dims=("lat", "lon")))
    people.to_netcdf("people.nc")
    command("calc t t=t.nc --reduce mean --over space --weights people.nc -o o.nc")
    assert_close(propagate.open("o.nc").values, expected.mean(["lat", "lon"]).values)
    assert "passed" in command("verify o.nc")
    with pytest.raises(PropagateError, match="dimensions that the values lack"):
        reduce(people, "mean", over="space", weights=xr.load_dataset("t.nc").t)


def test_a_value_with_no_weight_or_a_negative_one_is_left_out():
    write("a.tif", np.array([[[1.0, 1]], [[5, 5]], [[9, 9]]]))
    write("w.tif", np.array([[[3.0, np.nan]], [[1, 1]], [[0, -1]]]))
    assert "negative" in command("calc a a=a.tif --reduce mean --weights w.tif -o o.tif")
    assert read("o.tif").tolist() == [[2, 5]]


@pytest.mark.parametrize("work", ["mean --over space", "std --over time,space", "p20 --by season"])
def test_chunks_threads_and_blocks_change_no_bit(limit, work):
    write_months()

    def values(options):
        command(f"calc t/7 t=t.nc --reduce {work} --overwrite -o o.nc {options}")
        return propagate.open("o.nc").values

    expected = values("-j 1")
    limit(reduced_block=30, series_bytes=64)
    for options in ("-j 2", "--chunks 5"):
        assert_same_bits(values(options), expected)


@pytest.mark.parametrize("over", ["time", "space"])
def test_a_wrong_weight_fails_verification(monkeypatch, over):
    write_months()
    real = totals.Totals.merge

    def merge(self, piece, share):
        real(self, piece, share and share._replace(sizes=[x**1.01 for x in share.sizes]))

    monkeypatch.setattr(totals.Totals, "merge", merge)
    assert "verification failed" in command(f"calc t t=t.nc --reduce mean --over {over} -o o.nc", 3)


def test_a_standard_deviation_in_celsius_is_a_difference():
    write("a.tif", np.array([[[10.0]], [[14.0]]]))
    spread = reduce("a.tif,units=degC", "std")
    assert (spread.units, spread.values.item()) == ("K", 2)


@pytest.mark.parametrize("statistic", ["mean", "sum", "integral"])
def test_an_error_is_shared_by_all_that_is_reduced(statistic):
    t = write_months()
    result = reduce(calc("k * t + b", k=2.0, b=1.0, t="t.nc"), statistic, over="space")
    weighted = {"mean": t.area / t.area.broadcast_like(t).where(t > 0).sum(["lat", "lon"])}
    weights = weighted.get(statistic, t.area if statistic == "integral" else 1)
    by_k, by_b = ((slope * weights).sum(["lat", "lon"]).values for slope in (t, t * 0 + 1))
    sigma = propagate.uncertainty(result, {"k": 0.01, "b": 3})
    assert_close(checked(sigma), np.hypot(0.01 * by_k, 3 * by_b))
    assert "shared by all the steps" in sigma.long_name


def test_a_gap_in_a_sigma_does_not_shrink_the_error_of_a_sum():
    write("a.tif", np.array([[[1.0, 1, np.nan]], [[2, 2, 2]]]))
    write("s.tif", np.array([[[0.5, np.nan, np.nan]], [[1, 1, 1]]]))
    command("calc 3*a a=a.tif --reduce sum --sigma a=s.tif --sigma-output e.tif -o o.tif")
    assert_close(read("e.tif"), [[4.5, np.nan, 3]])
    assert "passed" in command("verify e.tif")
    line = "calc a a=a.tif --reduce max --sigma a=1 --sigma-output f.tif -o p.tif"
    assert "only through a mean" in command(line, 1)


@pytest.mark.skipif(not shutil.which("cdo"), reason="CDO is not on the PATH")
@pytest.mark.parametrize(
    ("theirs", "ours", "rtol"),
    [
        ("fldmean", "--reduce mean --over space", 1e-4),  # its cells have great circles as sides
        ("yearmonmean", "--reduce mean --by year", 2e-6),
        ("seasmax", "--reduce max --by season", 0),
        ("remapcon,like.nc", "--like like.nc --resampling average", 2e-6),
    ],
)
def test_cdo_agrees(theirs, ours, rtol):
    write_months(stamp=0.5, latitudes=np.linspace(-90, 90, 61), step=3)
    write_months("like.nc", 1, latitudes=np.linspace(-90, 90, 8))
    subprocess.run(["cdo", "-s", theirs, "t.nc", "cdo.nc"], check=True)
    command(f"calc t t=t.nc {ours} -o o.nc")
    expected = xr.load_dataset("cdo.nc").t.squeeze().values
    assert_close(propagate.open("o.nc").values, expected, rtol)
