"""What a notebook shows."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate_pipelines import run_batch
from tests.support import packed_scene, write


def rows_of(shown):
    table = shown._repr_html_().partition("</table>")[0]
    return [re.findall(r'left">(.*?)</t', row) for row in table.split("<tr>")[1:]]


def fit_of(path, over):
    t = propagate.transmittance("0.1 1/m", path.assign_attrs(units="m"))
    return propagate.fit(t, np.exp(-0.5 * path), "kappa", over=over)


@pytest.fixture
def path():
    return xr.DataArray(np.linspace(0.1, 3, 24).reshape(6, 4), dims=("time", "x"))


def test_one_fit_is_a_table_of_its_coefficients(path):
    heads, kappa, _, count, status = rows_of(fit_of(path, "all"))
    assert heads == ["", "value", "standard error", "unit"]
    assert (kappa[:2], kappa[3]) == (["kappa", "0.25"], "1/m")
    assert (count[:2], status[:2]) == (["count", "24"], ["status", "converged"])


def test_a_map_of_fits_shows_medians_and_counts_each_status(path):
    path[:, 0] = np.nan
    with pytest.warns(propagate.PropagateWarning, match="too few"):
        fitted = pickle.loads(pickle.dumps(fit_of(path, "time")))
    heads, kappa, *_, status = rows_of(fitted)
    assert (heads[1], kappa[1]) == ("median value", "0.25")
    assert status[1] == "3 converged, 1 too few values"
    assert "median value" not in fitted[["kappa"]]._repr_html_()


def test_showing_a_lazy_fit_does_not_compute_it(path):
    fitted = fit_of(path.chunk(), "time")
    assert "median value" not in fitted._repr_html_()
    assert "median value" in fitted.compute()._repr_html_()


def test_a_batch_is_a_table_in_which_names_stay_text():
    write("in/a&b.tif", np.ones((2, 2), "f4"))
    job = 'model = "calc"\nformula = "2*x"\noutput = "out/{s}.tif"\ninputs.x = "in/{s}.tif"'
    Path("job.toml").write_text(job)
    heads, (status, output, details) = rows_of(run_batch("job.toml"))
    assert (heads[0], status, details) == ("status", "done", "passed")
    assert output.endswith("a&amp;b.tif")


def test_the_bar_fills_within_the_one_chunk_of_a_mean(capsys, limit):
    packed_scene((30, 20, 20), interleave="band")
    limit(reduced_block=400, redraw_seconds=-1)
    mean = propagate.reduce(propagate.transmittance("kappa.tif", "path.tif"), "mean")
    propagate.save(mean, "mean.tif", progress=True)
    filled = list(map(int, re.findall(r"(\d+)%, 0 of 1 chunks", capsys.readouterr().err)))
    assert filled == sorted(filled)
    assert len(set(filled)) > 10
