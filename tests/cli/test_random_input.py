import numpy as np
import pytest

from onnxdiff import OnnxdiffError
from onnxdiff.cli.random_input import with_random_inputs
from onnxdiff.core.inputs import Inputs


def test_shapes_dtypes_and_ranges():
    drawn = with_random_inputs(Inputs(("first",)), ["8x300", "99:bfloat16:-1.5..-.5", "ids=99:int64:3..5"], 0)
    first, normal, uniform = drawn.args
    assert (first, normal.shape, normal.dtype) == ("first", (8, 300), np.float32) and 0.9 < normal.std() < 1.1
    assert uniform.dtype.name == "bfloat16" and -1.5 <= uniform.min() < uniform.max() <= -0.5
    assert set(drawn.kwargs["ids"].tolist()) == {3, 4, 5}


def test_the_seed_decides():
    (a, b), (again, _), (other, _) = (with_random_inputs(Inputs(), ["9", "9"], seed).args for seed in (0, 0, 1))
    assert (a == again).all() and (a != b).all() and (a != other).all()


@pytest.mark.parametrize(
    "option", ["8,3", "8x", "4:int64", "4:flaot", "4:str", "4:float32:1..0", "4:uint8:0..300", "4:float32:0..inf"]
)
def test_a_bad_one_shows_the_form(option):
    with pytest.raises(OnnxdiffError, match="as in 8x3x224x224"):
        with_random_inputs(Inputs(), [option], 0)
