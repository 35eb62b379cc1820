import json
import runpy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import onnxdiff

X = np.random.default_rng(0).standard_normal((3, 4), "float32")


def network(hooked=None, head=nn.Tanh):
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), act=nn.ELU(), last=nn.Linear(4, 4), head=head()))
    if hooked:
        getattr(model, hooked).weight.register_hook(lambda gradient: gradient * 0.5)
    return model


@pytest.mark.parametrize("options", [{"ignore": "head"}, {"only": "first"}, {"allow": "definition"}], ids=str)
def test_an_option_that_names_another_module_leaves_a_hook_in_sight(options):
    report = onnxdiff.compare(network(head=nn.Sigmoid), network("first"), X, backward=True, **options)
    assert [(x.phase, x.side, x.b.module) for x in report.findings] == [("backward", "b", "first")]


def test_check_and_compare_say_the_same_of_a_hook_and_can_ignore_it():
    [alone] = onnxdiff.check(network("last"), X, backward=True).findings
    [paired] = onnxdiff.compare(network("last"), network(), X, backward=True).findings
    assert alone.message.partition("'s ")[2] == paired.message.partition("'s ")[2] and alone.fix == paired.fix
    ignoring = onnxdiff.check(network("last"), X, backward=True, ignore="last")
    assert (ignoring.verdict, ignoring.coverage.ignored) == ("match", 1)


@pytest.mark.parametrize("command", ["compare", "check"])
def test_a_report_quotes_no_file_that_a_capture_names(command, tmp_path):
    (source := tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return torch.log(x)  # SECRET\n"
    )
    model = runpy.run_path(str(source))["Net"]()
    stored = onnxdiff.capture(model, X, tmp_path / "stored")

    def sources(side):
        report = onnxdiff.compare(nn.Tanh(), side, X) if command == "compare" else onnxdiff.check(side, X)
        assert any(place and place.file == str(source) for x in report.notes for place in (x.a, x.b))
        return json.dumps(report.details["sources"])

    assert "SECRET" in sources(model) and "SECRET" not in sources(stored)
