import math
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from propagate import PropagateError
from propagate.conventions.spec import Constant, FileSpec, file_spec, file_spec_from_keywords
from propagate.ops.operands import parse_operand
from propagate.redaction import redact

INF = math.inf


@pytest.mark.parametrize(
    ("text", "value", "units"),
    [
        ("0.05", 0.05, None),
        ("-1e-3", -0.001, None),
        ("40deg", 40, "deg"),
        ("0.65eV", 0.65, "eV"),
        ("1e3eV", 1000, "eV"),
        (" 0.3 dB/m ", 0.3, "dB/m"),
        ("0.05 1/m", 0.05, "1/m"),
        ("0.05/m", 0.05, "/m"),
        ("2 m-1", 2, "m-1"),
        ("20°C", 20, "°C"),
        ("[0.05, 0.08] 1/m", (0.05, 0.08), "1/m"),
        ("[1,2,3]", (1, 2, 3), None),
    ],
)
def test_a_number_is_parsed_with_its_unit_and_survives_printing(text, value, units):
    assert parse_operand(text) == Constant(value, units)
    assert parse_operand(str(Constant(value, units))) == Constant(value, units)


@pytest.mark.parametrize("name", ["2020.tif", "2020_lai.tif", "10m/b4.tif", "1e5.nc", "2020-01-01"])
def test_a_name_that_starts_with_digits_is_a_file(name):
    assert parse_operand(name) == FileSpec(os.path.abspath(name))


def test_every_key_means_the_same_as_text_and_as_a_keyword():
    text = "a.tif,band=2:4,var=v,scale=1e-4,offset=-0.1,nodata=0,nodata=249:255,nodata=none"
    spec = parse_operand(text + ",valid=0:,recode=253:0,clip=:7.5,units=m")
    keys = {"band": (2, 4), "var": "v", "scale": 1e-4, "offset": -0.1, "units": "m"}
    keys |= {
        "nodata": [0, (249, 255), "none"],
        "valid": (0, None),
        "recode": {253: 0},
        "clip": (None, 7.5),
    }
    assert spec == file_spec_from_keywords(spec.path, keys) == file_spec(spec.path, spec.keys())
    assert (spec.nodata, spec.valid, spec.clip) == (
        ((0, 0), (249, 255), None),
        (0, INF),
        (-INF, 7.5),
    )


@pytest.mark.parametrize("name", ["a,b.tif", "a,units=m.tif", "é ü, 2.tif", "3m"])
def test_a_file_that_exists_keeps_its_whole_name(name):
    open(name, "w").close()
    assert parse_operand(name) == FileSpec(os.path.abspath(name))
    assert parse_operand(f"{name},band=2") == FileSpec(os.path.abspath(name), band=(2, 2))


def test_a_url_keeps_its_query_and_gives_up_its_keys():
    url = "https://example.org/a.tif?list=1,2&sig=SECRET"
    spec = parse_operand(f"{url},units=m")
    assert (spec.path, spec.units) == (url, "m")
    assert "SECRET" not in f"{spec.name} {spec!r}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0,05", "decimal comma"),
        ("0,3dB/m", "decimal comma"),
        ("[0,05, 0,08]", "decimal comma"),
        ("[0,05,0,08]", "decimal comma"),
        ("a.tif,scale=0,1", "decimal comma"),
        ("0.051/m", "ambiguous"),
        ("[1, 2", "closing"),
        ("[]", "not a number"),
        ("a.tif,unit=m", "Did you mean 'units'"),
        ("a.tif,band=0", "from 1"),
        ("a.tif,band=3:2", "from 1"),
        ("a.tif,valid=5:1", "empty"),
        ("a.tif,valid=5", "range"),
        ("a.tif,scale=0", "erase"),
        ("a.tif,scale=1,scale=2", "twice"),
        ("a.tif,recode=3", "CODE:VALUE"),
        ("", "empty"),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(PropagateError, match=words):
        parse_operand(text)


FRAGMENTS = [
    "a.tif",
    ",",
    "=",
    ":",
    "[",
    "]",
    " ",
    "1",
    "0.5",
    "-",
    "e",
    "9" * 400,
    "nan",
    "inf",
    "/",
    "~",
]
FRAGMENTS += [f",{key}=" for key in FileSpec.__dataclass_fields__] + [
    "none",
    "dB",
    "https://",
    "\0",
]


@settings(max_examples=1500)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join))
def test_any_text_is_an_operand_or_a_propagate_error(text):
    try:
        operand = parse_operand(text)
    except PropagateError:
        return
    if isinstance(operand, FileSpec):
        assert file_spec(operand.path, operand.keys()).keys() == operand.keys()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "cannot read https://me:pw@host/a.tif?sig=x&y=2: gone",
            "cannot read https://host/a.tif: gone",
        ),
        ("'/vsicurl?url=http%3A//h&header.Key=x'", "'/vsicurl'"),
        ("Did you mean 'm'? Valid: m", "Did you mean 'm'? Valid: m"),
    ],
)
def test_credentials_are_cut_from_messages(text, expected):
    assert redact(text) == str(PropagateError(text)) == expected
