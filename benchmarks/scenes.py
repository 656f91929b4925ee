"""Synthetic inputs that compress like real ones: smooth fields with noise, and about 10% nodata."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from affine import Affine

KAPPA_SCALE, HEIGHT_SCALE = 1e-5, 0.2
TILED = {"tiled": True, "blockxsize": 512, "blockysize": 512}


def write_scene(folder: Path, side: int, bands: int = 1, seed: int = 0, **options: Any) -> Path:
    """kappa.tif (uint16, with the bands) and height.tif (uint8), unless they exist."""
    done = folder / "complete"
    if done.exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    profile = {
        "driver": "GTiff",
        "width": side,
        "height": side,
        "crs": "EPSG:32633",
    }
    profile |= {
        "transform": Affine(10, 0, 3e5, 0, -10, 5.5e6),
        "compress": "deflate",
        "predictor": 2,
    }
    profile |= {
        "interleave": "band",
        "num_threads": "all_cpus",
        "bigtiff": "if_safer",
        **TILED,
        **options,
    }
    random, x = np.random.default_rng(seed), np.arange(side, dtype="f4")
    with (
        rasterio.Env(GDAL_CACHEMAX=256 * 2**20),
        rasterio.open(
            folder / "kappa.tif", "w", count=bands, dtype="uint16", nodata=65535, **profile
        ) as kappa,
        rasterio.open(
            folder / "height.tif", "w", count=1, dtype="uint8", nodata=255, **profile
        ) as height,
    ):
        kappa.scales, height.scales = [KAPPA_SCALE] * bands, [HEIGHT_SCALE]
        for top in range(0, side, 512):
            y, window = x[top : top + 512, None], ((top, min(top + 512, side)), (0, side))
            phase = np.arange(seed, seed + bands, dtype="f4")[:, None, None]
            missing = np.sin(x / 173 + seed) * np.sin(y / 211) > 0.68
            smooth = (
                np.sin(x / 410 + phase) * np.cos(y / 290),
                np.cos(x / 150) * np.sin(y / 330 + phase[:1]),
            )
            for file, field, mean, swing, noise in (
                (kappa, smooth[0], 5000, 3000, 60),
                (height, smooth[1], 100, 70, 3),
            ):
                values = mean + swing * field + noise * random.standard_normal(field.shape, "f4")
                file.write(
                    np.where(missing, file.nodata, values).astype(file.dtypes[0]), window=window
                )
    done.touch()
    return folder


def write_maps(path: Path, count: int) -> Path:
    """Hourly temperatures as ERA5 has them: 721 × 1,440, packed, one map to a chunk."""
    import netCDF4

    if path.exists():
        return path
    latitude, longitude = np.linspace(90, -90, 721), np.arange(1440) / 4
    y, x = np.radians(latitude, dtype="f4")[:, None], np.radians(longitude, dtype="f4")
    random, draft = np.random.default_rng(0), path.with_suffix(".partial")
    with netCDF4.Dataset(draft, "w") as file:
        for name, values, units in (
            ("time", np.arange(count), "hours since 2020-01-01"),
            ("latitude", latitude, "degrees_north"),
            ("longitude", longitude, "degrees_east"),
        ):
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", name)[:] = values
            file[name].units = units
        storage = {"compression": "zlib", "complevel": 1, "chunksizes": (1, 721, 1440)}
        kelvin = file.createVariable(
            "t2m", "i2", tuple(file.dimensions), fill_value=-32767, **storage
        )
        kelvin.setncatts({"units": "K", "scale_factor": 0.0017, "add_offset": 270.0})
        for hour in range(count):
            weather = 6 * np.sin(9 * x + hour / 30) * np.cos(7 * y) + 4 * np.sin(x + hour / 3.82)
            noise = 0.1 * random.standard_normal(weather.shape, "f4")
            kelvin[hour] = 245 + 55 * np.cos(y) + weather + noise
    return draft.rename(path)


def write_dem(scene: Path) -> Path:
    """Hills under a scene, in float32 metres to the centimetre, with slopes of up to about 30°."""
    path, draft = scene / "dem.tif", scene / "dem.partial.tif"
    if path.exists():
        return path
    with rasterio.open(scene / "height.tif") as like:
        profile = like.profile | {"dtype": "float32", "nodata": None, "predictor": 3}
    random, x = np.random.default_rng(0), np.arange(profile["width"], dtype="f4")
    with rasterio.open(draft, "w", **profile, num_threads="all_cpus") as file:
        file.units = ["m"]
        for top in range(0, len(x), 512):
            y = x[top : top + 512, None]
            hills = 600 * np.sin(x / 310) * np.cos(y / 270) + 90 * np.sin(x / 37 + y / 53)
            heights = 1500 + hills + 0.2 * random.standard_normal(hills.shape, "f4")
            file.write(heights.round(2), 1, window=((top, top + len(y)), (0, len(x))))
    return draft.rename(path)
