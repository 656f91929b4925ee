import tracemalloc

import numpy as np
import pytest

import propagate
from propagate_kernels.graph import F32, F64, argument
from tests.kernels.graphs import EDGES, attenuation, composed, evaluated, exp, run, triples
from tests.support import assert_same_bits


def test_fused_has_the_bits_of_the_composed_kernels():
    x, y, c = triples()
    assert_same_bits(propagate.scaled_prod_exp(x, y, c), composed(x, y, c))


@pytest.mark.parametrize("c", [*EDGES.tolist(), -2, 0.3])
def test_a_scalar_coefficient_is_rounded_like_a_filled_array(c):
    x, y, _ = triples()
    assert_same_bits(propagate.scaled_prod_exp(x, y, c), composed(x, y, np.float32(c)))


@pytest.mark.parametrize(
    "exponent",
    [lambda x, y, c: c * (x * y), lambda x, y, c: (c.to(F64) * x.to(F64) * y.to(F64)).to(F32)],
    ids=["reassociated", "dropped rounding"],
)
def test_the_comparison_notices_another_order_of_roundings(exponent):
    x, y, c = triples()
    other = run(exp(exponent(*map(argument, (x, y, c)))), x.shape)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(other, composed(x, y, c))


def test_a_product_and_a_sum_are_not_contracted():
    x, y, z = np.random.default_rng(0).normal(size=(3, 1000)).astype("f4")
    assert_same_bits(run(argument(x) * argument(y) + argument(z), x.shape), x * y + z)


def test_one_kernel_gives_several_outputs_and_counts():
    x = np.arange(-50, 51, dtype="f4")
    node = argument(x)
    (doubled, halved), counts = evaluated(
        [node * 2.0, node / 2.0], x.shape, "cpu", counters=[node < 0.0, node > 40.0]
    )
    assert_same_bits(doubled, x * 2)
    assert_same_bits(halved, x / 2)
    assert counts == {0: 50, 1: 10}


def test_the_output_is_the_only_array_that_is_made():
    x, y = np.ones((1000, 1000), ">u2")[:, ::-1], np.ones((1000, 1000), "u1").T
    attenuation(x, y)
    tracemalloc.start()
    try:
        result = attenuation(x, y)
        large = [trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > 10**5]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert large == [result.nbytes]
    assert peak < result.nbytes + y.nbytes
