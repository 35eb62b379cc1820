"""A constant that differs, and a result that is dropped, are named with their lines."""

import linecache

import numpy as np
import paddle
import pytest
import torch
from expectations import IMAGE, compare, function, only_finding

import onnxdiff
from onnxdiff.core.edits import KeepResult

RGB = IMAGE[:, :3]
PORT_SCALE = paddle.to_tensor([1.0, 0.25, 4.0]).reshape([3, 1, 1])
SCALE = torch.tensor([1.0, 0.5, 4.0]).view(3, 1, 1)


def text_at(place):
    return linecache.getline(place.file, place.line)


class PaddleAttribute(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.mean = paddle.to_tensor([0.3, 0.2, 0.1]).reshape([1, 3, 1, 1])

    def forward(self, x):
        return (x - self.mean).tanh() + self.mean


class PaddleBuffer(PaddleAttribute):
    def __init__(self):
        paddle.nn.Layer.__init__(self)
        channels = np.array([0.1, 0.25, 0.3], "float32")
        self.register_buffer("mean", paddle.to_tensor(channels).reshape([1, 3, 1, 1]))

    def forward(self, x):
        return (x - self.mean).tanh() + self.mean


class TorchAttribute(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.tensor([0.1, 0.2, 0.3]).view(1, 3, 1, 1)

    def forward(self, x):
        return (x - self.mean).tanh() + self.mean


class TorchBuffer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pixel_mean", torch.tensor([0.1, 0.2, 0.3]))

    def forward(self, x):
        mean = self.pixel_mean.view(1, 3, 1, 1)
        return (x - mean).tanh() + mean


@pytest.mark.parametrize("reference", [TorchAttribute, TorchBuffer])
@pytest.mark.parametrize(
    ("port", "old", "made_by"),
    [(PaddleAttribute, (0.3, 0.2, 0.1), "to_tensor"), (PaddleBuffer, (0.1, 0.25, 0.3), "np.array")],
)
def test_a_constant_of_the_model_is_named_with_both_values(port, old, made_by, reference):
    report = onnxdiff.compare(port(), reference(), RGB)
    [finding] = report.findings
    assert f"mean holds {list(old)}" in finding.message and "holds [0.1, 0.2, 0.3]" in finding.message
    assert ("reverse order" in finding.message) == (port is PaddleAttribute)
    assert made_by in text_at(finding.a) and "0.1, 0.2, 0.3" in text_at(finding.b)
    assert (finding.edits[0].place, finding.edits[0].old, finding.edits[0].new) == (finding.a, old, (0.1, 0.2, 0.3))
    assert text_at(finding.a).strip() in str(report) and text_at(finding.b).strip() in str(report)


def test_a_global_constant():
    finding = only_finding(compare(function(lambda kit, x: x * PORT_SCALE), RGB, function(lambda kit, x: x * SCALE)))
    assert "PORT_SCALE holds [1, 0.25, 4]" in finding.message and text_at(finding.a).startswith("PORT_SCALE =")


def test_a_schedule_from_numpy():
    def port(kit, x):
        sigmas = np.append(np.linspace(9, 1, 11), 0.05).astype("float32")
        sigmas = paddle.to_tensor(sigmas)
        return (x * sigmas[0]).tanh() + sigmas[-1]

    def reference(kit, x):
        sigmas = torch.from_numpy(np.append(np.linspace(9, 1, 11), 0.0).astype("float32"))
        return (x * sigmas[0]).tanh() + sigmas[-1]

    finding = only_finding(compare(function(port), RGB, function(reference)))
    assert "sigmas holds 0.05 at element 11" in finding.message and "holds 0 at element 11" in finding.message
    assert "np.append" in text_at(finding.a)


def test_the_data_is_not_followed_in_search_of_a_constants_line():
    def build(length):
        def run(kit, x):
            window = np.hanning(length)[:6].astype("float32")
            x = x.clip(0, 1)
            return x * (paddle.to_tensor(window) if kit.is_paddle else torch.from_numpy(window))

        return function(run)

    finding = only_finding(compare(build(6), RGB, build(8)))
    assert "window holds" in finding.message and "hanning" in text_at(finding.a)


def test_a_constant_is_not_blamed_for_another_call():
    finding = only_finding(compare(function(lambda kit, x: x + PORT_SCALE), RGB, function(lambda kit, x: x * SCALE)))
    assert "holds [1, 0.25, 4], where" not in finding.message


def clip(kit, x):
    y = x * 2
    y.clip(-1, 1) if kit.is_paddle else y.clamp_(-1, 1)
    return y.exp()


def activation(kit, x):
    y = x * 2
    kit.F.relu(y) if kit.is_paddle else kit.F.relu(y, inplace=True)
    return y


def residual(kit, x):
    y = x.tanh()
    y.add(x.sin()) if kit.is_paddle else y.add_(x.sin())
    return y * 3


def part(kit, x):
    y = x * 2
    y[:, 0].clip(-1, 1) if kit.is_paddle else y[:, 0].clamp_(-1, 1)
    return y.exp()


def assigned(kit, x):
    y = x * 2
    if kit.is_paddle:
        y.tanh()
    else:
        y = y.tanh()
    return y.exp()


@pytest.mark.parametrize(
    ("run", "name"), [(clip, "clip"), (activation, "relu"), (residual, "add"), (part, "clip"), (assigned, "tanh")]
)
def test_a_dropped_result_is_named(run, name):
    finding = only_finding(compare(function(run)))
    assert f"drops the result of {name}" in finding.message and finding.a.op.endswith(name)
    assert finding.edits[0] == KeepResult(finding.a)


def test_a_result_that_both_sides_drop_is_not_blamed():
    def run(kit, x):
        x.tanh()
        return kit.F.leaky_relu(x, 0.1 if kit.is_paddle else 0.2)

    assert "negative_slope" in only_finding(compare(function(run))).message
