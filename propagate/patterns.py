"""Paths that stand for many files: `*`, `**`, `?` and `{date:FORMAT}`."""

from __future__ import annotations

import datetime
import functools
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from propagate.errors import PropagateError
from propagate.paths import (
    display_name,
    is_address,
    is_local,
    is_on_the_web,
    real_path,
    split_folder,
    within,
)

MAX_STARS = 12
"""The ways in which a pattern can match a name multiply with each."""

_WILDCARD = re.compile(r"(\*+|\?|\{date:[^{}]*\})")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DIRECTIVES = {
    "Y": r"\d{4}",
    **dict.fromkeys("ymdHMS", r"\d\d"),
    "j": r"\d{3}",
    "b": f"(?i:{'|'.join(_MONTHS)})",
}
_SIDECARS = (".aux.xml", ".ovr", ".msk")
_SEPARATORS = re.escape("/" + os.sep)

_FIELDS_OF_A_DATE = ("Yy", "mb", "dj", "H", "M", "S")
"""The directives that give each, from the year down."""

Parts = tuple[tuple[str, str], ...]
"""Each directive of a date, with the text that it matched."""


class _Token(NamedTuple):
    kind: Literal["text", "*", "**", "?", "directive"]
    text: str = ""
    """The plain text, or the directive's letter. A `**` stands for folders with their slashes."""


class Match(NamedTuple):
    """A file that a pattern stands for."""

    path: str
    date: tuple[int, ...] | None
    """The year, month and so on, as far as its name says."""


def is_pattern(path: str) -> bool:
    """Whether a path has wildcards. A file or folder with them in its own name is itself."""
    if is_on_the_web(path):  # a ? begins its query
        return "{date:" in path
    can_be_listed = is_local(path) or is_address(path)
    has_wildcard = _WILDCARD.search(_split_at_plain_folder(path)[1]) is not None
    return has_wildcard and can_be_listed and not os.path.lexists(path)


def _split_at_plain_folder(path: str) -> tuple[str, str]:
    """The deepest folder on a path whose name only looks like a pattern, and the rest.

    The working folder or a job's may be one, and is then no part of the pattern that it precedes.
    """
    end = 0
    while os.path.isabs(path) and (wildcard := _WILDCARD.search(path, end)):
        separator = path.find(os.sep, wildcard.start())
        if separator < 0 or not os.path.isdir(path[:separator]):
            break
        end = separator
    return path[:end], path[end:]


def matches(pattern: str) -> list[Match]:
    """The files that a pattern stands for, in order of name. It is an error if there are none."""
    is_dated = "{date:" in _split_at_plain_folder(pattern)[1]
    if is_dated and _directives_in(pattern).isdisjoint({"Y", "y"}):
        raise PropagateError(f"in {display_name(pattern)}, the date needs a year: %Y or %y.")
    near = sorted(paths_like(as_glob(pattern)))
    matched = [
        match
        for path in near
        if not path.endswith(_SIDECARS) and (match := match_of(pattern, path))
    ]
    if not matched:
        hint = f" For example, the date does not fit {os.path.basename(near[0])}." if near else ""
        raise PropagateError(f"no file matches {display_name(pattern)}.{hint}")
    return matched


def paths_like(glob_pattern: str, base: str | None = None) -> list[str]:
    """As `glob.glob`, on a disk or in a bucket."""
    if not is_address(glob_pattern):
        return glob.glob(glob_pattern, root_dir=base, recursive=True)
    from propagate.storage.lookup import matching  # not on the way to `--help`

    return matching(glob_pattern)


def as_glob(pattern: str) -> str:
    """A glob pattern that matches all that this one does, and maybe more."""
    by_kind = {"*": "*", "**": "**/", "?": "?", "directive": "*"}
    parts = [by_kind.get(kind) or glob.escape(text) for kind, text in _tokens(pattern)]
    return "".join(
        part for before, part in itertools.pairwise(["", *parts]) if not before == part == "*"
    )


def as_expression(pattern: str) -> str:
    """A pattern as a regular expression with no groups."""
    by_kind = {"*": f"[^{_SEPARATORS}]*?", "?": f"[^{_SEPARATORS}]"}
    by_kind["**"] = f"(?:[^{_SEPARATORS}]+[{_SEPARATORS}])*"
    return "".join(
        _DIRECTIVES[text] if kind == "directive" else by_kind.get(kind) or _as_literal(text)
        for kind, text in _tokens(pattern)
    )


def _as_literal(text: str) -> str:
    return re.escape(_with_slashes(text)).replace("/", f"[{_SEPARATORS}]")


def is_match(pattern: str, path: str) -> bool:
    return re.fullmatch(as_expression(pattern), path) is not None


def _with_slashes(text: str) -> str:
    """On Windows either may be typed, and a listing gives backslashes."""
    return text.replace(os.sep, "/")


def first_that_would_match(patterns: Iterable[str], paths: Iterable[str]) -> str | None:
    """The first path that a pattern would find once it is written, whatever links lead to it."""
    by_folder: dict[str, dict[str, str]] = {}
    for path in paths:
        folder, name = split_folder(path)
        by_folder.setdefault(real_path(folder), {})[name] = path
    for pattern in dict.fromkeys(patterns):
        expression = re.compile(as_expression(pattern))
        for real, spelt in _folders_as_spelt(pattern, by_folder):
            for name, path in by_folder[real].items():
                if expression.fullmatch(within(spelt, name)):
                    return path
    return None


def _folders_as_spelt(pattern: str, real_folders: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each of these folders that a pattern may lead into, and the name that it has there."""
    fixed = itertools.takewhile(lambda token: token.kind == "text", _tokens(pattern))
    root = split_folder("".join(token.text for token in fixed) + "_")[0]
    real_root = real_path(root)
    for real in real_folders:  # which need not exist yet
        if real.startswith(real_root):
            yield real, root + real.removeprefix(real_root)
    if is_local(pattern):  # a link may also lie below the first wildcard
        for spelt in glob.glob(os.path.dirname(as_glob(pattern)), recursive=True):
            if (real := real_path(spelt)) in real_folders:
                yield real, spelt


def match_of(pattern: str, path: str) -> Match | None:
    """A path with the date that a pattern finds in it. None if it does not match."""
    if not is_match(pattern, path):
        return None
    if not _directives_in(pattern):
        return Match(path, None)
    tokens = _tokens(pattern)
    readings = set(_readings(tokens, path, 0, strictly=True))
    if not readings:
        readings = set(_readings(tokens, path, 0, strictly=False))
    dates = sorted({date for parts in readings for date in _dates_in(parts)})
    shown = display_name(path)
    if not dates:
        digits = "".join(text for _, text in min(readings))
        raise PropagateError(f"the name {shown} has {digits} where the pattern wants a date.")
    if len(dates) > 1:
        both = " and ".join("-".join(f"{number:02}" for number in date) for date in dates[:2])
        raise PropagateError(
            f"the name {shown} gives two dates, {both}. Spell out more of the name around "
            "{date:...}, to say which is meant."
        )
    return Match(path, dates[0])


def _directives_in(pattern: str) -> set[str]:
    return {text for kind, text in _tokens(pattern) if kind == "directive"}


def _tokens(pattern: str) -> tuple[_Token, ...]:
    folder, rest = _split_at_plain_folder(pattern)
    return (_Token("text", folder), *_parsed(rest)) if folder else _parsed(rest)


@functools.lru_cache(maxsize=64)
def _parsed(pattern: str) -> tuple[_Token, ...]:
    tokens: list[_Token] = []
    # A ** that begins a name, as in **.tif, also stands for that name's start.
    pattern = re.sub(rf"(?<![^{_SEPARATORS}])\*{{2,}}(?![*{_SEPARATORS}])", "**/*", pattern)
    # Splitting at a group gives the text between matches and the matches, in turn.
    for position, part in enumerate(_WILDCARD.split(pattern)):
        if position % 2 == 0:
            follows_folders = tokens[-1:] == [_Token("**")]
            tokens.append(_Token("text", part[1:] if follows_folders else part))
        elif part.startswith("**") and _begins_a_name(tokens):
            tokens.append(_Token("**"))
        elif part.startswith("*"):
            tokens.append(_Token("*"))
        elif part == "?":
            tokens.append(_Token("?"))
        else:
            pieces = re.split("%(.?)", part.removeprefix("{date:").removesuffix("}"))
            tokens += [_Token("directive" if k % 2 else "text", p) for k, p in enumerate(pieces)]
    if (count := sum(kind in ("*", "**") for kind, _ in tokens)) > MAX_STARS:
        raise PropagateError(
            f"{display_name(pattern)} has {count} stars, and the limit is {MAX_STARS}. One * can "
            "stand for several parts of a name, and ** for several folders."
        )
    directives = [text for kind, text in tokens if kind == "directive"]
    if strange := [text for text in directives if text not in _DIRECTIVES]:
        raise PropagateError(
            f"in {display_name(pattern)}, %{strange[0]} is no part of a date. Use "
            f"{', '.join(f'%{name}' for name in _DIRECTIVES)}, as in {{date:%Y%m%d}}."
        )
    return tuple(token for token in tokens if token != _Token("text", ""))


def _begins_a_name(before: list[_Token]) -> bool:
    *earlier, (_, text) = before
    return text.endswith(("/", os.sep)) or not (text or (earlier and earlier[-1].kind != "**"))


def _readings(tokens: tuple[_Token, ...], path: str, start: int, strictly: bool) -> Iterator[Parts]:
    """The parts of the date, for every way in which the tokens match the path from `start` on.

    `strictly`, a `*` before a date does not end amid a run of digits.
    """
    if not tokens:
        if start == len(path):
            yield ()
        return
    (kind, text), rest = tokens[0], tokens[1:]
    if kind == "*":
        is_before_date = strictly and bool(rest) and rest[0].kind == "directive"
        rest_of_name = re.split(f"[{_SEPARATORS}]", path[start:])[0]
        for end in range(start, start + len(rest_of_name) + 1):
            if not (is_before_date and end > start and path[end - 1].isdigit()):
                yield from _readings(rest, path, end, strictly)
    elif kind == "**":
        separators = re.compile(f"[{_SEPARATORS}]").finditer(path, start)
        for end in (start, *(separator.end() for separator in separators)):
            yield from _readings(rest, path, end, strictly)
    elif kind == "?":
        yield from _readings(rest, path, start + 1, strictly)
    elif kind == "text":
        if _with_slashes(path).startswith(_with_slashes(text), start):
            yield from _readings(rest, path, start + len(text), strictly)
    elif match := re.compile(_DIRECTIVES[text]).match(path, start):
        for parts in _readings(rest, path, match.end(), strictly):
            yield ((text, match[0]), *parts)


def _dates_in(parts: Parts) -> list[tuple[int, ...]]:
    """The date by the first of each directive, and by the last. Empty if either is no date."""
    dates = []
    for texts in (dict(parts), dict(reversed(parts))):
        try:
            date = datetime.datetime.strptime(
                " ".join(texts.values()), " ".join(f"%{k}" for k in texts)
            )
        except ValueError:
            return []
        if "j" in texts and int(texts["j"]) != date.timetuple().tm_yday:  # 366 in a common year
            return []
        count = max(k for k, names in enumerate(_FIELDS_OF_A_DATE, 1) if texts.keys() & set(names))
        dates.append(tuple(date.timetuple())[:count])
    return dates
