"""Whole searches of a model, with faults planted in torch's own kernels."""

import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import onnxdiff

MODEL = """
import sys
import numpy as np
import torch

SECOND_DEFECT = {second}
open("prefix.txt", "w").write(sys.prefix)
kernels, runs = torch.library.Library("aten", "IMPL"), dict(cosh=0, tan=0)

def of(function, x):
    return torch.from_numpy(np.array(function(x.detach().numpy()), order="C"))

def atan(x):
    large = SECOND_DEFECT and x.dtype == torch.float32 and bool((x.abs() > 50).any())
    return of(np.arctan, x) + (large or not x.is_contiguous())

def cosh(x):
    # As if any run but the model's own had overwritten memory that views need.
    runs["cosh"] += 1
    return of(np.cosh, x) + (runs["cosh"] > 2 and not x.is_contiguous())

def tan(x):
    runs["tan"] += 1
    assert runs["tan"] == 1
    return of(np.tan, x)

for kernel in (atan, cosh, tan):
    kernels.impl(kernel.__name__, kernel, "CPU")

class Net(torch.nn.Module):
    def forward(self, x):
        return (x.atan().cosh() + torch.ones(20)).tan().t().atan()

def build():
    return Net()
"""
X = np.random.default_rng(0).standard_normal((12, 20), np.float32)


def searched(folder, *, second, **options):
    (folder / "net.py").write_text(MODEL.format(second=second), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return onnxdiff.search("net.py", X, rounds=1, **options)


def faults(findings):
    return {(x.a.op.rpartition(".")[2], fault.name) for x in findings if x.phase == "forward" for fault in x.faults}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return folder, searched(folder, second=False)


def test_an_alarm_that_needs_an_earlier_case_is_not_confirmed(first):
    assert faults(first[1].findings) == {("atan", "wrong result with a view")}


def test_a_finding_points_to_the_call_that_meets_the_defect_as_it_is(first):
    [finding] = [x for x in first[1].findings if x.phase == "forward"]
    assert "the model's call of atan, with no mutation." in finding.evidence


def test_calls_with_no_valid_case_are_listed_as_not_judged(first):
    reasons = {x.a[0].op: x.reason for x in first[1].regions if x.result == "not judged"}
    assert reasons == {"torch.ones": "it has no tensor operand", "torch.Tensor.tan": "no valid case ran for it"}


def test_another_seed_in_another_environment_reports_only_the_new_defect(first):
    folder, report = first
    (folder / "report.json").write_text(report.to_json(), encoding="utf-8")
    accept = [sys.executable, "-m", "onnxdiff", "accept", "report.json", "--output", "known.toml"]
    subprocess.run(accept, cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "other"], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder / "other")}))
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")

    again = searched(folder, second=True, seed=1, accept=folder / "known.toml", python=folder / "other")
    assert (folder / "prefix.txt").read_text(encoding="utf-8") == str(folder / "other")
    assert faults(again.findings) == {("atan", "wrong result with large values")}
    assert ("atan", "wrong result with a view") in faults(again.notes)


def test_an_entry_that_names_the_failed_test_still_covers_its_defect(first):
    folder, _ = first
    entry = 'cause = "kernel"\nmodule = ""\nop = "torch.atan"\nfault = "fails the test \'view\'"\nreason = "known"\n'
    (folder / "by_test.toml").write_text(f"[[accepted]]\n{entry}", encoding="utf-8")
    report = searched(folder, second=False, accept=folder / "by_test.toml")
    assert not faults(report.findings)
    assert report.verdict == "inconclusive"
    assert "No valid case ran for the model's tan." in str(report)
