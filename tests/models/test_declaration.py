import pickle
from typing import Annotated, Literal

import pytest

import propagate
from propagate.models.catalog import MODELS
from propagate.models.declaration import Dimension, Help, Operand, declares_model, model_of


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
    assert all(parameter.help in function.__doc__ for parameter in MODELS[name].parameters)
    with pytest.raises(TypeError, match=rf"{name}\(\)"):
        function(no_such_keyword=1)
