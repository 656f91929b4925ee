import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.accuracy import ulp_error
from propagate.numerics.encoding import Encoding
from propagate_kernels.device import KernelError
from propagate_kernels.graph import argument
from propagate_kernels.quantization import quantize
from tests.kernels import graphs
from tests.kernels.graphs import DTYPES, run, sample
from tests.support import assert_same_bits


def decoded(codes, mask=None, **quantization):
    return run(graphs.decoded(codes, Encoding(**quantization), mask=mask), codes.shape)


def every_code(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", ">u2", ">i2", "f2", ">f2"])
@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-4, 0), (1e-4, -0.1), (-0.00341802, 149), (1e-40, 0)]
)
def test_every_small_code_decodes_with_one_rounding(dtype, scale, offset):
    codes = every_code(dtype)
    with np.errstate(invalid="ignore"):
        exact = np.where(
            (codes >= 100) & (codes <= 102), np.nan, codes.astype(float) * scale + offset
        )
    result = decoded(codes, scale=scale, offset=offset, masked=((100, 102),))
    assert ulp_error(result, exact).max() <= 0.5001


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_real_type_is_read(dtype):
    codes = sample(dtype, (5, 67))
    with np.errstate(over="ignore"):
        assert_same_bits(decoded(codes), codes.astype("f4"))


@pytest.mark.parametrize(
    ("dtype", "code"), [("i8", 2**63 - 1), ("u8", 2**64 - 1), ("i4", 2**24 + 1), ("f8", 0.1)]
)
def test_nodata_is_told_from_a_neighbour_that_float32_confuses_with_it(dtype, code):
    neighbour = np.nextafter(code, 0) if dtype == "f8" else code - 1
    result = decoded(np.array([code, neighbour], dtype), masked=((code, code),))
    assert np.isnan(result).tolist() == [True, False]


def test_scale_offset_and_nodata_may_differ_by_band():
    codes = np.broadcast_to(np.array([1, 2, 3], "i2"), (2, 1, 3))
    scale, offset, nodata = np.reshape([[2, 10], [0, -5], [1, 3]], (3, 2, 1, 1))
    result = decoded(codes, scale=scale, offset=offset, masked=((nodata, nodata),))
    np.testing.assert_array_equal(result[:, 0], [[np.nan, 4, 6], [5, 15, np.nan]])


def test_a_recoded_code_wins_over_masks_and_the_clip():
    codes, mask = np.array([0, 9, 253, 255, 5], "u1"), np.array([0, 0, 1, 0, 1], bool)
    result = decoded(codes, mask, masked=((250, 255),), clip=(1, 8), recode=((253, -1),))
    np.testing.assert_array_equal(result, [1, 8, -1, np.nan, np.nan])


def test_complex_codes_are_refused():
    with pytest.raises(KernelError, match="complex"):
        decoded(np.ones(3, complex))


@given(st.lists(st.floats(width=32), min_size=1, max_size=40))
def test_packing_rounds_to_nearest_and_saturates(values):
    values = np.array(values, "f4")
    code, saturated = quantize(argument(values), "i2", 0.5, 3.0, (-32767, 32767), -32768)
    (codes,), counts = graphs.evaluated([code], values.shape, counters=[saturated])
    count = counts[0]
    with np.errstate(invalid="ignore"):
        exact = (values.astype(float) - 3) / 0.5
    np.testing.assert_array_equal(
        codes, np.nan_to_num(np.clip(np.rint(exact), -32767, 32767), nan=-32768)
    )
    assert count == (abs(exact) > 32767.5).sum()
