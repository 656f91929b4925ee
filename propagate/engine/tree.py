"""Walk and rewrite a tree of stages. A stage that several others use is visited once."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from propagate.engine.stage import Input, Stage
from propagate.errors import PropagateError
from propagate.numerics.arrays import is_lazy

MAX_DEPTH, MAX_SIZE = 32, 256
"""The limits of a chain that is one kernel. Compiling takes longer the more there is of it."""


def walk(roots: Iterable[Stage]) -> Iterator[tuple[str, Input]]:
    """The roots under the name "", and then all operands, nearest first, as in "signal.path"."""
    waiting: deque[tuple[str, Input]] = deque(("", root) for root in roots)
    opened: set[str] = set()
    while waiting:
        name, operand = waiting.popleft()
        yield name, operand
        if isinstance(operand, Stage) and operand.key not in opened:
            opened.add(operand.key)
            for own_name, inner in operand.operands.items():
                waiting.append((qualified(name, own_name), inner))


def qualified(outer: str, inner: str) -> str:
    """An operand's name within a chain, such as "signal.path".

    An input that users have no name for, such as a mosaic's sheet, is "" or begins with #.
    """
    return outer if inner.startswith("#") else ".".join(filter(None, (outer, inner)))


def stages_of(roots: Iterable[Stage], computed_only: bool = False) -> Iterator[tuple[str, Stage]]:
    """Every stage under its nearest name, or only those that the kernel computes."""
    waiting = deque(("", root) for root in roots)
    seen: set[int] = set()
    while waiting:
        name, stage = waiting.popleft()
        if id(stage) in seen:
            continue
        seen.add(id(stage))
        yield name, stage
        named = {} if computed_only else stage.operands
        for own_name, inner in (*named.items(), *stage.inputs.items()):
            if isinstance(inner, Stage):
                waiting.append((qualified(name, own_name), inner))


def rewritten(roots: Iterable[Stage], change: Callable[[Stage], Stage]) -> tuple[Stage, ...]:
    """New trees, in which each stage has gone through `change` after those under it."""
    done: dict[int, Stage] = {}

    def visit(stage: Stage) -> Stage:
        if id(stage) not in done:
            done[id(stage)] = change(stage.map_inputs(visit))
        return done[id(stage)]

    return tuple(visit(root) for root in roots)


def require_at_hand(stage: Stage, action: str) -> None:
    """Refuse to put an unfused stage over an array that was persisted on a cluster.

    Each task would compute its own window of that array, and a task has no futures.
    """
    distributed = sys.modules.get("distributed")
    arrays = [one.array for _, one in stages_of([stage]) if is_lazy(one.array)]
    if distributed and distributed.futures_of(arrays):
        raise PropagateError(
            f"cannot {action} an array that was persisted on a cluster. Do that before you persist "
            "it, or compute it first."
        )


def is_too_large(stage: Stage) -> bool:
    return stage.depth >= MAX_DEPTH or stage.size >= MAX_SIZE
