"""Saved weights and maps, held against native runs of freshly built models."""

import numpy as np
import paddle
import pytest
import safetensors.paddle
import torch
from paddle import nn as pn
from small_models import IMAGE, ROWS, loaded, normed, p, run, said, t, trained
from torch import nn as tn

import onnxdiff
from onnxdiff.commands.convert import convert_checkpoint


def rep_block(groups=1):
    parts = {"k1": normed(1, groups=groups), "k3": normed(3, padding=1, groups=groups), "same": tn.BatchNorm2d(4)}
    return t(lambda m, x: (m.k1(x) + m.same(x) + m.k3(x)).relu(), **parts)


def with_heads(make, linear):
    def forward(m, x):
        return (m.main(x), m.left(x), m.right(x).tanh()) if m.training else m.main(x)

    return make(forward, main=linear(8, 8), left=linear(8, 8), right=linear(8, 8))


def with_other_heads():
    def forward(m, x):
        return (m.fc(x), m.right(x), m.left(x).tanh()) if m.training else m.fc(x)

    return t(forward, fc=tn.Linear(8, 8), left=tn.Linear(8, 8), right=tn.Linear(8, 8))


def with_numbered_heads(make, nn, order):
    heads = nn.Sequential(*(nn.Linear(8, 3) for _ in order))
    return make(lambda m, x: tuple(m.heads[n](x) for n in order) if m.training else m.heads[0](x), heads=heads)


wn, sn = tn.utils.parametrizations.weight_norm, tn.utils.parametrizations.spectral_norm
PAIRS = {
    "branches, one grouped": (
        lambda: pn.Sequential(*(pn.Sequential(pn.Conv2D(4, 4, 3, padding=1, groups=g), pn.ReLU()) for g in (1, 2))),
        lambda: tn.Sequential(rep_block(), rep_block(2)),
        IMAGE,
    ),
    "a norm after a transposed convolution": (
        lambda: pn.Conv2DTranspose(4, 3, 2),
        lambda: tn.Sequential(tn.ConvTranspose2d(4, 3, 2), tn.BatchNorm2d(3, eps=0.1)),
        IMAGE,
    ),
    "a norm after a square linear layer": (
        lambda: pn.Linear(8, 8),
        lambda: tn.Sequential(tn.Linear(8, 8), tn.BatchNorm1d(8)),
        ROWS,
    ),
    "a bias before a norm on either side": (
        lambda: pn.Sequential(
            pn.Conv2D(4, 4, 1, bias_attr=False), pn.BatchNorm2D(4), pn.Conv2D(4, 4, 3), pn.BatchNorm(4)
        ),
        lambda: tn.Sequential(tn.Conv2d(4, 4, 1), tn.BatchNorm2d(4), normed(3)),
        IMAGE,
    ),
    "weight_norm in both, in one, along another axis": (
        lambda: pn.Sequential(
            pn.utils.weight_norm(pn.Linear(8, 8), dim=1),
            pn.Linear(8, 8),
            pn.utils.weight_norm(pn.Linear(8, 8)),
            pn.utils.weight_norm(pn.Linear(8, 8)),
        ),
        lambda: tn.Sequential(wn(tn.Linear(8, 8)), wn(tn.Linear(8, 8)), tn.Linear(8, 8), wn(tn.Linear(8, 8))),
        ROWS,
    ),
    "spectral_norm in both, in one": (
        lambda: pn.Sequential(pn.utils.spectral_norm(pn.Linear(8, 8)), pn.Linear(8, 3)),
        lambda: tn.Sequential(sn(tn.Linear(8, 8)), sn(tn.Linear(8, 3))),
        ROWS,
    ),
    "heads that run in training, under each other's names": (lambda: with_heads(p, pn.Linear), with_other_heads, ROWS),
    "numbered heads that run in training, in another order": (
        lambda: with_numbered_heads(p, pn, (0, 1, 2)),
        lambda: with_numbered_heads(t, tn, (0, 2, 1)),
        ROWS,
    ),
    "packed attention": (
        lambda: p(lambda m, x: m.att(x[None]), att=pn.MultiHeadAttention(8, 2)),
        lambda: t(lambda m, x: m.att(*[x[None]] * 3)[0], att=tn.MultiheadAttention(8, 2, batch_first=True)),
        ROWS,
    ),
    "a recurrent layer, whose weights have two names": (
        lambda: p(lambda m, x: m.rnn(x[None])[0], rnn=pn.GRU(8, 3)),
        lambda: t(lambda m, x: m.rnn(x[None])[0], rnn=tn.GRU(8, 3, batch_first=True)),
        ROWS,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_checkpoint_reproduces_b_and_the_map_converts_another(name, tmp_path):
    build_a, build_b, x = PAIRS[name]
    torch.manual_seed(0), paddle.seed(0)
    b, weights, map_file = trained(build_b()), tmp_path / "a.pdparams", tmp_path / "map.toml"
    report = onnxdiff.compare(build_a(), b, x, sync_weights=True, save_weights=weights, save_map=map_file)
    assert report.verdict == "match", report
    fresh, train = np.random.default_rng(1).standard_normal(x.shape, "float32"), "training" in name
    np.testing.assert_allclose(run(loaded(build_a(), weights), fresh, train), run(b, fresh, train), atol=1e-4)
    torch.save((other := trained(build_b())).state_dict(), tmp_path / "b.pt")
    convert_checkpoint(tmp_path / "b.pt", map_file, weights)
    np.testing.assert_allclose(run(loaded(build_a(), weights), fresh, train), run(other, fresh, train), atol=1e-4)


def language_model(make, nn, layers, tie):
    def forward(m, ids):
        x = m.embed(ids)
        for layer in m.layers:
            x = x + layer(x)
        return x @ m.embed.weight.T if make is p else m.head(x)

    stack = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(layers)]
    model = make(forward, embed=nn.Embedding(20, 8), layers=nn.Sequential(*stack))
    if tie:
        model.head = tn.Linear(8, 20, bias=False)
        model.head.weight = model.embed.weight
    return model


def test_a_map_from_two_layers_converts_five_with_a_tied_head(tmp_path):
    ids, map_file = np.array([[3, 1, 19, 4]]), tmp_path / "map.toml"
    a, b = language_model(p, pn, 2, False), trained(language_model(t, tn, 2, True))
    assert onnxdiff.compare(a, b, ids, sync_weights=True, save_map=map_file).verdict == "match"
    deep = trained(language_model(t, tn, 5, True))
    for dropped in ("embed.weight", "head.weight", None):
        torch.save({key: value for key, value in deep.state_dict().items() if key != dropped}, tmp_path / "b.pt")
        convert_checkpoint(tmp_path / "b.pt", map_file, tmp_path / "a.pdparams")
        port = loaded(language_model(p, pn, 5, False), tmp_path / "a.pdparams")
        np.testing.assert_allclose(run(port, ids), run(deep, ids), atol=1e-3)


def test_large_token_ids_are_checked_on_fresh_inputs(tmp_path):
    a, b, ids = pn.Embedding(3000, 4), tn.Embedding(3000, 4), np.array([[101, 2023, 2999, 102]])
    report = onnxdiff.compare(a, b, ids, sync_weights=True, save_weights=tmp_path / "a.pdparams")
    assert report.verdict == "match" and "2 native runs on fresh inputs" in said(report), report


def test_layers_that_never_run_are_paired_by_pattern(tmp_path):
    def build(make, nn, stack, last):
        heads = stack([nn.Linear(8, 8) for _ in range(3)])
        return make(lambda m, x: m.heads[1](x), heads=heads, pooler=nn.Linear(8, 8), **{last: nn.Linear(8, 3)})

    b, file = build(t, tn, tn.ModuleList, "classifier"), tmp_path / "a.safetensors"
    report = onnxdiff.compare(build(p, pn, pn.LayerList, "fc"), b, ROWS, sync_weights=True, save_weights=file)
    assert report.verdict == "match" and "5 copied, 5 transformed" in said(report), report
    saved = safetensors.paddle.load_file(file)
    for key, value in b.state_dict().items():
        np.testing.assert_array_equal(saved[key.replace("classifier", "fc")].numpy(), value.numpy().T)


def test_a_trained_weight_without_a_source_is_refused_unless_it_is_ignored(tmp_path):
    a = p(lambda m, x: m.fc(x), fc=pn.Linear(8, 4), one=pn.Linear(8, 3), two=pn.Linear(8, 3))
    b = t(lambda m, x: m.fc(x), fc=tn.Linear(8, 4), first=tn.Linear(8, 3), second=tn.Linear(8, 3))
    options = {"sync_weights": True, "save_weights": tmp_path / "a.pdparams", "save_map": tmp_path / "map.toml"}
    report = onnxdiff.compare(a, b, ROWS, ignore="one", **options)
    assert report.verdict == "inconclusive" and "2 trained weights of a: two.weight, two.bias" in said(report)
    assert not list(tmp_path.iterdir())
    report = onnxdiff.compare(a, b, ROWS, ignore=["one", "two"], **options)
    assert report.verdict == "match" and "4 ignored" in said(report) and len(list(tmp_path.iterdir())) == 2


def test_a_difference_that_only_a_fresh_input_shows_stops_the_writing(tmp_path):
    first = float(ROWS[0, 0])
    a = p(lambda m, x: m.fc(x if float(x[0, 0]) == first else -x), fc=pn.Linear(8, 4))
    b = t(lambda m, x: m.fc(x), fc=tn.Linear(8, 4))
    report = onnxdiff.compare(a, b, ROWS, sync_weights=True, trials=False, save_weights=tmp_path / "a.pdparams")
    assert report.verdict == "mismatch" and "on a fresh input" in said(report) and not list(tmp_path.iterdir())


def test_a_fault_stops_the_writing_until_it_is_allowed(tmp_path):
    a, b = pn.Sequential(pn.Linear(8, 4), pn.LeakyReLU(0.3)), tn.Sequential(tn.Linear(8, 4), tn.LeakyReLU(0.1))
    options = {"sync_weights": True, "save_weights": (file := tmp_path / "a.pdparams")}
    assert len(onnxdiff.compare(a, b, ROWS, **options).findings) == 1 and not file.exists()
    assert onnxdiff.compare(a, b, ROWS, allow="definition", **options).verdict == "match" and file.exists()


@pytest.mark.parametrize(
    ("a", "b", "why"),
    [
        (lambda: pn.Conv2D(4, 4, 3, padding=1, bias_attr=False), rep_block, "no bias"),
        (lambda: pn.Conv2D(4, 4, 1), rep_block, "a kernel of shape [4, 4, 3, 3]"),
        (lambda: pn.utils.spectral_norm(pn.Conv2D(4, 4, 1)), lambda: tn.Conv2d(4, 4, 1), "spectral norm"),
    ],
)
def test_where_no_conversion_exists_that_is_the_finding(a, b, why, tmp_path):
    port = pn.Sequential(a(), pn.ReLU()) if b is rep_block else a()
    report = onnxdiff.compare(port, trained(b()), IMAGE, sync_weights=True, save_weights=tmp_path / "a.pdparams")
    [finding] = report.findings
    assert "No conversion" in finding.message and why in finding.message and "padding" not in said(report)
    assert not list(tmp_path.iterdir())


def test_folding_hides_no_residual_and_is_not_done_for_training():
    with_residual = t(lambda m, x: x + m.layer(x), layer=normed(3, padding=1))
    assert (
        onnxdiff.compare(pn.Conv2D(4, 4, 3, padding=1), with_residual, IMAGE, sync_weights=True).verdict == "mismatch"
    )
    report = onnxdiff.compare(pn.Conv2D(4, 4, 3), trained(normed(3)), IMAGE, sync_weights=True, backward=True)
    assert report.verdict == "mismatch"


def test_a_fault_in_a_folded_layer_is_named_and_a_fresh_norm_is_none():
    b = tn.Sequential(normed(3, padding=1), rep_block())
    a = pn.Sequential(pn.Conv2D(4, 4, 3, padding=1), pn.Conv2D(4, 4, 3, padding=0), pn.ReLU())
    report = onnxdiff.compare(a, b, IMAGE, sync_weights=True)
    [finding] = report.findings
    assert finding.verified and "padding" in finding.fix and "cancel" not in said(report)


def test_gradients_under_weight_norm_are_compared():
    a, b = pn.utils.weight_norm(pn.Linear(8, 8), dim=1), trained(wn(tn.Linear(8, 8)))
    report = onnxdiff.compare(a, b, ROWS, sync_weights=True, backward=True)
    assert report.verdict == "match" and not any(report.coverage.unpaired_parameters.values()), report


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (lambda: [pn.Linear(8, 3, bias_attr=False)], lambda: [tn.Linear(8, 3)], "belong to them: aux.0.bias"),
        (lambda: [pn.Linear(8, 3, bias_attr=False)], lambda: [tn.Linear(3, 8, bias=False)], "no source"),
    ],
)
def test_a_layer_that_never_runs_is_not_taken_from_one_that_is_built_otherwise(a, b, words, tmp_path):
    port = p(lambda m, x: m.fc(x), fc=pn.Linear(8, 4), aux=pn.Sequential(*a()))
    original = t(lambda m, x: m.fc(x), fc=tn.Linear(8, 4), aux=tn.Sequential(*b()))
    report = onnxdiff.compare(port, original, ROWS, sync_weights=True, save_weights=tmp_path / "a.pdparams")
    assert report.verdict == "inconclusive" and words in said(report) and not list(tmp_path.iterdir())


def test_only_excuses_no_gap(tmp_path):
    a = pn.Sequential(pn.Linear(8, 8), pn.ReLU(), pn.Linear(8, 3, bias_attr=False))
    b = tn.Sequential(tn.Linear(8, 8), tn.ReLU(), tn.Linear(8, 3))
    report = onnxdiff.compare(a, b, ROWS, sync_weights=True, only="0", save_weights=tmp_path / "a.pdparams")
    assert report.verdict == "inconclusive" and not list(tmp_path.iterdir())


def test_a_map_may_not_drop_a_weight_that_training_would_change(tmp_path):
    a, b = pn.LayerNorm(8, bias_attr=False), tn.LayerNorm(8)
    assert onnxdiff.compare(a, b, ROWS, sync_weights=True).findings[0].trial == "other values in the constant weights"
    options = {"sync_weights": True, "trials": False}
    report = onnxdiff.compare(a, b, ROWS, save_map=tmp_path / "map.toml", **options)
    assert report.verdict == "inconclusive" and "b's bias" in said(report) and not list(tmp_path.iterdir())
    assert a.weight.tolist() == b.weight.tolist() == [1] * 8 and not b.bias.any()
    assert onnxdiff.compare(a, b, ROWS, save_weights=tmp_path / "a.pdparams", **options).verdict == "match"


def test_a_map_for_tied_weights_refuses_a_checkpoint_in_which_they_differ(tmp_path):
    b, files = language_model(t, tn, 1, True), [tmp_path / name for name in ("b.pt", "map.toml", "a.pdparams")]
    b.head.weight = tn.Parameter(b.embed.weight.detach().clone())
    onnxdiff.compare(language_model(p, pn, 1, False), b, np.array([[3, 1, 4]]), sync_weights=True, save_map=files[1])
    torch.save(b.state_dict() | {"head.weight": torch.ones(20, 8)}, files[0])
    with pytest.raises(onnxdiff.OnnxdiffError, match="a model that ties them"):
        convert_checkpoint(*files)
