"""Extra tests on real rasters, which are not part of the project.

They run if PROPAGATE_TEST_DATA names a folder with `expected.tsv` (commands, with the count,
minimum, mean and maximum that they give) and `format/` (awkward GeoTIFFs).
"""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import rasterio

from tests.support import ROOT, assert_close, command, listing, read

DATA = Path(os.environ.get("PROPAGATE_TEST_DATA", ROOT.parent / "shared" / "data"))
if not (DATA / "expected.tsv").exists():
    pytest.skip("no real rasters; see PROPAGATE_TEST_DATA", allow_module_level=True)


def rows_of(name):
    lines = (DATA / name).read_text().splitlines() if (DATA / name).exists() else []
    return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


ROWS = rows_of("expected.tsv") + rows_of("jobs.tsv")[:1]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["command"][10:90])
def test_expected_results(row, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    line = f"{row['command'].removeprefix('propagate ')} -o {tmp_path}/t.tif"
    if row["valid"].startswith("refused: "):
        assert row["valid"].removeprefix("refused: ") in command(line, 1)
        assert listing(tmp_path) == []
        return
    assert "passed" in command(line)
    values = read(tmp_path / "t.tif")
    values = values[~np.isnan(values)]
    assert values.size == int(row["valid"])
    assert_close(
        [values.min(), values.mean(), values.max()],
        [float(row[k]) for k in ("min", "mean", "max")],
        2e-5,
    )


@pytest.mark.parametrize("path", sorted(DATA.glob("format/*.tif")), ids=lambda path: path.name)
def test_awkward_files_give_what_rasterio_and_numpy_do(path):
    if "complex" in path.name:
        assert "complex" in command(f"calc x x={path} -o t.tif", 1)
        return
    command(f"calc x x={path} -o t.tif")
    with rasterio.open(path) as source, rasterio.open("t.tif") as result:
        bands = [k for k, role in enumerate(source.colorinterp, 1) if role.name != "alpha"]
        assert (result.count, result.crs, result.transform) == (
            len(bands),
            source.crs,
            source.transform,
        )
        for number, band in enumerate(bands, 1):
            codes = source.read(band, masked=True)
            expected = codes.astype(float) * source.scales[band - 1] + source.offsets[band - 1]
            np.testing.assert_array_equal(result.read(number), expected.filled(np.nan).astype("f4"))
