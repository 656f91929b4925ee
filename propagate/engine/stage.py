"""A job is a tree of stages. This is what every stage answers, and what it may ask in return.

A stage has a frame and units, gives its window to the kernel, gives it again in float64 by other
code, and has an entry in the recipe. The engine, verification and batches know nothing else of it.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from propagate.conventions.spec import Constant
from propagate.engine.positions import CaseKey, Indices, Placement
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.errors import PropagateError
from propagate.formats.field import Field, Origin
from propagate.formats.identity import Identity
from propagate.meaning import Label
from propagate.node import Json, Node
from propagate.numerics.arrays import Array, DType, Index, is_lazy
from propagate.numerics.encoding import Block
from propagate.numerics.functions import Condition, logical_or
from propagate.parameters import Precision
from propagate.raster.frame import Frame
from propagate.raster.indexing import Region, Shape

if TYPE_CHECKING:
    from propagate.formats.features import Features
    from propagate.formats.polygons import Polygons

Operands = Mapping[tuple[str, Form], Evaluated]
"""A stage's fused inputs in the kernel's graph, by their names and forms."""


class Effort(NamedTuple):
    """Roughly what some pixels cost. `auto` weighs their arithmetic against their transfer."""

    steps: float
    """Steps of arithmetic."""
    bytes: float
    """Bytes that are read or written."""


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
    origins: tuple[Origin, ...] = ()
    """For a mosaic: the origin of its files, and then that of each set of files that masks them."""
    own_precision: Precision | None = None
    """None if it takes its precision from its inputs."""
    is_costly: ClassVar[bool] = False
    """Whether the reference keeps its results, if a chunk asks for them again. See `Reuse`."""

    @cached_property
    def precision(self) -> Precision:
        """What its values are rounded to. A mask or weights have no say in that."""
        sources = [self.inputs[""]] if "" in self.inputs else self.inputs.values()
        is_wide = any(source.precision == "float64" for source in sources)
        return self.own_precision or ("float64" if is_wide else "float32")

    def at_precision(self, precision: Precision) -> Self:
        """This stage alone at another precision. `with_precision` changes a whole tree."""
        if self.own_precision == precision:
            return self
        return replace(self, own_precision=precision, key=f"{self.key} {precision}")

    @property
    def has_overlaps(self) -> bool:
        """Whether it joins rasters that share a pixel on one date."""
        return False

    @property
    def inputs(self) -> Mapping[str, Stage]:
        """The stages whose pixels it needs."""
        return {}

    @property
    def operands(self) -> Mapping[str, Stage | Constant]:
        """What it was made from, as the user knows them. One under the name "" is not shown."""
        return self.inputs

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        """Which entries of each input the kernel needs, and along which of its axes.

        An input that is left out is not fused: `load` asks for parts of it.
        """
        return {}

    def forms_of_input(self, name: str, form: Form) -> Sequence[Form]:
        """The forms in which `trace` takes a fused input, when it is asked for this form."""
        return [form]

    def likely_needs(self, picks: Region) -> list[Part]:
        """The parts of unfused inputs to read ahead for a chunk. The rest is read on demand."""
        return []

    def load(self, loader: Loader, placed: Placed, form: Form) -> Any:
        """All that differs from one launch to the next: arrays, in nested tuples."""
        return None

    def trace(self, loaded: Any, operands: Operands, form: Form) -> Evaluated:
        """Its part of the kernel's graph. It is called once for each kind of what was `loaded`.

        `loaded` has stand-ins in place of its arrays. By default it is a `Loaded`.
        """
        evaluated: Evaluated = loaded.evaluated()
        return evaluated

    @abstractmethod
    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        """Its pixels at the indices, for the reference.

        This must not go through `place_inputs`, or both sides would share its faults.
        """

    def node(self, recipe: RecipeWriter) -> Node:
        """What a recipe needs to make it again. A stage that only a model makes has none."""
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> str:
        """What a report says of it, in one line."""

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        """A copy in which each stage directly under it has gone through `change`."""
        return self

    def with_array(self, array: Array | None) -> Self:
        """If it stands for the user's own array, a copy with another or with none."""
        return self

    def for_tasks(self) -> Self:
        """A copy without its coordinates, which would travel with every task."""
        return replace(self, frame=Frame(self.frame.sizes), natural_frame=None, chunks={})

    @property
    def backend(self) -> str | None:
        """The back end that its model was asked for. None if no model has a part in its values."""
        return next((source.backend for source in self.inputs.values()), None)

    @property
    def is_computed(self) -> bool:
        """Whether a kernel has a part in its values, so that there is something to verify."""
        sources = self.inputs.values()
        return self.backend is not None or any(source.is_computed for source in sources)

    @property
    @abstractmethod
    def tile_shape(self) -> Shape:
        """Along each dimension, how many entries cost as much to read as one of them."""

    @property
    def values_per_pixel(self) -> int:
        """Roughly how many values are in memory for each pixel that is being computed."""
        return max((source.values_per_pixel for source in self.inputs.values()), default=1)

    @property
    def own_steps(self) -> float:
        """Roughly the steps of arithmetic for one pixel, beyond those of its inputs."""
        return 0

    @property
    def input_pixels(self) -> float:
        """How many pixels of each input go into one of its own."""
        return 1

    @cached_property
    def effort(self) -> Effort:
        """The effort of one pixel, including that of all the stages under it."""
        inputs = {source.key: source.effort for source in self.inputs.values()}.values()
        own_bytes = self.stored_field.dtype.itemsize if self.stored_field else 0
        return Effort(
            self.own_steps + self.input_pixels * sum(effort.steps for effort in inputs),
            own_bytes + self.input_pixels * sum(effort.bytes for effort in inputs),
        )

    @property
    def stored_field(self) -> Field | None:
        """The file or the array whose codes it is."""
        return None

    @property
    def is_stored(self) -> bool:
        """Whether it is stored codes, or a selection of them."""
        return self.stored_field is not None

    @property
    def array(self) -> Array | None:
        """The user's own array, if that is what it stands for."""
        return None if self.stored_field is None else self.stored_field.array

    @property
    def is_deferred(self) -> bool:
        """Whether its own pixels come from a file or a lazy array."""
        return self.reads_by_itself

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
    def report_rows(self) -> Mapping[str, str]:
        """Further rows for a report, as on the files that it reads by itself."""
        return {}

    @property
    def input_counts(self) -> Mapping[str, int]:
        """What it counted in the files that it reads by itself, when they were opened."""
        return {}

    @property
    def case_owner(self) -> str:
        """The key under which its cases are counted: the first half of each `CaseKey`."""
        return self.key

    def is_blank(self, first: int | None = None) -> bool:
        """Whether it is meant to have no value: at all, or at this entry of its first dimension."""
        return False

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
        return 1 + max((source.depth for source in self.inputs.values()), default=0)

    @cached_property
    def stage_count(self) -> int:
        """The stages in its tree, with one that is reached in several ways counted for each."""
        return 1 + sum({source.key: source.stage_count for source in self.inputs.values()}.values())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Derived(Stage):
    """A stage that makes new values from those of one other."""

    source: Stage

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.source}

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source))

    def describe(self) -> str:
        return self.source.describe()

    @property
    def is_computed(self) -> bool:
        return True

    @property
    def tile_shape(self) -> Shape:
        return self.source.tile_shape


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


class Part(NamedTuple):
    """Some entries of a stage."""

    stage: Stage
    dims: tuple[int | None, ...]
    """For each of its axes, the stage's dimension. None for an added axis of length 1."""
    picks: Region
    """Along each of its axes."""


@dataclass(frozen=True, eq=False, repr=False)
class Placed:
    """A stage where a plan uses it."""

    name: str
    """Unique in its plan."""
    stage: Stage
    placement: Placement
    inputs: Mapping[str, Placed]


def placed_in(roots: Iterable[Placed]) -> Iterator[tuple[str, Placed]]:
    return nearest_first(roots, lambda placed: placed.inputs.items(), attrgetter("name"))


class Loader(Protocol):
    """What a stage may ask for while it loads. `engine/program.py` answers."""

    region: Region
    """The pixels of the plan's result that the launch is for."""
    threads: int
    """How many threads it may use. More than one only where there are few chunks."""

    def stored_or_folded(self, placed: Placed, form: Form) -> Any:
        """What the program has read for a stored stage, or has folded for a folded one."""

    def block_of(
        self,
        part: Part,
        form: Form,
        case: CaseKey | None = None,
        *,
        decoded: bool = False,
        on_device: bool = False,
    ) -> tuple[Block, Mapping[CaseKey, int]]:
        """A part's stored codes, or else its values from a kernel of its own.

        With a `case`, the values are 1 where that holds. Also gives the counts that are above 0.
        A block that only kernels will read should be `on_device`. Any other is on the host.
        """

    def tallied_block_of(self, part: Part, form: Form) -> Block:
        """`block_of` on the device. Its cases are tallied later, so there is no wait for them."""

    def picked(self, part: Part, form: Form, index: Index) -> tuple[Array, dict[CaseKey, Array]]:
        """Some of a part's values, on the host, and for each case whether it holds there."""

    def with_parts_read(self, parts: Sequence[Part], counts: bool = True) -> Loader:
        """A loader that has read these parts. It reports their cases only if it `counts`."""

    def tally(self, counts: Mapping[CaseKey, int]) -> None:
        """Report cases that are counted among a stage's inputs, and not among its own pixels."""


class RecipeWriter(Protocol):
    """Gives the nodes of what a stage is made from. `job/recipe.py` answers."""

    def node(self, operand: Input) -> Node: ...
    def files(self, kind: str, origin: Origin) -> Node: ...
    def polygons(self, area: Polygons) -> Node: ...
    def features(self, kind: str, features: Features) -> Node: ...
    def small_array(self, stage: Stage, field: Field) -> Json:
        """The settings that keep a user's array in the recipe. Empty if it is too large."""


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
        """Build a node's input `values`. With `as_amounts`, it is not taken for classes."""

    def needing(self, name: str) -> AbstractContextManager[None]:
        """Within it, an error says which input of the output it is that cannot be opened."""

    def require_unchanged(self, node: Node, identity: Identity) -> list[str]:
        """Raise if an input is not what the node recorded. Gives a warning if that is unknown."""

    def require_revision(self, made_with: int | None, what: str, revision: int) -> None: ...


MAX_DEPTH, MAX_SIZE = 32, 256
"""The limits of a chain that is one kernel. Compiling takes longer the more there is of it."""


Item = TypeVar("Item")


def nearest_first(
    roots: Iterable[Item],
    under: Callable[[Item], Iterable[tuple[str, Item]]],
    identity: Callable[[Item], Hashable] = id,
) -> Iterator[tuple[str, Item]]:
    """Each item of some trees once, under its nearest name, as in "signal.path". A root's is ""."""
    waiting, seen = deque(("", root) for root in roots), set()
    while waiting:
        name, item = waiting.popleft()
        if identity(item) not in seen:
            seen.add(identity(item))
            yield name, item
            waiting += [(qualified(name, inner_name), inner) for inner_name, inner in under(item)]


def stages_as_named(roots: Iterable[Stage]) -> Iterator[tuple[str, Stage]]:
    """The stages as the user knows them. Those with one key come once."""
    return nearest_first(roots, lambda stage: _stages_among(stage.operands), attrgetter("key"))


def _stages_among(operands: Mapping[str, Input]) -> list[tuple[str, Stage]]:
    return [(name, operand) for name, operand in operands.items() if isinstance(operand, Stage)]


def walk(roots: Sequence[Stage]) -> Iterator[tuple[str, Input]]:
    """The roots, and then every use of an operand."""
    yield from (("", root) for root in roots)
    for name, stage in stages_as_named(roots):
        for operand_name, operand in stage.operands.items():
            yield qualified(name, operand_name), operand


def qualified(outer: str, inner: str) -> str:
    """An operand's name within a chain, such as "signal.path".

    An input that users have no name for, such as a mosaic's sheet, is "" or begins with #.
    """
    return outer if inner.startswith("#") else ".".join(filter(None, (outer, inner)))


def stages_of(roots: Iterable[Stage], computed_only: bool = False) -> Iterator[tuple[str, Stage]]:
    """Every stage under its nearest name, or only those that the kernel computes."""
    if computed_only:
        return nearest_first(roots, lambda stage: stage.inputs.items())
    return nearest_first(
        roots, lambda stage: (*_stages_among(stage.operands), *stage.inputs.items())
    )


def rewritten(roots: Iterable[Stage], change: Callable[[Stage], Stage]) -> tuple[Stage, ...]:
    """New trees, in which each stage has gone through `change` after those under it."""
    done: dict[int, Stage] = {}

    def visit(stage: Stage) -> Stage:
        if id(stage) not in done:
            done[id(stage)] = change(stage.map_inputs(visit))
        return done[id(stage)]

    return tuple(visit(root) for root in roots)


def with_precision(results: Sequence[Stage], asked: Precision | None = None) -> tuple[Stage, ...]:
    """The results at the precision that is asked for, or else at the widest of theirs.

    All that lies under a float64 result is float64 too. Nothing under a float32 one is narrowed.
    """
    are_wide = [result.precision == "float64" for result in results]
    if asked == "float64" or (asked is None and any(are_wide)):
        return rewritten(results, lambda stage: stage.at_precision("float64"))
    return tuple(
        result.at_precision("float32") if is_wide else result
        for result, is_wide in zip(results, are_wide, strict=True)
    )


def require_at_hand(stage: Stage, action: str) -> None:
    """Refuse to put an unfused stage over an array that was persisted on a cluster.

    Each task would compute its own window of that array, and a task has no futures.
    """
    distributed = sys.modules.get("distributed")
    arrays = [under.array for _, under in stages_of([stage]) if is_lazy(under.array)]
    if distributed and distributed.futures_of(arrays):
        raise PropagateError(
            f"cannot {action} an array that was persisted on a cluster. Do that before you persist "
            "it, or compute it first."
        )


def is_too_large(stage: Stage) -> bool:
    return stage.depth >= MAX_DEPTH or stage.stage_count >= MAX_SIZE
