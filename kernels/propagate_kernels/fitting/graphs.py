"""Make a fit's graphs short. No bit depends on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from propagate_kernels.elementary import FUNCTIONS
from propagate_kernels.graph import BOOL, F64, Expr, constant

_ONE = constant(1, F64).payload
_DEAR = {*FUNCTIONS, "div", "sqrt"}


def _in_order(outputs: Sequence[Expr]) -> Iterator[Expr]:
    """Each node once, after its arguments."""
    seen, pending = set[Expr](), list(outputs)
    while pending:
        node = pending.pop()
        if waiting := [arg for arg in node.args if arg not in seen]:
            pending += [node, *waiting]
        elif node not in seen:
            seen.add(node)
            yield node


def _rebuilt(outputs: Sequence[Expr], change: Callable[[Expr, Expr], Expr]) -> list[Expr]:
    """`change` gets each node, and its copy with the new arguments."""
    done: dict[Expr, Expr] = {}
    for node in _in_order(outputs):
        args = tuple(done[arg] for arg in node.args)
        done[node] = change(node, Expr(node.op, node.dtype, args) if args else node)
    return [done[node] for node in outputs]


def merged(outputs: Sequence[Expr]) -> list[Expr]:
    """With plain numbers compiled in, so that a model and its derivatives share their steps."""
    alike: dict[object, Expr] = {}

    def change(_: Expr, node: Expr) -> Expr:
        if isinstance(node.payload, np.ndarray):
            node = constant(node.payload.item(), node.dtype)
        for one, other in (node.args, node.args[::-1]) if node.op == "mul" else ():
            if one.op == "constant" and one.payload == _ONE:
                return other
        return alike.setdefault((node.op, node.dtype, node.args, node.payload), node)

    return _rebuilt(outputs, change)


def has_roots(output: Expr) -> bool:
    return any(node.op in ("sqrt", "power") for node in _in_order([output]))


def invariants(outputs: Sequence[Expr], moving: Sequence[Expr]) -> list[Expr]:
    """The last steps that depend on none of the `moving` ones, and are dear enough to keep."""
    moves, is_dear, kept = {node.payload for node in moving}, set[Expr](), dict[Expr, None]()
    moved = set[Expr]()
    for node in _in_order(outputs):
        if (node.op == "argument" and node.payload in moves) or not moved.isdisjoint(node.args):
            moved.add(node)
            kept |= {arg: None for arg in node.args if arg in is_dear and arg.dtype != BOOL}
        elif node.op in _DEAR or not is_dear.isdisjoint(node.args):
            is_dear.add(node)
    return list(kept)


def with_given(outputs: Sequence[Expr], given: Mapping[Expr, Expr]) -> list[Expr]:
    return _rebuilt(outputs, lambda old, new: given.get(old, new))
