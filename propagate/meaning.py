"""What a result is, as far as that decides whether another model may take it."""

from typing import NamedTuple

RECIPE_TAG = "propagate_recipe"


class Meaning(NamedTuple):
    quantity: str
    """As the option `quantity` names it."""
    passes: int
    is_slant: bool
    """Whether it holds along a slant beam, as opposed to the vertical."""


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
