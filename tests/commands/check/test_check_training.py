import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import onnxdiff


class Doubling(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, upstream):
        return upstream


def causes(report):
    return [(finding.cause, finding.phase, finding.a.op.rpartition(".")[2]) for finding in report.findings]


def test_a_wrong_gradient_kernel(net, check):
    model = net(lambda x: F.group_norm(x, 2))
    assert check(model).verdict == "match"
    report = check(model, backward=True)
    assert causes(report) == [("kernel", "backward", "group_norm")]
    assert [region.result for region in report.regions] == ["rounding", "kernel", "rounding"]
    narrowed = check(model, backward=True, only="last")
    assert (narrowed.verdict, narrowed.coverage.judged, narrowed.coverage.ignored) == ("match", 1, 2)


def test_a_custom_backward_that_is_not_the_derivative(net, check):
    assert causes(check(net(Doubling.apply), backward=True)) == [("definition", "backward", "apply")]


def test_a_gradient_hook_is_no_call_and_still_shows(net, check):
    model = net(paddle.tanh)
    assert check(model, backward=True).verdict == "match"
    model.last.weight.register_hook(lambda gradient: gradient * 2)
    [finding] = check(model, backward=True).findings
    assert (finding.cause, finding.phase, finding.a.module) == ("unexplained", "backward", "last")


def test_a_call_that_varies_between_runs_is_a_finding(net, check):
    class Counting(Doubling):
        runs = itertools.count()

        @staticmethod
        def forward(context, x):
            return x + float(next(Counting.runs))

    assert causes(check(net(Counting.apply), repeat=2)) == [("kernel", "forward", "apply")]


def test_ties_kinks_dropout_detach_and_batch_statistics_raise_no_alarm(net, check):
    def awkward(x):
        zeros = F.relu(x)
        return F.dropout(paddle.maximum(zeros, F.relu(zeros)), 0.5) + zeros.max(-1, keepdim=True) + x.detach()

    model = net(awkward)
    model.first = paddle.nn.BatchNorm1D(4)
    label = np.ones((6, 4, 4), "float32")
    report = check(model, train=True, backward=True, label=label, loss=lambda output, y: (output * y).sum())
    assert report.verdict == "match", report
    assert [region.a[0].op.rpartition(".")[2] for region in report.regions if region.result != "rounding"] == [
        "dropout"
    ]
    assert report.regions[-1].a[0].op.endswith("sum")


def test_a_capture_needs_no_input_and_has_no_gradients(net, check, tmp_path):
    check(net(paddle.tanh), reference=tmp_path / "run", update_reference=True)
    assert onnxdiff.check(tmp_path / "run").verdict == "match"
    report = onnxdiff.check(tmp_path / "run", backward=True)
    assert (report.verdict, report.coverage.judged) == ("inconclusive", 0)


def test_a_pattern_that_selects_nothing_is_refused(net, check):
    with pytest.raises(onnxdiff.OnnxdiffError, match="last"):
        check(net(paddle.tanh), only="lats")
