"""Results that gather many values: a statistic along time, a sum over a cell, a cloud's raster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from propagate.engine.positions import Indices, held_at_indices
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Loader, Operands, Part, Placed, Stage
from propagate.executors.progress import progress_within_an_item
from propagate.executors.threads import in_order
from propagate.numerics.arrays import Array
from propagate.numerics.functions import Value
from propagate.raster.indexing import Region, Window
from propagate_kernels.device import Device

Piece = TypeVar("Piece")
Side = TypeVar("Side")


class Fold(ABC, Generic[Piece, Side]):
    """A running result. It starts when it is made, and memory holds only a few pieces at a time."""

    @abstractmethod
    def add(self, piece: Piece, side: Side) -> Any:
        """Compute a piece's share from the values that `side` gives. Any thread may call this."""

    @abstractmethod
    def merge(self, piece: Piece, share: Any) -> None:
        """Take in a share. They come in the pieces' order, so threads change no bit."""

    @abstractmethod
    def finish(self) -> Any: ...

    def run(self, pieces: Sequence[Piece], side: Side, threads: int) -> Any:
        shares = in_order(partial(self.add, side=side), pieces, min(threads, len(pieces)))
        with progress_within_an_item() as show:
            for done, (piece, share) in enumerate(zip(pieces, shares, strict=True), 1):
                self.merge(piece, share)
                show(done / len(pieces))
        return self.finish()


class Portion(NamedTuple):
    """One piece of a folded stage's work."""

    parts: Sequence[Part]
    """Of its inputs. Their codes are read once, for the kernel's fold and the reference's."""
    window: Window
    """Where it lies, among all that is wanted."""
    detail: Any = None
    """Anything more that the stage passes to the kernel's fold."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Folded(Stage):
    """A stage whose inputs are too large to hold, or to read twice.

    So both sides fold them before a kernel runs, and take the results as they take stored values.
    """

    @abstractmethod
    def portions(self, picks: Region, values: int) -> Sequence[Portion]:
        """Split the work for these entries into ordered portions of about `values` values."""

    @abstractmethod
    def start(self, picks: Region, device: Device) -> Fold[Portion, Loader]:
        """The kernel's fold, which gives floats for every combination of the picks."""

    @abstractmethod
    def start_exact(self, picks: Region, places: Sequence[Array]) -> Fold[Portion, Reference]:
        """The reference's fold, for these places among the picks. It gives None if it lacks any."""

    @abstractmethod
    def unfolded_in_float64(self, reference: Reference, indices: Indices) -> Evaluated:
        """Its pixels in float64 with no fold: for bounds, and for pixels that the fold missed."""

    @property
    def reading(self) -> str:
        """Stages with an equal `reading` are folded together, so that inputs are read once."""
        return self.key

    def widened(self, picks: Region) -> Region:
        """All the entries that folding these gives. Stages that need any of them share a fold."""
        return picks

    def of_folded(self, value: Value) -> Evaluated:
        """Its pixels and cases, from what a fold gave."""
        return Evaluated(value)

    def load(self, loader: Loader, placed: Placed, form: Form) -> Any:
        return loader.stored_or_folded(placed, form)

    def trace(self, loaded: Any, operands: Operands, form: Form) -> Evaluated:
        return self.of_folded(loaded.evaluated().value)

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        if reference.gives_bounds:
            return self.unfolded_in_float64(reference, indices)
        folded = held_at_indices(reference.held, self.key, indices)
        return (
            self.unfolded_in_float64(reference, indices)
            if folded is None
            else self.of_folded(folded.codes)
        )
