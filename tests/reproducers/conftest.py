"""Real comparisons of tiny models, whose scripts run in this process unless a test asks for a fresh one."""

import runpy
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch

import onnxdiff
from onnxdiff import comparison
from onnxdiff.checking import pipeline
from onnxdiff.reproducers import rehearsal
from onnxdiff.reproducers.rehearse import rehearse
from onnxdiff.reproducers.writing import write_check_reproducers, write_reproducers

X = np.random.default_rng(0).standard_normal((2, 4, 6, 6), dtype=np.float32)


class PaddleNet(paddle.nn.Layer):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, x):
        return self.run(self, x)


class TorchNet(torch.nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


@pytest.fixture
def nets():
    paddle.seed(0)
    torch.manual_seed(0)
    return SimpleNamespace(paddle=PaddleNet, torch=TorchNet, x=X)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(rehearsal, "run_scripts", lambda scripts: [rehearse(script) for script in scripts])


@pytest.fixture
def compare(monkeypatch, tmp_path, in_process):
    """Writes into `tmp_path` while the sides are still open."""
    judge, assemble, differentiate = comparison.judge_training, comparison.assemble, {}

    def judging(bench, judgement, sides, *args, **kwargs):
        differentiate.update({name: side.differentiate for name, side in sides.items()})
        return judge(bench, judgement, sides, *args, **kwargs)

    def assembling(bench, judgement, *args, **kwargs):
        report = assemble(bench, judgement, *args, **kwargs)
        return write_reproducers(bench, judgement, report, tmp_path, print, differentiate)

    monkeypatch.setattr(comparison, "judge_training", judging)
    monkeypatch.setattr(comparison, "assemble", assembling)
    return lambda a, b, x=X, **options: onnxdiff.compare(a, b, x, **options)


@pytest.fixture
def check(monkeypatch, tmp_path, in_process):
    report_of = pipeline.report_of

    def reporting(parts, side, *args, **kwargs):
        return write_check_reproducers(side, report_of(parts, side, *args, **kwargs), tmp_path, print)

    monkeypatch.setattr(pipeline, "report_of", reporting)
    return onnxdiff.check


@pytest.fixture
def status(tmp_path):
    """The exit status of a finding's script, with a piece of its text replaced for this one run."""

    def run(old="", new="", number=1):
        script = tmp_path / str(number) / "reproduce.py"
        text = script.read_text(encoding="utf-8")
        assert old in text, text
        script.write_text(text.replace(old, new) if old else text, encoding="utf-8")
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(script), run_name="__main__")
        script.write_text(text, encoding="utf-8")
        return ending.value.code

    return run


@pytest.fixture
def data(tmp_path):
    def read(number=1):
        with np.load(tmp_path / str(number) / "data.npz", allow_pickle=False) as file:
            return dict(file)

    return read
