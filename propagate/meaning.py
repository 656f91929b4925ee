"""What values are called and what they are, which decides whether a model may take them."""

from typing import Literal, NamedTuple

RECIPE_TAG = "propagate_recipe"


class Meaning(NamedTuple):
    quantity: str
    """As the option `quantity` names it."""
    passes: int
    is_slant: bool
    """Whether it holds along a slant beam, as opposed to the vertical."""


class Label(NamedTuple):
    """What a stage's values are called and what they mean. It has no part in computing them."""

    name: str
    long_name: str | None = None
    units: str | None = None
    units_by_user: bool = False
    """False for a unit that came with the data."""
    meaning: Meaning | None = None
    is_fraction: bool = False
    error_floor: float = 0.0
    nodata_hint: str = ""
    angle_unit: str | None = None
    """This and the three fields before it come from a model's `Product`, which explains them."""
    holds_decibels: bool = False
    """Whether it is a formula's result that states no unit, and only shifts or scales decibels."""
    cell_methods: str | None = None
    masks_by: Literal["keep", "condition"] | None = None
    """How it says what to keep, if it can be used as a mask."""
    is_categorical: bool = False
    """Whether its numbers are classes or flags, between which there is nothing."""
    is_of_a_fit: bool = False
    """Such values may be all 0 or all nodata, and the fit's own warnings say why."""


def meaning_in_recipe(text: object) -> Meaning | None:
    """The meaning that a file's recipe tag records. None if it has none, or cannot be read."""
    import json  # not on the way to `--help`

    try:
        recipe = json.loads(str(text))
        if recipe["format"] > 1:
            return Meaning(**recipe["meaning"]) if recipe["meaning"] else None
        # Format 1 has no such entry, so the meaning follows from the call that it records.
        if "gradient" in recipe or "sigma" in recipe:
            return None
        options = recipe["options"]
        return Meaning(options["quantity"], options["passes"], "angle" in recipe["operands"])
    except (ValueError, KeyError, TypeError):
        return None
