"""The two properties of the design: causes do not decide, and a failure earns nothing."""

from itertools import count

import numpy as np
import pytest
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.diagnose import diagnosis
from onnxdiff.errors import NotEvaluable
from onnxdiff.verify.experiment import Experiment

X = weight("rows", 4, 6, scale=1)


def network(kit, middle):
    first, last = (kit.linear(weight(name, 6, 6)) for name in ("first", "last"))
    return kit.block(lambda s, x: middle(kit, s.last(kit.ops.tanh(s.first(x)))), first=first, last=last)


def either(kit, in_paddle, in_torch):
    return in_paddle if kit.is_paddle else in_torch


OPTIMIZERS = (
    lambda model: PADDLE.ops.optimizer.SGD(0.2, parameters=model.parameters()),
    lambda model: TORCH.ops.optim.SGD(model.parameters(), 0.1),
)
FAULTY = {
    "an argument": (lambda k, x: k.F.leaky_relu(x, either(k, 0.1, 0.2)), {}),
    "an epsilon": (lambda k, x: x / (x * x + either(k, 1e-5, 1e-6)).mean(-1, keepdim=True).sqrt(), {}),
    "behind an argmax": (lambda k, x: (x + k.tensor(np.float32([either(k, 0.02, 0), 0, 0, 0, 0, 0]))).argmax(-1), {}),
    "behind a threshold": (lambda k, x: x > either(k, 0.5, 0.501), {}),
    "a further output": (lambda k, x: either(k, (x, x * 2), (x,)), {}),
    "a dropout's rate": (lambda k, x: k.F.dropout(x, either(k, 0.1, 0.5)), {"train": True}),
    "a gradient": (lambda k, x: k.doubling_gradient(x) if k.is_paddle else x.clone(), {"backward": True}),
    "an update": (lambda k, x: x, {"steps": 1, "optimizer": OPTIMIZERS}),
}
EQUAL = {
    "a shift that a softmax cancels": (lambda k, x: k.F.softmax(x + either(k, 1.0, 2.0), -1), {}),
    "a number that Python reads": (lambda k, x: x / float(x.abs().max()), {}),
    "two spellings": (lambda k, x: k.F.silu(x) if k.is_paddle else x * x.sigmoid(), {"backward": True}),
}


def verdict(middle, options):
    return onnxdiff.compare(network(PADDLE, middle), network(TORCH, middle), X, **options).verdict


@pytest.mark.parametrize("name", [*FAULTY, *EQUAL])
def test_with_no_cause_registered_every_verdict_is_unchanged(name, monkeypatch):
    pair, expected = (FAULTY[name], "mismatch") if name in FAULTY else (EQUAL[name], "match")
    assert verdict(*pair) == expected
    monkeypatch.setattr(diagnosis, "CAUSES", [])
    assert verdict(*pair) == expected


@pytest.mark.parametrize("name", list(FAULTY)[:4])
def test_no_single_experiment_that_fails_gives_a_match(name, monkeypatch):
    """Requests to a model, as for gradients and steps, fail in test_failures_earn_nothing.py."""
    monkeypatch.setattr(diagnosis, "CAUSES", [])

    def failing_at(number):
        runs = count(1)

        def reader(*args, real=Experiment.reader):
            if next(runs) == number:
                raise NotEvaluable("it was made to fail")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(Experiment, "reader", reader)
            return verdict(*FAULTY[name]), next(runs) - 1

    total = failing_at(0)[1]
    # A bisection repeats one experiment many times, so beyond the first few a seeded sample stands for the rest.
    numbers = [*range(1, min(total, 12) + 1), *np.random.default_rng(0).permutation(np.arange(13, total + 1))[:6]]
    assert total and [number for number in numbers if failing_at(number)[0] == "match"] == []
