"""Find the values of placeholders such as {scene} in the names of files."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from propagate import patterns
from propagate.errors import PropagateError
from propagate.paths import as_address, is_address, is_local, is_on_the_web

Fills = dict[str, str]
"""What each placeholder stands for in one scene."""

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def names_in(value: object) -> set[str]:
    """The placeholders, in lower case, of a text or of all the texts in a table or list."""
    if isinstance(value, str):
        return {name.lower() for name in _PLACEHOLDER.findall(value)}
    if isinstance(value, Mapping):
        return names_in(list(value.values()))
    return set().union(*map(names_in, value)) if isinstance(value, list) else set()


def fill(value: Any, fills: Fills) -> Any:
    """A text, table or list with each placeholder replaced by its value."""
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda found: fills[found[1].lower()], value)
    if isinstance(value, Mapping):
        return {key: fill(item, fills) for key, item in value.items()}
    return [fill(item, fills) for item in value] if isinstance(value, list) else value


def path_of(template: str) -> str:
    """An operand without its keys."""
    return re.split(r",\s*\w+\s*=", template)[0]


def match_files(templates: Iterable[str], wanted: set[str], base: str) -> list[Fills]:
    """The values of the `wanted` placeholders in each scene, from the files that exist.

    A scene that only some of the inputs have is kept, so that it fails aloud for the missing file.
    """
    groups: dict[frozenset[str], list[Fills]] = {}
    for template in (as_address(path_of(one)) for one in templates):
        can_be_listed = is_local(template) or (is_address(template) and not is_on_the_web(template))
        if names_in(template) and can_be_listed:
            groups.setdefault(frozenset(names_in(template)), []).extend(_matches(template, base))
    if unmatched := sorted(wanted.difference(*groups)):
        raise PropagateError(
            f"the placeholder {{{unmatched[0]}}} is in no local input's path, nor in a bucket's, "
            'so no file gives its values. List them in a table, with scenes = "scenes.csv".'
        )
    scenes: list[Fills] = [{}]
    for names in sorted(groups, key=len, reverse=True):
        if not names <= scenes[0].keys():
            scenes = [joined for scene in scenes for joined in _join(scene, groups[names])]
    unique = {tuple(sorted(scene.items())) for scene in scenes}
    return [dict(items) for items in sorted(unique)]


def _join(scene: Fills, matches: list[Fills]) -> list[Fills]:
    """The scene, extended by each match that agrees with it on the placeholders they share."""

    def agrees(match: Fills) -> bool:
        return all(scene.get(name, value) == value for name, value in match.items())

    agreeing = list(filter(agrees, matches))
    if not agreeing:
        raise PropagateError(
            f"no file gives {', '.join(matches[0].keys() - scene.keys())} for {scene}."
        )
    return [scene | match for match in agreeing]


def _matches(template: str, base: str) -> list[Fills]:
    """The values in each file that fits. Its wildcards count only if no name has them as text."""
    plain = _values_in(template, base, glob.escape, re.escape)
    if matches := plain or _values_in(template, base, patterns.as_glob, patterns.as_expression):
        return matches
    where = "" if is_address(template) else f" in {base}"
    raise PropagateError(f"no file matches {template}{where}.")


def _values_in(
    template: str, base: str, as_glob: Callable[[str], str], as_expression: Callable[[str], str]
) -> list[Fills]:
    """The placeholders' values in each file that fits. A glob finds them, and a regex reads them.

    The two functions translate the text between the placeholders.
    """
    pattern = expression = ""
    seen: list[str] = []
    if not is_address(template):
        template = os.path.normpath(os.path.expanduser(template))
    parts = _PLACEHOLDER.split(template.removesuffix("/"))
    for position, part in enumerate(parts):
        name = part.lower()
        is_placeholder = position % 2 == 1  # they alternate with the text around them
        pattern += "*" if is_placeholder else as_glob(part)
        if not is_placeholder:
            expression += as_expression(part)
        elif name in seen:
            expression += f"(?:\\{seen.index(name) + 1})"  # the same value again
        else:
            expression += r"([^/\\]+)"
            seen.append(name)
    found = [re.fullmatch(expression, path) for path in patterns.paths_like(pattern, base)]
    return [dict(zip(seen, match.groups(), strict=True)) for match in found if match]
