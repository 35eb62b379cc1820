import runpy
from pathlib import Path

import numpy as np

import onnxdiff

EXAMPLE = Path(__file__).parents[3] / "examples" / "pinn"
POINTS = np.random.default_rng(0).random((32, 2), dtype=np.float32)


def compare_with(tmp_path, old="", new="", **options):
    port = tmp_path / "port.py"
    port.write_text((EXAMPLE / "model_paddle.py").read_text().replace(old, new, 1))
    files = [runpy.run_path(str(file)) for file in (port, EXAMPLE / "model_torch.py")]
    recipes = {name: [file[name] for file in files] for name in ("loss", "optimizer")}
    models = [file["build"]() for file in files]
    return onnxdiff.compare(*models, POINTS, label=POINTS[:, :1], sync_weights=True, **recipes, **options)


def test_the_example_matches_through_three_steps(tmp_path):
    report = compare_with(tmp_path, steps=3)
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), report
    assert all(step.rounding for step in report.steps)


def test_a_second_derivative_that_is_not_trained_through(tmp_path, only):
    old, new = "0], points, create_graph=True", "0], points, retain_graph=True"
    assert only(compare_with(tmp_path, old, new, backward=True), "definition", "backward").a.line == 18


def test_a_fault_in_the_network_is_not_repeated_at_its_derivatives(tmp_path, only):
    report = compare_with(tmp_path, "nn.Tanh()", "nn.Silu()")
    assert only(report, "definition", "forward").a.module == "layers.1"
