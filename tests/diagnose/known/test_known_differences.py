"""Every row of the table: its pair is recognised, and its fixes give the other framework's result."""

from functools import cache
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import onnxdiff
from onnxdiff.diagnose.known.formulas import FORMULAS
from onnxdiff.diagnose.known.page import page
from onnxdiff.diagnose.known.table import rules
from onnxdiff.errors import OnnxdiffError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FRAMEWORKS = {"paddle": paddle, "torch": torch}
OTHER = {"paddle": "torch", "torch": "paddle"}
FORWARD = ("argument", "formula", "in place")
STEPS = ("setting", "update")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


ARRAYS = {
    "x": normal(0, 2, 4, 6, 6),
    "cube": normal(1, 4, 4, 4),
    "m": normal(2, 6, 4),
    "square": normal(3, 4, 4),
    "p": np.random.default_rng(4).dirichlet(np.ones(4), 6).astype("float32"),
    "w": np.array([0.5, 1, 2, 3], "float32"),
    "grid": np.tanh(normal(5, 2, 3, 3, 2)),
    "labels": np.array([2, 1, 0, 3, 1, 0]),
    "padded_labels": np.array([2, -100, 0, 3, 1, 0]),
    "cube_labels": np.random.default_rng(6).integers(0, 4, (4, 4)),
    "text": np.array([[1, 2], [3, 1], [2, 3], [1, 3]]),
    "frames": np.full(4, 4),
    "letters": np.full(4, 2),
}
KINKS = np.array([0, 1, 1, -1, 0.5, 0], "float32")
# Small, as gradients often are, so that an epsilon shows.
FEATURES = normal(7, 6, 4) / 300


def named(*signs):
    return [name for name, rule in rules().items() if rule.sign in signs]


def evaluated(name, code, **values):
    framework, (*statements, expression) = FRAMEWORKS[name], code.split("; ")
    optim = paddle.optimizer if name == "paddle" else torch.optim
    scope = {name: framework, "nn": framework.nn, "F": framework.nn.functional, "optim": optim, **values}
    exec("\n".join(statements), scope)
    return eval(expression, scope)


def tensor(name, array):
    return paddle.to_tensor(array) if name == "paddle" else torch.tensor(array)


def model(name, run, **layers):
    class Model(paddle.nn.Layer if name == "paddle" else torch.nn.Module):
        def forward(self, *args, **kwargs):
            return run(self, *args, **kwargs)

    made = Model()
    for key, layer in layers.items():
        setattr(made, key, layer)
    return made


def seeded(name, layer):
    for seed, (_, parameter) in enumerate(sorted(layer.named_parameters(), key=lambda each: each[0][:7])):
        values = normal(seed, *parameter.shape) / 2
        parameter.set_value(values) if name == "paddle" else parameter.data.copy_(torch.tensor(values))
    return layer


def branch(name, code):
    if code.startswith("nn."):
        return model(name, lambda s, **values: s.layer(values["cube"])[0], layer=seeded(name, evaluated(name, code)))
    return model(name, lambda _, **values: evaluated(name, code, **values))


def branching(name, names):
    """All rows in one model, so that one export serves them."""
    branches = {row: branch(name, rules()[row].pair[name]) for row in names}
    return model(name, lambda s, **values: {row: getattr(s, row)(**values) for row in names}, **branches)


@cache
def forward_findings(port):
    return onnxdiff.compare(*(branching(name, named(*FORWARD)) for name in (port, OTHER[port])), ARRAYS).findings


@pytest.mark.parametrize("port", FRAMEWORKS)
@pytest.mark.parametrize("row", named(*FORWARD))
def test_a_pair_is_recognised_and_its_fix_edits_the_port(row, port):
    found = [each for each in forward_findings(port) if (each.a or each.b).module.partition(".")[0] == row]
    assert [each.rule for each in found] == [row], found
    assert f"{port}'s" in found[0].fix.lower() if found[0].verified else rules()[row].fixes[port] in found[0].fix


@pytest.mark.parametrize("port", FRAMEWORKS)
@pytest.mark.parametrize("row", named(*FORWARD))
def test_a_fix_gives_the_other_result(row, port):
    def result(name, code):
        return branch(name, code)(**{key: tensor(name, x) for key, x in ARRAYS.items()}).detach().numpy()

    rule = rules()[row]
    fixed, other = result(port, rule.fixes[port]), result(OTHER[port], rule.pair[OTHER[port]])
    np.testing.assert_allclose(fixed, other, rtol=1e-4, atol=1e-6)


def test_kinks_are_recognised():
    report = onnxdiff.compare(*(branching(name, named("kink")) for name in FRAMEWORKS), {"k": KINKS}, backward=True)
    assert {each.a.module: each.rule for each in report.notes if each.rule} == {row: row for row in named("kink")}


@pytest.mark.parametrize("port", FRAMEWORKS)
@pytest.mark.parametrize("row", named("kink"))
def test_a_fix_gives_the_other_gradient(row, port):
    def gradient(name, code):
        k = tensor(name, KINKS).requires_grad_()
        evaluated(name, code, k=k).sum().backward()
        return k.grad.numpy()

    rule = rules()[row]
    np.testing.assert_allclose(gradient(port, rule.fixes[port]), gradient(OTHER[port], rule.pair[OTHER[port]]))


def normalising(codes, **options):
    return onnxdiff.compare(
        *(evaluated(name, code) for name, code in codes.items()), ARRAYS["x"], train=True, **options
    )


@pytest.mark.parametrize("row", named("statistics"))
def test_running_statistics_are_recognised(row):
    rule = rules()[row]
    assert [each.rule for each in normalising(rule.pair).findings] == [row]
    for port, fix in rule.fixes.items():
        assert normalising({**rule.pair, port: fix}, allow="running-variance").verdict == "match"


def test_a_finding_that_nothing_mends_offers_the_flag_that_waives_it_alone():
    pair = rules()["running-variance"].pair
    assert "--allow running-variance" in normalising(pair).findings[0].fix
    assert normalising(pair, allow="running-variance").verdict == "match"
    slower = {**pair, "paddle": "nn.BatchNorm2D(4, momentum=0.99)"}
    assert normalising(slower, allow="running-variance").verdict == "mismatch"
    with pytest.raises(OnnxdiffError, match="Did you mean running-variance"):
        normalising(pair, allow="running_variance")


def stepping(codes):
    def make(name):
        first, second = (FRAMEWORKS[name].nn.Linear(4, 4) for _ in range(2))
        return model(name, lambda s, x: s.first(x) + s.second(x * 2), first=first, second=second)

    def optimizer(name):
        return lambda s: evaluated(name, codes[name], first=[s.first.weight], second=[s.second.weight])

    paddle.seed(0)
    torch.manual_seed(0)
    models = [make(name) for name in codes]
    for each in models:
        for layer in (each.first, each.second):
            layer.bias.requires_grad_(False)
    return onnxdiff.compare(*models, FEATURES, sync_weights=True, steps=2, optimizer=tuple(map(optimizer, codes)))


@pytest.mark.parametrize("row", named(*STEPS))
def test_optimizers_are_recognised_and_mended(row):
    rule = rules()[row]
    before = stepping(rule.pair)
    assert [each.rule for each in before.findings] == [row], str(before)
    for port, fix in rule.fixes.items():
        after = stepping({**rule.pair, port: fix})
        if row == "rmsprop-epsilon":  # No epsilon makes the two formulas equal.
            assert after.steps[-1].weight_drift < before.steps[-1].weight_drift
        else:
            assert after.verdict == "match", str(after)


GROUPS = "[{'params': first}, {'params': second, 'weight_decay': %s}]"


@pytest.mark.parametrize("port", FRAMEWORKS)
def test_a_group_is_named_by_its_parameters(port):
    codes = {
        "paddle": f"optim.AdamW(0.1, parameters={GROUPS % 0.5})",
        "torch": f"optim.Adam({GROUPS % 0.25}, 0.1, weight_decay=0.01, decoupled_weight_decay=True)",
    }
    [finding] = stepping({port: codes[port], **codes}).findings
    assert finding.verified
    assert f"weight_decay={0.25 if port == 'paddle' else 0.5} to a group of second.weight" in finding.fix
    assert "Adam" not in finding.message


@pytest.mark.parametrize(
    ("row", "limit"),
    [
        ("hardshrink-threshold", "holds on a CPU"),
        ("erfinv-range", "holds on a CPU"),
        ("leaky-relu-gradient-at-zero", "holds on a CPU"),
        ("clip-gradient-at-limit", "holds for torch 2.14"),
    ],
)
def test_a_row_that_holds_only_somewhere_says_where(row, limit):
    assert limit in rules()[row].why
    assert all(limit in each.message for each in forward_findings("paddle") if each.rule == row)


def test_the_formulas_and_the_page_follow_the_table():
    assert sorted(FORMULAS) == sorted(named("formula"))
    assert (Path(__file__).parents[3] / "docs/known-differences.md").read_text(encoding="utf-8") == page()
