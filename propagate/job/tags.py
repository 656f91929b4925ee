"""The tags in which an output keeps its recipe and its verification."""

import json
from dataclasses import asdict

from propagate.formats.signatures import is_store
from propagate.job.recipe import Recipe, parse_recipe
from propagate.meaning import RECIPE_TAG
from propagate.paths import display_name
from propagate.report import Report
from propagate.storage.snapshot import Snapshot

VERIFICATION_TAG = "propagate_verification"


def tags_for(report: Report, recipe: Recipe | None) -> dict[str, str]:
    """An output's tags. Its recipe gets the back end that ran, in place of the one asked for."""
    tags = {VERIFICATION_TAG: json.dumps(asdict(report.verification))}
    if recipe is not None:
        tags[RECIPE_TAG] = json.dumps(recipe | {"backend": report.backend})
    return tags


def recipes_by_variable(path: str) -> dict[str, Recipe | None]:
    """The recipe of each variable of a saved Dataset. Empty for a single result."""
    if not is_store(path) or VERIFICATION_TAG in read_tags(path):
        return {}
    from propagate.formats.cf.containers import read_variable_attributes

    return {
        name: parse_recipe(attrs[RECIPE_TAG], f"{name} in {display_name(path)}")
        if RECIPE_TAG in attrs
        else None
        for name, attrs in read_variable_attributes(path).items()
        if VERIFICATION_TAG in attrs
    }


def read_recipe(path: str) -> Recipe:
    return parse_recipe(read_tags(path).get(RECIPE_TAG), display_name(path))


def read_tags(path: str) -> dict[str, str]:
    """A file's global tags or attributes, with their names in lower case."""
    if is_store(path):
        from propagate.formats.cf.containers import read_attributes

        return {name.lower(): value for name, value in read_attributes(path).items()}
    from propagate.formats.gdal.remote import Visit

    visit = Visit(Snapshot())
    from propagate.formats.gdal.errors import reading

    with reading(path, display_name(path)), visit.watched(), visit.open(path) as dataset:
        return {name.lower(): value for name, value in dataset.tags().items()}
