import types

import pytest

import sparktf
from sparktf.training._patching import wrap


@pytest.mark.parametrize(
    ("name", "parameters", "fact"),
    [("gone", "", "library.gone is missing"), ("fit", "x y", "fit does not take x y")],
)
def test_unknown_internals_stop_with_the_tested_versions(name, parameters, fact):
    library = types.ModuleType("library")
    library.fit = stock = lambda x: x
    with pytest.raises(sparktf.SparkTFError, match=f"{fact}.\nIt is tested on TensorFlow 2"):
        wrap(library, name, parameters)
    assert library.fit is stock
