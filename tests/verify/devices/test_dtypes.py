"""Autocast, other dtypes, and TF32 as kernels that round their operands."""

import functools

import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F
from paddle.base import core
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function
from torch_models import Block, draw, opened, repeat_notes, seeded

import onnxdiff
from onnxdiff.diagnose.notes.settings import setting_notes
from onnxdiff.reference.formats import round_to
from onnxdiff_paddle.autocast import Amp
from onnxdiff_torch.functions import exporting

X = draw(4, 3, 4, 4)


def network(autocast=None, activation=F.leaky_relu):
    def body(s, x):
        x = activation(s.norm(s.conv(x))).flatten(1)
        with torch.autocast("cpu", enabled=False):
            return s.head(x.to(s.head.weight.dtype))

    def build():
        run = torch.autocast("cpu", autocast)(body) if autocast else body
        model = Block(run, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), head=nn.Linear(16, 4))
        model.norm.running_mean.normal_()
        return model

    return seeded(build)


KINDS = {
    "float32": network,
    "autocast": functools.partial(network, torch.bfloat16),
    "bfloat16": lambda: network().bfloat16(),
}


@pytest.mark.parametrize("kind", ["autocast", "bfloat16"])
def test_a_model_matches_itself_and_its_float32_twin(kind):
    assert onnxdiff.check(KINDS[kind](), X).coverage.not_judged == 0
    for a, b in [(kind, kind), (kind, "float32"), ("float32", kind)]:
        report = onnxdiff.compare(KINDS[a](), KINDS[b](), X)
        assert (report.verdict, report.coverage.not_judged) == ("match", 0), str(report)
        assert {note.cause for note in report.notes} <= {"rounding", "precision"}, str(report)


@pytest.mark.parametrize("kind", ["autocast", "bfloat16"])
def test_a_fault_is_still_found(kind):
    [finding] = onnxdiff.compare(KINDS[kind](), network(activation=lambda x: x), X).findings
    assert (finding.cause, finding.a.op) == ("definition", "torch.nn.functional.leaky_relu")


def test_weights_that_are_more_than_rounded_are_still_found():
    model = KINDS["bfloat16"]()
    model.head.weight.data[0, 0] += 0.25
    [finding] = onnxdiff.compare(model, network(), X).findings
    assert (finding.cause, finding.a.module) == ("weights", "head")


def test_the_callers_autocast_reaches_both_sides_and_sees_synced_weights():
    a, b, x = network(), network(), torch.tensor(X)
    a.conv.weight.data *= 2
    with torch.autocast("cpu", torch.bfloat16):
        a(x)
        report = onnxdiff.compare(a, b, x, sync_weights=True)
        assert torch.equal(a(x), b(x))
    assert report.verdict == "match" and {region.drift for region in report.regions} == {0}, str(report)


def test_a_replay_has_the_autocast_state_of_its_call():
    with opened(KINDS["autocast"](), X) as (side, evaluator), torch.autocast("cpu", torch.float16):
        capture = evaluator.capture
        for call in (capture.calls[0], capture.calls[-1]):
            [result] = side.replay(call.index, [capture.tensors[name] for name in call.inputs])
            assert result.dtype.name == capture.values[call.outputs[0]].dtype != "float16"


def test_a_note_says_that_one_side_alone_computes_in_16_bits():
    with opened(network(), X) as (_, plain), opened(KINDS["autocast"](), X) as (_, reduced):
        [note] = setting_notes(plain.capture, reduced.capture)
        assert not setting_notes(reduced.capture, reduced.capture)
    assert (note.side, note.b.module, "bfloat16" in note.message) == ("b", "conv", True)


class PaddleAmp(paddle.nn.Layer):
    """`auto_cast` turns itself off on a CPU. The state behind it works there too, and widens what has no kernel."""

    state = Amp(core.AmpLevel.O1, "bfloat16", black_list=("tanh",))

    def forward(self, x):
        x = x.astype("bfloat16")
        with self.state.applied():
            return paddle.tanh(x)


def test_paddle_calls_are_replayed_and_exported_with_their_amp_state():
    report = onnxdiff.check(PaddleAmp(), X)
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), str(report)
    with opened(PaddleAmp(), X) as (side, evaluator):
        call = evaluator.capture.calls[-1]
        [result] = side.replay(call.index, [evaluator.capture.tensors[call.inputs[0]]])
    assert result.dtype == np.float32 and Amp.now() == Amp()


def tf32(array):
    return round_to(array, "tf32").astype("float32")


def torch_in_tf32(function):
    @functools.wraps(function)
    def kernel(x, weight, *args):
        if has_torch_function((x,)):
            return handle_torch_function(kernel, (x,), x, weight, *args)
        if not exporting.get():
            x, weight = (torch.tensor(tf32(each.detach().numpy())) for each in (x, weight))
        return function(x, weight, *args)

    return kernel


def paddle_in_tf32(function):
    def kernel(x, weight, *args, **kwargs):
        if paddle.in_dynamic_mode():
            x, weight = (paddle.to_tensor(tf32(each.numpy())) for each in (x, weight))
        return function(x, weight, *args, **kwargs)

    return kernel


def ported_pair():
    """Two convolutions and a linear layer."""
    in_torch = seeded(lambda: nn.Sequential(nn.Conv2d(3, 3, 3, 1, 1), nn.Conv2d(3, 3, 3, 1, 1), nn.Linear(4, 4)))
    convolution = functools.partial(paddle.nn.Conv2D, 3, 3, 3, 1, 1)
    return paddle.nn.Sequential(convolution(), convolution(), paddle.nn.Linear(4, 4)), in_torch


def precision_findings():
    report = onnxdiff.compare(*ported_pair(), X, sync_weights=True)
    assert {(finding.cause, "TF32" in finding.message) for finding in report.findings} == {("precision", True)}
    return [(finding.side, finding.a.module, finding.b.module, finding.fix) for finding in report.findings]


def test_tf32_in_torch_is_one_finding_a_layer(monkeypatch):
    for name in ("conv2d", "linear"):
        monkeypatch.setattr(F, name, torch_in_tf32(getattr(F, name)))
    conv, matmul = (f'Set torch.backends.{name}.fp32_precision = "ieee".' for name in ("cudnn.conv", "cuda.matmul"))
    assert precision_findings() == [("b", "0", "0", conv), ("b", "1", "1", conv), ("b", "2", "2", matmul)]


def test_tf32_in_paddle_is_one_finding_a_layer(monkeypatch):
    monkeypatch.setattr(paddle._C_ops, "conv2d", paddle_in_tf32(paddle._C_ops.conv2d))
    found = precision_findings()
    assert [entry[:3] for entry in found] == [("a", "0", "0"), ("a", "1", "1")]
    assert all("NVIDIA_TF32_OVERRIDE=0" in fix for *_, fix in found)


def test_an_unsteady_built_in_call_is_held_against_its_fragments_bound(monkeypatch):
    convolve, random = paddle._C_ops.conv2d, np.random.default_rng(0)

    def causes(size):
        def kernel(*args):
            return convolve(*args) * (1 + size * random.integers(4)) if paddle.in_dynamic_mode() else convolve(*args)

        monkeypatch.setattr(paddle._C_ops, "conv2d", kernel)
        with opened(ported_pair()[0], X) as (side, evaluator):
            return [(note.cause, note.a.module) for note in repeat_notes(side, evaluator, "a", 4)]

    assert causes(2**-23) == [("rounding", "0"), ("rounding", "1")]
    assert causes(1e-4) == [("kernel", "0"), ("kernel", "1")]
