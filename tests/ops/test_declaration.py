import pickle
from typing import Annotated, Literal

import pytest

import propagate
from propagate.models.catalog import MODELS, model_named
from propagate.ops.declaration import Dimension, Help, Operand, declares_model, model_of
from propagate.parameters import Parameter
from propagate_cli.models import command_for


def declared(annotation):
    def model(option: annotation = None):
        """A model."""

    return model_of(declares_model(set_up=None)(model)).parameters[0]


@pytest.mark.parametrize(
    ("base", "kind"),
    [
        (Operand, "operand"),
        (bool, "flag"),
        (float, "number"),
        (Literal["a", "b"], "choice"),
        (Dimension, "dimension"),
        (Dimension | None, "dimension"),
    ],
)
def test_a_parameters_type_gives_its_kind(base, kind):
    assert declared(Annotated[base, Help("Text.")]).kind == kind


@pytest.mark.parametrize("base", [int, str, float | None, list[float]])
def test_a_type_that_is_not_understood_is_refused(base):
    with pytest.raises(TypeError, match="option has the type"):
        declared(Annotated[base, Help("Text.")])


def test_a_parameter_with_no_help_is_refused():
    with pytest.raises(TypeError, match="Annotated"):
        declared(float)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_an_ordinary_function_with_its_parameters_described(name):
    function = getattr(propagate, name)
    assert pickle.loads(pickle.dumps(function)) is function
    assert all(parameter.help in function.__doc__ for parameter in model_named(name).parameters)
    with pytest.raises(TypeError, match=rf"{name}\(\)"):
        function(no_such_keyword=1)


def test_an_annotation_in_quotes_is_understood():
    assert declared('Annotated[bool, Help("Text.")]').kind == "flag"


def test_a_flag_that_is_on_by_default_can_be_turned_off():
    model = model_named("column")._replace(parameters=(Parameter("smooth", "", "flag", True),))
    parse = command_for(model).make_context
    assert parse("column", ["-o", "o.tif"]).params["smooth"] is True
    assert parse("column", ["-o", "o.tif", "--no-smooth"]).params["smooth"] is False


def test_no_model_may_shadow_an_option_of_the_run():
    with pytest.raises(TypeError, match="--sigma"):
        command_for(model_named("column")._replace(parameters=(Parameter("sigma"),)))
