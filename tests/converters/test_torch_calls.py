import inspect
import json
import threading
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onnxdiff.core.arrays import same_bits
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.recording.recording import record
from onnxdiff_torch.adapter import converter


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        return torch.from_numpy(np.arctan(gain * x.detach().numpy()))


@torch.library.custom_op("tests::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


class Medley(nn.Module):
    """Many kinds of call in one model, since each start of the exporter costs seconds."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")
        self.norm = nn.BatchNorm2d(2, eps=1e-3)
        self.pool = nn.AvgPool2d(2)
        self.pool.register_forward_hook(lambda layer, args, result: F.silu(result))
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.kept = nn.Tanh()

    def forward(self, x):
        y = self.pool(self.norm(self.conv(x)).relu_()).view(2, 2, 4)
        y = checkpoint(self.kept, self.encoder(self.lstm(y)[0]), use_reentrant=True)
        z = torch.empty(2, 2, 4)
        z[:] = y[1].data
        return [
            Squash.apply(y, 3),
            (1 - z.mT) ** 2,
            y.var(1, unbiased=False),
            y.mean(axis=0),
            y.split(3, dim=-1),
            torch.cat([y, y], 1),
            torch.einsum("bij,bkj->bik", y, y),
            y[y > 0],
            y.median(),
            torch.fft.rfft(y),
            untraceable(y),
            y.type_as(x.double()),
        ]


@pytest.fixture(scope="module")
def exporter_runs():
    with mock.patch("torch.onnx.export", wraps=torch.onnx.export) as export:
        yield export


@pytest.fixture(scope="module")
def recording(tmp_path_factory, exporter_runs):
    folder = tmp_path_factory.mktemp("torch")
    torch.manual_seed(0)
    model = Medley()
    with pytest.MonkeyPatch.context() as patch, converter.prepare(), converter.running(model, train=False, device=None):
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return record(converter, model, [torch.randn(2, 2, 4, 4)], {}, device="cpu", folder=folder)


def find(recording, op):
    return next(call for call in recording.capture.calls if call.place.op == op)


def tensors(recording, names):
    return [recording.capture.tensors[name] for name in names]


def test_every_call_replays_bit_for_bit(recording):
    for call in recording.capture.calls:
        results = recording.replay(call.index, tensors(recording, call.inputs))
        assert all(same_bits(*pair) for pair in zip(results, tensors(recording, call.outputs), strict=True)), call.place


@pytest.mark.parametrize(
    ("shape", "overrides"),
    [((2, 2, 4), {"has_biases": False}), ((2, 2, 4), {"bidirectional": True}), ((2, 24, 4), {"batch_first": False})],
)
def test_a_recurrent_kernel_is_not_given_sizes_that_it_would_write_past(recording, shape, overrides):
    call = next(call for call in recording.capture.calls if "lstm" in call.place.op.lower())
    with pytest.raises(NotEvaluable, match=r"other weights|does not fit"):
        recording.replay(call.index, [np.ones(shape, "f"), *tensors(recording, call.inputs[1:])], overrides)


def test_every_fragment_gives_the_recorded_values(recording):
    for call in recording.capture.calls:
        if call.fragment is not None:
            names = [each.name for each in call.fragment.model.graph.input]
            feeds = dict(zip(names, tensors(recording, call.inputs), strict=True))
            results = onnxruntime.InferenceSession(call.fragment.data).run(None, feeds)
            for result, recorded in zip(results, tensors(recording, call.outputs), strict=True):
                np.testing.assert_allclose(result, recorded, atol=1e-5, err_msg=str(call.place))


def test_calls_that_do_not_export_leave_the_others_alone(recording, exporter_runs):
    assert exporter_runs.call_count == 1
    opaque = {call.place.op: call.opaque_reason for call in recording.capture.calls if call.fragment is None}
    assert opaque.keys() == {"Squash.apply", "torch.Tensor.median", "torch.fft.rfft", "torch.ops.tests.untraceable"}
    assert "no translation" in opaque["torch.Tensor.median"]
    assert "cannot trace" in opaque["torch.ops.tests.untraceable"]


@pytest.mark.parametrize(
    ("op", "node"), [("torch.nn.LSTM", "LSTM"), ("torch.Tensor.mean", "ReduceMean"), ("torch.Tensor.split", "Slice")]
)
def test_fragments_use_the_plain_operators(recording, op, node):
    assert node in [each.op_type for each in find(recording, op).fragment.model.graph.node]


@pytest.mark.parametrize(
    ("op", "roles", "arguments"),
    [
        ("torch.nn.Conv2d", "input weight bias", {"groups": 1}),
        ("torch.nn.BatchNorm2d", "input running_mean running_var weight bias", {"eps": 1e-3, "training": False}),
        ("torch.nn.AvgPool2d", "input", {"count_include_pad": True}),
        ("torch.nn.LSTM", "input hx.0 hx.1 weight_ih_l0 weight_hh_l0 bias_ih_l0 bias_hh_l0", {"batch_first": True}),
        ("torch.Tensor.view", "input", {"size": [2, 2, 4]}),
        ("torch.Tensor.__rsub__", "input", {"other": 1}),
        ("torch.Tensor.__pow__", "input", {"other": 2}),
        ("torch.Tensor.var", "input", {"dim": 1, "unbiased": False, "keepdim": False}),
        ("torch.Tensor.mean", "input", {"dim": 0}),
        ("torch.Tensor.mT", "input", {}),
        ("torch.cat", "tensors.0 tensors.1", {"dim": 1}),
        ("torch.einsum", "operands.0 operands.1", {"equation": "bij,bkj->bik"}),
        ("Squash.apply", "x", {"gain": 3}),
    ],
)
def test_arguments_have_names_and_defaults(recording, op, roles, arguments):
    call = find(recording, op)
    assert call.roles == tuple(roles.split())
    assert arguments.items() <= json.loads(json.dumps(call.arguments)).items()


def test_only_a_layers_main_call_has_its_name(recording):
    def ops(module):
        return [call.place.op for call in recording.capture.calls if call.place.module == module]

    assert ops("conv") == ["torch.nn.functional.pad", "torch.nn.Conv2d"]
    assert ops("pool") == ["torch.nn.AvgPool2d", "torch.nn.functional.silu"]
    assert ops("kept") == ["torch.nn.Tanh"]
    assert ops("encoder.self_attn").count("torch.nn.functional.linear") == 2
    assert "torch.nn.functional.scaled_dot_product_attention" in ops("encoder.self_attn")


def test_a_custom_function_stands_at_the_line_that_applies_it(recording):
    lines, first = inspect.getsourcelines(Medley)
    assert "Squash.apply" in lines[find(recording, "Squash.apply").place.line - first]


def test_the_encoders_fast_path_is_said_to_be_unjudged(recording):
    (remark,) = recording.capture.remarks
    assert "fast path" in remark.message


def test_overrides_replace_arguments_by_name(recording):
    call = find(recording, "torch.nn.BatchNorm2d")
    inputs = tensors(recording, call.inputs)
    expected = F.batch_norm(*(torch.tensor(each) for each in inputs), eps=0.5)
    np.testing.assert_array_equal(recording.replay(call.index, inputs, {"eps": 0.5})[0], expected)
    call = find(recording, "torch.Tensor.mean")
    assert recording.replay(call.index, tensors(recording, call.inputs), {"dim": 2, "keepdim": True})[0].shape == (
        2,
        2,
        1,
    )


def test_values_know_whether_gradients_reach_them(recording):
    values = recording.capture.values
    assert values[find(recording, "torch.nn.Conv2d").outputs[0]].requires_grad
    assert not values[find(recording, "torch.Tensor.data").outputs[0]].requires_grad


def test_nothing_stays_patched(recording):
    assert nn.Module._call_impl.__module__ == "torch.nn.modules.module"
    assert "onnxdiff" not in (getattr(torch.autograd.Function.apply, "__module__", None) or "")
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_other_threads_are_not_heard():
    with converter.listening(object()):
        results = []
        thread = threading.Thread(target=lambda: results.append(nn.ReLU()(torch.tensor(-1.0)).item()))
        thread.start()
        thread.join()
    assert results == [0]


def test_running_restores_modes_gradients_and_the_generator():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout().eval())
    model[0].weight.grad = torch.ones(2, 2)
    state = torch.get_rng_state()
    with torch.no_grad(), converter.running(model, train=True, device="cpu") as device:
        assert (device, model[1].training) == ("cpu", True)
        model(torch.randn(2)).sum().backward()
    assert [layer.training for layer in model] == [True, False]
    assert (model[0].weight.grad.tolist(), model[0].bias.grad) == ([[1, 1], [1, 1]], None)
    assert torch.equal(state, torch.get_rng_state())


def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(OnnxdiffError, match="cuda:99"), converter.running(nn.ReLU(), train=False, device="cuda:99"):
        pass


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[::2].requires_grad_(),
        torch.arange(3).expand(2, 3),
        torch.tensor([[1.5, 2.0]], dtype=torch.bfloat16).T,
        torch.tensor(True),
        torch.tensor([1 + 2j]).conj(),
        torch.zeros(0, 2),
    ],
)
def test_a_tensor_survives_numpy_with_its_strides(tensor):
    copy = converter.to_tensor(converter.to_array(tensor), "cpu", converter.traits(tensor))
    assert torch.equal(copy, tensor)
    assert (copy.dtype, copy.requires_grad) == (tensor.dtype, tensor.requires_grad)
    assert copy.stride() == tensor.stride() or not tensor.numel()


def test_expanded_strides_give_way_to_values_that_they_cannot_hold():
    array = np.arange(6).reshape(2, 3)
    assert converter.to_tensor(array, "cpu", converter.traits(torch.arange(3).expand(2, 3))).tolist() == array.tolist()


def test_saved_weights_load(tmp_path):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    converter.assign(model.weight, np.eye(2, dtype=np.float32))
    converter.save_weights(model, tmp_path / "weights.pt")
    other.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert torch.equal(other.weight, torch.eye(2))
