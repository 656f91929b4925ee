"""The error of the kernels' float64 elementary functions against mpmath.

python -m benchmarks.accuracy_64 [FUNCTION ...] [--count N]
"""

import argparse
import math
import sys
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np

from propagate.numerics.functions import FUNCTIONS
from propagate_kernels.calls import Call, Graph
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import F64, Expr, argument

ULP_BOUNDS = {name: row.ulps_64 for name, row in FUNCTIONS.items() if row.ulps}
_IN_MPMATH = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2"}


def arguments(name: str, count: int) -> list[Any]:
    """`count` of each kind: spread evenly, of every size, and where the method is weakest."""
    random = np.random.default_rng(0)

    def even(low: float, high: float) -> Any:
        return random.uniform(low, high, count)

    def of_any_size(low: int, high: int) -> Any:
        return np.exp2(even(low, high))

    def signed(sizes: Any) -> Any:
        return sizes * random.choice([-1, 1], len(sizes))

    def near(points: Any) -> Any:
        return random.choice(points, count) * (1 + signed(of_any_size(-56, -6)))

    def joined(*kinds: Any) -> Any:
        return np.concatenate(kinds)

    def of_exp() -> list[Any]:
        edges = np.arange(-2149, 2047) * math.log(2) / 2
        kinds = even(-745, 709.78), even(-3, 3), signed(of_any_size(-1074, 3)), near(edges)
        return [np.minimum(joined(*kinds), 709.78)]

    def of_log() -> list[Any]:
        return [joined(of_any_size(-1074, 1024), even(0.5, 3), near([1, 2**0.5, 0.5**0.5, 10]))]

    def of_power() -> list[Any]:
        (base,) = of_log()
        exponent = random.uniform(-744, 709, len(base)) / np.log(np.where(base == 1, 2, base))
        return [joined(base, even(0, 100)), joined(exponent, even(-5, 5))]

    def of_wave() -> list[Any]:
        quarters = [float(mpmath.pi * int(k) / 4) for k in of_any_size(0, 40)]
        return [signed(joined(even(0, 7), of_any_size(-1074, 39), quarters, near(quarters) / 2))]

    def of_ratio() -> list[Any]:
        hard = np.minimum(near([1, 0.5**0.5, 0.2**0.5, 0.8**0.5]), 1)
        return [signed(joined(even(0, 1), of_any_size(-1074, 0), hard))]

    def of_slope() -> list[Any]:
        return [signed(joined(even(0, 4), of_any_size(-500, 500), near([0.5, 1, 2])))]

    def of_point() -> list[Any]:
        (slope,) = of_slope()
        x = signed(np.exp2(random.uniform(-500, 500, len(slope))))
        return [slope * x, x]

    makers: dict[str, Callable[[], list[Any]]] = {
        **dict.fromkeys(("exp", "expm1"), of_exp),
        **dict.fromkeys(("log", "log10"), of_log),
        **dict.fromkeys(("sin", "cos", "tan"), of_wave),
        **dict.fromkeys(("arcsin", "arccos"), of_ratio),
        **{"power": of_power, "arctan": of_slope, "arctan2": of_point},
    }
    with mpmath.workprec(120):
        return makers[name]()


def computed(name: str, *operands: Any, backend: str = "cpu") -> Any:
    node = Expr(name, F64, tuple(map(argument, operands)))
    return evaluate(Call.of(Graph([node])), operands[0].shape, backend).arrays[0]


def worst_error(name: str, count: int) -> float:
    """In units of float64's spacing at the exact value."""
    operands, function = arguments(name, count), getattr(mpmath, _IN_MPMATH.get(name, name))
    errors = []
    with mpmath.workprec(120):
        for got, *given in zip(computed(name, *operands), *operands, strict=True):
            exact = function(*map(mpmath.mpf, given))
            errors.append(float(abs(mpmath.mpf(got) - exact) / math.ulp(float(exact))))
    return float(np.max(errors))  # which is NaN if any is


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(ULP_BOUNDS))
    parser.add_argument("--count", type=int, default=50_000, help="arguments of each kind")
    options = parser.parse_args()
    within = True
    for name in options.functions:
        error = worst_error(name, options.count)
        within &= error <= ULP_BOUNDS[name]
        print(f"{name:<7} {error:.3f} ULP (bound {ULP_BOUNDS[name]:g})", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
