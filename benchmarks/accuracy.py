"""The error of the kernels' elementary functions against float64, over every float32.

python -m benchmarks.accuracy [FUNCTION ...] [--stride N]
"""

import argparse
import sys
from typing import Any

import numpy as np

from propagate.numerics.functions import FUNCTIONS, LARGEST_ANGLE
from propagate_kernels.calls import Call, Graph
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import F32, Expr, argument

ULP_BOUNDS = {name: row.ulps for name, row in FUNCTIONS.items() if row.ulps}

_BATCH = 2**15
_EXPONENT_BITS = np.uint64(0x7FF << 52)
_OVERFLOW = 2.0**128


def ulp_error(result: Any, exact: Any) -> Any:
    """In units of float32's spacing at the exact value. Infinite where only one side is NaN."""
    with np.errstate(invalid="ignore"):
        got, wanted = (np.clip(x, -_OVERFLOW, _OVERFLOW, dtype=float) for x in (result, exact))
        power_of_two = (wanted.view("u8") & _EXPONENT_BITS).view("f8")
        error = abs(got - wanted) * 2.0**23 / np.clip(power_of_two, 2.0**-126, 2.0**127)
    mine, theirs = np.isnan(got), np.isnan(wanted)
    error[mine | theirs] = np.inf
    error[mine & theirs] = 0
    return error


def _error(name: str, *operands: Any) -> float:
    node = Expr(name, F32, tuple(map(argument, operands)))
    (result,) = evaluate(Call.of(Graph([node])), operands[0].shape, "cpu").arrays
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*(operand.astype(float) for operand in operands))
        if name in ("sin", "cos", "tan"):
            exact[abs(operands[0]) > LARGEST_ANGLE["float32"]] = np.nan
    return float(ulp_error(result, exact).max())


def worst_error(name: str, stride: int = 1) -> float:
    step = _BATCH * stride
    batches = (np.arange(k, min(k + step, 2**32), stride, "u4") for k in range(0, 2**32, step))
    return max(_error(name, bits.view("f4")) for bits in batches)


def power_error(pairs: int) -> float:
    """Two operands are too many to try them all. These give results from all of float32's range."""
    random, worst = np.random.default_rng(0), 0.0
    for _ in range(max(1, pairs // _BATCH)):
        base = np.exp2(
            random.uniform(-1, 1, _BATCH) * random.choice([0.01, 2, 126], _BATCH)
        ).astype("f4")
        with np.errstate(divide="ignore"):
            exponent = random.uniform(-151, 129, _BATCH) / np.log2(base)
        worst = max(worst, _error("power", base, exponent.astype("f4")))
    return worst


def arctan2_error(pairs: int) -> float:
    """Points in every direction, also very near the axes and the diagonals."""
    random, worst = np.random.default_rng(0), 0.0
    for _ in range(max(1, pairs // _BATCH)):
        exponents = random.uniform(-1, 1, (2, _BATCH)) * random.choice([0.01, 2, 126], _BATCH)
        y, x = (np.exp2(exponents) * random.choice([-1, 1], (2, _BATCH))).astype("f4")
        worst = max(worst, _error("arctan2", y, x))
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(ULP_BOUNDS))
    parser.add_argument("--stride", type=int, default=1, help="try every Nth float")
    options = parser.parse_args()
    within = True
    for name in options.functions:
        stride = options.stride
        of_pairs = {"power": power_error, "arctan2": arctan2_error}.get(name)
        error = of_pairs(2**28 // stride) if of_pairs else worst_error(name, stride)
        within &= error <= ULP_BOUNDS[name]
        print(f"{name:<7} {error:.3f} ULP (bound {ULP_BOUNDS[name]:g})", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
