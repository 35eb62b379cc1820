"""No name decides a claim, and a waiver reaches only the claims that it names."""

import numpy as np
import paddle
import pytest
import torch
from expectations import assert_match, compare, function, note_texts, only_finding
from kits import weight

import onnxdiff
from onnxdiff.commands.acceptance.toml_file import extended

X = weight("rows", 2, 3, 5, scale=1)


@pytest.mark.parametrize("name", ["cached_features", "past_key_values"])
def test_an_outputs_name_does_not_free_its_axes(name):
    build = function(lambda k, x: {"y": x * 2, name: k.permute(k.F.relu(x), 0, *((2, 1) if k.is_paddle else (1, 2)))})
    only_finding(compare(build, X))


def test_one_number_agrees_in_either_shape_with_a_note():
    report = compare(function(lambda k, x: x.sum().reshape([1] if k.is_paddle else [])), X)
    assert_match(report)
    assert "Both hold one number" in note_texts(report)


def test_an_input_of_large_values_is_redrawn():
    def build(kit):
        slope = 0.01 if kit.is_paddle else 0.012
        head = kit.linear(weight("head", 4, 5))
        return kit.block(lambda s, x: s.head(kit.F.leaky_relu(x / 3000, slope)).argmax(-1), head=head)

    assert "negative_slope" in only_finding(compare(build, np.rint(9000 * X))).message


def test_the_same_python_filter_matches():
    assert_match(
        compare(
            function(
                lambda k, x: x[0][
                    k.tensor([i for i, s in enumerate(x[1, :, 0].tolist()) if s > min(x[1, :, 0].tolist())])
                ]
            ),
            X,
        )
    )


def test_a_rule_does_not_waive_another_fault_on_its_line():
    def pyramid(kit, x):
        return kit.concat([kit.F.avg_pool2d(x, k, 1, k // 2) for k in (3, 5 if kit.is_paddle else 9)], 1)

    report = compare(function(pyramid), weight("image", 1, 2, 12, 12, scale=1), allow="avg-pool-padding")
    assert "kernel_size" in only_finding(report).message


def norms(momentum, **options):
    a, b = paddle.nn.Sequential(paddle.nn.BatchNorm1D(3, momentum)), torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    return onnxdiff.compare(a, b, X, train=True, sync_weights=True, **options)


def test_each_convention_of_a_running_statistic_is_waived_alone():
    rules = ["batch-norm-momentum", "running-variance"]
    assert [norms(0.1, allow=allowed).verdict for allowed in (rules[:1], rules[1:], rules)] == ["mismatch"] * 2 + [
        "match"
    ]


def steps(rate, **options):
    optimizers = (
        lambda model: paddle.optimizer.AdamW(rate, parameters=model.parameters(), weight_decay=0.1),
        lambda model: torch.optim.AdamW(model.parameters(), 1e-2),
    )
    a, b = paddle.nn.Linear(5, 3), torch.nn.Linear(5, 3)
    return onnxdiff.compare(a, b, X, sync_weights=True, steps=2, optimizer=optimizers, **options)


@pytest.mark.parametrize(("run", "accepted", "worse"), [(norms, 0.9, 0.1), (steps, 1e-2, 1.0)])
def test_an_accepted_fault_excuses_no_other_at_its_place(tmp_path, run, accepted, worse):
    (path := tmp_path / "accepted.toml").write_text(extended(path, run(accepted), "Known."), "utf-8")
    assert [run(setting, accept=path).verdict for setting in (accepted, worse)] == ["match", "mismatch"]
