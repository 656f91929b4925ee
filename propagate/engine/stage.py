"""A job is a tree of stages. This is what every stage answers, and what it may ask in return.

A stage has a frame and units, gives its window to the kernel, gives it again in float64 by other
code, and has an entry in the recipe. The engine, verification and batches know nothing else of it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

from propagate.engine.constant import Constant
from propagate.engine.positions import Placement, Spots
from propagate.formats.field import Field, Origin
from propagate.formats.identity import Identity
from propagate.formats.polygons import Polygons
from propagate.meaning import Label
from propagate.node import Json, Node
from propagate.numerics.arrays import Array, DType
from propagate.numerics.bits import ExactInteger
from propagate.numerics.encoding import Block
from propagate.numerics.functions import Condition, Value, logical_or
from propagate.raster.frame import Frame
from propagate.raster.indexing import Picks, Shape, Window

T = TypeVar("T")
Item = TypeVar("Item")

Form = Literal["float32", "float64", "integer"]
"""How a formula takes an operand. Only stored integers with no scale come as "integer"."""
CaseKey = tuple[str, str]
"""The key of a stage, and the name of a case that it counts."""


class Evaluated(NamedTuple):
    """A stage's pixels, as either side gives them."""

    value: Value
    cases: Mapping[CaseKey, Condition] = {}
    """Where, among these pixels, each case of this stage and of those under it holds."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stage(ABC):
    """One node of a job's tree.

    Dimensions are matched by position within the tree, so any stage can be given new labels.
    """

    frame: Frame
    label: Label
    key: str
    """Stages with one key have the same values, and are computed once."""
    is_bare: bool = False
    """Whether the user gave its dimensions no names, so that it broadcasts from the right."""
    is_list: bool = False
    """Whether it was a Python list, which runs along the bands of a raster."""
    chunks: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The Dask chunks that the user chose, by axis."""
    natural_frame: Frame | None = None
    """The frame that its inputs would give it, if the user has since changed its coordinates."""
    warnings: tuple[str, ...] = ()

    @property
    def inputs(self) -> Mapping[str, Stage]:
        """The stages whose pixels it needs."""
        return {}

    @property
    def operands(self) -> Mapping[str, Stage | Constant]:
        """What it was made from, as the user knows them. One under the name "" is not shown."""
        return self.inputs

    @abstractmethod
    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        """Which entries of each input the kernel needs, and along which of its axes.

        An input that is left out is not fused: the stage asks for parts of it, by `block_of`.
        """

    def likely_needs(self, picks: tuple[Picks, ...]) -> list[Part]:
        """The parts of unfused inputs to read ahead for a chunk. The rest is read on demand."""
        return []

    def anticipate(self, kernel: KernelSide, placed: Placed) -> None:  # noqa: B027
        """Prepare for the reference being asked for a window that no kernel has computed."""

    @abstractmethod
    def for_kernel(self, kernel: KernelSide, placed: Placed, form: Form) -> Evaluated:
        """Its pixels in the kernel's window, as a part of the kernel's graph."""

    @abstractmethod
    def in_float64(self, reference: ReferenceSide, spots: Spots, form: Form) -> Evaluated:
        """Its pixels at the spots, for the reference.

        This must not go through `place_inputs`, or both sides would share its faults.
        """

    @abstractmethod
    def node(self, recipe: RecipeWriter) -> Node:
        """What a recipe needs to make it again."""

    @abstractmethod
    def describe(self) -> str:
        """What a report says of it, in one line."""

    @abstractmethod
    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        """A copy in which each stage directly under it has gone through `change`."""

    def for_tasks(self) -> Self:
        """A copy without its coordinates, which would travel with every task."""
        return replace(self, frame=Frame(self.frame.sizes), natural_frame=None, chunks={})

    @property
    def backend(self) -> str | None:
        """The back end that its model was asked for. None if no model has a part in its values."""
        return next((one.backend for one in self.inputs.values()), None)

    @property
    def is_computed(self) -> bool:
        """Whether a kernel has a part in its values, so that there is something to verify."""
        return self.backend is not None or any(one.is_computed for one in self.inputs.values())

    @property
    @abstractmethod
    def tile_shape(self) -> Shape:
        """Along each dimension, how many entries cost as much to read as one of them."""

    @property
    def values_per_pixel(self) -> int:
        """Roughly how many values are in memory for each pixel that is being computed."""
        return max((one.values_per_pixel for one in self.inputs.values()), default=1)

    @property
    def array(self) -> Array | None:
        """The user's own array, if that is what it stands for."""
        return None

    @property
    def integer_dtype(self) -> DType | None:
        """The type of its values if they are stored integers with no scale, and else None."""
        return None

    @property
    def case_warnings(self) -> Mapping[str, str]:
        """For each case that it counts itself, a text with {} for the number of pixels.

        A mask's is empty: what it removes is counted, and is no cause for a warning.
        """
        return {}

    @property
    def reads_by_itself(self) -> bool:
        """Whether it has files that are no stages, and from which it makes each window."""
        return False

    @property
    def own_inputs(self) -> Mapping[str, str]:
        """What a report says of the files that it reads by itself."""
        return {}

    @property
    def input_counts(self) -> Mapping[str, int]:
        """What it counted in the files that it reads by itself, when they were opened."""
        return {}

    @property
    def case_owner(self) -> str:
        """The first half of its cases' keys."""
        return self.key

    @property
    def not_covered(self) -> str | None:
        """What lies behind it that verification does not reach."""
        return None

    def identities(self) -> list[Identity]:
        """The identities of its own files, without those of the stages under it."""
        return []

    @cached_property
    def depth(self) -> int:
        """The stages on the longest branch of its tree."""
        return 1 + max((one.depth for one in self.inputs.values()), default=0)

    @cached_property
    def size(self) -> int:
        """The stages in its tree, with one that is reached in several ways counted for each."""
        return 1 + sum({one.key: one.size for one in self.inputs.values()}.values())


Input = Stage | Constant


def merged_cases(*all_cases: Mapping[CaseKey, Condition]) -> dict[CaseKey, Any]:
    """All these cases. One that comes more than once holds wherever any of them does."""
    merged: dict[CaseKey, Any] = {}
    for cases in all_cases:
        for key, case in cases.items():
            merged[key] = logical_or(merged[key], case) if key in merged else case
    return merged


def tile_shape_of(
    inputs: Mapping[str, Stage], axes: Mapping[str, tuple[int | None, ...]], ndim: int
) -> Shape:
    """The largest tiles of any input. `axes` has, for each, where its dimensions lie."""
    lengths = [1] * ndim
    for name, stage in inputs.items():
        for axis, length in zip(axes[name], stage.tile_shape, strict=True):
            if axis is not None:
                lengths[axis] = max(lengths[axis], length)
    return tuple(lengths)


# The kernel's side


class Part(NamedTuple):
    """Some entries of a stage, with an axis for each of its dimensions."""

    stage: Stage
    placement: Placement


@dataclass(frozen=True, eq=False, repr=False)
class Placed:
    """A stage where a plan uses it."""

    name: str
    """Unique in its plan."""
    stage: Stage
    placement: Placement
    inputs: Mapping[str, Placed]


class KernelSide(Protocol):
    """What a stage may ask for while a kernel is traced. `engine/kernel.py` answers."""

    @property
    def window(self) -> Window:
        """The window of the plan's result that the kernel is for."""

    @property
    def has_pixels(self) -> bool:
        """False while a formula is only being tried."""

    def evaluate(self, placed: Placed, form: Form) -> Evaluated:
        """A fused input's `for_kernel`, which is traced once however often it is asked for."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, made once for all the stages that ask with this key."""

    def block_of(self, part: Part, form: Form, case: CaseKey | None) -> tuple[Block, set[CaseKey]]:
        """A part's stored codes, or else its values from a kernel of its own, on the host.

        With a `case`, the values are 1 where that holds. Also gives the cases that hold anywhere.
        """

    def values_of(
        self, part: Part, form: Form, tallies: bool = False
    ) -> tuple[Array, set[CaseKey]]:
        """As `block_of`, but always decoded. With `tallies`, its cases go to the report."""

    def holding(self, part: Part) -> tuple[KernelSide, ReferenceSide]:
        """Both sides, with the codes under this part read once for the two."""

    def checked_places(self, placement: Placement) -> list[Array] | None:
        """Along each dimension, the places in this window that the reference will be asked for."""

    def remember(self, key: str, positions: Sequence[Array], values: Array) -> None:
        """Keep what the reference has found for a stage, to be `recalled` when it is asked."""

    def decode(self, placed: Placed, form: Form) -> Value:
        """The values of the codes that were read for a stored stage."""

    def decode_block(self, block: Block, form: Form) -> Value:
        """The values of a block that lies on the kernel's axes."""

    def as_value(self, numbers: Array, form: Form) -> Value:
        """Numbers that lie on the kernel's axes and need no decoding, as an operand."""

    def as_condition(self, flags: Array) -> Condition:
        """Booleans that lie on the kernel's axes, as an operand."""

    def in_parallel(self, function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        """As `map`, on the threads that the chunks leave idle."""

    def round_result(self, value: Value) -> Value:
        """The value rounded to float32, as if it had been saved."""

    def take(self, values: Sequence[Any], axis: int, layers: int | Picks) -> list[Any]:
        """Some layers of each value or condition. A single number also drops the axis."""


# The reference's side


class ReferenceSide(Protocol):
    """What a stage may ask for in float64. `engine/reference.py` answers."""

    @property
    def counts_cases(self) -> bool:
        """True where the reference is the back end. A comparison needs no cases."""

    @property
    def gives_bounds(self) -> bool:
        """Whether values are intervals: all that a correct kernel could give."""

    def afresh(self) -> ReferenceSide:
        """One that keeps none of this one's results, for a stage that asks for many in turn."""

    def evaluate(self, stage: Stage, spots: Spots, form: Form) -> Evaluated:
        """An input's `in_float64`, which is computed once however often it is asked for."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, made once for all the stages that ask with this key."""

    def decode(self, key: str, field: Field, spots: Spots, form: Form) -> Value:
        """The values of a stored stage's codes at the spots."""

    def round_result(self, value: Value) -> Value:
        """Where the kernel rounds to float32, bounds do too. Plain values stay in float64."""

    def numbers(self, exact: Array, form: Form) -> Value:
        """Exact numbers as an operand. As bounds, they allow for being held in this form."""

    def integers(self, codes: Array) -> ExactInteger:
        """Stored integers as an operand of the form "integer"."""

    def recalled(self, key: str, spots: Spots) -> Array | None:
        """What `KernelSide.remember` has kept for these spots. None if not, and for bounds."""

    def tally(self, counts: Mapping[CaseKey, int]) -> None:
        """Report cases that are counted among a stage's inputs, and not among its own pixels."""

    def note_operands(self, values: Mapping[str, Value]) -> None:
        """Keep a formula's operands, for the message about a pixel that failed."""


class RecipeWriter(Protocol):
    """Gives the nodes of what a stage is made from. `job/recipe.py` answers."""

    def node(self, operand: Input) -> Node: ...
    def files(self, kind: str, origin: Origin) -> Node: ...
    def polygons(self, area: Polygons) -> Node: ...
    def small_array(self, stage: Stage, field: Field) -> Json:
        """Its values, if they are few enough to keep, and else nothing."""


class Builder(Protocol):
    """Builds the inputs of a node of a recipe. `job/replay.py` answers.

    A `name` is that of the operand which the node is a part of, for messages.
    """

    @property
    def folder(self) -> str:
        """Where the recipe's relative paths start."""

    @property
    def output(self) -> str:
        """The name of the output that has the recipe."""

    def build(self, node: Node, name: str, with_labels: bool = True) -> Any:
        """What a node stands for, with the units and labels that it had when it was used."""

    def values(self, node: Node, name: str, as_amounts: bool = False) -> Stage:
        """A node's input `values`. As amounts, no method that was once accepted is refused."""

    def needing(self, name: str) -> AbstractContextManager[None]:
        """Within it, an error says which input of the output it is that cannot be opened."""

    def compare(self, node: Node, identity: Identity) -> list[str]:
        """Raise if an input is not what the node recorded. Gives a warning if that is unknown."""

    def require_revision(self, node: Node, what: str, revision: int) -> None: ...
