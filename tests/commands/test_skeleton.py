"""What the commands share: options, and the joining of phases and runs."""

import numpy as np
import pytest
import torch

import onnxdiff
from onnxdiff.commands.joining import joined
from onnxdiff.commands.options import Options
from onnxdiff.core.claims import REPEATS
from onnxdiff.core.result import Result, observed
from onnxdiff.verify.verdict import verdict_of

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def test_steady_models_still_match_under_repeat():
    model = torch.nn.Linear(4, 4)
    report = onnxdiff.compare(model, model, X, repeat=2)
    assert report.verdict == "match", report
    assert REPEATS.name in [entry.name for entry in report.observations]


@pytest.mark.parametrize("order", [1, -1])
def test_one_run_does_not_settle_what_another_left_unknown(order):
    runs = {"x.npy": Result(asked=(REPEATS,)), "y.npy": observed(REPEATS)}
    assert verdict_of(joined(dict(list(runs.items())[::order]), "input")) == "inconclusive"


def test_an_interpreter_in_the_working_directory_is_not_looked_up_on_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").touch()
    (tmp_path / "python").touch(mode=0o755)
    assert Options.of({"python": "./python"}).subject("a", "net.py").python == tmp_path / "python"
    assert Options.of({"python": ""}).subject("a", "net.py").python is None


def test_an_unused_random_draw_does_not_hide_a_gradient_hook():
    class Net(torch.nn.Linear):
        def forward(self, x):
            torch.rand(3)
            return super().forward(x)

    model = Net(4, 4)
    model.weight.register_hook(lambda gradient: 2 * gradient)
    [finding] = onnxdiff.check(model, X, backward=True).findings
    assert (finding.cause, finding.phase) == ("unexplained", "backward")
