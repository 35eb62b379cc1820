"""The real profilers run here, on the CPU, and torch's operators stand in for a GPU's kernels."""

from dataclasses import replace

import paddle
import pytest
from paddle.profiler.profiler_statistic import traverse_tree
from torch import nn
from torch.autograd import DeviceType
from torch_models import draw, opened

from onnxdiff.core.claims import CALLS
from onnxdiff.core.report import Finding
from onnxdiff.core.result import observed
from onnxdiff.diagnose.kernel_names import with_kernel_names
from onnxdiff.errors import OnnxdiffError
from onnxdiff_paddle import profiling as paddle_profiling
from onnxdiff_torch import profiling
from onnxdiff_torch.adapter import TorchConverter


@pytest.fixture
def live(no_export):
    with opened(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), draw(2, 4)) as (side, evaluator):
        capture = replace(evaluator.capture, environment={**evaluator.capture.environment, "device": "cuda:0"})
        linear, tanh = (call.place for call in capture.calls)
        findings = (
            Finding("precision", "", linear, side="a", evidence="Far off."),
            Finding("definition", "", tanh),
            Finding("kernel", "", tanh, side="b"),
            Finding("kernel", "", tanh, side="a", phase="backward"),
            Finding("weights", "", linear),
        )
        yield observed(CALLS, findings), side, evaluator, replace(evaluator, capture=capture)


def test_each_flagged_call_gets_its_own_kernels(live, monkeypatch):
    report, side, _, on_gpu = live
    monkeypatch.setattr(TorchConverter, "kernels", lambda _, run: profiling.events(run, DeviceType.CPU))
    linear, tanh, *others = with_kernel_names(report, {"a": side}, {"a": on_gpu}).findings
    assert linear.evidence.startswith("Far off.\nKernels of side a: aten::linear") and "tanh" not in linear.evidence
    assert tanh.evidence == "Kernels of side a: aten::tanh"
    assert tuple(others) == report.findings[2:]


def test_a_side_on_the_cpu_is_not_profiled(live):
    report, side, on_cpu, on_gpu = live
    assert with_kernel_names(report, {"a": side}, {"a": on_cpu}) is report
    assert "saw none" in with_kernel_names(report, {"a": side}, {"a": on_gpu}).findings[0].evidence


def test_a_failure_costs_only_the_names(live, monkeypatch):
    report, side, _, on_gpu = live

    class Failing:
        def perform(self, *_):
            raise OnnxdiffError("CUPTI is missing")

    assert with_kernel_names(report, {"a": Failing()}, {"a": on_gpu}).findings == report.findings
    monkeypatch.setattr(TorchConverter, "kernels", Failing.perform)
    assert "CUPTI is missing" in with_kernel_names(report, {"a": side}, {"a": on_gpu}).findings[0].evidence


def test_paddles_profiler_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step, x = paddle.optimizer.SGD.step, paddle.ones([2, 2])
    result = paddle_profiling.profiled(lambda: paddle.matmul(x, x))
    assert any("matmul" in node.name for nodes in traverse_tree(result.get_data()).values() for node in nodes)
    assert paddle_profiling.kernels(lambda: paddle.matmul(x, x)) == []
    assert paddle.optimizer.SGD.step is step and not list(tmp_path.iterdir())
