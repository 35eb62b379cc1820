"""Fragments of Paddle calls, checked in ONNX Runtime against the recorded values."""

import tempfile

import numpy as np
import onnxruntime
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from onnxdiff.recording.recording import record
from onnxdiff_paddle import program
from onnxdiff_paddle.adapter import converter


def written(x, index, value):
    x = x * 2
    x[index] = value
    return x


def kernel(x):
    return x.reshape([4, 4, 3, 6])[..., :3]


def last(x):
    return x.transpose([0, 2, 3, 1])


GARBLED_BY_DOUBLES = {
    "slope": lambda x: F.leaky_relu(x, 0.3),
    "pad_value": lambda x: F.pad(x, [1, 1, 1, 1], value=0.5),
    "epsilon": lambda x: F.group_norm(x, 2, epsilon=0.5, weight=x[0, :, 0, 0], bias=x[1, :, 0, 0]),
    "scale_factor": lambda x: F.interpolate(x, scale_factor=2),
}
REPAIRED = {
    "negative_permutation": lambda x: x.transpose([0, -1, 1, 2]),
    "last_conv": lambda x: F.conv2d(last(x), kernel(x), x[0, :, 0, 0], padding=[1, 0], data_format="NHWC"),
    "last_depthwise": lambda x: F.conv2d(last(x), kernel(x)[:, :1], groups=4, data_format="NHWC"),
    "last_transposed": lambda x: F.conv2d_transpose(last(x), kernel(x), stride=2, data_format="NHWC"),
    "last_pool": lambda x: F.max_pool2d(last(x), [2, 3], data_format="NHWC"),
    "last_resize": lambda x: F.interpolate(last(x), [7, 9], mode="bilinear", data_format="NHWC"),
    "last_batch_norm": lambda x: F.batch_norm(x, *x[0, 0, :4].abs().unbind(), data_format="NHWC"),
}
LOWERED = {
    "masked_fill": lambda x: x.masked_fill(x[0, 0] > 0, -7.0),
    "addmm": lambda x: paddle.addmm(x[0, 0], x[0, 1], x[0, 2], beta=0.5, alpha=2.0),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2) + F.channel_shuffle(x, 3, "NHWC"),
    "pixel_unshuffle": lambda x: (F.pixel_unshuffle(x, 2), F.pixel_unshuffle(x, 2, "NHWC")),
    "index_pairs": lambda x: x[paddle.arange(2), paddle.to_tensor([[3], [1]])],
    "mean_all": lambda x: F.l1_loss(x, x * x),
}
PLAIN = {
    "offset": lambda x: x + 3,
    "scalar_result": lambda x: x.mean() * x.sum(),
    "pass_through": lambda x: F.dropout2d(x.detach().clone().contiguous().cpu().data, training=False)[...],
    "half_pass_through": lambda x: x.to("float16").detach().float(),
    "views": lambda x: x.view(2, -1).T.unsqueeze(0).mT.squeeze().flatten().narrow(0, 0, 5),
    "pieces": lambda x: paddle.concat([*x.chunk(2, 1), *x.split([1, 3], 1), paddle.stack(x.unbind(1), 1)], 1),
    "copies": lambda x: x[:1].expand([3, -1, -1, -1]).tile([1, 2, 1, 1]).flip([1, -1]).roll(2, 2),
    "slices": lambda x: (x[1, None, ::-1, 1:5:2], x[:, [2, 0]]),
    "unused_operand": lambda x: x[:1].expand_as(x) + paddle.zeros_like(x),
    "shape_tensor": lambda x: x.reshape([paddle.shape(x)[0], -1]),
    "writes": lambda x: F.relu_(written(x, (slice(None), 1), x[:, 0]).add_(x)),
    "masked_write": lambda x: written(x, x > 0, 0.5),
    "products": lambda x: F.linear(x @ x, x[0, 0], x[0, 0, 0]).matmul(x, transpose_y=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}
REFUSED = {"median": lambda x: x.median(), "softplus": lambda x: F.softplus(x, 2), "fft": lambda x: paddle.fft.rfft(x)}


class Lambda(nn.Layer):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.LayerList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Each(nn.LayerDict):
    def forward(self, x):
        return {name: layer(x) for name, layer in self.items()}


LAYERS = {
    "convolutional": lambda: nn.Sequential(
        nn.Conv2D(4, 4, 3), nn.BatchNorm(4, act="relu"), nn.AvgPool2D(2, padding=1), nn.Flatten(), nn.Linear(36, 2)
    ),
    "lstm": lambda: Lambda(lambda x, lstm: lstm(x[0]), nn.LSTM(6, 3, direction="bidirect")),
    "gru": lambda: Lambda(lambda x, gru: gru(x[0], x[:1, 0, :, :3]), nn.GRU(6, 3, time_major=True)),
    "encoder": lambda: Lambda(lambda x, encoder: encoder(x[0]), nn.TransformerEncoderLayer(6, 2, 8)),
}


def capture_of(layers, folder):
    model = Each({name: each if isinstance(each, nn.Layer) else Lambda(each) for name, each in layers.items()})
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal((2, 4, 6, 6)).astype("float32"))
    with converter.prepare(), converter.running(model, train=False, device=None) as device:
        return record(converter, model, [x], {}, device=device, folder=folder).capture


def calls_of(capture, name):
    calls = [call for call in capture.calls if call.place.module.partition(".")[0] == name]
    assert calls
    return calls


def fault(capture, call):
    """What is wrong with the call's fragment, or None."""
    if call.fragment is None:
        return call.opaque_reason
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    feeds = {f"x{index}": np.array(capture.tensors[name]) for index, name in enumerate(call.inputs)}
    try:
        results = onnxruntime.InferenceSession(call.fragment.data, options).run(None, feeds)
    except Exception as error:
        return str(error)
    for result, name in zip(results, call.outputs, strict=True):
        native = capture.tensors[name]
        if (result.shape, result.dtype) != (native.shape, native.dtype) or not np.allclose(result, native, 1e-4, 1e-4):
            return f"{call.place.op} gives other values"
    return None


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    layers = {name: make() for name, make in LAYERS.items()}
    everything = {**REFUSED, **GARBLED_BY_DOUBLES, **REPAIRED, **LOWERED, **PLAIN, **layers}
    return capture_of(everything, tmp_path_factory.mktemp("capture"))


@pytest.fixture(scope="module")
def capture_without_workarounds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("other-cache")))
        patch.setattr(program, "repair", lambda saved: None)
        patch.setattr(program, "lower", lambda program: None)
        return capture_of({**GARBLED_BY_DOUBLES, **REPAIRED, **LOWERED}, tmp_path_factory.mktemp("capture"))


@pytest.mark.parametrize("name", [*GARBLED_BY_DOUBLES, *REPAIRED, *LOWERED, *PLAIN, *LAYERS])
def test_every_fragment_gives_the_recorded_values(capture, name):
    assert [found for call in calls_of(capture, name) if (found := fault(capture, call))] == []


@pytest.mark.parametrize("name", [*GARBLED_BY_DOUBLES, *REPAIRED, *LOWERED])
def test_each_workaround_is_still_needed(capture_without_workarounds, name):
    assert any(fault(capture_without_workarounds, call) for call in calls_of(capture_without_workarounds, name))


@pytest.mark.parametrize(
    ("name", "reason"), [("median", "does not know"), ("softplus", "beta == 1.0"), ("fft", "complex numbers")]
)
def test_a_refusal_says_why(capture, name, reason):
    (call,) = calls_of(capture, name)
    assert call.fragment is None
    assert reason in call.opaque_reason


def test_recording_leaves_the_result_as_it_was(capture):
    assert not capture.remarks


def test_parameters_are_inputs_and_never_baked_in(capture):
    convolution = calls_of(capture, "convolutional")[0]
    assert convolution.inputs[1:] == ("convolutional.0.weight", "convolutional.0.bias")
    assert all(tensor.data_type == tensor.INT64 for tensor in convolution.fragment.model.graph.initializer)


def test_exporting_is_silent_and_leaves_nothing_behind(tmp_path, monkeypatch, capfd):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    noisy = {"aborts": REFUSED["median"], "warns": lambda x: paddle.matmul(x, x, out=paddle.ones_like(x))}
    capture = capture_of(noisy, tmp_path)
    assert calls_of(capture, "warns")[-1].fragment is not None
    assert capfd.readouterr() == ("", "")
    assert not list(scratch.iterdir())
    assert paddle.in_dynamic_mode()
