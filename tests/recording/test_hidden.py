import inspect
import os

import numpy as np
import pytest
import torch
from torch import nn

from onnxdiff.errors import NotEvaluable


def extension(function, *tensors):
    """Computes where no mode can see it, as a C++ extension does."""
    with torch._C.DisableTorchFunction():
        return function(*tensors)


def hidden_calls(capture):
    return [call for call in capture.calls if "outside" in (call.opaque_reason or "")]


def test_numpy_is_a_call_at_its_line_that_replays_on_other_values(run, layer, x):
    def squash(_, x):
        y = torch.from_numpy(np.arctan((x + 1).detach().numpy()))
        return y * 2

    recording = run(nn.Sequential(nn.Linear(4, 4), layer(squash)), x)
    (call,) = hidden_calls(recording.capture)
    assert (call.place.module, call.place.line) == ("1", inspect.getsourcelines(squash)[1] + 1)
    np.testing.assert_array_equal(recording.replay(call.index, [x.numpy()])[0], np.arctan(x.numpy()))
    with pytest.raises(NotEvaluable, match="recorded shapes"):
        recording.replay(call.index, [x.numpy()[:1]])


def test_each_of_several_has_only_its_own_inputs(run, layer, x):
    def body(_, x):
        first = torch.from_numpy(np.sin(x.numpy())) + 1
        table = torch.from_numpy(np.ones(4, np.float32)) * first
        second, third = map(torch.from_numpy, np.modf(table.numpy()))
        return second + third

    capture = run(layer(body), x).capture
    product = capture.calls[3].outputs
    assert [call.inputs for call in hidden_calls(capture)] == [(capture.inputs["0"],), (), product, product]


def test_a_table_built_in_numpy_has_no_inputs(run, layer, x):
    recording = run(layer(lambda _, x: x.exp() + torch.FloatTensor(np.arange(4.0))), x)
    (call,) = hidden_calls(recording.capture)
    assert call.inputs == ()
    assert recording.replay(call.index, [])[0].tolist() == [0, 1, 2, 3]


def test_an_array_can_pass_between_layers(run, layer, x):
    model = nn.Sequential(layer(lambda _, x: x.numpy() + 1), layer(lambda _, array: torch.from_numpy(array * 2)))
    recording = run(model, x)
    (call,) = recording.capture.calls
    assert recording.replay(call.index, [np.ones((3, 4), np.float32)])[0].max() == 4


def test_an_extension_takes_the_unused_values_and_parameters_that_it_depends_on(run, layer, x):
    def body(self, x):
        later = x.cos()
        return extension(torch.mul, x.sin(), self.scale) + later

    model = layer(body, scale=nn.Parameter(torch.full((4,), 2.0)), idle=nn.Parameter(torch.ones(1)))
    recording = run(model, x)
    (call,) = hidden_calls(recording.capture)
    assert call.inputs == (*recording.capture.calls[1].outputs, "scale")
    np.testing.assert_array_equal(recording.replay(call.index, [x.numpy(), np.full(4, 5.0)])[0], x * 5)
    assert model.scale.tolist() == [2] * 4


def test_an_extension_falls_back_on_the_layers_inputs(run, layer, x):
    capture = run(layer(lambda _, x: x.cos() + extension(torch.sin, x)), x).capture
    assert [call.inputs for call in hidden_calls(capture)] == [(capture.inputs["0"],)]


def test_another_branch_is_not_evaluable(run, layer, x):
    def body(_, x):
        array = x.numpy()
        return torch.from_numpy(array * 2).sin() if array.max() < 100 else x.cos()

    with pytest.raises(NotEvaluable, match="another branch"):
        run(layer(body), x).replay(0, [x.numpy() + 1000])


def test_code_that_never_repeats_is_not_evaluable(run, layer, x):
    recording = run(layer(lambda _, x: torch.from_numpy(x.numpy() + np.array(list(os.urandom(4))))), x)
    with pytest.raises(NotEvaluable, match="another result"):
        recording.replay(0, [x.numpy()])
