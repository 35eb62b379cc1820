"""Captures and exported files by name, as users give them."""

import json
from functools import partial

import numpy as np
import onnx
import paddle
import pytest
import torch
from ported_models import paddle_model, torch_model
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app

X = np.random.default_rng(0).standard_normal((8, 6)).astype(np.float32)


def command(*arguments):
    return CliRunner().invoke(app, [*arguments])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_captures_need_no_input_and_bring_their_mode():
    onnxdiff.capture(torch_model(), X, "golden", train=True)
    onnxdiff.capture(paddle_model(0.2), X, "port", train=True)
    done = command("compare", "port", "golden", "--json", "report.json")
    assert done.exit_code == 1 and "negative_slope" in done.stdout
    assert command("compare", "port", "golden", "--allow", "definition").exit_code == 0
    assert command("compare", "port", "golden", "--only", "2").stdout.startswith("MATCH  no finding in 3 regions, 2 ig")
    assert onnxdiff.compare(paddle_model(), "golden").verdict == "match"
    assert "would overwrite" in command("compare", "port", "golden", "--json", "golden/run.json").stderr
    with pytest.raises(onnxdiff.OnnxdiffError, match="other inputs"):
        onnxdiff.compare(paddle_model(), "golden", X + 1)


def test_steps_are_captured_as_a_series():
    def capture(model, folder, optimizer):
        onnxdiff.capture(model, X, folder, steps=2, optimizer=optimizer)

    capture(torch_model(), "torch", lambda model: torch.optim.SGD(model.parameters(), 0.1))
    capture(paddle_model(), "same", lambda model: paddle.optimizer.SGD(0.1, model.parameters()))
    capture(paddle_model(), "faster", lambda model: paddle.optimizer.SGD(0.2, model.parameters()))
    report = onnxdiff.compare("same", "torch")
    assert (report.verdict, report.coverage.judged) == ("match", 9)
    done = command("compare", "faster", "torch")
    assert done.exit_code == 1 and "learning rate differs" in done.stdout
    assert "does not apply to two series" in command("compare", "same", "torch", "--sync-weights").stderr
    assert "is a series of captures" in command("compare", "same", "torch/step-000001").stderr


def test_each_input_finds_a_fault_that_only_one_shows(tmp_path):
    for name, activation in [("relu", torch.nn.ReLU()), ("relu6", torch.nn.ReLU6())]:
        model = torch.nn.Sequential(activation)
        torch.onnx.export(model, (torch.tensor(X),), f"{name}.onnx", dynamo=False, opset_version=17)
    (tmp_path / "inputs").mkdir()
    np.save("inputs/small.npy", X)
    np.savez("inputs/large.npz", X * 10)
    assert command("compare", "relu.onnx", "relu6.onnx", "--input", "inputs/small.npy").exit_code == 1
    arguments = ["compare", "relu.onnx", "relu6.onnx", "--each-input", "inputs", "--no-trials", "--json", "r.json"]
    assert command(*arguments).exit_code == 1
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert finding["message"].endswith("Seen in input inputs/large.npz.")


def test_two_logs():
    np.save("a.npy", {"logits": X, "loss": np.float32(2)})
    np.save("b.npy", {"logits": X, "loss": np.float32(3)})
    done = command("compare", "a.npy", "b.npy")
    assert done.exit_code == 1 and "loss differs" in done.stdout and "onnxdiff capture" in done.stdout


def test_a_series_whose_biases_learn_faster_is_no_match():
    def groups(model, factor):
        biases = [each for each in model.parameters() if each.ndim == 1]
        weights = [each for each in model.parameters() if each.ndim == 2]
        return torch.optim.SGD([{"params": weights}, {"params": biases, "lr": 0.01 * factor}], 0.01)

    for factor in (1, 10):
        onnxdiff.capture(torch_model(), X, f"x{factor}", steps=1, optimizer=partial(groups, factor=factor))
    (finding,) = onnxdiff.compare("x1", "x10").findings
    assert finding.phase == "step" and "bias differ" in finding.evidence


def test_an_archive_by_name_and_a_verified_fix_against_a_capture():
    torch.export.save(torch.export.export(torch_model().eval(), (torch.tensor(X),)), "model.pt2")
    assert onnxdiff.compare(paddle_model(), "model.pt2", X).verdict == "match"
    onnxdiff.capture(torch_model(), X, "golden")
    (finding,) = onnxdiff.compare(paddle_model(0.2), "golden").findings
    assert finding.verified and "negative_slope=0.1" in finding.fix


def test_no_output_overwrites_external_data():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[8,6] x) => (float[8,6] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    done = command("compare", "m.onnx", "m.onnx", "--random-input", "8x6", "--json", "weights.bin")
    assert done.exit_code == 2 and "would overwrite" in done.stderr
