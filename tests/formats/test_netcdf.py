"""netCDF-C is entered by one thread at a time, and no file is left open or closed too soon."""

import os
import subprocess
import sys
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr

import propagate
from propagate.formats.netcdf import file as netcdf
from tests.support import assert_close, command, finish, start

DAYS = 140
"""More than the 128 files that xarray keeps open."""


def write_day(number, form="NETCDF4"):
    Path("days").mkdir(exist_ok=True)
    time = [np.datetime64("2020-01-01", "ns") + np.timedelta64(number, "D")]
    coords = {"time": time, "y": np.arange(8.0), "x": np.arange(9.0)}
    depth = xr.DataArray(np.full((1, 8, 9), number / DAYS, "f4"), coords, name="depth")
    depth.to_netcdf(f"days/{number:03}.nc", format=form)
    return f"days/{number:03}.nc"


@pytest.fixture
def days():
    """Their one-way transmittances."""
    for number in range(DAYS):
        write_day(number, "NETCDF4" if number % 4 else "NETCDF3_CLASSIC")
    return np.exp(-np.arange(DAYS) / DAYS)


def test_a_batch_on_threads_reads_writes_and_skips(days):
    Path("job.toml").write_text(
        'model = "transmittance"\noutput = "out/{day}.nc"\n'
        '[inputs]\noptical_depth = "days/{day}.nc"\n[options]\npasses = 1'
    )
    assert f"{DAYS} done" in finish(start("batch job.toml -j 4"))
    assert f"{DAYS} skipped" in finish(start("batch job.toml -j 4"))
    found = [xr.load_dataset(path).transmittance[0, 0, 0] for path in sorted(Path("out").iterdir())]
    assert_close(np.array(found), days)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_save_from_more_files_than_xarray_keeps_open(days, threads):
    script = f"""
import propagate, xarray
depth = xarray.open_mfdataset("days/*.nc").depth
result = propagate.transmittance(depth, "days/070.nc,band=1")
assert propagate.save(result, "year.nc", num_threads={threads}).passed
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=180)
    assert_close(xr.load_dataset("year.nc").transmittance[:, 0, 0], days)


def test_every_opening_and_closing_holds_both_locks(monkeypatch):
    paths = [write_day(0), write_day(1, "NETCDF3_CLASSIC")]
    events = []

    def note(event):
        xarrays_lock_is_free = netcdf.XarrayLock().get().locks[0].lock.acquire(blocking=False)
        if xarrays_lock_is_free:
            netcdf.XarrayLock().get().locks[0].lock.release()
        events.append((event, netcdf._lock.locked() and not xarrays_lock_is_free))

    open_dataset = netCDF4.Dataset

    class Watched:
        """No subclass: Python crashes when it collects one together with its datasets."""

        def __init__(self, *args, **options):
            note("open")
            self.dataset = open_dataset(*args, **options)

        def close(self):
            note("close")
            return self.dataset.close()

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.close()

        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __getitem__(self, name):
            return self.dataset[name]

    monkeypatch.setattr(netCDF4, "Dataset", Watched)
    command(f"calc a+b a={paths[0]},band=1 b={paths[1]},band=1 -o o.nc --quicklook o.png")
    command("verify o.nc")
    propagate.open(paths[0]).compute()
    assert set(events) == {("open", True), ("close", True)}
    assert events.count(("open", True)) == events.count(("close", True))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_an_opened_file_is_not_held_and_can_be_written_again():
    paths = [write_day(number) for number in range(30)]
    before = len(os.listdir("/proc/self/fd"))
    arrays = [propagate.open(path) for path in paths]
    assert_close(xr.concat(arrays, "time")[:, 0, 0].values, np.arange(30) / DAYS)
    assert len(os.listdir("/proc/self/fd")) <= before + 2
    write_day(0)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_file_with_texts_that_xarray_has_open_too_does_not_crash(engine):
    names = xr.Variable("time", np.array(["0001", "0005"], object))
    cube = xr.DataArray(np.ones((2, 3, 4), "f4"), {"expver": names}, ("time", "y", "x"), name="t")
    cube.to_netcdf("a.nc")
    Path("notebook.py").write_text(
        "import propagate, xarray\n"
        f"look = xarray.open_dataset('a.nc', engine='{engine}')\n"
        "for _ in range(3):\n"
        "    t = propagate.calc('2*t', t=propagate.open('a.nc'))\n"
        "    assert t.sum() == 48 and list(t.expver) == ['0001', '0005']\n"
        "    assert propagate.save(t, 't.nc', overwrite=True).passed\n"
        "assert list(look.expver) == ['0001', '0005']\n"
    )
    finish(start("", "notebook"))
