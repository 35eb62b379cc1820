"""Layers that the input does not run. A checkpoint is written only if they then compute what B's do."""

import numpy as np
import paddle
import pytest
import torch
from paddle import nn as pn
from small_models import IMAGE, ROWS, loaded, normed, p, run, said, t, trained
from torch import nn as tn

import onnxdiff
from onnxdiff.commands.convert import convert_checkpoint

TOKENS = np.random.default_rng(0).standard_normal((2, 5, 8), "float32")


def models(a, b):
    """These parts do not run."""
    torch.manual_seed(0), paddle.seed(0)
    return p(lambda m, x: m.fc(x), fc=pn.Linear(8, 4), **a), trained(t(lambda m, x: m.fc(x), fc=tn.Linear(8, 4), **b))


def saved(a, b, file, **options):
    return onnxdiff.compare(a, b, ROWS, sync_weights=True, save_weights=file, **options)


def linears(nn, count):
    return [nn.Linear(8, 8) for _ in range(count)]


def in_turn(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def called(layer, x):
    return layer(x)


def attended(layer, x):
    if isinstance(layer, pn.Layer):
        return layer(x)
    return layer(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1)


IDLE = {
    "a leading Dropout": (
        lambda: pn.Sequential(*linears(pn, 2)),
        lambda: tn.Sequential(tn.Dropout(), *linears(tn, 2)),
        (called, ROWS),
    ),
    "a leading Dropout in a list": (
        lambda: pn.LayerList(linears(pn, 3)),
        lambda: tn.ModuleList([tn.Dropout(), *linears(tn, 3)]),
        (in_turn, ROWS),
    ),
    "parts that run in another order than they were built": (
        lambda: p(lambda m, x: m.one(m.two(x).tanh()), one=pn.Linear(8, 8), two=pn.Linear(8, 8)),
        lambda: t(lambda m, x: m.two(m.one(x).tanh()), one=tn.Linear(8, 8), two=tn.Linear(8, 8)),
        (called, ROWS),
    ),
    "attention": (lambda: pn.MultiHeadAttention(8, 2), lambda: tn.MultiheadAttention(8, 2), (attended, TOKENS)),
    "a folded BatchNorm": (
        lambda: pn.Sequential(pn.Conv2D(4, 4, 3), pn.ReLU()),
        lambda: normed(3).append(tn.ReLU()),
        (called, IMAGE),
    ),
    "an activation that only one side wraps": (
        lambda: pn.Linear(8, 8),
        lambda: t(lambda m, x: m.dense(x).tanh(), dense=tn.Linear(8, 8)),
        (lambda layer, x: getattr(layer, "dense", layer)(x), ROWS),
    ),
    "weight_norm": (
        lambda: pn.Linear(8, 8, bias_attr=False),
        lambda: tn.utils.parametrizations.weight_norm(tn.Linear(8, 8, False)),
        (called, ROWS),
    ),
    "a grouped convolution": (
        lambda: pn.Conv2D(4, 6, 3, groups=2),
        lambda: tn.Conv2d(4, 6, 3, groups=2),
        (called, IMAGE),
    ),
    "an embedding": (lambda: pn.Embedding(8, 8), lambda: tn.Embedding(8, 8), (called, np.array([[7, 1]]))),
    "a recurrent layer": (
        lambda: pn.LSTM(8, 3),
        lambda: tn.LSTM(8, 3, batch_first=True),
        (lambda layer, x: layer(x)[0], TOKENS),
    ),
}


@pytest.mark.parametrize("name", IDLE)
def test_an_idle_layer_is_paired_and_checked_alone(name, tmp_path):
    build_a, build_b, (call, x) = IDLE[name]
    a, b = models({"idle": build_a()}, {"idle": build_b()})
    report = saved(a, b, file := tmp_path / "a.pdparams")
    assert report.verdict == "match" and "checked in their layers alone" in said(report), report
    port = loaded(models({"idle": build_a()}, {})[0], file)
    ours, theirs = p(lambda m, x: call(m.idle, x), idle=port.idle), t(lambda m, x: call(m.idle, x), idle=b.idle)
    np.testing.assert_allclose(run(ours, x), run(theirs, x), atol=1e-5)


REFUSED = {
    "a BatchNorm in a list of its own": (
        lambda: {"convs": pn.LayerList([pn.Conv2D(4, 4, 3)])},
        lambda: {"convs": tn.ModuleList([tn.Conv2d(4, 4, 3)]), "norms": tn.ModuleList([tn.BatchNorm2d(4)])},
        "left over that may belong to them: norms.0.weight",
    ),
    "another number of heads": (
        lambda: {"idle": pn.MultiHeadAttention(8, 2)},
        lambda: {"idle": tn.MultiheadAttention(8, 4)},
        "Run alone with the converted weights",
    ),
    "a weight that no layer runs": (
        lambda: {"scale": paddle.create_parameter([8], "float32")},
        lambda: {"scale": tn.Parameter(torch.ones(8))},
        "nothing confirms the sources of scale",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_run_confirms_is_not_written(name, tmp_path):
    parts_a, parts_b, words = REFUSED[name]
    report = saved(*models(parts_a(), parts_b()), tmp_path / "a.pdparams")
    assert report.verdict == "inconclusive" and words in said(report) and not list(tmp_path.iterdir()), report


def test_ignore_names_what_b_has_left_over_or_takes_a_weight_as_it_is(tmp_path):
    parts = {"pooler": pn.Linear(8, 8), "scale": paddle.create_parameter([8], "float32")}
    a, b = models(parts, {"pooler": tn.Linear(8, 8), "scale": tn.Parameter(torch.ones(8)), "head": tn.Linear(8, 2)})
    assert saved(a, b, file := tmp_path / "a.pdparams", ignore=["head", "scale"]).verdict == "match"
    assert paddle.load(str(file))["scale"].tolist() == b.scale.tolist()


def test_the_numbers_of_a_list_that_partly_runs_cross_no_layers(tmp_path):
    a = p(lambda m, x: m.heads[0](x), heads=pn.LayerList(linears(pn, 3)))
    b = t(lambda m, x: m.heads[0](x), heads=tn.ModuleList([tn.Linear(8, 8), tn.Dropout(), *linears(tn, 2)]))
    assert saved(a, b, file := tmp_path / "a.pdparams").verdict == "match"
    for own, other in [(1, 2), (2, 3)]:
        assert paddle.load(str(file))[f"heads.{own}.bias"].tolist() == b.heads[other].bias.tolist()


def test_train_mode_need_not_run_on_the_input(tmp_path):
    def forward(m, x):
        assert not m.training, "it needs targets"
        return m.heads[1](x)

    a, b = p(forward, heads=pn.LayerList(linears(pn, 2))), t(forward, heads=tn.ModuleList(linears(tn, 2)))
    assert saved(a, b, file := tmp_path / "a.pdparams", save_map=tmp_path / "map.toml").verdict == "match"
    assert paddle.load(str(file))["heads.0.bias"].tolist() == b.heads[0].bias.tolist()


TRAINING_HEADS = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.one, self.two = (torch.nn.Linear(8, 8) for _ in range(3))
    def forward(self, x):
        return self.two(self.one(x)) if self.training else self.fc(x)
"""


def test_a_worker_runs_train_mode_too(tmp_path):
    (model := tmp_path / "net.py").write_text(TRAINING_HEADS)
    parts = dict(zip(("fc", "one", "two"), linears(pn, 3), strict=True))
    a = p(lambda m, x: m.one(m.two(x)) if m.training else m.fc(x), **parts)
    report = saved(a, model, tmp_path / "a.pdparams", save_map=tmp_path / "map.toml")
    assert report.verdict == "match", report
    assert 'to = "one.bias"\nfrom = ["two.bias"]' in (tmp_path / "map.toml").read_text()


def test_a_name_may_hold_any_characters(tmp_path):
    names = ["q«x»", "»", "a{i}", "{{}", "100%25", "层 #", "#", "7", 'a"b\\', "two\nlines", "x[0]*"]

    def build():
        return t(lambda m, x: in_turn(list(m.children())[1:], x), **{name: tn.Linear(8, 8) for name in names})

    files = [tmp_path / name for name in ("b.pt", "map.toml", "a.pt")]
    assert saved(build(), build(), files[2], save_map=files[1]).verdict == "match"
    torch.save(state := build().state_dict(), files[0])
    convert_checkpoint(*files)
    torch.testing.assert_close(torch.load(files[2]), dict(state))
