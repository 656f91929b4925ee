"""The stage at the end of every branch: a file's or an array's codes, with their encoding."""

from __future__ import annotations

import hashlib
import itertools
import uuid
import weakref
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from isal import isal_zlib

from propagate.engine.positions import Indices
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Loader, Placed, RecipeWriter, Stage, stages_of
from propagate.formats.field import Field
from propagate.formats.identity import Identity
from propagate.meaning import Label
from propagate.node import Node
from propagate.numerics.arrays import Array, DType, is_lazy, on_its_gpu
from propagate.parameters import Precision
from propagate.raster.frame import Frame
from propagate.raster.indexing import Shape


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stored(Stage):
    field: Field
    made_from: tuple[Stage, ...] = ()
    """What the user's lazy array was computed from, as far as its graph shows."""
    is_from_model: bool = False
    """Whether the user's array is known to have been computed from a model's result."""
    has_verified_way: bool = False
    """Whether a formula or a reduction, which are verified, could have computed it from that."""
    claimed: Stage | None = None
    """The tree that an array in memory came from, unless the user has edited either since."""
    is_as_returned: bool = False
    """Whether it is the very array that the claimed tree gave, and no selection or copy."""
    is_own_copy: bool = False
    """Whether the array was copied for a lazy array, and is out of the user's reach."""
    is_constant: bool = False
    """Whether the array holds the numbers of a `Constant`."""

    @classmethod
    def of(cls, field: Field, name: str = "values") -> Stored:
        by_user = field.origin is not None and field.origin.spec.units is not None
        label = Label(name, field.long_name, field.units, by_user, field.meaning)
        masks_by: Literal["keep", "condition"] | None = None
        if field.encodings[0].keep:
            masks_by = "keep"
        elif field.array is not None and field.array.dtype.kind == "b":
            masks_by = "condition"
        chunks = getattr(field.array, "chunks", ()) if is_lazy(field.array) else ()
        return cls(
            frame=field.frame,
            label=label._replace(is_categorical=field.is_categorical, masks_by=masks_by),
            key=_key(field),
            chunks=dict(enumerate(chunks)),
            warnings=field.warnings,
            field=field,
        )

    def with_own_copy(self) -> Self:
        """Copy an array in memory, which the user may change before a lazy result is computed."""
        array = self.field.array
        if array is None or is_lazy(array) or self.is_own_copy or self.is_constant:
            return self
        with on_its_gpu(array):
            copy = array.copy(order="C")
        field, key = replace(self.field, array=copy), f"{self.key} {_content_token(copy)}"
        return replace(self, field=field, key=key, is_own_copy=True, claimed=None)

    def at_precision(self, precision: Precision) -> Self:
        """Stored codes do not depend on the precision, so the key stays the same."""
        return replace(self, own_precision=precision)

    def load(self, loader: Loader, placed: Placed, form: Form) -> Any:
        return loader.stored_or_folded(placed, form)

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        return Evaluated(reference.decode(self.key, self.field, indices, form))

    def node(self, recipe: RecipeWriter) -> Node:
        if self.field.origin is not None:
            return recipe.files("file", self.field.origin)
        settings = {"array": self.describe(), **recipe.small_array(self, self.field)}
        if self.is_from_model:
            settings["is_from_model"] = True
        models = enumerate(stage for stage in self.made_from if stage.backend)
        return Node("array", settings, {f"model {k}": recipe.node(model) for k, model in models})

    def describe(self) -> str:
        return str(replace(self.field, units=self.label.units))

    def for_tasks(self) -> Self:
        field = replace(self.field, frame=Frame(self.field.frame.sizes), origin=None)
        return replace(super().for_tasks(), field=field, made_from=(), claimed=None)

    def with_array(self, array: Array | None) -> Self:
        return replace(self, field=replace(self.field, array=array))

    def for_array(self, array: Array) -> Self:
        """The stage of another array, of the same shape and type and with the same labels."""
        field = replace(self.field, array=array)
        return replace(self, field=field, key=_key(field))

    @property
    def stored_field(self) -> Field:
        return self.field

    @property
    def own_steps(self) -> float:
        return 6

    @property
    def is_deferred(self) -> bool:
        return self.field.source is not None or is_lazy(self.field.array) or self.is_own_copy

    @property
    def tile_shape(self) -> Shape:
        return tuple(self.field.tile_shape.get(dim, 1) for dim in self.field.frame.dims)

    @property
    def integer_dtype(self) -> DType | None:
        return self.field.dtype if self.field.is_plain_integer else None

    @property
    def not_covered(self) -> str | None:
        return "computed from a model's result outside this chain" if self.is_from_model else None

    def identities(self) -> list[Identity]:
        behind = (stage.identities() for _, stage in stages_of(self.made_from))
        return list(itertools.chain(self.field.identities(), *behind))


def _key(field: Field) -> str:
    """A file that is opened twice in the same way is one stage, as is an array used twice."""
    if field.origin is not None:
        origin, states = field.origin, field.origin.identity.files.versions
        spec = replace(origin.spec, units=None)
        source: object = spec.path, spec.keys(), states
    else:
        source = getattr(field.array, "name", None) or _token_of(field.array)  # Dask's, or ours
    text = repr((source, field.encodings, field.dtype, field.frame.grid if field.origin else None))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _content_token(array: object) -> str:
    """Checksums of a NumPy array's values and mask. Any other array is taken to be unlike all."""
    if not isinstance(array, np.ndarray):
        return str(uuid.uuid4())
    parts = np.ma.getdata(array), np.ma.getmask(array)
    return str([isal_zlib.crc32(np.ravel(part).view("u1").data) for part in parts])


_tokens: dict[int, str] = {}


def _token_of(array: object) -> str:
    """A name that stays the same for as long as the array lives, and is never another's."""
    if id(array) not in _tokens:
        try:
            weakref.finalize(array, _tokens.pop, id(array), None)
        except TypeError:  # it takes no weak reference, and so is not recognised again
            return uuid.uuid4().hex
        _tokens[id(array)] = uuid.uuid4().hex
    return _tokens[id(array)]
