"""Stored integers as they are, for operations on their bits. All are held in 64 bits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from propagate_kernels.graph import F32, I64, U64, Array, Node, argument, constant
from propagate_kernels.quantization import Load
from propagate_kernels.tracing import Traced, comparison


@dataclass(frozen=True)
class TracedInteger:
    node: Node

    @classmethod
    def of(cls, codes: Array, load: Load = argument) -> TracedInteger:
        if codes.dtype.kind == "b":
            codes = codes.view("u1")
        return cls(load(codes).to(I64 if codes.dtype.kind == "i" else U64))

    @property
    def is_signed(self) -> bool:
        return self.node.dtype == I64

    def constant(self, number: int) -> TracedInteger:
        return TracedInteger(argument(np.asarray(number, I64 if number < 0 else U64)))

    def with_sign(self, is_signed: bool) -> TracedInteger:
        return TracedInteger(self.node.to(I64 if is_signed else U64))

    def bitwise(self, name: str, other: TracedInteger) -> TracedInteger:
        x, y = self.node, other.node
        if name in ("bitwise_and", "bitwise_or"):
            return TracedInteger(x & y if name == "bitwise_and" else x | y)
        # A processor shifts by the low bits of the distance alone.
        is_too_far = y.to(U64) > 63
        distance = y.replace(is_too_far, 63)
        shifted = x << distance if name == "left_shift" else x >> distance
        if name == "right_shift" and self.is_signed:
            return TracedInteger(shifted)
        return TracedInteger(shifted.replace(is_too_far, constant(0, x.dtype)))

    def compare(self, name: str, other: TracedInteger) -> Traced:
        return Traced(comparison(name, self.node, other.node))

    def as_value(self) -> Traced:
        return Traced(self.node.to(F32))
