"""A waived forward fault hides no other fault in its region, and alone it is one finding."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onnxdiff
from onnxdiff.commands.acceptance.toml_file import extended

X = np.random.default_rng(0).standard_normal((8, 6), "float32")


class Net(nn.Module):
    def __init__(self, norm, run=lambda norm, h: norm(h)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.run = nn.Linear(6, 6), norm, run

    def forward(self, x):
        return self.run(self.norm, self.first(x))


def accepting(path, a, b, **options):
    """Accepts the one fault between these two, and gives a function that compares another A."""
    options["trials"] = False
    report = onnxdiff.compare(a, b, X, **options)
    assert len(report.findings) == 1, report
    path.write_text(extended(path, report, "Known."), "utf-8")
    assert onnxdiff.compare(a, b, X, accept=path, **options).verdict == "match"
    return lambda other: onnxdiff.compare(other, b, X, accept=path, **options)


def only_message(report):
    assert report.verdict == "mismatch" and len(report.findings) == 1, report
    return report.findings[0].message


def test_a_cut_gradient_and_a_frozen_weight(tmp_path):
    compare = accepting(tmp_path / "ok.toml", Net(nn.LayerNorm(6, 1e-3)), Net(nn.LayerNorm(6)), backward=True)
    assert "cuts the gradient" in only_message(compare(Net(nn.LayerNorm(6, 1e-3), lambda norm, h: norm(h.detach()))))
    frozen = Net(nn.LayerNorm(6, 1e-3))
    frozen.norm.weight.requires_grad_(False)
    assert "norm.weight frozen" in only_message(compare(frozen))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lambda norm, h: (h > 0).float() + norm.bias, lambda norm, h: h.sigmoid() + norm.bias),
        (lambda norm, h: F.elu(h.detach(), 0.5) + norm.bias, lambda norm, h: F.elu(h).detach() + norm.bias),
    ],
    ids=["a threshold", "both cut"],
)
def test_a_missing_gradient_that_is_no_second_fault(tmp_path, a, b):
    accepting(tmp_path / "ok.toml", Net(nn.LayerNorm(6), a), Net(nn.LayerNorm(6), b), backward=True)


def test_other_running_statistics(tmp_path):
    compare = accepting(tmp_path / "ok.toml", Net(nn.BatchNorm1d(6, 1e-3)), Net(nn.BatchNorm1d(6)), train=True)
    assert "momentum" in only_message(compare(Net(nn.BatchNorm1d(6, 1e-3, momentum=0.9))))
    assert "updates its running statistics" in only_message(compare(Net(nn.BatchNorm1d(6, 1e-3, momentum=0.0))))


def test_buffers_that_only_show_the_forward_fault_again(tmp_path):
    idle = Net(nn.BatchNorm1d(6), lambda m, h: F.batch_norm(h, m.running_mean, m.running_var, m.weight, m.bias))
    accepting(tmp_path / "ok.toml", idle, Net(nn.BatchNorm1d(6)), train=True)


def test_a_wrong_weight_in_another_spelling():
    def written_out(norm, h):
        return (h - h.mean(-1, True)) / (h.var(-1, False, True) + 1e-3).sqrt() * norm.weight + norm.bias

    a, b = Net(nn.LayerNorm(6), written_out), Net(nn.LayerNorm(6))
    only_message(onnxdiff.compare(a, b, X))
    assert onnxdiff.compare(a, b, X, allow="definition").verdict == "match"
    a.norm.weight.data[0] *= 3
    assert "norm.weight" in only_message(onnxdiff.compare(a, b, X, allow="definition"))
