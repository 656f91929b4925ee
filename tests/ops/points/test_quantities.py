"""Each quantity of a cloud against plain NumPy, its seams, and faults that must not pass."""

import numpy as np
import pytest
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning, VerificationError, grid
from propagate.ops.points import compiled
from tests.ops.points.clouds import (
    SOUTH,
    WEST,
    highest_within,
    hillside,
    write_cloud,
    write_forest,
)
from tests.ops.seasons import checked
from tests.support import assert_close, assert_same_bits, command, read, write

QUANTITIES = {
    "height": {},
    "surface": {"radius": "2.5m"},
    "ground": {},
    "gap-fraction": {"res": 5, "returns": "weighted"},
    "extinction": {"res": 10, "layer": "2m"},
}
each_quantity = pytest.mark.parametrize("quantity", QUANTITIES)


def of(clouds, quantity, **options):
    return grid(clouds, quantity=quantity, **QUANTITIES[quantity] | options)


def hills(x, y):
    return 2000 + 5 * np.sin(x / 9) * np.cos(y / 7)


@pytest.fixture(autouse=True)
def _small_blocks(limit):
    limit(cloud_block=4000)


@pytest.mark.parametrize(("res", "radius"), [(1, 1), (0.5, 0.25), (2, 5)])
def test_the_surface_has_the_points_that_lie_exactly_on_the_radius(res, radius):
    points, _ = write_forest(width=30, depth=20)
    points[::5, :2] = (points[::5, :2] * 4).round() / 4
    write_cloud("a.laz", points)
    result = grid("a.laz", quantity="surface", res=res, radius=radius)
    expected = highest_within(result, points, points[:, 2], radius)
    assert_same_bits(checked(result).astype("f4"), expected.astype("f4"))
    assert (result.shape, result.units) == ((20 / res, 30 / res), "m")


def test_height_and_ground_on_a_hillside():
    points, _ = write_forest(density=8)
    height, ground = grid("a.las"), grid("a.las", quantity="ground")
    above = points[:, 2] - hillside(*points[:, :2].T)
    assert abs(checked(height) - highest_within(height, points, above, 1))[3:-3, 3:-3].max() < 0.01
    plane = hillside(ground.x.values - WEST, ground.y.values[:, None] - SOUTH)
    assert abs(checked(ground) - plane)[1:-1, 1:-1].max() < 0.01


def test_the_ground_bridges_a_lake_and_ends_far_from_any():
    def is_dry(x, y, z):
        return (np.hypot(x - 30, y - 30) > 20) & ((x < 60) | (z > hills(x, y) + 1))

    points, fields = write_forest(width=120, depth=60, terrain=hills, keep=is_dry)
    ground, shore = checked(grid("a.las", quantity="ground")), points[fields["classification"] == 2]
    assert shore[:, 2].min() <= ground[:, :90].min() < ground[:, :90].max() <= shore[:, 2].max()
    assert np.isnan(ground[:, 93:]).all()
    for quantity in ("height", "gap-fraction", "extinction"):
        with pytest.warns(PropagateWarning, match="32 m from any ground|no return lies below"):
            report = propagate.save(grid("a.las", quantity=quantity), "o.tif", overwrite=True)
        assert (report.passed, np.isnan(read("o.tif")[..., -1]).all()) == (True, True)
        assert report.counts["no_ground"] > 0


@pytest.mark.parametrize("returns", ["all", "first", "weighted"])
@pytest.mark.parametrize(
    ("form", "angle"), [(1, {"scan_angle_rank": -12}), (6, {"scan_angle": 2000})]
)
def test_gaps_and_extinction_are_those_of_the_counts(returns, form, angle):
    points, fields = write_forest(terrain=lambda x, y: 0 * x, options={"form": form, **angle})
    weights = {
        "all": np.ones(len(points)),
        "first": fields["return_number"] == 1,
        "weighted": 1 / fields["number_of_returns"],
    }[returns]
    edges = [0, 20, 40], [0, 20, 40, 60], [-1, *np.arange(2, 12.1, 0.5) + 0.005]
    counts = np.histogramdd(points[:, [1, 0, 2]], edges, weights=weights)[0][::-1]
    up_to = np.moveaxis(counts.cumsum(axis=2), 2, 0)
    for ground in ({"normalized": True}, {}):
        gaps = grid("a.las", quantity="gap-fraction", returns=returns, **ground)
        assert_close(checked(gaps), up_to[0] / up_to[-1])
        kappa = grid("a.las", quantity="extinction", returns=returns, layer="50cm", **ground)
        expected = np.cos(np.radians(12)) * np.log(up_to[1:] / up_to[:-1]) / 0.5
        assert_close(checked(kappa), expected)
    assert (kappa.units, kappa.layer_height[0], kappa.layer_height[-1]) == ("1/m", 2.25, 11.75)
    through = propagate.column(kappa, "0.5 m", angle="12 deg", passes=1)
    assert_close(checked(through), gaps.values)


def test_column_reads_the_layers_from_any_format():
    write_forest()
    for name in ("k.tif", "k.nc", "k.zarr"):
        assert "passed" in command(f"grid a.las --quantity extinction -o {name}")
        assert "passed" in command(f"verify {name}")
        command(f"column --kappa {name} --thickness 1m --passes 1 -o t.tif --overwrite")
        assert_close(read("t.tif"), grid("a.las", quantity="gap-fraction"))
        for thickness, is_wrong in (("100cm", False), ("2m", True)):
            line = f"column --kappa {name} --thickness {thickness} -o t.tif --overwrite"
            assert ("1 m apart" in command(line)) == is_wrong


def test_a_layer_with_no_return_below_is_nodata_and_a_point_on_an_edge_has_one_pixel():
    write_cloud("a.las", [[0, 0, 1], [0, 0, 3], [19.99, 0, 4], [20, 0, 3], [20, 0, 3.01]])
    with pytest.warns(PropagateWarning, match="1 pixels are nodata because no return lies below"):
        propagate.save(grid("a.las", quantity="extinction", normalized=True), "k.tif")
    assert_close(read("k.tif")[:, 0], np.log([[2, np.nan], [1.5, 2]]))


@each_quantity
def test_no_seam_between_files_chunks_patches_or_selections(quantity, limit):
    write_forest(terrain=hills)
    whole = of("a.las", quantity).values
    write_forest("t1.laz", lambda x, y, z: x < 23, terrain=hills)
    write_forest("t2.las", lambda x, y, z: x >= 23, {"form": 1, "scale": 0.001}, terrain=hills)
    limit(ground_patch=37)
    limit(cloud_span=900)
    tiles = of(["t?.la?", "t1.laz"], quantity)
    assert_same_bits(checked(tiles, chunks=32).astype("f4"), whole)
    for index in (np.s_[..., ::-1, 2:], np.s_[..., ::3, [5, 0, 0]], np.s_[-1], np.s_[..., :0]):
        assert_same_bits(tiles[index].values, whole[index])
    assert_same_bits(tiles.T.values, whole.T)


@each_quantity
def test_bounds_and_other_grids_give_the_same_pixels(quantity):
    write_forest(terrain=hills)
    whole = of("a.las", quantity)
    part = of("a.las", quantity, bounds=(WEST + 10, SOUTH - 100, WEST + 30, SOUTH + 20))
    shared = part.sel(y=slice(None, SOUTH))
    assert_same_bits(shared.values, whole.sel(x=shared.x, y=shared.y).values[: len(shared)])
    assert np.isnan(checked(part)[..., -1, :]).all()
    step = QUANTITIES[quantity].get("res", 1)
    south_up = Affine(step, 0, WEST, 0, step, SOUTH)
    write("like.tif", np.ones(whole.shape[-2:], "u1"), transform=south_up)
    flipped = checked(of("a.las", quantity, like="like.tif", res=None))
    assert_same_bits(flipped.astype("f4"), whole.values[..., ::-1, :])


@each_quantity
def test_the_float64_back_end_and_the_gpu_agree(quantity, cupy):
    write_forest(width=20, depth=20, terrain=hills)
    on_cpu = of("a.las", quantity, backend="cpu").values
    assert_close(of("a.las", quantity, backend="reference").values, on_cpu)
    assert_same_bits(of("a.las", quantity, backend="cuda").values, on_cpu)


def _shifted_axis(real):
    return lambda origin, step, pixels: real(origin + step / 4, step, pixels)


def _without_a_point_in_ten(real):
    return lambda *args: real(*args) * (np.arange(len(args[-1])) % 10 > 0)


def _without_the_margin(real):
    return lambda sums, side, reaches, *rest: real(sums, side, reaches[1:], *rest)


@pytest.mark.parametrize(
    ("name", "fault", "quantities"),
    [
        ("_axis", _shifted_axis, QUANTITIES),
        ("_weights", _without_a_point_in_ten, ["height", "surface", "extinction"]),
        ("fitted", _without_the_margin, ["height", "ground"]),
    ],
)
def test_a_planted_fault_fails(name, fault, quantities, monkeypatch):
    write_forest(terrain=hills)
    monkeypatch.setattr(compiled, name, fault(getattr(compiled, name)))
    for quantity in quantities:
        with pytest.raises(VerificationError):
            propagate.save(of("a.las", quantity), "o.tif")


def test_a_height_goes_on_through_a_chain_and_onto_another_grid():
    write_forest()
    height, ground = grid("a.las"), grid("a.las", quantity="ground")
    coarse = propagate.open(height, res=4, resampling="average")
    assert_close(checked(coarse), height.coarsen(x=4, y=4).mean())
    geometry = {"angle": "30 deg", "azimuth": "90 deg", "dem": ground}
    path = propagate.open(height, clip=(0, 99))
    fused = checked(propagate.transmittance("0.1 dB/m", path, **geometry))
    geometry["dem"] = ground.compute()
    assert_close(fused, propagate.transmittance("0.1 dB/m", path.compute(), **geometry))
    assert checked(propagate.reduce(of("a.las", "extinction"), "max")).shape == (4, 6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantity": "extinction", "radius": "1m"}, "no part in extinction"),
        ({"returns": "weighted"}, "no part in a highest"),
        ({"quantity": "ground", "normalized": True}, "no part in ground"),
        ({"radius": "0m"}, "above 0"),
        ({"radius": "1deg"}, "unknown length unit"),
        ({"quantity": "surface", "ground": np.array([2, 8])}, "no part in surface"),
        ({"ground": "2,7"}, "not noise"),
        ({"ground": 8}, "no point is of class 8, only of 2, 5.*normalized"),
        ({"bounds": (0, 0, 9, 9)}, "outside the grid"),
        ({"like": "other.tif"}, "axes of the cloud's CRS"),
    ],
)
def test_what_makes_no_sense_is_refused(options, cause):
    write_forest(width=5, depth=5), write("other.tif", np.ones((2, 2), "u1"), crs="EPSG:32634")
    with pytest.raises(PropagateError, match=cause):
        grid("a.las", **options)
