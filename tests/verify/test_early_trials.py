"""Trials that run beside the judge, and that take their copy of the weights from the recording."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import onnxdiff
from onnxdiff.commands import compare
from onnxdiff.commands.options import Options
from onnxdiff.commands.trials import can_start_early
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import Mode
from onnxdiff.core.registry import converter_for
from onnxdiff.core.trial import Trial
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.recording import in_place
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.trials.runs import TrialRuns

X = np.random.default_rng(0).standard_normal((1, 5, 8), "float32")
MODEL = """\
import paddle

class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.layer = paddle.nn.Linear(8, 4)

    def forward(self, x):
        assert x.shape[1] <= {longest}
        return self.layer(x - x.mean({axes}, keepdim=True))
"""


def test_trials_that_ran_ahead_give_the_report_of_those_that_were_waited_for(tmp_path, monkeypatch):
    """The first trial differs. The last one, which A refuses, runs only where nobody has asked for it."""
    a, b = tmp_path / "a.py", tmp_path / "b.py"
    a.write_text(MODEL.format(axes=[0, 1], longest=5))
    b.write_text(MODEL.format(axes=[1], longest=1000))
    refused, take, judge = threading.Event(), TrialRuns._attempt, compare.verify_forward

    def noted(*arguments):
        if (taken := take(*arguments)).refusals:
            refused.set()
        return taken

    def slow_judge(*arguments):
        assert refused.wait(120)
        return judge(*arguments)

    monkeypatch.setattr(TrialRuns, "_attempt", noted)
    monkeypatch.setattr(compare, "verify_forward", slow_judge)
    early = onnxdiff.compare(a, b, X)
    monkeypatch.setattr(compare, "can_start_early", lambda *_: False)
    assert [finding.trial for finding in early.findings] == ["a batch of 3"]
    assert str(early) == str(onnxdiff.compare(a, b, X))


def test_no_trial_runs_ahead_of_the_judge_where_a_weight_has_no_copy(tmp_path, monkeypatch):
    """A trial that writes to it, or a crash in one, would change what the judge reads."""
    worker, request = SimpleNamespace(live=True, has_process=True), SimpleNamespace(mode=Mode(), options=Options())

    def starts_early():
        run = recorded(Counting(), tmp_path).recording.capture
        return can_start_early({"a": worker, "b": worker}, run, run, pair_outputs(run, run), request)

    assert starts_early()
    monkeypatch.setattr(in_place, "MOST_COPIED", 0)
    monkeypatch.setattr(in_place, "SMALLEST_LEFT", 100)
    assert not starts_early()


class Counting(torch.nn.Module):
    """Only a batch of several samples writes to its weights."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)

    def forward(self, x):
        if len(x) > 1:
            self.layer.weight.data += 1
        return self.layer(x)


def recorded(model, folder):
    side = LocalSide(converter_for(model), model, Inputs((X,)), device=None, folder=folder)
    side.capture()
    return side


@pytest.mark.parametrize("loaded", [False, True])
def test_a_trial_leaves_the_weights_as_it_found_them_and_not_as_they_were_recorded(loaded, tmp_path):
    side = recorded(model := Counting(), tmp_path)
    if loaded:
        side.load_weights({"layer.weight": np.full((4, 8), 7, "float32")})
    before = model.layer.weight.detach().clone()
    side.run_first([Trial(Inputs((X.repeat(2, 0),)))])
    assert torch.equal(model.layer.weight, before)


def test_a_large_weight_may_be_loaded_between_trials_and_not_written_in_one(tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "MOST_COPIED", 0)
    monkeypatch.setattr(in_place, "SMALLEST_LEFT", 100)
    side = recorded(Counting(), tmp_path)
    assert list(side.recording.tensors.held) == ["layer.weight"]
    side.load_rows("layer.weight", 0, np.zeros((4, 8), "float32"))
    [outputs] = side.run_first([Trial(Inputs((X,)))])[1].outputs.values()
    assert (outputs == outputs[0, 0]).all()
    with pytest.raises(NotEvaluable, match=r"changed layer\.weight"):
        side.run_first([Trial(Inputs((X.repeat(2, 0),)))])
    # The later trials still run, and show what the write has done.
    [changed] = side.run_first([Trial(Inputs((X,)))])[1].outputs.values()
    assert not np.allclose(changed, outputs)
