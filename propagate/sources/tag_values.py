"""Read numbers, units and hints of a scale out of a file's tags or an array's attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from propagate.meaning import RECIPE_TAG, Meaning, meaning_in_recipe
from propagate.sources.spec import FileSpec
from propagate.units import is_of_classes

_LOOKS_LIKE_SCALE = re.compile(
    r".*(scale|scaling)(factor|value)?|.*quantificationvalue|.*multiplier|gain|slope"
)


def tag_numbers(value: object) -> list[float] | None:
    """The numbers in an attribute or in a tag such as `{0, 100}`; None if it holds more."""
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
    found = {
        tag: tag_numbers(value) or []
        for tag, value in tags.items()
        if tag != "scale_factor"
        and "#" not in str(tag)  # GDAL's name for an attribute of another variable
        and _LOOKS_LIKE_SCALE.fullmatch(letters_of(tag))
    }
    return {tag: x[0] for tag, x in found.items() if len(x) == 1 and x[0] not in (0, 1)}


def tagged_units(tags: Mapping[str, object]) -> str | None:
    found = (
        str(value).strip() for key, value in tags.items() if str(key).lower() in ("units", "unit")
    )
    return next(filter(None, found), None)


def meaning_of_file(tags: Mapping[str, object], spec: FileSpec) -> Meaning | None:
    """What a file is, if a model wrote it. The user's own scale or unit overrules that."""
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
