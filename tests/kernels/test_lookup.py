"""A large raster of small codes is looked up in a table, which has the bits of its kernel."""

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate_kernels.cpu import lookup
from tests.support import assert_same_bits


@pytest.fixture
def tables(monkeypatch):
    made, real = [], lookup._lookup_of
    monkeypatch.setattr(lookup, "_lookups", lookup.KernelCache())
    monkeypatch.setattr(lookup, "_lookup_of", lambda *given: made.append(1) or real(*given))
    return made


def temperatures(dtype, scale):
    limits = np.iinfo(dtype)
    codes = np.random.default_rng(0).integers(limits.min, limits.max, (1024, 600), endpoint=True)
    attrs = {"units": "K", "scale_factor": scale, "add_offset": 20.0, "_FillValue": 7}
    return xr.DataArray(codes.astype(dtype), dims=("y", "x"), attrs=attrs)


@pytest.mark.filterwarnings("ignore::propagate.PropagateWarning")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", ">i2"])
@pytest.mark.parametrize("stored_as", ["float32", "uint16"])
def test_it_has_the_bits_and_counts_of_small_chunks(tables, dtype, stored_as):
    for scale in (0.5, 0.25):  # the second must not get the first's table
        result = propagate.boltzmann("0.01 eV", temperature=temperatures(dtype, scale).chunk())
        options = {"dtype": stored_as, "overwrite": True, "verify": "full"}
        options |= {"output_range": (0, 0.5)} if stored_as == "uint16" else {}
        before = len(tables)
        direct = propagate.save(result, "direct.nc", chunks=32 if "1" in dtype else 512, **options)
        assert len(tables) == before
        looked_up = propagate.save(result, "table.nc", **options)
        assert len(tables) == before + 1
        assert (looked_up.counts, looked_up.warnings) == (direct.counts, direct.warnings)
        assert_same_bits(*(propagate.open(name).values for name in ("direct.nc", "table.nc")))


def test_operands_that_change_places_do_not_share_a_table(tables):
    threes, two = np.full((300, 300), 3, "u1"), np.array(2, "u1")
    assert (propagate.calc("a**b", a=threes, b=two) == 9).all()
    assert (propagate.calc("a**b", a=two, b=threes) == 8).all()
    assert len(tables) == 2
