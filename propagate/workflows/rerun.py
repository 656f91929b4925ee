"""What a job makes of outputs that are there already: skip, replace, or leave alone."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace

from propagate.choices import is_as_thorough
from propagate.errors import PropagateError
from propagate.formats import quicklook
from propagate.job.recipe import gives_same_pixels, parse_recipe
from propagate.job.tags import VERIFICATION_TAG, read_recipe, read_tags
from propagate.meaning import RECIPE_TAG
from propagate.paths import relative_path, split_folder
from propagate.report import Verification
from propagate.storage import lookup
from propagate.storage.service import StorageError
from propagate.workflows.save import Save


def verification_if_up_to_date(
    save: Save, with_whole_patterns: Callable[[], Save]
) -> Verification | None:
    """The stored verification of a save that need not be run again, or else None.

    Every file must be there, made as it would be now, and checked at least as closely. Before
    format 3, a recipe has all the files of a pattern, and so is compared with the other save too.
    """
    if not all(map(lookup.exists, save.places.paths)):
        return None
    verifications = []
    for place, (target, wanted) in enumerate(zip(save.places.targets, save.recipes(), strict=True)):
        try:
            tags = read_tags(target.path)
            stored = parse_recipe(tags.get(RECIPE_TAG), target.name)
            if wanted and stored["stored_format"] == 2 and not gives_same_pixels(stored, wanted):
                wanted = with_whole_patterns().recipes()[place]
            if wanted is None or not gives_same_pixels(stored, wanted):
                return None
            verifications.append(Verification(**json.loads(tags[VERIFICATION_TAG])))
        except StorageError as error:
            if not error.is_not_found:
                raise
            return None
        except (PropagateError, KeyError, TypeError, ValueError, AttributeError):
            return None  # a damaged output is not up to date
    cannot_be_verified = save.passes[0].plan.backend == "reference"
    is_checked = cannot_be_verified or is_as_thorough(verifications[0].mode, save.options.verify)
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
    targets = tuple(replace(one, overwrite=one.path in existing) for one in places.targets)
    return replace(save, places=replace(places, targets=targets, overwrite_side_files=True))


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
