"""What `--watch` reuses of an earlier run must never stand for a region that has changed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnxdiff.commands.compare import compare_runs
from onnxdiff.commands.options import Options, Request
from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.inputs import Inputs
from onnxdiff.report.changes import changes
from onnxdiff.sides.auditing import audited
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject
from onnxdiff.verify.settled import Settled

X = Inputs((np.random.default_rng(0).standard_normal((3, 4), "float32"),))


class Net(torch.nn.Module):
    def __init__(self, slope=0.1, shift=0.0, table=2.0, hidden=np.tanh, last=F.relu):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.bias.data += shift
        self.slope, self.table, self.hidden, self.last = slope, torch.full((4,), table), hidden, last

    def forward(self, x):
        x = F.leaky_relu(self.first(x), self.slope)
        x = self.second(x) * self.table
        return self.last(torch.from_numpy(self.hidden(x.detach().numpy())))


@pytest.fixture(scope="module")
def compared():
    """Each A against one recording of B. Gives the report, and how many regions were judged."""
    settled, subjects = Settled(), {"b": Subject(Net())}
    with open_sides(subjects, X) as [side_b]:
        b = audited(side_b, side_b.capture())

        def compare(model):
            request = Request("compare", {"a": Subject(model), **subjects}, Options(trials=False), X)
            with open_sides({"a": Subject(model)}, X) as [side]:
                a = audited(side, side.capture())
                fresh, kept = (
                    report_of(compare_runs(a, b, replace(request, settled=x)).result) for x in (None, settled)
                )
            assert kept.to_json() == fresh.to_json()
            return kept, len(kept.regions) - sum(settled.spared.values())

        yield compare


@pytest.mark.parametrize(
    "edit", [{"slope": 0.2}, {"shift": 1.0}, {"table": 3.0}, {"last": torch.abs}], ids=lambda edit: next(iter(edit))
)
def test_the_regions_far_from_an_edit_are_not_judged_again(compared, edit):
    right, _ = compared(Net())
    wrong, judged = compared(Net(**edit))
    assert (right.verdict, wrong.verdict) == ("match", "mismatch") and 2 <= judged <= len(wrong.regions) - 3
    assert [line.split(":")[0] for line in (*changes(right, wrong), *changes(wrong, right))] == ["New", "Fixed"]


def test_an_edit_to_code_outside_the_framework_is_seen(compared):
    assert compared(Net())[0].verdict == "match"
    assert compared(Net(hidden=np.sin))[0].verdict == "mismatch"


def test_a_finding_that_another_may_hide_is_not_called_fixed(compared):
    [first], other = compared(Net(slope=0.2))[0].findings, compared(Net(table=3.0))[0]
    by_trial = replace(other, findings=(replace(first, trial="a batch of 3"),))
    assert [line.split(":")[0] for line in changes(by_trial, other)] == ["No longer shown", "New"]
    assert list(changes(other, other)) == ["No finding is fixed, and none is new."]
