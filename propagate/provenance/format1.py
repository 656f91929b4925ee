"""Recipes of format 1, which knew an input by a `fingerprint` and a `decoding`.

The fingerprint covers a whole store, or else the files that GDAL lists for the input itself. So it
misses what lies behind a nested VRT, and neither of the two covers the grid. A change there shows
as wrong pixels or a wrong position when the output is verified.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import rasterio
from isal import isal_zlib

from propagate.models.derivatives import sigma_name
from propagate.paths import as_address, display_name, is_address, is_local
from propagate.provenance.recipe import Recipe
from propagate.raster.encoding import Encoding
from propagate.sources.conventions import FREEZING
from propagate.sources.field import Field
from propagate.sources.gdal_errors import reading
from propagate.sources.identity import Identity, content_crc, digest, files_under
from propagate.sources.signatures import is_store
from propagate.sources.vrt_text import sources_of
from propagate.stages.stage import Entry, Stage
from propagate.stages.stored import Stored
from propagate.stages.tree import stages_of

OTHER_READING = "its scale, offset, masks or units"
"""With the same files: a sidecar was edited, or this release reads more of the metadata."""


def what_changed_since_format1(entry: Mapping[str, object], identity: Identity) -> str | None:
    """The part of an input that differs from its entry in a recipe; None if they agree."""
    if entry["fingerprint"] != _fingerprint(_listed_files(identity.path)):
        return "its files"
    is_same = entry["decoding"] == _decoding(identity.encodings, identity.units)
    return None if is_same else OTHER_READING


def operands_in_doubt(recipe: Recipe, results: Iterable[Stage]) -> list[str]:
    """The recipe's file operands that these results are not known to decode as it did.

    The recipe's own paths are not opened: a file may have moved, and an address has lost its token.
    """
    fields = {name: one.field for name, one in stages_of(results) if isinstance(one, Stored)}
    in_doubt: list[str] = []
    with_new_units: list[str] = []
    for name, entry in recipe["operands"].items():
        if "path" not in entry:
            continue
        same, without_units = _equivalent_decodings(fields.get(name))
        if entry["decoding"] not in (same, without_units):
            in_doubt.append(name)
        elif entry["decoding"] != same:
            with_new_units.append(name)
    # A model converts one unit only against another, and `calc` converts none.
    may_convert = len(with_new_units) > 1 and recipe["model"] != "calc"
    return in_doubt + with_new_units if may_convert else in_doubt


def _equivalent_decodings(field: Field | None) -> tuple[str, str] | tuple[None, None]:
    """The `decoding` by which format 1 would give a file's values, with its units and without."""
    if field is None or field.origin is None:
        return None, None
    identity, spec = field.origin.identity, field.origin.spec
    encodings: Sequence[Encoding] = identity.encodings
    if field.has_grib_temperature:  # its codes were in °C then
        if spec.valid or spec.nodata or spec.recode:
            return None, None
        encodings = [replace(e, offset=round(e.offset + FREEZING * e.scale, 9)) for e in encodings]
    return _decoding(encodings, identity.units), _decoding(encodings, None)


def _decoding(encodings: Sequence[Encoding], units: str | None) -> str:
    return digest([[(float(e.scale), float(e.offset), e.masked) for e in encodings], units])


def _listed_files(path: str) -> list[str]:
    """The files that format 1 took an input to have. Empty if any is not a plain local file."""
    if "://" in path or any(is_address(as_address(one)) for one in sources_of(path)):
        return []
    if is_store(path):
        return [path]
    with reading(path, display_name(path)), rasterio.open(path) as dataset:
        names = [name for name in dataset.files if not name.endswith((".aux.xml", ".ovr"))]
    return names if all(is_local(name) and os.path.exists(name) for name in names) else []


def _fingerprint(paths: list[str]) -> str | None:
    if not paths:
        return None
    files = [file for path in paths for file in files_under(path, follow_links=False)]
    states = [os.stat(file) for file in files]
    size = sum(state.st_size for state in states)
    if size > 2**30:
        microseconds = " ".join(str(state.st_mtime_ns // 1000) for state in states)
        return f"{size}:mtime:{isal_zlib.crc32(microseconds.encode()):08x}"
    return f"{size}:crc32:{content_crc(files):08x}"


def upgraded(recipe: Recipe) -> Recipe:
    """The same recipe, nested as format 2 has it. Raises `KeyError` if a key is missing."""
    operands = dict(recipe["operands"])
    for operand in operands.values():
        _require_keys(operand)
    sigmas = {sigma_name(name): operands.pop(sigma_name(name)) for name in recipe.get("sigma", ())}
    entry: Entry = {
        "model": recipe["model"],
        "revision": 1,
        "options": recipe["options"],
        "operands": operands,
    }
    entry |= {key: recipe[key] for key in ("formula", "function", "relabelled") if key in recipe}
    if "gradient" in recipe:
        entry = _derived("gradient", {"by": recipe["gradient"]}, {"of": entry})
    elif "sigma" in recipe:
        entry = _derived("uncertainty", {"of": recipe["sigma"]}, {"of": entry, **sigmas})
    output = {key: recipe["output"][key] for key in ("format", "dtype", "range", "co")}
    header = {key: recipe[key] for key in ("format", "propagate", "backend")}
    return entry | {"output": output} | header


def _derived(model: str, options: Entry, operands: Entry) -> Entry:
    return {"model": model, "revision": 1, "options": options, "operands": operands}


def _require_keys(entry: Entry) -> None:
    is_file = "value" not in entry and "array" not in entry
    needed = {"path", "keys", "fingerprint", "decoding"} if is_file else set()
    if "like" in entry or "resampling" in entry:
        needed |= {"like", "resampling"}
    if missing := needed - entry.keys():
        raise KeyError(min(missing))
