"""Models called as their users call them, and the numbers that the report gives of the two runs."""

import numpy as np
import paddle
import pytest
import safetensors.numpy
import torch
from torch import nn

import onnxdiff
from onnxdiff.report.markdown import to_markdown
from onnxdiff.report.page import render

X = np.random.default_rng(0).standard_normal((4, 8), "float32")


def network(activation=None, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), activation or nn.Tanh(), nn.Linear(8, 4))


def test_call_model_generates_with_a_model_that_has_no_forward():
    def model():
        torch.manual_seed(0)
        return nn.ModuleDict({"embedding": nn.Embedding(20, 8), "head": nn.Linear(8, 20)})

    def generate(decay):
        def call_model(model, token, *, steps):
            state, tokens = 0, []
            for _ in range(steps):
                state = decay * state + model.embedding(token)
                tokens.append(token := model.head(state).argmax(-1))
            return torch.stack(tokens, 1)

        return call_model

    def compare(a, b):
        return onnxdiff.compare(model(), model(), np.array([3, 7]), kwargs={"steps": 3}, call_model=(a, b))

    report = compare(generate(0.5), generate(0.5))
    assert report.verdict == "match" and "equal in 6 of 6" in str(report), report
    report = compare(generate(0.5), generate(0.51))
    assert report.findings and all("0.51" in finding.message for finding in report.findings), report


def test_a_token_that_equals_another_steps_by_chance_does_not_pair_with_it():
    def generate(decay):
        def call_model(model, token):
            state, tokens = torch.ones(2, 8), []
            for _ in range(4):
                state = (model.mix(state) * decay + model.embedding(token)).tanh()
                tokens.append(token := model.head(state).argmax(-1))
            return torch.stack(tokens, 1)

        return call_model

    torch.manual_seed(31)  # A's third tokens are then B's fourth.
    a, b = (
        nn.ModuleDict({"embedding": nn.Embedding(20, 8), "mix": nn.Linear(8, 8), "head": nn.Linear(8, 20)})
        for _ in "ab"
    )
    first = np.random.default_rng(31).integers(20, size=2)
    report = onnxdiff.compare(a, b, first, sync_weights=True, call_model=(generate(0.8), generate(0.9)))
    assert [finding.a.op for finding in report.findings] == ["torch.Tensor.mul"], report


def test_two_library_models_need_no_file():
    report = onnxdiff.compare(
        "paddle.nn:Sequential(Linear(8, 4), LayerNorm(4, epsilon=1e-3))",
        "torch.nn:Sequential(Linear(8, 4), LayerNorm(4))",
        X,
        random_weights=True,
    )
    assert [finding.a.module for finding in report.findings] == ["1"], report


def test_random_weights_leave_no_zero_gain_or_default_statistic_and_repeat():
    drawn = []
    for seed in (0, 1):
        a, b = network(seed=seed), network(seed=seed + 2)
        nn.init.zeros_(b[1].weight)
        assert onnxdiff.compare(a, b, X, random_weights=True).verdict == "match"
        assert a[1].weight.min() > 0.5 and a[1].running_mean.ne(0).all() and a[1].running_var.ne(1).all()
        drawn.append(a[0].weight.detach())
    assert torch.equal(*drawn)


def test_random_weights_leave_a_frozen_table_of_sines():
    sines = torch.outer(torch.arange(20.0), 0.5 ** torch.arange(8)).cos()
    a, b = (nn.Sequential(nn.Embedding.from_pretrained(sines.clone()), nn.Linear(8, 4)) for _ in "ab")
    assert onnxdiff.compare(a, b, np.arange(6), random_weights=True).verdict == "match"
    assert torch.equal(b[0].weight, sines)


def test_checkpoints_are_loaded_by_key_and_the_odd_keys_listed(tmp_path):
    b = network()
    arrays = {name: tensor.numpy() for name, tensor in b.state_dict().items()}
    safetensors.numpy.save_file(arrays, tmp_path / "whole.safetensors")
    report = onnxdiff.compare(network(seed=1), b, X, weights_a=tmp_path / "whole.safetensors")
    assert report.verdict == "match" and not report.notes, report

    arrays["head.bias"] = arrays.pop("3.bias")
    safetensors.numpy.save_file(arrays, tmp_path / "renamed.safetensors")
    report = onnxdiff.compare(b, network(seed=1), X, weights_b=tmp_path / "renamed.safetensors")
    assert [(finding.cause, finding.b.module) for finding in report.findings] == [("weights", "3")]
    missing, unexpected = (note.message for note in report.notes)
    assert "lacks 1 key" in missing and "3.bias" in missing and "head.bias" in unexpected


@pytest.mark.parametrize(
    ("arrays", "options", "says"),
    [
        ({"other": X}, {}, "No key of"),
        ({"weight": X}, {}, r"weight is \[4, 8\] for \[8, 4\]"),
        ({"weight": X.T.copy()}, {"sync_weights": True}, "would overwrite"),
        (None, {}, "does not exist"),
    ],
)
def test_a_checkpoint_that_cannot_serve_changes_nothing(arrays, options, says, tmp_path):
    path, a = tmp_path / "w.safetensors", paddle.nn.Linear(8, 4)
    before = a.weight.numpy()
    if arrays:
        safetensors.numpy.save_file(arrays, path)
    with pytest.raises(onnxdiff.OnnxdiffError, match=says):
        onnxdiff.compare(a, nn.Linear(8, 4), X, weights_a=path, **options)
    np.testing.assert_array_equal(a.weight.numpy(), before)


def test_every_view_states_the_gaps_of_the_native_runs():
    a, b = network(nn.GELU("tanh")).eval(), network(nn.GELU()).eval()
    b.register_buffer("unused", torch.ones(3))
    report = onnxdiff.compare(a, b, X, sync_weights=True)
    distance = (a(torch.tensor(X)) - b(torch.tensor(X))).abs().detach()
    [gap] = report.output_gaps
    assert (gap.largest, gap.mean) == pytest.approx((distance.max().item(), distance.mean().item()), rel=1e-4)
    assert (gap.agreeing, gap.count) == (4, 4)
    assert {each.name: each.largest > 0 for each in report.layer_gaps} == {"0": 0, "1": 0, "2": 1, "3": 1}
    assert f"largest gap {gap.largest:.2g}" in str(report) and "unused" not in str(report)
    assert f"| {gap.largest:.2e} | {gap.mean:.2e} |" in to_markdown(report)
    assert f"{gap.largest:.2e}" in render(report)


def test_exact_lists_the_calls_whose_bits_differ_and_leaves_the_verdict():
    def thirds(run):
        return lambda model, x: run(model(x))

    calls = thirds(lambda y: y / 3), thirds(lambda y: y * (1 / 3))
    report = onnxdiff.compare(network(), network(), X, exact=True, call_model=calls)
    listed, summary = (note.message for note in report.notes)
    assert report.verdict == "match" and "div" in listed and "up to 1 ULP" in listed and "4 of 5" in summary
