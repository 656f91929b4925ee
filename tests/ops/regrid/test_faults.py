"""A fault on the kernel's side of a resampling fails verification."""

import numpy as np
import pytest

from propagate.ops.regrid import gather, mesh, positions, weights
from propagate_kernels import interpolation
from tests.ops.regrid.rasters import PAIRS, UTM, write_pair
from tests.support import command, listing

LATTICE = UTM, UTM.moved((1, 0, 3, 0, 1, 2, 0, 0, 1), (30, 30))
CASES = [
    (LATTICE, "nearest"),
    *((PAIRS["finer"], method) for method in ("nearest", "bilinear", "average", "sum")),
    *((PAIRS["degrees to UTM"], method) for method in ("nearest", "bilinear", "sum")),
    (PAIRS["over the pole"], "bilinear"),
    (PAIRS["rotated target"], "average"),
    ((UTM, UTM.moved((3, 0, 0, 0, 3, 0, 0, 0, 1), (9, 9))), "bilinear"),
]


def fails(method):
    line = f"transmittance --kappa 0.1 --path a.tif --like like.tif --resampling {method} -o o.tif"
    assert "verification failed" in command(line, 3)
    assert listing() == ["a.tif", "like.tif"]


@pytest.mark.parametrize(("pair", "method"), CASES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_shift_of_half_a_pixel_fails(monkeypatch, pair, method, axis):
    write_pair(*pair)
    real = positions.in_source

    def shifted(*args, **options):
        found = list(real(*args, **options))
        found[axis] = found[axis] + 0.5
        return tuple(found)

    for module in (positions, mesh, weights):
        monkeypatch.setattr(module, "in_source", shifted)
    fails(method)


def test_a_mesh_that_is_a_hundredth_of_a_pixel_off_fails(monkeypatch):
    write_pair(*PAIRS["degrees to UTM"])
    real = mesh.Curve.traced
    monkeypatch.setattr(mesh.Curve, "traced", lambda curve: real(curve) + 0.01)
    fails("bilinear")


def test_nodata_that_is_interpolated_as_zero_fails(monkeypatch):
    write_pair(*PAIRS["finer"])

    def careless(corners, down, across):
        return interpolation.bilinear([v.replace(v.isnan(), 0) for v in corners], down, across)

    monkeypatch.setattr(gather, "bilinear", careless)
    fails("bilinear")


def test_weights_that_ignore_how_much_overlaps_fail(monkeypatch):
    write_pair(UTM, UTM.moved((2.5, 0, 0, 0, 2.5, 0, 0, 0, 1), (9, 9)))
    real = weights._overlap
    monkeypatch.setattr(weights, "_overlap", lambda *args: np.ceil(real(*args)))
    fails("average")


def test_an_edge_that_is_not_masked_fails(monkeypatch):
    write_pair(UTM, UTM.moved((1, 0, 30, 0, 1, 0, 0, 0, 1)))
    monkeypatch.setattr(gather, "nodata_outside", lambda value, is_inside: value)
    fails("nearest")
