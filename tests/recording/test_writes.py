"""A capture's calls, replayed in order on another input, must compute what the model does."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional as F


def in_place(_, x):
    y = (x * 2).relu_()
    y += x
    return F.relu(y.add_(y), inplace=True)


def view_then_base(_, x):
    y = x * 2
    y[1].neg_()
    y.T[::2].mul_(3)
    return y + 1


def base_then_view(_, x):
    y = x * 2
    column = y[:, 1]
    y.sub_(1)
    return column * 2, y


def augmented_item(_, x):
    y = x.clone()
    y[1:] += x[:-1]
    y[0, 0] = 7
    return y


def write_that_changes_nothing_here(_, x):
    y = x.abs().max() * 0 + x
    y[y > 5] = 0
    y[0].clamp_(max=5)
    return y


def into_uninitialised(_, x):
    y = torch.empty(4, 4)
    torch.add(x, 1, out=y[:3])
    y[3].copy_(x[0])
    return y


def overlapping_operands(_, x):
    y = x.clone()
    row = y[0]
    y.add_(y[1].clone()).mul_(y)
    return row, y.unsqueeze_(0)


def through_data(_, x):
    y, z = x.clone(), x.clone()
    y.data.mul_(2)
    z.data = y + 1
    return y, z * 2


def through_numpy(_, x):
    y = x * 2
    y.numpy()[0] *= 3
    return y + 1, y


def numpy_in_a_row(_, x):
    y = torch.from_numpy(np.sin(x.numpy())) + 1
    return torch.tensor((y * 2).numpy().cumsum(1)) + torch.tensor(x.tolist())


@pytest.mark.parametrize(
    "body",
    [
        in_place,
        view_then_base,
        base_then_view,
        augmented_item,
        write_that_changes_nothing_here,
        into_uninitialised,
        overlapping_operands,
        through_data,
        through_numpy,
        numpy_in_a_row,
    ],
)
def test_the_calls_compute_the_model(run, layer, x, body):
    recording = run(layer(body), x)
    capture, other = recording.capture, x.flip(0) * 10
    values = {capture.inputs["0"]: other.numpy()}
    for call in capture.calls:
        recorded = recording.replay(call.index, [capture.tensors[name] for name in call.inputs])
        for name, array in zip(call.outputs, recorded, strict=True):
            np.testing.assert_array_equal(array, capture.tensors[name])
        values |= zip(call.outputs, recording.replay(call.index, [values[name] for name in call.inputs]), strict=True)
    expected = body(None, other)
    for name, tensor in zip(
        capture.outputs.values(), [expected] if torch.is_tensor(expected) else expected, strict=True
    ):
        np.testing.assert_array_equal(values[name], tensor)
    assert capture.remarks == ()


@pytest.mark.parametrize("body", [view_then_base, base_then_view, through_data])
def test_a_write_through_a_view_has_a_fragment_and_the_writers_place(run, layer, x, body):
    capture = run(layer(body), x).capture
    producers = {name: call for call in capture.calls for name in call.outputs}
    carried = [call for call in capture.calls if call.place.op.endswith("through a view")]
    assert carried
    for call in carried:
        assert call.place.line == producers[call.inputs[1]].place.line
        feeds = {
            each.name: capture.tensors[name]
            for each, name in zip(call.fragment.model.graph.input, call.inputs, strict=True)
        }
        (result,) = onnxruntime.InferenceSession(call.fragment.data).run(None, feeds)
        np.testing.assert_array_equal(result, capture.tensors[call.outputs[0]])


def test_a_write_beside_a_view_leaves_it_alone(run, layer, x):
    def body(_, x):
        even, odd = x[:, ::2], x[:, 1::2]
        even.neg_()
        return odd

    assert len(run(layer(body), x).capture.calls) == 3


def test_a_call_that_hands_back_its_operand_makes_a_value_of_its_own(run, layer, x):
    dropout, add = run(layer(lambda _, x: x.contiguous().float() + F.dropout(x, training=False)), x).capture.calls
    assert add.inputs == (*dropout.inputs, *dropout.outputs)
