"""Write made-up inputs for the lidar tutorial into the current folder.

Two adjoining LAZ tiles, classified as a survey delivers them, cover a ridge that runs north to
south. A tall and a young stand lie across it, with a clearing between them.
"""

from pathlib import Path

import laspy
import numpy as np
import pyproj

WEST, SOUTH = 640_000, 5_260_000
TILE_WIDTH, DEPTH, POINTS_PER_M2 = 100, 120, 8
GROUND, VEGETATION, NOISE = 2, 5, 18


def ground_height(east):
    return 900 + 15 * np.sin(np.pi * east / (2 * TILE_WIDTH)) ** 2


def canopy_height(north):
    return np.select([north > 70, north < 50], [24.0, 10.0], 0.0)


def write_tile(path, west, random):
    count = TILE_WIDTH * DEPTH * POINTS_PER_M2
    east, north = random.uniform((west, 0), (west + TILE_WIDTH, DEPTH), (count, 2)).T
    canopy = canopy_height(north)
    classes = np.where((canopy > 0) & (random.random(count) < 0.75), VEGETATION, GROUND)
    above_ground = np.where(classes == VEGETATION, canopy * random.beta(8, 1, count), 0)
    classes[:5], above_ground[:5] = NOISE, 150  # birds

    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = [0.01] * 3, [WEST, SOUTH, 0]
    header.add_crs(pyproj.CRS("EPSG:25832+7837"))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = WEST + east, SOUTH + north, ground_height(east) + above_ground
    cloud.classification = classes
    cloud.return_number = cloud.number_of_returns = np.ones(count, "u1")
    cloud.write(path)


def main():
    random = np.random.default_rng(0)
    Path("tiles").mkdir(exist_ok=True)
    write_tile("tiles/west.laz", 0, random)
    write_tile("tiles/east.laz", TILE_WIDTH, random)


if __name__ == "__main__":
    main()
