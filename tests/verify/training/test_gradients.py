import linecache

import numpy as np
import paddle
import pytest
import torch

import onnxdiff


def source(place):
    return linecache.getline(place.file, place.line)


def scaled_backward(factor):
    class Squash(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return torch.tanh(x)

        @staticmethod
        def backward(context, upstream):
            return upstream * factor / torch.cosh(context.saved_tensors[0]) ** 2

    return lambda x: Squash.apply(x)


def test_a_stray_detach_is_found_at_its_line(pair, compare, only):
    def cut(x):
        y = paddle.tanh(x)
        return y.detach()

    finding = only(compare(*pair(cut), backward=True), "definition", "backward")
    assert "detach" in source(finding.a)


def test_a_detach_at_the_output_counts(pair, compare, only):
    a, b = pair()
    b.register_forward_hook(lambda layer, inputs, output: output.detach())
    assert "detach" in only(compare(a, b, backward=True), "definition", "backward").b.op


def test_no_grad_equals_a_detach_after_it(pair, compare):
    def quiet(x):
        with torch.no_grad():
            y = torch.tanh(x)
        return x + y

    report = compare(*pair(lambda x: x + paddle.tanh(x).detach(), quiet), backward=True)
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), report


def test_a_frozen_parameter_is_named(pair, compare, only):
    a, b = pair()
    a.last.bias.stop_gradient = True
    finding = only(compare(a, b, backward=True), "definition", "backward")
    assert finding.a.module == "last"
    assert "last.bias frozen" in finding.message


def test_a_custom_backward_that_is_slightly_off(pair, compare, only):
    finding = only(compare(*pair(b=scaled_backward(1.001)), backward=True), "definition", "backward")
    assert "not the derivative" in finding.message


def test_saturation_is_no_fault(pair, compare):
    a, b = pair(b=scaled_backward(1))
    b.first.weight.data *= 30
    report = compare(a, b, backward=True)
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), report


def test_a_kink_that_a_zero_weight_sits_on_is_a_finding(pair, compare):
    a, b = pair(lambda x: paddle.clip(x, min=0.0), lambda x: torch.clamp(x, min=0.0))
    b.first.weight.data[0], b.first.bias.data[0] = 0, 0
    report = compare(a, b, backward=True)
    [finding] = report.findings
    assert "subgradient" in finding.message and "gradient of first." in finding.message


def test_a_wrong_kernel_has_a_side(pair, compare, only):
    models = pair(lambda x: paddle.nn.functional.group_norm(x, 2), lambda x: torch.nn.functional.group_norm(x, 2))
    assert only(compare(*reversed(models), backward=True), "kernel", "backward").side == "b"


def test_a_kernel_that_is_wrong_only_with_a_frozen_weight(pair, compare, only):
    a, b = pair(paddle.nn.LayerNorm(4), torch.nn.LayerNorm(4))
    b.middle.weight.requires_grad_(False).uniform_(1, 2)
    a.middle.weight.stop_gradient = True
    assert only(compare(a, b, backward=True), "kernel", "backward").side == "a"


def test_a_hook_is_not_taken_for_rounding(pair, compare, only):
    a, b = pair()
    b.first.weight.register_hook(lambda gradient: gradient * 0.5)
    assert only(compare(a, b, backward=True), "unexplained", "backward").b.module == "first"


def test_the_loss_is_part_of_the_graph(pair, compare, only):
    def summed(output, label):
        return (output * label).sum()

    losses = summed, lambda output, label: (output * label).mean()
    report = compare(*pair(), backward=True, label=np.ones((6, 4, 4)) / 3, loss=losses)
    assert ".sum()" in source(only(report, "definition", "forward").a)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"label": np.ones(2)}, "needs a loss"),
        ({"steps": 1}, "need an optimizer"),
        ({"steps": -1}, "whole number"),
        ({"loss": print}, "one function for each side"),
        ({"backward": True, "loss": [lambda output, label: output - label.mean()] * 2}, "--label"),
    ],
)
def test_what_is_missing_is_named(pair, compare, options, words):
    with pytest.raises(onnxdiff.OnnxdiffError, match=words):
        compare(*pair(), **options)


def test_a_gradient_that_is_nan_at_zero_factors_is_that_sides_fault(pair, compare, only):
    index = np.random.default_rng(0).integers(0, 6, (6, 4, 4))
    models = pair(
        lambda x: paddle.put_along_axis(x, paddle.to_tensor(index), paddle.nn.functional.relu(x), 0, "mul"),
        lambda x: x.scatter_reduce(0, torch.tensor(index), x.relu(), "prod"),
    )
    assert only(compare(*models, backward=True), "kernel", "backward").side == "a"
    assert onnxdiff.check(models[1], torch.randn(6, 4, 4), backward=True).findings == ()
