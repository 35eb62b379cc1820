import itertools

import pytest
import torch
from torch import nn
from torch_models import Block, draw, opened, repeat_notes

from onnxdiff.core.mode import Mode
from onnxdiff.errors import NotEvaluable

X = draw(4, 256)
pytestmark = pytest.mark.usefixtures("no_export")


def racing(loses):
    """Sums in another order each time, as atomic additions do. A race can also lose a term."""
    turns = itertools.count()

    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return sum(x.roll(next(turns), 1)[:, int(loses) :].unbind(1))

    return Block(lambda s, x: Total.apply(x).tanh() + Total.apply(x * 0))


@pytest.mark.parametrize(("loses", "cause"), [(False, "rounding"), (True, "kernel")])
def test_only_the_unsteady_call_is_named(loses, cause):
    with opened(racing(loses), X) as (side, evaluator):
        [note] = repeat_notes(side, evaluator, "b", 3)
    assert (note.cause, note.side, note.a, note.b.op) == (cause, "b", None, "Total.apply")
    assert "of 3 repeats" in note.evidence and "use_deterministic_algorithms" in note.fix


def test_dropout_and_running_statistics_are_steady():
    model = nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(0.5, inplace=True))
    with opened(model, X, mode=Mode(train=True)) as (side, evaluator):
        assert repeat_notes(side, evaluator, "a", 2) == ()


def test_a_side_that_cannot_be_run_says_so():
    class Stored:
        def perform(self, job, doing):
            raise NotEvaluable("a capture holds no model")

    [note] = repeat_notes(Stored(), None, "a", 2)
    assert note.cause == "unexplained" and "could not be repeated: a capture holds no model" in note.message
