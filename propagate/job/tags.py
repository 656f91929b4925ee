"""The tags in which an output keeps its recipe and its verification."""

import json
from dataclasses import asdict

from propagate.formats.signatures import is_store
from propagate.job.recipe import Recipe, parse_recipe
from propagate.meaning import RECIPE_TAG
from propagate.parameters import table_format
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


def tags_by_variable(path: str) -> dict[str, dict[str, str]]:
    """The tags of each result of a table or a saved Dataset. Empty for any other file."""
    if file_format := table_format(path):
        from propagate.formats.table.reader import read_metadata

        return {
            heading: {
                key: json.dumps(attrs[key])
                for key in (RECIPE_TAG, VERIFICATION_TAG)
                if key in attrs
            }
            for heading, attrs in read_metadata(path, file_format).items()
        }
    if not is_store(path) or VERIFICATION_TAG in read_tags(path):
        return {}
    from propagate.formats.cf.containers import read_variable_attributes

    attributes = read_variable_attributes(path)
    return {name: attrs for name, attrs in attributes.items() if VERIFICATION_TAG in attrs}


def recipes_by_variable(path: str) -> dict[str, Recipe | None]:
    return {
        name: parse_recipe(tags[RECIPE_TAG], f"{name} in {display_name(path)}")
        if RECIPE_TAG in tags
        else None
        for name, tags in tags_by_variable(path).items()
    }


def tags_of_results(path: str) -> list[dict[str, str]]:
    """The tags of each result of any output, whether it has one or several."""
    return list(tags_by_variable(path).values()) or [read_tags(path)]


def read_recipe(path: str) -> Recipe:
    """The recipe of an output's first result."""
    return parse_recipe(tags_of_results(path)[0].get(RECIPE_TAG), display_name(path))


def read_tags(path: str) -> dict[str, str]:
    """A file's global tags or attributes, with their names in lower case."""
    if table_format(path):
        return {}
    if is_store(path):
        from propagate.formats.cf.containers import read_attributes

        return {name.lower(): value for name, value in read_attributes(path).items()}
    from propagate.formats.gdal.errors import reading
    from propagate.formats.gdal.remote import Visit

    visit = Visit(Snapshot())
    with reading(path, display_name(path)), visit.watched(), visit.open(path) as dataset:
        return {name.lower(): value for name, value in dataset.tags().items()}
