"""Real kernels and real exporters."""

import importlib

import numpy as np
import pytest

from onnxdiff import check, compare
from onnxdiff.evaluation.audit import audit_capture
from onnxdiff.recording.recording import record

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 8, 12, 12), "f")


def network(framework):
    nn, torch = framework.nn, framework.__name__ == "torch"

    class Network(nn.Module if torch else nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv = (nn.Conv2d if torch else nn.Conv2D)(8, 8, 3, padding=1)
            self.pool = (nn.AdaptiveAvgPool2d if torch else nn.AdaptiveAvgPool2D)(1)
            self.norm, self.offset_norm, self.layer_norm = nn.GroupNorm(2, 8), nn.GroupNorm(2, 8), nn.LayerNorm(12)

        def forward(self, x, flat):
            results = [self.pool(flat), self.offset_norm(x * 0.5 + 300)]
            for scaled in (x * 1e-7, x, x * 30, x * 1e9):
                rectified = nn.functional.relu(self.conv(scaled))
                results += [self.norm(rectified), self.layer_norm(rectified), nn.functional.softmax(scaled, 1)]
                results += [nn.functional.gelu(scaled), nn.functional.elu(scaled), nn.functional.mish(scaled)]
            return results

    return Network()


@pytest.mark.parametrize(("name", "faults"), [("torch", {}), ("paddle", {"offset_norm": "kernel"})])
def test_only_the_real_fault_is_found(name, faults, tmp_path):
    converter = importlib.import_module(f"onnxdiff_{name}").converter
    with converter.prepare():
        framework = importlib.import_module(name)
        (framework.manual_seed if name == "torch" else framework.seed)(0)
        model = network(framework)
        with converter.running(model, train=False, device=None) as device:
            args = [converter.to_tensor(x, device) for x in (X, np.full((1, 2, 224, 224), 0.7, "f"))]
            recording = record(converter, model, args, {}, device=device, folder=tmp_path)
            audits = audit_capture(recording.capture, recording.replay)
    pairs = zip(recording.capture.calls, audits, strict=True)
    assert {call.place.module: audit.result for call, audit in pairs if audit.result != "clean"} == faults


def test_grids_that_pass_zero_are_clean():
    """A spatial transformer starts as the identity, and an odd size puts a point at zero, give or take rounding."""
    torch = importlib.import_module("torch")

    class Grids(torch.nn.Module):
        def forward(self, theta):
            grid = torch.nn.functional.affine_grid(theta, [1, 1, 7, 23], align_corners=False)
            return grid, torch.linspace(-1, 1, 99), torch.arange(-3, 50.05, 0.1)

    report = check(Grids(), np.eye(2, 3, dtype="f")[None])
    assert (report.verdict, report.coverage.opaque_calls) == ("match", {"a": 0}), report


def test_an_adaptive_pooling_that_enlarges_is_replayed_and_ends_no_process():
    paddle, torch = map(importlib.import_module, ("paddle", "torch"))
    report = compare(paddle.nn.AdaptiveAvgPool2D(7), torch.nn.AdaptiveAvgPool2d(7), X[..., :2, :2])
    assert (report.verdict, report.coverage.opaque_calls["a"]) == ("match", 1), report


def test_a_square_weight_is_synced_the_right_way_round_through_paddles_compiled_linear():
    paddle, torch = map(importlib.import_module, ("paddle", "torch"))

    class Wrapped(paddle.nn.Linear):
        def forward(self, x):
            return paddle._C_ops.linear(x, self.weight, self.bias)

    report = compare(Wrapped(12, 12), torch.nn.Linear(12, 12), X, sync_weights=True)
    assert (report.verdict, report.coverage.opaque_calls["a"]) == ("match", 0), report
