import json
import os
import subprocess
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import onnxdiff

both_formats = pytest.mark.parametrize("name", ["golden", "golden.onnx"])


def custom(scale):
    class Squash(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            return paddle.to_tensor(np.tanh(x.numpy()) * np.float32(scale))

        @staticmethod
        def backward(context, upstream):
            return upstream

    return lambda x: Squash.apply(x)


def in_numpy(function):
    return lambda x: paddle.to_tensor(function(x.numpy()))


@pytest.fixture
def against(check, net, tmp_path):
    def run(before, after, name="golden", **options):
        check(net(before), reference=tmp_path / name, update_reference=True, **options)
        return check(after if hasattr(after, "middle") else net(after), reference=tmp_path / name, **options)

    return run


@both_formats
@pytest.mark.parametrize("middle", [custom(1), in_numpy(np.tanh)], ids=["custom", "numpy"])
def test_an_unchanged_model_is_quiet(against, name, middle):
    report = against(middle, middle, name)
    assert (report.verdict, report.notes, list(report.sides)) == ("match", (), ["a", "b"]), report
    assert all(region.result == "rounding" for region in report.regions if region.b), report


@both_formats
@pytest.mark.parametrize("after", [paddle.tanh, F.relu6], ids=["visible", "not on this input"])
def test_a_changed_layer_fails(against, name, after):
    [finding] = against(F.relu, after, name).findings
    assert finding.cause == "definition" and "--update-reference" in finding.fix


@both_formats
def test_a_changed_weight_fails(against, net, name):
    model = net(F.relu)
    with paddle.no_grad():
        model.last.weight[1, 2] += 1e-4
    [finding] = against(F.relu, model, name).findings
    assert (finding.cause, finding.a.module) == ("weights", "last")


def test_a_changed_weight_that_this_input_does_not_feel_fails(against, net):
    model = net(lambda x: x * 0)
    with paddle.no_grad():
        model.last.weight[1, 2] += 1
    assert [finding.cause for finding in against(lambda x: x * 0, model).findings] == ["weights"]


@pytest.mark.parametrize(("name", "verdict"), [("golden", "mismatch"), ("golden.onnx", "inconclusive")])
@pytest.mark.parametrize(
    ("before", "after"),
    [(custom(1), custom(1.00001)), (in_numpy(np.tanh), in_numpy(np.sin))],
    ids=["custom", "numpy"],
)
def test_a_changed_opaque_call_is_never_a_match(against, name, verdict, before, after):
    report = against(before, after, name)
    assert (report.verdict, len(report.findings), len(report.notes)) == (
        verdict,
        *((1, 0) if name == "golden" else (0, 1)),
    )


@both_formats
def test_an_opaque_call_may_round_otherwise_or_be_spelt_in_plain_calls(against, name):
    assert against(custom(1), custom(1 + 2**-23), name).verdict == "match"
    assert against(custom(1), paddle.tanh, name).verdict == "match"


@both_formats
@pytest.mark.parametrize(
    ("middle", "cause"),
    [(lambda x: F.gelu(x, approximate=True), "exporter"), (lambda x: F.log_softmax(x * 100), "kernel")],
    ids=["exporter", "kernel"],
)
def test_what_the_audit_finds_is_said_once(against, name, middle, cause):
    report = against(middle, middle, name)
    assert [item.cause for item in (*report.findings, *report.notes) if item.cause != "rounding"] == [cause], report
    assert against(middle, middle, name, allow=cause).verdict == "match"


def test_train_mode_with_other_draws_is_quiet_and_another_rate_or_momentum_is_not(check, net, tmp_path):
    def model(rate=0.5, momentum=0.9):
        return net(paddle.nn.Sequential(paddle.nn.BatchNorm1D(4, momentum), paddle.nn.Dropout(rate)))

    check(model(), train=True, reference=tmp_path, update_reference=True)
    same = model()
    paddle.seed(1)
    assert onnxdiff.check(same, reference=tmp_path, backward=True).verdict == "match"
    report = onnxdiff.check(model(0.4, 0.8), reference=tmp_path)
    assert [(finding.cause, finding.phase) for finding in report.findings] == [
        ("definition", "forward"),
        ("definition", "state"),
    ]


def test_an_update_keeps_the_inputs_and_names_no_absolute_path(check, net, tmp_path, monkeypatch, request):
    monkeypatch.chdir(request.path.parent)
    check(net(F.relu), reference=tmp_path, update_reference=True)
    onnxdiff.check(net(paddle.tanh), reference=tmp_path, update_reference=True)
    assert check(net(paddle.tanh), reference=tmp_path).verdict == "match"
    assert str(request.path.parent) not in (tmp_path / "run.json").read_text()


def test_a_run_gives_the_same_report_whatever_the_hash_seed(check, net, tmp_path):
    changed = net(paddle.tanh)
    with paddle.no_grad():
        changed.first.bias[0] += 1
        changed.last.weight[1, 2] += 1
    for name, model in {"old": net(F.relu), "new": changed}.items():
        check(model, reference=tmp_path / name, update_reference=True)
    reports = set()
    for seed in "12":
        command = [sys.executable, "-m", "onnxdiff", "check", "new", "--reference", "old", "--json", f"{seed}.json"]
        subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True)
        reports.add((tmp_path / f"{seed}.json").read_text())
    [text] = reports
    assert [finding["cause"] for finding in json.loads(text)["findings"]] == ["weights", "definition", "weights"]


def test_a_failed_update_leaves_the_old_reference(check, net, tmp_path):
    (path := tmp_path / "golden.onnx").write_bytes(b"old")
    with pytest.raises(onnxdiff.OnnxdiffError, match="draws random numbers"):
        check(net(lambda x: F.dropout(x, training=True)), reference=path, update_reference=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])
