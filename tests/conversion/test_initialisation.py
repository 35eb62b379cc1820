import numpy as np
import paddle
import pytest
import torch

import onnxdiff
from onnxdiff.conversion.initialisation import _fitted, differ, sample

DRAWS = {
    "normal": lambda random, size: random.normal(0, 0.02, size),
    "uniform": lambda random, size: random.uniform(-0.0346, 0.0346, size),
    "wider": lambda random, size: random.uniform(-0.04, 0.04, size),
    "shifted": lambda random, size: random.normal(0.005, 0.02, size),
    "zero": lambda random, size: np.zeros(size),
}
IDS = np.array([[3, 1, 4]])


@pytest.mark.parametrize("first", DRAWS)
def test_other_draws_never_differ_and_other_distributions_do(first):
    random = np.random.default_rng(0)

    def differs(second, size):
        return differ(*(sample(DRAWS[name](random, size).astype("float32")) for name in (first, second)), 1e-6)

    assert not any(differs(first, size) for size in (1, 2, 5, 30, 1000) for _ in range(200))
    assert all(differs(second, 10_000) for second in DRAWS if second != first)


@pytest.mark.parametrize(("name", "size"), [("uniform", 128), ("normal", 400), ("truncated", 1000)])
def test_a_small_weights_distribution_gets_its_right_name(name, size):
    for random in map(np.random.default_rng, range(20)):
        drawn = DRAWS.get(name, DRAWS["normal"])(random, 2 * size)
        kept = drawn[np.abs(drawn) < 0.04] if name == "truncated" else drawn
        assert _fitted(sample(kept[:size]))[0].startswith(name)


def test_both_distributions_and_the_initialiser_are_named():
    a, b = paddle.nn.Embedding(169, 50), torch.nn.Embedding(169, 50)
    assert "--init" in onnxdiff.compare(a, b, IDS).findings[0].fix
    [finding] = onnxdiff.compare(a, b, IDS, init=True).findings
    assert "uniform from -0.16" in finding.message and "as normal, with a standard deviation of" in finding.message
    initialiser = eval(finding.fix.partition(" with ")[2].removesuffix("."))
    mended = paddle.nn.Embedding(169, 50, weight_attr=initialiser)
    assert onnxdiff.compare(mended, torch.nn.Embedding(169, 50), IDS, init=True).verdict == "match"


def test_a_layer_that_does_not_run_is_compared_too():
    def build(nn, deviation):
        model = nn.Embedding(8, 4)
        model.spare = nn.Embedding(100, 9)
        nn.init.normal_(model.weight, 0, 1), nn.init.normal_(model.spare.weight, 0, deviation)
        return model

    a, b = (torch.nn.Sequential(build(torch.nn, deviation)) for deviation in (1, 0.1))
    [finding] = onnxdiff.compare(a, b, IDS, init=True).findings
    assert finding.a.module == "0.spare" and "torch.nn.init.normal_(tensor, 0, 0." in finding.fix


def test_a_weight_without_a_counterpart_is_not_judged_unless_it_is_ignored():
    a, b = (torch.nn.Sequential(torch.nn.Embedding(8, 4)) for _ in range(2))
    a[0].spare = torch.nn.Linear(3, 3)
    assert onnxdiff.compare(a, b, IDS, init=True).verdict == "inconclusive"
    assert onnxdiff.compare(a, b, IDS, init=True, ignore="0.spare").verdict == "match"
