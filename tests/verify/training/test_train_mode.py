import paddle
import pytest
import torch


def test_momentum_and_variance_conventions_are_both_named(pair, compare, only):
    report = compare(*pair(paddle.nn.BatchNorm1D(4, momentum=0.1), torch.nn.BatchNorm1d(4)), train=True, backward=True)
    finding = only(report, "definition", "state")
    assert "other way round" in finding.message
    assert "n is 24" in finding.message
    assert "momentum=0.9" in finding.fix
    assert report.coverage.opaque_calls == {"a": 0, "b": 0}


def test_one_framework_agrees_with_itself(pair, compare):
    a, b = (pair(b=torch.nn.InstanceNorm1d(4, track_running_stats=True))[1] for _ in range(2))
    report = compare(a, b, train=True, backward=True)
    assert (report.verdict, report.coverage.opaque_calls) == ("match", {"a": 0, "b": 0}), report
    assert not b.middle.running_mean.any()


def test_a_layer_in_eval_mode_is_said_plainly(pair, compare, only):
    report = compare(*pair(paddle.nn.BatchNorm1D(4, use_global_stats=True), torch.nn.BatchNorm1d(4)), train=True)
    assert "torch runs this layer in train mode" in only(report, "definition", "forward").message


def test_other_dropout_masks_are_no_fault(pair, compare):
    report = compare(*pair(paddle.nn.Dropout(0.5), torch.nn.Dropout(0.5)), train=True, backward=True)
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), report


@pytest.mark.parametrize(
    ("dropout", "words"),
    [
        (lambda x: paddle.nn.functional.dropout(x, 0.3), "rate of 0.3"),
        (lambda x: paddle.nn.functional.dropout(x, 0.5, mode="downscale_in_infer"), "scales what it keeps"),
        (lambda x: paddle.nn.functional.dropout(x, 0.5, axis=[0, 1]), "masks differ in shape"),
        (lambda x: paddle.nn.functional.dropout(x, 0.5, training=False), "Only torch drops"),
    ],
)
def test_dropout_is_compared_by_rate_scale_and_shape(pair, compare, only, dropout, words):
    assert words in only(compare(*pair(dropout, torch.nn.Dropout(0.5)), train=True), "definition", "forward").message
