"""Inputs and graphs that the CPU and CUDA tests share."""

import numpy as np

from propagate.numerics.encoding import Encoding
from propagate_kernels.calls import Call, Fixed, Graph
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import F32, Expr, argument
from propagate_kernels.quantization import Coded

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "g"]
EDGES = np.array(
    [
        0.0,
        1e-45,
        3e-39,
        1.2e-38,
        1e-20,
        0.1,
        1.0,
        1.7,
        9.4,
        87.0,
        100.0,
        1e20,
        3e38,
        np.inf,
        np.nan,
    ],
    "f4",
)
EDGES = np.concatenate([EDGES, -EDGES])


def run(node, shape, backend="cpu"):
    return evaluated([node], shape, backend).arrays[0]


def evaluated(outputs, shape, backend="cpu", counters=()):
    return evaluate(Call.of(Graph(outputs, dict(enumerate(counters)))), shape, backend)


def with_arguments(inputs):
    """Nested tuples with each array as an argument that holds it."""
    if isinstance(inputs, Fixed):
        return with_arguments(inputs.inputs)
    if isinstance(inputs, tuple):
        return tuple.__new__(type(inputs), map(with_arguments, inputs))
    return argument(inputs) if hasattr(inputs, "dtype") else inputs


def decoded(codes, encoding, dtype=F32, mask=None):
    with np.errstate(over="ignore"):
        return with_arguments(Coded.of(codes, mask, encoding, dtype)).traced()


def exp(node):
    return Expr("exp", F32, (node,))


def sample(dtype, shape, seed=0):
    """Codes from the whole of a type's range, among ordinary ones."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    codes = random.uniform(0, 120, shape).astype(dtype)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            special = EDGES.astype(dtype)
    elif dtype.kind == "b":
        special = np.array([False])
    else:
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 7], dtype)
    return np.where(random.random(shape) < 0.2, random.choice(special, shape), codes)


def attenuation(x, y, backend="cpu", scale=0.01, offset=0.0):
    """exp(-2·x·y) of two packed inputs, in which the code 7 is nodata."""
    first = decoded(x, Encoding(scale, offset, ((7, 7),)))
    second = decoded(y, Encoding(0.2, masked=((7, 7),)))
    return run(exp(first * -2.0 * second), np.broadcast_shapes(x.shape, y.shape), backend)


def triples():
    """Every combination of the edge values, and ordinary ones whose roundings matter."""
    grid = [axis.ravel() for axis in np.meshgrid(EDGES, EDGES, EDGES)]
    ordinary = np.random.default_rng(1).uniform(-4, 4, (3, 20_000)).astype("f4")
    return [np.concatenate(pair) for pair in zip(grid, ordinary, strict=True)]


def composed(x, y, c, backend="cpu"):
    """Fill c, multiply by x, multiply by y, exp: four kernels, with memory in between."""
    filled = run(argument(c), x.shape, backend)
    scaled = run(argument(filled) * argument(x), x.shape, backend)
    product = run(argument(scaled) * argument(y), x.shape, backend)
    return run(exp(argument(product)), x.shape, backend)
