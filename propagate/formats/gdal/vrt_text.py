"""The names of a VRT's sources, found and changed in its text before GDAL sees it."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Callable, Iterator

from propagate.paths import is_address, is_local, split_query

_SOURCE = re.compile(rb"<(SourceFilename|SourceDataset)\b([^>]*)>([^<]*)<")
_RELATIVE = re.compile(rb"""relativeToVRT\s*=\s*["']1["']""", re.IGNORECASE)

DEEPEST_NESTING = 8
"""How far VRTs within VRTs are followed. One may name itself."""


def is_vrt(path: str) -> bool:
    return split_query(path)[0].lower().endswith(".vrt")


def sources_of(path: str, depth: int = 0) -> Iterator[str]:
    """The sources of a local VRT, at any depth. Any other file has none."""
    if not (is_vrt(path) and os.path.isfile(path)) or depth > DEEPEST_NESTING:
        return
    try:
        with open(path, "rb") as file:
            names = {_name_in(match, path) for match in _SOURCE.finditer(file.read())}
    except OSError:
        return  # whatever opens it will say why
    for name in names:
        yield name
        yield from sources_of(name, depth + 1)


def with_sources_renamed(text: bytes, path: str, rename: Callable[[str], str]) -> bytes:
    """A VRT's text with its sources renamed, but for those that are relative to a remote VRT."""

    def replaced(match: re.Match[bytes]) -> bytes:
        old = _name_in(match, path)
        if is_address(path) and _RELATIVE.search(match[2]) and is_local(old):
            return match[0]
        name = html.escape(rename(old), quote=False).encode(errors="surrogateescape")
        return b"<%s%s>%s<" % (match[1], _RELATIVE.sub(b'relativeToVRT="0"', match[2]), name)

    return _SOURCE.sub(replaced, text)


def _name_in(match: re.Match[bytes], vrt: str) -> str:
    name = _unescaped(match[3].decode(errors="surrogateescape").strip())
    if is_address(vrt) or not _RELATIVE.search(match[2]):
        return name
    return beside(name, os.path.dirname(os.path.realpath(vrt)))


def _unescaped(text: str) -> str:
    """`html.unescape` alone would also take the &copy of a query for a character."""
    return re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text)


def beside(name: str, folder: str) -> str:
    """The full name of a source that is relative to its VRT's folder."""
    if '"' in name:  # as in NETCDF:"a.nc":t2m
        return re.sub(r'"(.*?)"', lambda file: f'"{os.path.join(folder, file[1])}"', name, count=1)
    return name if is_address(name) else os.path.join(folder, name)
