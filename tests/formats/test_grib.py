"""A GRIB's grid, dates and reserved codes, in messages that are put together here."""

import struct
from pathlib import Path

import numpy as np
import pytest

import propagate
from propagate import PropagateError
from tests.support import assert_close, command, read

RAMP = np.arange(12).reshape(3, 4)


def message(values=RAMP, *, hour=0, corners=(50, 0, 48, 3), steps=(1, 1), **unusual):
    """A temperature of the run of 2021-06-01, in edition 2. The corners are its first and last."""
    rows, columns = np.shape(values)
    given = {
        "template": 0,
        "scan": 0,
        "centre": 7,
        "field": (0, 0, 0),
        "columns": columns,
    } | unusual
    lat1, lon1, lat2, lon2, across, down = (
        round(abs(one) * 1e6) + (one < 0) * 2**31 for one in (*corners, *steps)
    )
    (discipline, category, number), least = given["field"], np.min(values)
    sections = {
        1: struct.pack(">HH3BH7B", given["centre"], 0, 2, 1, 1, 2021, 6, 1, 0, 0, 0, 0, 1),
        3: struct.pack(">xI2xHB15x", rows * columns, given["template"], 6)
        + struct.pack(">4I2IB2I", given["columns"], rows, 0, 2**32 - 1, lat1, lon1, 48, lat2, lon2)
        + struct.pack(">2IB", across, given.get("parallels", down), given["scan"]),
        4: struct.pack(">4x3B5xBIB5xB5x", category, number, 2, 1, hour, 1, 255),
        5: struct.pack(">I2xf4xBx", rows * columns, least, 16),
        6: b"\xff",
        7: (np.array(values) - least).astype(">u2").tobytes(),
    }
    if "accumulated" in given:  # for so many hours
        end = struct.pack(">H5BB4x", 2021, 6, 1, hour + given["accumulated"], 0, 0, 1)
        span = struct.pack(">3BIB4x", 1, 2, 1, given["accumulated"], 255)
        sections[4] = b"\0\0\0\x08" + sections[4][4:] + end + span
    body = b"".join(struct.pack(">IB", len(one) + 5, k) + one for k, one in sections.items())
    return b"GRIB" + struct.pack(">2xBBQ", discipline, 2, len(body) + 20) + body + b"7777"


def saved(*messages, name="a.grib2"):
    Path(name).write_bytes(b"".join(messages))
    return name


def test_the_last_point_counts_before_the_increment():
    field = propagate.open(saved(message(corners=(50, 0, 40, 15), steps=(2, 2))))
    assert (field.y.values.tolist(), field.x.values.tolist()) == ([50, 45, 40], [0, 5, 10, 15])
    assert_close(field.values, RAMP)


def test_accumulations_are_intervals_and_are_not_summed_twice():
    saved(*(message(RAMP + k, hour=0, accumulated=k) for k in (3, 6, 12)))
    assert "overlap" in command("calc a a=a.grib2 --reduce sum -o t.tif", 1)
    saved(message(RAMP, accumulated=3), message(RAMP + 4, hour=3, accumulated=9))
    assert_close(propagate.reduce("a.grib2", "sum").values, 2 * RAMP + 4)
    assert_close(propagate.reduce("a.grib2", "mean").values, RAMP + 3)


def test_rows_that_run_westwards():
    field = propagate.open(saved(message(corners=(50, 13, 48, 10), scan=0x80)))
    assert field.x.values.tolist() == [10, 11, 12, 13]
    assert_close(field.values, RAMP[:, ::-1])


@pytest.mark.parametrize("rows", [slice(None), slice(3, 9)])
def test_a_gaussian_grid_has_its_own_latitudes(rows):
    latitudes = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(32)[0]))[::-1][rows]
    values, corners = np.indices((len(latitudes), 36))[0], (latitudes[0], 0, latitudes[-1], 350)
    saved(message(values, corners=corners, steps=(10, 0), template=40, parallels=16))
    assert_close(propagate.open("a.grib2").y.values, latitudes, 1e-12)
    command("calc a a=a.grib2 -o t.nc")
    assert "passed" in command("verify t.nc")
    assert "--res" in command("calc a a=a.grib2 -o t.tif", 1)
    command("calc a a=a.grib2 --res 1deg -o t.tif")
    assert propagate.open("t.tif").sel(x=20, y=latitudes[2], method="nearest") == 2


@pytest.mark.parametrize(
    ("unusual", "named"),
    [({"template": 40, "columns": 2**32 - 1}, "reduced Gaussian"), ({"template": 50}, "harmonics")],
)
def test_a_grid_without_rows_and_columns_is_named(unusual, named):
    said = command(f"calc a a={saved(message(**unusual))} -o t.tif", 1)
    assert named in said
    assert "damaged" not in said


def test_a_message_on_another_grid_is_not_put_on_the_first_ones():
    saved(message(), message(corners=(20, 0, 18, 3), field=(0, 1, 1)))
    with pytest.raises(PropagateError, match="several grids"):
        propagate.open("a.grib2", var="RH")
    assert_close(propagate.open("a.grib2", var="TMP").values, RAMP)


@pytest.mark.parametrize("keys", ["", ",var=TMP"])
def test_the_valid_time_counts_before_the_name(keys):
    for hour in (0, 12, 24):
        saved(message(RAMP + hour, hour=hour), name=f"2021060100_f{hour:03}.grib2")
    pattern = "{date:%Y%m%d%H}_f*.grib2" + keys
    assert propagate.open(pattern).time.dt.day.values.tolist() == [1, 1, 2]
    assert_close(propagate.open(pattern, time="2021-06-02").values[0], RAMP + 24)


def test_the_steps_of_one_file_are_dated_without_var():
    saved(*(message(RAMP + hour, hour=hour) for hour in (0, 12, 24)))
    command("calc a a=a.grib2 --reduce mean --by day -o t.tif")
    assert_close(read("t.tif"), [RAMP + 6, RAMP + 24])


@pytest.mark.parametrize(
    ("field", "expected"),
    [((209, 6, 30), [np.nan, np.nan, np.nan, 4]), ((209, 10, 0), [np.nan, -3, -1, 4])],
)
def test_the_radar_mosaics_codes(field, expected):
    saved(message([[-999, -3, -1, 4]] * 3, field=field, centre=161))
    assert_close(propagate.open("a.grib2").values[0], expected)


@pytest.mark.parametrize(("first", "count"), [(5, 36), (1.25, 36), (0, 36), (0, 45)])
def test_a_globe_keeps_its_longitudes_when_its_halves_change_places(first, count):
    step = 360 / count
    longitudes = first + step * np.arange(count)
    saved(message([4 * longitudes] * 3, corners=(10, first, -10, longitudes[-1]), steps=(step, 10)))
    field = propagate.open("a.grib2")
    assert_close(field.x.values % 360, field.values[0] / 4)
