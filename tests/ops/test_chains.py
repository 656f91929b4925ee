"""A chain is one kernel, has the bits of its stages saved one by one, and is verified whole."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import VerificationError, attenuate, boltzmann, calc, column, transmittance
from propagate.engine import chunks, program
from propagate.engine.plan import Plan
from propagate.ops.formula.stage import FormulaStage
from tests.support import assert_close, assert_same_bits, command, packed_scene, read, write

SHAPE = (4, 9, 11)
STEPS = {
    "transmittance": (
        lambda x, **k: transmittance(0.3, x, angle="40 deg", **k),
        lambda x: np.exp(-0.6 * x / np.cos(np.radians(40))),
    ),
    "attenuate": (
        lambda x, **k: attenuate(x, 0.2, "flat.tif", background=0.4, **k),
        lambda x: (x - 0.4) * np.exp(-0.4 * flat()) + 0.4,
    ),
    "calc": (lambda x, **k: calc("sqrt(x)*x + 0.5", x=x, **k), lambda x: x**1.5 + 0.5),
    "masking": (
        lambda x, **k: calc("where(x > -1, 0.7, 0) + 0*f", x=x, f="flat.tif", **k),
        lambda x: 0.7 + 0 * x * flat(),
    ),
    "twice": (lambda x, **k: calc("a + b*b", a=x, b=x, **k), lambda x: x + x * x),
    "arrhenius": (
        lambda x, **k: boltzmann("0.02 eV", temperature=(calc("200 + x", x=x, **k), "K"), **k),
        lambda x: np.exp(-0.02 * 11604.518121550082 / (200 + x)),
    ),
    "normalize": (
        lambda x, **k: boltzmann(x, beta=0.7, normalize="band", **k),
        lambda x: np.exp(-0.7 * x) / np.exp(-0.7 * x).sum("band", skipna=False),
    ),
    "column": (
        lambda x, **k: column(x, 0.2, **k),
        lambda x: np.exp(-0.4 * x.sum("band", skipna=False)),
    ),
    "profile": (
        lambda x, **k: column(x, 0.2, cumulative=True, **k),
        lambda x: np.exp(-0.4 * x.cumsum("band", skipna=False)),
    ),
    "bands again": (
        lambda x, **k: calc("x * w", x=x, w="[0.5, 1, 1.5]", **k),
        lambda x: xr.DataArray([0.5, 1, 1.5], dims="band") * x,
    ),
    "last band": (lambda x, **k: x.isel(band=-1),) * 2,
    "shuffled bands": (lambda x, **k: x.isel(band=[1, 2, 0, 1]),) * 2,
    "reversed bands": (lambda x, **k: x.isel(band=slice(None, None, -1)),) * 2,
    "transposed": (lambda x, **k: x.transpose(*x.dims[::-1]),) * 2,
}
NEED_BANDS = {"normalize", "column", "profile", "last band", "shuffled bands", "reversed bands"}
CHAINS = st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5)


def flat():
    return xr.DataArray(read("flat.tif"), dims=("y", "x"))


@pytest.fixture(autouse=True)
def rasters(_in_own_folder):
    random = np.random.default_rng(0)
    codes = random.integers(1, 200, SHAPE, "u1")
    codes[random.random(SHAPE) < 0.03] = 255
    write(
        "stack.tif",
        codes,
        nodata=255,
        photometric="minisblack",
        edit={"scales": [0.01, 0.02, 0.005, 0.01]},
    )
    write("flat.tif", codes[0, ::-1].astype("u2") * 3, nodata=765, edit={"scales": [0.002]})


def run_chain(names, backend="cpu"):
    """The fused result, that of the stages computed one by one, and float64."""
    fused = staged = calc("x", x="stack.tif", backend=backend)
    exact = xr.DataArray(read("stack.tif"), dims=("band", "y", "x"))
    for name in names:
        has_bands = "band" in fused.dims
        if (name in NEED_BANDS and not has_bands) or (name == "bands again" and has_bands):
            continue
        step, in_float64 = STEPS[name]
        fused = step(fused, backend=backend)
        staged = step(staged.compute().drop_encoding(), backend="cpu")
        exact = in_float64(exact)
    return fused, staged, exact.transpose(*fused.dims)


@settings(max_examples=120)
@given(CHAINS)
def test_a_random_chain_has_its_stages_bits_and_numpys_values_and_verifies_from_its_file(names):
    fused, staged, exact = run_chain(names)
    assert_same_bits(fused.values, staged.values)
    assert_close(fused.values, exact.values, 3e-5)
    report = propagate.save(fused, "o.tif", overwrite=True, verify="full", chunks=4)
    assert (report.passed, report.verification.detail) == (True, "")
    assert_same_bits(read("o.tif").astype("f4"), fused.transpose(..., "y", "x").values)
    assert propagate.verify("o.tif").passed


@settings(max_examples=10)
@given(CHAINS)
def test_a_random_chain_has_those_bits_on_the_gpu_too(cupy, names):
    fused, staged, _ = run_chain(names, "cuda")
    assert_same_bits(fused.values, staged.values)


@pytest.mark.parametrize("selection", ["last band", "shuffled bands", "reversed bands"])
def test_some_layers_of_a_profile_on_the_gpu(cupy, selection):
    fused, staged, _ = run_chain(["profile", selection, "calc"], "cuda")
    assert_same_bits(fused.values, staged.values)


def three_models(**options):
    t = transmittance("kappa.tif", "path.tif", **options)
    return attenuate(calc("0.1 + t*t", t=t), 0.01, "path.tif", background=t)


def test_a_chunk_of_a_chain_is_one_launch_on_stored_codes(monkeypatch):
    packed_scene()
    launches, real = [], program.launch_on
    monkeypatch.setattr(program, "launch_on", lambda *a, **k: launches.append(a) or real(*a, **k))
    report = propagate.save(three_models(), "o.tif")
    assert len(launches) == 1
    assert "uint16" in report.inputs["background.kappa"]


def test_a_chunk_of_a_chain_is_one_launch_on_the_gpu(simulated):
    packed_scene()
    result = three_models(backend="cuda")
    propagate.save(result, "first.tif")  # which also probes the kernel
    simulated.launches.clear()
    assert propagate.save(result, "o.tif").backend == "cuda"
    assert [name for name, _ in simulated.launches] == ["propagate_words", "propagate_extremes"]


def halve_the_first_model(monkeypatch):
    real = FormulaStage.trace

    def faulty(self, *args):
        found = real(self, *args)
        return (
            found._replace(value=found.value * 0.5) if self.label.name == "transmittance" else found
        )

    monkeypatch.setattr(FormulaStage, "trace", faulty)


@pytest.mark.parametrize("verify", ["sample", "full"])
def test_a_fault_in_the_first_stage_fails_a_save(monkeypatch, verify):
    packed_scene()
    halve_the_first_model(monkeypatch)
    with pytest.raises(VerificationError, match=r"t = .*; kappa = "):
        propagate.save(
            calc("2*t", t=transmittance("kappa.tif", "path.tif")), "o.tif", verify=verify
        )


def test_a_fault_in_the_first_stage_shows_in_the_file_alone(monkeypatch):
    packed_scene()
    with monkeypatch.context() as patch:
        halve_the_first_model(patch)
        propagate.save(three_models(), "o.tif", verify="off")
    command("verify o.tif", 3)


def test_an_inconclusive_first_stage_is_not_hidden_by_the_second():
    first = calc("(a + 1e7) - 1e7", a="flat.tif")
    with pytest.warns(propagate.PropagateWarning):
        report = propagate.save(calc("2*u", u=first), "o.tif", verify="full")
    assert report.verification.status == "unverified"


def test_what_an_inner_model_counts_is_reported_under_its_name():
    depth = np.ones((3, 2, 2), "f4")
    depth[1:, 0, 0] = -1
    inner = column(transmittance(1, write("a.tif", depth)), 1)
    for backend in ("cpu", "reference"):
        report = propagate.verify(calc("t", t=inner, backend=backend))
        assert report.counts["t.kappa.negative_path"] == 1
        assert any(
            text.startswith("in t.kappa, path is negative at 1 pixels") for text in report.warnings
        )


def test_a_column_within_a_chain_keeps_its_chunks_bounded():
    deep = xr.DataArray(
        da.ones((1000, 5000, 5000), dtype="f4", chunks=500), dims=("band", "y", "x")
    )
    stage = calc("2*t", t=column(deep, 1)).data.tree()[0]
    assert 1000 * np.prod(chunks.chunk_shape(Plan.of([stage]))) <= 2**24


def test_a_result_in_float64_is_not_computed_again_in_float32():
    inner = calc(
        "cbrt_of", cbrt_of=propagate.fuse(lambda x: np.cbrt(x))("flat.tif", backend="reference")
    )
    report = propagate.verify(inner)
    assert "cbrt_of (computed from a model" in report.verification.detail
    assert_close(inner.values, np.cbrt(read("flat.tif")))


def test_a_very_long_chain_is_cut_and_says_so():
    result = propagate.open("flat.tif")
    for _ in range(70):
        result = calc("x + 1", x=result)
    assert "not covered" in propagate.verify(result).verification.detail
    assert_close(result.values, read("flat.tif") + 70, 1e-5)


def test_a_fused_function_calls_models_with_the_bits_of_the_chain():
    @propagate.fuse(units="dB")
    def loss(kappa, height, layers, zenith="35 deg"):
        canopy = transmittance(kappa, (2 * height, "m"), angle=zenith)
        air = column(layers, "[1, 2, 1, 3]", passes=1)
        return -10 * np.log10(calc("a*b", a=canopy, b=air))

    result = loss("0.3 dB/m", "flat.tif", "stack.tif")
    canopy = transmittance("0.3 dB/m", (calc("2*h", h="flat.tif"), "m"), angle="35 deg")
    both = calc("a*b", a=canopy, b=column("stack.tif", "[1, 2, 1, 3]", passes=1))
    assert_same_bits(result.values, calc("-10*log10(t)", t=both).values)
    assert propagate.save(result, "o.tif", verify="full").passed
    assert propagate.verify(propagate.gradient(result, "height")).passed


def test_a_model_within_a_fused_function_checks_its_units():
    with pytest.raises(propagate.PropagateError, match="transmittance, within the formula: path"):
        propagate.fuse(lambda h: transmittance("0.3 dB/m", 2 * h))("flat.tif")
    with pytest.raises(propagate.PropagateError, match="converts no units"):
        propagate.fuse(lambda h, k: transmittance(2 * k, h))("flat.tif,units=m", "0.3 dB/m")


def halved_in_place(t):
    t *= 0.5
    return t


@pytest.mark.parametrize("edit", [lambda t: t * 0.5, lambda t: t.fillna(0), halved_in_place])
def test_what_was_computed_from_a_result_in_memory_is_named_as_not_covered(edit):
    t = transmittance(0.1, propagate.open("flat.tif").compute())
    report = propagate.save(calc("2*t", t=edit(t)), "o.nc")
    assert report.passed
    assert "not covered: t" in report.verification.detail


def test_a_result_that_gdal_resamples_is_saved_with_what_is_not_covered():
    like = write("like.tif", np.ones((4, 4)), transform=Affine(7, 0, 5e5, 0, -7, 5e6))
    result = propagate.open(transmittance(0.1, "flat.tif"), like=like, resampling="cubic")
    detail = propagate.save(result, "o.tif").verification.detail
    assert "its resampling (cubic)" in detail
    assert "checked on their own" in detail
    assert propagate.verify("o.tif").verification.detail == detail
    propagate.save(transmittance(0.1, "flat.tif"), "step.tif")
    assert_close(read("o.tif"), propagate.open("step.tif", like=like, resampling="cubic").values)


def test_scalar_labels_in_any_order_are_no_change():
    labelled = propagate.open("flat.tif").assign_coords(satellite="S1A", orbit=3)
    propagate.save(transmittance(0.1, labelled), "o.tif")
    assert propagate.verify("o.tif").passed
