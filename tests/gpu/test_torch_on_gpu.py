"""What only torch has on a GPU: its switches for TF32 and determinism, its autocast, and Triton."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch_models import Block, draw, opened, repeat_notes, seeded

import onnxdiff

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

X = draw(16, 64, 16, 16)


def network():
    """Wide enough for cuDNN and cuBLAS to choose tensor cores."""
    return seeded(lambda: nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Flatten(2), nn.Linear(256, 256)))


@pytest.fixture
def compare(set_precision):
    def run(precision):
        if precision == "tf32" and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("this GPU has no TF32")
        set_precision(torch.backends.cudnn.conv, precision)
        set_precision(torch.backends.cuda.matmul, precision)
        return onnxdiff.compare(network(), network(), X, device_a="cuda", device_b="cpu")

    return run


def test_without_tf32_the_devices_match_and_a_note_names_them(compare):
    report = compare("ieee")
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), str(report)
    assert any("Side b ran on the CPU" in note.message for note in report.notes)
    assert report.sides["a"].environment["gpu"] == torch.cuda.get_device_name()


def test_tf32_is_one_finding_a_layer_with_its_kernels(compare):
    report = compare("tf32")
    modules = [finding.a.module for finding in report.findings]
    # cuDNN may leave TF32 unused.
    assert modules in (["0", "3"], ["3"]), str(report)
    for finding in report.findings:
        assert (finding.cause, finding.side) == ("precision", "a") and "fp32_precision" in finding.fix
        assert "Kernels of side a" in finding.evidence and "profiler" not in finding.evidence


def test_the_report_says_which_provider_ran(compare):
    offered = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    expected = "CUDAExecutionProvider" if offered else "CPUExecutionProvider"
    assert compare("ieee").sides["a"].environment["reference"] == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_judged_by_its_dtype(dtype):
    model = Block(torch.autocast("cuda", dtype)(lambda s, x: s.body(x).softmax(-1)), body=network())
    report = onnxdiff.check(model, X, device="cuda")
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), str(report)


def test_atomic_additions_change_between_runs_until_the_switch_is_set():
    model = Block(lambda s, x: x.new_zeros(256).index_add(0, torch.arange(x.numel(), device=x.device) % 256, x))
    with opened(model, X.ravel(), device="cuda") as (side, evaluator):
        [note] = repeat_notes(side, evaluator, "a", 10)
        assert (note.cause, note.a.op) == ("rounding", "torch.Tensor.index_add")
        torch.use_deterministic_algorithms(True)
        try:
            assert not repeat_notes(side, evaluator, "a", 10)
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-6, "match"), (1e-1, "mismatch")])
def test_a_triton_kernel_is_judged_on_its_inputs(epsilon, verdict):
    pytest.importorskip("triton")
    from triton_norm import norm

    written = Block(lambda s, x: (x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt()).tanh())
    report = onnxdiff.compare(written, Block(lambda s, x: norm(x, epsilon).tanh()), draw(4, 64), device="cuda")
    assert report.verdict == verdict, str(report)
