import numpy as np
import pytest

from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation

TOP = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("a", "b", "error", "excess"),
    [
        (1.0, 1.5, 0.25, 2),
        (np.nan, np.nan, 0, 0),
        (np.inf, np.inf, 0, 0),
        (np.nan, 1.0, 9, np.inf),
        (np.inf, -np.inf, 9, np.inf),
        (np.inf, TOP, 1e32, 0),
        (np.inf, TOP / 2, 1e32, np.inf),
        (2**60, 2**60 + 1, 0, np.inf),
        (True, False, 1, 1),
    ],
)
def test_excess(a, b, error, excess):
    assert deviation(exact(np.array(a)), Bounded(np.array(b), np.array(float(error)))).excess == excess


def test_a_border_is_described():
    a, b = np.ones((1, 2, 8, 8)), np.pad(np.ones((1, 2, 6, 6)), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=0.75)
    b[0, 1, 0, 5] = 0.58
    found = deviation(exact(a), exact(b))
    assert found.share == 28 / 64
    assert found.describe() == (
        "44% of the elements differ, all on the border; the largest gap is 0.42 (1 against 0.58) at [0, 1, 0, 5]."
    )


def test_a_nan_is_described_and_left_out_of_the_relative_size():
    found = deviation(exact(np.array([1, np.nan, 1])), exact(np.ones(3)))
    assert found.describe() == "1 of 3 elements differs; 1 is NaN on one side only, such as NaN against 1 at [1]."
    assert found.relative == 0


def test_a_mask_does_not_hide_that_bounds_are_vacuous(draw):
    x = np.concatenate([draw(100), np.full(300, -1e9)])
    assert deviation(exact(x), Bounded(x, np.full(400, 10.0))).vacuous == 0.25


def test_empty_tensors_agree():
    found = deviation(exact(np.zeros((0, 3))), exact(np.zeros((0, 3))))
    assert (found.agrees, found.share, found.relative, found.vacuous) == (True, 0, 0, 0)
