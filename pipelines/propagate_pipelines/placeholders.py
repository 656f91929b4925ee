"""Placeholders such as {scene}: their values in the names of files, and how a text takes them."""

import glob
import keyword
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from propagate import patterns
from propagate.errors import PropagateError
from propagate.paths import as_address, is_address, is_local, is_on_the_web, locate
from propagate.redaction import redact

Fills = dict[str, str]
"""What each placeholder stands for in one scene."""

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_START_OF_A_FORMULA = re.compile(r"\s*(?:[\w-]+\s*=\s*)?=")
"""The = that begins a formula. In a mask, NAME= may come before it."""


def texts_in(value: object) -> list[str]:
    """A text itself, or all those in a table or list."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def names_in(value: object) -> set[str]:
    """The placeholders, in lower case, of a text or of all the texts in a table or list."""
    return {name.lower() for text in texts_in(value) for name in _PLACEHOLDER.findall(text)}


def fill(value: Any, fills: Fills) -> Any:
    """A text, table or list with each placeholder replaced by its value."""
    if isinstance(value, Mapping):
        return {key: fill(item, fills) for key, item in value.items()}
    if not isinstance(value, str):
        return [fill(item, fills) for item in value] if isinstance(value, list) else value
    start = _START_OF_A_FORMULA.match(value)
    if start is None:
        return _PLACEHOLDER.sub(lambda placeholder: fills[placeholder[1].lower()], value)
    formula = path_of(value[start.end() :])
    keys = value[start.end() + len(formula) :]
    return start[0] + fill_formula(formula, fills) + fill(keys, fills)


def fill_formula(formula: str, fills: Fills) -> str:
    """Fill a formula, with each value in parentheses, so that {k}**2 with -3 is 9.

    An operator gets none, nor does a value that directly follows another term.
    """
    filled = ""
    for position, part in enumerate(_PLACEHOLDER.split(formula)):
        if position % 2:  # placeholders alternate with the text around them
            part = fills[part.lower()]
            is_bare = _PLACEHOLDER.fullmatch(formula.strip()) or re.fullmatch(r"[\w.]+|\W+", part)
            last_word = re.search(r"[\w.)]+\s*$", filled)
            follows_a_term = last_word and not keyword.iskeyword(last_word[0].strip())
            part = part if is_bare or follows_a_term else f"({part})"
        filled += part
    return filled


def require_single_values(operand: str, fills: Fills, base: str) -> None:
    """Raise if a value that is a part of an operand would add a key, an entry or a wildcard."""
    path = path_of(operand)
    if _START_OF_A_FORMULA.match(operand) or _PLACEHOLDER.fullmatch(path.strip()):
        places = _PLACEHOLDER.finditer(operand, len(path))
    else:
        places = _PLACEHOLDER.finditer(operand)
    for place in places:
        value = fills[place[1].lower()]
        if place.start() >= len(path) or path.lstrip().startswith("["):
            adds = "," in value
        else:
            name = fill(path[: place.end()] + path[place.end() :].partition("/")[0], fills)
            has_syntax = path_of(value) != value or re.search(r"[*?]|\{date:", value)
            adds = bool(has_syntax) and not (
                is_on_the_web(as_address(name)) or os.path.lexists(locate(name, base))
            )
        if adds:
            raise PropagateError(
                f"in {operand}, the value of {place[0]} would add a key, an entry or a wildcard: "
                f"{fill(operand, fills)}. If that is meant, put the whole operand in one column."
            )


def without_secrets(fills: Fills, texts: Iterable[str]) -> Fills:
    """The values without any that the texts put in an address's login or query."""
    visible = {name: redact(value) for name, value in fills.items()}
    for text in texts:
        filled = fill(text, fills)
        if (public := redact(filled)) != filled:
            hidden = {name for name in names_in(text) if redact(fills[name]) not in public}
            visible = {name: value for name, value in visible.items() if name not in hidden}
    return visible


def path_of(template: str) -> str:
    """An operand without its keys."""
    return re.split(r",\s*\w+\s*=(?!=)", template)[0]


def match_files(
    templates: Iterable[str], wanted: set[str], base: str, is_own_output: Callable[[str], bool]
) -> list[Fills]:
    """The values of the `wanted` placeholders in each scene, from the files that exist.

    A scene that only some of the inputs have is kept, so that it fails aloud for the missing file.
    """
    groups: dict[frozenset[str], list[Fills]] = {}
    for template in (as_address(path_of(text)) for text in templates):
        can_be_listed = is_local(template) or (is_address(template) and not is_on_the_web(template))
        if names_in(template) and can_be_listed:
            files = _matches(template, base, is_own_output)
            groups.setdefault(frozenset(names_in(template)), []).extend(files)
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


def _matches(template: str, base: str, is_own_output: Callable[[str], bool]) -> list[Fills]:
    """The values in each file that fits. Wildcards count only if no name has them literally."""
    plain = _values_in(template, base, glob.escape, re.escape)
    candidates = plain or _values_in(template, base, patterns.as_glob, patterns.as_expression)
    if matches := [
        fills for path, fills in candidates.items() if not is_own_output(locate(path, base))
    ]:
        return matches
    where = "" if is_address(template) else f" in {base}"
    others = ", other than this job's own outputs" if candidates else ""
    raise PropagateError(f"no file matches {template}{where}{others}.")


def _values_in(
    template: str, base: str, as_glob: Callable[[str], str], as_expression: Callable[[str], str]
) -> dict[str, Fills]:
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
    matches = [re.fullmatch(expression, path) for path in patterns.paths_like(pattern, base)]
    return {match[0]: dict(zip(seen, match.groups(), strict=True)) for match in matches if match}
