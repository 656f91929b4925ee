"""The CPU kernels against NumPy and numexpr: python -m benchmarks.kernels"""

from collections.abc import Callable, Mapping
from typing import Any

import dask
import numexpr
import numpy as np
import xarray as xr

import propagate
from benchmarks.measuring import alternate, exit_if_any_missed, hardware, verdict
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.graph import F32, Expr, argument, flatten

PIXELS = 2**25
RANDOM = np.random.default_rng(0)
FLOAT = np.float32


def packed(dtype: str, largest: int, scale: float, **attrs: str) -> xr.DataArray:
    """Random codes, with 5% nodata in runs, as clouds and lakes lie."""
    fill = np.iinfo(dtype).max
    codes = RANDOM.integers(0, largest, PIXELS, dtype)
    codes.reshape(-1, 256)[RANDOM.random(PIXELS // 256) < 0.05] = fill
    return xr.DataArray(codes, attrs={"scale_factor": scale, "_FillValue": fill, **attrs})


def unpacked(array: xr.DataArray) -> Any:
    values = array.data.astype(FLOAT) * FLOAT(array.scale_factor)
    values[array.data == array.attrs["_FillValue"]] = np.nan
    return values


def race(
    title: str, contenders: Mapping[str, Callable[[], Any]], agree: bool = True
) -> list[float]:
    print(title)
    ours, *peers = contenders.values()
    for peer in peers if agree else ():
        np.testing.assert_allclose(ours()[::97], peer()[::97], rtol=1e-4, atol=1e-7)
    seconds = alternate(contenders)
    for name, time in seconds.items():
        print(f"  {name:<10} {time / PIXELS * 1e9:6.2f} ns a pixel")
    return list(seconds.values())


def memory_limit() -> None:
    x, y, out = RANDOM.random((3, PIXELS), FLOAT)
    program, nodes = flatten([Expr("exp", F32, (argument(FLOAT(-2)) * argument(x) * argument(y),))])
    arguments = [node.payload for node in nodes]
    contenders = {
        "propagate": lambda: CpuDevice().launch(program, arguments, [out]),
        "np.add": lambda: np.add(x, y, out=out),
    }
    ours, add = race("float32, into a given buffer", contenders, agree=False)
    np.testing.assert_allclose(
        (contenders["propagate"](), out[::97])[1], np.exp(-2 * x * y)[::97], 1e-6
    )
    verdict("time against np.add", ours / add, at_most=1.3)


def packed_transmittance(target: float) -> None:
    kappa, path = packed("u2", 10_000, 1e-5), packed("u1", 250, 0.2)
    ours, numpy = race(
        "uint16 + uint8 with nodata, through the public function",
        {
            "propagate": lambda: propagate.transmittance(kappa, path, backend="cpu").data,
            "NumPy": lambda: np.exp(-2 * unpacked(kappa) * unpacked(path)),
        },
    )
    verdict("speed against NumPy", numpy / ours, at_least=target)


@propagate.fuse
def water_cloud(soil: Any, lai: Any, theta: Any) -> Any:
    cosine = np.cos(np.radians(theta))
    two_way = np.exp(-0.3 * lai / cosine)
    return 0.1 * lai * cosine * (1 - two_way) + two_way * soil


def slant_water_cloud() -> None:
    soil, lai, theta = packed("u2", 3000, 1e-4), packed("u1", 70, 0.1), packed("u2", 6000, 0.01)
    numexpr.set_num_threads(1)

    def by_numexpr() -> Any:
        names = {
            "s": soil.data,
            "v": lai.data,
            "a": theta.data,
            "one": FLOAT(1),
            "nan": FLOAT("nan"),
        }
        factors = {"ks": 1e-4, "ka": 0.01 * np.pi / 180, "kb": -0.03, "kv": 0.01}
        names |= {name: FLOAT(value) for name, value in factors.items()}
        names["c"] = numexpr.evaluate("where(a == 65535, nan, cos(a * ka))", names)
        names["t"] = numexpr.evaluate("where(v == 255, nan, exp(kb * v / c))", names)
        return numexpr.evaluate(
            "where(s == 65535, nan, kv * v * c * (one - t) + t * s * ks)", names
        )

    ours, numpy, expr = race(
        "the Water Cloud Model along a slant path, on three packed inputs",
        {
            "propagate": lambda: water_cloud(soil, lai, theta, backend="cpu").data,
            "NumPy": lambda: water_cloud.__wrapped__(*map(unpacked, (soil, lai, theta))),
            "numexpr": by_numexpr,
        },
    )
    verdict("speed against NumPy", numpy / ours, at_least=4)
    verdict("speed against numexpr", expr / ours, at_least=4)


def water_cloud_in_float64() -> None:
    soil, lai, theta = (RANDOM.uniform(0, most, PIXELS) for most in (0.3, 7, 60))
    ours, numpy = race(
        "the Water Cloud Model along a slant path, on three float64 arrays",
        {
            "propagate": lambda: water_cloud(soil, lai, theta, backend="cpu"),
            "NumPy": lambda: water_cloud.__wrapped__(soil, lai, theta),
        },
    )
    verdict("speed against NumPy", numpy / ours, at_least=3)


if __name__ == "__main__":
    print(f"{hardware()}; {PIXELS:,} pixels, medians of 9")
    print("On one thread")
    with dask.config.set(num_workers=1):
        memory_limit()
        packed_transmittance(target=4)
        slant_water_cloud()
        water_cloud_in_float64()
    print("With default settings")
    packed_transmittance(target=6)
    water_cloud_in_float64()
    exit_if_any_missed()
