"""What a job makes of outputs that are there already: skip, replace, or leave alone."""

from __future__ import annotations

import json
from dataclasses import replace

from propagate.engine.choices import is_as_thorough
from propagate.errors import PropagateError
from propagate.meaning import RECIPE_TAG
from propagate.output import quicklook
from propagate.paths import relative_path, split_folder
from propagate.provenance.format1 import operands_in_doubt
from propagate.provenance.recipe import as_damage, gives_same_pixels, parse_recipe
from propagate.provenance.tags import VERIFICATION_TAG, read_recipe, read_tags
from propagate.report import Report, Verification
from propagate.sources.landsat import SCALED_TWICE
from propagate.storage import lookup
from propagate.storage.service import StorageError
from propagate.workflows.save import Save
from propagate.workflows.verify import verify_file


def verification_if_up_to_date(save: Save) -> Verification | None:
    """The stored verification of a save that need not be run again, or else None.

    Every file must be there, made as it would be now, and checked at least as closely.
    """
    if not all(map(lookup.exists, save.places.paths)):
        return None
    verifications = []
    for target, wanted in zip(save.places.targets, save.recipes(), strict=True):
        try:
            tags = read_tags(target.path)
            stored = parse_recipe(tags.get(RECIPE_TAG), target.name)
            if wanted is None or not gives_same_pixels(stored, wanted):
                return None
            verifications.append(Verification(**json.loads(tags[VERIFICATION_TAG])))
        except StorageError as error:
            if not error.is_not_found:
                raise
            return None
        except (PropagateError, KeyError, TypeError, ValueError, AttributeError):
            return None  # a damaged output is not up to date
    cannot_be_verified = save.plan.backend == "reference"
    is_checked = cannot_be_verified or is_as_thorough(verifications[0].mode, save.verify)
    return verifications[0] if is_checked else None


def replacing_own_files(save: Save, job: str, overwrite: bool) -> Save:
    """Let the save replace what is there now. Without `overwrite`, the job must have made it."""
    places = save.places
    existing = [target.path for target in places.targets if target.exists]
    if not overwrite:
        foreign = [path for path in existing if not written_by(path, job)]
        picture = places.quicklook
        if picture and lookup.is_file(picture) and not quicklook.is_quicklook(picture):
            foreign.append(picture)
        if foreign:
            raise PropagateError(
                f"{foreign[0]} exists, and this job did not write it. "
                "Add `overwrite=True` to replace it."
            )
        for target in places.targets:
            if target.path in existing:
                _require_read_as_before(target.path, target.name, save)
    targets = tuple(replace(one, overwrite=one.path in existing) for one in places.targets)
    return replace(save, places=replace(places, targets=targets, overwrite_side_files=True))


def _require_read_as_before(path: str, name: str, save: Save) -> None:
    """Keep an output whose input may now give other values.

    Its job may make up for a scale that was not applied then, and would now apply it twice.
    """
    if twice := [text for text in save.plan.warnings if SCALED_TWICE in text]:
        raise PropagateError(
            f"{name} was kept, since {twice[0]} If it is right, add `overwrite=True`."
        )
    recipe = read_recipe(path)
    if recipe["format"] != 1:
        return
    with as_damage(name):
        in_doubt = operands_in_doubt(recipe, save.plan.results)
    if in_doubt and not _still_verifies(path):
        raise PropagateError(
            f"{name} was made by version {recipe['propagate']}, which may have read the input "
            f"{in_doubt[0]} in another way. Look at its file with `propagate info`. If a formula "
            "or a constant makes up for a scale or an offset that is now applied, take that step "
            "out. A GRIB temperature is now in K unless it has units=degC, and its valid= and "
            "nodata= always are. When the job is right, add `overwrite=True`."
        )


def _still_verifies(path: str) -> bool:
    try:
        report = verify_file(path, num_threads=1, progress=False)
    except PropagateError:
        return False
    return isinstance(report, Report) and report.verification.status != "failed"


def written_by(path: str, job: str) -> bool:
    """Whether this output came from the job file at that path."""
    try:
        return bool(read_recipe(path).get("job") == relative_path(job, split_folder(path)[0]))
    except StorageError as error:
        if not error.is_not_found:
            raise
        return False
    except PropagateError:
        return False
