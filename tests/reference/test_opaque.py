import numpy as np
import pytest
import torch
from torch.nn import functional

from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.opaque import bound_opaque


def bounded(function, *inputs, wide=True):
    def run(arrays):
        if not wide and arrays[0].dtype == np.float64:
            raise NotEvaluable("no float64 kernel")
        return (np.asarray(function(*map(torch.tensor, arrays))),)

    return bound_opaque(run, [*map(exact, inputs)], [x.dtype.name for x in inputs])[0]


def truth(function, *inputs):
    return exact(function(*(torch.tensor(x).double() for x in inputs)).numpy())


def channels_last(x, w):
    return functional.conv2d(x.permute(0, 3, 1, 2), w, padding=1)


def lstm(x, w, r):
    state = x.new_zeros(1, 2, 32)
    return torch.lstm(x, (state, state), [w, r], False, 1, 0.0, False, False, False)[0]


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.parametrize(
    ("function", "shapes", "scale"),
    [
        (channels_last, [(1, 10, 10, 256), (8, 256, 3, 3)], 1e-7),
        (channels_last, [(1, 10, 10, 256), (8, 256, 3, 3)], 1e4),
        (lstm, [(200, 2, 16), (128, 16), (128, 32)], 0.2),
        (lambda x: x.median(1).values, [(20, 51)], 1),
    ],
)
def test_an_honest_call_is_inside_and_a_scaled_one_outside(draw, function, shapes, scale, wide):
    inputs = [draw(*shape, scale=scale) for shape in shapes]
    found, expected = bounded(function, *inputs, wide=wide), truth(function, *inputs)
    assert deviation(found, expected).excess < 0.5
    assert not deviation(found, exact(expected.value * (1 + 1e-4))).agrees


@pytest.mark.parametrize("wide", [True, False])
def test_a_sequential_average_of_a_flat_map(wide):
    x = np.full(224 * 224, 0.7, "f")
    found = bounded(lambda x: np.cumsum(x.numpy())[-1] / len(x), x, wide=wide)
    assert deviation(found, truth(torch.mean, x)).agrees


def test_softplus_in_its_tail(draw):
    x = draw(500) - 12
    found = bounded(lambda x: torch.log(1 + torch.exp(2 * x)) / 2, x)
    assert deviation(found, truth(lambda x: functional.softplus(x, beta=2), x)).agrees


def test_the_two_gelus_differ(draw):
    x = draw(500)
    assert (
        deviation(bounded(functional.gelu, x), bounded(lambda x: functional.gelu(x, approximate="tanh"), x)).excess > 10
    )


def test_a_float32_fault_is_not_excused_by_its_own_gap(draw):
    def one_pass(x):
        return (x - x.mean()) / ((x * x).mean() - x.mean() ** 2).sqrt()

    x = draw(576, scale=0.3) + 300
    assert not deviation(bounded(one_pass, x), truth(one_pass, x)).agrees
