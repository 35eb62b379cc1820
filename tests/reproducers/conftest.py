"""Real comparisons of tiny models. Each pair has a branch for each fault, so that one run serves many tests."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

from onnxdiff.reproducers import verification
from onnxdiff.reproducers.drafting import MENDED
from onnxdiff.reproducers.script_runner import run_script


class PaddleBranches(paddle.nn.Layer):
    def __init__(self, branches):
        super().__init__()
        for name, branch in branches.items():
            self.add_sublayer(name, branch if isinstance(branch, paddle.nn.Layer) else PaddleCall(branch))

    def forward(self, x):
        return {name: branch(x) for name, branch in self.named_children()}


class TorchBranches(torch.nn.Module):
    def __init__(self, branches):
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch if isinstance(branch, torch.nn.Module) else TorchCall(branch))

    def forward(self, x):
        return {name: branch(x) for name, branch in self.named_children()}


class PaddleCall(paddle.nn.Layer):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.run(x)


class TorchCall(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.run(x)


@dataclass
class Reproducer:
    folder: Path

    @property
    def text(self):
        return (self.folder / "reproduce.py").read_text(encoding="utf-8")

    @property
    def data(self):
        with np.load(self.folder / "data.npz") as file:
            return dict(file)

    def status(self, old="", new=""):
        """The exit status, with a piece of the text replaced for this one run."""
        assert old in self.text, self.text
        return self._run(self.text.replace(old, new))

    def status_when_mended(self):
        assert MENDED in self.text, self.text
        return self._run(re.sub(rf".*\n( *){MENDED}", r"\1", self.text))

    def _run(self, text):
        try:
            exec(text, {"__file__": str(self.folder / "reproduce.py")})
        except SystemExit:
            return 1
        return 0


@dataclass
class Written:
    report: object
    folder: Path

    def __getitem__(self, module):
        """The reproducer of the finding in a branch, or of the optimizers' for the empty name."""
        (number,) = [n for n, x in enumerate(self.report.findings, 1) if (x.a or x.b).module == module]
        return Reproducer(self.folder / str(number))


@pytest.fixture(autouse=True)
def what_scripts_set(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with np.printoptions():
        yield


@pytest.fixture(scope="session")
def x():
    return np.random.default_rng(0).standard_normal((2, 8, 6, 6), dtype=np.float32)


@pytest.fixture(scope="session")
def models():
    def make(branches):
        a, b = ({name: pair[side] for name, pair in branches.items()} for side in (0, 1))
        return PaddleBranches(a), TorchBranches(b)

    return make


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Calls `compare` or `check`. The scripts run in this process, to spare the imports, unless `fresh`."""

    def run(command, *args, fresh=False, **options):
        folder = tmp_path_factory.mktemp("reproducers")
        with pytest.MonkeyPatch.context() as patch, np.printoptions():
            patch.setattr(sys, "excepthook", sys.excepthook)
            if not fresh:
                patch.setattr(verification, "run_scripts", lambda scripts, python: list(map(run_script, scripts)))
            return Written(command(*args, reproducers=folder, **options), folder)

    return run
