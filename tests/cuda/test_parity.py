"""The GPU gives the CPU's bits."""

import numpy as np
import pytest
import xarray as xr

import propagate
from tests.kernels.graphs import DTYPES, EDGES, attenuation, composed, sample, triples
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("cupy")

VIEWS = {
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-1],
    "strided": lambda a: a[::2, 1::3],
    "misaligned": lambda a: a.ravel()[1:],
    "row": lambda a: a[3],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("dtype", [*DTYPES, ">u2", ">f4"])
def test_each_dtype_gives_the_cpus_bits(dtype):
    x, y = sample(dtype, (7, 143)).astype(dtype), sample("u1", (7, 143), 1)
    assert_same_bits(attenuation(x, y, "cuda"), attenuation(x, y))


def test_every_16_bit_code_with_an_offset():
    x, y = np.arange(-(2**15), 2**15).astype("i2"), np.array(3, "u1")
    options = {"scale": 3e-3, "offset": -0.1}
    assert_same_bits(attenuation(x, y, "cuda", **options), attenuation(x, y, **options))


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 127, 513, 4099])
def test_odd_lengths_give_the_cpus_bits(length):
    x, y = sample("u2", length), sample("u1", length, 1)
    assert_same_bits(attenuation(x, y, "cuda"), attenuation(x, y))


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_device_arrays(cupy, view):
    x, y = sample("u2", (12, 21)), sample("u1", (12, 21), 1)
    result = propagate.scaled_prod_exp(*(VIEWS[view](cupy.asarray(a)) for a in (x, y)), -1e-3)
    assert isinstance(result, cupy.ndarray)
    assert_same_bits(
        result.get(),
        propagate.scaled_prod_exp(VIEWS[view](x), VIEWS[view](y), -1e-3, backend="cpu"),
    )


def test_broadcasting_and_a_scale_per_band():
    x, y = sample("u2", (3, 1, 17)), sample("u1", (5, 1), 1)
    scale = np.reshape([0.01, 0.002, 0.03], (3, 1, 1))
    assert_same_bits(attenuation(x, y, "cuda", scale), attenuation(x, y, "cpu", scale))


def test_fused_against_composed_over_edge_values():
    x, y, c = triples()
    fused = propagate.scaled_prod_exp(x, y, c, backend="cuda")
    assert_same_bits(fused, composed(x, y, c, "cuda"))
    assert_same_bits(fused, composed(x, y, c, "cpu"))
    assert ((fused > 0) & (fused < 1e-38)).any()


def test_every_function_and_comparison():
    @propagate.fuse
    def everything(x, y):
        functions = np.exp, np.expm1, np.log, np.log10, np.sin, np.cos, np.tan, np.sqrt, np.abs
        choice = np.where((x < y) | ~(x >= 2 * y) & (x != 1), np.minimum(x, y), np.maximum(x, -y))
        return *(function(x) for function in functions), x**y, x / y, choice

    values = np.concatenate([EDGES, np.random.default_rng(0).normal(0, 5, 40).astype("f4")])
    x, y = np.meshgrid(values, values)
    for on_gpu, on_cpu in zip(
        everything(x, y, backend="cuda"), everything(x, y, backend="cpu"), strict=True
    ):
        assert_same_bits(on_gpu, on_cpu)


def _raster(low, high, units=None, shape=(4, 6, 11)):
    values = np.random.default_rng(int(high)).uniform(low, high, shape).astype("f4")
    values[..., 2, 3] = np.nan
    return xr.DataArray(values, dims=("band", "y", "x")[-len(shape) :], attrs={"units": units})


SLANT = {"kappa": 0.15, "path": _raster(0, 6), "angle": _raster(-95, 95, "deg", (6, 11))}
CALLS = {
    "slant": (propagate.transmittance, SLANT | {"quantity": "absorptance"}),
    "correct": (propagate.correct, SLANT | {"signal": _raster(-20, 0, "dB"), "background": 0.01}),
    "arrhenius": (
        propagate.boltzmann,
        {"energy": "80 kJ/mol", "temperature": _raster(0, 40, "degC"), "prefactor": 1e13},
    ),
    "normalize": (propagate.boltzmann, {"energy": _raster(0, 9), "beta": 3, "normalize": "band"}),
    "column": (
        propagate.column,
        {"kappa": _raster(0, 1), "thickness": "[1, 2, 3, 4]", "cumulative": True, "at": "middle"},
    ),
    "uncertainty": (
        lambda **rest: propagate.uncertainty(
            propagate.transmittance, {"path": 1, "angle": 2}, **rest
        ),
        SLANT,
    ),
}


@pytest.mark.filterwarnings("ignore:some pixels are nodata")
@pytest.mark.parametrize("name", CALLS)
def test_each_model_gives_the_cpus_bits(name):
    model, operands = CALLS[name]
    expected = model(**operands, backend="cpu")
    assert np.isfinite(expected).sum() > expected.size / 3
    assert_same_bits(model(**operands, backend="cuda"), expected)


@pytest.mark.parametrize(
    "formula", ["arcsin(x) + arccos(x)", "arctan2(x, y) + arctan(x)", "x % y", "x // y + floor(x)"]
)
def test_the_inverse_angles_and_the_staircases(formula):
    x, y, _ = triples()
    operands = {"x": x, "y": y} if "y" in formula else {"x": x}
    assert_same_bits(*(propagate.calc(formula, backend=one, **operands) for one in ("cuda", "cpu")))
