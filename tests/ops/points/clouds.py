"""Point clouds for the tests."""

import struct

import laspy
import numpy as np
import pyproj

WEST, SOUTH = 500_000, 5_000_000


def write_cloud(path, points, crs="EPSG:32633", form=6, keys=None, scale=0.01, wkt=None, **fields):
    """`points` has x and y from a corner, and z. `keys` are GeoTIFF's.

    Those keys: 1024 the kind of system, 2048 a geographic CRS, 3072 a projected one, 3074 its
    projection, 3076 its unit, 4096 a vertical CRS, 4099 its unit. The units 9001 to 9003 are the
    metre, the foot and the US survey foot.
    """
    header = laspy.LasHeader(point_format=form, version="1.4" if form > 5 else "1.2")
    header.scales, header.offsets = [scale] * 3, [WEST, SOUTH, 0]
    if crs:
        header.add_crs(pyproj.CRS(crs))
    if wkt:
        header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", wkt.encode()))
    if keys:
        entries = [word for key, value in sorted(keys.items()) for word in (key, 0, 1, value)]
        directory = struct.pack(f"<{4 + len(entries)}H", 1, 1, 0, len(keys), *entries)
        header.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", directory))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = (np.asarray(points, float) + np.array([WEST, SOUTH, 0])).T
    for name, values in fields.items():
        cloud[name] = np.broadcast_to(values, len(points)).copy()
    cloud.write(path)
    return path


def hillside(x, y):
    return 800 + 0.3 * x - 0.1 * y


def forest(width=60, depth=40, density=4, terrain=hillside, seed=0):
    """Points in whole centimetres, and their fields. A third are ground."""
    random = np.random.default_rng(seed)
    count = int(width * depth * density)
    x, y = (random.integers(0, 100 * one, count) / 100 for one in (width, depth))
    is_ground = random.random(count) < 1 / 3
    z = terrain(x, y) + np.where(is_ground, 0, random.uniform(0, 12, count))
    returns = random.integers(1, 5, count)
    return np.c_[x, y, z.round(2)], {
        "classification": np.where(is_ground, 2, 5),
        "number_of_returns": returns,
        "return_number": random.integers(1, returns + 1),
    }


def write_forest(path="a.las", keep=slice(None), options=None, **shape):
    points, fields = forest(**shape)
    keep = keep(*points.T) if callable(keep) else keep
    write_cloud(path, points[keep], **{k: one[keep] for k, one in fields.items()}, **options or {})
    return points[keep], {name: one[keep] for name, one in fields.items()}


def highest_within(result, points, values, radius):
    """By every pair, in whole centimetres."""
    x, y = (np.rint((one.values - at) * 100) for one, at in ((result.x, WEST), (result.y, SOUTH)))
    across, up = np.rint(points[:, :2] * 100).T
    rows = [
        np.where(
            (across - x[:, None]) ** 2 + (up - row) ** 2 <= (100 * radius) ** 2, values, np.nan
        )
        for row in y
    ]
    return np.array([np.fmax.reduce(row, axis=1) for row in rows])
