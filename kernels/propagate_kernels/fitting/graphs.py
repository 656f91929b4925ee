"""Shorten a fit's graphs, without changing a bit of their results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.graph import BOOL, F64, Expr, constant, in_order, rebuilt

_ONE = constant(1, F64).payload
_COSTLY = {*FUNCTIONS, "div", "sqrt"}


def merged(outputs: Sequence[Expr]) -> list[Expr]:
    """Compile plain numbers in and merge equal steps, which a model and its derivatives share."""
    alike: dict[object, Expr] = {}

    def change(_: Expr, node: Expr) -> Expr:
        if isinstance(node.payload, np.ndarray):
            node = constant(node.payload.item(), node.dtype)
        for factor, rest in (node.args, node.args[::-1]) if node.op == "mul" else ():
            if factor.op == "constant" and factor.payload == _ONE:
                return rest
        return alike.setdefault((node.op, node.dtype, node.args, node.payload), node)

    return rebuilt(outputs, change)


def has_roots(output: Expr) -> bool:
    return any(node.op in ("sqrt", "power") for node in in_order([output]))


def invariants(outputs: Sequence[Expr], moving: Sequence[Expr]) -> list[Expr]:
    """The last steps that depend on none of the `moving` ones, and are costly enough to keep."""
    moves, costly, kept = {node.payload for node in moving}, set[Expr](), dict[Expr, None]()
    moved = set[Expr]()
    for node in in_order(outputs):
        if (node.op == "argument" and node.payload in moves) or not moved.isdisjoint(node.args):
            moved.add(node)
            kept |= {arg: None for arg in node.args if arg in costly and arg.dtype != BOOL}
        elif node.op in _COSTLY or not costly.isdisjoint(node.args):
            costly.add(node)
    return list(kept)
