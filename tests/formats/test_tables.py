"""Tables that users save, and those that we write."""

import json
from pathlib import Path

import cftime
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from matplotlib.figure import Figure

import propagate
from propagate import tables
from propagate.formats.table.layout import as_texts
from propagate_pipelines import run_batch
from tests.ops.seasons import days, write_days, write_months
from tests.ops.test_zones import EQUAL_AREA, write_zones
from tests.support import assert_close, assert_same_bits, command, write

pytestmark = pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed")

CLEAN = "id,lon,lat,date,k\n007,15.5,45.25,2000-03-14,0.125\n010,-20.5,0.5,2001-02-01,1234.5\n"
AT = "calc k*t t=t.nc,fill=1 --at p.csv --overwrite -o t.csv"
ZONES = "calc a a={date:%Y%m%d}.tif --zones z.gpkg,id=name --reduce mean,count"


@pytest.mark.parametrize(
    "text",
    [
        "id;lon;lat;date;k\r\n007;15,5;45,25;14.03.2000;0,125\r\n010;-20,5;0,5;01.02.2001;1.234,5",
        "\ufeffProbes, 2021\n\n" + CLEAN + ",,,,\n",
        CLEAN.replace(",", "\t").replace("-20", "−20"),
        CLEAN.replace("2000-03-14", "3/14/2000").replace("2001-02-01", "2/1/2001"),
        CLEAN.replace("2000-03-14", "14/03/00").replace("2001-02-01", "01/02/01"),
        CLEAN.replace("2000-03-14", "14 Mar 2000").replace("2001-02-01", '"February 1, 2001"'),
        CLEAN.replace("2000-03-14", "20000314").replace("2001-02-01", "2001-02-01T02:00+02:00"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("15.5", '"15,5"'),
        "sep=|\n" + CLEAN.replace(",", " | "),
        CLEAN.upper(),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_as_people_save_it_gives_the_same(text, encoding):
    write_months()
    Path("p.csv").write_text(CLEAN)
    command(AT)
    expected = Path("t.csv").read_text()
    Path("p.csv").write_bytes(text.removeprefix("\ufeff" * (encoding != "utf-8")).encode(encoding))
    command(AT)
    assert Path("t.csv").read_text().lower() == expected
    assert expected.splitlines()[1].startswith("007,15.5,45.25,2000-03-14,0.125,")


def test_a_date_and_a_time_of_day_are_one():
    write_months()
    Path("p.csv").write_text("Date,Time,Latitude (deg),Longitude (deg),k\n2000-01-31,23:30,0,0,1")
    command(AT)
    assert pd.read_csv("t.csv").Date[0] == "2000-01-31T23:30:00"


def test_too_many_rows_are_refused(monkeypatch):
    write_months()
    monkeypatch.setattr(tables, "MOST_ROWS", 10)
    Path("p.csv").write_text(CLEAN * 50)
    assert "more than 10 rows" in command(AT, 1)


def test_a_scene_table_is_read_in_the_same_way():
    a = write_days("{:%Y%m%d}.tif", days("2021-04-03", "2021-04-20"))
    Path("s.csv").write_text("Scenes of April\nName;Day;K\nx;03.04.2021;0,5\ny;20.04.2021;2\n")
    Path("job.toml").write_text(
        'model = "calc"\nformula = "{k} * a"\noutput = "out/{name}.tif"\nscenes = "s.csv"\n'
        '[inputs]\na = "{date:%Y%m%d}.tif,time={day}"'
    )
    assert run_batch("job.toml").passed
    assert_close(propagate.open("out/x.tif").values, a.values[0] / 2)


@pytest.fixture
def fields():
    stack = write_days("{:%Y%m%d}.tif", days("2021-04-03", "2021-04-20"), **EQUAL_AREA)
    write_zones([shapely.box(0, 0, 5, 5), shapely.box(5, 5, 9, 12)])
    return np.array([np.nanmean(x, (1, 2)) for x in (stack[:, :5, :5], stack[:, 5:, 5:9])])


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.nc", "t.zarr"])
def test_each_format_has_the_rows_and_is_verified(fields, name):
    assert "passed" in command(f"{ZONES} -o {name} --quicklook q.png")
    if name.endswith(("nc", "zarr")):
        saved = (
            xr.load_dataset(name).to_dataframe(["zone", "time"]).reset_index(names=["name", "time"])
        )
    else:
        saved = pd.read_parquet(name) if "parq" in name else pd.read_csv(name, dtype={"name": str})
    assert sorted(saved) == ["count", "mean", "name", "time"]
    assert saved.name.tolist() == ["000", "000", "001", "001"]
    assert saved.time.astype(str).tolist() == ["2021-04-03", "2021-04-20"] * 2
    assert_close(saved["mean"].values, fields.ravel())
    assert propagate.verify(name).passed
    write_zones([shapely.box(0, 0, 5, 6), shapely.box(5, 5, 9, 12)])
    assert "has changed" in command(f"verify {name}", 1)


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        (lambda text: text.replace(",0.", ",0.1", 1), 3, "failed"),
        (lambda text: text.replace("001,", "1,"), 1, "column name"),
        (lambda text: text.rpartition("001,")[0], 1, "has 3 rows"),
    ],
)
def test_an_edited_table_does_not_verify(fields, edit, status, words):
    command(f"{ZONES} -o t.csv")
    Path("t.csv").write_text(edit(Path("t.csv").read_text()))
    assert words in command("verify t.csv", status)


def test_a_csv_and_its_recipe_appear_together_or_not_at_all(fields):
    Path("t.csv.json").write_text("mine")
    assert "t.csv.json" in command(f"{ZONES} -o t.csv", 1)
    assert (Path("t.csv.json").read_text(), Path("t.csv").exists()) == ("mine", False)
    command(f"{ZONES} -o t.csv --overwrite")
    recipe = json.loads(Path("t.csv.json").read_text())["columns"]["mean"]["propagate_recipe"]
    assert recipe["nodes"][-1]["statistic"] == "mean"
    Path("t.csv.json").unlink()
    assert "has no recipe" in command("verify t.csv", 1)


def test_text_that_a_spreadsheet_would_run_stays_text():
    write_months(count=1)
    Path("p.csv").write_text('id,lon,lat,k,@note\n=1+1,-5,0,1,"+SUM(A1)"\n-x,1,0,1,"a,""b"""')
    command(AT)
    saved = pd.read_csv("t.csv")
    assert (saved.id.tolist(), saved.lon[0]) == (["'=1+1", "'-x"], -5)
    assert saved["'@note"].tolist() == ["'+SUM(A1)", 'a,"b"']
    assert propagate.verify("t.csv").passed
    command(AT.replace("t.csv", "t.parquet"))
    assert pd.read_parquet("t.parquet").id[0] == "=1+1"
    assert propagate.verify("t.parquet").passed


@pytest.mark.parametrize("ids", [[5, 7], [1.5, 2.5], ["é", "0x"]])
def test_ids_keep_their_type(fields, ids):
    write_zones([shapely.box(0, 0, 5, 5)] * 2).assign(name=ids).to_crs(4326).to_file("z.geojson")
    command(f"{ZONES} -o t.parquet".replace("gpkg", "geojson"))
    assert pd.read_parquet("t.parquet").name[::2].tolist() == ids


@pytest.mark.parametrize("suffix", ["csv", "parquet", "nc"])
def test_a_job_makes_tables_and_redoes_only_what_has_changed(fields, suffix):
    Path("job.toml").write_text(
        f'model = "calc"\nformula = "a"\noutput = "out/{{date:%Y%m%d}}.{suffix}"\n'
        '[inputs]\na = "{date:%Y%m%d}.tif"\n[options]\nreduce = ["mean", "std"]\nzones = "z.gpkg"'
    )

    def statuses():
        report = run_batch("job.toml", report="r.json")
        assert "passed" in str(report.scenes[0])
        return [scene.status for scene in report.scenes]

    assert (statuses(), statuses()) == (["done"] * 2, ["skipped"] * 2)
    write("20210420.tif", np.ones((12, 14)), **EQUAL_AREA)
    assert statuses() == ["skipped", "done"]
    write_zones([shapely.box(0, 0, 5, 6)])
    assert statuses() == ["done"] * 2


def test_any_series_can_be_a_table():
    t = write_months(calendar="360_day", stamp=0)
    command("calc t t=t.nc --reduce mean --over space --name t -o t.csv")
    saved = pd.read_csv("t.csv")
    assert (list(saved), saved.time[2]) == (["time", "t"], "2000-03-01")
    assert_close(saved.t.values, t.weighted(t.area).mean(["lat", "lon"]).values)
    command("calc t t=t.nc --reduce max,p50 --over time,space -o one.parquet")
    assert_close(pd.read_parquet("one.parquet").values, [[t.max(), t.median()]])
    assert propagate.verify("t.csv").passed
    assert propagate.verify("one.parquet").passed


def test_several_statistics_of_a_stack_are_a_dataset(fields):
    line = "calc a a={date:%Y%m%d}.tif --reduce min,max"
    command(f"{line} -o t.nc")
    expected = propagate.reduce("{date:%Y%m%d}.tif", "max").values
    assert_same_bits(xr.load_dataset("t.nc")["max"].values, expected)
    assert "go into a .nc" in command(f"{line} -o t.tif", 1)


@pytest.fixture
def drawn(monkeypatch):
    figures, real = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda x, *a, **k: figures.append(x) or real(x, *a, **k))
    return lambda: figures[-1].axes[0]


def test_a_quicklook_of_series_has_lines_and_a_legend(fields, drawn):
    command(f"{ZONES} -o t.csv --quicklook q.png")
    assert [text.get_text() for text in drawn().get_legend().get_texts()] == ["000", "001"]
    assert_close(drawn().lines[1].get_ydata(), fields[1])
    write_months()
    Path("p.csv").write_text(CLEAN + "007,15.5,45.25,2000-01-14,1")
    command(f"{AT} --quicklook q.png")
    assert [len(line.get_xdata()) for line in drawn().lines] == [2, 1]


def test_a_maps_unit_is_drawn_as_text_and_not_as_a_formula(drawn):
    write("a.tif", np.ones((3, 4), "f4"))
    command("calc a a=a.tif --units '$^^$/ha' -o t.tif --quicklook q.png")
    assert drawn().figure.axes[1].get_xlabel().endswith(r"[\$^^\$/ha]")


def test_a_summary_counts_a_tables_rows(fields):
    summary = command(f"{ZONES} -o t.csv")
    assert "4 of 4 rows" in summary
    assert "rows against float64" in summary


def test_a_quicklook_of_time_and_height_is_a_curtain_with_true_axes(drawn):
    heights = ("height", [100.0, 200, 400, 800], {"units": "m"})
    coords = {"time": days("2021-04-03", "2021-04-04", "2021-04-09"), "height": heights}
    xr.DataArray(np.arange(12.0).reshape(3, 4), coords, name="b").to_netcdf("a.nc")
    command("calc b b=a.nc -o t.nc --quicklook q.png")
    assert (drawn().get_ylabel(), drawn().get_ylim()) == ("height [m]", (50, 1000))


def test_dates_of_a_model_calendar_have_one_form_in_a_column():
    dates = np.array([cftime.DatetimeNoLeap(2007, 1, 16, 12), cftime.DatetimeNoLeap(2007, 2, 15)])
    assert as_texts(dates) == ["2007-01-16T12:00:00", "2007-02-15T00:00:00"]
