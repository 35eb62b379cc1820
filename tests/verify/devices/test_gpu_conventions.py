"""Paddle's CPU kernels, made to keep statistics and use the generator as its GPU kernels do."""

import numpy as np
import paddle
import pytest
import torch
from torch_models import Block, draw, opened

import onnxdiff
from onnxdiff.core.mode import Mode


@pytest.fixture
def cudnn_batch_norm(monkeypatch):
    """Unbiased, except for matrices of many rows, which Paddle keeps for a kernel of its own."""
    plain = paddle._C_ops.batch_norm

    def batch_norm(x, mean, variance, weight, bias, is_test, momentum, *more):
        old, count = variance.numpy(), x.size // mean.size
        results = plain(x, mean, variance, weight, bias, is_test, momentum, *more)
        if not is_test and (x.ndim > 2 or count < 64):
            kept = np.float32(momentum) * old
            variance.set_value(kept + (variance.numpy() - kept) * np.float32(count / (count - 1)))
        return results

    monkeypatch.setattr(paddle._C_ops, "batch_norm", batch_norm)


@pytest.mark.parametrize(("shape", "findings"), [((3, 4, 5), 0), ((8, 4, 20_000), 0), ((16, 4), 0), ((64, 4), 1)])
def test_the_running_variance_is_as_the_kernel_keeps_it(cudnn_batch_norm, shape, findings):
    report = onnxdiff.compare(paddle.nn.BatchNorm1D(4), torch.nn.BatchNorm1d(4), draw(*shape), train=True)
    assert report.verdict == ("mismatch" if findings else "match") and not report.notes, report
    assert ["biased variance" in each.message for each in report.findings] == [True] * findings


def test_the_convention_is_measured_with_channels_last_too(cudnn_batch_norm):
    report = onnxdiff.check(paddle.nn.BatchNorm2D(4, data_format="NHWC"), draw(3, 3, 5, 4), train=True)
    assert (report.verdict, report.coverage.opaque_calls) == ("match", {"a": 0}), report


class Attention(paddle.nn.Layer):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return paddle.nn.functional.scaled_dot_product_attention(x, x, x, **self.options)


@pytest.fixture
def seeding_attention(monkeypatch):
    def softmax(*given, **named):
        if paddle.in_dynamic_mode():
            paddle._C_ops.uniform([1], paddle.float32, 0.0, 1.0, 0, paddle.CPUPlace())
        return inner(*given, **named)

    inner = paddle.nn.functional.softmax
    monkeypatch.setattr(paddle.nn.functional, "softmax", softmax)


@pytest.mark.parametrize(
    ("options", "random"),
    [({}, False), ({"dropout_p": 0.5, "training": False}, False), ({"dropout_p": 1e-7}, True)],
)
def test_attention_that_advances_the_generator_is_random_only_with_dropout(
    seeding_attention, no_export, options, random
):
    with opened(Attention(**options), draw(1, 4, 2, 8)) as (side, evaluator):
        [call] = evaluator.capture.calls
        assert side.recording.replay.steps[0].random_state is not None
        assert call.random == random


@pytest.mark.parametrize("run", [torch.rand_like, lambda x: torch.bernoulli(x * 0 + 1e-9), torch.nn.Dropout(1e-9)])
def test_a_draw_stays_random_even_if_it_seldom_varies(no_export, run):
    with opened(Block(lambda s, x: run(x)), draw(2), mode=Mode(train=True)) as (_, evaluator):
        assert evaluator.capture.calls[-1].random
