import json
from dataclasses import replace

import numpy as np
import paddle
from typer.testing import CliRunner

from onnxdiff.cli import app
from onnxdiff.core.inputs import Inputs
from onnxdiff.evaluation.gradient_audit import audit_gradient, gradient_carriers
from onnxdiff.sides.auditing import audited
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject

X = np.random.default_rng(0).standard_normal((6, 4, 4), dtype=np.float32)
MODEL = """
import os
import paddle


class Squash(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return paddle.tanh(x)

    @staticmethod
    def backward(context, upstream):
        os.abort()


class Net(paddle.nn.Layer):
    def forward(self, x):
        return Squash.apply(x)


def loss(output, label):
    return (output * label).sum()
"""


def test_one_side_is_audited_alone(pair):
    model, _ = pair(lambda x: paddle.nn.functional.group_norm(x, 2))
    with open_sides({"a": Subject(model)}, Inputs((X,))) as (side,):
        evaluator = audited(side, side.capture())
        calls, carriers = evaluator.capture.calls, gradient_carriers(evaluator.capture)
        assert [audit_gradient(evaluator, call, carriers).result for call in calls] == ["clean", "kernel", "clean"]
    assert {audit_gradient(replace(evaluator, live=False), call, carriers).result for call in calls} == {"not judged"}


def test_a_crash_in_a_backward_pass_is_counted_as_not_judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODEL)
    np.save("x.npy", X)
    result = CliRunner().invoke(app, "compare net net --input x.npy --label x.npy --backward --json report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.exit_code, report["coverage"]["not_judged"], report["coverage"]["judged"]) == (3, 1, 2), (
        result.output
    )
    assert "its gradient: the worker" in result.output
