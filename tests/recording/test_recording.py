import inspect
import pickle
import random
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from onnxdiff.errors import NotEvaluable, OnnxdiffError

Pair = namedtuple("Pair", "left right")
GLOBAL = torch.arange(4.0)


@dataclass(frozen=True)
class Box:
    item: object


def test_nested_inputs_and_outputs_have_paths(run, layer, x):
    model = layer(lambda _, a, b, *, mask: {"y": [a + 1, Pair(b["boxes"] * 2, None)], "z": Box(mask.item - 1)})
    capture = pickle.loads(pickle.dumps(run(model, x, {"boxes": x + 1}, mask=Box(x + 2)).capture))
    assert list(capture.inputs) == ["0", "1.boxes", "mask.item"]
    assert list(capture.outputs) == ["y.0", "y.1.left", "z.item"]
    np.testing.assert_array_equal(capture.tensors[capture.outputs["y.1.left"]], (x + 1) * 2)
    assert capture.tensors.keys() == capture.values.keys()
    assert capture.remarks == ()


def test_arrays_and_numbers_are_outputs_and_other_objects_get_a_remark(run, layer, x):
    capture = run(layer(lambda _, x: (x.numpy() * 2, x.sum().item(), object())), x).capture
    np.testing.assert_array_equal(capture.tensors[capture.outputs["0"]], x * 2)
    assert capture.tensors[capture.outputs["1"]] == x.sum().item()
    assert all(call.inputs for call in capture.calls)
    assert [remark.message[:22] for remark in capture.remarks] == ["The object in output.2"]


def test_a_result_without_tensors_is_an_error(run, layer, x):
    with pytest.raises(OnnxdiffError, match="no tensor"):
        run(layer(lambda _, x: None), x)


def test_the_models_exception_passes_through_and_its_state_is_restored(run, layer, x):
    def body(self, x):
        self.total += 1
        raise KeyError("mine")

    model = layer(body, total=torch.zeros(1))
    with pytest.raises(KeyError, match="mine"):
        run(model, x)
    assert model.total == 0


def test_the_model_and_its_inputs_are_left_as_they_were(run, layer, x):
    def body(self, x):
        self.runs += 1
        self.seen = self.seen + 1
        return self.norm(x.mul_(2)) * self.runs + self.seen

    model, before = layer(body, runs=0, norm=nn.BatchNorm1d(4)), x.clone()
    model.register_buffer("seen", torch.zeros(()))
    capture = run(model, x, train=True).capture
    assert capture.remarks == ()
    assert (model.runs, model.seen, model.norm.num_batches_tracked) == (0, 0, 0)
    assert torch.equal(x, before)
    assert not model.norm.running_mean.any()
    assert not capture.tensors["norm.running_mean"].any()
    assert capture.tensors[capture.state["seen"]] == 1
    np.testing.assert_allclose(capture.tensors[capture.state["norm.running_mean"]], 0.2 * x.mean(0), rtol=1e-5)
    assert "norm.weight" not in capture.state


def test_an_argument_that_the_model_changes_is_copied_for_each_run(run, layer, x):
    def body(_, x, cache):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys

    cache = SimpleNamespace(keys=x + 1)
    capture = run(layer(body), x, cache).capture
    assert (len(capture.calls), capture.remarks, len(cache.keys)) == (1, (), 3)


def test_an_attribute_may_contain_itself(run, layer, x):
    tree = {"children": []}
    tree["children"].append({"parent": tree, "scale": x + 1})
    (call,) = run(layer(lambda self, x: x * self.tree["children"][0]["scale"], tree=tree), x).capture.calls
    assert call.inputs[1] == "tree.children.0.scale"


def test_a_gradient_taken_in_the_forward_is_replayed_with_the_calls_that_led_to_it(run, layer, x):
    def body(_, x):
        return torch.autograd.grad(x.requires_grad_().square().sum(), x, materialize_grads=True)

    recording = run(layer(body), x)
    capture, call = recording.capture, recording.capture.calls[-1]
    np.testing.assert_array_equal(capture.tensors[call.outputs[0]], 2 * x)
    assert capture.values[capture.inputs["0"]].requires_grad
    (gradient,) = recording.replay(call.index, [2 * capture.tensors[name] for name in call.inputs])
    np.testing.assert_array_equal(gradient, 4 * x)


def test_lazy_layers_keep_the_parameters_that_they_build(run, x):
    model = nn.LazyLinear(2)
    capture = run(model, x).capture
    np.testing.assert_array_equal(capture.tensors["weight"], model.weight.detach())
    assert len(capture.calls) == 1


def test_random_calls_draw_the_same_on_replay(run, layer, x):
    model = layer(lambda self, x: self.drop(x) + random.random() + np.random.rand(), drop=nn.Dropout())
    recording = run(model, x, train=True)
    capture, state = recording.capture, torch.get_rng_state()
    assert [call.random for call in capture.calls] == [True, False, False]
    assert capture.remarks == ()
    np.testing.assert_array_equal(recording.replay(0, [x.numpy()])[0], capture.tensors[capture.calls[0].outputs[0]])
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_never_repeats_gets_a_remark(run, layer, x):
    generator = torch.Generator().manual_seed(0)
    capture = run(layer(lambda _, x: x + torch.rand(4, generator=generator)), x).capture
    assert capture.calls[0].random
    assert "Two plain runs differ too" in capture.remarks[0].message


def test_a_path_that_recording_turns_off_gets_a_remark(run, layer, x):
    capture = run(layer(lambda _, x: x * 0 + 3 * torch.overrides.has_torch_function((x,))), x).capture
    assert "up to 3 apart" in capture.remarks[0].message
    assert "fast path" in capture.remarks[0].message


def test_a_model_that_needs_gradients_off_still_runs(run, layer, x):
    capture = run(layer(lambda self, x: torch.from_numpy(self.fc(x).numpy() * 2), fc=nn.Linear(4, 2)), x).capture
    assert "gradients off" in capture.remarks[0].message


def test_tensors_older_than_the_run_are_constants(run, layer, x):
    model = layer(lambda self, x: x * self.tables["scale"] + GLOBAL, tables={"scale": x + 1, "idle": x + 2})
    capture = run(model, x).capture
    constants = [name for name, value in capture.values.items() if value.kind == "constant"]
    assert constants == [call.inputs[1] for call in capture.calls] == ["tables.scale", "constant:0"]


def test_readouts(run, layer, x):
    capture = run(layer(lambda _, x: x * 0.5 / float(x.max()) if x.abs().sum() > 0 else x), x).capture
    assert [(each.place.op, each.before_call) for each in capture.readouts] == [("bool", 3), ("float", 5)]
    assert [call.index for call in capture.calls if call.follows_readout] == [5]


def test_places(run, layer, x):
    def body(self, x):
        return self.block(x)

    (call,) = run(layer(body, block=nn.Sequential(nn.ReLU())), x).capture.calls
    line = inspect.getsourcelines(body)[1] + 1
    assert (call.place.module, call.place.file, call.place.line) == ("block.0", __file__, line)


def test_activations_die_as_in_a_plain_run(run, layer, x):
    alive = []

    def body(_, x):
        first = weakref.ref(x := x + 1)
        for _ in range(20):
            x = x + 1
        alive.append(first() is not None)
        return x

    calls = run(layer(body), x).capture.calls
    assert alive == [False, False]
    assert [call.inputs for call in calls[1:]] == [call.outputs for call in calls[:-1]]


def test_replay_takes_other_shapes_and_types_and_reports_failure(run, x):
    replay = run(nn.Softmax(1), x).replay
    (result,) = replay(0, [np.zeros((1, 2))])
    assert (result.dtype, result.tolist()) == (np.float64, [[0.5, 0.5]])
    with pytest.raises(NotEvaluable, match="IndexError"):
        replay(0, [np.zeros(2)])
