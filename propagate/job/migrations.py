"""Recipes of earlier formats, from JSON to JSON. Each step raises `KeyError` for a missing key."""

from __future__ import annotations

import os

import rasterio
from isal import isal_zlib

from propagate.formats.gdal.errors import reading
from propagate.formats.gdal.vrt_text import sources_of
from propagate.formats.identity import content_crc
from propagate.formats.signatures import is_store
from propagate.node import Json, Node
from propagate.paths import as_address, display_name, files_under, is_address, is_local

_HEADER = ("format", "propagate", "meaning", "output", "backend", "job", "key_count")
_KINDS_OF_FORMAT_2 = {
    # The key that tells an entry's kind: that kind, and the key that holds its values.
    "value": ("number", None),
    "path": ("file", None),
    "array": ("array", None),
    "inside": ("polygons", None),
    "select": ("select", "from"),
    "regrid": ("regrid", "regrid"),
    "gridded": ("grid", None),
    "joined": ("join", None),
    "masked": ("mask", "masked"),
    "matched": ("match", "matched"),
    "reduced": ("reduce", "reduced"),
    "model": ("model", None),
}


def from_format_1(recipe: Json) -> Json:
    """Format 1 has one model, with any gradient or sigma beside it."""
    operands = {name: _operand_of_format_1(entry) for name, entry in recipe["operands"].items()}
    sigmas = {
        key: operands.pop(key) for key in (f"sigma {name}" for name in recipe.get("sigma", ()))
    }
    entry = _model(recipe["model"], recipe["options"], operands)
    entry |= {key: recipe[key] for key in ("formula", "function", "relabelled") if key in recipe}
    if "gradient" in recipe:
        entry = _model("gradient", {"by": recipe["gradient"]}, {"of": entry})
    elif "sigma" in recipe:
        entry = _model("uncertainty", {"of": recipe["sigma"]}, {"of": entry, **sigmas})
    header = {key: recipe[key] for key in ("propagate", "backend", *({"job"} & recipe.keys()))}
    output = {key: recipe["output"][key] for key in ("format", "dtype", "range", "co")}
    return {**entry, **header, "format": 2, "output": output}


def _model(name: str, options: Json, operands: Json) -> Json:
    return {"model": name, "revision": 1, "options": options, "operands": operands}


def _operand_of_format_1(entry: Json) -> Json:
    if "value" in entry or "array" in entry:
        return entry
    identity = {"fingerprint": entry["fingerprint"], "encoding": entry["decoding"]}
    file = {"path": entry["path"], "keys": entry["keys"], "identity": identity}
    if "like" not in entry and "resampling" not in entry:
        return file
    # Its warp placed pixels only to an eighth of one, and was wrong at some edges.
    return {"regrid": file, "revision": 0, "like": entry["like"], "resampling": entry["resampling"]}


def from_format_2(recipe: Json) -> Json:
    """Format 2 nests its entries, tells their kinds by their keys, and shares them by an `id`."""
    shared: dict[int, Node] = {}

    def node_of(entry: Json) -> Node:
        settings = dict(entry)
        if "same_as" in settings:
            return shared[settings["same_as"]]
        if "copy_of" in settings:
            return Node("copy", settings, {"values": shared[settings.pop("copy_of")]}, 1)
        kind, holder = _KINDS_OF_FORMAT_2[next((k for k in _KINDS_OF_FORMAT_2 if k in entry), "")]
        inputs = {"values": node_of(settings.pop(holder))} if holder else {}
        if kind == "model":
            inputs = {name: node_of(operand) for name, operand in settings.pop("operands").items()}
        elif kind == "array":
            models = enumerate(settings.pop("made_from", ()))
            inputs = {f"model {place}": node_of(model) for place, model in models}
        elif kind == "polygons":
            settings |= settings.pop("inside")
        elif kind == "mask":
            inputs["mask"] = node_of(settings.pop("mask"))
            kind = "area" if inputs["mask"].kind == "polygons" else kind
        elif kind == "grid":
            inputs["clouds"] = Node("clouds", settings.pop("gridded"), {}, 1)
        elif kind == "join":
            inputs["files"] = Node("files", settings.pop("joined"), {}, 1)
            for place, mask in enumerate(settings["masks"]):
                if "files" in mask:
                    inputs[f"mask {place}"] = Node("files", mask["files"], {}, 1)
                else:
                    inputs[f"mask {place}"] = node_of(mask["stage"])
            settings["masks"] = [
                {key: mask[key] for key in ("name", "keys")} for mask in settings["masks"]
            ]
        revision, number = settings.pop("revision", 1), settings.pop("id", 0)
        shared[number] = Node(kind, settings, inputs, revision)
        return shared[number]

    header = {key: recipe[key] for key in _HEADER if key in recipe}
    result = node_of({key: value for key, value in recipe.items() if key not in _HEADER})
    return {**header, "format": 3, "nodes": result.to_json()}


def _listed_files(path: str) -> list[str]:
    """The files that format 1 took an input to have. Empty if any is not a plain local file."""
    if "://" in path or any(is_address(as_address(source)) for source in sources_of(path)):
        return []
    if is_store(path):
        return [path]
    with reading(path, display_name(path)), rasterio.open(path) as dataset:
        names = [name for name in dataset.files if not name.endswith((".aux.xml", ".ovr"))]
    return names if all(is_local(name) and os.path.exists(name) for name in names) else []


def fingerprint(input_path: str) -> str | None:
    """The checksum by which a recipe of format 1 knows an input's files.

    It covers a whole store, or else the files that GDAL lists for the input itself. So it misses
    what lies behind a nested VRT, and a change there shows as wrong pixels.
    """
    if not (paths := _listed_files(input_path)):
        return None
    files = [file for path in paths for file in files_under(path, follow_links=False)]
    states = [os.stat(file) for file in files]
    size = sum(state.st_size for state in states)
    if size > 2**30:
        microseconds = " ".join(str(state.st_mtime_ns // 1000) for state in states)
        return f"{size}:mtime:{isal_zlib.crc32(microseconds.encode()):08x}"
    return f"{size}:crc32:{content_crc(files):08x}"
