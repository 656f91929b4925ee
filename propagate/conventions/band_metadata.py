"""What the tags of a file or an array say of one band, before the user's keys are applied."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.meaning import RECIPE_TAG, Meaning, meaning_in_recipe
from propagate.numerics.arrays import Array, DType
from propagate.numerics.encoding import codes_within
from propagate.units import is_of_classes

FILL_TAGS = ("_FillValue", "missing_value")
_LOOKS_LIKE_SCALE = re.compile(
    r".*(scale|scaling)(factor|value)?|.*quantificationvalue|.*multiplier|gain|slope"
)


def tag_numbers(value: object) -> list[float] | None:
    """The numbers in an attribute or in a tag such as `{0, 100}`; None if it has other text."""
    if not isinstance(value, str):
        array = np.asarray(value).ravel()
        return list(array.tolist()) if array.dtype.kind in "iuf" and array.size else None
    words = [word for word in re.split(r"[\s,;{}\[\]()]+", value) if word]
    try:
        return [int(w) if re.fullmatch(r"[+-]?\d{1,20}", w) else float(w) for w in words] or None
    except ValueError:
        return None


def letters_of(tag: object) -> str:
    """A tag's name in a form that is the same for `scale_factor` and `Scale Factor`."""
    return re.sub("[^a-z]", "", str(tag).lower())


def doubtful_scales(tags: Mapping[str, object]) -> dict[str, float]:
    """The tags that look like a scale, besides the standard one."""
    numbers = {
        tag: tag_numbers(value) or []
        for tag, value in tags.items()
        if tag != "scale_factor"
        and "#" not in str(tag)  # GDAL's name for an attribute of another variable
        and _LOOKS_LIKE_SCALE.fullmatch(letters_of(tag))
    }
    return {tag: x[0] for tag, x in numbers.items() if len(x) == 1 and x[0] not in (0, 1)}


def tagged_units(tags: Mapping[str, object]) -> str | None:
    stated = (
        str(value).strip() for key, value in tags.items() if str(key).lower() in ("units", "unit")
    )
    return next(filter(None, stated), None)


def meaning_of_file(tags: Mapping[str, object], spec: FileSpec) -> Meaning | None:
    """The meaning in a file's recipe. None if it has none, or the user gives a scale or unit."""
    recipes = [text for name, text in tags.items() if str(name).lower() == RECIPE_TAG]
    return meaning_in_recipe(recipes[0]) if recipes and not spec.changes_meaning else None


def holds_classes(tags: Mapping[str, object], spec: FileSpec) -> bool:
    """Whether the numbers are classes, by CF's flags or the unit. The user's unit comes first."""
    if spec.units is not None or spec.bits:
        return spec.units is None or is_of_classes(spec.units)
    if spec.recode:  # such as land cover that is given heights
        return False
    # Quantities list their special codes as flag_values too, but they also have a unit or a scale.
    is_a_quantity = tagged_units(tags) not in (None, "1") or "scale_factor" in tags
    has_flags = "flag_masks" in tags or ("flag_values" in tags and not is_a_quantity)
    return has_flags or is_of_classes(tagged_units(tags))


def counts_downwards(tags: Mapping[str, object]) -> bool:
    """Whether CF's attributes say that the values are depths."""
    is_named_so = "depth_below" in str(tags.get("standard_name"))
    return is_named_so or str(tags.get("positive")).lower() == "down"


def history_in(tags: Mapping[str, object]) -> str | None:
    """CF's record of the programs that made a file, one to a line."""
    text = tags.get("history", tags.get("History"))
    return text if isinstance(text, str) and text.strip() else None


LEAST_DIVISOR = 100
"""A scale this large may be meant as a divisor, as in some of MODIS's products."""

Sample = Callable[[], Array]
"""Reads a few of a band's codes."""


class ScaleError(PropagateError):
    """A file's scale cannot be used, and `scale=` would replace it."""


@dataclass(frozen=True)
class BandMetadata:
    """What the data says of one band."""

    dtype: DType
    """The stored type, before `_Unsigned` is applied."""
    tags: Mapping[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    offset: float = 0.0
    nodata: float | None = None
    outer_tags: Mapping[str, Any] = field(default_factory=dict)
    """The tags of the groups around a variable. They are warned of, and never applied."""
    default_fill: float | None = None
    """What the format leaves in cells that were never written, if no nodata is declared."""
    is_of_a_file: bool = False
    """Only a file's codes are searched for undeclared fills, and not those of an array."""
    cf: bool = False
    """Whether the tags are CF attributes, whose scale applies to floats too."""
    packing_source: str = "the band's own"
    """Where the scale and offset were found, for a note."""
    offset_is_in_codes: bool = False
    """Whether the file adds its offset before scaling, so that another scale changes it too."""
    is_grib_in_kelvins: bool = False
    is_made_from_grib_kelvins: bool = False
    """Whether a VRT has rescaled a GRIB temperature, or computed on one."""
    code_shift: float = 0.0
    """Added to every code before any scale, also the user's."""
    more_nodata: tuple[tuple[float, str], ...] = ()
    """Further nodata codes, each with where it was found."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Each is to follow the name of the file."""

    @property
    def has_grib_temperature(self) -> bool:
        return self.is_grib_in_kelvins or self.is_made_from_grib_kelvins

    def with_warning(self, warning: str) -> BandMetadata:
        return replace(self, warnings=(*self.warnings, warning))

    def without_tags(self, pattern: str) -> BandMetadata:
        """A copy without the tags whose names a regular expression finds."""
        tags = {key: value for key, value in self.tags.items() if not re.search(pattern, str(key))}
        return replace(self, tags=tags)

    def number(self, tag: str) -> float | None:
        """The one number in a tag. None if the tag is absent, or holds anything else."""
        numbers = tag_numbers(self.tags.get(tag, ""))
        return numbers[0] if numbers and len(numbers) == 1 else None

    def require_numbers(self, tag: str, count: int | None, name: str, fix: str) -> list[float]:
        """The numbers in a tag, or none if it is absent.

        It is an error if it holds anything else, or not `count` of them. The message has the
        file's `name`, and the keys that would `fix` it.
        """
        if (value := self.tags.get(tag)) is None:
            return []
        numbers = tag_numbers(value)
        if numbers is None or count not in (None, len(numbers)):
            error = ScaleError if tag == "scale_factor" else PropagateError
            raise error(
                f"{name} has the tag {tag}={value!r}, which cannot be read. Replace it with {fix}."
            )
        return numbers

    def require_codes(self, tag: str, count: int | None, name: str, fix: str) -> list[float]:
        """As `require_numbers`, for numbers that stand for codes and so follow `_Unsigned`."""
        codes = self.require_numbers(tag, count, name, fix)
        if self.code_dtype.kind == self.dtype.kind:
            return codes
        return [self.as_code(number) for number in codes]

    def as_code(self, number: float) -> float:
        """A stored number as `code_dtype` reads it: the -1 of an `_Unsigned` byte is 255."""
        if self.dtype.kind not in "iu" or codes_within((number, number), self.dtype) is None:
            return number
        return int(np.array(int(number), self.dtype).view(self.code_dtype))

    @property
    def is_scaled(self) -> bool:
        """Whether the band has a scale or an offset of its own, whatever its tags say."""
        return (self.scale, self.offset) != (1, 0)

    @property
    def code_dtype(self) -> DType:
        """The type that the stored bits are to be read as."""
        unsigned = str(self.tags.get("_Unsigned", "")).lower()
        if self.dtype.kind == "b":
            return np.dtype("u1")
        if self.dtype.kind not in "iu" or unsigned not in ("true", "false"):
            return self.dtype
        kind = "u" if unsigned == "true" else "i"
        return np.dtype(f"{self.dtype.byteorder}{kind}{self.dtype.itemsize}")
