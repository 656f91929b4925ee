"""Tell local paths from addresses and GDAL's own names, and join, split and show any of them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from propagate.errors import PropagateError
from propagate.redaction import redact

PathLike = str | os.PathLike[str]

_SCHEME = r"(?:\w+::)*[a-zA-Z][a-zA-Z0-9+]+://"
_NOT_LOCAL = re.compile(rf"/vsi\w+[/?]|{_SCHEME}|[A-Z][A-Z0-9_]+:")
_OF_GDAL_ITSELF = re.compile(r"(?:vrt|zip|tar|gzip)(?:\+\w+)?://")
_SERVER_WITHIN = re.compile(
    r"/vsi(?:curl|s3|gs|az|adls|oss|swift|hdfs|webhdfs)"
    r"|(?<![\w./])(?!(?:vrt|zip|tar|gzip|file)://)[a-z][a-z0-9+]+://"
)
_CACHES = re.compile(r"^((simple|file|block)cache::)+(?=\w+://)")
"""These links of fsspec's would serve an object's old bytes under its new version."""
_GDAL_SPELLINGS = {
    "/vsicurl/http": "http",
    "/vsis3/": "s3://",
    "/vsigs/": "gs://",
    "/vsiaz/": "az://",
}


def is_local(path: str) -> bool:
    """Whether this is a path of the file system, and not an address or one of GDAL's own names."""
    return not _NOT_LOCAL.match(path) or os.path.exists(path)


def is_address(path: str) -> bool:
    """Whether it names an object on a server or in a bucket, as s3://bucket/a.tif does."""
    return "://" in path and bool(re.match(_SCHEME, path)) and not _OF_GDAL_ITSELF.match(path)


def names_a_server(name: str) -> bool:
    """Whether a server is anywhere within a name, as in /vsizip//vsis3/bucket/a.zip/b.tif."""
    return not is_local(name) and _SERVER_WITHIN.search(name) is not None


def protocol_of(address: str) -> str:
    return re.split("::|://", address)[0].lower()


def is_on_the_web(path: str) -> bool:
    return is_address(path) and protocol_of(path) in ("http", "https")


def as_address(name: str) -> str:
    """A name with GDAL's /vsis3/ and the like spelt as everyone else has them. Others stay.

    A web address is made one word, so that its query can be found and cut from any message.
    """
    name = _CACHES.sub("", name)
    for prefix, scheme in _GDAL_SPELLINGS.items():
        if name.startswith(prefix):
            name = scheme + name.removeprefix(prefix)
    return re.sub(r"[\s'\"]", lambda match: quote(match[0]), name) if is_on_the_web(name) else name


def split_query(path: str) -> tuple[str, str]:
    """A path without its query, and the query with its `?`. Only a web address has one."""
    bare, mark, query = path.partition("?") if is_on_the_web(path) else (path, "", "")
    return bare, mark + query


def with_suffix(path: str, suffix: str) -> str:
    """A path with a suffix added to its name, before any query."""
    bare, query = split_query(path)
    return bare + suffix + query


def within(folder: str, name: str) -> str:
    """Join a name to a local or remote folder. A query, which may sign all in it, is passed on."""
    if not is_address(folder):
        return os.path.join(folder, name)
    if not name:
        return folder
    bare, query = split_query(folder)
    if is_on_the_web(folder):
        name = quote(name)
    start = bare if bare.endswith("://") else f"{bare.rstrip('/')}/"
    return f"{start}{name}{query}"


def split_folder(path: str) -> tuple[str, str]:
    """A path's folder, which keeps any query, and its last name."""
    if not is_address(path):
        return os.path.split(os.path.normpath(path))
    bare, query = split_query(path)
    folder, name = posixpath.split(bare.rstrip("/"))
    return (f"{folder}//" if folder.endswith(":") else folder) + query, name


def locate(path: str, base: str = "") -> str:
    """A path that means the same in any working directory, and so on any worker."""
    if "\0" in path or not path:
        raise PropagateError(f"{path!r} is not a file name.")
    if path.startswith("file://") and "!" not in path:  # with a !, rasterio looks in an archive
        path = path.removeprefix("file://") or "."
    if not is_local(path):
        path = as_address(path)
        is_a_store = is_address(path) and path.lower().endswith(".zarr/")
        return path.removesuffix("/") if is_a_store else path
    if is_address(base) and not os.path.isabs(path):
        bare, query = split_query(base)
        scheme, _, folder = bare.partition("://")
        return f"{scheme}://{posixpath.normpath(f'{folder}/{path}')}{query}"
    joined = os.path.join(os.getcwd(), base, os.path.expanduser(path))
    # `link/..` is not the folder that holds the link.
    return os.path.realpath(joined) if ".." in joined.split(os.sep) else os.path.abspath(joined)


def real_path(path: str) -> str:
    """One spelling for a file, whatever links or credentials lead to it."""
    if is_address(path):
        return re.sub("^s3a:", "s3:", re.sub("^gcs:", "gs:", redact(path))).rstrip("/")
    return os.path.realpath(path)


def display_name(path: str) -> str:
    """A path for messages: relative to the working folder if within it, and with no credentials."""
    if not is_local(path):
        return redact(path)
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def overlaps(path: str, others: Iterable[str]) -> bool:
    """Whether a path is one of the others under any name, lies within one, or holds one."""
    real, separator = real_path(path), "/" if is_address(path) else os.sep
    exists = os.path.exists(real)
    for other in map(real_path, others):
        if f"{real}{separator}".startswith(other + separator) or other.startswith(real + separator):
            return True
        if exists and os.path.exists(other) and os.path.samefile(real, other):
            return True
    return False


def relative_path(path: str, folder: str) -> str:
    """A path as seen from a folder, with no credentials. Whole if only one is an address."""
    if is_address(path) and is_address(folder):
        return posixpath.relpath(f"/{redact(path)}", f"/{redact(folder)}")
    if is_address(path):
        return redact(path)
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    if is_address(folder):
        return real.replace(os.sep, "/")
    try:
        return os.path.relpath(real, os.path.realpath(folder)).replace(os.sep, "/")
    except ValueError:  # on another drive
        return path


def files_under(path: str, follow_links: bool = True) -> Iterator[str]:
    """A file itself, or all that a folder holds, in a fixed order."""
    if not os.path.isdir(path):
        yield path
        return
    visited = set()
    for folder, subfolders, names in os.walk(path, followlinks=follow_links):
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(
            name
            for name in subfolders
            if os.path.realpath(os.path.join(folder, name)) not in visited
        )
        yield from (os.path.join(folder, name) for name in sorted(names))
