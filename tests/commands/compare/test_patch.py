"""`--patch` with real models, each built anew in a worker."""

import json
import subprocess
import sys

import numpy as np
import pytest
from kits import PADDLE, TORCH

import onnxdiff

LAYERS = """\
from pathlib import Path

import paddle.nn.functional as F
from paddle import nn

WIDTH = int(Path(__file__).with_name("width.txt").read_text())


def act(x, slope=0.1):
    return F.leaky_relu(x, slope)


class Block(nn.Layer):
    def __init__(self, eps):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps)  # 归一化

    def forward(self, x):
        return self.norm(x)
"""
PORT = """\
from layers import Block, act, nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = Block(1e-5)
        self.second = Block(1e-5)

    def forward(self, x):
        x = act(self.first(x))
        x = act(self.second(x))
        return x.sin()
"""
REFERENCE = """\
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8), nn.LayerNorm(8, 1e-3)

    def forward(self, x):
        x = F.leaky_relu(self.first(x), 0.1)
        x = F.leaky_relu(self.second(x), 0.3)
        return x.sin()
"""
X = np.random.default_rng(0).standard_normal((2, 8)).astype("float32")


def saved(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return {file: file.read_bytes() for file in folder.glob("*.py")}


def test_a_port_of_two_files_is_brought_to_a_match(tmp_path):
    before = saved(tmp_path, layers=LAYERS, port=PORT, reference=REFERENCE)
    (tmp_path / "width.txt").write_text("8")
    np.save(tmp_path / "x.npy", X)
    command = [sys.executable, "-m", "onnxdiff", "compare", "port", "reference", "--input", "x.npy"]
    run = subprocess.run(
        [*command, "--patch", "fix.diff", "--json", "report.json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 1 and "fix.diff has 2 edits. With it the verdict is MATCH." in run.stdout, run
    assert json.loads((tmp_path / "report.json").read_text())["patch"]["left"] == []
    assert {file: file.read_bytes() for file in before} == before
    subprocess.run(["git", "apply", "fix.diff"], cwd=tmp_path, check=True)
    # The helper's other caller and the first block are right, so both edits belong to the callers.
    fixed = PORT.replace("second = Block(1e-5)", "second = Block(0.001)").replace("second(x))", "second(x), slope=0.3)")
    applied = {file: file.read_bytes() for file in before}
    assert applied == saved(tmp_path, layers=LAYERS, port=fixed)


def test_a_file_that_the_reference_loads_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = "import torch\nimport shared\nclass Net(torch.nn.Module):\n  def forward(self, x):\n    return {}\n"
    port = model.format("shared.scaled(x).relu()")
    saved(tmp_path, shared="def scaled(x):\n  return x * 2.5\n", port=port, reference=model.format("(x * 3.5).tanh()"))
    patch = onnxdiff.compare("port.py", "reference.py", X, patch="fix.diff").patch
    assert (patch.edits, patch.verdict, len(patch.left), patch.shared) == (1, "mismatch", 1, ("shared.py",))
    assert "+    return shared.scaled(x).tanh()" in (tmp_path / "fix.diff").read_text()


def test_a_patch_replaces_no_source_and_takes_no_live_model(tmp_path):
    saved(tmp_path, port=PORT, reference=REFERENCE)
    with pytest.raises(onnxdiff.OnnxdiffError, match="would overwrite"):
        onnxdiff.compare(tmp_path / "port.py", tmp_path / "reference.py", X, patch=tmp_path / "port.py")
    with pytest.raises(onnxdiff.OnnxdiffError, match="Name A's Python file"):
        onnxdiff.compare(PADDLE.nn.ReLU(), TORCH.nn.ReLU(), X, patch=tmp_path / "fix.diff")


def test_an_optimizers_setting_is_patched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = (
        "import torch\nfrom torch import nn\n"
        "def build():\n  return nn.Linear(8, 2)\n"
        "def optimizer(model):\n  return torch.optim.SGD(model.parameters(), 0.1{})\n"
    )
    saved(tmp_path, port=model.format(""), reference=model.format(", weight_decay=0.5"))
    patch = onnxdiff.compare("port.py", "reference.py", X, sync_weights=True, steps=1, patch="fix.diff").patch
    assert patch.verdict == "match" and "0.1, weight_decay=0.5)" in (tmp_path / "fix.diff").read_text()


def test_no_installed_file_is_edited_and_none_that_the_reference_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vendor" / "library-1.0.dist-info").mkdir(parents=True)  # as `pip install --target` leaves it
    saved(tmp_path / "vendor", library="def scaled(x):\n  return x * 2.5\n")
    model = "import runpy, sys, torch\n{}\nclass Net(torch.nn.Module):\n  def forward(self, x):\n    return {}\n"
    port = model.format(
        "sys.path.append('vendor')\nimport config, library", "library.scaled(x), x.clamp(min=config.low)"
    )
    reference = model.format("low = runpy.run_path('config.py')['low']", "x * 3.5, x.clamp(min=2 * low)")
    saved(tmp_path, config="low = 0.25\n", port=port, reference=reference)
    patch = onnxdiff.compare("port.py", "reference.py", X, patch="fix.diff").patch
    edited = [line for line in (tmp_path / "fix.diff").read_text().splitlines() if line.startswith("+++")]
    assert (edited, patch.verdict, patch.shared) == (["+++ b/port.py"], "mismatch", ("config.py",))


def test_a_wrong_axis_behind_another_fault_and_an_active_dropout_are_patched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = (
        "from {0} import nn\nimport {0}.nn.functional as F\n"
        "class Net(nn.{1}):\n  def __init__(self):\n    super().__init__()\n    self.fc = nn.Linear(8, 2)\n"
        "  def forward(self, x):\n    x = {2}\n    x = x.flatten({3})\n    return F.dropout(self.fc(x), 0.1{4})\n"
    )
    port = model.format("paddle", "Layer", "F.relu(x)", 2, "")
    saved(tmp_path, port=port, reference=model.format("torch", "Module", "x", 1, ", self.training"))
    patch = onnxdiff.compare(
        "port.py", "reference.py", X.reshape(2, 2, 2, 2), sync_weights=True, patch="fix.diff"
    ).patch
    assert patch.verdict == "match" and "0.1, training=self.training)" in (tmp_path / "fix.diff").read_text()
