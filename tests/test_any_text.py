"""Whatever the text, a parser gives a value or a `PropagateError`; and limits refuse at once."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from propagate import PropagateError, patterns
from propagate.job.recipe import count_keys, parse_recipe
from propagate.job.replay import replay
from propagate.job.tags import read_tags
from propagate.node import Node
from propagate.ops.formula.expression import Expression
from propagate.ops.operands import parse_operand
from tests.support import ROOT, command, write

many = settings(max_examples=600)


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=10).map("".join)


NUMBERS = "0", "1", "-", ".", "e", "9" * 30, "1e999", "nan", "inf", " "
KEYS = "band", "scale", "nodata", "valid", "recode", "bits", "keep", "time", "match", "max_gap"


@many
@given(
    texts_of(
        *NUMBERS,
        *(f",{key}=" for key in KEYS),
        "a.tif",
        "[",
        "]",
        ",",
        ":",
        "/",
        "m",
        "d",
        "s3://",
        "~",
    )
)
def test_operands(text):
    with contextlib.suppress(PropagateError):
        assert parse_operand(text) is not None


@many
@given(
    texts_of(
        "*", "**", "?", "/", "{date:", "}", "%Y", "%y", "%m", "%j", "%b", "%", "a", "2020", "["
    )
)
def test_patterns(text):
    with contextlib.suppress(PropagateError):
        assert isinstance(patterns.as_glob(text), str)
        for path in ("a2020", "2020/a13", "0000", "202020202020"):
            assert (patterns.match_of(text, path) is not None) == patterns.is_match(text, path)


@many
@given(
    texts_of(
        *NUMBERS,
        "a",
        "exp(",
        "where(",
        "(",
        ")",
        ",",
        "**",
        "<<",
        "&",
        "<",
        "==",
        "+",
        "if",
        "lambda",
        "'",
        "[",
    )
)
def test_formulas(text):
    with contextlib.suppress(PropagateError):
        assert Expression(text, ["a"]).text


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.floats()
    | st.sampled_from(["", "a", "file", "calc"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["values", "a"]), inner)
    ),
    max_leaves=3,
)


def with_one_value_changed(value, data):
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 5))):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = with_one_value_changed(value[key], data)
    return value


@many
@given(st.sampled_from(["0.1.0", "0.2.0", "now"]), st.data())
def test_recipes(release, data):
    folder = ROOT / "tests/release" / release.replace("now", "0.2.0") / "out"
    output = data.draw(st.sampled_from(sorted(folder.glob("*.tif"))))
    recipe = json.loads(text := read_tags(str(output))["propagate_recipe"])
    recipe = with_one_value_changed(parse_recipe(text, "") if release == "now" else recipe, data)
    if isinstance(recipe, dict) and "key_count" in recipe:
        recipe["key_count"] = count_keys(recipe)
    with contextlib.suppress(PropagateError):
        parsed = parse_recipe(json.dumps(recipe), "o.tif")
        assert json.dumps(Node.from_json(parsed["nodes"]).to_json())
        replay(parsed, str(folder), "o.tif")


@pytest.mark.parametrize("depth", [40, 9000])
def test_the_nesting_of_geojson(depth):
    Path("p.geojson").write_text(
        '{"type":"GeometryCollection","geometries":[' * depth + "]}" * depth
    )
    assert "over 32 deep" in command(
        f"calc a a={write('a.tif', np.ones((2, 2)))} --aoi p.geojson -o t.tif", 1
    )


def test_the_stars_of_a_pattern():
    assert "limit is 12" in command(f"info {'*a' * 13}.tif", 1)


def test_the_pixels_that_res_makes():
    write("a.tif", np.ones((100, 100)))
    assert "8,589,934,592 in all" in command("calc a a=a.tif --res 0.001 -o t.tif", 1)
    command("calc a a=a.tif --res 0.001 --bounds 500000 4999999.9 500000.1 5000000 -o t.tif")
