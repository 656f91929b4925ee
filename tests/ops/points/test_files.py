"""Clouds as they are delivered: their units and damage, and their way through jobs."""

import json
import struct
from pathlib import Path

import laspy
import lazrs
import numpy as np
import pyproj
import pytest
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning, grid
from propagate.formats.clouds import las
from propagate.formats.clouds.las import Spool
from propagate.ops.points import compiled
from propagate_pipelines import run_batch
from tests.ops.points.clouds import SOUTH, WEST, forest, write_cloud, write_forest
from tests.ops.seasons import checked
from tests.support import assert_close, assert_same_bits, command, listing, read, write

FOOT = 1200 / 3937
UTM = pyproj.CRS(32633).to_wkt("WKT1_GDAL")
IN_FEET = pyproj.CRS(6360).to_wkt("WKT1_GDAL")
POINTS = [[1, 1, 100], [2, 2, 130]]


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("form", [0, 3, 6, 8])
def test_withheld_points_and_noise_are_dropped_and_counted(name, form):
    points = [[0, 0, 5], [0, 0, 9], [0, 0, -50], [0, 0, 70], [900, 900, 80], [0, 0, 90]]
    fields = {"classification": [2, 5, 2, 7, 18, 7], "withheld": [0, 0, 1, 0, 0, 1]}
    write_cloud(name, points, form=form, synthetic=1, **fields)
    assert "dropped 2 withheld and 2 of noise" in command(f"grid {name} -o h.tif --report r.json")
    counts = json.loads(Path("r.json").read_text())["counts"]
    assert (counts["withheld_points"], counts["noise_points"]) == (2, 2)
    assert read("h.tif").tolist() == [[4]]


@pytest.mark.parametrize(
    ("file", "options", "z_unit", "pixel"),
    [
        ({"crs": "EPSG:32633+6360"}, {}, FOOT, 1),
        ({"crs": None, "wkt": f"{UTM[:-1]},{IN_FEET}]"}, {}, FOOT, 1),
        ({"crs": None, "wkt": f"{UTM},{IN_FEET}"}, {}, FOOT, 1),
        ({"crs": None, "wkt": IN_FEET}, {"cloud_crs": 32633}, FOOT, 1),
        ({"crs": "EPSG:6339", "keys": {3072: 26910}}, {}, 1, 1),
        ({"crs": "EPSG:2263+5703"}, {}, 1, 1 / FOOT),
        ({"crs": "EPSG:2263"}, {"z_units": "ft"}, 0.3048, 1 / FOOT),
        ({"crs": None}, {"cloud_crs": "EPSG:2263+6360"}, FOOT, 1 / FOOT),
        ({"crs": None, "form": 1, "keys": {3072: 32633, 4096: 5103, 4099: 9002}}, {}, 0.3048, 1),
        (
            {"crs": None, "form": 1, "keys": {3072: 2263, 3076: 9003, 4096: 6360}},
            {},
            FOOT,
            1 / FOOT,
        ),
        (
            {"crs": None, "keys": {1024: 1, 2048: 4326, 3072: 32767, 3074: 16033, 3076: 9001}},
            {},
            1,
            1,
        ),
    ],
)
def test_heights_come_out_in_metres(file, options, z_unit, pixel):
    write_cloud("a.las", POINTS, classification=[2, 5], **file)
    surface = grid("a.las", quantity="surface", radius="3m", **options)
    assert_close(checked(surface).max(), 130 * z_unit)
    assert_close(checked(grid("a.las", radius="3m", **options), "h.tif").max(), 30 * z_unit)
    assert float(surface.spatial_ref.GeoTransform.split()[1]) == pytest.approx(pixel)


@pytest.mark.parametrize(
    ("file", "cause", "remedy"),
    [
        ({"crs": None}, "does not say what its CRS is", "--cloud-crs EPSG:32633"),
        ({"crs": "EPSG:2263"}, "does not say what Z is in", "--z-units m"),
        ({"keys": {3072: 32633, 3076: 9003}}, "X and Y twice", "--cloud-crs EPSG:32633"),
        ({"keys": {4096: 5703, 4099: 9003}}, "Z twice", "--z-units ft"),
        ({"keys": {3072: 32632}}, "its CRS twice", "--cloud-crs EPSG:32633"),
        ({"crs": "EPSG:4326"}, "degrees", None),
        ({"crs": "EPSG:32633+5715"}, "counts depths", None),
        ({"withheld": 1}, "no points but withheld", None),
    ],
)
def test_what_a_file_leaves_open_is_refused_with_a_remedy(file, cause, remedy):
    write_cloud("a.las", POINTS, **file)
    line = "grid a.las --quantity surface -o s.tif"
    assert cause in command(line, 1)
    assert remedy is None or "passed" in command(f"{line} {remedy}")


def test_overruling_a_file_is_said_and_two_systems_are_refused():
    write_cloud("a.las", POINTS), write_cloud("b.las", POINTS, "EPSG:32634")
    with pytest.warns(PropagateWarning, match="overruled"):
        grid("a.las", quantity="surface", cloud_crs=32634)
    with pytest.warns(PropagateWarning, match="does not look normalized"):
        grid("a.las", normalized=True)
    with pytest.raises(PropagateError, match="Grid them apart"):
        grid("?.las", quantity="surface")
    assert "use --cloud-crs" in command("grid a.las --crs EPSG:32634 -o s.tif", 1)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("lost", [30, 3000, -100, -400, -1])
def test_a_cut_file_is_refused(name, lost):
    write_forest(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-lost])
    assert "cut short" in command(f"grid {name} -o h.tif", 1)
    assert listing() == [name]


def test_wrong_bounds_do_no_harm_and_a_wrong_count_is_refused():
    write_forest(options={"form": 1})
    expected, content = grid("a.las"), bytearray(Path("a.las").read_bytes())
    struct.pack_into("<6d", content, 179, *[-8e8] * 6)  # the bounds
    Path("b.las").write_bytes(content)
    assert_same_bits(grid("b.las").values, expected.values)
    struct.pack_into("<I", content, 107, 100)  # the count of points
    Path("c.las").write_bytes(content)
    assert "counts 100 points, and holds 9,600" in command("grid c.las -o h.tif", 1)


@pytest.mark.parametrize("count", [0, 50_000, 59_000, 60_001])
def test_a_wrong_count_is_refused_in_laz_too(count):
    write_forest("a.laz", options={"form": 1}, density=25)
    content = bytearray(Path("a.laz").read_bytes())
    struct.pack_into("<I", content, 107, count)  # the count of points
    Path("a.laz").write_bytes(content)
    with pytest.raises(PropagateError, match=r"wrong header|cut short"):
        grid("a.laz")


def test_tiles_that_are_empty_unclassified_or_on_another_datum():
    write_forest(options={"crs": "EPSG:32633+5703"}), write_cloud("b.laz", np.empty((0, 3)))
    assert_same_bits(grid(["a.las", "b.laz"]).values, grid("a.las").values)
    write_cloud("c.las", [[61, 1, 830]], "EPSG:32633+5714")
    printed = command("grid a.las c.las -o h.tif")
    assert ("no shift was applied" in printed, "c.las, have no ground" in printed) == (True, True)


def test_a_stray_point_costs_no_ground_between_and_a_far_one_is_named(monkeypatch):
    points, fields = write_forest()
    fits, real = [], compiled.fitted
    monkeypatch.setattr(compiled, "fitted", lambda *args: fits.append(1) or real(*args))
    for name, place in (("near.las", 20_000), ("far.las", -500_000)):
        points[0, :2], fields["classification"][0] = place, 2
        write_cloud(name, points, **fields)
    assert np.isfinite(checked(grid("near.las", quantity="gap-fraction"))).sum() == 7
    assert len(fits) <= 8
    assert "strayed, give the extent with --bounds" in command("grid far.las -o h.tif", 1)


def test_impossible_angles_and_offsets_and_a_cloud_as_a_raster_are_named():
    write_forest(options={"form": 1, "scan_angle_rank": -120})
    assert "scan angle of 120°" in command("grid a.las --quantity extinction -o k.tif", 1)
    assert "propagate grid" in command("info a.las", 1)
    content = bytearray(Path("a.las").read_bytes())
    struct.pack_into("<d", content, 163, 1e18)  # the offset of Y
    Path("a.las").write_bytes(content)
    assert "on no map" in command("grid a.las -o h.tif", 1)


def test_a_mask_is_put_on_the_clouds_grid():
    (
        write_forest(),
        write(
            "m.tif",
            np.array([[0, 1], [1, 1]], "u1"),
            transform=Affine(30, 0, WEST, 0, -20, SOUTH + 40),
        ),
    )
    box = f"{WEST + 20} {SOUTH} {WEST + 40} {SOUTH + 40}"
    assert "removed 200 values" in command(
        f"grid a.las --mask m.tif,keep=1 --bounds {box} -o h.tif"
    )
    assert propagate.verify("h.tif").passed


def test_blocks_that_the_spool_has_lost_are_decompressed_again(monkeypatch, limit):
    write_forest("a.laz", density=50), write_forest(density=50)
    limit(cloud_block=35_000)
    monkeypatch.setattr(las, "spool", Spool(most_bytes=2_500_000))
    assert_same_bits(grid("a.laz", res=4).values, grid("a.las", res=4).values)


def test_chunks_of_uneven_sizes_as_in_copc(limit):
    write_forest("a.laz"), write_forest()
    header, records = laspy.open("a.laz").header, laspy.read("a.las").points.array
    even = header.vlrs.get("LasZipVlr")[0].record_data
    uneven = lazrs.LazVlr.new_for_compression(6, 0, use_variable_size_chunks=True)
    start = Path("a.laz").read_bytes()[: header.offset_to_point_data]
    with open("b.laz", "wb") as file:
        file.write(start.replace(even, uneven.record_data()))
        compressor = lazrs.LasZipCompressor(file, uneven)
        for part in np.split(records, [7, 900, 1000, 6000]):
            compressor.compress_many(part.tobytes())
            compressor.finish_current_chunk()
        compressor.done()
    limit(cloud_block=950)
    assert_same_bits(grid("b.laz").values, grid("a.las").values)


def test_scan_angles_are_decompressed_for_extinction():
    angles = {"scan_angle": np.arange(9600) % 5000}
    write_forest("a.laz", options=angles), write_forest(options=angles)
    assert_same_bits(*(grid(name, quantity="extinction").values for name in ("a.laz", "a.las")))


def test_verify_notices_a_changed_cloud_and_a_changed_pixel():
    import rasterio

    write_forest("t1.laz")
    command("grid t*.laz -o h.tif -f COG --quicklook h.png"), command("grid t1.laz -o g.tif")
    assert "passed" in command("verify h.tif")
    with rasterio.open("g.tif", "r+") as file:
        file.write(file.read(window=((7, 8), (9, 10))) + 0.01, window=((7, 8), (9, 10)))
    assert "failed at 1" in command("verify g.tif", 3)
    write_forest("t2.laz", seed=1)
    assert "has changed since" in command("verify h.tif", 1)
    assert "input" in command("grid t1.laz -o t1.laz -f GTiff --overwrite", 1)


def test_a_batch_of_tiles_and_a_step_of_a_job():
    write_forest("north.laz"), write_forest("south.laz", seed=1)
    Path("grid.toml").write_text(
        'model = "grid"\noutput = "out/{tile}.tif"\n[inputs]\nclouds = ["{tile}.laz"]\n'
        '[options]\nres = "2m"\nground = [2]\nverify = "full"\n'
    )
    statuses = [[one.status for one in run_batch("grid.toml").scenes] for _ in "12"]
    assert statuses == [["done", "done"], ["skipped", "skipped"]]
    assert_close(read("out/south.tif"), grid("south.laz", res=2))
    Path("loss.toml").write_text(
        'model = "transmittance"\noutput = "t.tif"\n[inputs]\nkappa = "0.1 1/m"\npath = "=trees"\n'
        '[steps.trees]\nmodel = "grid"\ninputs = {clouds = "south.laz"}\noptions = {res = 2}\n'
    )
    assert run_batch("loss.toml").scenes[0].status == "done"
    assert_close(read("t.tif"), np.exp(-0.2 * read("out/south.tif")))
    assert propagate.verify("t.tif").passed


def test_an_area_a_dry_run_and_workers():
    write_forest("a.laz")
    ring = [[WEST, SOUTH], [WEST + 20, SOUTH], [WEST, SOUTH + 20.5], [WEST, SOUTH]]
    area = {"type": "Polygon", "coordinates": [ring]}
    area["crs"] = {"type": "name", "properties": {"name": "EPSG:32633"}}
    Path("plot.geojson").write_text(json.dumps(area))
    assert "9,600 points" in command("grid a.laz --aoi plot.geojson -o h.tif --dry-run")
    assert "passed" in command("grid a.laz --aoi plot.geojson -o h.tif --workers 1")
    assert np.isfinite(read("h.tif")).sum() == 210
    assert "passed" in command("verify h.tif")


def test_flight_lines_that_overlap_keep_all_their_points():
    write_forest("whole.las")
    write_forest("even.las", keep=slice(0, None, 2))
    write_forest("odd.las", keep=slice(1, None, 2))
    command("grid whole.las --quantity gap-fraction -o whole.tif")
    assert "counted once" not in command("grid even.las odd.las --quantity gap-fraction -o t.tif")
    assert_same_bits(read("t.tif"), read("whole.tif"))


@pytest.mark.parametrize(("ending", "form"), [("las", 1), ("laz", 6)])
@pytest.mark.parametrize("quantity", ["gap-fraction", "extinction"])
def test_the_points_in_the_buffers_of_tiles_count_once(quantity, ending, form):
    points, _ = write_forest("whole.las")
    tiles = {
        "a": lambda x, y, z: x < 35,
        "b": lambda x, y, z: (x >= 25) & (y < 25),
        "c": lambda x, y, z: (x >= 25) & (y >= 15),
    }
    held = [write_forest(f"t_{x}.{ending}", keep, {"form": form})[0] for x, keep in tiles.items()]
    copies = sum(map(len, held)) - len(points)
    command(f"grid whole.las --quantity {quantity} -o whole.tif")
    summary = command(f"grid 't_*.{ending}' --quantity {quantity} -o t.tif")
    assert f"{copies:,} that lie in two files counted once" in summary
    assert_same_bits(read("t.tif"), read("whole.tif"))
    assert "passed" in command("verify t.tif")


def test_copies_count_once_where_each_tile_was_normalized_alone():
    points, fields = forest(terrain=lambda x, y: 0 * x)
    points[:, 2] = np.where(abs(points[:, 2] - 2) < 0.1, 3, points[:, 2])
    write_cloud("whole.las", points, **fields)
    for name, keep, error in (("a", points[:, 0] < 35, 0), ("b", points[:, 0] >= 25, 0.02)):
        own = points + np.outer(points[:, 2] > 0, [0, 0, error])
        write_cloud(f"{name}.las", own[keep], **{key: x[keep] for key, x in fields.items()})
    command("grid whole.las --normalized --quantity gap-fraction -o whole.tif")
    command("grid a.las b.las --normalized --quantity gap-fraction -o t.tif")
    assert_same_bits(read("t.tif"), read("whole.tif"))


def test_a_buffer_that_is_withheld_counts_once():
    options = "--res 20m --quantity gap-fraction"
    write_forest("whole.las")
    command(f"grid whole.las {options} -o whole.tif")
    for name, is_own in {"west.las": np.less, "east.las": np.greater_equal}.items():
        tile = laspy.read("whole.las")
        tile.withheld = ~is_own(np.asarray(tile.x), WEST + 30)
        tile.write(name)
    assert "warning" not in command(f"grid west.las east.las {options} -o t.tif")
    assert_same_bits(read("t.tif"), read("whole.tif"))
