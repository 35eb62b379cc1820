"""Each export, replay and request to a model fails in turn. What could not be done must never pass for agreement."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.recording import export
from onnxdiff.sides.local import LocalSide

X = weight("rows", 4, 6, scale=1)


def network(kit, middle):
    first, last = (kit.linear(weight(name, 6, 6)) for name in ("first", "last"))
    return kit.block(lambda s, x: s.last(middle(kit, s.first(x))), first=first, last=last)


def hooked(kit, x):
    if kit.is_paddle and not x.stop_gradient:
        x.register_hook(lambda gradient: 2 * gradient)
    return kit.ops.tanh(x)


def optimizers(rate):
    return (
        lambda model: PADDLE.ops.optimizer.SGD(rate, parameters=model.parameters()),
        lambda model: TORCH.ops.optim.SGD(model.parameters(), 0.1),
    )


def tanh(kit, x):
    return kit.ops.tanh(x)


# Each fault shows in one way only, so that losing that way would lose the fault.
FAULTY = {
    "a small constant": (lambda k, x: k.ops.tanh(x) * (1.0001 if k.is_paddle else 1.0002), {}),
    "a wrong export hides it": (lambda k, x: k.F.gelu(x, True) if k.is_paddle else k.F.gelu(x), {}),
    "in an opaque call": (lambda k, x: k.ops.lgamma(x * x + 1) if k.is_paddle else k.ops.digamma(x * x + 1), {}),
    "behind a threshold": (lambda k, x: k.ops.where(x * (1.001 if k.is_paddle else 1.002) > 0.5, x, -x), {}),
    "a call's gradient": (lambda k, x: k.doubling_gradient(x) if k.is_paddle else x.clone(), {"backward": True}),
    "a hook": (hooked, {"backward": True}),
    "an update": (tanh, {"steps": 2, "optimizer": optimizers(0.101)}),
}


@contextmanager
def failing(fails):
    """`fails(kind, number)` says whether to refuse a request. Gives the number of requests of each kind."""
    counts = Counter()

    def refused(*kind):
        counts[kind] += 1
        return fails(kind, counts[kind])

    def replay(side, *args, real=LocalSide.replay, **kwargs):
        if refused(side.converter.name, "a replay"):
            raise NotEvaluable("it was made to fail")
        return real(side, *args, **kwargs)

    def perform(side, job, doing, real=LocalSide.perform):
        if refused(side.converter.name, doing):
            raise NotEvaluable("it was made to fail")
        return real(side, job, doing)

    def attach(call, outcome, real=export._attach):
        return real(call, "it was made to fail" if refused(call.place.op.partition(".")[0], "an export") else outcome)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalSide, "replay", replay)
        patch.setattr(LocalSide, "perform", perform)
        patch.setattr(export, "_attach", attach)
        yield counts


def verdict(run, fails):
    with failing(fails):
        try:
            return run().verdict
        except OnnxdiffError:
            return "error"


def comparing(middle, options):
    return lambda: onnxdiff.compare(network(PADDLE, middle), network(TORCH, middle), X, **options)


def failures(counts):
    """For each kind of request: all of them on one side, and then a single one on the other."""
    random = np.random.default_rng(0)
    for what in sorted({kind[1] for kind in counts}):
        kinds = random.permutation(sorted(kind for kind in counts if kind[1] == what)).tolist()
        always, once = tuple(kinds[0]), (tuple(kinds[-1]), random.integers(counts[tuple(kinds[-1])]) + 1)
        yield f"{always} always", lambda asked, number, kind=always: asked == kind
        yield f"{once}", lambda *request, wanted=once: request == wanted
    yield "everything", lambda asked, number: True


@pytest.mark.parametrize("fault", FAULTY)
def test_no_failure_turns_a_fault_into_a_match(fault):
    run = comparing(*FAULTY[fault])
    with failing(lambda kind, number: False) as counts:
        assert run().verdict == "mismatch"
    assert [name for name, fails in failures(counts) if verdict(run, fails) == "match"] == []


@pytest.mark.parametrize(
    "run",
    [
        comparing(tanh, {"steps": 2, "optimizer": optimizers(0.1), "repeat": 2, "trials": False}),
        lambda: onnxdiff.check(network(PADDLE, tanh), X, backward=True, repeat=2),
    ],
    ids=["compare", "check"],
)
def test_a_phase_that_always_fails_leaves_a_sound_model_unmatched(run):
    with failing(lambda kind, number: False) as counts:
        assert run().verdict == "match"
    # Getting ready measures nothing. Without it, a port that raises is an error.
    phases = [kind for kind in counts if kind[1] not in ("a replay", "an export", "getting ready")]
    assert len(phases) >= 2
    assert [phase for phase in phases if verdict(run, lambda kind, _, phase=phase: kind == phase) == "match"] == []
