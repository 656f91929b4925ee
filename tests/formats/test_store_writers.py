"""NetCDF and Zarr outputs: their chunks, attributes, bounds and Datasets."""

import json
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
from compliance_checker.suite import CheckSuite
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError, PropagateWarning, VerificationError
from propagate.engine.program import Program
from propagate.formats.gdal.reader import GdalSource
from propagate.formats.netcdf import writer as netcdf
from propagate.formats.zarr import writer as zarr
from propagate_pipelines import run_batch
from tests.ops.seasons import days, write_store
from tests.support import (
    SCENE,
    assert_close,
    assert_same_bits,
    command,
    listing,
    packed_scene,
    write,
)

each_store = pytest.mark.parametrize("name", ["t.nc", "t.zarr"])
RATE = "boltzmann --energy 0.65eV --reference-temperature 15degC --temperature"
MONTHS = np.arange("2020-01", "2020-08", dtype="M8[M]").astype("M8[ns]")


def chunks_of(path):
    with xr.open_dataset(path) as dataset:
        array = max(dataset.data_vars.values(), key=lambda one: one.size)
        return tuple(array.encoding.get("chunksizes") or array.encoding["chunks"])


def monthly_means(path="a.nc", months=slice(0, 6)):
    """Dated in their middles, with bounds and a history."""
    starts, ends = MONTHS[:-1][months], MONTHS[1:][months]
    dataset = write_store("plain.nc", starts + np.timedelta64(14, "D")).to_dataset()
    dataset["time_bnds"] = ("time", "nv"), np.c_[starts, ends]
    dataset.time.attrs["bounds"], dataset.attrs["history"] = "time_bnds", "made by a model"
    dataset.to_netcdf(path, encoding={"time": {"units": "days since 2020-01-01"}})
    return dataset


def bounds_of(path):
    with xr.open_dataset(path) as dataset:
        return dataset[dataset.time.attrs["bounds"]].values


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 3, 7, 40]), max_size=4),
    st.sampled_from(["t.nc", "t.zarr"]),
    st.sampled_from(["float32", "float64"]),
    st.sampled_from([None, 2]),
    st.data(),
)
def test_our_chunks_read_back_through_the_libraries(shape, name, dtype, chunks, data):
    values = (
        np.random.default_rng(0).normal(size=[*shape[:3], *(2 for _ in shape[3:])]).astype(dtype)
    )
    values.flat[1::5] = np.nan
    array = xr.DataArray(values, name="v")
    asked = {dim: data.draw(st.sampled_from([-1, 6, 16, 99])) for dim in array.dims[::2]}
    chunks = chunks and max(chunks, max(values.shape, default=0) // 3)
    propagate.save(array, name, dtype=dtype, output_chunks=asked, chunks=chunks, overwrite=True)
    assert_same_bits(xr.load_dataset(name).v.values, values)
    for dim, length in asked.items():
        size = array.sizes[dim]
        assert chunks_of(name)[array.dims.index(dim)] == (size if length < 0 else min(size, length))


@each_store
@pytest.mark.parametrize(
    ("shape", "asked", "expected"),
    [
        ((2224, 15, 15), None, (1165, 15, 15)),
        ((2, 721, 1440), None, (1, 721, 1440)),
        ((1100, 1100), None, (512, 512)),
        ((3_000_000,), None, (2**18,)),
        ((800, 60, 70), "dim_0=744", (744, 16, 16)),
    ],
)
def test_chunks_suit_the_shape(name, shape, asked, expected):
    propagate.save(xr.DataArray(np.ones(shape, "f4")), name, output_chunks=asked)
    assert chunks_of(name) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o t.tif --output-chunks x=16", "is for NetCDF and Zarr"),
        ("-o t.nc --output-chunks time=16", "unknown dimension 'time'"),
        ("-o t.nc --output-chunks x=0", "takes a count"),
        ("-o t.nc --output-chunks 16", "NAME=VALUE"),
        ("-o t.nc --name 2m/s", "a letter and then"),
        ("-o t.nc --attr scale_factor=2", "cannot set scale_factor"),
        ("-o t.tif --attr units=m", "cannot set units"),
        ("-o t.nc --attr a/b=1", "cannot be the name"),
    ],
)
def test_what_cannot_be_stored_as_asked_is_refused(options, words):
    packed_scene()
    assert words in command(f"{SCENE} {options}", 1)
    assert listing() == ["kappa.tif", "path.tif"]


@pytest.mark.parametrize(
    ("name", "writer"), [("t.nc", netcdf.NetcdfWriter), ("t.zarr", zarr.ZarrWriter)]
)
def test_a_lost_or_misplaced_chunk_stops_the_rename(name, writer, monkeypatch):
    packed_scene((64, 64))
    real, line = writer.write, f"{SCENE} -o {name} --output-chunks x=32,y=32"
    for change, words in (
        (lambda data: dict(list(data.items())[:-1]), "never arrived"),
        (lambda data: dict(zip(data, reversed(data.values()), strict=True)), "does not read back"),
    ):

        def changed(self, chunks, change=change):
            real(self, chunks._replace(data=change(chunks.data)))

        monkeypatch.setattr(writer, "write", changed)
        assert words in command(line, 1)
    assert listing() == ["kappa.tif", "path.tif"]


@pytest.mark.parametrize("name", ["t.nc", "t.zarr", "t.tif"])
def test_the_users_attributes_are_kept_and_stale_ones_dropped(name):
    expected = packed_scene()
    result = propagate.transmittance("kappa.tif", "path.tif").assign_attrs(
        comment="mine",
        looks=4,
        window=[3, 5],
        checked=True,
        history="picked by hand",
        STATISTICS_MEAN=3,
        actual_range=[0, 9],
        propagate_recipe="{}",
        ancillary_variables="qc",
    )
    assert propagate.save(result, name, attr={"source": "S1"}).passed
    if name == "t.tif":
        with rasterio.open(name) as file:
            attrs = overall = file.tags()
        assert (attrs["looks"], attrs["window"]) == ("4", "3, 5")
    else:
        dataset = xr.load_dataset(name)
        attrs, overall = dataset.transmittance.attrs, dataset.attrs
        assert (attrs["looks"], list(attrs["window"])) == (4, [3, 5])
    assert (attrs["comment"], attrs["checked"], attrs["source"]) == ("mine", "true", "S1")
    assert attrs.keys().isdisjoint(("STATISTICS_MEAN", "actual_range", "ancillary_variables"))
    earlier, ours = overall["history"].splitlines()
    assert (earlier, ours.partition(": ")[2]) == ("picked by hand", "two-way transmittance")
    assert_close(propagate.open(name), expected)
    assert propagate.verify(name).passed


@pytest.mark.parametrize("name", ["t.nc", "t.tif"])
def test_packing_that_has_been_applied_is_not_handed_on(name):
    attrs = {
        "scale_factor": 0.5,
        "add_offset": 1,
        "valid_range": [0, 9],
        "missing_value": 8,
        "nodata": 7,
    }
    propagate.save(xr.DataArray(np.array([[4, 7, 8, 10]], "i2"), attrs=attrs), name)
    assert_close(propagate.open(name), [[3, np.nan, np.nan, np.nan]])


def test_a_name_attributes_and_units_in_every_front_end():
    packed_scene()
    command(
        "calc 2*p p=path.tif --units m --name height --attr comment=a=b -o a.nc "
        "--sigma p=1 --sigma-output s.nc"
    )
    result = propagate.calc("2*p", p="path.tif", units="m")
    propagate.save(result, "b.nc", name="height", attr={"comment": "a=b"})
    job = 'model = "calc"\nformula = "2*p"\noutput = "c.nc"\ninputs.p = "path.tif"\n[options]\n'
    job += 'units = "m"\nname = "height"\nattr = { comment = "a=b" }\noutput_chunks = { x = 9 }'
    for text, status in ((job.replace("a=b", "old"), "done"), (job, "done"), (job, "skipped")):
        Path("job.toml").write_text(text)
        assert run_batch("job.toml").scenes[0].status == status
    for name in ("a.nc", "b.nc", "c.nc"):
        assert {"units": "m", "comment": "a=b"}.items() <= xr.load_dataset(
            name
        ).height.attrs.items()
        assert propagate.verify(name).passed
    assert xr.load_dataset("s.nc").height_sigma.units == "m"
    assert propagate.calc("2*units", units=np.array([3.0])) == 6
    assert "No such option" in command(f"{SCENE} --units m -o d.nc", 2)


@each_store
def test_bounds_and_history_survive_a_command(name):
    given = monthly_means()
    command(f"{RATE} a.nc,time=2020-02/2020-04 -o {name}")
    assert (bounds_of(name) == given.time_bnds.values[1:4]).all()
    dataset = xr.load_dataset(name)
    assert "rate" in dataset
    assert dataset.history.startswith("made by a model\n")
    command(f"{RATE} a.nc --reduce mean -o {name} --overwrite")
    assert (bounds_of(name) == days("2020-01-01", "2020-07-01")).all()
    assert propagate.verify(name).passed


def test_bounds_survive_a_pattern_and_an_array_of_xarrays():
    monthly_means("m2.nc", slice(0, 2)), monthly_means("m1.nc", slice(2, 6))
    expected = monthly_means().time_bnds.values
    command(f"{RATE} m?.nc -o t.nc")
    assert (bounds_of("t.nc") == expected).all()
    with xr.open_dataset("a.nc") as dataset:
        for number, array in enumerate((dataset.t2m, propagate.open("a.nc"))):
            rate = propagate.boltzmann("0.1 eV", temperature=array.isel(time=[4, 1]))
            propagate.save(rate, f"{number}.nc")
            assert (bounds_of(f"{number}.nc") == expected[[4, 1]]).all()


def plain_latitudes_and_longitudes():
    array = xr.DataArray(np.ones((3, 4), "f4"), {"lat": [50.0, 51, 52], "lon": [7.0, 8, 9, 10]})
    propagate.save(propagate.transmittance(0.1, array), "t.nc")


def a_dataset():
    dataset = monthly_means()
    rate = propagate.boltzmann("0.1 eV", temperature=propagate.open("a.nc"))
    propagate.save(dataset.assign(rate=rate, t2m=dataset.t2m.assign_attrs(long_name="air")), "t.nc")


@pytest.mark.parametrize(
    "make",
    [
        lambda: (packed_scene(), command(f"{SCENE} -o t.nc")),
        lambda: (packed_scene((3, 8, 9)), command(f"{SCENE} -t int16 -o t.nc")),
        lambda: (
            write(
                "a.tif",
                np.ones((2, 3, 4), "u1"),
                crs="EPSG:4326",
                transform=rasterio.Affine(1, 0, 0, 0, -1, 9),
                edit={"descriptions": ["VV", "VH"]},
            ),
            command("calc a a=a.tif --units 1 -o t.nc"),
        ),
        lambda: (monthly_means(), command(f"{RATE} a.nc -o t.nc")),
        lambda: (monthly_means(), command(f"{RATE} a.nc --reduce mean --by year -o t.nc")),
        lambda: (monthly_means(), command(f"{RATE} a.nc --reduce std -o t.nc")),
        plain_latitudes_and_longitudes,
        a_dataset,
    ],
)
def test_netcdf_outputs_pass_a_cf_checker(make):
    make()
    suite = CheckSuite()
    suite.load_all_available_checkers()
    with netCDF4.Dataset("t.nc") as dataset:
        checker = dataset.Conventions.lower().replace("-", ":")
        results, crashes = suite.run_all(dataset, [checker])[checker]
    assert crashes == {}
    failed = [one for one in results if one.value is False or len(set(np.ravel(one.value))) > 1]
    complaints = [text for one in failed if one.weight > 1 for text in one.msgs or [one.name]]
    # CF gives a scalar coordinate's bounds one dimension, which this checker does not allow for.
    complaints = [text for text in complaints if "at least two dimensions" not in text]
    assert not complaints, "\n".join(complaints)


def test_an_array_with_no_crs_gets_no_grid_mapping():
    plain_latitudes_and_longitudes()
    dataset = xr.load_dataset("t.nc")
    assert set(dataset.variables) == {"lat", "lon", "transmittance"}
    assert "grid_mapping" not in dataset.transmittance.attrs
    assert propagate.verify("t.nc").passed


@pytest.fixture
def results():
    expected = packed_scene((3, 70, 90))
    t = propagate.transmittance("kappa.tif", "path.tif")
    variables = {"t": t, "loss": propagate.calc("-log(t)", t=t), "most": propagate.reduce(t, "max")}
    return xr.Dataset(variables, attrs={"title": "Canopy", "history": "first"}), expected


@each_store
def test_a_dataset_has_a_recipe_and_a_verification_for_each_variable(name, results):
    dataset, expected = results
    dataset["sensor"] = "band", ["a", "bb", "c"]
    report = propagate.save(dataset, name, report="r.json", quicklook="t.png", attr={"by": "us"})
    assert (report.passed, list(report)) == (True, ["t", "loss", "most"])
    assert json.loads(Path("r.json").read_text())["variables"]["loss"]["verification"]["checked"]
    saved = xr.load_dataset(name, decode_coords="all")
    assert_close(saved.t, expected)
    assert_close(saved.most, np.fmax.reduce(expected))
    assert_same_bits(saved.loss, dataset.loss)
    assert (list(saved.sensor.values), saved.most.rio.crs) == (["a", "bb", "c"], dataset.t.rio.crs)
    assert (saved.title, saved.attrs["by"], len(saved.history.splitlines())) == ("Canopy", "us", 2)
    assert propagate.verify(name).passed
    assert propagate.verify(dataset).passed
    assert command(f"verify {name}").count("passed (full)") == 3
    assert command(f"verify {name},var=most").count("passed (full)") == 1
    assert "transmittance" in command(f"transmittance --optical-depth {name},var=t -o u.nc", 1)


def test_variables_of_one_shape_read_each_input_once(results, monkeypatch):
    reads, real = [], GdalSource.read
    monkeypatch.setattr(GdalSource, "read", lambda *args: reads.append(1) or real(*args))
    propagate.save(results[0][["t", "loss"]], "t.nc")
    assert len(reads) == 2


def test_a_variable_that_is_no_result_is_said_to_be_unchecked(results):
    dataset = results[0].assign(ones=(("y", "x"), np.ones((70, 90))))
    report = propagate.save(dataset, "t.nc")
    assert (report.passed, report["t"].passed, report["ones"].passed) == (False, True, False)
    assert "ones was not checked" in command("verify t.nc")


def test_one_wrong_variable_stops_the_whole_dataset(results, monkeypatch):
    real = Program.compute

    def with_the_last_one_off(*args):
        found = real(*args)
        found.arrays[-1] *= 1.01
        return found

    monkeypatch.setattr(Program, "compute", with_the_last_one_off)
    with pytest.raises(VerificationError):
        propagate.save(results[0], "t.zarr")
    with pytest.raises(PropagateError, match="a Dataset goes into"):
        propagate.save(results[0], "t.tif")
    assert listing() == ["kappa.tif", "path.tif"]


def test_variables_on_two_grids_are_refused():
    write("a.tif", np.ones((3, 4), "u1")), write("b.tif", np.ones((3, 4), "u1"), crs="EPSG:32634")
    other = propagate.open("b.tif").rename(x="x2", y="y2", spatial_ref="crs2")
    other.encoding["grid_mapping"] = "crs2"
    with pytest.raises(PropagateError, match="different grids"):
        propagate.save(xr.Dataset({"a": propagate.open("a.tif"), "b": other}), "t.nc")


@each_store
def test_the_map_gives_the_grid_whatever_comes_first(name):
    write("a.tif", np.ones((3, 4), "u1"), transform=rasterio.Affine(8, 6, 5e5, 6, -8, 5e6))
    result = propagate.calc("2*a", a="a.tif")
    with pytest.warns(PropagateWarning, match="mean: this array was made from a model's"):
        propagate.save(
            xr.Dataset({"k": 0.3, "row": ("x", np.ones(4)), "mean": result.mean(), "a": result}),
            name,
        )
    report = propagate.verify(name)
    assert (report.passed, list(report), len(report["a"].warnings)) == (True, ["a"], 3)


@each_store
def test_variables_that_no_model_made_keep_their_digits(name, results):
    extras = {
        "id": ("band", [20200101, 20200103, 20200105]),
        "julian": ("band", 2458849.5 + np.arange(3) / 24),
        "qc": (("y", "x"), np.ones((70, 90), "u1"), {"flag_values": np.array([0, 1], "u1")}),
    }
    dataset = results[0][["t"]].assign(extras)
    dataset.t.attrs["ancillary_variables"] = "qc"
    propagate.save(dataset, name, dtype="uint16")
    saved = xr.load_dataset(name)
    for key in extras:
        assert saved[key].dtype == dataset[key].dtype
        assert (saved[key].values == dataset[key].values).all()
    assert (saved.t.ancillary_variables, saved.qc.grid_mapping) == ("qc", "spatial_ref")


def test_bounds_are_kept_to_the_nanosecond_and_never_mixed_up():
    dates = days("2020-01-02T00:00:00.987654321", "2020-01-03")
    for name, hours in (("a.nc", [-24, -1]), ("b.nc", [0, 24])):
        dataset = write_store("plain.nc", dates).to_dataset()
        dataset["ends"] = ("time", "nv"), dates[:, None] + np.array(hours, "m8[h]")
        dataset.time.attrs["bounds"] = "ends"
        dataset.to_netcdf(name, encoding={"time": {"units": "nanoseconds since 2020-01-01"}})
        command(f"calc x x={name} -o out_{name}")
        assert (bounds_of(f"out_{name}") == dataset.ends.values).all()
        assert propagate.verify(f"out_{name}").passed
    command("calc x+y x=a.nc y=b.nc -o sum.nc")
    assert "bounds" not in xr.load_dataset("sum.nc").time.attrs
    with pytest.raises(PropagateError, match="other bounds of time"):
        propagate.save(xr.Dataset({name: propagate.open(f"{name}.nc") for name in "ab"}), "t.nc")


@pytest.mark.parametrize("name", ["t.nc", "t.zarr", "t.tif"])
def test_no_attribute_stops_a_save(name):
    odd = {"NAME": "x", "a/b": 1, "ns": 2, "s2:tile": "33U", "n" * 300: np.float16(1), "raw": b"by"}
    odd |= {"ragged": [np.ones(1), np.ones(2)], "keys": {(1, 2): 3}, "lone": "\udc80"}
    own = {"area": "Alps", "offset": "UTC+1", "title": "Mine", "Conventions": "CF-1.8, ACDD-1.3"}
    array = xr.DataArray(
        np.ones((1, 2, 2), "f4"), dims=("band", "y", "x"), name="v", attrs=odd | own
    )
    propagate.save(array.assign_coords(band=("band", [7], {"more": {"a": 1}})), name)
    if name != "t.tif":
        saved = xr.load_dataset(name)
        assert (saved.v.area, saved.v.offset, saved.v.raw, saved.v.a_b) == (
            "Alps",
            "UTC+1",
            "by",
            1,
        )
        assert (saved.title, saved.Conventions) == ("Mine", "CF-1.10 ACDD-1.3")
